#![forbid(unsafe_code)]

use std::io::{self, Read};

use rustix::process::{Resource, getrlimit};

pub use super::unix::limit_of;
use super::unix::{explain_resource, too_little};
use super::{Limit, size};
use crate::cgroup::Cgroups;

/// What a large allocation must leave for small ones, which cannot fail cleanly.
const SPARE_BYTES: u64 = 8 << 20;
const SMALLEST_CHECKED: usize = 256 << 10;

pub fn explain(limit: Limit) -> String {
    match limit {
        Limit::Descriptors | Limit::DescriptorsInFlight | Limit::LockedMemory | Limit::FileSize => {
            explain_resource(limit)
        }
        Limit::HostFiles => format!("this host has too many files open; raise {}", setting("fs.file-max")),
        Limit::Memory => explain_mappings()
            .or_else(|| Some(address_spaces().min_by_key(AddressSpace::room)?.explain()))
            .unwrap_or_else(|| {
                let total = size(host_memory());
                format!("this host has {total} of memory and swap, and too little is free; use less memory")
            }),
        Limit::Threads => explain_threads(),
        Limit::Ports => format!(
            "this host has no free port; widen {}, or open fewer connections",
            setting("net.ipv4.ip_local_port_range")
        ),
        Limit::SocketBuffers => {
            format!("this host has no memory left for sockets; raise {}", setting("net.ipv4.tcp_mem"))
        }
        Limit::Watches => {
            format!("this user watches too many descriptors; raise {}", setting("fs.epoll.max_user_watches"))
        }
    }
}

fn read_setting(name: &str) -> Option<String> {
    let text = crate::cgroup::read(format!("/proc/sys/{}", name.replace('.', "/")))?;
    Some(text.split_whitespace().collect::<Vec<_>>().join(" "))
}

fn setting(name: &str) -> String {
    let now = read_setting(name).map(|value| format!(" (now {value})")).unwrap_or_default();
    format!("the sysctl {name}{now}")
}

fn host_memory() -> u64 {
    let system = rustix::system::sysinfo();
    (system.totalram + system.totalswap) * u64::from(system.mem_unit)
}

/// `None` unless the process has nearly all the mappings that it may. The list is too long to hold in memory then.
fn explain_mappings() -> Option<String> {
    let most: usize = read_setting("vm.max_map_count")?.parse().ok()?;
    let (mut list, mut part, mut count) = (std::fs::File::open("/proc/self/maps").ok()?, [0; 4096], 0);
    while let Ok(got @ 1..) = list.read(&mut part) {
        count += part[..got].iter().filter(|&&byte| byte == b'\n').count();
    }
    (count + 16 >= most).then(|| {
        format!("this process may have only {most} memory mappings; raise the sysctl vm.max_map_count")
    })
}

/// The system gives one code for every cause, and a thread may have ended since. So this names each limit that is set.
fn explain_threads() -> String {
    if let Some(explanation) = explain_mappings() {
        return explanation;
    }
    let mut limits = Vec::new();
    if let Some(tasks) = Cgroups::current().task_limit() {
        let (most, used, file) = (tasks.most, tasks.used, tasks.file.display());
        limits.push(format!("its cgroup has {used} of at most {most} ({file})"));
    }
    if let Some(most) = getrlimit(Resource::Nproc).current {
        limits.push(format!("its user may have {most} (`ulimit -u`)"));
    }
    if let Some(most) = read_setting("kernel.threads-max") {
        limits.push(format!("its host may have {most} (the sysctl kernel.threads-max)"));
    }
    format!(
        "this process may start no more threads: {}; raise the limit that it has reached",
        limits.join(", ")
    )
}

/// A limit on the mappings of this process.
struct AddressSpace {
    what: &'static str,
    flag: char,
    most: u64,
    used: Option<u64>,
}

impl AddressSpace {
    fn room(&self) -> u64 {
        self.most.saturating_sub(self.used.unwrap_or(0))
    }

    fn explain(&self) -> String {
        let used = self.used.map(|used| format!(" and uses {}", size(used))).unwrap_or_default();
        format!(
            "this process may have {} of {}{used}; raise `ulimit -{}`",
            size(self.most),
            self.what,
            self.flag
        )
    }
}

fn address_spaces() -> impl Iterator<Item = AddressSpace> {
    let kinds = [(Resource::As, "address space", 'v', 0), (Resource::Data, "private memory", 'd', 5)];
    kinds.into_iter().filter_map(|(resource, what, flag, column)| {
        let most = getrlimit(resource).current?;
        let pages = crate::cgroup::read("/proc/self/statm")
            .and_then(|sizes| sizes.split_whitespace().nth(column)?.parse::<u64>().ok());
        Some(AddressSpace {
            what,
            flag,
            most,
            used: pages.map(|pages| pages * rustix::param::page_size() as u64),
        })
    })
}

/// Trying a mapping of that size instead would leave other threads without memory for a moment.
pub fn check_address_space(bytes: usize) -> io::Result<()> {
    // Shared memory does not count as private, so that limit is held only to the spare bytes.
    let needed =
        |space: &AddressSpace| SPARE_BYTES.saturating_add(if space.flag == 'v' { bytes as u64 } else { 0 });
    match address_spaces().find(|space| space.room() < needed(space)) {
        Some(space) => Err(too_little(space.what, bytes, space.explain())),
        None => Ok(()),
    }
}

pub fn check_memory(bytes: usize, may_swap: bool) -> io::Result<()> {
    if bytes < SMALLEST_CHECKED {
        return Ok(());
    }
    if bytes as u64 > host_memory() {
        let explanation = format!("this host has {} of memory and swap; use less", size(host_memory()));
        return Err(too_little("memory", bytes, explanation));
    }
    let system = rustix::system::sysinfo();
    let free_swap = if may_swap { system.freeswap * u64::from(system.mem_unit) } else { 0 };
    // The cgroup also pays for the page tables.
    let needed = bytes as u64 + bytes as u64 / 256 + SPARE_BYTES;
    match Cgroups::current().memory_limit(free_swap).filter(|limit| limit.room() < needed) {
        Some(limit) => {
            let (most, used, file) = (size(limit.most), size(limit.used), limit.file.display());
            let explanation = format!(
                "this process's cgroup may have {most} of memory ({file}) and uses {used}; raise the memory limit \
                 of the container or job, or use less"
            );
            Err(too_little("memory", bytes, explanation))
        }
        None => Ok(()),
    }
}
