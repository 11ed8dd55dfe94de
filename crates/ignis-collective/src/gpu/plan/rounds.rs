//! Reductions, scans, broadcast and all-gather.
//!
//! Every algorithm alternates between two slots. A rank copies a round's input to its slot, and a barrier
//! that follows all its earlier steps tells the others so. That barrier also tells them that it has
//! finished reading the round before, whose slot they fill next.

use std::ops::Range;

use ignis_cuda::step::{Format, Span, Step as KernelStep};
use ignis_reduce::Op;

use super::{Action, DevicePlanner, Factor, Sizes, format_of, operator_of};
use crate::gpu::shared_window::SharedWindows;
use crate::model::call::{Call, Checked, Counts, Region, Regions};
use crate::model::element::ElementType;
use crate::model::request::Blocks;
use crate::model::signature::Collective;

/// One call, divided into rounds that each fit a slot.
pub(super) struct Rounds<'a> {
    pub call: &'a Checked,
    pub factor: Option<Factor>,
    rank: usize,
    element: usize,
    blocks: usize,
    /// The number of each block's elements in a round.
    part_len: usize,
    pub count: usize,
    /// What a reduction's result is divided by.
    pub divisor: u32,
}

/// The part of one block that a round moves. Parts lie end to end in the slot.
pub(super) struct Part {
    block: usize,
    /// The part's elements, counted within the block.
    pub elements: Range<usize>,
    /// Where the part starts in the slot, in bytes.
    at: u64,
    bytes: u64,
}

impl Rounds<'_> {
    pub fn parts(&self, round: usize) -> Vec<Part> {
        let mut at = 0;
        let part = |block| {
            let len = self.call.request.blocks.of(block, false).len();
            let elements = len.min(round * self.part_len)..len.min((round + 1) * self.part_len);
            let bytes = (elements.len() * self.element) as u64;
            at += bytes;
            Part { block, elements, at: at - bytes, bytes }
        };
        (0..self.blocks).map(part).collect()
    }

    /// Where a part lies in this rank's input or output, if it does.
    pub fn address(&self, part: &Part, output: bool) -> Option<u64> {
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

    pub fn reduce(
        &self,
        format: Format,
        sources: impl Iterator<Item = u64>,
        to: u64,
        count: usize,
    ) -> KernelStep {
        KernelStep::reduce(operator_of(self.call.request.op), format, sources, to, count)
    }
}

