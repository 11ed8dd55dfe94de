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

#[derive(Default)]
struct Round {
    /// The index in the schedule of the first of `sends`.
    first_send: usize,
    sends: Vec<(usize, Part)>,
    /// From and to this rank's own memory. They need no peer, and making one twice does no harm.
    copies: Vec<[Part; 2]>,
    /// Operands that lie in this rank's memory.
    own: Vec<(usize, Part)>,
    arrivals: Vec<Arrival>,
    steps: Vec<Step>,
}

/// A schedule in bytes, for any call with one cache key.
pub struct ShortPlan {
    pub signature: Signature,
    kernel: Kernel,
    rounds: Vec<Round>,
    has_sends: bool,
    has_arrivals: bool,
    /// Filled in by each call.
    operands: Vec<ignis_reduce::Operand>,
}

// SAFETY: `operands` is written before it is read, within each call.
unsafe impl Send for ShortPlan {}

/// Whether a call that runs `schedule` as its only fragment can take the fast path.
pub fn is_short(call: &Checked, schedule: &Schedule, state: &State) -> bool {
    // A link cuts longer messages into pieces, or answers them in place, and that is faster.
    let is_pipelined = call.request.collective == Collective::Broadcast;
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

impl Round {
    fn clear(&mut self) {
        self.sends.clear();
        self.copies.clear();
        self.own.clear();
        self.arrivals.clear();
        self.steps.clear();
    }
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
        let (mut rounds, mut operands) =
            recycled.map_or_else(Default::default, |old| (old.rounds, old.operands));
        rounds.resize_with(schedule.rounds.len(), Round::default);
        operands.resize(
            schedule.operands.len(),
            ignis_reduce::Operand { start: std::ptr::null(), partial: false },
        );

        let within = |start: *mut u8, base: *mut u8| start.addr().wrapping_sub(base.addr());
        let offsets = [within(call.input.start, bases[0]), within(call.output.start, bases[1]), 0, 0];
        let part = |Span { area, start, len }| {
            let size = element_size(call, area);
            Part { area, offset: offsets[area as usize].wrapping_add(start * size), bytes: len * size }
        };
        for (round, planned) in rounds.iter_mut().zip(&schedule.rounds) {
            round.clear();
            round.first_send = planned.sends.start;
            round.sends.extend(
                schedule.sends[planned.sends.clone()].iter().map(|send| (send.peer, part(send.from))),
            );
            for receive in &schedule.receives[planned.receives.clone()] {
                let (into, len) = (part(receive.into), receive.into.len);
                if let (false, Operand::Own(from)) =
                    (receive.reduces, schedule.operands[receive.operands.start])
                {
                    round.copies.extend((len > 0).then(|| [part(from), into]));
                    continue;
                }
                for operand in receive.operands.clone() {
                    operands[operand].partial = match schedule.operands[operand] {
                        Operand::Own(span) => {
                            round.own.push((operand, part(span)));
                            span.area == Area::Partial
                        }
                        Operand::Peer { rank, partial } => {
                            let bytes =
                                len * element_size(call, if partial { Area::Partial } else { Area::Input });
                            round.arrivals.push(Arrival { peer: rank, bytes, operand });
                            partial
                        }
                    };
                }
                let (operands, count) = (receive.operands.clone(), receive.reduces.then_some(len));
                round.steps.extend((len > 0).then_some(Step { into, operands, count }));
            }
        }
        let (has_sends, has_arrivals) =
            (!schedule.sends.is_empty(), rounds.iter().any(|it| !it.arrivals.is_empty()));
        Self { signature: call.signature, kernel, rounds, has_sends, has_arrivals, operands }
    }

    /// A measure of its memory.
    pub fn weight(&self) -> usize {
        self.rounds.iter().map(|round| round.sends.len()).sum::<usize>() + self.operands.len()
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
            let Round { first_send, sends, arrivals, .. } = round;
            for (made, &(peer, part)) in sends.iter().enumerate() {
                // SAFETY: the part lies in its area.
                let send =
                    |link: &mut ShmLink| unsafe { link.send_short(&header, part.start(starts), part.bytes) };
                if !links.shared(LANE, peer).is_some_and(send) {
                    return Err(Position { round: index, send: first_send + made });
                }
                links.state.traffic[peer].count(Direction::Send, part.bytes);
            }
            // The cost of the next few steps overlaps the wait for the peers.
            if index == 0 {
                began = ignis_os::cpu::ticks();
            }
            for &(peer, part) in sends {
                if let Some(link) = links.shared(LANE, peer) {
                    link.prepare_to_send(part.bytes, self.has_arrivals);
                }
            }
            for &(operand, part) in &round.own {
                self.operands[operand].start = part.start(starts);
            }
            let receivers = || sends.iter().map(|send| send.0);

            // Looking for sleepers takes a fence, which costs nothing while this rank waits anyway. On a crowded host
            // they are woken last, unless large messages would delay them too long.
            let wakes_early =
                sends.first().is_some_and(|send| !links.is_oversubscribed || send.1.bytes > LEAST_CHUNK);
            if wakes_early {
                links.wake_shared(LANE, receivers(), [].into_iter());
            }
            for [from, into] in &round.copies {
                // SAFETY: both parts lie in their areas, and no other step of the round uses the second.
                unsafe { into.start(starts).copy_from_nonoverlapping(from.start(starts), into.bytes) };
            }
            for arrival in arrivals {
                self.operands[arrival.operand].start = links
                    .await_frame(LANE, arrival.peer, patience)
                    .and_then(|link| link.peek_short(&header, arrival.bytes))
                    .ok_or(Position { round: index, send: first_send + sends.len() })?;
            }
            let ranks = links.state.topology.size() as u32;
            for step in &round.steps {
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
            let mut wakes = !sends.is_empty() && !wakes_early;
            for arrival in arrivals {
                let take = |link: &mut ShmLink| link.take_short(arrival.bytes, !self.has_sends);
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
