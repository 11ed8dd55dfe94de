//! A peer's region, and the session through which it is reached.

#![forbid(unsafe_code)]

use std::sync::{Arc, Mutex, Weak};

use ignis_os::fork::Generation;

use super::agent::{AgentState, closed};
use super::initiator::Initiator;
use super::meeting::describe;
use super::peers::Attachment;
use super::region::Access;
use super::session::Session;
use super::ticket::Ticket;
use crate::Result;
use crate::base::lock;

/// A ticket that this agent has opened.
pub(crate) struct RemoteState {
    agent: Weak<AgentState>,
    generation: Generation,
    pub(super) ticket: Ticket,
    pub(super) handle: u64,
    attachment: Mutex<Attachment>,
}

impl RemoteState {
    pub(super) fn new(
        agent: Weak<AgentState>,
        ticket: Ticket,
        handle: u64,
        attachment: Attachment,
    ) -> Arc<Self> {
        Arc::new(Self {
            agent,
            generation: Generation::current(),
            ticket,
            handle,
            attachment: Mutex::new(attachment),
        })
    }

    pub(super) fn belongs_to(&self, agent: &AgentState) -> bool {
        std::ptr::eq(self.agent.as_ptr(), agent)
    }

    pub fn size(&self) -> usize {
        self.ticket.grant.size
    }

    pub fn access(&self) -> Access {
        self.ticket.grant.access
    }

    /// The owner's name, its process and its host.
    pub fn owner(&self) -> String {
        describe(&self.ticket.contact.profile, &self.ticket.contact.address)
    }

    /// A session that has ended is replaced, since the owner may only have been out of reach for a while.
    pub(super) fn session(&self) -> Result<Arc<Session<Initiator>>> {
        let mut attachment = lock(&self.attachment);
        if attachment.mailbox.has_ended() {
            *attachment = self.agent.upgrade().ok_or_else(closed)?.attach(&self.ticket.contact)?;
        }
        Ok(Arc::clone(&attachment))
    }
}

impl Drop for RemoteState {
    fn drop(&mut self) {
        if !self.generation.is_inherited() {
            lock(&self.attachment).mailbox.deliver(|mail| mail.dropped.push(self.handle));
        }
    }
}
