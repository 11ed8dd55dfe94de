//! What ranks must agree on about a call.

#![forbid(unsafe_code)]

use std::fmt;

use ignis_reduce::{DataType, Op};

use super::compression::Compression;
use super::element::ElementType;
use super::message::{Fit, Tag};
use crate::{Error, ErrorKind};

/// Which call was made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "snake_case")]
#[allow(missing_docs)]
pub enum Collective {
    AllReduce,
    Reduce,
    Broadcast,
    AllGather,
    ReduceScatter,
    Gather,
    Scatter,
    AllToAll,
    Barrier,
    Scan,
    ExclusiveScan,
}

impl Collective {
    /// In the order of their codes on the wire.
    pub const ALL: [Self; 11] = {
        use Collective::*;
        [
            AllReduce,
            Reduce,
            Broadcast,
            AllGather,
            ReduceScatter,
            Gather,
            Scatter,
            AllToAll,
            Barrier,
            Scan,
            ExclusiveScan,
        ]
    };

    /// Whether it takes an operator.
    pub fn reduces(self) -> bool {
        matches!(self, Self::AllReduce | Self::Reduce | Self::ReduceScatter) || self.scans()
    }

    /// Whether each rank gets the reduction of only the ranks up to it.
    pub fn scans(self) -> bool {
        matches!(self, Self::Scan | Self::ExclusiveScan)
    }

    /// Whether it takes a root. The others end only once every rank has made the call.
    pub fn has_root(self) -> bool {
        matches!(self, Self::Reduce | Self::Broadcast | Self::Gather | Self::Scatter)
    }
}

const SEND: u64 = 13;
const RECEIVE: u64 = 14;
const REFUSED: u64 = 15;
/// A receive has no operator, so it uses those bits.
const ANY_TAG: u64 = 1 << 8;
const FIT: u64 = 3 << 9;
const UP_TO: u64 = 1 << 9;
const ALLOCATED: u64 = 2 << 9;
const PROBE: u64 = 3 << 9;
/// The code of an operator that is the caller's own function.
const OWN_OPERATOR: usize = 15;
const UNEVEN: u64 = 1 << 12;
/// A collective has no tag, so it uses those bits.
const ON_DEVICE: u64 = 1 << 32;
const INT8: u64 = 1 << 33;
const REPLAYED: u64 = 1 << 34;
/// Where a type that is no `DataType` has the bits of its code beyond the first 4. A collective has them in
/// place of a tag. A message has them above its count, since its signature is only shown and never compared.
const ELEMENT_SHIFT: u32 = 38;
const RANK_SHIFT: u32 = 13;
const ANY_RANK: usize = (1 << 19) - 1;

/// A call's collective, type, operator, root and count, packed so that comparing them is two instructions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(crate) struct Signature {
    /// From the low end: 4 bits each of call, type and operator, the uneven flag, 19 of rank and 32 of tag.
    pub code: u64,
    /// Elements of the carrier type in one rank's block. Uneven calls have none here, and send each pair's own.
    pub count: u64,
}

impl Signature {
    pub const REFUSED: Self = Self { code: REFUSED, count: 0 };

    #[inline]
    pub fn new(
        collective: Collective,
        element: ElementType,
        op: Op,
        root: usize,
        count: Option<usize>,
    ) -> Self {
        let uneven = if count.is_none() { UNEVEN } else { 0 };
        let code = collective as u64
            | u64::from(element.code() & 15) << 4
            | u64::from(element.code() >> 4) << ELEMENT_SHIFT
            | (op as u64) << 8
            | uneven
            | (root as u64) << RANK_SHIFT;
        Self { code, count: count.unwrap_or(0) as u64 }
    }

    /// A send or a receive, for the recorder.
    #[inline]
    pub fn message(sends: bool, element: ElementType, peer: Option<usize>, tag: u32, bytes: usize) -> Self {
        let (call, peer) = (if sends { SEND } else { RECEIVE }, peer.unwrap_or(ANY_RANK) as u64);
        let mut count = bytes as u64 >> element.carrier().size().trailing_zeros();
        if element.native().is_none() {
            count = count.min((1 << ELEMENT_SHIFT) - 1) | u64::from(element.code() >> 4) << ELEMENT_SHIFT;
        }
        Self {
            code: call | u64::from(element.code() & 15) << 4 | peer << RANK_SHIFT | u64::from(tag) << 32,
            count,
        }
    }

    /// The same receive, with what it accepts.
    #[inline]
    pub fn receiving(self, tag: Tag, fit: Fit) -> Self {
        let fit = match fit {
            Fit::Exact => 0,
            Fit::UpTo | Fit::UpToBytes => UP_TO,
            Fit::Allocated { .. } => ALLOCATED,
            Fit::Probe | Fit::TryProbe => PROBE,
        };
        Self { code: self.code | fit | if tag == Tag::Any { ANY_TAG } else { 0 }, ..self }
    }

    fn describe_receive(self, arguments: &mut Vec<String>) {
        match self.code & FIT {
            UP_TO => arguments[0] = format!("count up to {}", self.elements()),
            ALLOCATED => arguments[0] = "any count".into(),
            PROBE => arguments.clear(),
            _ => {}
        }
        arguments.push(match self.rank() {
            ANY_RANK => "from any rank".into(),
            peer => format!("from rank {peer}"),
        });
        arguments.push(if self.code & ANY_TAG == 0 {
            format!("tag {}", self.code >> 32)
        } else {
            "any tag".into()
        });
    }

    /// The same collective on GPU memory, perhaps in a CUDA graph.
    pub fn on_device(self, is_replayed: bool) -> Self {
        Self { code: self.code | ON_DEVICE | if is_replayed { REPLAYED } else { 0 }, ..self }
    }

