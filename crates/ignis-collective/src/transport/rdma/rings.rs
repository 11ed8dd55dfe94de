//! The ring buffers of a stream, and the budget from which the links in use get large ones.

#![forbid(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use ignis_rdma::{Access, MemoryRegion, Provider, RemoteRegion, UnforkedMemory};

use super::card::Card;

pub const SMALL_RING: usize = 128 << 10;
pub const LARGE_RING: usize = 1 << 20;
/// A rank has at most this many large rings, and gives some of them to its first streams before they carry anything.
const MOST_LARGE: usize = 64;
const GIVEN_AT_ONCE: usize = 8;

pub struct Budget {
    taken: AtomicUsize,
    most: usize,
}

/// The right to one large ring.
pub struct Allowance(Arc<Budget>);

impl Budget {
    pub fn new(provider: Provider) -> Arc<Self> {
        // Most of a limit on locked memory is left for later connections, which cannot do without.
        let limit = ignis_os::locked::limit().filter(|_| provider != Provider::Soft);
        let most =
            limit.map_or(MOST_LARGE, |limit| (limit / 4 / LARGE_RING as u64).min(MOST_LARGE as u64) as usize);
        Arc::new(Self { taken: AtomicUsize::new(0), most })
    }

    /// For a stream that has shown that it carries large messages.
    pub fn take(self: &Arc<Self>) -> Option<Allowance> {
        self.take_below(self.most)
    }

    /// For both rings of a new stream.
    pub fn take_early(self: &Arc<Self>) -> [Option<Allowance>; 2] {
        let take = || self.take_below(self.most.min(GIVEN_AT_ONCE));
        take().zip(take()).map_or([None, None], |(one, other)| [Some(one), Some(other)])
    }

    fn take_below(self: &Arc<Self>, most: usize) -> Option<Allowance> {
        let taken = self.taken.fetch_update(Relaxed, Relaxed, |taken| (taken < most).then_some(taken + 1));
        taken.ok().map(|_| Allowance(Arc::clone(self)))
    }
}

impl Drop for Allowance {
    fn drop(&mut self) {
        self.0.taken.fetch_sub(1, Relaxed);
    }
}

/// One end's half of a ring: the staging memory at the sender, or the memory that is written at the receiver.
pub struct Ring {
    pub memory: MemoryRegion<UnforkedMemory>,
    /// How much of it is used, which is as much as the other half has.
    pub bytes: usize,
    /// Where the next chunk goes.
    pub at: usize,
    /// The bytes that the sender may write, or that the receiver has yet to say that it may.
    pub credit: usize,
    _allowance: Option<Allowance>,
}

impl Ring {
    pub fn staging(card: &Card, allowance: Option<Allowance>) -> ignis_rdma::Result<Self> {
        Self::new(card, Access::LOCAL, allowance).map(|ring| Self { credit: ring.bytes, ..ring })
    }

    pub fn receiving(card: &Card, allowance: Option<Allowance>) -> ignis_rdma::Result<Self> {
        Self::new(card, Access::REMOTE_WRITE, allowance)
    }

    fn new(card: &Card, access: Access, allowance: Option<Allowance>) -> ignis_rdma::Result<Self> {
        let bytes = if allowance.is_some() { LARGE_RING } else { SMALL_RING };
        Ok(Self { memory: card.allocate(bytes, access)?, bytes, at: 0, credit: 0, _allowance: allowance })
    }

    /// Uses no more than the peer's half has.
    pub fn match_size(&mut self, peer: RemoteRegion) {
        self.bytes = if peer.size() < LARGE_RING as u64 { SMALL_RING } else { self.bytes };
        self.credit = self.credit.min(self.bytes);
    }
}

/// How far a sender has got with replacing a small ring.
pub enum Growth {
    /// It has sent this many bytes through the ring.
    Counting(usize),
    Asked(Allowance),
    Done,
    /// The ring was large from the start, or cannot be replaced.
    Never,
}
