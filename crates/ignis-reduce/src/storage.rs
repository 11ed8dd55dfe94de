//! How elements become the numbers that reductions compute in, and back.

use half::{bf16, f16};

use crate::arithmetic::Number;
use crate::instructions::Instructions;

/// An element type as it lies in memory.
pub trait Stored: Copy + Default {
    type Wide: Number;
    /// The same elements, for folds that keep no partial result and so may hold their lanes in any order.
    type InAnyOrder: Stored<Wide = Self::Wide>;

    /// # Safety
    /// The processor has the instructions `I`.
    unsafe fn widen<I: Instructions, const N: usize>(elements: [Self; N]) -> [Self::Wide; N];

    /// Rounds to nearest even, and makes every NaN the canonical one.
    ///
    /// # Safety
    /// The processor has the instructions `I`.
    unsafe fn narrow<I: Instructions, const N: usize>(numbers: [Self::Wide; N]) -> [Self; N];
}

/// Maps an array. `array::map` is not always inlined, and so would miss the caller's instruction set.
#[inline(always)]
pub fn each<A: Copy, B: Copy + Default, const N: usize>(from: [A; N], convert: impl Fn(A) -> B) -> [B; N] {
    let mut to = [B::default(); N];
    for index in 0..N {
        to[index] = convert(from[index]);
    }
    to
}

macro_rules! lane_by_lane {
    ($($stored:ty | $in_any_order:ty => $wide:ty, $widen:expr, $narrow:expr;)*) => {$(
        impl Stored for $stored {
            type Wide = $wide;
            type InAnyOrder = $in_any_order;

            #[inline(always)]
            unsafe fn widen<I: Instructions, const N: usize>(elements: [Self; N]) -> [$wide; N] {
                each(elements, $widen)
            }

            #[inline(always)]
            unsafe fn narrow<I: Instructions, const N: usize>(numbers: [$wide; N]) -> [Self; N] {
                each(numbers, $narrow)
            }
        }
    )*};
}

lane_by_lane! {
    i8 | Self => i8, same, same;
    u8 | Self => u8, same, same;
    i16 | Self => i16, same, same;
    u16 | Self => u16, same, same;
    i32 | Self => i32, same, same;
    u32 | Self => u32, same, same;
    i64 | Self => i64, same, same;
    u64 | Self => u64, same, same;
    f32 | Self => f32, same, canonical_f32;
    f64 | Self => f64, same, canonical_f64;
    bf16 | Deinterleaved => f32, bf16_to_f32, f32_to_bf16;
}

impl Stored for f16 {
    type Wide = f32;
    type InAnyOrder = Self;

    #[inline(always)]
    unsafe fn widen<I: Instructions, const N: usize>(elements: [Self; N]) -> [f32; N] {
        // SAFETY: the caller has checked that the processor has the instructions `I`.
        unsafe { I::widen_f16(elements) }
    }

    #[inline(always)]
    unsafe fn narrow<I: Instructions, const N: usize>(numbers: [f32; N]) -> [Self; N] {
        // SAFETY: the caller has checked that the processor has the instructions `I`.
        unsafe { I::narrow_f16(each(numbers, canonical_f32)) }
    }
}

/// `bf16` with the even elements in the first lanes and the odd ones in the last, which needs no shuffles.
/// `N` must be even.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub struct Deinterleaved(u16);

impl Stored for Deinterleaved {
    type Wide = f32;
    type InAnyOrder = Self;

    #[inline(always)]
    unsafe fn widen<I: Instructions, const N: usize>(elements: [Self; N]) -> [f32; N] {
        let mut numbers = [0.0; N];
        for index in 0..N / 2 {
            // SAFETY: the pair lies inside the array.
            let pair = unsafe { elements.as_ptr().cast::<u32>().add(index).read_unaligned() };
            numbers[index] = f32::from_bits(pair << 16);
            numbers[N / 2 + index] = f32::from_bits(pair & 0xffff_0000);
        }
        numbers
    }

    #[inline(always)]
    unsafe fn narrow<I: Instructions, const N: usize>(numbers: [f32; N]) -> [Self; N] {
        let mut elements = [Self(0); N];
        for index in 0..N / 2 {
            let pair =
                rounded_to_bf16(numbers[index]) >> 16 | rounded_to_bf16(numbers[N / 2 + index]) & 0xffff_0000;
            // SAFETY: the pair lies inside the array.
            unsafe { elements.as_mut_ptr().cast::<u32>().add(index).write_unaligned(pair) };
        }
        elements
    }
}

#[inline(always)]
fn same<T>(value: T) -> T {
    value
}

#[inline(always)]
pub fn canonical_f32(value: f32) -> f32 {
    f32::from_bits(if value.is_nan() { 0x7fc0_0000 } else { value.to_bits() })
}

#[inline(always)]
pub fn canonical_f64(value: f64) -> f64 {
    f64::from_bits(if value.is_nan() { 0x7ff8 << 48 } else { value.to_bits() })
}

#[inline(always)]
fn bf16_to_f32(value: bf16) -> f32 {
    f32::from_bits(u32::from(value.to_bits()) << 16)
}

#[inline(always)]
fn f32_to_bf16(value: f32) -> bf16 {
    bf16::from_bits((rounded_to_bf16(value) >> 16) as u16)
}

/// Rounds to nearest even, and leaves the bf16 in the high half of the result.
#[inline(always)]
fn rounded_to_bf16(value: f32) -> u32 {
    let bits = canonical_f32(value).to_bits();
    bits + if bits & 0x1_0000 == 0 { 0x7fff } else { 0x8000 }
}

/// Widens in software, for processors that have no instruction for it.
#[inline(always)]
pub fn f16_to_f32(value: f16) -> f32 {
    const REBIAS: f32 = f32::from_bits((127 + 112) << 23);
    let bits = u32::from(value.to_bits());
    let moved = (bits & 0x7fff) << 13;
    let magnitude = if bits & 0x7c00 == 0x7c00 {
        moved | 0x7f80_0000
    } else {
        (f32::from_bits(moved) * REBIAS).to_bits()
    };
    f32::from_bits(magnitude | (bits & 0x8000) << 16)
}

/// Rounds in software, for processors that have no instruction for it.
#[inline(always)]
pub fn f32_to_f16(value: f32) -> f16 {
    let magnitude = value.to_bits() & 0x7fff_ffff;
    let rounded = if value.is_nan() {
        0x7e00
    } else if magnitude < (127 - 14) << 23 {
        // The last place of 0.5 is that of a subnormal f16, so the addition does the rounding.
        (value.abs() + 0.5).to_bits() - 0.5f32.to_bits()
    } else {
        ((magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13).min(0x7c00)
    };
    f16::from_bits((rounded | value.to_bits() >> 16 & 0x8000) as u16)
}
