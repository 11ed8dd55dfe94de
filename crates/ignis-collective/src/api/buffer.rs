//! What calls accept as memory. All these traits are sealed.

#![forbid(unsafe_code)]

use std::sync::Arc;

use ignis_memory::{PinnedMemory, RegisteredMemory, SharedMemory};
use ignis_reduce::{DataType, Element};

use crate::model::call::{Region, Regions};

pub(crate) mod sealed {
    use super::*;

    pub trait Memory {
        const DATA_TYPE: DataType;
        fn region(&self) -> Region;
    }

    pub trait MemoryMut: Memory {
        fn region_mut(&mut self) -> Region;
    }

    pub enum Borrowed {}
    pub enum Owned {}

    pub trait Sides<Holding> {
        const DATA_TYPE: DataType;
        fn regions(&mut self) -> Regions;
    }
}

use sealed::{Borrowed, Memory, MemoryMut, Owned, Sides};

/// Elements that a call reads: a slice, an array, a `Vec`, a `Box`, an `Arc`, or pinned, shared or registered memory.
pub trait Buffer: Memory {
    /// The type of the elements.
    type Element: Element;
}

/// A [`Buffer`] that a call may write.
pub trait BufferMut: Buffer + MemoryMut {}

/// A [`Buffer`] that a non-blocking call can own, because its elements stay put when it moves.
pub trait OwnedBuffer: Buffer + Send + 'static {}

/// The memory of a blocking collective: `&mut buffer` for in place, or `(&input, &mut output)`.
pub trait Buffers: Sides<Borrowed> {}

/// The memory of a non-blocking collective: `buffer` for in place, or `(input, output)`.
pub trait OwnedBuffers: Sides<Owned> + Send + 'static {}

macro_rules! buffers {
    ($([$($generics:tt)*] $buffer:ty => $element:ty, $($ability:ident)*;)*) => {$(
        impl<$($generics)*> Memory for $buffer {
            const DATA_TYPE: DataType = <$element>::DATA_TYPE;

            #[inline]
            fn region(&self) -> Region {
                let elements: &[$element] = &self[..];
                Region::new(elements.as_ptr().cast(), size_of_val(elements))
            }
        }

        impl<$($generics)*> Buffer for $buffer {
            type Element = $element;
        }

        buffers!(@each [$($generics)*] $buffer => $element, $($ability)*);
    )*};
    (@each $generics:tt $buffer:ty => $element:ty, $($ability:ident)*) => {
        $(buffers!(@$ability $generics $buffer => $element);)*
    };
    (@writable [$($generics:tt)*] $buffer:ty => $element:ty) => {
        impl<$($generics)*> MemoryMut for $buffer {
            #[inline]
            fn region_mut(&mut self) -> Region {
                let elements: &mut [$element] = &mut self[..];
                Region::new(elements.as_mut_ptr().cast(), size_of_val(elements))
            }
        }

        impl<$($generics)*> BufferMut for $buffer {}
    };
    (@owned [$($generics:tt)*] $buffer:ty => $element:ty) => {
        impl<$($generics)*> OwnedBuffer for $buffer {}
    };
    (@alone [$($generics:tt)*] $buffer:ty => $element:ty) => {
        impl<$($generics)*> Sides<Owned> for $buffer {
            const DATA_TYPE: DataType = <$element>::DATA_TYPE;

            fn regions(&mut self) -> Regions {
                Regions::InPlace(self.region_mut())
            }
        }

        impl<$($generics)*> OwnedBuffers for $buffer {}
    };
}

buffers! {
    [T: Element] [T] => T, writable;
    [T: Element] &[T] => T,;
    [T: Element] &mut [T] => T, writable;
    [T: Element, const N: usize] [T; N] => T, writable;
    [T: Element] Vec<T> => T, writable owned alone;
    [T: Element] Box<[T]> => T, writable;
    [T: Element] Arc<[T]> => T, owned;
    [T: Element] SharedMemory<T> => T, writable owned alone;
    [T: Element] RegisteredMemory<T> => T, writable owned alone;
    [] PinnedMemory => u8, writable owned alone;
}

impl<B: BufferMut + ?Sized> Sides<Borrowed> for &mut B {
    const DATA_TYPE: DataType = B::DATA_TYPE;

    #[inline]
    fn regions(&mut self) -> Regions {
        Regions::InPlace(B::region_mut(self))
    }
}

impl<B: BufferMut + ?Sized> Buffers for &mut B {}

impl<I: Buffer + ?Sized, O: BufferMut<Element = I::Element> + ?Sized> Sides<Borrowed> for (&I, &mut O) {
    const DATA_TYPE: DataType = I::DATA_TYPE;

    #[inline]
    fn regions(&mut self) -> Regions {
        Regions::Apart(I::region(self.0), O::region_mut(self.1))
    }
}

impl<I: Buffer + ?Sized, O: BufferMut<Element = I::Element> + ?Sized> Buffers for (&I, &mut O) {}

impl<I: OwnedBuffer, O: OwnedBuffer + BufferMut<Element = I::Element>> Sides<Owned> for (I, O) {
    const DATA_TYPE: DataType = I::DATA_TYPE;

    fn regions(&mut self) -> Regions {
        Regions::Apart(self.0.region(), self.1.region_mut())
    }
}

impl<I: OwnedBuffer, O: OwnedBuffer + BufferMut<Element = I::Element>> OwnedBuffers for (I, O) {}
