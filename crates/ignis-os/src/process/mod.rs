//! This process, and others on its host.

#[cfg_attr(linux, path = "linux.rs")]
#[cfg_attr(posix, path = "posix.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod sys;

use std::io;
use std::mem::MaybeUninit;

/// Another process on this host, or this one.
#[derive(Debug)]
pub struct Process(pub(crate) sys::Process);

/// A value that a process keeps at an address of its own. It tells that process from a later one with its id.
#[derive(Clone, Copy, Debug)]
pub struct Fingerprint {
    /// Where it lies in that process.
    pub address: u64,
    /// What must be there.
    pub value: u64,
}

/// Bytes to copy from an address in another process to one in this.
#[derive(Clone, Copy, Debug)]
pub struct Part {
    /// The address in the other process.
    pub from: u64,
    /// The address here.
    pub to: *mut u8,
    /// How many bytes.
    pub len: usize,
}

/// Linux takes 1,024 ranges in a call, and one is the fingerprint's.
pub const MOST_PARTS: usize = 1023;

impl Process {
    /// The process with this id.
    pub fn open(id: u32) -> io::Result<Self> {
        sys::Process::open(id).map(Self)
    }

    /// Copies from the process's memory with no help from it. Containers often forbid this, and macOS does.
    pub fn read(
        &self,
        address: u64,
        into: &mut [MaybeUninit<u8>],
        fingerprint: Fingerprint,
    ) -> io::Result<()> {
        let part = Part { from: address, to: into.as_mut_ptr().cast(), len: into.len() };
        // SAFETY: the part is `into`, which is borrowed exclusively.
        unsafe { self.0.read(&[part], Some(fingerprint)) }
    }

    /// As [`read`](Self::read), for up to [`MOST_PARTS`] ranges at once. With no fingerprint, the caller must know
    /// in another way that the process has not ended.
    ///
    /// # Safety
    /// Each part's destination may be written.
    pub unsafe fn read_parts(&self, parts: &[Part], fingerprint: Option<Fingerprint>) -> io::Result<()> {
        // SAFETY: the caller vouches for the destinations.
        unsafe { self.0.read(parts, fingerprint) }
    }
}

/// Equal for processes that may be able to share memory: a hint, not a proof. Looks up no name.
/// It fails only if this process has reached a limit.
pub fn host_hint() -> io::Result<String> {
    #[cfg(unix)]
    return sys::host_hint();
    #[cfg(windows)]
    return Ok(sys::host_hint());
}

/// Names this run of this host's kernel, or else the host.
#[cfg(unix)]
fn boot() -> io::Result<String> {
    match crate::extensions::boot_id() {
        // The other processes of this host can read it, so any substitute would set this one apart from them.
        Err(error) if crate::limits::is_exhaustion(&error) => Err(error),
        read => Ok(read.unwrap_or_else(|_| host_name()).trim().into()),
    }
}

/// The host's name for people to read. It may be empty.
pub fn host_name() -> String {
    #[cfg(unix)]
    return rustix::system::uname().nodename().to_string_lossy().into_owned();
    #[cfg(windows)]
    return sys::host_name();
}

/// The processors that this thread may run on, numbered across the whole host.
pub fn allowed_processors() -> Vec<usize> {
    sys::allowed_processors()
}

/// A limit on the processor time that a group of processes may use together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CpuQuota {
    /// Equal for the processes of one host that share the quota.
    pub group: u64,
    /// The quota, in thousandths of a processor.
    pub thousandths: u64,
}

/// The quotas of this process's cgroup and of those above it. A quota leaves [`allowed_processors`] as it is.
pub fn cpu_quotas() -> Vec<CpuQuota> {
    sys::cpu_quotas()
}

/// The processor that this thread is on, where the system needs help to keep related threads together.
pub fn current_processor() -> Option<usize> {
    sys::current_processor()
}

/// Moves this thread to one of the processors that it may run on, counting round, but does not tie it there.
pub fn move_to_processor(index: usize) {
    sys::move_to_processor(index);
}

/// Runs `handler` when the process exits normally.
pub fn at_exit(handler: extern "C" fn()) {
    unsafe extern "C" {
        safe fn atexit(handler: extern "C" fn()) -> std::ffi::c_int;
    }
    // Handlers run in reverse order, and this one may need the process's names.
    #[cfg(posix)]
    crate::local::release_names_at_exit();
    atexit(handler);
}
