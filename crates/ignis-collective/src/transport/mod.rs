//! The ways in which bytes reach a peer.
//!
//! A [`Transport`] makes one [`Connection`] to each peer process that needs it, and every communicator of the
//! two processes shares that connection. A communicator sends over [`Link`]s of its own, which are cheap to open
//! on a connection and never wait for each other. To add a transport, see `docs/contributing.md`.

pub mod kind;
mod link;
mod loopback;
mod rdma;
mod shm;
mod sleep;
mod stream;
mod tcp;
#[cfg(test)]
mod testing;
#[cfg(test)]
mod toy;
mod transit;

use std::net::IpAddr;
use std::sync::{Arc, Weak};
use std::task::Waker;
use std::time::Duration;
use std::{fmt, io};

use ignis_os::doorbell::Watch;

pub(crate) use self::link::{Cursor, Direction, Header, Lane, Link, LinkSlot, View, ZeroCopy};
pub(crate) use self::rdma::report as rdma_cards;
pub use self::rdma::{CardReport, CardTraffic, traffic as rdma_traffic};
pub(crate) use self::rdma::{MOST_CARDS, OneSided, RdmaPeer, ReadableGpuMemory, RemoteRead};
pub(crate) use self::shm::{LEAST_CHUNK, LEAST_MAPPED, ShmLink};
pub(crate) use self::sleep::{Sleeper, WaitSet};
#[cfg(any(test, fuzzing))]
pub use self::stream::multipath::harness::segments;
pub(crate) use self::stream::{deliver_before_exit, is_usable_at_exit};
pub(crate) use self::transit::{Delivery, Receipt, Transit};
use crate::Result;
use crate::base::settings::Settings;
use crate::model::topology::Topology;
use crate::net::Channel;

/// Every transport, fastest first. A pair of ranks uses the first that both have and that reaches.
pub(crate) static TRANSPORTS: &[&dyn TransportFactory] = &[
    &shm::Factory,
    &rdma::Factory,
    &tcp::Factory,
    #[cfg(test)]
    &toy::Factory,
];

/// What is known of a transport before it is opened.
pub(crate) trait TransportFactory: Sync {
    /// Its name in `IGNIS_TRANSPORT`, in logs and in `ignis status`.
    fn name(&self) -> &'static str;

    /// Opens it for one rank. `None` means that this rank will do without it.
    fn open(&self, options: &OpenOptions<'_>) -> Result<Option<Arc<dyn Transport>>>;

    /// Whether it joins exactly the ranks of one shared-memory domain.
    fn needs_shared_memory(&self) -> bool {
        false
    }

    /// What its links are like for a rank whose [`Transport::address`] is `address`. Other values change the plans,
    /// and with them the bits of results.
    fn capabilities(&self, _topology: &Topology, _address: &[u8]) -> Capabilities {
        Capabilities::TCP
    }

    /// Checks its own settings, and describes them. Communicators share it only if their descriptions are equal.
    fn check(&self, _settings: &Settings) -> Result<String> {
        Ok(String::new())
    }
}

/// What a transport is opened for.
pub(crate) struct OpenOptions<'a> {
    pub settings: &'a Settings,
    /// Whether `IGNIS_TRANSPORT` names it, so that it must fail rather than fall back.
    pub is_required: bool,
    /// The addresses at which other ranks reach this one. There are none if all ranks share memory.
    pub advertised: &'a [IpAddr],
    /// The size of the first communicator that uses it.
    pub ranks: usize,
}

/// A transport that one rank has opened.
pub(crate) trait Transport: Send + Sync {
    /// Whatever a peer's transport must know of this one. It travels in the roster, so it is short.
    fn address(&self) -> Vec<u8> {
        Vec::new()
    }

    /// Sets up a connection, and calls `done` with it. Both ends are called, on the endpoint thread, so a
    /// set-up that blocks needs a thread of its own. An error of kind `Unsupported` fails the communicator.
    fn connect(self: Arc<Self>, setup: Setup, done: Box<dyn FnOnce(Connected) + Send>);
}

pub(crate) type Connected = io::Result<Arc<dyn Connection>>;

/// A copy of an error that several links must report. It still shows which limit was met, if one was.
pub(crate) fn share(error: &Arc<io::Error>) -> io::Error {
    #[derive(Debug)]
    struct SharedError(Arc<io::Error>);

    impl fmt::Display for SharedError {
        fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
            self.0.fmt(formatter)
        }
    }

    impl std::error::Error for SharedError {
        fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
            Some(&*self.0)
        }
    }

    io::Error::new(error.kind(), SharedError(Arc::clone(error)))
}

/// What a connection is made from.
pub(crate) struct Setup {
    /// An authenticated socket to the peer, which the transport may keep or use only for the set-up.
    pub channel: Channel,
    pub peer_process: u32,
    /// The peer's [`Transport::address`].
    pub peer_address: Vec<u8>,
    /// True at exactly one of the two ends.
    pub is_listener: bool,
    pub control: Control,
}

/// Sends short messages to the other end's [`Connection::receive`], apart from the data and from any thread.
#[derive(Clone)]
pub(crate) struct Control {
    pub send: Arc<dyn Fn(Vec<u8>) + Send + Sync>,
    /// Makes [`Connection::poll`] due at this end, as sending a message does too.
    pub wake: Arc<dyn Fn() + Send + Sync>,
    /// Lives for as long as the endpoint is connected to the peer.
    pub peer: Weak<()>,
}

/// What all links to one peer process share. Only the endpoint thread calls these methods.
pub(crate) trait Connection: Send + Sync {
    /// The name of the transport that carries the data, which differs from the one asked for after a fallback.
    fn transport(&self) -> &'static str;

