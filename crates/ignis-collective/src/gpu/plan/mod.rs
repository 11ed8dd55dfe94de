//! What the proxy does for a call, as a list of actions. This is arithmetic with no I/O.
//!
//! Reductions, broadcast and all-gather go in *rounds*, each moving a part of every block through one
//! *slot*: of the windows if the ranks form one peer group, or else of the staging area. Calls in which every
//! byte has one reader become messages between pairs. A *step* is one launch of the kernel.

#![forbid(unsafe_code)]

mod leaders;
mod pairs;
mod rails;
mod rounds;

use std::time::Duration;

use ignis_cuda::collective::{MOST_CHANNELS, SIGNALS_BYTES};
use ignis_cuda::step::{Format, MAX_SPANS, Operator, Span, Step as KernelStep};
use ignis_reduce::{DataType, Op};

use super::control::PinnedAddress;
use super::topology::DeviceTopology;
use crate::model::call::{Call, Checked, Region};
use crate::model::element::ElementType;
use crate::model::request::Request;
use crate::model::signature::{Collective, Signature};

pub(super) use pairs::check_messages_to_self;

/// The sizes of a rank's buffers, all from one unit.
#[derive(Clone, Copy, Debug)]
pub(super) struct Sizes {
    /// The most bytes that one step of a message moves. It is a multiple of 256.
    pub chunk: usize,
}

impl Sizes {
    /// How many chunks may be on their way out, and how many on their way in.
    pub const CHUNKS: usize = 4;

    /// Above this, ranks each reduce a slice and share it, instead of each reading everything.
    pub const SLICE_ABOVE: usize = 256 << 10;

    /// A channel's slot in a communicator's own window. With the signals and the window's pattern, the
    /// slots of all channels fill 2 MiB.
    pub fn channel_slot(self) -> usize {
        (self.chunk / 1024 * 15).next_multiple_of(16).max(512)
    }

    pub fn shared_channel_slot(self) -> usize {
        (self.chunk / 4).max(4 * self.channel_slot())
    }

    /// A window has the kernel's signals, then the channels' slots, and then its outgoing chunks.
    pub fn small_slots_at(self) -> usize {
        SIGNALS_BYTES
    }

    /// Where the host drives the calls, the channels' slots serve as two slots of this size.
    pub fn small_slot(self) -> usize {
        MOST_CHANNELS * self.channel_slot()
    }

    pub fn window_chunks_at(self) -> usize {
        self.small_slots_at() + 2 * self.small_slot()
    }

    /// An all-reduce between hosts uses the chunks as two slots of this size.
    pub fn leaders_slot(self) -> usize {
        Self::CHUNKS / 2 * self.chunk
    }

    /// A shared window's slot is large, because processes that share a GPU take turns on it once or twice a round.
    pub fn shared_slot(self) -> usize {
        16 * self.chunk
    }

    pub fn window(self) -> usize {
        self.window_chunks_at() + Self::CHUNKS * self.chunk
    }

    /// The staging area is two slots, which messages use for outgoing and incoming chunks.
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
pub(super) struct DeviceMessage {
    pub peer: usize,
    pub sends: bool,
    pub element: ElementType,
    pub address: u64,
    pub bytes: usize,
    /// Whether this receive overwrites the memory of the send to the same peer, and so must follow it.
    pub overwrites_send: bool,
}

pub(super) enum CheckedWork {
    Collective(Checked, Option<Factor>),
    Messages(Vec<DeviceMessage>, Option<Duration>),
    Refused,
}

impl CheckedWork {
    pub fn timeout(&self) -> Option<Duration> {
        match self {
            Self::Collective(call, _) => call.timeout,
            Self::Messages(_, timeout) => *timeout,
            Self::Refused => None,
        }
    }

