//! NCCL's kind of call, whose pointers say whether it is on the host or a GPU, and groups of such calls.
//!
//! A call on host memory ends before its group does. A call on GPU memory is only queued on its stream.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use ignis_memory::cuda::{self, Device, Stream};
use smallvec::SmallVec;

use super::{Communicator, Pending, Region, Regions, Work};
use crate::Result;
use crate::gpu::{DeviceCall, DeviceExecutor};

/// One call of a group, which may span communicators.
pub struct GroupCall {
    pub communicator: Arc<Communicator>,
    pub work: Work,
    /// A `CUstream`, which only a call on GPU memory uses.
    pub stream: *mut c_void,
}

impl Work {
    fn regions(&self) -> impl Iterator<Item = Region> {
        let (sides, messages) = match self {
            Self::Collective(call) | Self::ScaledByDevice(call, _) => match call.regions {
                Regions::InPlace(buffer) => ([buffer, Region::EMPTY], &[][..]),
                Regions::Apart(input, output) => ([input, output], &[][..]),
            },
            Self::Messages(messages) => ([Region::EMPTY; 2], &messages[..]),
            Self::Refused(_) => ([Region::EMPTY; 2], &[][..]),
        };
        sides.into_iter().chain(messages.iter().map(|message| message.region))
    }

    /// The GPU that holds the call's memory, if one does.
    fn device(&self) -> Option<Device> {
        let factor = if let Self::ScaledByDevice(_, factor) = self { Some(*factor) } else { None };
        let mut addresses = self.regions().map(Region::address).chain(factor).filter(|&address| address != 0);
        addresses.find_map(cuda::locate).map(|found| found.device)
    }
}

impl Communicator {
    /// Runs a call as a group of one would, in fewer steps if it and the calls before it are on the host.
    ///
    /// # Safety
    /// The call meets the conditions of [`run_group`].
    pub unsafe fn run_alone(self: &Arc<Self>, work: Work, stream: *mut c_void) -> Result<()> {
        let follows_gpu =
            self.prefers_gpu.load(Relaxed) || self.gpu.as_ref().is_some_and(|gpu| !gpu.is_idle());
        // SAFETY: the caller leaves host memory to the call until this returns, and each host arm waits for
        // the call. It keeps GPU memory until the stream has passed the call.
        unsafe {
            match work {
                work if follows_gpu || work.device().is_some() => {
                    run_group(vec![GroupCall { communicator: Arc::clone(self), work, stream }])
                }
                Work::Collective(call) => self.run(&call, None),
                work => self.wait_for(self.queue(work)),
            }
        }
    }

    fn wait_for(&self, queued: Result<Pending>) -> Result<()> {
        queued.and_then(|pending| pending.wait(None)).map(drop).map_err(|error| self.report(error))
    }
}

/// Drops a group's calls. Its collectives still use up their numbers.
pub fn refuse_group(calls: Vec<GroupCall>) {
    calls.iter().for_each(|call| call.communicator.discard(&call.work));
}

/// Runs calls together, and returns the first error once all have ended or been queued on a GPU.
///
/// # Safety
/// Each call's stream is live. Its host memory is valid and left to it until this returns, and its GPU
/// memory stays allocated until the stream has passed it.
pub unsafe fn run_group(calls: Vec<GroupCall>) -> Result<()> {
    let (on_gpus, on_host) = if cuda::available() { sort_by_memory(calls) } else { (Vec::new(), calls) };
    // SAFETY: the caller keeps the streams alive, and the GPU memory until they have passed the calls.
    let queued = if on_gpus.is_empty() { Ok(()) } else { unsafe { queue_on_gpus(on_gpus) } };
    on_host.iter().for_each(|call| call.communicator.drain_gpu());

    // This thread advances the first communicator, whose calls may depend on the others'.
    let first = on_host.first().map(|call| Arc::as_ptr(&call.communicator));
    let is_other = |communicator: &Arc<Communicator>| Some(Arc::as_ptr(communicator)) != first;
    let mut started = SmallVec::<[_; 4]>::new();
    for GroupCall { communicator, work, .. } in on_host {
        // SAFETY: the caller leaves the memory to the call until this returns, and every call is waited for.
        let pending = unsafe { communicator.queue(work) };
        if is_other(&communicator) {
            communicator.start_progress();
        }
        started.push((communicator, pending));
    }
    started.sort_by_key(|(communicator, _)| is_other(communicator));
    let outcomes = started.into_iter().map(|(communicator, pending)| communicator.wait_for(pending));
    outcomes.fold(queued, Result::and)
}

