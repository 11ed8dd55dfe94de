//! Turns a call into the arguments of its kernel. This is arithmetic with no I/O.

#![forbid(unsafe_code)]

use ignis_cuda::collective::{Header, Launch, Part, options};
use ignis_cuda::step::THREADS;

use super::Signals;
use crate::gpu::plan::{Factor, format_of, operator_of};
use crate::model::call::{Checked, Region};
use crate::model::signature::{Collective, Signature};
use crate::{Op, model::request::Blocks};

/// A call, which may take several launches.
pub(in crate::gpu) struct CallLaunches {
    pub(super) launch: Launch,
    /// The length of the longest part on any rank, and how much of each part one launch takes.
    pub(super) longest: u64,
    pub(super) span: u64,
    /// How many parts of that length there are.
    pub(super) parts: u64,
}

/// What the ranks compare. `ordinal` counts the communicator's collectives, refused ones too.
pub(in crate::gpu) fn header(ordinal: u64, signature: Signature, uneven_counts: &[usize]) -> Header {
    let digest = |counts: &[usize]| {
        let bytes: Vec<u8> = counts.iter().flat_map(|&count| (count as u64).to_le_bytes()).collect();
        u64::from_le_bytes(blake3::hash(&bytes).as_bytes().as_chunks().0[0])
    };
    [
        ordinal,
        signature.code,
        signature.count,
        if uneven_counts.is_empty() { 0 } else { digest(uneven_counts) },
    ]
}

impl Signals {
    /// Whether the kernel can run a call. It has no scan, and in the other calls a rank does not know how long the
    /// other ranks' parts are.
    pub(in crate::gpu) fn takes(&self, call: &Checked) -> bool {
        matches!(call.request.blocks, Blocks::Even(_)) && !call.request.collective.scans()
            || matches!(call.request.collective, Collective::AllGather | Collective::ReduceScatter)
    }

    pub(in crate::gpu) fn describe(
        &self,
        call: &Checked,
        factor: Option<Factor>,
        header: Header,
        poisons: bool,
    ) -> CallLaunches {
        let is_two_shot = self.template.size > 2 && call.input.bytes as u64 > self.two_shot_above;
        self.describe_as(call, factor, header, poisons, is_two_shot)
    }

    pub(super) fn describe_as(
        &self,
        call: &Checked,
        factor: Option<Factor>,
        header: Header,
        poisons: bool,
        prefers_two_shot: bool,
    ) -> CallLaunches {
        use Collective::*;
        let (request, mut launch) = (&call.request, Launch { header, ..self.template });
        let (collective, rank, size) = (request.collective, launch.rank as usize, launch.size as usize);
        let is_two_shot = prefers_two_shot && collective == AllReduce;
        let slice_bytes = call.input.bytes.div_ceil(size).next_multiple_of(16);
        let range_of = |owner: usize| match is_two_shot {
            true => {
                call.input.bytes.min(owner * slice_bytes)..call.input.bytes.min((owner + 1) * slice_bytes)
            }
            false => {
                let (block, width) = (request.blocks.of(owner, false), request.data_type.size());
                block.start * width..block.end * width
            }
        };
        let whole = |region: Region, index: usize| Part {
            address: region.address(),
            bytes: region.bytes as u64,
            index: index as u64,
        };
        let block = |region: Region, owner: usize| {
            let range = if region.is_empty() { 0..0 } else { range_of(owner) };
            whole(Region::new(region.start.wrapping_add(range.start), range.len()), owner)
        };
        // Either each peer reads a slice that is meant for it, or all read the same.
        let is_personal = is_two_shot || matches!(collective, ReduceScatter | AllToAll | Scatter);
        let own_slice = if is_personal { rank } else { 0 };
        let own_input = if is_personal { block(call.input, rank) } else { whole(call.input, 0) };
        // Starting with the next rank spreads the load.
        let ranks = || (1..=size).map(move |turn| (rank + turn) % size);

        let mut publish = |part: Part| {
            launch.inputs[launch.input_count as usize] = part;
            launch.input_count += u32::from(part.bytes > 0);
        };
        match is_personal {
            true => ranks()
                .filter(|&it| it != rank || factor.is_some())
                .for_each(|it| publish(block(call.input, it))),
            false => publish(own_input),
        }
        let mut collect = |part: Part| {
            let is_in_place = part.index == rank as u64 && (is_two_shot || part.address == own_input.address);
            launch.outputs[launch.output_count as usize] = part;
            launch.output_count += u32::from(part.bytes > 0 && !is_in_place);
        };
        match collective {
            Broadcast | Scatter => collect(whole(call.output, request.root)),
            AllGather | Gather | AllToAll => ranks().for_each(|owner| collect(block(call.output, owner))),
            AllReduce if is_two_shot => {
                ranks().for_each(|owner| collect(block(call.output, owner)));
                launch.reduced = block(call.output, rank);
            }
            AllReduce | Reduce | ReduceScatter => launch.reduced = whole(call.output, own_slice),
            Barrier => {}
            Scan | ExclusiveScan => unreachable!("`takes` refuses a scan"),
        }

        let slices = if is_personal { size + usize::from(is_two_shot) } else { 1 };
        launch.slice_bytes = launch.slot_bytes.map(|bytes| bytes / slices as u64 / 16 * 16);
        launch.result_slice = if is_two_shot { size } else { own_slice } as u32;
        launch.own_input = own_input.address;
        (launch.operator, launch.format) = (operator_of(request.op), format_of(request.data_type));
        launch.divisor = if request.op == Op::Avg { launch.size } else { 1 };
        match factor {
            Some(Factor::Value(bits)) => launch.factor_bits = u64::from_le_bytes(bits),
            Some(Factor::OnDevice(address)) => launch.factor = address,
            None => {}
        }
        for (is_set, option) in [
            (is_two_shot, options::TWO_SHOT),
            (factor.is_some(), options::SCALED),
            (poisons, options::POISONS),
        ] {
            launch.options |= if is_set { option } else { 0 };
        }
        let parts = if is_personal || matches!(collective, AllGather | Gather) { size } else { 1 };
        let longest = (0..parts).map(|owner| range_of(owner).len() as u64).max().unwrap_or(0);
        let span = (self.most_bytes / parts as u64 / 16 * 16).max(16);
        CallLaunches { launch, longest, span, parts: parts as u64 }
    }

    /// Moves a launch on to the next `span` bytes of each part, and returns the number of its blocks.
    pub(super) fn divide(&self, launch: &mut Launch, longest: u64, span: u64, parts: u64) -> u32 {
        /// The shared window costs three more exchanges, so it pays only if it saves more rounds than that.
        const MOST_ROUNDS_IN_OWN_SLOTS: u64 = 4;
        (launch.begin, launch.end) = (launch.end, longest.min(launch.end.saturating_add(span)));
        let (len, least_for_a_block) =
            (launch.end - launch.begin, launch.slot_bytes[0].min(16 * u64::from(THREADS)));
        let blocks = (len * parts).div_ceil(least_for_a_block).clamp(1, self.channels as u64);
        launch.share = len.div_ceil(blocks).max(1).next_multiple_of(16);
        launch.options &= !options::TRIES_SHARED_WINDOW;
        if self.shared.is_some() && launch.share > MOST_ROUNDS_IN_OWN_SLOTS * launch.slice_bytes[0] {
            launch.options |= options::TRIES_SHARED_WINDOW;
        }
        len.div_ceil(launch.share).max(1) as u32
    }
}
