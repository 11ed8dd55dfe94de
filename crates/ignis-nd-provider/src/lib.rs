//! `ignis_nd_provider.dll`: NetworkDirect SPI v2 in software, over the iWARP engine of `soft`.
//!
//! Each interface is a thin translation of one engine object. Every method is unsafe, with one contract: each
//! pointer is null or valid for its stated size, an `OVERLAPPED` and posted memory stay valid until their
//! request completes, and registered memory until it is deregistered. On other systems the library is empty.
#![cfg(windows)]

mod adapter;
mod addresses;
mod arguments;
mod connector;
mod listener;
mod memory;
mod overlapped;
mod provider;
mod queue_pair;
mod queues;
mod status;

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Mutex, MutexGuard, PoisonError};

use ignis_nd_sys::{Object, Status};
use windows_core::GUID;

static LIVE_OBJECTS: AtomicUsize = AtomicUsize::new(0);

/// Hands out the provider, under whichever id it has in the catalog.
///
/// # Safety
/// `iid` and `out` are null or valid.
#[unsafe(no_mangle)]
pub unsafe extern "system" fn DllGetClassObject(
    _: *const GUID,
    iid: *const GUID,
    out: *mut Object,
) -> Status {
    // SAFETY: the application passes an `iid` and an `out` that are null or valid.
    unsafe { arguments::create(iid, out, || Ok(provider::Provider::default())) }
}

/// `S_OK` once every object has been released, and `S_FALSE` until then.
#[unsafe(no_mangle)]
pub extern "system" fn DllCanUnloadNow() -> i32 {
    (LIVE_OBJECTS.load(SeqCst) != 0).into()
}

/// Counts the object that holds it among the live ones.
struct Alive(());

impl Default for Alive {
    fn default() -> Self {
        LIVE_OBJECTS.fetch_add(1, SeqCst);
        Self(())
    }
}

impl Drop for Alive {
    fn drop(&mut self) {
        LIVE_OBJECTS.fetch_sub(1, SeqCst);
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
