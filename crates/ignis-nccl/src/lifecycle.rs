//! Makes, inspects and ends communicators.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use ignis::cuda::{self, Device};
use ignis::dynamic::{Communicator, Interrupted};
use ignis::{ErrorKind, Result, ShrinkOptions};

use crate::abi::{self, Id, natural};
use crate::comm::Comm;
use crate::creation::{Constructor, Creation, run_together};
use crate::environment::options;
use crate::handle::Handle;
use crate::status::{self, Status, invalid, misuse};

/// How long the abort of an idle communicator waits for the peers to finish this rank's last calls.
const ABORT_GRACE: Duration = Duration::from_secs(1);

pub fn unique_id() -> Result<Id> {
    ignis_os::library::keep_loaded();
    Ok(Id(options().unique_id()?.to_bytes()))
}

pub fn join(id: &Id, rank: c_int, size: c_int) -> Result<Constructor> {
    let (rank, size) = (natural("rank", rank)?, natural("number of ranks", size)?);
    if rank >= size {
        return Err(invalid(format!("the rank is {rank}, but must be below the number of ranks, {size}")));
    }
    let id = id.parse()?;
    let make = move |stop: Interrupted<'_>| options().join(Some((&id, rank, size)), stop).map(Some);
    Ok(Constructor { parent: None, has_child: true, make: Box::new(make) })
}

/// Joins at the first of several ids. NCCL spreads the ranks over them all, but one rendezvous takes any number.
///
/// # Safety
/// `ids` is null or has `count` entries.
pub unsafe fn join_scalable(ids: *const Id, count: c_int, rank: c_int, size: c_int) -> Result<Constructor> {
    if !(1..=size).contains(&count) {
        return Err(invalid(format!(
            "there are {count} ids for {size} ranks; give at least one, and at most one a rank"
        )));
    }
    // SAFETY: the list is null, or has at least one entry.
    join(unsafe { ids.as_ref() }.ok_or_else(|| invalid("the list of ids is null"))?, rank, size)
}

