//! Which NUMA node a thread runs on.

#![forbid(unsafe_code)]

/// The node that has all the processors that this thread may use. Only Linux tells.
pub fn own_node() -> Option<u32> {
    if !cfg!(linux) {
        return None;
    }
    let allowed = crate::process::allowed_processors();
    let folder = std::fs::read_dir(format!("/sys/devices/system/cpu/cpu{}", allowed.first()?)).ok()?;
    let node = folder.flatten().find_map(|it| it.file_name().to_str()?.strip_prefix("node")?.parse().ok())?;
    let list = std::fs::read_to_string(format!("/sys/devices/system/node/node{node}/cpulist")).ok()?;
    allowed.iter().all(|&processor| is_listed(&list, processor)).then_some(node)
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
