use std::ffi::{CStr, c_void};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, RawFd};
use std::time::Duration;

use rustix::fs::{Mode, OFlags, RawDir};
use rustix::process::{Pid, Resource, getrlimit};

pub fn boot_id() -> io::Result<String> {
    crate::descriptors::open(|| std::fs::File::open("/proc/sys/kernel/random/boot_id"))
        .and_then(io::read_to_string)
}

pub fn name_thread(name: &CStr) {
    let _ = rustix::thread::set_name(name);
}

/// Not rustix's, whose process id cannot be 0, as it is for a peer in another PID namespace.
fn credentials(socket: RawFd) -> io::Result<libc::ucred> {
    // SAFETY: the structure holds only integers.
    unsafe { super::socket_option(socket, libc::SOL_SOCKET, libc::SO_PEERCRED) }
}

pub fn peer_user(socket: RawFd) -> io::Result<libc::uid_t> {
    Ok(credentials(socket)?.uid)
}

pub fn peer_process(socket: RawFd) -> io::Result<u32> {
    Ok(credentials(socket)?.pid as u32)
}

pub fn give_up_after(socket: BorrowedFd<'_>, silence: Duration) -> io::Result<()> {
    Ok(rustix::net::sockopt::set_tcp_user_timeout(socket, silence.as_millis() as u32)?)
}

/// # Safety
/// The range is a mapping that no forked child uses.
pub unsafe fn withhold_from_children(start: *mut c_void, len: usize) -> io::Result<()> {
    // SAFETY: the advice changes nothing in this process, and no child uses the range.
    Ok(unsafe { rustix::mm::madvise(start, len, rustix::mm::Advice::LinuxDontFork) }?)
}

/// It allocates nothing, so a forked child may call it.
pub fn for_each_process(mut visit: impl FnMut(Pid)) {
    let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
    let Ok(processes) = rustix::fs::open(c"/proc", flags, Mode::empty()) else { return };
    let mut buffer = [MaybeUninit::uninit(); 4096];
    let mut entries = RawDir::new(processes, &mut buffer);
    while let Some(Ok(entry)) = entries.next() {
        if let Some(id) = entry.file_name().to_str().ok().and_then(|name| Pid::from_raw(name.parse().ok()?)) {
            visit(id);
        }
    }
}

/// # Safety
/// Nothing in this process uses a descriptor that is open now.
pub unsafe fn close_all_descriptors() {
    // SAFETY: no descriptor is used again.
    unsafe {
        if libc::syscall(libc::SYS_close_range, 0, u32::MAX, 0) != 0 {
            let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX).min(1 << 20);
            for descriptor in 0..limit as i32 {
                libc::close(descriptor);
            }
        }
    }
}

/// Has a fatal signal leave no core dump of this process.
pub fn forbid_core_dump() {
    let _ = rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable);
}
