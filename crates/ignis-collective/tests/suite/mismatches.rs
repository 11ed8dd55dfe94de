use std::time::Duration;

use ignis::{Communicator, ErrorKind, Op, Result};

use crate::support::{assert_error, builders, on_ranks, run_each};

/// Every rank must get the error, from the call or else from the next.
fn expect_mismatch(size: usize, words: &[&str], call: impl Fn(&mut Communicator) -> Result<()> + Sync) {
    on_ranks(&[size], |comm| {
        let error = comm.barrier().and_then(|()| call(comm)).and_then(|()| comm.barrier()).unwrap_err();
        assert_error(&error, ErrorKind::Mismatch, words);
        assert_eq!(comm.barrier().unwrap_err().to_string(), error.to_string());
    });
}

#[test]
fn different_counts_never_succeed() {
    for (odd, usual) in [(1000, 998), (0, 5), (3, 600_000), (600_000, 1)] {
        on_ranks(&[2, 5], |comm| {
            let count = if comm.rank() == 0 { odd } else { usual };
            let error = comm.all_reduce(&mut vec![1i32; count], Op::Sum).unwrap_err();
            assert_error(
                &error,
                ErrorKind::Mismatch,
                &[
                    "count of call 1",
                    &format!("rank 0 made all_reduce(count {odd},"),
                    &format!("count {usual},"),
                ],
            );
        });
    }
}

#[test]
fn the_error_names_the_call_and_the_field() {
    expect_mismatch(3, &["operator of call 2", "max", "sum", "rank 1"], |comm| {
        comm.all_reduce(&mut [1.0f32], if comm.rank() == 1 { Op::Max } else { Op::Sum })
    });
    expect_mismatch(3, &["type of call 2", "u32", "f32"], |comm| match comm.rank() {
        2 => comm.all_reduce(&mut [1u32], Op::Sum),
        _ => comm.all_reduce(&mut [1f32], Op::Sum),
    });
    expect_mismatch(3, &["collective of call 2", "all_gather", "all_to_all"], |comm| match comm.rank() {
        0 => comm.all_gather(&mut [0u8; 3]),
        _ => comm.all_to_all(&mut [0u8; 3]),
    });
    expect_mismatch(3, &["root of call 2", "root 0", "root 1"], |comm| {
        comm.reduce(&mut [1u8], Op::Sum, comm.rank() % 2)
    });
    expect_mismatch(3, &["call 2", "rank 1 sends 2 elements", "rank 0 expects 1"], |comm| {
        comm.gather_uneven(
            (&vec![0u8; 1 + comm.rank() % 2], &mut [0u8; 3]),
            if comm.rank() == 0 { &[1, 1, 1] } else { &[] },
            0,
        )
    });
}

#[test]
fn a_scan_fails_on_the_first_rank_if_the_last_differs() {
    on_ranks(&[5], |comm| {
        let outcome = match comm.rank() {
            4 => comm.exclusive_scan(&mut [1u8], Op::Sum),
            _ => comm.scan(&mut [1u8], Op::Sum),
        };
        let words = ["collective of call 1", "made scan(count 1, u8, sum)", "rank 4 made exclusive_scan("];
        assert_error(&outcome.unwrap_err(), ErrorKind::Mismatch, &words);
    });
}

#[test]
fn a_repeated_call_is_checked_like_the_first() {
    expect_mismatch(2, &["count of call 6", "count 1,", "count 2,"], |comm| {
        [1, 2, 1, 2, 1 + comm.rank()]
            .into_iter()
            .try_for_each(|count| comm.all_reduce(&mut vec![1u8; count], Op::Sum))
    });
}

#[test]
fn ranks_that_only_wait_still_find_out() {
    expect_mismatch(4, &["root of call 2"], |comm| comm.broadcast(&mut [0u8], (comm.rank() + 1) % 4));
}

#[test]
fn ranks_that_only_send_find_out_at_the_next_call_or_at_close() {
    expect_mismatch(6, &["root of call 2"], |comm| comm.broadcast(&mut [0u8], comm.rank()));
    for builder in builders() {
        let mut ranks = builder.local(3).unwrap();
        run_each(&mut ranks, |comm| drop(comm.broadcast(&mut [0u8], comm.rank())));
        for comm in ranks {
            assert_eq!(
                comm.recent_calls()[0].to_string(),
                format!("call 1: broadcast(count 1, u8, root {})", comm.rank())
            );
            assert_error(&comm.close().unwrap_err(), ErrorKind::Mismatch, &["root of call 1"]);
        }
    }
}

#[test]
fn closing_after_matching_calls_needs_no_peer_to_close() {
    for builder in builders() {
        let mut ranks = builder.local(6).unwrap();
        run_each(&mut ranks, |comm| comm.broadcast(&mut [0u8], 4).unwrap());
        ranks.into_iter().for_each(|comm| comm.close().unwrap());
    }
}

#[test]
fn a_call_refused_on_one_rank_is_not_paired_with_the_next() {
    expect_mismatch(3, &["call 2", "rank 1 made a call that was refused"], |comm| {
        if comm.rank() == 1 {
            assert_eq!(comm.all_reduce(&mut [1f32], Op::Xor).unwrap_err().kind(), ErrorKind::InvalidArgument);
        }
        comm.all_reduce(&mut [1f32], Op::Sum)
    });
}

#[test]
fn a_timeout_says_who_is_late_and_what_it_last_did() {
    for builder in builders() {
        let mut ranks = builder.local(6).unwrap();
        run_each(&mut ranks, |comm| comm.all_reduce(&mut [1u8], Op::Min).unwrap());
        ranks[0].set_timeout(Duration::from_secs(1));
        let late = ranks.remove(3);
        for error in run_each(&mut ranks, |comm| comm.barrier().unwrap_err()) {
            assert_error(
                &error,
                ErrorKind::Timeout,
                &["call 2, barrier", "rank 3 has not made it (its last was call 1, all_reduce("],
            );
            assert!(error.ranks().contains(&3));
        }
        drop(late);
    }
}

#[test]
fn a_rank_that_leaves_early_is_named() {
    for builder in builders() {
        let mut ranks = builder.timeout(None).local(6).unwrap();
        drop(ranks.remove(3));
        for error in run_each(&mut ranks, |comm| comm.barrier().unwrap_err()) {
            assert_error(&error, ErrorKind::RankLost, &["rank 3"]);
            assert_eq!(error.ranks(), [3]);
        }
    }
}
