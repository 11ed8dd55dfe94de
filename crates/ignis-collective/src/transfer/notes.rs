//! The notes that peers have left for an agent's user.

#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::task::{Poll, Waker};
use std::time::Instant;

use event_listener::{Event, Listener};

use super::MOST_WAITING_NOTES;
use crate::base::{lock, log};

/// A peer's word that one of its transfers has ended.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Notification {
    /// What the peer gave as `notify`.
    pub data: Vec<u8>,
    /// The name of the peer's agent, as that chose it. It is empty if it has none.
    pub sender: Arc<str>,
    /// The [`id`](crate::transfer::Region::id) of the region that was read or written.
    pub region: u64,
}

#[derive(Default)]
pub struct Notes {
    state: Mutex<State>,
    arrived: Event,
}

#[derive(Default)]
struct State {
    waiting: VecDeque<Notification>,
    is_closed: bool,
    /// The user's tasks, and the sessions that wait for room.
    takers: Vec<Waker>,
    givers: Vec<Waker>,
}

fn register(wakers: &mut Vec<Waker>, waker: Waker) -> Option<Waker> {
    if wakers.iter().any(|known| known.will_wake(&waker)) {
        return Some(waker);
    }
    wakers.push(waker);
    None
}

impl Notes {
    /// Adds a note, or else gives it back and wakes `session` once there is room.
    pub fn put(&self, note: Notification, session: &Waker) -> Result<(), Notification> {
        let mut state = lock(&self.state);
        if state.waiting.len() >= MOST_WAITING_NOTES {
            register(&mut state.givers, session.clone());
            return Err(note);
        }
        state.waiting.push_back(note);
        self.announce(&mut state);
        Ok(())
    }

    pub fn close(&self) {
        let mut state = lock(&self.state);
        state.is_closed = true;
        self.announce(&mut state);
    }

    fn announce(&self, state: &mut State) {
        self.arrived.notify(usize::MAX);
        state.takers.drain(..).for_each(|waker| log::defer(Box::new(move || waker.wake())));
    }

    /// The next note, or `None` once there will be no more. Otherwise `waker` is woken when that may have changed.
    pub fn poll(&self, waker: Option<&Waker>) -> Poll<Option<Notification>> {
        // Cloning and dropping a waker run the user's code, so both happen unlocked.
        let waker = waker.cloned();
        let mut state = lock(&self.state);
        let Some(note) = state.waiting.pop_front() else {
            let is_closed = state.is_closed;
            let spare = waker.and_then(|waker| register(&mut state.takers, waker));
            drop((state, spare));
            return if is_closed { Poll::Ready(None) } else { Poll::Pending };
        };
        let givers = std::mem::take(&mut state.givers);
        drop(state);
        givers.into_iter().for_each(Waker::wake);
        Poll::Ready(Some(note))
    }

    /// As `poll`, but it blocks until `deadline`.
    pub fn wait(&self, deadline: Instant) -> Poll<Option<Notification>> {
        loop {
            let listener = self.arrived.listen();
            let found = self.poll(None);
            if found.is_ready() || Instant::now() >= deadline {
                return found;
            }
            listener.wait_deadline(deadline);
        }
    }
}
