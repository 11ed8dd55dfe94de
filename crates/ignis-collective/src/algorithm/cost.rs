//! Chooses an algorithm by modelled time.
//!
//! The model's constants are fixed rather than measured: every rank must choose alike, and between
//! hosts the choice sets the order of a reduction, which must be the same on the next run.

use super::{Across, Algorithm, Blocks, Plan, Request};
use crate::model::signature::Collective;
use crate::model::topology::Topology;
use crate::transport::{self, Capabilities};

/// The most that either scratch area holds.
pub(super) const SCRATCH_BYTES: usize = 4 << 20;
/// What a pipeline between hosts passes on at a time.
const PIPELINE_BYTES: usize = 512 << 10;

/// Each rank's slice of a segment is a multiple of this many elements, for the vector units.
const SEGMENT_GRAIN: usize = 64;

/// What a rank stages at a time: little enough to stay in its cache.
const STAGED_BYTES: usize = 256 << 10;

/// What reducing costs beyond copying.
const PER_REDUCED_BYTE: f64 = 1.0 / 200_000.0;
/// How many times that it costs where elements are widened and rounded.
const CONVERTING: f64 = 8.0;
/// Handing a processor from one rank to another.
const SWITCH: f64 = 1.0;

impl Capabilities {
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
    topology: &'a Topology,
    local: Capabilities,
    remote: Capabilities,
    ranks: f64,
    domains: f64,
    /// One block, as elements and as partial results.
    bytes: f64,
    partial_bytes: f64,
    /// Ranks that take turns on each processor.
    oversubscription: f64,
}

impl Model<'_> {
    /// A round between all pairs of ranks. A domain's ranks share its network link.
    fn everyone(&self, bytes: f64) -> f64 {
        let local = self.topology.largest_domain as f64;
        let round =
            self.local.round(local - 1.0, bytes) + self.remote.round(self.ranks - local, bytes * local);
        self.oversubscription * round + self.turns()
    }

    /// A round between one rank and all the others.
    fn one_and_all(&self, bytes: f64) -> f64 {
        let local = self.topology.largest_domain as f64;
        self.local.round(local - 1.0, bytes) + self.remote.round(self.ranks - local, bytes) + self.turns()
    }

    /// Every rank reduces `bytes` from each of the others.
    fn reducing(&self, bytes: f64) -> f64 {
        let converting = if self.partial_bytes > self.bytes { CONVERTING } else { 1.0 };
        self.oversubscription * (self.ranks - 1.0) * bytes * PER_REDUCED_BYTE * converting
    }

    /// As `everyone`, but each message is only read, and then acknowledged. Staging costs a copy in and one out.
    fn staged(&self, bytes: f64) -> f64 {
        self.everyone(bytes * (0.5 + 1.5 / (self.ranks - 1.0))) + self.everyone(0.0)
    }

    fn turns(&self) -> f64 {
        (self.oversubscription - 1.0) * SWITCH
    }

    fn within_domains(&self, bytes: f64) -> f64 {
        self.local.round(self.topology.largest_domain as f64 - 1.0, bytes) + self.turns()
    }

    fn tree(&self, bytes: f64) -> f64 {
        self.domains.log2().ceil() * self.remote.round(1.0, bytes)
    }

    fn chain(&self, bytes: f64) -> f64 {
        let segments = (bytes / PIPELINE_BYTES as f64).max(1.0);
        (self.domains - 2.0 + segments) * self.remote.round(1.0, bytes / segments)
    }

    fn ring(&self, members: f64, bytes: f64) -> f64 {
        (members - 1.0) * self.remote.round(1.0, bytes)
    }

    /// An all-reduce of `blocks` blocks.
    fn by_domains(&self, blocks: f64, rails: usize, across: Across) -> f64 {
        let segments = (blocks * self.partial_bytes / (SCRATCH_BYTES * rails) as f64).max(1.0);
        let (partial, result) = (blocks * self.partial_bytes / segments, blocks * self.bytes / segments);
        let steps = self.domains.log2().floor();
        let there_and_back = |rounds: f64, share: f64| {
            rounds
                * (self.remote.round(1.0, partial * share / rounds)
                    + self.remote.round(1.0, result * share / rounds))
        };
        let outsiders = if self.domains > steps.exp2() { there_and_back(1.0, 1.0) } else { 0.0 };
        let network = match across {
            Across::Doubling => outsiders + steps * self.remote.round(1.0, partial),
            Across::Halving => outsiders + there_and_back(steps, 1.0 - 1.0 / steps.exp2()),
            Across::Ring => there_and_back(self.domains - 1.0, 1.0 - 1.0 / self.domains),
        };
        let widening = partial * self.local.per_byte / rails as f64;
        segments
            * (2.0 * self.within_domains(result / rails as f64) + widening + self.oversubscription * network)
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
                    + self.reducing(bytes) / self.oversubscription
                    + self.tree(bytes)
                    + self.within_domains(bytes)
            }
            (_, A::Tree) => self.tree(carried) + self.within_domains(bytes),
            (_, A::Chain) => self.chain(carried) + self.within_domains(bytes),
            (_, A::Ring) => self.oversubscription * self.ring(self.ranks, carried),
            (C::AllGather, A::Domains { .. }) => {
                self.within_domains(bytes)
                    + self.tree(0.0)
                    + whole * self.remote.per_byte
                    + self.within_domains(whole)
            }
            (C::ReduceScatter, A::Domains { rails, across }) => self.by_domains(self.ranks, rails, across),
            (_, A::Domains { rails, across }) => self.by_domains(1.0, rails, across),
        }
    }
}

