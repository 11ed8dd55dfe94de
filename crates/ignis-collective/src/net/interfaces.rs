//! This host's network interfaces, and which of their addresses `IGNIS_INTERFACE` selects.

use std::net::{IpAddr, Ipv4Addr};

use crate::{Error, Result};

/// An interface's name, and one of its addresses.
type Entry = (String, IpAddr);

const MOST_ADVERTISED: usize = 8;

/// This host's interfaces, each name once for each address. IPv6 link-local addresses are left out.
pub fn interfaces() -> Result<Vec<(String, IpAddr)>> {
    let all = ignis_os::descriptors::open_inside(if_addrs::get_if_addrs)
        .map_err(|error| Error::system("list the network interfaces", error))?;
    let needs_scope = |ip: &IpAddr| matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
    Ok(all
        .into_iter()
        .map(|interface| (interface.name.clone(), interface.ip()))
        .filter(|(_, ip)| !needs_scope(ip))
        .collect())
}

/// An address, with or without the brackets of an IPv6 literal.
pub fn parse_address(text: &str) -> Option<IpAddr> {
    text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text).parse().ok()
}

fn is_virtual(name: &str) -> bool {
    ["docker", "br-", "virbr", "cni", "vEthernet"].iter().any(|prefix| name.starts_with(prefix))
}

/// One item of the list. A `^` or `=` holds for the rest of the list, as in NCCL's variable.
#[derive(Clone, Copy, Default)]
struct Pattern<'a> {
    text: &'a str,
    excludes: bool,
    is_exact: bool,
}

impl<'a> Pattern<'a> {
    fn list(wanted: &'a str) -> Vec<Self> {
        let read = |last: &mut Self, item: &'a str| {
            last.text = item.trim_start_matches(['^', '=', ' ']).trim();
            last.excludes |= item.contains('^');
            last.is_exact |= item.contains('=');
            Some(*last)
        };
        wanted.split(',').scan(Self::default(), read).filter(|pattern| !pattern.text.is_empty()).collect()
    }

    fn matches(&self, (name, ip): &Entry, all: &[Entry]) -> bool {
        let is_whole = |name: &str| name.eq_ignore_ascii_case(self.text);
        let is_a_name = all.iter().any(|(name, _)| is_whole(name));
        match parse_address(self.text) {
            Some(address) => address == *ip,
            // Windows has a longer name for it, and other names that begin alike.
            None if is_whole("lo") && !is_a_name => ip.is_loopback(),
            None if is_whole("lo") || self.is_exact || is_a_name && !self.excludes => is_whole(name),
            None => name.get(..self.text.len()).is_some_and(is_whole),
        }
    }
}

/// The addresses among `all` that `wanted` selects, best first. There are none if it names nothing here.
pub(super) fn select(wanted: &str, all: &[Entry]) -> Vec<IpAddr> {
    // A name on Windows may have any character.
    let is_a_name = all.iter().any(|(name, _)| name.eq_ignore_ascii_case(wanted));
    let patterns =
        if is_a_name { vec![Pattern { text: wanted, ..Pattern::default() }] } else { Pattern::list(wanted) };
    let (excluded, included): (Vec<Pattern>, Vec<Pattern>) = patterns.iter().partition(|it| it.excludes);
    let order = |entry: &Entry| match included.is_empty() {
        true => Some(0),
        false => included.iter().position(|pattern| pattern.matches(entry, all)),
    };
    let is_chosen =
        |entry: &&Entry| order(entry).is_some() && !excluded.iter().any(|it| it.matches(entry, all));
    let mut chosen: Vec<Entry> = all.iter().filter(is_chosen).cloned().collect();
    chosen.sort_by_key(|entry| (order(entry), is_virtual(&entry.0), entry.1.is_ipv6()));
    // A peer on another host that dialled loopback would reach itself.
    if !is_a_name && chosen.iter().any(|(_, ip)| !ip.is_loopback()) {
        chosen.retain(|(_, ip)| !ip.is_loopback());
    }
    // Ranks on one host need no network, so exclusions may leave none.
    let means_loopback = wanted.eq_ignore_ascii_case("lo") || included.is_empty();
    match (patterns.is_empty(), chosen.is_empty() && means_loopback) {
        (true, _) => Vec::new(),
        (_, true) => vec![Ipv4Addr::LOCALHOST.into()],
        _ => shorten(chosen, 0),
    }
}

