//! The endpoint thread's part: it finds paths that have fallen silent, and resends while no caller is there to do it.
//!
//! A sender whose bytes go unacknowledged asks the peer what has arrived. Only the answer tells a path that delivers
//! nothing from a peer that is not reading, and it does so behind a proxy too.

#![forbid(unsafe_code)]

use std::io;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::Multipath;
use super::path::Path;
use super::stalls::Stalls;

const ASK_EVERY: Duration = Duration::from_millis(250);
/// A stream that has had no bulk for this long frees its spare buffers, and asks for no more paths.
const IDLE_AFTER: Duration = Duration::from_secs(5);

#[derive(Serialize, Deserialize)]
pub enum PathMessage {
    /// The sender has read so much of the stream.
    Received(u64),
    /// The sender has dropped the path with this id, and has no copy of so many of the bytes that it wrote to it.
    Lost { path: u64, received: u64, uncopied: u64 },
    /// The sender is about to drop the path with this id, because it delivers nothing.
    Stalled(u64),
    /// Asks for a `Report`.
    Ask,
    /// For each of the sender's paths: its id, and how many bytes it has given unless more wait to be read.
    Report { paths: Vec<(u64, Option<u64>)>, received: u64 },
}

/// How often the endpoint thread looks at the stream.
#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
pub enum Pace {
    #[default]
    Idle,
    /// Bytes are unacknowledged.
    Slow,
    /// Bulk is moving on several paths, one of which may need overtaking.
    Fast,
}

pub struct Health {
    pub pace: Pace,
    /// When the stream was last reviewed, and how much it had sent by then.
    reviewed: (Instant, u64),
    is_asking: bool,
    pub stalls: Stalls,
    /// When bytes were last seen to have been written, and how many by then.
    moved: (Instant, u64),
    /// The same for bulk.
    bulk: (Instant, u64),
}

impl Default for Health {
    fn default() -> Self {
        let start = (Instant::now(), 0);
        Self {
            pace: Pace::Idle,
            reviewed: start,
            is_asking: false,
            stalls: Stalls::default(),
            moved: start,
            bulk: start,
        }
    }
}

impl Multipath {
    /// Makes the endpoint thread look at least as often as `pace` says.
    #[inline]
    pub(super) fn quicken(&mut self, pace: Pace) {
        if pace > self.health.pace {
            self.health.pace = pace;
            (self.control.wake)();
        }
    }

    pub fn hear(&mut self, message: PathMessage) {
        match message {
            PathMessage::Received(received) => self.acknowledge(received),
            PathMessage::Lost { path, received, uncopied } => {
                self.acknowledge(received);
                if let Some(index) = self.paths.iter().position(|known| known.id == path) {
                    self.remove(index, io::Error::other("the other end has dropped the connection"));
                }
                if self.dropped.iter().any(|&(id, read)| id == path && read < uncopied) {
                    self.has_gap = true;
                    self.wake();
                }
            }
            PathMessage::Stalled(path) => {
                let far = self.paths.iter().find(|known| known.id == path).and_then(|path| path.far);
                self.health.stalls.note(far);
            }
            PathMessage::Ask => self.report(),
            PathMessage::Report { paths, received } => {
                self.acknowledge(received);
                self.health.is_asking = false;
                self.drop_stalled(&paths);
            }
        }
    }

    fn report(&mut self) {
        let mut paths = Vec::new();
        for index in (0..self.paths.len()).rev() {
            let path = &mut self.paths[index];
            match path.has_input() {
                Ok(has_input) => paths.push((path.id, (!has_input).then_some(path.read))),
                Err(error) => self.remove(index, error),
            }
        }
        if self.holds_next_bytes() {
            self.wake();
        }
        self.reported = self.received;
        self.tell_peer(PathMessage::Report { paths, received: self.received });
    }

    fn drop_stalled(&mut self, report: &[(u64, Option<u64>)]) {
        let (now, paths) = (Instant::now(), self.paths.len());
        for index in (0..self.paths.len()).rev() {
            let path = &mut self.paths[index];
            // The peer does not know a path whose handshake has stalled at its end.
            let read = report.iter().find(|(id, _)| *id == path.id).map_or(Some(0), |&(_, read)| read);
            path.refresh_delivered();
            let progress = read.filter(|&read| read < path.asked).map(|read| [read, path.delivered]);
            let since = path.stall.filter(|(_, before)| Some(*before) == progress).map_or(now, |it| it.0);
            path.stall = progress.map(|progress| (since, progress));
            if now - since >= self.health.stalls.patience(path, paths) {
                self.health.stalls.note(path.far);
                let id = path.id;
                self.tell_peer(PathMessage::Stalled(id));
                self.remove(index, io::Error::new(io::ErrorKind::TimedOut, "it has stopped delivering"));
            }
        }
    }

    /// Returns how soon to call it again.
    pub fn poll(&mut self) -> Duration {
        let now = Instant::now();
        self.push();
        let counts = |path: &Path| path.written + path.delivered;
        let count = self.paths.iter().map(counts).fold(self.sent, u64::wrapping_add);
        if count != self.health.moved.1 {
            self.health.moved = (now, count);
        }
        if self.bulk != self.health.bulk.1 {
            self.health.bulk = (now, self.bulk);
        }
        let still_for = now - self.health.moved.0;
        if now - self.health.reviewed.0 >= ASK_EVERY {
            self.review(now, still_for);
        }
        // No caller waits for these bytes to be written, so none would write the rest of them.
        if self.paths.iter().any(|path| path.is_busy() && (path.is_resending || !self.resend.is_empty())) {
            return (still_for / 4).clamp(Duration::from_millis(1), ASK_EVERY / 8);
        }
        match self.health.pace {
            Pace::Fast
                if now - self.health.bulk.0 < ASK_EVERY || self.paths.iter().any(|path| path.was_busy) =>
            {
                Duration::from_millis(10)
            }
            Pace::Idle => Duration::MAX,
            _ => {
                self.health.pace = Pace::Slow;
                ASK_EVERY
            }
        }
    }

    fn review(&mut self, now: Instant, still_for: Duration) {
        let (_, sent_before) = std::mem::replace(&mut self.health.reviewed, (now, self.sent));
        let is_in_doubt = |path: &Path| path.is_overtaken || path.stall.is_some();
        if self.acknowledged < sent_before || self.paths.iter().any(is_in_doubt) {
            // A peer that is stopped must not make the questions pile up.
            if !self.paths.is_empty() && !std::mem::replace(&mut self.health.is_asking, true) {
                self.paths.iter_mut().for_each(|path| path.asked = path.written);
                self.tell_peer(PathMessage::Ask);
            }
        } else if self.acknowledged == self.sent && self.bulk == 0 && still_for >= ASK_EVERY {
            self.health.pace = Pace::Idle;
        }
        if self.bulk > 0 && now - self.health.bulk.0 >= IDLE_AFTER {
            self.spare.clear();
            self.bulk = 0;
        }
    }
}
