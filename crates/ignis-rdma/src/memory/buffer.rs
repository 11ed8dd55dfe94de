use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;
use std::{fmt, slice};

use super::region::RegionOwner;
use crate::error::check_limit;
use crate::provider::Sge;
use crate::{Adapter, Result, lock};

/// A byte range of a region. It keeps the region alive.
pub(super) struct Part {
    pub owner: Arc<RegionOwner>,
    pub offset: usize,
    pub len: usize,
    /// How many bytes from `offset` only this part may use: at least `len` in a buffer, 0 in a span.
    pub leased: usize,
}

impl Part {
    pub fn new(owner: &Arc<RegionOwner>, range: Range<usize>, leased: usize) -> Self {
        Self { owner: owner.clone(), offset: range.start, len: range.len(), leased }
    }

    fn start(&self) -> *mut u8 {
        self.owner.start.wrapping_add(self.offset)
    }

    fn visible_len(&self) -> usize {
        if self.owner.is_parents() { 0 } else { self.len }
    }

    fn range(&self) -> Range<usize> {
        self.offset..self.offset + self.len
    }
}

impl Drop for Part {
    fn drop(&mut self) {
        if self.leased > 0 {
            lock(&self.owner.leases).give_back(self.offset..self.offset + self.leased);
        }
    }
}

impl fmt::Debug for Part {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.range().fmt(f)
    }
}

/// Bytes on loan from a region that no peer can reach. It dereferences to them.
///
/// Posting it moves it into the queue, and its completion gives it back. Dropping it ends the loan.
/// In a forked child, a buffer of `SharedMemory` has no bytes.
#[derive(Debug)]
pub struct Buffer(pub(super) Part);

impl Buffer {
    /// Where the buffer starts in its region.
    pub fn offset(&self) -> usize {
        self.0.offset
    }

    /// How many bytes are on loan.
    pub fn capacity(&self) -> usize {
        self.0.leased
    }

    /// Sets how many of the lent bytes the buffer shows and posts. They keep their values. A length beyond
    /// the capacity is an error.
    pub fn set_len(&mut self, len: usize) -> Result<()> {
        check_limit("the buffer's length", len, 0, self.capacity())?;
        self.0.len = len;
        Ok(())
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the lease is exclusive, no peer can reach the region, and a posted buffer is
        // out of its user's reach until the device has finished with it.
        unsafe { slice::from_raw_parts(self.0.start(), self.0.visible_len()) }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the lease is exclusive, no peer can reach the region, and the buffer is not posted.
        unsafe { slice::from_raw_parts_mut(self.0.start(), self.0.visible_len()) }
    }
}

/// A part of a region that peers can reach, to post as a source or a destination.
///
/// It gives no access to the bytes: [`MemoryRegion`](crate::MemoryRegion) copies them in and out.
#[derive(Debug)]
pub struct Span(pub(super) Part);

impl Clone for Span {
    fn clone(&self) -> Self {
        Self(Part::new(&self.0.owner, self.0.range(), 0))
    }
}

/// The scatter/gather list of one request, in order.
///
/// It converts from a [`Buffer`], a [`Span`], or an array or `Vec` of either. A list of one
/// allocates nothing, and a list that has come back can be posted again as it is.
#[derive(Debug, Default)]
pub struct Buffers {
    first: Option<Part>,
    rest: Vec<Part>,
}

impl Buffers {
    /// An empty list, for a message of no bytes.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds to the end.
    pub fn push(&mut self, more: impl Into<Self>) {
        for part in more.into().into_parts() {
            match self.first {
                None => self.first = Some(part),
                Some(_) => self.rest.push(part),
            }
        }
    }

    /// The number of bytes in all the entries.
    pub fn total_len(&self) -> usize {
        self.parts().fold(0, |total, part| total.saturating_add(part.len))
    }

    /// The buffers in the list. Spans are dropped.
    pub fn into_buffers(self) -> impl Iterator<Item = Buffer> {
        self.into_parts().filter(|part| part.owner.lends_buffers).map(Buffer)
    }

    pub(crate) fn has_buffer(&self) -> bool {
        self.parts().any(|part| part.owner.lends_buffers)
    }

    pub(crate) fn belongs_to(&self, adapter: &Adapter) -> bool {
        self.parts().all(|part| part.owner.adapter.is(adapter))
    }

    pub(crate) fn check_not_stale(&self) -> Result<()> {
        self.parts().try_for_each(|part| part.owner.check_not_stale())
    }

    pub(crate) fn is_stale(&self) -> bool {
        self.parts().any(|part| part.owner.is_stale())
    }

    /// The entries for the provider. Empty ones are left out, since some cards read length 0 as 2 GiB.
    pub(crate) fn sges(&self) -> impl Iterator<Item = Sge> {
        let filled = self.parts().filter(|part| part.len > 0);
        filled.map(|part| Sge { start: part.start(), len: part.len as u32, token: part.owner.local_token })
    }

    fn parts(&self) -> impl Iterator<Item = &Part> {
        self.first.iter().chain(&self.rest)
    }

    fn into_parts(self) -> impl Iterator<Item = Part> {
        self.first.into_iter().chain(self.rest)
    }
}

impl From<Buffer> for Buffers {
    fn from(buffer: Buffer) -> Self {
        Self { first: Some(buffer.0), rest: Vec::new() }
    }
}

impl From<Span> for Buffers {
    fn from(span: Span) -> Self {
        Self { first: Some(span.0), rest: Vec::new() }
    }
}

impl<T: Into<Self>> FromIterator<T> for Buffers {
    fn from_iter<I: IntoIterator<Item = T>>(entries: I) -> Self {
        let mut list = Self::new();
        for entry in entries {
            list.push(entry);
        }
        list
    }
}

impl<T: Into<Self>, const N: usize> From<[T; N]> for Buffers {
    fn from(entries: [T; N]) -> Self {
        entries.into_iter().collect()
    }
}

impl<T: Into<Self>> From<Vec<T>> for Buffers {
    fn from(entries: Vec<T>) -> Self {
        entries.into_iter().collect()
    }
}
