//! How bytes reach a peer.

mod kind;
mod link;
mod loopback;
pub(crate) mod rdma;
mod shm;
mod tcp;

pub use self::kind::{LinkKind, Transport};
pub(crate) use self::link::*;
pub(crate) use self::shm::{LEAST_CHUNK, Shm, chunk_bytes};
use crate::Result;
use crate::base::settings::Settings;
use crate::model::topology::Topology;

/// What the planner knows of a kind of link. Times are in microseconds.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Capabilities {
    /// From a message's start until the peer sees it.
    pub latency: f64,
    /// A rank's work to send one message and receive one.
    pub per_message: f64,
    pub per_byte: f64,
    /// The most bytes that the link takes in one piece.
    pub chunk_bytes: usize,
    /// Whether an exchange is faster chunk by chunk, in step with the peer, than as one zero-copy message.
    pub prefers_chunks: bool,
}

/// The capabilities of the links within a shared-memory domain, and then of those between domains.
pub(crate) fn capabilities(topology: &Topology) -> [Capabilities; 2] {
    let chunk_bytes = chunk_bytes(topology.ring_bytes());
    let prefers_chunks = chunk_bytes >= shm::LEAST_PULLED;
    [
        Capabilities {
            latency: 0.3,
            per_message: 0.05,
            per_byte: 1.0 / 12_000.0,
            chunk_bytes,
            prefers_chunks,
        },
        Capabilities {
            latency: 10.0,
            per_message: 4.0,
            per_byte: 1.0 / 3_000.0,
            chunk_bytes: 512 << 10,
            prefers_chunks: false,
        },
    ]
}

pub(crate) fn selected(settings: &Settings) -> Transport {
    settings.parse("IGNIS_TRANSPORT", str::parse).ok().flatten().unwrap_or_default()
}

/// Checks the transports' settings.
pub(crate) fn check(settings: &Settings) -> Result<()> {
    settings.parse("IGNIS_TRANSPORT", str::parse::<Transport>)?;
    rdma::Options::read(settings).map(drop)
}
