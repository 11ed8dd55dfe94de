//! Reductions with the caller's own operator.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use ignis::{Communicator, ErrorKind, Op, Result};

use crate::support::{assert_error, on_ranks};

/// It is neither commutative nor associative, so only one order of operands gives its result.
fn mix(left: u64, right: u64) -> u64 {
    left.wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(7) ^ right
}

fn value(rank: usize, index: usize) -> u64 {
    (index as u64) << 8 | (rank as u64 + 1)
}

fn folds(ranks: usize, count: usize) -> Vec<u64> {
    (0..count).map(|index| (0..ranks).map(|rank| value(rank, index)).reduce(mix).unwrap_or(77)).collect()
}

#[test]
fn operands_are_applied_in_rank_order() {
    on_ranks(&[1, 3], |comm| {
        let (rank, size) = (comm.rank(), comm.size());
        // One owner, a slice for each rank, and a second piece that has fewer elements than there are ranks.
        for count in [0, 1, 100, 9_001, 262_145] {
            let (input, root) = (Vec::from_iter((0..count).map(|index| value(rank, index))), count % size);
            let all = folds(size, count);
            macro_rules! check {
                ($call:ident($($argument:expr)?) gives $expected:expr, $in_place:expr) => {
                    let expected: &[u64] = $expected;
                    let (mut output, mut buffer) = (vec![0; expected.len()], input.clone());
                    comm.$call((&input, &mut output), mix $(, $argument)?).unwrap();
                    comm.$call(&mut buffer, mix $(, $argument)?).unwrap();
                    let in_place = if $in_place { expected } else { &input };
                    assert!(output == expected && buffer == in_place, "{} of {count}", stringify!($call));
                };
            }
            check!(all_reduce_with() gives &all, true);
            check!(reduce_with(root) gives if rank == root { &all } else { &[] }, rank == root);
            check!(scan_with() gives &folds(rank + 1, count), true);
            check!(exclusive_scan_with(77) gives &folds(rank, count), true);
        }
    });
}

#[test]
fn each_result_is_worked_out_once_on_a_calling_thread() {
    let turns = AtomicU64::new(0);
    on_ranks(&[3], |comm| {
        for count in [5, 5_000] {
            let (caller, mut calls, mut buffer) = (std::thread::current().id(), 0, vec![[0u64; 3]; count]);
            let fickle = |_, _| {
                assert_eq!(std::thread::current().id(), caller);
                calls += 1;
                [turns.fetch_add(1, Relaxed); 3]
            };
            comm.all_reduce_with(&mut buffer, fickle).unwrap();
            assert_eq!(comm.all_reduce_scalar(calls, Op::Sum).unwrap(), 2 * count);
            let mut first_ranks = buffer.clone();
            comm.broadcast(&mut first_ranks, 0).unwrap();
            assert!(buffer == first_ranks);
        }
    });
}

#[test]
fn a_panic_fails_the_call_on_every_rank() {
    type Call = fn(&mut Communicator, &mut [u64], &dyn Fn(u64, u64) -> u64) -> Result<()>;
    let calls: [(Call, &str); 3] = [
        (|comm, buffer, op| comm.all_reduce_with(buffer, op), "all_reduce_with"),
        (|comm, buffer, op| comm.reduce_with(buffer, op, 0), "reduce_with"),
        (|comm, buffer, op| comm.exclusive_scan_with(buffer, op, 0), "exclusive_scan_with"),
    ];
    for ((call, name), (count, culprit)) in calls.into_iter().flat_map(|it| [(it, (1, 0)), (it, (9_000, 2))])
    {
        on_ranks(&[3], |comm| {
            let rank = comm.rank();
            let op =
                |left, _| if rank == culprit { std::panic::resume_unwind(Box::new("ours")) } else { left };
            let error = match catch_unwind(AssertUnwindSafe(|| call(comm, &mut vec![1; count], &op))) {
                Ok(outcome) => outcome.unwrap_err(),
                Err(panic) => {
                    assert_eq!((rank, panic.downcast_ref()), (culprit, Some(&"ours")));
                    comm.barrier().unwrap_err()
                }
            };
            assert_error(&error, ErrorKind::Aborted, &[&format!("rank {culprit} gave to {name} panicked")]);
        });
    }
}

#[test]
fn a_mismatch_names_the_calls_as_they_were_made() {
    let expect = |words: &[&str], odd: fn(&mut Communicator) -> Result<()>| {
        on_ranks(&[3], |comm| {
            let outcome = if comm.rank() == 1 { odd(comm) } else { comm.all_reduce_with(&mut [1; 5], mix) };
            let usual = "made all_reduce(count 5, u64, its own operator)";
            assert_error(&outcome.unwrap_err(), ErrorKind::Mismatch, &[words, &[usual]].concat());
        });
    };
    expect(&["operator of call 1", "u64, sum"], |comm| comm.all_reduce(&mut [1u64; 5], Op::Sum));
    expect(&["count of call 1", "count 90000,"], |comm| comm.all_reduce_with(&mut vec![1; 90_000], mix));
    expect(&["type of call 1", "i64"], |comm| comm.all_reduce_with(&mut [1; 5], i64::min));
    expect(&["collective of call 1", "made scan("], |comm| comm.scan_with(&mut [1; 5], mix));
}

#[test]
fn bad_arguments_leave_the_communicator_usable() {
    on_ranks(&[2], |comm| {
        let short = comm.scan_with((&[1; 3], &mut [0; 2]), mix).unwrap_err();
        assert_error(&short, ErrorKind::InvalidArgument, &["output of scan has 2 elements, but needs 3"]);
        let absent = comm.reduce_with(&mut [1], mix, 2).unwrap_err();
        assert_error(&absent, ErrorKind::InvalidArgument, &["the root is 2"]);
        let mut implied = [comm.rank() == 0];
        comm.all_reduce_with(&mut implied, |left, right| !left | right).unwrap();
        assert_eq!(implied, [false]);
    });
}
