//! A rank's connection to the rendezvous.

#![forbid(unsafe_code)]

use std::task::Poll;
use std::time::{Duration, Instant};

use ignis_os::doorbell::{Doorbell, Watch};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::rendezvous::{Reply, Request};
use super::{RendezvousAddress, Stop};
use crate::net::{Channel, Dial, DialError, Hello, PROTOCOL, Reason, encode};
use crate::{Error, ErrorKind, Result};

/// How often `Stop` is asked.
const TICK: Duration = Duration::from_millis(50);
/// How long a rank that cannot join tries to tell the others why, and waits to hear who else is missing.
pub const REPORT_TIMEOUT: Duration = Duration::from_secs(3);
pub struct Waiter<'a> {
    pub doorbell: Doorbell,
    begun: Instant,
    timeout: Option<Duration>,
    stop: Stop<'a>,
}

impl Waiter<'_> {
    fn sleep<'a>(&self, watches: impl IntoIterator<Item = Watch<'a>>, limit: Duration) -> Result<()> {
        self.doorbell.sleep(&mut watches.into_iter().collect::<Vec<_>>(), limit.min(TICK));
        (self.stop)().map_or(Ok(()), Err)
    }

    fn dial(&self, rendezvous: &RendezvousAddress, rank: usize) -> Result<Channel> {
        let hello = Hello { from: rank as u128, ..Hello::default() };
        let deadline = self.timeout.unwrap_or(Duration::MAX);
        let mut last_tried = None;
        loop {
            let mut dial = Dial::new(rendezvous.addresses.clone(), rendezvous.key, hello, deadline);
            let DialError { reason, tried } = loop {
                match dial.poll(self.begun.elapsed()) {
                    Poll::Ready(Ok((channel, _))) => return Ok(channel),
                    Poll::Ready(Err(failure)) => break failure,
                    Poll::Pending => {
                        self.sleep(dial.watches(), dial.next_wake().saturating_sub(self.begun.elapsed()))?
                    }
                }
            };
            let is_late = self.begun.elapsed() >= deadline;
            let (kind, message) = match reason {
                Reason::Version(theirs) => {
                    let remedy = "use one version of Ignis for all ranks";
                    (
                        ErrorKind::Mismatch,
                        format!(
                            "rank {rank} speaks protocol {PROTOCOL}, but the job speaks {theirs}; {remedy}"
                        ),
                    )
                }
                Reason::Denied => {
                    let remedy = "give all ranks the same IGNIS_TOKEN, and each job its own port";
                    (ErrorKind::Connection, format!("rank {rank} was turned away: tried {tried}; {remedy}"))
                }
                _ if rendezvous.is_open => {
                    let remedy = rendezvous.advice;
                    (
                        ErrorKind::Connection,
                        format!("rank {rank} cannot reach the rendezvous: tried {tried}; {remedy}"),
                    )
                }
                _ if is_late => {
                    let message = format!(
                        "rank 0 did not join within {deadline:?}: tried {}; {}",
                        last_tried.unwrap_or(tried),
                        rendezvous.advice
                    );
                    return Err(Error::about(ErrorKind::Timeout, [0], message));
                }
                _ => {
                    last_tried = Some(tried);
                    self.sleep([], (self.begun.elapsed() / 4).max(Duration::from_micros(500)))?;
                    continue;
                }
            };
            return Err(Error::new(kind, message));
        }
    }
}

pub struct Client<'a> {
    pub channel: Channel,
    pub waiter: Waiter<'a>,
    pub rank: usize,
    pub size: usize,
}

impl<'a> Client<'a> {
    pub fn connect(
        rendezvous: &RendezvousAddress,
        rank: usize,
        size: usize,
        timeout: Option<Duration>,
        stop: Stop<'a>,
    ) -> Result<Self> {
        let doorbell = Doorbell::new().map_err(|error| Error::system("make an event", error))?;
        let waiter = Waiter { doorbell, begun: Instant::now(), timeout, stop };
        Ok(Self { channel: waiter.dial(rendezvous, rank)?, waiter, rank, size })
    }

    /// Contributes `payload`, and returns every rank's.
    pub fn round<T: Serialize + DeserializeOwned>(&mut self, payload: &T) -> Result<Vec<T>> {
        self.channel.send(&Request::Contribute { size: self.size, payload: encode(payload) });
        let payloads = self.reply()?;
        let read =
            payloads.iter().map(|payload| postcard::from_bytes(payload).ok()).collect::<Option<Vec<T>>>();
        read.filter(|read| read.len() == self.size).ok_or_else(|| {
            Error::new(ErrorKind::Connection, "the rendezvous sent a reply that cannot be read")
        })
    }

    pub fn reply(&mut self) -> Result<Vec<Vec<u8>>> {
        let lost = |why| {
            Error::new(
                ErrorKind::RankLost,
                format!("the process that holds the rendezvous (rank 0, or the maker of the id) {why}"),
            )
        };
        let mut gave_up: Option<Instant> = None;
        loop {
            if let Some(reply) = self.channel.receive::<Reply>().map_err(|_| lost("has gone"))? {
                return reply.map_err(Error::from);
            }
            match (self.waiter.timeout, gave_up) {
                (_, Some(when)) if when.elapsed() >= REPORT_TIMEOUT => return Err(lost("does not answer")),
                (Some(limit), None) if self.waiter.begun.elapsed() >= limit => {
                    self.channel.send(&Request::GiveUp(limit));
                    gave_up = Some(Instant::now());
                }
                _ => self.waiter.sleep([self.channel.watch()], TICK)?,
            }
        }
    }

    /// Passes a failure of this rank's on to the others.
    pub fn or_tell<T>(&mut self, result: Result<T>) -> Result<T> {
        result.inspect_err(|error| drop(self.tell(error.on_rank(self.rank))))
    }

    /// Reports a failure and waits until it has been passed on. This is needed even for an error that every rank
    /// finds by itself: this process may hold the rendezvous, and must not exit before the others have its replies.
    pub fn tell(&mut self, error: Error) -> Error {
        self.channel.send(&Request::Fail { size: self.size, fault: (&error).into() });
        drop(self.reply());
        error
    }
}
