//! Inputs, and the results that they must give, worked out without the library's kernels.
//!
//! Each rank's input repeats with a prime period, so filling and checking are copies and comparisons.
//! The floats are small whole numbers, whose sums and products are exact in any order.

#![forbid(unsafe_code)]

use ignis::{DataType, Op, bf16, f16};

const PERIOD: usize = 1021;
/// The largest magnitude of a float input.
const LARGEST: f64 = 125.0;

pub struct Pattern {
    data_type: DataType,
    /// How far compression may move a result before it is rounded to its type.
    error_bound: Option<f64>,
    /// Each table holds two periods, so that a whole one starts at any phase.
    inputs: Vec<Vec<u8>>,
    reduced: Vec<u8>,
}

impl Pattern {
    /// With `is_lossy`, results need only be within the error bound of int8 compression.
    pub fn new(data_type: DataType, op: Op, ranks: usize, is_lossy: bool) -> Self {
        let table = |value: &dyn Fn(usize) -> [u8; 8]| {
            Vec::from_iter((0..PERIOD).flat_map(|at| value(at).into_iter().take(data_type.size()))).repeat(2)
        };
        // Odd factors keep a wrapping product from becoming 0.
        let odd = u64::from(op == Op::Product);
        let reduce = |ranks_from: std::ops::Range<usize>, at: usize| match data_type.is_float() {
            true => reduce_floats(data_type, op, ranks_from.map(|rank| float(op, rank, ranks, at))),
            false => reduce_integers(data_type, op, ranks_from.map(|rank| noise(rank, at) | odd)),
        };
        let magnitudes = if op == Op::Avg { LARGEST } else { LARGEST * ranks as f64 };
        Self {
            data_type,
            error_bound: is_lossy.then_some(magnitudes / 125.0),
            inputs: (0..ranks).map(|rank| table(&|at| reduce(rank..rank + 1, at))).collect(),
            reduced: table(&|at| reduce(0..ranks, at)),
        }
    }

    /// One period of a rank's input, or of the result, from element `start`.
    fn period(&self, rank: Option<usize>, start: usize) -> &[u8] {
        let table = rank.map_or(&self.reduced, |rank| &self.inputs[rank]);
        let size = self.data_type.size();
        &table[start % PERIOD * size..][..PERIOD * size]
    }

    pub fn fill(&self, buffer: &mut [u8], rank: usize, start: usize) {
        let period = self.period(Some(rank), start);
        buffer.chunks_mut(period.len()).for_each(|chunk| chunk.copy_from_slice(&period[..chunk.len()]));
    }

    /// How many elements differ from a rank's input, or from the result.
    pub fn errors(&self, buffer: &[u8], rank: Option<usize>, start: usize) -> u64 {
        let period = self.period(rank, start);
        let wrong = buffer.chunks(period.len()).filter(|chunk| !period.starts_with(chunk));
        let size = self.data_type.size();
        let pairs = wrong.flat_map(|chunk| chunk.chunks(size).zip(period.chunks(size)));
        pairs.filter(|(found, expected)| found != expected && !self.is_close(found, expected)).count() as u64
    }

    fn is_close(&self, found: &[u8], expected: &[u8]) -> bool {
        let Some(bound) = self.error_bound else { return false };
        // An element's value, and the most by which rounding to its type can have moved it.
        let read = |bytes: &[u8]| {
            let (value, epsilon) = match self.data_type {
                DataType::F16 => (f16::from_le_bytes([bytes[0], bytes[1]]).into(), f16::EPSILON.into()),
                DataType::Bf16 => (bf16::from_le_bytes([bytes[0], bytes[1]]).into(), bf16::EPSILON.into()),
                _ => (f32::from_le_bytes(bytes.as_chunks().0[0]), f32::EPSILON),
            };
            (f64::from(value), f64::from(value.abs() * epsilon) / 2.0)
        };
        let [(found, found_rounding), (expected, expected_rounding)] = [found, expected].map(read);
        found.is_finite() && (found - expected).abs() <= bound + found_rounding + expected_rounding
    }
}

