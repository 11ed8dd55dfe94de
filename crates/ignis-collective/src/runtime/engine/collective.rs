//! Runs one collective's plan over the links, a step at a time.

pub(super) mod epilogue;

use std::collections::VecDeque;
use std::slice;

use ignis_reduce::{Fold, Kernel, Store};

use self::epilogue::Epilogue;
use super::conversion::Converter;
use super::fast_path::{Position, Starts};
use super::links::Links;
use super::plan_cache::Bases;
use super::scratch::{Scratch, lack_of_memory, outgrows_cache};
use crate::algorithm::{Area, Operand, Plan, Receive, Round, Schedule, Span};
use crate::base::log::log_later;
use crate::model::call::{Checked, Region};
use crate::model::recorder::Entry;
use crate::model::request::{Blocks, Request};
use crate::model::signature::{Signature, mismatch};
use crate::runtime::State;
use crate::transport::Lane::Collectives as LANE;
use crate::transport::{Cursor, Direction, Header, LEAST_MAPPED, ZeroCopy};
use crate::{Error, ErrorKind, Result};

/// Local work is done in pieces of this many bytes, so that the links are served meanwhile.
const LOCAL_STEP: usize = 128 << 10;
const MOST_PLANS: usize = 16;

#[derive(Clone, Copy, PartialEq)]
pub enum Progress {
    Idle,
    Moved,
    Finished,
}

/// The memory of an [`Area`].
#[derive(Clone, Copy, Default)]
struct Memory {
    start: usize,
    /// The size of an element, as a power of two.
    shift: u32,
}

/// A planned call. It is kept when the call ends, since the next is often the same.
struct Planned {
    request: Request,
    plan: Plan,
    kernel: Kernel,
    /// Whether results bypass the cache.
    streams: bool,
    /// The fragment that the schedule holds.
    fragment: usize,
}

impl Planned {
    fn new(call: &Checked, state: &State) -> Self {
        let request = call.request.clone();
        let plan = state.planner.choose(&request);
        log_later!(TRACE, "{} runs as {plan:?}", call.signature);
        // Streaming stores save fetching the output, but in place its cache lines have just been read anyway.
        let streams = !request.in_place && outgrows_cache(call.input.bytes + call.output.bytes, state);
        let kernel = request.kernel();
        Self { request, plan, kernel, streams, fragment: usize::MAX }
    }
}

#[derive(Default)]
pub struct ScheduleRunner {
    planned: Option<Planned>,
    schedule: Schedule,
    /// Other recent plans, the oldest first.
    recent: VecDeque<(Planned, Schedule)>,
    header: Header,
    pub sequence: u64,
    areas: [Memory; 4],
    scratch: [Scratch; 2],
    /// A scaled copy of the input, in words for their alignment.
    scaled: Vec<u64>,
    residual: Region,
    epilogue: Option<Box<Epilogue>>,

    round: usize,
    /// For each send, receive and operand of the schedule: its cursor, its elements, and whether its header came.
    sent: Vec<Cursor>,
    received: Vec<Option<usize>>,
    is_checked: Vec<bool>,
    converter: Converter,
    /// The operands of the reduction being made.
    gathered: Vec<ignis_reduce::Operand>,
    /// Set when a header shows that the peer has made different calls. The failure detector finds out where they parted.
    pub suspicion: Option<Error>,
}

// SAFETY: `gathered` holds pointers only within one call of `reduce`.
unsafe impl Send for ScheduleRunner {}

impl ScheduleRunner {
    /// # Safety
    /// The call's memory stays valid, and its output unshared, until `advance` finishes or is abandoned.
    #[inline]
    pub unsafe fn begin(&mut self, call: &Checked, entry: Entry, links: &Links) -> Result<()> {
        match &self.planned {
            Some(planned) if planned.request == call.request && planned.fragment == 0 => {}
            Some(planned) if planned.request == call.request => self.write_fragment(0, links)?,
            _ => self.plan(call, links)?,
        }
        self.sequence = entry.sequence;
        self.header = entry.header();
        self.areas[Area::Input as usize].start = call.input.start.expose_provenance();
        self.areas[Area::Output as usize].start = call.output.start.expose_provenance();
        self.residual = call.residual;
        self.rewind();
        if Epilogue::is_needed(call, links.state.rank) {
            // SAFETY: `begin`'s caller keeps the output valid.
            let (epilogue, output) = unsafe { Epilogue::new(call, &links.state)? };
            self.areas[Area::Output as usize].start = output.expose_provenance();
            self.epilogue = Some(epilogue);
        }
        // SAFETY: `begin`'s caller keeps the input valid.
        call.factor.map_or(Ok(()), |factor| unsafe { self.scale_input(call, factor, links) })
    }

