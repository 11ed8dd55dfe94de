//! Makes communicators: by joining, and from others by split, shrink and grow.

#![forbid(unsafe_code)]

use std::time::Duration;

use ignis_memory::cuda::Device;

use super::{Communicator, DeviceTuning, Interrupted, debug_build};
use crate::base::log::{self, log};
use crate::base::naming::Naming;
use crate::base::settings::{self, Choices, Settings, unreadable};
use crate::gpu::{DeviceChoice, DeviceExecutor, DeviceSettings};
use crate::runtime::{HostCommunicator, Joining, Survivors};
use crate::transfer::Agent;
use crate::{Error, ErrorKind, Result, ShrinkOptions, UniqueId};

/// A communicator's id, this rank, and the number of ranks.
type Place<'a> = (&'a UniqueId, usize, usize);

/// The settings that a user has chosen. The rest come from the environment.
#[derive(Clone, Debug, Default)]
pub struct Options(pub(crate) Choices, Naming, pub(super) Option<Error>);

impl Options {
    /// The settings, and the first of them that some layer cannot use.
    pub(super) fn resolve(&self) -> (Settings, Result<()>) {
        let (settings, problem) = self.0.resolve();
        let problem = (self.2.clone().map_or(problem, Err))
            .and(crate::net::Exposure::read(&settings).map(drop))
            .and(crate::transport::check(&settings))
            .and(check_encryption(&settings))
            .and(crate::algorithm::check(&settings).map(drop))
            .and(DeviceSettings::read(&settings).map(drop));
        (settings, problem)
    }

    pub(crate) fn settings(&self) -> Result<Settings> {
        let (settings, problem) = self.resolve();
        problem.map(|()| settings)
    }

    /// Reads the settings, to see whether they can be used.
    pub fn check(&self) -> Result<()> {
        self.settings().map(drop)
    }

    /// The options for one of a framework's groups, with its `name` and its members' `global_ranks`. The whole job has
    /// neither. A stopped rank whose host answers is waited for as long as a late one, unless a peer timeout is set.
    pub fn for_group(&self, name: Option<&str>, global_ranks: &[usize]) -> Self {
        let pause_timeout = Some(self.0.timeout.flatten().unwrap_or(Duration::MAX));
        Self(Choices { pause_timeout, ..self.0.clone() }, naming(name, global_ranks), self.2.clone())
    }

    /// Reads another library's `variable` in place of `IGNIS_INTERFACE`, if that is not set.
    pub fn or_interface_from(mut self, variable: &'static str) -> Self {
        self.0.interface_variable = Some(variable);
        self
    }

    /// Takes another library's `variable` in place of `IGNIS_RDMA_TRAFFIC_CLASS`, if that is not set and this is a class.
    pub fn or_traffic_class_from(mut self, variable: &str) -> Self {
        const OWN: &str = "IGNIS_RDMA_TRAFFIC_CLASS";
        let theirs = settings::variable(variable).filter(|text| text.parse::<u8>().is_ok());
        if let Some(class) = theirs.filter(|_| settings::variable(OWN).is_none()) {
            self.0.named.entry(OWN).or_insert(class.into());
        }
        self
    }

    /// Logs a binding's warning under these options' filter, even if no communicator has started the log.
    pub fn warn(&self, message: &str) {
        if let Some(filter) = self.0.log.clone().or_else(|| settings::variable("IGNIS_LOG")) {
            // Whichever call reads the settings returns the error of a bad filter.
            let _ = log::start(&filter);
        }
        log!(WARN, "{message}");
    }

    /// The host's RDMA cards as this process would use them, and why it would use none, if so.
    pub fn rdma_cards(&self) -> Result<(Vec<crate::transport::CardReport>, Option<String>)> {
        crate::transport::rdma_cards(&self.0.resolve().0)
    }

    /// Notes a setting that the binding could not read. A join then tells the other ranks, and fails.
    pub fn with_problem(self, message: String) -> Self {
        Self(self.0, self.1, Some(Error::new(ErrorKind::InvalidSetting, message)))
    }

    /// How long a peer may be silent, and how long if its host answers.
    pub fn silence_limits(&self) -> [Duration; 2] {
        let limits = crate::net::SilenceLimits::of(&self.0.resolve().0);
        [limits.peer_timeout, limits.longest()]
    }

    /// Shows a rank in `ignis status` while it waits for rank 0's id. All ranks give the same `job`.
    pub fn await_id(&self, job: &str, rank: usize, size: usize) -> Result<Joining> {
        crate::bootstrap::check_size(rank, size).map(|()| Joining::new(&job, rank, size, &self.1, &[0]))
    }

    /// Starts to listen for the ranks of one communicator.
    pub fn unique_id(&self) -> Result<UniqueId> {
        UniqueId::open(&self.settings()?, true)
    }

