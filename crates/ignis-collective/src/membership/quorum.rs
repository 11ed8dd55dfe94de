//! The majority rule: whether the voters of a shrink may go on, and which of them.
//!
//! A *quorum* outnumbers the absent ranks that may have gone on elsewhere. No rank counts the end of one that has
//! accepted a proposal without it as an exit, so each of two groups would have to outnumber the other.

use std::collections::{BTreeMap, BTreeSet};

use super::contacts::{Absence, Doubt};
use super::message::View;
use crate::base::error::name_ranks;
use crate::{Error, ErrorKind};

pub struct Tally {
    pub voters: Vec<usize>,
    /// Each with the best evidence that any voter has.
    pub absent: Vec<(usize, Absence)>,
    /// The absent ranks that may have gone on elsewhere.
    doubtful: Vec<usize>,
    /// Ranks that only equal the voters cannot have gone on, unless by this same rule. If one of them has closed,
    /// it did so before any voter here could, so they cannot have used the rule.
    wins_tie: bool,
}

impl Tally {
    pub fn new<'a>(voters: Vec<usize>, absent: &[usize], views: impl Iterator<Item = &'a View>) -> Self {
        let strength = |absence| match absence {
            Absence::Silent => 0,
            Absence::Refused => 1,
            Absence::ExitedLate => 2,
            Absence::Exited => 3,
        };
        let mut evidence: BTreeMap<_, _> = absent.iter().map(|&rank| (rank, Absence::Silent)).collect();
        let mut doubt = Doubt::None;
        for view in views {
            doubt = doubt.max(view.doubt);
            for &(rank, absence) in &view.absences {
                if let Some(best) = evidence.get_mut(&rank).filter(|it| strength(**it) < strength(absence)) {
                    *best = absence;
                }
            }
        }
        let has_exited = |absence| match absence {
            Absence::Exited => doubt < Doubt::FalseExit,
            // Ranks go on without others only after a silence. With no sign of one, a closed port is an exit.
            Absence::Refused => doubt < Doubt::Silence,
            Absence::Silent | Absence::ExitedLate => false,
        };
        Self {
            voters,
            doubtful: evidence.iter().filter(|(_, it)| !has_exited(**it)).map(|(&rank, _)| rank).collect(),
            wins_tie: doubt < Doubt::FalseExit && evidence.values().any(|&it| it == Absence::ExitedLate),
            absent: evidence.into_iter().collect(),
        }
    }

    /// Whether the voters are a quorum even if no rank has exited.
    pub fn is_majority_of_all(&self) -> bool {
        self.voters.len() > self.absent.len()
    }

    pub fn is_beyond_doubt(&self) -> bool {
        self.is_majority_of_all() && self.doubtful.is_empty()
    }

    pub fn is_quorum(&self) -> bool {
        self.voters.len() + usize::from(self.wins_tie) > self.doubtful.len()
    }

    /// Whether the other voters would be a quorum if so many of the absent ranks joined them.
    pub fn is_quorum_without_leader(&self, joining: usize) -> bool {
        self.voters.len() + 2 * joining > self.doubtful.len() + 2
    }

    /// The voters that go on. Two that cannot reach each other would fail the new communicator too, and so on for
    /// ever. So those in the most such pairs are left out, as long as the rest would be a quorum by themselves.
    pub fn members<'a>(&self, view_of: impl Fn(usize) -> &'a View) -> Vec<usize> {
        let mut members = self.voters.clone();
        let mut pairs = BTreeSet::new();
        for &voter in &members {
            let lost = view_of(voter).absences.iter().filter(|(rank, _)| members.binary_search(rank).is_ok());
            pairs.extend(lost.map(|&(rank, _)| [voter.min(rank), voter.max(rank)]));
        }
        while 2 * (members.len() - 1) > self.voters.len() + self.doubtful.len() {
            let mut counts = BTreeMap::<usize, usize>::new();
            pairs.iter().flatten().for_each(|&rank| *counts.entry(rank).or_default() += 1);
            let Some((worst, _)) = counts.into_iter().max_by_key(|&(_, count)| count) else { break };
            members.retain(|&rank| rank != worst);
            pairs.retain(|pair| !pair.contains(&worst));
        }
        members
    }

    pub fn refusal(&self) -> Error {
        let message = format!(
            "only {} of the {} ranks that may be alive can be reached, and {} may go on without them; \
             stop here, or shrink with allow_minority if they are known to be dead",
            self.voters.len(),
            self.voters.len() + self.doubtful.len(),
            name_ranks(&self.doubtful),
        );
        Error::about(ErrorKind::NoMajority, self.doubtful.clone(), message)
    }
}
