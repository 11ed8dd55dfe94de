//! Checks calls on GPU memory, and hands them to `enqueue`.

use std::mem;
use std::sync::atomic::{
    AtomicU64,
    Ordering::{Relaxed, SeqCst},
};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use ignis_memory::cuda::{Device, Stream};
use smallvec::SmallVec;

use super::buffers::{check_memory, check_message};
use super::enqueue::{Admitted, Enqueuer, enqueue_together, free_unused};
use super::options::{OnFailure, Waiting};
use super::plan::{CheckedWork, Factor, check_messages_to_self};
use super::proxy::{IN_FLIGHT, Proxy, back_off};
use super::setup::Setup;
use super::topology::DeviceTopology;
use crate::base::Interrupted;
use crate::model::call::{Call, Region, invalid};
use crate::model::message::Message;
use crate::runtime::{Executor, HostCommunicator};
use crate::{Error, ErrorKind, Result};

/// Anything that a binding can ask a communicator to do.
#[derive(Clone, Debug)]
pub enum Work {
    /// A collective.
    Collective(Call),
    /// A reduction whose [`Call::factor`] is instead read from this device address, when the stream gets there.
    ScaledByDevice(Call, u64),
    /// Sends and receives that advance together. A GPU ignores their tags, and matches a pair's in order.
    Messages(SmallVec<[Message; 1]>),
    /// A collective that its binding has refused with this error. It only uses up its number.
    Refused(Error),
}

impl Work {
    /// A single send or receive.
    pub fn message(message: Message) -> Self {
        Self::Messages([message].into())
    }

    pub(crate) fn is_collective(&self) -> bool {
        !matches!(self, Self::Messages(_))
    }
}

/// The GPU of a new communicator's rank.
#[derive(Clone, Copy, Debug)]
pub enum DeviceChoice {
    /// The user has chosen it.
    Given(Device),
    /// The first GPU, as the CUDA runtime assumes, if there is one. If that is a poor guess, the rank's first call
    /// chooses instead, and the rank stages.
    First,
}

/// A binding's defaults. A small test on one host also uses it to take the paths of a large job.
#[derive(Clone, Copy, Debug)]
pub struct DeviceTuning {
    /// A multiple of 256, to which all of a rank's buffers are scaled. Every rank uses the same.
    pub chunk: usize,
    /// Whether to reduce floating-point values within peer groups first, as between hosts.
    pub as_several_hosts: bool,
    /// This holds unless `IGNIS_CUDA_ON_FAILURE` is set.
    pub on_failure: OnFailure,
}

impl Default for DeviceTuning {
    fn default() -> Self {
        Self { chunk: 2 << 20, as_several_hosts: false, on_failure: OnFailure::Keep }
    }
}

/// One of the calls for [`DeviceExecutor::queue_together`].
pub struct DeviceCall<'a> {
    /// The rank that makes the call.
    pub executor: &'a DeviceExecutor,
    /// What the call does.
    pub work: Work,
    /// At least one stream. The call runs after the earlier work of all, and before the later work of all.
    pub streams: Vec<&'a Stream>,
}

/// Runs calls on GPU memory through a host communicator, which must outlive it.
///
/// The calls reach that communicator later, from the proxy thread, so any direct call must wait for `drain`.
pub struct DeviceExecutor {
    host: Arc<Executor>,
    pub(crate) topology: Arc<DeviceTopology>,
    /// A communicator of each peer group's first rank.
    leaders: Option<HostCommunicator>,
    /// The first call sets this if `new` was given no GPU.
    enqueuer: OnceLock<Enqueuer>,
    on_failure: OnFailure,
    /// How many collectives have been made, refused or captured, in GPU or host memory.
    collectives: AtomicU64,
    /// More of them, which were counted under the lock of the host's engine, with no atomic addition.
    locked_collectives: AtomicU64,
}

