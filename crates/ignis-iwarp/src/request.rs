//! Posted requests, and the memory they name.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use ignis_os::atomic_copy;
use ignis_os::raw_socket::IoVec;

use crate::grants::Grants;
use crate::{Access, Error, Kind, MAX_INLINE, MAX_SGE, MAX_TRANSFER, Result, Status};

/// One entry of a scatter/gather list, laid out as NetworkDirect's.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Sge {
    /// The first byte.
    pub start: *mut u8,
    /// The number of bytes.
    pub len: u32,
    /// The local token of their region. Inline requests need none.
    pub token: u32,
}

/// A place in the peer's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Remote {
    /// The address in the peer's process.
    pub address: u64,
    /// The peer's remote token.
    pub token: u32,
}

/// How a request is carried out.
#[derive(Clone, Copy, Debug, Default)]
pub struct Flags {
    /// The request makes a completion only if it fails.
    pub silent: bool,
    /// The request starts only once earlier Reads have finished.
    pub read_fence: bool,
    /// A Send triggers the peer's [`Notify::Solicited`](crate::Notify::Solicited).
    pub solicited: bool,
    /// A Send or Write copies its data during the post, from any memory.
    pub inline: bool,
}

/// The local bytes of a request. It is stored in place, so that posting allocates nothing.
pub(crate) struct Data {
    pub len: usize,
    store: Store,
}

enum Store {
    List([IoVec; MAX_SGE]),
    Inline([u8; MAX_INLINE]),
}

// SAFETY: every post requires memory that any thread may use until the request completes.
unsafe impl Send for Data {}

impl Data {
    pub const EMPTY: Self = Self { len: 0, store: Store::Inline([0; MAX_INLINE]) };

    /// Stores a list, and also returns whether every entry lies in a region that allows `need`.
    pub fn list(sges: &[Sge], max_sge: usize, grants: &Grants, need: Access) -> Result<(Self, bool)> {
        if sges.len() > max_sge {
            return Err(Error::TooManySges);
        }
        let len = total(sges, MAX_TRANSFER)?;
        let mut list = [IoVec::new(std::ptr::null_mut(), 0); MAX_SGE];
        let (table, mut allowed) = (grants.read(), true);
        for (entry, sge) in list.iter_mut().zip(sges.iter().filter(|sge| sge.len > 0)) {
            *entry = IoVec::new(sge.start, sge.len);
            allowed &= table.allows_locally(sge.token, sge.start.addr() as u64, sge.len as usize, need);
        }
        Ok((Self { len, store: Store::List(list) }, allowed))
    }

    /// # Safety
    /// The entries are readable.
    pub unsafe fn inline(sges: &[Sge], max_inline: usize) -> Result<Self> {
        let len = total(sges, max_inline)?;
        let (mut bytes, mut at) = ([0; MAX_INLINE], 0);
        for sge in sges.iter().filter(|sge| sge.len > 0) {
            let place = &mut bytes[at..at + sge.len as usize];
            // SAFETY: the caller passes readable entries, and `place` is as long as this one.
            unsafe { atomic_copy::copy(sge.start, place.as_mut_ptr(), place.len()) };
            at += place.len();
        }
        Ok(Self { len, store: Store::Inline(bytes) })
    }

    /// Adds the entries that cover `len` bytes from `offset`. Inline ones are valid until `self` moves.
    pub fn io_vecs(&self, offset: usize, len: usize, out: &mut Vec<IoVec>) {
        match &self.store {
            Store::List(list) => out.extend(cut(list, offset, len)),
            Store::Inline(bytes) => out.push(io_vec(&bytes[offset..offset + len])),
        }
    }
}

fn total(sges: &[Sge], limit: usize) -> Result<usize> {
    let total: u64 = sges.iter().map(|sge| u64::from(sge.len)).sum();
    if total > limit as u64 { Err(Error::TooLong) } else { Ok(total as usize) }
}

/// Describes a slice as an entry, which must only be read.
pub(crate) fn io_vec(bytes: &[u8]) -> IoVec {
    IoVec::new(bytes.as_ptr().cast_mut(), bytes.len() as u32)
}

/// The entries that cover `len` bytes from `offset` of a list.
pub(crate) fn cut(io_vecs: &[IoVec], mut offset: usize, mut len: usize) -> impl Iterator<Item = IoVec> {
    let cut_one = move |entry: &IoVec| {
        let (start, size) = entry.parts();
        let skipped = offset.min(size);
        let taken = len.min(size - skipped);
        let more = len > 0;
        (offset, len) = (offset - skipped, len - taken);
        more.then(|| IoVec::new(start.wrapping_add(skipped), taken as u32))
    };
    io_vecs.iter().map_while(cut_one).filter(|entry| entry.parts().1 > 0)
}

#[derive(Clone, Copy)]
pub(crate) enum Action {
    Send,
    Write(Remote),
    Read(Remote),
    Bind {
        token: u32,
    },
    Invalidate {
        token: u32,
    },
    /// The request was invalid when it was posted. As on hardware, it fails when its turn comes.
    Fail(Status),
}

/// An entry of the send queue.
pub(crate) struct Request {
    pub context: u64,
    pub kind: Kind,
    pub action: Action,
    pub flags: Flags,
    pub data: Data,
}

/// An entry of a receive queue.
pub(crate) struct Receive {
    pub context: u64,
    pub data: Data,
    pub allowed: bool,
}

/// Counts a queue's entries. As on hardware, one is in use until its completion has been polled.
#[derive(Clone, Default)]
pub(crate) struct Occupancy(Arc<AtomicUsize>);

impl Occupancy {
    pub fn get(&self) -> usize {
        self.0.load(Relaxed)
    }

    pub fn take(&self, depth: usize) -> Result<()> {
        let one_more = |used| (used < depth).then_some(used + 1);
        self.0.fetch_update(Relaxed, Relaxed, one_more).map(drop).map_err(|_| Error::QueueFull)
    }

    pub fn release(&self) {
        self.0.fetch_sub(1, Relaxed);
    }
}
