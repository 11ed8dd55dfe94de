//! Memory that the engine allocates for a message, and that a receive may then hand to its caller.

use std::alloc::{self, Layout};
use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::{io, slice};

use super::booleans::Booleans;
use crate::model::call::Region;
use crate::model::element::ElementType;
use crate::{Plain, Received};

/// Bytes that are not initialised until the engine has read the message into them.
#[derive(Debug)]
pub(super) struct Allocation {
    start: NonNull<u8>,
    layout: Layout,
}

// SAFETY: it owns its bytes, as a `Box<[u8]>` does.
unsafe impl Send for Allocation {}

impl Allocation {
    pub const EMPTY: Self = Self { start: NonNull::dangling(), layout: Layout::new::<()>() };

    pub fn new(bytes: usize, alignment: usize) -> io::Result<Self> {
        if bytes == 0 {
            return Ok(Self::EMPTY);
        }
        let layout = Layout::from_size_align(bytes, alignment).map_err(|_| io::ErrorKind::OutOfMemory)?;
        // SAFETY: the layout's size is not zero.
        let start = NonNull::new(unsafe { alloc::alloc(layout) }).ok_or(io::ErrorKind::OutOfMemory)?;
        Ok(Self { start, layout })
    }

    pub fn start(&self) -> *mut u8 {
        self.start.as_ptr()
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if self.layout.size() > 0 {
            // SAFETY: `new` allocated it with this layout.
            unsafe { alloc::dealloc(self.start(), self.layout) };
        }
    }
}

/// A whole message, in the memory that was allocated for it.
#[derive(Debug)]
pub struct Payload {
    pub(super) memory: Allocation,
    pub(super) received: Received,
    pub(super) element: ElementType,
    /// Its place among the messages that have arrived, which it gets again if it is put back.
    pub(super) serial: u64,
}

impl Payload {
    /// A copy of a message that went into its receive's own buffer.
    pub(super) fn copy_of(
        bytes: &[u8],
        received: Received,
        element: ElementType,
        serial: u64,
    ) -> io::Result<Self> {
        let memory = Allocation::new(bytes.len(), 1)?;
        // SAFETY: the new memory has room for the bytes, and nothing else refers to it.
        unsafe { memory.start().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        Ok(Self { memory, received, element, serial })
    }

    /// The message's bytes.
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the engine makes a `Payload` only once it has written every byte.
        unsafe { slice::from_raw_parts(self.memory.start(), self.memory.layout.size()) }
    }

    /// The message's elements. They are copied only if the memory lacks their alignment.
    ///
    /// # Safety
    /// The bytes are a whole number of `T`s.
    pub unsafe fn into_vec<T: Plain>(self) -> Vec<T> {
        let (start, layout) = (self.memory.start(), self.memory.layout);
        if ElementType::of::<T>().is_rust_bool() {
            // SAFETY: the payload owns these bytes, and the engine has written them all.
            unsafe { Booleans::new(Region::new(start, layout.size())) }.repair();
        }
        let count = layout.size().checked_div(size_of::<T>()).unwrap_or(0);
        if count > 0 && layout.align() == align_of::<T>() {
            let _ = ManuallyDrop::new(self.memory);
            // SAFETY: the global allocator gave this memory the layout of `count` `T`s, and nothing else frees it.
            return unsafe { Vec::from_raw_parts(start.cast(), count, count) };
        }
        let mut elements = Vec::<T>::with_capacity(count);
        // SAFETY: both have room for `count` `T`s, which are valid once they have been copied.
        unsafe {
            start.copy_to_nonoverlapping(elements.as_mut_ptr().cast(), count * size_of::<T>());
            elements.set_len(count);
        }
        elements
    }
}
