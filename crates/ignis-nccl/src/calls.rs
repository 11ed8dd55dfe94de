//! Turns the arguments of collectives, sends and receives into calls, and makes them.

use std::ffi::c_int;
use std::sync::Arc;

use ignis::dynamic::{
    Call, Collective, Communicator, ElementType, GroupCall, Message, Region, Regions, Route, Work,
    is_cuda_unused,
};
use ignis::{Op, Result, Source, cuda};

use crate::abi::{self, CallConfig, Stream};
use crate::handle::Handle;
use crate::status::invalid;
use crate::{group, operators};

/// What NCCL's collectives take, beside the communicator and the stream.
#[derive(Clone, Copy)]
pub struct Arguments {
    pub input: *const u8,
    pub output: *mut u8,
    /// The number of elements in one rank's block.
    pub count: usize,
    pub data_type: c_int,
    pub op: c_int,
    pub root: c_int,
}

/// Whether a call's buffers are in ordinary host memory, without asking the driver about them.
#[inline]
fn is_on_host(stream: Stream) -> bool {
    if stream.is_null() { is_cuda_unused() } else { !cuda::available() }
}

/// # Safety
/// The buffers and the stream are valid for [`submit`], and so is any scalar that the operator points to.
#[inline(always)]
pub unsafe fn collective(which: Collective, given: Arguments, comm: Handle, stream: Stream) -> Result<()> {
    // Passing a call from one form to the next would take a good part of a small one's time.
    if !group::is_open()
        && is_on_host(stream)
        && let Some(comm) = comm.borrow()
        && let Ok(communicator) = comm.ready()
        && let Some(op) = operators::built_in(given.op)
        && let Ok(call) = &describe(which, given, op, communicator.host().size())
    {
        // SAFETY: the buffers are in host memory, which is the call's until this returns.
        return unsafe { communicator.run_on_host(call) };
    }
    // SAFETY: the buffers, the stream and the operator's scalar are valid, as this function requires.
    unsafe { any_collective(which, given, comm, stream) }
}

/// # Safety
/// The arguments are valid for [`collective`], and `config` is null or readable.
pub unsafe fn configured(
    which: Collective,
    given: Arguments,
    comm: Handle,
    stream: Stream,
    config: *const CallConfig,
) -> Result<()> {
    // SAFETY: `config` is null or readable, and the rest is valid for the call, as this function requires.
    unsafe {
        let Err(error) = abi::check_call_config(config) else {
            return collective(which, given, comm, stream);
        };
        let comm = comm.get().inspect_err(group::fail)?;
        submit(comm.ready().inspect_err(group::fail)?, Work::Refused(error), stream)
    }
}

/// # Safety
/// The buffers and the stream are valid for [`submit`], and so is any scalar that the operator points to.
#[inline(never)]
unsafe fn any_collective(
    which: Collective,
    arguments: Arguments,
    comm: Handle,
    stream: Stream,
) -> Result<()> {
    let comm = comm.get().inspect_err(group::fail)?;
    let communicator = comm.ready().inspect_err(group::fail)?;
    let call = describe(which, arguments, Op::Sum, communicator.host().size());
    // SAFETY: the operator's scalar is valid now, and the buffers and the stream as long as `submit` needs.
    unsafe {
        let work = call.and_then(|call| comm.operators.apply(arguments.op, call));
        submit(communicator, work.unwrap_or_else(Work::Refused), stream)
    }
}

#[inline(always)]
fn describe(which: Collective, arguments: Arguments, op: Op, size: usize) -> Result<Call> {
    let Arguments { input, output, count, .. } = arguments;
    let (data_type, blocks) = (abi::data_type(arguments.data_type)?.into(), which.blocks(size));
    let region = |start, blocks| region(start, count, blocks, data_type);
    let regions = Regions::Apart(region(input, blocks[0])?, region(output, blocks[1])?);
    Ok(Call { op, root: abi::natural("root", arguments.root)?, ..Call::new(which, data_type, regions) })
}

#[inline(always)]
fn region(start: *const u8, count: usize, blocks: usize, data_type: ElementType) -> Result<Region> {
    let too_long =
        || invalid(format!("a count of {count} {data_type} elements is more than any buffer holds"));
    Ok(Region::new(start, count.checked_mul(blocks * data_type.size()).ok_or_else(too_long)?))
}

/// A message's first byte, its number of elements, and their `ncclDataType_t`.
type Buffer = (*const u8, usize, c_int);

/// # Safety
/// The buffer and the stream are valid for [`submit`].
#[inline(always)]
pub unsafe fn message(sends: bool, buffer: Buffer, peer: c_int, comm: Handle, stream: Stream) -> Result<()> {
    let is_on_host = is_on_host(stream);
    if is_on_host
        && group::is_open()
        && let Ok((route, element, region)) = describe_message(sends, buffer, peer)
        && group::defer_message(comm, || Message::new(route, 0, element, region))
    {
        return Ok(());
    }
    let message = describe_message(sends, buffer, peer);
    let message = message.map(|(route, element, region)| Message::new(route, 0, element, region));
    // SAFETY: the buffer and the stream stay valid as long as `submit` needs.
    unsafe { any_message(message, is_on_host, comm, stream) }
}

#[inline(always)]
fn describe_message(sends: bool, buffer: Buffer, peer: c_int) -> Result<(Route, ElementType, Region)> {
    let element = abi::data_type(buffer.2)?.into();
    let (region, peer) = (region(buffer.0, buffer.1, 1, element)?, abi::natural("peer", peer)?);
    Ok((if sends { Route::To(peer) } else { Route::From(Source::Rank(peer)) }, element, region))
}

/// # Safety
/// The buffer and the stream are valid for [`submit`].
#[inline(never)]
unsafe fn any_message(
    message: Result<Message>,
    is_on_host: bool,
    comm: Handle,
    stream: Stream,
) -> Result<()> {
    let comm = comm.get().inspect_err(group::fail)?;
    let (communicator, message) =
        comm.ready().and_then(|ready| Ok((ready, message?))).inspect_err(group::fail)?;
    // SAFETY: the buffer and the stream stay valid as long as `submit` needs, and so until a call on the host returns.
    unsafe {
        match is_on_host && !group::is_open() {
            true => {
                communicator.run_message(message, None).map(drop).map_err(|error| communicator.report(error))
            }
            false => submit(communicator, Work::message(message), stream),
        }
    }
}

/// Runs a call, or adds it to this thread's open group.
///
/// # Safety
/// The stream and any host memory stay valid until this returns, or until the open group ends. GPU memory
/// stays allocated until the stream has passed the call.
unsafe fn submit(communicator: &Arc<Communicator>, work: Work, stream: Stream) -> Result<()> {
    if !group::is_open() {
        // SAFETY: the stream and host memory stay valid until this returns, and GPU memory until it is used.
        return unsafe { communicator.run_alone(work, stream) };
    }
    let checked = communicator.check(&work).inspect_err(group::fail);
    group::defer(GroupCall { communicator: Arc::clone(communicator), work, stream });
    checked
}