impl DeviceExecutor {
    /// Every rank calls this together, and it blocks until they have. It may wait for work on the GPU.
    pub(crate) fn new(
        communicator: &HostCommunicator,
        choice: DeviceChoice,
        tuning: DeviceTuning,
        interrupted: Interrupted<'_>,
    ) -> Result<Self> {
        let host = communicator.executor();
        host.state.check_process()?;
        free_unused();
        if IN_FLIGHT.load(SeqCst) == 0 {
            // This waits for the GPU, which is safe only while none of our calls can be waiting there.
            super::window::UNUSED.free();
        }
        let connect = || {
            let mut setup = Setup::begin(communicator, choice, interrupted)?;
            let (topology, device) = (Arc::new(DeviceTopology::connect(&mut setup, tuning)?), setup.device);
            let on_failure = setup.settings.on_failure.unwrap_or(tuning.on_failure);
            let (host, enqueuer, collectives) = (Arc::clone(host), OnceLock::new(), 0.into());
            let locked_collectives = 0.into();
            let mut this =
                Self { host, topology, leaders: None, enqueuer, on_failure, collectives, locked_collectives };
            if this.topology.has_leaders() {
                this.leaders = communicator.split(this.topology.is_leader().then_some(0), 0, interrupted)?;
            }
            // A program that has chosen no GPU may use only host memory. If not, its first call tries again.
            let is_needed = matches!(choice, DeviceChoice::Given(_)) || this.topology.signals.is_some();
            if let Some(Err(error)) = device.map(|device| this.enqueuer(device)).filter(|_| is_needed) {
                return Err(error);
            }
            if this.topology.signals.is_some() {
                // An allocation may wait for the GPU, where a faster rank's first kernel would be waiting for this one.
                setup.exchange(&())?;
            }
            Ok(this)
        };
        connect().map_err(|error: Error| host.state.fail(error.on_rank(host.state.rank)))
    }

    /// Returns the enqueuer, and makes it on `device` if there is none yet.
    fn enqueuer(&self, device: Device) -> Result<&Enqueuer> {
        if let Some(enqueuer) = self.enqueuer.get() {
            return Ok(enqueuer);
        }
        let leaders = self.leaders.as_ref().map(|leaders| Arc::clone(leaders.executor()));
        let made = Enqueuer::new(Proxy::new(&self.host, leaders, &self.topology, device, self.on_failure)?)?;
        let enqueuer = self.enqueuer.get_or_init(|| made);
        self.host.record_at_exit(Arc::downgrade(&enqueuer.proxy) as _);
        Ok(enqueuer)
    }

    /// This rank's GPU, once it has one.
    pub fn device(&self) -> Option<Device> {
        Some(self.enqueuer.get()?.proxy.control.device)
    }

    /// What waits for late ranks, and why a faster way was passed over.
    pub fn waiting(&self) -> (Waiting, Option<&str>) {
        (self.topology.waiting(), self.topology.waiting_reason.as_deref())
    }

    /// Queues calls on their streams, even those of several ranks, and returns the first refusal. A bad argument
    /// refuses them all. If a call fails later, its communicator's error is set before the stream moves on.
    ///
    /// # Safety
    /// Each call's memory stays allocated until its streams have passed the call, in every replay if it is captured.
    pub unsafe fn queue_together(calls: Vec<DeviceCall<'_>>) -> Result<()> {
        calls.iter().try_for_each(|call| call.executor.host.state.check_process())?;
        let admit = |DeviceCall { executor, work, streams }| {
            let is_collective = work.is_collective();
            let ordinal = if is_collective { executor.count_collective() } else { 0 };
            (executor, is_collective, executor.admit(work, ordinal, streams))
        };
        let mut checked: SmallVec<[_; 1]> = calls.into_iter().map(admit).collect();
        let mut errors = checked.iter().filter_map(|it| it.2.as_ref().err());
        if let Some(error) = errors.find(|error| error.kind() == ErrorKind::InvalidArgument).cloned() {
            checked.iter_mut().for_each(|it| it.2 = Err(error.clone()));
        }
        let (mut outcome, mut admitted) = (Ok(()), Vec::new());
        for (executor, is_collective, call) in checked {
            match call {
                Ok(call) => admitted.push(call),
                Err(error) => {
                    outcome = outcome.and(Err(error));
                    if is_collective {
                        admitted.extend(executor.refuse_or_defer());
                    }
                }
            }
        }
        // SAFETY: the caller keeps each call's memory.
        outcome.and(unsafe { enqueue_together(admitted) })
    }

