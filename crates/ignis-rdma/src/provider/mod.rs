//! What a provider supplies. Providers translate; arguments, limits, queue depths, states and
//! ownership have been checked above them.
//!
//! A provider's objects keep alive whatever they depend on, so they may be dropped in any order.
//! Any call may come from any thread.

#[cfg_attr(target_os = "macos", expect(dead_code, reason = "macOS has only the soft provider"))]
mod alarms;
#[cfg(test)]
mod mock;
pub(crate) mod networkdirect;
mod soft;
#[cfg(target_os = "linux")]
mod verbs;

use std::any::Any;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ignis_memory::cuda::DeviceMemory;

use crate::memory::Backing;
use crate::request_table::Liveness;
use crate::waiters::Waiters;
use crate::{Access, AdapterInfo, NativeCode, Provider, QueuePairOptions, Result, Status};

/// The longest scatter/gather list that reaches a provider.
pub(crate) const MAX_SGE: usize = 16;

impl Provider {
    pub(crate) fn backend(self) -> &'static dyn Backend {
        match self {
            Self::Soft => &soft::Soft,
            #[cfg(target_os = "linux")]
            Self::Verbs => &verbs::Verbs,
            #[cfg(not(target_os = "linux"))]
            Self::Verbs => &Absent("verbs is only on Linux"),
            #[cfg(windows)]
            Self::NetworkDirect => &networkdirect::NetworkDirect { dll: None },
            #[cfg(not(windows))]
            Self::NetworkDirect => &Absent("NetworkDirect is only on Windows"),
        }
    }
}

/// Finds and opens one provider's adapters.
pub(crate) trait Backend: Sync {
    /// The adapters, or an `Unavailable` error that says why there are none.
    fn adapters(&self) -> Result<Vec<AdapterInfo>>;

    /// The adapter that has `address`, if any.
    fn find(&self, address: IpAddr) -> Result<Option<AdapterInfo>> {
        Ok(self.adapters()?.into_iter().find(|adapter| adapter.addresses.contains(&address)))
    }

    fn open(&self, adapter: &AdapterInfo, address: IpAddr) -> Result<Box<dyn Device>>;
}

