//! GPU memory that an adapter reads and writes with no help from the host.

use std::fmt;
use std::marker::PhantomData;
use std::ops::RangeBounds;
use std::sync::Arc;

use ignis_memory::cuda::{DeviceBuffer, Stream};
use ignis_reduce::Element;

use super::buffer::Part;
use super::region::RegionOwner;
use super::{Access, RemoteRegion, Span, resolve};
use crate::{Adapter, Refused, Result};

/// Registered GPU memory. It owns its buffer until [`deregister`](Self::deregister) hands it back.
///
/// The CPU cannot reach it, so whatever its access, its parts are [`Span`]s.
pub struct DeviceRegion<T: Element = u8> {
    owner: Arc<RegionOwner>,
    element: PhantomData<T>,
}

impl Adapter {
    /// Registers a buffer that was allocated as [`RdmaCapable`](ignis_memory::cuda::Allocation::RdmaCapable),
    /// once its queued uses have run. Only some cards can. A refusal says why, and hands the buffer back.
    #[allow(clippy::result_large_err, reason = "a refusal hands the buffer back")]
    pub fn register_device_memory<T: Element>(
        &self,
        buffer: DeviceBuffer<T>,
        access: Access,
    ) -> Result<DeviceRegion<T>, Refused<DeviceBuffer<T>>> {
        let locate = |buffer: &mut DeviceBuffer<T>| {
            (std::ptr::without_provenance_mut(buffer.device_ptr() as usize), buffer.memory().size())
        };
        let owner = RegionOwner::new(self, buffer, access, None, locate, |device, buffer, _, _| {
            // SAFETY: `RegionOwner` keeps the buffer until it is deregistered.
            let buffer = unsafe { &*buffer };
            buffer.memory().require_rdma_capable()?;
            buffer.synchronize()?;
            // SAFETY: `RegionOwner` frees the buffer only after deregistering it.
            unsafe { device.register_gpu(buffer.memory(), access) }
        })?;
        Ok(DeviceRegion { owner, element: PhantomData })
    }
}

impl<T: Element> DeviceRegion<T> {
    /// The size in bytes.
    pub fn size(&self) -> usize {
        self.owner.size
    }

    /// What a peer needs to reach this region. Fails if it has no remote rights, or is closed.
    pub fn remote(&self) -> Result<RemoteRegion> {
        self.owner.remote()
    }

    /// Names some of the region's bytes, to post. Spans may overlap.
    pub fn span(&self, range: impl RangeBounds<usize>) -> Result<Span> {
        Ok(Span(Part::new(&self.owner, resolve(range, self.size())?, 0)))
    }

    /// The buffer, to read. What the adapter has finished writing is visible to work queued from now on.
    pub fn buffer(&self) -> Result<&DeviceBuffer<T>> {
        // SAFETY: `owner` keeps this buffer alive, and only this region makes references to it.
        let buffer = unsafe { &*self.owner.memory::<DeviceBuffer<T>>() };
        buffer.memory().flush_rdma_writes()?;
        Ok(buffer)
    }

    /// Copies all of `source` to element `offset`, and blocks until the adapter can read it there.
    pub fn copy_from(&mut self, stream: &Stream, source: &DeviceBuffer<T>, offset: usize) -> Result<()> {
        // SAFETY: `owner` keeps the buffer alive, and only this region, borrowed exclusively, refers to it.
        let buffer = unsafe { &mut *self.owner.memory::<DeviceBuffer<T>>() };
        buffer.copy_from(stream, source, offset)?;
        Ok(buffer.synchronize()?)
    }

    /// Withdraws the token and hands the buffer back.
    ///
    /// Refused with [`InUse`](crate::ErrorKind::InUse) while a span of it exists, posted or not.
    pub fn deregister(mut self) -> Result<DeviceBuffer<T>, Refused<Self>> {
        let flushed = self.buffer().map(drop);
        flushed
            .and_then(|()| RegionOwner::take_back(&mut self.owner))
            .map_err(|error| Refused { error, value: self })
    }
}

impl<T: Element> fmt::Debug for DeviceRegion<T> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.owner.describe("DeviceRegion", f)
    }
}