    /// Returns the number of a new collective. Kernels compare these, since they cannot see the flight recorder.
    #[inline]
    pub(crate) fn count_collective(&self) -> u64 {
        self.collectives.fetch_add(1, Relaxed) + 1 + self.locked_collectives.load(Relaxed)
    }

    /// Counts a collective on the host.
    #[inline]
    pub(crate) fn count_host_collective(&self, holds_engine: bool) {
        match holds_engine {
            true => self.locked_collectives.store(self.locked_collectives.load(Relaxed) + 1, Relaxed),
            false => _ = self.count_collective(),
        }
    }

    /// Checks a call, and reserves the proxy thread for it. This may run a user's code, so it holds no lock.
    fn admit<'a>(&'a self, work: Work, ordinal: u64, streams: Vec<&'a Stream>) -> Result<Admitted<'a>> {
        let (rank, size) = (self.topology.rank, self.topology.size);
        self.host.fault().map_or(Ok(()), Err)?;
        if self.enqueuer.get().is_none() {
            // The first call of a rank with no GPU allocates, which a capture does not allow.
            streams[0].refuse_capture()?;
        }
        let enqueuer = self.enqueuer(streams[0].device())?;
        let device = enqueuer.proxy.control.device;
        if let Some(other) = streams.iter().map(|stream| stream.device()).find(|&other| other != device) {
            let (ours, theirs) = (device.ordinal(), other.ordinal());
            let message = format!("rank {rank} works on GPU {ours}, but the stream is on GPU {theirs}");
            return Err(invalid(message));
        }
        let (call, factor_address) = match work {
            Work::Collective(call) => (call, None),
            Work::ScaledByDevice(call, address) => (call, Some(address)),
            Work::Refused(error) => return Err(error),
            Work::Messages(messages) => {
                let checked = messages.iter().map(|message| check_message(message, size, device));
                let checked = checked.collect::<Result<Vec<_>>>()?;
                check_messages_to_self(rank, &checked)?;
                let timeout = messages.iter().filter_map(|message| message.timeout).max();
                return enqueuer.admit(CheckedWork::Messages(checked, timeout), ordinal, streams);
            }
        };
        if let Some(compression) = call.compression {
            return Err(invalid(format!(
                "{compression} compression is for host memory, not GPU memory; make this call without it"
            )));
        }
        let mut call = call.check(rank, size)?;
        if call.request.pair.is_some() {
            let (op, element) = (call.request.op, call.element);
            return Err(invalid(format!(
                "the {op} of {element} is for host memory, not GPU memory; copy the buffer to the host"
            )));
        }
        let (data_type, mut factor) = (call.request.data_type, call.factor.map(Factor::Value));
        let is_one_buffer = (call.input.start, call.input.bytes) == (call.output.start, call.output.bytes);
        if !is_one_buffer {
            call.input = check_memory("input", call.input, false, data_type, device)?;
        }
        call.output = check_memory(
            if is_one_buffer { "buffer" } else { "output" },
            call.output,
            true,
            data_type,
            device,
        )?;
        call.input = if is_one_buffer { call.output } else { call.input };
        if let Some(address) = factor_address {
            let found = check_memory(
                "factor",
                Region::new(address as _, data_type.size()),
                false,
                data_type,
                device,
            )?;
            factor = call.request.collective.reduces().then_some(Factor::OnDevice(found.address()));
        }
        enqueuer.admit(CheckedWork::Collective(call, factor), ordinal, streams)
    }

    /// Uses up the number of a collective that was refused, after the calls that are already queued.
    pub(crate) fn refuse(&self) {
        self.count_collective();
        if let Some(refusal) = self.refuse_or_defer() {
            // SAFETY: a refusal has no memory.
            let _ = unsafe { enqueue_together(vec![refusal]) };
        }
    }

