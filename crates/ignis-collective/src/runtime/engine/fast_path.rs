//! Collectives of short messages over shared memory, with no cursors and no passes.
//!
//! In each round a call sends, waits briefly until every message is there, and only then takes them. If anything is
//! out of the ordinary, it has taken nothing of that round, and the schedule runner goes on from the sends that
//! were made.

use std::ops::Range;

use ignis_reduce::{Fold, Kernel, Store};

use super::collective::epilogue::Epilogue;
use super::links::{Links, Patience};
use super::plan_cache::Bases;
use crate::algorithm::{Area, Operand, Schedule, Span};
use crate::model::call::Checked;
use crate::model::recorder::Entry;
use crate::model::signature::{Collective, Signature};
use crate::runtime::State;
use crate::transport::Lane::Collectives as LANE;
use crate::transport::{Direction, LEAST_CHUNK, ShmLink, ZeroCopy};

/// How far a call has got: its round, and the first of the schedule's sends that it has not made.
#[derive(Clone, Copy)]
pub struct Position {
    pub round: usize,
    pub send: usize,
}

/// The start of each [`Area`]. Those of the input and the output are as the caller gave them.
pub type Starts = [*mut u8; 4];

/// Bytes of an area.
#[derive(Clone, Copy)]
struct Part {
    area: Area,
    offset: usize,
    bytes: usize,
}

impl Part {
    #[inline]
    fn start(self, starts: &Starts) -> *mut u8 {
        starts[self.area as usize].wrapping_add(self.offset)
    }
}

struct Arrival {
    peer: usize,
    bytes: usize,
    operand: usize,
}

struct Step {
    into: Part,
    operands: Range<usize>,
    /// The elements to reduce, or `None` for a copy.
    count: Option<usize>,
}

struct Round {
    sends: Range<usize>,
    arrivals: Range<usize>,
    own: Range<usize>,
    steps: Range<usize>,
}

/// A schedule in bytes, for any call with one cache key.
pub struct ShortPlan {
    pub signature: Signature,
    kernel: Kernel,
    rounds: Vec<Round>,
    sends: Vec<(usize, Part)>,
    arrivals: Vec<Arrival>,
    /// Operands that lie in this rank's memory.
    own: Vec<(usize, Part)>,
    steps: Vec<Step>,
    /// Filled in by each call.
    operands: Vec<ignis_reduce::Operand>,
}

// SAFETY: `operands` is written before it is read, within each call.
unsafe impl Send for ShortPlan {}

/// Whether a call that runs `schedule` as its only fragment can take the fast path.
pub fn is_short(call: &Checked, schedule: &Schedule, state: &State) -> bool {
    // A link cuts longer messages into pieces, or answers them in place, and that is faster.
    let is_pipelined = matches!(call.request.collective, Collective::Broadcast | Collective::Scatter);
    let most = if is_pipelined || schedule.rounds.len() > 1 { LEAST_CHUNK } else { usize::MAX };
    let longest = state.planner.links[0].chunk_bytes.min(most);
    let fits = |span: Span| span.len * element_size(call, span.area) <= longest;
    state.topology.domains.len() == 1
        && schedule.sends.iter().all(|send| fits(send.from) && send.zero_copy != ZeroCopy::Shared)
        && schedule.receives.iter().all(|receive| fits(receive.into) && receive.reply.is_none())
        && !Epilogue::is_needed(call, state.rank)
}

fn element_size(call: &Checked, area: Area) -> usize {
    if area == Area::Partial { call.request.partial_size() } else { call.request.element_size() }
}

