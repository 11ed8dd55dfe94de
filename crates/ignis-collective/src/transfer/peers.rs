//! Begins an agent's sessions, as their initiator or as their owner, and ends them.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::{Arc, Weak, mpsc};

use super::MOST_PEERS;
use super::agent::{AgentState, LONGEST_NAME, closed, reserve_port};
use super::initiator::Initiator;
use super::mailbox::Mailbox;
use super::meeting::{Meeting, Member, describe};
use super::owner::Owner;
use super::session::Session;
use super::ticket::Contact;
use super::wire::{Introduction, Message, Route};
use crate::base::{lock, log, random};
use crate::endpoint::{Admission, InterfaceAddress, Opening, Port, PortWaker};
use crate::net::{Binding, Key, encode};
use crate::{Error, ErrorKind, Result};

#[derive(Default)]
pub struct Peers {
    /// The listening port, until the agent is closed.
    pub port: Option<Port>,
    /// The port from which it opens its own tickets, since an interface cannot be its own peer.
    second_port: Option<Port>,
    served: Vec<Arc<Session<Owner>>>,
    /// By the ids of their owners.
    used: BTreeMap<u128, Attachment>,
    /// Those that have been replaced there, and may have transfers left to fail.
    replaced: Vec<Attachment>,
}

/// A session that stays open for as long as a remote region has a clone of this.
pub type Attachment = Arc<Arc<Session<Initiator>>>;

impl AgentState {
    fn route(&self, owner: &Contact) -> Result<Route> {
        let both =
            |is_local| self.contact.address.has_transport(is_local) && owner.address.has_transport(is_local);
        let apart = |why: &str| {
            let message = format!(
                "cannot reach {}: {why}; use auto at both ends",
                describe(&owner.profile, &owner.address)
            );
            Err(Error::new(ErrorKind::InvalidSetting, message))
        };
        match &self.catalog.rdma {
            _ if both(true)
                && owner.profile.host == self.contact.profile.host
                && owner.address.is_visible() =>
            {
                Ok(Route::Local)
            }
            _ if !both(false) => {
                apart("one of the two has IGNIS_TRANSPORT=shm, and they cannot share memory")
            }
            Some(_) if owner.profile.has_rdma => Ok(Route::Rdma),
            Some(rdma) if rdma.is_required() => {
                apart("this agent has IGNIS_TRANSPORT=rdma, and that one has no adapter")
            }
            _ => Ok(Route::Tcp),
        }
    }

    /// The session with an owner, which is begun if there is none.
    pub(super) fn attach(self: &Arc<Self>, owner: &Contact) -> Result<Attachment> {
        let is_own = owner.address.id == self.contact.address.id;
        // Reserving and dropping a port wait for the endpoint thread, which takes the lock.
        let reserve = || reserve_port(&self.settings, Some(Binding::loopback()), Key::new(&random::<32>()));
        let mut spare = (is_own && lock(&self.peers).second_port.is_none()).then(reserve).transpose()?;
        let Peers { port, second_port, used, replaced, .. } = &mut *lock(&self.peers);
        let mut port = port.as_ref().ok_or_else(closed)?;
        if is_own {
            *second_port = second_port.take().or_else(|| spare.take());
            port = second_port.as_ref().ok_or_else(closed)?;
        }
        if let Some(known) = used.get(&owner.address.id).filter(|it| !it.mailbox.has_ended()) {
            return Ok(Arc::clone(known));
        }
        used.retain(|_, session| !session.has_finished());
        replaced.retain(|session| !session.has_finished());
        if used.len() >= MOST_PEERS {
            let message = format!(
                "an agent has the regions of at most {MOST_PEERS} peers open; drop some remote regions"
            );
            return Err(Error::new(ErrorKind::InvalidUsage, message));
        }
        let (route, gate) =
            (self.route(owner)?, self.catalog.gates.take().map_err(|it| Error::system("open a ticket", it))?);
        let rdma = self
            .catalog
            .rdma
            .clone()
            .filter(|_| route == Route::Rdma)
            .map(|it| (it, self.settings.peer_timeout));
        let introduction = encode(&Introduction { profile: self.contact.profile.clone(), route });
        let (address, mut begun) = (port.address(), None);
        port.connect(Key::new(&owner.key), introduction, |port| {
            let (own, peer) = (self.member(address, port.port), describe(&owner.profile, &owner.address));
            let other = Member {
                profile: &owner.profile,
                address: Arc::new(owner.address.clone()),
                port: owner.port,
            };
            let new =
                |mailbox| Initiator::new(mailbox, address.id, gate, Arc::clone(&self.catalog.copier), rdma);
            let session = begun.insert(Session::new(&self.worker, port, peer, new));
            Meeting::open(&session.mailbox, Some(Arc::downgrade(self)), [own, other], route, &self.settings)
        });
        let attachment = Arc::new(begun.expect("the port has been opened"));
        replaced.extend(used.insert(owner.address.id, Arc::clone(&attachment)));
        Ok(attachment)
    }

    fn member(&self, address: &InterfaceAddress, port: u32) -> Member<'_> {
        Member { profile: &self.contact.profile, address: Arc::new(address.clone()), port }
    }

    pub(super) fn end_if_unused(&self, owner: u128, mailbox: &Mailbox) {
        let peers = lock(&self.peers);
        if peers.used.get(&owner).is_some_and(|attachment| Arc::strong_count(attachment) == 1) {
            mailbox.end(closed());
        }
    }

    /// Ends all sessions, and returns once their peers have been told.
    pub fn close(&self) {
        if self.is_inherited() {
            return;
        }
        let Peers { port, second_port: _second_port, served, used, replaced } =
            std::mem::take(&mut *lock(&self.peers));
        let (cause, (sender, all_closed)) = (closed(), mpsc::channel());
        used.values().chain(&replaced).for_each(|session| session.close(&cause, sender.clone()));
        served.iter().for_each(|session| session.close(&cause, sender.clone()));
        self.catalog.notes.close();
        self.worker.stop();
        self.catalog.copier.stop();
        drop(sender);
        log::flush();
        if port.as_ref().is_some_and(|port| !port.lease().endpoint.is_this_thread()) {
            let _ = all_closed.recv();
        }
    }
}

impl Admission for Weak<AgentState> {
    fn admit(
        &self,
        port: PortWaker,
        (address, far): (Arc<InterfaceAddress>, u32),
        introduction: &[u8],
    ) -> Option<Opening> {
        let agent = self.upgrade()?;
        let Introduction { profile, route } = postcard::from_bytes(introduction).ok()?;
        let mut peers = lock(&agent.peers);
        peers.port.as_ref().filter(|_| profile.name.len() <= LONGEST_NAME)?;
        peers.served.retain(|session| !session.has_finished());
        let (own, peer) =
            (agent.member(&agent.contact.address, port.port), (address.id, profile.name[..].into()));
        let new = |mailbox| Owner::new(Arc::clone(&agent.catalog), mailbox, peer, route);
        let session = Session::new(&agent.worker, port, describe(&profile, &address), new);
        if peers.served.len() >= MOST_PEERS {
            session.mailbox.send(&Message::Full(format!("it serves {MOST_PEERS} peers already")));
            session.mailbox.end(closed());
        }
        let other = Member { profile: &profile, address, port: far };
        let opening = Meeting::open(&session.mailbox, None, [own, other], route, &agent.settings);
        peers.served.push(session);
        Some(opening)
    }
}
