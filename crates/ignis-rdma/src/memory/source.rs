//! The kinds of memory that can be registered.

use half::{bf16, f16};
use ignis_memory::cuda::Pinned;
use ignis_memory::{PinnedMemory, PooledMemory, SharedMemory};
use ignis_os::dma::UnforkedPages;
use ignis_reduce::Element;

use self::sealed::Backing;
use crate::{Error, Result};

/// Memory that a region can own: [`PinnedMemory`], [`PooledMemory`], [`SharedMemory`], [`Pinned`], [`RawMemory`],
/// or a `Vec`, boxed slice or `&'static mut` slice of any primitive number, `f16` or `bf16`. Sizes and offsets
/// are always in bytes.
pub trait Memory: sealed::Locate + Send + 'static {}

pub(super) mod sealed {
    /// The pages under some memory, which decide what a fork does to it.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub enum Backing {
        /// No child gets the pages.
        Unforked,
        /// A child gets the very same pages, so they are never copied.
        Shared,
        /// Nothing else lies in the pages.
        OwnPages,
        /// The first and last page may hold other values.
        Heap,
        /// The pages may hold other values, and may be huge.
        Unknown,
    }

    /// # Safety
    /// The bytes are initialised, may hold any value, and are reached by nothing else for as long
    /// as `self` is neither moved nor used.
    pub unsafe trait Locate {
        const BACKING: Backing;
        fn locate(&mut self) -> (*mut u8, usize);
    }
}

macro_rules! slices {
    ($($number:ty)*) => { $(slices!(@ Heap: for Vec<$number>, for Box<[$number]>, for &'static mut [$number]);)* };
    (@ $backing:ident: $($(<$element:ident>)? for $owner:ty),*) => {$(
        impl$(<$element: Element>)? Memory for $owner {}
        // SAFETY: the value has sole use of a slice of numbers, for which all bit patterns are valid.
        unsafe impl$(<$element: Element>)? sealed::Locate for $owner {
            const BACKING: Backing = Backing::$backing;

            fn locate(&mut self) -> (*mut u8, usize) {
                let len = size_of_val(&self[..]);
                (self.as_mut_ptr().cast(), len)
            }
        }
    )*};
}

slices!(u8 i8 u16 i16 u32 i32 u64 i64 f16 bf16 f32 f64);
slices!(@ Heap: <T> for Pinned<T>);
slices!(@ OwnPages: for PinnedMemory, for PooledMemory);
// Other ranks read it only while a collective borrows it, and a forked child's buffers of it are empty.
slices!(@ Shared: <T> for SharedMemory<T>);

/// Zeroed pages that a forked child does not get, and which are therefore safe to register on any kernel.
///
/// A child may drop its region and buffers, but must not read or write a buffer.
#[derive(Debug)]
pub struct UnforkedMemory {
    pages: UnforkedPages,
    len: usize,
}

impl UnforkedMemory {
    /// Maps `len` bytes, or says which limit forbids it.
    pub fn new(len: usize) -> Result<Self> {
        let refusal = |error| Error::os(error).context(format_args!("cannot allocate {len} bytes"));
        Ok(Self { pages: UnforkedPages::new(len).map_err(refusal)?, len })
    }
}

impl Memory for UnforkedMemory {}

// SAFETY: the pages are zeroed, and only this value knows their address.
unsafe impl sealed::Locate for UnforkedMemory {
    const BACKING: Backing = Backing::Unforked;

    fn locate(&mut self) -> (*mut u8, usize) {
        (self.pages.as_ptr().as_ptr(), self.len)
    }
}

/// Host memory that something else owns, such as a C library or a mapped file.
#[derive(Debug)]
pub struct RawMemory {
    start: *mut u8,
    len: usize,
}

// SAFETY: `new` requires memory that any thread may use.
unsafe impl Send for RawMemory {}
// SAFETY: a shared reference gives no way to the bytes.
unsafe impl Sync for RawMemory {}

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
    const BACKING: Backing = Backing::Unknown;

    fn locate(&mut self) -> (*mut u8, usize) {
        (self.start, if self.start.is_null() { 0 } else { self.len })
    }
}
