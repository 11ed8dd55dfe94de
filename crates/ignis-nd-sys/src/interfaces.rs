//! The ten interfaces, with their methods in vtable order.
#![allow(missing_docs, non_snake_case, clippy::missing_safety_doc, clippy::too_many_arguments)]

use std::ffi::c_void;

use windows_core::{GUID, IUnknown, IUnknown_Vtbl, interface};
pub use windows_sys::Win32::Foundation::HANDLE;
pub use windows_sys::Win32::Networking::WinSock::{SOCKET_ADDRESS, SOCKET_ADDRESS_LIST};
pub use windows_sys::Win32::System::IO::OVERLAPPED;

use crate::{AdapterInfo, RequestResult, Sge, Sockaddr, Status};

/// A borrowed `IUnknown *`.
pub type Object = *mut c_void;

/// A provider's `DllGetClassObject`, which yields the provider itself.
pub type GetClassObject = unsafe extern "system" fn(*const GUID, *const GUID, *mut Object) -> Status;

#[interface("ABF72719-B016-4A40-A6F7-622791A7044C")]
pub unsafe trait IND2Overlapped: IUnknown {
    pub fn CancelOverlappedRequests(&self) -> Status;
    pub fn GetOverlappedResult(&self, overlapped: *mut OVERLAPPED, wait: i32) -> Status;
}

#[interface("20CC445E-64A0-4CBB-AA75-F6A7251FDA9E")]
pub unsafe trait IND2CompletionQueue: IND2Overlapped {
    pub fn GetNotifyAffinity(&self, group: *mut u16, affinity: *mut usize) -> Status;
    pub fn Resize(&self, depth: u32) -> Status;
    pub fn Notify(&self, kind: u32, overlapped: *mut OVERLAPPED) -> Status;
    pub fn GetResults(&self, results: *mut RequestResult, count: u32) -> u32;
}

#[interface("AABD67DC-459A-4DB1-826B-56CFCC278883")]
pub unsafe trait IND2SharedReceiveQueue: IND2Overlapped {
    pub fn GetNotifyAffinity(&self, group: *mut u16, affinity: *mut usize) -> Status;
    pub fn Modify(&self, depth: u32, threshold: u32) -> Status;
    pub fn Notify(&self, overlapped: *mut OVERLAPPED) -> Status;
    pub fn Receive(&self, context: usize, sges: *const Sge, count: u32) -> Status;
}

#[interface("070FE1F5-0AB5-4361-88DB-974BA704D4B9")]
pub unsafe trait IND2MemoryWindow: IUnknown {
    pub fn GetRemoteToken(&self) -> u32;
}

#[interface("55DFEA2F-BC56-4982-8A45-0301BE46C413")]
pub unsafe trait IND2MemoryRegion: IND2Overlapped {
    pub fn Register(
        &self,
        start: *const c_void,
        size: usize,
        flags: u32,
        overlapped: *mut OVERLAPPED,
    ) -> Status;
    pub fn Deregister(&self, overlapped: *mut OVERLAPPED) -> Status;
    pub fn GetLocalToken(&self) -> u32;
    pub fn GetRemoteToken(&self) -> u32;
}

#[interface("EEF2F332-B75D-4063-BCE3-3A0BAD2D02CE")]
pub unsafe trait IND2QueuePair: IUnknown {
    pub fn Flush(&self) -> Status;
    pub fn Send(&self, context: usize, sges: *const Sge, count: u32, flags: u32) -> Status;
    pub fn Receive(&self, context: usize, sges: *const Sge, count: u32) -> Status;
    pub fn Bind(
        &self,
        context: usize,
        region: Object,
        window: Object,
        start: *const c_void,
        size: usize,
        flags: u32,
    ) -> Status;
    pub fn Invalidate(&self, context: usize, window: Object, flags: u32) -> Status;
    pub fn Read(
        &self,
        context: usize,
        sges: *const Sge,
        count: u32,
        address: u64,
        token: u32,
        flags: u32,
    ) -> Status;
    pub fn Write(
        &self,
        context: usize,
        sges: *const Sge,
        count: u32,
        address: u64,
        token: u32,
        flags: u32,
    ) -> Status;
}

