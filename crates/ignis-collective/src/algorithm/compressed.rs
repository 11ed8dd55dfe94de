//! The all-reduce that sends block-scaled int8 between domains.
//!
//! As in the hierarchical algorithms, each leader reduces one slice within its domain, exactly. That slice has a
//! part for each domain, whose leader owns it. A leader quantises the other parts and sends them to their owners.
//! An owner adds them to its own in f32, quantises the sum, and sends it back. Every leader, the owner too, then
//! dequantises the same bytes, so all ranks get the same bits.
//!
//! A fragment is cut into chunks, which follow each other through these stages two rounds apart. Each round then
//! has one message to each peer, and the arithmetic of some chunks overlaps the transfer of others.

use ignis_reduce::{BLOCK, quantised_bytes};

use super::cost::SCRATCH_BYTES;
use super::{Algorithm, Area, Conversion, Estimate, Model, RankView, Schedule, Span};

/// The most elements of a chunk that one leader handles. It holds the partial results of two chunks at once.
const LONGEST_SLICE: usize = SCRATCH_BYTES / size_of::<f32>() / 2;
/// A pipeline of fewer chunks spends much of its time filling and draining.
const FEWEST_CHUNKS: usize = 8;
/// This bounds the length of a schedule.
const MOST_CHUNKS: usize = 16;

type Stage = fn(&Chunk, &mut Schedule);

/// The round in which the first chunk passes each stage. Two stages that send to the same peers differ by an odd
/// number. A scratch span has two copies if the next chunk writes it before this one has finished reading it.
const STAGES: [(usize, Stage); 7] = [
    (0, |chunk, schedule| chunk.reduce_locally(schedule)),
    (1, |chunk, schedule| chunk.quantise(schedule)),
    (2, |chunk, schedule| chunk.send_to_owners(schedule)),
    (3, |chunk, schedule| chunk.add(schedule)),
    (5, |chunk, schedule| chunk.exchange_sums(schedule)),
    (6, |chunk, schedule| chunk.dequantise(schedule)),
    (7, |chunk, schedule| chunk.share_locally(schedule)),
];

pub(super) struct Compressed {
    /// A leader's slice of a chunk is not made shorter than this for the sake of pipelining.
    pub shortest_slice: usize,
}

pub(super) const COMPRESSED: Compressed = Compressed { shortest_slice: 128 << 10 };

impl Algorithm for Compressed {
    fn name(&self) -> &'static str {
        "int8"
    }

    fn estimate(&self, model: &Model) -> Option<Estimate> {
        let leaders = model.topology.smallest_domain;
        let remote =
            model.remote.round(model.domains - 1.0, quantised_bytes(model.count) as f64 / model.domains);
        let time = 2.0 * (model.within_domains(model.bytes / leaders as f64) + remote);
        Some(Estimate { max_len: MOST_CHUNKS * LONGEST_SLICE * leaders, time })
    }

    fn write(&self, view: &RankView, schedule: &mut Schedule) {
        let (len, leaders) = (view.fragment.len(), view.topology.smallest_domain);
        let slice_len = (len / leaders / FEWEST_CHUNKS).clamp(self.shortest_slice, LONGEST_SLICE);
        let count = len.div_ceil(slice_len * leaders).max(1);
        let chunk = |index| Chunk {
            view,
            input: whole_blocks(view.input(), index, count),
            copy: index % 2,
            room: whole_blocks(whole_blocks(view.input(), 0, count), 0, leaders).len,
        };
        for round in 0..2 * count + STAGES[STAGES.len() - 1].0 {
            for (first_round, stage) in STAGES {
                let since =
                    round.checked_sub(first_round).filter(|since| since % 2 == 0 && since / 2 < count);
                if let Some(since) = since {
                    stage(&chunk(since / 2), schedule);
                }
            }
            schedule.end_round();
        }
    }
}

/// One of `parts` slices that start at a multiple of the block. None is longer than the first.
fn whole_blocks(span: Span, index: usize, parts: usize) -> Span {
    let step = span.len.div_ceil(parts).next_multiple_of(BLOCK);
    span.part((index * step).min(span.len)..((index + 1) * step).min(span.len))
}

fn output_for(input: Span) -> Span {
    Span { area: Area::Output, ..input }
}

/// The places in [`Area::Staging`] for quantised data, in their order there.
#[derive(Clone, Copy)]
enum Place {
    /// This domain's parts, for their owners.
    Outgoing,
    /// The other domains' operands of the part that this rank owns.
    Incoming,
    /// The other owners' sums.
    Sums,
    /// The two copies of this owner's sum.
    OwnSum,
}

/// One rank's view of one chunk.
struct Chunk<'a> {
    view: &'a RankView<'a>,
    input: Span,
    /// Which copy of a scratch span it uses, where there are two.
    copy: usize,
    /// The longest slice of any chunk of the fragment, for which scratch is laid out.
    room: usize,
}

