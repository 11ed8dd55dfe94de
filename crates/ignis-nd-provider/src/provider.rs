//! `IND2Provider`: one adapter, at every local address.

use ignis_nd_sys::{IND2Provider, IND2Provider_Impl, Object, SOCKET_ADDRESS_LIST, Sockaddr, Status};
use windows_core::{GUID, implement};

use crate::adapter::{Adapter, INFO};
use crate::arguments::{create, put};
use crate::status::{answer, require};
use crate::{Alive, addresses};

#[implement(IND2Provider)]
#[derive(Default)]
pub struct Provider {
    _alive: Alive,
}

impl IND2Provider_Impl for Provider_Impl {
    unsafe fn QueryAddressList(&self, list: *mut SOCKET_ADDRESS_LIST, size: *mut u32) -> Status {
        // SAFETY: `size` is null or valid, and the application passes that many writable bytes at `list`.
        answer(|| unsafe { addresses::write_list(list, size) })
    }

    unsafe fn ResolveAddress(&self, address: *const Sockaddr, size: u32, adapter_id: *mut u64) -> Status {
        // SAFETY: `address` is null or has `size` readable bytes, and `adapter_id` is null or writable.
        answer(|| unsafe {
            require(Sockaddr::read(address, size).is_some_and(addresses::is_local), Status::INVALID_ADDRESS)?;
            put(adapter_id, INFO.adapter_id)
        })
    }

    unsafe fn OpenAdapter(&self, iid: *const GUID, adapter_id: u64, out: *mut Object) -> Status {
        let open = || {
            require(adapter_id == INFO.adapter_id, Status::INVALID_PARAMETER)?;
            // The adapter's thread may still be exiting after the last `Release`, and needs its code.
            ignis_os::library::keep_loaded();
            Adapter::open()
        };
        // SAFETY: the application passes an `iid` and an `out` that are null or valid.
        unsafe { create(iid, out, open) }
    }
}
