//! Child processes that cannot outlive this one, and neither can anything that they start.

#[cfg_attr(linux, path = "subreaper.rs")]
#[cfg_attr(posix, path = "session.rs")]
#[cfg(unix)]
mod keeper;
#[cfg_attr(unix, path = "unix.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod sys;

use std::io;
use std::process::{ChildStderr, ChildStdout, Command, ExitStatus};

/// A request to stop, such as Ctrl-C.
#[derive(Clone, Copy, Debug)]
pub struct Interruption {
    /// The signal's number. Windows uses Linux's numbers.
    pub signal: i32,
    /// Whether the request came from the terminal, which tells the children too.
    pub from_terminal: bool,
}

/// From now on, requests to stop are left for [`take_interruption`]. One that is being ignored stays so.
pub fn catch_interruptions() {
    sys::catch_interruptions();
}

/// The latest request to stop since this was last called.
pub fn take_interruption() -> Option<Interruption> {
    sys::take_interruption()
}

/// A process and its descendants. They end when it does, when this is dropped, or when this process dies.
pub struct Tree(sys::Tree);

/// The pipes that a [`Command`] asked for.
pub type Output = (Option<ChildStdout>, Option<ChildStderr>);

impl Tree {
    /// Starts a command. The calling thread must outlive the tree.
    pub fn spawn(command: Command) -> io::Result<(Self, Output)> {
        let mut tree = sys::Tree::spawn(command)?;
        let output = (tree.child.stdout.take(), tree.child.stderr.take());
        Ok((Self(tree), output))
    }

    /// Returns a function, for another thread, that waits until the first process has ended.
    pub fn waiter(&self) -> io::Result<impl FnOnce() + Send + 'static> {
        self.0.waiter()
    }

    /// Waits for the first process, and ends the rest.
    pub fn finish(mut self) -> io::Result<ExitStatus> {
        self.0.finish()
    }

    /// Passes a signal to the first process. Windows has no such request, and ends the tree.
    pub fn ask_to_stop(&self, signal: i32) {
        self.0.ask_to_stop(signal);
    }

    /// Ends every process of the tree.
    pub fn kill(&self) {
        self.0.kill();
    }
}

/// The status as a shell would pass it on.
pub fn exit_code(status: ExitStatus) -> i32 {
    sys::exit_code(status)
}

/// Keeps this thread on one of [`allowed_processors`](crate::process::allowed_processors). macOS refuses.
pub fn bind_to_processor(processor: usize) -> io::Result<()> {
    sys::bind_to_processor(processor)
}
