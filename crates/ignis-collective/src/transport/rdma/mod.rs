//! RDMA, on any provider: a byte stream over one queue pair. All its memory is registered when it connects.
//!
//! A small write travels in an RDMA send, between bounce buffers. A large one is copied to a staging ring in
//! chunks; each chunk is written to the same place in the peer's ring, and announced by a send. So data lands
//! without the receiver's help, and a sender that has handed it over may leave.
//!
//! A send that finds no receive posted is fatal, so the sender holds credits: one for each of the peer's bounce
//! buffers, and one for each byte of its ring. They come back with every send in the other direction, or in a
//! send of their own once enough are owed.

mod adapter;
mod connect;
mod one_sided;
mod prefix;
mod stream;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use self::adapter::{Adapters, Options};
pub(crate) use self::one_sided::OneSided;
use super::tcp::Tcp;
use super::{Connected, OpenOptions, Setup, Transport, TransportFactory};
use crate::base::log::log;
use crate::base::settings::Settings;
use crate::{Error, ErrorKind, Result};

pub struct Factory;

struct Rdma {
    adapters: Adapters,
    /// Whether a connection that cannot use RDMA fails, rather than take TCP.
    is_required: bool,
    /// The size that this end wants for each of a connection's two rings, a power of two.
    ring_bytes: usize,
    /// What a connection falls back to.
    tcp: Tcp,
}

impl TransportFactory for Factory {
    fn name(&self) -> &'static str {
        "rdma"
    }

    fn check(&self, settings: &Settings) -> Result<String> {
        Ok(format!("{:?}", Options::read(settings)?))
    }

    fn open(&self, options: &OpenOptions<'_>) -> Result<Option<Arc<dyn Transport>>> {
        Ok(Rdma::open(options)?.map(|rdma| Arc::new(rdma) as _))
    }
}

impl Rdma {
    fn open(options: &OpenOptions<'_>) -> Result<Option<Self>> {
        /// A rank's connections share this much, down to a smallest ring.
        const BUDGET: usize = 4 << 20;
        let OpenOptions { settings, is_required, advertised, ranks } = *options;
        // An adapter would send in the clear.
        if settings.encrypt || advertised.iter().all(|address| address.is_loopback() && !is_required) {
            return Ok(None);
        }
        let ring_bytes = (BUDGET / ranks.next_power_of_two()).clamp(128 << 10, 1 << 20);
        match Adapters::open(&Options::read(settings)?, is_required, advertised, ring_bytes) {
            Ok(adapters) => {
                let tcp = Tcp::new(ranks);
                Ok(adapters.map(|adapters| Self { adapters, is_required, ring_bytes, tcp }))
            }
            Err(error) if is_required => Err(match error.exhaustion() {
                Some(cause) => Error::system("open the RDMA adapter", cause),
                None => {
                    Error::new(ErrorKind::InvalidSetting, format!("cannot use IGNIS_TRANSPORT=rdma: {error}"))
                }
            }),
            Err(error) => {
                log!(WARN, "using TCP between hosts, because RDMA failed: {error}");
                Ok(None)
            }
        }
    }
}

impl Transport for Rdma {
    fn address(&self) -> Vec<u8> {
        [vec![self.ring_bytes.ilog2() as u8], self.tcp.address()].concat()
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
