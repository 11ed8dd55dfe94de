//! What each rank says in the rendezvous's rounds, and what the rendezvous answers.
//!
//! | Round | Each rank says | Its answer |
//! |---|---|---|
//! | 0 | [`RankInfo`] | [`Introduction`] |
//! | 1 | why it could not offer its leader a segment, if it could not | the ranks that have offered it one |
//! | 2 | those whose segments it could not read | [`Placement`] |
//! | 3 | [`Ports`] | [`Relatives`] |
//! | 4, if the table goes down a tree | nothing, once it has the table | nothing |
//! | the last | nothing, once it has reached its neighbours | nothing |
//!
//! A rank is told only what concerns it, so a round's answers take O(N) bytes in all. The one thing that every rank
//! needs whole is the [table](super::table).

#![forbid(unsafe_code)]

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::protocol::ProcessKey;
use super::quota::Quotas;
use super::routes::Routes;
use super::table::{self, Member, Relatives};
use crate::base::error::name_ranks;
use crate::base::settings::{HostRanks, unreadable};
use crate::endpoint::InterfaceAddress;
use crate::model::topology::Place;
use crate::net::{SilenceLimits, encode};
use crate::{Error, ErrorKind, Result};

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct RankInfo {
    /// Makes the job's key unguessable from outside, even with no secret.
    pub nonce: [u8; 16],
    pub host: [u8; 16],
    pub process: ProcessKey,
    /// Names the socket on which it takes offers of segments, or says why it cannot share memory.
    pub sharing: Result<[u8; 12], String>,
    /// The transport that its settings insist on, and whether that needs shared memory.
    pub required: Option<(String, bool)>,
    /// A bit for each processor that it may run on.
    pub processors: Vec<u8>,
    pub numa_node: Option<u32>,
    pub cache: Option<u32>,
    pub quotas: Quotas,
    /// Its own address and the rendezvous's, if it came over a network.
    pub route: Option<(IpAddr, IpAddr)>,
    /// Settings that all ranks must have alike.
    pub shared_settings: [String; 4],
    pub limits: SilenceLimits,
}

