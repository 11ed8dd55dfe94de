//! Instruction sets. The compiler vectorises the kernels once for each; this adds what it cannot derive.

use std::fmt;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use half::f16;

use crate::arithmetic::Combine;
use crate::float_mode;
use crate::kernel::{EdgeLoop, Fold, fold_all, fold_edge};
use crate::storage::{Stored, each, f16_to_f32, f32_to_f16};

/// The vector instructions that a kernel uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InstructionSet {
    /// What every processor of the architecture has: SSE2 on x86-64, NEON on 64-bit Arm.
    Baseline,
    /// AVX2 with F16C.
    Avx2,
    /// AVX-512 F, BW, DQ and VL.
    Avx512,
}

impl InstructionSet {
    /// The instruction sets of this architecture, slowest first.
    pub const ALL: &[Self] = if cfg!(target_arch = "x86_64") {
        &[Self::Baseline, Self::Avx2, Self::Avx512]
    } else {
        &[Self::Baseline]
    };

    /// Whether this processor has the instruction set.
    pub fn is_available(self) -> bool {
        #[cfg(target_arch = "x86_64")]
        {
            use std::arch::is_x86_feature_detected as has;
            let avx2 = has!("avx2") && has!("f16c");
            let avx512 = avx2 && has!("avx512f") && has!("avx512bw") && has!("avx512dq") && has!("avx512vl");
            self == Self::Baseline || if self == Self::Avx2 { avx2 } else { avx512 }
        }
        #[cfg(not(target_arch = "x86_64"))]
        matches!(self, Self::Baseline)
    }

    /// The fastest instruction set that this processor has.
    pub fn best() -> Self {
        // An index into `ALL`. A `OnceLock` that is being filled at a fork would block the child for ever.
        static BEST: AtomicUsize = AtomicUsize::new(usize::MAX);
        Self::ALL.get(BEST.load(Relaxed)).copied().unwrap_or_else(|| {
            let best = Self::ALL.iter().rposition(|set| set.is_available()).unwrap_or(0);
            BEST.store(best, Relaxed);
            Self::ALL[best]
        })
    }

    /// The kernel for elements `T` and operator `C`, working on `N` elements at a time, and the one for its edges.
    pub(crate) fn kernel<T: Stored, C: Combine<T::Wide>, const N: usize>(
        self,
    ) -> (unsafe fn(&Fold<'_>), EdgeLoop) {
        let whole = match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => x86::fold_avx2::<T, C, N>,
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => x86::fold_avx512::<T, C, N>,
            _ => fold_all::<Baseline, T, C, N>,
        };
        (whole, fold_edge::<T, C>)
    }

    /// Runs a loop with these instructions, in the default floating-point mode.
    ///
    /// # Safety
    /// The processor has the instructions, and the work is valid for the loop.
    pub(crate) unsafe fn run<L: Loop<W>, W>(self, work: W) {
        let function: unsafe fn(W) = match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => x86::run_avx2::<L, W>,
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => x86::run_avx512::<L, W>,
            _ => L::run::<Baseline>,
        };
        // SAFETY: the caller has checked the instructions and the work.
        float_mode::with_default(|| unsafe { std::hint::black_box(function)(work) });
    }

    /// The loop for copies that bypass the cache.
    pub(crate) fn streamer(self) -> unsafe fn(*const u8, *mut u8, usize) {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => x86::copy_avx2,
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => x86::copy_avx512,
            _ => std::ptr::copy_nonoverlapping,
        }
    }
}

impl fmt::Display for InstructionSet {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Baseline if cfg!(target_arch = "x86_64") => "SSE2",
            Self::Baseline if cfg!(target_arch = "aarch64") => "NEON",
            Self::Baseline => "portable",
            Self::Avx2 => "AVX2 and F16C",
            Self::Avx512 => "AVX-512",
        })
    }
}

/// An instruction set, as a type. Each method is unsafe because the processor must have the set.
pub trait Instructions {
    /// The subset of these instructions that converts eight elements at a time.
    type ForEight: Instructions;

    #[inline(always)]
    unsafe fn widen_f16<const N: usize>(elements: [f16; N]) -> [f32; N] {
        each(elements, f16_to_f32)
    }

    #[inline(always)]
    unsafe fn narrow_f16<const N: usize>(numbers: [f32; N]) -> [f16; N] {
        each(numbers, f32_to_f16)
    }

    /// Writes whole cache lines without first reading them. `to` must be writable and aligned to a line.
    #[inline(always)]
    unsafe fn stream<B>(to: *mut B, block: B) {
        // SAFETY: the caller passes a `to` that is writable for one block.
        unsafe { to.write_unaligned(block) }
    }
}

