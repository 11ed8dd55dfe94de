//! Looks up rank 0's host. A name may appear late or lead to an old address, so it is looked up again and again.

#![forbid(unsafe_code)]

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use ignis_os::descriptors::{self, StandardError};
use ignis_os::{limits, thread};

use super::Stop;
use super::connection::TICK;
use crate::base::settings::unreadable;
use crate::net::parse_address;
use crate::{Error, Result};

/// The pause between lookups grows with the wait, so that many waiting ranks do not flood the name server.
const SHORTEST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// A name that has not resolved by then may be misspelt, which the user should not learn only at the deadline.
const WARN_AFTER: Duration = Duration::from_secs(10);

/// A `MASTER_ADDR` whose addresses may change, and the port.
#[derive(Clone)]
pub struct HostName(String, u16);

impl HostName {
    /// `None` for an address, for `localhost`, and for text that can never be a host's name.
    pub fn new(host: &str, port: u16) -> Option<Self> {
        let is_name = host.chars().all(|letter| letter.is_ascii_alphanumeric() || "-._".contains(letter));
        (is_name && fixed(host, port).is_none()).then(|| Self(host.into(), port))
    }
}

/// The lookups of one name. Each has a thread, since the system's resolver blocks and cannot be interrupted.
pub struct Lookup {
    name: HostName,
    /// The last that the name had.
    pub addresses: Vec<SocketAddr>,
    failure: Option<io::Error>,
    answer: Option<Receiver<io::Result<Vec<SocketAddr>>>>,
    begun: Instant,
    next_start: Instant,
    has_warned: bool,
}

impl Lookup {
    /// `addresses` are those that the name is known to have had just now.
    pub fn new(name: HostName, addresses: Vec<SocketAddr>) -> Self {
        let begun = Instant::now();
        let next_start = if addresses.is_empty() { begun } else { begun + SHORTEST_PAUSE };
        Self { name, addresses, failure: None, answer: None, begun, next_start, has_warned: false }
    }

    /// The name's addresses, or none if it has none yet or the answer takes longer than `limit`.
    pub fn once(name: &HostName, limit: Duration, stop: Stop<'_>) -> Result<Vec<SocketAddr>> {
        let mut lookup = Self::new(name.clone(), Vec::new());
        while !lookup.poll(TICK)? && lookup.failure.is_none() && lookup.begun.elapsed() < limit {
            stop().map_or(Ok(()), Err)?;
        }
        Ok(lookup.addresses)
    }

    /// Starts a lookup if one is due, and waits up to `limit` for it. Returns whether the addresses have changed.
    pub fn poll(&mut self, limit: Duration) -> Result<bool> {
        if self.answer.is_none() && Instant::now() >= self.next_start {
            self.answer = Some(self.start());
        }
        if self.addresses.is_empty() && self.begun.elapsed() >= WARN_AFTER && !self.has_warned {
            self.has_warned = true;
            StandardError::print_line(&format!(
                "ignis: warning: MASTER_ADDR={} does not resolve yet; it is looked up again until IGNIS_TIMEOUT",
                self.name.0
            ));
        }
        let answer = match self.answer.as_ref().map(|answer| answer.recv_timeout(limit)) {
            None | Some(Err(RecvTimeoutError::Timeout)) => return Ok(false),
            Some(answer) => answer.unwrap_or_else(|error| Err(io::Error::other(error))),
        };
        self.answer = None;
        self.next_start = Instant::now() + (self.begun.elapsed() / 16).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        match answer {
            Err(error) if limits::is_exhaustion(&error) => return Err(not_found(&self.name.0, error)),
            Err(error) => self.failure = Some(error),
            // A name server may give the same addresses in another order each time.
            Ok(found) if found.iter().all(|address| self.addresses.contains(address)) => {}
            Ok(found) => {
                self.addresses = found;
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn start(&self) -> Receiver<io::Result<Vec<SocketAddr>>> {
        let ((sender, answer), HostName(host, port)) = (mpsc::channel(), self.name.clone());
        let look_up = move || drop(sender.send(resolve(&host, port)));
        // A process that can start no thread must still find the rendezvous, to say so.
        if thread::spawn("ignis-lookup", look_up.clone()).is_err() {
            look_up();
        }
        answer
    }

    /// The error for the deadline, if the name has never resolved.
    pub fn never_resolved(&mut self, limit: Duration) -> Option<Error> {
        let why = self.failure.take().map_or("the name server does not answer".into(), |it| it.to_string());
        let error = io::Error::other(format!("it did not resolve within {limit:?}: {why}"));
        self.addresses.is_empty().then(|| not_found(&self.name.0, error))
    }
}

/// The addresses of a host that needs no lookup.
fn fixed(host: &str, port: u16) -> Option<Vec<SocketAddr>> {
    let loopback = || vec![(Ipv4Addr::LOCALHOST, port).into(), (Ipv6Addr::LOCALHOST, port).into()];
    let literal = parse_address(host).map(|address| vec![(address, port).into()]);
    literal.or_else(|| host.eq_ignore_ascii_case("localhost").then(loopback))
}

pub fn resolve(host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
    let look_up = || descriptors::open_inside(|| (host, port).to_socket_addrs()).map(Iterator::collect);
    fixed(host, port).map_or_else(look_up, Ok)
}

/// The error for a `MASTER_ADDR` that has no address.
pub fn not_found(host: &str, error: io::Error) -> Error {
    unresolved("MASTER_ADDR", host, error, "give rank 0's address, or a name that resolves, with no port")
}

pub fn unresolved(variable: &str, host: &str, error: io::Error, remedy: &str) -> Error {
    match limits::is_exhaustion(&error) {
        true => Error::system(format_args!("look up {host}"), error),
        false => unreadable(variable, host, format!("{error}; {remedy}")),
    }
}
