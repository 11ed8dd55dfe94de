//! Every function of NCCL's header, under its own name and its profiling name (`pnccl...`).
//!
//! Each has NCCL's contract: a handle is null or came from this library, and any other pointer is null or
//! valid for what the header says that the function does with it, for as long as the header says.

#![allow(non_snake_case)]

use std::ffi::{c_char, c_int};
use std::ptr::null;

use ignis::dynamic::Collective;

use crate::abi::{self, Config, Id, Stream, give};
use crate::calls::{self, Arguments};
use crate::comm::Handle;
use crate::status::{self, Status, guard, misuse};
use crate::{creation, group, lifecycle, memory};

macro_rules! export {
    ($name:ident($($argument:ident: $type:ty),*) -> $output:ty $body:block) => {
        export!(@as stringify!($name), $name($($argument: $type),*) -> $output $body);
        // A profiler replaces the first name and calls the second, so neither may call the other.
        #[allow(dead_code)]
        const _: () = {
            export!(@as concat!("p", stringify!($name)), profiled($($argument: $type),*) -> $output $body);
        };
    };
    (@as $symbol:expr, $name:ident($($argument:ident: $type:ty),*) -> $output:ty $body:block) => {
        #[unsafe(export_name = $symbol)]
        #[allow(unused_unsafe, clippy::unused_unit)]
        pub unsafe extern "C" fn $name($($argument: $type),*) -> $output {
            // SAFETY: each body needs only that its pointers are null or valid as NCCL's header describes.
            unsafe { $body }
        }
    };
}

macro_rules! functions {
    ($($name:ident($($argument:ident: $type:ty),*) $body:block)*) => {$(
        export!($name($($argument: $type),*) -> Status { guard(|| $body) });
    )*};
}

/// Every collective's arguments end with a communicator and a stream.
macro_rules! collectives {
    ($($name:ident($($argument:ident: $type:ty),*) $which:ident { $($fields:tt)* })*) => {
        functions! {$(
            $name($($argument: $type,)* comm: Handle, stream: Stream) {
                calls::collective(Collective::$which, Arguments { $($fields)* }, comm, stream)
            }
        )*}
    };
}

/// The caller cleans up a C call's arguments, so these need not declare theirs.
macro_rules! unsupported {
    ($($name:ident)*) => {
        functions! {$(
            $name() { Err::<(), _>(misuse(concat!("Ignis does not implement ", stringify!($name)))) }
        )*}
    };
}

export!(ncclGetErrorString(code: c_int) -> *const c_char { status::describe(code) });
export!(ncclGetLastError(comm: Handle) -> *const c_char { status::last_error(comm) });
export!(ncclResetDebugInit() -> () {});
export!(ncclParamDumpAll() -> () {});

