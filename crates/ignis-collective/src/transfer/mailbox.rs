//! What a session shares with the endpoint thread, and with the regions that it has opened.

#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock};
use std::task::Waker;

use ignis_rdma::QueuePair;

use super::wire::Message;
use crate::base::lock;
use crate::endpoint::PortWaker;
use crate::net::encode;
use crate::transport::LinkSlot;
use crate::{Error, ErrorKind, Result};

pub struct Mailbox {
    pub port: PortWaker,
    /// The other agent, for errors.
    pub peer: String,
    /// Has the worker attend to the session.
    pub waker: Waker,
    has_mail: AtomicBool,
    inbox: Mutex<Mail>,
    outbox: Mutex<Vec<Vec<u8>>>,
    /// Why the session has ended.
    end: OnceLock<Error>,
    /// The owner's end of the connection on which the peer's adapter reaches its regions.
    queue_pair: Mutex<Option<Arc<QueuePair>>>,
    /// The two numbers of an owner's goodbye.
    pub answered: AtomicU64,
    pub landed: AtomicU64,
    /// Whether an initiator waits for anything, and a number that changes whenever anything moves.
    pub is_busy: AtomicBool,
    pub moves: AtomicU64,
    /// Whether the user has been told of a transfer that failed unseen.
    pub has_warned: AtomicBool,
}

#[derive(Default)]
pub struct Mail {
    pub link: Option<LinkSlot>,
    pub messages: VecDeque<Message>,
    /// The handles of the remote regions that the user has dropped.
    pub dropped: Vec<u64>,
}

impl Mailbox {
    pub fn new(port: PortWaker, peer: String, waker: Waker) -> Self {
        let (has_mail, inbox, outbox, end, queue_pair, answered, landed, is_busy, moves, has_warned) =
            Default::default();
        Self {
            port,
            peer,
            waker,
            has_mail,
            inbox,
            outbox,
            end,
            queue_pair,
            answered,
            landed,
            is_busy,
            moves,
            has_warned,
        }
    }

    pub fn deliver(&self, add: impl FnOnce(&mut Mail)) {
        add(&mut lock(&self.inbox));
        self.has_mail.store(true, SeqCst);
        self.waker.wake_by_ref();
    }

    /// Moves what has been delivered to the end of `mail`.
    #[inline]
    pub fn collect(&self, mail: &mut Mail) {
        if self.has_mail.load(Relaxed) && self.has_mail.swap(false, SeqCst) {
            let Mail { link, messages, dropped } = std::mem::take(&mut *lock(&self.inbox));
            mail.link = mail.link.take().or(link);
            mail.messages.extend(messages);
            mail.dropped.extend(dropped);
        }
    }

    pub fn send(&self, message: &Message) {
        if !self.has_ended() {
            lock(&self.outbox).push(encode(message));
            self.port.wake();
        }
    }

    pub fn take_outbox(&self) -> Vec<Vec<u8>> {
        std::mem::take(&mut lock(&self.outbox))
    }

    /// Ends the session, unless it has ended already.
    pub fn end(&self, cause: Error) {
        if self.end.set(cause).is_ok() {
            self.waker.wake_by_ref();
        }
    }

    #[inline]
    pub fn cause(&self) -> Option<&Error> {
        self.end.get()
    }

    pub fn has_ended(&self) -> bool {
        self.cause().is_some()
    }

    /// The error for a peer that is gone: "`what`" follows its name.
    pub fn lost(&self, what: impl std::fmt::Display) -> Error {
        Error::new(ErrorKind::PeerLost, format!("{} {what}", self.peer))
    }

    /// Closes the owner's queue pair, after which the peer's adapter reaches nothing through it. That needs nothing
    /// from the peer.
    pub fn replace_queue_pair(&self, new: Option<Arc<QueuePair>>) -> Result<()> {
        let mut slot = lock(&self.queue_pair);
        let stop = |error| Error::new(ErrorKind::System, format!("cannot cut off {}: {error}", self.peer));
        slot.as_ref().map_or(Ok(()), |old| old.flush()).map_err(stop)?;
        *slot = new;
        Ok(())
    }
}
