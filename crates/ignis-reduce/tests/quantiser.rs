//! Block-scaled int8, on every instruction set that this processor has.

use bytemuck::{cast_slice, pod_collect_to_vec};
use half::{bf16, f16};
use ignis_reduce::{
    BLOCK, DataType, Dequantise, InstructionSet, Operand, Quantise, Quantiser, quantised_bytes,
};

const GUARD: u8 = 0xa5;

/// Gives `write` room for `bytes` at an odd address, and checks that it stays inside.
fn written(bytes: usize, write: impl FnOnce(*mut u8)) -> Vec<u8> {
    let mut memory = vec![GUARD; bytes + 2];
    write(memory[1..].as_mut_ptr());
    assert_eq!([memory[0], memory[bytes + 1]], [GUARD; 2]);
    memory[1..=bytes].to_vec()
}

/// Quantises `input`, adds that to `input` `others` times and quantises again. Returns the quantised sum, the
/// residual, and the elements that come back.
fn convert(quantiser: Quantiser, input: &[u8], count: usize, others: usize, divisor: u32) -> [Vec<u8>; 3] {
    let (own, bytes) = (Operand { start: input.as_ptr(), partial: false }, quantised_bytes(count));
    let quantise = |others: &[u8], other_count, residual| {
        let work =
            |into| Quantise { into, own, others: others.as_ptr(), other_count, stride: 0, residual, count };
        // SAFETY: every buffer has room for `count` elements of its kind.
        written(bytes, |into| unsafe { quantiser.quantise(work(into)) })
    };
    let (alone, mut sum) = (quantise(&[], 0, None), Vec::new());
    let residual = written(4 * count, |residual| sum = quantise(&alone, others, Some(residual.cast())));
    let work = |into| Dequantise { into, from: sum.as_ptr(), divisor, count };
    // SAFETY: both buffers have room for `count` elements of their kind.
    let output = written(input.len(), |into| unsafe { quantiser.dequantise(work(into)) });
    [sum, residual, output]
}

/// Each block has magnitudes up to another power of two, and some have a value of a special kind.
fn blocks_of_every_magnitude() -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(1);
    let mut numbers = vec![0.0; BLOCK];
    let largest = (0..23).map(|bit| 2 << bit).chain((1..=255).map(|exponent| exponent << 23));
    for (index, end) in largest.chain(1..700u32).enumerate() {
        let scale = f32::from_bits(end - 1);
        numbers.extend((0..BLOCK).map(|at| scale * if at == 9 { 1.0 } else { 2.0 * random.f32() - 1.0 }));
        let special = [f32::INFINITY, f32::NEG_INFINITY, -f32::NAN].get(index % 7).copied();
        *numbers.last_mut().unwrap() = special.unwrap_or(-scale);
    }
    numbers.extend([f32::MAX, f32::MIN, 1.0]);
    numbers
}

#[test]
fn a_number_moves_by_at_most_a_250th_of_the_largest_in_its_block() {
    let numbers = blocks_of_every_magnitude();
    let quantiser = Quantiser::new(DataType::F32).unwrap();
    let [_, residual, output]: [Vec<f32>; 3] =
        convert(quantiser, cast_slice(&numbers), numbers.len(), 0, 1).map(|bytes| pod_collect_to_vec(&bytes));
    for (at, &number) in numbers.iter().enumerate() {
        if !number.is_finite() {
            let expected = if number.is_nan() { 0x7fc0_0000 } else { number.to_bits() };
            assert_eq!((output[at].to_bits(), residual[at]), (expected, 0.0));
            continue;
        }
        let block = numbers[at / BLOCK * BLOCK..].iter().take(BLOCK).filter(|it| it.is_finite());
        let largest = f64::from(block.fold(0f32, |largest, it| largest.max(it.abs())));
        let (error, least) = (f64::from(number) - f64::from(output[at]), f64::from(f32::from_bits(1)));
        assert!(error.abs() <= largest / 250.0 + least, "{number:e} became {:e}", output[at]);
        assert_eq!(residual[at], error as f32);
    }
}

#[test]
fn every_instruction_set_gives_the_same_bits() {
    let singles = blocks_of_every_magnitude();
    let halves = Vec::from_iter(singles.iter().map(|&it| f16::from_f32(it)));
    let brains = Vec::from_iter(singles.iter().map(|&it| bf16::from_f32(it)));
    for (data_type, input) in [
        (DataType::F32, cast_slice(&singles)),
        (DataType::F16, cast_slice(&halves)),
        (DataType::Bf16, cast_slice(&brains)),
    ] {
        for (count, others, divisor) in [(0, 1, 1), (1, 0, 1), (singles.len(), 0, 1), (singles.len(), 2, 3)] {
            let input: &[u8] = &input[..count * data_type.size()];
            let quantisers = InstructionSet::ALL.iter().filter_map(|&set| Quantiser::using(set, data_type));
            let results = Vec::from_iter(quantisers.map(|it| convert(it, input, count, others, divisor)));
            assert!(results.iter().all(|result| *result == results[0]), "{count} of {data_type}");
        }
    }
}
