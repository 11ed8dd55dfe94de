//! What a rank says at the rendezvous. The four rounds settle who is there, who has offered its leader a
//! segment, whose segments the leaders could read, and where everyone listens.

#![forbid(unsafe_code)]

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use ignis_os::{local, process};
use serde::{Deserialize, Serialize};

use super::client::{Client, REPORT_TIMEOUT};
use super::{RendezvousAddress, Stop, locality};
use crate::base::error::name_ranks;
use crate::base::log::log;
use crate::base::settings::{Settings, unreadable};
use crate::base::{MOST_RANKS, hex, random};
use crate::endpoint::{InterfaceOptions, Port, Roster};
use crate::model::call::{check_rank, invalid};
use crate::model::topology::{Place, Topology};
use crate::net::{Binding, Key};
use crate::transport::{self, TransportFactory};
use crate::{Error, ErrorKind, Result, algorithm};

const HEARTBEATS_PER_TIMEOUT: u32 = 5;

#[derive(Serialize, Deserialize)]
pub(super) struct RankInfo {
    /// Makes the job's key unguessable from outside, even with no secret.
    nonce: [u8; 16],
    host: [u8; 16],
    process: u32,
    /// Random, and equal for the threads of one process.
    process_token: u64,
    /// Names the socket on which it takes offers of segments, or says why it cannot share memory.
    sharing: Result<[u8; 12], String>,
    /// A bit for each processor that it may run on.
    processors: Vec<u8>,
    /// Its own address and the rendezvous's, if it came over a network.
    route: Option<(IpAddr, IpAddr)>,
    /// Settings that all ranks must have alike.
    shared_settings: [String; 3],
    peer_timeout: Duration,
}

pub(crate) fn check_size(rank: usize, size: usize) -> Result<()> {
    if size == 0 || size > MOST_RANKS {
        return Err(invalid(format!("a communicator has 1 to {MOST_RANKS} ranks, not {size}")));
    }
    check_rank("rank", rank, size).map(drop)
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
        settings: Arc::new(settings),
    };
    Ok((roster, port))
}

/// If there is a `problem`, this only tells the other ranks of it.
pub(crate) fn join(
    rendezvous: &RendezvousAddress,
    rank: usize,
    size: usize,
    settings: Settings,
    problem: Result<()>,
    stop: Stop<'_>,
) -> Result<(Roster, Port)> {
    let requested = problem.and_then(|()| settings.interface.as_deref().map(Binding::requested).transpose());
    let timeout = if requested.is_ok() { settings.timeout } else { Some(REPORT_TIMEOUT) };
    let client = Client::connect(rendezvous, rank, size, timeout, stop);
    let mut client = client.map_err(|error| requested.clone().err().unwrap_or(error))?;
    let requested = client.or_tell(requested)?;
    client.meet(rendezvous.key, settings, requested)
}

