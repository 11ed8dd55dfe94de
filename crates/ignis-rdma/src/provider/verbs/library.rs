//! libibverbs and librdmacm, loaded once and kept.

use std::ffi::c_int;
use std::io;
use std::sync::OnceLock;

use ignis_os::fork::{ForkSafe, postpone};
use ignis_os::limits::Limit;

use super::abi::*;
use super::fork::{self, Protection};
use crate::{Error, ErrorKind, Result};

macro_rules! functions {
    ($($file:literal { $(fn $name:ident($($argument:ty),*) $(-> $result:ty)?;)* })*) => {
        pub struct Library {
            $($(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*)*
            /// This is in rdma-core 34 and later. It takes the offset, length, address, descriptor and flags.
            pub ibv_reg_dmabuf_mr: Option<unsafe extern "C" fn(Opaque, u64, usize, u64, c_int, c_int) -> *mut Mr>,
            /// This is in rdma-core 28 and later. It takes the device's address for the memory before the flags.
            pub ibv_reg_mr_iova2: Option<unsafe extern "C" fn(Opaque, *mut u8, usize, u64, c_int) -> *mut Mr>,
            pub fork_protection: Protection,
        }

        fn load() -> Result<Library, libloading::Error> {
            $(
                // SAFETY: these system libraries' initialisers are sound.
                let file = Box::leak(Box::new(unsafe { libloading::Library::new($file) }?));
                // SAFETY: the types are those in the headers, and the library is never unloaded.
                $(let $name = *unsafe { file.get(stringify!($name).as_bytes()) }?;)*
            )*
            // SAFETY: the type is that in the header, and the handle leaked above keeps the library loaded.
            let ibv_reg_dmabuf_mr = unsafe {
                libloading::Library::new("libibverbs.so.1")?.get(b"ibv_reg_dmabuf_mr").ok().map(|it| *it)
            };
            // SAFETY: as above.
            let ibv_reg_mr_iova2 = unsafe {
                libloading::Library::new("libibverbs.so.1")?.get(b"ibv_reg_mr_iova2").ok().map(|it| *it)
            };
            Ok(Library { $($($name,)*)* ibv_reg_dmabuf_mr, ibv_reg_mr_iova2, fork_protection: protect_from_forks()? })
        }
    };
}

/// This must come before any queue is made or any memory is registered.
fn protect_from_forks() -> Result<Protection, libloading::Error> {
    type Call = unsafe extern "C" fn() -> c_int;
    // SAFETY: the library is loaded already, and both functions have this type and no preconditions.
    unsafe {
        let file = libloading::Library::new("libibverbs.so.1")?;
        let state = file.get::<Call>(b"ibv_is_fork_initialized").ok().map(|call| call());
        let initialize = file.get::<Call>(b"ibv_fork_init")?;
        let state = state.or_else(fork::state_by_environment);
        Ok(Protection::arrange(state, ignis_os::dma::kernel_version(), || initialize() == 0))
    }
}

functions! {
    "libibverbs.so.1" {
        fn ibv_query_device(*mut Context, *mut DeviceAttr) -> c_int;
        fn ibv_query_port(*mut Context, u8, *mut PortAttr) -> c_int;
        fn ibv_alloc_pd(*mut Context) -> Opaque;
        fn ibv_dealloc_pd(Opaque) -> c_int;
        fn ibv_reg_mr(Opaque, *mut u8, usize, c_int) -> *mut Mr;
        fn ibv_dereg_mr(*mut Mr) -> c_int;
        fn ibv_create_comp_channel(*mut Context) -> *mut CompChannel;
        fn ibv_destroy_comp_channel(*mut CompChannel) -> c_int;
        fn ibv_create_cq(*mut Context, c_int, usize, *mut CompChannel, c_int) -> Opaque;
        fn ibv_destroy_cq(Opaque) -> c_int;
        fn ibv_get_cq_event(*mut CompChannel, *mut Opaque, *mut usize) -> c_int;
        fn ibv_ack_cq_events(Opaque, u32);
        fn ibv_create_qp(Opaque, *mut QpInitAttr) -> *mut Qp;
        fn ibv_modify_qp(*mut Qp, *mut QpAttr, c_int) -> c_int;
        fn ibv_destroy_qp(*mut Qp) -> c_int;
        fn ibv_create_srq(Opaque, *mut SrqInitAttr) -> Opaque;
        fn ibv_destroy_srq(Opaque) -> c_int;
        fn ibv_get_async_event(*mut Context, *mut AsyncEvent) -> c_int;
        fn ibv_ack_async_event(*mut AsyncEvent);
    }
    "librdmacm.so.1" {
        fn rdma_get_devices(*mut c_int) -> *mut *mut Context;
        fn rdma_free_devices(*mut *mut Context);
        fn rdma_create_event_channel() -> *mut EventChannel;
        fn rdma_destroy_event_channel(*mut EventChannel);
        fn rdma_get_cm_event(*mut EventChannel, *mut *mut CmEvent) -> c_int;
        fn rdma_ack_cm_event(*mut CmEvent) -> c_int;
        fn rdma_create_id(*mut EventChannel, *mut *mut CmId, usize, c_int) -> c_int;
        fn rdma_destroy_id(*mut CmId) -> c_int;
        fn rdma_set_option(*mut CmId, c_int, c_int, *const u8, usize) -> c_int;
        fn rdma_bind_addr(*mut CmId, *const u8) -> c_int;
        fn rdma_resolve_addr(*mut CmId, *const u8, *const u8, c_int) -> c_int;
        fn rdma_resolve_route(*mut CmId, c_int) -> c_int;
        fn rdma_init_qp_attr(*mut CmId, *mut QpAttr, *mut c_int) -> c_int;
        fn rdma_connect(*mut CmId, *mut ConnParam) -> c_int;
        fn rdma_establish(*mut CmId) -> c_int;
        fn rdma_listen(*mut CmId, c_int) -> c_int;
        fn rdma_accept(*mut CmId, *mut ConnParam) -> c_int;
        fn rdma_reject(*mut CmId, *const u8, u8) -> c_int;
        fn rdma_disconnect(*mut CmId) -> c_int;
    }
}

pub fn library() -> Result<&'static Library> {
    static LOADED: ForkSafe<OnceLock<Result<Library, String>>> = ForkSafe::new(OnceLock::new());
    let loaded = LOADED.get_or_init(|| opening(load).map_err(|error| format!("{error}; install rdma-core")));
    loaded.as_ref().map_err(|reason| Error::new(ErrorKind::Unavailable, reason))
}

