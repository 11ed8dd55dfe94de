//! What a program is.
//!
//! All ranks make their calls in the program's one order. So a call waits only for calls that come no later
//! on its peers, and a program that does not end shows a fault in the library.

use std::fmt;
use std::time::Duration;

use ignis::raw::Collective;
use ignis::{DataType, Op};

#[derive(Debug, PartialEq)]
pub struct Program {
    /// The members of each communicator, as ranks of the first.
    pub communicators: Vec<Vec<usize>>,
    pub steps: Vec<Step>,
}

/// Something that the members of one communicator do. Ranks within it are that communicator's.
#[derive(Debug, PartialEq)]
pub struct Step {
    pub communicator: usize,
    pub action: Action,
}

#[derive(Debug, PartialEq)]
pub enum Action {
    /// Calls with no work between them, as their buffers are filled beforehand.
    Collectives(Vec<Call>),
    /// Messages, and how each rank posts its share of them.
    Messages(Vec<Message>, Vec<Posting>),
    /// For each rank: its key, and the communicator that it joins, whose number is also its colour.
    Split(Vec<(i64, Option<usize>)>),
    Close,
}

/// What all ranks of a collective agree on.
#[derive(Clone, Debug, PartialEq)]
pub struct Shape {
    pub collective: Collective,
    pub data_type: DataType,
    pub op: Op,
    pub root: usize,
    pub counts: Counts,
}

/// In elements.
#[derive(Clone, Debug, PartialEq)]
pub enum Counts {
    /// Of each block, or of the whole for collectives that have no blocks.
    Even(usize),
    /// Of each rank's block.
    Uneven(Vec<usize>),
    /// Of an uneven all-to-all, by sender and then by receiver.
    Pairs(Vec<Vec<usize>>),
}

impl Counts {
    /// The blocks that `rank` holds where it holds one for every rank: before the call, and after it.
    pub fn blocks(&self, rank: usize, ranks: usize) -> [Vec<usize>; 2] {
        match self {
            Self::Even(count) => [vec![*count; ranks], vec![*count; ranks]],
            Self::Uneven(counts) => [counts.clone(), counts.clone()],
            Self::Pairs(rows) => [rows[rank].clone(), rows.iter().map(|row| row[rank]).collect()],
        }
    }
}

#[derive(Debug, PartialEq)]
pub struct Call {
    pub shape: Shape,
    /// Seeds the inputs.
    pub data: u64,
    /// By rank.
    pub choices: Vec<Choice>,
}

#[derive(Debug, PartialEq)]
pub struct Message {
    pub from: usize,
    pub to: usize,
    pub tag: u32,
    pub bytes: usize,
    /// Then the step's messages all have one receiver, tag and length, and each has a sender of its own.
    pub any_source: bool,
    /// Seeds the payload.
    pub data: u64,
    /// The sender's, then the receiver's.
    pub choices: [Choice; 2],
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Posting {
    /// In the step's order, each blocking or not as its choice says.
    InOrder,
    /// As one group, in the order of a hash of direction and tag with this seed.
    Group(u64),
    /// In such an order too, and none of them blocking.
    Started(u64),
}

/// What a rank decides for itself about one call.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Choice {
    pub in_place: bool,
    /// Of the input or the only buffer, then of the output.
    pub memory: [Memory; 2],
    /// Elements between a cache line's start and the buffer's.
    pub offset: usize,
    /// Whether its memory goes to later calls, or is freed.
    pub reuses_memory: bool,
    /// Before the call.
    pub delay: Duration,
    pub wait: Wait,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Memory {
    Heap,
    Shared,
    Pinned,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Wait {
    /// Blocks, whatever else is in flight.
    Blocking,
    /// Waits for all that is in flight and then blocks, as the fast path needs.
    Alone,
    /// Starts it, and waits for it after this many more calls.
    After(usize),
    /// The same, but only asks whether it is done, so that the progress thread does all the work.
    PolledAfter(usize),
}

/// The place of one call in a program.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Position {
    pub step: usize,
    pub call: usize,
}

impl fmt::Display for Position {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "step {}, call {}", self.step, self.call)
    }
}

impl Program {
    /// One call, with every rank's choices.
    pub fn describe(&self, at: Position) -> String {
        let Step { communicator, action } = &self.steps[at.step];
        let what = match action {
            Action::Collectives(calls) => {
                let Call { shape, choices, .. } = &calls[at.call];
                choices.iter().fold(format!("{shape:?}"), |text, choice| format!("{text}\n    {choice:?}"))
            }
            Action::Messages(messages, postings) => {
                format!("{:?}, posted as {postings:?}", messages[at.call])
            }
            other => format!("{other:?}"),
        };
        format!("{at}, among ranks {:?}: {what}", self.communicators[*communicator])
    }
}
