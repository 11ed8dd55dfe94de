//! The host side of NCCL's device API, with which a program's own kernels reach other ranks' memory.
//!
//! Ignis has no such API, and answers as NCCL does on a machine that cannot support it. No rank can load from
//! or store to another's memory, so each is alone in its load/store team, and every window is null.

use std::ffi::{c_int, c_uint, c_void};
use std::mem::offset_of;
use std::ptr::null_mut;

use ignis::Result;

use crate::abi::{self, give};
use crate::comm::Comm;
use crate::handle::Handle;
use crate::status::{invalid, misuse};

/// `ncclWindow_t`.
pub type Window = *mut c_void;

/// `ncclTeam_t`: ranks that are evenly spaced, and this one's place among them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Team {
    pub size: c_int,
    pub rank: c_int,
    pub stride: c_int,
}

impl Team {
    pub const ALONE: Self = Self { size: 1, rank: 0, stride: 1 };

    pub fn world(comm: Handle) -> Result<Self> {
        let comm = comm.get()?;
        let host = comm.communicator()?.host();
        Ok(Self { size: host.size() as c_int, rank: host.rank() as c_int, stride: 1 })
    }

    /// The number in this team of the rank that is `rank` in `other`. This team's stride is 1.
    pub fn rank_of(self, other: Self, rank: c_int) -> c_int {
        rank.wrapping_sub(other.rank).wrapping_mul(other.stride).wrapping_add(self.rank)
    }
}

/// The start of `ncclCommProperties_t`, which has grown from release to release. Zero in any later field
/// means that a feature is missing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Properties {
    pub size: usize,
    pub magic: c_uint,
    pub version: c_uint,
    pub rank: c_int,
    pub ranks: c_int,
    pub device: c_int,
    pub nvml_device: c_int,
    pub device_api_features: [u32; 2],
    pub load_store_teams: c_int,
    pub one_sided_features: [u32; 3],
    pub hash: u64,
}

/// # Safety
/// `place` is null, or valid for reads and writes of as many bytes as its `size` says, and of 16 at least.
pub unsafe fn query_properties(comm: &Comm, place: *mut Properties) -> Result<()> {
    const HEADER: usize = offset_of!(Properties, rank);
    if place.is_null() {
        return Err(invalid("the pointer for the properties is null"));
    }
    // SAFETY: the structure of every release begins with these fields.
    let (size, magic) = unsafe { ((*place).size, (*place).magic) };
    if magic != abi::CONFIG_MAGIC || size < HEADER {
        return Err(misuse(
            "the properties are not initialised; assign NCCL_COMM_PROPERTIES_INITIALIZER to them",
        ));
    }
    let communicator = comm.communicator()?;
    let ranks = communicator.host().size() as c_int;
    let known = Properties {
        rank: communicator.host().rank() as c_int,
        ranks,
        device: comm.device().map_or(-1, |device| device.ordinal() as c_int),
        nvml_device: -1,
        load_store_teams: ranks,
        hash: communicator.id(),
        ..Properties::default()
    };
    // SAFETY: both writes stay within the caller's `size` bytes, and `known` has no padding.
    unsafe {
        let (from, into) = ((&raw const known).cast::<u8>().add(HEADER), place.cast::<u8>().add(HEADER));
        into.write_bytes(0, size - HEADER);
        into.copy_from_nonoverlapping(from, size.min(size_of::<Properties>()) - HEADER);
    }
    Ok(())
}

/// # Safety
/// `window` is null, or valid for a write.
pub unsafe fn register_window(buffer: *const u8, bytes: usize, window: *mut Window) -> Result<()> {
    // SAFETY: `window` is null or writable.
    unsafe { give("window", window, || Ok(null_mut())) }?;
    if buffer.is_null() || bytes == 0 {
        return Err(invalid(format!("a window needs a buffer, but was given {bytes} bytes at {buffer:p}")));
    }
    Ok(())
}

pub fn deregister_window(window: Window) -> Result<()> {
    if window.is_null() {
        Ok(())
    } else {
        Err(invalid("the window is not registered with this communicator"))
    }
}

/// The number of 8-byte slots that `count` elements take in NCCL's low-latency all-to-all.
pub fn slots(count: c_int, element_bytes: c_int) -> c_int {
    count.wrapping_mul(element_bytes.wrapping_add(7) / 8)
}
