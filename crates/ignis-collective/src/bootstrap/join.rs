//! A rank's side of the rendezvous. Its rounds: who is there, who has offered its leader a segment,
//! whose segments the leaders could read, and where everyone listens.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;
use std::task::Poll;
use std::time::{Duration, Instant};

use ignis_os::doorbell::{Doorbell, Watch};
use ignis_os::{local, process};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::rendezvous::{Reply, Request};
use super::{Card, Doors, RendezvousAddress, Roster, Stop, locality};
use crate::base::MOST_RANKS;
use crate::base::error::name_ranks;
use crate::base::settings::{Settings, unreadable};
use crate::model::call::{check_rank, invalid};
use crate::model::topology::Place;
use crate::net::Binding;
use crate::net::{Channel, Dial, Failure, Intro, Key, PROTOCOL, Reason, hex, random};
use crate::transport::rdma::Fabric;
use crate::{Error, ErrorKind, Result, Transport};

/// How often `Stop` is asked.
const TICK: Duration = Duration::from_millis(50);
/// How long a rank that cannot join tries to tell the others why, and waits to hear who else is missing.
const LAST_WORDS: Duration = Duration::from_secs(3);
const HEARTBEATS_PER_TIMEOUT: u32 = 5;

#[derive(Serialize, Deserialize)]
pub(super) struct Hello {
    /// Makes the job's key unguessable from outside, even with no secret.
    nonce: [u8; 16],
    host: [u8; 16],
    process: u32,
    /// Names the socket on which it takes offers of segments, or says why it cannot share memory.
    sharing: Result<[u8; 12], String>,
    /// A bit for each processor that it may run on.
    processors: Vec<u8>,
    /// Its own address and the rendezvous's, if it came over a network.
    route: Option<(IpAddr, IpAddr)>,
    /// Settings that all ranks must have alike.
    shared_settings: String,
    peer_timeout: Duration,
}

pub(crate) fn check_size(rank: usize, size: usize) -> Result<()> {
    if size == 0 || size > MOST_RANKS {
        return Err(invalid(format!("a communicator has 1 to {MOST_RANKS} ranks, not {size}")));
    }
    check_rank("rank", rank, size).map(drop)
}

/// A communicator of one rank, which needs no socket.
pub(crate) fn alone(settings: Settings) -> Result<(Roster, Doors)> {
    let (places, cards) = (vec![Place { domain: 0, host: 0, oversubscription: 1 }], vec![Card::default()]);
    let roster = Roster {
        rank: 0,
        heartbeat: settings.peer_timeout,
        settings,
        key: Key::new(&random::<16>()),
        places,
        cards,
        binding: None,
        fabric: None,
    };
    let doors = roster.open_doors()?;
    Ok((roster, doors))
}

/// If there is a `problem`, this only tells the other ranks of it.
pub(crate) fn join(
    meeting: &RendezvousAddress,
    rank: usize,
    size: usize,
    settings: Settings,
    problem: Result<()>,
    stop: Stop<'_>,
) -> Result<(Roster, Doors)> {
    let requested = problem.and_then(|()| settings.interface.as_deref().map(Binding::requested).transpose());
    let timeout = if requested.is_ok() { settings.timeout } else { Some(LAST_WORDS) };
    let doorbell = Doorbell::new().map_err(|error| Error::system("make an event", error))?;
    let waiter = Waiter { doorbell, begun: Instant::now(), timeout, stop };
    let channel = waiter.call(meeting, rank).map_err(|error| requested.clone().err().unwrap_or(error))?;
    let mut guest = Guest { channel, waiter, rank, size };
    let requested = guest.or_tell(requested)?;
    guest.meet(meeting.key, settings, requested)
}

struct Waiter<'a> {
    doorbell: Doorbell,
    begun: Instant,
    timeout: Option<Duration>,
    stop: Stop<'a>,
}

