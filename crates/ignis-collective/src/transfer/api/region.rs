//! A region's ownership of its memory, and the guards through which the owner uses that in place.

use std::fmt;
use std::ops::{Bound, Deref, DerefMut, Range, RangeBounds};
use std::ptr::NonNull;
use std::sync::Arc;

use ignis_memory::cuda::{DeviceBuffer, Stream};
use ignis_reduce::Element;

use super::{Agent, HostMemory, HostMemoryMut, Memory};
use crate::base::log::log;
use crate::transfer::Access;
use crate::transfer::region::{Claim, RegionState};
use crate::{Error, ErrorKind, Failed, Result};

/// Registered memory. It owns that memory until [`revoke`](Self::revoke) hands it back. Dropping it revokes it too.
///
/// Transfers may touch the memory at any time, so it is reached only through [`view`](Self::view) and
/// [`take_back`](Self::take_back):
///
/// ```compile_fail,E0505
/// # use ignis::transfer::Region;
/// fn free_while_in_use(region: Region<Vec<u8>>) {
///     let bytes = region.view(..).unwrap();
///     drop(region);
///     println!("{}", bytes[0]);
/// }
/// ```
pub struct Region<M> {
    state: Arc<RegionState>,
    /// The boxed memory, as a raw pointer: moving a `Box` would assert that nothing else points into it.
    memory: Option<NonNull<M>>,
    agent: Agent,
}

// SAFETY: the region owns its memory, which is `Send`.
unsafe impl<M: Send> Send for Region<M> {}
// SAFETY: threads reach only numbers, under claims, or a `DeviceBuffer`, which is `Sync`.
unsafe impl<M: Send> Sync for Region<M> {}

impl<M: Memory> Region<M> {
    pub(super) fn new(agent: &Agent, memory: M, access: Access) -> Result<Self, Failed<M>> {
        let mut memory = NonNull::from(Box::leak(Box::new(memory)));
        // SAFETY: the box was made just above, and is left alone until the region has been revoked.
        match unsafe { memory.as_mut().place() }.and_then(|place| agent.state().register(place, access)) {
            Ok(state) => Ok(Self { state, memory: Some(memory), agent: agent.clone() }),
            // SAFETY: the pointer came from a box, and the memory was not registered.
            Err(error) => Err(Failed { error, buffers: *unsafe { Box::from_raw(memory.as_ptr()) } }),
        }
    }
}

impl<M> Region<M> {
    pub(super) fn state(&self) -> &Arc<RegionState> {
        &self.state
    }

    /// A number that no other region of its agent has. A [`Notification`](crate::transfer::Notification) gives it.
    pub fn id(&self) -> u64 {
        self.state.id
    }

    /// Its size in bytes.
    pub fn size(&self) -> usize {
        self.state.size()
    }

    /// What its ticket allows.
    pub fn access(&self) -> Access {
        self.state.access
    }

    /// What another agent needs to open this region, and no other. It is a secret: whoever has it has the region's rights.
    pub fn ticket(&self) -> Vec<u8> {
        self.agent.state().ticket(&self.state)
    }

    /// Withdraws the ticket, cancels this agent's own transfers with the region, and hands the memory back.
    ///
    /// Nothing lands in it afterwards, and no peer can hold this up for more than a moment. It fails only in a forked
    /// child, or if an adapter will not let go of the memory, which is then leaked.
    pub fn revoke(mut self) -> Result<M> {
        self.take_memory().expect("a region has its memory until it is consumed")
    }

    /// As `revoke`, but the region keeps its memory.
    #[doc(hidden)]
    pub fn withdraw(&self) -> Result<()> {
        self.agent.state().revoke(&self.state)
    }

    fn take_memory(&mut self) -> Option<Result<M>> {
        let memory = self.memory.take()?;
        let withdrawn = self.withdraw().inspect_err(|_| std::mem::forget(Arc::clone(&self.state)));
        // SAFETY: the pointer came from a box, no transfer can reach it any more, and no guard borrows the region.
        Some(withdrawn.map(|()| *unsafe { Box::from_raw(memory.as_ptr()) }))
    }

    /// Keeps transfers off some elements of `width` bytes each. Returns their range in bytes too.
    #[doc(hidden)]
    pub fn claim(
        &self,
        range: impl RangeBounds<usize>,
        width: usize,
        is_exclusive: bool,
    ) -> Result<(Claim, Range<usize>)> {
        self.agent.state().check_process()?;
        let (len, wide) = (self.size() / width, |bound: Bound<&usize>| bound.map(|&index| index as u128));
        let start = match wide(range.start_bound()) {
            Bound::Included(start) => start,
            Bound::Excluded(start) => start + 1,
            Bound::Unbounded => 0,
        };
        let end = match wide(range.end_bound()) {
            Bound::Included(end) => end + 1,
            Bound::Excluded(end) => end,
            Bound::Unbounded => len as u128,
        };
        if start > end || end > len as u128 {
            let unit = if width == 1 { "bytes" } else { "elements" };
            let message = format!("{unit} {start}..{end} are not a part of a region of {len}");
            return Err(Error::new(ErrorKind::OutOfBounds, message));
        }
        let bytes = start as usize * width..end as usize * width;
        Ok((self.state.claim(bytes.clone(), is_exclusive)?, bytes))
    }
}

