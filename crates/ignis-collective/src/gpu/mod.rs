//! Collectives on GPU buffers.
//!
//! ```text
//! caller:  check -> plan -> queue every kernel step on the stream, each behind a wait -> return
//! proxy:   for each action of the plan: release a kernel step, wait for one, or make a host call
//! ```
//!
//! The caller's thread makes every CUDA call, and makes them all on the caller's stream. The proxy thread
//! makes none: the driver may block any call, or serialise any other stream, behind work that is waiting,
//! and if that work were waiting for the proxy, neither would ever end. The two sides meet in `control`.

mod cache;
mod control;
mod enqueue;
mod exchange;
mod executor;
mod path;
mod plan;
mod proxy;
mod topology;
mod window;

pub use executor::{DeviceCall, DeviceExecutor, DeviceTuning, Work};
pub use path::DevicePath;

/// Frees the memory that closed device communicators have left for later ones. It may wait for the GPUs.
///
/// # Safety
/// No other process is still in a communicator that used legacy IPC with this one.
pub unsafe fn free_device_caches() {
    enqueue::free_unused();
    control::CACHE.free();
    window::CACHE.free();
}