impl Waiter<'_> {
    fn sleep<'a>(&self, watches: impl IntoIterator<Item = Watch<'a>>, limit: Duration) -> Result<()> {
        self.doorbell.sleep(&mut watches.into_iter().collect::<Vec<_>>(), limit.min(TICK));
        (self.stop)().map_or(Ok(()), Err)
    }

    fn call(&self, meeting: &RendezvousAddress, rank: usize) -> Result<Channel> {
        let intro = Intro { from: rank, to: 0, purpose: 0, process: std::process::id() };
        let deadline = self.timeout.unwrap_or(Duration::MAX);
        let mut last_tried = None;
        loop {
            let mut dial = Dial::new(meeting.addresses.clone(), meeting.key, intro, deadline);
            let Failure { reason, tried } = loop {
                match dial.poll(self.begun.elapsed()) {
                    Poll::Ready(Ok((channel, _))) => return Ok(channel),
                    Poll::Ready(Err(failure)) => break failure,
                    Poll::Pending => {
                        self.sleep(dial.watches(), dial.next_wake().saturating_sub(self.begun.elapsed()))?
                    }
                }
            };
            let is_late = self.begun.elapsed() >= deadline;
            let (kind, message) = match reason {
                Reason::Version(theirs) => {
                    let remedy = "use one version of Ignis for all ranks";
                    (
                        ErrorKind::Mismatch,
                        format!(
                            "rank {rank} speaks protocol {PROTOCOL}, but the job speaks {theirs}; {remedy}"
                        ),
                    )
                }
                Reason::Denied => {
                    let remedy = "give all ranks the same IGNIS_TOKEN, and each job its own port";
                    (ErrorKind::Connection, format!("rank {rank} was turned away: tried {tried}; {remedy}"))
                }
                _ if meeting.is_open => {
                    let remedy = meeting.advice;
                    (
                        ErrorKind::Connection,
                        format!("rank {rank} cannot reach the rendezvous: tried {tried}; {remedy}"),
                    )
                }
                _ if is_late => {
                    let message = format!(
                        "rank 0 did not join within {deadline:?}: tried {}; {}",
                        last_tried.unwrap_or(tried),
                        meeting.advice
                    );
                    return Err(Error::about(ErrorKind::Timeout, [0], message));
                }
                _ => {
                    last_tried = Some(tried);
                    self.sleep([], (self.begun.elapsed() / 4).max(Duration::from_micros(500)))?;
                    continue;
                }
            };
            return Err(Error::new(kind, message));
        }
    }
}

struct Guest<'a> {
    channel: Channel,
    waiter: Waiter<'a>,
    rank: usize,
    size: usize,
}

