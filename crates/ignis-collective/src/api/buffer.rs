//! What calls accept as memory. All these traits are sealed.

#![forbid(unsafe_code)]

use std::ops::DerefMut;
use std::sync::Arc;

use bytemuck::Pod;
use ignis_memory::cuda::Pinned;
use ignis_memory::{PinnedMemory, PooledMemory, RegisteredMemory, SharedMemory};
use ignis_reduce::{DataType, Element, Plain};

use super::typed_memory::TypedMemory;
use crate::model::call::{Region, Regions};

pub(crate) mod sealed {
    use super::*;

    pub trait Memory {
        type Plain: Plain;

        fn plain_elements(&self) -> &[Self::Plain];

        #[inline]
        fn region(&self) -> Region {
            let elements = self.plain_elements();
            Region::new(elements.as_ptr().cast(), size_of_val(elements))
        }
    }

    pub trait MemoryMut: Memory {
        fn plain_elements_mut(&mut self) -> &mut [Self::Plain];

        #[inline]
        fn region_mut(&mut self) -> Region {
            let elements = self.plain_elements_mut();
            Region::new(elements.as_mut_ptr().cast(), size_of_val(elements))
        }
    }

    /// Generic programs can name this constant through a bound on `Buffer`.
    pub trait Numbers {
        const DATA_TYPE: DataType;
    }

    pub enum Borrowed {}
    pub enum Owned {}

    pub trait Sides<Holding> {
        type Plain: Plain;

        fn regions(&mut self) -> Regions;
    }

    pub trait Borrow: Sides<Borrowed> {
        /// A call in place has no input apart from its output.
        fn input_and_output(&mut self) -> (Option<&[Self::Plain]>, &mut [Self::Plain]);
    }
}

use sealed::{Borrow, Borrowed, Memory, MemoryMut, Numbers, Owned, Sides};

/// [`Plain`] elements that a call reads: a slice, an array, a `Vec`, a `Box`, an `Arc`, or pinned, pooled, shared or
/// registered memory. Their type is `Self::Plain`, so a generic function can ask for `Data<Plain = T>`.
pub trait Data: Memory {}

/// [`Data`] that a call may write.
pub trait DataMut: Data + MemoryMut {}

/// [`Data`] that a non-blocking call can own, because its elements stay put when it moves.
pub trait OwnedData: Data + Send + 'static {}

/// [`Data`] whose elements are integers or floats.
pub trait Buffer: Data<Plain = <Self as Buffer>::Element> + Numbers {
    /// The type of the elements.
    type Element: Element;
}

/// A [`Buffer`] that a call may write.
pub trait BufferMut: Buffer + DataMut {}

/// A [`Buffer`] that a non-blocking call can own, because its elements stay put when it moves.
pub trait OwnedBuffer: Buffer + OwnedData {}

/// The memory of a blocking collective: `&mut data` for in place, or `(&input, &mut output)`. Each is [`Data`].
pub trait Buffers: Borrow {}

/// The memory of a non-blocking collective: `data` for in place, or `(input, output)`. Each is [`OwnedData`].
pub trait OwnedBuffers: Sides<Owned> + Send + 'static {}

impl<D: Data<Plain: Element> + ?Sized> Numbers for D {
    const DATA_TYPE: DataType = D::Plain::DATA_TYPE;
}

