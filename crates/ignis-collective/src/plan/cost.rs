//! Chooses an algorithm by modelled time.
//!
//! The model's constants are fixed rather than measured: every rank must choose alike, and between
//! hosts the choice sets the order of a reduction, which must be the same on the next run.

use super::{Across, Algorithm, Blocks, Plan, Request};
use crate::layout::Layout;
use crate::link::{LEAST_PULLED, chunk_bytes};
use crate::signature::Collective;

/// The most that either scratch area holds.
pub(super) const SCRATCH_BYTES: usize = 4 << 20;
/// What a pipeline between hosts passes on at a time.
const PIPELINE_BYTES: usize = 512 << 10;

/// Each rank's slice of a segment is a multiple of this many elements, for the vector units.
const SEGMENT_GRAIN: usize = 64;

/// What a rank stages at a time: little enough to stay in its cache.
const STAGED_BYTES: usize = 256 << 10;

/// In microseconds.
#[derive(Clone, Copy)]
struct Medium {
    /// From a message's start until the peer sees it.
    latency: f64,
    /// A rank's work to send one message and receive one.
    per_message: f64,
    per_byte: f64,
}

const SHARED_MEMORY: Medium = Medium { latency: 0.3, per_message: 0.05, per_byte: 1.0 / 12_000.0 };
/// TCP on 25 Gb/s Ethernet.
const NETWORK: Medium = Medium { latency: 10.0, per_message: 4.0, per_byte: 1.0 / 3_000.0 };
/// What reducing costs beyond copying.
const PER_REDUCED_BYTE: f64 = 1.0 / 200_000.0;
/// How many times that it costs where elements are widened and rounded.
const CONVERTING: f64 = 8.0;
/// Handing a processor from one rank to another.
const SWITCH: f64 = 1.0;

impl Medium {
    /// A round in which the busiest rank exchanges `messages` messages of `bytes` each.
    fn round(self, messages: f64, bytes: f64) -> f64 {
        if messages == 0.0 {
            0.0
        } else {
            self.latency + messages * (self.per_message + bytes * self.per_byte)
        }
    }
}

struct Model<'a> {
    layout: &'a Layout,
    ranks: f64,
    islands: f64,
    /// One block, as elements and as partial results.
    bytes: f64,
    partial_bytes: f64,
    /// Ranks that take turns on each processor.
    crowding: f64,
}

