//! The structures and constants of `<infiniband/verbs.h>` and `<rdma/rdma_cma.h>` that we use.
//!
//! Fields that we never touch are lumped together under names that start with `_`. Structures
//! that only the libraries allocate stop at the last field that we need.

use std::ffi::{c_char, c_int, c_void};

/// Declares the ABI, and for tests the C assertions that it is right.
macro_rules! abi {
    (
        $(struct $name:ident = $extent:ident $c:literal { $($field:ident: $type:ty $(= $path:literal)?,)* })*
        constants { $($constant:ident: $constant_type:ty = $value:expr,)* }
    ) => {
        $(
            #[repr(C)]
            #[derive(Clone, Copy)]
            pub struct $name { $(pub $field: $type,)* }

            impl Default for $name {
                fn default() -> Self {
                    // SAFETY: every field is a number, a raw pointer or an optional function.
                    unsafe { std::mem::zeroed() }
                }
            }
        )*
        $(pub const $constant: $constant_type = $value;)*

        #[cfg(test)]
        pub fn assertions() -> Vec<String> {
            let mut all = vec![$(format!("{} == {}", stringify!($constant), $constant)),*];
            $(
                let relation = if stringify!($extent) == "whole" { "==" } else { ">=" };
                all.push(format!("sizeof(struct {}) {relation} {}", $c, size_of::<$name>()));
                $(
                    let path = *[stringify!($field) $(, $path)?].last().unwrap();
                    if !path.starts_with('_') {
                        all.push(format!("offsetof(struct {}, {path}) == {}", $c, std::mem::offset_of!($name, $field)));
                        all.push(format!("sizeof(((struct {} *)0)->{path}) == {}", $c, size_of::<$type>()));
                    }
                )*
            )*
            all
        }
    };
}

/// Something that is only ever passed back to the libraries.
pub type Opaque = *mut c_void;

