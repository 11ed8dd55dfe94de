//! Which NUMA node and which last-level cache a thread runs on. Only Linux tells.

#![forbid(unsafe_code)]

use std::fs;

use crate::process::allowed_processors;

const PROCESSORS: &str = "/sys/devices/system/cpu";

/// The node that has all the processors that this thread may use.
pub fn own_node() -> Option<u32> {
    let allowed = allowed_processors();
    let folder =
        fs::read_dir(format!("{PROCESSORS}/cpu{}", allowed.first().filter(|_| cfg!(linux))?)).ok()?;
    let node = folder.flatten().find_map(|it| it.file_name().to_str()?.strip_prefix("node")?.parse().ok())?;
    let list = fs::read_to_string(format!("/sys/devices/system/node/node{node}/cpulist")).ok()?;
    allowed.iter().all(|&processor| is_listed(&list, processor)).then_some(node)
}

/// The L3 cache that all the processors share which this thread may use. It is named by its first processor.
pub fn own_cache() -> Option<u32> {
    let allowed = allowed_processors();
    let first = allowed.first().filter(|_| cfg!(linux))?;
    let list = fs::read_to_string(format!("{PROCESSORS}/cpu{first}/cache/index3/shared_cpu_list")).ok()?;
    let name = list.trim().split([',', '-']).next()?.parse().ok()?;
    allowed.iter().all(|&processor| is_listed(&list, processor)).then_some(name)
}

fn is_listed(list: &str, processor: usize) -> bool {
    list.trim().split(',').any(|range| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        first
            .parse()
            .ok()
            .zip(last.parse().ok())
            .is_some_and(|(first, last)| (first..=last).contains(&processor))
    })
}

#[test]
fn a_list_has_ranges_and_single_processors() {
    let listed: Vec<_> = (0..12).filter(|&processor| is_listed("0-2,5,8-9\n", processor)).collect();
    assert_eq!(listed, [0, 1, 2, 5, 8, 9]);
}