fn derive(
    parent: Arc<Comm>,
    has_child: bool,
    make: impl FnOnce(&Communicator, Interrupted<'_>) -> Result<Option<Communicator>> + Send + 'static,
) -> Result<Constructor> {
    let communicator = Arc::clone(parent.ready()?);
    Ok(Constructor { parent: Some(parent), has_child, make: Box::new(move |stop| make(&communicator, stop)) })
}

/// # Safety
/// `new` is null or has room for `size` handles, and `devices` is null or has `size` entries.
pub unsafe fn init_all(new: *mut Handle, size: c_int, devices: *const c_int) -> Result<()> {
    if new.is_null() {
        return Err(invalid("the pointer for the new communicators is null"));
    }
    ignis_os::library::keep_loaded();
    let communicators = options().local(natural("number of ranks", size)?)?;
    let device_of = |rank| match devices.is_null() || !cuda::available() {
        // With no list, the ranks beyond the last GPU have none.
        true => Ok(Device::new(rank).ok()),
        // SAFETY: the list is not null, so it has an entry for each rank.
        false => Ok(Some(Device::new(natural("device", unsafe { *devices.add(rank) })?)?)),
    };
    let devices = (0..communicators.len()).map(device_of).collect::<Result<Vec<_>>>()?;
    let attach_gpu = |(rank, made)| {
        let how = Constructor { parent: None, has_child: true, make: Box::new(move |_| Ok(Some(made))) };
        // SAFETY: `new` is not null, so it has room for each rank's handle until this function returns.
        unsafe { Creation::new(how, true, devices[rank], new.add(rank)) }
    };
    let outcome = run_together(communicators.into_iter().enumerate().map(attach_gpu).collect());
    if outcome.is_err() {
        // SAFETY: every rank's place holds null or a handle, which `Creation::new` has written.
        let handles = (0..devices.len()).map(|rank| unsafe { new.add(rank).replace(Handle::NULL) });
        handles.flat_map(Handle::get).for_each(|comm| comm.release());
    }
    outcome.map(drop)
}

pub fn split(comm: Handle, color: c_int, key: c_int) -> Result<Constructor> {
    let (comm, color) = (comm.get()?, (color != abi::NO_COLOR).then_some(color as u64));
    derive(Arc::clone(&comm), color.is_some(), move |parent, stop| {
        if comm.revoked.load(SeqCst) {
            // A revoked communicator carries no data, so its ranks first make a new one.
            return parent.shrink(&ShrinkOptions::default(), stop)?.0.split(color, key.into(), stop);
        }
        parent.split(color, key.into(), stop)
    })
}

/// # Safety
/// `excluded` is null or has `count` entries.
pub unsafe fn shrink(
    comm: Handle,
    excluded: *const c_int,
    count: c_int,
    flags: c_int,
) -> Result<Constructor> {
    if flags & !abi::SHRINK_ABORT != 0 {
        return Err(invalid(format!("the flags are {flags}; use NCCL_SHRINK_DEFAULT or NCCL_SHRINK_ABORT")));
    }
    let count = natural("number of excluded ranks", count)?;
    if excluded.is_null() && count > 0 {
        return Err(invalid("the list of excluded ranks is null"));
    }
    // SAFETY: the list is not null, so it has `count` entries.
    let ranks = (0..count).map(|index| natural("excluded rank", unsafe { *excluded.add(index) }));
    let options = ShrinkOptions::default().exclude(ranks.collect::<Result<Vec<_>>>()?);
    derive(comm.get()?, true, move |parent, stop| {
        if flags == abi::SHRINK_ABORT {
            parent.abort();
        }
        Ok(Some(parent.shrink(&options, stop)?.0))
    })
}

pub fn grow(comm: Handle, size: c_int, id: Option<&Id>, rank: c_int) -> Result<Constructor> {
    if comm == Handle::NULL {
        let id = id.ok_or_else(|| invalid("a new rank needs the id from ncclCommGetUniqueId"))?;
        return join(id, rank, size);
    }
    if rank != -1 {
        return Err(invalid(format!("the rank is {rank}; existing ranks keep their numbers, and give -1")));
    }
    let (id, size) = (id.map(Id::parse).transpose()?, natural("number of ranks", size)?);
    derive(comm.get()?, true, move |parent, stop| parent.grow(id.as_ref(), size, stop).map(Some))
}

pub fn async_error(comm: &Comm) -> Status {
    let Some(made) = comm.made.get().filter(|_| !comm.is_busy()) else { return Status::InProgress };
    match made.as_ref().map_or_else(|error| Some(error.clone()), |communicator| communicator.error()) {
        Some(error) if !comm.revoked.load(SeqCst) => {
            if !comm.is_failure_logged.swap(true, SeqCst) {
                status::log("ncclCommGetAsyncError", &error.to_string());
            }
            status::report(&comm.report(error))
        }
        _ => Status::Success,
    }
}

/// Ignis holds no memory that it can give up, so this only waits until the calls no longer use the caller's.
pub fn suspend(comm: &Comm, flags: c_int) -> Result<()> {
    if flags & !abi::SUSPEND_MEMORY != 0 {
        return Err(invalid(format!("the flags are {flags}; use NCCL_SUSPEND_MEM")));
    }
    comm.ready()?.synchronize(None)?;
    comm.suspended.fetch_or(flags != 0, SeqCst);
    Ok(())
}

pub fn resume(comm: &Comm) -> Result<()> {
    comm.ready().map(|_| comm.suspended.store(false, SeqCst))
}

/// Answers for an `ncclCommMemStat_t`.
pub fn memory_statistic(comm: &Comm, which: c_int) -> Result<u64> {
    match which {
        0 => Ok(0),
        1 => Ok(comm.suspended.load(SeqCst).into()),
        2 | 3 => Err(misuse("Ignis does not count the GPU memory that a communicator keeps")),
        _ => Err(invalid(format!("{which} is not an ncclCommMemStat_t"))),
    }
}

pub fn finalize(comm: &Comm) -> Result<()> {
    if comm.revoked.load(SeqCst) {
        return Err(misuse("a revoked communicator cannot be finalized; destroy it"));
    }
    comm.ready()?.finish(None)
}

pub fn revoke(comm: &Comm, flags: c_int) -> Result<()> {
    if flags != 0 {
        return Err(invalid(format!("the flags are {flags}; use NCCL_REVOKE_DEFAULT")));
    }
    let communicator = comm.communicator()?;
    comm.revoked.store(true, SeqCst);
    communicator.abort();
    communicator.mark_reported();
    // This returns once no call is in flight. Its error is the abort.
    let _ = communicator.finish(None);
    Ok(())
}

/// Frees the communicator whatever it returns. The error is one that the caller has yet to hear of.
pub fn destroy(comm: &Comm) -> Result<()> {
    comm.await_creations();
    let closed = comm.communicator().map_or(Ok(()), |communicator| communicator.close(false, None));
    comm.release();
    match closed {
        // Programs end with an abort as often as with a destroy, so a peer's abort is no error here.
        Err(error) if error.kind() == ErrorKind::Aborted => Ok(()),
        outcome => outcome,
    }
}

pub fn abort(comm: &Comm) -> Result<()> {
    comm.aborted.store(true, SeqCst);
    // A creation ends by itself, and touches none of the caller's memory. `shut_down` waits for the calls.
    if let Ok(communicator) = comm.communicator() {
        // Some clients, such as cudarc, end every communicator with an abort, however well it has worked.
        communicator.abort_after_peers(ABORT_GRACE);
        communicator.shut_down();
    }
    comm.release();
    Ok(())
}
