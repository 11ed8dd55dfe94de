//! Reductions, broadcast and all-gather.
//!
//! Every algorithm alternates between two slots. A rank *posts* a round's input to its slot, and a barrier
//! that follows all its earlier steps tells the others so. That barrier also tells them that it has
//! finished reading the round before, whose slot they post to next.

use std::ops::Range;

use ignis_cuda::step::{Format, Operator, Span, Step};
use ignis_reduce::{DataType, Op};

use super::{Action, Factor, Planner, format_of, operator_of};
use crate::model::call::{Call, Checked, Counts, Region, Regions};
use crate::model::request::Blocks;
use crate::model::signature::Collective;

/// Above this, ranks each reduce a slice and share it, instead of each reading everything.
const SLICE_ABOVE: usize = 256 << 10;

/// One call, cut up for slots of some size.
struct Rounds<'a> {
    call: &'a Checked,
    factor: Option<Factor>,
    rank: usize,
    element: usize,
    blocks: usize,
    /// Elements of each block in a round.
    part_len: usize,
    count: usize,
}

/// The part of one block that a round moves. Parts lie end to end in the slot.
struct Part {
    block: usize,
    /// Its elements, counted within the block.
    elements: Range<usize>,
    /// Where it starts in the slot, in bytes.
    at: u64,
}

impl Rounds<'_> {
    fn parts(&self, round: usize) -> Vec<Part> {
        let mut at = 0;
        let part = |block| {
            let len = self.call.request.blocks.of(block, false).len();
            let elements = len.min(round * self.part_len)..len.min((round + 1) * self.part_len);
            let start = at;
            at += (elements.len() * self.element) as u64;
            Part { block, elements, at: start }
        };
        (0..self.blocks).map(part).collect()
    }

    fn bytes(&self, part: &Part) -> u64 {
        (part.elements.len() * self.element) as u64
    }

    /// Where a part lies in this rank's input or output, if it does.
    fn address(&self, part: &Part, output: bool) -> Option<u64> {
        let (request, region) = (&self.call.request, if output { self.call.output } else { self.call.input });
        let block_start = match (request.collective, output) {
            (Collective::ReduceScatter, false) | (Collective::AllGather, true) => {
                request.blocks.of(part.block, false).start
            }
            _ if self.blocks > 1 && part.block != self.rank => return None,
            _ => 0,
        };
        let offset = (block_start + part.elements.start) * self.element;
        (region.bytes > 0 && !part.elements.is_empty()).then(|| region.start as u64 + offset as u64)
    }

    /// Whether this rank has a result to store. A broadcast's root may already hold it.
    fn output_of(&self, part: &Part) -> Option<u64> {
        let is_there =
            !self.call.request.collective.reduces() && self.address(part, false) == self.address(part, true);
        self.address(part, true).filter(|_| !is_there)
    }

    fn reduce(&self, format: Format, sources: impl Iterator<Item = u64>, to: u64, count: usize) -> Step {
        Step::reduce(operator_of(self.call.request.op), format, sources, to, count)
    }
}

