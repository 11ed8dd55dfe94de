//! Which of a host's cards a rank uses, and why not the others. It does no I/O.

#![forbid(unsafe_code)]

use std::net::IpAddr;
use std::ops::Range;

use ignis_rdma::AdapterInfo;

use super::options::Options;
use crate::base::settings::HostRanks;

#[derive(Clone, Debug, PartialEq)]
pub enum Role {
    Own,
    /// It is used only to reach a peer that the rank's own cards cannot. The text says why.
    Spare(String),
    Unusable(String),
}

/// Gives each card its role. All ranks of a host must list the cards in the same order.
pub fn choose(cards: &[AdapterInfo], options: &Options, ranks: &HostRanks) -> Vec<Role> {
    let has_hardware = cards.iter().any(|card| card.is_hardware && fault(card, options, false).is_none());
    let takes_software = !has_hardware && options.provider.is_some() && options.allows_software();
    let mut roles: Vec<_> = cards
        .iter()
        .map(|card| fault(card, options, takes_software).map_or(Role::Own, Role::Unusable))
        .collect();
    let own =
        |roles: &[Role]| (0..cards.len()).filter(|&index| roles[index] == Role::Own).collect::<Vec<_>>();

    // Cards that the user has named all count as equal. An Ethernet card beside InfiniBand is there for other work.
    let grade = |index: usize| (cards[index].port.megabits, cards[index].port.is_infiniband);
    let best = own(&roles).into_iter().max_by_key(|&index| grade(index));
    if let Some(best) = best.filter(|_| options.addresses.is_empty()) {
        for index in own(&roles).into_iter().filter(|&index| grade(index) < grade(best)) {
            let name = &cards[best].name;
            roles[index] = Role::Spare(match grade(index).0 == grade(best).0 {
                true => format!("it is on Ethernet, and {name} is as fast and on InfiniBand"),
                false => {
                    format!("it runs at {}, and {name} at {}", speed(&cards[index]), speed(&cards[best]))
                }
            });
        }
    }

    // A rank that is bound to a node with cards shares them with that node's ranks. The other ranks share all cards.
    let equal = own(&roles);
    let has_card = |node: &u32| equal.iter().any(|&index| cards[index].port.numa_node == Some(*node));
    let homes: Vec<_> = ranks.nodes.iter().map(|node| node.filter(has_card)).collect();
    let home = homes[ranks.index];
    let (near, far): (Vec<usize>, Vec<usize>) =
        equal.iter().partition(|&&index| home.is_none() || cards[index].port.numa_node == home);
    for index in far {
        roles[index] = Role::Spare("it is on another NUMA node than this rank".into());
    }
    let count = |homes: &[Option<u32>]| homes.iter().filter(|&&other| other == home).count();
    let taken = share(near.len(), count(&homes[..ranks.index]), count(&homes));
    for (_, &index) in near.iter().enumerate().filter(|(place, _)| !taken.contains(place)) {
        roles[index] = Role::Spare("it is left to the other ranks of this host".into());
    }
    roles
}

/// The cards of one of several ranks. Neighbours share a card, as neighbouring GPUs share a PCIe switch.
pub fn share(cards: usize, rank: usize, ranks: usize) -> Range<usize> {
    let first = rank * cards / ranks;
    first..((rank + 1) * cards / ranks).max(first + 1)
}

fn fault(card: &AdapterInfo, options: &Options, takes_software: bool) -> Option<String> {
    let is_named = |address| options.addresses.contains(address);
    Some(if card.port.lacks_connections {
        "it has no reliable connections (RC), which Ignis needs; Amazon's EFA is such a card".into()
    } else if let Some(state) = card.port.inactive_state {
        format!("its port is {state}")
    } else if card.addresses.is_empty() {
        let interface = if card.port.is_infiniband { "IPoIB" } else { "network" };
        format!("it has no IP address; give its {interface} interface one")
    } else if !options.addresses.is_empty() && !card.addresses.iter().any(is_named) {
        "IGNIS_RDMA_ADDR does not name it".into()
    } else if !card.is_hardware && !takes_software {
        let provider = card.provider;
        format!(
            "it is software, which needs IGNIS_TRANSPORT=rdma, IGNIS_RDMA_PROVIDER={provider} and no card"
        )
    } else {
        return None;
    })
}

fn speed(card: &AdapterInfo) -> String {
    card.port.megabits.map_or("an unknown speed".into(), |it| format!("{} Gb/s", f64::from(it) / 1000.0))
}

