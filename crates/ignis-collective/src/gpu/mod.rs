//! Collectives on GPU buffers.
//!
//! ```text
//! caller:  check -> plan -> queue every step on the stream, each behind a wait -> return
//! proxy:   for each action of the plan: release a step, wait for one, or make a host call
//! ```
//!
//! The caller's thread makes every CUDA call, and makes them all on the caller's stream. The proxy thread
//! makes none: the driver may block any call, or serialise any other stream, behind work that is waiting,
//! and if that work were waiting for the proxy, neither would ever end. `lane` is how the two sides meet.

mod driver;
mod exchange;
mod fabric;
mod lane;
mod path;
mod plan;
mod proxy;
mod queue;
mod spares;
mod window;

pub use driver::{DeviceCall, DeviceDriver, DeviceTuning, DeviceWork};
pub use path::DevicePath;

/// Frees the memory that closed device communicators have left for later ones. It may wait for the GPUs.
///
/// # Safety
/// No other process is still in a communicator that used legacy IPC with this one.
pub unsafe fn free_device_spares() {
    queue::sweep_retired();
    lane::free_spares();
    window::free_spares();
}