impl Guest<'_> {
    /// Says `speech`, and returns what every rank said.
    fn round<T: Serialize + DeserializeOwned>(&mut self, speech: &T) -> Result<Vec<T>> {
        self.channel.send(&Request::Say {
            size: self.size,
            speech: postcard::to_stdvec(speech).expect("speeches are plain data"),
        });
        let speeches = self.reply()?;
        let read =
            speeches.iter().map(|speech| postcard::from_bytes(speech).ok()).collect::<Option<Vec<T>>>();
        read.filter(|read| read.len() == self.size).ok_or_else(|| {
            Error::new(ErrorKind::Connection, "the rendezvous sent a reply that cannot be read")
        })
    }

    fn reply(&mut self) -> Result<Vec<Vec<u8>>> {
        let lost = |why| {
            Error::new(
                ErrorKind::RankLost,
                format!("the process that holds the rendezvous (rank 0, or the maker of the id) {why}"),
            )
        };
        let mut gave_up: Option<Instant> = None;
        loop {
            if let Some(reply) = self.channel.receive::<Reply>().map_err(|_| lost("has gone"))? {
                return reply.map_err(Error::from);
            }
            match (self.waiter.timeout, gave_up) {
                (_, Some(when)) if when.elapsed() >= LAST_WORDS => return Err(lost("does not answer")),
                (Some(limit), None) if self.waiter.begun.elapsed() >= limit => {
                    self.channel.send(&Request::GiveUp(limit));
                    gave_up = Some(Instant::now());
                }
                _ => self.waiter.sleep([self.channel.watch()], TICK)?,
            }
        }
    }

    /// Passes a failure of this rank's on to the others.
    fn or_tell<T>(&mut self, result: Result<T>) -> Result<T> {
        result.inspect_err(|error| drop(self.tell(error.on_rank(self.rank))))
    }

    /// Also for errors that every rank finds by itself: this process may hold the rendezvous, and must
    /// not exit before the others have heard as much as it has.
    fn tell(&mut self, error: Error) -> Error {
        self.channel.send(&Request::Fail { size: self.size, fault: (&error).into() });
        drop(self.reply());
        error
    }

    fn meet(mut self, key: Key, settings: Settings, requested: Option<Binding>) -> Result<(Roster, Doors)> {
        let name = random();
        let listener = locality::probe().and_then(|()| local::Listener::bind(&proof_name(name)));
        let hello = self.hello(&settings, listener.as_ref().map(|_| name).map_err(ToString::to_string));
        let hellos = self.round(&hello)?;
        if let Some(odd) = hellos.iter().position(|hello| hello.shared_settings != hellos[0].shared_settings)
        {
            let message = format!(
                "rank 0 has {}, but rank {odd} has {}",
                hellos[0].shared_settings, hellos[odd].shared_settings
            );
            return Err(self.tell(Error::about(ErrorKind::Mismatch, [0, odd], message)));
        }
        let key = key.derive(&hellos.iter().map(|hello| hello.nonce).collect::<Vec<_>>());
        let domains =
            self.find_domains(&hellos, listener.ok(), &key, crate::transport::selected(&settings))?;

        let needs_tcp = domains.iter().any(|&domain| domain != 0);
        let binding = needs_tcp.then(|| choose_binding(&hellos, self.rank, requested, &settings)).transpose();
        let heartbeat =
            hellos.iter().map(|hello| hello.peer_timeout).min().unwrap_or_default() / HEARTBEATS_PER_TIMEOUT;
        let (rank, places, binding) = (self.rank, places(&hellos, &domains), self.or_tell(binding)?);
        let fabric = binding.as_ref().map_or(Ok(None), |it| {
            Fabric::open(&crate::transport::rdma::Options::read(&settings)?, &it.advertised, self.size)
        });
        let fabric = self.or_tell(fabric)?;
        let mut roster =
            Roster { rank, settings, key, places, cards: Vec::new(), heartbeat, binding, fabric };
        let doors = self.or_tell(roster.open_doors())?;
        roster.cards = self.round(&doors.card)?;
        // The rendezvous dismisses the ranks once every one has its reply.
        drop(self.reply());
        tracing::debug!(rank, size = self.size, place = ?roster.places[rank], card = ?doors.card, "joined");
        Ok((roster, doors))
    }

    fn hello(&self, settings: &Settings, sharing: Result<[u8; 12], String>) -> Hello {
        const MOST_PROCESSORS: usize = 4096;
        let mut processors = Vec::new();
        for processor in
            process::allowed_processors().into_iter().filter(|&processor| processor < MOST_PROCESSORS)
        {
            processors.resize(processors.len().max(processor / 8 + 1), 0);
            processors[processor / 8] |= 1 << (processor % 8);
        }
        let route = self.channel.socket.local_address().zip(self.channel.socket.peer_address());
        Hello {
            nonce: random(),
            host: blake3::hash(process::host_hint().as_bytes()).as_bytes().as_chunks().0[0],
            process: std::process::id(),
            sharing,
            processors,
            route: route.map(|(own, far)| (own.ip(), far.ip())).filter(|(_, far)| !far.is_loopback()),
            shared_settings: format!(
                "IGNIS_TRANSPORT={}, IGNIS_ALGORITHM={} and IGNIS_REPRODUCIBLE={}",
                crate::transport::selected(settings),
                crate::algorithm::check(settings).unwrap_or("auto"),
                u8::from(settings.reproducible)
            ),
            peer_timeout: settings.peer_timeout,
        }
    }

    /// For each rank, the first of those that it uses shared memory with.
    fn find_domains(
        &mut self,
        hellos: &[Hello],
        listener: Option<local::Listener>,
        key: &Key,
        transport: Transport,
    ) -> Result<Vec<usize>> {
        let wanted = matches!(transport, Transport::Auto | Transport::SharedMemory);
        let mut first = HashMap::new();
        let lead = |(rank, hello): (usize, &Hello)| {
            if wanted && hello.sharing.is_ok() { *first.entry(hello.host).or_insert(rank) } else { rank }
        };
        let leaders: Vec<usize> = hellos.iter().enumerate().map(lead).collect();
        let leader = &hellos[leaders[self.rank]];
        let offer = leader.sharing.as_ref().ok().filter(|_| leaders[self.rank] != self.rank);
        let offer = offer.map(|&name| {
            locality::offer(&proof_name(name), leader.process, key, self.rank, &self.waiter.doorbell)
        });
        let troubles =
            self.round(&offer.as_ref().and_then(|offer| offer.as_ref().err()).map(ToString::to_string))?;

        let followers: Vec<usize> = (0..self.size)
            .filter(|&rank| rank != self.rank && leaders[rank] == self.rank && troubles[rank].is_none())
            .collect();
        let proven = listener.map_or(Vec::new(), |listener| {
            locality::examine(&listener, followers.len(), key, &self.waiter.doorbell)
        });
        let unproven: Vec<usize> = followers.into_iter().filter(|rank| !proven.contains(rank)).collect();
        let unproven: BTreeSet<usize> = self.round(&unproven)?.into_iter().flatten().collect();

        let why_apart = |rank: usize| {
            let unread =
                unproven.contains(&rank).then(|| format!("rank {} cannot read its memory", leaders[rank]));
            hellos[rank].sharing.clone().err().or_else(|| troubles[rank].clone()).or(unread)
        };
        let domains: Vec<usize> =
            (0..self.size).map(|rank| if why_apart(rank).is_some() { rank } else { leaders[rank] }).collect();
        if let Some(why) = why_apart(self.rank).filter(|_| wanted) {
            tracing::warn!(rank = self.rank, "this rank cannot share memory: {why}");
        }
        let apart: Vec<usize> = (0..self.size).filter(|&rank| domains[rank] != 0).collect();
        if transport == Transport::SharedMemory && !apart.is_empty() {
            let why = (0..self.size)
                .find_map(|rank| Some(format!("rank {rank}: {}", why_apart(rank)?)))
                .unwrap_or("it is on another host".into());
            let remedy = format!("rank 0 shares no memory with {} ({why}); use auto", name_ranks(&apart));
            let message = unreadable("IGNIS_TRANSPORT", "shm", remedy).to_string();
            return Err(self.tell(Error::about(ErrorKind::InvalidSetting, apart, message)));
        }
        Ok(domains)
    }
}

