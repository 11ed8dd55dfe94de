//! Checks a compressed all-reduce against its documented error bound.

use ignis::{Communicator, Compression, DataType, Element, Op, Result, bf16, f16};

const BLOCK: usize = 256;

/// A rank's input. Magnitudes differ widely from block to block, so one scale in the wrong place would show.
pub fn input(rank: usize, count: usize) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(rank as u64);
    (0..count).map(|at| (random.f32() - 0.5) * [1.0, 900.0, 0.01, 0.0, 30.0][at / BLOCK % 5]).collect()
}

pub fn assert_same_bits(comm: &mut Communicator, values: &[f32]) -> Result<()> {
    let digest = *blake3::hash(bytemuck::cast_slice(values)).as_bytes();
    let mut of_first = digest;
    comm.broadcast(&mut of_first, 0)?;
    assert_eq!(digest, of_first, "rank {} has other bits than rank 0", comm.rank());
    Ok(())
}

/// The ranks differ in whether they work in place, and in whether they block. Returns whether precision was lost.
pub fn check(comm: &mut Communicator, data_type: DataType, op: Op, count: usize) -> Result<bool> {
    match data_type {
        DataType::F16 => check_as(comm, op, count, f16::from_f32, f16::EPSILON.into()),
        DataType::Bf16 => check_as(comm, op, count, bf16::from_f32, bf16::EPSILON.into()),
        _ => check_as(comm, op, count, |value| value, f32::EPSILON),
    }
}

fn check_as<T: Element + Into<f32>>(
    comm: &mut Communicator,
    op: Op,
    count: usize,
    narrow: fn(f32) -> T,
    epsilon: f32,
) -> Result<bool> {
    let input_of = |rank| Vec::from_iter(input(rank, count).into_iter().map(narrow));
    let (mut own, mut output) = (input_of(comm.rank()), vec![T::default(); count]);
    match (comm.rank() + count) % 3 {
        0 => comm.all_reduce_compressed((&own, &mut output), op, Compression::Int8)?,
        1 => output = comm.start_all_reduce_compressed(own, op, Compression::Int8)?.wait()?,
        _ => {
            comm.all_reduce_compressed(&mut own, op, Compression::Int8)?;
            output = own;
        }
    }
    let output = Vec::from_iter(output.into_iter().map(Into::into));
    assert_same_bits(comm, &output)?;

    let (mut sums, mut magnitudes) = (vec![0.0; count], vec![0.0; count.div_ceil(BLOCK)]);
    for rank in 0..comm.size() {
        let values = Vec::from_iter(input_of(rank).into_iter().map(|it| f64::from(it.into())));
        sums.iter_mut().zip(&values).for_each(|(sum, value)| *sum += value);
        for (magnitude, block) in magnitudes.iter_mut().zip(values.chunks(BLOCK)) {
            *magnitude += block.iter().fold(0f64, |largest, it| largest.max(it.abs()));
        }
    }
    let (divisor, mut is_lossy) = (if op == Op::Avg { comm.size() as f64 } else { 1.0 }, false);
    for (at, found) in output.into_iter().enumerate() {
        let (error, rounding) =
            ((f64::from(found) - sums[at] / divisor).abs(), f64::from(found.abs() * epsilon) / 2.0);
        let bound = magnitudes[at / BLOCK] / 125.0 / divisor;
        assert!(
            error <= bound + rounding,
            "the {op} of {} is off by {error} at {at} of {count}",
            T::DATA_TYPE
        );
        is_lossy |= error > bound / 100.0 + rounding;
    }
    Ok(is_lossy)
}
