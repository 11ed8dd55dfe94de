//! What differs between Linux, Windows and macOS. Internal to Ignis: not for direct use.
//!
//! Each folder has one interface in `mod.rs`, and selects `linux.rs`, `posix.rs` or `windows.rs` once. A `unix.rs`
//! serves both of the first two. macOS has the POSIX back end, and the feature `portable` gives it to Linux for tests.

pub mod atomic_copy;
#[cfg(linux)]
mod cgroup;
pub mod cpu;
pub mod descriptors;
pub mod dma;
pub mod dma_buf;
pub mod doorbell;
pub mod exit;
#[cfg(unix)]
mod extensions;
pub mod fork;
pub mod job;
pub mod library;
pub mod limits;
pub mod liveness;
pub mod local;
pub mod locked;
pub mod numa;
pub mod poller;
pub mod process;
pub mod raw_handle;
pub mod raw_socket;
pub mod registrable;
pub mod segment;
pub mod shared;
pub mod socket;
mod socket_state;
pub mod thread;
#[cfg(windows)]
pub mod win32;

/// Whether this build has the POSIX back end, which does without what only Linux offers.
pub const IS_PORTABLE: bool = cfg!(posix);

/// A kernel object that can be passed to another process: a descriptor, or a Win32 handle.
#[cfg(unix)]
pub type Handle = std::os::fd::OwnedFd;
/// A kernel object that can be passed to another process: a descriptor, or a Win32 handle.
#[cfg(windows)]
pub type Handle = std::os::windows::io::OwnedHandle;
