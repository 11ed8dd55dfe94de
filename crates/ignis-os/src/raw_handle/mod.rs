//! Handles in the form that a C library, such as a GPU driver, makes and takes them.

#[cfg_attr(unix, path = "unix.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod sys;

pub use sys::{RawHandle, as_pointer, own, owner_only_attributes};
