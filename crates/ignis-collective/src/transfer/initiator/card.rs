//! Getting the initiator's queue pair connected, and connected again.

#![forbid(unsafe_code)]

use std::fmt::Display;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use crate::base::log::log_later;
use crate::transfer::mailbox::Mailbox;
use crate::transfer::rdma::{Connection, Pending, Rdma};
use crate::transfer::wire::{Invitation, Message};
use crate::{Error, ErrorKind, Result};

/// How many connections in a row may break before one has carried a whole transfer.
const MOST_BREAKS: u32 = 4;

#[derive(Default)]
pub struct Card {
    /// With the peer timeout.
    rdma: Option<(Arc<Rdma>, Duration)>,
    state: State,
    pub breaks: u32,
}

#[derive(Default)]
enum State {
    /// The session does without RDMA.
    #[default]
    Unused,
    /// With why the last connection broke. The owner closes its end of that one before it answers.
    Asked(String),
    Connecting(Pending<Connection>),
    Connected(Box<Connection>),
}

impl Card {
    pub fn new(rdma: Option<(Arc<Rdma>, Duration)>, mailbox: &Mailbox) -> Self {
        let mut card = Self { rdma, ..Self::default() };
        if card.rdma.is_some() {
            card.ask("", mailbox);
        }
        card
    }

    pub fn is_required(&self) -> bool {
        self.rdma.as_ref().is_some_and(|(rdma, _)| rdma.is_required())
    }

    /// Stops the adapter, and asks for a new connection.
    pub fn ask(&mut self, why: impl Display, mailbox: &Mailbox) {
        (self.state, self.breaks) = (State::Asked(why.to_string()), self.breaks + 1);
        mailbox.send(&Message::WantQueuePair);
    }

    /// The connection, once it is known whether there is one.
    pub fn connection(&mut self) -> Poll<Option<&mut Connection>> {
        match &mut self.state {
            State::Unused => Poll::Ready(None),
            State::Connected(connection) => Poll::Ready(Some(connection)),
            _ => Poll::Pending,
        }
    }

    pub fn has_dropped(&self) -> bool {
        matches!(&self.state, State::Connected(connection) if !connection.is_connected())
    }

    fn give_up(&mut self, why: impl Display, mailbox: &Mailbox) -> Result<()> {
        let peer = &mailbox.peer;
        if self.is_required() {
            return Err(Error::new(
                ErrorKind::Connection,
                format!("cannot reach {peer} with IGNIS_TRANSPORT=rdma: {why}"),
            ));
        }
        log_later!(WARN, "using TCP to {peer}, because RDMA failed: {why}");
        self.state = State::Unused;
        Ok(())
    }

    pub fn hear_invitation(
        &mut self,
        invitation: Result<Invitation, String>,
        mailbox: &Mailbox,
    ) -> Result<()> {
        let (State::Asked(why), Some((rdma, peer_timeout))) = (&self.state, &self.rdma) else {
            return Ok(());
        };
        match invitation {
            Err(why) => return self.give_up(format_args!("at the other end, {why}"), mailbox),
            Ok(_) if self.breaks > MOST_BREAKS => return self.give_up(why.clone(), mailbox),
            Ok(invitation) => {
                self.state = State::Connecting(Arc::clone(rdma).connect(invitation, *peer_timeout))
            }
        }
        Ok(())
    }

    #[inline]
    pub fn advance(&mut self, mailbox: &Mailbox) -> Result<()> {
        let State::Connecting(connecting) = &mut self.state else { return Ok(()) };
        match connecting.as_mut().poll(&mut Context::from_waker(&mailbox.waker)) {
            Poll::Pending => {}
            Poll::Ready(Ok(connection)) => self.state = State::Connected(Box::new(connection)),
            // A network that drops RDMA takes long to show it, so TCP is the better answer wherever it is allowed.
            Poll::Ready(Err(error))
                if self.is_required() || error.kind() == ignis_rdma::ErrorKind::Disconnected =>
            {
                self.ask(error, mailbox)
            }
            Poll::Ready(Err(error)) => return self.give_up(error, mailbox),
        }
        Ok(())
    }

    pub fn arm(&mut self, waker: &Waker) {
        if let State::Connected(connection) = &mut self.state {
            connection.arm(waker);
        }
    }
}