/// A loop over work of type `W`, which is compiled once for each instruction set.
pub trait Loop<W> {
    /// # Safety
    /// The processor has the instructions `I`, and the work's pointers are valid.
    unsafe fn run<I: Instructions>(work: W);
}

pub struct Baseline;

impl Instructions for Baseline {
    type ForEight = Self;
}

/// Starts to fetch a cache line. Any address will do.
#[inline(always)]
pub fn prefetch(_address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_address.cast());
    }
}

/// Like `prefetch`, but into the L2 cache, which can wait for more lines at once.
#[inline(always)]
pub fn prefetch_far(_address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(_address.cast());
    }
}

/// Orders streamed stores before any that follow.
pub fn finish_streaming() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has this instruction.
    unsafe {
        std::arch::x86_64::_mm_sfence();
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use super::*;
    use crate::copy::stream_by_lines;

    macro_rules! instruction_set {
        ($name:ident, $fold:ident, $copy:ident, $run:ident, $features:literal, $halves:ty, $singles:ty, $widen:ident, $narrow:ident, $stream:ident) => {
            pub struct $name;

            /// # Safety
            /// The fold has an operand and valid pointers, and the processor has these features.
            #[target_feature(enable = $features)]
            pub unsafe fn $fold<T: Stored, C: Combine<T::Wide>, const N: usize>(fold: &Fold<'_>) {
                // SAFETY: the caller passes a valid fold, on a processor that has these features.
                unsafe { fold_all::<$name, T, C, N>(fold) }
            }

            /// # Safety
            /// The ranges are valid, disjoint and at least a line long, and the processor has these features.
            #[target_feature(enable = $features)]
            pub unsafe fn $copy(from: *const u8, into: *mut u8, bytes: usize) {
                // SAFETY: the caller passes valid, disjoint ranges, on a processor that has these features.
                unsafe { stream_by_lines::<$name>(from, into, bytes) }
            }

            /// # Safety
            /// The work is valid for the loop, and the processor has these features.
            #[target_feature(enable = $features)]
            pub unsafe fn $run<L: Loop<W>, W>(work: W) {
                // SAFETY: the caller passes valid work, on a processor that has these features.
                unsafe { L::run::<$name>(work) }
            }

            impl Instructions for $name {
                type ForEight = Avx2;

                #[inline(always)]
                unsafe fn widen_f16<const N: usize>(elements: [f16; N]) -> [f32; N] {
                    let mut numbers = [0.0; N];
                    let (from, to) =
                        (elements.as_ptr().cast::<$halves>(), numbers.as_mut_ptr().cast::<$singles>());
                    for index in 0..size_of_val(&elements) / size_of::<$halves>() {
                        // SAFETY: `index` stays inside both arrays.
                        unsafe { to.add(index).write_unaligned($widen(from.add(index).read_unaligned())) };
                    }
                    numbers
                }

                #[inline(always)]
                unsafe fn narrow_f16<const N: usize>(numbers: [f32; N]) -> [f16; N] {
                    let mut elements = [f16::ZERO; N];
                    let (from, to) =
                        (numbers.as_ptr().cast::<$singles>(), elements.as_mut_ptr().cast::<$halves>());
                    for index in 0..size_of_val(&numbers) / size_of::<$singles>() {
                        // SAFETY: `index` stays inside both arrays.
                        unsafe {
                            let rounded =
                                $narrow::<_MM_FROUND_TO_NEAREST_INT>(from.add(index).read_unaligned());
                            to.add(index).write_unaligned(rounded);
                        }
                    }
                    elements
                }

                #[inline(always)]
                unsafe fn stream<B>(to: *mut B, block: B) {
                    let from = (&raw const block).cast::<$singles>();
                    for index in 0..size_of::<B>() / size_of::<$singles>() {
                        // SAFETY: `index` stays inside the block, and the caller aligned `to`.
                        unsafe {
                            $stream(to.cast::<$singles>().add(index).cast(), from.add(index).read_unaligned())
                        };
                    }
                }
            }
        };
    }

    instruction_set!(
        Avx2,
        fold_avx2,
        copy_avx2,
        run_avx2,
        "avx2,f16c",
        __m128i,
        __m256,
        _mm256_cvtph_ps,
        _mm256_cvtps_ph,
        _mm256_stream_ps
    );
    instruction_set!(
        Avx512,
        fold_avx512,
        copy_avx512,
        run_avx512,
        "avx512f,avx512bw,avx512dq,avx512vl",
        __m256i,
        __m512,
        _mm512_cvtph_ps,
        _mm512_cvtps_ph,
        _mm512_stream_ps
    );
}
