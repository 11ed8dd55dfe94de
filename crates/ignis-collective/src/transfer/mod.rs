//! One-sided reads and writes between any two processes, with no launcher and no group.
//!
//! An [`Agent`] registers memory as a [`Region`], whose ticket lets other agents read or write it. The owner's own
//! threads need do nothing for that.
//!
//! # Writing pieces, with a note for the owner
//!
//! ```
//! use ignis::transfer::{Access, Piece};
//! use std::time::Duration;
//!
//! // The two would usually be in different processes, and `Agent::new()` listens for other hosts too.
//! let builder = ignis::Communicator::builder().interface("127.0.0.1");
//! let (decoder, prefill) = (builder.agent("decoder")?, builder.agent("prefill")?);
//! let cache = decoder.register(vec![0.0f32; 1024], Access::Write)?;
//! let ticket: Vec<u8> = cache.ticket();
//!
//! let blocks = prefill.register(vec![7.0f32; 32], Access::Local)?;
//! let remote = prefill.open(&ticket)?;
//! let pieces = [Piece::new(0, 400, 64), Piece::new(64, 2000, 64)];
//! prefill.write(&blocks, &remote, Some(&pieces), Some(b"layer 3"))?.wait()?;
//!
//! assert_eq!(decoder.next_notification(Duration::from_secs(60))?.data, b"layer 3");
//! assert_eq!(*cache.take_back(100..116)?, [7.0; 16]);
//! # Ok::<(), ignis::Error>(())
//! ```
//!
//! # Reading a whole region, until its owner revokes it
//!
//! ```
//! use ignis::transfer::Access;
//!
//! let builder = ignis::Communicator::builder().interface("127.0.0.1");
//! let (trainer, worker) = (builder.agent("trainer")?, builder.agent("worker")?);
//! let weights = trainer.register(vec![0.5f32; 1024], Access::Read)?;
//!
//! let remote = worker.open(&weights.ticket())?;
//! let copy = worker.register(vec![0.0f32; 1024], Access::Local)?;
//! worker.read(&copy, &remote, None, None)?.wait()?;
//! assert_eq!(*copy.view(..)?, [0.5; 1024]);
//!
//! let _weights: Vec<f32> = weights.revoke()?;
//! assert!(worker.read(&copy, &remote, None, None).and_then(|read| read.wait()).is_err());
//! # Ok::<(), ignis::Error>(())
//! ```

// ARCHITECTURE.md explains sessions, leases, and the three ways in which a transfer is carried out.

mod agent;
mod api;
mod backoff;
mod catalog;
mod claims;
mod completion;
mod copier;
mod gate;
#[cfg(any(test, fuzzing))]
pub mod harness;
mod import;
mod initiator;
mod mailbox;
mod meeting;
mod notes;
mod owner;
mod pattern;
mod peers;
mod pieces;
mod place;
mod rdma;
mod region;
mod remote;
mod session;
mod streaming;
mod ticket;
mod wire;
mod worker;

pub use self::api::{
    Agent, HostMemory, HostMemoryMut, Memory, RawMemory, Region, RemoteRegion, Taken, TakenBuffer, Transfer,
    View,
};
pub use self::completion::Path;
pub use self::notes::Notification;
pub use self::pieces::Piece;
pub use self::region::Access;
#[doc(hidden)]
pub use self::region::Claim;

/// The most pieces in one transfer.
pub const MOST_PIECES: usize = 1 << 20;
/// The most bytes in one note.
pub const LONGEST_NOTE: usize = 4096;
/// The most notes that wait for an agent's user. A transfer with one more waits until there is room.
pub const MOST_WAITING_NOTES: usize = 1 << 14;
/// The most peers that an agent serves at once, and the most whose regions it has open.
pub const MOST_PEERS: usize = 4096;
/// The most regions that an agent has registered at once, and the most tickets that one peer has open there.
pub const MOST_REGIONS: usize = 1 << 16;

/// How many bytes are copied before other work gets its turn.
const STEP: usize = 1 << 20;
