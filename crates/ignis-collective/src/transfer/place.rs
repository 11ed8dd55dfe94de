//! Where a region's bytes lie, and copying them to and from host memory.

use std::ops::Range;
use std::sync::Arc;

use ignis_memory::cuda::{Device, DeviceMemory, Stream};
use ignis_os::shared::SharedRegion;
use ignis_rdma::{Access, Adapter, ForeignRegion};

use super::pieces::Piece;

type Result<T> = ignis_memory::Result<T>;

/// Some memory that this process has registered. Other transfers may be changing its bytes, so they are only ever
/// copied, and never interpreted.
pub struct Place {
    /// A host pointer, or else a device address.
    start: *mut u8,
    pub(super) size: usize,
    pub(super) is_writable: bool,
    gpu: Option<GpuPlace>,
}

pub struct GpuPlace {
    stream: Stream,
    /// The allocation, if Ignis made it.
    memory: Option<*const DeviceMemory>,
}

// SAFETY: `new` requires memory that any thread may use.
unsafe impl Send for Place {}
// SAFETY: as above, and no method makes a reference to the bytes.
unsafe impl Sync for Place {}

impl GpuPlace {
    pub fn new(device: Device, memory: Option<&DeviceMemory>) -> Result<Self> {
        Ok(Self { stream: Stream::new(device)?, memory: memory.map(std::ptr::from_ref) })
    }
}

/// Copies on a GPU that have been queued. They have run once this is finished or dropped.
struct Batch<'a>(&'a Stream);

impl Batch<'_> {
    fn finish(self) -> Result<()> {
        std::mem::ManuallyDrop::new(self).0.synchronize()
    }
}

impl Drop for Batch<'_> {
    fn drop(&mut self) {
        let _ = self.0.synchronize();
    }
}

/// Memory that is copied from.
#[derive(Clone, Copy)]
pub(super) enum Source<'a> {
    Host(*const u8),
    /// An address on the GPU of this stream.
    Gpu(u64, &'a Stream),
}

/// Copies each piece from its `remote` offset in `from` to its `local` offset in `to`.
///
/// # Safety
/// The pieces lie inside both. `to` may be written, and is an address on the GPU of `stream` if there is one.
unsafe fn copy(
    from: Source<'_>,
    (to, stream): (*mut u8, Option<&Stream>),
    pieces: impl Iterator<Item = Piece>,
    is_streamed: bool,
) -> Result<()> {
    let batch = match (from, stream) {
        (Source::Host(from), None) => {
            for Piece { local, remote, len } in pieces {
                // SAFETY: the caller vouches for both ranges. A region is never copied to itself.
                unsafe { ignis_reduce::copy(from.add(remote), to.add(local), len, is_streamed) };
            }
            return Ok(());
        }
        (_, Some(stream)) | (Source::Gpu(_, stream), None) => Batch(stream),
    };
    let (driver, raw) = (batch.0.device().enter()?, batch.0.as_raw());
    for Piece { local, remote, len } in pieces {
        let to = to.wrapping_add(local);
        // SAFETY: the caller vouches for both ranges, and the batch has run before this function returns.
        unsafe {
            match (from, stream) {
                (Source::Host(from), _) => {
                    driver.cuMemcpyHtoDAsync(to as u64, from.add(remote).cast(), len, raw)
                }
                (Source::Gpu(from, _), None) => {
                    driver.cuMemcpyDtoHAsync(to.cast(), from + remote as u64, len, raw)
                }
                (Source::Gpu(from, _), _) => {
                    driver.cuMemcpyDtoDAsync(to as u64, from + remote as u64, len, raw)
                }
            }?
        }
    }
    batch.finish()
}

/// Gives each of `pieces` the next offset in a packed copy of them, as its `remote` one.
pub(super) fn packed(pieces: impl Iterator<Item = Piece>) -> impl Iterator<Item = Piece> {
    pieces.scan(0, |end, piece| Some(Piece { remote: std::mem::replace(end, *end + piece.len), ..piece }))
}

impl Place {
    /// # Safety
    /// Until its region has been revoked, `size` initialised bytes lie at `start`, and the allocation that `gpu`
    /// names stays where it is. Any thread may read them, and write them if they are writable. Nothing else makes
    /// a reference to them, except to those that it has claimed.
    pub unsafe fn new(start: *mut u8, size: usize, is_writable: bool, gpu: Option<GpuPlace>) -> Self {
        Self { start, size, is_writable, gpu }
    }

    /// The first byte, unless it is on a GPU.
    pub fn host(&self) -> Option<*mut u8> {
        self.gpu.is_none().then_some(self.start)
    }

    pub(super) fn stream(&self) -> Option<&Stream> {
        self.gpu.as_ref().map(|gpu| &gpu.stream)
    }

    /// The segment that holds it, if it is shared memory.
    pub(super) fn segment(&self) -> Option<Arc<SharedRegion>> {
        SharedRegion::containing(self.host()?, self.size)
    }

    /// # Safety
    /// The region has not been revoked, and is not while the result is in use.
    pub(super) unsafe fn allocation(&self) -> Option<&DeviceMemory> {
        // SAFETY: `new` requires that it stays until then.
        self.gpu.as_ref()?.memory.map(|memory| unsafe { &*memory })
    }

    /// # Safety
    /// The registration is closed before the region's revocation ends.
    pub(super) unsafe fn register(
        &self,
        adapter: &Adapter,
        access: Access,
    ) -> std::result::Result<ForeignRegion, String> {
        // SAFETY: the memory stays until it is revoked, and transfers keep off what has been claimed.
        let registered = unsafe {
            match (self.host(), self.allocation()) {
                (Some(start), _) => {
                    ForeignRegion::of_host(adapter, (start, self.size), access, self.is_writable)
                }
                (None, Some(memory)) => ForeignRegion::of_gpu(adapter, memory, access),
                (None, None) => {
                    return Err("only GPU memory that Ignis has allocated can be registered".into());
                }
            }
        };
        registered.map_err(|error| error.to_string())
    }

    /// Copies each piece from its `remote` offset in `from`.
    ///
    /// # Safety
    /// The pieces lie inside both, and this transfer may write them.
    pub(super) unsafe fn fill(
        &self,
        from: Source<'_>,
        pieces: impl Iterator<Item = Piece>,
        is_streamed: bool,
    ) -> Result<()> {
        // SAFETY: the caller vouches for the pieces.
        unsafe { copy(from, (self.start, self.stream()), pieces, is_streamed) }
    }

    /// Appends the pieces, which have `bytes` in all, to `into`.
    ///
    /// # Safety
    /// The pieces lie inside this place, and this transfer may read them.
    pub(super) unsafe fn gather(
        &self,
        pieces: impl Iterator<Item = Piece>,
        bytes: usize,
        into: &mut Vec<u8>,
    ) -> Result<()> {
        into.reserve(bytes);
        let from = self.stream().map_or(Source::Host(self.start), |it| Source::Gpu(self.start as u64, it));
        let pieces = packed(pieces).map(|Piece { local, remote, len }| Piece::new(remote, local, len));
        // SAFETY: the pieces fill exactly the room that was reserved.
        unsafe {
            copy(from, (into.spare_capacity_mut().as_mut_ptr().cast(), None), pieces, false)?;
            into.set_len(into.len() + bytes);
        }
        Ok(())
    }

    /// The bytes of a range in host memory, for a link to copy.
    pub(super) fn slice(&self, range: Range<usize>) -> Option<*mut [u8]> {
        Some(std::ptr::slice_from_raw_parts_mut(self.host()?.wrapping_add(range.start), range.len()))
    }
}
