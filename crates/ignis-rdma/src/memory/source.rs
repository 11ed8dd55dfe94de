//! The kinds of memory that can be registered.

use ignis_memory::PinnedMemory;

/// Memory that a region can own: [`PinnedMemory`], [`RawMemory`], or a `Vec`, boxed slice or
/// `&'static mut` slice of any primitive number. Sizes and offsets are always in bytes.
pub trait Memory: sealed::Locate + Send + 'static {}

pub(super) mod sealed {
    /// # Safety
    /// The bytes are initialised, may hold any value, and are reached by nothing else for as long
    /// as `self` is neither moved nor used.
    pub unsafe trait Locate {
        fn locate(&mut self) -> (*mut u8, usize);
    }
}

macro_rules! slices {
    ($($number:ty)*) => { $(slices!(@ Vec<$number>, Box<[$number]>, &'static mut [$number]);)* };
    (@ $($owner:ty),*) => {$(
        impl Memory for $owner {}
        // SAFETY: the value has sole use of a slice of numbers, for which all bit patterns are valid.
        unsafe impl sealed::Locate for $owner {
            fn locate(&mut self) -> (*mut u8, usize) {
                let len = size_of_val(&self[..]);
                (self.as_mut_ptr().cast(), len)
            }
        }
    )*};
}

slices!(u8 i8 u16 i16 u32 i32 u64 i64 f32 f64);
slices!(@ PinnedMemory);

/// Host memory that something else owns, such as a C library or a mapped file.
#[derive(Debug)]
pub struct RawMemory {
    start: *mut u8,
    len: usize,
}

// SAFETY: `new` requires memory that any thread may use.
unsafe impl Send for RawMemory {}

impl RawMemory {
    /// Describes `len` bytes at `start`.
    ///
    /// # Safety
    /// The bytes are initialised, and any thread may read and write them. From registering them
    /// until [`deregister`](crate::MemoryRegion::deregister) hands this back, or the region and all
    /// its parts have been dropped, they stay so and are used only through the region.
    pub unsafe fn new(start: *mut u8, len: usize) -> Self {
        Self { start, len }
    }
}

impl Memory for RawMemory {}

// SAFETY: `new` requires initialised bytes that are used only through the region.
unsafe impl sealed::Locate for RawMemory {
    fn locate(&mut self) -> (*mut u8, usize) {
        (self.start, if self.start.is_null() { 0 } else { self.len })
    }
}
