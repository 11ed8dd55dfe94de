//! The rendezvous: a thread that relays rounds in which every rank contributes a payload and gets all of them.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use ignis_os::doorbell::Watch;
use ignis_os::poller::Poller;
use serde::{Deserialize, Serialize};

use super::address::Role;
use crate::base::MOST_RANKS;
use crate::base::error::{WireError, name_ranks};
use crate::net::{Acceptor, Channel, Key, Listeners};
use crate::{Error, ErrorKind, Result};

pub const ROUNDS: usize = 4;
/// The most that a rank contributes in a round.
const LONGEST_PAYLOAD: usize = 1000;
/// A failure waits this long for the ranks that have not come yet. Rank 0 may exit once it hears of it.
const LATECOMERS: Duration = Duration::from_secs(2);
/// How long a rank has to take the last reply.
const LAST_REPLY: Duration = Duration::from_secs(5);

#[derive(Serialize, Deserialize)]
pub enum Request {
    Contribute {
        size: usize,
        payload: Vec<u8>,
    },
    Fail {
        size: usize,
        fault: WireError,
    },
    /// The rank's timeout has passed.
    GiveUp(Duration),
}

pub type Reply = Result<Vec<Vec<u8>>, WireError>;

/// Follows the last round. A hang-up would not do, as a child process or a proxy can hold one back.
const LAST_MESSAGE: Reply = Ok(Vec::new());

pub struct Rendezvous {
    acceptor: Acceptor,
    key: Key,
    role: Role,
    clock: Instant,
    /// The first rank to contribute, and the size that it gave.
    size: Option<(usize, usize)>,
    clients: BTreeMap<usize, Channel>,
    /// Processes that joined under a rank that was taken. They only get the error.
    duplicates: Vec<Channel>,
    payloads: BTreeMap<usize, Vec<u8>>,
    round: usize,
    /// The cause, and when to stop waiting for more ranks to tell it to.
    failure: Option<(WireError, Duration)>,
    departed: usize,
}

impl Rendezvous {
    pub(super) fn new(listeners: Listeners, key: Key, own_user_only: bool, role: Role) -> Self {
        Self {
            acceptor: Acceptor::new(listeners, own_user_only),
            key,
            role,
            clock: Instant::now(),
            size: None,
            clients: BTreeMap::new(),
            duplicates: Vec::new(),
            payloads: BTreeMap::new(),
            round: 0,
            failure: None,
            departed: 0,
        }
    }

    pub(super) fn start(listeners: Listeners, key: Key, own_user_only: bool, role: Role) -> Result<()> {
        let rendezvous = Self::new(listeners, key, own_user_only, role);
        let thread = std::thread::Builder::new().name("ignis-rendezvous".into());
        let spawned = Poller::new().and_then(|poller| thread.spawn(move || rendezvous.serve(&poller)));
        spawned.map(drop).map_err(|error| Error::system("start the rendezvous", error))
    }

    fn serve(mut self, poller: &Poller) {
        // The ranks whose sockets may be ready. Those that were read are watched again before the next wait.
        let mut ready: Vec<usize> = Vec::new();
        let expiry = if let Role::Independent(Some(limit)) = self.role { limit } else { Duration::MAX };
        while self.round < ROUNDS {
            let now = self.clock.elapsed();
            ready.extend(self.admit(now));
            ready.iter().for_each(|&rank| self.listen(rank, now));
            let mut wake = self.acceptor.next_wake();
            let all_came = self.size.is_some_and(|(_, size)| self.clients.len() + self.departed >= size);
            match &self.failure {
                Some((fault, until)) if all_came || now >= *until || !matches!(self.role, Role::RankZero) => {
                    let reply = Reply::Err(fault.clone());
                    let is_over = all_came || matches!(self.role, Role::RankZero);
                    if is_over {
                        self.acceptor.stop_listening();
                    }
                    self.departed += self.clients.len();
                    // Rank 0 hears last, as it may be this process, and exit.
                    self.duplicates.extend(std::mem::take(&mut self.clients).into_values().rev());
                    self.duplicates.iter_mut().for_each(|client| client.send(&reply));
                    // The ranks close first: closing on a request would reset the connection and lose the reply.
                    linger(&mut std::mem::take(&mut self.duplicates), poller, |clients| clients.is_empty());
                    if is_over {
                        return;
                    }
                }
                Some((_, until)) => wake = wake.min(*until),
                None if self.size.is_some_and(|(_, size)| self.payloads.len() == size) => {
                    // Before any rank goes on, so that the same address can hold the next rendezvous.
                    self.acceptor.stop_listening();
                    let reply = Reply::Ok(std::mem::take(&mut self.payloads).into_values().collect());
                    self.clients.values_mut().for_each(|client| client.send(&reply));
                    ready = self.clients.keys().copied().collect();
                    self.round += 1;
                    continue;
                }
                None => {}
            }
            if self.clients.is_empty() {
                if now >= expiry {
                    return;
                }
                wake = wake.min(expiry);
            }
            let clients = ready.iter().filter_map(|&rank| Some((self.clients.get(&rank)?.watch(), rank)));
            let watches = self.acceptor.watches().map(|watch| (watch, MOST_RANKS)).chain(clients);
            ready = wait(poller, watches, wake.saturating_sub(now))
                .unwrap_or_else(|| self.clients.keys().copied().collect());
        }
        let mut clients = self.clients.into_values().collect();
        // Ranks wait for this, so the process that holds the rendezvous cannot exit with a reply unsent.
        linger(&mut clients, poller, |clients| clients.iter_mut().all(Channel::flush));
        clients.iter_mut().for_each(|client| client.send(&LAST_MESSAGE));
    }

