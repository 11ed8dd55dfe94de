use std::io;
use std::mem::MaybeUninit;
use std::os::windows::io::AsRawHandle;
use std::ptr::null_mut;

use windows_sys::Win32::Foundation::{DUPLICATE_SAME_ACCESS, DuplicateHandle};
use windows_sys::Win32::System::Diagnostics::Debug::ReadProcessMemory;
use windows_sys::Win32::System::Threading::{
    GetActiveProcessorCount, GetActiveProcessorGroupCount, GetCurrentProcess, GetProcessAffinityMask,
    OpenProcess, PROCESS_DUP_HANDLE, PROCESS_VM_READ,
};

use super::Fingerprint;
use crate::{Handle, win32};

#[derive(Debug)]
pub struct Process(Handle);

impl Process {
    pub fn open(id: u32) -> io::Result<Self> {
        // SAFETY: the call takes no pointers, and its handle is new.
        let open = |rights| unsafe { win32::own(OpenProcess(rights, 0, id)) };
        open(PROCESS_DUP_HANDLE | PROCESS_VM_READ).or_else(|_| open(PROCESS_DUP_HANDLE)).map(Self)
    }

    /// The open handle keeps the id from being used again, so the fingerprint is not needed.
    pub fn read(&self, address: u64, into: &mut [MaybeUninit<u8>], _: Fingerprint) -> io::Result<()> {
        let process = self.0.as_raw_handle();
        // SAFETY: the system writes only to `into`, and checks the remote range itself.
        win32::check(unsafe {
            ReadProcessMemory(process, address as _, into.as_mut_ptr().cast(), into.len(), null_mut())
        })
    }

    /// Duplicates a handle into the process, and returns its value there.
    pub fn give(&self, handle: &Handle) -> io::Result<u64> {
        let (source, target, mut copy) = (handle.as_raw_handle(), self.0.as_raw_handle(), null_mut());
        // SAFETY: both handles are open, and `copy` is a live local.
        win32::check(unsafe {
            DuplicateHandle(GetCurrentProcess(), source, target, &mut copy, 0, 0, DUPLICATE_SAME_ACCESS)
        })?;
        Ok(copy as u64)
    }
}

/// Windows has no soft limit on handles.
pub fn with_room_for_handles<T>(open: impl Fn() -> io::Result<T>) -> io::Result<T> {
    open()
}

pub fn host_hint() -> String {
    format!("windows/{}", host_name())
}

pub fn host_name() -> String {
    std::env::var_os("COMPUTERNAME").unwrap_or_default().to_string_lossy().into_owned()
}

pub fn allowed_processors() -> Vec<usize> {
    let (mut process, mut system) = (0, 0);
    // SAFETY: the calls take only pointers to live locals.
    let groups: Vec<u32> = unsafe {
        GetProcessAffinityMask(GetCurrentProcess(), &mut process, &mut system);
        (0..GetActiveProcessorGroupCount()).map(|group| GetActiveProcessorCount(group)).collect()
    };
    crate::cpu::processors_in_groups(&groups, process as u64)
}

pub fn current_processor() -> Option<usize> {
    None
}

/// Windows gives each new process its own ideal processor, so ranks are spread already.
pub fn move_to_processor(_index: usize) {}
