//! A rank's steps through the [rounds](super::rounds) that make the roster.

#![forbid(unsafe_code)]

use std::io;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ignis_os::limits::{describe, is_exhaustion};
use ignis_os::{local, process};

use super::client::{Client, unreadable_reply};
use super::protocol::ProcessKey;
use super::quota::Quotas;
use super::rounds::{Introduction, Placement, Ports, RankInfo};
use super::table::{Forwarder, Member, Own, ROOTS};
use super::{Applicant, Launch, RendezvousAddress, locality};
use crate::base::log::log;
use crate::base::settings::Settings;
use crate::base::{MOST_RANKS, hex, lock, random};
use crate::endpoint::{InterfaceOptions, Port, Roster};
use crate::model::call::{check_rank, invalid};
use crate::model::topology::Topology;
use crate::net::{Binding, Key, SilenceLimits};
use crate::{Error, ErrorKind, Result, algorithm, transport};

/// How long a rank that cannot join looks for the rendezvous, to tell the others why.
const REPORT_TIMEOUT: Duration = Duration::from_secs(3);

pub(crate) fn check_size(rank: usize, size: usize) -> Result<()> {
    if size == 0 || size > MOST_RANKS {
        return Err(invalid(format!("a communicator has 1 to {MOST_RANKS} ranks, not {size}")));
    }
    check_rank("rank", rank, size).map(drop)
}

/// Without a secret anyone could work out the keys of a launched job.
pub(crate) fn check_secret(launch: &Launch, settings: &Settings) -> Result<()> {
    let has_secret =
        if settings.token.is_some() { settings.secret().is_some() } else { launch.secret.is_some() };
    if settings.encrypt && launch.size > 1 && !has_secret { Err(Settings::lacks_secret()) } else { Ok(()) }
}

/// A communicator of one rank, which needs no socket.
pub(crate) fn alone(settings: Settings) -> Result<(Roster, Port)> {
    let key = Key::new(&random::<16>());
    let port = Port::reserve(InterfaceOptions::default(), &settings, 1, key)?;
    let roster = Roster {
        rank: 0,
        identity: key,
        topology: Arc::new(Topology::uniform(1, 1)),
        members: vec![(Arc::new(port.address().clone()), port.number)],
        heartbeat: settings.peer_timeout,
        limits: Mutex::new(SilenceLimits::of(&settings)),
        naming: Mutex::default(),
        settings: Arc::new(settings),
    };
    Ok((roster, port))
}

/// Tells the other ranks why a rank cannot join, if the rendezvous can be reached. Returns the first failure that
/// the rendezvous has heard of, if it is in another process and has said.
pub(crate) fn withdraw(
    rendezvous: &RendezvousAddress,
    rank: usize,
    size: usize,
    settings: &Settings,
    cause: Error,
) -> Option<Error> {
    if let Some(holder) = &rendezvous.holder {
        holder.withdraw(rank, size, &cause, None);
        return None;
    }
    // A rank that is about to return an error must not wait long for a rendezvous that may never open, or be lost too.
    let timeout = (!rendezvous.is_open || cause.kind() == ErrorKind::RankLost).then_some(REPORT_TIMEOUT);
    let limits = SilenceLimits { peer_timeout: settings.peer_timeout, pause_timeout: None };
    let applicant = Applicant {
        rank,
        size,
        is_encrypted: settings.encrypt,
        stop: &|| None,
        lease: None,
        awaited: Arc::default(),
    };
    once_there_is_room(|| Client::connect(rendezvous, &applicant, limits, timeout))?.report(&cause)
}

/// As [`withdraw`], for a launched rank that has lacked the resources to open or find the rendezvous.
pub(crate) fn withdraw_from_launch(launch: &Launch, settings: &Settings, cause: Error) {
    // Under torchrun, a second try would look for the next communicator's port, and the agent ends the job anyway.
    let find = || RendezvousAddress::of_launch(launch, settings, &|| None);
    if let Some(rendezvous) = (!launch.store_holds_port).then(|| once_there_is_room(find)).flatten() {
        withdraw(&rendezvous, launch.rank, launch.size, settings, cause);
    }
}

/// Repeats a step while it meets a limit. The endpoint thread may be about to end, and free what the step needs.
fn once_there_is_room<T>(step: impl Fn() -> Result<T>) -> Option<T> {
    let begun = Instant::now();
    loop {
        match step() {
            Err(error) if error.kind() == ErrorKind::System && begun.elapsed() < REPORT_TIMEOUT => {
                std::thread::sleep(Duration::from_millis(10))
            }
            outcome => return outcome.ok(),
        }
    }
}

