//! Linux's verbs and connection manager: InfiniBand, RoCE and iWARP.
//!
//! Queue pairs are made apart from their connection, so that receives can be posted first and a
//! refused connect can be tried again.

mod abi;
mod cm;
mod connection;
mod device;
mod events;
mod fork;
mod library;
mod listener;
mod pair;
mod port;
mod queue;
mod shared_queue;

use std::ffi::CStr;
use std::net::IpAddr;
use std::ptr::null_mut;

use super::{Backend, Device};
use crate::{AdapterInfo, Capabilities, Error, ErrorKind, Provider, Result};
use cm::Channel;
use library::{Library, Owned, check, library, made, opening};

/// The vendor numbers of Soft-RoCE (old and new) and soft-iWARP.
const SOFTWARE_VENDORS: [u32; 3] = [0, 0xff_ffff, 0x62_6d74];

pub struct Verbs;

impl Backend for Verbs {
    fn adapters(&self) -> Result<Vec<AdapterInfo>> {
        let (lib, mut count) = (library()?, 0);
        // SAFETY: the list has `count` entries, and its contexts outlive it.
        let contexts = unsafe {
            let list = opening(|| (lib.rdma_get_devices)(&mut count));
            if list.is_null() {
                Vec::new()
            } else {
                let contexts = std::slice::from_raw_parts(list, count as usize).to_vec();
                (lib.rdma_free_devices)(list);
                contexts
            }
        };
        if contexts.is_empty() {
            let message = "no RDMA device; check `rdma link` and that /dev/infiniband is there";
            return Err(Error::new(ErrorKind::Unavailable, message));
        }
        let channel = Channel::new(lib)?;
        let addresses = super::interfaces()?.into_iter().flat_map(|(_, addresses)| addresses);
        // The connection manager binds loopback to any device, but cannot connect over it.
        let addresses = addresses.filter(|address| !address.is_loopback());
        let bound: Vec<_> =
            addresses.filter_map(|ip| Some((ip, channel.bind((ip, 0).into(), 0).ok()?))).collect();
        let described = contexts.into_iter().map(|context| {
            let addresses =
                bound.iter().filter(|(_, id)| id.context() == context).map(|(ip, id)| (*ip, id.port()));
            // SAFETY: the context is librdmacm's, and stays open.
            unsafe { describe(lib, context, addresses.collect()) }
        });
        // One broken device should not hide the others.
        let (working, mut broken): (Vec<_>, Vec<_>) = described.partition(Result::is_ok);
        broken.truncate(usize::from(working.is_empty()));
        working.into_iter().chain(broken).collect()
    }

    fn open(&self, adapter: &AdapterInfo, address: IpAddr) -> Result<Box<dyn Device>> {
        Ok(Box::new(device::VerbsDevice::open(library()?, address, adapter.capabilities.atomics)?))
    }
}

/// `bound` has each address with the number of its port.
///
/// # Safety
/// `context` is open.
unsafe fn describe(
    lib: &Library,
    context: *mut abi::Context,
    mut bound: Vec<(IpAddr, u8)>,
) -> Result<AdapterInfo> {
    let query = |number| {
        // The real structure is longer than the part that we declare.
        let mut port = [abi::PortAttr::default(); 8];
        // SAFETY: `context` is open, and the output is large enough.
        check("ibv_query_port", unsafe { (lib.ibv_query_port)(context, number, port.as_mut_ptr()) })
            .map(|()| port[0])
    };
    bound.sort_by_cached_key(|&(_, number)| !query(number).is_ok_and(|it| it.state == abi::IBV_PORT_ACTIVE));
    let (mut device, port) = (abi::DeviceAttr::default(), query(bound.first().map_or(1, |it| it.1))?);
    // SAFETY: `context` is open, the output is ours, and the name ends in a zero.
    let (name, transport, max_inline_bytes) = unsafe {
        check("ibv_query_device", (lib.ibv_query_device)(context, &mut device))?;
        let it = &*(*context).device;
        let name = CStr::from_ptr(it.name.as_ptr()).to_string_lossy().into_owned();
        (name, it.transport_type, inline_limit(lib, context).unwrap_or(0))
    };
    let is_iwarp = transport == abi::IBV_TRANSPORT_IWARP;
    let count = |value: i32| value.max(0) as usize;
    let capabilities = Capabilities {
        vendor_id: device.vendor_id,
        device_id: device.vendor_part_id,
        max_registration_bytes: device.max_mr_size.min(isize::MAX as u64) as usize,
        max_transfer_bytes: port.max_msg_sz as usize,
        max_sge: count(device.max_sge),
        // Some drivers leave this at 0.
        max_read_sge: count(device.max_sge_rd).max(1),
        max_send_depth: count(device.max_qp_wr),
        max_receive_depth: count(device.max_qp_wr),
        max_shared_receive_depth: if device.max_srq > 0 { count(device.max_srq_wr) } else { 0 },
        max_completion_depth: count(device.max_cqe),
        max_inline_bytes,
        // The connection manager has a byte for each, and 255 means "the most".
        max_inbound_reads: count(device.max_qp_rd_atom).min(254),
        max_outbound_reads: count(device.max_qp_init_rd_atom).min(254),
        // These are the sizes that InfiniBand's request and rejection messages have room for.
        max_connect_data: if is_iwarp { 252 } else { 56 },
        max_reply_data: if is_iwarp { 252 } else { 148 },
        write_with_immediate: !is_iwarp,
        atomics: device.atomic_cap != 0,
    };
    let (id, is_hardware) = (u64::from_be(device.node_guid), !SOFTWARE_VENDORS.contains(&device.vendor_id));
    let port = port::describe(&name, device.vendor_id, transport, &port);
    let addresses = bound.into_iter().map(|(address, _)| address).collect();
    Ok(AdapterInfo { provider: Provider::Verbs, name, id, addresses, is_hardware, capabilities, port })
}

/// Finds the inline limit by trying to create queue pairs, since verbs has no query for it.
///
/// # Safety
/// `context` is open.
unsafe fn inline_limit(lib: &Library, context: *mut abi::Context) -> Result<usize> {
    // SAFETY: `context` is open, and each object is released before those that it uses.
    unsafe {
        let pd = Owned::new(made("ibv_alloc_pd", (lib.ibv_alloc_pd)(context))?, lib.ibv_dealloc_pd);
        let cq = (lib.ibv_create_cq)(context, 2, 0, null_mut(), 0);
        let cq = Owned::new(made("ibv_create_cq", cq)?, lib.ibv_destroy_cq);
        let granted = |&bytes: &usize| {
            let options = crate::QueuePairOptions::default().send_depth(1).recv_depth(1).inline_bytes(bytes);
            let qp = (lib.ibv_create_qp)(pd.get(), &mut pair::attributes(cq.get(), cq.get(), &options));
            !Owned::new(qp, lib.ibv_destroy_qp).get().is_null()
        };
        Ok([256, 128, 64, 32].into_iter().find(granted).unwrap_or(0))
    }
}
