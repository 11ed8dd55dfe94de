use std::io;
use std::os::windows::io::{AsHandle, AsRawHandle};
use std::os::windows::process::CommandExt;
use std::process::{Child, Command, ExitStatus};
use std::ptr::{null, null_mut};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use windows_sys::Win32::System::Console::SetConsoleCtrlHandler;
use windows_sys::Win32::System::Diagnostics::ToolHelp::{
    CreateToolhelp32Snapshot, TH32CS_SNAPTHREAD, THREADENTRY32, Thread32First, Thread32Next,
};
use windows_sys::Win32::System::JobObjects::{
    AssignProcessToJobObject, CreateJobObjectW, JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE,
    JOBOBJECT_EXTENDED_LIMIT_INFORMATION, JobObjectExtendedLimitInformation, SetInformationJobObject,
    TerminateJobObject,
};
use windows_sys::Win32::System::SystemInformation::GROUP_AFFINITY;
use windows_sys::Win32::System::Threading::{
    CREATE_SUSPENDED, GetActiveProcessorCount, GetActiveProcessorGroupCount, GetCurrentProcess,
    GetCurrentThread, INFINITE, OpenThread, ResumeThread, SetThreadGroupAffinity, THREAD_SUSPEND_RESUME,
    WaitForSingleObject,
};

use super::Interruption;
use crate::{Handle, win32};

static CAUGHT: AtomicBool = AtomicBool::new(false);

pub fn catch_interruptions() {
    extern "system" fn note(_event: u32) -> i32 {
        CAUGHT.store(true, SeqCst);
        1
    }
    // SAFETY: the handler only stores to an atomic.
    unsafe { SetConsoleCtrlHandler(Some(note), 1) };
}

pub fn take_interruption() -> Option<Interruption> {
    CAUGHT.swap(false, SeqCst).then_some(Interruption { signal: 2, from_terminal: true })
}

pub struct Tree {
    pub child: Child,
    job: Handle,
}

/// A job whose processes end when its handle closes.
fn new_job() -> io::Result<Handle> {
    let mut limits = JOBOBJECT_EXTENDED_LIMIT_INFORMATION::default();
    limits.BasicLimitInformation.LimitFlags = JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE;
    let (class, size) = (JobObjectExtendedLimitInformation, size_of_val(&limits) as u32);
    // SAFETY: the handle is new, and `limits` is a live local of the stated class and size.
    unsafe {
        let job = win32::own(CreateJobObjectW(null(), null()))?;
        win32::check(SetInformationJobObject(job.as_raw_handle(), class, (&raw const limits).cast(), size))?;
        Ok(job)
    }
}

/// Puts this process in a job too, for a child that is not yet in its own when this process is killed.
fn enclose_this_process() {
    static JOB: OnceLock<Option<Handle>> = OnceLock::new();
    JOB.get_or_init(|| {
        let job = new_job().ok()?;
        // SAFETY: both handles are open, and the job's stays so.
        unsafe { AssignProcessToJobObject(job.as_raw_handle(), GetCurrentProcess()) };
        Some(job)
    });
}

/// The standard library does not give out a child's first thread, so it is looked up.
fn resume(process: u32) -> io::Result<()> {
    let mut entry = THREADENTRY32 { dwSize: size_of::<THREADENTRY32>() as u32, ..Default::default() };
    // SAFETY: the handles are new, and `entry` is a live local that states its size.
    unsafe {
        let threads = win32::own(CreateToolhelp32Snapshot(TH32CS_SNAPTHREAD, 0))?;
        win32::check(Thread32First(threads.as_raw_handle(), &mut entry))?;
        loop {
            if entry.th32OwnerProcessID == process {
                let thread = win32::own(OpenThread(THREAD_SUSPEND_RESUME, 0, entry.th32ThreadID))?;
                // Other software may have put a thread there, which was never suspended.
                if ResumeThread(thread.as_raw_handle()) == 1 {
                    return Ok(());
                }
            }
            win32::check(Thread32Next(threads.as_raw_handle(), &mut entry))?;
        }
    }
}

impl Tree {
    pub fn spawn(mut command: Command) -> io::Result<Self> {
        enclose_this_process();
        let job = new_job()?;
        let mut child = command.creation_flags(CREATE_SUSPENDED).spawn()?;
        // SAFETY: both handles are open.
        let assigned =
            win32::check(unsafe { AssignProcessToJobObject(job.as_raw_handle(), child.as_raw_handle()) });
        assigned.and_then(|()| resume(child.id())).inspect_err(|_| drop(child.kill()))?;
        Ok(Self { child, job })
    }

    pub fn waiter(&self) -> io::Result<impl FnOnce() + Send + 'static> {
        let process = self.child.as_handle().try_clone_to_owned()?;
        // SAFETY: the handle is open.
        Ok(move || _ = unsafe { WaitForSingleObject(process.as_raw_handle(), INFINITE) })
    }

    pub fn finish(&mut self) -> io::Result<ExitStatus> {
        let status = self.child.wait()?;
        self.kill();
        Ok(status)
    }

    pub fn ask_to_stop(&self, _signal: i32) {
        self.kill();
    }

    pub fn kill(&self) {
        // SAFETY: the handle is open.
        unsafe { TerminateJobObject(self.job.as_raw_handle(), 1) };
    }
}

pub fn exit_code(status: ExitStatus) -> i32 {
    status.code().unwrap_or(1)
}

pub fn bind_to_processor(processor: usize) -> io::Result<()> {
    // SAFETY: the calls take no pointers.
    let sizes =
        unsafe { (0..GetActiveProcessorGroupCount()).map(|group| (group, GetActiveProcessorCount(group))) };
    let mut places = sizes.flat_map(|(group, size)| (0..size).map(move |bit| (group, bit)));
    let (group, bit) = places.nth(processor).ok_or(io::ErrorKind::InvalidInput)?;
    let affinity = GROUP_AFFINITY { Mask: 1 << bit, Group: group, Reserved: [0; 3] };
    // SAFETY: `affinity` is a live local.
    win32::check(unsafe { SetThreadGroupAffinity(GetCurrentThread(), &affinity, null_mut()) })
}
