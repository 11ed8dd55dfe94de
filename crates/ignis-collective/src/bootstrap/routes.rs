//! Chooses where a rank listens, from the addresses by which the ranks have reached the rendezvous.

#![forbid(unsafe_code)]

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::rounds::RankInfo;
use crate::Result;
use crate::base::settings::{Settings, unreadable};
use crate::net::{Binding, Exposure};

/// Clones of one machine have equal hints, but not equal addresses. A rank hears of this many of those addresses
/// for each of the rendezvous's, which is enough to find one that is not its own.
const MOST_SOURCES: usize = 16;

/// The routes of all ranks as one host sees them, each once, in the order of the ranks.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Routes {
    /// The rank's address, unless its hint shows that it is on another host, and the rendezvous's.
    routes: Vec<(Option<IpAddr>, IpAddr)>,
    has_several_hosts: bool,
}

impl Routes {
    /// One for each rank.
    pub fn of_each(infos: &[RankInfo]) -> impl Iterator<Item = Self> {
        let mut seen = HashSet::new();
        let all = infos.iter().filter_map(|info| Some((info.host, info.route?)));
        let distinct: Vec<_> = all.filter(|&route| seen.insert(route)).collect();
        let has_several_hosts = infos.iter().any(|info| info.host != infos[0].host);
        let of_host = move |host: [u8; 16]| {
            let mut routes: Vec<(Option<IpAddr>, IpAddr)> = Vec::new();
            for &(its_host, (own, far)) in &distinct {
                let own = (its_host == host).then_some(own);
                let alike = routes.iter().filter(|it| it.1 == far && it.0.is_some() == own.is_some());
                if alike.count() < if own.is_some() { MOST_SOURCES } else { 1 } {
                    routes.push((own, far));
                }
            }
            Self { routes, has_several_hosts }
        };
        let mut hosts = HashMap::new();
        infos.iter().map(move |info| hosts.entry(info.host).or_insert_with(|| of_host(info.host)).clone())
    }

    /// Listens beyond loopback only if some rank is on another host, or an address is forwarded. `own` is the
    /// address from which this rank has reached the rendezvous.
    pub fn choose_binding(
        &self,
        own: Option<IpAddr>,
        requested: Option<Binding>,
        settings: &Settings,
    ) -> Result<Binding> {
        let Self { routes, has_several_hosts } = self;
        let interfaces = if routes.is_empty() { Vec::new() } else { crate::net::interfaces()? };
        let is_ours = |address: IpAddr| interfaces.iter().any(|(_, ip)| *ip == address);
        let is_elsewhere = |source: Option<IpAddr>| !source.is_some_and(is_ours);
        let spans_hosts = routes.iter().any(|&(source, far)| {
            *has_several_hosts || is_elsewhere(source) || !is_ours(far) && requested.is_none()
        });
        let exposure = Exposure::read(settings)?;
        let is_direct = !exposure.is_forwarded();
        let binding = match (requested, &settings.interface) {
            (Some(binding), Some(wanted)) if spans_hosts && is_direct && binding.is_loopback() => {
                let remedy = "ranks on other hosts cannot reach a loopback address";
                return Err(unreadable(wanted.variable, &wanted.value, remedy));
            }
            (Some(binding), _) => binding,
            _ if !spans_hosts && is_direct => Binding::loopback(),
            _ => {
                // Addresses that are known to work: the one that reached the rendezvous, and, on its own
                // host, those at which the others reached it.
                let reached = routes.iter().filter(|&&(source, far)| is_elsewhere(source) && is_ours(far));
                Binding::everywhere(&reached.map(|&(_, far)| far).chain(own).collect::<Vec<_>>())?
            }
        };
        Ok(binding.exposed(exposure))
    }
}
