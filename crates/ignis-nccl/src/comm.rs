//! What an `ncclComm_t` stands for.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use ignis::cuda::{self, Device};
use ignis::dynamic::{Communicator, lock};
use ignis::{Error, Result};
use ignis_os::registrable::Registrable;

use crate::handle::Entry;
use crate::operators::Operators;
use crate::status::misuse;

const NOT_READY: &str =
    "the communicator is not ready; end the group, or wait until ncclCommGetAsyncError gives ncclSuccess";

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
    pub entry: &'static Entry,
}

impl Comm {
    pub fn new(blocking: bool) -> Arc<Self> {
        let (made, creations, operators, registrations) = Default::default();
        let [aborted, revoked, suspended, is_failure_logged] = Default::default();
        Entry::register(|entry| Self {
            made,
            creations,
            blocking,
            aborted,
            revoked,
            suspended,
            is_failure_logged,
            operators,
            registrations,
            entry,
        })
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

    /// Lets the communicator be dropped once no call is using it. It has been shut down, or has had no call.
    pub fn release(&self) {
        // The program may free its buffers now, although another thread's call still holds the communicator.
        drop(std::mem::take(&mut *lock(&self.registrations)));
        self.entry.release();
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
