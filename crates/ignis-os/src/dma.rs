//! Memory that a device reaches by physical address, and what `fork` does to it.
//!
//! A fork makes private pages copy-on-write. If the parent then writes to one, it gets a new page while the
//! device keeps the old one. Linux avoids that since 5.9, by copying pinned pages during the fork.

use std::io;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use crate::fork::Generation;

/// Zeroed, page-aligned memory that a forked child does not get, so that it is never copy-on-write.
#[derive(Debug)]
pub struct UnforkedPages {
    start: NonNull<u8>,
    len: usize,
    generation: Generation,
}

// SAFETY: the pages belong to this value alone and are tied to no thread.
unsafe impl Send for UnforkedPages {}
// SAFETY: a shared reference yields only the address.
unsafe impl Sync for UnforkedPages {}

impl UnforkedPages {
    /// Maps at least `len` bytes.
    pub fn new(len: usize) -> io::Result<Self> {
        crate::limits::check_address_space(len)?;
        crate::limits::check_memory(len)?;
        let generation = Generation::current();
        Ok(Self { start: sys::map(len)?, len, generation })
    }

    /// The first byte.
    pub fn as_ptr(&self) -> NonNull<u8> {
        self.start
    }
}

impl Drop for UnforkedPages {
    fn drop(&mut self) {
        // A child never had the pages, and may have mapped something else at their address.
        if !self.generation.is_inherited() {
            // SAFETY: these are the pages that `map` returned, and they are not used again.
            unsafe { sys::unmap(self.start, self.len) }
        }
    }
}

static FORK_EVENTS: AtomicU64 = AtomicU64::new(0);

/// Tells a parent whether it has forked since some moment. Asking costs no system call.
#[derive(Clone, Copy, Debug)]
pub struct ForkWatch(u64);

impl ForkWatch {
    /// Watches from now on.
    pub fn start() -> Self {
        sys::count_forks();
        Self(FORK_EVENTS.load(SeqCst))
    }

    /// Whether a fork has begun or ended since the start. `posix_spawn` and `vfork` do not count.
    pub fn has_forked(self) -> bool {
        self.0 != FORK_EVENTS.load(SeqCst)
    }
}

#[cfg(target_os = "linux")]
pub use sys::{allow_forking, kernel_version};

#[cfg(unix)]
mod sys {
    use std::io;
    use std::ptr::{self, NonNull};
    use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

    use rustix::mm::{self, MapFlags, ProtFlags};

    pub fn map(len: usize) -> io::Result<NonNull<u8>> {
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, so no existing mapping is replaced.
        let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), len, protection, MapFlags::PRIVATE) }?;
        let pages = NonNull::new(start.cast()).expect("mmap does not choose address zero");
        // SAFETY: the range was mapped above, and nothing else has seen it.
        unsafe { crate::extensions::withhold_from_children(start, len).inspect_err(|_| unmap(pages, len)) }?;
        Ok(pages)
    }

    /// # Safety
    /// `start` and `len` are those of one `map`, and the pages are not used again.
    pub unsafe fn unmap(start: NonNull<u8>, len: usize) {
        // SAFETY: the range is one whole mapping, which is not used again.
        let _ = unsafe { mm::munmap(start.as_ptr().cast(), len) };
    }

    /// Lets children have the pages that hold these bytes again, after a library has withheld them.
    #[cfg(target_os = "linux")]
    pub fn allow_forking(start: *mut u8, len: usize) -> io::Result<()> {
        use rustix::mm::Advice;
        let before = start.addr() % rustix::param::page_size();
        // SAFETY: this advice changes neither the pages' contents nor who in this process may reach them.
        Ok(unsafe { mm::madvise(start.wrapping_sub(before).cast(), before + len, Advice::LinuxDoFork) }?)
    }

    /// The running kernel's major and minor number. A part that cannot be read is 0.
    #[cfg(target_os = "linux")]
    pub fn kernel_version() -> (u32, u32) {
        let name = rustix::system::uname();
        let release = name.release().to_string_lossy();
        let mut numbers = release.split(|it: char| !it.is_ascii_digit()).map(|it| it.parse().unwrap_or(0));
        (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0))
    }

    pub fn count_forks() {
        extern "C" fn count() {
            super::FORK_EVENTS.fetch_add(1, SeqCst);
        }
        // Threads that race here each add the handler, which is harmless, and none waits for another.
        static COUNTING: AtomicBool = AtomicBool::new(false);
        if !COUNTING.load(SeqCst) {
            // SAFETY: the handler only adds to an atomic.
            unsafe { libc::pthread_atfork(Some(count), Some(count), None) };
            COUNTING.store(true, SeqCst);
        }
    }
}

#[cfg(windows)]
mod sys {
    use std::io;
    use std::ptr::{self, NonNull};

    use windows_sys::Win32::System::Memory::{
        MEM_COMMIT, MEM_RELEASE, MEM_RESERVE, PAGE_READWRITE, VirtualAlloc, VirtualFree,
    };

    pub fn map(len: usize) -> io::Result<NonNull<u8>> {
        // SAFETY: the system picks the address, so no existing memory is affected.
        let start = unsafe { VirtualAlloc(ptr::null(), len, MEM_COMMIT | MEM_RESERVE, PAGE_READWRITE) };
        NonNull::new(start.cast()).ok_or_else(io::Error::last_os_error)
    }

    /// # Safety
    /// `start` is that of one `map`, and the pages are not used again.
    pub unsafe fn unmap(start: NonNull<u8>, _: usize) {
        // SAFETY: the range is one whole allocation, which is not used again.
        unsafe { VirtualFree(start.as_ptr().cast(), 0, MEM_RELEASE) };
    }

    /// Windows has no forks.
    pub fn count_forks() {}
}
