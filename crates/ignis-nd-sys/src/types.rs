//! Structures and constants.
#![forbid(unsafe_code)]
#![allow(missing_docs)]

use std::ffi::c_void;

use crate::Status;

pub const ND_VERSION_1: u32 = 1;
pub const ND_VERSION_2: u32 = 0x2_0000;

pub const ND_MR_FLAG_ALLOW_LOCAL_WRITE: u32 = 0x1;
pub const ND_MR_FLAG_ALLOW_REMOTE_READ: u32 = 0x2;
/// This flag includes local write.
pub const ND_MR_FLAG_ALLOW_REMOTE_WRITE: u32 = 0x5;
pub const ND_MR_FLAG_RDMA_READ_SINK: u32 = 0x8;
pub const ND_MR_FLAG_DO_NOT_SECURE_VM: u32 = 0x8000_0000;

pub const ND_OP_FLAG_SILENT_SUCCESS: u32 = 0x1;
pub const ND_OP_FLAG_READ_FENCE: u32 = 0x2;
pub const ND_OP_FLAG_SEND_AND_SOLICIT_EVENT: u32 = 0x4;
pub const ND_OP_FLAG_ALLOW_READ: u32 = 0x8;
pub const ND_OP_FLAG_ALLOW_WRITE: u32 = 0x10;
pub const ND_OP_FLAG_INLINE: u32 = 0x20;

pub const ND_CQ_NOTIFY_ERRORS: u32 = 0;
pub const ND_CQ_NOTIFY_ANY: u32 = 1;
pub const ND_CQ_NOTIFY_SOLICITED: u32 = 2;

pub const ND_ADAPTER_FLAG_IN_ORDER_DMA_SUPPORTED: u32 = 0x1;
pub const ND_ADAPTER_FLAG_CQ_RESIZE_SUPPORTED: u32 = 0x100;
pub const ND_ADAPTER_FLAG_LOOPBACK_CONNECTIONS_SUPPORTED: u32 = 0x1_0000;

/// `ND2_REQUEST_TYPE`. Not an enum, since a provider may write any value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct RequestType(pub i32);

impl RequestType {
    pub const RECEIVE: Self = Self(0);
    pub const SEND: Self = Self(1);
    pub const BIND: Self = Self(2);
    pub const INVALIDATE: Self = Self(3);
    pub const READ: Self = Self(4);
    pub const WRITE: Self = Self(5);
}

/// `ND2_SGE`.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Sge {
    pub buffer: *mut c_void,
    pub buffer_length: u32,
    pub memory_region_token: u32,
}

/// `ND2_RESULT`. The contexts are pointers that nobody follows.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct RequestResult {
    pub status: Status,
    /// This is defined only for a Receive.
    pub bytes_transferred: u32,
    pub queue_pair_context: usize,
    pub request_context: usize,
    pub request_type: RequestType,
}

/// `ND2_ADAPTER_INFO`.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct AdapterInfo {
    pub info_version: u32,
    pub vendor_id: u16,
    pub device_id: u16,
    pub adapter_id: u64,
    pub max_registration_size: usize,
    pub max_window_size: usize,
    pub max_initiator_sge: u32,
    pub max_receive_sge: u32,
    pub max_read_sge: u32,
    pub max_transfer_length: u32,
    pub max_inline_data_size: u32,
    pub max_inbound_read_limit: u32,
    pub max_outbound_read_limit: u32,
    pub max_receive_queue_depth: u32,
    pub max_initiator_queue_depth: u32,
    pub max_shared_receive_queue_depth: u32,
    pub max_completion_queue_depth: u32,
    pub inline_request_threshold: u32,
    pub large_request_threshold: u32,
    pub max_caller_data: u32,
    pub max_callee_data: u32,
    pub adapter_flags: u32,
}

#[cfg(target_pointer_width = "64")]
const _: () = {
    use std::mem::offset_of;
    assert!(size_of::<Sge>() == 16 && offset_of!(Sge, memory_region_token) == 12);
    assert!(size_of::<RequestResult>() == 32 && offset_of!(RequestResult, request_type) == 24);
    assert!(size_of::<AdapterInfo>() == 96 && offset_of!(AdapterInfo, max_initiator_sge) == 32);
};
