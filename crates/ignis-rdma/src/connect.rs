//! Connecting two queue pairs.
#![forbid(unsafe_code)]

use std::fmt;
use std::future::poll_fn;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::task::Poll;
use std::time::Duration;

use crate::adapter::{Child, Stage};
use crate::error::check_limit;
use crate::establish::Establishing;
use crate::provider::{self, Setup};
use crate::waiters::Waiters;
use crate::{Adapter, Error, ErrorKind, QueuePair, Result, lock, queue_pair};

const DEFAULT_TIMEOUT: Option<Duration> = Some(Duration::from_secs(30));

/// Connects queue pairs to listeners.
#[derive(Clone, Debug)]
pub struct Connector {
    adapter: Adapter,
    timeout: Option<Duration>,
}

/// Waits for peers to connect. Dropping it frees the port; connections it has made go on.
pub struct Listener {
    core: Arc<Core>,
    adapter: Adapter,
    address: SocketAddr,
}

struct Core {
    listener: Mutex<Option<Box<dyn provider::Listener>>>,
    waiters: Arc<Waiters>,
}

/// A peer that wants to connect. Dropping it rejects the peer.
pub struct ConnectionRequest {
    request: Box<dyn provider::ConnectRequest>,
    adapter: Adapter,
    timeout: Option<Duration>,
}

impl Adapter {
    /// Makes a connector, with a timeout of 30 seconds.
    pub fn create_connector(&self) -> Result<Connector> {
        self.with_device(|_| Ok(Connector { adapter: self.clone(), timeout: DEFAULT_TIMEOUT }))
    }

    /// Listens on `port` of the adapter's address. Port 0 picks a free one.
    pub fn listen(&self, port: u16) -> Result<Listener> {
        let mut address = SocketAddr::new(self.address(), port);
        let created = self.adopt(Stage::Listener, |device| {
            let waiters = Arc::<Waiters>::default();
            let listener = device.listen(port, waiters.clone())?;
            address = listener.local_addr();
            Ok(Arc::new(Core { listener: Mutex::new(Some(listener)), waiters }))
        });
        let core = created.map_err(|error| error.context(format_args!("cannot listen on {address}")))?;
        Ok(Listener { core, adapter: self.clone(), address })
    }
}

impl Connector {
    /// Sets how long a connect may take. `None` sets no limit, though a provider may have its own.
    #[must_use]
    pub fn timeout(self, timeout: impl Into<Option<Duration>>) -> Self {
        Self { timeout: timeout.into(), ..self }
    }

    /// Blocks until the listener at `peer` has accepted, and returns its private data, which
    /// InfiniBand and RoCE pad with zeros.
    ///
    /// After [`Unreachable`](ErrorKind::Unreachable) or [`Rejected`](ErrorKind::Rejected), the queue
    /// pair keeps its receives and may try again. [`QueuePair::disconnect`] ends the wait.
    pub fn connect(&self, queue_pair: &QueuePair, peer: SocketAddr, private_data: &[u8]) -> Result<Vec<u8>> {
        let connected = self.begin(&queue_pair.0, peer, private_data).and_then(Establishing::wait);
        connected.map_err(|error| self.failed(peer, error))
    }

    /// [`connect`](Self::connect), on any executor and with no thread of its own. The future borrows nothing.
    ///
    /// The attempt and its timeout begin with the first poll. Dropping the future after that, and before its
    /// outcome, [disconnects](QueuePair::disconnect) the queue pair.
    pub fn connect_async(
        &self,
        queue_pair: &QueuePair,
        peer: SocketAddr,
        private_data: &[u8],
    ) -> impl Future<Output = Result<Vec<u8>>> + Send + use<> {
        let (connector, pair, private_data) = (self.clone(), queue_pair.0.clone(), private_data.to_vec());
        async move {
            let connected = async { connector.begin(&pair, peer, &private_data)?.finished().await };
            connected.await.map_err(|error| connector.failed(peer, error))
        }
    }

    fn begin(
        &self,
        pair: &Arc<queue_pair::Core>,
        peer: SocketAddr,
        private_data: &[u8],
    ) -> Result<Establishing> {
        Establishing::begin(pair, &self.adapter, |pair| {
            let limit = self.adapter.capabilities().max_connect_data;
            check_limit("the length of the private data", private_data.len(), 0, limit)?;
            if peer.is_ipv4() != self.adapter.address().is_ipv4() {
                let message = "one address is IPv4 and the other IPv6; open the adapter at another";
                return Err(Error::invalid(message));
            }
            pair.connect(peer, Setup { private_data, timeout: self.timeout })
        })
    }

