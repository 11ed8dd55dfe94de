//! GPU memory: devices, streams, buffers, and sharing them between processes.
//!
//! The driver is loaded on first use. Without one, [`available`] is false and every call gives the reason.
//! Everything works in each device's primary context, the one that the CUDA runtime and PyTorch use, and
//! leaves the calling thread's current context as it was.
//!
//! ```
//! use ignis_memory::cuda::{self, Device, DeviceBuffer, Stream};
//!
//! if cuda::available() {
//!     let stream = Stream::new(Device::new(0)?)?;
//!     let buffer = DeviceBuffer::from_slice(&stream, &[1.0f32, 2.0])?;
//!     assert_eq!(buffer.to_vec(&stream)?, [1.0, 2.0]);
//! }
//! # Ok::<(), ignis_memory::Error>(())
//! ```

mod buffer;
mod capture;
mod copy;
mod device;
mod event;
mod host;
mod launch;
mod memory;
mod offer;
mod share;
mod stream;
mod usage;
mod vmm;

pub use buffer::{Allocation, DeviceBuffer, ReadOnlyBuffer};
pub use copy::{Copying, PinnedBuffer, Refused};
pub use device::{Device, DeviceInfo};
pub use event::Event;
pub use host::Pinned;
pub use ignis_cuda::{DRIVER_LIBRARY, DriverError};
pub use offer::Offer;
pub use share::MemoryHandle;
pub use stream::Stream;
pub use vmm::{device_location, device_rw_access, pinned_device_prop};
#[doc(hidden)]
pub use {
    capture::Capture,
    device::{Located, describe, locate},
    host::{HostBlock, Registration},
    launch::Word,
    memory::DeviceMemory,
    usage::is_unused,
};

/// The driver's structures and constants for sharing memory, under their names in `cuda.h`.
pub mod sys {
    pub use ignis_cuda::sys::{
        CU_MEM_ACCESS_FLAGS_PROT_NONE, CU_MEM_ACCESS_FLAGS_PROT_READ, CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
        CU_MEM_ALLOC_GRANULARITY_MINIMUM, CU_MEM_ALLOCATION_TYPE_INVALID, CU_MEM_ALLOCATION_TYPE_PINNED,
        CU_MEM_HANDLE_TYPE_FABRIC, CU_MEM_HANDLE_TYPE_NONE, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
        CU_MEM_HANDLE_TYPE_WIN32, CU_MEM_HANDLE_TYPE_WIN32_KMT, CU_MEM_LOCATION_TYPE_DEVICE,
        CU_MEM_LOCATION_TYPE_HOST, CU_MEM_LOCATION_TYPE_INVALID, CUipcEventHandle, CUipcMemHandle,
        CUmemAccessDesc, CUmemAllocationFlags, CUmemAllocationProp, CUmemGenericAllocationHandle,
        CUmemLocation,
    };
}

use ignis_cuda::Driver;

use crate::{Error, Result};

/// Whether there is a working driver with at least one GPU.
#[inline]
pub fn available() -> bool {
    ignis_cuda::driver().is_ok()
}

/// Why CUDA is not [`available`], if it is not.
pub fn load_error() -> Option<String> {
    ignis_cuda::driver().err().map(ToString::to_string)
}

/// The newest CUDA version that the driver supports, as major and minor.
pub fn driver_version() -> Result<(u32, u32)> {
    let mut version = 0;
    // SAFETY: the call writes only `version`.
    unsafe { driver()?.cuDriverGetVersion(&mut version)? };
    Ok((version as u32 / 1000, version as u32 % 1000 / 10))
}

fn driver() -> Result<&'static Driver> {
    ignis_cuda::driver().map_err(|reason| Error::NoCuda { reason: reason.to_string() })
}

/// Runs a release in `device`'s context. A failure leaks the object, which is all that a `Drop` can do.
fn release(device: Device, call: impl FnOnce(&Driver) -> Result<(), DriverError>) {
    match device.enter().and_then(|driver| Ok(call(&driver)?)) {
        Ok(()) | Err(Error::Forked) => {}
        Err(error) => crate::log(|| tracing::debug!("cannot release a CUDA object: {error}")),
    }
}
