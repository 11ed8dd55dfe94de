//! Runs a communicator's calls on host memory.

mod communicator;
mod completion;
mod desk;
mod engine;
mod executor;
mod lookout;
mod post;
mod rdma;
mod reshape;
mod snapshot;
mod state;
mod station;
mod thread;

pub(crate) use crate::transport::Lane;
pub use communicator::HostCommunicator;
pub use executor::{CallHandle, Executor};
pub use reshape::{ShrinkOptions, Survivors};
pub(crate) use state::State;
pub use thread::say_goodbye;
