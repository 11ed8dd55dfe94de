//! A process between the launcher and each command, which clears up after both.
//!
//! A parent-death signal reaches children only, and a descendant can leave its process group. Linux makes
//! every orphan below a subreaper the child of that subreaper. The command stays in the launcher's process
//! group, where the terminal reaches it. All of this runs after a fork, and so allocates nothing.

use std::io;
use std::mem::zeroed;
use std::ptr::null_mut;

use rustix::process::{
    Pid, Signal, WaitId, WaitIdOptions, getpid, getppid, kill_process, set_child_subreaper,
    set_parent_process_death_signal, waitid,
};

use super::sys::{KILL_ALL, PASSED_ON, end_as};
use crate::extensions::{close_all_descriptors, for_each_process};

/// Forks. The child returns, to run the command; the parent becomes its subreaper.
///
/// # Safety
/// This process is a forked child of `launcher` that is about to run a command.
pub unsafe fn interpose(launcher: Pid) -> io::Result<()> {
    let subreaper = getpid();
    // SAFETY: the sets are live locals, and this process has one thread.
    unsafe {
        let (mut all, mut before) = (zeroed(), zeroed());
        libc::sigfillset(&mut all);
        libc::sigprocmask(libc::SIG_SETMASK, &all, &mut before);
        die_with(launcher, Signal::USR1)?;
        set_child_subreaper(Some(subreaper))?;
        match libc::fork() {
            -1 => Err(io::Error::last_os_error()),
            0 => {
                libc::sigprocmask(libc::SIG_SETMASK, &before, null_mut());
                die_with(subreaper, Signal::KILL)
            }
            command => supervise(command, &all),
        }
    }
}

fn die_with(parent: Pid, signal: Signal) -> io::Result<()> {
    set_parent_process_death_signal(Some(signal))?;
    if getppid() == Some(parent) { Ok(()) } else { Err(io::Error::from_raw_os_error(libc::ESRCH)) }
}

/// # Safety
/// Nothing in this process uses a descriptor again, and `blocked` is blocked.
unsafe fn supervise(command: libc::pid_t, blocked: &libc::sigset_t) -> ! {
    // SAFETY: no descriptor is used again, and every pointer is to a live local or a literal.
    unsafe {
        libc::prctl(libc::PR_SET_NAME, c"ignis-keeper".as_ptr());
        // Outside the launcher's process group, the subreaper survives a kill of that whole group. It must leave the
        // session too. As a parent in another group of the same session, it would keep a service's group from being
        // orphaned until the command exits, and Linux sends SIGHUP to a newly orphaned group with a stopped process.
        libc::setsid();
        close_all_descriptors();
        let mut status = 0;
        loop {
            match libc::waitpid(-1, &mut status, libc::WNOHANG) {
                ended if ended == command || ended < 0 => break,
                0 => match libc::sigwaitinfo(blocked, null_mut()) {
                    KILL_ALL => _ = libc::kill(command, libc::SIGKILL),
                    signal if PASSED_ON.contains(&signal) => _ = libc::kill(command, signal),
                    _ => {}
                },
                _orphan => {}
            }
        }
        // When a child dies, its own children become this process's, so the killing repeats.
        while libc::waitpid(-1, null_mut(), libc::WNOHANG) >= 0 {
            if kill_children() == 0 {
                break;
            }
            libc::waitpid(-1, null_mut(), 0);
        }
        end_as(status)
    }
}

/// Kills every child and returns their number. A process is a child if it can be waited for.
fn kill_children() -> usize {
    let look = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    let mut killed = 0;
    for_each_process(|id| {
        killed +=
            usize::from(waitid(WaitId::Pid(id), look).is_ok() && kill_process(id, Signal::KILL).is_ok());
    });
    killed
}

/// The kernel sends a signal for the terminal, to the whole process group.
pub fn has_reached_commands(interrupt: &libc::siginfo_t) -> bool {
    interrupt.si_code == libc::SI_KERNEL
}
