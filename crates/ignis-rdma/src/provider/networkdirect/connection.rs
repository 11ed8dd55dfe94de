//! A queue pair's connector, from the first call to the disconnect.

use std::sync::{Arc, Mutex};

use ignis_nd_sys::{IND2Connector, IND2QueuePair, OVERLAPPED, Status};

use super::device::NdDevice;
use super::reactor::{CANCEL_TIMEOUT, Call};
use crate::lock;
use crate::request_table::Liveness;

pub struct Connection {
    /// This is locked while a call starts, so that `end` either prevents the call or cancels it.
    state: Mutex<State>,
    pub read_limit: u32,
    pub liveness: Arc<Liveness>,
    pub device: NdDevice,
}

#[derive(Default)]
struct State {
    connector: Option<IND2Connector>,
    pair: Option<IND2QueuePair>,
    is_connected: bool,
    has_ended: bool,
    /// The `NotifyDisconnect` and `Disconnect` calls, once they have been made.
    notification: Option<Call>,
    disconnect: Option<Call>,
}

impl Connection {
    pub fn new(device: NdDevice, pair: IND2QueuePair, read_limit: u32, liveness: Arc<Liveness>) -> Self {
        let state = Mutex::new(State { pair: Some(pair), ..State::default() });
        Self { state, read_limit, liveness, device }
    }

    /// Watches for the peer's disconnect, which a provider need not flush. Returns false if it has come.
    pub fn watch(self: &Arc<Self>, connector: &IND2Connector) -> bool {
        let mut state = lock(&self.state);
        state.is_connected = true;
        let connection = Arc::downgrade(self);
        let notification = self.device.reactor.start(
            connector,
            // SAFETY: the reactor keeps the `OVERLAPPED` alive until the call ends.
            |overlapped| unsafe { connector.NotifyDisconnect(overlapped) },
            move || {
                if let Some(connection) = connection.upgrade() {
                    connection.end();
                }
            },
        );
        state.notification.insert(notification).status().is_none() && !state.has_ended
    }

    /// Starts a call that waits for the peer, unless the connection has ended.
    pub fn start(
        &self,
        connector: &IND2Connector,
        begin: impl FnOnce(&IND2QueuePair, *mut OVERLAPPED) -> Status,
    ) -> Option<Call> {
        let state = &mut *lock(&self.state);
        let pair = state.pair.as_ref().filter(|_| !state.has_ended)?;
        let (connector, liveness) = (state.connector.insert(connector.clone()), self.liveness.clone());
        let wake = move || liveness.waiters.wake_all();
        Some(self.device.reactor.start(connector, |overlapped| begin(pair, overlapped), wake))
    }

    /// Disconnects and flushes, without waiting. A repeat flushes what has been posted since.
    pub fn end(&self) {
        let mut state = lock(&self.state);
        state.has_ended = true;
        if let Some(connector) =
            state.connector.as_ref().filter(|_| state.is_connected && state.disconnect.is_none())
        {
            // SAFETY: the reactor keeps the `OVERLAPPED` alive until the call ends.
            let begin = |overlapped| unsafe { connector.Disconnect(overlapped) };
            state.disconnect = Some(self.device.reactor.start(connector, begin, || ()));
        }
        if let Some(pair) = &state.pair {
            // SAFETY: the queue pair is live, and the call takes no arguments.
            unsafe { pair.Flush() };
        }
        drop(state);
        self.liveness.end();
    }

    /// Releases the connector and the queue pair, after `end`.
    pub fn release(&self) {
        let ended = State { has_ended: true, ..State::default() };
        let State { connector, notification, disconnect, .. } =
            std::mem::replace(&mut *lock(&self.state), ended);
        // The peer should hear of the disconnect before it is cancelled.
        if let Some(disconnect) = &disconnect {
            disconnect.wait(CANCEL_TIMEOUT);
        }
        let Some(connector) = connector else { return };
        for call in [notification, disconnect].iter().flatten() {
            call.cancel(&connector);
        }
    }
}
