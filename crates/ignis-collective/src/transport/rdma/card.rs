//! An open adapter, with what all its connections share: registrations of callers' memory, and buffers to read into.

use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use ignis_os::fork::{ForkSafe, Generation};
use ignis_os::registrable::{Extent, Registration};
use ignis_rdma::{
    Access, Adapter, ForeignRegion, MemoryRegion, Provider, QueuePairOptions, RemoteRegion, Span,
    UnforkedMemory,
};

use super::rings::Budget;
use crate::base::lock;
use crate::base::log::log_later;

pub const READ_BUFFER_BYTES: usize = 256 << 10;
/// Beyond this many, each link gets just one read buffer, and none is kept.
const MOST_READ_BUFFERS: usize = 64;

static ALL: ForkSafe<Mutex<Vec<Weak<Card>>>> = ForkSafe::new(Mutex::new(Vec::new()));

pub struct Card {
    pub adapter: Adapter,
    /// What the settings ask of every queue pair.
    pub options: QueuePairOptions,
    pub budget: Arc<Budget>,
    /// See [`CardTraffic`].
    pub copied_in: AtomicU64,
    pub copied_out: AtomicU64,
    pub read: AtomicU64,
    /// They must not keep the adapter open for as long as their memory lives.
    registrations: Mutex<Vec<Weak<Registered>>>,
    /// The read buffers that are idle, and how many are lent.
    read_buffers: Mutex<(Vec<MemoryRegion<UnforkedMemory>>, usize)>,
}

/// How many bytes of links have passed through a card, headers included.
#[derive(Clone, Copy, Debug)]
pub struct CardTraffic {
    /// The card's address.
    pub address: IpAddr,
    /// Copied into Ignis's buffers, to be sent.
    pub copied_in: u64,
    /// Copied out of those buffers.
    pub copied_out: u64,
    /// Read straight from a peer's memory.
    pub read: u64,
}

/// The traffic of each card that this process has open for collectives.
pub fn traffic() -> Vec<CardTraffic> {
    let cards: Vec<_> = lock(&ALL).iter().filter_map(Weak::upgrade).collect();
    cards.iter().map(|card| card.traffic()).collect()
}

/// One card's registration of an extent.
pub struct Registered {
    card: Weak<Card>,
    generation: Generation,
    is_writable: bool,
    is_closed: AtomicBool,
    /// It is `None` once closed, or if the card has refused the memory, which is then not offered to it again.
    region: Mutex<Option<ForeignRegion>>,
}

impl Registration for Registered {
    fn close(&self) {
        if !self.generation.is_inherited() {
            // The lock makes a second caller wait for the first.
            let mut region = lock(&self.region);
            // No request names the memory. A card that will not let go keeps the pages pinned, so reads do no harm.
            region.take().inspect(|region| drop(region.close()));
        }
        self.is_closed.store(true, Relaxed);
    }

    fn is_closed(&self) -> bool {
        self.is_closed.load(Relaxed)
    }
}

/// Registered memory that a read can land in. It goes back to its card when dropped.
pub struct ReadBuffer {
    region: Option<MemoryRegion<UnforkedMemory>>,
    card: Arc<Card>,
}

impl ReadBuffer {
    pub fn region(&self) -> &MemoryRegion<UnforkedMemory> {
        self.region.as_ref().expect("only `drop` takes the region")
    }
}

impl Drop for ReadBuffer {
    fn drop(&mut self) {
        let (idle, lent) = &mut *lock(&self.card.read_buffers);
        *lent -= 1;
        idle.extend(self.region.take_if(|_| idle.len() + *lent < MOST_READ_BUFFERS));
    }
}

impl Card {
    pub fn new(adapter: Adapter, options: QueuePairOptions, budget: Arc<Budget>) -> Arc<Self> {
        let (copied_in, copied_out, read, registrations, read_buffers) = Default::default();
        let card = Arc::new(Self {
            adapter,
            options,
            budget,
            copied_in,
            copied_out,
            read,
            registrations,
            read_buffers,
        });
        let mut all = lock(&ALL);
        all.retain(|other| other.strong_count() > 0);
        all.push(Arc::downgrade(&card));
        card
    }

