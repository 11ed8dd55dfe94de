//! Handles by which other processes map GPU memory.

use ignis_cuda::sys::CUipcMemHandle;
use ignis_os::Handle;
use ignis_reduce::Element;

use super::{Device, DeviceBuffer, DeviceMemory, ReadOnlyBuffer};
use crate::{Error, Result};

/// Exported VMM memory: a descriptor or a Win32 handle, with the sizes that an importer needs.
///
/// The memory lasts until every handle and mapping has gone, even if its exporter dies.
/// [`offer`](Self::offer) and [`fetch`](Self::fetch) pass it to another process.
#[derive(Debug)]
pub struct MemoryHandle {
    handle: Handle,
    allocated: usize,
    size: usize,
}

impl MemoryHandle {
    /// Adopts a handle that came some other way. `allocated` is the size that `cuMemCreate` was given,
    /// and `size` is how many of those bytes are in use.
    pub fn from_parts(handle: Handle, allocated: usize, size: usize) -> Result<Self> {
        if size > allocated {
            return Err(Error::OutOfBounds { offset: 0, count: size, size: allocated });
        }
        Ok(Self { handle, allocated, size })
    }

    /// The descriptor or Win32 handle.
    pub fn os_handle(&self) -> &Handle {
        &self.handle
    }

    /// The size of the allocation in bytes: a multiple of the GPU's granularity.
    pub fn allocated(&self) -> usize {
        self.allocated
    }

    /// The size of the exported buffer in bytes.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Maps the memory for `device`, which must be able to access the GPU that holds it.
    pub fn import<T: Element>(&self, device: Device) -> Result<DeviceBuffer<T>> {
        DeviceBuffer::from_memory(DeviceMemory::import(device, self, true)?)
    }

    /// As [`import`](Self::import), for reading only.
    pub fn import_read_only<T: Element>(&self, device: Device) -> Result<ReadOnlyBuffer<T>> {
        DeviceBuffer::from_memory(DeviceMemory::import(device, self, false)?).map(ReadOnlyBuffer)
    }
}

impl<T: Element> DeviceBuffer<T> {
    /// Exports a buffer that was allocated as shareable or RDMA-capable. It first waits for the buffer's
    /// queued uses, so that an importer sees their results.
    pub fn export(&self) -> Result<MemoryHandle> {
        self.synchronize()?;
        self.memory.export()
    }

    /// The legacy IPC handle of a plain buffer: 64 bytes that may travel any way. It waits as `export` does.
    pub fn ipc_handle(&self) -> Result<CUipcMemHandle> {
        self.synchronize()?;
        self.memory.ipc_handle()
    }

    /// Maps the first `len` elements of another process's block from `cuMemAlloc`.
    ///
    /// # Safety
    /// That process keeps the block, and stays alive, until the result is dropped.
    pub unsafe fn open_ipc(device: Device, handle: CUipcMemHandle, len: usize) -> Result<Self> {
        // SAFETY: the other process keeps its block until the result is dropped.
        Self::from_memory(unsafe {
            DeviceMemory::open_ipc(device, handle, len.saturating_mul(size_of::<T>()))?
        })
    }
}
