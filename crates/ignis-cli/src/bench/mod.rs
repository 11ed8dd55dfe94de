//! `ignis bench`: times collectives or transfers between real processes, and checks every result.

mod gpu;
mod measure;
mod memory;
mod operation;
mod options;
mod pattern;
mod report;
mod sizes;
mod transfer;

use ignis::raw::Launch;
use ignis::{Communicator, DataType, LinkKind, Op};

use self::gpu::{Gpu, Processor};
use self::measure::{Bench, Case};
pub use self::options::Options;
use self::options::Other;
use self::pattern::Pattern;
use self::report::Report;
use crate::{Invocation, Result, run};

pub fn main(options: &Options, invocation: &Invocation) -> Result<i32> {
    if let Some(Other::Transfer(options)) = &options.other {
        return transfer::main(options, invocation);
    }
    options.check()?;
    if !options.as_rank {
        options.warn_of_unused();
    }
    let mut builder = Communicator::builder();
    if let Some(transport) = options.transport {
        builder = builder.transport(transport);
    }
    if let Some(algorithm) = &options.algorithm {
        builder = builder.algorithm(algorithm);
    }
    let launch = if options.ranks.is_none() || options.as_rank { Launch::detect()? } else { None };
    let Some(launch) = launch else {
        let ranks = options.ranks.unwrap_or(2);
        options.check_root(ranks)?;
        builder.dynamic().check()?;
        if options.device == Processor::Cuda {
            ignis::cuda::Device::all()?;
        }
        let command = invocation.with_option("--as-rank")?;
        return run::main(&run::Options { ranks, keep_going: false, no_prefix: true, command });
    };
    options.check_root(launch.size)?;
    // Other launchers place their ranks themselves.
    let processors = ignis_os::process::allowed_processors();
    // A rank with a GPU has a proxy thread, which needs a processor too.
    let binds = !options.no_bind && options.device == Processor::Cpu;
    if options.as_rank && binds && processors.len() >= launch.size {
        let _ = ignis_os::job::bind_to_processor(processors[launch.rank]);
    }
    let outcome = builder.from_env().map_err(Into::into).and_then(|comm| as_rank(comm, options));
    outcome.map_err(|error| {
        if error.is::<std::io::Error>() { error } else { format!("rank {}: {error}", launch.rank).into() }
    })
}

fn as_rank(comm: Communicator, options: &Options) -> Result<i32> {
    let mut bench = Bench::new(comm, options)?;
    let gpu = bench.gpu.as_ref().map(Gpu::describe).transpose()?;
    let mut report = Report::begin(&bench.comm, gpu, options)?;
    for operation in options.operations() {
        let compression = options.compression(operation);
        let is_lossy = compression.is_some() && spans_domains(&bench.comm);
        for (data_type, op) in options.types_and_ops(operation) {
            let pattern = Pattern::new(data_type, op.unwrap_or(Op::Sum), bench.comm.size(), is_lossy);
            for count in counts(options, operation.blocks(bench.comm.size()), data_type) {
                let case = Case { operation, data_type, op, compression, count };
                report.add(&case, bench.measure(&case, &pattern)?)?;
            }
        }
    }
    let status = report.end(options.json && bench.comm.rank() == 0)?;
    if let Some(gpu) = bench.gpu {
        gpu.comm.close()?;
    }
    bench.comm.close()?;
    Ok(status)
}

/// Whether some ranks do not share memory. Only then does compression apply.
fn spans_domains(comm: &Communicator) -> bool {
    (0..comm.size()).filter_map(|peer| comm.link_kind(peer)).any(|kind| kind != LinkKind::SharedMemory)
}

/// The elements in one block, for each size. A size too small for the blocks is rounded up.
fn counts(options: &Options, blocks: usize, data_type: DataType) -> Vec<usize> {
    let count = |bytes: usize| {
        bytes.checked_div(blocks * data_type.size()).map_or(0, |count| count.max(bytes.min(1)))
    };
    let mut counts: Vec<usize> = options.sizes.all().map(count).collect();
    counts.dedup();
    counts
}
