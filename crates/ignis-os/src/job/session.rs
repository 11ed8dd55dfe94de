//! A process between the launcher and each command, which clears up after both.
//!
//! POSIX has no subreaper, so the keeper leads a session. A descendant stays in it even if it is orphaned or leaves its
//! process group, and escapes only by starting a session of its own. The terminal's signals do not reach another
//! session, so the launcher passes Ctrl-C on. All of this runs after a fork, and so allocates nothing.

use std::io;
use std::mem::zeroed;
use std::ptr::null_mut;

use rustix::process::{Pid, Signal, getpid, getppid, kill_process, setsid};

use super::sys::{KILL_ALL, PASSED_ON, end_as};
use crate::extensions::{close_all_descriptors, for_each_process};

/// No signal tells of a parent's death, so the keeper looks this often.
const CHECK_EVERY: libc::timeval = libc::timeval { tv_sec: 0, tv_usec: 100_000 };

/// Forks. The child returns, to run the command; the parent becomes its keeper.
///
/// # Safety
/// This process is a forked child of `launcher` that is about to run a command.
pub unsafe fn interpose(launcher: Pid) -> io::Result<()> {
    setsid()?;
    // SAFETY: the sets are live locals, and this process has one thread.
    unsafe {
        let (mut all, mut before) = (zeroed(), zeroed());
        libc::sigfillset(&mut all);
        libc::sigprocmask(libc::SIG_SETMASK, &all, &mut before);
        let command = libc::fork();
        if command < 0 {
            return Err(io::Error::last_os_error());
        }
        // Both processes give the command its own group, since either may run first.
        libc::setpgid(command, 0);
        if command > 0 {
            supervise(launcher, command);
        }
        libc::sigprocmask(libc::SIG_SETMASK, &before, null_mut());
    }
    Ok(())
}

/// # Safety
/// Nothing in this process uses a descriptor again, and all signals are blocked.
unsafe fn supervise(launcher: Pid, command: libc::pid_t) -> ! {
    extern "C" fn never_run(_: i32) {}
    // SAFETY: no descriptor is used again, the handler does nothing, and every pointer is to a live local.
    unsafe {
        let mut awaited = zeroed();
        libc::sigemptyset(&mut awaited);
        for signal in PASSED_ON.into_iter().chain([KILL_ALL, libc::SIGCHLD, libc::SIGALRM]) {
            // macOS discards an ignored signal even while it is blocked, and SIGCHLD is ignored by default.
            libc::signal(signal, never_run as *const () as usize);
            libc::sigaddset(&mut awaited, signal);
        }
        close_all_descriptors();
        let timer = libc::itimerval { it_interval: CHECK_EVERY, it_value: CHECK_EVERY };
        libc::setitimer(libc::ITIMER_REAL, &timer, null_mut());
        let mut status = 0;
        while libc::waitpid(command, &mut status, libc::WNOHANG) == 0 {
            let mut signal = 0;
            libc::sigwait(&awaited, &mut signal);
            if signal == KILL_ALL || getppid() != Some(launcher) {
                libc::kill(command, libc::SIGKILL);
            } else if PASSED_ON.contains(&signal) {
                // Ctrl-C goes to the command's whole group, as it would from the terminal.
                libc::kill(if signal == libc::SIGINT { -command } else { command }, signal);
            }
        }
        kill_session(getpid());
        end_as(status)
    }
}

/// Kills every process of a session but its leader.
///
/// A process may fork before it is hit, so this repeats until it finds the same ones twice. It cannot wait to find
/// none, because zombies stay until their new parent reaps them.
pub fn kill_session(leader: Pid) {
    let mut before = (0, 0);
    loop {
        let mut found = (0, 0);
        for_each_process(|id| {
            // SAFETY: the call takes no pointers. rustix's cannot give 0, which is the session of the kernel's threads.
            let session = unsafe { libc::getsid(id.as_raw_pid()) };
            if id != leader && session == leader.as_raw_pid() && kill_process(id, Signal::KILL).is_ok() {
                found = (found.0 + 1, found.1 + i64::from(id.as_raw_pid()));
            }
        });
        if std::mem::replace(&mut before, found) == found {
            return;
        }
    }
}

/// The terminal does not reach the commands.
pub fn has_reached_commands(_interrupt: &libc::siginfo_t) -> bool {
    false
}
