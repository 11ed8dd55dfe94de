use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus};
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicI32, Ordering::SeqCst};

use rustix::io::retry_on_intr;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, getpid, waitid};

use super::{Interruption, keeper};

/// Signals that the keeper hands to its command.
pub const PASSED_ON: [i32; 3] = [libc::SIGINT, libc::SIGTERM, libc::SIGHUP];
/// Tells the keeper to kill everything. It gets this too when the launcher dies.
pub const KILL_ALL: i32 = Signal::USR1.as_raw();

/// A signal's number, negated if the terminal sent it.
static CAUGHT: AtomicI32 = AtomicI32::new(0);

pub fn catch_interruptions() {
    extern "C" fn note(signal: i32, details: *mut libc::siginfo_t, _: *mut libc::c_void) {
        // SAFETY: the kernel passes the signal's details.
        let from_terminal = signal == libc::SIGINT && keeper::has_reached_commands(unsafe { &*details });
        CAUGHT.store(if from_terminal { -signal } else { signal }, SeqCst);
    }
    for signal in PASSED_ON {
        // SAFETY: all zeroes is a valid action, and the handler only stores to an atomic.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, null(), &mut action);
            if action.sa_sigaction != libc::SIG_IGN {
                action.sa_sigaction = note as *const () as usize;
                action.sa_flags = libc::SA_SIGINFO | libc::SA_RESTART;
                libc::sigaction(signal, &action, null_mut());
            }
        }
    }
    // A write beyond `ulimit -f` then fails with an error. Unlike SIG_IGN, a handler is not passed on to the ranks.
    extern "C" fn ignore(_: i32) {}
    // SAFETY: the handler does nothing.
    unsafe {
        if libc::signal(libc::SIGXFSZ, ignore as *const () as usize) == libc::SIG_IGN {
            libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
        }
    }
    // SAFETY: this installs no handler. An inherited SIG_IGN would discard the children's statuses.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_DFL) };
}

pub fn take_interruption() -> Option<Interruption> {
    let caught = CAUGHT.swap(0, SeqCst);
    (caught != 0).then_some(Interruption { signal: caught.abs(), from_terminal: caught < 0 })
}

pub struct Tree {
    /// The keeper, which ends as its command did.
    pub child: Child,
    /// Whether the child has been reaped, after which its id may be another process's.
    reaped: bool,
}

impl Tree {
    pub fn spawn(mut command: Command) -> io::Result<Self> {
        let launcher = getpid();
        // SAFETY: this is the forked child that `keeper::interpose` asks for.
        unsafe { command.pre_exec(move || keeper::interpose(launcher)) };
        Ok(Self { child: command.spawn()?, reaped: false })
    }

    pub fn waiter(&self) -> io::Result<impl FnOnce() + Send + 'static> {
        let keeper = Pid::from_child(&self.child);
        Ok(move || {
            _ = retry_on_intr(|| waitid(WaitId::Pid(keeper), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT))
        })
    }

    pub fn finish(&mut self) -> io::Result<ExitStatus> {
        #[cfg(posix)]
        if !self.reaped {
            // The keeper may itself have been killed. Until it is reaped, no other session can have its id.
            self.waiter()?();
            keeper::kill_session(Pid::from_child(&self.child));
            crate::local::remove_stale_names();
        }
        self.reaped = true;
        self.child.wait()
    }

    pub fn ask_to_stop(&self, signal: i32) {
        if !self.reaped {
            // SAFETY: the call takes no pointers, and the id is still our child's.
            unsafe { libc::kill(self.child.id() as libc::pid_t, signal) };
        }
    }

    pub fn kill(&self) {
        self.ask_to_stop(KILL_ALL);
    }
}

impl Drop for Tree {
    fn drop(&mut self) {
        self.kill();
        let _ = self.finish();
    }
}

pub fn exit_code(status: ExitStatus) -> i32 {
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1)
}

/// Ends a keeper as its command ended.
pub fn end_as(status: i32) -> ! {
    // SAFETY: all zeroes is an empty set, every pointer is to a live local, and no handler is installed.
    unsafe {
        if libc::WIFSIGNALED(status) {
            let (signal, mut only) = (libc::WTERMSIG(status), std::mem::zeroed());
            crate::extensions::forbid_core_dump();
            libc::signal(signal, libc::SIG_DFL);
            libc::sigaddset(&mut only, signal);
            libc::sigprocmask(libc::SIG_UNBLOCK, &only, null_mut());
            libc::kill(libc::getpid(), signal);
            libc::_exit(128 + signal);
        }
        libc::_exit(libc::WEXITSTATUS(status))
    }
}

#[cfg(posix)]
pub fn bind_to_processor(_processor: usize) -> io::Result<()> {
    Err(io::Error::new(io::ErrorKind::Unsupported, "this system does not bind threads to processors"))
}

#[cfg(linux)]
pub fn bind_to_processor(processor: usize) -> io::Result<()> {
    use rustix::thread::{CpuSet, sched_setaffinity};
    let mut only = CpuSet::new();
    only.set(processor);
    Ok(sched_setaffinity(None, &only)?)
}
