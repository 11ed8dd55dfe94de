use std::io;
use std::os::unix::fs::MetadataExt;

use smallvec::SmallVec;

use super::{CpuQuota, Fingerprint, Part};
use crate::cgroup::Cgroups;

#[derive(Debug)]
pub struct Process(libc::pid_t);

impl Process {
    pub fn open(id: u32) -> io::Result<Self> {
        Ok(Self(id as libc::pid_t))
    }

    /// # Safety
    /// Each part's destination may be written.
    pub unsafe fn read(&self, parts: &[Part], fingerprint: Option<Fingerprint>) -> io::Result<()> {
        let mut seen = 0u64;
        let last = fingerprint.map(|it| Part { from: it.address, to: (&raw mut seen).cast(), len: 8 });
        let ranges = |start: fn(&Part) -> u64| -> SmallVec<[_; 4]> {
            let range = |part| libc::iovec { iov_base: start(part) as _, iov_len: part.len };
            parts.iter().chain(&last).map(range).collect()
        };
        let (local, remote) = (ranges(|part| part.to as u64), ranges(|part| part.from));
        let (count, bytes) = (local.len() as _, local.iter().map(|range| range.iov_len).sum::<usize>());
        // SAFETY: the kernel writes only to the destinations and `seen`, and checks the remote ranges itself.
        match unsafe { libc::process_vm_readv(self.0, local.as_ptr(), count, remote.as_ptr(), count, 0) } {
            ..0 => Err(io::Error::last_os_error()),
            read if read as usize == bytes && fingerprint.is_none_or(|it| it.value == seen) => Ok(()),
            _ => Err(io::Error::other("the memory is no longer there")),
        }
    }
}

pub fn host_hint() -> io::Result<String> {
    let boot = super::boot()?;
    let network = std::fs::metadata("/proc/thread-self/ns/net").map_or(0, |file| file.ino());
    Ok(format!("{boot}/{network}"))
}

pub fn allowed_processors() -> Vec<usize> {
    match rustix::thread::sched_getaffinity(None) {
        Ok(set) => (0..rustix::thread::CpuSet::MAX_CPU).filter(|&cpu| set.is_set(cpu)).collect(),
        Err(_) => (0..std::thread::available_parallelism().map_or(1, usize::from)).collect(),
    }
}

pub fn cpu_quotas() -> Vec<CpuQuota> {
    Cgroups::current().cpu_quotas()
}

pub fn current_processor() -> Option<usize> {
    Some(rustix::thread::sched_getcpu()).filter(|&cpu| cpu < rustix::thread::CpuSet::MAX_CPU)
}

pub fn move_to_processor(index: usize) {
    use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
    let Ok(allowed) = sched_getaffinity(None) else { return };
    let target =
        (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).nth(index % allowed.count().max(1) as usize);
    if let Some(target) = target.filter(|&target| target != sched_getcpu()) {
        let mut only = CpuSet::new();
        only.set(target);
        let _ = sched_setaffinity(None, &only).and_then(|()| sched_setaffinity(None, &allowed));
    }
}
