use std::thread;
use std::time::Duration;

use super::*;
use crate::abi::{self, Config};

const NON_BLOCKING: Config =
    Config { size: size_of::<Config>(), magic: abi::CONFIG_MAGIC, version: 21400, blocking: 0 };

fn state(comm: Handle) -> Status {
    let mut state = InternalError;
    ok(unsafe { ncclCommGetAsyncError(comm, &mut state) });
    state
}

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
