//! The cost model, from which each algorithm estimates its time in microseconds.
//!
//! The model's constants are fixed rather than measured: every rank must choose alike, and between
//! hosts the choice sets the order of a reduction, which must be the same on the next run.

use crate::model::request::{Blocks, Request};
use crate::model::signature::Collective;
use crate::model::topology::Topology;
use crate::transport::Capabilities;

/// The most that either scratch area holds.
pub(super) const SCRATCH_BYTES: usize = 4 << 20;
/// What a pipeline between hosts passes on at a time.
pub(super) const PIPELINE_BYTES: usize = 512 << 10;

/// The time that reducing a byte takes beyond copying it.
const PER_REDUCED_BYTE: f64 = 1.0 / 200_000.0;
/// Reducing is this many times slower for types that are widened and then rounded.
const WIDENING_FACTOR: f64 = 8.0;
const CONTEXT_SWITCH: f64 = 1.0;

pub(super) struct Estimate {
    /// The most elements of a block that one fragment may cover.
    pub max_len: usize,
    pub time: f64,
}

impl Capabilities {
    /// A round in which the busiest rank exchanges `messages` messages of `bytes` each.
    pub(super) fn round(self, messages: f64, bytes: f64) -> f64 {
        let latency = if messages > 0.0 { self.latency } else { 0.0 };
        latency + self.work(messages, bytes)
    }

    pub(super) fn work(self, messages: f64, bytes: f64) -> f64 {
        messages * (self.per_message + bytes * self.per_byte)
    }

    /// The same links between ranks that share no cache.
    pub(super) fn far(self) -> Self {
        let factor = self.across_caches;
        Self { latency: self.latency * factor, per_message: self.per_message * factor, ..self }
    }
}

/// The facts about a call that are the same on all ranks.
pub(super) struct Model<'a> {
    pub topology: &'a Topology,
    /// The links within a domain, and those between domains.
    pub local: Capabilities,
    pub remote: Capabilities,
    pub collective: Collective,
    /// Whether all blocks have `count` elements. If they do not, the call must be one fragment.
    pub is_even: bool,
    /// Whether there are several domains, the blocks are even, and any order of reduction is allowed.
    pub may_reorder_across_domains: bool,
    pub depends_on_order: bool,
    /// Whether the blocks of all ranks fit in one scratch area together.
    pub fits_in_scratch: bool,
    pub count: usize,
    /// The bytes of an element, and of a partial result, which may be wider.
    pub element_size: usize,
    pub partial_size: usize,
    /// The bytes of one block, as elements and as the ranks forward it: a reduction forwards partial results.
    pub bytes: f64,
    pub partial_bytes: f64,
    pub ranks: f64,
    pub domains: f64,
    /// How many ranks share each processor.
    pub oversubscription: f64,
}

impl<'a> Model<'a> {
    pub fn new(request: &Request, topology: &'a Topology, [local, remote]: [Capabilities; 2]) -> Self {
        let Request { collective, ref blocks, .. } = *request;
        let (count, is_even) = (blocks.of(0, false).len(), matches!(blocks, Blocks::Even(_)));
        let depends_on_order = request.depends_on_order();
        // On one host the choice cannot change the result, so there it may depend on the processors.
        let oversubscription = if topology.one_host { topology.places[0].oversubscription } else { 1 };
        let (element_size, partial_size) = (request.element_size(), request.partial_size());
        Self {
            topology,
            local,
            remote,
            collective,
            is_even,
            may_reorder_across_domains: topology.domains.len() > 1
                && is_even
                && !(depends_on_order && topology.serial),
            depends_on_order,
            fits_in_scratch: count.saturating_mul(partial_size * topology.size()) <= SCRATCH_BYTES,
            count,
            element_size,
            partial_size,
            bytes: count as f64 * element_size as f64,
            partial_bytes: count as f64
                * if collective.reduces() { partial_size } else { element_size } as f64,
            ranks: topology.size() as f64,
            domains: topology.domains.len() as f64,
            oversubscription: oversubscription as f64,
        }
    }

    /// The elements that a rank should send to each peer in one fragment.
    pub fn chunk_len(&self) -> usize {
        // Within a domain, a single chunk can be sent before the peer has read the previous one.
        // Between domains, the sockets drain after each fragment, so a long call has few fragments.
        let quarter = self.count / self.topology.size() / 4 * self.element_size;
        let remote = quarter.clamp(self.remote.chunk_bytes, SCRATCH_BYTES);
        (if self.topology.domains.len() == 1 { self.local.chunk_bytes } else { remote }) / self.element_size
    }

    /// A round between all pairs of ranks. A domain's ranks share its network link.
    pub fn all_to_all(&self, bytes: f64) -> f64 {
        let local = self.topology.largest_domain as f64;
        let remote = self.remote.round(self.ranks - local, bytes * local);
        self.oversubscription * (self.local_round(bytes) + remote) + self.context_switches()
    }

    /// A round between one rank and all the others.
    pub fn one_to_all(&self, bytes: f64) -> f64 {
        let local = self.topology.largest_domain as f64;
        let round = self.local_round(bytes) + self.remote.round(self.ranks - local, bytes);
        round + self.context_switches()
    }

    /// A round between each leader and the other ranks of its domain.
    pub fn within_domains(&self, bytes: f64) -> f64 {
        self.local_round(bytes) + self.context_switches()
    }

    /// A message between one rank and each other rank of its domain.
    fn local_round(&self, bytes: f64) -> f64 {
        let Topology { domains, largest_domain, .. } = self.topology;
        // Across domains the choice can change the result, so there it must not depend on how the ranks are bound.
        let near = if domains.len() == 1 { self.topology.tree().smallest_cache } else { *largest_domain };
        match (largest_domain - near) as f64 {
            0.0 => self.local.round(near as f64 - 1.0, bytes),
            far => self.local.far().round(far, bytes) + self.local.work(near as f64 - 1.0, bytes),
        }
    }

    /// Every rank reduces `bytes` from each of the others.
    pub fn reduction(&self, bytes: f64) -> f64 {
        let factor = if self.partial_bytes > self.bytes { WIDENING_FACTOR } else { 1.0 };
        self.oversubscription * (self.ranks - 1.0) * bytes * PER_REDUCED_BYTE * factor
    }

    /// The rounds of a binomial tree of the domains.
    pub fn tree(&self, bytes: f64) -> f64 {
        self.domains.log2().ceil() * self.remote.round(1.0, bytes)
    }

    /// What a rank waits in each round, until its peers have had their turns on its processor.
    pub fn context_switches(&self) -> f64 {
        (self.oversubscription - 1.0) * CONTEXT_SWITCH
    }
}
