//! The Rust types that calls can move, and how each is told from the others.

use std::any::{TypeId, type_name};
use std::fmt;
use std::marker::PhantomData;

use bytemuck::{CheckedBitPattern, NoUninit, Pod, Zeroable};
use half::{bf16, f16};
use num_complex::Complex;

use crate::{DataType, Element};

mod sealed {
    pub trait Sealed {}

    /// A type and its bits. This admits `bool` beside every `Pod`, which two blanket implementations could not.
    pub trait HasBits {}

    impl<T> HasBits for (T, T) {}
    impl HasBits for (bool, u8) {}
}

/// A type that calls on host memory can move: `bool`, or any [`bytemuck::Pod`]. This trait is sealed.
///
/// | Type | Operators |
/// |---|---|
/// | An [`Element`] | All that [`Op::supports`](crate::Op::supports) allows |
/// | `bool` | `And` or `Min`, `Or` or `Max`, and `Xor` |
/// | `Complex<f32>` and `Complex<f64>` | `Sum`, `Product` and `Avg` |
/// | [`Located`] | `Min` and `Max` |
/// | Any other | Only your own |
///
/// Ranks compare any other type by its size and its name, without the modules.
///
/// No other type with invalid bit patterns is plain, since a peer could send those:
///
/// ```compile_fail,E0277
/// fn moves<T: ignis_reduce::Plain>() {}
/// moves::<char>();
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not plain data, so a call cannot move it",
    note = "give a struct `#[repr(C)]` and `#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]`"
)]
pub trait Plain: sealed::Sealed + Copy + Send + Sync + 'static {}

impl<T: NoUninit + CheckedBitPattern + Send + Sync> sealed::Sealed for T where (T, T::Bits): sealed::HasBits {}

#[diagnostic::do_not_recommend]
impl<T: NoUninit + CheckedBitPattern + Send + Sync> Plain for T where (T, T::Bits): sealed::HasBits {}

/// The value whose bytes are all 0.
#[inline]
pub fn zeroed<T: Plain>() -> T {
    // SAFETY: `T` is `bool`, or else it is its own `Bits`, for which every bit pattern is valid.
    unsafe { std::mem::zeroed() }
}

/// What a [`Plain`] type is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Kind {
    Number(DataType),
    Bool,
    Complex(DataType),
    Located(DataType),
    /// Any other type, with its full name.
    Other(&'static str),
}

impl Kind {
    /// An optimised build works this out as it compiles.
    #[inline(always)]
    pub fn of<T: Plain>() -> Self {
        let id = TypeId::of::<T>();
        macro_rules! find {
            ($($rust:ty => $kind:expr),*) => {$(
                if size_of::<T>() == size_of::<$rust>() && id == TypeId::of::<$rust>() {
                    return $kind;
                }
            )*};
        }
        macro_rules! numbers {
            ($($rust:ty),*) => {
                find!($($rust => Self::Number(<$rust>::DATA_TYPE)),*);
                find!($(Located<$rust> => Self::Located(<$rust>::DATA_TYPE)),*);
            };
        }
        numbers!(f32, f64, i8, u8, i16, u16, i32, u32, i64, u64, isize, usize, f16, bf16);
        find!(bool => Self::Bool, Complex<f32> => Self::Complex(DataType::F32), Complex<f64> => Self::Complex(DataType::F64));
        Self::Other(type_name::<T>())
    }
}

/// A number and where it was found, such as a rank or an index. `Min` and `Max` keep the winner's location.
///
/// Of equal numbers, the one with the lowest location wins. As for bare numbers, NaN wins and -0 is below +0.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Located<T: Element> {
    /// The number is in the first bytes. A field of type `T` would leave padding, which cannot be sent.
    value: u64,
    location: u64,
    number: PhantomData<T>,
}

// SAFETY: it is two integers.
unsafe impl<T: Element> Zeroable for Located<T> {}
// SAFETY: it is two integers with no padding, and any bits of the first are a `T`.
unsafe impl<T: Element> Pod for Located<T> {}

impl<T: Element> Located<T> {
    /// Pairs a number with its location.
    #[inline]
    pub fn new(value: T, location: usize) -> Self {
        let mut this = Self { value: 0, location: location as u64, number: PhantomData };
        // SAFETY: an element has no padding, and is no larger and no more aligned than a `u64`.
        unsafe { (&raw mut this.value).cast::<T>().write(value) };
        this
    }

    /// The number.
    #[inline]
    pub fn value(self) -> T {
        // SAFETY: any bits are an element, which is no larger and no more aligned than a `u64`.
        unsafe { (&raw const self.value).cast::<T>().read() }
    }

    /// Where it was found.
    #[inline]
    pub fn location(self) -> usize {
        self.location as usize
    }
}

impl<T: Element + PartialEq> PartialEq for Located<T> {
    fn eq(&self, other: &Self) -> bool {
        (self.value(), self.location) == (other.value(), other.location)
    }
}

impl<T: Element + Eq> Eq for Located<T> {}

impl<T: Element + fmt::Debug> fmt::Debug for Located<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Located")
            .field("value", &self.value())
            .field("location", &self.location)
            .finish()
    }
}