    fn plan(&mut self, call: &Checked, links: &Links) -> Result<()> {
        let size = call.request.element_size();
        let sizes = [size, size, call.request.partial_size(), size];
        self.areas.iter_mut().zip(sizes).for_each(|(memory, size)| memory.shift = size.trailing_zeros());
        let known = self.recent.iter().position(|(planned, _)| planned.request == call.request);
        let recycled = known
            .or((self.recent.len() == MOST_PLANS).then_some(0))
            .and_then(|index| self.recent.remove(index));
        let (earlier, schedule) =
            recycled.map_or((None, Schedule::default()), |(planned, schedule)| (Some(planned), schedule));
        let last = (self.planned.take(), std::mem::replace(&mut self.schedule, schedule));
        self.recent.extend(last.0.map(|planned| (planned, last.1)));
        self.planned =
            Some(earlier.filter(|_| known.is_some()).unwrap_or_else(|| Planned::new(call, &links.state)));
        self.write_fragment(0, links)
    }

    fn write_fragment(&mut self, fragment: usize, links: &Links) -> Result<()> {
        let Some(planned) = &mut self.planned else { return Ok(()) };
        if std::mem::replace(&mut planned.fragment, fragment) != fragment {
            links.state.planner.write(
                &planned.plan,
                &planned.request,
                links.state.rank,
                fragment,
                &mut self.schedule,
            );
        }
        for (area, scratch) in [Area::Partial, Area::Staging].into_iter().zip(&mut self.scratch) {
            let memory = &mut self.areas[area as usize];
            let shared = area == Area::Staging && links.state.topology.largest_domain > 2;
            let is_mapped =
                shared && self.schedule.sends.iter().any(|send| send.zero_copy == ZeroCopy::Shared);
            let bytes =
                (self.schedule.extent(area) << memory.shift).max(if is_mapped { LEAST_MAPPED } else { 0 });
            let refused = |error| lack_of_memory(bytes, "scratch memory", error, &links.state);
            memory.start = scratch.reserve(bytes, shared).map_err(refused)?.expose_provenance();
        }
        self.sent.resize(self.schedule.sends.len(), Cursor::default());
        self.received.resize(self.schedule.receives.len(), None);
        self.is_checked.resize(self.schedule.operands.len(), false);
        Ok(())
    }

    /// Takes over a call from the fast path, which has not woken the receivers of its latest sends.
    pub fn resume(&mut self, Position { round, send }: Position, links: &mut Links) {
        self.round = round;
        let round = &self.schedule.rounds[round];
        for index in round.sends.start..send {
            self.sent[index] = Cursor::at(self.locate(self.schedule.sends[index].from, 0).1);
        }
        links.wake(LANE, self.peers(round));
    }

    /// The schedule and the kernel of the call that has just begun, if it has one fragment.
    #[inline]
    pub fn whole_schedule(&self) -> Option<(&Schedule, Kernel)> {
        let planned = self.planned.as_ref().filter(|planned| planned.plan.fragments == 1);
        planned.map(|planned| (&self.schedule, planned.kernel))
    }

    /// The areas of a call with these buffers. Scratch memory only grows, so it serves every call that has been planned.
    #[inline]
    pub fn starts(&self, [input, output]: Bases) -> Starts {
        let scratch = |area: Area| std::ptr::with_exposed_provenance_mut(self.areas[area as usize].start);
        [input, output, scratch(Area::Partial), scratch(Area::Staging)]
    }

    #[inline]
    fn rewind(&mut self) {
        self.round = 0;
        self.sent.fill(Cursor::default());
        self.received.fill(None);
        self.is_checked.fill(false);
        self.converter = Converter::default();
    }

