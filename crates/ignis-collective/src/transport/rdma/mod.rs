//! RDMA, on any provider: a byte stream over a queue pair for each of the rank's cards. Large payloads in registered
//! memory bypass the stream, as [`link`] says.
//!
//! A small write travels in an RDMA send, between bounce buffers. A large one is copied to a staging ring in
//! chunks; each chunk is written to the same place in the peer's ring, and announced by a send. So data lands
//! without the receiver's help, and a sender that has handed it over may leave.
//!
//! A send that finds no receive posted is fatal, so the sender holds credits: one for each of the peer's bounce
//! buffers, and one for each byte of its ring. They come back with every send in the other direction, or in a
//! send of their own once enough are owed.

mod adapter;
mod card;
mod choice;
mod connect;
mod connection;
mod fetch;
mod gpu;
mod link;
mod one_sided;
mod options;
mod pairing;
mod prefix;
#[cfg(test)]
mod read_tests;
mod reads;
mod rings;
mod stream;
mod striped;
mod survey;
#[cfg(test)]
mod tests;

use std::sync::{Arc, Mutex};

use self::adapter::Adapters;
pub(crate) use self::adapter::MOST_CARDS;
pub use self::card::{CardTraffic, traffic};
pub(crate) use self::gpu::{RdmaPeer, ReadableGpuMemory, RemoteRead};
pub(crate) use self::one_sided::OneSided;
use self::options::Options;
use self::pairing::{History, Listed};
pub use self::survey::CardReport;
pub(crate) use self::survey::report;
use super::tcp::Tcp;
use super::{Capabilities, Connected, OpenOptions, Setup, Transport, TransportFactory};
use crate::base::log::log;
use crate::base::settings::Settings;
use crate::model::topology::Topology;
use crate::{Error, ErrorKind, Result};

const NOT_ENCRYPTED: &str = "IGNIS_ENCRYPT is set, and a card would send in the clear";

pub struct Factory;

struct Rdma {
    adapters: Adapters,
    history: Mutex<History>,
    /// What a connection falls back to.
    tcp: Tcp,
}

impl TransportFactory for Factory {
    fn name(&self) -> &'static str {
        "rdma"
    }

    /// Each of the rank's own cards counts as 100 Gb/s. The `soft` provider runs on TCP.
    fn capabilities(&self, _: &Topology, address: &[u8]) -> Capabilities {
        let listed = postcard::from_bytes::<Vec<Listed>>(address).unwrap_or_default();
        match listed.iter().filter(|card| card.is_own && card.address.is_some()).count() {
            0 => Capabilities::TCP,
            cards => {
                let per_byte = 1.0 / (12_000.0 * cards as f64);
                Capabilities { latency: 3.0, per_message: 1.0, per_byte, ..Capabilities::TCP }
            }
        }
    }

    fn check(&self, settings: &Settings) -> Result<String> {
        Ok(format!("{:?}", Options::read(settings, false)?))
    }

    fn open(&self, options: &OpenOptions<'_>) -> Result<Option<Arc<dyn Transport>>> {
        Ok(Rdma::open(options)?.map(|rdma| Arc::new(rdma) as _))
    }
}

impl Rdma {
    fn new(adapters: Adapters, ranks: usize) -> Self {
        Self { adapters, history: Mutex::default(), tcp: Tcp::new(ranks) }
    }

    fn open(options: &OpenOptions<'_>) -> Result<Option<Self>> {
        let OpenOptions { settings, is_required, advertised, ranks } = *options;
        if advertised.iter().all(|address| address.is_loopback() && !is_required) {
            return Ok(None);
        } else if settings.encrypt {
            log!(INFO, "passing over any RDMA cards: {NOT_ENCRYPTED}");
            return Ok(None);
        }
        match Adapters::open(Options::read(settings, is_required)?, &settings.host_ranks(), advertised) {
            Ok(adapters) => Ok(adapters.map(|adapters| Self::new(adapters, ranks))),
            Err(error) if is_required && error.kind() == ErrorKind::InvalidSetting => {
                Err(Error::new(error.kind(), format!("cannot use IGNIS_TRANSPORT=rdma: {error}")))
            }
            Err(error) if is_required => Err(error),
            Err(error) => {
                log!(WARN, "using TCP between hosts, because RDMA failed: {error}");
                Ok(None)
            }
        }
    }
}

impl Transport for Rdma {
    fn address(&self) -> Vec<u8> {
        [crate::net::encode(&self.adapters.listed), self.tcp.address()].concat()
    }

    fn connect(self: Arc<Self>, setup: Setup, done: Box<dyn FnOnce(Connected) + Send>) {
        // Providers block while they connect. The thread is handed `done` only once it is known to exist.
        let (hand_over, handed) = std::sync::mpsc::channel::<Box<dyn FnOnce(Connected) + Send>>();
        let connect = move || handed.recv().map(|done| done(self.connect_now(setup)));
        match ignis_os::thread::spawn("ignis-connect", connect) {
            Ok(_) => drop(hand_over.send(done)),
            Err(error) => done(Err(error)),
        }
    }
}
