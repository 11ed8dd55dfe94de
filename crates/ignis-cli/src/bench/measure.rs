//! The timing loop.
//!
//! A round rewrites the inputs, meets at a barrier, times a batch of calls, and checks them. Each call
//! of a batch has buffers of its own, so none goes unchecked.

use std::time::Instant;

use ignis::dynamic::{Call, Message, Region, Regions, Route, Work};
use ignis::{Communicator, Compression, DataType, Op};

use super::Options;
use super::gpu::{Gpu, Processor};
use super::memory::{Memory, allocate};
use super::operation::Operation;
use super::pattern::Pattern;
use crate::Result;

/// Calls that are too short to time one by one run in batches that fill this much.
const BATCH_BYTES: usize = 64 << 10;
const LONGEST_BATCH: usize = 32;
const WARM_UP_ROUNDS: usize = 2;
const CACHE_LINE: usize = 64;

pub struct Case {
    pub operation: Operation,
    pub data_type: DataType,
    pub op: Option<Op>,
    pub compression: Option<Compression>,
    /// Elements in one block.
    pub count: usize,
}

pub struct Measurement {
    /// For one call: the median over rounds of the slowest rank's time.
    pub microseconds: f64,
    /// The calls that were timed together.
    pub batch: usize,
    /// Wrong elements, over all ranks and calls.
    pub errors: u64,
}

pub struct Bench<'a> {
    pub comm: Communicator,
    pub gpu: Option<Gpu>,
    options: &'a Options,
    /// The inputs, then the outputs.
    memory: Memory,
    /// Shifts the pattern, so that no call passes on an earlier one's result.
    calls_made: usize,
}

impl Case {
    pub fn bytes(&self, ranks: usize) -> usize {
        self.count * self.data_type.size() * self.operation.blocks(ranks)
    }
}

impl<'a> Bench<'a> {
    pub fn new(mut comm: Communicator, options: &'a Options) -> Result<Self> {
        let side = options.sizes.last().max(BATCH_BYTES).max(8 * comm.size()).next_multiple_of(CACHE_LINE);
        let memory = allocate(options.memory, 2 * side)?;
        let gpu = if options.device == Processor::Cuda { Some(Gpu::new(&mut comm, 2 * side)?) } else { None };
        Ok(Self { memory, gpu, comm, options, calls_made: 0 })
    }

    pub fn measure(&mut self, case: &Case, pattern: &Pattern) -> Result<Measurement> {
        let (rank, ranks) = (self.comm.rank(), self.comm.size());
        let part = case.operation.part(rank, ranks, self.options.root);
        let block = case.count * case.data_type.size();
        let stride = case.bytes(ranks).next_multiple_of(CACHE_LINE).max(CACHE_LINE);
        let batch = if self.options.no_batch { 1 } else { (BATCH_BYTES / stride).clamp(1, LONGEST_BATCH) };
        let rounds =
            self.options.rounds.map_or(((256 << 20) / stride).clamp(5, 41), |rounds| rounds as usize);
        let (input_at, output_at) = match self.options.in_place && case.operation != Operation::SendReceive {
            true => (part.in_place[0] * block, part.in_place[1] * block),
            false => (0, self.memory.len() / 2),
        };
        let input =
            |call: usize| input_at + call * stride..input_at + call * stride + part.input_blocks * block;
        let output =
            |call: usize| output_at + call * stride..output_at + call * stride + part.output.len() * block;

        let (mut times, mut errors) = (Vec::new(), [0]);
        for _ in 0..WARM_UP_ROUNDS + rounds {
            let (memory, first) = (&mut self.memory[..], self.calls_made);
            (0..batch).for_each(|call| pattern.fill(&mut memory[input(call)], rank, first + call));
            if let Some(gpu) = &mut self.gpu {
                gpu.upload(memory, input(0).start..input(batch - 1).end)?;
            }
            let start = self.gpu.as_ref().map_or(memory.as_mut_ptr(), Gpu::start);
            let region =
                |range: std::ops::Range<usize>| Region::new(start.wrapping_add(range.start), range.len());
            self.comm.barrier()?;
            let begun = Instant::now();
            for call in 0..batch {
                // SAFETY: both ranges lie in the host's or the GPU's buffer, which nothing else uses meanwhile.
                unsafe { self.call(case, region(input(call)), region(output(call)))? };
            }
            let ended = self.gpu.as_ref().map_or_else(|| Ok(Instant::now()), Gpu::wait)?;
            times.push((ended - begun).as_secs_f64() * 1e6 / batch as f64);
            // Where ranks share a processor, checking now would slow those that are still being timed.
            self.comm.barrier()?;
            if let Some(gpu) = &self.gpu {
                gpu.download(&mut self.memory, output(0).start..output(batch - 1).end)?;
            }
            for call in 0..batch {
                let blocks = self.memory[output(call)].chunks(block.max(1));
                for (found, origin) in blocks.zip(&part.output) {
                    errors[0] += pattern.errors(found, origin.rank, first + call + origin.block * case.count);
                }
            }
            self.calls_made += batch;
        }

        let times = &mut times[WARM_UP_ROUNDS..];
        self.comm.all_reduce(&mut *times, Op::Max)?;
        times.sort_by(f64::total_cmp);
        // A broken sum must not hide the errors that it made.
        let own = errors[0];
        self.comm.all_reduce(&mut errors, Op::Sum)?;
        Ok(Measurement { microseconds: times[rounds / 2], batch, errors: errors[0].max(own) })
    }

    /// # Safety
    /// The regions lie in the GPU's buffer if there is one, and else in `memory`, which nothing else is using.
    unsafe fn call(&self, case: &Case, input: Region, output: Region) -> ignis::Result<()> {
        let (comm, data_type, root) = (self.comm.dynamic(), case.data_type, self.options.root);
        let work = if let Operation::Collective(collective) = case.operation {
            let call = Call::new(collective, data_type, Regions::Apart(input, output));
            Work::Collective(Call {
                op: case.op.unwrap_or(Op::Sum),
                root,
                compression: case.compression,
                ..call
            })
        } else {
            let (rank, ranks) = (self.comm.rank(), self.comm.size());
            let (to, from) =
                (Route::To((rank + 1) % ranks), Route::From(((rank + ranks - 1) % ranks).into()));
            let message = |route, region| Message::new(route, 0, data_type, region);
            Work::Messages(vec![message(to, input), message(from, output)].into())
        };
        // SAFETY: the regions lie in the buffer that the call is for, and each host arm waits until it ends.
        unsafe {
            match (&self.gpu, work) {
                (Some(gpu), work) => gpu.queue(work),
                (None, Work::Collective(ref call)) => comm.run(call, None),
                (None, work) => comm.queue(work)?.wait(None).map(drop),
            }
        }
    }
}