/// Makes a call that may open descriptors, or take a lock of the libraries that a forked child would find held.
pub fn opening<T>(call: impl FnOnce() -> T) -> T {
    ignis_os::descriptors::reserve_standard();
    postpone(call)
}

/// Checks a call that returns an error number, or -1 and sets `errno`.
pub fn check(call: &str, result: c_int) -> Result<()> {
    match result {
        0 => Ok(()),
        1.. => Err(Error::os(io::Error::from_raw_os_error(result)).context(call)),
        _ => Err(Error::os(io::Error::last_os_error()).context(call)),
    }
}

/// Checks a call that returns null and sets `errno`.
pub fn made<T>(call: &str, object: *mut T) -> Result<*mut T> {
    check(call, if object.is_null() { -1 } else { 0 }).map(|()| object)
}

/// Like [`made`], for a call that locks `needed` bytes and so may have met the limit.
pub fn locked<T>(call: &str, object: *mut T, needed: Option<usize>) -> Result<*mut T> {
    let source = io::Error::last_os_error();
    if !object.is_null() {
        return Ok(object);
    }
    let at_limit = matches!(source.kind(), io::ErrorKind::OutOfMemory | io::ErrorKind::PermissionDenied);
    let Some(limit) = ignis_os::locked::limit().filter(|_| at_limit) else {
        return Err(Error::os(source).context(call));
    };
    let needed = needed.map_or("its queues".into(), |bytes| format!("{bytes} bytes"));
    let remedy = ignis_os::locked::REMEDY;
    let message =
        format!("{call} must lock {needed}, but this process may lock only {limit} bytes in all; {remedy}");
    Err(Error::new(ErrorKind::LockedMemoryLimit, message).with_source(Limit::LockedMemory.caused(source)))
}

/// One of the libraries' objects. They may be used from any thread.
pub struct Shared<T>(pub *mut T);

// SAFETY: libibverbs and librdmacm tie no object to the thread that made it.
unsafe impl<T> Send for Shared<T> {}
// SAFETY: libibverbs and librdmacm let several threads use an object at once.
unsafe impl<T> Sync for Shared<T> {}

/// An object that is released on drop. If the release fails, the object is leaked.
pub struct Owned<T> {
    object: Shared<T>,
    release: unsafe extern "C" fn(*mut T) -> c_int,
}

impl<T> Owned<T> {
    /// # Safety
    /// `release` is the call that frees `object`, and nothing else frees it.
    pub unsafe fn new(object: *mut T, release: unsafe extern "C" fn(*mut T) -> c_int) -> Self {
        Self { object: Shared(object), release }
    }

    /// The object, or null once it has been released.
    pub fn get(&self) -> *mut T {
        self.object.0
    }

    pub fn release(&mut self, call: &str) -> Result<()> {
        if !self.object.0.is_null() {
            // SAFETY: `new` requires that `release` frees this object, and it has not been freed yet.
            check(call, unsafe { (self.release)(self.object.0) })?;
            self.object.0 = std::ptr::null_mut();
        }
        Ok(())
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        if let Err(error) = self.release("cannot release a verbs object") {
            crate::run_unlocked(move || tracing::error!("{error}"));
        }
    }
}
