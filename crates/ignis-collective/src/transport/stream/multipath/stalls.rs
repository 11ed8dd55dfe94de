//! Remembers the networks on which paths have stalled.
//!
//! Such a network may make connections and still lose their data, as one does whose hosts disagree on the MTU. Or it
//! may only be very slow. So other networks are tried first, and its next paths get more time.

#![forbid(unsafe_code)]

use std::net::IpAddr;
use std::time::{Duration, Instant};

use ignis_os::descriptors::StandardError;

use super::path::Path;

/// A path is dropped after the peer has waited this long for its bytes, or twice as long if it is the only one.
const LONGEST_STALL: Duration = Duration::from_millis(700);
/// On a long or crowded path, TCP itself waits a few round trips before it sends again.
const ROUND_TRIPS: u32 = 8;
const MOST_DOUBLINGS: u32 = 4;
/// Stalls this close together have one cause.
const TOGETHER: Duration = Duration::from_secs(1);
const FORGET_AFTER: Duration = Duration::from_secs(30);
const WARN_AT: u32 = 3;

/// For the address at the other end: how often its paths have stalled, and when last. The latest comes last.
#[derive(Default)]
pub struct Stalls(Vec<(IpAddr, u32, Instant)>);

impl Stalls {
    pub fn note(&mut self, far: Option<IpAddr>) {
        let Some(far) = far else { return };
        let before = self.recent().find(|(known, ..)| *known == far);
        if before.is_some_and(|(.., time)| time.elapsed() < TOGETHER) {
            return;
        }
        let count = before.map_or(1, |(_, count, _)| count + 1);
        self.0.retain(|(known, _, time)| *known != far && time.elapsed() < FORGET_AFTER);
        self.0.push((far, count, Instant::now()));
        if count == WARN_AT {
            // A call would show only that it is slow, so this is printed whether or not logging is on.
            StandardError::print_line(&format!(
                "ignis: warning: connections between process {} and {far} are made, but keep stalling; check that \
                 network for heavy loss, and that its hosts and switches agree on the MTU",
                std::process::id()
            ));
        }
    }

    fn recent(&self) -> impl Iterator<Item = (IpAddr, u32, Instant)> {
        self.0.iter().copied().filter(|(.., time)| time.elapsed() < FORGET_AFTER)
    }

    pub fn addresses(&self) -> Vec<IpAddr> {
        self.recent().map(|(far, ..)| far).collect()
    }

    /// How long one of so many `paths` may deliver nothing.
    pub fn patience(&self, path: &Path, paths: usize) -> Duration {
        let earlier =
            self.recent().find(|(far, _, time)| Some(*far) == path.far && time.elapsed() >= TOGETHER);
        let doublings = earlier.map_or(0, |(_, count, _)| count) + u32::from(paths == 1);
        let round_trip = path.socket.as_ref().map_or(Duration::ZERO, |socket| socket.round_trip());
        (LONGEST_STALL * (1 << doublings.min(MOST_DOUBLINGS))).max(ROUND_TRIPS * round_trip)
    }
}
