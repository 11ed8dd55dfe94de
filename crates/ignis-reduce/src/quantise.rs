//! Block-scaled int8: a block of elements becomes one f32 scale and a byte for each element.
//!
//! A number is its code times the scale, and the largest magnitude in the block has the largest code. A block with
//! an infinity or a NaN has a negative scale, and keeps three codes for those. A short block is padded with zeros.

use std::marker::PhantomData;

use half::{bf16, f16};

use crate::instructions::{InstructionSet, Instructions, Loop};
use crate::storage::{Stored, each};
use crate::{DataType, Operand};

/// The elements that share a scale.
pub const BLOCK: usize = 256;

/// The elements that are worked on at a time, which fit in the vector registers.
const LANES: usize = 32;
const GROUPS: usize = BLOCK / LANES;
type Groups<T> = [[T; LANES]; GROUPS];

const INFINITY_CODE: i8 = i8::MAX;
const NAN_CODE: i8 = i8::MIN;

/// The bytes that `count` elements take once they are quantised. It is a multiple of 4.
pub const fn quantised_bytes(count: usize) -> usize {
    count.div_ceil(BLOCK) * size_of::<Block>()
}

/// Adds quantised operands to an exact one, in f32 and in order, and quantises the sum. Nothing need be aligned.
#[derive(Clone, Copy, Debug)]
pub struct Quantise {
    /// Where the quantised sum goes.
    pub into: *mut u8,
    /// The exact operand.
    pub own: Operand,
    /// The first quantised operand.
    pub others: *const u8,
    /// How many quantised operands there are, which may be none.
    pub other_count: usize,
    /// The bytes from the start of one quantised operand to the next.
    pub stride: usize,
    /// Where to write what each sum lost, which is 0 if the sum is not finite.
    pub residual: Option<*mut f32>,
    /// The number of elements.
    pub count: usize,
}

/// Turns quantised numbers into elements. Nothing need be aligned.
#[derive(Clone, Copy, Debug)]
pub struct Dequantise {
    /// Where the elements go.
    pub into: *mut u8,
    /// The quantised numbers.
    pub from: *const u8,
    /// What each is divided by before it is rounded.
    pub divisor: u32,
    /// The number of elements.
    pub count: usize,
}

/// The conversions for one element type. Every instruction set gives the same bits.
#[derive(Clone, Copy, Debug)]
pub struct Quantiser {
    set: InstructionSet,
    quantise: unsafe fn(InstructionSet, Quantise),
    dequantise: unsafe fn(InstructionSet, Dequantise),
}

impl Quantiser {
    /// The fastest on this processor, or `None` unless the type is f16, bf16 or f32.
    pub fn new(data_type: DataType) -> Option<Self> {
        Self::using(InstructionSet::best(), data_type)
    }

    /// Like `new`, but for one instruction set. It gives `None` if the processor lacks the set.
    pub fn using(set: InstructionSet, data_type: DataType) -> Option<Self> {
        match data_type {
            _ if !set.is_available() => None,
            DataType::F16 => Some(Self::of::<f16>(set)),
            DataType::Bf16 => Some(Self::of::<bf16>(set)),
            DataType::F32 => Some(Self::of::<f32>(set)),
            _ => None,
        }
    }

    fn of<T: Stored<Wide = f32>>(set: InstructionSet) -> Self {
        Self {
            set,
            quantise: InstructionSet::run::<Blocks<T>, _>,
            dequantise: InstructionSet::run::<Blocks<T>, _>,
        }
    }

    /// # Safety
    /// Every pointer is valid for `count` elements of its kind, and what is written overlaps nothing else.
    pub unsafe fn quantise(self, work: Quantise) {
        // SAFETY: the caller's pointers are valid, and `using` checked the instructions.
        unsafe { (self.quantise)(self.set, work) }
    }

    /// # Safety
    /// Both pointers are valid for `count` elements of their kind, and they do not overlap.
    pub unsafe fn dequantise(self, work: Dequantise) {
        // SAFETY: the caller's pointers are valid, and `using` checked the instructions.
        unsafe { (self.dequantise)(self.set, work) }
    }
}

/// A block as it travels. Every bit pattern and every address is valid.
#[repr(C)]
struct Block {
    scale: [u8; 4],
    codes: Groups<i8>,
}

impl Block {
    #[inline(always)]
    fn set(&mut self, numbers: &Groups<f32>) {
        let largest = largest_magnitude(numbers);
        if largest.is_finite() { self.set_finite(numbers, largest, i8::MAX) } else { self.set_any(numbers) }
    }

    #[cold]
    fn set_any(&mut self, numbers: &Groups<f32>) {
        let finite = numbers.map(|group| each(group, |number| if number.is_finite() { number } else { 0.0 }));
        self.set_finite(&finite, largest_magnitude(&finite), INFINITY_CODE - 1);
        self.scale = (-f32::from_le_bytes(self.scale)).to_le_bytes();
        for (code, &number) in self.codes.as_flattened_mut().iter_mut().zip(numbers.as_flattened()) {
            *code = match number {
                f32::INFINITY => INFINITY_CODE,
                f32::NEG_INFINITY => -INFINITY_CODE,
                _ if number.is_nan() => NAN_CODE,
                _ => *code,
            };
        }
    }

