//! Turns an authenticated TCP connection into an RDMA stream, over one pair of cards after another.
//!
//! For each pair, each end registers its memory and sends an offer. One end listens, and the other connects with the secret of
//! the listener's offer. Each then says how that went, so both come to the same decision: to use the
//! connection, to try again, or to do without RDMA.

#![forbid(unsafe_code)]

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ignis_os::doorbell::Doorbell;
use ignis_os::limits;
use ignis_rdma::{ErrorKind, Listener, RemoteRegion};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::connection::RdmaConnection;
use super::pairing::{self, Listed};
use super::prefix::Kind;
use super::stream::RdmaStream;
use super::striped::Striped;
use super::{Factory, Rdma};
use crate::base::error::garbled;
use crate::base::log::log;
use crate::base::{lock, random};
use crate::transport::stream::Multiplexer;
use crate::transport::{Connected, Connection, Setup, TransportFactory};

/// How often a wait asks whether the connection is still wanted.
pub const TICK: Duration = Duration::from_millis(50);
/// The set-up begins again on a new socket if the peer's host has not acknowledged a message for this long.
const LONGEST_SILENCE: Duration = Duration::from_secs(2);
/// How often a failure that may pass is tried.
const ATTEMPTS: u32 = 3;
/// How long a connect may take if something else can serve instead, and if nothing can.
const BRIEF_CONNECT: Duration = Duration::from_secs(5);
pub const LONG_CONNECT: Duration = Duration::from_secs(30);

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
    /// Whether both ends were ready, so that the fault may lie in the network.
    was_dialled: bool,
}

/// A pair of cards to try.
#[derive(Clone, Copy)]
struct Route {
    own: Listed,
    theirs: Listed,
    /// Whether the connection will have no RDMA without it.
    is_last_hope: bool,
}

struct Prepared {
    stream: RdmaStream,
    listener: Option<Listener>,
    secret: [u8; 16],
}

impl Rdma {
    /// Blocks until the connection is open. Where RDMA fails and is not required, both ends take TCP.
    pub(super) fn connect_now(&self, mut setup: Setup) -> Connected {
        let (theirs, _) = postcard::take_from_bytes::<Vec<Listed>>(&setup.peer_address)
            .map_err(|_| garbled("an unreadable list of cards"))?;
        let (own, side, peer) =
            (&self.adapters.listed[..], usize::from(!setup.is_listener), setup.peer_process);
        let pairing = pairing::pair(if setup.is_listener { [own, &theirs] } else { [&theirs, own] });
        let (mut streams, mut failure) = (Vec::new(), None);
        for (index, pair) in pairing.wanted.iter().chain(&pairing.spares).enumerate() {
            if index >= pairing.wanted.len() && !streams.is_empty() {
                break;
            }
            let is_last_hope = streams.is_empty() && index + 1 == pairing.wanted.len() + pairing.spares.len();
            let route = Route { own: own[pair[side]], theirs: theirs[pair[1 - side]], is_last_hope };
            match self.connect_cards(&mut setup, route)? {
                Ok(stream) => streams.push(stream),
                Err(error) => {
                    if let Some((own, theirs)) = route.own.address.zip(route.theirs.address) {
                        log!(
                            INFO,
                            "passing over the RDMA cards {own} and {theirs} for process {peer}: {error}"
                        );
                    }
                    failure.get_or_insert(error);
                }
            }
        }
        if !streams.is_empty() {
            return Ok(self.connection(streams, setup));
        }
        let error = failure.unwrap_or_else(|| garbled("a list with no card of its own"));
        if self.adapters.options.is_required {
            return Err(error);
        }
        log!(WARN, "using TCP to process {peer}, because RDMA failed: {}", limits::describe(&error));
        Ok(self.tcp.connection(setup))
    }

    /// Gives the stream over a pair of cards, or why there is none. Both ends come to the same decision.
    fn connect_cards(&self, setup: &mut Setup, route: Route) -> io::Result<io::Result<RdmaStream>> {
        let (start, mut attempts) = (Instant::now(), 0);
        let addresses = route.own.address.zip(route.theirs.address).map(<[_; 2]>::from);
        let note =
            |has_connected| addresses.map(|it| lock(&self.history).note(it, has_connected, Instant::now()));
        let is_needed = route.is_last_hope && self.adapters.options.is_required;
        let objection =
            addresses.filter(|_| !is_needed).and_then(|it| lock(&self.history).objection(it, start));
        loop {
            let failure = match self.attempt(setup, route, objection.as_deref())? {
                Ok(stream) => {
                    note(true);
                    return Ok(Ok(stream));
                }
                Err(failure) => failure,
            };
            attempts += 1;
            let judge = |error| self.judge(error, is_needed, attempts, start.elapsed());
            let ours = failure.ours.as_ref().map_or(Verdict::Indifferent, judge);
            // A peer that has exited also makes RDMA fail, and this exchange shows that it is still there. It also
            // outlasts a stopped process, so that spoils only one attempt.
            setup.channel.send(&ours);
            let (theirs, was_dialled) = (receive(setup)?, failure.was_dialled);
            let (verdict, error) = (ours.max(theirs), failure.into_error(theirs));
            if verdict != Verdict::TryAgain {
                if was_dialled && verdict != Verdict::Exhausted {
                    note(false);
                }
                return Ok(Err(
                    objection.map_or(error, |why| io::Error::new(io::ErrorKind::Unsupported, why))
                ));
            }
            log!(INFO, "connecting to process {} again, because RDMA failed: {error}", setup.peer_process);
        }
    }

