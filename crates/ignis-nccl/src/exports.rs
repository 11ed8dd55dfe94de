//! Every function that NVIDIA's library exports, under its own name and its profiling name (`pnccl...`).
//!
//! Each has NCCL's contract: a handle is null or came from this library, and any other pointer is null or
//! valid for what the header says that the function does with it, for as long as the header says.

#![allow(non_snake_case)]

use std::ffi::{c_char, c_int};
use std::ptr::{null, null_mut};

use ignis::dynamic::Collective;

use crate::abi::{self, CallConfig, Config, Id, Stream, give};
use crate::calls::{self, Arguments};
use crate::device_api::{self, Properties, Team, Window};
use crate::handle::Handle;
use crate::status::{self, Status, attempt, guard, misuse};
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
        export!($name($($argument: $type),*) -> Status { guard(stringify!($name), || $body) });
    )*};
}

/// These return a value, which is `$otherwise` if the communicator is bad.
macro_rules! values {
    ($($name:ident($($argument:ident: $type:ty),*) -> $output:ty, $otherwise:expr, $body:block)*) => {$(
        export!($name($($argument: $type),*) -> $output { attempt(stringify!($name), || $body).unwrap_or($otherwise) });
    )*};
}

/// Every collective's arguments end with a communicator and a stream. Its second form adds a configuration.
macro_rules! collectives {
    ($($name:ident, $configured:ident($($argument:ident: $type:ty),*) $which:ident { $($fields:tt)* })*) => {
        functions! {$(
            $name($($argument: $type,)* comm: Handle, stream: Stream) {
                calls::collective(Collective::$which, Arguments { $($fields)* }, comm, stream)
            }
            $configured($($argument: $type,)* comm: Handle, stream: Stream, config: *const CallConfig) {
                calls::configured(Collective::$which, Arguments { $($fields)* }, comm, stream, config)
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
export!(ncclLLA2ACalcSlots(count: c_int, element_bytes: c_int) -> c_int { device_api::slots(count, element_bytes) });
export!(ncclResetDebugInit() -> () {});
export!(@as "ncclResetDebugInitInternal", ncclResetDebugInitInternal() -> () {});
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
    ncclCommInitRankScalable(
        new: *mut Handle, size: c_int, rank: c_int, count: c_int, ids: *const Id, config: *const Config
    ) {
        creation::begin(new, config, lifecycle::join_scalable(ids, count, rank, size))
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

    ncclCommSuspend(comm: Handle, flags: c_int) { lifecycle::suspend(&*comm.get()?, flags) }
    ncclCommResume(comm: Handle) { lifecycle::resume(&*comm.get()?) }
    ncclCommMemStats(comm: Handle, which: c_int, value: *mut u64) {
        give("value", value, || lifecycle::memory_statistic(&*comm.get()?, which))
    }

    ncclCommQueryProperties(comm: Handle, properties: *mut Properties) {
        device_api::query_properties(&*comm.get()?, properties)
    }
    ncclCommCount(comm: Handle, size: *mut c_int) {
        give("count", size, || Ok(comm.get()?.communicator()?.host().size() as c_int))
    }
    ncclCommUserRank(comm: Handle, rank: *mut c_int) {
        give("rank", rank, || Ok(comm.get()?.communicator()?.host().rank() as c_int))
    }
    ncclCommCuDevice(comm: Handle, ordinal: *mut c_int) {
        give("device", ordinal, || comm.get()?.device_number())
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
    ncclCommWindowRegister(comm: Handle, buffer: *const u8, bytes: usize, window: *mut Window, _flags: c_int) {
        comm.get().and_then(|_| device_api::register_window(buffer, bytes, window))
    }
    ncclCommWindowDeregister(comm: Handle, window: Window) {
        comm.get().and_then(|_| device_api::deregister_window(window))
    }
    ncclWinGetUserPtr(comm: Handle, _window: Window, buffer: *mut *mut u8) {
        give("buffer", buffer, || comm.get().map(|_| null_mut()))
    }

    ncclRedOpCreatePreMulSum(op: *mut c_int, scalar: *const u8, data_type: c_int, residence: c_int, comm: Handle) {
        give("operator", op, || comm.get()?.operators.create(scalar, data_type, residence))
    }
    ncclRedOpDestroy(op: c_int, comm: Handle) { comm.get()?.operators.destroy(op) }

    ncclBcast(buffer: *mut u8, count: usize, data_type: c_int, root: c_int, comm: Handle, stream: Stream) {
        let arguments = Arguments { input: buffer, output: buffer, count, data_type, op: 0, root };
        calls::collective(Collective::Broadcast, arguments, comm, stream)
    }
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
    ncclAllReduce, ncclAllReduceConfig(
        input: *const u8, output: *mut u8, count: usize, data_type: c_int, op: c_int
    ) AllReduce { input, output, count, data_type, op, root: 0 }
    ncclReduce, ncclReduceConfig(
        input: *const u8, output: *mut u8, count: usize, data_type: c_int, op: c_int, root: c_int
    ) Reduce { input, output, count, data_type, op, root }
    ncclReduceScatter, ncclReduceScatterConfig(
        input: *const u8, output: *mut u8, count: usize, data_type: c_int, op: c_int
    ) ReduceScatter { input, output, count, data_type, op, root: 0 }
    ncclBroadcast, ncclBroadcastConfig(
        input: *const u8, output: *mut u8, count: usize, data_type: c_int, root: c_int
    ) Broadcast { input, output, count, data_type, op: 0, root }
    ncclAllGather, ncclAllGatherConfig(
        input: *const u8, output: *mut u8, count: usize, data_type: c_int
    ) AllGather { input, output, count, data_type, op: 0, root: 0 }
    ncclAlltoAll, ncclAlltoAllConfig(
        input: *const u8, output: *mut u8, count: usize, data_type: c_int
    ) AllToAll { input, output, count, data_type, op: 0, root: 0 }
    ncclGather, ncclGatherConfig(
        input: *const u8, output: *mut u8, count: usize, data_type: c_int, root: c_int
    ) Gather { input, output, count, data_type, op: 0, root }
    ncclScatter, ncclScatterConfig(
        input: *const u8, output: *mut u8, count: usize, data_type: c_int, root: c_int
    ) Scatter { input, output, count, data_type, op: 0, root }
}

values! {
    ncclTeamWorld(comm: Handle) -> Team, Team::default(), { Team::world(comm) }
    ncclTeamRail(comm: Handle) -> Team, Team::default(), { Team::world(comm) }
    ncclTeamLsa(comm: Handle) -> Team, Team::default(), { comm.get().map(|_| Team::ALONE) }
    ncclTeamCft(comm: Handle, _mode: c_int) -> Team, Team::default(), { comm.get().map(|_| Team::ALONE) }
    ncclTeamCftMultimem(comm: Handle) -> Team, Team::default(), { comm.get().map(|_| Team::ALONE) }
    ncclTeamRankToWorld(comm: Handle, team: Team, rank: c_int) -> c_int, -1, {
        Team::world(comm).map(|world| world.rank_of(team, rank))
    }
    ncclTeamRankToLsa(comm: Handle, team: Team, rank: c_int) -> c_int, -1, {
        comm.get().map(|_| Team::ALONE.rank_of(team, rank))
    }
}

unsupported! {
    ncclDevCommCreate ncclDevCommDestroy ncclPutSignal ncclSignal ncclWaitSignal
    ncclGetPeerDevicePointer ncclGetLsaDevicePointer ncclGetMultimemDevicePointer ncclGetLsaMultimemDevicePointer
    ncclGetPeerDeviceLeInfo ncclGetCftDeviceLeInfo ncclGetMultimemDeviceLeInfo
    ncclLsaBarrierCreateRequirement ncclGinBarrierCreateRequirement ncclLLA2ACreateRequirement
    ncclGinInboxA2ACreateRequirement ncclGinOutboxCreateRequirement
    ncclGroupSimulateEnd ncclSetEncryption
    ncclParamBind ncclParamGet ncclParamGetStr ncclParamGetParameter ncclParamGetAllParameterKeys
    ncclParamGetI8 ncclParamGetI16 ncclParamGetI32 ncclParamGetI64
    ncclParamGetU8 ncclParamGetU16 ncclParamGetU32 ncclParamGetU64
}
