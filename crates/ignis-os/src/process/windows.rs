use std::io;
use std::os::windows::io::AsRawHandle;
use std::ptr::null_mut;

use windows_sys::Wdk::System::SystemInformation::{NtQuerySystemInformation, SystemTimeOfDayInformation};
use windows_sys::Win32::Foundation::{DUPLICATE_SAME_ACCESS, DuplicateHandle};
use windows_sys::Win32::System::Diagnostics::Debug::ReadProcessMemory;
use windows_sys::Win32::System::SystemInformation::{
    COMPUTER_NAME_FORMAT, ComputerNamePhysicalDnsFullyQualified, ComputerNamePhysicalDnsHostname,
    GetComputerNameExW,
};
use windows_sys::Win32::System::Threading::{
    GetActiveProcessorCount, GetActiveProcessorGroupCount, GetCurrentProcess, GetProcessAffinityMask,
    OpenProcess, PROCESS_DUP_HANDLE, PROCESS_VM_READ,
};

use super::{CpuQuota, Fingerprint, Part};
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
    ///
    /// # Safety
    /// Each part's destination may be written.
    pub unsafe fn read(&self, parts: &[Part], _: Option<Fingerprint>) -> io::Result<()> {
        let process = self.0.as_raw_handle();
        parts.iter().try_for_each(|&Part { from, to, len }| {
            // SAFETY: the system writes only to the destination, and checks the remote range itself.
            win32::check(unsafe { ReadProcessMemory(process, from as _, to.cast(), len, null_mut()) })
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

/// Clones of one virtual machine have one name, but start at different times.
pub fn host_hint() -> String {
    format!("windows/{}/{}", computer_name(ComputerNamePhysicalDnsFullyQualified), boot_time())
}

pub fn host_name() -> String {
    computer_name(ComputerNamePhysicalDnsHostname)
}

/// Not `%COMPUTERNAME%`, which is the NetBIOS name and so is cut to 15 bytes.
fn computer_name(format: COMPUTER_NAME_FORMAT) -> String {
    let mut name = [0; 512];
    let mut len = name.len() as u32;
    // SAFETY: the pointer and the length describe `name`.
    let found = win32::check(unsafe { GetComputerNameExW(format, name.as_mut_ptr(), &mut len) });
    found.map_or(String::new(), |()| String::from_utf16_lossy(&name[..len as usize]))
}

/// When the system started, by the clock as it was set then. It is 0 if Windows does not say.
fn boot_time() -> i64 {
    // A `SYSTEM_TIMEOFDAY_INFORMATION`. Setting the clock moves the boot time and its bias alike.
    const BOOT_TIME: usize = 0;
    const BOOT_TIME_BIAS: usize = 4;
    let mut times = [0i64; 6];
    let size = size_of_val(&times) as u32;
    // SAFETY: the pointer and the size describe `times`.
    unsafe { NtQuerySystemInformation(SystemTimeOfDayInformation, times.as_mut_ptr().cast(), size, &mut 0) };
    times[BOOT_TIME].wrapping_sub(times[BOOT_TIME_BIAS])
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

pub fn cpu_quotas() -> Vec<CpuQuota> {
    Vec::new()
}

pub fn current_processor() -> Option<usize> {
    None
}

/// Windows gives each new process its own ideal processor, so ranks are spread already.
pub fn move_to_processor(_index: usize) {}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn a_host_is_known_by_its_dns_name_and_its_boot() {
        if std::env::var_os("SHOW_HOST_HINT").is_some() {
            return println!("<{}>", host_hint());
        }
        assert!(boot_time() > 0 && !host_name().is_empty());
        assert!(host_hint().contains(&host_name()) && host_hint().ends_with(&boot_time().to_string()));
        let mut other = Command::new(std::env::current_exe().unwrap());
        other
            .args(["--nocapture", "a_host_is_known"])
            .env("SHOW_HOST_HINT", "1")
            .env("COMPUTERNAME", "OTHER");
        let output = String::from_utf8(other.output().unwrap().stdout).unwrap();
        assert!(output.contains(&format!("<{}>", host_hint())), "{output}");
    }
}
