//! The typed, safe Rust API, which wraps `dynamic`.

pub mod buffer;
pub mod builder;
mod collectives;
pub mod communicator;
pub mod device_buffer;
pub mod device_communicator;
pub mod messages;
pub mod pending;
pub mod receiving;
pub mod scope;
pub mod waiting;
