//! Many links over one ordered byte stream, such as a TCP connection.
//!
//! Each link's bytes travel in *frames* that name it. No thread stands between the stream and the links:
//! whichever link wants bytes reads the stream, straight into its own memory if the frame is its own, and into the
//! other link's *inbox* if not. Three rules keep one link from holding up another:
//!
//! - A sender may be at most a *window* ahead of its reader, which bounds every inbox.
//! - The rest of a frame that the stream did not take is copied to a *backlog*, which any writer flushes.
//! - A writer that is blocked by other links' bytes asks the peer's endpoint thread to *drain* them.
//!
//! A link that is about to close asks for a drain too, since only bytes that have left the stream are safe from a reset.
//!
//! Every frame carries credit for the opposite direction. Where that is not enough, credits go over the control
//! connection, as drain requests do. Were they sent on the stream by themselves, they could arrive after a sender had
//! exited, and its kernel would answer with a reset that discards the data it had yet to deliver.

mod encrypted;
#[cfg(test)]
mod encrypted_tests;
mod lending;
mod link;
pub mod multipath;
mod multiplexer;
mod reading;
pub mod socket;
#[cfg(test)]
mod tests;
mod tracking;
mod writing;

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::task::Waker;

use self::multipath::Multipath;
pub use self::multiplexer::{Armed, DELIVERY_TIMEOUT, Multiplexer, deliver_before_exit, is_usable_at_exit};
use super::{Direction, WaitSet};

/// An ordered, reliable byte stream to a peer process. No method blocks.
pub trait Stream: Send {
    /// Takes as many bytes as it has room for, which may be none.
    fn write(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize>;

    /// Fills the start of `into` with bytes that have arrived, which may be none. It writes nothing else there.
    fn read(&mut self, into: &mut [MaybeUninit<u8>]) -> io::Result<usize>;

    /// Passes on what `write` has taken but had no room for. Returns how many of the last bytes taken may still wait
    /// for another call of this method.
    fn flush(&mut self) -> io::Result<u64> {
        Ok(0)
    }

    /// Adds to `wait` what becomes ready when the stream can move in `direction`, or else wakes `waker` then.
    fn arm(&mut self, direction: Direction, waker: &Waker, wait: &mut WaitSet);

    /// The longest write that it usually takes whole.
    fn longest_write(&self) -> usize {
        usize::MAX
    }

    /// How many of the bytes written so far would be lost if this process exited now.
    fn undelivered(&mut self) -> u64 {
        0
    }

    /// Whether it relies on threads of its own, whose locks an exit may leave held.
    fn has_threads(&self) -> bool {
        false
    }

    /// How many of the bytes written so far have yet to reach the peer's host, if that is known.
    fn unacknowledged(&mut self) -> Option<u64> {
        None
    }

    /// Its paths, if it outlives the connections that carry it.
    fn multipath(&mut self) -> Option<&mut Multipath> {
        None
    }
}

/// A frame starts with five little-endian words: the receiving link's id, the length of what follows, the bytes that
/// the sending link has consumed, the bytes that it knows the receiving link to have consumed, and padding. With a
/// message's header they fill a cache line, which keeps the kernel's copies of the payload aligned.
const FRAME_HEADER_BYTES: usize = size_of::<[u64; 5]>();
/// How far a link's sender may be ahead of its reader. Half of it is more than a kernel's socket buffers hold.
const WINDOW: u64 = 16 << 20;

/// Copies as much of `from` as fits to the start of `into`, and returns how much that was.
pub fn copy_to_uninit(from: &[u8], into: &mut [MaybeUninit<u8>]) -> usize {
    let bytes = from.len().min(into.len());
    // SAFETY: both slices hold `bytes`, and `into` is borrowed exclusively, so they do not overlap.
    unsafe { from.as_ptr().copy_to_nonoverlapping(into.as_mut_ptr().cast(), bytes) };
    bytes
}

/// Lets a reader fill initialised memory.
///
/// # Safety
/// Only initialised bytes are written through the result.
unsafe fn as_uninit(bytes: &mut [u8]) -> &mut [MaybeUninit<u8>] {
    // SAFETY: the layouts are equal, and the caller leaves every byte initialised.
    unsafe { &mut *(std::ptr::from_mut(bytes) as *mut [MaybeUninit<u8>]) }
}