/// A provider that this OS does not have.
struct Absent(&'static str);

impl Backend for Absent {
    fn adapters(&self) -> Result<Vec<AdapterInfo>> {
        Err(crate::Error::new(crate::ErrorKind::Unavailable, self.0))
    }

    fn open(&self, _: &AdapterInfo, _: IpAddr) -> Result<Box<dyn Device>> {
        Err(crate::Error::new(crate::ErrorKind::Unavailable, self.0))
    }
}

/// An open adapter: one protection domain, at one local address.
pub(crate) trait Device: Send + Sync {
    /// The native object's address, or 0 if there is none.
    fn handle(&self) -> usize;

    /// Registers memory for local reads and writes, and for what `access` allows peers.
    ///
    /// # Safety
    /// The memory stays valid until [`Registration::deregister`] has succeeded.
    unsafe fn register(&self, start: *mut u8, len: usize, access: Access) -> Result<Box<dyn Registration>>;

    /// Whether the device still sees registered memory of this kind once the process has forked.
    fn survives_fork(&self, _: Backing) -> bool {
        true
    }

    /// Sees that children get the pages of a new registration which does not survive a fork.
    fn leave_to_children(&self, _start: *mut u8, _len: usize) {}

    /// Registers RDMA-capable GPU memory. Requests name it by its device address, or by
    /// [`Registration::mapped_at`].
    /// NetworkDirect has no call of its own for this: the card's driver resolves the address, or refuses it.
    ///
    /// # Safety
    /// The memory stays allocated until [`Registration::deregister`] has succeeded.
    unsafe fn register_gpu(&self, memory: &DeviceMemory, access: Access) -> Result<Box<dyn Registration>> {
        let start = std::ptr::without_provenance_mut(memory.address() as usize);
        // SAFETY: the caller keeps the memory allocated. A provider that would dereference it overrides this.
        unsafe { self.register(start, memory.size(), access) }
    }

    /// The provider wakes `waiters` when a completion arrives after [`Queue::arm`].
    fn create_queue(&self, depth: usize, waiters: Arc<Waiters>) -> Result<Arc<dyn Queue>>;

    /// This is called only if the adapter has the capability.
    fn create_shared_queue(&self, depth: usize, sge_count: usize) -> Result<Arc<dyn SharedQueue>>;

    /// The queues are this device's. When the connection ends by any cause, the provider flushes
    /// the pair and calls [`Liveness::end`].
    fn create_pair(&self, config: PairConfig) -> Result<Box<dyn Pair>>;

    /// The provider wakes `waiters` when a request arrives after [`Listener::take_request`] has found none.
    fn listen(&self, port: u16, waiters: Arc<Waiters>) -> Result<Box<dyn Listener>>;
}

/// A provider's record of registered memory, with its tokens.
pub(crate) trait Registration: Send + Sync {
    fn handle(&self) -> usize;
    fn local_token(&self) -> u32;
    /// The number whose big-endian bytes travel on the wire.
    fn remote_token(&self) -> u32;
    /// The address by which requests name the first byte, if that is not the memory's own.
    fn mapped_at(&self) -> Option<*mut u8> {
        None
    }
    /// After success the device leaves the memory alone, and this is not called again. If it never succeeds,
    /// the registration and the memory are leaked.
    fn deregister(&mut self) -> Result<()>;
}

/// A completion queue. It is never asked to hold more than its depth.
pub(crate) trait Queue: Any + Send + Sync {
    /// Appends some waiting completions: at least one, if there is one.
    fn poll(&self, out: &mut Vec<WorkCompletion>) -> Result<()>;
    /// Has the next completion wake the waiters, who may also be woken earlier. It may be repeated.
    fn arm(&self) -> Result<()>;
}

/// A shared receive queue. Posts to it never overlap. A message that finds it empty waits.
pub(crate) trait SharedQueue: Any + Send + Sync {
    /// # Safety
    /// The memory stays valid until the receive has completed or `destroy` has succeeded.
    unsafe fn receive(&self, tag: u64, sges: &[Sge]) -> Result<()>;

    /// This is called once, after its pairs have been destroyed. Success means that the device touches no
    /// receive's memory again.
    fn destroy(self: Arc<Self>) -> Result<()>;
}

/// A completion as the provider reports it. Each queue of a pair completes in the order of posting.
#[derive(Clone, Copy)]
pub(crate) struct WorkCompletion {
    pub tag: u64,
    /// The [`Pair::number`] of the pair that took a shared receive. Other completions may leave it undefined.
    pub pair: u32,
    pub status: Status,
    pub native: Option<NativeCode>,
    /// The length of a successful receive. Other completions may leave it undefined.
    pub bytes: u32,
    pub immediate: Option<u32>,
    /// The receive was used up by a write with an immediate value.
    pub by_write: bool,
}

impl WorkCompletion {
    pub fn bare(tag: u64, status: Status, bytes: u32) -> Self {
        Self { tag, pair: 0, status, native: None, bytes, immediate: None, by_write: false }
    }
}

/// A scatter/gather entry. It is never empty.
#[derive(Clone, Copy)]
pub(crate) struct Sge {
    pub start: *mut u8,
    pub len: u32,
    /// The local token; 0 in an inline request.
    pub token: u32,
}

/// A place in the peer's memory.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Target {
    pub address: u64,
    pub token: u32,
}

#[derive(Clone, Copy, Debug)]
#[cfg_attr(not(target_os = "linux"), expect(dead_code, reason = "only verbs has atomics"))]
pub(crate) enum Verb {
    Send,
    Write(Target),
    Read(Target),
    FetchAdd { target: Target, add: u64 },
    CompareSwap { target: Target, expected: u64, new: u64 },
}

/// A request for the send queue.
pub(crate) struct WorkRequest<'a> {
    pub tag: u64,
    pub verb: Verb,
    pub sges: &'a [Sge],
    /// This is set only for a write, and only if the adapter has the capability.
    #[cfg_attr(not(target_os = "linux"), expect(dead_code, reason = "only verbs has them"))]
    pub immediate: Option<u32>,
    pub inline: bool,
    pub signalled: bool,
    pub fenced: bool,
}

pub(crate) struct PairConfig {
    /// The completion queues of the send queue and of the receive queue.
    pub queues: [Arc<dyn Queue>; 2],
    pub shared_queue: Option<Arc<dyn SharedQueue>>,
    /// A number for a provider that has none of its own: see [`Pair::number`].
    pub number: u32,
    pub options: QueuePairOptions,
    pub liveness: Arc<Liveness>,
}

/// The arguments of a connect or an accept.
#[derive(Clone, Copy)]
pub(crate) struct Setup<'a> {
    pub private_data: &'a [u8],
    pub timeout: Option<Duration>,
}

impl Setup<'_> {
    #[cfg_attr(target_os = "macos", expect(dead_code, reason = "macOS has only the soft provider"))]
    fn deadline(&self) -> Option<Instant> {
        self.timeout.and_then(|timeout| Instant::now().checked_add(timeout))
    }
}