    /// # Safety
    /// As for `begin`.
    #[cold]
    unsafe fn scale_input(&mut self, call: &Checked, factor: [u8; 8], links: &Links) -> Result<()> {
        let (words, data_type) = (call.input.bytes.div_ceil(8), call.request.data_type);
        ignis_os::limits::reserve(&mut self.scaled, words)
            .map_err(|error| lack_of_memory(call.input.bytes, "its scaled input", error, &links.state))?;
        let into = self.scaled.as_mut_ptr().cast::<u8>();
        // SAFETY: the input is valid, and `scaled` has room for as much.
        unsafe {
            ignis_reduce::scale(
                data_type,
                call.input.start,
                into,
                call.input.bytes / data_type.size(),
                &factor,
            )
        };
        self.areas[Area::Input as usize].start = into.expose_provenance();
        Ok(())
    }

    /// The address of element `at` of a span, and the bytes from there to its end.
    #[inline]
    fn locate(&self, span: Span, at: usize) -> (*mut u8, usize) {
        let Memory { start, shift } = self.areas[span.area as usize];
        // An empty buffer may be null, which no slice may be.
        let address = (start + ((span.start + at) << shift)).max(1);
        (std::ptr::with_exposed_provenance_mut(address), (span.len - at) << shift)
    }

    #[inline]
    fn header_for(&self, span: Span) -> Header {
        let count = match &self.planned {
            // A header counts carriers, of which a pair has two.
            Some(Planned { request: Request { blocks: Blocks::Uneven(_), pair, .. }, .. }) => {
                (span.len as u64) << u32::from(pair.is_some())
            }
            _ => self.header[2],
        };
        [self.header[0], self.header[1], count]
    }

    /// Offers every transfer of the current round one step.
    #[inline]
    pub fn advance(&mut self, links: &mut Links) -> Result<Progress> {
        let Some(round) = self.schedule.rounds.get(self.round).cloned() else {
            return self.next_fragment(links);
        };
        let (mut moved, mut finished) = (false, true);
        // The bytes of a receive that may be overwritten so far.
        let mut limit = usize::MAX;
        for index in round.sends.clone() {
            let (send, before) = (self.schedule.sends[index], self.sent[index]);
            let (start, bytes) = self.locate(send.from, 0);
            if before.is_done(bytes) {
                continue;
            }
            let header = self.header_for(send.from);
            let cursor = &mut self.sent[index];
            // SAFETY: plans stay inside their areas, and nothing writes this span during the call.
            links.get(LANE, send.peer).send(
                &header,
                unsafe { slice::from_raw_parts(start, bytes) },
                send.zero_copy,
                cursor,
            );
            if *cursor == before {
                links.note_blocked(LANE, send.peer, Direction::Send);
            } else {
                links.state.traffic[send.peer].count(Direction::Send, cursor.bytes - before.bytes);
                moved = true;
            }
            if !cursor.is_done(bytes) {
                finished = false;
                limit = if round.overwrites { limit.min(cursor.bytes) } else { limit };
            }
        }
        for index in round.receives.clone() {
            let receive = self.schedule.receives[index].clone();
            let (before, total) = (self.received[index], self.locate(receive.into, 0).1);
            if before == Some(total) {
                continue;
            }
            if before.is_some() || self.check_headers(&receive, links)? {
                let done = before.unwrap_or(0);
                let taken = match total.min(limit).saturating_sub(done) {
                    0 => 0,
                    room if receive.reduces => self.reduce(&receive, done, room, links),
                    room => self.copy(&receive, done, room, links),
                };
                if taken == 0 && limit < total {
                    self.read_ahead(&receive, links);
                }
                self.received[index] = Some(done + taken);
                moved |= self.received[index] != before;
            }
            finished &= self.received[index] == Some(total);
        }
        if moved {
            links.wake(LANE, self.peers(&round));
        }
        if self.converter.next < round.conversions.end {
            self.convert(links);
            moved = true;
            finished &= self.converter.next == round.conversions.end;
        }
        if !finished {
            return Ok(if moved { Progress::Moved } else { Progress::Idle });
        }
        self.round += 1;
        if self.round < self.schedule.rounds.len() { Ok(Progress::Moved) } else { self.next_fragment(links) }
    }

