//! What ranks and their rendezvous say to each other.
//!
//! A rank has one *session* for a join. A local socket ends only with its process, but a TCP connection may be reset
//! or cut, and the rank then dials again. Each dial's `Hello` has the rank in `from`, the session's random number in
//! `connection`, and the dial's own number in `to`. On a new connection the rank repeats all its requests and the
//! rendezvous its latest replies, and each passes over those that it has had.

#![forbid(unsafe_code)]

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use ignis_os::liveness::{LivenessEvent, LivenessWatch};
use serde::{Deserialize, Serialize};

use crate::base::error::WireError;
use crate::base::naming::Location;
use crate::base::random;
use crate::net::SilenceLimits;

/// How many [rounds](super::rounds) a join of `size` ranks has.
pub fn round_count(size: usize) -> usize {
    5 + usize::from(size > super::table::ROOTS)
}

/// The ranks open their own listeners after this many.
pub const ROUNDS_BEFORE_LISTENING: usize = 3;

/// The `purpose` of a dial by a rank that has had a reply. A rendezvous that does not know the session denies it.
pub const RESUMES: u8 = 1;

/// A request, after the number of those that came before it. Heartbeats are not counted.
pub type Numbered = (u32, Request);

/// Tells processes apart, even on hosts of one name and in containers that reuse ids.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ProcessKey {
    pub id: u32,
    token: u64,
}

impl ProcessKey {
    pub fn own() -> Self {
        static TOKEN: AtomicU64 = AtomicU64::new(0);
        let fresh = Self { id: std::process::id(), token: u64::from_le_bytes(random()) | 1 };
        // The event must exist before any thread can send the key, and must last until the process ends.
        let event = LivenessEvent::create(&fresh.event_name());
        match TOKEN.compare_exchange(0, fresh.token, SeqCst, SeqCst) {
            Ok(_) => {
                std::mem::forget(event);
                fresh
            }
            Err(token) => Self { token, ..fresh },
        }
    }

    /// Follows the process, if it is on this host and its sockets could outlive it.
    pub fn watch(self) -> Option<LivenessWatch> {
        LivenessWatch::of_event(self.event_name())
    }

    fn event_name(self) -> String {
        format!("ignis-process-{}-{:x}", self.id, self.token)
    }
}

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// A rank's first message.
    Arrive {
        size: usize,
        location: Location,
        process: ProcessKey,
        limits: SilenceLimits,
    },
    Contribute(Vec<u8>),
    Fail(WireError),
    /// The rank's timeout has passed.
    GiveUp(Duration),
    Heartbeat,
    /// The last message of a rank that uses TCP. Until it comes, the rendezvous listens for that rank.
    Leave,
    /// The rank's parent has not passed the table on.
    WantTable,
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    /// This is also the rendezvous's heartbeat.
    Waiting(Progress),
    /// The round's number, and this rank's answer.
    Round(usize, Vec<u8>),
    Failed(WireError),
    /// The answer to [`Request::Leave`].
    Farewell,
    /// Every rank's place and address.
    Table(Vec<u8>),
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    /// The process that holds the rendezvous, and its rank if it is known to have one.
    pub holder: Location,
    pub holder_key: ProcessKey,
    pub holder_rank: Option<usize>,
    /// The time between heartbeats, which suits the rank with the shortest peer timeout.
    pub heartbeat: Duration,
    /// How many payloads have come in all rounds.
    pub contributions: usize,
    /// The first of the ranks that this round waits for.
    pub missing: Vec<usize>,
    /// Whether the rendezvous has given its port to a rank, so that no session can resume.
    pub has_freed_port: bool,
}
