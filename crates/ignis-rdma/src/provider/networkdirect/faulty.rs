//! Providers that misbehave: one of version 1, one that never completes a call, and one whose connects fail.
#![allow(non_snake_case)]

use std::collections::VecDeque;
use std::ffi::c_void;
use std::net::Ipv4Addr;
use std::os::windows::fs::OpenOptionsExt;
use std::os::windows::io::IntoRawHandle;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ignis_nd_sys::*;
use windows_core::{GUID, IUnknown, Interface, implement};

use super::device::NdDevice;
use super::listener::NdRequest;
use super::loader::provider_of;
use crate::provider::{Attempt, ConnectRequest, Device, Pair, PairConfig, Setup};
use crate::request_table::Liveness;
use crate::{Access, ErrorKind, QueuePairOptions, lock};

/// One type with every interface. It leaves overlapped calls pending, and ignores cancellation.
#[implement(IND2Adapter, IND2CompletionQueue, IND2Connector, IND2MemoryRegion, IND2QueuePair)]
#[derive(Clone, Default)]
struct Faulty {
    /// What the calls that set up a connection return, in turn. Later ones are pending.
    answers: Arc<Mutex<VecDeque<Status>>>,
}

impl Faulty {
    fn answer(&self, data: *const u8, size: u32) -> Status {
        // A driver probes any pointer that is not null.
        if size == 0 && !data.is_null() {
            return Status::ACCESS_VIOLATION;
        }
        lock(&self.answers).pop_front().unwrap_or(Status::PENDING)
    }

    fn device(&self) -> NdDevice {
        NdDevice::new(self.clone().into(), Ipv4Addr::LOCALHOST.into()).unwrap()
    }

    fn answering(answers: impl IntoIterator<Item = Status>) -> Self {
        Self { answers: Arc::new(Mutex::new(answers.into_iter().collect())) }
    }
}

fn pair_on(device: &NdDevice, liveness: Arc<Liveness>) -> Box<dyn Pair> {
    let queue = device.create_queue(4, Arc::default()).unwrap();
    let (queues, options) = ([queue.clone(), queue], QueuePairOptions::default());
    device.create_pair(PairConfig { queues, shared_queue: None, number: 0, options, liveness }).unwrap()
}

fn finish(attempt: crate::Result<Box<dyn Attempt>>, liveness: &Liveness) -> crate::Result<Vec<u8>> {
    let mut attempt = attempt?;
    liveness.waiters.wait_for(None, || attempt.advance().transpose()).unwrap()
}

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
            Status(unsafe { IUnknown::from(Faulty::clone(self)).query(iid, out) }.0 as u32)
        }
    )*};
}

type Overlapped = *mut OVERLAPPED;

