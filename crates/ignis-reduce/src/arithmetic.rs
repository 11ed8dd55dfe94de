//! The operators on single numbers. They have no branches that would stop a loop from vectorising.

#![forbid(unsafe_code)]

/// A type that reductions compute in.
pub trait Number: Copy + Default {
    /// Divides a finished sum.
    fn divide(self, by: u32) -> Self;
}

/// An operator, as a type.
pub trait Combine<N> {
    fn combine(left: N, right: N) -> N;
}

pub struct Sum;
pub struct Product;
pub struct Min;
pub struct Max;
pub struct And;
pub struct Or;
pub struct Xor;

macro_rules! combine {
    ($number:ty, $($op:ty: |$left:ident, $right:ident| $result:expr),*) => {$(
        impl Combine<$number> for $op {
            #[inline(always)]
            fn combine($left: $number, $right: $number) -> $number {
                $result
            }
        }
    )*};
}

macro_rules! integers {
    ($($number:ty: $quotient:ty),*) => {$(
        impl Number for $number {
            #[inline(always)]
            fn divide(self, by: u32) -> Self {
                (self as $quotient / by as $quotient) as Self
            }
        }
        combine!($number,
            Sum: |a, b| a.wrapping_add(b), Product: |a, b| a.wrapping_mul(b),
            Min: |a, b| a.min(b), Max: |a, b| a.max(b),
            And: |a, b| a & b, Or: |a, b| a | b, Xor: |a, b| a ^ b);
    )*};
}

// The divisor need not fit the element type. Rank counts are far below 2^31.
integers!(i8: i32, u8: u32, i16: i32, u16: u32, i32: i32, u32: u32, i64: i64, u64: u64);

macro_rules! floats {
    ($($number:ty),*) => {$(
        impl Number for $number {
            #[inline(always)]
            fn divide(self, by: u32) -> Self {
                self / by as Self
            }
        }
        // Each comparison picks its second operand for equal zeros and for a NaN. So the two picks
        // differ only then: their bits, or-ed, give -0 for zeros of both signs, and keep any NaN a NaN.
        combine!($number,
            Sum: |a, b| a + b, Product: |a, b| a * b,
            Min: |a, b| <$number>::from_bits(if a < b { a } else { b }.to_bits() | if b < a { b } else { a }.to_bits()),
            Max: |a, b| -<Min as Combine<$number>>::combine(-a, -b));
    )*};
}

floats!(f32, f64);
