//! How some of a communicator's ranks learn each other's new ports, with no help from the rest.
//!
//! Each member sends its port to the first member, the leader, which sends the whole list back.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::contacts::Contacts;
use super::detector::Output;
use super::message::Message;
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
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum SubgroupStep {
    Join(u32),
    /// The member's timeout has passed.
    GiveUp(Duration),
    /// The port that the receiver joined with, and all members' ports.
    Formed(u32, Result<Vec<u32>, WireError>),
}

#[derive(Default)]
pub struct Subgroups {
    /// As a leader: the ports of the members that have joined.
    forming: BTreeMap<Subgroup, BTreeMap<usize, u32>>,
    /// As a member: the leader that each of this rank's ports waits for.
    waiting: BTreeMap<u32, usize>,
    formed: Vec<Output>,
}

impl Subgroups {
    pub fn join(&mut self, subgroup: Subgroup, port: u32, contacts: &mut Contacts) {
        self.waiting.insert(port, subgroup.members[0]);
        self.send(subgroup.members[0], subgroup, SubgroupStep::Join(port), contacts);
    }

    pub fn give_up(&mut self, subgroup: Subgroup, limit: Duration, contacts: &mut Contacts) {
        self.send(subgroup.members[0], subgroup, SubgroupStep::GiveUp(limit), contacts);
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
            SubgroupStep::GiveUp(limit) => {
                let missing = self.missing(&subgroup);
                if !missing.is_empty() {
                    let message =
                        format!("{} did not join the subgroup within {limit:?}", name_ranks(&missing));
                    self.end(&subgroup, Some(Error::about(ErrorKind::Timeout, missing, message)), contacts);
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
        let lost = |rank| {
            Error::about(
                ErrorKind::RankLost,
                [rank],
                format!("rank {rank} is gone, so the subgroup cannot form"),
            )
        };
        for subgroup in self.forming.keys().cloned().collect::<Vec<_>>() {
            let missing = self.missing(&subgroup);
            missing.iter().for_each(|&member| contacts.watch(member));
            let gone = subgroup.members.iter().copied().find(|&member| contacts.is_gone(member));
            if missing.is_empty() || gone.is_some() {
                self.end(&subgroup, gone.map(lost), contacts);
            }
        }
        self.waiting.retain(|&port, &mut leader| {
            let is_gone = contacts.is_gone(leader);
            outputs.extend(is_gone.then(|| Output::Subgroup(port, Err(lost(leader)))));
            !is_gone
        });
        outputs.append(&mut self.formed);
    }
}
