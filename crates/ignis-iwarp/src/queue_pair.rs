//! The queue pair: connecting it and posting to it.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use ignis_os::limits;

use crate::connection::{Connection, Phase, State};
use crate::error::require;
use crate::polling::PollGroup;
use crate::protocol::Protocol;
use crate::request::{Action, Data, Receive, Request};
use crate::wire::Role;
use crate::{
    Access, Callback, CompletionQueue, ConnectionRequest, Device, Error, Flags, Kind, MAX_INLINE,
    MAX_QUEUE_DEPTH, MAX_SGE, Params, PeerParams, Port, ReadLimits, Region, Remote, Result, Sge,
    SharedReceiveQueue, Status, Window, handshake,
};

/// What a queue pair is made of.
#[derive(Clone, Copy)]
pub struct QueuePairConfig<'a> {
    /// Where everything but Receives completes.
    pub send_queue: &'a CompletionQueue,
    /// Where Receives complete.
    pub receive_queue: &'a CompletionQueue,
    /// The most requests outstanding, Receives aside.
    pub send_depth: usize,
    /// The longest scatter/gather list in a request other than a Receive.
    pub send_sge: usize,
    /// The most bytes in an inline request.
    pub max_inline: usize,
    /// Where Receives come from.
    pub receives: Receives<'a>,
    /// A value that every completion repeats.
    pub context: u64,
}

/// Where a queue pair's Receives come from.
#[derive(Clone, Copy)]
pub enum Receives<'a> {
    /// The queue pair has its own queue. A Send that finds it empty ends the connection.
    Own {
        /// The most Receives outstanding.
        depth: usize,
        /// The longest scatter/gather list in a Receive.
        sge: usize,
    },
    /// The queue pair draws on a shared queue.
    Shared(&'a SharedReceiveQueue),
}

/// One end of a connection. Dropping it disconnects.
///
/// A refused post leaves it usable. Once the connection has ended, posts complete as flushed.
pub struct QueuePair {
    connection: Arc<Connection>,
    send_sge: usize,
    receive_sge: usize,
    max_inline: usize,
    device: Device,
}

impl Device {
    /// Makes an unconnected queue pair. Receives may be posted at once.
    pub fn create_queue_pair(&self, config: &QueuePairConfig) -> Result<QueuePair> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let (receive_depth, receive_sge) = match config.receives {
            Receives::Own { depth, sge } => (depth, sge),
            Receives::Shared(_) => (0, MAX_SGE),
        };
        let QueuePairConfig { send_depth, send_sge, max_inline, .. } = *config;
        require(send_depth.max(receive_depth) <= MAX_QUEUE_DEPTH, "queue depth")?;
        require(send_sge.max(receive_sge) <= MAX_SGE, "number of scatter/gather entries")?;
        require(max_inline <= MAX_INLINE, "inline size")?;
        limits::check_address_space(
            send_depth * size_of::<Request>() + receive_depth * size_of::<Receive>(),
        )?;
        let protocol = Protocol::new(NEXT_ID.fetch_add(1, Relaxed), self.grants().clone(), config);
        let (send, receive) = (&config.send_queue.0.group, &config.receive_queue.0.group);
        let groups = PollGroup::of_connection(send, receive, self.progress());
        let connection = Connection::new(protocol, groups, self.progress().clone());
        Ok(QueuePair { connection, send_sge, receive_sge, max_inline, device: self.clone() })
    }
}

impl QueuePair {
    /// Connects to `peer` from `port`. After `done` has succeeded, call [`complete_connect`]; after it
    /// has failed, the queue pair may try again. If this call fails, `done` is dropped uncalled.
    ///
    /// [`complete_connect`]: Self::complete_connect
    pub fn connect(
        &self,
        port: Port,
        peer: SocketAddr,
        params: &Params,
        done: Callback<PeerParams>,
    ) -> Result<()> {
        let request = handshake::request(params)?;
        let mut done = Some(done);
        self.set_up(params, |state| {
            handshake::tune(&port.socket, params.is_patient)?;
            port.socket.start_connecting(peer)?;
            state.socket = Some(Arc::new(port.socket));
            state.phase = Phase::Connecting { request, reply: None, done: done.take().expect("taken once") };
            Ok(())
        })
    }

