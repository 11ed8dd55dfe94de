//! Turns an authenticated TCP connection into an RDMA stream.
//!
//! Each end registers its memory and sends an offer. One end listens, and the other connects with the secret of
//! the listener's offer. Each then says how that went, so both come to the same decision: to use the
//! connection, to try again, or to do without RDMA.

#![forbid(unsafe_code)]

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ignis_os::doorbell::Doorbell;
use ignis_os::limits;
use ignis_rdma::{Adapter, ErrorKind, Listener, RemoteRegion};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::stream::RdmaStream;
use super::{Factory, Rdma};
use crate::base::error::garbled;
use crate::base::log::log;
use crate::base::random;
use crate::transport::stream::Multiplexer;
use crate::transport::{Connected, Connection, Setup, TransportFactory};

/// How often a wait asks whether the connection is still wanted.
const TICK: Duration = Duration::from_millis(50);
/// The set-up begins again on a new socket if the peer's host has not acknowledged a message for this long.
const LONGEST_SILENCE: Duration = Duration::from_secs(2);
/// How often a failure that may pass is tried.
const ATTEMPTS: u32 = 3;

#[derive(Serialize, Deserialize)]
pub(super) struct Offer {
    pub ring: [u8; RemoteRegion::BYTES],
    /// Only the end that listens gives one.
    pub address: Option<SocketAddr>,
    pub secret: [u8; 16],
}

/// What an end makes of an attempt that has failed at either end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
enum Verdict {
    /// This end leaves the choice to the other.
    Indifferent,
    TryAgain,
    GiveUp,
    /// This end has run out of something, which is the cause of whatever the other saw.
    Exhausted,
}

/// Why an attempt failed. At least one is set.
struct Failure {
    ours: Option<ignis_rdma::Error>,
    theirs: Option<String>,
}

struct Prepared {
    adapter: Adapter,
    stream: RdmaStream,
    listener: Option<Listener>,
    secret: [u8; 16],
}

impl Rdma {
    /// Blocks until the connection is open. Where RDMA fails and is not required, both ends take TCP.
    pub(super) fn connect_now(&self, mut setup: Setup) -> Connected {
        let (start, mut attempts) = (Instant::now(), 0);
        let error = loop {
            let failure = match self.attempt(&mut setup)? {
                Ok(stream) => return Ok(self.connection(stream, setup)),
                Err(failure) => failure,
            };
            attempts += 1;
            let judge = |error| self.judge(error, attempts, start.elapsed());
            let ours = failure.ours.as_ref().map_or(Verdict::Indifferent, judge);
            // A peer that has exited also makes RDMA fail, and this exchange shows that it is still there. It also
            // outlasts a stopped process, so that spoils only one attempt.
            setup.channel.send(&ours);
            let theirs = receive(&mut setup)?;
            let error = failure.into_error(theirs);
            if ours.max(theirs) != Verdict::TryAgain {
                break error;
            }
            log!(INFO, "connecting to process {} again, because RDMA failed: {error}", setup.peer_process);
        };
        if self.is_required {
            return Err(error);
        }
        let (peer, problem) = (setup.peer_process, limits::describe(&error));
        log!(WARN, "using TCP to process {peer}, because RDMA failed: {problem}");
        Ok(self.tcp.connection(setup))
    }

    /// Unless RDMA is required, the queue pair is a path that a TCP connection replaces if it fails.
    fn connection(&self, stream: RdmaStream, setup: Setup) -> Arc<dyn Connection> {
        if self.is_required {
            return Multiplexer::start(Factory.name(), Box::new(stream), setup.control);
        }
        let mut multipath = self.tcp.multipath(&setup);
        multipath.add_stream(setup.channel.id, Box::new(stream));
        Multiplexer::start(Factory.name(), Box::new(multipath), setup.control)
    }

    fn judge(&self, error: &ignis_rdma::Error, attempts: u32, elapsed: Duration) -> Verdict {
        let may_try_again = match error.kind() {
            _ if error.exhaustion().is_some() => return Verdict::Exhausted,
            ErrorKind::Disconnected => attempts < ATTEMPTS,
            // These two take long to show, so TCP is the better answer wherever it is allowed.
            ErrorKind::Unreachable => self.is_required && attempts < ATTEMPTS,
            ErrorKind::TimedOut => {
                self.is_required && (attempts < ATTEMPTS || elapsed < self.adapters.patience)
            }
            _ => return Verdict::GiveUp,
        };
        if may_try_again { Verdict::TryAgain } else { Verdict::Indifferent }
    }

