//! What the owner has said of the tickets that this end has opened.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::Arc;
use std::task::Poll;

use ignis_rdma::RemoteRegion;

use crate::Result;
use crate::transfer::import::Import;
use crate::transfer::mailbox::Mailbox;
use crate::transfer::remote::RemoteState;
use crate::transfer::ticket::proof_key;
use crate::transfer::wire::{Lease, Message, Opened, Refusal};

pub struct Tickets {
    mailbox: Arc<Mailbox>,
    /// The id of this end's agent.
    id: u128,
    by_handle: BTreeMap<u64, OpenTicket>,
}

pub struct OpenTicket {
    size: usize,
    /// How many times the owner has been asked and has yet to answer. Only the last answer's lease holds.
    unanswered: u32,
    refusal: Option<Refusal>,
    pub lease: Option<Lease>,
    /// With the slot of the region's gate.
    pub import: Option<(Import, u32)>,
    pub descriptor: Result<RemoteRegion, String>,
}

impl Tickets {
    pub fn new(mailbox: Arc<Mailbox>, id: u128) -> Self {
        Self { mailbox, id, by_handle: BTreeMap::new() }
    }

    /// The ticket, once the owner has answered. It is asked if it has not been in this session.
    pub fn get(&mut self, remote: &RemoteState) -> Poll<Result<&mut OpenTicket>> {
        if !self.by_handle.contains_key(&remote.handle) {
            self.ask(remote);
        }
        match self.by_handle.get_mut(&remote.handle) {
            Some(&mut OpenTicket { refusal: Some(refusal), .. }) => {
                Poll::Ready(Err(refusal.into_error(&self.mailbox.peer)))
            }
            Some(ticket) if ticket.unanswered == 0 => Poll::Ready(Ok(ticket)),
            _ => Poll::Pending,
        }
    }

    pub fn find(&mut self, handle: u64) -> Option<&mut OpenTicket> {
        self.by_handle.get_mut(&handle)
    }

    /// Gives up the ticket's lease, and asks for a new one.
    pub fn ask(&mut self, remote: &RemoteState) {
        let (handle, grant) = (remote.handle, remote.ticket.grant);
        let (refusal, lease, import, descriptor) = (None, None, None, Err(String::new()));
        let new = OpenTicket { size: grant.size, unanswered: 0, refusal, lease, import, descriptor };
        let ticket = self.by_handle.entry(handle).or_insert(new);
        (ticket.unanswered, ticket.lease) = (ticket.unanswered + 1, None);
        self.mailbox.send(&Message::Open {
            handle,
            grant,
            proof: proof_key(&remote.ticket.secret, self.id).sign(&handle),
        });
    }

    pub fn hear_answer(&mut self, handle: u64, outcome: Result<Opened, Refusal>, import: Option<Import>) {
        let Some(ticket) = self.by_handle.get_mut(&handle).filter(|ticket| ticket.unanswered > 0) else {
            return;
        };
        ticket.unanswered -= 1;
        let Opened { lease, offer, descriptor } = match outcome {
            Ok(opened) => opened,
            Err(refusal) => return (ticket.refusal, ticket.import) = (Some(refusal), None),
        };
        // Pieces are checked against the ticket's size.
        if let Some((import, (_, slot))) = import.zip(offer.filter(|(offer, _)| offer.size == ticket.size)) {
            ticket.import = Some((import, slot));
        }
        ticket.descriptor =
            descriptor.and_then(|bytes| RemoteRegion::from_bytes(&bytes).map_err(|it| it.to_string()));
        if lease.is_none() {
            (ticket.import, ticket.descriptor) =
                (None, ticket.descriptor.clone().and(Err("it gives no lease".into())));
        }
        ticket.lease = lease.filter(|_| ticket.unanswered == 0);
    }

    pub fn revoke(&mut self, handle: u64) {
        if let Some(ticket) = self.by_handle.get_mut(&handle) {
            (ticket.refusal, ticket.import) = (Some(Refusal::Revoked), None);
        }
    }

    /// Tells the owner that nothing from this end touches the region until it has asked again.
    pub fn release(&mut self, handle: u64) {
        let Some(ticket) = self.by_handle.get_mut(&handle) else { return };
        let had_lease = ticket.lease.take().is_some();
        match ticket.refusal {
            Some(_) => self.mailbox.send(&Message::Close { handle }),
            None if had_lease => self.mailbox.send(&Message::Released { handle, epoch: None }),
            None => {}
        }
    }

    pub fn release_all(&mut self) {
        let leased = self.by_handle.iter().filter(|(_, ticket)| ticket.lease.is_some());
        Vec::from_iter(leased.map(|(&handle, _)| handle)).into_iter().for_each(|handle| self.release(handle));
    }

    pub fn close(&mut self, handle: u64) {
        if self.by_handle.remove(&handle).is_some() {
            self.mailbox.send(&Message::Close { handle });
        }
    }

    pub fn clear(&mut self) {
        self.by_handle.clear();
    }
}
