//! Runs inits, splits, shrinks and grows. Each waits for other ranks, which may be this thread's too.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use ignis::cuda::{Device, OnFailure};
use ignis::dynamic::{Communicator, DeviceChoice, DeviceTuning, Interrupted};
use ignis::{Error, ErrorKind, Result};

use crate::abi::{self, Config};
use crate::comm::Comm;
use crate::group;
use crate::handle::Handle;
use crate::status::{Status, misuse};

type Make = Box<dyn FnOnce(Interrupted<'_>) -> Result<Option<Communicator>> + Send>;

/// How to make a communicator.
pub struct Constructor {
    pub parent: Option<Arc<Comm>>,
    /// This is false for a rank that takes part in a split but gets no communicator.
    pub has_child: bool,
    pub make: Make,
}

/// The communicators that a creation keeps busy.
#[derive(Clone)]
struct Participants {
    parent: Option<Arc<Comm>>,
    child: Arc<Comm>,
    /// The GPU that the child takes.
    device: Option<Device>,
}

/// A creation that has not begun. `place` is valid for a write until it has been run or cancelled.
pub struct Creation {
    comms: Participants,
    make: Make,
    place: *mut Handle,
}

/// Hands out the new communicator's handle, and makes the communicator now or when the group ends.
///
/// # Safety
/// `config` is null or valid. `place` is null, or valid for a write until this returns or the open group ends.
pub unsafe fn begin(place: *mut Handle, config: *const Config, how: Result<Constructor>) -> Result<Status> {
    // SAFETY: `place` is null or writable, and `config` is null or readable.
    let (cleared, blocking) =
        unsafe { (abi::give("new communicator", place, || Ok(Handle::NULL)), abi::blocking(config)) };
    let checked = cleared.and(how).and_then(|how| Ok((how, blocking?)));
    let (how, blocking) = checked.inspect_err(group::fail)?;
    let blocking = blocking.unwrap_or(how.parent.as_ref().is_none_or(|parent| parent.blocking));
    // A communicator takes its parent's GPU, or else the calling thread's, as NCCL's does.
    let device = how.parent.as_ref().and_then(|parent| parent.device().ok());
    // SAFETY: `place` stays writable until the creation runs, and `give` has found that it is not null.
    let creation = unsafe { Creation::new(how, blocking, device.or_else(|| Device::current().ok()?), place) };
    if group::is_open() {
        group::defer_creation(creation);
        return Ok(Status::Success);
    }
    run_together(vec![creation])
}

impl Creation {
    /// # Safety
    /// `place` is valid for a write until the creation has been run or cancelled.
    pub unsafe fn new(how: Constructor, blocking: bool, device: Option<Device>, place: *mut Handle) -> Self {
        ignis_os::library::keep_loaded();
        let child = Comm::new(blocking);
        match how.has_child {
            // SAFETY: `place` is valid for a write, as this function requires.
            true => unsafe { place.write(Handle::of(&child)) },
            false => child.release(),
        }
        Self { comms: Participants { parent: how.parent, child, device }, make: how.make, place }
    }

    pub fn cancel(self) {
        // SAFETY: a creation's `place` is valid until it is cancelled.
        unsafe { self.comms.revoke_handle(self.place) };
    }
}

impl Participants {
    fn all(&self) -> impl Iterator<Item = &Arc<Comm>> {
        self.parent.iter().chain([&self.child])
    }

    fn shares_parent_with(&self, other: &Self) -> bool {
        self.parent.as_ref().zip(other.parent.as_ref()).is_some_and(|(one, other)| Arc::ptr_eq(one, other))
    }

    fn run(&self, make: Make) {
        let is_aborted = || self.all().any(|comm| comm.aborted.load(SeqCst));
        let made = catch_unwind(AssertUnwindSafe(|| {
            let Some(mut made) = make(Some(&is_aborted))? else { return Ok(None) };
            // A rank with no GPU takes part too, since the others may have one.
            let gpu = self.device.map_or(DeviceChoice::First, DeviceChoice::Given);
            // Many programs never poll for an error, and those that do must be able to recover.
            let tuning = DeviceTuning { on_failure: OnFailure::Poison, ..DeviceTuning::default() };
            match made.attach_gpu(gpu, tuning, Some(&is_aborted)) {
                Err(error) if !matches!(error.kind(), ErrorKind::Aborted | ErrorKind::RankLost) => Err(error),
                // A faster rank may have finished and gone. The communicator was made, and its calls will say so.
                _ => Ok(Some(made)),
            }
        }));
        let panicked = |_| Err(Error::new(ErrorKind::System, "Ignis panicked; please report this"));
        self.finish(made.unwrap_or_else(panicked));
    }

    fn finish(&self, made: Result<Option<Communicator>>) {
        if let Some(made) = made.transpose() {
            let _ = self.child.made.set(made.map(Arc::new));
        }
        for comm in self.all() {
            comm.creations.fetch_sub(1, SeqCst);
        }
    }

    /// # Safety
    /// `place` is valid for a write.
    unsafe fn revoke_handle(&self, place: *mut Handle) {
        let _ = self.child.made.set(Err(misuse("the communicator was never made")));
        self.child.release();
        // SAFETY: `place` is valid for a write, as this function requires.
        unsafe { place.write(Handle::NULL) };
    }
}

/// Runs creations at the same time, and waits for those that block.
pub fn run_together(creations: Vec<Creation>) -> Result<Status> {
    let begun: Vec<_> = creations.iter().map(|creation| (creation.comms.clone(), creation.place)).collect();
    // The creations of one parent are its collectives, so they keep their order on one thread.
    let mut queues: Vec<Vec<(Participants, Make)>> = Vec::new();
    for Creation { comms, make, .. } in creations {
        for comm in comms.all() {
            comm.creations.fetch_add(1, SeqCst);
        }
        match queues.iter_mut().find(|queue| queue[0].0.shares_parent_with(&comms)) {
            Some(queue) => queue.push((comms, make)),
            None => queues.push(vec![(comms, make)]),
        }
    }
    let run = |queue: Vec<(Participants, Make)>| queue.into_iter().for_each(|(comms, make)| comms.run(make));
    let own = queues.pop_if(|queue| queue.iter().all(|(comms, _)| comms.child.blocking));
    for queue in queues {
        let waiting: Vec<_> = queue.iter().map(|(comms, _)| comms.clone()).collect();
        if let Err(error) = ignis_os::thread::spawn("ignis-init", move || run(queue)) {
            let error = ignis_os::limits::describe(&error);
            let error = Error::new(ErrorKind::System, format!("cannot start a thread to join with: {error}"));
            waiting.iter().for_each(|comms| comms.finish(Err(error.clone())));
        }
    }
    run(own.unwrap_or_default());

    let mut outcome = Ok(Status::Success);
    for (comms, place) in begun {
        if !comms.child.blocking {
            outcome = outcome.map(|_| Status::InProgress);
            continue;
        }
        comms.all().for_each(|comm| comm.await_creations());
        if let Some(Err(error)) = comms.child.made.get() {
            outcome = outcome.and(Err(comms.parent.as_ref().unwrap_or(&comms.child).report(error.clone())));
            // SAFETY: a creation's `place` is valid until it has been run, which is when this returns.
            unsafe { comms.revoke_handle(place) };
        }
    }
    outcome
}