    /// A receive waits for this rank's sends, and the peers' receives may wait for theirs in the same way.
    #[inline(never)]
    fn read_ahead(&self, receive: &Receive, links: &mut Links) {
        for operand in &self.schedule.operands[receive.operands.clone()] {
            if let Operand::Peer { rank, .. } = *operand
                && links.get(LANE, rank).read_ahead()
            {
                links.note_blocked(LANE, rank, Direction::Receive);
            }
        }
    }

    /// Runs one piece of the round's conversions.
    #[inline(never)]
    fn convert(&mut self, links: &Links) {
        let Some(Planned { request, .. }) = &self.planned else { return };
        let (mut converter, ranks) = (self.converter, links.state.topology.size());
        let residual = (!self.residual.is_empty()).then(|| self.residual.start.cast());
        // SAFETY: plans stay inside their areas, no transfer of a round uses what its conversions write, and the
        // residual's length was checked.
        unsafe {
            converter
                .step(&self.schedule.conversions, request, ranks, residual, |span| self.locate(span, 0).0)
        };
        self.converter = converter;
    }

    #[inline]
    fn next_fragment(&mut self, links: &Links) -> Result<Progress> {
        match &self.planned {
            Some(planned) if planned.fragment + 1 < planned.plan.fragments => {
                self.write_fragment(planned.fragment + 1, links)?;
                self.rewind();
                Ok(Progress::Moved)
            }
            _ => {
                if self.scaled.capacity() > 0 {
                    self.scaled = Vec::new();
                }
                if let Some(epilogue) = self.epilogue.take() {
                    // SAFETY: the output stays valid and unshared until this finishes the call, and all sends are done.
                    unsafe { epilogue.run() };
                }
                Ok(Progress::Finished)
            }
        }
    }

    #[inline]
    fn peers(&self, round: &Round) -> impl Iterator<Item = usize> {
        let receives = &self.schedule.receives[round.receives.clone()];
        let operands = receives
            .first()
            .zip(receives.last())
            .map_or(0..0, |(first, last)| first.operands.start..last.operands.end);
        let senders = self.schedule.operands[operands].iter().filter_map(|operand| match *operand {
            Operand::Peer { rank, .. } => Some(rank),
            Operand::Own(_) => None,
        });
        self.schedule.sends[round.sends.clone()].iter().map(|send| send.peer).chain(senders)
    }

    /// Takes and checks the headers of a receive's messages. Returns whether all have come.
    #[inline]
    fn check_headers(&mut self, receive: &Receive, links: &mut Links) -> Result<bool> {
        let (expected, mut all) = (self.header_for(receive.into), true);
        for index in receive.operands.clone() {
            let Operand::Peer { rank, .. } = self.schedule.operands[index] else { continue };
            if !self.is_checked[index] && self.suspicion.is_none() {
                match links.get(LANE, rank).header() {
                    Some(header) if header == expected => self.is_checked[index] = true,
                    Some(header) => self.explain(expected, header, rank, links.state.rank)?,
                    None => links.note_blocked(LANE, rank, Direction::Receive),
                }
            }
            all &= self.is_checked[index];
        }
        Ok(all)
    }

    #[cold]
    fn explain(&mut self, expected: Header, got: Header, peer: usize, rank: usize) -> Result<()> {
        let [ours, theirs] = [expected, got].map(|[_, code, count]| Signature { code, count });
        let sequence = self.sequence;
        if expected[0] >> 32 != got[0] >> 32 || ours == theirs {
            let message = format!(
                "rank {peer} and rank {rank} made different calls at some point before call {sequence}"
            );
            self.suspicion = Some(Error::about(ErrorKind::Mismatch, [peer, rank], message));
            return Ok(());
        }
        if ours.code == theirs.code && ours.is_uneven() {
            let (name, sent, wanted) = (ours.name(), theirs.elements(), ours.elements());
            let message = format!(
                "ranks disagree on a count of call {sequence}, {name}: rank {peer} sends {sent} elements, but rank {rank} expects {wanted}"
            );
            return Err(Error::about(ErrorKind::Mismatch, [peer, rank], message));
        }
        Err(mismatch(sequence, [(rank, ours), (peer, theirs)]))
    }