/// Separates the calls on GPUs, each with its rank's GPU, from those on the host.
fn sort_by_memory(calls: Vec<GroupCall>) -> (Vec<(GroupCall, Device)>, Vec<GroupCall>) {
    let holders: Vec<Option<Device>> = calls.iter().map(|call| call.work.device()).collect();
    let is_empty = |call: &GroupCall| call.work.regions().all(Region::is_empty);
    // An empty call may have null pointers, so it goes where its communicator's other calls go.
    for (call, holder) in calls.iter().zip(&holders).filter(|(call, _)| !is_empty(call)) {
        call.communicator.prefers_gpu.store(holder.is_some(), Relaxed);
    }
    let (mut on_gpus, mut on_host) = (Vec::new(), Vec::new());
    for (call, holder) in calls.into_iter().zip(holders) {
        let is_on_gpu = holder.is_some() || is_empty(&call) && call.communicator.prefers_gpu.load(Relaxed);
        match call.communicator.gpu.as_ref().and_then(|gpu| gpu.device()).or(holder) {
            Some(device) if is_on_gpu => on_gpus.push((call, device)),
            _ => on_host.push(call),
        }
    }
    (on_gpus, on_host)
}

/// A communicator's collectives keep their order. Its sends and receives follow them, as one call.
///
/// # Safety
/// Each call's stream is live, and its memory stays allocated until the stream has passed it.
unsafe fn queue_on_gpus(calls: Vec<(GroupCall, Device)>) -> Result<()> {
    let (mut outcome, mut merged) = (Ok(()), Vec::<(Arc<Communicator>, Work, Vec<Stream>)>::new());
    for (GroupCall { communicator, work, stream }, device) in calls {
        // SAFETY: the caller keeps the stream alive, and null is the default stream.
        let borrow = |stream| unsafe { Stream::from_raw(device, stream) };
        let usable = match &work {
            Work::Refused(error) => Err(error.clone()),
            _ => borrow(stream).map_err(Into::into),
        };
        let stream = match usable {
            Ok(stream) => stream,
            Err(error) => {
                if work.is_collective() {
                    // A refusal puts nothing on its stream, so any will do.
                    merged.push((communicator, Work::Refused(error.clone()), vec![borrow(ptr::null_mut())?]));
                }
                outcome = outcome.and(Err(error));
                continue;
            }
        };
        let earlier = merged.iter_mut().find(|it| Arc::ptr_eq(&it.0, &communicator) && !it.1.is_collective());
        match (earlier, work) {
            (Some((_, Work::Messages(all), streams)), Work::Messages(more)) => {
                all.extend(more);
                if streams.iter().all(|known| known.as_raw() != stream.as_raw()) {
                    streams.push(stream);
                }
            }
            (_, work) => merged.push((communicator, work, vec![stream])),
        }
    }
    merged.sort_by_key(|(_, work, _)| !work.is_collective());
    let calls = merged.iter().map(|(communicator, work, streams)| {
        let (executor, streams) = (communicator.gpu()?, streams.iter().collect());
        Ok(DeviceCall { executor, work: work.clone(), streams })
    });
    // SAFETY: the caller keeps each call's memory allocated until its stream has passed it.
    let queued = unsafe { DeviceExecutor::queue_together(calls.collect::<Result<_>>()?) };
    outcome.and(queued).map_err(|error| merged.iter().fold(error, |error, call| call.0.report(error)))
}
