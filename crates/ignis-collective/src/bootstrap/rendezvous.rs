//! The rendezvous: a thread that relays rounds in which every rank says something, and hears all the others.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use ignis_os::doorbell::Doorbell;
use serde::{Deserialize, Serialize};

use super::address::Role;
use crate::base::MOST_RANKS;
use crate::base::error::{WireError, name_ranks};
use crate::net::{Acceptor, Channel, Key, Listeners};
use crate::{Error, ErrorKind, Result};

pub const ROUNDS: usize = 4;
/// The most that a rank says in a round.
const LONGEST_SPEECH: usize = 1000;
/// A failure waits this long for the ranks that have not come yet. Rank 0 may exit once it hears of it.
const LATECOMERS: Duration = Duration::from_secs(2);
/// How long a rank has to take the last reply.
const LAST_REPLY: Duration = Duration::from_secs(5);

#[derive(Serialize, Deserialize)]
pub enum Request {
    Say {
        size: usize,
        speech: Vec<u8>,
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
const DISMISSAL: Reply = Ok(Vec::new());

pub struct Rendezvous {
    acceptor: Acceptor,
    role: Role,
    clock: Instant,
    /// The first rank to speak, and the size that it gave.
    size: Option<(usize, usize)>,
    guests: BTreeMap<usize, Channel>,
    /// Ranks that came twice, and are only told so.
    doubles: Vec<Channel>,
    speeches: BTreeMap<usize, Vec<u8>>,
    round: usize,
    /// The cause, and when to stop waiting for more ranks to tell it to.
    failure: Option<(WireError, Duration)>,
    departed: usize,
}

impl Rendezvous {
    pub(super) fn new(listeners: Listeners, key: Key, own_user_only: bool, role: Role) -> Self {
        Self {
            acceptor: Acceptor::new(listeners, key, own_user_only),
            role,
            clock: Instant::now(),
            size: None,
            guests: BTreeMap::new(),
            doubles: Vec::new(),
            speeches: BTreeMap::new(),
            round: 0,
            failure: None,
            departed: 0,
        }
    }

    pub(super) fn start(listeners: Listeners, key: Key, own_user_only: bool, role: Role) -> Result<()> {
        let rendezvous = Self::new(listeners, key, own_user_only, role);
        let thread = std::thread::Builder::new().name("ignis-rendezvous".into());
        let spawned = Doorbell::new().and_then(|doorbell| thread.spawn(move || rendezvous.serve(&doorbell)));
        spawned.map(drop).map_err(|error| Error::system("start the rendezvous", error))
    }

    fn serve(mut self, doorbell: &Doorbell) {
        let expiry = if let Role::Independent(Some(limit)) = self.role { limit } else { Duration::MAX };
        while self.round < ROUNDS {
            let now = self.clock.elapsed();
            self.admit(now);
            self.listen(now);
            let mut wake = self.acceptor.next_wake();
            let all_came = self.size.is_some_and(|(_, size)| self.guests.len() + self.departed >= size);
            match &self.failure {
                Some((fault, until)) if all_came || now >= *until || !matches!(self.role, Role::RankZero) => {
                    let reply = Reply::Err(fault.clone());
                    let is_over = all_came || matches!(self.role, Role::RankZero);
                    if is_over {
                        self.acceptor.stop_listening();
                    }
                    self.departed += self.guests.len();
                    // Rank 0 hears last, as it may be this process, and exit.
                    self.doubles.extend(std::mem::take(&mut self.guests).into_values().rev());
                    self.doubles.iter_mut().for_each(|guest| guest.send(&reply));
                    // The ranks close first: closing on a request would reset the connection and lose the reply.
                    linger(&mut std::mem::take(&mut self.doubles), doorbell, |guests| guests.is_empty());
                    if is_over {
                        return;
                    }
                }
                Some((_, until)) => wake = wake.min(*until),
                None if self.size.is_some_and(|(_, size)| self.speeches.len() == size) => {
                    // Before any rank goes on, so that the same address can hold the next rendezvous.
                    self.acceptor.stop_listening();
                    let reply = Reply::Ok(std::mem::take(&mut self.speeches).into_values().collect());
                    self.guests.values_mut().for_each(|guest| guest.send(&reply));
                    self.round += 1;
                    continue;
                }
                None => {}
            }
            if self.guests.is_empty() {
                if now >= expiry {
                    return;
                }
                wake = wake.min(expiry);
            }
            let mut watches: Vec<_> =
                self.acceptor.watches().chain(self.guests.values().map(Channel::watch)).collect();
            doorbell.sleep(&mut watches, wake.saturating_sub(now));
        }
        let mut guests = self.guests.into_values().collect();
        // Ranks wait for this, so the process that holds the rendezvous cannot exit with a reply unsent.
        linger(&mut guests, doorbell, |guests| guests.iter_mut().all(Channel::flush));
        guests.iter_mut().for_each(|guest| guest.send(&DISMISSAL));
    }

    fn admit(&mut self, now: Duration) {
        for caller in self.acceptor.poll(now) {
            let rank = caller.intro.from;
            if rank >= MOST_RANKS {
                caller.deny();
            } else if let std::collections::btree_map::Entry::Vacant(seat) = self.guests.entry(rank) {
                seat.insert(caller.accept());
            } else {
                self.doubles.push(caller.accept());
                self.fail(
                    Error::about(ErrorKind::Mismatch, [rank], format!("two processes joined as rank {rank}")),
                    now,
                );
            }
        }
    }

    fn listen(&mut self, now: Duration) {
        for rank in self.guests.keys().copied().collect::<Vec<_>>() {
            while let Some(request) = self.guests.get_mut(&rank).and_then(|guest| guest.receive().transpose())
            {
                match request {
                    Ok(request) => self.hear(rank, request, now),
                    Err(_) => {
                        self.guests.remove(&rank);
                        self.departed += 1;
                        self.fail(
                            Error::about(
                                ErrorKind::RankLost,
                                [rank],
                                format!("rank {rank} died or gave up while the ranks were joining"),
                            ),
                            now,
                        );
                    }
                }
            }
        }
    }

    pub(super) fn hear(&mut self, rank: usize, request: Request, now: Duration) {
        match request {
            Request::Say { size, speech } => {
                let (first, agreed) = *self.size.get_or_insert((rank, size));
                if size != agreed {
                    let message =
                        format!("rank {first} expects {agreed} ranks, but rank {rank} expects {size}");
                    self.fail(Error::about(ErrorKind::Mismatch, [first, rank], message), now);
                } else if rank >= size || size > MOST_RANKS || speech.len() > LONGEST_SPEECH {
                    self.fail(
                        Error::about(
                            ErrorKind::Connection,
                            [rank],
                            format!("rank {rank} sent a request past the limits"),
                        ),
                        now,
                    );
                } else {
                    self.speeches.insert(rank, speech);
                }
            }
            Request::Fail { size, fault } => {
                self.size.get_or_insert((rank, size));
                self.fail(fault.into(), now);
            }
            Request::GiveUp(limit) => {
                let size = self.size.map_or(0, |(_, size)| size.min(MOST_RANKS));
                let missing: Vec<usize> =
                    (0..size).filter(|rank| !self.speeches.contains_key(rank)).collect();
                let hint = self
                    .acceptor
                    .turned_away
                    .as_ref()
                    .map(|why| format!("; a process was turned away because {why}"));
                let message = format!(
                    "{} did not join within {limit:?}{}",
                    name_ranks(&missing),
                    hint.unwrap_or_default()
                );
                self.fail(Error::about(ErrorKind::Timeout, missing, message), now);
                self.failure.iter_mut().for_each(|(_, until)| *until = now);
            }
        }
    }

    fn fail(&mut self, error: Error, now: Duration) {
        self.failure.get_or_insert(((&error).into(), now + LATECOMERS));
    }
}

/// Sends what is left and drops the guests that have gone, until `is_over` or for `LAST_REPLY`.
fn linger(guests: &mut Vec<Channel>, doorbell: &Doorbell, is_over: impl Fn(&mut [Channel]) -> bool) {
    let begun = Instant::now();
    while let Some(left) = LAST_REPLY.checked_sub(begun.elapsed()) {
        guests.retain_mut(|guest| {
            std::iter::from_fn(|| guest.receive::<Request>().transpose()).all(|request| request.is_ok())
        });
        if is_over(guests) {
            return;
        }
        doorbell.sleep(&mut guests.iter().map(Channel::watch).collect::<Vec<_>>(), left);
    }
}