/// Every plan that gives the right result, with its modelled time in microseconds.
pub(crate) fn candidates(request: &Request, topology: &Topology) -> impl Iterator<Item = (Plan, f64)> {
    use {Algorithm as A, Collective as C};
    let Request { collective, data_type, .. } = *request;
    let count = request.blocks.of(0, false).len();
    let (size, partial_size) = (data_type.size(), data_type.partial_size());
    let [local, remote] = transport::capabilities(topology);
    let even = matches!(request.blocks, Blocks::Even(_));
    let regroups = topology.domains.len() > 1
        && even
        && !(collective.reduces() && topology.serial && request.op.depends_on_order(data_type));
    let stages = even && topology.domains.len() == 1 && topology.size() > 2;
    let stages_whole = count.saturating_mul(partial_size * topology.size()) <= SCRATCH_BYTES;
    let slice_bytes = match topology.domains.len() {
        // One frame, so that a rank can send a slice before its peer has taken the one before.
        1 => local.chunk_bytes,
        // The sockets run dry after each segment, so a long call has few.
        _ => (count / topology.size() / 4 * size).clamp(remote.chunk_bytes, SCRATCH_BYTES),
    };

    // Ranks that keep in step answer each chunk in its own tray. Small rings lose to a whole loan.
    let swaps_trays = even && topology.domains.len() == 1 && local.prefers_chunks;

    let segment_len = move |algorithm| match (collective, algorithm) {
        (C::Broadcast, A::Tree) if topology.domains.len() == 1 => Some(usize::MAX),
        (C::Broadcast | C::Reduce, A::Tree | A::Chain) if regroups => Some(PIPELINE_BYTES / partial_size),
        (C::Broadcast, _) => None,
        (C::AllGather | C::ReduceScatter | C::AllToAll, A::Direct) if swaps_trays => Some(slice_bytes / size),
        (_, A::Direct) => Some(usize::MAX),
        (C::AllReduce | C::Reduce, A::Sliced) => Some(slice_bytes / size * topology.size()),
        (C::AllReduce, A::Staged) if stages => Some(slice_bytes / size * topology.size()),
        (C::AllGather, A::Staged) if stages => Some(STAGED_BYTES / size),
        (C::AllReduce | C::Barrier, A::Star) => Some(slice_bytes / size),
        (C::AllReduce | C::Barrier, A::Domains { rails, .. }) if regroups => {
            Some(SCRATCH_BYTES / partial_size * rails)
        }
        (C::AllGather | C::ReduceScatter, A::Domains { rails: 1, .. }) if regroups && stages_whole => {
            Some(usize::MAX)
        }
        (C::AllGather | C::ReduceScatter, A::Ring) if regroups => Some(PIPELINE_BYTES / partial_size),
        _ => None,
    };
    let model = Model {
        topology,
        local,
        remote,
        ranks: topology.size() as f64,
        domains: topology.domains.len() as f64,
        bytes: count as f64 * size as f64,
        partial_bytes: count as f64 * partial_size as f64,
        // On one host the choice cannot change the result, so there it may follow the processors.
        oversubscription: if topology.one_host { topology.places[0].oversubscription as f64 } else { 1.0 },
    };
    let by_domains = [1, topology.smallest_domain].into_iter().flat_map(|rails| {
        [Across::Doubling, Across::Halving, Across::Ring].map(|across| A::Domains { rails, across })
    });
    [A::Direct, A::Sliced, A::Staged, A::Star, A::Tree, A::Chain, A::Ring]
        .into_iter()
        .chain(by_domains)
        .filter_map(move |algorithm| {
            let longest = segment_len(algorithm)?;
            // A short last segment would take a tray back while most of its lines are in the peer's cache.
            let segment_len = match count.div_ceil(longest) {
                0 | 1 => longest,
                segments => {
                    count.div_ceil(segments).next_multiple_of(SEGMENT_GRAIN * topology.size()).min(longest)
                }
            };
            let plan = Plan { algorithm, segment_len, segments: count.div_ceil(segment_len).max(1) };
            Some((plan, model.time(collective, algorithm)))
        })
}

pub(crate) fn choose(request: &Request, topology: &Topology) -> Plan {
    let quickest = candidates(request, topology).min_by(|one, other| one.1.total_cmp(&other.1));
    quickest.expect("every collective has an algorithm that always applies").0
}