    pub fn is_replayed(self) -> bool {
        self.collective().is_some() && self.code & REPLAYED != 0
    }

    fn is_on_device(self) -> bool {
        self.collective().is_some() && self.code & ON_DEVICE != 0
    }

    /// The same collective, compressed or not.
    #[inline]
    pub fn with(self, compression: Option<Compression>) -> Self {
        Self { code: self.code | compression.map_or(0, |Compression::Int8| INT8), ..self }
    }

    /// The same reduction, with the caller's own operator.
    pub fn with_own_operator(self) -> Self {
        Self { code: self.code | (OWN_OPERATOR as u64) << 8, ..self }
    }

    fn compression(self) -> Option<Compression> {
        self.collective().filter(|_| self.code & INT8 != 0).map(|_| Compression::Int8)
    }

    pub fn collective(self) -> Option<Collective> {
        Collective::ALL.get(self.code as usize & 15).copied()
    }

    #[inline]
    pub fn is_uneven(self) -> bool {
        self.code & UNEVEN != 0
    }

    pub fn name(self) -> String {
        match (self.collective(), self.code & 15) {
            (Some(_), _) if self.makes_a_communicator() => self.data_type(),
            (Some(collective), _) if self.is_uneven() => format!("{collective}_uneven"),
            (Some(collective), _) => collective.to_string(),
            (None, SEND) => "send".into(),
            (None, RECEIVE) if self.code & FIT == PROBE => "probe".into(),
            (None, RECEIVE) => "receive".into(),
            (None, _) => "a call that was refused for its arguments".into(),
        }
    }

    /// The type's code, and the count without any part of that code.
    fn unpack(self) -> (u32, u64) {
        let kind = self.code as u32 >> 4 & 15;
        let (rest, count) = match self.collective() {
            Some(_) => (self.code >> ELEMENT_SHIFT, self.count),
            None if (kind as usize) < DataType::ALL.len() => (0, self.count),
            None => (self.count >> ELEMENT_SHIFT, self.count & ((1 << ELEMENT_SHIFT) - 1)),
        };
        (kind | (rest as u32) << 4, count)
    }

    /// It is `None` only if another rank sent nonsense.
    pub fn element(self) -> Option<ElementType> {
        ElementType::from_code(self.unpack().0)
    }

    /// The count as the user gave it.
    pub fn elements(self) -> u64 {
        self.unpack().1 / self.element().map_or(1, |it| it.size() / it.carrier().size()) as u64
    }

    fn makes_a_communicator(self) -> bool {
        self.element().is_some_and(ElementType::names_a_call)
    }

    fn data_type(self) -> String {
        self.element().map_or("?".into(), |element| element.to_string())
    }

    fn op(self) -> String {
        match self.code as usize >> 8 & 15 {
            OWN_OPERATOR => "its own operator".into(),
            code => Op::ALL.get(code).map_or("?".into(), Op::to_string),
        }
    }

    fn rank(self) -> usize {
        (self.code >> RANK_SHIFT) as usize & ANY_RANK
    }

    /// Folds this call into the digest of all calls so far.
    #[inline]
    pub fn extend(self, history: u32) -> u32 {
        const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
        let mixed = (u64::from(history) ^ self.code.rotate_left(32) ^ 1).wrapping_mul(ODD);
        ((mixed.rotate_left(29) ^ self.count).wrapping_mul(ODD) >> 32) as u32
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut arguments = Vec::new();
        let collective = self.collective();
        if !self.is_uneven() {
            arguments.push(format!("count {}", self.elements()));
        }
        arguments.push(self.data_type());
        match (collective, self.code & 15, self.rank()) {
            (Some(Collective::Barrier), ..) | (None, REFUSED, _) => return formatter.write_str(&self.name()),
            (Some(_), ..) if self.makes_a_communicator() => return formatter.write_str(&self.name()),
            (Some(collective), _, root) => {
                arguments.extend(collective.reduces().then(|| self.op()));
                arguments.extend(collective.has_root().then(|| format!("root {root}")));
                arguments.extend(self.compression().map(|it| format!("compressed to {it}")));
                arguments.extend(self.is_on_device().then(|| "in GPU memory".into()));
                arguments.extend(self.is_replayed().then(|| "from a graph".into()));
            }
            (None, SEND, peer) => arguments.push(format!("to rank {peer}, tag {}", self.code >> 32)),
            (None, ..) => self.describe_receive(&mut arguments),
        }
        write!(formatter, "{}({})", self.name(), arguments.join(", "))
    }
}

/// The error for two ranks whose call number `sequence` differs.
#[cold]
pub(crate) fn mismatch(sequence: u64, mut sides: [(usize, Signature); 2]) -> Error {
    sides.sort_by_key(|side| side.0);
    let [(one, first), (other, second)] = sides;
    let field = if first.name() != second.name() {
        "collective"
    } else if first.data_type() != second.data_type() {
        "type"
    } else if first.op() != second.op() {
        "operator"
    } else if first.rank() != second.rank() {
        "root"
    } else if first.is_on_device() != second.is_on_device() {
        "kind of memory"
    } else if first.is_replayed() != second.is_replayed() {
        "graph capture"
    } else if first.compression() != second.compression() {
        "compression"
    } else {
        "count"
    };
    let message = format!(
        "ranks disagree on the {field} of call {sequence}: rank {one} made {first}, but rank {other} made {second}; \
         every rank must make the same calls in the same order"
    );
    Error::about(ErrorKind::Mismatch, [one, other], message)
}
