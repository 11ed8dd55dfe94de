//! Makes, inspects and ends communicators.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use ignis::cuda::{self, Device};
use ignis::dynamic::{Communicator, Interrupted, Options};
use ignis::{ErrorKind, Result, ShrinkOptions};

use crate::abi::{self, Id, natural};
use crate::comm::{Comm, Handle};
use crate::creation::{Constructor, Creation, run_together};
use crate::status::{self, Status, invalid, misuse};

fn options() -> Options {
    Options::default().or_interface_from("NCCL_SOCKET_IFNAME").or_traffic_class_from("NCCL_IB_TC")
}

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
        Some(error) if !comm.revoked.load(SeqCst) => status::report(&comm.report(error)),
        _ => Status::Success,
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
    comm.release();
    match comm.communicator().map_or(Ok(()), |communicator| communicator.close(false, None)) {
        // Programs end with an abort as often as with a destroy, so a peer's abort is no error here.
        Err(error) if error.kind() == ErrorKind::Aborted => Ok(()),
        outcome => outcome,
    }
}

pub fn abort(comm: &Comm) -> Result<()> {
    comm.aborted.store(true, SeqCst);
    comm.release();
    // A creation ends by itself, and touches none of the caller's memory. `shut_down` waits for the calls.
    if let Ok(communicator) = comm.communicator() {
        communicator.abort();
        communicator.shut_down();
    }
    Ok(())
}