impl Chunk<'_> {
    fn slice(&self, leader: usize) -> Span {
        whole_blocks(self.input, leader, self.view.topology.smallest_domain)
    }

    /// This rank's slice, if it is a leader.
    fn own_slice(&self) -> Option<Span> {
        let local_rank = self.view.topology.positions[self.view.rank].1;
        (local_rank < self.view.topology.smallest_domain).then(|| self.slice(local_rank))
    }

    /// The other leaders of this domain, each with its slice.
    fn local_leaders(&self) -> impl Iterator<Item = (usize, Span)> {
        let leaders = self.view.local_ranks().iter().take(self.view.topology.smallest_domain).enumerate();
        leaders.filter(|(_, rank)| **rank != self.view.rank).map(|(leader, &rank)| (rank, self.slice(leader)))
    }

    /// The part of this rank's slice that the domain `steps` after its own has, and that domain's leader.
    fn part(&self, steps: usize) -> Option<(usize, Span)> {
        let (domains, (own, local_rank)) =
            (&self.view.topology.domains, self.view.topology.positions[self.view.rank]);
        let (slice, domain) = (self.own_slice()?, (own + steps) % domains.len());
        Some((domains[domain][local_rank], whole_blocks(slice, domain, domains.len())))
    }

    /// The other domains' owners and their parts, numbered from 0. A rank that is no leader has none.
    fn owners(&self) -> impl Iterator<Item = (usize, (usize, Span))> {
        (1..self.view.topology.domains.len()).filter_map(|steps| self.part(steps)).enumerate()
    }

    /// Where the domain's sum of a part of this rank's slice lies. A rank that is alone has only its input.
    fn local_sum(&self, part: Span) -> Span {
        match self.own_slice().filter(|_| self.view.local_ranks().len() > 1) {
            Some(slice) => {
                Span { area: Area::Partial, start: self.copy * self.room + part.start - slice.start, ..part }
            }
            None => part,
        }
    }

    /// The staging elements that `count` elements fill once they are quantised.
    fn quantised_len(&self, count: usize) -> usize {
        quantised_bytes(count) / self.view.request.data_type.size()
    }

    /// The staging elements from one entry of a place to the next.
    fn stride(&self) -> usize {
        self.quantised_len(self.room.div_ceil(self.view.topology.domains.len()))
    }

    /// Entry `index` of a place, for the quantised form of `part`.
    fn staged(&self, place: Place, index: usize, part: Span) -> Span {
        let entry = place as usize * (self.view.topology.domains.len() - 1) + index;
        Span { area: Area::Staging, start: entry * self.stride(), len: self.quantised_len(part.len) }
    }

    fn reduce_locally(&self, schedule: &mut Schedule) {
        for (leader, slice) in self.local_leaders() {
            schedule.send(leader, slice);
        }
        if let Some(slice) = self.own_slice().filter(|&slice| self.local_sum(slice) != slice) {
            let operands = self.view.operands(self.view.local_ranks().iter().copied(), slice);
            schedule.reduce(self.local_sum(slice), operands);
        }
    }

    /// Quantises the domain's sum of `part`, with the first `others` incoming operands added to it.
    fn quantise_sum(&self, part: Span, others: usize, into: Span) -> Conversion {
        let (own, first_other) = (self.local_sum(part), self.staged(Place::Incoming, 0, part));
        Conversion::Quantise { into, own, first_other, others, stride: self.stride(), position: part.start }
    }

    fn quantise(&self, schedule: &mut Schedule) {
        for (index, (_, part)) in self.owners() {
            schedule.convert(self.quantise_sum(part, 0, self.staged(Place::Outgoing, index, part)));
        }
    }

    fn send_to_owners(&self, schedule: &mut Schedule) {
        let Some((_, own)) = self.part(0) else { return };
        for (index, (owner, part)) in self.owners() {
            schedule.send(owner, self.staged(Place::Outgoing, index, part));
            schedule.receive(owner, self.staged(Place::Incoming, index, own));
        }
    }

    fn add(&self, schedule: &mut Schedule) {
        let Some((_, own)) = self.part(0) else { return };
        schedule.convert(self.quantise_sum(
            own,
            self.owners().count(),
            self.staged(Place::OwnSum, self.copy, own),
        ));
    }

    fn exchange_sums(&self, schedule: &mut Schedule) {
        let Some((_, own)) = self.part(0) else { return };
        for (index, (owner, part)) in self.owners() {
            schedule.send(owner, self.staged(Place::OwnSum, self.copy, own));
            schedule.receive(owner, self.staged(Place::Sums, index, part));
        }
    }

    fn dequantise(&self, schedule: &mut Schedule) {
        let own = self.part(0).map(|(_, own)| (Place::OwnSum, self.copy, own));
        for (place, index, part) in
            self.owners().map(|(index, (_, part))| (Place::Sums, index, part)).chain(own)
        {
            schedule.convert(Conversion::Dequantise {
                into: output_for(part),
                from: self.staged(place, index, part),
            });
        }
    }

    fn share_locally(&self, schedule: &mut Schedule) {
        if let Some(slice) = self.own_slice() {
            for &peer in self.view.local_ranks().iter().filter(|&&peer| peer != self.view.rank) {
                schedule.send(peer, output_for(slice));
            }
        }
        for (leader, slice) in self.local_leaders() {
            schedule.receive(leader, output_for(slice));
        }
    }
}