    /// Returns the ranks that have come.
    fn admit(&mut self, now: Duration) -> Vec<usize> {
        let mut admitted = Vec::new();
        for incoming in self.acceptor.poll(now, |_| Some(self.key)) {
            let rank = incoming.hello.from.min(MOST_RANKS as u128) as usize;
            if rank == MOST_RANKS {
                incoming.deny();
            } else if let std::collections::btree_map::Entry::Vacant(entry) = self.clients.entry(rank) {
                entry.insert(incoming.accept());
                admitted.push(rank);
            } else {
                self.duplicates.push(incoming.accept());
                self.fail(
                    Error::about(ErrorKind::Mismatch, [rank], format!("two processes joined as rank {rank}")),
                    now,
                );
            }
        }
        admitted
    }

    fn listen(&mut self, rank: usize, now: Duration) {
        while let Some(request) = self.clients.get_mut(&rank).and_then(|client| client.receive().transpose())
        {
            match request {
                Ok(request) => self.hear(rank, request, now),
                Err(_) => {
                    self.clients.remove(&rank);
                    self.departed += 1;
                    let message = format!("rank {rank} died or gave up while the ranks were joining");
                    self.fail(Error::about(ErrorKind::RankLost, [rank], message), now);
                }
            }
        }
    }

    pub(super) fn hear(&mut self, rank: usize, request: Request, now: Duration) {
        match request {
            Request::Contribute { size, payload } => {
                let (first, agreed) = *self.size.get_or_insert((rank, size));
                if size != agreed {
                    let message =
                        format!("rank {first} expects {agreed} ranks, but rank {rank} expects {size}");
                    self.fail(Error::about(ErrorKind::Mismatch, [first, rank], message), now);
                } else if rank >= size || size > MOST_RANKS || payload.len() > LONGEST_PAYLOAD {
                    self.fail(
                        Error::about(
                            ErrorKind::Connection,
                            [rank],
                            format!("rank {rank} sent a request past the limits"),
                        ),
                        now,
                    );
                } else {
                    self.payloads.insert(rank, payload);
                }
            }
            Request::Fail { size, fault } => {
                self.size.get_or_insert((rank, size));
                self.fail(fault.into(), now);
            }
            Request::GiveUp(limit) => {
                let size = self.size.map_or(0, |(_, size)| size.min(MOST_RANKS));
                let missing: Vec<usize> =
                    (0..size).filter(|rank| !self.payloads.contains_key(rank)).collect();
                let hint = self
                    .acceptor
                    .last_denial
                    .as_ref()
                    .map(|why| format!("; a process was turned away because {why}"));
                let message = format!(
                    "{} did not join within {limit:?}{}",
                    name_ranks(&missing),
                    hint.unwrap_or_default()
                );
                self.fail(Error::about(ErrorKind::Timeout, missing, message), now);
                if let Some((_, until)) = &mut self.failure {
                    *until = now;
                }
            }
        }
    }

    fn fail(&mut self, error: Error, now: Duration) {
        self.failure.get_or_insert(((&error).into(), now + LATECOMERS));
    }
}

/// Sends what is left and drops the clients that have gone, until `is_over` or for `LAST_REPLY`.
fn linger(clients: &mut Vec<Channel>, poller: &Poller, is_over: impl Fn(&mut [Channel]) -> bool) {
    let begun = Instant::now();
    while let Some(left) = LAST_REPLY.checked_sub(begun.elapsed()) {
        clients.retain_mut(|client| {
            std::iter::from_fn(|| client.receive::<Request>().transpose()).all(|request| request.is_ok())
        });
        if is_over(clients) {
            return;
        }
        wait(poller, clients.iter().map(|client| (client.watch(), MOST_RANKS)), left);
    }
}

/// Watches the sockets, and returns the keys of those that become ready. If the system refuses to watch one, this
/// waits only briefly and returns `None`, so that the caller tries them all.
fn wait<'a>(
    poller: &Poller,
    watches: impl Iterator<Item = (Watch<'a>, usize)>,
    limit: Duration,
) -> Option<Vec<usize>> {
    let is_watched = watches.filter(|(watch, key)| poller.watch(watch, *key).is_err()).count() == 0;
    let ready = poller.wait(if is_watched { limit } else { limit.min(Duration::from_millis(50)) });
    is_watched.then_some(ready)
}
