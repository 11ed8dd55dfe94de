//! Calls the exported functions as a C program would.

#![allow(
    clippy::undocumented_unsafe_blocks,
    reason = "every pointer is null or valid, as NCCL's header requires"
)]

mod calls;
mod device_api;
mod environment;
mod lifecycle;
mod stand_in;

use std::ffi::{CStr, c_int};
use std::ptr::{null, null_mut};

use crate::abi::{Id, Stream};
use crate::exports::*;
use crate::handle::Handle;
use crate::status::Status::{self, *};

const I32: c_int = 2;
const SUM: c_int = 0;
const AVG: c_int = 4;
const STREAM: Stream = null_mut();

fn last_error() -> String {
    unsafe { CStr::from_ptr(ncclGetLastError(Handle::NULL)) }.to_string_lossy().into_owned()
}

#[track_caller]
fn ok(status: Status) {
    assert_eq!(status, Success, "{}", last_error());
}

#[track_caller]
fn fails(status: Status, expected: Status, words: &str) {
    assert_eq!(status, expected, "{}", last_error());
    assert!(last_error().contains(words), "{}", last_error());
}

fn state(comm: Handle) -> Status {
    let mut state = InternalError;
    ok(unsafe { ncclCommGetAsyncError(comm, &mut state) });
    state
}

fn new_id() -> Id {
    let mut id = Id([0; 128]);
    ok(unsafe { ncclGetUniqueId(&mut id) });
    id
}

fn init_all<const N: usize>() -> [Handle; N] {
    let mut comms = [Handle::NULL; N];
    ok(unsafe { ncclCommInitAll(comms.as_mut_ptr(), N as c_int, null()) });
    comms
}

fn destroy(comms: &[Handle]) {
    comms.iter().for_each(|&comm| ok(unsafe { ncclCommDestroy(comm) }));
}

/// Makes a call for each rank within one group, and returns how the group ended.
fn grouped(ranks: usize, mut call: impl FnMut(usize) -> Status) -> Status {
    ok(unsafe { ncclGroupStart() });
    (0..ranks).for_each(|rank| ok(call(rank)));
    unsafe { ncclGroupEnd() }
}

fn on_threads(comms: &[Handle], body: impl Fn(usize, Handle) + Sync) {
    let body = &body;
    std::thread::scope(|scope| {
        for (rank, &comm) in comms.iter().enumerate() {
            scope.spawn(move || body(rank, comm));
        }
    });
}

fn at<T>(values: &mut [T]) -> *mut u8 {
    values.as_mut_ptr().cast()
}

fn reduce_in_place(values: &mut [i32], op: c_int, comm: Handle) -> Status {
    let start = at(values);
    unsafe { ncclAllReduce(start, start, values.len(), I32, op, comm, STREAM) }
}

/// Checks that these communicators, in rank order, are one working whole.
#[track_caller]
fn assert_whole(comms: &[Handle]) {
    for (expected, &comm) in comms.iter().enumerate() {
        let (mut rank, mut size) = (-1, -1);
        ok(unsafe { ncclCommUserRank(comm, &mut rank) });
        ok(unsafe { ncclCommCount(comm, &mut size) });
        assert_eq!((rank as usize, size as usize), (expected, comms.len()));
    }
    let mut values = vec![vec![1]; comms.len()];
    ok(grouped(comms.len(), |rank| reduce_in_place(&mut values[rank], SUM, comms[rank])));
    assert_eq!(values.concat(), vec![comms.len() as i32; comms.len()]);
}

#[test]
fn no_panic_crosses_the_boundary() {
    fails(crate::status::guard::<()>("test", || panic!("on purpose")), InternalError, "panicked");
}

#[test]
fn what_is_not_implemented_says_so() {
    fails(unsafe { ncclDevCommCreate() }, InvalidUsage, "ncclDevCommCreate");
    for code in -1..12 {
        assert!(!unsafe { CStr::from_ptr(ncclGetErrorString(code)) }.is_empty());
    }
}
