//! What a rank says at the rendezvous. The first four rounds settle who is there, who has offered its leader a
//! segment, whose segments the leaders could read, and where everyone listens.

#![forbid(unsafe_code)]

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ignis_os::limits::{describe, is_exhaustion};
use ignis_os::{local, process};
use serde::{Deserialize, Serialize};

use super::client::Client;
use super::protocol::ProcessKey;
use super::quota::Quotas;
use super::{Applicant, Launch, RendezvousAddress, locality};
use crate::base::error::name_ranks;
use crate::base::log::log;
use crate::base::settings::{HostRanks, Settings, unreadable};
use crate::base::{MOST_RANKS, hex, lock, random};
use crate::endpoint::{InterfaceOptions, Port, Roster};
use crate::model::call::{check_rank, invalid};
use crate::model::topology::{Place, Topology};
use crate::net::{Binding, Exposure, Key, SilenceLimits};

use crate::{Error, ErrorKind, Result, algorithm, transport};

/// How long a rank that cannot join looks for the rendezvous, to tell the others why.
const REPORT_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Serialize, Deserialize)]
pub(super) struct RankInfo {
    /// Makes the job's key unguessable from outside, even with no secret.
    nonce: [u8; 16],
    host: [u8; 16],
    process: ProcessKey,
    /// Names the socket on which it takes offers of segments, or says why it cannot share memory.
    sharing: Result<[u8; 12], String>,
    /// A bit for each processor that it may run on.
    processors: Vec<u8>,
    numa_node: Option<u32>,
    cache: Option<u32>,
    quotas: Quotas,
    /// Its own address and the rendezvous's, if it came over a network.
    route: Option<(IpAddr, IpAddr)>,
    /// Settings that all ranks must have alike.
    shared_settings: [String; 4],
    limits: SilenceLimits,
}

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
        let infos = self.round(&info)?;
        // Every rank has arrived by now, so every rank hears the cause.
        let listener = self.share_or_tell(listener, &settings)?;
        for (rank, info) in infos.iter().enumerate() {
            if let Some((first, its)) =
                infos[0].shared_settings.iter().zip(&info.shared_settings).find(|(first, its)| first != its)
            {
                let message =
                    format!("rank 0 has {first}, but rank {rank} has {its}; give all ranks the same");
                return Err(self.tell(Error::about(ErrorKind::Mismatch, [0, rank], message)));
            }
        }
        let key = rendezvous.key.derive(&infos.iter().map(|info| info.nonce).collect::<Vec<_>>());
        let domains = self.find_domains(&infos, listener.ok(), &key, &settings)?;

        let needs_tcp = domains.iter().any(|&domain| domain != 0);
        let binding = needs_tcp.then(|| choose_binding(&infos, self.rank, requested, &settings)).transpose();
        let limits = SilenceLimits::of(&settings);
        let heartbeat = infos.iter().map(|info| info.limits).fold(limits, SilenceLimits::min).heartbeat();
        let (rank, own) = (self.rank, &infos[self.rank]);
        let topology = Arc::new(Topology::new(places(&infos, &domains), settings.reproducible));
        let options = InterfaceOptions {
            thread: infos[..rank].iter().filter(|it| it.process == own.process).count(),
            is_local: domains.iter().filter(|&&domain| domain == domains[rank]).count() > 1,
            binding: self.or_tell(binding)?,
            is_encrypted: settings.encrypt,
            agent: None,
        };
        let nodes = |infos: &[RankInfo]| -> Box<[_]> {
            infos.iter().filter(|it| it.host == own.host).map(|it| it.numa_node).collect()
        };
        settings.met_on_host = Some(HostRanks { index: nodes(&infos[..rank]).len(), nodes: nodes(&infos) });
        let port = self.or_tell(Port::reserve(options, &settings, self.size, key))?;
        let members = self.round(&(port.address().clone(), port.number))?;

        log!(DEBUG, rank, size = self.size, place = ?topology.places[rank], address = ?port.address().tcp, "joined");
        let members = members.into_iter().map(|(address, port)| (Arc::new(address), port)).collect();
        let (settings, limits, naming) = (Arc::new(settings), Mutex::new(limits), Mutex::default());
        Ok((Roster { rank, identity: key, settings, topology, members, heartbeat, limits, naming }, port))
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
        RankInfo {
            nonce: random(),
            host: blake3::hash(host.as_bytes()).as_bytes().as_chunks().0[0],
            process: ProcessKey::own(),
            sharing,
            processors,
            numa_node: ignis_os::numa::own_node(),
            cache: ignis_os::numa::own_cache(),
            quotas: Quotas::of_this_process(),
            route: route.map(|(own, far)| (own.ip(), far.ip())).filter(|(_, far)| !far.is_loopback()),
            shared_settings: [
                rendezvous.kind.into(),
                format!(
                    "IGNIS_TRANSPORT={}",
                    transport::required(settings).ok().flatten().map_or("auto", |it| it.name())
                ),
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

    /// For each rank, the first of those that it uses shared memory with.
    fn find_domains(
        &mut self,
        infos: &[RankInfo],
        listener: Option<local::Listener>,
        key: &Key,
        settings: &Settings,
    ) -> Result<Vec<usize>> {
        let required = transport::required(settings)?;
        let wanted = required.is_none_or(|it| it.needs_shared_memory());
        let mut first = HashMap::new();
        let lead = |(rank, info): (usize, &RankInfo)| {
            if wanted && info.sharing.is_ok() { *first.entry(info.host).or_insert(rank) } else { rank }
        };
        let leaders: Vec<usize> = infos.iter().enumerate().map(lead).collect();
        let leader = &infos[leaders[self.rank]];
        let offer = leader.sharing.as_ref().ok().filter(|_| leaders[self.rank] != self.rank);
        let offer = offer.map(|&name| {
            locality::offer(&proof_name(name), leader.process.id, key, self.rank, &self.doorbell)
        });
        let offer = self.share_or_tell(offer.transpose(), settings)?;
        let problems = self.round(&offer.as_ref().err().map(describe))?;

        let followers: Vec<usize> = (0..self.size)
            .filter(|&rank| rank != self.rank && leaders[rank] == self.rank && problems[rank].is_none())
            .collect();
        let proven = listener.map_or(Ok(Vec::new()), |listener| {
            locality::examine(&listener, followers.len(), key, &self.doorbell)
        });
        let proven = self.share_or_tell(proven, settings)?.unwrap_or_else(|error| {
            log!(WARN, rank = self.rank, "this rank cannot share memory: {}", describe(&error));
            Vec::new()
        });
        let unproven: Vec<usize> = followers.into_iter().filter(|rank| !proven.contains(rank)).collect();
        let unproven: BTreeSet<usize> = self.round(&unproven)?.into_iter().flatten().collect();

        let why_apart = |rank: usize| {
            let unread =
                unproven.contains(&rank).then(|| format!("rank {} cannot read its memory", leaders[rank]));
            infos[rank].sharing.clone().err().or_else(|| problems[rank].clone()).or(unread)
        };
        let domains: Vec<usize> =
            (0..self.size).map(|rank| if why_apart(rank).is_some() { rank } else { leaders[rank] }).collect();
        if let Some(why) = why_apart(self.rank).filter(|_| wanted) {
            log!(WARN, rank = self.rank, "this rank cannot share memory: {why}");
        }
        let apart: Vec<usize> = (0..self.size).filter(|&rank| domains[rank] != 0).collect();
        if let Some(required) = required.filter(|_| wanted && !apart.is_empty()) {
            let why = (0..self.size)
                .find_map(|rank| Some(format!("rank {rank}: {}", why_apart(rank)?)))
                .unwrap_or("it is on another host".into());
            let remedy = format!("rank 0 shares no memory with {} ({why}); use auto", name_ranks(&apart));
            let message = unreadable("IGNIS_TRANSPORT", required.name(), remedy).to_string();
            return Err(self.tell(Error::about(ErrorKind::InvalidSetting, apart, message)));
        }
        Ok(domains)
    }
}

fn proof_name(name: [u8; 12]) -> String {
    format!("ignis-proof-{}", hex(&name))
}

pub(super) fn places(infos: &[RankInfo], domains: &[usize]) -> Vec<Place> {
    struct Host<'a> {
        first_rank: usize,
        /// One for each of its ranks.
        quotas: Vec<&'a Quotas>,
        /// The processors that its ranks have between them.
        processors: Vec<u8>,
    }
    let (mut hosts, mut indices) = (HashMap::new(), Vec::new());
    for (rank, info) in infos.iter().enumerate() {
        let new = Host { first_rank: rank, quotas: Vec::new(), processors: Vec::new() };
        let Host { quotas, processors, .. } = hosts.entry(info.host).or_insert(new);
        indices.push(quotas.len());
        quotas.push(&info.quotas);
        processors.resize(processors.len().max(info.processors.len()), 0);
        processors.iter_mut().zip(&info.processors).for_each(|(all, own)| *all |= own);
    }
    let place = |((info, &domain), index_on_host): ((&RankInfo, &usize), usize)| {
        let Host { first_rank, quotas, processors } = &hosts[&info.host];
        let processors = processors.iter().map(|bits| bits.count_ones() as usize).sum::<usize>();
        let crowding = info.quotas.crowding(quotas, processors);
        let oversubscription = quotas.len().div_ceil(processors.max(1)).max(crowding);
        let (host, is_throttled, node, cache) = (*first_rank, crowding > 1, info.numa_node, info.cache);
        Place { domain, host, oversubscription, is_throttled, index_on_host, node, cache }
    };
    infos.iter().zip(domains).zip(indices).map(place).collect()
}