impl RankInfo {
    fn wants_shared_memory(&self) -> bool {
        self.required.as_ref().is_none_or(|&(_, needs_shared_memory)| needs_shared_memory)
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct Introduction {
    /// A hash of every rank's nonce.
    pub nonce: [u8; 32],
    /// The socket and the process of the rank to offer a segment to, unless this rank is the first of its host.
    pub leader: Option<([u8; 12], u32)>,
    /// The time between heartbeats, which suits the rank with the shortest peer timeout.
    pub heartbeat: Duration,
}

/// What a rank must know of the others to open its listeners.
#[derive(Serialize, Deserialize)]
pub(super) struct Placement {
    /// Why it shares no memory with its host's other ranks, although its settings allow that.
    pub why_apart: Option<String>,
    /// How many lower ranks are threads of its process.
    pub thread: usize,
    /// Whether any peer shares memory with it.
    pub is_local: bool,
    /// Given if any two ranks share no memory.
    pub routes: Option<Routes>,
    /// For each NUMA node, how many of its host's ranks are bound to it: those below this rank, and all.
    nodes: Vec<(Option<u32>, usize, usize)>,
}

impl Placement {
    /// The ranks of the host, in an order that keeps each on its side of this one, which is bound to `own_node`.
    pub fn host_ranks(&self, own_node: Option<u32>) -> HostRanks {
        let (mut nodes, mut above) = (Vec::new(), Vec::new());
        for &(node, below, all) in &self.nodes {
            nodes.extend(std::iter::repeat_n(node, below));
            above
                .extend(std::iter::repeat_n(node, all.saturating_sub(below + usize::from(node == own_node))));
        }
        HostRanks { index: nodes.len(), nodes: [nodes, vec![own_node], above].concat().into() }
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct Ports {
    pub address: InterfaceAddress,
    pub communicator: u32,
    /// The one that passes the table on, in a job that needs that.
    pub table: Option<u32>,
}

/// What the rendezvous keeps from round to round.
#[derive(Default)]
pub(super) struct Rounds {
    infos: Vec<RankInfo>,
    /// For each rank, the first of those that it hopes to share memory with.
    leaders: Vec<usize>,
    why_apart: Vec<Option<String>>,
    places: Vec<Place>,
    /// Every rank's [`Member`], encoded, once all have said where they listen.
    pub table: Option<Vec<u8>>,
}

impl Rounds {
    /// Each rank's answer, given each rank's payload. Call it for each round in turn, with the same number of payloads.
    pub fn answer(&mut self, round: usize, payloads: &[Vec<u8>]) -> Result<Vec<Vec<u8>>> {
        Ok(match round {
            0 => encode_each(self.introduce(decode_each(payloads)?)?),
            1 => encode_each(self.list_followers(decode_each(payloads)?)),
            2 => encode_each(self.place(decode_each(payloads)?)?),
            3 => encode_each(self.make_table(decode_each(payloads)?)),
            _ => vec![Vec::new(); payloads.len()],
        })
    }

    fn introduce(&mut self, infos: Vec<RankInfo>) -> Result<Vec<Introduction>> {
        for (rank, info) in infos.iter().enumerate() {
            if let Some((first, its)) =
                infos[0].shared_settings.iter().zip(&info.shared_settings).find(|(first, its)| first != its)
            {
                let message =
                    format!("rank 0 has {first}, but rank {rank} has {its}; give all ranks the same");
                return Err(Error::about(ErrorKind::Mismatch, [0, rank], message));
            }
        }
        let nonce = *blake3::hash(Vec::from_iter(infos.iter().map(|it| it.nonce)).as_flattened()).as_bytes();
        let limits = infos.iter().map(|info| info.limits).reduce(SilenceLimits::min);
        let heartbeat = limits.map_or(Duration::MAX, |limits| limits.heartbeat());
        let mut first = HashMap::new();
        let lead = |(rank, info): (usize, &RankInfo)| match info.wants_shared_memory() && info.sharing.is_ok()
        {
            true => *first.entry(info.host).or_insert(rank),
            false => rank,
        };
        self.leaders = infos.iter().enumerate().map(lead).collect();
        self.infos = infos;
        let introduce = |(rank, &leader): (usize, &usize)| {
            let RankInfo { sharing, process, .. } = &self.infos[leader];
            let leader = sharing.as_ref().ok().filter(|_| leader != rank).map(|&name| (name, process.id));
            Introduction { nonce, leader, heartbeat }
        };
        Ok(self.leaders.iter().enumerate().map(introduce).collect())
    }

    fn list_followers(&mut self, problems: Vec<Option<String>>) -> Vec<Vec<usize>> {
        let mut followers = vec![Vec::new(); problems.len()];
        for (rank, (info, problem)) in self.infos.iter().zip(problems).enumerate() {
            if self.leaders[rank] != rank && problem.is_none() {
                followers[self.leaders[rank]].push(rank);
            }
            self.why_apart.push(info.sharing.clone().err().or(problem));
        }
        followers
    }

    fn place(&mut self, unproven: Vec<Vec<usize>>) -> Result<Vec<Placement>> {
        let (infos, size) = (&self.infos, self.infos.len());
        for rank in unproven.into_iter().flatten().filter(|&rank| rank < size) {
            let unread = || format!("rank {} cannot read its memory", self.leaders[rank]);
            self.why_apart[rank].get_or_insert_with(unread);
        }
        let domain = |rank: usize| if self.why_apart[rank].is_some() { rank } else { self.leaders[rank] };
        let domains: Vec<usize> = (0..size).map(domain).collect();
        let apart: Vec<usize> = (0..size).filter(|&rank| domains[rank] != 0).collect();
        if let Some((name, true)) = infos.first().and_then(|info| info.required.as_ref())
            && !apart.is_empty()
        {
            let why = (0..size)
                .find_map(|rank| Some(format!("rank {rank}: {}", self.why_apart[rank].as_ref()?)))
                .unwrap_or("it is on another host".into());
            let remedy = format!("rank 0 shares no memory with {} ({why}); use auto", name_ranks(&apart));
            let message = unreadable("IGNIS_TRANSPORT", name, remedy).to_string();
            return Err(Error::about(ErrorKind::InvalidSetting, apart, message));
        }
        self.places = places(infos, &domains);

        let shared: BTreeSet<usize> =
            (0..size).filter(|&it| domains[it] != it).map(|it| domains[it]).collect();
        let mut nodes: HashMap<_, BTreeMap<_, (usize, usize)>> = HashMap::new();
        for info in infos {
            nodes.entry(info.host).or_default().entry(info.numa_node).or_default().1 += 1;
        }
        let routes = (!apart.is_empty()).then(|| Routes::of_each(infos)).into_iter().flatten();
        let (mut routes, mut threads) = (routes, HashMap::new());
        let place = |(rank, info): (usize, &RankInfo)| {
            let (thread, counts) =
                (threads.entry(info.process).or_insert(0), nodes.entry(info.host).or_default());
            let placement = Placement {
                why_apart: self.why_apart[rank].clone().filter(|_| info.wants_shared_memory()),
                thread: *thread,
                is_local: shared.contains(&domains[rank]),
                routes: routes.next(),
                nodes: counts.iter().map(|(&node, &(below, all))| (node, below, all)).collect(),
            };
            *thread += 1;
            counts.entry(info.numa_node).or_default().0 += 1;
            placement
        };
        Ok(infos.iter().enumerate().map(place).collect())
    }

    fn make_table(&mut self, ports: Vec<Ports>) -> Vec<Relatives> {
        let member = |rank: usize, port| Member {
            place: self.places[rank],
            address: ports[rank].address.clone(),
            port,
        };
        let ranks = 0..ports.len();
        self.table =
            Some(encode(&Vec::from_iter(ranks.clone().map(|it| member(it, ports[it].communicator)))));
        let relatives = |rank| {
            let ranks = table::family(rank, ports.len());
            ranks.filter_map(|rank| Some((rank, member(rank, ports[rank].table?)))).collect()
        };
        ranks.map(relatives).collect()
    }
}

fn decode_each<T: DeserializeOwned>(payloads: &[Vec<u8>]) -> Result<Vec<T>> {
    let decode = |(rank, payload): (usize, &Vec<u8>)| {
        postcard::from_bytes(payload).map_err(|_| {
            let message = format!("rank {rank} sent the rendezvous a request that cannot be read");
            Error::about(ErrorKind::Connection, [rank], message)
        })
    };
    payloads.iter().enumerate().map(decode).collect()
}

fn encode_each(answers: Vec<impl Serialize>) -> Vec<Vec<u8>> {
    answers.iter().map(encode).collect()
}

fn places(infos: &[RankInfo], domains: &[usize]) -> Vec<Place> {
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