    /// Tells the peer that this end is ready, which finishes its accept.
    pub fn complete_connect(&self) -> Result<()> {
        self.connection.with(|state| {
            let Phase::Answered(negotiated) = state.phase else { return Err(Error::NotConnected) };
            state.phase = Phase::Open;
            state.protocol.start(negotiated);
            state.transmit();
            self.connection.progress.wake();
            Ok(())
        })
    }

    /// Accepts `request`. `done` succeeds once the peer has completed its connect, or at once if the
    /// peer will not say. If this call fails, `done` is dropped uncalled and the request stays open.
    pub fn accept(&self, request: &mut ConnectionRequest, params: &Params, done: Callback) -> Result<()> {
        let (reply, negotiated) = handshake::reply(&request.frame, params)?;
        let mut done = Some(done);
        self.set_up(params, |state| {
            let socket = request.socket.as_ref().ok_or(Error::Invalid("connection request"))?;
            if request.is_abandoned() {
                return Err(Error::Aborted);
            }
            handshake::tune(socket, params.is_patient)?;
            handshake::send_frame(socket, &reply, Role::Reply)?;
            state.socket = request.socket.take();
            state.protocol.start(negotiated);
            let done = done.take().expect("taken once");
            state.phase = if reply.enhanced.is_some_and(|it| it.peer_to_peer) {
                Phase::Accepting(done)
            } else {
                state.protocol.callbacks.add(done, Ok(()));
                Phase::Open
            };
            Ok(())
        })
    }

    fn set_up(&self, params: &Params, begin: impl FnOnce(&mut State) -> Result<()>) -> Result<()> {
        self.connection.with(|state| {
            if !matches!(state.phase, Phase::Idle) {
                return Err(Error::AlreadyUsed);
            }
            begin(state)?;
            let timeout = params.timeout.filter(|_| !matches!(state.phase, Phase::Open));
            state.deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
            if !std::mem::replace(&mut state.is_task, true) {
                self.connection.progress.add(self.connection.clone());
            }
            self.connection.progress.wake();
            Ok(())
        })
    }

    /// Ends a pending connect or accept, and the `on_disconnect` callbacks, with `Cancelled`.
    pub fn cancel(&self) {
        self.connection.with(|state| {
            for callback in state.on_disconnect.drain(..) {
                state.protocol.callbacks.add(callback, Err(Error::Cancelled));
            }
            if !matches!(state.phase, Phase::Closing { .. }) {
                state.give_up(Error::Cancelled);
            }
            self.connection.progress.wake();
        });
    }

    /// Has incoming bytes land in the order of their addresses, at the cost of a copy. A program may
    /// then watch a buffer's last byte to learn that all of it has come.
    pub fn place_in_order(&self) {
        self.connection.with(|state| state.protocol.place_in_order());
    }

    /// The limits that were agreed. Zero before the connection is open.
    pub fn read_limits(&self) -> ReadLimits {
        self.connection.with(|state| state.protocol.limits())
    }

    /// Calls back once the connection has ended, for whatever reason, and its requests are flushed.
    pub fn on_disconnect(&self, callback: Callback) {
        self.connection.with(|state| match state.protocol.has_ended() {
            true => state.protocol.callbacks.add(callback, Ok(())),
            false => state.on_disconnect.push(callback),
        });
    }

    /// Ends the connection and flushes every request. None of their memory is touched afterwards.
    pub fn disconnect(&self) {
        self.connection.with(|state| {
            if !state.protocol.has_ended() {
                state.protocol.close();
            }
        });
    }

    /// Posts a Receive.
    ///
    /// # Safety
    /// The memory stays writable, and free of Rust references, until the request has completed or
    /// the queue pair has been disconnected.
    pub unsafe fn receive(&self, context: u64, sges: &[Sge]) -> Result<()> {
        let (data, allowed) = Data::list(sges, self.receive_sge, self.device.grants(), Access::LOCAL_WRITE)?;
        self.connection.with(|state| state.protocol.post_receive(Receive { context, data, allowed }))
    }