/// Listens beyond loopback only if some rank is on another host, or an address is forwarded.
fn choose_binding(
    infos: &[RankInfo],
    rank: usize,
    requested: Option<Binding>,
    settings: &Settings,
) -> Result<Binding> {
    let routes = || infos.iter().filter_map(|info| Some((info, info.route?)));
    let interfaces = if routes().next().is_some() { crate::net::interfaces()? } else { Vec::new() };
    let is_ours = |address: IpAddr| interfaces.iter().any(|(_, ip)| *ip == address);
    // Clones of one machine have equal hints, but not equal addresses.
    let is_elsewhere = |info: &RankInfo, own: IpAddr| info.host != infos[rank].host || !is_ours(own);
    let spans_hosts = routes()
        .any(|(info, (own, far))| is_elsewhere(info, own) || !is_ours(far) && requested.is_none())
        || routes().next().is_some() && infos.iter().any(|info| info.host != infos[0].host);
    let exposure = Exposure::read(settings)?;
    let is_direct = !exposure.is_forwarded();
    let binding = match (requested, &settings.interface) {
        (Some(binding), Some(wanted)) if spans_hosts && is_direct && binding.is_loopback() => {
            let remedy = "ranks on other hosts cannot reach a loopback address";
            return Err(unreadable(wanted.variable, &wanted.value, remedy));
        }
        (Some(binding), _) => binding,
        _ if !spans_hosts && is_direct => Binding::loopback(),
        _ => {
            // Addresses that are known to work: the one that reached the rendezvous, and, on its own
            // host, those at which the others reached it.
            let remote = routes().filter(|&(info, (own, _))| is_elsewhere(info, own));
            let reached = remote.map(|(_, (_, far))| far).filter(|&far| is_ours(far));
            Binding::everywhere(&reached.chain(infos[rank].route.map(|(own, _)| own)).collect::<Vec<_>>())?
        }
    };
    Ok(binding.exposed(exposure))
}
