//! The connections that a completion queue's polls serve.
//!
//! Waking a thread costs more than a small message does. So while the application polls, it serves the sockets
//! itself, and the progress thread only checks now and then that the polling goes on. A poll visits only the
//! connections that have something to do, so idle ones cost it nothing.

#![cfg_attr(not(test), forbid(unsafe_code))]

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::{Duration, Instant};

use ignis_os::raw_socket::{ReadySet, Socket};

use crate::connection::Connection;
use crate::lock;
use crate::progress::Progress;

/// How often the progress thread checks that the application is still polling.
const CHECK_INTERVAL: Duration = Duration::from_millis(1);

/// The values of `served_by`. With this one, the progress thread serves the sockets.
const BY_THREAD: u8 = 0;
/// The application has polled since the progress thread's last check.
const BY_POLLING: u8 = 1;
/// The application has not polled since the last check, so the thread takes over at the next.
const POLLING_IDLE: u8 = 2;

/// The open connections of one completion queue. It is locked after a connection, never before.
#[derive(Default)]
pub(crate) struct PollGroup {
    served_by: AtomicU8,
    /// When the progress thread next checks that the application is polling.
    next_check: Mutex<Option<Instant>>,
    state: Mutex<State>,
    /// Whether `state` has an only member, which is always due and so need not say that it is.
    has_one_member: AtomicBool,
    /// The progress threads of the connections.
    threads: Mutex<Vec<Weak<Progress>>>,
    /// The groups of the connections' other completion queues.
    partners: Mutex<Vec<Weak<PollGroup>>>,
}

#[derive(Default)]
struct State {
    members: BTreeMap<usize, Member>,
    /// The members that the next poll visits, whether or not they have input.
    due: VecDeque<usize>,
    /// The member, if there is just one. It has no ready set: reading its socket costs what asking would, and
    /// saves a system call when there is input.
    only: Option<Weak<Connection>>,
    ready_set: Option<ReadySet>,
}

struct Member {
    connection: Weak<Connection>,
    socket: Arc<Socket>,
    /// Whether the ready set has the socket. If not, the member is always due.
    is_watched: bool,
    is_due: bool,
}

fn remember<T>(list: &Mutex<Vec<Weak<T>>>, new: &Arc<T>) {
    let (mut list, new) = (lock(list), Arc::downgrade(new));
    list.retain(|old| old.strong_count() > 0 && !old.ptr_eq(&new));
    list.push(new);
}

fn visit(state: MutexGuard<State>, connection: Option<Arc<Connection>>) {
    drop(state);
    if let Some(connection) = connection {
        #[cfg(test)]
        tests::VISITS.set(tests::VISITS.get() + 1);
        connection.serve_by_polling();
    }
}

impl State {
    fn make_due(&mut self, key: usize) {
        if self.members.get_mut(&key).is_some_and(|member| !std::mem::replace(&mut member.is_due, true)) {
            self.due.push_back(key);
        }
    }

    /// Has the ready set watch the members that it does not yet. If the system refuses, polls are only slower.
    fn watch_all(&mut self) {
        self.ready_set = self.ready_set.take().or_else(|| ReadySet::new().ok());
        let Some(ready_set) = &mut self.ready_set else { return };
        for &key in &self.due {
            if let Some(member) = self.members.get_mut(&key).filter(|member| !member.is_watched) {
                member.is_watched = ready_set.add(key, &member.socket).is_ok();
            }
        }
    }

    fn next_due(&mut self) -> Option<Arc<Connection>> {
        let key = self.due.pop_front()?;
        let member = self.members.get_mut(&key)?;
        member.is_due = !member.is_watched;
        if member.is_due {
            self.due.push_back(key);
        }
        member.connection.upgrade()
    }
}

