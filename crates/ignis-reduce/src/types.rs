#![forbid(unsafe_code)]

use half::{bf16, f16};
use strum::Display;

use crate::Plain;
use crate::float8::{E4M3, E5M2};

/// The type of a buffer's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Display)]
#[cfg_attr(test, derive(strum::VariantArray))]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum DataType {
    I8,
    U8,
    I16,
    U16,
    I32,
    U32,
    I64,
    U64,
    F16,
    Bf16,
    F32,
    F64,
    /// An 8-bit float with 3 bits of fraction and no infinity. No Rust type stands for it.
    #[strum(serialize = "float8_e4m3fn")]
    F8E4M3,
    /// An 8-bit float with 2 bits of fraction. No Rust type stands for it.
    #[strum(serialize = "float8_e5m2")]
    F8E5M2,
}

impl DataType {
    /// Every type that has an [`Element`], in the order of its code on the wire.
    #[doc(hidden)]
    pub const ALL: [Self; 12] = {
        use DataType::*;
        [I8, U8, I16, U16, I32, U32, I64, U64, F16, Bf16, F32, F64]
    };

    /// The types that are not in [`ALL`](Self::ALL).
    #[doc(hidden)]
    pub const FLOAT8: [Self; 2] = [Self::F8E4M3, Self::F8E5M2];

    /// The size of one element in bytes.
    #[inline]
    pub const fn size(self) -> usize {
        match self {
            Self::I8 | Self::U8 | Self::F8E4M3 | Self::F8E5M2 => 1,
            Self::I16 | Self::U16 | Self::F16 | Self::Bf16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 => 8,
        }
    }

    /// The size of one element of an unfinished reduction: narrower floats travel as f32.
    #[doc(hidden)]
    #[inline]
    pub const fn partial_size(self) -> usize {
        if self.is_float() && self.size() < 4 { 4 } else { self.size() }
    }

    /// Whether this is a floating-point type.
    #[inline]
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::Bf16 | Self::F32 | Self::F64 | Self::F8E4M3 | Self::F8E5M2)
    }

    /// Rounds a number as a reduction's result is rounded, if this is an 8-bit float.
    #[doc(hidden)]
    pub fn round_to_float8(self, value: f32) -> Option<u8> {
        match self {
            Self::F8E4M3 => Some(E4M3::from_f32(value).0),
            Self::F8E5M2 => Some(E5M2::from_f32(value).0),
            _ => None,
        }
    }
}

/// How a reduction combines elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Display)]
#[cfg_attr(test, derive(strum::VariantArray))]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum Op {
    /// The sum. Integers wrap.
    Sum,
    /// The product. Integers wrap.
    Product,
    /// The least element. NaN wins, and -0 is below +0.
    Min,
    /// The greatest element. NaN wins, and +0 is above -0.
    Max,
    /// The sum divided by the number of ranks. Integers round toward zero.
    Avg,
    /// Bitwise and, for integers.
    And,
    /// Bitwise or, for integers.
    Or,
    /// Bitwise exclusive or, for integers.
    Xor,
}

impl Op {
    /// Every operator, in the order of its code on the wire.
    #[doc(hidden)]
    pub const ALL: [Self; 8] =
        [Self::Sum, Self::Product, Self::Min, Self::Max, Self::Avg, Self::And, Self::Or, Self::Xor];

    /// Whether the operator is defined for a type.
    #[inline]
    pub const fn supports(self, data_type: DataType) -> bool {
        !(data_type.is_float() && matches!(self, Self::And | Self::Or | Self::Xor))
    }

    /// Whether the order of the operands can change the result.
    #[doc(hidden)]
    pub const fn depends_on_order(self, data_type: DataType) -> bool {
        data_type.is_float() && matches!(self, Self::Sum | Self::Product | Self::Avg)
    }
}

mod sealed {
    pub trait Sealed {}
}

/// An integer or a float, which every kind of memory can hold. Every bit pattern is a valid value. This trait is sealed.
///
/// Calls on host memory also take the other [`Plain`] types.
pub trait Element: sealed::Sealed + Plain + Copy + Default + Send + Sync + 'static {
    /// The type, as a value.
    const DATA_TYPE: DataType;
}

macro_rules! elements {
    ($($rust:ty: $name:ident),*) => {$(
        impl sealed::Sealed for $rust {}
        impl Element for $rust {
            const DATA_TYPE: DataType = DataType::$name;
        }
    )*};
}

elements!(i8: I8, u8: U8, i16: I16, u16: U16, i32: I32, u32: U32, i64: I64, u64: U64);
elements!(f16: F16, bf16: Bf16, f32: F32, f64: F64);
#[cfg(target_pointer_width = "64")]
elements!(isize: I64, usize: U64);
#[cfg(target_pointer_width = "32")]
elements!(isize: I32, usize: U32);

#[cfg(test)]
mod tests {
    use strum::VariantArray;

    use super::*;

    /// Only tests derive the trait, because on a public enum it would make strum part of the API.
    #[test]
    fn the_lists_hold_every_variant_in_order() {
        assert_eq!([&DataType::ALL[..], &DataType::FLOAT8].concat(), DataType::VARIANTS);
        assert_eq!(Op::ALL, Op::VARIANTS);
    }
}
