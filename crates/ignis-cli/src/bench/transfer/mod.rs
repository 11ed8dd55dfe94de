//! `ignis bench transfer`: times one-sided reads and writes of another process's memory.
//!
//! The owner's region has two halves. The first holds a known pattern and is read, and the second is written.

#![forbid(unsafe_code)]

mod measure;
mod owner;
mod report;

use std::io;

use ignis::memory::SharedMemory;
use ignis::transfer::{Access, Agent, HostMemoryMut, MOST_PIECES};
use ignis::{Communicator, Transport};

use self::measure::{Bench, Case, Direction};
use self::owner::{LocalOwner, parse_ticket};
use self::report::Report;
use super::memory::{Kind, on_heap};
use super::sizes::Sizes;
use crate::{Invocation, Result, size};

#[derive(clap::Args)]
#[group(id = "transfer")]
#[command(
    mut_arg("min_bytes", |it| it.help("The first size: all of a transfer's pieces together [default: 8]")),
    mut_arg("factor", |it| it.default_value("8"))
)]
pub struct Options {
    #[command(flatten)]
    sizes: Sizes,
    /// Cut each size into this many scattered pieces: a number, or a list with commas.
    #[arg(short, long, value_name = "COUNT", default_value = "1,256,16K", value_delimiter = ',', value_parser = parse_count)]
    pieces: Vec<usize>,
    /// Only read, or only write [default: both].
    #[arg(long, value_enum, ignore_case = true)]
    direction: Option<Direction>,
    /// Overrides IGNIS_TRANSPORT.
    #[arg(long)]
    transport: Option<Transport>,
    /// Where the regions lie.
    #[arg(long, value_enum, ignore_case = true, default_value_t = Kind::Heap)]
    memory: Kind,
    /// Timed transfers for each row [default: 5 to 201, fewer for larger ones].
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    rounds: Option<u32>,
    /// Print one JSON object instead of a table.
    #[arg(long)]
    json: bool,
    /// Be the owner for one run from another host: print a ticket, and wait.
    #[arg(long, conflicts_with_all = ["ticket", "pieces", "direction", "rounds", "json", "factor"])]
    serve: bool,
    /// Use the owner that printed this ticket, or - to read it from standard input [default: start one here].
    #[arg(long)]
    ticket: Option<String>,
    /// This is the owner that the command started.
    #[arg(long, hide = true)]
    as_owner: bool,
}

fn parse_count(text: &str) -> Result<usize, String> {
    let count = size::parse(text).ok().filter(|count| (1..=MOST_PIECES).contains(count));
    count.ok_or_else(|| format!("give a number of pieces from 1 to {MOST_PIECES}"))
}

impl Options {
    /// A size is rounded down to a whole number of bytes for each piece, and is left out if that is none.
    fn cases(&self) -> Vec<Case> {
        let mut cases = Vec::new();
        for direction in self.direction.map_or(vec![Direction::Read, Direction::Write], |only| vec![only]) {
            for &pieces in &self.pieces {
                let sizes = self.sizes.all().filter(|&size| pieces <= size.max(1));
                cases.extend(sizes.map(|size| Case { direction, pieces, piece_bytes: size / pieces }));
            }
        }
        cases.dedup();
        cases
    }

    fn agent(&self, name: &str) -> Result<Agent> {
        let mut builder = Communicator::builder();
        if let Some(transport) = self.transport {
            builder = builder.transport(transport);
        }
        if !self.serve && self.ticket.is_none() {
            builder = builder.interface("127.0.0.1").advertise("auto");
        }
        Ok(builder.agent(name)?)
    }
}

pub fn main(options: &Options, invocation: &Invocation) -> Result<i32> {
    options.sizes.check()?;
    let is_owner = options.serve || options.as_owner;
    let bytes = options.sizes.last().max(1) * if is_owner { 2 } else { 1 };
    match options.memory {
        Kind::Heap if is_owner => owner::serve(options, on_heap(bytes)?),
        Kind::Shared if is_owner => owner::serve(options, SharedMemory::new(bytes)?),
        Kind::Heap => run(options, invocation, on_heap(bytes)?),
        Kind::Shared => run(options, invocation, SharedMemory::new(bytes)?),
    }
}

fn run(options: &Options, invocation: &Invocation, memory: impl HostMemoryMut<Element = u8>) -> Result<i32> {
    let (cases, largest) = (options.cases(), options.sizes.last());
    if cases.is_empty() {
        return Err(
            format!("{largest} bytes cannot be cut into that many --pieces; raise --max-bytes").into()
        );
    }
    let agent = options.agent("initiator")?;
    let mut local_owner = None;
    let ticket = match options.ticket.as_deref().map(str::trim) {
        Some("-") => io::stdin().lines().next().transpose()?.unwrap_or_default(),
        Some(text) => text.into(),
        None => local_owner.insert(LocalOwner::start(invocation)?).ticket()?,
    };
    let remote = agent.open(&parse_ticket(&ticket)?)?;
    if largest > remote.size() / 2 {
        let most = remote.size() / 2;
        return Err(
            format!("the owner serves sizes up to {most}; give both ends the same --max-bytes").into()
        );
    }
    let mine = agent.register(memory, Access::Local).map_err(|failed| failed.error)?;
    let mut report = Report::begin(&remote, options)?;
    let mut bench = Bench::new(&agent, &mine, &remote)?;
    for case in cases {
        report.add(case, bench.measure(case, options.rounds)?)?;
    }
    let status = report.end()?;
    // The note lets an owner on another host exit, which it may do before it has answered.
    let _ = agent.read(&mine, &remote, Some(&[]), Some(b"done"))?.wait();
    agent.close();
    Ok(status)
}
