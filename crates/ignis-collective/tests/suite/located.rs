//! Minima and maxima with their locations.

use std::fmt::Debug;

use ignis::{Communicator, Element, ErrorKind, Located, Op, bf16, f16};

use crate::support::{assert_error, on_ranks};

/// `ascending` has three values. Later ranks have lower locations, so that no tie is decided by rank order.
fn check<T: Element + PartialEq + Debug>(comm: &mut Communicator, ascending: [T; 3], count: usize) {
    let (rank, size) = (comm.rank(), comm.size());
    let order = |rank: usize, index: usize| index / 3usize.pow(rank as u32) % 3;
    let given = |rank: usize, index: usize| Located::new(ascending[order(rank, index)], index + size - rank);
    let input = Vec::from_iter((0..count).map(|index| given(rank, index)));
    for op in [Op::Min, Op::Max] {
        let winners = |ranks: usize| {
            let merit = |rank, index| if op == Op::Max { order(rank, index) } else { 2 - order(rank, index) };
            let winner = |index| (0..ranks).max_by_key(|&rank| (merit(rank, index), rank)).unwrap();
            Vec::from_iter((0..count).map(|index| given(winner(index), index)))
        };
        let (all, mut output) = (winners(size), input.clone());
        comm.all_reduce(&mut output, op).unwrap();
        assert!(output == all, "{op} of {count} {}", T::DATA_TYPE);
        comm.scan((&input, &mut output), op).unwrap();
        assert!(output == winners(rank + 1), "scan, {op} of {count} {}", T::DATA_TYPE);
        let counts = Vec::from_iter((0..size).map(|it| if it == 0 { count + 1 - size } else { 1 }));
        let start: usize = counts[..rank].iter().sum();
        comm.reduce_scatter_uneven((&input, &mut output[..counts[rank]]), &counts, op).unwrap();
        assert!(output[..counts[rank]] == all[start..start + counts[rank]]);
    }
}

#[test]
fn the_extreme_wins_and_a_tie_goes_to_the_lowest_location() {
    on_ranks(&[2, 3], |comm| {
        macro_rules! check_limits {
            ($($number:ty: $middle:expr),*) => { $(check(comm, [<$number>::MIN, $middle, <$number>::MAX], 27);)* };
        }
        check_limits!(i8: -1, u8: 1, i16: -1, u16: 1, i32: -1, u32: 1, i64: -1, u64: 1, isize: -1, usize: 1);
        check_limits!(f16: f16::NEG_ONE, bf16: bf16::NEG_ONE, f32: -1.0, f64: -1.0);
        check(comm, [f32::NEG_INFINITY, 1e-40, f32::INFINITY], 30_001);
    });
}

#[test]
fn nan_wins_and_the_zeros_differ() {
    on_ranks(&[3], |comm| {
        let rank = comm.rank();
        let mut reduce = |values: [f32; 3], op| {
            let winner = comm.all_reduce_scalar(Located::new(values[rank], rank), op).unwrap();
            (winner.value().to_bits(), winner.location())
        };
        for op in [Op::Min, Op::Max] {
            assert_eq!(reduce([f32::INFINITY, f32::from_bits(0xffc0_0001), f32::NAN], op), (0x7fc0_0000, 1));
        }
        assert_eq!(reduce([0.0, 0.0, -0.0], Op::Min), (0x8000_0000, 2));
        assert_eq!(reduce([-0.0, 0.0, 0.0], Op::Max), (0, 1));
    });
}

#[test]
fn a_mismatch_counts_whole_pairs() {
    on_ranks(&[2], |comm| {
        let mut buffer = vec![Located::new(1i16, 0); 3 + comm.rank()];
        let error = comm.all_reduce(&mut buffer, Op::Min).unwrap_err();
        assert_error(&error, ErrorKind::Mismatch, &["all_reduce(count 3, located i16, min)", "count 4,"]);
    });
    on_ranks(&[2], |comm| {
        let (mut buffer, counts) = ([Located::new(1u8, 0); 8], [[3, 5], [5, 3]][comm.rank()]);
        let error = comm.reduce_scatter_uneven(&mut buffer, &counts, Op::Max).unwrap_err();
        assert_error(&error, ErrorKind::Mismatch, &["sends 5 elements", "expects 3"]);
    });
}
