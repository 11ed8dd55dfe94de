use std::time::Duration;

use ignis::{Communicator, ErrorKind, Op, ShrinkOptions};

use crate::support::{assert_error, builders, on_ranks, run_each};

fn gather(comm: &mut Communicator, own: usize) -> Vec<u64> {
    let mut all = vec![0; comm.size()];
    comm.all_gather((&[own as u64], &mut all)).unwrap();
    all
}

#[test]
fn split_groups_by_color_and_orders_by_key() {
    on_ranks(&[6], |comm| {
        let rank = comm.rank();
        let part = comm.split((rank != 5).then_some(rank as u64 % 2), -(rank as i64)).unwrap();
        assert_eq!(part.is_none(), rank == 5);
        if let Some(mut part) = part {
            assert_eq!(gather(&mut part, rank), [&[4, 2, 0][..], &[3, 1]][rank % 2]);
            assert_eq!(part.link_kind(1 - part.rank().min(1)), comm.link_kind(5));
            let mut alone = part.split(rank as u64, 0).unwrap().unwrap();
            assert_eq!(gather(&mut alone, rank), [rank as u64]);
        }
        comm.barrier().unwrap();
    });
}

#[test]
fn a_failed_part_leaves_its_parent_usable() {
    on_ranks(&[3], |comm| {
        let mut part = comm.split(0, 0).unwrap().unwrap();
        assert_eq!(
            part.all_reduce(&mut vec![0u8; comm.rank()], Op::Sum).unwrap_err().kind(),
            ErrorKind::Mismatch
        );
        assert_eq!(gather(comm, comm.rank()), [0, 1, 2]);
    });
}

#[test]
fn survivors_shrink_whoever_is_lost() {
    for builder in builders() {
        for (size, lost) in [(2, &[0][..]), (2, &[1]), (6, &[0, 1, 3, 5]), (7, &[3])] {
            let mut ranks = builder.local(size).unwrap();
            run_each(&mut ranks, |comm| (0..3).for_each(|_| comm.barrier().unwrap()));
            ranks.retain(|comm| !lost.contains(&comm.rank()));
            let left: Vec<u64> = ranks.iter().map(|comm| comm.rank() as u64).collect();
            run_each(&mut ranks, |comm| {
                assert_eq!(comm.barrier().unwrap_err().kind(), ErrorKind::RankLost);
                let mut shrunk = comm.shrink().unwrap();
                assert_eq!(gather(&mut shrunk.communicator, comm.rank()), left);
                assert_eq!(
                    shrunk.new_ranks,
                    (0..size as u64).map(|old| left.iter().position(|&it| it == old)).collect::<Vec<_>>()
                );
                assert_eq!(shrunk.completed_calls, 3);
            });
        }
    }
}

#[test]
fn shrink_recovers_from_a_mismatch_with_every_rank() {
    on_ranks(&[3], |comm| {
        comm.all_reduce(&mut vec![0u8; comm.rank()], Op::Sum).unwrap_err();
        let mut shrunk = comm.shrink().unwrap();
        assert_eq!(
            (gather(&mut shrunk.communicator, comm.rank()), shrunk.completed_calls),
            (vec![0, 1, 2], 0)
        );
    });
}

#[test]
fn excluding_live_ranks_leaves_the_parent_usable() {
    on_ranks(&[4], |comm| {
        if comm.rank() % 2 == 1 {
            let mut shrunk = comm.shrink_with(ShrinkOptions::default().exclude([2, 0])).unwrap();
            assert_eq!(gather(&mut shrunk.communicator, comm.rank()), [1, 3]);
        }
        assert_eq!(gather(comm, comm.rank()), [0, 1, 2, 3]);
    });
}

#[test]
fn shrink_names_a_live_rank_that_never_calls_it() {
    for (builder, absent) in builders().into_iter().flat_map(|builder| [(builder.clone(), 0), (builder, 2)]) {
        let mut ranks = builder.local(3).unwrap();
        let _absent = ranks.remove(absent);
        ranks[0].set_timeout(Duration::from_millis(300));
        for error in run_each(&mut ranks, |comm| comm.shrink().unwrap_err()) {
            assert_error(&error, ErrorKind::Timeout, &[&format!("rank {absent}"), "did not call it"]);
        }
    }
}

#[test]
fn a_newcomer_joins_through_grow() {
    for builder in builders() {
        let id = builder.clone().interface("127.0.0.1").unique_id().unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| assert_eq!(gather(&mut builder.join(&id, 2, 3).unwrap(), 9), [0, 1, 9]));
            run_each(&mut builder.local(2).unwrap(), |comm| {
                assert_eq!(comm.grow(None, 3).unwrap_err().kind(), ErrorKind::InvalidArgument);
                let mut grown = comm.grow((comm.rank() == 1).then_some(&id), 3).unwrap();
                assert_eq!(gather(&mut grown, comm.rank()), [0, 1, 9]);
                comm.barrier().unwrap();
            });
        });
    }
}
