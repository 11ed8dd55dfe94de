use std::io;

use super::{CpuQuota, Fingerprint, Part};

/// Nothing can be done to another process, so nothing is kept of it.
#[derive(Debug)]
pub struct Process;

impl Process {
    pub fn open(_id: u32) -> io::Result<Self> {
        Ok(Self)
    }

    /// # Safety
    /// Each part's destination may be written.
    pub unsafe fn read(&self, _: &[Part], _: Option<Fingerprint>) -> io::Result<()> {
        Err(io::Error::new(io::ErrorKind::Unsupported, "this system lets no process read another's memory"))
    }
}

pub fn host_hint() -> io::Result<String> {
    Ok(format!("posix/{}", super::boot()?))
}

pub fn allowed_processors() -> Vec<usize> {
    (0..std::thread::available_parallelism().map_or(1, usize::from)).collect()
}

pub fn cpu_quotas() -> Vec<CpuQuota> {
    Vec::new()
}

pub fn current_processor() -> Option<usize> {
    None
}

/// POSIX leaves the placing of threads to the system.
pub fn move_to_processor(_index: usize) {}