    /// The memory that the call is to give new contents.
    pub fn outputs(&self) -> Vec<Region> {
        let mut outputs = match self {
            // In place, the root of a broadcast or a scatter only reads.
            Self::Collective(
                Checked {
                    request:
                        Request {
                            collective: Collective::Broadcast | Collective::Scatter, in_place: true, ..
                        },
                    ..
                },
                _,
            ) => Vec::new(),
            Self::Collective(call, _) => vec![call.output],
            Self::Messages(messages, _) => messages
                .iter()
                .filter(|it| !it.sends)
                .map(|it| Region::new(it.address as _, it.bytes))
                .collect(),
            Self::Refused => Vec::new(),
        };
        outputs.retain(|output| !output.is_empty());
        outputs
    }
}

pub(super) enum Action {
    /// Releases a step, without waiting for it.
    Kernel(Box<KernelStep>),
    /// Releases a step that is made from the device address at which it will find this factor.
    Scale([u8; 8], Box<dyn FnOnce(u64) -> KernelStep + Send>),
    /// Waits until the stream has reached the call, and has run this many of its steps.
    AwaitSteps(usize),
    /// Waits until the stream has run every step that has been released.
    AwaitReleased,
    /// A barrier that also compares the ranks' calls.
    CompareCalls(Signature),
    /// Checks that all ranks gave these uneven counts.
    CompareCounts(Vec<usize>),
    /// Checks that all ranks captured this call after as many collectives.
    CompareOrdinals(Signature, u64),
    Barrier,
    /// A collective on the staging area, among all ranks.
    Host(Call),
    /// A collective on the staging area, among the peer groups' first ranks.
    Leaders(Call),
    Exchange(Vec<DeviceMessage>),
    /// Two ways to finish a call, which start from the same step. The stream has the steps of the longer.
    TrySharedWindows {
        with: Vec<Action>,
        without: Vec<Action>,
    },
    /// Uses up the number of a collective that was refused for its arguments.
    Refuse,
}

#[derive(Default)]
pub(super) struct DevicePlan {
    pub actions: Vec<Action>,
    pub steps: usize,
    /// No step moves more than this many bytes.
    pub widest: usize,
}

impl DevicePlan {
    /// The last stage of a call whose first is `begin`.
    pub fn end(&self, begin: u64) -> u64 {
        begin + self.steps as u64 + 1
    }
}

pub(super) struct DevicePlanner<'a> {
    pub topology: &'a DeviceTopology,
    pub staging: PinnedAddress,
    /// Counts the rounds that have used the windows. All ranks of a peer group count alike.
    pub window_rounds: &'a mut usize,
    pub plan: DevicePlan,
}

impl<'a> DevicePlanner<'a> {
    pub fn new(topology: &'a DeviceTopology, staging: PinnedAddress, window_rounds: &'a mut usize) -> Self {
        Self { topology, staging, window_rounds, plan: DevicePlan::default() }
    }

    pub fn queued(self, work: &CheckedWork) -> DevicePlan {
        match work {
            CheckedWork::Collective(call, factor) => self.collective(call, *factor),
            CheckedWork::Messages(messages, _) => self.messages(messages.clone()),
            CheckedWork::Refused => self.plan,
        }
    }

    /// A replay does not know which calls surround it, so all ranks begin it together and end it together.
    pub fn replay(mut self, work: &CheckedWork, ordinal: u64) -> DevicePlan {
        if let CheckedWork::Collective(call, _) = work {
            self.push(Action::CompareCalls(call.signature));
            self.push(Action::CompareOrdinals(call.signature, ordinal));
        }
        let mut plan = self.queued(work);
        plan.actions.push(Action::AwaitReleased);
        plan.actions.extend(matches!(work, CheckedWork::Collective(..)).then_some(Action::Barrier));
        plan
    }

    fn collective(mut self, call: &Checked, factor: Option<Factor>) -> DevicePlan {
        self.plan.widest = call.input.bytes.max(call.output.bytes);
        match call.request.collective {
            Collective::Gather | Collective::Scatter | Collective::AllToAll | Collective::Barrier => {
                self.in_pairs(call)
            }
            Collective::Scan | Collective::ExclusiveScan => self.in_rounds(call, factor),
            _ => match self.grid_for(call) {
                Some(grid) => self.along_rails(&grid, call, factor),
                None => self.in_rounds(call, factor),
            },
        }
        self.plan
    }

    fn push(&mut self, action: Action) {
        self.plan.steps += match &action {
            Action::Kernel(_) | Action::Scale(..) => 1,
            Action::Exchange(messages) => {
                messages.iter().map(|it| it.bytes.div_ceil(self.topology.sizes.chunk)).sum()
            }
            _ => 0,
        };
        self.plan.actions.push(action);
    }

    fn launch(&mut self, step: KernelStep) {
        self.push(Action::Kernel(Box::new(step)));
    }

    fn await_all(&mut self) {
        self.push(Action::AwaitSteps(self.plan.steps));
    }

    fn copy(&mut self, spans: impl IntoIterator<Item = Span>) {
        let spans: Vec<Span> =
            spans.into_iter().filter(|span| span.len > 0 && span.from != span.to).collect();
        for spans in spans.chunks(MAX_SPANS) {
            self.launch(KernelStep::copy(spans));
        }
    }
}

/// Converts a value to the kernel's variant of the same name.
macro_rules! same_name {
    ($value:expr, $ours:ident => $kernels:ident: $($name:ident)*) => {
        match $value { $($ours::$name => $kernels::$name,)* other => unreachable!("the kernel has no {other}") }
    };
}

/// An average is a sum, which the step then divides.
pub(super) fn operator_of(op: Op) -> Operator {
    same_name!(if op == Op::Avg { Op::Sum } else { op }, Op => Operator: Sum Product Min Max And Or Xor)
}

pub(super) fn format_of(data_type: DataType) -> Format {
    same_name!(data_type, DataType => Format: I8 U8 I16 U16 I32 U32 I64 U64 F16 Bf16 F32 F64 F8E4M3 F8E5M2)
}
