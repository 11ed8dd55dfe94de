//! Registrations of memory that a higher layer of Ignis keeps alive and guards.

use std::fmt;
use std::ops::RangeBounds;
use std::sync::Arc;

use ignis_memory::cuda::DeviceMemory;

use super::buffer::Part;
use super::region::RegionOwner;
use super::{Access, Backing, RemoteRegion, Span, resolve};
use crate::{Adapter, Result};

/// A registration that does not own its memory. Whatever its access, its parts are [`Span`]s.
pub struct ForeignRegion(Arc<RegionOwner>);

impl ForeignRegion {
    /// Registers host memory. Unless it `is_writable`, the adapter only reads it, so its pages may be read-only.
    ///
    /// # Safety
    /// The memory stays valid until [`close`](Self::close) has succeeded, or the region and all its spans have been
    /// dropped. No reference to any bytes exists that a request or a peer could conflict with.
    pub unsafe fn of_host(
        adapter: &Adapter,
        (start, len): (*mut u8, usize),
        access: Access,
        is_writable: bool,
    ) -> Result<Self> {
        let flags = if is_writable { access } else { access | Access::NO_LOCAL_WRITE };
        let (backing, locate) = (Some(Backing::Unknown), |_: &mut ()| (start, len));
        // SAFETY: the caller keeps the memory valid until it is deregistered.
        let owner = RegionOwner::new(adapter, (), access, backing, locate, |device, _, _, _| unsafe {
            device.register(start, len, flags)
        });
        owner.map(Self).map_err(|refused| refused.error)
    }

    /// Registers GPU memory that was allocated as RDMA-capable.
    ///
    /// # Safety
    /// As for [`of_host`](Self::of_host).
    pub unsafe fn of_gpu(adapter: &Adapter, memory: &DeviceMemory, access: Access) -> Result<Self> {
        let locate =
            |_: &mut ()| (std::ptr::without_provenance_mut(memory.address() as usize), memory.size());
        let owner = RegionOwner::new(adapter, (), access, None, locate, |device, _, _, _| {
            memory.require_rdma_capable()?;
            // SAFETY: the caller keeps the memory allocated until it is deregistered.
            unsafe { device.register_gpu(memory, access) }
        });
        owner.map(Self).map_err(|refused| refused.error)
    }

    /// Names some of the region's bytes, to post. Spans may overlap.
    pub fn span(&self, range: impl RangeBounds<usize>) -> Result<Span> {
        Ok(Span(Part::new(&self.0, resolve(range, self.0.size)?, 0)))
    }

    /// What a peer needs to reach this region. Fails if it has no remote rights, or is closed.
    pub fn remote(&self) -> Result<RemoteRegion> {
        self.0.remote()
    }

    /// Deregisters the memory. No request that names it may be outstanding. After a failure it must be leaked.
    pub fn close(&self) -> Result<()> {
        self.0.deregister()
    }
}

impl fmt::Debug for ForeignRegion {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.describe("ForeignRegion", f)
    }
}