impl ShortPlan {
    /// The schedule has passed [`is_short`]. The plan takes over the memory of `recycled`.
    pub fn new(
        call: &Checked,
        bases: Bases,
        schedule: &Schedule,
        kernel: Kernel,
        recycled: Option<Self>,
    ) -> Self {
        fn emptied<T>(mut items: Vec<T>) -> Vec<T> {
            items.clear();
            items
        }
        let (rounds, sends, arrivals, own, steps, operands) = recycled.map_or_else(Default::default, |old| {
            (
                emptied(old.rounds),
                emptied(old.sends),
                emptied(old.arrivals),
                emptied(old.own),
                emptied(old.steps),
                old.operands,
            )
        });
        let mut plan =
            Self { signature: call.signature, kernel, rounds, sends, arrivals, own, steps, operands };
        let nothing = ignis_reduce::Operand { start: std::ptr::null(), partial: false };
        plan.operands.resize(schedule.operands.len(), nothing);

        let within = |start: *mut u8, base: *mut u8| start.addr().wrapping_sub(base.addr());
        let offsets = [within(call.input.start, bases[0]), within(call.output.start, bases[1]), 0, 0];
        let part = |Span { area, start, len }| {
            let size = element_size(call, area);
            Part { area, offset: offsets[area as usize].wrapping_add(start * size), bytes: len * size }
        };
        plan.sends.extend(schedule.sends.iter().map(|send| (send.peer, part(send.from))));
        for round in &schedule.rounds {
            let (arrivals, own, steps) = (plan.arrivals.len(), plan.own.len(), plan.steps.len());
            for receive in &schedule.receives[round.receives.clone()] {
                let Span { len, .. } = receive.into;
                for operand in receive.operands.clone() {
                    plan.operands[operand].partial = match schedule.operands[operand] {
                        Operand::Own(span) => {
                            plan.own.push((operand, part(span)));
                            span.area == Area::Partial
                        }
                        Operand::Peer { rank, partial } => {
                            let bytes =
                                len * element_size(call, if partial { Area::Partial } else { Area::Input });
                            plan.arrivals.push(Arrival { peer: rank, bytes, operand });
                            partial
                        }
                    };
                }
                let (operands, count) = (receive.operands.clone(), receive.reduces.then_some(len));
                plan.steps.extend((len > 0).then(|| Step { into: part(receive.into), operands, count }));
            }
            plan.rounds.push(Round {
                sends: round.sends.clone(),
                arrivals: arrivals..plan.arrivals.len(),
                own: own..plan.own.len(),
                steps: steps..plan.steps.len(),
            });
        }
        plan
    }

    /// A measure of its memory.
    pub fn weight(&self) -> usize {
        self.sends.len() + self.operands.len()
    }

    /// Returns when the call began, in ticks, or else where it gave up.
    ///
    /// # Safety
    /// `starts` are those of a call with this plan's key, whose memory is valid and whose output is unshared. The
    /// scratch areas are as long as the schedule needs.
    #[inline]
    pub unsafe fn run(
        &mut self,
        starts: &Starts,
        entry: Entry,
        patience: Patience,
        links: &mut Links,
    ) -> Result<u64, Position> {
        let (header, mut began) = (entry.header(), 0);
        for (index, round) in self.rounds.iter().enumerate() {
            let (sends, arrivals) =
                (&self.sends[round.sends.clone()], &self.arrivals[round.arrivals.clone()]);
            for (made, &(peer, part)) in sends.iter().enumerate() {
                // SAFETY: the part lies in its area.
                let send =
                    |link: &mut ShmLink| unsafe { link.send_short(&header, part.start(starts), part.bytes) };
                if !links.shared(LANE, peer).is_some_and(send) {
                    return Err(Position { round: index, send: round.sends.start + made });
                }
                links.state.traffic[peer].count(Direction::Send, part.bytes);
            }
            // The cost of the next few steps overlaps the wait for the peers.
            if index == 0 {
                began = ignis_os::cpu::ticks();
            }
            for &(peer, part) in sends {
                if let Some(link) = links.shared(LANE, peer) {
                    link.prepare_to_send(part.bytes, !self.arrivals.is_empty());
                }
            }
            for &(operand, part) in &self.own[round.own.clone()] {
                self.operands[operand].start = part.start(starts);
            }
            let receivers = || sends.iter().map(|send| send.0);

            // Sleeping peers are usually woken last. With large messages that would delay them too long.
            if arrivals.first().is_some_and(|arrival| arrival.bytes > LEAST_CHUNK) {
                links.wake_shared(LANE, receivers(), [].into_iter());
            }
            for arrival in arrivals {
                self.operands[arrival.operand].start = links
                    .await_frame(LANE, arrival.peer, patience)
                    .and_then(|link| link.peek_short(&header, arrival.bytes))
                    .ok_or(Position { round: index, send: round.sends.end })?;
            }
            let ranks = links.state.topology.size() as u32;
            for step in &self.steps[round.steps.clone()] {
                let (into, operands) = (step.into.start(starts), &self.operands[step.operands.clone()]);
                let store = if step.into.area == Area::Partial { Store::Partial } else { Store::Result };
                // SAFETY: every operand is as long as `into`, and is the same memory or apart from it. The sends are done.
                unsafe {
                    match step.count {
                        Some(count) => self.kernel.run(Fold { into, operands, count, ranks, store }),
                        None => ignis_reduce::copy(operands[0].start, into, step.into.bytes, false),
                    }
                }
            }
            let mut wakes = !sends.is_empty();
            for arrival in arrivals {
                let take = |link: &mut ShmLink| link.take_short(arrival.bytes, self.sends.is_empty());
                wakes |= links.shared(LANE, arrival.peer).is_some_and(take);
                links.state.traffic[arrival.peer].count(Direction::Receive, arrival.bytes);
            }
            if wakes {
                links.wake_shared(LANE, receivers(), arrivals.iter().map(|arrival| arrival.peer));
            }
        }
        Ok(if began == 0 { ignis_os::cpu::ticks() } else { began })
    }
}