impl Client<'_> {
    /// Makes the roster. The caller opens the port, and then concludes the join.
    pub(crate) fn meet(
        &mut self,
        rendezvous: &RendezvousAddress,
        mut settings: Settings,
        requested: Option<Binding>,
    ) -> Result<(Roster, Port)> {
        let host =
            self.or_tell(process::host_hint().map_err(|error| Error::system("identify this host", error)))?;
        let name = random();
        let listener = locality::probe().and_then(|()| local::Listener::bind(&proof_name(name)));
        let info = self.info(rendezvous, &settings, &host, listener.as_ref().map(|_| name).map_err(describe));
        let Introduction { nonce, leader, heartbeat } = self.round(&info)?;
        // Every rank has arrived by now, so every rank hears the cause.
        let listener = self.share_or_tell(listener, &settings)?;
        let (rank, size, key) = (self.rank, self.size, rendezvous.key.derive(&nonce));
        let placement = self.prove_locality(leader, listener.ok(), &key, &settings)?;
        if let Some(why) = &placement.why_apart {
            log!(WARN, rank, "this rank cannot share memory: {why}");
        }

        let source = info.route.map(|(own, _)| own);
        let binding = placement.routes.as_ref().map(|it| it.choose_binding(source, requested, &settings));
        let options = InterfaceOptions {
            thread: placement.thread,
            is_local: placement.is_local,
            binding: self.or_tell(binding.transpose())?,
            is_encrypted: settings.encrypt,
            agent: None,
        };
        settings.met_on_host = Some(placement.host_ranks(info.numa_node));
        let port = self.or_tell(Port::reserve(options, &settings, size, key))?;
        let roster =
            self.exchange_addresses(&port, Own { rank, key, settings: Arc::new(settings), heartbeat })?;
        log!(DEBUG, rank, size, place = ?roster.topology.places[rank], address = ?port.address().tcp, "joined");
        Ok((roster, port))
    }

    fn exchange_addresses(&mut self, port: &Port, own: Own) -> Result<Roster> {
        let table_port = (self.size > ROOTS).then(|| port.reserve_another());
        let table = table_port.as_ref().map(|port| port.number);
        let relatives =
            self.round(&Ports { address: port.address().clone(), communicator: port.number, table })?;
        self.forwarder = table_port
            .map(|port| Forwarder::open(port, own.clone(), self.size, relatives, Arc::clone(&self.doorbell)));
        let rows = postcard::from_bytes::<Vec<Member>>(&self.table()?).ok();
        let rows = self.or_tell(rows.filter(|rows| rows.len() == self.size).ok_or_else(unreadable_reply))?;
        // A rank that opened its port now would take a neighbour that still waits for the table for lost.
        if self.forwarder.is_some() {
            self.round::<()>(&())?;
        }
        Ok(own.roster(rows.into_iter().map(|row| (row.place, (Arc::new(row.address), row.port)))))
    }

    fn info(
        &self,
        rendezvous: &RendezvousAddress,
        settings: &Settings,
        host: &str,
        sharing: Result<[u8; 12], String>,
    ) -> RankInfo {
        const MOST_PROCESSORS: usize = 4096;

        let mut processors = Vec::new();
        for processor in
            process::allowed_processors().into_iter().filter(|&processor| processor < MOST_PROCESSORS)
        {
            processors.resize(processors.len().max(processor / 8 + 1), 0);
            processors[processor / 8] |= 1 << (processor % 8);
        }
        let route = lock(&self.connection).ends;
        let required = transport::required(settings).ok().flatten();
        RankInfo {
            nonce: random(),
            host: blake3::hash(host.as_bytes()).as_bytes().as_chunks().0[0],
            process: ProcessKey::own(),
            sharing,
            required: required.map(|it| (it.name().into(), it.needs_shared_memory())),
            processors,
            numa_node: ignis_os::numa::own_node(),
            cache: ignis_os::numa::own_cache(),
            quotas: Quotas::of_this_process(),
            route: route.map(|(own, far)| (own.ip(), far.ip())).filter(|(_, far)| !far.is_loopback()),
            shared_settings: [
                rendezvous.kind.into(),
                format!("IGNIS_TRANSPORT={}", required.map_or("auto", |it| it.name())),
                format!("IGNIS_ALGORITHM={}", algorithm::check(settings).unwrap_or("auto")),
                format!("IGNIS_REPRODUCIBLE={}", u8::from(settings.reproducible)),
            ],
            limits: SilenceLimits::of(settings),
        }
    }

    /// Passes on a step towards shared memory, unless it has met a limit and the settings allow no other transport.
    fn share_or_tell<T>(&mut self, step: io::Result<T>, settings: &Settings) -> Result<io::Result<T>> {
        match step {
            Err(error)
                if is_exhaustion(&error)
                    && transport::required(settings)?.is_some_and(|it| it.needs_shared_memory()) =>
            {
                self.or_tell(Err(Error::system("share memory", error)))
            }
            step => Ok(step),
        }
    }

    /// Offers this rank's leader a segment, or reads those of its followers.
    fn prove_locality(
        &mut self,
        leader: Option<([u8; 12], u32)>,
        listener: Option<local::Listener>,
        key: &Key,
        settings: &Settings,
    ) -> Result<Placement> {
        let offer = leader.map(|(name, process)| {
            locality::offer(&proof_name(name), process, key, self.rank, &self.doorbell)
        });
        let offer = self.share_or_tell(offer.transpose(), settings)?;
        let followers: Vec<usize> = self.round(&offer.as_ref().err().map(describe))?;
        let proven = listener.map_or(Ok(Vec::new()), |listener| {
            locality::examine(&listener, followers.len(), key, &self.doorbell)
        });
        let proven = self.share_or_tell(proven, settings)?.unwrap_or_else(|error| {
            log!(WARN, rank = self.rank, "this rank cannot share memory: {}", describe(&error));
            Vec::new()
        });
        self.round(&Vec::from_iter(followers.into_iter().filter(|rank| !proven.contains(rank))))
    }
}

fn proof_name(name: [u8; 12]) -> String {
    format!("ignis-proof-{}", hex(&name))
}
