use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::{fmt, slice};

use ignis_os::shared::SharedRegion;
use ignis_reduce::Element;

use crate::{Error, Result};

/// Host memory that the other ranks of a host can read where it lies, which saves collectives a copy.
///
/// It starts zeroed and page-aligned, and dereferences to a slice. Peers never write to it.
///
/// A forked child shares the memory instead of getting a copy, and may use it until it drops its own value. Only one
/// of the two processes may use it while either writes, or has registered it with an RDMA adapter.
pub struct SharedMemory<T: Element = u8> {
    region: Arc<SharedRegion>,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Element> SharedMemory<T> {
    /// Allocates `len` elements. Each allocation holds one descriptor or handle, so prefer few large ones.
    pub fn new(len: usize) -> Result<Self> {
        let bytes = len.saturating_mul(size_of::<T>());
        let region = SharedRegion::new(bytes).map_err(|source| Error::OutOfMemory { bytes, source })?;
        Ok(Self { region, len, element: PhantomData })
    }
}

impl<T: Element> Deref for SharedMemory<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the mapping holds `len` elements, any bits are an element, and peers only read.
        unsafe { slice::from_raw_parts(self.region.mapping().start().cast(), self.len) }
    }
}

impl<T: Element> DerefMut for SharedMemory<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: the mapping holds `len` elements and is borrowed exclusively. Peers read only during a
        // call.
        unsafe { slice::from_raw_parts_mut(self.region.mapping().start().cast(), self.len) }
    }
}

impl<T: Element> fmt::Debug for SharedMemory<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "SharedMemory<{}; {}>", T::DATA_TYPE, self.len)
    }
}
