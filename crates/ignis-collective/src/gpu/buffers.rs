//! Makes sure that a call's buffers can be used: that a GPU reaches them, and that their stream has written them.

#![forbid(unsafe_code)]

use std::time::Duration;

use ignis_memory::cuda::{self, Device, Event, Stream};
use ignis_reduce::DataType;

use super::plan::DeviceMessage;
use super::proxy::{back_off, stuck_stream};
use crate::Result;
use crate::base::clock::RunningClock;
use crate::model::call::{Region, invalid};
use crate::model::message::{Fit, Message, Route};
use crate::runtime::Executor;

pub(super) fn check_message(message: &Message, size: usize, device: Device) -> Result<DeviceMessage> {
    let Message { route, element, region, .. } = *message;
    message.check(size)?;
    if message.fit != Fit::Exact {
        return Err(invalid(
            "a receive into GPU memory must have its message's length; send the length first",
        ));
    }
    let (sends, bytes) = (matches!(route, Route::To(_)), region.bytes);
    let address = check_memory("buffer", region, !sends, element.carrier(), device)?.address();
    let peer = message.peer().ok_or_else(|| invalid("a receive into GPU memory must name its source"))?;
    Ok(DeviceMessage { peer, sends, element, address, bytes, overwrites_send: false })
}

/// A kernel that touched a bad address would ruin the context for the whole process.
/// The result is the region as the GPU addresses it, which for pinned host memory may differ.
pub(super) fn check_memory(
    name: &str,
    region: Region,
    write: bool,
    data_type: DataType,
    device: Device,
) -> Result<Region> {
    let Region { start, bytes } = region;
    if bytes == 0 {
        return Ok(region);
    }
    let fault = match cuda::describe(start as u64) {
        None => "is not in GPU memory, nor pinned; a call on a stream can take no other host memory".into(),
        Some(found)
            if found.device != device
                && !found.managed
                && !found.pinned
                && !device.reaches(start as u64, write) =>
        {
            format!("is on GPU {}, but this rank works on GPU {}", found.device.ordinal(), device.ordinal())
        }
        _ if cuda::describe((start as u64).saturating_add(bytes as u64 - 1)).is_none() => {
            format!("ends before the {bytes} bytes that the call needs")
        }
        _ if !start.addr().is_multiple_of(data_type.size()) => {
            format!("is not aligned for {data_type}, as a GPU needs")
        }
        Some(found) if found.pinned => return Ok(Region::new(device.address_of_pinned(start)? as _, bytes)),
        Some(_) => return Ok(region),
    };
    Err(invalid(format!("the {name} at {start:p} {fault}")))
}

/// Blocks until `stream` has run what is queued on it. If it does not in time, the communicator fails.
pub(crate) fn await_stream(host: &Executor, stream: &Stream) {
    let (rank, limit, mut waited) =
        (host.state.rank, host.timeout().unwrap_or(Duration::MAX), RunningClock::new());
    let mut wait = || {
        let end = Event::new(stream.device())?;
        end.record(stream)?;
        while !end.is_complete()? && host.fault().is_none() {
            back_off(waited.now());
            waited.advance(Duration::from_millis(100));
            if waited.now() >= limit {
                return Err(stuck_stream(rank, limit));
            }
        }
        Ok(())
    };
    if let Err(error) = wait() {
        host.state.fail(error);
    }
}