functions! {
    ncclGetVersion(version: *mut c_int) { give("version", version, || Ok(abi::VERSION)) }
    ncclGetUniqueId(id: *mut Id) { give("id", id, lifecycle::unique_id) }
    ncclCommGetUniqueId(comm: Handle, id: *mut Id) { comm.get().and_then(|_| give("id", id, lifecycle::unique_id)) }

    ncclCommInitRank(new: *mut Handle, size: c_int, id: Id, rank: c_int) {
        creation::begin(new, null(), lifecycle::join(&id, rank, size))
    }
    ncclCommInitRankConfig(new: *mut Handle, size: c_int, id: Id, rank: c_int, config: *const Config) {
        creation::begin(new, config, lifecycle::join(&id, rank, size))
    }
    ncclCommInitAll(new: *mut Handle, size: c_int, devices: *const c_int) { lifecycle::init_all(new, size, devices) }
    ncclCommSplit(comm: Handle, color: c_int, key: c_int, new: *mut Handle, config: *const Config) {
        creation::begin(new, config, lifecycle::split(comm, color, key))
    }
    ncclCommShrink(
        comm: Handle, excluded: *const c_int, count: c_int, new: *mut Handle, config: *const Config, flags: c_int
    ) {
        creation::begin(new, config, lifecycle::shrink(comm, excluded, count, flags))
    }
    ncclCommGrow(comm: Handle, size: c_int, id: *const Id, rank: c_int, new: *mut Handle, config: *const Config) {
        creation::begin(new, config, lifecycle::grow(comm, size, id.as_ref(), rank))
    }

    ncclCommFinalize(comm: Handle) { lifecycle::finalize(&*comm.get()?) }
    ncclCommRevoke(comm: Handle, flags: c_int) { lifecycle::revoke(&*comm.get()?, flags) }
    ncclCommDestroy(comm: Handle) { if comm == Handle::NULL { Ok(()) } else { lifecycle::destroy(&*comm.get()?) } }
    ncclCommAbort(comm: Handle) { if comm == Handle::NULL { Ok(()) } else { lifecycle::abort(&*comm.get()?) } }

    ncclCommCount(comm: Handle, size: *mut c_int) {
        give("count", size, || Ok(comm.get()?.communicator()?.host().size() as c_int))
    }
    ncclCommUserRank(comm: Handle, rank: *mut c_int) {
        give("rank", rank, || Ok(comm.get()?.communicator()?.host().rank() as c_int))
    }
    ncclCommCuDevice(comm: Handle, ordinal: *mut c_int) {
        give("device", ordinal, || Ok(comm.get()?.device()?.ordinal() as c_int))
    }
    ncclCommGetAsyncError(comm: Handle, state: *mut Status) {
        give("error", state, || Ok(lifecycle::async_error(&*comm.get()?)))
    }

    ncclMemAlloc(start: *mut *mut u8, bytes: usize) { give("memory", start, || memory::allocate(bytes)) }
    ncclMemFree(start: *mut u8) { memory::free(start) }
    ncclCommRegister(comm: Handle, buffer: *const u8, bytes: usize, handle: *mut *mut u8) {
        give("handle", handle, || memory::register(&*comm.get()?, buffer, bytes))
    }
    ncclCommDeregister(comm: Handle, handle: *mut u8) { memory::deregister(&*comm.get()?, handle) }

    ncclRedOpCreatePreMulSum(op: *mut c_int, scalar: *const u8, data_type: c_int, residence: c_int, comm: Handle) {
        give("operator", op, || comm.get()?.operators.create(scalar, data_type, residence))
    }
    ncclRedOpDestroy(op: c_int, comm: Handle) { comm.get()?.operators.destroy(op) }

    ncclSend(buffer: *const u8, count: usize, data_type: c_int, peer: c_int, comm: Handle, stream: Stream) {
        calls::message(true, (buffer, count, data_type), peer, comm, stream)
    }
    ncclRecv(buffer: *mut u8, count: usize, data_type: c_int, peer: c_int, comm: Handle, stream: Stream) {
        calls::message(false, (buffer, count, data_type), peer, comm, stream)
    }
    ncclGroupStart() { group::start() }
    ncclGroupEnd() { group::end() }
}

collectives! {
    ncclAllReduce(input: *const u8, output: *mut u8, count: usize, data_type: c_int, op: c_int)
        AllReduce { input, output, count, data_type, op, root: 0 }
    ncclReduce(input: *const u8, output: *mut u8, count: usize, data_type: c_int, op: c_int, root: c_int)
        Reduce { input, output, count, data_type, op, root }
    ncclReduceScatter(input: *const u8, output: *mut u8, count: usize, data_type: c_int, op: c_int)
        ReduceScatter { input, output, count, data_type, op, root: 0 }
    ncclBroadcast(input: *const u8, output: *mut u8, count: usize, data_type: c_int, root: c_int)
        Broadcast { input, output, count, data_type, op: 0, root }
    ncclBcast(buffer: *mut u8, count: usize, data_type: c_int, root: c_int)
        Broadcast { input: buffer, output: buffer, count, data_type, op: 0, root }
    ncclAllGather(input: *const u8, output: *mut u8, count: usize, data_type: c_int)
        AllGather { input, output, count, data_type, op: 0, root: 0 }
    ncclAlltoAll(input: *const u8, output: *mut u8, count: usize, data_type: c_int)
        AllToAll { input, output, count, data_type, op: 0, root: 0 }
    ncclGather(input: *const u8, output: *mut u8, count: usize, data_type: c_int, root: c_int)
        Gather { input, output, count, data_type, op: 0, root }
    ncclScatter(input: *const u8, output: *mut u8, count: usize, data_type: c_int, root: c_int)
        Scatter { input, output, count, data_type, op: 0, root }
}

unsupported! {
    ncclCommInitRankScalable ncclCommSuspend ncclCommResume ncclCommMemStats
    ncclCommWindowRegister ncclCommWindowDeregister ncclWinGetUserPtr ncclPutSignal ncclSignal ncclWaitSignal
    ncclAllReduceConfig ncclBroadcastConfig ncclReduceConfig ncclAllGatherConfig ncclReduceScatterConfig
    ncclAlltoAllConfig ncclGatherConfig ncclScatterConfig ncclGroupSimulateEnd ncclSetEncryption
    ncclParamBind ncclParamGet ncclParamGetStr ncclParamGetParameter ncclParamGetAllParameterKeys
    ncclParamGetI8 ncclParamGetI16 ncclParamGetI32 ncclParamGetI64
    ncclParamGetU8 ncclParamGetU16 ncclParamGetU32 ncclParamGetU64
}
