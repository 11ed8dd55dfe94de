use std::fmt;
use std::marker::PhantomData;
use std::ops::Deref;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Mutex, MutexGuard, PoisonError};

use ignis_cuda::Driver;
use ignis_reduce::Element;

use super::{Device, DeviceMemory, DriverError, Event, Stream};
use crate::{Error, Result};

/// How device memory is allocated, which decides how it can be shared.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Allocation {
    /// The memory comes from `cuMemAlloc`. Other processes reach it only by a legacy IPC handle.
    #[default]
    Plain,
    /// The memory can be exported. It comes from the VMM calls, in their granularity (often 2 MiB).
    Shareable,
    /// The memory is `Shareable`, and an RDMA adapter can register it.
    RdmaCapable,
}

/// Elements in GPU memory.
///
/// Calls that use it return once they are queued. It orders its own uses, even on different streams, and
/// dropping it blocks until they have run. It knows nothing of work queued on its
/// [`device_ptr`](Self::device_ptr), or by other processes.
pub struct DeviceBuffer<T: Element = u8> {
    pub(super) memory: DeviceMemory,
    /// An event behind every use so far, and the number of those uses.
    last_use: Mutex<(Event, u64)>,
    element: PhantomData<T>,
}

impl<T: Element> DeviceBuffer<T> {
    /// Allocates `len` elements on `stream`'s GPU, and queues their zeroing.
    pub fn zeroed(stream: &Stream, len: usize) -> Result<Self> {
        Self::allocate(stream, len, Allocation::Plain)
    }

    /// Like [`zeroed`](Self::zeroed), but `allocation` chooses the kind of memory.
    pub fn allocate(stream: &Stream, len: usize, allocation: Allocation) -> Result<Self> {
        stream.refuse_capture()?;
        let bytes = len.saturating_mul(size_of::<T>());
        let buffer = Self::from_memory(DeviceMemory::new(stream.device(), bytes, allocation)?)?;
        // SAFETY: the range is the buffer.
        buffer.queue(stream, |driver| unsafe {
            driver.cuMemsetD8Async(buffer.device_ptr(), 0, bytes, stream.as_raw())
        })?;
        Ok(buffer)
    }

    /// Allocates a copy of `elements`. It blocks as [`write`](Self::write) does.
    pub fn from_slice(stream: &Stream, elements: &[T]) -> Result<Self> {
        let memory = DeviceMemory::new(stream.device(), size_of_val(elements), Allocation::Plain)?;
        let mut buffer = Self::from_memory(memory)?;
        buffer.write(stream, elements, 0)?;
        Ok(buffer)
    }

    pub(super) fn from_memory(memory: DeviceMemory) -> Result<Self> {
        if !memory.size().is_multiple_of(size_of::<T>()) {
            return Err(Error::PartialElement { bytes: memory.size(), element: size_of::<T>() });
        }
        Ok(Self { last_use: Mutex::new((Event::new(memory.device())?, 0)), memory, element: PhantomData })
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.memory.size() / size_of::<T>()
    }

    /// Whether the buffer has no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The GPU that the buffer was allocated on, or mapped for.
    pub fn device(&self) -> Device {
        self.memory.device()
    }

    /// The `CUdeviceptr` of the buffer's first element.
    pub fn device_ptr(&self) -> u64 {
        self.memory.address()
    }

    /// Copies `elements` in at element `offset`, and blocks until `stream` has done so.
    pub fn write(&mut self, stream: &Stream, elements: &[T], offset: usize) -> Result<()> {
        let (from, bytes) = (elements.as_ptr().cast(), size_of_val(elements));
        let to = self.address_of(offset, bytes)?;
        // SAFETY: the range was checked, and `elements` is borrowed until the copy has run.
        let queued = self
            .queue(stream, |driver| unsafe { driver.cuMemcpyHtoDAsync(to, from, bytes, stream.as_raw()) });
        queued.and_then(|()| stream.synchronize())
    }

    /// Fills `elements` from element `offset` on, and blocks until `stream` has done so.
    pub fn read(&self, stream: &Stream, elements: &mut [T], offset: usize) -> Result<()> {
        let (to, bytes) = (elements.as_mut_ptr().cast(), size_of_val(elements));
        let from = self.address_of(offset, bytes)?;
        // SAFETY: the range was checked, `elements` is borrowed until the copy ends, and any bits are valid.
        let queued = self
            .queue(stream, |driver| unsafe { driver.cuMemcpyDtoHAsync(to, from, bytes, stream.as_raw()) });
        queued.and_then(|()| stream.synchronize())
    }

