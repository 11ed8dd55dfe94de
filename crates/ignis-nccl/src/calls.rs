//! Turns the arguments of collectives, sends and receives into calls.

use std::ffi::c_int;
use std::sync::Arc;

use ignis::raw::{Call, Collective, Message, Region, Regions, Route};
use ignis::{DataType, Op, Result, Source};

use crate::abi::{self, Stream};
use crate::comm::{Comm, Handle};
use crate::dispatch::{self, Work};
use crate::status::invalid;
use crate::{group, operators};

/// What NCCL's collectives take, beside the communicator and the stream.
#[derive(Clone, Copy)]
pub struct Arguments {
    pub input: *const u8,
    pub output: *mut u8,
    /// Elements in one rank's block.
    pub count: usize,
    pub data_type: c_int,
    pub op: c_int,
    pub root: c_int,
}

#[inline(always)]
pub unsafe fn collective(
    which: Collective,
    arguments: Arguments,
    comm: Handle,
    stream: Stream,
) -> Result<()> {
    // SAFETY: the crate's contract.
    unsafe {
        let comm = comm.get().inspect_err(group::spoil)?;
        let communicator = comm.ready().inspect_err(group::spoil)?;
        // Passing a call from one form to the next would take a good part of a small one's time.
        if dispatch::is_immediate()
            && let Some(op) = operators::built_in(arguments.op)
            && let Ok(call) = &describe(which, arguments, op, communicator.size())
        {
            return communicator.raw().run(call, None).map_err(|error| comm.tell(error));
        }
        submit(which, arguments, &comm, stream)
    }
}

#[inline(never)]
unsafe fn submit(which: Collective, arguments: Arguments, comm: &Arc<Comm>, stream: Stream) -> Result<()> {
    let call = describe(which, arguments, Op::Sum, comm.communicator()?.size());
    // SAFETY: the crate's contract.
    unsafe {
        let work = call.and_then(|call| comm.operators.apply(arguments.op, call));
        dispatch::submit(comm, work.unwrap_or_else(Work::Refused), stream)
    }
}

#[inline(always)]
fn describe(which: Collective, arguments: Arguments, op: Op, size: usize) -> Result<Call> {
    let Arguments { input, output, count, .. } = arguments;
    let data_type = abi::data_type(arguments.data_type, which.reduces())?;
    let (input_blocks, output_blocks) = match which {
        Collective::AllGather | Collective::Gather => (1, size),
        Collective::ReduceScatter | Collective::Scatter => (size, 1),
        Collective::AllToAll => (size, size),
        _ => (1, 1),
    };
    let regions = Regions::Apart(
        region(input, count, input_blocks, data_type)?,
        region(output, count, output_blocks, data_type)?,
    );
    Ok(Call { op, root: abi::natural("root", arguments.root)?, ..Call::new(which, data_type, regions) })
}

#[inline(always)]
fn region(start: *const u8, count: usize, blocks: usize, data_type: DataType) -> Result<Region> {
    match count.checked_mul(blocks * data_type.size()) {
        Some(bytes) => Ok(Region::new(start, bytes)),
        None => {
            Err(invalid(format!("a count of {count} {data_type} elements is more than any buffer holds")))
        }
    }
}

pub fn to(peer: c_int) -> Result<Route> {
    abi::natural("peer", peer).map(Route::To)
}

pub fn from(peer: c_int) -> Result<Route> {
    abi::natural("peer", peer).map(|peer| Route::From(Source::Rank(peer)))
}

pub unsafe fn message(
    route: Result<Route>,
    buffer: *const u8,
    count: usize,
    data_type: c_int,
    comm: Handle,
    stream: Stream,
) -> Result<()> {
    let describe = || {
        // SAFETY: the crate's contract.
        let comm = unsafe { comm.get()? };
        comm.ready()?;
        let data_type = abi::data_type(data_type, false)?;
        let region = region(buffer, count, 1, data_type)?;
        Ok((comm, Message { route: route?, tag: 0, data_type, region, timeout: None }))
    };
    let (comm, message) = describe().inspect_err(group::spoil)?;
    // SAFETY: the crate's contract.
    unsafe { dispatch::submit(&comm, Work::Message(message), stream) }
}