    #[inline(always)]
    fn set_finite(&mut self, numbers: &Groups<f32>, largest: f32, largest_code: i8) {
        // Adding this rounds to a whole number, and leaves that in the low bits.
        const ROUNDER: f32 = (3 << 22) as f32;
        let steps = f32::from(largest_code);
        let scale = match largest / steps {
            _ if largest == 0.0 => 1.0,
            // A subnormal scale is so coarse that rounding it down could make a code too large.
            scale if !scale.is_normal() && scale * steps < largest => scale.next_up(),
            scale if (scale * steps).is_infinite() => scale.next_down(),
            scale => scale,
        };
        self.scale = scale.to_le_bytes();
        for (code, number) in self.codes.as_flattened_mut().iter_mut().zip(numbers.as_flattened()) {
            // The reciprocal of a small scale would overflow, so this divides.
            let whole = (number / scale + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits()) as i32;
            // It is in range already, but narrowing with saturation takes fewer instructions.
            *code = whole.clamp(i8::MIN.into(), i8::MAX.into()) as i8;
        }
    }

    /// Replaces each of `values` with `combine(value, number)`.
    #[inline(always)]
    fn unpack(&self, values: &mut Groups<f32>, combine: impl Fn(f32, f32) -> f32) {
        let scale = f32::from_le_bytes(self.scale);
        let pairs = values.as_flattened_mut().iter_mut().zip(self.codes.as_flattened());
        if scale.is_sign_positive() {
            for (value, &code) in pairs {
                *value = combine(*value, f32::from(code) * scale);
            }
            return;
        }
        for (value, &code) in pairs {
            let scale = if code.wrapping_abs() == INFINITY_CODE { f32::INFINITY } else { -scale };
            *value = combine(*value, if code == NAN_CODE { f32::NAN } else { f32::from(code) * scale });
        }
    }
}

/// It is not finite if any number is not. Magnitudes are ordered as their bits are, and integers vectorise.
#[inline(always)]
fn largest_magnitude(numbers: &Groups<f32>) -> f32 {
    let mut largest = 0;
    for number in numbers.as_flattened() {
        largest = largest.max(number.to_bits() as i32 & i32::MAX);
    }
    f32::from_bits(largest as u32)
}

/// The loops over blocks of `T`.
struct Blocks<T>(PhantomData<T>);

impl<T: Stored<Wide = f32>> Loop<Quantise> for Blocks<T> {
    #[inline(always)]
    unsafe fn run<I: Instructions>(work: Quantise) {
        let mut sums = [[0.0; LANES]; GROUPS];
        for index in 0..work.count.div_ceil(BLOCK) {
            let at = |group| index * BLOCK + group * LANES;
            // SAFETY: the pointers are valid for `count` elements, and quantised ones for as many whole blocks.
            unsafe {
                for (group, sum) in sums.iter_mut().enumerate() {
                    *sum = match work.own.partial {
                        true => load(work.own.start.cast(), at(group), work.count),
                        false => T::widen::<I, LANES>(load(work.own.start.cast(), at(group), work.count)),
                    };
                }
                for other in 0..work.other_count {
                    let block = &*work.others.add(other * work.stride).cast::<Block>().add(index);
                    block.unpack(&mut sums, |sum, number| sum + number);
                }
                let block = &mut *work.into.cast::<Block>().add(index);
                block.set(&sums);
                let Some(residual) = work.residual else { continue };
                block.unpack(&mut sums, |sum, number| if sum.is_finite() { sum - number } else { 0.0 });
                for (group, &lost) in sums.iter().enumerate() {
                    store(lost, residual, at(group), work.count);
                }
            }
        }
    }
}

impl<T: Stored<Wide = f32>> Loop<Dequantise> for Blocks<T> {
    #[inline(always)]
    unsafe fn run<I: Instructions>(work: Dequantise) {
        let mut sums = [[0.0; LANES]; GROUPS];
        for index in 0..work.count.div_ceil(BLOCK) {
            // SAFETY: `from` is valid for as many whole blocks as `count` elements need.
            let block = unsafe { &*work.from.cast::<Block>().add(index) };
            block.unpack(&mut sums, |_, number| number);
            if work.divisor > 1 {
                sums.as_flattened_mut().iter_mut().for_each(|sum| *sum /= work.divisor as f32);
            }
            for (group, &sum) in sums.iter().enumerate() {
                let at = index * BLOCK + group * LANES;
                // SAFETY: `into` is valid for `count` elements, and the processor has the instructions.
                unsafe { store(T::narrow::<I, LANES>(sum), work.into.cast(), at, work.count) };
            }
        }
    }
}

/// The elements from `at`, with zeros for those beyond `count`.
///
/// # Safety
/// `from` is valid for `count` elements.
#[inline(always)]
unsafe fn load<T: Copy + Default>(from: *const T, at: usize, count: usize) -> [T; LANES] {
    // SAFETY: only elements before `count` are read.
    unsafe {
        if at + LANES <= count {
            return from.add(at).cast::<[T; LANES]>().read_unaligned();
        }
        let mut padded = [T::default(); LANES];
        copy_few(from.wrapping_add(at), padded.as_mut_ptr(), count.saturating_sub(at));
        padded
    }
}

/// Writes elements from `at`, but none beyond `count`.
///
/// # Safety
/// `into` is valid for `count` elements.
#[inline(always)]
unsafe fn store<T: Copy>(elements: [T; LANES], into: *mut T, at: usize, count: usize) {
    // SAFETY: only elements before `count` are written.
    unsafe {
        if at + LANES <= count {
            return into.add(at).cast::<[T; LANES]>().write_unaligned(elements);
        }
        // Taking the address of `elements` itself would keep it out of the registers.
        let spilled = std::hint::black_box(elements);
        copy_few(spilled.as_ptr(), into.wrapping_add(at), count.saturating_sub(at));
    }
}

/// # Safety
/// Both pointers are valid for `count` elements, and they do not overlap. They need not be aligned.
#[cold]
#[inline(never)]
unsafe fn copy_few<T>(from: *const T, into: *mut T, count: usize) {
    // SAFETY: the caller passes valid, disjoint ranges.
    unsafe { from.cast::<u8>().copy_to_nonoverlapping(into.cast(), count * size_of::<T>()) }
}
