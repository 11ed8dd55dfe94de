//! Turns an authenticated TCP connection into an RDMA stream.
//!
//! Each end registers its memory and sends an offer. One end listens, and the other connects with the secret of
//! the listener's offer. Each then says how that went, so both come to the same decision.

#![forbid(unsafe_code)]

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use ignis_os::doorbell::Doorbell;
use ignis_rdma::{Adapter, ErrorKind, Listener, RemoteRegion};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::stream::RdmaStream;
use super::{Factory, Rdma};
use crate::base::error::garbled;
use crate::base::log::log;
use crate::base::random;
use crate::transport::stream::Multiplexer;
use crate::transport::{Connected, Setup, TransportFactory, tcp};

/// How often a wait asks whether the connection is still wanted.
const TICK: Duration = Duration::from_millis(50);

#[derive(Serialize, Deserialize)]
pub(super) struct Offer {
    pub ring: [u8; RemoteRegion::BYTES],
    /// Only the end that listens gives one.
    pub address: Option<SocketAddr>,
    pub secret: [u8; 16],
}

/// What went wrong with RDMA, on one end or the other.
type Problem = String;

struct Prepared {
    adapter: Adapter,
    stream: RdmaStream,
    listener: Option<Listener>,
    secret: [u8; 16],
}

impl Rdma {
    /// Blocks until the connection is open. Where RDMA fails and is not required, both ends take TCP.
    pub(super) fn connect_now(&self, mut setup: Setup) -> Connected {
        match self.negotiate(&mut setup)? {
            Ok(stream) => Ok(Multiplexer::start(Factory.name(), stream, setup.control)),
            Err(problem) if self.is_required => Err(io::Error::new(io::ErrorKind::Unsupported, problem)),
            Err(problem) => {
                log!(WARN, "using TCP to process {}, because RDMA failed: {problem}", setup.peer_process);
                Ok(tcp::connection(setup.channel.socket, setup.control))
            }
        }
    }

    fn negotiate(&self, setup: &mut Setup) -> io::Result<Result<RdmaStream, Problem>> {
        let prepared = self.prepare(setup).map_err(|error| error.to_string());
        setup.channel.send(&prepared.as_ref().map(|(_, offer)| offer));
        let offer: Result<Offer, Problem> = receive(setup)?;
        let (mut prepared, offer) = match (prepared, offer) {
            (Ok((prepared, _)), Ok(offer)) => (prepared, offer),
            (Err(problem), _) => return Ok(Err(problem)),
            (_, Err(problem)) => return Ok(Err(format!("at the other end, {problem}"))),
        };
        prepared.stream.peer_ring = RemoteRegion::from_bytes(&offer.ring).map_err(io::Error::other)?;

        let mut theirs: Option<Result<(), Problem>> = None;
        let ours = match (&prepared.listener, offer.address) {
            (Some(listener), None) => loop {
                match listener.next_request(TICK) {
                    Ok(request) if request.private_data().starts_with(&prepared.secret) => {
                        break request.accept(&prepared.stream.qp, &[]);
                    }
                    Err(error) if error.kind() != ErrorKind::TimedOut => break Err(error),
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
        let ours = ours.map_err(|error| error.to_string());
        setup.channel.send(&ours);
        let theirs = theirs.map_or_else(|| receive(setup), Ok)?;
        let theirs = theirs.map_err(|problem| format!("at the other end, {problem}"));
        let outcome = ours.and(theirs);
        if outcome.is_err() {
            // A peer that has exited also makes RDMA fail. One more exchange shows that it is still there.
            setup.channel.send(&());
            receive::<()>(setup)?;
        }
        Ok(outcome.map(|()| prepared.stream))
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

/// This needs no deadline, since the failure detector ends the communicators of a peer that is silent.
fn receive<T: DeserializeOwned>(setup: &mut Setup) -> io::Result<T> {
    let never_rung = Doorbell::new()?;
    loop {
        if let Some(message) = setup.channel.receive()? {
            return Ok(message);
        }
        check_wanted(setup)?;
        never_rung.sleep(&mut [setup.channel.watch()], TICK);
    }
}

fn check_wanted(setup: &Setup) -> io::Result<()> {
    setup.control.peer.upgrade().map(drop).ok_or_else(|| io::Error::other("its communicators have ended"))
}
