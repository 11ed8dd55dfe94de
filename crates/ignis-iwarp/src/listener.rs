//! The passive side of connection setup.

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ignis_os::raw_socket::Socket;

use crate::progress::{Interest, Progress, Task};
use crate::wire::{Role, Setup};
use crate::{Callback, Device, Error, Offer, Port, Result, handshake, lock};

/// How long a caller may take to send its request.
const GREETING_TIME: Duration = Duration::from_secs(10);
/// How many callers may be silent at once. One more pushes out the oldest.
const MAX_GREETINGS: usize = 256;
/// The pause after a failed `accept`, which would otherwise spin while descriptors are short.
const BACK_OFF: Duration = Duration::from_millis(50);

/// Collects connection requests. Dropping it frees the port and refuses those not yet taken.
pub struct Listener {
    door: Arc<Door>,
    address: SocketAddr,
    _device: Device,
}

struct Door {
    state: Mutex<State>,
    backlog: usize,
    progress: Arc<Progress>,
}

#[derive(Default)]
struct State {
    socket: Option<Arc<Socket>>,
    paused_until: Option<Instant>,
    callers: VecDeque<Arc<Mutex<Option<Caller>>>>,
    requests: VecDeque<ConnectionRequest>,
    waiters: VecDeque<Callback<ConnectionRequest>>,
}

/// A TCP connection whose MPA request has not all arrived.
struct Caller {
    socket: Arc<Socket>,
    bytes: Vec<u8>,
    deadline: Instant,
}

/// A peer that waits to be accepted. Dropping it rejects the peer with no private data.
pub struct ConnectionRequest {
    pub(crate) socket: Option<Arc<Socket>>,
    pub(crate) frame: Setup,
    offer: Offer,
}

impl Device {
    /// Listens on `port`. Requests beyond `backlog` that nobody has taken are rejected.
    pub fn listen(&self, port: Port, backlog: usize) -> Result<Listener> {
        let address = port.local_addr();
        // So that the port can be taken again while its old connections time out.
        port.socket.set_reuse_address(cfg!(unix))?;
        port.socket.listen(1024)?;
        let state = Mutex::new(State { socket: Some(Arc::new(port.socket)), ..State::default() });
        let door = Arc::new(Door { state, backlog, progress: self.progress().clone() });
        self.progress().add(Arc::new(door.clone()));
        Ok(Listener { door, address, _device: self.clone() })
    }
}

impl Listener {
    /// The address that peers dial.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// Calls back with the next request. Several callbacks are served in order.
    pub fn next_request(&self, callback: Callback<ConnectionRequest>) {
        let mut state = lock(&self.door.state);
        let Some(request) = state.requests.pop_front() else { return state.waiters.push_back(callback) };
        drop(state);
        crate::call(callback, Ok(request));
    }

    /// Ends pending callbacks with `Cancelled`.
    pub fn cancel(&self) {
        let waiters = std::mem::take(&mut lock(&self.door.state).waiters);
        crate::cancel_all(waiters);
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let State { socket, callers, waiters, .. } = std::mem::take(&mut *lock(&self.door.state));
        callers.iter().for_each(|caller| *lock(caller) = None);
        self.door.progress.wake();
        // The port must be free on return. The progress thread lets go of it on waking.
        while socket.as_ref().is_some_and(|socket| Arc::strong_count(socket) > 1) {
            std::thread::sleep(Duration::from_micros(50));
        }
        crate::cancel_all(waiters);
    }
}

impl Task for Arc<Door> {
    fn interest(&self, _: Instant) -> Option<Interest> {
        let state = lock(&self.state);
        let deadline = state.paused_until;
        Some(Interest {
            socket: Some(state.socket.clone()?),
            read: deadline.is_none(),
            write: false,
            deadline,
        })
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
        state.callers.retain(|caller| lock(caller).is_some());
        if state.callers.len() == MAX_GREETINGS {
            state.callers.pop_front().inspect(|oldest| *lock(oldest) = None);
        }
        let caller = Caller { socket, bytes: Vec::new(), deadline: now + GREETING_TIME };
        let caller = Arc::new(Mutex::new(Some(caller)));
        state.callers.push_back(caller.clone());
        self.progress.add(Arc::new(Greeting { door: self.clone(), caller }));
    }
}

struct Greeting {
    door: Arc<Door>,
    caller: Arc<Mutex<Option<Caller>>>,
}

impl Greeting {
    fn read(&self, now: Instant) -> Option<ConnectionRequest> {
        let mut slot = lock(&self.caller);
        let mut caller = slot.take()?;
        let Some(frame) = handshake::receive_frame(&caller.socket, &mut caller.bytes, Role::Request).ok()?
        else {
            *slot = (now < caller.deadline).then_some(caller);
            return None;
        };
        let offer = Offer::new(&caller.socket, &frame, None).ok()?;
        Some(ConnectionRequest { socket: Some(caller.socket), frame, offer })
    }
}

impl Task for Greeting {
    fn interest(&self, _: Instant) -> Option<Interest> {
        let caller = lock(&self.caller);
        let Caller { socket, deadline, .. } = caller.as_ref()?;
        Some(Interest { socket: Some(socket.clone()), read: true, write: false, deadline: Some(*deadline) })
    }

    fn run(&self, now: Instant) {
        let Some(request) = self.read(now) else { return };
        let mut state = lock(&self.door.state);
        if let Some(callback) = state.waiters.pop_front() {
            drop(state);
            crate::call(callback, Ok(request));
        } else if state.socket.is_some() && state.requests.len() < self.door.backlog {
            state.requests.push_back(request);
        }
    }
}

impl ConnectionRequest {
    /// What the peer said.
    pub fn offer(&self) -> &Offer {
        &self.offer
    }

    /// Refuses the peer. If `private_data` is too long, the request stays open.
    pub fn reject(&mut self, private_data: &[u8]) -> Result<()> {
        let private_data = handshake::private_data(private_data)?;
        let socket = self.socket.take().ok_or(Error::Invalid("connection request"))?;
        let enhanced = self.frame.enhanced.map(|_| Default::default());
        handshake::send_frame(
            &socket,
            &Setup { crc: false, reject: true, enhanced, private_data },
            Role::Reply,
        )
    }
}

impl Drop for ConnectionRequest {
    fn drop(&mut self) {
        let _ = self.reject(&[]);
    }
}
