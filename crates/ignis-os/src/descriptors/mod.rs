//! Opening descriptors: never as 0, 1 or 2, and beyond the soft limit on their number.
//!
//! The system gives out the lowest free number. If a program has closed its standard output and a socket took that
//! number, the program's next print would go to a peer. Windows has neither that rule nor such a limit.

#[cfg_attr(unix, path = "unix.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod sys;

use std::io;

pub use sys::Descriptor;
#[cfg(unix)]
pub(crate) use sys::move_above_standard;

/// Makes one file, socket or handle with `make`, which may run twice.
pub fn open<T: Descriptor>(make: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    open_inside(make).and_then(sys::move_above_standard)
}

/// As [`open`], for a call that keeps its descriptors inside what it returns, or closes them again.
pub fn open_inside<T>(mut make: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    let mut attempt = || {
        reserve_standard();
        make()
    };
    match attempt() {
        Err(error) if sys::raise_limit_after(&error) => attempt(),
        other => other,
    }
}

/// Fills whichever of descriptors 0, 1 and 2 are closed. Call it before a library that may open descriptors.
///
/// The placeholder acts as a closed descriptor does: reads and writes give `EBADF`, and `exec` closes it.
pub fn reserve_standard() {
    sys::reserve_standard();
}

/// Standard error, without the lock of [`std::io::Stderr`], which another thread may have held at a fork.
#[derive(Clone, Copy, Debug)]
pub struct StandardError;

impl StandardError {
    /// Writes a line in one piece. Unlike `eprintln!`, it does not panic if that fails.
    pub fn print_line(line: &str) {
        let _ = io::Write::write_all(&mut Self, format!("{line}\n").as_bytes());
    }
}

impl io::Write for StandardError {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        sys::write_error(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
