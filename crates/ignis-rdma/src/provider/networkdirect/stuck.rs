//! Providers that are of no use: one of version 1, and one that never completes a call.
#![allow(non_snake_case)]

use std::ffi::c_void;
use std::net::Ipv4Addr;
use std::os::windows::fs::OpenOptionsExt;
use std::os::windows::io::IntoRawHandle;
use std::sync::Arc;
use std::time::Duration;

use ignis_nd_sys::*;
use windows_core::{GUID, IUnknown, Interface, implement};

use super::device::NdDevice;
use super::loader::provider_of;
use crate::provider::{Device, PairConfig, Setup};
use crate::request_table::Liveness;
use crate::{Access, ErrorKind, QueuePairOptions};

/// One type with every interface. It accepts each overlapped call, and ignores cancellation.
#[implement(IND2Adapter, IND2CompletionQueue, IND2Connector, IND2MemoryRegion, IND2QueuePair)]
struct Stuck;

/// Methods that give a fixed answer, or that fill in their last argument with a new object.
macro_rules! methods {
    ($($answer:expr => $($name:ident($($argument:ty),*) -> $result:ty),*;)*) => {
        $($(unsafe fn $name(&self, $(_: $argument),*) -> $result { $answer })*)*
    };
}
macro_rules! makers {
    ($($name:ident($($argument:ty),*))*) => {$(
        unsafe fn $name(&self, iid: *const GUID, $(_: $argument,)* out: *mut Object) -> Status {
            // SAFETY: the code under test passes a valid `iid` and a writable `out`.
            Status(unsafe { IUnknown::from(Stuck).query(iid, out) }.0 as u32)
        }
    )*};
}

type Overlapped = *mut OVERLAPPED;

impl IND2Adapter_Impl for Stuck_Impl {
    unsafe fn CreateOverlappedFile(&self, out: *mut HANDLE) -> Status {
        const FILE_FLAG_OVERLAPPED: u32 = 0x4000_0000;
        let mut options = std::fs::File::options();
        let file =
            options.read(true).custom_flags(FILE_FLAG_OVERLAPPED).open(std::env::current_exe().unwrap());
        // SAFETY: the code under test passes a writable `out`.
        unsafe { *out = file.unwrap().into_raw_handle() };
        Status::SUCCESS
    }
    methods! {
        Status::NOT_SUPPORTED => Query(*mut AdapterInfo, *mut u32) -> Status,
            QueryAddressList(*mut SOCKET_ADDRESS_LIST, *mut u32) -> Status;
    }
    makers! {
        CreateCompletionQueue(HANDLE, u32, u16, usize)
        CreateMemoryRegion(HANDLE)
        CreateMemoryWindow()
        CreateSharedReceiveQueue(HANDLE, u32, u32, u32, u16, usize)
        CreateQueuePair(Object, Object, usize, u32, u32, u32, u32, u32)
        CreateQueuePairWithSrq(Object, Object, Object, usize, u32, u32, u32)
        CreateConnector(HANDLE)
        CreateListener(HANDLE)
    }
}

impl IND2Overlapped_Impl for Stuck_Impl {
    methods! {
        Status::SUCCESS => CancelOverlappedRequests() -> Status;
        Status::PENDING => GetOverlappedResult(Overlapped, i32) -> Status;
    }
}

impl IND2CompletionQueue_Impl for Stuck_Impl {
    methods! {
        Status::NOT_SUPPORTED => GetNotifyAffinity(*mut u16, *mut usize) -> Status, Resize(u32) -> Status;
        Status::PENDING => Notify(u32, Overlapped) -> Status;
        0 => GetResults(*mut RequestResult, u32) -> u32;
    }
}

impl IND2MemoryRegion_Impl for Stuck_Impl {
    methods! {
        Status::PENDING => Register(*const c_void, usize, u32, Overlapped) -> Status, Deregister(Overlapped) -> Status;
        0 => GetLocalToken() -> u32, GetRemoteToken() -> u32;
    }
}

impl IND2QueuePair_Impl for Stuck_Impl {
    methods! {
        Status::SUCCESS => Flush() -> Status,
            Send(usize, *const Sge, u32, u32) -> Status,
            Receive(usize, *const Sge, u32) -> Status,
            Bind(usize, Object, Object, *const c_void, usize, u32) -> Status,
            Invalidate(usize, Object, u32) -> Status,
            Read(usize, *const Sge, u32, u64, u32, u32) -> Status,
            Write(usize, *const Sge, u32, u64, u32, u32) -> Status;
    }
}

impl IND2Connector_Impl for Stuck_Impl {
    methods! {
        Status::SUCCESS => Bind(*const Sockaddr, u32) -> Status;
        Status::PENDING => Connect(Object, *const Sockaddr, u32, u32, u32, *const u8, u32, Overlapped) -> Status,
            CompleteConnect(Overlapped) -> Status,
            Accept(Object, u32, u32, *const u8, u32, Overlapped) -> Status,
            NotifyDisconnect(Overlapped) -> Status,
            Disconnect(Overlapped) -> Status;
        Status::CONNECTION_INVALID => Reject(*const u8, u32) -> Status,
            GetReadLimits(*mut u32, *mut u32) -> Status,
            GetPrivateData(*mut u8, *mut u32) -> Status,
            GetLocalAddress(*mut Sockaddr, *mut u32) -> Status,
            GetPeerAddress(*mut Sockaddr, *mut u32) -> Status;
    }
}

#[test]
fn a_provider_that_never_completes_is_named_in_bounded_time() {
    let device = NdDevice::new(Stuck.into(), Ipv4Addr::LOCALHOST.into()).unwrap();
    let mut memory = [0; 8];
    // SAFETY: this provider touches no memory.
    let registering = unsafe { device.register(memory.as_mut_ptr(), 8, Access::LOCAL) }.err().unwrap();

    let (queue, liveness) = (device.create_queue(4, Arc::default()).unwrap(), Arc::<Liveness>::default());
    queue.arm().unwrap();
    let (queues, options) = ([queue.clone(), queue], QueuePairOptions::default());
    let pair = device.create_pair(PairConfig { queues, options, liveness: liveness.clone() }).unwrap();
    let setup = Setup { private_data: &[], timeout: Some(Duration::from_millis(10)) };
    let connecting = pair.connect(device.at(1), setup).unwrap_err();
    assert!(liveness.has_ended());
    pair.destroy(true).unwrap();

    for (error, call) in [(registering, "Register"), (connecting, "Connect")] {
        assert_eq!(error.kind(), ErrorKind::TimedOut);
        assert!(error.to_string().contains(&format!("never completed {call}")), "{error}");
    }
}

#[test]
fn a_dll_with_only_a_class_factory_is_of_version_1() {
    unsafe extern "system" fn entry(_: *const GUID, iid: *const GUID, out: *mut Object) -> Status {
        // SAFETY: `iid` and `out` are valid, and nothing but `Release` is called on the factory.
        unsafe {
            if (*iid).data1 != 1 {
                return Status::NOINTERFACE;
            }
            *out = IUnknown::from(Stuck).into_raw();
        }
        Status::SUCCESS
    }
    // SAFETY: `entry` has the behaviour of a `DllGetClassObject`.
    let error = unsafe { provider_of(entry, 0) }.unwrap_err();
    assert!(
        error.kind() == ErrorKind::Unsupported && error.to_string().contains("only version 1"),
        "{error}"
    );
}
