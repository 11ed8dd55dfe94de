//! Calls whose pointers are in GPU memory. They are queued on their streams, and return at once.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use ignis::Result;
use ignis::cuda::{self, Device, Stream};
use ignis::raw::{DeviceCall, DeviceDriver, DeviceWork, Region, Regions};

use crate::abi::natural;
use crate::comm::Comm;
use crate::dispatch::{Deferred, Work};
use crate::status::misuse;

/// The calling thread's GPU. A new communicator takes it, as NCCL's does.
pub fn current() -> Option<Device> {
    Device::current().ok().flatten()
}

/// The GPU of one of `ncclCommInitAll`'s ranks. With no list, ranks beyond the last GPU have none.
pub unsafe fn listed(list: *const c_int, rank: usize) -> Result<Option<Device>> {
    if list.is_null() || !cuda::available() {
        return Ok(Device::new(rank).ok());
    }
    // SAFETY: by the crate's contract, the list has an entry for each rank.
    Ok(Some(Device::new(natural("device", unsafe { *list.add(rank) })?)?))
}

pub fn ordinal(comm: &Comm) -> Result<c_int> {
    let device = comm.gpu()?.device().ok_or_else(|| misuse("the communicator has no GPU"))?;
    Ok(device.ordinal() as c_int)
}

fn regions(work: &Work) -> [Region; 2] {
    match work {
        Work::Collective(call) | Work::ScaledByGpu(call, _) => match call.regions {
            Regions::InPlace(buffer) => [buffer, Region::EMPTY],
            Regions::Apart(input, output) => [input, output],
        },
        Work::Message(message) => [message.region, Region::EMPTY],
        Work::Refused(_) => [Region::EMPTY; 2],
    }
}

/// The GPU that holds a call's memory, if one does.
fn holder(work: &Work) -> Option<Device> {
    let factor = if let Work::ScaledByGpu(_, factor) = work { Some(*factor) } else { None };
    let mut addresses = regions(work).map(Region::address).into_iter().chain(factor);
    addresses.find_map(ignis::raw::locate).map(|found| found.device)
}

fn is_empty(work: &Work) -> bool {
    regions(work).iter().all(|region| region.is_empty())
}

/// Whether a call has nothing to do with a GPU, and follows no call that had.
pub fn is_plainly_on_host(comm: &Comm, work: &Work) -> bool {
    !comm.last_call_on_gpu.load(Relaxed)
        && comm.gpu().is_ok_and(DeviceDriver::is_idle)
        && holder(work).is_none()
}

/// Queues the calls that are on a GPU. Returns the others, once their communicators are free to run them.
pub unsafe fn queue_those_on_gpus(calls: Vec<Deferred>) -> (Result<()>, Vec<Deferred>) {
    let holders: Vec<Option<Device>> = calls.iter().map(|call| holder(&call.work)).collect();
    // An empty call may have null pointers, so it goes where its communicator's other calls go.
    for (call, holder) in calls.iter().zip(&holders).filter(|(call, _)| !is_empty(&call.work)) {
        call.comm.last_call_on_gpu.store(holder.is_some(), Relaxed);
    }
    let (mut on_gpus, mut on_host) = (Vec::new(), Vec::new());
    for (call, holder) in calls.into_iter().zip(holders) {
        let follows = is_empty(&call.work) && call.comm.last_call_on_gpu.load(Relaxed);
        let own = || call.comm.gpu().ok()?.device();
        match holder.map(|holder| own().unwrap_or(holder)).or_else(|| follows.then(own).flatten()) {
            Some(device) => on_gpus.push((call, device)),
            None => on_host.push(call),
        }
    }
    // SAFETY: the crate's contract.
    let outcome = if on_gpus.is_empty() { Ok(()) } else { unsafe { queue(on_gpus) } };
    on_host.iter().for_each(|call| call.comm.drain_gpu());
    (outcome, on_host)
}

struct Planned {
    comm: Arc<Comm>,
    work: DeviceWork,
    streams: Vec<Stream>,
}

impl Planned {
    fn call(&self) -> Result<DeviceCall<'_>> {
        Ok(DeviceCall {
            driver: self.comm.gpu()?,
            work: self.work.clone(),
            streams: self.streams.iter().collect(),
        })
    }
}

/// A communicator's collectives keep their order. Its sends and receives follow them, as one call.
unsafe fn queue(calls: Vec<(Deferred, Device)>) -> Result<()> {
    let (mut collectives, mut messages) = (Vec::new(), Vec::<Planned>::new());
    let mut outcome = Ok(());
    for (Deferred { comm, work, stream }, device) in calls {
        let is_message = matches!(work, Work::Message(_));
        let work = match work {
            Work::Collective(call) => Ok(DeviceWork::Collective(call)),
            Work::ScaledByGpu(call, factor) => Ok(DeviceWork::ScaledByDevice(call, factor)),
            Work::Message(message) => Ok(DeviceWork::Messages(vec![message])),
            Work::Refused(error) => Err(error),
        };
        // SAFETY: by the crate's contract, the stream is live.
        let (work, stream) =
            match work.and_then(|work| Ok((work, unsafe { Stream::from_raw(device, stream)? }))) {
                Ok(both) => both,
                Err(error) => {
                    outcome = outcome.and(Err(error));
                    if is_message {
                        continue;
                    }
                    // SAFETY: null is the default stream. A refusal puts nothing on it.
                    (DeviceWork::Refused, unsafe { Stream::from_raw(device, std::ptr::null_mut())? })
                }
            };
        match (messages.iter_mut().find(|earlier| Arc::ptr_eq(&earlier.comm, &comm)), work) {
            (Some(Planned { work: DeviceWork::Messages(all), streams, .. }), DeviceWork::Messages(more)) => {
                all.extend(more);
                if streams.iter().all(|known| known.as_raw() != stream.as_raw()) {
                    streams.push(stream);
                }
            }
            (_, work) if is_message => messages.push(Planned { comm, work, streams: vec![stream] }),
            (_, work) => collectives.push(Planned { comm, work, streams: vec![stream] }),
        }
    }
    collectives.append(&mut messages);
    let calls = collectives.iter().map(Planned::call).collect::<Result<_>>()?;
    // SAFETY: by the crate's contract, the memory is the call's until its stream has passed it.
    let queued = unsafe { DeviceDriver::queue_together(calls) };
    outcome
        .and(queued)
        .map_err(|error| collectives.iter().fold(error, |error, planned| planned.comm.tell(error)))
}
