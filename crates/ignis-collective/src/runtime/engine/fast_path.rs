//! Repeats of small collectives over shared memory, with nothing checked or planned again.
//!
//! A call that took one round of short messages leaves a cached plan. A later call with the same key sends,
//! waits briefly until every message is there, and only then takes them. If anything is out of the
//! ordinary, it has taken nothing, and the schedule runner goes on from the sends that were made.

use ignis_reduce::{Fold, Kernel, Store};

use super::collective::epilogue::Epilogue;
use super::links::Links;
use crate::algorithm::{Area, Operand, Schedule, Span};
use crate::model::call::{Call, Checked, Regions};
use crate::model::recorder::Entry;
use crate::model::signature::{Collective, Signature};
use crate::transport;
use crate::transport::{Direction, LEAST_CHUNK, ShmLink};

const MOST_PLANS: usize = 16;
/// How often to poll a link before the schedule runner takes over the wait. It takes some microseconds.
const POLLS: u32 = 16384;
/// Where ranks outnumber processors, each poll follows a yield.
const OVERSUBSCRIBED_POLLS: u32 = 16;

/// All that decides whether a call passes its checks, and how it runs.
#[derive(Clone, Copy, PartialEq)]
pub struct CacheKey {
    arguments: u64,
    root: usize,
    bytes: [usize; 2],
    /// From the input to the output, if they overlap.
    distance: usize,
}

/// The starts of a call's input and output, as they were given.
pub type Bases = [*mut u8; 2];

impl CacheKey {
    #[inline]
    pub fn of(call: &Call) -> Option<(Self, Bases)> {
        let (input, output, in_place) = match call.regions {
            Regions::InPlace(both) => (both, both, true),
            Regions::Apart(input, output) => (input, output, false),
        };
        let distance = output.start.addr().wrapping_sub(input.start.addr());
        let overlap = distance < input.bytes || distance.wrapping_neg() < output.bytes;
        let flags =
            u8::from(in_place) | u8::from(input.start.is_null()) << 1 | u8::from(output.start.is_null()) << 2;
        let compression = call.compression.map_or(0, |compression| compression as u8 + 1);
        let arguments =
            u64::from(u32::from_le_bytes([call.collective as u8, call.op as u8, flags, compression]))
                | u64::from(call.element.code()) << 32;
        let key = Self {
            arguments,
            root: call.root,
            bytes: [input.bytes, output.bytes],
            distance: if overlap { distance } else { 1 << 63 },
        };
        // Another language's booleans have the same key as Rust's, and may have a cached plan.
        (call.uneven.is_none() && call.factor.is_none() && !call.element.is_rust_bool())
            .then_some((key, [input.start, output.start]))
    }
}

/// Bytes of the caller's input or output.
#[derive(Clone, Copy)]
struct Part {
    base: usize,
    offset: usize,
    bytes: usize,
}

impl Part {
    #[inline]
    fn start(self, bases: Bases) -> *mut u8 {
        bases[self.base & 1].wrapping_add(self.offset)
    }
}

struct Arrival {
    peer: usize,
    bytes: usize,
    operand: usize,
}

struct Step {
    into: Part,
    operands: std::ops::Range<usize>,
    /// The elements to reduce, or `None` for a copy.
    count: Option<usize>,
}

pub struct CachedPlan {
    key: CacheKey,
    pub signature: Signature,
    kernel: Kernel,
    sends: Vec<(usize, Part)>,
    arrivals: Vec<Arrival>,
    /// Operands that lie in the caller's memory.
    own: Vec<(usize, Part)>,
    steps: Vec<Step>,
    /// Filled in by each call.
    operands: Vec<ignis_reduce::Operand>,
}

// SAFETY: `operands` is written before it is read, within each call.
unsafe impl Send for CachedPlan {}

#[derive(Default)]
pub struct PlanCache {
    all: Vec<CachedPlan>,
    inserted: usize,
}

impl PlanCache {
    #[inline]
    pub fn find(&mut self, key: &CacheKey) -> Option<&mut CachedPlan> {
        self.all.iter_mut().find(|plan| plan.key == *key)
    }

