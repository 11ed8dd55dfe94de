//! Receives that are cancelled or dropped, and calls that closing withdraws.

use std::time::Duration;

use ignis::{Communicator, ErrorKind, Source, Tag, wait_any};

use crate::support::{assert_error, builders, on_ranks};

#[test]
fn a_cancelled_receive_takes_nothing_and_a_matched_one_cannot_be_cancelled() {
    on_ranks(&[2], |comm| {
        let peer = 1 - comm.rank();
        // Its length would fail the communicator, if it still matched.
        let cancelled = comm.start_receive(vec![7u8; 9], peer, 0).unwrap();
        assert!(cancelled.cancel() && cancelled.is_done() && cancelled.cancel());
        let failed = cancelled.wait().unwrap_err();
        assert_eq!((failed.error.kind(), failed.buffers), (ErrorKind::Cancelled, vec![7; 9]));
        let barrier = comm.start_barrier().unwrap();
        assert!(!barrier.cancel());
        barrier.wait().unwrap();
        let (send, receive) =
            (comm.start_send(vec![1u8], peer, 0).unwrap(), comm.start_receive(vec![0u8], peer, 0).unwrap());
        wait_any(&[&receive]);
        assert!(!send.cancel() && !receive.cancel());
        assert_eq!(receive.wait().unwrap().0, [1]);
        send.wait().unwrap();
    });
}

#[test]
fn cancelling_from_another_thread_ends_a_wait() {
    let comm = Communicator::builder().timeout(None).local(1).unwrap().remove(0);
    let pending = comm.start_receive(vec![0u8], 0, 0).unwrap();
    std::thread::scope(|scope| {
        let waiter = scope.spawn(|| wait_any(&[&pending]));
        std::thread::sleep(Duration::from_millis(20));
        assert!(pending.cancel());
        assert_eq!(waiter.join().unwrap(), Some(0));
    });
}

#[test]
fn receives_that_are_given_up_at_any_stage_lose_nothing_and_keep_the_order() {
    const MESSAGES: u32 = 150;
    let message =
        |index: u32| vec![index; [1, 8000, 9000, 300_000][fastrand::Rng::with_seed(index.into()).usize(..4)]];
    on_ranks(&[2], |comm| {
        if comm.rank() == 0 {
            let sends = Vec::from_iter(
                (0..MESSAGES).map(|index| comm.start_send(message(index), 1, index % 3).unwrap()),
            );
            return sends.into_iter().for_each(|send| drop(send.wait().unwrap()));
        }
        let (mut rng, mut next) = (fastrand::Rng::with_seed(1), 0);
        while next < MESSAGES {
            let got = match rng.u8(..5) {
                0 => comm.receive_vec(0, Tag::Any).unwrap().0,
                1 => {
                    let pending = comm.start_receive_up_to(vec![0; 300_000], Source::Any, Tag::Any).unwrap();
                    (0..rng.u8(..4)).for_each(|_| std::thread::yield_now());
                    let is_cancelled = pending.cancel();
                    let outcome = pending.wait();
                    assert_eq!(outcome.is_err(), is_cancelled);
                    let Ok((room, received)) = outcome else { continue };
                    room[..received.count].to_vec()
                }
                _ => {
                    let mut dropped =
                        Vec::from_iter((0..rng.u8(1..4)).map(|_| comm.receive_async::<u32>(0, Tag::Any)));
                    match rng.bool() {
                        true => _ = wait_any(&dropped),
                        false => (0..rng.u8(..4)).for_each(|_| std::thread::yield_now()),
                    }
                    rng.shuffle(&mut dropped);
                    continue;
                }
            };
            assert!(got == message(next), "message {} came in place of {next}", got[0]);
            next += 1;
        }
    });
}

#[test]
fn a_send_ends_although_the_receive_that_cleared_it_was_dropped() {
    on_ranks(&[2], |comm| {
        let large = vec![9u64; 2 << 20];
        if comm.rank() == 0 {
            comm.send(&large, 1, 0).unwrap();
            return comm.barrier().unwrap();
        }
        comm.probe(0, 0).unwrap();
        let dropped = comm.receive_async::<u64>(0, 0);
        // This probe comes after the receive, so that has matched once it ends.
        assert_eq!(comm.try_probe(0, 0).unwrap(), None);
        drop(dropped);
        comm.barrier().unwrap();
        let mut got = vec![0u64; large.len()];
        comm.receive(&mut got, 0, 0).unwrap();
        assert!(got == large);
    });
}

/// With no timeout, a close that withdrew nothing would never end.
fn on_closing_ranks(size: usize, work: impl Fn(Communicator) + Sync) {
    for builder in builders() {
        let ranks = builder.timeout(None).local(size).unwrap();
        std::thread::scope(|scope| ranks.into_iter().for_each(|comm| _ = scope.spawn(|| work(comm))));
    }
}

