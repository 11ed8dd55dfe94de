//! A process between the launcher and each command, which clears up after both.
//!
//! A parent-death signal reaches children only, and a descendant can leave its process group. Linux makes
//! every orphan below a subreaper the child of that subreaper. The command stays in the launcher's process
//! group, where the terminal reaches it. All of this runs after a fork, and so allocates nothing.

use std::io;
use std::mem::{MaybeUninit, zeroed};
use std::ptr::null_mut;

use rustix::fs::{Mode, OFlags, RawDir};
use rustix::process::{
    Pid, Resource, Signal, WaitId, WaitIdOptions, getpid, getppid, getrlimit, kill_process,
    set_child_subreaper, set_parent_process_death_signal, waitid,
};

/// Signals that the subreaper hands to its command.
pub const PASSED_ON: [i32; 3] = [libc::SIGINT, libc::SIGTERM, libc::SIGHUP];
/// Tells the subreaper to kill everything. It gets this too when the launcher dies.
pub const KILL_ALL: i32 = Signal::USR1.as_raw();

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
        // In a group of its own, the subreaper survives a kill of the launcher's whole group.
        libc::setpgid(0, 0);
        if libc::syscall(libc::SYS_close_range, 0, u32::MAX, 0) != 0 {
            let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX).min(1 << 20);
            for descriptor in 0..limit as i32 {
                libc::close(descriptor);
            }
        }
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
            if kill_children().unwrap_or(0) == 0 {
                break;
            }
            libc::waitpid(-1, null_mut(), 0);
        }
        if libc::WIFSIGNALED(status) {
            let (signal, mut only) = (libc::WTERMSIG(status), zeroed());
            libc::prctl(libc::PR_SET_DUMPABLE, 0);
            libc::signal(signal, libc::SIG_DFL);
            libc::sigaddset(&mut only, signal);
            libc::sigprocmask(libc::SIG_UNBLOCK, &only, null_mut());
            libc::kill(libc::getpid(), signal);
            libc::_exit(128 + signal);
        }
        libc::_exit(libc::WEXITSTATUS(status))
    }
}

/// Kills every child and returns their number. A process is a child if it can be waited for.
fn kill_children() -> rustix::io::Result<usize> {
    let processes = rustix::fs::open(c"/proc", OFlags::DIRECTORY, Mode::empty())?;
    let mut buffer = [MaybeUninit::uninit(); 4096];
    let mut entries = RawDir::new(processes, &mut buffer);
    let look = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    let mut killed = 0;
    while let Some(entry) = entries.next() {
        let id = entry?.file_name().to_str().ok().and_then(|name| Pid::from_raw(name.parse().ok()?));
        let child = id.filter(|&id| waitid(WaitId::Pid(id), look).is_ok());
        killed += usize::from(child.is_some_and(|child| kill_process(child, Signal::KILL).is_ok()));
    }
    Ok(killed)
}
