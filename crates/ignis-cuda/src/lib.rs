//! The CUDA driver, loaded at run time, and the kernel that Ignis runs on it.
//!
//! This crate is internal to Ignis and has no stable interface: use `ignis::cuda`. It only translates.
//! Ownership, bounds and contexts are looked after by `ignis-memory`.

mod error;
mod load;
pub mod step;
pub mod sys;
mod table;

pub use error::{DriverError, LoadError};
pub use load::{DRIVER_LIBRARY, DRIVER_VARIABLE, driver};
pub use table::{Driver, ENTRY_POINTS, EntryPoint};
