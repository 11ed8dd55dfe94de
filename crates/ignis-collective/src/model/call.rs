//! Calls as the fronts describe them, and the checks that they pass before anything is sent.

use std::time::Duration;

use ignis_reduce::{DataType, Op};

use crate::model::compression::Compression;
use crate::model::element::ElementType;
use crate::model::request::{Blocks, Request};
use crate::model::signature::{Collective, Signature};
use crate::{Error, ErrorKind, Result};

/// A range of the caller's memory.
#[derive(Clone, Copy, Debug, Default)]
pub struct Region {
    pub(crate) start: *mut u8,
    pub(crate) bytes: usize,
}

// SAFETY: this is only an address. Whoever submits it promises that the memory may be used from any thread.
unsafe impl Send for Region {}
// SAFETY: this is only an address, and nothing is reached through a shared reference to it.
unsafe impl Sync for Region {}

impl Region {
    /// For a side that this rank does not use.
    pub const EMPTY: Self = Self { start: std::ptr::null_mut(), bytes: 0 };

    /// Any alignment will do. A null pointer is refused unless `bytes` is 0.
    #[inline]
    pub fn new(start: *const u8, bytes: usize) -> Self {
        Self { start: start.cast_mut(), bytes }
    }

    /// Its first byte, which may be in GPU memory.
    pub fn address(self) -> u64 {
        self.start as u64
    }

    /// Whether it has no bytes.
    pub fn is_empty(self) -> bool {
        self.bytes == 0
    }

    #[inline]
    pub(super) fn count(self, element: ElementType, name: &str) -> Result<usize> {
        let size = element.size();
        if self.bytes > isize::MAX as usize / 4
            || !self.bytes.is_multiple_of(size)
            || self.start.is_null() && self.bytes > 0
        {
            return Err(self.fault(element, name));
        }
        Ok(self.bytes / size)
    }

    #[cold]
    fn fault(self, element: ElementType, name: &str) -> Error {
        let bytes = self.bytes;
        invalid(match self.start.is_null() {
            true => format!("the {name} is a null pointer, but should hold {bytes} bytes"),
            false if bytes.is_multiple_of(element.size()) => {
                format!("the {name} cannot be {bytes} bytes long")
            }
            false => {
                format!("the {name} has {bytes} bytes, which is not a whole number of {element} elements")
            }
        })
    }
}

/// Where a collective reads and writes.
#[derive(Clone, Copy, Debug)]
pub enum Regions {
    /// One buffer of the larger side's size. The smaller side is this rank's block within it.
    InPlace(Region),
    /// The input, then the output. They may overlap only as `InPlace` would have them.
    Apart(Region, Region),
}

/// Elements per rank, for the uneven forms. Blocks lie end to end, in rank order.
#[derive(Clone, Debug, Default)]
pub struct Counts {
    /// For all-to-all, what goes to each rank. Otherwise each rank's block, which only the root
    /// of a gather or scatter need give.
    pub counts: Vec<usize>,
    /// For all-to-all, what comes from each rank.
    pub receive_counts: Vec<usize>,
}

/// A collective.
#[derive(Clone, Debug)]
pub struct Call {
    /// Which one.
    pub collective: Collective,
    /// The type of its elements.
    pub element: ElementType,
    /// Its buffers. Their lengths give the count.
    pub regions: Regions,
    /// Ignored unless the collective reduces.
    pub op: Op,
    /// Ignored unless the collective has a root.
    pub root: usize,
    /// Makes it the uneven form.
    pub uneven: Option<Box<Counts>>,
    /// One element, at the front, by which this rank's input is multiplied before it is reduced.
    pub factor: Option<[u8; 8]>,
    /// Makes an all-reduce lossy between domains.
    pub compression: Option<Compression>,
    /// Nothing, or an f32 for each element of a compressed call, apart from its other memory. For the elements that
    /// this rank quantises, the call writes there what their sum lost. It leaves the others as they are.
    pub residual: Region,
    /// Replaces the communicator's timeout. `Duration::MAX` is none.
    pub timeout: Option<Duration>,
}

/// A collective that may run.
pub(crate) struct Checked {
    pub signature: Signature,
    pub element: ElementType,
    pub request: Request,
    pub input: Region,
    pub output: Region,
    pub residual: Region,
    pub factor: Option<[u8; 8]>,
    pub timeout: Option<Duration>,
}

/// How much of a collective's data one side of one rank holds.
#[derive(Clone, Copy, PartialEq)]
enum Share {
    Nothing,
    /// This rank's block. For collectives that have no blocks, all the data.
    Own,
    /// A block for every rank.
    Whole,
}