fn noise(rank: usize, at: usize) -> u64 {
    let mix = |bits: u64| (bits ^ bits >> 31).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    mix(mix(mix((rank * PERIOD + at + 1) as u64))).rotate_left(32)
}

fn float(op: Op, rank: usize, ranks: usize, at: usize) -> f64 {
    let value = (noise(rank, at) % 251) as f64 - LARGEST;
    match op {
        // At most two factors are large, so that no number of ranks overflows.
        Op::Product if (rank + at) % ranks > 1 => 1f64.copysign(value),
        _ => value,
    }
}

fn reduce_floats(data_type: DataType, op: Op, values: impl ExactSizeIterator<Item = f64>) -> [u8; 8] {
    let divisor = if op == Op::Avg { values.len() } else { 1 };
    let combine = |left: f64, right: f64| match op {
        Op::Product => left * right,
        Op::Min => left.min(right),
        Op::Max => left.max(right),
        _ => left + right,
    };
    let total = values.reduce(combine).unwrap_or_default();
    let single = total as f32 / divisor as f32;
    let bits = match data_type {
        DataType::F16 => f16::from_f32(single).to_bits().into(),
        DataType::Bf16 => bf16::from_f32(single).to_bits().into(),
        DataType::F32 => single.to_bits().into(),
        _ => (total / divisor as f64).to_bits(),
    };
    bits.to_le_bytes()
}

fn reduce_integers(data_type: DataType, op: Op, values: impl ExactSizeIterator<Item = u64>) -> [u8; 8] {
    let divisor = if op == Op::Avg { values.len() } else { 1 };
    let signed = matches!(data_type, DataType::I8 | DataType::I16 | DataType::I32 | DataType::I64);
    let unused = 128 - 8 * data_type.size();
    let wrap = |value: i128| {
        if signed { value << unused >> unused } else { ((value as u128) << unused >> unused) as i128 }
    };
    let combine = |left: i128, right: i128| match op {
        Op::Product => left.wrapping_mul(right),
        Op::Min => left.min(right),
        Op::Max => left.max(right),
        Op::And => left & right,
        Op::Or => left | right,
        Op::Xor => left ^ right,
        _ => left + right,
    };
    let total = values.map(|value| wrap(value.into())).reduce(combine).unwrap_or_default();
    ((wrap(total) / divisor as i128) as u64).to_le_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wrong_stale_and_misplaced_elements_are_counted() {
        for data_type in DataType::ALL {
            let pattern = Pattern::new(data_type, Op::Sum, 3, false);
            let mut buffer = vec![0; 3000 * data_type.size()];
            pattern.fill(&mut buffer, 1, 5);
            assert_eq!(pattern.errors(&buffer, Some(1), 5), 0);
            for (rank, start) in [(Some(2), 5), (None, 5), (Some(1), 6)] {
                assert!(pattern.errors(&buffer, rank, start) > 2900, "{data_type}");
            }
            buffer[0] ^= 1;
            *buffer.last_mut().unwrap() ^= 0x80;
            assert_eq!(pattern.errors(&buffer, Some(1), 5), 2);
        }
    }

    #[test]
    fn a_compressed_result_is_wrong_only_beyond_the_error_bound() {
        for (op, bound) in [(Op::Sum, 3.0), (Op::Avg, 1.0)] {
            let pattern = Pattern::new(DataType::F32, op, 3, true);
            let errors = |offset: f32| {
                let exact =
                    pattern.period(None, 0).as_chunks().0.iter().map(|bytes| f32::from_le_bytes(*bytes));
                pattern.errors(&Vec::from_iter(exact.flat_map(|it| (it + offset).to_le_bytes())), None, 0)
            };
            assert_eq!([0.99, -0.99].map(|share| errors(share * bound)), [0; 2]);
            assert_eq!(
                [1.01, f32::NAN, f32::INFINITY].map(|share| errors(share * bound)),
                [PERIOD as u64; 3]
            );
        }
    }
}
