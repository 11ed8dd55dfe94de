//! The kinds of memory that an agent can register. All these traits are sealed.

use std::sync::Arc;

use ignis_memory::cuda::{DeviceBuffer, DeviceMemory, Pinned, locate};
use ignis_memory::{PinnedMemory, PooledMemory, RegisteredMemory, SharedMemory};
use ignis_reduce::Element;

use crate::Result;
use crate::model::call::invalid;
use crate::transfer::place::{GpuPlace, Place};

pub trait Sealed {
    /// # Safety
    /// `self` is neither moved nor used until the place's region has been revoked, except through claims.
    unsafe fn place(&mut self) -> Result<Place>;
}

/// Memory that a region can own: any [`HostMemory`], a [`DeviceBuffer`], or [`RawMemory`].
pub trait Memory: Sealed + Send + 'static {}

/// A `Vec`, a boxed or static slice, an `Arc<[T]>`, or pinned, pooled, registered or shared memory. An `Arc` or a `&[T]`
/// is read-only.
pub trait HostMemory: Memory {
    /// The type of the elements.
    type Element: Element;
}

/// [`HostMemory`] that can be written.
pub trait HostMemoryMut: HostMemory {}

macro_rules! host_memory {
    ($([$($generics:tt)*] $memory:ty => $element:ty, $start:ident $(, $writable:ident)?;)*) => {$(
        impl<$($generics)*> Sealed for $memory {
            unsafe fn place(&mut self) -> Result<Place> {
                let (size, start) = (size_of_val::<[$element]>(&self[..]), self[..].$start());
                // SAFETY: the elements are numbers, which `self` owns or which nobody may write. The caller leaves
                // `self` alone.
                Ok(unsafe { Place::new(start as *mut u8, size, stringify!($($writable)?) != "", None) })
            }
        }

        impl<$($generics)*> Memory for $memory {}

        impl<$($generics)*> HostMemory for $memory {
            type Element = $element;
        }

        host_memory!(@[$($generics)*] $memory $(, $writable)?);
    )*};
    (@[$($generics:tt)*] $memory:ty, $writable:ident) => { impl<$($generics)*> $writable for $memory {} };
    (@$generics:tt $memory:ty) => {};
}

host_memory! {
    [T: Element] Vec<T> => T, as_mut_ptr, HostMemoryMut;
    [T: Element] Box<[T]> => T, as_mut_ptr, HostMemoryMut;
    [T: Element] &'static mut [T] => T, as_mut_ptr, HostMemoryMut;
    [T: Element] SharedMemory<T> => T, as_mut_ptr, HostMemoryMut;
    [T: Element] RegisteredMemory<T> => T, as_mut_ptr, HostMemoryMut;
    [T: Element] Pinned<T> => T, as_mut_ptr, HostMemoryMut;
    [] PinnedMemory => u8, as_mut_ptr, HostMemoryMut;
    [] PooledMemory => u8, as_mut_ptr, HostMemoryMut;
    [T: Element] Arc<[T]> => T, as_ptr;
    [T: Element] &'static [T] => T, as_ptr;
}

impl<T: Element> Memory for DeviceBuffer<T> {}

impl<T: Element> Sealed for DeviceBuffer<T> {
    unsafe fn place(&mut self) -> Result<Place> {
        self.synchronize()?;
        // SAFETY: the buffer owns the allocation, and the caller leaves the buffer alone.
        unsafe { RawMemory::of_allocation(self.memory()).place() }
    }
}

/// Host or GPU memory that something else owns, such as a tensor library or a mapped file.
#[derive(Debug)]
pub struct RawMemory {
    start: *mut u8,
    size: usize,
    is_writable: bool,
    is_on_gpu: bool,
    allocation: Option<*const DeviceMemory>,
}

// SAFETY: the constructors require memory that any thread may use.
unsafe impl Send for RawMemory {}
// SAFETY: a shared reference gives no access to the memory.
unsafe impl Sync for RawMemory {}

impl RawMemory {
    /// Describes `size` bytes of host memory at `start`.
    ///
    /// # Safety
    /// The bytes are initialised, and any thread may read and write them. They stay so from registering them until
    /// their region has been revoked or dropped, and meanwhile no reference to them conflicts with a transfer.
    pub unsafe fn new(start: *mut u8, size: usize) -> Self {
        Self { start, size, is_writable: true, is_on_gpu: false, allocation: None }
    }

    /// Describes `size` bytes of GPU memory at `address`, in a GPU's primary context.
    ///
    /// # Safety
    /// As for [`new`](Self::new). Transfers do not wait for work that is queued on a stream.
    pub unsafe fn on_gpu(address: u64, size: usize) -> Self {
        let start = std::ptr::without_provenance_mut(address as usize);
        Self { start, size, is_writable: true, is_on_gpu: true, allocation: None }
    }

    /// As `on_gpu`, for memory that Ignis can share.
    ///
    /// # Safety
    /// As for `on_gpu`, and `memory` itself stays where it is for as long.
    #[doc(hidden)]
    pub unsafe fn of_allocation(memory: &DeviceMemory) -> Self {
        // SAFETY: the caller vouches for the memory.
        Self { allocation: Some(memory), ..unsafe { Self::on_gpu(memory.address(), memory.size()) } }
    }

    /// Says that the bytes can only be read. They then need not be writable.
    #[must_use]
    pub fn read_only(self) -> Self {
        Self { is_writable: false, ..self }
    }
}

impl Memory for RawMemory {}

impl Sealed for RawMemory {
    unsafe fn place(&mut self) -> Result<Place> {
        // SAFETY: the constructor requires that the allocation stays where it is.
        let allocation = self.allocation.map(|memory| unsafe { &*memory });
        let gpu = match allocation.map(DeviceMemory::device) {
            _ if !self.is_on_gpu || self.size == 0 && allocation.is_none() => None,
            known => {
                let device = known.or_else(|| locate(self.start.addr() as u64).map(|located| located.device));
                let device =
                    device.ok_or_else(|| invalid(format!("no GPU has memory at {:p}", self.start)))?;
                Some(GpuPlace::new(device, allocation)?)
            }
        };
        // SAFETY: the constructor's requirements are those of a place.
        Ok(unsafe { Place::new(self.start, self.size, self.is_writable, gpu) })
    }
}
