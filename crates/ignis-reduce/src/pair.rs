//! Reductions whose elements have two parts that cannot be reduced separately.

use half::{bf16, f16};

use crate::arithmetic::{Combine, Max, Min, Number, Product};
use crate::instructions::Instructions;
use crate::storage::{Stored, canonical_f32, canonical_f64, each};
use crate::{DataType, Kernel, Op};

/// What the two parts of an element are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pair {
    /// A real and an imaginary part. Only their product needs this, since a sum is that of each part.
    Complex,
    /// A value at the start of 8 bytes, and then its location as a `u64`.
    Located,
}

impl Pair {
    /// The bytes of a pair whose number is a `data_type`. Its partial results are no wider.
    #[inline]
    pub const fn size(self, data_type: DataType) -> usize {
        match self {
            Self::Complex => 2 * data_type.size(),
            Self::Located => 16,
        }
    }

    pub(crate) fn kernel(self, data_type: DataType, op: Op) -> Option<Kernel> {
        macro_rules! located {
            ($($name:ident: $value:ty),*) => {
                match (data_type, op) {
                    $((DataType::$name, Op::Min) => Some(Kernel::portable::<Candidate<$value>, Min>()),
                    (DataType::$name, Op::Max) => Some(Kernel::portable::<Candidate<$value>, Max>()),)*
                    _ => None,
                }
            };
        }
        match (self, data_type, op) {
            (Self::Complex, DataType::F32, Op::Product) => Some(Kernel::portable::<Complex<f32>, Product>()),
            (Self::Complex, DataType::F64, Op::Product) => Some(Kernel::portable::<Complex<f64>, Product>()),
            (Self::Complex, ..) => None,
            (Self::Located, ..) => located!(
                I8: i8, U8: u8, I16: i16, U16: u16, I32: i32, U32: u32, I64: i64, U64: u64,
                F16: f16, Bf16: bf16, F32: f32, F64: f64
            ),
        }
    }
}

macro_rules! stored_as_it_is {
    ($([$($generics:tt)*] $pair:ty, $finish:expr;)*) => {$(
        impl<$($generics)*> Number for $pair {
            fn divide(self, _: u32) -> Self {
                unreachable!("pairs have no average")
            }
        }

        impl<$($generics)*> Stored for $pair {
            type Wide = Self;
            type InAnyOrder = Self;

            #[inline(always)]
            unsafe fn widen<I: Instructions, const N: usize>(elements: [Self; N]) -> [Self; N] {
                elements
            }

            #[inline(always)]
            unsafe fn narrow<I: Instructions, const N: usize>(numbers: [Self; N]) -> [Self; N] {
                each(numbers, $finish)
            }
        }
    )*};
}

stored_as_it_is! {
    [] Complex<f32>, |Complex(re, im)| Complex(canonical_f32(re), canonical_f32(im));
    [] Complex<f64>, |Complex(re, im)| Complex(canonical_f64(re), canonical_f64(im));
    [T: Ordered] Candidate<T>, |it: Self| Self { value: T::canonical(it.value), ..it };
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Complex<T>(T, T);

macro_rules! complex_products {
    ($($part:ty),*) => {$(
        impl Combine<Complex<$part>> for Product {
            #[inline(always)]
            fn combine(Complex(a, b): Complex<$part>, Complex(c, d): Complex<$part>) -> Complex<$part> {
                Complex(a * c - b * d, a * d + b * c)
            }
        }
    )*};
}

complex_products!(f32, f64);

/// A [`Pair::Located`] whose value is a `T`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Candidate<T> {
    value: [u8; 8],
    location: u64,
    of_type: [T; 0],
}

/// A number that lies at the start of 8 bytes.
trait Ordered: Copy + Default {
    /// An integer that orders as the number does, with -0 below +0. A NaN has none.
    fn key(bytes: [u8; 8]) -> Option<i128>;
    /// Clears the unused bytes, and makes every NaN the canonical one.
    fn canonical(bytes: [u8; 8]) -> [u8; 8];
}

macro_rules! ordered {
    ($($($number:ty),* => |$it:ident| $key:expr, $canonical:expr;)*) => {$($(
        impl Ordered for $number {
            #[inline(always)]
            fn key(bytes: [u8; 8]) -> Option<i128> {
                let $it = Self::from_ne_bytes(bytes.as_chunks().0[0]);
                $key
            }

            #[inline(always)]
            fn canonical(bytes: [u8; 8]) -> [u8; 8] {
                let ($it, mut result) = (Self::from_ne_bytes(bytes.as_chunks().0[0]), [0; 8]);
                result[..size_of::<Self>()].copy_from_slice(&$canonical.to_ne_bytes());
                result
            }
        }
    )*)*};
}

ordered! {
    i8, u8, i16, u16, i32, u32, i64, u64 => |it| Some(it.into()), it;
    f16, bf16 => |it| float_key(it.to_bits().into(), 16, it.is_nan()), if it.is_nan() { Self::NAN } else { it };
    f32 => |it| float_key(it.to_bits().into(), 32, it.is_nan()), canonical_f32(it);
    f64 => |it| float_key(it.to_bits(), 64, it.is_nan()), canonical_f64(it);
}

#[inline(always)]
fn float_key(bits: u64, width: u32, is_nan: bool) -> Option<i128> {
    let sign = 1 << (width - 1);
    let magnitude = i128::from(bits & !sign);
    (!is_nan).then_some(if bits & sign == 0 { magnitude } else { !magnitude })
}

/// The candidate that comes first by `rank` and then by location. That is a total order, so any grouping of the
/// operands gives the same result. A NaN has no key, and `None` is below every key.
#[inline(always)]
fn first<T: Ordered>(a: Candidate<T>, b: Candidate<T>, rank: impl Fn(i128) -> i128) -> Candidate<T> {
    let order = |it: Candidate<T>| (T::key(it.value).map(&rank), it.location);
    if order(b) < order(a) { b } else { a }
}

impl<T: Ordered> Combine<Candidate<T>> for Min {
    #[inline(always)]
    fn combine(left: Candidate<T>, right: Candidate<T>) -> Candidate<T> {
        first(left, right, |key| key)
    }
}

impl<T: Ordered> Combine<Candidate<T>> for Max {
    #[inline(always)]
    fn combine(left: Candidate<T>, right: Candidate<T>) -> Candidate<T> {
        first(left, right, |key| -key)
    }
}