    /// Starts an agent for transfers.
    pub fn agent(&self, name: &str) -> Result<Agent> {
        Agent::start(name, self.settings()?)
    }

    /// Joins at `place`, or else as the launcher says.
    pub fn join(&self, place: Option<Place<'_>>, stop: Interrupted) -> Result<Communicator> {
        let (settings, problem) = self.resolve();
        let host = HostCommunicator::join(place, settings, &self.1, problem, stop)?;
        debug_build::warn_once(host.rank());
        Ok(Communicator::new(host))
    }

    /// Makes `size` ranks, in order, for threads of this process.
    pub fn local(&self, size: usize) -> Result<Vec<Communicator>> {
        // No peer is on another host, so none should dial a forwarded address.
        let mut here = self.check().map(|()| self.clone())?;
        here.0.named.insert("IGNIS_ADVERTISE", "auto".into());
        debug_build::warn_once(0);
        Ok(HostCommunicator::local(size, here.settings()?)?.into_iter().map(Communicator::new).collect())
    }
}

fn check_encryption(settings: &Settings) -> Result<()> {
    match crate::transport::required(settings)? {
        Some(required) if settings.encrypt && required.name() == "rdma" => {
            Err(unreadable("IGNIS_ENCRYPT", "1", "RDMA is not encrypted; set IGNIS_TRANSPORT to auto or tcp"))
        }
        _ => Ok(()),
    }
}

fn naming(name: Option<&str>, global_ranks: &[usize]) -> Naming {
    Naming { name: name.map(Into::into), global_ranks: global_ranks.into() }
}

/// The survivors' communicator, each old rank's number in it, and how many collectives all of them completed.
pub type Shrunk<C = Communicator> = (C, Vec<Option<usize>>, u64);

/// A communicator that is made from another has no GPU side until one is attached.
impl Communicator {
    /// Gives later errors a framework's own name and numbers, as [`Options::for_group`] does.
    pub fn rename(&self, name: Option<&str>, global_ranks: &[usize]) {
        self.host.set_naming(naming(name, global_ranks));
    }

    /// Adds the GPU side. Every rank calls this together, even on a machine with no GPU. A failure fails the communicator.
    pub fn attach_gpu(&mut self, gpu: DeviceChoice, tuning: DeviceTuning, stop: Interrupted) -> Result<()> {
        let made = DeviceExecutor::new(&self.host, gpu, tuning, stop);
        // The C library keeps a communicator whose peer has already gone, and reports that later.
        let is_mismatch = |error: &Error| error.kind() == ErrorKind::Mismatch;
        self.gpu = Some(Box::new(made.map_err(|it| if is_mismatch(&it) { self.report(it) } else { it })?));
        *self.prefers_gpu.get_mut() = self.gpu()?.device().is_some();
        Ok(())
    }

    /// Makes a communicator of the same ranks, with a GPU side.
    pub fn for_device(&self, device: Device, tuning: DeviceTuning, stop: Interrupted) -> Result<Self> {
        let mut copy = self.split(Some(0), 0, stop)?.expect("this rank gave a color");
        copy.host.set_naming(self.host.naming());
        copy.attach_gpu(DeviceChoice::Given(device), tuning, stop)?;
        Ok(copy)
    }

    /// Makes a communicator of the ranks that give the same `color`, in the order of `key`.
    pub fn split(&self, color: Option<u64>, key: i64, stop: Interrupted) -> Result<Option<Self>> {
        self.drain_gpu();
        Ok(self.host.split(color, key, stop).map_err(|error| self.report(error))?.map(Self::new))
    }

    /// Makes a communicator of `ranks`, in that order, with `limit` as its timeout. Only they call it, with
    /// one name. It is no collective, waits for no call, and works on a failed communicator while they live.
    pub fn subgroup(&self, ranks: &[usize], name: &str, limit: Duration, stop: Interrupted) -> Result<Self> {
        self.host.subgroup(ranks, name, Some(limit), stop).map(Self::new)
    }

    /// Makes a communicator of the ranks that are left. The user then knows of this one's failure.
    pub fn shrink(&self, options: &ShrinkOptions, stop: Interrupted) -> Result<Shrunk> {
        self.drain_gpu();
        let Survivors { communicator, new_ranks, completed_calls } = self.host.shrink(options, stop)?;
        self.mark_reported();
        Ok((Self::new(communicator), new_ranks, completed_calls))
    }

    /// Makes a communicator of these ranks and of newcomers, `size` in all.
    pub fn grow(&self, id: Option<&UniqueId>, size: usize, stop: Interrupted) -> Result<Self> {
        self.drain_gpu();
        self.host.grow(id, size, stop).map(Self::new).map_err(|error| self.report(error))
    }
}