    /// Only a fragment's last round writes results that are not read again.
    #[inline]
    fn streams(&self, into: Span) -> bool {
        self.planned.as_ref().is_some_and(|planned| planned.streams)
            && into.area == Area::Output
            && self.round + 1 == self.schedule.rounds.len()
    }

    /// Copies up to `room` bytes, after the first `done`. Returns how many.
    #[inline]
    fn copy(&mut self, receive: &Receive, done: usize, room: usize, links: &mut Links) -> usize {
        let (into, streams) = (self.locate(receive.into, 0).0.wrapping_add(done), self.streams(receive.into));
        match self.schedule.operands[receive.operands.start] {
            Operand::Own(from) => {
                let bytes = room.min(LOCAL_STEP);
                // SAFETY: plans stay inside their areas, and never copy a span onto itself.
                unsafe { ignis_reduce::copy(self.locate(from, 0).0.add(done), into, bytes, streams) };
                bytes
            }
            Operand::Peer { rank, .. } => {
                // SAFETY: plans stay inside their areas, and no peer is reading this part.
                let bytes = links
                    .get(LANE, rank)
                    .receive(unsafe { slice::from_raw_parts_mut(into.cast(), room) }, streams);
                match bytes {
                    0 => links.note_blocked(LANE, rank, Direction::Receive),
                    _ => links.state.traffic[rank].count(Direction::Receive, bytes),
                }
                bytes
            }
        }
    }

    /// Reduces into up to `room` bytes, after the first `done`, straight out of the links. Returns how many.
    #[inline]
    fn reduce(&mut self, receive: &Receive, done: usize, room: usize, links: &mut Links) -> usize {
        let Some(Planned { kernel, streams, .. }) = self.planned else { return 0 };
        let shift_of =
            |partial: bool| self.areas[if partial { Area::Partial } else { Area::Input } as usize].shift;
        let shift = shift_of(receive.into.area == Area::Partial);
        let (at, operands) = (done >> shift, &self.schedule.operands[receive.operands.clone()]);
        let mut count = room.min(2 * LOCAL_STEP) >> shift;
        self.gathered.clear();
        for operand in operands {
            let (start, partial) = match *operand {
                Operand::Own(span) => (self.locate(span, at).0.cast_const(), span.area == Area::Partial),
                Operand::Peer { rank, partial } => {
                    let view = links
                        .get(LANE, rank)
                        .peek(1 << shift_of(partial), (receive.into.len - at) << shift_of(partial));
                    count = count.min(view.bytes >> shift_of(partial));
                    if view.bytes == 0 {
                        links.note_blocked(LANE, rank, Direction::Receive);
                    }
                    (view.start, partial)
                }
            };
            self.gathered.push(ignis_reduce::Operand { start, partial });
        }
        if count == 0 {
            return 0;
        }
        let reply = receive.reply.filter(|_| count == receive.into.len);
        let also = reply.and_then(|send| {
            links
                .get(LANE, self.schedule.sends[send].peer)
                .reply_in_place(count << shift, &mut self.sent[send])
        });
        let store = match (receive.into.area, also) {
            (Area::Partial, _) => Store::Partial,
            (_, Some(also)) => Store::Twice { also, streamed: streams },
            _ if self.streams(receive.into) => Store::StreamedResult,
            _ => Store::Result,
        };
        let (into, ranks) = (self.locate(receive.into, at).0, links.state.topology.size() as u32);
        // SAFETY: every operand holds `count` elements, and a plan's result is one of its operands or apart from all.
        unsafe { kernel.run(Fold { into, operands: &self.gathered, count, ranks, store }) };
        let mut trusted = true;
        for operand in operands {
            if let Operand::Peer { rank, partial } = *operand {
                trusted &= links.get(LANE, rank).consume(count << shift_of(partial));
                links.state.traffic[rank].count(Direction::Receive, count << shift_of(partial));
            }
        }
        // A link whose sender revoked its payload is broken now, so this receive never ends and the call fails.
        if trusted { count << shift } else { 0 }
    }
}