impl Client<'_> {
    fn meet(mut self, key: Key, settings: Settings, requested: Option<Binding>) -> Result<(Roster, Port)> {
        let name = random();
        let listener = locality::probe().and_then(|()| local::Listener::bind(&proof_name(name)));
        let info = self.info(&settings, listener.as_ref().map(|_| name).map_err(ToString::to_string));
        let infos = self.round(&info)?;
        for (rank, info) in infos.iter().enumerate() {
            if let Some((first, its)) =
                infos[0].shared_settings.iter().zip(&info.shared_settings).find(|(first, its)| first != its)
            {
                let message =
                    format!("rank 0 has {first}, but rank {rank} has {its}; give all ranks the same");
                return Err(self.tell(Error::about(ErrorKind::Mismatch, [0, rank], message)));
            }
        }
        let key = key.derive(&infos.iter().map(|info| info.nonce).collect::<Vec<_>>());
        let domains = self.find_domains(&infos, listener.ok(), &key, transport::required(&settings)?)?;

        let needs_tcp = domains.iter().any(|&domain| domain != 0);
        let binding = needs_tcp.then(|| choose_binding(&infos, self.rank, requested, &settings)).transpose();
        let heartbeat =
            infos.iter().map(|info| info.peer_timeout).min().unwrap_or_default() / HEARTBEATS_PER_TIMEOUT;
        let (rank, own) = (self.rank, &infos[self.rank]);
        let topology = Arc::new(Topology::new(places(&infos, &domains), settings.reproducible));
        let options = InterfaceOptions {
            thread: infos[..rank]
                .iter()
                .filter(|it| (it.process, it.process_token) == (own.process, own.process_token))
                .count(),
            is_local: domains.iter().filter(|&&domain| domain == domains[rank]).count() > 1,
            binding: self.or_tell(binding)?,
        };
        let port = self.or_tell(Port::reserve(options, &settings, self.size, key))?;
        let members = self.round(&(port.address().clone(), port.number))?;
        // The rendezvous sends one more message once every rank has its reply.
        drop(self.reply());
        log!(DEBUG, rank, size = self.size, place = ?topology.places[rank], address = ?port.address().tcp, "joined");
        let members = members.into_iter().map(|(address, port)| (Arc::new(address), port)).collect();
        Ok((Roster { rank, identity: key, settings: Arc::new(settings), topology, members, heartbeat }, port))
    }

    fn info(&self, settings: &Settings, sharing: Result<[u8; 12], String>) -> RankInfo {
        const MOST_PROCESSORS: usize = 4096;
        static PROCESS_TOKEN: LazyLock<u64> = LazyLock::new(|| u64::from_le_bytes(random()));
        let mut processors = Vec::new();
        for processor in
            process::allowed_processors().into_iter().filter(|&processor| processor < MOST_PROCESSORS)
        {
            processors.resize(processors.len().max(processor / 8 + 1), 0);
            processors[processor / 8] |= 1 << (processor % 8);
        }
        let route = self.channel.socket.local_address().zip(self.channel.socket.peer_address());
        RankInfo {
            nonce: random(),
            host: blake3::hash(process::host_hint().as_bytes()).as_bytes().as_chunks().0[0],
            process: std::process::id(),
            process_token: *PROCESS_TOKEN,
            sharing,
            processors,
            route: route.map(|(own, far)| (own.ip(), far.ip())).filter(|(_, far)| !far.is_loopback()),
            shared_settings: [
                format!(
                    "IGNIS_TRANSPORT={}",
                    transport::required(settings).ok().flatten().map_or("auto", |it| it.name())
                ),
                format!("IGNIS_ALGORITHM={}", algorithm::check(settings).unwrap_or("auto")),
                format!("IGNIS_REPRODUCIBLE={}", u8::from(settings.reproducible)),
            ],
            peer_timeout: settings.peer_timeout,
        }
    }

    /// For each rank, the first of those that it uses shared memory with.
    fn find_domains(
        &mut self,
        infos: &[RankInfo],
        listener: Option<local::Listener>,
        key: &Key,
        required: Option<&dyn TransportFactory>,
    ) -> Result<Vec<usize>> {
        let wanted = required.is_none_or(|it| it.needs_shared_memory());
        let mut first = HashMap::new();
        let lead = |(rank, info): (usize, &RankInfo)| {
            if wanted && info.sharing.is_ok() { *first.entry(info.host).or_insert(rank) } else { rank }
        };
        let leaders: Vec<usize> = infos.iter().enumerate().map(lead).collect();
        let leader = &infos[leaders[self.rank]];
        let offer = leader.sharing.as_ref().ok().filter(|_| leaders[self.rank] != self.rank);
        let offer = offer.map(|&name| {
            locality::offer(&proof_name(name), leader.process, key, self.rank, &self.waiter.doorbell)
        });
        let problems =
            self.round(&offer.as_ref().and_then(|offer| offer.as_ref().err()).map(ToString::to_string))?;

        let followers: Vec<usize> = (0..self.size)
            .filter(|&rank| rank != self.rank && leaders[rank] == self.rank && problems[rank].is_none())
            .collect();
        let proven = listener.map_or(Vec::new(), |listener| {
            locality::examine(&listener, followers.len(), key, &self.waiter.doorbell)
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
    // For each host: its first rank, its ranks, and the processors that they have between them.
    let mut hosts: HashMap<[u8; 16], (usize, usize, Vec<u8>)> = HashMap::new();
    for (rank, info) in infos.iter().enumerate() {
        let (_, ranks, processors) = hosts.entry(info.host).or_insert((rank, 0, Vec::new()));
        *ranks += 1;
        processors.resize(processors.len().max(info.processors.len()), 0);
        processors.iter_mut().zip(&info.processors).for_each(|(all, own)| *all |= own);
    }
    let place = |(info, &domain): (&RankInfo, &usize)| {
        let (host, ranks, processors) = &hosts[&info.host];
        let processors = processors.iter().map(|bits| bits.count_ones() as usize).sum::<usize>();
        Place { domain, host: *host, oversubscription: ranks.div_ceil(processors.max(1)) }
    };
    infos.iter().zip(domains).map(place).collect()
}

/// Listens beyond loopback only if some rank is on another host.
fn choose_binding(
    infos: &[RankInfo],
    rank: usize,
    requested: Option<Binding>,
    settings: &Settings,
) -> Result<Binding> {
    let spans_hosts =
        infos.iter().any(|info| info.route.is_some()) && infos.iter().any(|info| info.host != infos[0].host);
    match (requested, &settings.interface) {
        (Some(binding), Some(interface)) if spans_hosts && binding.is_loopback() => Err(unreadable(
            "IGNIS_INTERFACE",
            interface,
            "ranks on other hosts cannot reach a loopback address",
        )),
        (Some(binding), _) => Ok(binding),
        _ if !spans_hosts => Ok(Binding::loopback()),
        _ => {
            // Addresses that are known to work: the one that reached the rendezvous, and, on its own
            // host, those at which the others reached it.
            let routes =
                infos.iter().filter(|info| info.host != infos[rank].host).filter_map(|info| info.route);
            let own = crate::net::interfaces()?;
            let reached = routes.map(|(_, far)| far).filter(|far| own.iter().any(|(_, ip)| ip == far));
            Binding::everywhere(&reached.chain(infos[rank].route.map(|(own, _)| own)).collect::<Vec<_>>())
        }
    }
}
