//! The one place where calls reach the library. Host memory needs no stream, so a call ends before it returns.
//! Calls on GPU memory go on to `device`.

use std::sync::Arc;

use ignis::raw::{Call, DeviceDriver, Driver, Message, Started};
use ignis::{Error, Result, cuda};

use crate::abi::Stream;
use crate::comm::Comm;
use crate::{device, group};

pub enum Work {
    Collective(Call),
    /// A reduction whose factor lies at this address in GPU memory.
    ScaledByGpu(Call, u64),
    /// A collective with a bad argument. It still uses up its number.
    Refused(Error),
    Message(Message),
}

/// A call that waits for its group to end.
pub struct Deferred {
    pub comm: Arc<Comm>,
    pub work: Work,
    pub stream: Stream,
}

/// Whether every call of this thread's runs on the host, at once.
#[inline]
pub fn is_immediate() -> bool {
    !group::is_open() && !cuda::available()
}

/// Runs a call, or adds it to this thread's open group.
pub unsafe fn submit(comm: &Arc<Comm>, work: Work, stream: Stream) -> Result<()> {
    let driver = comm.communicator()?.raw();
    if group::is_open() {
        let checked = check(driver, &work).inspect_err(group::spoil);
        group::defer(Deferred { comm: Arc::clone(comm), work, stream });
        return checked;
    }
    if cuda::available() && !device::is_plainly_on_host(comm, &work) {
        // SAFETY: the crate's contract.
        return unsafe { run_together(vec![Deferred { comm: Arc::clone(comm), work, stream }]) };
    }
    // SAFETY: by the crate's contract, the memory is the call's until it returns.
    let outcome = unsafe {
        match work {
            Work::Collective(call) => driver.run(&call, None),
            other => queue(driver, other, stream).and_then(|started| started.wait(None).map(drop)),
        }
    };
    outcome.map_err(|error| comm.tell(error))
}

fn check(driver: &Driver, work: &Work) -> Result<()> {
    match work {
        Work::Collective(call) | Work::ScaledByGpu(call, _) => driver.check_call(call),
        Work::Refused(error) => Err(error.clone()),
        Work::Message(message) => driver.check_message(message),
    }
}

unsafe fn queue(driver: &Arc<Driver>, work: Work, _stream: Stream) -> Result<Started> {
    match work {
        // SAFETY: the callers wait for the call to end.
        Work::Collective(call) => unsafe { driver.queue(call) },
        // SAFETY: as above.
        Work::Message(message) => unsafe { driver.queue_message(message) },
        Work::ScaledByGpu(..) => unreachable!("its factor sends it to a GPU"),
        Work::Refused(error) => {
            driver.refuse();
            Err(error)
        }
    }
}

/// Runs a group's calls together, and returns the first error once all have ended or been queued on a GPU.
pub unsafe fn run_together(calls: Vec<Deferred>) -> Result<()> {
    // SAFETY: the crate's contract.
    unsafe {
        let (queued, on_host) =
            if cuda::available() { device::queue_those_on_gpus(calls) } else { (Ok(()), calls) };
        queued.and(run_on_host(on_host))
    }
}

unsafe fn run_on_host(calls: Vec<Deferred>) -> Result<()> {
    let Some(first) = calls.first().map(|call| Arc::clone(&call.comm)) else { return Ok(()) };
    let start = |Deferred { comm, work, stream }| {
        let started = comm.communicator().and_then(|communicator| {
            // SAFETY: by the crate's contract, the memory is the call's until the group ends.
            let started = unsafe { queue(communicator.raw(), work, stream) };
            // This thread advances the first communicator, whose calls may depend on the others'.
            if !Arc::ptr_eq(&comm, &first) {
                communicator.raw().wake_progress_thread();
            }
            started
        });
        (comm, started)
    };
    let mut started: Vec<_> = calls.into_iter().map(start).collect();
    started.sort_by_key(|(comm, _)| !Arc::ptr_eq(comm, &first));
    let mut outcome = Ok(());
    for (comm, call) in started {
        let ended = call.and_then(|call| call.wait(None)).map_err(|error| comm.tell(error));
        outcome = outcome.and(ended.map(drop));
    }
    outcome
}

/// Drops a group's calls. Its collectives still use up their numbers.
pub fn refuse_together(calls: Vec<Deferred>) {
    let collectives = calls.iter().filter(|call| !matches!(call.work, Work::Message(_)));
    collectives.flat_map(|call| call.comm.gpu()).for_each(DeviceDriver::refuse);
}
