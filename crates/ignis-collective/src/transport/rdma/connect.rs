//! Turning an authenticated TCP connection into an RDMA link.
//!
//! Each end registers its memory and sends an *offer*. The higher rank connects, with the secret of
//! the lower one's offer. Each then says how that went, so both come to the same decision.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use ignis_os::doorbell::Doorbell;
use ignis_rdma::{Adapter, ErrorKind, Listener, RemoteRegion};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::adapter::{Fabric, ring_bytes};
use super::{Rdma, Stream};
use crate::base::random;
use crate::net::Channel;
use crate::transport::{Link, garbled, tcp::Tcp};

/// How often a wait asks whether the link is still wanted.
const TICK: Duration = Duration::from_millis(50);

#[derive(Serialize, Deserialize)]
pub(super) struct Offer {
    pub ring: [u8; RemoteRegion::BYTES],
    /// From the end that listens.
    pub address: Option<SocketAddr>,
    pub secret: [u8; 16],
}

/// What went wrong with RDMA, on one end or the other.
type Trouble = String;

pub(crate) struct Opening {
    pub channel: Channel,
    pub fabric: Arc<Fabric>,
    pub listens: bool,
    pub ranks: usize,
    /// A handle on the doorbell that this rank's engine sleeps on.
    pub doorbell: Doorbell,
    pub is_wanted: Box<dyn Fn() -> bool + Send>,
}

struct Prepared {
    adapter: Adapter,
    stream: Stream,
    listener: Option<Listener>,
    secret: [u8; 16],
}

impl Opening {
    /// Blocks until the link is open. If it had to take TCP instead, this also says why.
    pub fn finish(mut self) -> io::Result<(Link, Option<Trouble>)> {
        match self.negotiate()? {
            Ok(stream) => Ok((Link::Other(Box::new(Rdma::new(stream, self.doorbell))), None)),
            Err(trouble) if self.fabric.is_required => {
                Err(io::Error::new(io::ErrorKind::Unsupported, trouble))
            }
            Err(trouble) => Ok((Link::Other(Box::new(Tcp::new(self.channel.socket))), Some(trouble))),
        }
    }

    fn negotiate(&mut self) -> io::Result<Result<Stream, Trouble>> {
        let prepared = self.prepare().map_err(|error| error.to_string());
        self.channel.send(&prepared.as_ref().map(|(_, offer)| offer));
        let offer: Result<Offer, Trouble> = self.hear()?;
        let (mut prepared, offer) = match (prepared, offer) {
            (Ok((prepared, _)), Ok(offer)) => (prepared, offer),
            (Err(trouble), _) => return Ok(Err(trouble)),
            (_, Err(trouble)) => return Ok(Err(format!("at the other end, {trouble}"))),
        };
        prepared.stream.peer_ring = RemoteRegion::from_bytes(&offer.ring).map_err(io::Error::other)?;

        let mut theirs: Option<Result<(), Trouble>> = None;
        let ours = match (&prepared.listener, offer.address) {
            (Some(listener), None) => loop {
                match listener.next_request(TICK) {
                    Ok(request) if request.private_data().starts_with(&prepared.secret) => {
                        break request.accept(&prepared.stream.qp, &[]);
                    }
                    Err(error) if error.kind() != ErrorKind::TimedOut => break Err(error),
                    _ => self.check_wanted()?,
                }
                theirs = self.channel.receive()?;
                // The peer speaks before it has been accepted only to say that it failed.
                if theirs.is_some() {
                    break Ok(());
                }
            },
            (None, Some(address)) => prepared.adapter.create_connector().and_then(|connector| {
                connector.connect(&prepared.stream.qp, address, &offer.secret)?;
                prepared.stream.speak_first()
            }),
            _ => return Err(garbled("an offer for the wrong end of a link")),
        };
        let ours = ours.map_err(|error| error.to_string());
        self.channel.send(&ours);
        let theirs = theirs.map_or_else(|| self.hear(), Ok)?;
        let theirs = theirs.map_err(|trouble| format!("at the other end, {trouble}"));
        let outcome = ours.and(theirs);
        if outcome.is_err() {
            // A peer that left after it had spoken looks like trouble too. Only one that answers was there for it.
            self.channel.send(&());
            self.hear::<()>()?;
        }
        Ok(outcome.map(|()| prepared.stream))
    }

    fn prepare(&self) -> ignis_rdma::Result<(Prepared, Offer)> {
        let local =
            self.channel.socket.local_address().map_or(Ipv4Addr::LOCALHOST.into(), |address| address.ip());
        let adapter = self.fabric.adapter(local)?;
        let stream = Stream::new(&adapter, ring_bytes(self.ranks))?;
        let (listener, secret) = (self.listens.then(|| adapter.listen(0)).transpose()?, random());
        let (ring, address) = (stream.own_ring()?.to_bytes(), listener.as_ref().map(Listener::local_addr));
        Ok((Prepared { adapter, stream, listener, secret }, Offer { ring, address, secret }))
    }

    /// Needs no deadline: the endpoint thread ends a communicator whose peer is silent.
    fn hear<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let never_rung = Doorbell::new()?;
        loop {
            if let Some(message) = self.channel.receive()? {
                return Ok(message);
            }
            self.check_wanted()?;
            never_rung.sleep(&mut [self.channel.watch()], TICK);
        }
    }

    fn check_wanted(&self) -> io::Result<()> {
        if (self.is_wanted)() { Ok(()) } else { Err(io::Error::other("the communicator has ended")) }
    }
}
