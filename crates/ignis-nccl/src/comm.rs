//! What an `ncclComm_t` points to.

use std::collections::BTreeSet;
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

use ignis::cuda::Device;
use ignis::raw::{DeviceDriver, Interrupted};
use ignis::{Communicator, Error, ErrorKind, Result};

use crate::lock;
use crate::operators::Operators;
use crate::status::{invalid, misuse};

/// `ncclComm_t`: a weak reference that is never released.
///
/// So one thread may abort a communicator while another calls it, and a stale handle is an error.
/// That costs about 200 bytes for each communicator ever made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Handle(*const Comm);

// SAFETY: it is a `Weak<Comm>`, and `Comm` is `Sync`.
unsafe impl Send for Handle {}
// SAFETY: as above.
unsafe impl Sync for Handle {}

impl Handle {
    pub const NULL: Self = Self(std::ptr::null());

    pub fn of(comm: &Arc<Comm>) -> Self {
        Self(Arc::downgrade(comm).into_raw())
    }

    #[inline]
    pub unsafe fn get(self) -> Result<Arc<Comm>> {
        if self == Self::NULL {
            return Err(invalid("the communicator is null"));
        }
        // SAFETY: the handle came from `of`, and its weak count is never given back.
        let weak = ManuallyDrop::new(unsafe { Weak::from_raw(self.0) });
        weak.upgrade().ok_or_else(|| invalid("the communicator has been destroyed or aborted"))
    }
}

pub struct Comm {
    /// Runs calls on GPU memory through `made`, so it is dropped first.
    gpu: OnceLock<DeviceDriver>,
    pub last_call_on_gpu: AtomicBool,
    /// Unset while it is being made.
    pub made: OnceLock<Result<Communicator>>,
    /// Inits, splits, shrinks and grows under way that make it or use it.
    pub creations: AtomicUsize,
    pub blocking: bool,
    /// Ends those creations.
    pub abandoned: AtomicBool,
    pub revoked: AtomicBool,
    /// Whether the caller has heard that it failed.
    pub told: AtomicBool,
    pub operators: Operators,
    pub registrations: Mutex<BTreeSet<usize>>,
    /// Keeps it alive until it is destroyed.
    itself: Mutex<Option<Arc<Self>>>,
}

impl Comm {
    pub fn new(blocking: bool) -> Arc<Self> {
        let comm = Arc::new(Self {
            gpu: OnceLock::new(),
            last_call_on_gpu: AtomicBool::new(false),
            made: OnceLock::new(),
            creations: AtomicUsize::new(0),
            blocking,
            abandoned: AtomicBool::new(false),
            revoked: AtomicBool::new(false),
            told: AtomicBool::new(false),
            operators: Operators::default(),
            registrations: Mutex::default(),
            itself: Mutex::new(None),
        });
        *lock(&comm.itself) = Some(Arc::clone(&comm));
        comm
    }

    /// The last step of every creation. Ranks with no GPU take part too, since others may have one.
    pub fn connect_gpus(
        &self,
        communicator: &Communicator,
        device: Option<Device>,
        interrupted: Interrupted<'_>,
    ) -> Result<()> {
        self.last_call_on_gpu.store(device.is_some(), SeqCst);
        match DeviceDriver::new(communicator, device, interrupted) {
            Ok(driver) => drop(self.gpu.set(driver)),
            // A faster rank may have finished and gone. The communicator was made, and tells of that.
            Err(error) if matches!(error.kind(), ErrorKind::Aborted | ErrorKind::RankLost) => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }

    pub fn gpu(&self) -> Result<&DeviceDriver> {
        self.gpu.get().ok_or_else(|| self.fault().unwrap_or_else(not_ready))
    }

    /// Lets its calls on GPU memory have their turn, before it is used in any other way.
    pub fn drain_gpu(&self) {
        self.gpu.get().inspect(|driver| driver.drain());
    }

    /// Lets it be dropped once no call is using it.
    pub fn release(&self) {
        lock(&self.itself).take();
    }

    #[inline]
    pub fn is_busy(&self) -> bool {
        self.creations.load(SeqCst) > 0
    }

    /// Waits out its creations, each of which has a deadline.
    pub fn settle(&self) {
        while self.is_busy() {
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    #[inline]
    pub fn communicator(&self) -> Result<&Communicator> {
        match self.made.get() {
            Some(Ok(communicator)) => Ok(communicator),
            Some(Err(error)) => Err(error.clone()),
            None => Err(not_ready()),
        }
    }

    /// The communicator, if it may take a call now.
    #[inline]
    pub fn ready(&self) -> Result<&Communicator> {
        if self.is_busy() { Err(not_ready()) } else { self.communicator() }
    }

    pub fn fault(&self) -> Option<Error> {
        self.made.get()?.as_ref().map_or_else(|error| Some(error.clone()), Communicator::error)
    }

    /// Notes that the caller is about to be given an error.
    #[cold]
    pub fn tell(&self, error: Error) -> Error {
        if self.fault().is_some_and(|fault| fault.kind() == error.kind()) {
            self.told.store(true, SeqCst);
        }
        error
    }
}

#[cold]
fn not_ready() -> Error {
    misuse(
        "the communicator is not ready; end the group, or wait until ncclCommGetAsyncError gives ncclSuccess",
    )
}
