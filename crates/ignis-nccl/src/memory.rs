//! `ncclMemAlloc` and buffer registration.

use std::collections::BTreeMap;
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use ignis::Result;
use ignis::cuda::{self, Allocation, Device};
use ignis::dynamic::lock;
use ignis::memory::SharedMemory;
use ignis::raw::DeviceMemory;
use ignis_os::fork::ForkSafe;
use ignis_os::registrable::Registrable;
use ignis_os::shared::SharedRegion;

use crate::comm::Comm;
use crate::status::invalid;

static ALLOCATIONS: ForkSafe<Mutex<BTreeMap<usize, Box<dyn Send>>>> =
    ForkSafe::new(Mutex::new(BTreeMap::new()));

pub fn allocate(bytes: usize) -> Result<*mut u8> {
    if bytes == 0 {
        return Ok(null_mut());
    }
    let (start, memory): (_, Box<dyn Send>) = if cuda::available() {
        let memory = allocate_on_gpu(bytes)?;
        (without_provenance_mut(memory.address() as usize), Box::new(memory))
    } else {
        let mut memory = SharedMemory::<u8>::new(bytes)?;
        (memory.as_mut_ptr(), Box::new(memory))
    };
    lock(&ALLOCATIONS).insert(start.addr(), memory);
    Ok(start)
}

/// Allocates the most shareable kind of memory that the current GPU has.
fn allocate_on_gpu(bytes: usize) -> Result<DeviceMemory> {
    let device = Device::current()?.map_or_else(|| Device::new(0), Ok)?;
    let allocation = match device.info()? {
        info if !info.shareable_handles => Allocation::Plain,
        info if info.rdma_capable => Allocation::RdmaCapable,
        _ => Allocation::Shareable,
    };
    Ok(DeviceMemory::new(device, bytes, allocation)?)
}

pub fn free(start: *mut u8) -> Result<()> {
    let memory = lock(&ALLOCATIONS).remove(&start.addr());
    if memory.is_none() && !start.is_null() {
        return Err(invalid(format!("{start:p} did not come from ncclMemAlloc, or has been freed")));
    }
    Ok(())
}

/// Lets calls on any communicator register the buffer with an RDMA card. They never look up a GPU's memory.
///
/// # Safety
/// The buffer stays allocated until it is deregistered or the communicator is destroyed.
pub unsafe fn register(comm: &Comm, buffer: *const u8, bytes: usize) -> Result<*mut u8> {
    static NEXT: AtomicUsize = AtomicUsize::new(1);
    if buffer.is_null() && bytes > 0 {
        return Err(invalid(format!("the buffer is a null pointer, but should hold {bytes} bytes")));
    }
    let handle = NEXT.fetch_add(1, Relaxed);
    // Programs often free what `ncclMemAlloc` gave before they deregister it, which must not leave a listing behind.
    let is_ours = !buffer.is_null()
        && bytes <= isize::MAX as usize
        && SharedRegion::containing(buffer, bytes).is_some();
    // SAFETY: the caller keeps the buffer until the communicator drops the listing.
    let registrable = (!is_ours).then(|| unsafe { Registrable::new(buffer, bytes) });
    lock(&comm.registrations).insert(handle, registrable);
    Ok(without_provenance_mut(handle))
}

pub fn deregister(comm: &Comm, handle: *mut u8) -> Result<()> {
    let removed = lock(&comm.registrations).remove(&handle.addr());
    if handle.is_null() || removed.is_some() {
        return Ok(());
    }
    Err(invalid("the handle is not registered with this communicator"))
}