/// The `proven` addresses first, then the others of their interfaces, then the rest. Loopback is left out.
pub(super) fn best_first(proven: &[IpAddr], mut all: Vec<Entry>) -> Vec<IpAddr> {
    let name_of = |ip: &IpAddr| all.iter().find(|it| it.1 == *ip).map(|it| it.0.clone()).unwrap_or_default();
    let proven: Vec<Entry> = proven.iter().map(|ip| (name_of(ip), *ip)).collect();
    all.sort_by_key(|(name, ip)| (!proven.iter().any(|it| it.0 == *name), is_virtual(name), ip.is_ipv6()));
    let (mut chosen, mut kept) = (Vec::<Entry>::new(), 0);
    for entry in proven.iter().chain(&all).filter(|(_, ip)| !ip.is_loopback()) {
        if !chosen.iter().any(|it| it.1 == entry.1) {
            kept += usize::from(proven.contains(entry));
            chosen.push(entry.clone());
        }
    }
    shorten(chosen, kept)
}

/// Bridges and an interface's further addresses go first, so that each real network has an address. The first `kept` go last.
fn shorten(mut chosen: Vec<Entry>, kept: usize) -> Vec<IpAddr> {
    while chosen.len() > MOST_ADVERTISED {
        let adds_little = |&index: &usize| {
            let name = &chosen[index].0;
            is_virtual(name) || chosen[..index].iter().any(|earlier| earlier.0 == *name)
        };
        chosen.remove((kept..chosen.len()).rfind(adds_little).unwrap_or(chosen.len() - 1));
    }
    chosen.into_iter().map(|(_, ip)| ip).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn host(entries: &[(&str, &str)]) -> Vec<Entry> {
        entries.iter().map(|(name, ip)| (name.to_string(), ip.parse().unwrap())).collect()
    }

    fn selected(wanted: &str, all: &[Entry]) -> String {
        select(wanted, all).iter().map(IpAddr::to_string).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn lists_prefixes_exact_names_and_exclusions_select_as_documented() {
        let all = host(&[
            ("lo", "127.0.0.1"),
            ("docker0", "172.17.0.1"),
            ("eth1", "fd00::1"),
            ("eth1", "10.0.1.1"),
            ("eth10", "10.0.10.1"),
            ("ib0", "10.9.0.1"),
        ]);
        for (wanted, expected) in [
            ("eth1", "10.0.1.1 fd00::1"),
            ("ETH", "10.0.1.1 10.0.10.1 fd00::1"),
            ("ib, eth10,", "10.9.0.1 10.0.10.1"),
            ("absent,ib0", "10.9.0.1"),
            ("[fd00::1],10.9.0.1", "fd00::1 10.9.0.1"),
            ("=ib0,eth", "10.9.0.1"),
            ("lo", "127.0.0.1"),
            ("lo,ib", "10.9.0.1"),
            ("^lo,docker", "10.0.1.1 10.0.10.1 10.9.0.1 fd00::1"),
            ("^eth1", "10.9.0.1 172.17.0.1"),
            ("^=eth1,docker0,ib", "10.0.10.1 10.9.0.1"),
            ("eth,^eth10,^fd00::1", "10.0.1.1"),
            ("^lo,docker,eth,ib", "127.0.0.1"),
            ("=eth", ""),
            ("10.0.1", ""),
            ("eth,^eth", ""),
            ("^", ""),
            ("é", ""),
        ] {
            assert_eq!(selected(wanted, &all), expected, "{wanted}");
        }
    }

    #[test]
    fn the_names_of_windows_are_understood() {
        let all = host(&[
            ("Loopback Pseudo-Interface 1", "127.0.0.1"),
            ("Local Area Connection", "10.0.0.1"),
            ("Rack 1, port 2", "10.0.1.1"),
        ]);
        assert_eq!(selected("lo", &all), "127.0.0.1");
        assert_eq!(selected("^lo", &all), "10.0.0.1 10.0.1.1");
        assert_eq!(selected("rack 1, port 2", &all), "10.0.1.1");
    }

    #[test]
    fn an_interface_with_many_addresses_does_not_hide_another_network() {
        let mut all = host(&[("docker0", "172.17.0.1"), ("eth0", "10.0.0.1"), ("eth1", "10.0.1.1")]);
        all.extend((1..20).map(|host| ("eth0".to_owned(), format!("fd00::{host}").parse().unwrap())));
        let advertised = best_first(&[all[1].1], all.clone());
        assert_eq!((advertised.len(), advertised[0]), (MOST_ADVERTISED, all[1].1));
        assert!(advertised.contains(&all[2].1) && !advertised.contains(&all[0].1), "{advertised:?}");
    }
}