    /// Uses up a collective's number now if no call is ahead of it. Otherwise the proxy thread must do so.
    fn refuse_or_defer(&self) -> Option<Admitted<'_>> {
        if self.host.fault().is_some() {
            return None;
        }
        if self.is_idle() {
            self.host.refuse();
            return None;
        }
        self.enqueuer.get()?.admit(CheckedWork::Refused, 0, Vec::new()).ok()
    }

    /// The communicator's error. This asks the driver, as the proxy cannot, whether work on the GPU has
    /// failed: no stream of that GPU would ever move again.
    pub(crate) fn error(&self) -> Option<Error> {
        self.host.fault().or_else(|| {
            let enqueuer = self.enqueuer.get()?;
            if let Some(error) =
                enqueuer.proxy.signals().filter(|it| it.has_given_up()).and_then(|it| it.fault(None))
            {
                return Some(self.host.state.fail(error));
            }
            let (error, rank) = (enqueuer.last_driven.is_complete().err()?, self.topology.rank);
            let message = format!("work on the GPU of rank {rank} has failed: {error}");
            Some(self.host.state.fail(Error::about(ErrorKind::System, [rank], message)))
        })
    }

    /// Whether the proxy thread has finished with every call so far. It knows of no replay that has yet to run.
    #[inline]
    pub(crate) fn is_idle(&self) -> bool {
        let is_idle = |proxy: &Proxy| {
            proxy.is_idle() || {
                proxy.record_ended();
                proxy.is_idle()
            }
        };
        self.enqueuer.get().is_none_or(|enqueuer| is_idle(&enqueuer.proxy))
    }

    /// Blocks until the proxy thread has finished with every call, which needs the streams to reach them.
    pub(crate) fn drain(&self) {
        /// A shorter wait does not ask whether the GPU has failed, since that takes the driver's locks.
        const ASK_GPU_AFTER: Duration = Duration::from_millis(10);
        let mut begun = None;
        while self.host.state.check_process().is_ok() && !self.is_idle() {
            let waited = begun.get_or_insert_with(Instant::now).elapsed();
            if waited >= ASK_GPU_AFTER {
                self.error();
            }
            back_off(waited);
        }
    }

    /// Blocks until the replays that have been launched have run. Their streams are not known, so while a graph
    /// exists this waits for the whole GPU.
    pub(crate) fn await_replays(&self) {
        let Some(proxy) = self.enqueuer.get().map(|enqueuer| &enqueuer.proxy) else { return };
        let has_graphs = proxy.graphs.load(SeqCst) > 0 && self.host.fault().is_none();
        if has_graphs
            && self.host.state.check_process().is_ok()
            && proxy.control.device.synchronize().is_err()
        {
            self.error();
        }
    }

    /// Blocks until the streams have passed every call so far, or the communicator has failed.
    pub(crate) fn synchronize(&self) -> Result<()> {
        self.drain();
        self.host.fault().map_or(Ok(()), Err)?;
        let waited = self.enqueuer.get().map_or(Ok(()), |enqueuer| enqueuer.last_driven.synchronize());
        self.error().map_or_else(|| Ok(waited?), Err)
    }
}

/// Dropping aborts calls in flight, and waits for no peer and no stream.
impl Drop for DeviceExecutor {
    fn drop(&mut self) {
        let state = &self.host.state;
        if state.check_process().is_err() {
            return mem::forget((self.enqueuer.take(), Arc::clone(&self.topology)));
        }
        if !self.is_idle() {
            let message = format!("rank {} dropped its communicator during a call on the GPU", state.rank);
            state.fail(Error::about(ErrorKind::Aborted, [state.rank], message));
        }
        if self.host.fault().is_some() {
            self.topology.leak_legacy_windows();
        }
        if let Some(enqueuer) = self.enqueuer.take() {
            enqueuer.stop();
        }
    }
}