impl Planner<'_> {
    pub(super) fn in_rounds(&mut self, call: &Checked, factor: Option<Factor>) {
        let (request, fabric, sizes) = (&call.request, self.fabric, self.fabric.sizes);
        let cut = |slot_bytes: usize, widest_element: usize| {
            let has_blocks = matches!(request.collective, Collective::AllGather | Collective::ReduceScatter);
            let blocks = if has_blocks { fabric.size } else { 1 };
            let part_len = slot_bytes / blocks / 16 * 16 / widest_element;
            let longest = (0..blocks).map(|block| request.blocks.of(block, false).len()).max().unwrap_or(0);
            let (element, count) = (request.data_type.size(), longest.div_ceil(part_len).max(1));
            Rounds { call, factor, rank: fabric.rank, element, blocks, part_len, count }
        };
        let may_regroup = !(fabric.serial && request.op.depends_on_order(request.data_type));
        if fabric.size == 1 {
            self.alone(&cut(isize::MAX as usize, request.data_type.size()));
        } else if fabric.domain_count == 1 {
            self.through_windows(&cut(sizes.window_slot(), request.data_type.size()));
        } else if request.collective == Collective::AllReduce && fabric.has_leaders() && may_regroup {
            self.through_leaders(&cut(sizes.staging_slot(), request.data_type.partial_size()));
        } else {
            return self.through_host(&cut(sizes.staging_slot(), request.data_type.size()));
        }
        if fabric.has_legacy {
            // Its reader does not keep such a window alive, so its owner must not finish first.
            self.await_all();
            self.push(Action::Barrier);
        }
    }

    fn alone(&mut self, rounds: &Rounds) {
        let (request, part) = (&rounds.call.request, &rounds.parts(0)[0]);
        self.meet(rounds, 0, 0);
        if let Some(output) = rounds.address(part, true) {
            self.post(rounds, 0, output);
            if request.collective.reduces() && request.data_type.is_float() {
                // Makes NaNs canonical.
                let step = rounds.reduce(
                    format_of(request.data_type),
                    [output].into_iter(),
                    output,
                    part.elements.len(),
                );
                self.push(Action::Step(Box::new(step)));
            }
        }
    }

    /// Each rank reads what it needs straight from the others' windows.
    fn through_windows(&mut self, rounds: &Rounds) {
        let (request, fabric) = (&rounds.call.request, self.fabric);
        let format = format_of(request.data_type);
        for round in 0..rounds.count {
            let slots = self.next_window_slots();
            self.post(rounds, round, slots[fabric.rank]);
            self.meet(rounds, round, self.plan.steps);
            let reduce = |at: u64, to, count| {
                let step = rounds.reduce(format, slots.iter().map(|slot| slot + at), to, count);
                Action::Step(Box::new(step.divided_by(divisor(request.op, fabric.size))))
            };
            let parts = rounds.parts(round);
            if !request.collective.reduces() {
                let owner = |part: &Part| if rounds.blocks > 1 { part.block } else { request.root };
                self.copy(parts.iter().filter_map(|part| {
                    Some(Span {
                        from: slots[owner(part)] + part.at,
                        to: rounds.output_of(part)?,
                        len: rounds.bytes(part),
                    })
                }));
                continue;
            }
            let part = &parts[if rounds.blocks > 1 { fabric.rank } else { 0 }];
            let (output, bytes) = (rounds.output_of(part), rounds.bytes(part));
            let is_large = bytes > SLICE_ABOVE.min(fabric.sizes.chunk) as u64;
            match output {
                Some(output)
                    if request.collective == Collective::AllReduce && fabric.size > 2 && is_large =>
                {
                    let slice_bytes = bytes.div_ceil(fabric.size as u64).next_multiple_of(16);
                    let slice = |rank: usize| {
                        let start = bytes.min(rank as u64 * slice_bytes);
                        Span {
                            from: slots[rank] + start,
                            to: output + start,
                            len: slice_bytes.min(bytes - start),
                        }
                    };
                    let own = slice(fabric.rank);
                    self.push(reduce(own.to - output, own.from, own.len as usize / rounds.element));
                    self.await_all();
                    self.push(Action::Barrier);
                    self.copy((0..fabric.size).map(slice));
                }
                Some(output) => self.push(reduce(part.at, output, part.elements.len())),
                None => {}
            }
        }
    }

    /// The host collective does the work. The next round is posted while it runs.
    fn through_host(&mut self, rounds: &Rounds) {
        let request = &rounds.call.request;
        let slots = [0, self.fabric.sizes.staging_slot()].map(|offset| self.staging.at(offset));
        self.post(rounds, 0, slots[0].device);
        self.meet(rounds, 0, 0);
        // The steps up to this round's post, which include the last read of its slot.
        let mut posted = self.plan.steps;
        for round in 0..rounds.count {
            let (slot, needed) = (slots[round % 2], posted);
            let parts = rounds.parts(round);
            let bytes: u64 = parts.iter().map(|part| rounds.bytes(part)).sum();
            let region = Regions::InPlace(Region::new(slot.host as *const u8, bytes as usize));
            let mut call = Call {
                op: request.op,
                root: request.root,
                ..Call::new(request.collective, request.data_type, region)
            };
            if matches!(request.blocks, Blocks::Uneven(_)) {
                let counts = parts.iter().map(|part| part.elements.len()).collect();
                call.uneven = Some(Box::new(Counts { counts, ..Counts::default() }));
            }
            if round + 1 < rounds.count {
                self.post(rounds, round + 1, slots[(round + 1) % 2].device);
                posted = self.plan.steps;
            }
            if bytes > 0 {
                self.push(Action::AwaitSteps(needed));
                self.push(Action::Host(call));
            }
            self.copy(parts.iter().filter_map(|part| {
                Some(Span {
                    from: slot.device + part.at,
                    to: rounds.output_of(part)?,
                    len: rounds.bytes(part),
                })
            }));
        }
    }

    /// An all-reduce in which each domain's first rank reduces the domain on its GPU, and only those ranks
    /// use the host. Half-precision partial results travel as f32.
    fn through_leaders(&mut self, rounds: &Rounds) {
        let (request, fabric, staging) = (&rounds.call.request, self.fabric, self.staging);
        let (partial_type, widen, narrow) = match request.data_type {
            DataType::F16 => (DataType::F32, Format::F16ToF32, Format::F32ToF16),
            DataType::Bf16 => (DataType::F32, Format::Bf16ToF32, Format::F32ToBf16),
            other => (other, format_of(other), format_of(other)),
        };
        for round in 0..rounds.count {
            let part = &rounds.parts(round)[0];
            let (mut slots, count) = (self.next_window_slots(), part.elements.len());
            let own = fabric.domain.iter().position(|(rank, _)| *rank == fabric.rank).unwrap_or(0);
            if slots.is_empty() {
                slots.push(staging.at(fabric.sizes.staging_slot()).device);
            }
            self.post(rounds, round, slots[own]);
            self.meet(rounds, round, self.plan.steps);
            let Some(output) = rounds.output_of(part) else { return };
            if own == 0 {
                self.push(Action::Step(Box::new(rounds.reduce(
                    widen,
                    slots.iter().copied(),
                    staging.device,
                    count,
                ))));
                self.await_all();
                let region =
                    Regions::InPlace(Region::new(staging.host as *const u8, count * partial_type.size()));
                let op = if request.op == Op::Avg { Op::Sum } else { request.op };
                self.push(Action::Leaders(Call {
                    op,
                    ..Call::new(Collective::AllReduce, partial_type, region)
                }));
                let finish = Step::reduce(Operator::Sum, narrow, [staging.device], slots[0], count);
                self.push(Action::Step(Box::new(finish.divided_by(divisor(request.op, fabric.size)))));
                self.await_all();
            }
            self.push(Action::Barrier);
            self.copy([Span { from: slots[0], to: output, len: rounds.bytes(part) }]);
        }
    }

    /// The slot that each rank of the domain uses in the next round.
    fn next_window_slots(&mut self) -> Vec<u64> {
        *self.turn += 1;
        let offset = (*self.turn % 2 * self.fabric.sizes.window_slot()) as u64;
        self.fabric.domain.iter().map(|(_, view)| view.address() + offset).collect()
    }

    /// Copies this rank's input for a round to `slot`, and multiplies it by its factor.
    fn post(&mut self, rounds: &Rounds, round: usize, slot: u64) {
        let parts = rounds.parts(round);
        self.copy(parts.iter().filter_map(|part| {
            Some(Span { from: rounds.address(part, false)?, to: slot + part.at, len: rounds.bytes(part) })
        }));
        if let Some(factor) = rounds.factor {
            let count = parts.iter().map(|part| part.elements.len()).sum();
            self.push(Action::Scale {
                format: format_of(rounds.call.request.data_type),
                values: slot,
                count,
                factor,
            });
        }
    }

    /// Waits for `steps` steps, and then for every rank. The first meeting compares their calls.
    fn meet(&mut self, rounds: &Rounds, round: usize, steps: usize) {
        self.push(Action::AwaitSteps(steps));
        if round > 0 {
            return self.push(Action::Barrier);
        }
        self.push(Action::Announce(rounds.call.signature));
        if let blocks @ Blocks::Uneven(_) = &rounds.call.request.blocks {
            self.push(Action::CompareCounts(
                (0..rounds.blocks).map(|block| blocks.of(block, false).len()).collect(),
            ));
        }
    }
}

fn divisor(op: Op, ranks: usize) -> u32 {
    if op == Op::Avg { ranks as u32 } else { 1 }
}
