//! All-reduce in O(log N) rounds, between members whose numbers differ in one bit.
//!
//! The *core* is the largest power of two of members. Each member beyond it hands its data to one
//! inside, and is handed the result. *Doubling* swaps everything, for log N rounds. *Halving* swaps
//! half of what is left and then retraces its steps: twice the rounds, but only twice the data in all.
//! Partners compute `a op b` and `b op a`, which have the same bits.

use super::{Operand, Schedule, Span, Team};

impl Team<'_> {
    /// Reduces every member's `partial` into `result`. The team has at least two members.
    pub(super) fn butterfly(&self, schedule: &mut Schedule, partial: Span, result: Span, halves: bool) {
        let core = 1 << self.size.ilog2();
        let outsider = (self.member ^ core < self.size).then(|| (self.rank_of)(self.member ^ core));
        match outsider {
            Some(insider) if self.member >= core => {
                schedule.feed(insider, partial);
                schedule.end_round();
                schedule.receive(insider, result);
                return schedule.end_round();
            }
            Some(rank) => {
                schedule.reduce(partial, [Operand::Own(partial), Operand::Peer { rank, partial: true }]);
                schedule.end_round();
            }
            None => {}
        }
        if halves {
            self.halve(schedule, core / 2, partial, result);
        } else {
            self.double(schedule, core, partial, result);
        }
        if let Some(outsider) = outsider {
            schedule.feed(outsider, result);
            schedule.end_round();
        }
    }

    fn double(&self, schedule: &mut Schedule, core: usize, partial: Span, result: Span) {
        for bit in (0..core.ilog2()).rev() {
            let rank = (self.rank_of)(self.member ^ 1 << bit);
            let into = if bit == 0 { result } else { partial };
            schedule.feed(rank, partial);
            schedule.reduce(into, [Operand::Own(partial), Operand::Peer { rank, partial: true }]);
            schedule.end_round_overwriting(into == partial);
        }
    }

    fn halve(&self, schedule: &mut Schedule, distance: usize, partial: Span, result: Span) {
        let rank = (self.rank_of)(self.member ^ distance);
        let kept = usize::from(self.member & distance != 0);
        let (own, own_result) = (partial.slice(kept, 2), result.slice(kept, 2));
        schedule.feed(rank, partial.slice(1 - kept, 2));
        let into = if distance == 1 { own_result } else { own };
        schedule.reduce(into, [Operand::Own(own), Operand::Peer { rank, partial: true }]);
        schedule.end_round();
        if distance > 1 {
            self.halve(schedule, distance / 2, own, own_result);
        }
        schedule.feed(rank, own_result);
        schedule.receive(rank, result.slice(1 - kept, 2));
        schedule.end_round();
    }
}