    /// Unless RDMA is required, the queue pairs are a path that a TCP connection replaces if one of them fails.
    fn connection(&self, streams: Vec<RdmaStream>, mut setup: Setup) -> Arc<dyn Connection> {
        let cards = streams.iter().map(|stream| Arc::clone(&stream.card)).collect();
        let (stream, is_required) = (Striped::over(streams), self.adapters.options.is_required);
        RdmaConnection::start(cards, setup.control.clone(), is_required, |control| {
            if is_required {
                return Multiplexer::start(Factory.name(), stream, control);
            }
            setup.control = control;
            let mut multipath = self.tcp.multipath(&setup);
            multipath.add_stream(setup.channel.id, stream);
            Multiplexer::start(Factory.name(), Box::new(multipath), setup.control)
        })
    }

    fn judge(&self, error: &ignis_rdma::Error, is_needed: bool, attempts: u32, elapsed: Duration) -> Verdict {
        let may_try_again = match error.kind() {
            _ if error.exhaustion().is_some() => return Verdict::Exhausted,
            ErrorKind::Disconnected => attempts < ATTEMPTS,
            // These two take long to show, so another card or TCP is the better answer wherever there is one.
            ErrorKind::Unreachable => is_needed && attempts < ATTEMPTS,
            ErrorKind::TimedOut => {
                is_needed && (attempts < ATTEMPTS || elapsed < self.adapters.options.peer_timeout)
            }
            _ => return Verdict::GiveUp,
        };
        if may_try_again { Verdict::TryAgain } else { Verdict::Indifferent }
    }

    /// Tries once, with new queue pairs, since one whose set-up was aborted cannot be used again.
    fn attempt(
        &self,
        setup: &mut Setup,
        route: Route,
        objection: Option<&str>,
    ) -> io::Result<Result<RdmaStream, Failure>> {
        let prepared = objection.is_none().then(|| self.prepare(setup, route.own));
        setup.channel.send(&match &prepared {
            Some(prepared) => prepared.as_ref().map(|(_, offer)| offer).map_err(ToString::to_string),
            None => Err(objection.unwrap_or_default().to_owned()),
        });
        let offer: Result<Offer, String> = receive(setup)?;
        let (mut prepared, offer) = match (prepared, offer) {
            (Some(Ok((prepared, _))), Ok(offer)) => (prepared, offer),
            (ours, theirs) => {
                return Ok(Err(Failure {
                    ours: ours.and_then(Result::err),
                    theirs: theirs.err(),
                    was_dialled: false,
                }));
            }
        };
        prepared.stream.set_peer_ring(RemoteRegion::from_bytes(&offer.ring).map_err(io::Error::other)?);

        let limit = if route.is_last_hope { LONG_CONNECT } else { BRIEF_CONNECT };
        let mut theirs: Option<Result<(), String>> = None;
        // The listener is closed before this end waits for the other, which may be waiting at it.
        let ours = match (prepared.listener.take(), offer.address) {
            (Some(listener), None) => loop {
                match listener.next_request(TICK) {
                    Ok(request) if request.private_data().starts_with(&prepared.secret) => {
                        break request.timeout(limit).accept(&prepared.stream.qp, &[]);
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
            (None, Some(address)) => prepared.stream.card.adapter.create_connector().and_then(|connector| {
                connector.timeout(limit).connect(&prepared.stream.qp, address, &offer.secret)?;
                // On iWARP, the end that connected must send first.
                prepared.stream.post(Kind::Plain, 0, &[])
            }),
            _ => return Err(garbled("an offer for the wrong end of a link")),
        };
        setup.channel.send(&ours.as_ref().map_err(ToString::to_string));
        Ok(match (ours, theirs.map_or_else(|| receive(setup), Ok)?) {
            (Ok(()), Ok(())) => Ok(prepared.stream),
            (ours, theirs) => Err(Failure { ours: ours.err(), theirs: theirs.err(), was_dialled: true }),
        })
    }

    fn prepare(&self, setup: &Setup, card: Listed) -> ignis_rdma::Result<(Prepared, Offer)> {
        let local = card.address.or(setup.channel.socket.local_address().map(|address| address.ip()));
        let card = self.adapters.at(local.unwrap_or(Ipv4Addr::LOCALHOST.into()))?;
        let stream = RdmaStream::new(&card)?;
        let (listener, secret) = (setup.is_listener.then(|| card.adapter.listen(0)).transpose()?, random());
        let (ring, address) = (stream.own_ring()?.to_bytes(), listener.as_ref().map(Listener::local_addr));
        Ok((Prepared { stream, listener, secret }, Offer { ring, address, secret }))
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
