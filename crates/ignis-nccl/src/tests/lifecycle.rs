use std::thread;
use std::time::{Duration, Instant};

use super::*;
use crate::abi::{self, Config};

const NON_BLOCKING: Config =
    Config { size: size_of::<Config>(), magic: abi::CONFIG_MAGIC, version: 21400, blocking: 0 };

fn settled(comm: Handle) -> Status {
    while state(comm) == InProgress {
        thread::sleep(Duration::from_millis(1));
    }
    state(comm)
}

/// Makes a communicator for each rank, within one group.
fn make<const N: usize>(call: impl Fn(usize, *mut Handle) -> Status) -> [Handle; N] {
    let mut made = [Handle::NULL; N];
    let places = made.as_mut_ptr();
    ok(grouped(N, |rank| call(rank, places.wrapping_add(rank))));
    made
}

#[test]
fn a_failed_init_leaves_its_reason_and_no_handle() {
    let mut comm = Handle::NULL;
    unsafe {
        fails(ncclCommInitRank(&mut comm, 2, new_id(), 2), InvalidArgument, "rank is 2");
        fails(ncclCommInitRank(&mut comm, -1, new_id(), 0), InvalidArgument, "is -1");
        fails(ncclCommInitRank(null_mut(), 1, new_id(), 0), InvalidArgument, "null");
        fails(ncclCommInitRank(&mut comm, 1, Id([7; 128]), 0), InvalidArgument, "id");
        fails(ncclCommInitRank(&mut comm, c_int::MAX, new_id(), 0), InvalidArgument, "65536");
        let blank = Config { magic: 0, ..NON_BLOCKING };
        fails(ncclCommInitRankConfig(&mut comm, 1, new_id(), 0, &blank), InvalidArgument, "INITIALIZER");
    }
    assert_eq!(comm, Handle::NULL);
}

#[test]
fn a_scalable_init_takes_any_number_of_ids_up_to_one_a_rank() {
    for count in [1, 3] {
        let ids = [new_id(), new_id(), new_id()];
        let init =
            |count, ids, rank, place| unsafe { ncclCommInitRankScalable(place, 3, rank, count, ids, null()) };
        let mut comm = Handle::NULL;
        fails(init(0, ids.as_ptr(), 0, &raw mut comm), InvalidArgument, "0 ids for 3 ranks");
        fails(init(4, ids.as_ptr(), 0, &raw mut comm), InvalidArgument, "4 ids for 3 ranks");
        fails(init(1, null(), 0, &raw mut comm), InvalidArgument, "null");
        let comms = make::<3>(|rank, place| init(count, ids.as_ptr(), rank as c_int, place));
        assert_whole(&comms);
        destroy(&comms);
    }
}

#[test]
fn a_suspended_communicator_frees_nothing_and_resumes() {
    let comms = init_all::<2>();
    let statistics = || {
        [0, 1].map(|which| {
            let mut value = u64::MAX;
            ok(unsafe { ncclCommMemStats(comms[0], which, &mut value) });
            value
        })
    };
    assert_eq!(statistics(), [0, 0]);
    ok(grouped(2, |rank| unsafe { ncclCommSuspend(comms[rank], abi::SUSPEND_MEMORY) }));
    assert_eq!(statistics(), [0, 1]);
    ok(grouped(2, |rank| unsafe { ncclCommResume(comms[rank]) }));
    assert_eq!(statistics(), [0, 0]);
    fails(unsafe { ncclCommSuspend(comms[0], 2) }, InvalidArgument, "flags are 2");
    fails(unsafe { ncclCommMemStats(comms[0], 3, &mut 0) }, InvalidUsage, "does not count");
    assert_whole(&comms);
    destroy(&comms);
}

#[test]
fn an_abort_after_the_last_call_lets_a_slower_rank_finish_it() {
    for broadcasts in [true, false] {
        on_threads(&init_all::<2>(), |rank, comm| unsafe {
            let pass_on = |mut value: [i32; 1]| {
                ok(match rank {
                    _ if broadcasts => ncclBcast(at(&mut value), 1, I32, 0, comm, STREAM),
                    0 => ncclSend(at(&mut value), 1, I32, 1, comm, STREAM),
                    _ => ncclRecv(at(&mut value), 1, I32, 0, comm, STREAM),
                });
                value
            };
            // Once their link is open, rank 0's call ends before the other rank has made its own.
            pass_on([0]);
            thread::sleep(Duration::from_millis(50 * rank as u64));
            assert_eq!(pass_on([7 - rank as i32]), [7]);
            ok(ncclCommAbort(comm));
        });
    }
}

#[test]
fn an_abort_gives_up_on_a_rank_that_never_makes_the_last_call() {
    let comms @ [root, absent] = init_all();
    assert_whole(&comms);
    ok(unsafe { ncclBcast(at(&mut [7]), 1, I32, 0, root, STREAM) });
    let begun = Instant::now();
    ok(unsafe { ncclCommAbort(root) });
    assert!(begun.elapsed() < Duration::from_secs(20));
    while state(absent) == Success {
        thread::sleep(Duration::from_millis(1));
    }
    fails(state(absent), RemoteError, "aborted");
    destroy(&[absent]);
}

