//! How some of a communicator's ranks learn each other's new ports, with no help from the rest.
//!
//! Each member sends its port to the first member, the leader, which sends the whole list back.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::contacts::Contacts;
use super::detector::Output;
use super::message::{GiveUp, Message};
use crate::base::error::{WireError, name_ranks};
use crate::{Error, ErrorKind};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Subgroup {
    pub name: String,
    pub members: Vec<usize>,
}

impl Subgroup {
    /// Whether the members are different ranks of a communicator of `size`, with `rank` among them.
    pub fn is_valid(&self, rank: usize, size: usize) -> bool {
        let distinct: BTreeSet<_> = self.members.iter().filter(|&&member| member < size).collect();
        distinct.len() == self.members.len() && distinct.contains(&rank)
    }

    /// The error if any members are gone. It names them all, since one may have left only because another died.
    fn loss(&self, contacts: &Contacts) -> Option<Error> {
        let gone = Vec::from_iter(self.members.iter().copied().filter(|&member| contacts.is_gone(member)));
        let message = (!gone.is_empty())
            .then(|| format!("the subgroup cannot form, because it has lost {}", name_ranks(&gone)))?;
        Some(Error::about(ErrorKind::RankLost, gone, message))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum SubgroupStep {
    Join(u32),
    GiveUp(GiveUp),
    /// The port that the receiver joined with, and all members' ports.
    Formed(u32, Result<Vec<u32>, WireError>),
}

#[derive(Default)]
pub struct Subgroups {
    /// As a leader: the ports of the members that have joined.
    forming: BTreeMap<Subgroup, BTreeMap<usize, u32>>,
    /// As a member: the subgroup that each of this rank's ports waits for.
    waiting: BTreeMap<u32, Subgroup>,
    formed: Vec<Output>,
}

impl Subgroups {
    pub fn join(&mut self, subgroup: Subgroup, port: u32, contacts: &mut Contacts) {
        self.waiting.insert(port, subgroup.clone());
        self.send(subgroup.members[0], subgroup, SubgroupStep::Join(port), contacts);
    }

    pub fn give_up(&mut self, subgroup: Subgroup, why: GiveUp, contacts: &mut Contacts) {
        self.send(subgroup.members[0], subgroup, SubgroupStep::GiveUp(why), contacts);
    }

    fn send(&mut self, to: usize, subgroup: Subgroup, step: SubgroupStep, contacts: &mut Contacts) {
        if to == contacts.rank {
            self.hear(to, subgroup, step, contacts);
        } else {
            contacts.send(to, Message::Subgroup(subgroup, step));
        }
    }

    pub fn hear(&mut self, peer: usize, subgroup: Subgroup, step: SubgroupStep, contacts: &mut Contacts) {
        match step {
            _ if !subgroup.is_valid(peer, contacts.size) => {}
            SubgroupStep::Join(port) => drop(self.forming.entry(subgroup).or_default().insert(peer, port)),
            SubgroupStep::GiveUp(why) => {
                let missing = self.missing(&subgroup);
                if !missing.is_empty() {
                    let error = match why {
                        GiveUp::TimedOut(limit) => {
                            let message = format!(
                                "{} did not join the subgroup within {limit:?}",
                                name_ranks(&missing)
                            );
                            Error::about(ErrorKind::Timeout, missing, message)
                        }
                        GiveUp::Aborted => Error::about(
                            ErrorKind::Aborted,
                            [peer],
                            format!("rank {peer} aborted the subgroup"),
                        ),
                    };
                    self.end(&subgroup, Some(error), contacts);
                }
            }
            SubgroupStep::Formed(port, outcome) => {
                if outcome.as_ref().is_ok_and(|ports| ports.len() != subgroup.members.len()) {
                    return;
                }
                self.formed.extend(
                    self.waiting.remove(&port).map(|_| Output::Subgroup(port, outcome.map_err(Error::from))),
                );
            }
        }
    }

    /// The name of a subgroup that this rank waits for, and for whom. Only the leader knows who is missing.
    pub fn awaited(&self) -> Option<(&str, Vec<usize>)> {
        let subgroup = self.waiting.values().next()?;
        let leads = self.forming.contains_key(subgroup);
        Some((&subgroup.name, if leads { self.missing(subgroup) } else { vec![subgroup.members[0]] }))
    }

    /// The members that have yet to join a subgroup that is forming.
    fn missing(&self, subgroup: &Subgroup) -> Vec<usize> {
        let is_missing =
            |member: &usize| self.forming.get(subgroup).is_some_and(|ports| !ports.contains_key(member));
        subgroup.members.iter().copied().filter(is_missing).collect()
    }

    fn end(&mut self, subgroup: &Subgroup, error: Option<Error>, contacts: &mut Contacts) {
        let joined = self.forming.remove(subgroup).unwrap_or_default();
        let outcome = match error {
            Some(error) => Err((&error).into()),
            None => Ok(subgroup.members.iter().map(|member| joined[member]).collect()),
        };
        for (member, port) in joined {
            self.send(member, subgroup.clone(), SubgroupStep::Formed(port, outcome.clone()), contacts);
        }
    }

    pub fn advance(&mut self, contacts: &mut Contacts, outputs: &mut Vec<Output>) {
        for subgroup in self.forming.keys().cloned().collect::<Vec<_>>() {
            let missing = self.missing(&subgroup);
            missing.iter().for_each(|&member| contacts.watch(member));
            let loss = subgroup.loss(contacts);
            if missing.is_empty() || loss.is_some() {
                self.end(&subgroup, loss, contacts);
            }
        }
        self.waiting.retain(|&port, subgroup| {
            let Some(loss) = subgroup.loss(contacts).filter(|_| contacts.is_gone(subgroup.members[0])) else {
                return true;
            };
            outputs.push(Output::Subgroup(port, Err(loss)));
            false
        });
        outputs.append(&mut self.formed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::membership::contacts::Absence;

    #[test]
    fn a_leader_that_left_does_not_hide_the_member_that_died() {
        let (mut subgroups, mut contacts, mut outputs) =
            (Subgroups::default(), Contacts::new(2, 3, Default::default()), Vec::new());
        contacts.mark(1, Absence::Exited);
        subgroups.join(Subgroup { name: "all".into(), members: vec![0, 1, 2] }, 7, &mut contacts);
        contacts.mark(0, Absence::Exited);
        subgroups.advance(&mut contacts, &mut outputs);
        let [Output::Subgroup(7, Err(error))] = &outputs[..] else { panic!("the subgroup did not fail") };
        assert_eq!(error.ranks(), [0, 1]);
    }
}