/// A connect or an accept that has begun. It is dropped before its pair is destroyed, and before its
/// outcome only if the pair has been disconnected.
pub(crate) trait Attempt: Send {
    /// Takes the steps that need no waiting. Once the pair can send, returns the listener's private data, or
    /// none for an accept. The provider wakes [`Liveness::waiters`] when there is more to do, when the time is
    /// up, and on a disconnect.
    fn advance(&mut self) -> Result<Option<Vec<u8>>>;
}

/// A queue pair with its connection. Posts to one pair never overlap.
pub(crate) trait Pair: Send + Sync {
    /// What tells the pair from the others that complete receives in the same queue.
    fn number(&self) -> u32;

    /// Begins to connect. After a failure, the call may be made again.
    fn connect(&self, peer: SocketAddr, setup: Setup) -> Result<Box<dyn Attempt>>;

    /// Begins to accept the peer that made `request`, which is from this device.
    fn accept(&self, request: Box<dyn ConnectRequest>, setup: Setup) -> Result<Box<dyn Attempt>>;

    /// # Safety
    /// The memory stays valid until this or a later request of the queue has completed, or
    /// `destroy` has succeeded. Inline memory is valid during the call. On failure nothing is posted.
    unsafe fn post(&self, work: &WorkRequest) -> Result<()>;

    /// # Safety
    /// The memory stays valid until the receive has completed or `destroy` has succeeded.
    unsafe fn receive(&self, tag: u64, sges: &[Sge]) -> Result<()>;

    /// Ends the connection, if any, and has all requests complete. It does not block, and may be repeated.
    fn disconnect(&self);

    /// After `disconnect`, waits until the shared receives that the pair took have completed, if destroying
    /// it would lose them.
    fn release_shared_receives(&self) {}

    /// This is called once, after `disconnect`. Success means that the device touches no request's memory
    /// again; on failure that memory is leaked. `drained` says whether every request has completed.
    fn destroy(self: Box<Self>, drained: bool) -> Result<()>;
}

/// A listener. Dropping it frees the port.
pub(crate) trait Listener: Send + Sync {
    fn local_addr(&self) -> SocketAddr;
    fn take_request(&self) -> Result<Option<Box<dyn ConnectRequest>>>;

    /// Why a peer that is waiting cannot be taken now.
    fn failure(&self) -> Option<crate::Error> {
        None
    }
}

/// A peer that waits to be accepted. Dropping it rejects the peer.
pub(crate) trait ConnectRequest: Any + Send {
    fn peer_addr(&self) -> SocketAddr;
    fn private_data(&self) -> &[u8];
    fn reject(self: Box<Self>, private_data: &[u8]) -> Result<()>;
}

/// Private data's first byte. An empty slice's pointer is dangling, and a driver that probes it would refuse.
#[cfg_attr(target_os = "macos", expect(dead_code, reason = "macOS has only the soft provider"))]
fn start_or_null(private_data: &[u8]) -> *const u8 {
    if private_data.is_empty() { std::ptr::null() } else { private_data.as_ptr() }
}

fn downcast_queue<T: Queue>(queue: Arc<dyn Queue>) -> Arc<T> {
    (queue as Arc<dyn Any + Send + Sync>).downcast().expect("the queue is this provider's")
}

fn downcast_shared_queue<T: SharedQueue>(queue: Arc<dyn SharedQueue>) -> Arc<T> {
    (queue as Arc<dyn Any + Send + Sync>).downcast().expect("the queue is this provider's")
}

/// A shared queue that no pair refers to any more.
#[cfg_attr(target_os = "macos", expect(dead_code, reason = "macOS has only the soft provider"))]
fn last_reference<T>(queue: Arc<T>) -> Result<T> {
    let in_use =
        || crate::Error::new(crate::ErrorKind::Provider, "the provider still has one of its queue pairs");
    Arc::into_inner(queue).ok_or_else(in_use)
}

fn downcast_request<T: ConnectRequest>(request: Box<dyn ConnectRequest>) -> Box<T> {
    (request as Box<dyn Any>).downcast().expect("the request is this provider's")
}

/// This host's interfaces by name, with their addresses: IPv4 first, and no link-local IPv6.
fn interfaces() -> Result<Vec<(String, Vec<IpAddr>)>> {
    let all = ignis_os::descriptors::open_inside(if_addrs::get_if_addrs);
    let mut all = all.map_err(|error| crate::Error::os(error).context("cannot list network interfaces"))?;
    all.retain(|interface| interface.ip().is_ipv4() || !interface.is_link_local());
    all.sort_by_key(|it| (it.is_loopback(), it.name.clone(), it.ip().is_ipv6()));
    let groups = all.chunk_by(|one, other| one.name == other.name);
    Ok(groups.map(|group| (group[0].name.clone(), group.iter().map(|it| it.ip()).collect())).collect())
}
