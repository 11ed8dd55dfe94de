//! `IND2MemoryRegion` and `IND2MemoryWindow`.
//!
//! NetworkDirect's remote token holds four bytes in wire order. `ignis-iwarp` reads them as a big-endian
//! number.

use std::ffi::c_void;
use std::sync::{Arc, Mutex};

use ignis_iwarp::{self as iwarp, Access};
use ignis_nd_sys::*;
use windows_core::implement;
use windows_sys::Win32::System::Memory::{
    MEM_COMMIT, MEMORY_BASIC_INFORMATION, PAGE_EXECUTE_READWRITE, PAGE_EXECUTE_WRITECOPY, PAGE_GUARD,
    PAGE_NOACCESS, PAGE_READWRITE, PAGE_WRITECOPY, VirtualQuery,
};

use crate::adapter::{Domain, INFO};
use crate::lock;
use crate::overlapped::{self, at_once};
use crate::status::{Result, of_error, require};

#[implement(IND2MemoryRegion, IND2Overlapped)]
pub struct Region {
    pub registration: Mutex<Option<(iwarp::Region, Access)>>,
    pub domain: Arc<Domain>,
}

#[implement(IND2MemoryWindow)]
pub struct Window {
    pub window: iwarp::Window,
    pub domain: Arc<Domain>,
}

impl Region {
    pub fn new(domain: Arc<Domain>) -> Self {
        Self { registration: Mutex::default(), domain }
    }

    fn token(&self, pick: fn(&iwarp::Region) -> u32) -> u32 {
        lock(&self.registration).as_ref().map_or(0, |(region, _)| pick(region))
    }
}

fn access(flags: u32) -> Result<Access> {
    let meanings = [
        (ND_MR_FLAG_ALLOW_LOCAL_WRITE, Access::LOCAL_WRITE),
        (ND_MR_FLAG_ALLOW_REMOTE_READ, Access::REMOTE_READ),
        (ND_MR_FLAG_ALLOW_REMOTE_WRITE, Access::REMOTE_WRITE),
        (ND_MR_FLAG_RDMA_READ_SINK, Access::LOCAL_WRITE),
        (ND_MR_FLAG_DO_NOT_SECURE_VM, Access::empty()),
    ];
    let set = meanings.into_iter().filter(|(flag, _)| flags & flag == *flag);
    let (known, access) = set.fold((0, Access::empty()), |all, one| (all.0 | one.0, all.1 | one.1));
    require(known == flags, Status::INVALID_PARAMETER_3).map(|()| access)
}

/// Checks that the pages are accessible, which a real driver would find out by locking them.
fn is_mapped(start: *const c_void, size: usize, writable: bool) -> bool {
    const WRITABLE: u32 = PAGE_READWRITE | PAGE_WRITECOPY | PAGE_EXECUTE_READWRITE | PAGE_EXECUTE_WRITECOPY;
    let (mut at, Some(end)) = (start.addr(), start.addr().checked_add(size)) else { return false };
    while at < end {
        let mut pages = MEMORY_BASIC_INFORMATION::default();
        // SAFETY: any address may be asked about, and `pages` has the stated size.
        let found = unsafe { VirtualQuery(start.with_addr(at), &mut pages, size_of_val(&pages)) } != 0;
        let readable =
            found && pages.State == MEM_COMMIT && pages.Protect & (PAGE_NOACCESS | PAGE_GUARD) == 0;
        if !readable || writable && pages.Protect & WRITABLE == 0 {
            return false;
        }
        at = pages.BaseAddress.addr() + pages.RegionSize;
    }
    true
}

impl IND2Overlapped_Impl for Region_Impl {
    /// A region never has a pending request, so there is nothing to cancel.
    unsafe fn CancelOverlappedRequests(&self) -> Status {
        Status::SUCCESS
    }

    unsafe fn GetOverlappedResult(&self, overlapped: *mut OVERLAPPED, wait: i32) -> Status {
        // SAFETY: the application passes an `overlapped` that is null or valid.
        unsafe { overlapped::result(overlapped, wait != 0) }
    }
}

impl IND2MemoryRegion_Impl for Region_Impl {
    unsafe fn Register(
        &self,
        start: *const c_void,
        size: usize,
        flags: u32,
        overlapped: *mut OVERLAPPED,
    ) -> Status {
        let register = || {
            require(!start.is_null() && size <= INFO.max_registration_size, Status::INVALID_PARAMETER)?;
            require(size > 0, Status::INVALID_BUFFER_SIZE)?;
            let access = access(flags)?;
            require(is_mapped(start, size, access.contains(Access::LOCAL_WRITE)), Status::ACCESS_VIOLATION)?;
            let mut registration = lock(&self.registration);
            require(registration.is_none(), Status::INVALID_DEVICE_STATE)?;
            // SAFETY: the application keeps the memory valid until it deregisters or releases the region.
            let region = unsafe { self.domain.device.register(start.cast_mut().cast(), size, access) };
            *registration = Some((region.map_err(of_error)?, access));
            Ok(())
        };
        // SAFETY: the application passes an `overlapped` that is null or valid.
        unsafe { at_once(overlapped, register) }
    }

    unsafe fn Deregister(&self, overlapped: *mut OVERLAPPED) -> Status {
        let deregister = || {
            let mut registration = lock(&self.registration);
            registration.as_ref().ok_or(Status::INVALID_DEVICE_STATE)?.0.deregister().map_err(of_error)?;
            *registration = None;
            Ok(())
        };
        // SAFETY: the application passes an `overlapped` that is null or valid.
        unsafe { at_once(overlapped, deregister) }
    }

    unsafe fn GetLocalToken(&self) -> u32 {
        self.token(iwarp::Region::local_token)
    }

    unsafe fn GetRemoteToken(&self) -> u32 {
        self.token(iwarp::Region::remote_token).to_be()
    }
}

impl IND2MemoryWindow_Impl for Window_Impl {
    unsafe fn GetRemoteToken(&self) -> u32 {
        self.window.remote_token().to_be()
    }
}
