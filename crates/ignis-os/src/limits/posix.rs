#![forbid(unsafe_code)]

use std::io;

pub use super::unix::limit_of;
use super::unix::{explain_resource, too_little};
use super::{Limit, size};
use crate::extensions::physical_memory;

/// The settings are named as on macOS.
pub fn explain(limit: Limit) -> String {
    match limit {
        Limit::Descriptors
        | Limit::DescriptorsInFlight
        | Limit::Watches
        | Limit::LockedMemory
        | Limit::FileSize => explain_resource(limit),
        Limit::HostFiles => "this host has too many files open; raise the sysctl kern.maxfiles".into(),
        Limit::Memory => "this process can have no more memory; use less, or raise `ulimit -v` if it is set".into(),
        Limit::Threads => {
            "this process may start no more threads (the sysctl kern.num_taskthreads); start fewer".into()
        }
        Limit::Ports => {
            "this host has no free port; lower the sysctl net.inet.ip.portrange.first, or open fewer connections".into()
        }
        Limit::SocketBuffers => "this host has no memory left for sockets; open fewer connections".into(),
    }
}

/// POSIX does not say how much address space a process uses.
pub fn check_address_space(_bytes: usize) -> io::Result<()> {
    Ok(())
}

/// There are no cgroups, so only what could never fit in RAM is refused.
pub fn check_memory(bytes: usize, _may_swap: bool) -> io::Result<()> {
    const SMALLEST_CHECKED: usize = 256 << 20;
    match (bytes >= SMALLEST_CHECKED).then(physical_memory).flatten() {
        Some(total) if bytes as u64 > total => {
            Err(too_little("memory", bytes, format!("this host has {} of memory; use less", size(total))))
        }
        _ => Ok(()),
    }
}