    /// Makes ready for a link, so that nothing the peer sends for it from now on is lost.
    fn open(self: Arc<Self>, spec: LinkSpec) -> Opening;

    /// Whether a new link needs a new connection.
    fn is_broken(&self) -> bool;

    /// Takes a message from the other end's [`Control`].
    fn receive(&self, _message: &[u8]) {}

    /// Does background work. Returns how soon to call it again if nothing else happens.
    fn poll(&self) -> Duration;

    /// A socket that makes [`poll`](Self::poll) due.
    fn watch(&self) -> Option<Watch<'_>> {
        None
    }

    /// The paths that it has, if it can take more. The endpoint then dials those that are missing.
    fn demand(&self) -> Option<Demand> {
        None
    }

    /// Takes another authenticated TCP connection. If that changes its transport, it returns why the old one failed.
    fn add_path(&self, _channel: Channel) -> Option<String> {
        None
    }
}

/// What a connection has of paths to its peer, and wants.
pub(crate) struct Demand {
    /// The address at the other end of each path, where it has one. A connection with no path needs one.
    pub paths: Vec<Option<IpAddr>>,
    /// The addresses at which paths have lately stalled, with the latest last.
    pub stalled: Vec<IpAddr>,
    /// Whether it carries so much that it should have several on each network.
    pub stripes: bool,
}

/// Finishes a link. It is called once the peer has opened its end too, and then after each
/// [`Connection::poll`] until it gives the link.
pub(crate) type Opening = Box<dyn FnMut() -> io::Result<Option<LinkSlot>> + Send>;

/// One end of a link that is to be opened.
pub(crate) struct LinkSpec {
    /// The link's number at this end and at the other. Both are below `1 << LINK_ID_BITS`.
    pub id: u64,
    pub peer_id: u64,
    pub topology: Arc<Topology>,
    /// The peer's NUMA node, if it is bound to one that this rank is not.
    pub peer_node: Option<u32>,
    /// Wakes whichever thread waits on the link's communicator.
    pub waker: Waker,
}

pub(crate) const LINK_ID_BITS: u32 = 49;

/// What the planner knows of a kind of link. Times are in microseconds.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Capabilities {
    /// From a message's start until the peer sees it.
    pub latency: f64,
    /// A rank's work to send one message and receive one.
    pub per_message: f64,
    pub per_byte: f64,
    /// How many times as much the first two are between ranks that share no cache.
    pub across_caches: f64,
    /// The most bytes that the link takes in one piece.
    pub chunk_bytes: usize,
    /// Whether an exchange is faster chunk by chunk, in step with the peer, than as one zero-copy message.
    pub prefers_chunks: bool,
}

impl Capabilities {
    /// TCP on 25 Gb/s Ethernet.
    const TCP: Self = Self {
        latency: 10.0,
        per_message: 4.0,
        per_byte: 1.0 / 3_000.0,
        across_caches: 1.0,
        chunk_bytes: 512 << 10,
        prefers_chunks: false,
    };
}

/// The capabilities of the links within a shared-memory domain, and then of those between domains.
///
/// `ranks` has each rank's addresses, as [`open`] orders them. A round lasts as long as its slowest link, so the rank
/// whose best transport is the slowest counts. All ranks must plan alike, so a later fallback changes nothing.
pub(crate) fn capabilities<'a>(
    topology: &Topology,
    ranks: impl Iterator<Item = &'a [Option<Vec<u8>>]>,
) -> [Capabilities; 2] {
    let best = |addresses: &[Option<Vec<u8>>]| {
        let mut remote = TRANSPORTS.iter().zip(addresses).filter(|(it, _)| !it.needs_shared_memory());
        remote.find_map(|(factory, address)| Some(factory.capabilities(topology, address.as_ref()?)))
    };
    let slowest = ranks.filter_map(best).max_by(|one, other| one.per_byte.total_cmp(&other.per_byte));
    [shm::Factory.capabilities(topology, &[]), slowest.unwrap_or(Capabilities::TCP)]
}

/// The transport that `IGNIS_TRANSPORT` names, unless it is `auto`.
pub(crate) fn required(settings: &Settings) -> Result<Option<&'static dyn TransportFactory>> {
    settings.parse("IGNIS_TRANSPORT", |text| {
        let found = TRANSPORTS.iter().find(|factory| text.eq_ignore_ascii_case(factory.name()));
        let names = || TRANSPORTS.iter().map(|factory| factory.name()).collect::<Vec<_>>().join(", ");
        found.copied().ok_or_else(|| format!("use auto, {}", names()))
    })
}

/// Checks all the transports' settings.
pub(crate) fn check(settings: &Settings) -> Result<()> {
    describe(settings).map(drop)
}

/// Text that is equal for settings that open the same transports in the same way.
pub(crate) fn describe(settings: &Settings) -> Result<String> {
    let name = required(settings).map(|factory| factory.map_or("auto", |it| it.name()).to_owned());
    [name].into_iter().chain(TRANSPORTS.iter().map(|factory| factory.check(settings))).collect()
}

/// Opens the transports that the settings allow. The result has an entry for each of [`TRANSPORTS`].
pub(crate) fn open(
    settings: &Settings,
    advertised: &[IpAddr],
    ranks: usize,
) -> Result<Vec<Option<Arc<dyn Transport>>>> {
    let required = required(settings)?.map(|factory| factory.name());
    let options = OpenOptions { settings, is_required: required.is_some(), advertised, ranks };
    let open = |factory: &&dyn TransportFactory| match required {
        Some(name) if name != factory.name() => Ok(None),
        _ => factory.open(&options),
    };
    TRANSPORTS.iter().map(open).collect()
}
