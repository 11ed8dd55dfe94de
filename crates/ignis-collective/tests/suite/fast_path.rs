//! Repeated calls, which skip planning, posting or the progress thread, must behave as the first one does.

use std::time::{Duration, Instant};

use ignis::{Communicator, Op, Transport};

use crate::support::{TIME_LIMIT, on_ranks, run_each};

#[test]
fn calls_are_right_in_more_shapes_than_the_plan_cache_holds() {
    on_ranks(&[2], |comm| {
        let rank = comm.rank();
        for count in (0..3).flat_map(|_| 1..400) {
            let mut data = Vec::from_iter((0..count).map(|index| (index * (rank + 1) + count) as u32));
            comm.all_reduce(&mut data, Op::Sum).unwrap();
            assert!(data.into_iter().eq((0..count).map(|index| (3 * index + 2 * count) as u32)), "{count}");
        }
    });
}

#[test]
fn a_started_call_advances_alone_after_many_that_were_waited_for_at_once() {
    on_ranks(&[2], |comm| {
        for count in [1, 100_000, 1] {
            for _ in 0..50 {
                assert_eq!(comm.start_all_reduce(vec![1u32], Op::Sum).unwrap().wait().unwrap(), [2]);
            }
            let sum = comm.start_all_reduce(vec![3u32; count], Op::Sum).unwrap();
            // Rank 0 sees its call end only if its progress thread has taken it up.
            let begun = Instant::now();
            while comm.rank() == 0 && !sum.is_done() {
                assert!(begun.elapsed() < TIME_LIMIT);
                std::thread::sleep(Duration::from_millis(1));
            }
            assert!(sum.wait().unwrap() == vec![6; count]);
        }
    });
}

#[test]
fn messages_keep_their_order_when_only_some_take_the_fast_path() {
    const LENGTHS: [usize; 9] =
        [0, 8, 33, 1 << 10, 32 << 10, (32 << 10) + 1, 128 << 10, (128 << 10) + 1, 1 << 20];
    on_ranks(&[2], |comm| {
        let mut random = fastrand::Rng::with_seed(7);
        for number in 0..200u8 {
            let (length, sender) = (LENGTHS[random.usize(..LENGTHS.len())], usize::from(random.u8(..4) == 0));
            let message = vec![number; length];
            if comm.rank() == sender {
                comm.send(&message, 1 - sender, 5).unwrap();
            } else {
                let mut buffer = vec![255u8; length];
                comm.receive(&mut buffer, sender, 5).unwrap();
                assert!(buffer == message, "message {number}, of {length} bytes");
            }
        }
    });
}

#[test]
fn medium_sends_over_tcp_need_no_round_trip_and_leave_room_for_small_ones() {
    const MEDIUM: usize = 128 << 10;
    let mut ranks = Communicator::builder().timeout(TIME_LIMIT).transport(Transport::Tcp).local(2).unwrap();
    run_each(&mut ranks, |comm| {
        if comm.rank() == 0 {
            // The receiver asks for this one only after it has had the last.
            comm.send(&vec![0u8; MEDIUM], 1, 0).unwrap();
            let rest = Vec::from_iter(
                (1..=250).map(|value| comm.start_send(vec![value as u8; MEDIUM], 1, 0).unwrap()),
            );
            comm.send(&[7u8], 1, 0).unwrap();
            comm.send(&[8u8], 1, 1).unwrap();
            rest.into_iter().for_each(|send| drop(send.wait().unwrap()));
        } else {
            let (mut small, mut medium) = ([0u8], vec![255u8; MEDIUM]);
            comm.receive(&mut small, 0, 1).unwrap();
            for value in 0..=250 {
                comm.receive(&mut medium, 0, 0).unwrap();
                assert!(medium == vec![value; MEDIUM], "{value}");
            }
            comm.receive(&mut small, 0, 0).unwrap();
            assert_eq!(small, [7]);
        }
    });
}