    /// Caches the plan of a call that has just run `schedule`, if it is of the kind that has one.
    pub fn insert(
        &mut self,
        (key, bases): (CacheKey, Bases),
        call: &Checked,
        schedule: &Schedule,
        kernel: Kernel,
        links: &Links,
    ) {
        let (size, state) = (call.request.element_size(), &links.state);
        let is_pipelined = matches!(call.request.collective, Collective::Broadcast | Collective::Scatter);
        let longest = transport::capabilities(&state.topology)[0].chunk_bytes.min(if is_pipelined {
            LEAST_CHUNK
        } else {
            usize::MAX
        });
        let is_short =
            |span: Span| matches!(span.area, Area::Input | Area::Output) && span.len * size <= longest;
        let spans = schedule
            .sends
            .iter()
            .map(|send| send.from)
            .chain(schedule.receives.iter().map(|receive| receive.into));
        if schedule.rounds.len() > 1
            || state.topology.domains.len() > 1
            || !spans.into_iter().all(is_short)
            || Epilogue::is_needed(call, state.rank)
            || self.find(&key).is_some()
        {
            return;
        }
        let part = |span: Span| {
            let (base, region) = if span.area == Area::Input { (0, call.input) } else { (1, call.output) };
            Part {
                base,
                offset: region.start.addr().wrapping_sub(bases[base].addr()).wrapping_add(span.start * size),
                bytes: span.len * size,
            }
        };
        let mut plan = CachedPlan {
            key,
            signature: call.signature,
            kernel,
            sends: schedule.sends.iter().map(|send| (send.peer, part(send.from))).collect(),
            arrivals: Vec::new(),
            own: Vec::new(),
            steps: Vec::new(),
            operands: vec![
                ignis_reduce::Operand { start: std::ptr::null(), partial: false };
                schedule.operands.len()
            ],
        };
        for receive in &schedule.receives {
            let into = part(receive.into);
            for operand in receive.operands.clone() {
                match schedule.operands[operand] {
                    Operand::Own(span) => plan.own.push((operand, part(span))),
                    Operand::Peer { rank, .. } => {
                        plan.arrivals.push(Arrival { peer: rank, bytes: into.bytes, operand })
                    }
                }
            }
            let step = Step {
                into,
                operands: receive.operands.clone(),
                count: receive.reduces.then_some(receive.into.len),
            };
            plan.steps.extend((into.bytes > 0).then_some(step));
        }
        match self.all.get_mut(self.inserted % MOST_PLANS) {
            Some(oldest) => *oldest = plan,
            None => self.all.push(plan),
        }
        self.inserted += 1;
    }
}

impl CachedPlan {
    /// Returns when the call began, in ticks, or else how many sends were made before it gave up.
    ///
    /// # Safety
    /// `bases` are those of a call with this key, whose memory is valid and whose output is unshared.
    #[inline]
    pub unsafe fn run(&mut self, bases: Bases, entry: Entry, links: &mut Links) -> Result<u64, usize> {
        let header = entry.header();
        for (made, &(peer, part)) in self.sends.iter().enumerate() {
            // SAFETY: the part lies in the caller's memory.
            let send =
                |link: &mut ShmLink| unsafe { link.send_short(&header, part.start(bases), part.bytes) };
            if !links.shared(peer).is_some_and(send) {
                return Err(made);
            }
        }
        // The cost of the next few steps overlaps the wait for the peers.
        let began = ignis_os::cpu::ticks();
        for &(peer, part) in &self.sends {
            links.state.traffic[peer].count(Direction::Send, part.bytes);
            if let Some(link) = links.shared(peer) {
                link.prepare_to_send(part.bytes, !self.arrivals.is_empty());
            }
        }
        self.own.iter().for_each(|&(operand, part)| self.operands[operand].start = part.start(bases));
        let (is_oversubscribed, ranks) = (links.is_oversubscribed, links.state.topology.size() as u32);

        // Sleeping peers are usually woken last. With large messages that would delay them too long.
        if self.arrivals.first().is_some_and(|arrival| arrival.bytes > LEAST_CHUNK) {
            links.wake_shared(self.sends.iter().map(|send| send.0), [].into_iter());
        }
        for arrival in &self.arrivals {
            let mut yields = if is_oversubscribed { OVERSUBSCRIBED_POLLS } else { 0 };
            while yields > 0 && links.shared(arrival.peer).is_some_and(|link| !link.has_frame()) {
                yields = if links.yield_policy.give_way() { yields - 1 } else { 0 };
            }
            let link = links.shared(arrival.peer).ok_or(self.sends.len())?;
            if !(0..if is_oversubscribed { 1 } else { POLLS }).any(|_| link.has_frame()) {
                return Err(self.sends.len());
            }
            self.operands[arrival.operand].start =
                link.peek_short(&header, arrival.bytes).ok_or(self.sends.len())?;
        }
        for step in &self.steps {
            let (into, operands) = (step.into.start(bases), &self.operands[step.operands.clone()]);
            // SAFETY: every operand is as long as `into`, and is the same memory or apart from it. The sends are done.
            unsafe {
                match step.count {
                    Some(count) => {
                        self.kernel.run(Fold { into, operands, count, ranks, store: Store::Result })
                    }
                    None => ignis_reduce::copy(operands[0].start, into, step.into.bytes, false),
                }
            }
        }
        let mut wakes = !self.sends.is_empty();
        for arrival in &self.arrivals {
            wakes |= links
                .shared(arrival.peer)
                .is_some_and(|link| link.take_short(arrival.bytes, self.sends.is_empty()));
            links.state.traffic[arrival.peer].count(Direction::Receive, arrival.bytes);
        }
        if wakes {
            links.wake_shared(
                self.sends.iter().map(|send| send.0),
                self.arrivals.iter().map(|arrival| arrival.peer),
            );
        }
        Ok(began)
    }
}