impl Model<'_> {
    /// A round between all pairs of ranks. An island's ranks share its network link.
    fn everyone(&self, bytes: f64) -> f64 {
        let local = self.layout.largest_island as f64;
        let round =
            SHARED_MEMORY.round(local - 1.0, bytes) + NETWORK.round(self.ranks - local, bytes * local);
        self.crowding * round + self.turns()
    }

    /// A round between one rank and all the others.
    fn one_and_all(&self, bytes: f64) -> f64 {
        let local = self.layout.largest_island as f64;
        SHARED_MEMORY.round(local - 1.0, bytes) + NETWORK.round(self.ranks - local, bytes) + self.turns()
    }

    /// Every rank reduces `bytes` from each of the others.
    fn reducing(&self, bytes: f64) -> f64 {
        let converting = if self.partial_bytes > self.bytes { CONVERTING } else { 1.0 };
        self.crowding * (self.ranks - 1.0) * bytes * PER_REDUCED_BYTE * converting
    }

    /// As `everyone`, but each message is only read, and then acknowledged. Staging costs a copy in and one out.
    fn staged(&self, bytes: f64) -> f64 {
        self.everyone(bytes * (0.5 + 1.5 / (self.ranks - 1.0))) + self.everyone(0.0)
    }

    fn turns(&self) -> f64 {
        (self.crowding - 1.0) * SWITCH
    }

    fn within_islands(&self, bytes: f64) -> f64 {
        SHARED_MEMORY.round(self.layout.largest_island as f64 - 1.0, bytes) + self.turns()
    }

    fn tree(&self, bytes: f64) -> f64 {
        self.islands.log2().ceil() * NETWORK.round(1.0, bytes)
    }

    fn chain(&self, bytes: f64) -> f64 {
        let segments = (bytes / PIPELINE_BYTES as f64).max(1.0);
        (self.islands - 2.0 + segments) * NETWORK.round(1.0, bytes / segments)
    }

    fn ring(&self, members: f64, bytes: f64) -> f64 {
        (members - 1.0) * NETWORK.round(1.0, bytes)
    }

    /// An all-reduce of `blocks` blocks.
    fn by_islands(&self, blocks: f64, rails: usize, across: Across) -> f64 {
        let segments = (blocks * self.partial_bytes / (SCRATCH_BYTES * rails) as f64).max(1.0);
        let (partial, result) = (blocks * self.partial_bytes / segments, blocks * self.bytes / segments);
        let steps = self.islands.log2().floor();
        let there_and_back = |rounds: f64, share: f64| {
            rounds
                * (NETWORK.round(1.0, partial * share / rounds) + NETWORK.round(1.0, result * share / rounds))
        };
        let outsiders = if self.islands > steps.exp2() { there_and_back(1.0, 1.0) } else { 0.0 };
        let network = match across {
            Across::Doubling => outsiders + steps * NETWORK.round(1.0, partial),
            Across::Halving => outsiders + there_and_back(steps, 1.0 - 1.0 / steps.exp2()),
            Across::Ring => there_and_back(self.islands - 1.0, 1.0 - 1.0 / self.islands),
        };
        let widening = partial * SHARED_MEMORY.per_byte / rails as f64;
        segments * (2.0 * self.within_islands(result / rails as f64) + widening + self.crowding * network)
    }

    fn time(&self, collective: Collective, algorithm: Algorithm) -> f64 {
        use {Algorithm as A, Collective as C};
        let (bytes, whole) = (self.bytes, self.bytes * self.ranks);
        let carried = if collective.reduces() { self.partial_bytes } else { bytes };
        match (collective, algorithm) {
            (C::Reduce | C::Gather | C::Scatter, A::Direct) => self.one_and_all(bytes),
            (C::AllReduce, A::Direct) => self.everyone(bytes) + self.reducing(bytes),
            (_, A::Direct) => self.everyone(bytes),
            (C::Reduce, A::Sliced) => {
                self.everyone(bytes / self.ranks) + self.one_and_all(bytes / self.ranks)
            }
            (_, A::Sliced) => 2.0 * self.everyone(bytes / self.ranks) + self.reducing(bytes / self.ranks),
            (C::AllGather, A::Staged) => self.staged(bytes),
            (_, A::Staged) => {
                self.everyone(bytes / self.ranks)
                    + self.reducing(bytes / self.ranks)
                    + self.staged(bytes / self.ranks)
            }
            (_, A::Star) => {
                self.one_and_all(bytes)
                    + self.reducing(bytes) / self.crowding
                    + self.tree(bytes)
                    + self.within_islands(bytes)
            }
            (_, A::Tree) => self.tree(carried) + self.within_islands(bytes),
            (_, A::Chain) => self.chain(carried) + self.within_islands(bytes),
            (_, A::Ring) => self.crowding * self.ring(self.ranks, carried),
            (C::AllGather, A::Islands { .. }) => {
                self.within_islands(bytes)
                    + self.tree(0.0)
                    + whole * NETWORK.per_byte
                    + self.within_islands(whole)
            }
            (C::ReduceScatter, A::Islands { rails, across }) => self.by_islands(self.ranks, rails, across),
            (_, A::Islands { rails, across }) => self.by_islands(1.0, rails, across),
        }
    }
}