impl Call {
    /// A sum with root 0 and even counts.
    #[inline]
    pub fn new(collective: Collective, element: impl Into<ElementType>, regions: Regions) -> Self {
        Self {
            collective,
            element: element.into(),
            regions,
            op: Op::Sum,
            root: 0,
            uneven: None,
            factor: None,
            compression: None,
            residual: Region::EMPTY,
            timeout: None,
        }
    }

    /// A barrier.
    pub fn barrier() -> Self {
        Self::new(Collective::Barrier, DataType::U8, Regions::InPlace(Region::EMPTY))
    }

    /// The input's and the output's share.
    #[inline]
    fn shares(&self, rank: usize) -> (Share, Share) {
        let at_root = |share| if rank == self.root { share } else { Share::Nothing };
        match self.collective {
            Collective::AllReduce | Collective::Barrier | Collective::Scan | Collective::ExclusiveScan => {
                (Share::Own, Share::Own)
            }
            Collective::Reduce => (Share::Own, at_root(Share::Own)),
            Collective::Broadcast => (at_root(Share::Own), Share::Own),
            Collective::AllGather => (Share::Own, Share::Whole),
            Collective::ReduceScatter => (Share::Whole, Share::Own),
            Collective::Gather => (Share::Own, at_root(Share::Whole)),
            Collective::Scatter => (at_root(Share::Whole), Share::Own),
            Collective::AllToAll => (Share::Whole, Share::Whole),
        }
    }

    #[inline(never)]
    fn check_compression(&self, compression: Compression) -> Result<()> {
        let Self { collective, element, op, .. } = *self;
        if collective != Collective::AllReduce {
            return Err(invalid(format!("only all_reduce can be compressed, not {collective}")));
        }
        if !element.native().is_some_and(|data_type| compression.supports(data_type, op)) {
            return Err(invalid(format!(
                "{compression} compression is for the sum or avg of f32, f16 or bf16, not the {op} of {element}; \
                 make this call without it"
            )));
        }
        let (Regions::InPlace(input) | Regions::Apart(input, _)) = self.regions;
        let needed = input.count(element, "buffer")?;
        match self.residual.count(DataType::F32.into(), "residual")? {
            count if count == 0 || count == needed => Ok(()),
            count => Err(invalid(format!("the residual has {count} elements, but needs {needed}"))),
        }
    }

