//! The one loop behind every reduction: load a block of each operand in turn, combine, store.

use half::{bf16, f16};

use crate::arithmetic::{And, Combine, Max, Min, Number, Or, Product, Sum, Xor};
use crate::float8::{E4M3, E5M2};
use crate::instructions::{Baseline, InstructionSet, Instructions, finish_streaming, prefetch};
use crate::storage::{Stored, each};
use crate::{DataType, Op, Pair, float_mode};

pub(crate) const LINE: usize = 64;
const FEW: usize = 8;
/// How far ahead a fold that converts its elements fetches them.
const AHEAD: usize = 32 * LINE;

/// One input of a [`Fold`]. It need not be aligned.
#[derive(Clone, Copy, Debug)]
pub struct Operand {
    /// The first element.
    pub start: *const u8,
    /// Whether the operand was written with [`Store::Partial`].
    pub partial: bool,
}

/// What a [`Fold`] writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Store {
    /// An unfinished reduction, of [`DataType::partial_size`] bytes an element.
    Partial,
    /// Finished elements.
    Result,
    /// Finished elements, written past the cache: for results too large to stay in it.
    StreamedResult,
    /// Finished elements, written to a second place as well.
    Twice {
        /// The second destination, which need not be aligned and is never streamed.
        also: *mut u8,
        /// Whether `Fold::into` is written past the cache.
        streamed: bool,
    },
}

/// `into[i] = operands[0][i] op operands[1][i] op ...`
#[derive(Clone, Copy, Debug)]
pub struct Fold<'a> {
    /// Where the result goes. It need not be aligned.
    pub into: *mut u8,
    /// The inputs, of which there is at least one.
    pub operands: &'a [Operand],
    /// The number of elements.
    pub count: usize,
    /// What an average divides by.
    pub ranks: u32,
    /// What is written.
    pub store: Store,
}