impl<M: HostMemory> Region<M> {
    fn elements(
        &self,
        range: impl RangeBounds<usize>,
        is_exclusive: bool,
    ) -> Result<(Claim, *mut [M::Element])> {
        let width = size_of::<M::Element>();
        let (claim, bytes) = self.claim(range, width, is_exclusive)?;
        let start = self.state.place.host().expect("it is host memory").wrapping_add(bytes.start);
        Ok((claim, std::ptr::slice_from_raw_parts_mut(start.cast(), bytes.len() / width)))
    }

    /// Shows some elements where they lie. Peers may go on reading them, but nothing writes them until the view is dropped.
    ///
    /// A peer's write that touches them meanwhile fails with [`InUse`](ErrorKind::InUse), even one that is under way.
    /// This call fails with that kind if they are taken back, or if this agent is reading into them.
    pub fn view(&self, range: impl RangeBounds<usize>) -> Result<View<'_, M::Element>> {
        let (_claim, elements) = self.elements(range, false)?;
        // SAFETY: the range lies in the region's memory, and the claim keeps writers off it.
        Ok(View { elements: NonNull::from(unsafe { &*elements }), _claim, _region: Default::default() })
    }
}

impl<M: HostMemoryMut> Region<M> {
    /// Gives the sole use of some elements, where they lie. Dropping the result exposes them again, under the same ticket.
    ///
    /// A peer's transfer that touches them meanwhile fails with [`InUse`](ErrorKind::InUse), even one that is under
    /// way, so no read succeeds with half of an update. This call fails with that kind if they are viewed or taken back
    /// already, or are in a transfer of this agent's.
    pub fn take_back(&self, range: impl RangeBounds<usize>) -> Result<Taken<'_, M::Element>> {
        let (_claim, elements) = self.elements(range, true)?;
        // SAFETY: the range lies in the region's memory, which is writable, and the claim keeps everyone else off it.
        let elements = NonNull::from(unsafe { &mut *elements });
        Ok(Taken(View { elements, _claim, _region: Default::default() }))
    }
}

impl<T: Element> Region<DeviceBuffer<T>> {
    /// As [`take_back`](Region::take_back), for all of a GPU buffer. Dropping the result waits for the buffer's queued uses.
    pub fn take_buffer(&self) -> Result<TakenBuffer<'_, T>> {
        let (_claim, _) = self.claim(.., 1, true)?;
        // SAFETY: the box lives as long as the region, and only shared references are made to it.
        Ok(TakenBuffer { buffer: unsafe { self.memory.expect("it is not consumed").as_ref() }, _claim })
    }
}

impl<M> Drop for Region<M> {
    fn drop(&mut self) {
        if let Some(Err(error)) = self.take_memory().filter(|_| !self.agent.state().is_inherited()) {
            log!(ERROR, "leaking {} bytes: {error}", self.size());
        }
    }
}

impl<M> fmt::Debug for Region<M> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Region({} bytes, {:?})", self.size(), self.access())
    }
}

/// Elements of a region that nothing writes for now. It dereferences to them.
pub struct View<'a, T> {
    /// Not a reference, which would have to stay valid while the claim is dropped.
    elements: NonNull<[T]>,
    _claim: Claim,
    _region: std::marker::PhantomData<&'a mut [T]>,
}

// SAFETY: a view is a borrow of numbers, and its claim may end on any thread.
unsafe impl<T: Element> Send for View<'_, T> {}
// SAFETY: a shared reference only reads the numbers.
unsafe impl<T: Element> Sync for View<'_, T> {}

impl<T> Deref for View<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the region outlives the view, and the claim keeps writers off these elements.
        unsafe { self.elements.as_ref() }
    }
}

impl<T: fmt::Debug> fmt::Debug for View<'_, T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.deref().fmt(formatter)
    }
}

/// Elements of a region that have been taken back. It dereferences to them, and dropping it exposes them again.
pub struct Taken<'a, T>(View<'a, T>);

impl<T> Taken<'_, T> {
    /// Exposes the elements again, as dropping does.
    pub fn expose(self) {}
}

impl<T> Deref for Taken<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<T> DerefMut for Taken<'_, T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: the pointer came from a mutable slice, and the claim is exclusive.
        unsafe { self.0.elements.as_mut() }
    }
}

impl<T: fmt::Debug> fmt::Debug for Taken<'_, T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

/// A region's GPU buffer that has been taken back. It dereferences to the buffer, and dropping it exposes that again.
pub struct TakenBuffer<'a, T: Element> {
    buffer: &'a DeviceBuffer<T>,
    _claim: Claim,
}

impl<T: Element> TakenBuffer<'_, T> {
    /// As [`DeviceBuffer::copy_from`].
    pub fn copy_from(&mut self, stream: &Stream, source: &DeviceBuffer<T>, offset: usize) -> Result<()> {
        Ok(self.buffer.overwrite(stream, source, offset)?)
    }
}

impl<T: Element> Deref for TakenBuffer<'_, T> {
    type Target = DeviceBuffer<T>;

    fn deref(&self) -> &DeviceBuffer<T> {
        self.buffer
    }
}

impl<T: Element> Drop for TakenBuffer<'_, T> {
    fn drop(&mut self) {
        // This fails only if the context is gone or has faulted, and then no work runs any more.
        let _ = self.buffer.synchronize();
    }
}

impl<T: Element> fmt::Debug for TakenBuffer<'_, T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.buffer.fmt(formatter)
    }
}