    #[inline]
    pub(crate) fn check(self, rank: usize, size: usize) -> Result<Checked> {
        let Self { collective, element, compression, .. } = self;
        let root = if collective.has_root() { check_rank("root", self.root, size)? } else { 0 };
        let (data_type, pair, op) = match collective.reduces() {
            true => element.reduction(self.op).map_err(invalid)?,
            false => (element.carrier(), None, Op::Sum),
        };
        if op == Op::Avg && collective.scans() {
            return Err(invalid(format!(
                "{collective} has no avg; use sum, and divide by the number of operands"
            )));
        }
        if pair.is_some() && self.factor.is_some() {
            return Err(invalid(format!("the {op} of {element} cannot be pre-multiplied")));
        }
        if let Some(compression) = compression {
            self.check_compression(compression)?;
        }
        let shares = self.shares(rank);
        let has_blocks = !matches!(
            collective,
            Collective::AllReduce | Collective::Reduce | Collective::Broadcast | Collective::Barrier
        ) && !collective.scans();
        let (given, share, name) = match (self.regions, shares) {
            (Regions::InPlace(buffer), _) => {
                (buffer, if has_blocks { Share::Whole } else { Share::Own }, "buffer")
            }
            (Regions::Apart(input, _), (Share::Own, _) | (Share::Whole, Share::Whole)) => {
                (input, shares.0, "input")
            }
            (Regions::Apart(_, output), _) => (output, shares.1, "output"),
        };
        let given = given.count(element, name)?;
        let blocks = match self.uneven {
            Some(counts) if has_blocks => {
                let only_own =
                    (share == Share::Own && collective.has_root() && rank != root).then_some(given);
                uneven_blocks(*counts, collective, only_own, rank, size)?
            }
            Some(_) => return Err(invalid(format!("{collective} has no uneven form"))),
            None if share == Share::Own => Blocks::Even(given),
            None if given.is_multiple_of(size) => Blocks::Even(given / size),
            None => {
                let remedy = "pad it, or use the uneven form";
                return Err(invalid(format!(
                    "the {name}'s {given} elements do not divide among {size} ranks; {remedy}"
                )));
            }
        };

        // Each side's elements, and where they start within a buffer that serves as both.
        let place = |share, output: bool| match share {
            Share::Nothing => 0..0,
            Share::Own if has_blocks => blocks.of(rank, output),
            Share::Own => blocks.of(0, output),
            Share::Whole => 0..blocks.of(size - 1, output).end,
        };
        let places = [place(shares.0, false), place(shares.1, true)];
        let expect = |region: Region, needed: usize, name: &str| match region.count(element, name)? {
            count if count == needed => Ok(region),
            count => {
                Err(invalid(format!("the {name} of {collective} has {count} elements, but needs {needed}")))
            }
        };
        let width = element.size();
        let [input, output] = match self.regions {
            Regions::InPlace(buffer) => {
                expect(buffer, place(share, false).len(), name)?;
                expect(buffer, place(share, true).len(), name)?;
                places
                    .clone()
                    .map(|at| Region::new(buffer.start.wrapping_add(at.start * width), at.len() * width))
            }
            Regions::Apart(input, output) => [
                if shares.0 == Share::Nothing {
                    Region::EMPTY
                } else {
                    expect(input, places[0].len(), "input")?
                },
                if shares.1 == Share::Nothing {
                    Region::EMPTY
                } else {
                    expect(output, places[1].len(), "output")?
                },
            ],
        };

        let (from, into) = (input.start.addr(), output.start.addr());
        let in_place =
            from.max(into) < from.saturating_add(input.bytes).min(into.saturating_add(output.bytes));
        if in_place
            && from.wrapping_sub(places[0].start * width) != into.wrapping_sub(places[1].start * width)
        {
            return Err(invalid(format!(
                "the input and output of {collective} overlap, but not as an in-place call needs"
            )));
        }
        if in_place && matches!(&blocks, Blocks::Uneven(ends) if ends[0] != ends[1]) {
            return Err(invalid(
                "an in-place all_to_all must receive from each rank as much as it sends there",
            ));
        }
        // A signature counts carriers. So does a request, unless it reduces pairs.
        let carriers = width >> element.carrier().size().trailing_zeros();
        let count =
            if let Blocks::Even(count) = blocks { Some(count.saturating_mul(carriers)) } else { None };
        let blocks = if pair.is_some() { blocks } else { blocks.scaled(carriers) };
        Ok(Checked {
            signature: Signature::new(collective, element, op, root, count).with(compression),
            element,
            request: Request { collective, data_type, pair, op, root, blocks, compression, in_place },
            input,
            output,
            residual: self.residual,
            factor: self.factor.filter(|_| collective.reduces()),
            timeout: self.timeout,
        })
    }
}

/// `only_own` is the block of a rank that need not know the others'.
fn uneven_blocks(
    mut given: Counts,
    collective: Collective,
    only_own: Option<usize>,
    rank: usize,
    size: usize,
) -> Result<Blocks> {
    if let Some(own) = only_own.filter(|_| given.counts.is_empty()) {
        given.counts = (0..size).map(|other| if other == rank { own } else { 0 }).collect();
    }
    let received = if collective == Collective::AllToAll { &given.receive_counts } else { &given.counts };
    let ends = |counts: &[usize]| {
        if counts.len() != size {
            return Err(invalid(format!(
                "{collective} was given {} counts; it needs one for each of {size} ranks",
                counts.len()
            )));
        }
        let mut total = 0usize;
        let mut add = |&count: &usize| {
            total = total
                .checked_add(count)
                .ok_or_else(|| invalid("the counts add up to more than any buffer holds"))?;
            Ok(total)
        };
        counts.iter().map(&mut add).collect::<Result<Vec<usize>>>()
    };
    let blocks = Blocks::Uneven(Box::new([ends(&given.counts)?, ends(received)?]));
    match (given.counts[rank], received[rank]) {
        (sent, expected) if sent != expected => {
            Err(invalid(format!("rank {rank} sends itself {sent} elements, but expects {expected}")))
        }
        _ => Ok(blocks),
    }
}

#[inline]
pub(crate) fn check_rank(role: &str, rank: usize, size: usize) -> Result<usize> {
    #[cold]
    fn out_of_range(role: &str, rank: usize, size: usize) -> Error {
        invalid(format!("the {role} is {rank}, but the ranks are 0 to {}", size - 1))
    }
    if rank < size { Ok(rank) } else { Err(out_of_range(role, rank, size)) }
}

#[cold]
pub(crate) fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidArgument, message)
}
