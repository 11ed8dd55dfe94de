//! What an `ncclComm_t` points to.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

use ignis::cuda::{self, Device};
use ignis::dynamic::{Communicator, lock};
use ignis::{Error, Result};
use ignis_os::registrable::Registrable;

use crate::operators::Operators;
use crate::status::{invalid, misuse};

const NOT_READY: &str =
    "the communicator is not ready; end the group, or wait until ncclCommGetAsyncError gives ncclSuccess";

/// `ncclComm_t`: null, or a weak reference that is never released. Only an unsafe export can be given another.
///
/// So one thread may abort a communicator while another calls it, and a stale handle is an error.
/// That costs about 200 bytes for each communicator ever made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Handle(*const Comm);

// SAFETY: a handle is a `Weak<Comm>`, and `Comm` is `Send` and `Sync`.
unsafe impl Send for Handle {}
// SAFETY: a shared handle allows only what a shared `Weak<Comm>` does.
unsafe impl Sync for Handle {}

impl Handle {
    pub const NULL: Self = Self(std::ptr::null());

    pub fn of(comm: &Arc<Comm>) -> Self {
        Self(Arc::downgrade(comm).into_raw())
    }

    #[inline]
    pub fn is_of(self, comm: &Arc<Comm>) -> bool {
        self.0 == Arc::as_ptr(comm)
    }

    #[inline]
    pub fn get(self) -> Result<Arc<Comm>> {
        if self == Self::NULL {
            return Err(invalid("the communicator is null"));
        }
        // SAFETY: the handle came from `of`, and its weak count is never given back.
        let weak = ManuallyDrop::new(unsafe { Weak::from_raw(self.0) });
        weak.upgrade().ok_or_else(|| invalid("the communicator has been destroyed or aborted"))
    }
}

#[derive(Default)]
pub struct Comm {
    /// This is unset while the communicator is being made.
    pub made: OnceLock<Result<Arc<Communicator>>>,
    /// The number of inits, splits, shrinks and grows under way that make or use the communicator.
    pub creations: AtomicUsize,
    pub blocking: bool,
    /// Setting this ends those creations.
    pub aborted: AtomicBool,
    pub revoked: AtomicBool,
    pub suspended: AtomicBool,
    /// Whether `ncclCommGetAsyncError` has logged the failure. A program may poll it many times a second.
    pub is_failure_logged: AtomicBool,
    pub operators: Operators,
    /// By their handles. Memory from `ncclMemAlloc` needs no listing of its own.
    pub registrations: Mutex<BTreeMap<usize, Option<Registrable>>>,
    /// This reference keeps the communicator alive until it is destroyed.
    itself: Mutex<Option<Arc<Self>>>,
}

impl Comm {
    pub fn new(blocking: bool) -> Arc<Self> {
        let comm = Arc::new(Self { blocking, ..Self::default() });
        *lock(&comm.itself) = Some(Arc::clone(&comm));
        comm
    }

    pub fn device(&self) -> Result<Device> {
        self.communicator()?.gpu()?.device().ok_or_else(|| misuse("the communicator has no GPU"))
    }

    /// A rank whose first call has yet to choose its GPU answers 0, as the CUDA runtime would.
    pub fn device_number(&self) -> Result<c_int> {
        let undecided =
            |error| if self.communicator().is_ok() && cuda::available() { Ok(0) } else { Err(error) };
        self.device().map(|device| device.ordinal() as c_int).or_else(undecided)
    }

    /// Lets the communicator be dropped once no call is using it.
    pub fn release(&self) {
        // The program may free its buffers now, although another thread's call still holds the communicator.
        drop(std::mem::take(&mut *lock(&self.registrations)));
        lock(&self.itself).take();
    }

    #[inline]
    pub fn is_busy(&self) -> bool {
        self.creations.load(SeqCst) > 0
    }

    /// Each creation has a deadline, so this returns.
    pub fn await_creations(&self) {
        while self.is_busy() {
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    #[inline]
    pub fn communicator(&self) -> Result<&Arc<Communicator>> {
        match self.made.get() {
            Some(Ok(communicator)) => Ok(communicator),
            Some(Err(error)) => Err(error.clone()),
            None => Err(misuse(NOT_READY)),
        }
    }

    /// The communicator, if it may take a call now.
    #[inline]
    pub fn ready(&self) -> Result<&Arc<Communicator>> {
        if self.is_busy() { Err(misuse(NOT_READY)) } else { self.communicator() }
    }

    /// The error that failed the communicator or its creation.
    pub fn known_error(&self) -> Option<Error> {
        self.made.get()?.as_ref().map_or_else(|error| Some(error.clone()), |made| made.known_error())
    }

    /// Notes that the caller is about to be given an error.
    pub fn report(&self, error: Error) -> Error {
        self.communicator().map_or(error.clone(), |communicator| communicator.report(error))
    }
}
