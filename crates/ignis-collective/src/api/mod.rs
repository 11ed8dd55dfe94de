//! The typed, safe Rust API, which wraps `dynamic`.

pub mod buffer;
pub mod builder;
mod collectives;
pub mod communicator;
pub mod device_buffer;
pub mod device_communicator;
pub mod messages;
mod own_operator;
pub mod pending;
pub mod receiving;
mod scalars;
pub mod scope;
pub mod typed_memory;
pub mod waiting;
