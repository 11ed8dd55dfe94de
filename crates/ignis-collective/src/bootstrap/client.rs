//! A rank's side of the rendezvous: taking part in its rounds, and hearing its outcome.

#![forbid(unsafe_code)]

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ignis_os::doorbell::Doorbell;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::connection::{Background, Connection};
use super::contact::reach;
use super::dialer::Dialer;
use super::protocol::{ProcessKey, Request};
use super::table::Forwarder;
use super::{Applicant, RendezvousAddress, Stop};
use crate::base::log::log;
use crate::base::naming::Location;
use crate::base::{lock, random};
use crate::net::{Hello, SilenceLimits, encode};
use crate::{Error, ErrorKind, Result};

/// How long a rank whose join has failed keeps trying to tell the rendezvous that it has left.
const LINGER: Duration = Duration::from_millis(500);

/// How long a rank waits for its parent's table before it asks the rendezvous.
const PARENT_TIMEOUT: Duration = Duration::from_secs(2);

/// How a join has ended.
pub(crate) enum Outcome {
    Joined,
    /// It has failed on every rank.
    Failed(Error),
    /// The process that held the rendezvous is lost, and may have told only some ranks that they have joined.
    Unknown {
        loss: Error,
        holder: Location,
    },
}

pub(crate) struct Client<'a> {
    pub(super) connection: Arc<Mutex<Connection>>,
    _background: Arc<Background>,
    pub(super) doorbell: Arc<Doorbell>,
    pub(super) forwarder: Option<Forwarder>,
    pub(super) rank: usize,
    pub(super) size: usize,
    timeout: Option<Duration>,
    stop: Stop<'a>,
}

impl<'a> Client<'a> {
    pub fn connect(
        rendezvous: &RendezvousAddress,
        applicant: &Applicant<'a, '_>,
        limits: SilenceLimits,
        timeout: Option<Duration>,
    ) -> Result<Self> {
        let &Applicant { rank, size, is_encrypted, stop, .. } = applicant;
        let doorbell = Doorbell::new().map_err(|error| Error::system("make an event", error))?;
        let (session, process) = (u64::from_le_bytes(random()), std::process::id());
        let hello =
            Hello { from: rank as u128, connection: session, process, is_encrypted, ..Hello::default() };
        let mut dialer =
            Dialer::new(rendezvous.addresses.clone(), rendezvous.key, hello, limits.peer_timeout);
        let wire =
            reach(rendezvous, applicant, &mut dialer, &doorbell, limits, timeout.unwrap_or(Duration::MAX))?;
        let holder_rank = rendezvous.is_rank_zeros().then_some(0);
        let mut connection =
            Connection::new(dialer, size, holder_rank, limits, Arc::clone(&applicant.awaited));
        connection.attach(wire);
        connection.send(Request::Arrive {
            size,
            location: Location::here(),
            process: ProcessKey::own(),
            limits,
        });
        let connection = Arc::new(Mutex::new(connection));
        let background = Arc::new(Background::new(Arc::clone(&connection)));
        if let Some(lease) = applicant.lease {
            lease.repeat(Arc::<Background>::downgrade(&background));
        }
        Ok(Self {
            connection,
            _background: background,
            doorbell: Arc::new(doorbell),
            forwarder: None,
            rank,
            size,
            timeout,
            stop,
        })
    }

    fn send(&self, request: Request) {
        lock(&self.connection).send(request);
    }

    /// Contributes `payload`, and returns this rank's answer.
    pub(super) fn round<T: DeserializeOwned>(&mut self, payload: &impl Serialize) -> Result<T> {
        self.send(Request::Contribute(encode(payload)));
        let answer = self.reply(self.stop).map_err(|error| self.first_cause(error))??;
        postcard::from_bytes(&answer).map_err(|_| unreadable_reply())
    }

    /// Waits for the table, once the round that makes it has ended.
    pub(super) fn table(&mut self) -> Result<Vec<u8>> {
        // The other ranks' timeouts run meanwhile.
        let patience = self.timeout.map_or(PARENT_TIMEOUT, |timeout| PARENT_TIMEOUT.min(timeout / 2));
        let (forwarder, rank, mut has_asked) = (self.forwarder.take(), self.rank, false);
        let begun = lock(&self.connection).clock.now();
        let take = |connection: &mut Connection| {
            if let Some(table) = connection.table.take() {
                forwarder.iter().for_each(|forwarder| forwarder.forward(&table));
                return Some(Ok(table));
            } else if let Some(table) = forwarder.as_ref().and_then(Forwarder::table) {
                return Some(Ok(table));
            }
            let is_parent_lost = forwarder.as_ref().is_some_and(Forwarder::is_parent_lost);
            if !has_asked && (is_parent_lost || connection.clock.now() - begun >= patience) {
                log!(DEBUG, rank, "asking the rendezvous for the table, since no rank has passed it on");
                connection.send(Request::WantTable);
                has_asked = true;
            }
            // No round can end before this rank has contributed, so only a failure can come.
            connection.replies.pop_front().map(|reply| reply.and(Err(unreadable_reply())))
        };
        let table = self.wait(self.stop, take);
        self.forwarder = forwarder;
        table.map_err(|error| self.first_cause(error))?
    }