fn proof_name(name: [u8; 12]) -> String {
    format!("ignis-proof-{}", hex(&name))
}

pub(super) fn places(hellos: &[Hello], domains: &[usize]) -> Vec<Place> {
    // For each host: its first rank, its ranks, and the processors that they have between them.
    let mut hosts: HashMap<[u8; 16], (usize, usize, Vec<u8>)> = HashMap::new();
    for (rank, hello) in hellos.iter().enumerate() {
        let (_, ranks, processors) = hosts.entry(hello.host).or_insert((rank, 0, Vec::new()));
        *ranks += 1;
        processors.resize(processors.len().max(hello.processors.len()), 0);
        processors.iter_mut().zip(&hello.processors).for_each(|(all, own)| *all |= own);
    }
    let place = |(hello, &domain): (&Hello, &usize)| {
        let (host, ranks, processors) = &hosts[&hello.host];
        let processors = processors.iter().map(|bits| bits.count_ones() as usize).sum::<usize>();
        Place { domain, host: *host, oversubscription: ranks.div_ceil(processors.max(1)) }
    };
    hellos.iter().zip(domains).map(place).collect()
}

/// Listens beyond loopback only if some rank is on another host.
fn choose_binding(
    hellos: &[Hello],
    rank: usize,
    requested: Option<Binding>,
    settings: &Settings,
) -> Result<Binding> {
    let spans_hosts = hellos.iter().any(|hello| hello.route.is_some())
        && hellos.iter().any(|hello| hello.host != hellos[0].host);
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
                hellos.iter().filter(|hello| hello.host != hellos[rank].host).filter_map(|hello| hello.route);
            let own = crate::net::interfaces()?;
            let reached = routes.map(|(_, far)| far).filter(|far| own.iter().any(|(_, ip)| ip == far));
            Binding::everywhere(&reached.chain(hellos[rank].route.map(|(own, _)| own)).collect::<Vec<_>>())
        }
    }
}
