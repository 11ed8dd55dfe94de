//! What each call must do to a rank's buffers, worked out serially.
//!
//! An input repeats a short random pattern, so a reduction need only be worked out for one period, and the
//! rest is copying, which is quick even in a debug build.

use std::ops::Range;

use fastrand::Rng;
use ignis::DataType;
use ignis::raw::Collective;

use crate::arithmetic;
use crate::program::{Call, Shape};

/// In elements. It is prime, so a chunk or a slice that lands in another's place does not match it.
const PERIOD: usize = 127;
/// What an output holds before its call.
const UNWRITTEN: u8 = 0xA5;

/// One buffer of a call.
#[derive(Debug, PartialEq)]
pub struct Contents {
    pub before: Vec<u8>,
    pub after: Vec<u8>,
}

impl Contents {
    pub fn input(bytes: Vec<u8>) -> Self {
        Self { before: bytes.clone(), after: bytes }
    }

    pub fn output(bytes: Vec<u8>) -> Self {
        Self { before: vec![UNWRITTEN; bytes.len()], after: bytes }
    }
}

pub fn has_blocks(collective: Collective) -> bool {
    use Collective::*;
    matches!(collective, AllGather | ReduceScatter | Gather | Scatter | AllToAll)
}

/// A range of the elements of an endless repetition of `pattern`.
fn repeat(pattern: &[u8], elements: Range<usize>) -> Vec<u8> {
    let size = pattern.len() / PERIOD;
    let (tail, head) = pattern.split_at(elements.start % PERIOD * size);
    let mut bytes = [head, tail].concat().repeat(elements.len().div_ceil(PERIOD));
    bytes.truncate(elements.len() * size);
    bytes
}

fn block(counts: &[usize], rank: usize) -> Range<usize> {
    let start = counts[..rank].iter().sum();
    start..start + counts[rank]
}

/// A rank's one buffer if it works in place, or else its input and its output. See [`arithmetic::random`] for `exact`.
pub fn collective(call: &Call, rank: usize, exact: bool) -> Vec<Contents> {
    use Collective::*;
    let (&Shape { collective, data_type, op, root, ref counts }, ranks) = (&call.shape, call.choices.len());
    let pattern = |from: usize| {
        arithmetic::random(&mut Rng::with_seed(call.data ^ from as u64), data_type, PERIOD, exact)
    };
    let given = |from: usize, elements| repeat(&pattern(from), elements);
    let reduced = |ranks: usize, elements| {
        let mut operands: Vec<_> = (0..ranks).map(pattern).collect();
        if operands.is_empty() {
            operands.push(arithmetic::identity(data_type, op).repeat(PERIOD));
        }
        repeat(&arithmetic::reduce(data_type, op, &operands), elements)
    };
    let joined = |part: &dyn Fn(usize) -> Range<usize>| {
        (0..ranks).map(|from| given(from, part(from))).collect::<Vec<_>>().concat()
    };
    let [blocks, _] = counts.blocks(rank, ranks);
    let own = if has_blocks(collective) { block(&blocks, rank) } else { 0..blocks[0] };
    let whole = if has_blocks(collective) { 0..blocks.iter().sum() } else { own.clone() };

    // Which elements of a buffer that serves as both are the input, and which the output.
    let input = match collective {
        Broadcast | Scatter if rank != root => 0..0,
        AllGather | Gather => own.clone(),
        _ => whole.clone(),
    };
    let (output_start, output) = match collective {
        Reduce | Gather if rank != root => (0, Vec::new()),
        Barrier => (0, Vec::new()),
        AllReduce | Reduce | ReduceScatter => (own.start, reduced(ranks, own)),
        Scan => (0, reduced(rank + 1, own)),
        ExclusiveScan => (0, reduced(rank, own)),
        Broadcast | Scatter => (own.start, given(root, own)),
        AllGather | Gather => (0, joined(&|from| block(&blocks, from))),
        AllToAll => (0, joined(&|from| block(&counts.blocks(from, ranks)[0], rank))),
    };
    let (input_start, input) = (input.start, given(rank, input));
    if !call.choices[rank].in_place {
        return vec![Contents::input(input), Contents::output(output)];
    }
    let mut before = vec![UNWRITTEN; whole.len() * data_type.size()];
    before[input_start * data_type.size()..][..input.len()].copy_from_slice(&input);
    let mut after = before.clone();
    after[output_start * data_type.size()..][..output.len()].copy_from_slice(&output);
    vec![Contents { before, after }]
}

/// The payload of a message.
pub fn payload(data: u64, bytes: usize) -> Vec<u8> {
    repeat(&arithmetic::random(&mut Rng::with_seed(data), DataType::U8, PERIOD, false), 0..bytes)
}

/// The ranks that a split gives `color`, in their new order. Each wish is a key and a colour.
pub fn split(wishes: &[(i64, Option<usize>)], color: usize) -> Vec<usize> {
    let mut members: Vec<usize> = (0..wishes.len()).filter(|&rank| wishes[rank].1 == Some(color)).collect();
    members.sort_by_key(|&rank| wishes[rank].0);
    members
}
