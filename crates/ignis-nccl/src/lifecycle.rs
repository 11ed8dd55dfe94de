//! Makes, inspects and ends communicators.

use std::ffi::c_int;
use std::panic::resume_unwind;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use ignis::raw::{DeviceDriver, Interrupted};
use ignis::{Communicator, Error, ErrorKind, Result, ShrinkOptions, UniqueId};

use crate::abi::{self, Config, Id, natural};
use crate::comm::{Comm, Handle};
use crate::creation::{self, Recipe};
use crate::device;
use crate::status::{self, Status, invalid, misuse};

pub unsafe fn unique_id(id: *mut Id) -> Result<()> {
    ignis_os::library::keep_loaded();
    // SAFETY: the crate's contract.
    unsafe { abi::give("id", id, || Ok(Id(UniqueId::new()?.to_bytes()))) }
}

fn joining(id: &Id, rank: c_int, size: c_int) -> Result<Recipe> {
    let (rank, size) = (natural("rank", rank)?, natural("number of ranks", size)?);
    if rank >= size {
        return Err(invalid(format!("the rank is {rank}, but must be below the number of ranks, {size}")));
    }
    let id = id.parse()?;
    let make = move |interrupted: Interrupted<'_>| {
        Communicator::builder().join_interruptibly(Some((&id, rank, size)), interrupted).map(Some)
    };
    Ok(Recipe { parent: None, has_child: true, make: Box::new(make) })
}

unsafe fn deriving(
    parent: Handle,
    has_child: bool,
    make: impl FnOnce(&Comm, Interrupted<'_>) -> Result<Option<Communicator>> + Send + 'static,
) -> Result<Recipe> {
    // SAFETY: the crate's contract.
    let parent = unsafe { parent.get()? };
    parent.ready()?;
    let held = Arc::clone(&parent);
    Ok(Recipe {
        parent: Some(parent),
        has_child,
        make: Box::new(move |interrupted| make(&held, interrupted)),
    })
}

pub unsafe fn init(
    new: *mut Handle,
    size: c_int,
    id: Id,
    rank: c_int,
    config: *const Config,
) -> Result<Status> {
    // SAFETY: the crate's contract.
    unsafe { creation::begin(new, config, || joining(&id, rank, size)) }
}

pub unsafe fn init_all(new: *mut Handle, size: c_int, devices: *const c_int) -> Result<()> {
    if new.is_null() {
        return Err(invalid("the pointer for the new communicators is null"));
    }
    ignis_os::library::keep_loaded();
    let communicators = Communicator::local(natural("number of ranks", size)?)?;
    // SAFETY: the crate's contract.
    let gpus = (0..communicators.len()).map(|rank| unsafe { device::listed(devices, rank) });
    let gpus = gpus.collect::<Result<Vec<_>>>()?;
    let comms: Vec<_> = gpus.iter().map(|_| Comm::new(true)).collect();
    // The ranks wait for each other, so each needs a thread.
    let connected = thread::scope(|scope| {
        let start = |((comm, communicator), gpu): ((_, _), _)| {
            let connect = move || Comm::connect_gpus(comm, communicator, gpu, None);
            thread::Builder::new().spawn_scoped(scope, connect).map_err(|error| {
                Communicator::raw(communicator).abort();
                Error::new(ErrorKind::System, format!("cannot start a thread for each rank: {error}"))
            })
        };
        let threads: Vec<_> =
            comms.iter().map(Arc::as_ref).zip(&communicators).zip(gpus).map(start).collect();
        threads.into_iter().try_for_each(|thread| thread?.join().unwrap_or_else(|panic| resume_unwind(panic)))
    });
    connected.inspect_err(|_| comms.iter().for_each(|comm| comm.release()))?;
    for (rank, (comm, communicator)) in comms.into_iter().zip(communicators).enumerate() {
        let _ = comm.made.set(Ok(communicator));
        // SAFETY: by the crate's contract, there is room for `size` handles.
        unsafe { new.add(rank).write(Handle::of(&comm)) };
    }
    Ok(())
}

pub unsafe fn split(
    comm: Handle,
    color: c_int,
    key: c_int,
    new: *mut Handle,
    config: *const Config,
) -> Result<Status> {
    let color = (color != abi::NO_COLOR).then_some(color as u64);
    let make = move |parent: &Comm, interrupted: Interrupted<'_>| {
        let communicator = parent.communicator()?;
        parent.drain_gpu();
        if parent.revoked.load(SeqCst) {
            // A revoked communicator carries no data, so its ranks first meet again.
            let met = communicator.shrink_interruptibly(&ShrinkOptions::default(), interrupted)?;
            return met.communicator.split_interruptibly(color, key.into(), interrupted);
        }
        communicator.split_interruptibly(color, key.into(), interrupted)
    };
    // SAFETY: the crate's contract.
    unsafe { creation::begin(new, config, || deriving(comm, color.is_some(), make)) }
}

