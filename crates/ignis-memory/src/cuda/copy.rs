//! Copies that go on while the caller does something else.

use std::ffi::c_void;
use std::fmt;

use ignis_cuda::Driver;
use ignis_reduce::Element;

use super::{DeviceBuffer, DriverError, Event, Pinned, Stream};
use crate::{Error, PinnedMemory, PooledMemory, Result};

mod sealed {
    pub trait Bytes {
        /// The address and length of the bytes. Moving the buffer does not change them.
        fn bytes(&mut self) -> crate::Result<(*mut u8, usize)>;
    }
}

/// Host memory that a GPU can copy to and from in the background. This trait is sealed.
pub trait PinnedBuffer: sealed::Bytes + Send + 'static {}

impl<B: sealed::Bytes + Send + 'static> PinnedBuffer for B {}

impl sealed::Bytes for PinnedMemory {
    fn bytes(&mut self) -> Result<(*mut u8, usize)> {
        if self.is_freed() { Err(Error::Freed) } else { Ok((self.host_ptr(), self.size())) }
    }
}

impl sealed::Bytes for PooledMemory {
    fn bytes(&mut self) -> Result<(*mut u8, usize)> {
        Ok((self.as_mut_ptr(), self.len()))
    }
}

impl<T: Element> sealed::Bytes for Pinned<T> {
    fn bytes(&mut self) -> Result<(*mut u8, usize)> {
        Ok((self.as_mut_ptr().cast(), size_of_val(&**self)))
    }
}

/// A call that failed, with the buffer that it was given.
#[derive(thiserror::Error)]
#[error("{error}")]
#[non_exhaustive]
pub struct Refused<B> {
    /// Why the call failed.
    pub error: Error,
    /// The buffer, unchanged.
    pub buffer: B,
}

impl<B> fmt::Debug for Refused<B> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(formatter)
    }
}

impl<B> From<Refused<B>> for Error {
    fn from(refused: Refused<B>) -> Self {
        refused.error
    }
}

impl<B> From<Refused<B>> for std::io::Error {
    fn from(refused: Refused<B>) -> Self {
        refused.error.into()
    }
}

/// A copy in flight. It owns the host memory, and dropping it blocks until the copy has run.
///
/// ```compile_fail,E0382
/// # use ignis_memory::{PinnedMemory, cuda::{DeviceBuffer, Stream}};
/// fn peek(buffer: &DeviceBuffer, stream: &Stream, host: PinnedMemory) -> u8 {
///     let copying = buffer.start_read(stream, host, 0);
///     host[0]
/// }
/// ```
#[derive(Debug)]
#[must_use = "dropping it waits for the copy, and frees the host memory"]
pub struct Copying<B: PinnedBuffer> {
    // Fields drop in order, so the copy ends before the host memory is freed.
    end: AwaitedEvent,
    host: B,
}

#[derive(Debug)]
struct AwaitedEvent(Event);

impl Drop for AwaitedEvent {
    fn drop(&mut self) {
        // This fails only if the context is gone or has faulted, and then no work runs any more.
        let _ = self.0.synchronize();
    }
}

impl<B: PinnedBuffer> Copying<B> {
    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_complete(&self) -> bool {
        self.end.0.is_complete().unwrap_or(true)
    }

    /// Blocks until the copy has run, and hands the host memory back.
    pub fn wait(self) -> Result<B> {
        self.end.0.synchronize()?;
        Ok(self.host)
    }
}

impl<T: Element> DeviceBuffer<T> {
    /// Queues a copy of all of `host` to element `offset`.
    pub fn start_write<B: PinnedBuffer>(
        &mut self,
        stream: &Stream,
        host: B,
        offset: usize,
    ) -> Result<Copying<B>, Refused<B>> {
        // SAFETY: `start` checks the range, and keeps the host memory until the copy has run.
        self.start(stream, host, offset, |driver, device, host, bytes| unsafe {
            driver.cuMemcpyHtoDAsync(device, host, bytes, stream.as_raw())
        })
    }

    /// Queues a copy that fills `host` from element `offset` on.
    pub fn start_read<B: PinnedBuffer>(
        &self,
        stream: &Stream,
        host: B,
        offset: usize,
    ) -> Result<Copying<B>, Refused<B>> {
        // SAFETY: `start` checks the range, and keeps the host memory until the copy has run.
        self.start(stream, host, offset, |driver, device, host, bytes| unsafe {
            driver.cuMemcpyDtoHAsync(host, device, bytes, stream.as_raw())
        })
    }

    fn start<B: PinnedBuffer>(
        &self,
        stream: &Stream,
        mut host: B,
        offset: usize,
        copy: impl FnOnce(&Driver, u64, *mut c_void, usize) -> Result<(), DriverError>,
    ) -> Result<Copying<B>, Refused<B>> {
        let queued = host.bytes().and_then(|(start, bytes)| {
            let (address, end) = (self.address_of(offset, bytes)?, Event::new(self.device())?);
            self.queue(stream, |driver| copy(driver, address, start.cast(), bytes))?;
            // If no event covers the copy, the copy must end before the host memory goes back.
            if let Err(error) = end.record(stream) {
                let _ = stream.synchronize();
                return Err(error);
            }
            if cfg!(windows) {
                // Windows' display driver model (WDDM) holds queued work back until something queries it.
                let _ = end.is_complete();
            }
            Ok(AwaitedEvent(end))
        });
        match queued {
            Ok(end) => Ok(Copying { end, host }),
            Err(error) => Err(Refused { error, buffer: host }),
        }
    }
}