/// The address to use a card at: one that is named, and then one that is known to reach the other ranks.
pub fn address(card: &AdapterInfo, options: &Options, advertised: &[IpAddr]) -> Option<IpAddr> {
    let order = |address| advertised.iter().position(|&known| known == address).unwrap_or(usize::MAX);
    card.addresses.iter().copied().min_by_key(|&it| (!options.addresses.contains(&it), order(it)))
}

#[cfg(test)]
mod tests {
    use ignis_rdma::{PortInfo, Provider};

    use super::*;

    /// A card for each speed. The first four are on node 0.
    fn host(gigabits: &[u32]) -> Vec<AdapterInfo> {
        let model = Provider::Soft.adapters().unwrap().remove(0);
        let card = |(index, gigabits): (u8, &u32)| {
            let (mut card, numa_node) = (model.clone(), Some(u32::from(index / 4)));
            (card.provider, card.is_hardware, card.name) = (Provider::Verbs, true, format!("mlx5_{index}"));
            card.addresses = vec![IpAddr::from([192, 0, 2, index])];
            card.port = PortInfo { megabits: Some(gigabits * 1000), numa_node, ..PortInfo::default() };
            card
        };
        (0..).zip(gigabits).map(card).collect()
    }

    /// Each rank's own cards.
    fn spread(cards: &[AdapterInfo], options: &Options, nodes: &[Option<u32>]) -> Vec<Vec<usize>> {
        let own = |index| {
            let roles = choose(cards, options, &HostRanks { index, nodes: nodes.into() });
            (0..cards.len()).filter(|&card| roles[card] == Role::Own).collect()
        };
        (0..nodes.len()).map(own).collect()
    }

    #[test]
    fn ranks_are_spread_over_equal_cards() {
        let unbound = |ranks| spread(&host(&[400; 8]), &Options::default(), &vec![None; ranks]);
        assert_eq!(unbound(8), [[0], [1], [2], [3], [4], [5], [6], [7]]);
        assert_eq!(unbound(1), [[0, 1, 2, 3, 4, 5, 6, 7]]);
        assert_eq!(unbound(3), [vec![0, 1], vec![2, 3, 4], vec![5, 6, 7]]);
        assert_eq!(unbound(16).concat(), [0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 6, 7, 7]);
    }

    #[test]
    fn a_bound_rank_takes_the_cards_of_its_node_if_that_has_any() {
        let (options, nodes) = (Options::default(), [1, 0, 1, 0].map(Some));
        assert_eq!(spread(&host(&[400; 8]), &options, &nodes), [[4, 5], [0, 1], [6, 7], [2, 3]]);
        assert_eq!(spread(&host(&[400; 2]), &options, &nodes), [[0], [0], [1], [1]]);
    }

    #[test]
    fn every_card_that_is_passed_over_has_its_reason() {
        let mut cards = host(&[25, 200, 200, 400, 400, 400, 400]);
        (cards[2].port.is_infiniband, cards[3].port.inactive_state) = (true, Some("down"));
        (cards[4].port.lacks_connections, cards[6].is_hardware) = (true, false);
        cards[5].addresses.clear();
        let roles = choose(&cards, &Options::default(), &HostRanks::alone());
        let expected = [
            "Spare(\"it runs at 25 Gb/s, and mlx5_2 at 200 Gb/s",
            "Spare(\"it is on Ethernet",
            "Own",
            "Unusable(\"its port is down",
            "Unusable(\"it has no reliable connections",
            "Unusable(\"it has no IP address",
            "Unusable(\"it is software",
        ];
        for (role, start) in roles.iter().zip(expected) {
            assert!(format!("{role:?}").starts_with(start), "{role:?}");
        }
    }

    #[test]
    fn named_cards_count_as_equal_and_software_must_be_asked_for() {
        let mut cards = host(&[25, 400, 400]);
        let addresses = [&cards[0].addresses[..], &cards[2].addresses].concat();
        assert_eq!(spread(&cards, &Options { addresses, ..Options::default() }, &[None]), [[0, 2]]);

        cards.iter_mut().for_each(|card| card.is_hardware = false);
        let count = |provider, is_required| {
            spread(&cards, &Options { provider, is_required, ..Options::default() }, &[None])[0].len()
        };
        let verbs = Some(Provider::Verbs);
        assert_eq!([count(verbs, false), count(None, true), count(verbs, true)], [0, 0, 2]);
    }
}