#[interface("7DD615C4-6B4C-4866-950C-F3B1D25A5302")]
pub unsafe trait IND2Connector: IND2Overlapped {
    pub fn Bind(&self, address: *const Sockaddr, size: u32) -> Status;
    pub fn Connect(
        &self,
        pair: Object,
        peer: *const Sockaddr,
        peer_size: u32,
        inbound_reads: u32,
        outbound_reads: u32,
        data: *const u8,
        data_size: u32,
        overlapped: *mut OVERLAPPED,
    ) -> Status;
    pub fn CompleteConnect(&self, overlapped: *mut OVERLAPPED) -> Status;
    pub fn Accept(
        &self,
        pair: Object,
        inbound_reads: u32,
        outbound_reads: u32,
        data: *const u8,
        data_size: u32,
        overlapped: *mut OVERLAPPED,
    ) -> Status;
    pub fn Reject(&self, data: *const u8, data_size: u32) -> Status;
    pub fn GetReadLimits(&self, inbound: *mut u32, outbound: *mut u32) -> Status;
    pub fn GetPrivateData(&self, data: *mut u8, size: *mut u32) -> Status;
    pub fn GetLocalAddress(&self, address: *mut Sockaddr, size: *mut u32) -> Status;
    pub fn GetPeerAddress(&self, address: *mut Sockaddr, size: *mut u32) -> Status;
    pub fn NotifyDisconnect(&self, overlapped: *mut OVERLAPPED) -> Status;
    pub fn Disconnect(&self, overlapped: *mut OVERLAPPED) -> Status;
}

#[interface("65D23D83-3A57-4E02-86A4-350165C2D130")]
pub unsafe trait IND2Listener: IND2Overlapped {
    pub fn Bind(&self, address: *const Sockaddr, size: u32) -> Status;
    pub fn Listen(&self, backlog: u32) -> Status;
    pub fn GetLocalAddress(&self, address: *mut Sockaddr, size: *mut u32) -> Status;
    pub fn GetConnectionRequest(&self, connector: Object, overlapped: *mut OVERLAPPED) -> Status;
}

#[interface("D89C798C-4823-4D69-846C-DFDCCFF9E5F3")]
pub unsafe trait IND2Adapter: IUnknown {
    pub fn CreateOverlappedFile(&self, file: *mut HANDLE) -> Status;
    pub fn Query(&self, info: *mut AdapterInfo, size: *mut u32) -> Status;
    pub fn QueryAddressList(&self, list: *mut SOCKET_ADDRESS_LIST, size: *mut u32) -> Status;
    pub fn CreateCompletionQueue(
        &self,
        iid: *const GUID,
        file: HANDLE,
        depth: u32,
        group: u16,
        affinity: usize,
        out: *mut Object,
    ) -> Status;
    pub fn CreateMemoryRegion(&self, iid: *const GUID, file: HANDLE, out: *mut Object) -> Status;
    pub fn CreateMemoryWindow(&self, iid: *const GUID, out: *mut Object) -> Status;
    pub fn CreateSharedReceiveQueue(
        &self,
        iid: *const GUID,
        file: HANDLE,
        depth: u32,
        max_sge: u32,
        threshold: u32,
        group: u16,
        affinity: usize,
        out: *mut Object,
    ) -> Status;
    pub fn CreateQueuePair(
        &self,
        iid: *const GUID,
        receive_queue: Object,
        initiator_queue: Object,
        context: usize,
        receive_depth: u32,
        initiator_depth: u32,
        receive_sge: u32,
        initiator_sge: u32,
        inline_size: u32,
        out: *mut Object,
    ) -> Status;
    pub fn CreateQueuePairWithSrq(
        &self,
        iid: *const GUID,
        receive_queue: Object,
        initiator_queue: Object,
        shared_queue: Object,
        context: usize,
        initiator_depth: u32,
        initiator_sge: u32,
        inline_size: u32,
        out: *mut Object,
    ) -> Status;
    pub fn CreateConnector(&self, iid: *const GUID, file: HANDLE, out: *mut Object) -> Status;
    pub fn CreateListener(&self, iid: *const GUID, file: HANDLE, out: *mut Object) -> Status;
}

#[interface("49EAE6C1-76C4-46D0-8003-5C2EAA2C9A8E")]
pub unsafe trait IND2Provider: IUnknown {
    pub fn QueryAddressList(&self, list: *mut SOCKET_ADDRESS_LIST, size: *mut u32) -> Status;
    pub fn ResolveAddress(&self, address: *const Sockaddr, size: u32, adapter_id: *mut u64) -> Status;
    pub fn OpenAdapter(&self, iid: *const GUID, adapter_id: u64, out: *mut Object) -> Status;
}

macro_rules! free_threaded {
    ($($interface:ident)*) => {$(
        // SAFETY: NetworkDirect has no apartments, and every call is `unsafe` in its own right.
        unsafe impl Send for $interface {}
        // SAFETY: each call is `unsafe`, and its caller answers for any ordering between threads.
        unsafe impl Sync for $interface {}
    )*};
}

free_threaded! {
    IND2Overlapped IND2CompletionQueue IND2SharedReceiveQueue IND2MemoryWindow IND2MemoryRegion
    IND2QueuePair IND2Connector IND2Listener IND2Adapter IND2Provider
}