abi! {
    struct Device = prefix "ibv_device" {
        _ops: [usize; 2],
        _node_type: c_int,
        transport_type: c_int,
        name: [c_char; 64],
    }
    struct Context = prefix "ibv_context" {
        device: *mut Device,
        _before: [usize; 11],
        poll_cq: Option<unsafe extern "C" fn(Opaque, c_int, *mut Wc) -> c_int> = "ops.poll_cq",
        req_notify_cq: Option<unsafe extern "C" fn(Opaque, c_int) -> c_int> = "ops.req_notify_cq",
        _between: [usize; 7],
        post_srq_recv: Option<unsafe extern "C" fn(Opaque, *mut RecvWr, *mut *mut RecvWr) -> c_int> = "ops.post_srq_recv",
        _queue_pair_calls: [usize; 4],
        post_send: Option<unsafe extern "C" fn(*mut Qp, *mut SendWr, *mut *mut SendWr) -> c_int> = "ops.post_send",
        post_recv: Option<unsafe extern "C" fn(*mut Qp, *mut RecvWr, *mut *mut RecvWr) -> c_int> = "ops.post_recv",
        _after: [usize; 5],
        _cmd_fd: c_int,
        async_fd: c_int,
    }
    struct DeviceAttr = whole "ibv_device_attr" {
        _fw_ver: [u8; 64],
        node_guid: u64,
        _sys_image_guid: u64,
        max_mr_size: u64,
        _page_size_cap: u64,
        vendor_id: u32,
        vendor_part_id: u32,
        _hw_ver_and_max_qp: [u32; 2],
        max_qp_wr: c_int,
        _device_cap_flags: u32,
        max_sge: c_int,
        max_sge_rd: c_int,
        _max_cq: c_int,
        max_cqe: c_int,
        _max_mr_and_pd: [c_int; 2],
        max_qp_rd_atom: c_int,
        _other_rd_atom: [c_int; 2],
        max_qp_init_rd_atom: c_int,
        _max_ee_init_rd_atom: c_int,
        atomic_cap: c_int,
        _between: [c_int; 11],
        max_srq: c_int,
        max_srq_wr: c_int,
        _rest: [u32; 2],
    }
    struct PortAttr = prefix "ibv_port_attr" {
        state: c_int,
        _before: [u32; 4],
        max_msg_sz: u32,
        _between: [u8; 19],
        active_width: u8,
        active_speed: u8,
        _phys_state: u8,
        link_layer: u8,
    }
    struct Mr = whole "ibv_mr" {
        _before: [usize; 4],
        _handle: u32,
        lkey: u32,
        rkey: u32,
    }
    struct CompChannel = prefix "ibv_comp_channel" {
        _context: Opaque,
        fd: c_int,
    }
    struct Qp = prefix "ibv_qp" {
        _before: [usize; 6],
        _handle: u32,
        qp_num: u32,
    }
    struct QpInitAttr = whole "ibv_qp_init_attr" {
        _qp_context: Opaque,
        send_cq: Opaque,
        recv_cq: Opaque,
        srq: Opaque,
        max_send_wr: u32 = "cap.max_send_wr",
        max_recv_wr: u32 = "cap.max_recv_wr",
        max_send_sge: u32 = "cap.max_send_sge",
        max_recv_sge: u32 = "cap.max_recv_sge",
        max_inline_data: u32 = "cap.max_inline_data",
        qp_type: c_int,
        _sq_sig_all: c_int,
    }
    struct SrqInitAttr = whole "ibv_srq_init_attr" {
        _srq_context: Opaque,
        max_wr: u32 = "attr.max_wr",
        max_sge: u32 = "attr.max_sge",
        _srq_limit: u32,
    }
    struct AsyncEvent = whole "ibv_async_event" {
        element: usize,
        event_type: c_int,
    }
    struct QpAttr = whole "ibv_qp_attr" {
        qp_state: c_int,
        _before: [u32; 7],
        qp_access_flags: c_int,
        _cap: [u32; 5],
        _gid: [u64; 2],
        _flow_and_hops: [u8; 6],
        traffic_class: u8 = "ah_attr.grh.traffic_class",
        _address_handles: [u64; 5],
        _pkeys_and_draining: [u8; 6],
        max_rd_atomic: u8,
        max_dest_rd_atomic: u8,
        min_rnr_timer: u8,
        port_num: u8,
        timeout: u8,
        _rest: [u8; 9],
    }
    struct Sge = whole "ibv_sge" {
        addr: u64,
        length: u32,
        lkey: u32,
    }
    struct SendWr = whole "ibv_send_wr" {
        wr_id: u64,
        _next: Opaque,
        sg_list: *mut Sge,
        num_sge: c_int,
        opcode: c_int,
        send_flags: u32,
        imm_data: u32,
        remote_addr: u64 = "wr.rdma.remote_addr",
        // A read or write has its rkey in the first half of this field.
        rkey_or_operand: [u8; 8] = "wr.atomic.compare_add",
        swap: u64 = "wr.atomic.swap",
        atomic_rkey: u32 = "wr.atomic.rkey",
        _rest: [u64; 7],
    }
    struct RecvWr = whole "ibv_recv_wr" {
        wr_id: u64,
        _next: Opaque,
        sg_list: *mut Sge,
        num_sge: c_int,
    }
    struct Wc = whole "ibv_wc" {
        wr_id: u64,
        status: u32,
        opcode: u32,
        _vendor_err: u32,
        byte_len: u32,
        imm_data: u32,
        qp_num: u32,
        _src_qp: u32,
        wc_flags: u32,
        _rest: [u8; 6],
    }
    struct EventChannel = whole "rdma_event_channel" {
        fd: c_int,
    }
    struct CmId = prefix "rdma_cm_id" {
        verbs: *mut Context,
        _channel: Opaque,
        context: usize,
        _qp: Opaque,
        source: [u8; 128] = "route.addr.src_storage",
        destination: [u8; 128] = "route.addr.dst_storage",
        _rest_of_route: [u64; 7],
        _ps: c_int,
        port_num: u8,
    }
    struct ConnParam = whole "rdma_conn_param" {
        private_data: *const u8,
        private_data_len: u8,
        responder_resources: u8,
        initiator_depth: u8,
        _flow_control: u8,
        retry_count: u8,
        rnr_retry_count: u8,
        srq: u8,
        qp_num: u32,
    }
    struct CmEvent = prefix "rdma_cm_event" {
        id: *mut CmId,
        _listen_id: Opaque,
        event: u32,
        status: c_int,
        conn: ConnParam = "param.conn",
    }
    constants {
        IBV_TRANSPORT_IB: c_int = 0,
        IBV_PORT_INIT: c_int = 2,
        IBV_PORT_ARMED: c_int = 3,
        IBV_PORT_ACTIVE: c_int = 4,
        IBV_PORT_ACTIVE_DEFER: c_int = 5,
        IBV_LINK_LAYER_INFINIBAND: u8 = 1,
        IBV_ACCESS_RELAXED_ORDERING: c_int = 1 << 20,
        RDMA_OPTION_ID: c_int = 0,
        RDMA_OPTION_ID_TOS: c_int = 0,
        IBV_TRANSPORT_IWARP: c_int = 1,
        IBV_ACCESS_LOCAL_WRITE: c_int = 1,
        IBV_ACCESS_REMOTE_WRITE: c_int = 2,
        IBV_ACCESS_REMOTE_READ: c_int = 4,
        IBV_ACCESS_REMOTE_ATOMIC: c_int = 8,
        IBV_QPT_RC: c_int = 2,
        IBV_QPS_INIT: c_int = 1,
        IBV_QPS_RTR: c_int = 2,
        IBV_QPS_RTS: c_int = 3,
        IBV_QPS_ERR: c_int = 6,
        IBV_QP_STATE: c_int = 1,
        IBV_QP_ACCESS_FLAGS: c_int = 8,
        IBV_QP_PKEY_INDEX: c_int = 16,
        IBV_QP_PORT: c_int = 32,
        IBV_WR_RDMA_WRITE: c_int = 0,
        IBV_WR_RDMA_WRITE_WITH_IMM: c_int = 1,
        IBV_WR_SEND: c_int = 2,
        IBV_WR_RDMA_READ: c_int = 4,
        IBV_WR_ATOMIC_CMP_AND_SWP: c_int = 5,
        IBV_WR_ATOMIC_FETCH_AND_ADD: c_int = 6,
        IBV_SEND_FENCE: u32 = 1,
        IBV_SEND_SIGNALED: u32 = 2,
        IBV_SEND_INLINE: u32 = 8,
        IBV_WC_RECV_RDMA_WITH_IMM: u32 = 129,
        IBV_WC_WITH_IMM: u32 = 2,
        IBV_EVENT_QP_LAST_WQE_REACHED: c_int = 16,
        RDMA_PS_TCP: c_int = 0x106,
        RDMA_CM_EVENT_ADDR_RESOLVED: u32 = 0,
        RDMA_CM_EVENT_ADDR_ERROR: u32 = 1,
        RDMA_CM_EVENT_ROUTE_RESOLVED: u32 = 2,
        RDMA_CM_EVENT_ROUTE_ERROR: u32 = 3,
        RDMA_CM_EVENT_CONNECT_REQUEST: u32 = 4,
        RDMA_CM_EVENT_CONNECT_RESPONSE: u32 = 5,
        RDMA_CM_EVENT_CONNECT_ERROR: u32 = 6,
        RDMA_CM_EVENT_UNREACHABLE: u32 = 7,
        RDMA_CM_EVENT_REJECTED: u32 = 8,
        RDMA_CM_EVENT_ESTABLISHED: u32 = 9,
        RDMA_CM_EVENT_DISCONNECTED: u32 = 10,
        RDMA_CM_EVENT_DEVICE_REMOVAL: u32 = 11,
    }
}

#[test]
#[ignore = "needs a C compiler, libibverbs-dev and librdmacm-dev"]
fn layouts_match_the_c_headers() {
    use std::io::Write;
    use std::process::{Command, Stdio};

    let mut all = assertions();
    all.push(
        "offsetof(struct ibv_send_wr, wr.rdma.rkey) == offsetof(struct ibv_send_wr, wr.atomic.compare_add)"
            .into(),
    );
    all.push(format!("sizeof(struct ibv_port_attr) <= {}", size_of::<[PortAttr; 8]>()));
    all.extend(
        super::queue::STATUSES.iter().enumerate().map(|(code, (name, _))| format!("{name} == {code}")),
    );
    let mut compiler =
        Command::new("cc").args(["-fsyntax-only", "-xc", "-"]).stdin(Stdio::piped()).spawn().unwrap();
    let mut source = compiler.stdin.take().unwrap();
    writeln!(source, "#include <stddef.h>\n#include <rdma/rdma_cma.h>").unwrap();
    for claim in all {
        writeln!(source, "_Static_assert({claim}, {claim:?});").unwrap();
    }
    drop(source);
    assert!(compiler.wait().unwrap().success());
}