    /// Posts a Send.
    ///
    /// # Safety
    /// The memory stays readable until the request has completed or the queue pair has been
    /// disconnected; for an inline request, until this call returns.
    pub unsafe fn send(&self, context: u64, sges: &[Sge], flags: Flags) -> Result<()> {
        // SAFETY: the caller keeps the memory readable until the request has ended.
        unsafe { self.transfer(context, Action::Send, sges, flags) }
    }

    /// Posts a Write.
    ///
    /// # Safety
    /// The memory stays readable until the request has completed or the queue pair has been disconnected; for
    /// an inline request, until this call returns.
    pub unsafe fn write(&self, context: u64, sges: &[Sge], to: Remote, flags: Flags) -> Result<()> {
        // SAFETY: the caller keeps the memory readable until the request has ended.
        unsafe { self.transfer(context, Action::Write(to), sges, flags) }
    }

    /// Posts a Read.
    ///
    /// # Safety
    /// The memory stays writable and unborrowed until the Read completes or the queue pair disconnects.
    pub unsafe fn read(&self, context: u64, sges: &[Sge], from: Remote, flags: Flags) -> Result<()> {
        require(!flags.inline, "flag: a Read cannot be inline")?;
        // SAFETY: the caller keeps the memory writable and unborrowed until the request has ended.
        unsafe { self.transfer(context, Action::Read(from), sges, flags) }
    }

    /// Opens `window` on the addresses `range` of `region`, for this queue pair's peer alone.
    ///
    /// # Safety
    /// While the window is bound, the memory stays valid for what `access` allows, and no Rust
    /// reference to it conflicts with that.
    pub unsafe fn bind(
        &self,
        context: u64,
        window: &Window,
        region: &Region,
        range: std::ops::Range<usize>,
        access: Access,
        flags: Flags,
    ) -> Result<()> {
        require(window.belongs_to(&self.device), "window")?;
        self.post(context, Kind::Bind, flags, Data::EMPTY, |pair| {
            let bound = window.bind(pair, region, range.start as u64, range.len(), access);
            bound.map_or_else(Action::Fail, |token| Action::Bind { token })
        })
    }

    /// Withdraws the token of a window that this queue pair bound.
    pub fn invalidate(&self, context: u64, window: &Window, flags: Flags) -> Result<()> {
        require(window.belongs_to(&self.device), "window")?;
        self.post(context, Kind::Invalidate, flags, Data::EMPTY, |pair| {
            window.unbind(pair).map_or_else(Action::Fail, |token| Action::Invalidate { token })
        })
    }

    /// # Safety
    /// The memory stays readable, or for a Read writable and unborrowed, until the request has ended.
    unsafe fn transfer(&self, context: u64, action: Action, sges: &[Sge], flags: Flags) -> Result<()> {
        let (kind, need) = match action {
            Action::Read(_) => (Kind::Read, Access::LOCAL_WRITE),
            Action::Write(_) => (Kind::Write, Access::empty()),
            _ => (Kind::Send, Access::empty()),
        };
        let (data, allowed) = if flags.inline {
            // SAFETY: the caller keeps an inline request's memory readable during this call.
            (unsafe { Data::inline(sges, self.max_inline) }?, true)
        } else {
            Data::list(sges, self.send_sge, self.device.grants(), need)?
        };
        self.post(context, kind, flags, data, |_| {
            if allowed { action } else { Action::Fail(Status::LocalAccess) }
        })
    }

    fn post(
        &self,
        context: u64,
        kind: Kind,
        flags: Flags,
        data: Data,
        prepare: impl FnOnce(u64) -> Action,
    ) -> Result<()> {
        self.connection.with(|state| {
            if !state.is_open() && !state.protocol.has_ended() {
                return Err(Error::NotConnected);
            }
            state.protocol.post(context, kind, flags, data, prepare)?;
            state.transmit();
            Ok(())
        })
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        self.disconnect();
    }
}