    fn failed(&self, peer: SocketAddr, error: Error) -> Error {
        error.context(format_args!("cannot connect to {peer} from {}", self.adapter))
    }
}

impl Child for Core {
    fn close(&self) -> Result<()> {
        let listener = lock(&self.listener).take();
        drop(listener);
        self.waiters.wake_all();
        Ok(())
    }
}

impl Listener {
    /// The address that peers connect to.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// Blocks for the next peer. `None` waits without a limit.
    ///
    /// A peer that this process has no descriptor for is kept waiting, and the timeout's error then says so.
    pub fn next_request(&self, timeout: impl Into<Option<Duration>>) -> Result<ConnectionRequest> {
        self.adapter.check_process()?;
        self.core.waiters.wait_for(timeout.into(), || self.take_request().transpose()).unwrap_or_else(|| {
            let failure = lock(&self.core.listener).as_ref().and_then(|listener| listener.failure());
            Err(match failure {
                Some(error) => error.context(format_args!("cannot take a connection at {}", self.address)),
                None => Error::new(ErrorKind::TimedOut, format!("nobody connected to {}", self.address)),
            }
            .with_kind(ErrorKind::TimedOut))
        })
    }

    /// The next peer, on any executor. Dropping the future loses nothing.
    pub async fn next(&self) -> Result<ConnectionRequest> {
        let next = poll_fn(|context| {
            self.adapter.check_process()?;
            self.core.waiters.register(context.waker());
            self.take_request().transpose().map_or(Poll::Pending, Poll::Ready)
        });
        next.await
    }

    fn take_request(&self) -> Result<Option<ConnectionRequest>> {
        let request = lock(&self.core.listener).as_ref().ok_or_else(Error::closed)?.take_request()?;
        let timeout = DEFAULT_TIMEOUT;
        Ok(request.map(|request| ConnectionRequest { request, adapter: self.adapter.clone(), timeout }))
    }
}

impl ConnectionRequest {
    /// Where the peer connects from.
    pub fn peer_addr(&self) -> SocketAddr {
        self.request.peer_addr()
    }

    /// What the peer passed to its connect. InfiniBand and RoCE pad it with zeros.
    pub fn private_data(&self) -> &[u8] {
        self.request.private_data()
    }

    /// Sets how long [`accept`](Self::accept) may take. The default is 30 seconds.
    #[must_use]
    pub fn timeout(self, timeout: impl Into<Option<Duration>>) -> Self {
        Self { timeout: timeout.into(), ..self }
    }

    /// Joins the peer to `queue_pair`, and blocks until both can send. Post receives first.
    pub fn accept(self, queue_pair: &QueuePair, private_data: &[u8]) -> Result<()> {
        let peer = self.peer_addr();
        accepted(peer, self.begin(&queue_pair.0, private_data).and_then(Establishing::wait))
    }

    /// [`accept`](Self::accept), on any executor and with no thread of its own. The future borrows nothing.
    ///
    /// Dropping it before the first poll rejects the peer. Dropping it later, and before its outcome,
    /// [disconnects](QueuePair::disconnect) the queue pair.
    pub fn accept_async(
        self,
        queue_pair: &QueuePair,
        private_data: &[u8],
    ) -> impl Future<Output = Result<()>> + Send + use<> {
        let (peer, pair, private_data) = (self.peer_addr(), queue_pair.0.clone(), private_data.to_vec());
        async move { accepted(peer, async { self.begin(&pair, &private_data)?.finished().await }.await) }
    }

    fn begin(self, pair: &Arc<queue_pair::Core>, private_data: &[u8]) -> Result<Establishing> {
        self.check(private_data)?;
        let setup = Setup { private_data, timeout: self.timeout };
        Establishing::begin(pair, &self.adapter, |pair| pair.accept(self.request, setup))
    }

    /// Refuses the peer, whose error will carry `private_data`.
    pub fn reject(self, private_data: &[u8]) -> Result<()> {
        self.check(private_data)?;
        self.request.reject(private_data)
    }

    fn check(&self, private_data: &[u8]) -> Result<()> {
        self.adapter.with_device(|_| Ok(()))?;
        let limit = self.adapter.capabilities().max_reply_data;
        check_limit("the length of the private data", private_data.len(), 0, limit)
    }
}

fn accepted(peer: SocketAddr, outcome: Result<Vec<u8>>) -> Result<()> {
    outcome.map(drop).map_err(|error| error.context(format_args!("cannot accept {peer}")))
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.adapter.leak_if_inherited(&self.core);
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_tuple("Listener").field(&self.address).finish()
    }
}

impl fmt::Debug for ConnectionRequest {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_tuple("ConnectionRequest").field(&self.peer_addr()).finish()
    }
}
