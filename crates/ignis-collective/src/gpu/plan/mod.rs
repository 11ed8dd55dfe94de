//! What the proxy does for a call, as a list of actions. This is arithmetic with no I/O.
//!
//! Reductions, broadcast and all-gather go in *rounds*, each moving a part of every block through one
//! *slot*: of the windows if the ranks form one domain, or else of the staging area. Calls in which every
//! byte has one reader become *transfers* between pairs.

mod pairs;
mod rounds;

use ignis_cuda::step::{Format, MAX_SPANS, Operator, Span, Step};
use ignis_reduce::{DataType, Op};

use super::fabric::Fabric;
use super::lane::Staging;
use crate::model::call::{Call, Checked};
use crate::model::signature::{Collective, Signature};

/// The sizes of a rank's buffers, all from one unit.
#[derive(Clone, Copy, Debug)]
pub(super) struct Sizes {
    /// The most that one step of a transfer moves. A multiple of 256.
    pub chunk: usize,
}

impl Sizes {
    /// How many chunks may be on their way out, and how many on their way in.
    pub const CHUNKS: usize = 4;

    /// Large, because processes that share a GPU take turns on it once or twice a round.
    pub fn window_slot(self) -> usize {
        16 * self.chunk
    }

    /// A window has two slots, and then its outgoing chunks.
    pub fn window_chunks_at(self) -> usize {
        2 * self.window_slot()
    }

    pub fn window(self) -> usize {
        self.window_chunks_at() + Self::CHUNKS * self.chunk
    }

    /// The staging area is two slots, which transfers use for outgoing and incoming chunks.
    pub fn staging_slot(self) -> usize {
        Self::CHUNKS * self.chunk
    }
}

/// What a rank's input is multiplied by.
#[derive(Clone, Copy, Debug)]
pub(super) enum Factor {
    Value([u8; 8]),
    OnDevice(u64),
}

/// One side of a send and its receive.
#[derive(Clone, Copy, Debug)]
pub(super) struct Transfer {
    pub peer: usize,
    pub sends: bool,
    pub data_type: DataType,
    pub address: u64,
    pub bytes: usize,
    /// A receive into memory that the send to the same peer must have left first.
    pub overwrites_send: bool,
}

pub(super) enum Action {
    /// Releases a step, without waiting for it.
    Step(Box<Step>),
    /// Releases a step that multiplies elements in place.
    Scale {
        format: Format,
        values: u64,
        count: usize,
        factor: Factor,
    },
    /// Waits until the stream has reached the call, and has run this many of its steps.
    AwaitSteps(usize),
    /// A barrier that also compares the ranks' calls.
    Announce(Signature),
    /// Checks that all ranks gave these uneven counts.
    CompareCounts(Vec<usize>),
    Barrier,
    /// A collective on the staging area, among all ranks.
    Host(Call),
    /// The same among the domains' first ranks.
    Leaders(Call),
    Exchange(Vec<Transfer>),
    /// Uses up the number of a collective that was refused for its arguments.
    Refuse,
}

#[derive(Default)]
pub(super) struct Plan {
    pub actions: Vec<Action>,
    pub steps: usize,
    /// No step moves more than this many bytes.
    pub widest: usize,
}

pub(super) struct Planner<'a> {
    pub fabric: &'a Fabric,
    pub staging: Staging,
    /// Counts the rounds that have used the windows. All ranks of a domain count alike.
    pub turn: &'a mut usize,
    pub plan: Plan,
}

impl Planner<'_> {
    pub fn collective(mut self, call: &Checked, factor: Option<Factor>) -> Plan {
        self.plan.widest = call.input.bytes.max(call.output.bytes);
        match call.request.collective {
            Collective::Gather | Collective::Scatter | Collective::AllToAll | Collective::Barrier => {
                self.in_pairs(call)
            }
            _ => self.in_rounds(call, factor),
        }
        self.plan
    }

    fn push(&mut self, action: Action) {
        self.plan.steps += match &action {
            Action::Step(_) | Action::Scale { .. } => 1,
            Action::Exchange(transfers) => {
                transfers.iter().map(|it| it.bytes.div_ceil(self.fabric.sizes.chunk)).sum()
            }
            _ => 0,
        };
        self.plan.actions.push(action);
    }

    fn await_all(&mut self) {
        self.push(Action::AwaitSteps(self.plan.steps));
    }

    fn copy(&mut self, spans: impl IntoIterator<Item = Span>) {
        let spans: Vec<Span> =
            spans.into_iter().filter(|span| span.len > 0 && span.from != span.to).collect();
        for spans in spans.chunks(MAX_SPANS) {
            self.push(Action::Step(Box::new(Step::copy(spans))));
        }
    }
}

fn operator_of(op: Op) -> Operator {
    use Operator::*;
    [Sum, Product, Min, Max, Sum, And, Or, Xor][op as usize]
}

fn format_of(data_type: DataType) -> Format {
    use Format::*;
    [I8, U8, I16, U16, I32, U32, I64, U64, F16, Bf16, F32, F64][data_type as usize]
}