/// Every plan that gives the right result, with its modelled time in microseconds.
pub(crate) fn candidates(request: &Request, layout: &Layout) -> impl Iterator<Item = (Plan, f64)> {
    use {Algorithm as A, Collective as C};
    let Request { collective, data_type, .. } = *request;
    let count = request.blocks.of(0, false).len();
    let (size, partial_size) = (data_type.size(), data_type.partial_size());
    let even = matches!(request.blocks, Blocks::Even(_));
    let regroups = layout.islands.len() > 1
        && even
        && !(collective.reduces() && layout.serial && request.op.depends_on_order(data_type));
    let stages = even && layout.islands.len() == 1 && layout.size() > 2;
    let stages_whole = count.saturating_mul(partial_size * layout.size()) <= SCRATCH_BYTES;
    let slice_bytes = match layout.islands.len() {
        // One frame, so that a rank can send a slice before its peer has taken the one before.
        1 => chunk_bytes(layout.ring_bytes()),
        // The sockets run dry after each segment, so a long call has few.
        _ => (count / layout.size() / 4 * size).clamp(PIPELINE_BYTES, SCRATCH_BYTES),
    };

    // Ranks that keep in step answer each chunk in its own tray. Small rings lose to a whole loan.
    let swaps_trays = even && layout.islands.len() == 1 && slice_bytes >= LEAST_PULLED;

    let segment_len = move |algorithm| match (collective, algorithm) {
        (C::Broadcast, A::Tree) if layout.islands.len() == 1 => Some(usize::MAX),
        (C::Broadcast | C::Reduce, A::Tree | A::Chain) if regroups => Some(PIPELINE_BYTES / partial_size),
        (C::Broadcast, _) => None,
        (C::AllGather | C::ReduceScatter | C::AllToAll, A::Direct) if swaps_trays => Some(slice_bytes / size),
        (_, A::Direct) => Some(usize::MAX),
        (C::AllReduce | C::Reduce, A::Sliced) => Some(slice_bytes / size * layout.size()),
        (C::AllReduce, A::Staged) if stages => Some(slice_bytes / size * layout.size()),
        (C::AllGather, A::Staged) if stages => Some(STAGED_BYTES / size),
        (C::AllReduce | C::Barrier, A::Star) => Some(slice_bytes / size),
        (C::AllReduce | C::Barrier, A::Islands { rails, .. }) if regroups => {
            Some(SCRATCH_BYTES / partial_size * rails)
        }
        (C::AllGather | C::ReduceScatter, A::Islands { rails: 1, .. }) if regroups && stages_whole => {
            Some(usize::MAX)
        }
        (C::AllGather | C::ReduceScatter, A::Ring) if regroups => Some(PIPELINE_BYTES / partial_size),
        _ => None,
    };
    let model = Model {
        layout,
        ranks: layout.size() as f64,
        islands: layout.islands.len() as f64,
        bytes: count as f64 * size as f64,
        partial_bytes: count as f64 * partial_size as f64,
        // On one host the choice cannot change the result, so there it may follow the processors.
        crowding: if layout.one_host { layout.places[0].crowding as f64 } else { 1.0 },
    };
    let by_islands = [1, layout.smallest_island].into_iter().flat_map(|rails| {
        [Across::Doubling, Across::Halving, Across::Ring].map(|across| A::Islands { rails, across })
    });
    [A::Direct, A::Sliced, A::Staged, A::Star, A::Tree, A::Chain, A::Ring]
        .into_iter()
        .chain(by_islands)
        .filter_map(move |algorithm| {
            let longest = segment_len(algorithm)?;
            // A short last segment would take a tray back while most of its lines are in the peer's cache.
            let segment_len = match count.div_ceil(longest) {
                0 | 1 => longest,
                segments => {
                    count.div_ceil(segments).next_multiple_of(SEGMENT_GRAIN * layout.size()).min(longest)
                }
            };
            let plan = Plan { algorithm, segment_len, segments: count.div_ceil(segment_len).max(1) };
            Some((plan, model.time(collective, algorithm)))
        })
}

pub(crate) fn choose(request: &Request, layout: &Layout) -> Plan {
    let quickest = candidates(request, layout).min_by(|one, other| one.1.total_cmp(&other.1));
    quickest.expect("every collective has an algorithm that always applies").0
}