macro_rules! data {
    ($([$($generics:tt)*] $data:ty => $element:ty, $($ability:ident)*;)*) => {$(
        impl<$($generics)*> Memory for $data {
            type Plain = $element;

            #[inline]
            fn plain_elements(&self) -> &[$element] {
                &self[..]
            }
        }

        impl<$($generics)*> Data for $data {}

        data!(@each [$($generics)*] $data => $element, $($ability)*);
    )*};
    (@each $generics:tt $data:ty => $element:ty, $($ability:ident)*) => {
        data!(@numbers $generics $data => $element);
        $(data!(@$ability $generics $data => $element);)*
    };
    (@numbers [$($generics:tt)*] $data:ty => $element:ty) => {
        impl<$($generics)*> Buffer for $data where $element: Element {
            type Element = $element;
        }
    };
    (@writable [$($generics:tt)*] $data:ty => $element:ty) => {
        impl<$($generics)*> MemoryMut for $data {
            #[inline]
            fn plain_elements_mut(&mut self) -> &mut [$element] {
                &mut self[..]
            }
        }

        impl<$($generics)*> DataMut for $data {}
        impl<$($generics)*> BufferMut for $data where $element: Element {}
    };
    (@owned [$($generics:tt)*] $data:ty => $element:ty) => {
        impl<$($generics)*> OwnedData for $data {}
        impl<$($generics)*> OwnedBuffer for $data where $element: Element {}
    };
    (@alone [$($generics:tt)*] $data:ty => $element:ty) => {
        impl<$($generics)*> Sides<Owned> for $data {
            type Plain = $element;

            fn regions(&mut self) -> Regions {
                Regions::InPlace(self.region_mut())
            }
        }

        impl<$($generics)*> OwnedBuffers for $data {}
    };
}

data! {
    [T: Plain] [T] => T, writable;
    [T: Plain] &[T] => T,;
    [T: Plain] &mut [T] => T, writable;
    [T: Plain, const N: usize] [T; N] => T, writable;
    [T: Plain] Vec<T> => T, writable owned alone;
    [T: Plain] Box<[T]> => T, writable owned alone;
    [T: Plain, const N: usize] Box<[T; N]> => T, writable owned alone;
    [T: Plain] Arc<[T]> => T, owned;
    [T: Plain] Arc<Vec<T>> => T, owned;
    [T: Element] SharedMemory<T> => T, writable owned alone;
    [T: Element] RegisteredMemory<T> => T, writable owned alone;
    [T: Element] Pinned<T> => T, writable owned alone;
    [] PinnedMemory => u8, writable owned alone;
    [] PooledMemory => u8, writable owned alone;
    [T: Pod + Send + Sync, M: OwnedData + DerefMut<Target = [u8]>] TypedMemory<T, M> => T, writable owned alone;
}

data!(@owned [T: Plain] &'static [T] => T);

impl<D: DataMut + ?Sized> Sides<Borrowed> for &mut D {
    type Plain = D::Plain;

    #[inline]
    fn regions(&mut self) -> Regions {
        Regions::InPlace(D::region_mut(self))
    }
}

impl<D: DataMut + ?Sized> Borrow for &mut D {
    fn input_and_output(&mut self) -> (Option<&[D::Plain]>, &mut [D::Plain]) {
        (None, D::plain_elements_mut(self))
    }
}

impl<D: DataMut + ?Sized> Buffers for &mut D {}

impl<I: Data + ?Sized, O: DataMut<Plain = I::Plain> + ?Sized> Sides<Borrowed> for (&I, &mut O) {
    type Plain = I::Plain;

    #[inline]
    fn regions(&mut self) -> Regions {
        Regions::Apart(I::region(self.0), O::region_mut(self.1))
    }
}

impl<I: Data + ?Sized, O: DataMut<Plain = I::Plain> + ?Sized> Borrow for (&I, &mut O) {
    fn input_and_output(&mut self) -> (Option<&[I::Plain]>, &mut [I::Plain]) {
        (Some(I::plain_elements(self.0)), O::plain_elements_mut(self.1))
    }
}

impl<I: Data + ?Sized, O: DataMut<Plain = I::Plain> + ?Sized> Buffers for (&I, &mut O) {}

impl<I: OwnedData, O: OwnedData + DataMut<Plain = I::Plain>> Sides<Owned> for (I, O) {
    type Plain = I::Plain;

    fn regions(&mut self) -> Regions {
        Regions::Apart(self.0.region(), self.1.region_mut())
    }
}

impl<I: OwnedData, O: OwnedData + DataMut<Plain = I::Plain>> OwnedBuffers for (I, O) {}
