//! Memory that is allocated as bytes, seen as elements.

#![forbid(unsafe_code)]

use std::any::type_name;
use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use bytemuck::Pod;

use crate::model::call::invalid;
use crate::{DataMut, Failed, OwnedData};

/// Pinned or pooled memory as elements of `T`, so that a non-blocking call can own it and reduce it.
/// It dereferences to the elements.
///
/// ```
/// use ignis::memory::{PinnedPool, TypedMemory};
/// # let mut comm = ignis::Communicator::local(1)?.remove(0);
///
/// let pool = PinnedPool::new(64 << 20);
/// let mut bucket = TypedMemory::<f32, _>::new(pool.take(4 * 1000)?)?;
/// bucket.fill(1.0);
/// let bucket = comm.start_all_reduce(bucket, ignis::Op::Sum)?.wait()?;
/// assert_eq!(bucket[999], comm.size() as f32);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct TypedMemory<T, M> {
    memory: M,
    element: PhantomData<T>,
}

impl<T: Pod, M: OwnedData + DataMut + DerefMut<Target = [u8]>> TypedMemory<T, M> {
    /// Hands the memory back if it is not a whole number of elements, or is not aligned for them.
    pub fn new(memory: M) -> Result<Self, Failed<M>> {
        if bytemuck::try_cast_slice::<u8, T>(&memory).is_ok() {
            return Ok(Self { memory, element: PhantomData });
        }
        let (bytes, start, name) = (memory.len(), memory.as_ptr(), type_name::<T>());
        let (size, alignment) = (size_of::<T>(), align_of::<T>());
        let error = invalid(format!(
            "{bytes} bytes at {start:p} cannot be elements of {name}; give a multiple of {size} bytes, at an address \
             that is a multiple of {alignment}"
        ));
        Err(Failed { error, buffers: memory })
    }

    /// The memory that this was made from.
    pub fn into_inner(self) -> M {
        self.memory
    }
}

impl<T: Pod, M: Deref<Target = [u8]>> Deref for TypedMemory<T, M> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        bytemuck::cast_slice(&self.memory)
    }
}

impl<T: Pod, M: DerefMut<Target = [u8]>> DerefMut for TypedMemory<T, M> {
    fn deref_mut(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut self.memory)
    }
}

impl<T: Pod, M: Deref<Target = [u8]>> fmt::Debug for TypedMemory<T, M> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "TypedMemory<{}; {}>", type_name::<T>(), self.len())
    }
}
