use std::ffi::{CStr, c_int, c_void};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::time::Duration;

use rustix::process::{Pid, Resource, Rlimit, setrlimit};

use super::check;

/// From `<netinet/tcp.h>`. The `libc` crate lacks it.
const TCP_RXT_CONNDROPTIME: c_int = 0x80;

/// The value of a sysctl, padded with zeros.
fn setting<const BYTES: usize>(name: &CStr) -> io::Result<[u8; BYTES]> {
    let (mut value, mut size) = ([0; BYTES], BYTES);
    let into = value.as_mut_ptr().cast();
    // SAFETY: the pointer and the size describe `value`, and nothing is set.
    check(unsafe { libc::sysctlbyname(name.as_ptr(), into, &mut size, std::ptr::null_mut(), 0) })?;
    Ok(value)
}

pub fn boot_id() -> io::Result<String> {
    Ok(String::from_utf8_lossy(&setting::<64>(c"kern.bootsessionuuid")?).trim_end_matches('\0').into())
}

/// A cluster of Apple's cores shares one level 2 cache, and there is no level 3. Each core is given its share.
#[cfg(not(target_arch = "x86_64"))]
pub fn cache_size(level: u32) -> Option<usize> {
    let number = |name| setting(name).ok().map(|bytes| u32::from_ne_bytes(bytes) as usize);
    let sharers = if level == 2 { number(c"hw.perflevel0.cpusperl2")? } else { 1 };
    number(c"hw.perflevel0.l2cachesize")?.checked_div(sharers).filter(|&bytes| bytes > 0)
}

pub fn name_thread(name: &CStr) {
    // SAFETY: the name outlives the call.
    unsafe { libc::pthread_setname_np(name.as_ptr()) };
}

pub fn peer_user(socket: RawFd) -> io::Result<libc::uid_t> {
    let (mut user, mut group) = (0, 0);
    // SAFETY: both pointers are to live locals.
    check(unsafe { libc::getpeereid(socket, &mut user, &mut group) }).map(|()| user)
}

pub fn peer_process(socket: RawFd) -> io::Result<u32> {
    // SAFETY: the option is an integer.
    unsafe { super::socket_option(socket, libc::SOL_LOCAL, libc::LOCAL_PEERPID) }
}

/// This can only shorten the wait, since macOS also gives up after 12 retransmissions.
pub fn give_up_after(socket: BorrowedFd<'_>, silence: Duration) -> io::Result<()> {
    // The kernel keeps milliseconds in 32 bits.
    let seconds = silence.as_secs().clamp(1, i32::MAX as u64 / 1000) as c_int;
    let (value, size) = ((&raw const seconds).cast(), size_of::<c_int>() as libc::socklen_t);
    // SAFETY: the pointer and the size describe `seconds`.
    check(unsafe {
        libc::setsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, TCP_RXT_CONNDROPTIME, value, size)
    })
}

/// # Safety
/// The range is a mapping that no forked child uses.
pub unsafe fn withhold_from_children(start: *mut c_void, len: usize) -> io::Result<()> {
    // SAFETY: the call changes nothing in this process, and no child uses the range.
    check(unsafe { libc::minherit(start, len, libc::VM_INHERIT_NONE) })
}

/// It allocates nothing, so a forked child may call it.
pub fn for_each_process(visit: impl FnMut(Pid)) {
    // The newest processes come first, so any that do not fit are the oldest.
    let mut ids = [0 as libc::pid_t; 1 << 14];
    // SAFETY: the pointer and the size describe `ids`.
    let count = unsafe { libc::proc_listallpids(ids.as_mut_ptr().cast(), size_of_val(&ids) as c_int) };
    ids.into_iter().take(count.max(0) as usize).filter_map(Pid::from_raw).for_each(visit);
}

/// # Safety
/// Nothing in this process uses a descriptor that is open now.
pub unsafe fn close_all_descriptors() {
    // SAFETY: no descriptor is used again.
    unsafe {
        for descriptor in 0..libc::getdtablesize() {
            libc::close(descriptor);
        }
    }
}

/// Has a fatal signal leave no core dump of this process.
pub fn forbid_core_dump() {
    let _ = setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) });
}
