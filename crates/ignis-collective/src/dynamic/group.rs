//! NCCL's kind of call, whose pointers say whether it is on the host or a GPU, and groups of such calls.
//!
//! A call on host memory ends before its group does. A call on GPU memory is only queued on its stream.
//! A call on pinned host memory is a call on the host that first waits for its stream, unless that is being captured.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use ignis_memory::cuda::{self, Device, Located, Stream};
use smallvec::SmallVec;

use super::{Call, Communicator, Pending, Region, Regions, Work};
use crate::gpu::{DeviceCall, DeviceExecutor, await_stream};
use crate::{ErrorKind, Result};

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

    /// Where the driver has some of the call's memory, if it has any. GPU memory goes before pinned memory.
    fn place(&self) -> Option<Located> {
        let factor = if let Self::ScaledByDevice(_, factor) = self { Some(*factor) } else { None };
        let addresses = self.regions().map(Region::address).chain(factor).filter(|&address| address != 0);
        let mut places = addresses.filter_map(cuda::describe);
        let first = places.next()?;
        Some(if first.pinned { places.find(|place| !place.pinned).unwrap_or(first) } else { first })
    }
}

impl GroupCall {
    /// The stream of a call on pinned memory, whose pointers do not say which GPU that is on.
    ///
    /// # Safety
    /// The call's stream is live.
    unsafe fn stream_near(&self, pinned: Located) -> Result<Stream> {
        let own = self.communicator.gpu.as_ref().and_then(|gpu| gpu.device());
        // SAFETY: the caller keeps the stream alive, and null is the default stream.
        let borrow = |device| unsafe { Stream::from_raw(device, self.stream) };
        let found = own.into_iter().chain(Device::current()?).find_map(|device| borrow(device).ok());
        Ok(found.map_or_else(|| borrow(pinned.device), Ok)?)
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
                work if follows_gpu || work.place().is_some() => {
                    run_group(vec![GroupCall { communicator: Arc::clone(self), work, stream }])
                }
                Work::Collective(call) => self.run_on_host(&call),
                Work::Messages(messages) => {
                    self.run_messages(&messages, None, &mut |_, _| ()).map_err(|error| self.report(error))
                }
                work => {
                    self.count_on_host(true);
                    self.wait_for(self.queue(work))
                }
            }
        }
    }

    /// As `run_alone`, for a process that [does not use CUDA](cuda::is_unused).
    ///
    /// # Safety
    /// As for [`run`](Self::run).
    #[inline]
    pub unsafe fn run_on_host(&self, call: &Call) -> Result<()> {
        let count = |holds_engine| self.gpu.iter().for_each(|gpu| gpu.count_host_collective(holds_engine));
        // SAFETY: the caller leaves the memory to the call until this returns.
        unsafe { self.executor().run_counted(call, None, count) }.map_err(|error| self.report(error))
    }

    #[inline]
    fn count_on_host(&self, is_collective: bool) {
        if let Some(gpu) = self.gpu.as_ref().filter(|_| is_collective) {
            gpu.count_collective();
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
    let Sorted { on_gpus, on_host, awaited } = match cuda::available() {
        // SAFETY: the caller keeps the streams alive until this returns.
        true => unsafe { sort_by_memory(calls) },
        false => Sorted { on_host: calls, ..Sorted::default() },
    };
    // SAFETY: the caller keeps the streams alive, and the GPU memory until they have passed the calls.
    let queued = if on_gpus.is_empty() { Ok(()) } else { unsafe { queue_on_gpus(on_gpus) } };
    if queued.as_ref().is_err_and(|error| error.kind() == ErrorKind::InvalidArgument) {
        refuse_group(on_host);
        return queued;
    }
    on_host.iter().for_each(|call| call.communicator.drain_gpu());
    for (communicator, stream) in awaited {
        // This fails the communicator if it must, and so the calls below.
        await_stream(communicator.executor(), &stream);
    }

    // This thread advances the first communicator, whose calls may depend on the others'.
    let first = on_host.first().map(|call| Arc::as_ptr(&call.communicator));
    let is_other = |communicator: &Arc<Communicator>| Some(Arc::as_ptr(communicator)) != first;
    let mut started = SmallVec::<[_; 4]>::new();
    for GroupCall { communicator, work, .. } in on_host {
        communicator.count_on_host(work.is_collective());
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

#[derive(Default)]
struct Sorted {
    /// Each call has its rank's GPU.
    on_gpus: Vec<(GroupCall, Device)>,
    on_host: Vec<GroupCall>,
    /// The streams of the calls on pinned memory.
    awaited: Vec<(Arc<Communicator>, Stream)>,
}

/// # Safety
/// Each call's stream is live for as long as the result.
unsafe fn sort_by_memory(calls: Vec<GroupCall>) -> Sorted {
    let mut awaited = Vec::new();
    let holder_of = |call: &GroupCall| {
        let place = call.work.place()?;
        if !place.pinned {
            return Some(place.device);
        }
        // SAFETY: the caller keeps the stream alive.
        match unsafe { call.stream_near(place) } {
            Ok(stream) if matches!(stream.capture(), Ok(None)) => {
                awaited.push((Arc::clone(&call.communicator), stream));
                None
            }
            // The GPU side runs the call, or refuses it and says why.
            stream => Some(stream.map_or(place.device, |stream| stream.device())),
        }
    };
    let holders: Vec<Option<Device>> = calls.iter().map(holder_of).collect();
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
    Sorted { on_gpus, on_host, awaited }
}

/// A communicator's collectives keep their order. Its sends and receives follow them, as one call.
///
/// # Safety
/// Each call's stream is live, and its memory stays allocated until the stream has passed it.
unsafe fn queue_on_gpus(calls: Vec<(GroupCall, Device)>) -> Result<()> {
    let borrow = |(call, device): &(GroupCall, Device)| match &call.work {
        Work::Refused(error) => Err(error.clone()),
        // SAFETY: the caller keeps the stream alive, and null is the default stream.
        _ => Ok(unsafe { Stream::from_raw(*device, call.stream) }?),
    };
    let streams = match calls.iter().map(borrow).collect::<Result<Vec<_>>>() {
        Ok(streams) => streams,
        Err(error) => {
            refuse_group(calls.into_iter().map(|it| it.0).collect());
            return Err(error);
        }
    };
    let (mut merged, mut messages) = (Vec::new(), Vec::<(Arc<Communicator>, Work, Vec<Stream>)>::new());
    for ((GroupCall { communicator, work, .. }, _), stream) in calls.into_iter().zip(streams) {
        match (messages.iter_mut().find(|it| Arc::ptr_eq(&it.0, &communicator)), work) {
            (Some((_, Work::Messages(all), streams)), Work::Messages(more)) => {
                all.extend(more);
                if streams.iter().all(|known| known.as_raw() != stream.as_raw()) {
                    streams.push(stream);
                }
            }
            (_, work) if work.is_collective() => merged.push((communicator, work, vec![stream])),
            (_, work) => messages.push((communicator, work, vec![stream])),
        }
    }
    merged.extend(messages);
    let calls = merged.iter().map(|(communicator, work, streams)| {
        let (executor, streams) = (communicator.gpu()?, streams.iter().collect());
        Ok(DeviceCall { executor, work: work.clone(), streams })
    });
    // SAFETY: the caller keeps each call's memory allocated until its stream has passed it.
    let queued = unsafe { DeviceExecutor::queue_together(calls.collect::<Result<_>>()?) };
    queued.map_err(|error| merged.iter().fold(error, |error, call| call.0.report(error)))
}