    /// Copies out all the elements. It blocks as [`read`](Self::read) does.
    pub fn to_vec(&self, stream: &Stream) -> Result<Vec<T>> {
        let mut elements = vec![T::default(); self.len()];
        self.read(stream, &mut elements, 0)?;
        Ok(elements)
    }

    /// Queues a copy of all of `source`, which is on the same GPU, to element `offset`.
    pub fn copy_from(&mut self, stream: &Stream, source: &Self, offset: usize) -> Result<()> {
        self.overwrite(stream, source, offset)
    }

    /// As [`copy_from`](Self::copy_from), for a caller that has its own way to keep other users out.
    #[doc(hidden)]
    pub fn overwrite(&self, stream: &Stream, source: &Self, offset: usize) -> Result<()> {
        let (from, bytes) = (source.device_ptr(), source.memory.size());
        let to = self.address_of(offset, bytes)?;
        source.using(stream, || {
            // SAFETY: the ranges were checked.
            self.queue(stream, |driver| unsafe { driver.cuMemcpyDtoDAsync(to, from, bytes, stream.as_raw()) })
        })
    }

    /// The buffer's memory, for adapters.
    #[doc(hidden)]
    pub fn memory(&self) -> &DeviceMemory {
        &self.memory
    }

    /// Blocks until every use that has been queued so far has run.
    pub fn synchronize(&self) -> Result<()> {
        self.last_use().0.synchronize()
    }

    /// Orders what `queue` puts on `stream` after the buffer's earlier uses, and before its later ones.
    #[doc(hidden)]
    pub fn using<R, E: From<Error>>(
        &self,
        stream: &Stream,
        queue: impl FnOnce() -> Result<R, E>,
    ) -> Result<R, E> {
        stream.check_device(self.device())?;
        stream.refuse_capture()?;
        let last_use = self.last_use();
        let awaited = stream.wait_for(&last_use.0).map(|()| last_use.1)?;
        // `queue` may log, and so run a subscriber, which may use this buffer or panic.
        drop(last_use);
        let queued = catch_unwind(AssertUnwindSafe(queue));
        let (event, uses) = &mut *self.last_use();
        // The new recording must also lie behind the uses that other threads have queued meanwhile.
        let ordered =
            if std::mem::replace(uses, *uses + 1) == awaited { Ok(()) } else { stream.wait_for(event) };
        if let Err(error) = ordered.and_then(|()| event.record(stream)) {
            // No event covers the work, so it must end before anything is freed.
            let _ = stream.synchronize();
            return Err(error.into());
        }
        queued.unwrap_or_else(|panic| resume_unwind(panic))
    }

    pub(super) fn queue(
        &self,
        stream: &Stream,
        call: impl FnOnce(&Driver) -> Result<(), DriverError>,
    ) -> Result<()> {
        self.using(stream, || Ok(call(&*self.device().enter()?)?))
    }

    pub(super) fn address_of(&self, element: usize, count: usize) -> Result<u64> {
        let (offset, size) = (element.saturating_mul(size_of::<T>()), self.memory.size());
        match offset.checked_add(count) {
            Some(end) if end <= size => Ok(self.device_ptr() + offset as u64),
            _ => Err(Error::OutOfBounds { offset, count, size }),
        }
    }

    fn last_use(&self) -> MutexGuard<'_, (Event, u64)> {
        self.last_use.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<T: Element> Drop for DeviceBuffer<T> {
    fn drop(&mut self) {
        // This fails only if the context is gone or has faulted, and then no work runs any more.
        let _ = self.synchronize();
    }
}

impl<T: Element> fmt::Debug for DeviceBuffer<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "DeviceBuffer<{}; {}> on GPU {}", T::DATA_TYPE, self.len(), self.device().ordinal())
    }
}

/// Imported GPU memory that this process may only read. The GPU enforces that too.
///
/// ```compile_fail,E0596
/// # use ignis_memory::cuda::{ReadOnlyBuffer, Stream};
/// fn overwrite(buffer: &mut ReadOnlyBuffer<u8>, stream: &Stream) {
///     buffer.write(stream, &[1], 0);
/// }
/// ```
#[derive(Debug)]
pub struct ReadOnlyBuffer<T: Element = u8>(pub(super) DeviceBuffer<T>);

impl<T: Element> Deref for ReadOnlyBuffer<T> {
    type Target = DeviceBuffer<T>;

    fn deref(&self) -> &DeviceBuffer<T> {
        &self.0
    }
}