impl IND2Adapter_Impl for Faulty_Impl {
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

impl IND2Overlapped_Impl for Faulty_Impl {
    methods! {
        Status::SUCCESS => CancelOverlappedRequests() -> Status;
        Status::PENDING => GetOverlappedResult(Overlapped, i32) -> Status;
    }
}

impl IND2CompletionQueue_Impl for Faulty_Impl {
    methods! {
        Status::NOT_SUPPORTED => GetNotifyAffinity(*mut u16, *mut usize) -> Status, Resize(u32) -> Status;
        Status::PENDING => Notify(u32, Overlapped) -> Status;
        0 => GetResults(*mut RequestResult, u32) -> u32;
    }
}

impl IND2MemoryRegion_Impl for Faulty_Impl {
    methods! {
        Status::PENDING => Register(*const c_void, usize, u32, Overlapped) -> Status, Deregister(Overlapped) -> Status;
        0 => GetLocalToken() -> u32, GetRemoteToken() -> u32;
    }
}

impl IND2QueuePair_Impl for Faulty_Impl {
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

impl IND2Connector_Impl for Faulty_Impl {
    unsafe fn Connect(
        &self,
        _: Object,
        _: *const Sockaddr,
        _: u32,
        _: u32,
        _: u32,
        data: *const u8,
        size: u32,
        _: Overlapped,
    ) -> Status {
        self.answer(data, size)
    }
    unsafe fn CompleteConnect(&self, _: Overlapped) -> Status {
        self.answer(std::ptr::null(), 0)
    }
    unsafe fn Accept(&self, _: Object, _: u32, _: u32, data: *const u8, size: u32, _: Overlapped) -> Status {
        self.answer(data, size)
    }
    unsafe fn Reject(&self, data: *const u8, size: u32) -> Status {
        self.answer(data, size)
    }
    methods! {
        Status::SUCCESS => Bind(*const Sockaddr, u32) -> Status;
        Status::PENDING => NotifyDisconnect(Overlapped) -> Status,
            Disconnect(Overlapped) -> Status;
        Status::CONNECTION_INVALID => GetReadLimits(*mut u32, *mut u32) -> Status,
            GetPrivateData(*mut u8, *mut u32) -> Status,
            GetLocalAddress(*mut Sockaddr, *mut u32) -> Status,
            GetPeerAddress(*mut Sockaddr, *mut u32) -> Status;
    }
}

#[test]
fn a_provider_that_never_completes_is_named_in_bounded_time() {
    let device = Faulty::default().device();
    let mut memory = [0; 8];
    // SAFETY: this provider touches no memory.
    let registering = unsafe { device.register(memory.as_mut_ptr(), 8, Access::LOCAL) }.err().unwrap();

    let (queue, liveness) = (device.create_queue(4, Arc::default()).unwrap(), Arc::<Liveness>::default());
    queue.arm().unwrap();
    let (queues, options) = ([queue.clone(), queue], QueuePairOptions::default());
    let pair = device
        .create_pair(PairConfig {
            queues,
            shared_queue: None,
            number: 0,
            options,
            liveness: liveness.clone(),
        })
        .unwrap();
    let setup = Setup { private_data: &[], timeout: Some(Duration::from_millis(10)) };
    let connecting = finish(pair.connect(device.at(1), setup), &liveness).unwrap_err();
    assert!(liveness.has_ended());
    pair.destroy(true).unwrap();

    for (error, call) in [(registering, "Register"), (connecting, "Connect")] {
        assert_eq!(error.kind(), ErrorKind::TimedOut);
        assert!(error.to_string().contains(&format!("never completed {call}")), "{error}");
    }
}

#[test]
fn a_connect_is_repeated_after_a_timeout_and_five_times_after_a_bad_name() {
    let connect = |answers: &[Status], timeout| {
        let (provider, liveness) = (Faulty::answering(answers.iter().copied()), Arc::<Liveness>::default());
        let device = provider.device();
        let pair = pair_on(&device, liveness.clone());
        let outcome = finish(pair.connect(device.at(1), Setup { private_data: &[], timeout }), &liveness);
        (outcome.map(drop).map_err(|error| error.kind()), lock(&provider.answers).len(), liveness.has_ended())
    };
    let (timeouts, bad_name) = ([Status::TIMEOUT, Status::IO_TIMEOUT].repeat(4), [Status::BAD_NETWORK_NAME]);
    let success = [Status::SUCCESS; 2];
    assert_eq!(connect(&[&timeouts, &bad_name.repeat(5), &success[..]].concat(), None), (Ok(()), 0, false));
    assert_eq!(connect(&bad_name.repeat(7), None), (Err(ErrorKind::Unreachable), 1, false));
    assert_eq!(connect(&[Status::CONNECTION_REFUSED; 2], None), (Err(ErrorKind::Unreachable), 1, false));
    // Each try is followed by a pause, so the deadline comes before these answers run out.
    let (outcome, unused, _) = connect(&timeouts.repeat(100), Some(Duration::from_millis(20)));
    assert!(outcome == Err(ErrorKind::TimedOut) && unused > 0);
    // This queue pair is spent. The kind tells its owner to try with another.
    let aborted = [Status::SUCCESS, Status::CONNECTION_ABORTED];
    assert_eq!(connect(&aborted, None), (Err(ErrorKind::Disconnected), 0, true));
}

#[test]
fn a_request_is_answered_with_null_for_no_data_and_a_pending_rejection_is_no_error() {
    let device = Faulty::answering([Status::SUCCESS, Status::PENDING]).device();
    let request = || {
        Box::new(NdRequest::new(device.clone(), device.create_connector().unwrap(), device.at(1), Vec::new()))
    };
    let (liveness, setup) = (Arc::<Liveness>::default(), Setup { private_data: &[], timeout: None });
    finish(pair_on(&device, liveness.clone()).accept(request(), setup), &liveness).unwrap();
    request().reject(&[]).unwrap();
}

#[test]
fn a_dll_with_only_a_class_factory_is_of_version_1() {
    unsafe extern "system" fn entry(_: *const GUID, iid: *const GUID, out: *mut Object) -> Status {
        // SAFETY: `iid` and `out` are valid, and nothing but `Release` is called on the factory.
        unsafe {
            if (*iid).data1 != 1 {
                return Status::NOINTERFACE;
            }
            *out = IUnknown::from(Faulty::default()).into_raw();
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
