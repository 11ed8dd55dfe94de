use std::fmt;
use std::ops::{Deref, DerefMut};

use ignis_os::registrable::Registrable;
use ignis_reduce::Element;

/// A vector whose large messages an RDMA card moves with no copy. It dereferences to a slice.
///
/// The first call that needs to registers it with a card, and it stays registered until it is dropped or
/// [taken back](Self::into_vec). Other transports treat it as any vector.
///
/// ```
/// let mut gradients = ignis_memory::RegisteredMemory::new(vec![0f32; 1 << 20]);
/// gradients[0] = 1.0;
/// assert_eq!(gradients.into_vec()[0], 1.0);
/// ```
pub struct RegisteredMemory<T: Element = u8> {
    /// This comes first, so that the elements are deregistered before they are freed.
    _registrable: Registrable,
    elements: Vec<T>,
}

impl<T: Element> RegisteredMemory<T> {
    /// Takes a vector, without copying it.
    pub fn new(mut elements: Vec<T>) -> Self {
        // SAFETY: nothing can resize the vector, and it outlives the listing.
        let _registrable =
            unsafe { Registrable::new(elements.as_mut_ptr().cast(), size_of_val(&elements[..])) };
        Self { _registrable, elements }
    }

    /// Deregisters the vector, and gives it back.
    pub fn into_vec(self) -> Vec<T> {
        self.elements
    }
}

impl<T: Element> Deref for RegisteredMemory<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.elements
    }
}

impl<T: Element> DerefMut for RegisteredMemory<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.elements
    }
}

impl<T: Element> fmt::Debug for RegisteredMemory<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "RegisteredMemory<{}; {}>", T::DATA_TYPE, self.len())
    }
}
