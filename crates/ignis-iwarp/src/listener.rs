//! The passive side of connection setup.

#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ignis_os::raw_socket::Socket;

use crate::progress::{Interest, Progress, Task};
use crate::wire::{Role, Setup};
use crate::{Callback, Device, Error, PeerParams, Port, Result, handshake, lock};

/// How long a peer may take to send its MPA request.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// How many peers may be part way through their requests. One more closes the oldest connection.
const MAX_INCOMPLETE: usize = 256;
/// The pause after a failed `accept`, which would otherwise spin while descriptors are short.
const BACK_OFF: Duration = Duration::from_millis(50);

/// Collects connection requests. Dropping it frees the port and refuses those not yet taken.
pub struct Listener {
    acceptor: Arc<Acceptor>,
    address: SocketAddr,
    _device: Device,
}

struct Acceptor {
    state: Mutex<State>,
    backlog: usize,
    progress: Arc<Progress>,
}

#[derive(Default)]
struct State {
    socket: Option<Arc<Socket>>,
    paused_until: Option<Instant>,
    incomplete: VecDeque<Arc<Mutex<Option<Incoming>>>>,
    requests: VecDeque<ConnectionRequest>,
    waiters: VecDeque<Callback<ConnectionRequest>>,
}

/// A TCP connection whose MPA request has not all arrived.
struct Incoming {
    socket: Arc<Socket>,
    bytes: Vec<u8>,
    deadline: Instant,
}

/// A peer that waits to be accepted. Dropping it rejects the peer with no private data.
pub struct ConnectionRequest {
    pub(crate) socket: Option<Arc<Socket>>,
    pub(crate) frame: Setup,
    peer_params: PeerParams,
}

impl Device {
    /// Listens on `port`. Requests beyond `backlog` that nobody has taken are rejected.
    pub fn listen(&self, port: Port, backlog: usize) -> Result<Listener> {
        let address = port.local_addr();
        // This lets the port be bound again while its old connections time out.
        port.socket.set_reuse_address(cfg!(unix))?;
        port.socket.listen(1024)?;
        let state = Mutex::new(State { socket: Some(Arc::new(port.socket)), ..State::default() });
        let acceptor = Arc::new(Acceptor { state, backlog, progress: self.progress().clone() });
        self.progress().add(Arc::new(acceptor.clone()));
        Ok(Listener { acceptor, address, _device: self.clone() })
    }
}

impl Listener {
    /// The address that peers connect to.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// Calls back with the next request. Several callbacks are served in order.
    pub fn next_request(&self, callback: Callback<ConnectionRequest>) {
        let mut state = lock(&self.acceptor.state);
        let Some(request) = state.requests.pop_front() else { return state.waiters.push_back(callback) };
        drop(state);
        crate::call(callback, Ok(request));
    }

    /// Ends pending callbacks with `Cancelled`.
    pub fn cancel(&self) {
        let waiters = std::mem::take(&mut lock(&self.acceptor.state).waiters);
        crate::cancel_all(waiters);
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let State { socket, incomplete, waiters, .. } = std::mem::take(&mut *lock(&self.acceptor.state));
        for incoming in incomplete {
            *lock(&incoming) = None;
        }
        self.acceptor.progress.wake();
        // The port must be free on return. The progress thread drops its reference when it wakes.
        while socket.as_ref().is_some_and(|socket| Arc::strong_count(socket) > 1) {
            std::thread::sleep(Duration::from_micros(50));
        }
        crate::cancel_all(waiters);
    }
}

impl Task for Arc<Acceptor> {
    fn interest(&self, _: Instant) -> Option<Interest> {
        let state = lock(&self.state);
        let (socket, deadline) = (state.socket.clone()?, state.paused_until);
        Some(Interest { socket: Some(socket), read: deadline.is_none(), write: false, deadline })
    }

    fn run(&self, now: Instant) {
        let mut state = lock(&self.state);
        state.paused_until = None;
        let socket = match state.socket.as_ref().map(|socket| Socket::adopt(socket.accept()?.0)) {
            Some(Ok(socket)) if handshake::tune(&socket).is_ok() => Arc::new(socket),
            Some(Err(error)) if error.kind() != ErrorKind::WouldBlock => {
                return state.paused_until = Some(now + BACK_OFF);
            }
            _ => return,
        };
        state.incomplete.retain(|incoming| lock(incoming).is_some());
        if state.incomplete.len() == MAX_INCOMPLETE
            && let Some(oldest) = state.incomplete.pop_front()
        {
            *lock(&oldest) = None;
        }
        let incoming = Incoming { socket, bytes: Vec::new(), deadline: now + REQUEST_TIMEOUT };
        let incoming = Arc::new(Mutex::new(Some(incoming)));
        state.incomplete.push_back(incoming.clone());
        self.progress.add(Arc::new(RequestReader { acceptor: self.clone(), incoming }));
    }
}

struct RequestReader {
    acceptor: Arc<Acceptor>,
    incoming: Arc<Mutex<Option<Incoming>>>,
}

impl RequestReader {
    fn read(&self, now: Instant) -> Option<ConnectionRequest> {
        let mut slot = lock(&self.incoming);
        let mut incoming = slot.take()?;
        let Some(frame) =
            handshake::receive_frame(&incoming.socket, &mut incoming.bytes, Role::Request).ok()?
        else {
            *slot = (now < incoming.deadline).then_some(incoming);
            return None;
        };
        let peer_params = PeerParams::new(&incoming.socket, &frame, None).ok()?;
        Some(ConnectionRequest { socket: Some(incoming.socket), frame, peer_params })
    }
}

impl Task for RequestReader {
    fn interest(&self, _: Instant) -> Option<Interest> {
        let incoming = lock(&self.incoming);
        let Incoming { socket, deadline, .. } = incoming.as_ref()?;
        Some(Interest { socket: Some(socket.clone()), read: true, write: false, deadline: Some(*deadline) })
    }

    fn run(&self, now: Instant) {
        let Some(request) = self.read(now) else { return };
        let mut state = lock(&self.acceptor.state);
        if let Some(callback) = state.waiters.pop_front() {
            drop(state);
            crate::call(callback, Ok(request));
        } else if state.socket.is_some() && state.requests.len() < self.acceptor.backlog {
            state.requests.push_back(request);
        }
    }
}

impl ConnectionRequest {
    /// What the peer said.
    pub fn peer_params(&self) -> &PeerParams {
        &self.peer_params
    }

    /// Refuses the peer. If `private_data` is too long, the request stays open.
    pub fn reject(&mut self, private_data: &[u8]) -> Result<()> {
        let private_data = handshake::private_data(private_data)?;
        let socket = self.socket.take().ok_or(Error::Invalid("connection request"))?;
        let enhanced = self.frame.enhanced.map(|_| Default::default());
        let frame = Setup { crc: false, reject: true, enhanced, private_data };
        handshake::send_frame(&socket, &frame, Role::Reply)
    }
}

impl Drop for ConnectionRequest {
    fn drop(&mut self) {
        let _ = self.reject(&[]);
    }
}