    /// Tries once, with new queue pairs, since one whose set-up was aborted cannot be used again.
    fn attempt(&self, setup: &mut Setup) -> io::Result<Result<RdmaStream, Failure>> {
        let prepared = self.prepare(setup);
        setup.channel.send(&prepared.as_ref().map(|(_, offer)| offer).map_err(ToString::to_string));
        let offer: Result<Offer, String> = receive(setup)?;
        let (mut prepared, offer) = match (prepared, offer) {
            (Ok((prepared, _)), Ok(offer)) => (prepared, offer),
            (ours, theirs) => return Ok(Err(Failure { ours: ours.err(), theirs: theirs.err() })),
        };
        prepared.stream.peer_ring = RemoteRegion::from_bytes(&offer.ring).map_err(io::Error::other)?;

        let mut theirs: Option<Result<(), String>> = None;
        // The listener is closed before this end waits for the other, which may be waiting at it.
        let ours = match (prepared.listener.take(), offer.address) {
            (Some(listener), None) => loop {
                match listener.next_request(TICK) {
                    Ok(request) if request.private_data().starts_with(&prepared.secret) => {
                        break request.accept(&prepared.stream.qp, &[]);
                    }
                    Err(error) if error.kind() != ErrorKind::TimedOut || error.exhaustion().is_some() => {
                        break Err(error);
                    }
                    _ => check_wanted(setup)?,
                }
                theirs = setup.channel.receive()?;
                // If the peer sends anything before it has been accepted, that is a failure.
                if theirs.is_some() {
                    break Ok(());
                }
            },
            (None, Some(address)) => prepared.adapter.create_connector().and_then(|connector| {
                connector.connect(&prepared.stream.qp, address, &offer.secret)?;
                // On iWARP, the end that connected must send first.
                prepared.stream.post(0, &[])
            }),
            _ => return Err(garbled("an offer for the wrong end of a link")),
        };
        setup.channel.send(&ours.as_ref().map_err(ToString::to_string));
        Ok(match (ours, theirs.map_or_else(|| receive(setup), Ok)?) {
            (Ok(()), Ok(())) => Ok(prepared.stream),
            (ours, theirs) => Err(Failure { ours: ours.err(), theirs: theirs.err() }),
        })
    }

    fn prepare(&self, setup: &Setup) -> ignis_rdma::Result<(Prepared, Offer)> {
        let local =
            setup.channel.socket.local_address().map_or(Ipv4Addr::LOCALHOST.into(), |address| address.ip());
        let adapter = self.adapters.at(local)?;
        let peer_ring_bytes = setup.peer_address.first().and_then(|&power| 1usize.checked_shl(power.into()));
        let stream = RdmaStream::new(
            &adapter,
            peer_ring_bytes.unwrap_or(usize::MAX).clamp(64 << 10, self.ring_bytes),
        )?;
        let (listener, secret) = (setup.is_listener.then(|| adapter.listen(0)).transpose()?, random());
        let (ring, address) = (stream.own_ring()?.to_bytes(), listener.as_ref().map(Listener::local_addr));
        Ok((Prepared { adapter, stream, listener, secret }, Offer { ring, address, secret }))
    }
}

impl Failure {
    /// A lack of resources at the other end has the kind `ResourceBusy`.
    fn into_error(self, their_verdict: Verdict) -> io::Error {
        if let Some(exhaustion) = self.ours.as_ref().and_then(ignis_rdma::Error::exhaustion) {
            return exhaustion;
        }
        let theirs = self.theirs.unwrap_or_default();
        match self.ours {
            _ if their_verdict == Verdict::Exhausted => io::Error::new(io::ErrorKind::ResourceBusy, theirs),
            Some(ours) => io::Error::new(io::ErrorKind::Unsupported, ours.to_string()),
            None => io::Error::new(io::ErrorKind::Unsupported, format!("at the other end, {theirs}")),
        }
    }
}

/// This needs no deadline, since the failure detector ends the communicators of a peer that is silent. But the peer
/// may be heard on another network than this socket's.
fn receive<T: DeserializeOwned>(setup: &mut Setup) -> io::Result<T> {
    // The ends must be able to finish their exchange when this one has no descriptor left.
    let (never_rung, start) = (Doorbell::new().ok(), Instant::now());
    loop {
        if let Some(message) = setup.channel.receive()? {
            return Ok(message);
        }
        check_wanted(setup)?;
        let socket = &setup.channel.socket;
        if socket.unacknowledged().is_some_and(|bytes| bytes > 0)
            && start.elapsed().min(socket.host_silence()) >= LONGEST_SILENCE
        {
            return Err(io::ErrorKind::TimedOut.into());
        }
        match &never_rung {
            Some(doorbell) => _ = doorbell.sleep(&mut [setup.channel.watch()], TICK),
            None => std::thread::sleep(TICK / 10),
        }
    }
}

fn check_wanted(setup: &Setup) -> io::Result<()> {
    setup.control.peer.upgrade().map(drop).ok_or_else(|| io::Error::other("its communicators have ended"))
}

#[cfg(test)]
#[path = "connect_tests.rs"]
mod tests;