impl PollGroup {
    /// The groups of a new connection's two completion queues, without a repeat.
    pub fn of_connection(send: &Arc<Self>, receive: &Arc<Self>, progress: &Arc<Progress>) -> Vec<Arc<Self>> {
        remember(&send.threads, progress);
        if Arc::ptr_eq(send, receive) {
            return vec![send.clone()];
        }
        remember(&receive.threads, progress);
        remember(&send.partners, receive);
        remember(&receive.partners, send);
        vec![send.clone(), receive.clone()]
    }

    pub fn join(&self, key: usize, connection: Weak<Connection>, socket: Arc<Socket>) {
        let state = &mut *lock(&self.state);
        state.members.insert(key, Member { connection, socket, is_watched: false, is_due: false });
        // Posting and polling then never allocate.
        state.due.reserve(state.members.len() - state.due.len());
        state.make_due(key);
        self.recount(state);
    }

    pub fn leave(&self, key: usize) {
        let state = &mut *lock(&self.state);
        if state.members.remove(&key).is_some_and(|member| member.is_due) {
            state.due.retain(|&due| due != key);
        }
        if let Some(ready_set) = &mut state.ready_set {
            ready_set.remove(key);
        }
        self.recount(state);
    }

    fn recount(&self, state: &mut State) {
        state.only = None;
        if state.members.len() > 1 {
            state.watch_all();
        } else if let Some((&key, member)) = state.members.iter_mut().next() {
            (state.only, state.ready_set, member.is_watched) = (Some(member.connection.clone()), None, false);
            state.make_due(key);
        }
        self.has_one_member.store(state.only.is_some(), SeqCst);
    }

    /// Has the next poll visit a member that has work which its socket's input will not show.
    pub fn make_due(&self, key: usize) {
        if !self.has_one_member.load(SeqCst) {
            lock(&self.state).make_due(key);
        }
    }

    /// Serves the sockets from a polling thread.
    pub fn serve(&self) {
        let mut state = lock(&self.state);
        if state.members.is_empty() {
            return;
        }
        if self.served_by.swap(BY_POLLING, SeqCst) == BY_THREAD {
            self.wake_threads();
        }
        if let Some(only) = &state.only {
            let connection = only.upgrade();
            return visit(state, connection);
        }
        for _ in 0..state.due.len() {
            let connection = state.next_due();
            visit(state, connection);
            state = lock(&self.state);
        }
        let Some(ready_set) = &mut state.ready_set else { return };
        let mut keys = [0; ReadySet::BATCH];
        let count = ready_set.ready(&mut keys);
        for key in &keys[..count] {
            let connection = state.members.get(key).and_then(|member| member.connection.upgrade());
            visit(state, connection);
            state = lock(&self.state);
        }
    }

    /// Returns the sockets to the progress thread, because the application is going to sleep.
    pub fn hand_over(&self) {
        let release = |group: &Self| {
            if group.served_by.swap(BY_THREAD, SeqCst) != BY_THREAD {
                group.wake_threads();
            }
        };
        release(self);
        lock(&self.partners).iter().filter_map(Weak::upgrade).for_each(|partner| release(&partner));
    }

    fn wake_threads(&self) {
        lock(&self.threads).iter().filter_map(Weak::upgrade).for_each(|thread| thread.wake());
    }

    pub fn is_polled(&self) -> bool {
        self.served_by.load(SeqCst) != BY_THREAD
    }

    /// When to check on the polling application again, or `None` if the progress thread serves the sockets.
    pub fn next_check(&self, now: Instant) -> Option<Instant> {
        if !self.is_polled() {
            return None;
        }
        let mut next_check = lock(&self.next_check);
        let next_check = next_check.get_or_insert(now);
        let step = |from, to| self.served_by.compare_exchange(from, to, SeqCst, SeqCst).is_ok();
        if now >= *next_check && !step(POLLING_IDLE, BY_THREAD) && step(BY_POLLING, POLLING_IDLE) {
            *next_check = now + CHECK_INTERVAL;
        }
        self.is_polled().then_some(*next_check)
    }
}

#[cfg(test)]
mod tests;
