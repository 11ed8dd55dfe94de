//! Runs inits, splits, shrinks and grows. Each waits for other ranks, which may be this thread's too.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use ignis::raw::Interrupted;
use ignis::{Communicator, Error, ErrorKind, Result};

use crate::abi::{self, Config};
use crate::comm::{Comm, Handle};
use crate::status::{Status, misuse};
use crate::{device, group};

type Make = Box<dyn FnOnce(Interrupted<'_>) -> Result<Option<Communicator>> + Send>;

/// How a communicator comes about.
pub struct Recipe {
    pub parent: Option<Arc<Comm>>,
    /// False for a rank that takes part in a split but gets nothing.
    pub has_child: bool,
    pub make: Make,
}

/// The communicators that a creation keeps busy.
#[derive(Clone)]
struct Family {
    parent: Option<Arc<Comm>>,
    child: Arc<Comm>,
}

pub struct Creation {
    family: Family,
    make: Make,
    place: *mut Handle,
}

/// Hands out the new communicator's handle, and makes it now or when the group ends.
pub unsafe fn begin(
    place: *mut Handle,
    config: *const Config,
    recipe: impl FnOnce() -> Result<Recipe>,
) -> Result<Status> {
    // SAFETY: the crate's contract.
    unsafe {
        // The recipe comes first, since `place` may be where the parent's handle is kept.
        let recipe = recipe();
        let checked = abi::give("new communicator", place, || Ok(Handle::NULL));
        let checked = checked.and(recipe).and_then(|recipe| Ok((recipe, abi::blocking(config)?)));
        let (Recipe { parent, has_child, make }, blocking) = checked.inspect_err(group::spoil)?;
        ignis_os::library::keep_loaded();
        let child = Comm::new(blocking.unwrap_or(parent.as_ref().is_none_or(|parent| parent.blocking)));
        if has_child {
            place.write(Handle::of(&child))
        } else {
            child.release()
        }
        let gpu = parent.as_ref().and_then(|parent| parent.gpu().ok()?.device()).or_else(device::current);
        let connected = Arc::clone(&child);
        let make: Make = Box::new(move |interrupted| {
            let made = make(interrupted)?;
            made.iter().try_for_each(|made| connected.connect_gpus(made, gpu, interrupted))?;
            Ok(made)
        });
        let creation = Creation { family: Family { parent, child }, make, place };
        if group::is_open() {
            group::defer_creation(creation);
            return Ok(Status::Success);
        }
        run_together(vec![creation])
    }
}

impl Creation {
    pub unsafe fn cancel(self) {
        // SAFETY: the crate's contract.
        unsafe { self.family.take_back(self.place) };
    }
}

impl Family {
    fn members(&self) -> impl Iterator<Item = &Arc<Comm>> {
        self.parent.iter().chain([&self.child])
    }

    fn shares_parent_with(&self, other: &Self) -> bool {
        self.parent.as_ref().zip(other.parent.as_ref()).is_some_and(|(one, other)| Arc::ptr_eq(one, other))
    }

    fn run(&self, make: Make) {
        let interrupted = || self.members().any(|comm| comm.abandoned.load(SeqCst));
        let made = catch_unwind(AssertUnwindSafe(|| make(Some(&interrupted))));
        let panicked = |_| Err(Error::new(ErrorKind::System, "Ignis panicked; please report this"));
        self.finish(made.unwrap_or_else(panicked));
    }

    fn finish(&self, made: Result<Option<Communicator>>) {
        if let Some(made) = made.transpose() {
            let _ = self.child.made.set(made);
        }
        self.members().for_each(|comm| _ = comm.creations.fetch_sub(1, SeqCst));
    }

    unsafe fn take_back(&self, place: *mut Handle) {
        let _ = self.child.made.set(Err(misuse("the communicator was never made")));
        self.child.release();
        // SAFETY: `begin` has checked it, and the caller keeps it valid until its group ends.
        unsafe { place.write(Handle::NULL) };
    }
}

/// Runs creations at the same time, and waits for those that block.
pub unsafe fn run_together(creations: Vec<Creation>) -> Result<Status> {
    let begun: Vec<_> = creations.iter().map(|creation| (creation.family.clone(), creation.place)).collect();
    // Those of one parent are its collectives, so they keep their order on one thread.
    let mut queues: Vec<Vec<(Family, Make)>> = Vec::new();
    for Creation { family, make, .. } in creations {
        family.members().for_each(|comm| _ = comm.creations.fetch_add(1, SeqCst));
        match queues.iter_mut().find(|queue| queue[0].0.shares_parent_with(&family)) {
            Some(queue) => queue.push((family, make)),
            None => queues.push(vec![(family, make)]),
        }
    }
    let run = |queue: Vec<(Family, Make)>| queue.into_iter().for_each(|(family, make)| family.run(make));
    let own = queues.pop_if(|queue| queue.iter().all(|(family, _)| family.child.blocking));
    for queue in queues {
        let families: Vec<_> = queue.iter().map(|(family, _)| family.clone()).collect();
        if let Err(error) = thread::Builder::new().name("ignis-init".into()).spawn(move || run(queue)) {
            let error = Error::new(ErrorKind::System, format!("cannot start a thread to join with: {error}"));
            families.iter().for_each(|family| family.finish(Err(error.clone())));
        }
    }
    own.into_iter().for_each(run);

    let mut outcome = Ok(Status::Success);
    for (family, place) in begun {
        if !family.child.blocking {
            outcome = outcome.map(|_| Status::InProgress);
            continue;
        }
        family.members().for_each(|comm| comm.settle());
        if let Some(Err(error)) = family.child.made.get() {
            family.parent.iter().for_each(|parent| _ = parent.tell(error.clone()));
            outcome = outcome.and(Err(error.clone()));
            // SAFETY: the crate's contract.
            unsafe { family.take_back(place) };
        }
    }
    outcome
}
