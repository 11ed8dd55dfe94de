//! Runs a communicator's calls on host memory.
//!
//! The `engine` advances calls and never blocks. The `executor` decides which thread runs it: a caller that
//! waits, or else the process's `progress` thread. The `monitor` connects the failure detector to the endpoint,
//! and `state` is all that these threads share.

mod booleans;
mod communicator;
mod completion;
mod deferral;
mod delivery;
mod engine;
mod engine_lock;
mod executor;
mod external;
mod handle;
mod joining;
mod monitor;
mod payload;
mod progress;
mod reshape;
mod state;
mod status;

pub use communicator::HostCommunicator;
pub use delivery::{say_goodbye, say_goodbye_at_exit};
pub use engine::YieldPolicy;
pub use executor::Executor;
pub(crate) use external::ExternalCalls;
pub use handle::CallHandle;
pub use joining::Joining;
pub use payload::Payload;
pub use reshape::{ShrinkOptions, Survivors};
use state::State;