impl DevicePlanner<'_> {
    pub(super) fn in_rounds(&mut self, call: &Checked, factor: Option<Factor>) {
        let (request, topology, sizes) = (&call.request, self.topology, self.topology.sizes);
        let has_blocks = matches!(request.collective, Collective::AllGather | Collective::ReduceScatter);
        let (blocks, width) = (if has_blocks { topology.size } else { 1 }, request.data_type.size());
        let longest = (0..blocks).map(|block| request.blocks.of(block, false).len()).max().unwrap_or(0);
        let cut = |slot_bytes: usize, widest_element: usize| {
            let part_len = (slot_bytes / blocks / 16 * 16).max(16) / widest_element;
            let (element, count) = (request.data_type.size(), longest.div_ceil(part_len).max(1));
            let divisor = if request.op == Op::Avg { topology.size as u32 } else { 1 };
            Rounds { call, factor, rank: topology.rank, element, blocks, part_len, count, divisor }
        };
        // A call that is staged takes several rounds even if one slot would hold it, so that its copies overlap the link.
        let overlapped = |slot_bytes: usize, widest_element: usize| {
            cut((longest * blocks * widest_element / 4).clamp(sizes.chunk / 2, slot_bytes), widest_element)
        };
        let (small, staged) = (cut(sizes.small_slot(), width), overlapped(sizes.staging_slot(), width));
        let may_regroup = !(topology.serial && request.op.depends_on_order(request.data_type));
        let is_one_group = topology.peer_group_count == 1;
        if request.collective.scans() {
            return self.through_host(&staged);
        } else if topology.size == 1 {
            self.alone(&cut(isize::MAX as usize, width));
        } else if is_one_group && small.count == 1 {
            *self.window_rounds += 1;
            let offset = (sizes.small_slots_at() + *self.window_rounds % 2 * sizes.small_slot()) as u64;
            self.through_windows(&small, |_| {
                topology.peer_group.iter().map(|it| it.1.address() + offset).collect()
            });
        } else if is_one_group && let Some(shared) = &topology.shared {
            return self.through_shared_windows(
                &cut(sizes.shared_slot(), width),
                &cut(sizes.staging_slot(), width),
                shared,
            );
        } else if request.collective == Collective::AllReduce && topology.has_leaders() && may_regroup {
            self.through_leaders(&overlapped(sizes.leaders_slot(), request.data_type.partial_size()));
        } else {
            return self.through_host(&staged);
        }
        if topology.has_legacy {
            // A legacy IPC handle does not keep a window alive, so no owner may finish before its readers.
            self.await_all();
            self.push(Action::Barrier);
        }
    }

    fn alone(&mut self, rounds: &Rounds) {
        let (request, part) = (&rounds.call.request, &rounds.parts(0)[0]);
        self.barrier_after(rounds, 0, 0);
        if let Some(output) = rounds.address(part, true) {
            self.copy_in(rounds, 0, output);
            if request.collective.reduces() && request.data_type.is_float() {
                // Reducing the one input makes its NaNs canonical.
                let format = format_of(request.data_type);
                self.launch(rounds.reduce(format, [output].into_iter(), output, part.elements.len()));
            }
        }
    }

    /// Another communicator may be using a shared window, and then the call is `staged`, with the same result.
    fn through_shared_windows(&mut self, rounds: &Rounds, staged: &Rounds, shared: &SharedWindows) {
        self.barrier_after(rounds, 0, 0);
        let (before, slot_bytes) =
            (std::mem::take(&mut self.plan.actions), self.topology.sizes.shared_slot());
        self.through_windows(rounds, |round| {
            shared.mapped.iter().map(|it| it.address() + (round % 2 * slot_bytes) as u64).collect()
        });
        // The first barrier tells an owner that its readers have finished. The second tells a reader that no
        // owner failed, and gave its window to another call, before that.
        self.await_all();
        self.plan.actions.extend([Action::Barrier, Action::Barrier]);
        let (with, steps) = (std::mem::take(&mut self.plan.actions), std::mem::take(&mut self.plan.steps));
        self.through_host(staged);
        let without = std::mem::replace(&mut self.plan.actions, before);
        self.plan.steps = self.plan.steps.max(steps);
        self.push(Action::TrySharedWindows { with, without });
    }

    /// Each rank reads what it needs straight from the others' windows. `slots_of` gives every rank's slot in a round.
    fn through_windows(&mut self, rounds: &Rounds, slots_of: impl Fn(usize) -> Vec<u64>) {
        let (request, topology) = (&rounds.call.request, self.topology);
        let format = format_of(request.data_type);
        for round in 0..rounds.count {
            let slots = slots_of(round);
            self.copy_in(rounds, round, slots[topology.rank]);
            self.barrier_after(rounds, round, self.plan.steps);
            let reduce = |at: u64, to, count| {
                let step = rounds.reduce(format, slots.iter().map(|slot| slot + at), to, count);
                step.divided_by(rounds.divisor)
            };
            let parts = rounds.parts(round);
            if !request.collective.reduces() {
                let owner = |part: &Part| if rounds.blocks > 1 { part.block } else { request.root };
                self.copy_out(rounds, &parts, |part| slots[owner(part)]);
                continue;
            }
            let part = &parts[if rounds.blocks > 1 { topology.rank } else { 0 }];
            let (output, bytes) = (rounds.output_of(part), part.bytes);
            let is_large = bytes > Sizes::SLICE_ABOVE.min(topology.sizes.chunk) as u64;
            match output {
                Some(output)
                    if request.collective == Collective::AllReduce && topology.size > 2 && is_large =>
                {
                    let slice_bytes = bytes.div_ceil(topology.size as u64).next_multiple_of(16);
                    let slice = |rank: usize| {
                        let start = bytes.min(rank as u64 * slice_bytes);
                        let len = slice_bytes.min(bytes - start);
                        Span { from: slots[rank] + start, to: output + start, len }
                    };
                    let own = slice(topology.rank);
                    self.launch(reduce(own.to - output, own.from, own.len as usize / rounds.element));
                    self.await_all();
                    self.push(Action::Barrier);
                    // Starting with the next rank spreads the load.
                    self.copy((1..=topology.size).map(|turn| slice((topology.rank + turn) % topology.size)));
                }
                Some(output) => self.launch(reduce(part.at, output, part.elements.len())),
                None => {}
            }
        }
    }

    /// The host collective does the work. The next round is copied in while it runs.
    fn through_host(&mut self, rounds: &Rounds) {
        let request = &rounds.call.request;
        let slots = [0, self.topology.sizes.staging_slot()].map(|offset| self.staging.at(offset));
        self.copy_in(rounds, 0, slots[0].device);
        self.barrier_after(rounds, 0, 0);
        // This counts the steps up to the round's copy in, which include the last read of its slot.
        let mut copied_in = self.plan.steps;
        for round in 0..rounds.count {
            let (slot, needed) = (slots[round % 2], copied_in);
            let parts = rounds.parts(round);
            let bytes: u64 = parts.iter().map(|part| part.bytes).sum();
            let region = Regions::InPlace(Region::new(slot.host as *const u8, bytes as usize));
            // Booleans and bytes have different identities, which an exclusive scan gives to rank 0.
            let element = if rounds.call.element == ElementType::BOOL && request.collective.scans() {
                ElementType::BOOL
            } else {
                request.data_type.into()
            };
            let mut call = Call::new(request.collective, element, region);
            (call.op, call.root) = (request.op, request.root);
            if matches!(request.blocks, Blocks::Uneven(_)) {
                let counts = parts.iter().map(|part| part.elements.len()).collect();
                call.uneven = Some(Box::new(Counts { counts, ..Counts::default() }));
            }
            if round + 1 < rounds.count {
                self.copy_in(rounds, round + 1, slots[(round + 1) % 2].device);
                copied_in = self.plan.steps;
            }
            if bytes > 0 {
                self.push(Action::AwaitSteps(needed));
                self.push(Action::Host(call));
            }
            self.copy_out(rounds, &parts, |_| slot.device);
        }
    }

    /// Copies this rank's input for a round to `slot`, and multiplies it by its factor.
    pub(super) fn copy_in(&mut self, rounds: &Rounds, round: usize, slot: u64) {
        let parts = rounds.parts(round);
        self.copy(parts.iter().filter_map(|part| {
            Some(Span { from: rounds.address(part, false)?, to: slot + part.at, len: part.bytes })
        }));
        let format = format_of(rounds.call.request.data_type);
        let count = parts.iter().map(|part| part.elements.len()).sum();
        let scale = move |factor| KernelStep::scale(format, slot, count, factor);
        match rounds.factor {
            Some(Factor::Value(value)) => self.push(Action::Scale(value, Box::new(scale))),
            Some(Factor::OnDevice(address)) => self.launch(scale(address)),
            None => {}
        }
    }

    /// Copies each part that this rank needs from its slot to the output.
    fn copy_out(&mut self, rounds: &Rounds, parts: &[Part], slot: impl Fn(&Part) -> u64) {
        // Starting with this rank's own part spreads the load.
        let (earlier, later) = parts.split_at(rounds.rank % parts.len());
        self.copy(later.iter().chain(earlier).filter_map(|part| {
            Some(Span { from: slot(part) + part.at, to: rounds.output_of(part)?, len: part.bytes })
        }));
    }

    /// Waits for `steps` steps, and then for every rank. The first round also compares their calls.
    pub(super) fn barrier_after(&mut self, rounds: &Rounds, round: usize, steps: usize) {
        self.push(Action::AwaitSteps(steps));
        if round > 0 {
            return self.push(Action::Barrier);
        }
        self.push(Action::CompareCalls(rounds.call.signature));
        if let blocks @ Blocks::Uneven(_) = &rounds.call.request.blocks {
            self.push(Action::CompareCounts(blocks.uneven_counts()));
        }
    }
}