pub unsafe fn shrink(
    comm: Handle,
    excluded: *const c_int,
    count: c_int,
    new: *mut Handle,
    config: *const Config,
    flags: c_int,
) -> Result<Status> {
    let recipe = || {
        if flags & !abi::SHRINK_ABORT != 0 {
            return Err(invalid(format!(
                "the flags are {flags}; use NCCL_SHRINK_DEFAULT or NCCL_SHRINK_ABORT"
            )));
        }
        let count = natural("number of excluded ranks", count)?;
        if excluded.is_null() && count > 0 {
            return Err(invalid("the list of excluded ranks is null"));
        }
        // SAFETY: by the crate's contract, the list has `count` entries.
        let ranks = (0..count).map(|index| natural("excluded rank", unsafe { *excluded.add(index) }));
        let options = ShrinkOptions::default().exclude(ranks.collect::<Result<Vec<_>>>()?);
        let make = move |parent: &Comm, interrupted: Interrupted<'_>| {
            let communicator = parent.communicator()?;
            if flags == abi::SHRINK_ABORT {
                communicator.raw().abort();
            }
            parent.drain_gpu();
            let shrunk = communicator.shrink_interruptibly(&options, interrupted)?;
            parent.told.fetch_or(parent.fault().is_some(), SeqCst);
            Ok(Some(shrunk.communicator))
        };
        // SAFETY: the crate's contract.
        unsafe { deriving(comm, true, make) }
    };
    // SAFETY: the crate's contract.
    unsafe { creation::begin(new, config, recipe) }
}

pub unsafe fn grow(
    comm: Handle,
    size: c_int,
    id: *const Id,
    rank: c_int,
    new: *mut Handle,
    config: *const Config,
) -> Result<Status> {
    // SAFETY: the crate's contract.
    let id = unsafe { id.as_ref() };
    let recipe = || {
        if comm == Handle::NULL {
            return joining(
                id.ok_or_else(|| invalid("a new rank needs the id from ncclCommGetUniqueId"))?,
                rank,
                size,
            );
        }
        if rank != -1 {
            return Err(invalid(format!(
                "the rank is {rank}; existing ranks keep their numbers, and give -1"
            )));
        }
        let (id, size) = (id.map(Id::parse).transpose()?, natural("number of ranks", size)?);
        let make = move |parent: &Comm, interrupted: Interrupted<'_>| {
            parent.drain_gpu();
            parent.communicator()?.grow_interruptibly(id.as_ref(), size, interrupted).map(Some)
        };
        // SAFETY: the crate's contract.
        unsafe { deriving(comm, true, make) }
    };
    // SAFETY: the crate's contract.
    unsafe { creation::begin(new, config, recipe) }
}

pub fn async_error(comm: &Comm) -> Status {
    if comm.is_busy() || comm.made.get().is_none() {
        return Status::InProgress;
    }
    let fault =
        comm.gpu().map_or_else(|_| comm.fault(), DeviceDriver::fault).filter(|_| !comm.revoked.load(SeqCst));
    fault.map_or(Status::Success, |fault| status::report(&comm.tell(fault)))
}

pub fn finalize(comm: &Comm) -> Result<()> {
    if comm.revoked.load(SeqCst) {
        return Err(misuse("a revoked communicator cannot be finalized; destroy it"));
    }
    comm.drain_gpu();
    comm.ready()?.raw().finish().map_err(|error| comm.tell(error))
}

pub fn revoke(comm: &Comm, flags: c_int) -> Result<()> {
    if flags != 0 {
        return Err(invalid(format!("the flags are {flags}; use NCCL_REVOKE_DEFAULT")));
    }
    let driver = comm.communicator()?.raw();
    comm.revoked.store(true, SeqCst);
    driver.abort();
    comm.drain_gpu();
    // This returns once no call is in flight. Its error is the abort.
    let _ = driver.finish();
    Ok(())
}

/// Frees the communicator whatever it returns. The error is one that the caller has yet to hear of.
pub fn destroy(comm: &Comm) -> Result<()> {
    comm.settle();
    comm.release();
    let Ok(communicator) = comm.communicator() else { return Ok(()) };
    comm.drain_gpu();
    let finished = communicator.raw().finish();
    communicator.raw().shut_down();
    match finished {
        // Programs end with an abort as often as with a destroy, so a peer's is no news.
        Err(error)
            if error.kind() == ErrorKind::Aborted || comm.told.load(SeqCst) || comm.revoked.load(SeqCst) =>
        {
            Ok(())
        }
        other => other,
    }
}

pub fn abort(comm: &Comm) -> Result<()> {
    comm.abandoned.store(true, SeqCst);
    comm.communicator().iter().for_each(|communicator| communicator.raw().abort());
    comm.release();
    // A creation ends by itself, and touches none of the caller's memory. Calls are waited out here.
    comm.communicator().iter().for_each(|communicator| communicator.raw().shut_down());
    Ok(())
}
