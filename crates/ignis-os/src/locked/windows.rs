use std::io;
use std::ptr::{self, NonNull};
use std::sync::{Mutex, PoisonError};

use windows_sys::Win32::System::Memory::{
    GetProcessWorkingSetSizeEx, MEM_COMMIT, MEM_RELEASE, MEM_RESERVE, PAGE_READWRITE,
    SetProcessWorkingSetSizeEx, VirtualAlloc, VirtualFree, VirtualLock,
};
use windows_sys::Win32::System::Threading::GetCurrentProcess;

use super::LockError;

pub const REMEDY: &str = "free some RAM, lift the job's working-set limit or use less memory";

const PAGE: usize = 4096;

/// Windows has no fixed limit: a process may lock its minimum working set, which it can raise.
pub fn limit() -> Option<u64> {
    None
}

pub fn allocate(len: usize) -> Result<NonNull<u8>, LockError> {
    // SAFETY: the system picks the address, so no existing memory is affected.
    let start = unsafe { VirtualAlloc(ptr::null(), len, MEM_COMMIT | MEM_RESERVE, PAGE_READWRITE) };
    let pages = NonNull::new(start.cast()).ok_or_else(|| LockError::Allocate(io::Error::last_os_error()))?;
    // A job may forbid growth while the present working set still has room, so try to lock anyway.
    let grown = resize_working_set(quota(len));
    // SAFETY: the range was committed above.
    if unsafe { VirtualLock(start, len) } == 0 {
        let error = io::Error::last_os_error();
        // SAFETY: nothing else has seen the allocation.
        unsafe { free(pages, len) };
        return Err(LockError::Lock(grown.err().unwrap_or(error)));
    }
    Ok(pages)
}

/// # Safety
/// `start` and `len` are those of one `allocate`, and the pages are not used again.
pub unsafe fn free(start: NonNull<u8>, len: usize) {
    // SAFETY: the range is one whole allocation, which is not used again. Releasing also unlocks.
    unsafe { VirtualFree(start.as_ptr().cast(), 0, MEM_RELEASE) };
    let _ = resize_working_set(-quota(len));
}

/// The working set that locking `len` bytes uses: the pages, and the page tables that map them.
fn quota(len: usize) -> isize {
    let pages = len.div_ceil(PAGE);
    ((pages + pages.div_ceil(512) + 1) * PAGE) as isize
}

fn resize_working_set(change: isize) -> io::Result<()> {
    // Only what was really added is ever taken away again.
    static ADDED: Mutex<isize> = Mutex::new(0);
    let mut added = ADDED.lock().unwrap_or_else(PoisonError::into_inner);
    let change = change.max(-*added);
    let (mut min, mut max, mut flags) = (0usize, 0usize, 0);
    // SAFETY: the pseudo-handle is always valid, and the pointers are to live locals.
    let resized = unsafe {
        let process = GetCurrentProcess();
        GetProcessWorkingSetSizeEx(process, &mut min, &mut max, &mut flags) != 0
            && SetProcessWorkingSetSizeEx(
                process,
                min.saturating_add_signed(change),
                max.saturating_add_signed(change),
                flags,
            ) != 0
    };
    if !resized {
        return Err(io::Error::last_os_error());
    }
    *added += change;
    Ok(())
}
