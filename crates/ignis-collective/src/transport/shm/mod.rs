//! Shared memory, between ranks of one domain.
//!
//! Each link has a segment of its own for each direction, so links share nothing that could hold them up. A
//! segment takes memory only as its traffic needs it, and keeps no descriptor open. The connection only passes
//! handles: of those segments, of users' shared buffers, and of the doorbells that wake sleeping threads.

mod adaptive_copy;
mod connection;
mod link;
mod ping_pong;
mod regions;
mod ring;
mod segment;

use std::sync::Arc;

pub use self::link::{LEAST_CHUNK, LEAST_MAPPED, ShmLink};
pub(super) use self::ping_pong::PingPongBuffer;
use super::{Capabilities, Connected, OpenOptions, Setup, Transport, TransportFactory};
use crate::Result;
use crate::model::topology::Topology;

pub struct Factory;

impl TransportFactory for Factory {
    fn name(&self) -> &'static str {
        "shm"
    }

    fn open(&self, _: &OpenOptions<'_>) -> Result<Option<Arc<dyn Transport>>> {
        Ok(Some(Arc::new(Self)))
    }

    fn needs_shared_memory(&self) -> bool {
        true
    }

    fn capabilities(&self, topology: &Topology, _: &[u8]) -> Capabilities {
        let chunk_bytes = chunk_bytes(ring_bytes(topology));
        let prefers_chunks = chunk_bytes >= link::LEAST_PULLED;
        Capabilities {
            latency: 0.3,
            per_message: 0.13,
            per_byte: 1.0 / 12_000.0,
            across_caches: 2.0,
            chunk_bytes,
            prefers_chunks,
        }
    }
}

impl Transport for Factory {
    fn connect(self: Arc<Self>, setup: Setup, done: Box<dyn FnOnce(Connected) + Send>) {
        done(
            connection::ShmConnection::new(setup.channel.socket, setup.peer_process, setup.control)
                .map(|it| Arc::new(it) as _),
        );
    }
}

/// The most bytes that a link's ring grows to, in each direction. A communicator's links share a fixed budget.
fn ring_bytes(topology: &Topology) -> usize {
    const BUDGET: usize = 2 << 20;
    // A ring that is larger than this has left the cache by the time that it is used again.
    const LARGEST: usize = 512 << 10;
    (BUDGET / topology.largest_domain.next_power_of_two()).clamp(segment::FIRST_RING_BYTES, LARGEST)
}

/// The most that one frame carries through a ping-pong buffer or a ring.
#[inline]
fn chunk_bytes(ring_bytes: usize) -> usize {
    /// With this limit, a ping-pong buffer stays in a core's own cache.
    const LONGEST: usize = 128 << 10;
    (ring_bytes / 4).min(LONGEST)
}