    /// What `stop` has seen may be the exit of a rank that heard the real cause first.
    fn first_cause(&mut self, error: Error) -> Error {
        self.report(&error).unwrap_or(error)
    }

    fn reply(&mut self, stop: Stop<'_>) -> Result<Result<Vec<u8>>> {
        self.wait(stop, |connection| connection.replies.pop_front())
    }

    /// What `take` finds, or the loss of the rendezvous. The outer error is the one that `stop` gave.
    fn wait(
        &mut self,
        stop: Stop<'_>,
        mut take: impl FnMut(&mut Connection) -> Option<Result<Vec<u8>>>,
    ) -> Result<Result<Vec<u8>>> {
        loop {
            let mut connection = lock(&self.connection);
            let limit = connection.serve();
            if let Some(found) = take(&mut connection).or_else(|| connection.loss.clone().map(Err)) {
                return Ok(found);
            }
            let waited = connection.clock.now() - connection.progressed;
            if let Some(timeout) = self.timeout.take_if(|timeout| waited >= *timeout) {
                connection.send(Request::GiveUp(timeout));
            }
            self.doorbell.sleep(&mut connection.watches(), limit);
            // `stop` may run the user's code, which may take long.
            drop(connection);
            stop().map_or(Ok(()), Err)?;
        }
    }

    /// Passes a failure of this rank's on to the others.
    pub(super) fn or_tell<T>(&mut self, result: Result<T>) -> Result<T> {
        result.inspect_err(|error| drop(self.tell(error.on_rank(self.rank))))
    }

    /// Reports a failure and waits until it has been passed on. This is needed even for an error that every rank
    /// finds by itself: one that left without a word would be reported to the others as dead.
    pub(super) fn tell(&mut self, error: Error) -> Error {
        self.report(&error);
        error
    }

    /// Returns the first failure that any rank has reported, if the rendezvous has said it.
    pub(super) fn report(&mut self, error: &Error) -> Option<Error> {
        self.send(Request::Fail(error.into()));
        // A user who has aborted does not want to wait.
        if error.kind() == ErrorKind::Aborted {
            return None;
        }
        let stop = self.stop;
        let is_aborted = || stop().filter(|error| error.kind() == ErrorKind::Aborted);
        let first = std::iter::from_fn(|| self.reply(&is_aborted).ok()).find_map(Result::err)?;
        (!lock(&self.connection).loss.as_ref().is_some_and(|loss| loss.is(&first))).then_some(first)
    }

    /// Says whether this rank has reached its neighbours, and waits to hear whether all have.
    pub fn conclude(mut self, reached: Result<()>, stop: Stop<'_>) -> Outcome {
        match &reached {
            Ok(()) => self.send(Request::Contribute(Vec::new())),
            Err(error) => self.send(Request::Fail(error.into())),
        }
        match self.reply(stop) {
            Ok(Ok(_)) => self.leave(Duration::MAX, stop).map_or_else(Outcome::Failed, |()| Outcome::Joined),
            Ok(Err(error)) => {
                let connection = lock(&self.connection);
                match connection.loss.as_ref().filter(|loss| loss.is(&error)) {
                    Some(_) => Outcome::Unknown { loss: error, holder: connection.progress.holder.clone() },
                    None => Outcome::Failed(error),
                }
            }
            Err(error) => Outcome::Failed(self.tell(error)),
        }
    }

    /// Waits until the rendezvous knows that this rank has left, since the holder's own join waits for that.
    fn leave(&self, limit: Duration, stop: Stop<'_>) -> Result<()> {
        let begun = Instant::now();
        loop {
            let mut connection = lock(&self.connection);
            connection.leave();
            let pause = connection.serve();
            if !connection.is_leaving() || begun.elapsed() >= limit {
                return Ok(());
            }
            self.doorbell.sleep(&mut connection.watches(), pause);
            drop(connection);
            stop().map_or(Ok(()), Err)?;
        }
    }
}

pub(super) fn unreadable_reply() -> Error {
    Error::new(ErrorKind::Connection, "the rendezvous sent a reply that cannot be read")
}

impl Drop for Client<'_> {
    fn drop(&mut self) {
        let _ = self.leave(LINGER, &|| None);
    }
}
