mod collectives;
mod messages;
mod reshape;

use std::collections::BTreeSet;
use std::fmt;
use std::sync::{Arc, Weak};
use std::time::Duration;

pub use self::messages::Group;
pub use self::reshape::{ShrinkOptions, Shrunk};
use crate::driver::Driver;
use crate::health::{Node, Station};
use crate::{Builder, CallRecord, Error, LinkKind, Result, UniqueId};

/// One rank's end of a group of ranks.
///
/// Every rank makes the same collectives in the same order. A collective takes `&mut buffer` to work
/// in place, or `(&input, &mut output)`. Its `start_` form takes the buffers by value, and returns a
/// [`Pending`](crate::Pending).
///
/// A bad argument is refused before anything is sent. Any other error, except the timeout of a receive
/// that nothing matched, fails the communicator on every rank; [`shrink`](Self::shrink) makes a new one.
/// A failed call leaves its output undefined, and its input unchanged unless that is also the output.
///
/// Dropping it aborts calls in flight and waits for no peer. [`close`](Self::close) checks as it ends.
pub struct Communicator {
    driver: Arc<Driver>,
    station: Arc<Station>,
    /// What this was shrunk from. It still tells slower survivors what was agreed.
    predecessor: Option<Arc<Station>>,
}

impl Communicator {
    pub(crate) fn new(station: Station, timeout: Option<Duration>) -> Self {
        if station.node.rank == 0 {
            tracing::info!(target: "ignis", "{}", summary(&station.node));
        }
        Self {
            driver: Driver::new(Arc::clone(&station.node), timeout),
            station: Arc::new(station),
            predecessor: None,
        }
    }

    /// Joins the job that `ignis run`, torchrun, Slurm or mpirun started. With no launcher, there is one rank.
    pub fn from_env() -> Result<Self> {
        Self::builder().from_env()
    }

    /// Joins as `rank` of `size` ranks that hold the same id. Returns once all have joined.
    pub fn join(id: &UniqueId, rank: usize, size: usize) -> Result<Self> {
        Self::builder().join(id, rank, size)
    }

    /// Makes `size` ranks, in order, for threads of this process.
    pub fn local(size: usize) -> Result<Vec<Self>> {
        Self::builder().local(size)
    }

    /// For setting options before any of those.
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// This rank's number, from 0.
    #[inline]
    pub fn rank(&self) -> usize {
        self.driver.node.rank
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.driver.node.layout.size()
    }

    /// What carries data to and from a rank. `None` for this rank, and for one that does not exist.
    pub fn link_kind(&self, peer: usize) -> Option<LinkKind> {
        (peer < self.size() && peer != self.rank()).then(|| self.driver.node.link_kind(peer))
    }

    /// How long a call may go without progress.
    pub fn timeout(&self) -> Option<Duration> {
        self.driver.timeout()
    }

    /// Sets the timeout for the calls made from now on. With `None`, only a lost rank ends a wait.
    pub fn set_timeout(&self, timeout: impl Into<Option<Duration>>) {
        self.driver.set_timeout(timeout.into());
    }

    /// The error that failed this communicator, if one has. It is found without any call being made.
    pub fn error(&self) -> Option<Error> {
        self.driver.fault()
    }

    /// A handle with which any thread can end this communicator's calls.
    pub fn abort_handle(&self) -> AbortHandle {
        AbortHandle(Arc::downgrade(&self.driver))
    }

    /// This rank's last calls, oldest first: about 250 collectives, and as many sends and receives.
    pub fn recent_calls(&self) -> Vec<CallRecord> {
        self.driver.node.journal.records()
    }

    /// Writes [`recent_calls`](Self::recent_calls) as a JSON trace, which Perfetto opens.
    pub fn write_trace(&self, out: impl std::io::Write) -> std::io::Result<()> {
        crate::status::write_trace(&[(&self.station.site.id(), &self.driver.node.status(true))], out)
    }

    /// Waits for calls in flight, and ends the communicator.
    ///
    /// A rank whose last calls only sent, such as a broadcast's root, learns here whether they matched
    /// its peers'. So this waits until the peers have made those calls, but not until they close.
    pub fn close(self) -> Result<()> {
        self.driver.finish()
    }

    pub(crate) fn settings(&self) -> &crate::settings::Settings {
        &self.station.site.settings
    }

    /// The same calls on untyped memory, from any thread.
    #[doc(hidden)]
    #[inline]
    pub fn raw(&self) -> &Arc<Driver> {
        &self.driver
    }
}

/// The line that shows a user that Ignis is in use, and how.
fn summary(node: &Node) -> String {
    let layout = &node.layout;
    let hosts = layout.places.iter().map(|place| place.host).collect::<BTreeSet<_>>().len();
    // Rank 0 may be alone on its host while others share memory.
    let shared = (layout.largest_island > 1).then_some(LinkKind::SharedMemory);
    let kinds = shared.into_iter().chain((1..layout.size()).map(|peer| node.link_kind(peer)));
    let links = Vec::from_iter(kinds.map(|kind| kind.to_string()).collect::<BTreeSet<_>>()).join(", ");
    let counted = |count: usize, noun| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
    format!(
        "communicator of {} on {}; links: {}",
        counted(layout.size(), "rank"),
        counted(hosts, "host"),
        if links.is_empty() { "none" } else { &links }
    )
}

impl Drop for Communicator {
    fn drop(&mut self) {
        if self.driver.node.check_process().is_err() {
            // A forked child shares these with its parent, and the threads behind them are gone.
            return std::mem::forget((
                Arc::clone(&self.driver),
                Arc::clone(&self.station),
                self.predecessor.take(),
            ));
        }
        self.driver.shut_down();
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Communicator")
            .field("rank", &self.rank())
            .field("size", &self.size())
            .finish_non_exhaustive()
    }
}

/// Ends a communicator's calls from any thread. See [`Communicator::abort_handle`].
#[derive(Clone, Debug)]
pub struct AbortHandle(Weak<Driver>);

impl AbortHandle {
    /// Fails the communicator on every rank, with no help from them. Returns at once.
    pub fn abort(&self) {
        if let Some(driver) = self.0.upgrade() {
            driver.abort();
        }
    }
}