#[test]
fn non_blocking_inits_and_splits_need_no_group() {
    let (id, mut comms, mut reversed) = (new_id(), [Handle::NULL; 2], [Handle::NULL; 2]);
    unsafe {
        assert_eq!(ncclCommInitRankConfig(&mut comms[0], 2, id, 0, &NON_BLOCKING), InProgress);
        assert_eq!(state(comms[0]), InProgress);
        fails(reduce_in_place(&mut [1], SUM, comms[0]), InvalidUsage, "not ready");
        assert_eq!(ncclCommInitRankConfig(&mut comms[1], 2, id, 1, &NON_BLOCKING), InProgress);
        comms.iter().for_each(|&comm| ok(settled(comm)));
        for rank in 0..2 {
            assert_eq!(
                ncclCommSplit(comms[rank], 0, -(rank as c_int), &mut reversed[1 - rank], null()),
                InProgress
            );
        }
    }
    comms.iter().chain(&reversed).for_each(|&comm| ok(settled(comm)));
    for comms in [comms, reversed] {
        assert_whole(&comms);
        destroy(&comms);
    }
}

#[test]
fn an_init_that_nobody_joins_can_be_aborted() {
    let mut comm = Handle::NULL;
    assert_eq!(unsafe { ncclCommInitRankConfig(&mut comm, 2, new_id(), 0, &NON_BLOCKING) }, InProgress);
    ok(unsafe { ncclCommAbort(comm) });
    while comm.get().is_ok() {
        thread::sleep(Duration::from_millis(1));
    }
}

#[test]
fn splits_of_one_parent_keep_their_order_in_a_group() {
    let comms = init_all::<4>();
    let colors = [0, 1, 0, abi::NO_COLOR, 5, 5, 6, 6];
    let made =
        make::<8>(|call, place| unsafe { ncclCommSplit(comms[call % 4], colors[call], 0, place, null()) });
    assert_eq!(made[3], Handle::NULL);
    for whole in [&[made[0], made[2]], &made[1..2], &made[4..6], &made[6..]] {
        assert_whole(whole);
    }
    destroy(&made);
    destroy(&comms);
}

#[test]
fn abort_ends_a_call_on_another_thread_and_the_handle_goes_stale() {
    let [first, second] = init_all();
    let caller = thread::spawn(move || reduce_in_place(&mut [1], SUM, first));
    thread::sleep(Duration::from_millis(50));
    ok(unsafe { ncclCommAbort(first) });
    assert!(matches!(caller.join().unwrap(), RemoteError | InvalidArgument));
    fails(unsafe { ncclCommDestroy(first) }, InvalidArgument, "destroyed");
    while state(second) == Success {
        thread::sleep(Duration::from_millis(1));
    }
    fails(reduce_in_place(&mut [1], SUM, second), RemoteError, "rank 0");
    destroy(&[second]);
}

#[test]
fn a_communicator_can_be_ended_while_other_threads_keep_calling_it() {
    for end in [ncclCommAbort, ncclCommDestroy].repeat(20) {
        let [comm] = init_all();
        let started = std::sync::Barrier::new(3);
        thread::scope(|scope| {
            for _ in 0..2 {
                scope.spawn(|| {
                    started.wait();
                    while reduce_in_place(&mut [1], SUM, comm) == Success {}
                });
            }
            started.wait();
            assert_ne!(unsafe { end(comm) }, InternalError, "{}", last_error());
        });
        fails(reduce_in_place(&mut [1], SUM, comm), InvalidArgument, "destroyed");
    }
}

#[test]
fn a_root_hears_of_a_mismatch_by_the_time_it_destroys() {
    let comms = init_all::<2>();
    on_threads(&comms, |rank, comm| unsafe {
        let sent = ncclBcast(at(&mut [0; 2]), 1 + rank, I32, 0, comm, STREAM);
        let destroyed = ncclCommDestroy(comm);
        assert!(
            [(InvalidUsage, Success), (Success, InvalidUsage)].contains(&(sent, destroyed)),
            "{sent:?} {destroyed:?}"
        );
    });
}

#[test]
fn survivors_shrink_and_grow_back() {
    let comms = init_all::<3>();
    ok(unsafe { ncclCommAbort(comms[1]) });
    let shrunk = make::<2>(|rank, place| unsafe {
        ncclCommShrink(comms[2 * rank], &1, 1, place, null(), abi::SHRINK_ABORT)
    });
    destroy(&[comms[0], comms[2]]);
    assert_whole(&shrunk);

    let mut id = Id([0; 128]);
    ok(unsafe { ncclCommGetUniqueId(shrunk[0], &mut id) });
    let grown = make::<4>(|rank, place| unsafe {
        match rank {
            0 => ncclCommGrow(shrunk[0], 4, &id, -1, place, null()),
            1 => ncclCommGrow(shrunk[1], 4, null(), -1, place, null()),
            _ => ncclCommGrow(Handle::NULL, 4, &id, rank as c_int, place, null()),
        }
    });
    destroy(&shrunk);
    assert_whole(&grown);
    destroy(&grown);
}

#[test]
fn a_plain_shrink_leaves_its_parent_usable() {
    let comms = init_all::<3>();
    let shrunk = make::<2>(|rank, place| unsafe { ncclCommShrink(comms[rank + 1], &0, 1, place, null(), 0) });
    for whole in [&shrunk[..], &comms] {
        assert_whole(whole);
        destroy(whole);
    }
}

#[test]
fn a_revoked_communicator_takes_no_calls_but_can_be_split() {
    let comms = init_all::<2>();
    for comm in comms {
        ok(unsafe { ncclCommRevoke(comm, 0) });
        ok(state(comm));
        assert_eq!(reduce_in_place(&mut [1], SUM, comm), RemoteError);
        fails(unsafe { ncclCommFinalize(comm) }, InvalidUsage, "revoked");
    }
    let again = make::<2>(|rank, place| unsafe { ncclCommSplit(comms[rank], 0, 0, place, null()) });
    destroy(&comms);
    assert_whole(&again);
    destroy(&again);
}