/// Folds the elements from one index to another.
pub(crate) type EdgeLoop = unsafe fn(&Fold<'_>, usize, usize);

/// The reduction for one type and operator.
#[derive(Clone, Copy, Debug)]
pub struct Kernel {
    function: unsafe fn(&Fold<'_>),
    /// The loop for fewer elements than any vector holds.
    few: EdgeLoop,
    averages: bool,
}

impl Kernel {
    /// The fastest kernel on this processor, or `None` if the operator does not apply to the type.
    pub fn new(data_type: DataType, op: Op) -> Option<Self> {
        Self::using(InstructionSet::best(), data_type, op)
    }

    /// Like `new`, but for one instruction set. It gives `None` if the processor lacks the set.
    pub fn using(set: InstructionSet, data_type: DataType, op: Op) -> Option<Self> {
        macro_rules! integer {
            // Only ordering and division tell signed from unsigned, so the rest is compiled once.
            ($own:ty, $unsigned:ty, $lanes:literal) => {
                match op {
                    Op::Sum => set.kernel::<$unsigned, Sum, $lanes>(),
                    Op::Product => set.kernel::<$unsigned, Product, $lanes>(),
                    Op::Min => set.kernel::<$own, Min, $lanes>(),
                    Op::Max => set.kernel::<$own, Max, $lanes>(),
                    Op::Avg => set.kernel::<$own, Sum, $lanes>(),
                    Op::And => set.kernel::<$unsigned, And, $lanes>(),
                    Op::Or => set.kernel::<$unsigned, Or, $lanes>(),
                    Op::Xor => set.kernel::<$unsigned, Xor, $lanes>(),
                }
            };
        }
        macro_rules! float {
            ($own:ty, $lanes:literal) => {
                match op {
                    Op::Sum | Op::Avg => set.kernel::<$own, Sum, $lanes>(),
                    Op::Product => set.kernel::<$own, Product, $lanes>(),
                    Op::Min => set.kernel::<$own, Min, $lanes>(),
                    Op::Max => set.kernel::<$own, Max, $lanes>(),
                    Op::And | Op::Or | Op::Xor => return None,
                }
            };
        }
        let (function, few) = match data_type {
            DataType::I8 => integer!(i8, u8, 64),
            DataType::U8 => integer!(u8, u8, 64),
            DataType::I16 => integer!(i16, u16, 32),
            DataType::U16 => integer!(u16, u16, 32),
            DataType::I32 => integer!(i32, u32, 32),
            DataType::U32 => integer!(u32, u32, 32),
            DataType::I64 => integer!(i64, u64, 16),
            DataType::U64 => integer!(u64, u64, 16),
            DataType::F16 => float!(f16, 32),
            DataType::Bf16 => float!(bf16, 32),
            DataType::F32 => float!(f32, 32),
            DataType::F64 => float!(f64, 16),
            DataType::F8E4M3 => float!(E4M3, 64),
            DataType::F8E5M2 => float!(E5M2, 64),
        };
        set.is_available().then_some(Self { function, few, averages: op == Op::Avg })
    }

    /// The kernel for pairs whose number is a `data_type`, or `None` if the operator does not apply to them.
    pub fn for_pairs(pair: Pair, data_type: DataType, op: Op) -> Option<Self> {
        pair.kernel(data_type, op)
    }

    /// A kernel that is compiled only for the baseline instructions.
    pub(crate) fn portable<T: Stored, C: Combine<T::Wide>>() -> Self {
        // SAFETY: `run` calls this only with a fold that has an operand and is valid for `count` elements.
        let function = |fold: &Fold<'_>| unsafe { fold_edge::<T, C>(fold, 0, fold.count) };
        Self { function, few: fold_edge::<T, C>, averages: false }
    }

    /// Runs a fold.
    ///
    /// # Safety
    /// Every pointer is valid for `count` elements of its kind. `into` may equal an operand of the
    /// same element size, and overlaps no operand otherwise.
    #[inline]
    pub unsafe fn run(self, mut fold: Fold<'_>) {
        assert!(!fold.operands.is_empty() && fold.ranks > 0);
        if !self.averages {
            fold.ranks = 1;
        }
        // SAFETY: the caller's pointers are valid for `count` elements, and `using` checked the instructions.
        float_mode::with_default(|| unsafe {
            if fold.count < FEW { (self.few)(&fold, 0, fold.count) } else { (self.function)(&fold) }
        });
    }
}

/// Multiplies `count` elements by `factor`, which holds one element's bytes.
///
/// # Safety
/// Both pointers are valid for `count` elements, and they are equal or do not overlap.
pub unsafe fn scale(data_type: DataType, from: *const u8, into: *mut u8, count: usize, factor: &[u8]) {
    const STEP: usize = 1024;
    let size = data_type.size();
    let factors = factor[..size].repeat(STEP.min(count));
    let product = Kernel::new(data_type, Op::Product).expect("every type multiplies");
    for at in (0..count).step_by(STEP) {
        let operands =
            &[from.wrapping_add(at * size), factors.as_ptr()].map(|start| Operand { start, partial: false });
        let (into, count) = (into.wrapping_add(at * size), STEP.min(count - at));
        // SAFETY: `at + count` stays within the caller's ranges, and `factors` holds `count` elements.
        unsafe { product.run(Fold { into, operands, count, ranks: 1, store: Store::Result }) };
    }
}

/// # Safety
/// The fold has an operand, its pointers are valid for `count` elements, and the processor has `I`.
#[inline(always)]
pub(crate) unsafe fn fold_all<I: Instructions, T: Stored, C: Combine<T::Wide>, const N: usize>(
    fold: &Fold<'_>,
) {
    // Below this many bytes, aligning to a cache line costs more than stores that straddle lines.
    const WORTH_ALIGNING: usize = 4096;
    let (fold, converts) = (*fold, size_of::<T>() != size_of::<T::Wide>());
    let to_line = fold.into.addr().wrapping_neg() % LINE;
    let aligns = fold.store != Store::Partial
        && fold.count * size_of::<T>() >= WORTH_ALIGNING
        && to_line.is_multiple_of(size_of::<T>());
    let streams = aligns && matches!(fold.store, Store::StreamedResult | Store::Twice { streamed: true, .. });
    let mut at = if aligns { to_line / size_of::<T>() } else { 0 };
    // SAFETY: the pointers are valid for `0..count`, which the steps cover, and streamed lines are aligned.
    unsafe {
        if at > 0 {
            fold_edge::<T, C>(&fold, 0, at);
        }
        if converts {
            for offset in (0..AHEAD.min(fold.count * size_of::<T>())).step_by(LINE) {
                for operand in fold.operands {
                    prefetch(operand.start.wrapping_add(offset));
                }
            }
        }
        // The commonest fold gets a loop so short that many more of its loads are in flight at once.
        if let [first, second] = *fold.operands
            && !(first.partial || second.partial || fold.store == Store::Partial || fold.ranks > 1)
        {
            let operands = &[first.start, second.start].map(|start| Operand { start, partial: false });
            let store = if let Store::Twice { .. } = fold.store { fold.store } else { Store::Result };
            let pair = Fold { operands, ranks: 1, store, ..fold };
            while fold.count - at >= N {
                fold_block::<I, T::InAnyOrder, C, N>(&pair, at, streams);
                at += N;
            }
        }
        while fold.count - at >= N {
            fold_block::<I, T, C, N>(&fold, at, streams);
            at += N;
        }
        // Smaller blocks come next, because `fold_edge` converts elements without vector instructions.
        while converts && fold.count - at >= FEW {
            fold_block::<I::ForEight, T, C, FEW>(&fold, at, false);
            at += FEW;
        }
        if at < fold.count {
            fold_edge::<T, C>(&fold, at, fold.count);
        }
    }
    if streams {
        finish_streaming();
    }
}

/// Folds the elements before or after the whole blocks. All instruction sets share this loop.
///
/// # Safety
/// The fold has an operand, and its pointers are valid for the elements `at..end`.
#[inline(never)]
pub(crate) unsafe fn fold_edge<T: Stored, C: Combine<T::Wide>>(fold: &Fold<'_>, mut at: usize, end: usize) {
    // SAFETY: every block lies in `at..end`, for which the pointers are valid.
    unsafe {
        while end - at >= 4 {
            fold_block::<Baseline, T, C, 4>(fold, at, false);
            at += 4;
        }
        for at in at..end {
            fold_block::<Baseline, T, C, 1>(fold, at, false);
        }
    }
}

/// # Safety
/// The fold has an operand and is valid for `at..at + N`, and the processor has the instructions `I`.
/// If the block `streams`, its destination is aligned to a cache line.
#[inline(always)]
unsafe fn fold_block<I: Instructions, T: Stored, C: Combine<T::Wide>, const N: usize>(
    fold: &Fold<'_>,
    at: usize,
    streams: bool,
) {
    // SAFETY: the pointers are valid for `at..at + N`, and there is at least one operand.
    unsafe {
        let (first, rest) = fold.operands.split_first().unwrap_unchecked();
        let mut total = load::<I, T, N>(first, at);
        for operand in rest {
            let next = load::<I, T, N>(operand, at);
            for lane in 0..N {
                total[lane] = C::combine(total[lane], next[lane]);
            }
        }
        if fold.store == Store::Partial {
            return fold.into.cast::<T::Wide>().add(at).cast::<[T::Wide; N]>().write_unaligned(total);
        }
        if fold.ranks > 1 {
            total = each(total, |sum| sum.divide(fold.ranks));
        }
        let (into, result) = (fold.into.cast::<T>().add(at).cast::<[T; N]>(), T::narrow::<I, N>(total));
        if let Store::Twice { also, .. } = fold.store {
            also.cast::<T>().add(at).cast::<[T; N]>().write_unaligned(result);
        }
        if streams { I::stream(into, result) } else { into.write_unaligned(result) }
    }
}

/// # Safety
/// The operand is valid for `at..at + N`, and the processor has the instructions `I`.
#[inline(always)]
unsafe fn load<I: Instructions, T: Stored, const N: usize>(operand: &Operand, at: usize) -> [T::Wide; N] {
    // SAFETY: the operand is valid for `at..at + N`, and the processor has the instructions `I`.
    unsafe {
        if size_of::<T>() != size_of::<T::Wide>() && operand.partial {
            operand.start.cast::<T::Wide>().add(at).cast::<[T::Wide; N]>().read_unaligned()
        } else {
            // Converting takes so many instructions that the processor would not look far enough ahead.
            if size_of::<T>() != size_of::<T::Wide>() && N * size_of::<T>() >= LINE {
                prefetch(operand.start.wrapping_add(at * size_of::<T>() + AHEAD));
            }
            T::widen::<I, N>(operand.start.cast::<T>().add(at).cast::<[T; N]>().read_unaligned())
        }
    }
}