/// The error of a receive depends on which of the two ranks began to close first.
fn assert_in_vain(error: &ignis::Error) {
    match error.kind() {
        ErrorKind::RankLost => assert_error(error, ErrorKind::RankLost, &["is closing"]),
        _ => assert_error(error, ErrorKind::Cancelled, &["was withdrawn"]),
    }
}

#[test]
fn a_receive_from_a_rank_that_has_left_fails_alone_unless_it_is_exact() {
    for builder in builders() {
        let [leaver, one, other] = builder.timeout(None).local(3).unwrap().try_into().unwrap();
        let listeners = [&one, &other].map(|comm| comm.receive_async::<u8>(0, 9));
        leaver.send(&[5u8], 1, 1).unwrap();
        leaver.close().unwrap();
        for listener in listeners {
            assert_error(&listener.wait().unwrap_err(), ErrorKind::RankLost, &["rank 0 exited"]);
        }
        assert_error(&one.probe(0, 9).unwrap_err(), ErrorKind::RankLost, &["rank 0 exited"]);
        other.send(&[6u8], 1, 1).unwrap();
        assert_eq!([0, 2].map(|peer| one.receive_vec::<u8>(peer, 1).unwrap().0), [[5], [6]]);
        assert_eq!(Some(one.receive(&mut [0u8], 0, 9).unwrap_err().kind()), one.error().map(|it| it.kind()));
    }
}

#[test]
fn a_rank_that_waits_for_one_that_is_closing_is_told_so() {
    on_closing_ranks(2, |mut comm| {
        let _stop = comm.start_receive(vec![0u8], 1 - comm.rank(), 9).unwrap();
        if comm.rank() == 0 {
            return assert_error(&comm.close().unwrap_err(), ErrorKind::RankLost, &["rank 0 is closing"]);
        }
        for _ in 0..2 {
            assert_error(
                &comm.receive(&mut [0u8], 0, 0).unwrap_err(),
                ErrorKind::RankLost,
                &["rank 0 is closing"],
            );
        }
        assert!(comm.error().is_none());
        assert_error(&comm.barrier().unwrap_err(), ErrorKind::RankLost, &["rank 0 is closing"]);
    });
}

#[test]
fn closing_withdraws_what_can_no_longer_match() {
    // In turn: all ranks have calls in flight, or only some, so that the others just leave.
    for (busy_ranks, source) in [(4, None), (4, Some(Source::Any)), (1, None), (2, Some(Source::Any))] {
        on_closing_ranks(4, |mut comm| {
            let (rank, next) = (comm.rank(), (comm.rank() + 1) % 4);
            let calls = (rank < busy_ranks).then(|| {
                let receive = comm.start_receive(vec![0u8], source.unwrap_or(next.into()), 1).unwrap();
                (
                    receive,
                    comm.receive_async::<u8>(rank, Tag::Any),
                    comm.start_send(vec![0u8; 1 << 20], next, 2).unwrap(),
                )
            });
            comm.barrier().unwrap();
            comm.close().unwrap();
            let Some((receive, from_itself, send)) = calls else { return };
            for error in [from_itself.wait().unwrap_err(), send.wait().unwrap_err().error] {
                assert_error(&error, ErrorKind::Cancelled, &[&format!("withdrawn when rank {rank} closed")]);
            }
            assert_in_vain(&receive.wait().unwrap_err().error);
        });
    }
}

#[test]
fn closing_still_waits_for_what_can_match() {
    for (is_slow_to_close, count) in [(false, 1), (false, 100_000), (true, 100_000)] {
        on_closing_ranks(2, |comm| {
            let peer = 1 - comm.rank();
            if comm.rank() == 1 && is_slow_to_close {
                std::thread::sleep(Duration::from_millis(400));
            }
            let send = comm.start_send(vec![3u8; count], peer, 0).unwrap();
            let (receive, spare) =
                (comm.receive_async::<u8>(Source::Any, 0), comm.receive_async::<u8>(peer, 0));
            comm.close().unwrap();
            send.wait().unwrap();
            assert!(receive.wait().unwrap().0 == vec![3; count]);
            assert_in_vain(&spare.wait().unwrap_err());
        });
    }
}

#[test]
fn a_rank_that_drops_its_communicator_after_giving_up_a_receive_aborts_nobody() {
    let [one, other] = Communicator::local(2).unwrap().try_into().unwrap();
    let dropped = one.receive_async::<u8>(1, 0);
    let reads_on = other.receive_async::<u8>(0, 0);
    one.send(&[1u8], 1, 0).unwrap();
    drop((dropped, one));
    assert_eq!(reads_on.wait().unwrap().0, [1]);
    other.close().unwrap();
}
