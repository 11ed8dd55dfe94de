//! Communicators of the same ranks share connections and threads, yet never hold each other up.

use std::time::{Duration, Instant};

use ignis::{Communicator, ErrorKind, Op, Pending};

use crate::support::{TIME_LIMIT, builders, on_ranks, run_each};

fn duplicate(comm: &mut Communicator) -> Communicator {
    comm.split(0, 0).unwrap().unwrap()
}

fn check_sum(comm: &mut Communicator, count: usize) {
    let mut values = vec![comm.rank() as u32 + 1; count];
    comm.all_reduce(&mut values, Op::Sum).unwrap();
    assert!(values == vec![(comm.size() * (comm.size() + 1) / 2) as u32; count]);
}

/// Waits without running the engine, so that only the progress thread can end the call.
fn wait_passively<B: Send, T>(pending: Pending<B, T>) -> T {
    let begun = Instant::now();
    while !pending.is_done() {
        assert!(begun.elapsed() < TIME_LIMIT, "the call is held up");
        std::thread::sleep(Duration::from_millis(1));
    }
    pending.wait().unwrap()
}

#[test]
fn a_communicator_that_is_stuck_with_full_links_holds_up_no_other() {
    const BYTES: usize = 40 << 20;
    for builder in builders() {
        let mut ranks = builder.local(2).unwrap();
        let (mut stuck, mut others): (Vec<_>, Vec<_>) =
            run_each(&mut ranks, |comm| (duplicate(comm), duplicate(comm))).into_iter().unzip();
        run_each(&mut stuck, |comm| check_sum(comm, 1));
        let broadcast = stuck[0].start_broadcast(vec![5u8; BYTES], 0).unwrap();
        std::thread::sleep(Duration::from_millis(100));

        // These end although rank 1 is in no call at all.
        (0..3u32).for_each(|tag| others[0].send(&[tag; 500], 1, tag).unwrap());
        for tag in 0..3 {
            assert_eq!(
                wait_passively(others[1].start_receive(vec![0u32; 500], 0, tag).unwrap()).0,
                [tag; 500]
            );
        }
        run_each(&mut others, |comm| [1, 2_000_000].map(|count| check_sum(comm, count)));
        assert!(!broadcast.is_done());

        assert!(wait_passively(stuck[1].start_broadcast(vec![0u8; BYTES], 0).unwrap()) == vec![5; BYTES]);
        broadcast.wait().unwrap();
    }
}

#[test]
fn a_communicator_that_fails_in_the_middle_of_a_message_leaves_the_others_usable() {
    on_ranks(&[2, 3], |comm| {
        for _ in 0..3 {
            let mut doomed = duplicate(comm);
            check_sum(&mut doomed, 1);
            let pending = (comm.rank() == 0).then(|| doomed.start_broadcast(vec![1u8; 24 << 20], 0).unwrap());
            check_sum(comm, 100_000);
            doomed.abort_handle().abort();
            assert!(
                pending.is_none_or(|it| it
                    .wait()
                    .is_err_and(|failed| failed.error.kind() == ErrorKind::Aborted))
            );
            drop(doomed);
            check_sum(comm, 100_000);
        }
    });
}

#[test]
fn calls_on_many_communicators_may_start_in_a_different_order_on_each_rank() {
    on_ranks(&[3], |comm| {
        let mut parts: Vec<_> = (0..20).map(|number| (number, duplicate(comm))).collect();
        fastrand::Rng::with_seed(comm.rank() as u64).shuffle(&mut parts);
        let count = |number: u32| [1, 3000, 200_000][number as usize % 3];
        let start = |(number, part): &mut (u32, Communicator)| {
            (*number, part.start_all_reduce(vec![*number; count(*number)], Op::Sum).unwrap())
        };
        for (number, pending) in parts.iter_mut().map(start).collect::<Vec<_>>() {
            assert!(wait_passively(pending) == vec![3 * number; count(number)]);
        }
    });
}

#[test]
fn a_message_arrives_although_its_sender_closed_as_soon_as_the_link_opened() {
    on_ranks(&[3], |comm| {
        for round in 0..20u32 {
            let (part, mut got) = (duplicate(comm), [0]);
            match part.rank() {
                0 => (1..3).for_each(|_| _ = part.receive(&mut got, ignis::Source::Any, 0).unwrap()),
                _ => part.send(&[round], 0, 0).unwrap(),
            }
            assert!(part.rank() > 0 || got == [round]);
        }
    });
}

/// Two ranks that are not neighbours drop their connection with each subgroup, just as the next one needs it.
#[test]
fn a_connection_that_closes_as_a_new_communicator_needs_it_is_no_death() {
    on_ranks(&[6], |comm| {
        for _ in 0..15 {
            let pair = comm.split(comm.rank() as u64 % 3, 0).unwrap();
            check_sum(&mut pair.unwrap(), 10);
        }
    });
}

#[test]
fn every_rank_gets_a_new_communicator_even_if_a_faster_rank_has_already_shrunk_it() {
    on_ranks(&[4], |comm| {
        for _ in 0..20 {
            let mut child = duplicate(comm);
            let mut once = child.shrink().unwrap().communicator;
            let twice = once.shrink().unwrap().communicator;
            assert_eq!((once.size(), twice.size()), (4, 4));
            comm.barrier().unwrap();
        }
    });
}

#[test]
fn every_rank_joins_even_if_a_faster_rank_has_already_aborted() {
    for _ in 0..20 {
        let (id, all_joined) =
            (Communicator::builder().interface("127.0.0.1").unique_id().unwrap(), std::sync::Barrier::new(4));
        let join = |rank| {
            let joined = builders()[0].join(&id, rank, 4).inspect(|comm| comm.abort_handle().abort());
            all_joined.wait();
            joined.unwrap();
        };
        std::thread::scope(|scope| (0..4).for_each(|rank| drop(scope.spawn(move || join(rank)))));
    }
}