    pub fn traffic(&self) -> CardTraffic {
        let [copied_in, copied_out, read] =
            [&self.copied_in, &self.copied_out, &self.read].map(|it| it.load(Relaxed));
        CardTraffic { address: self.adapter.address(), copied_in, copied_out, read }
    }

    /// Registers new memory of Ignis's own.
    pub fn allocate(&self, bytes: usize, access: Access) -> ignis_rdma::Result<MemoryRegion<UnforkedMemory>> {
        Ok(self.adapter.register_memory(UnforkedMemory::new(bytes)?, access | Access::RELAXED_ORDERING)?)
    }

    /// Lends a buffer, unless many are lent and the caller can do without.
    pub fn read_buffer(self: &Arc<Self>, is_needed: bool) -> Option<ReadBuffer> {
        let (idle, lent) = &mut *lock(&self.read_buffers);
        let may_grow = is_needed || *lent < MOST_READ_BUFFERS;
        // An iWARP card reads only into memory that has this right. No peer is told the token.
        let allocate =
            || may_grow.then(|| self.allocate(READ_BUFFER_BYTES, Access::REMOTE_WRITE).ok()).flatten();
        let region = idle.pop().or_else(allocate)?;
        *lent += 1;
        Some(ReadBuffer { region: Some(region), card: Arc::clone(self) })
    }

    /// What a peer needs to read `bytes`, which lie in `extent`.
    pub fn source(self: &Arc<Self>, extent: &Extent, bytes: &[u8]) -> Option<RemoteRegion> {
        let offset = bytes.as_ptr().addr() - extent.bounds().0.addr();
        lock(&self.register(extent).region).as_ref()?.remote().ok()?.slice(offset..offset + bytes.len()).ok()
    }

    /// Names `len` bytes of `extent` as the destination of a read.
    pub fn destination(self: &Arc<Self>, extent: &Extent, start: *const u8, len: usize) -> Option<Span> {
        let (offset, registered) = (start.addr() - extent.bounds().0.addr(), self.register(extent));
        let region = lock(&registered.region);
        // `remote` fails if a fork may have separated the memory from the card.
        region
            .as_ref()
            .filter(|it| registered.is_writable && it.remote().is_ok())?
            .span(offset..offset + len)
            .ok()
    }

    pub fn register(self: &Arc<Self>, extent: &Extent) -> Arc<Registered> {
        extent.registration(
            |it: &Registered| std::ptr::eq(it.card.as_ptr(), &**self),
            || self.register_anew(extent),
        )
    }

    #[cold]
    fn register_anew(self: &Arc<Self>, extent: &Extent) -> Arc<Registered> {
        let is_iwarp =
            self.adapter.provider() == Provider::Verbs && !self.adapter.capabilities().write_with_immediate;
        let register = |is_writable| {
            let sink = if is_iwarp && is_writable { Access::REMOTE_WRITE } else { Access::LOCAL };
            let access = Access::REMOTE_READ | Access::RELAXED_ORDERING | sink;
            // SAFETY: the extent closes the region before its memory is freed. Links read only into bytes that a call
            // has been given to write, and a peer discards what it reads after its sender's call has ended.
            unsafe { ForeignRegion::of_host(&self.adapter, extent.bounds(), access, is_writable) }
                .map(|region| (region, is_writable))
        };
        let outcome = register(true).or_else(|error| register(false).map_err(|_| error));
        let outcome =
            outcome.inspect_err(|error| log_later!(WARN, "a buffer's messages will be copied: {error}"));
        let registered = Arc::new(Registered {
            card: Arc::downgrade(self),
            generation: Generation::current(),
            is_writable: matches!(outcome, Ok((_, true))),
            is_closed: false.into(),
            region: Mutex::new(outcome.ok().map(|(region, _)| region)),
        });
        let mut all = lock(&self.registrations);
        if all.len() == all.capacity() {
            all.retain(|other| other.strong_count() > 0);
        }
        all.push(Arc::downgrade(&registered));
        registered
    }
}

impl Drop for Card {
    fn drop(&mut self) {
        let all = std::mem::take(&mut *lock(&self.registrations));
        all.iter().filter_map(Weak::upgrade).for_each(|registered| registered.close());
    }
}
