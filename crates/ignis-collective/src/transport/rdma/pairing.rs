//! Which card at one end connects to which at the other, and which have failed to. It does no I/O.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

/// The most pairs that are tried once those of the ranks' own cards have all failed.
const MOST_SPARES: usize = 3;
/// A card that has failed to reach this many addresses, and has reached none, is taken to reach nothing.
const MOST_FAILURES: usize = 3;
const REMEMBER_FOR: Duration = Duration::from_secs(600);

/// What peers know of a card.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Listed {
    /// `None` stands for the `soft` provider, at whichever address has reached the peer.
    pub address: Option<IpAddr>,
    pub is_own: bool,
    /// Whether it is on the network through which the rank reached the rendezvous.
    pub is_proven: bool,
}

/// Pairs of indices into the two ends' cards.
#[derive(Debug, PartialEq)]
pub struct Pairing {
    /// The connection stripes over all of these that connect.
    pub wanted: Vec<[usize; 2]>,
    /// If none does, it takes the first of these that does.
    pub spares: Vec<[usize; 2]>,
}

/// Both ends give the same lists, and so get the same answer. Each list has a card that is its rank's own.
pub fn pair(ends: [&[Listed]; 2]) -> Pairing {
    // Many clusters give each card of a host a network of its own, and do not route between them.
    let affinity = |&[one, other]: &[usize; 2]| {
        let (this, that) = (ends[0][one], ends[1][other]);
        let is_routable = this.address.zip(that.address).is_none_or(|(a, b)| a.is_ipv4() == b.is_ipv4());
        let is_near = this.address.zip(that.address).is_some_and(|(a, b)| subnet(a) == subnet(b));
        std::cmp::Reverse((is_routable, is_near, one == other))
    };
    let mut all: Vec<_> =
        (0..ends[0].len()).flat_map(|one| (0..ends[1].len()).map(move |other| [one, other])).collect();
    all.sort_by_key(affinity);
    let mut wanted: Vec<[usize; 2]> = Vec::new();
    for &[one, other] in &all {
        let is_free = wanted.iter().all(|taken| taken[0] != one && taken[1] != other);
        if is_free && ends[0][one].is_own && ends[1][other].is_own {
            wanted.push([one, other]);
        }
    }
    let mut order: Vec<_> = (0..ends[0].len()).collect();
    order.sort_by_key(|&one| (wanted.first().is_none_or(|first| first[0] != one), !ends[0][one].is_proven));
    let best = order.into_iter().filter_map(|one| all.iter().copied().find(|pair| pair[0] == one));
    let spares = best.filter(|pair| !wanted.contains(pair)).take(MOST_SPARES).collect();
    Pairing { wanted, spares }
}

/// The usual length of a subnet stands in for the real one, which only the peer knows.
fn subnet(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => (address.to_bits() >> 8).into(),
        IpAddr::V6(address) => address.to_bits() >> 64,
    }
}

/// How connects have gone, by the local and the remote address: when the last failed, or `None` once one has worked.
#[derive(Default)]
pub struct History(BTreeMap<[IpAddr; 2], Option<Instant>>);

impl History {
    /// A pair that has worked once is always tried again, since its failure was more likely the peer's.
    pub fn note(&mut self, pair: [IpAddr; 2], has_connected: bool, now: Instant) {
        let failed = self.0.entry(pair).or_insert(Some(now));
        *failed = failed.and(Some(now)).filter(|_| !has_connected);
    }

    /// Why a pair is not worth trying, if it is not.
    pub fn objection(&self, pair @ [own, theirs]: [IpAddr; 2], now: Instant) -> Option<String> {
        let is_recent = |failed: &Option<Instant>| failed.is_some_and(|when| now - when < REMEMBER_FOR);
        let of_card = || self.0.iter().filter(|(pair, _)| pair[0] == own).map(|(_, failed)| failed);
        if self.0.get(&pair).is_some_and(is_recent) {
            Some(format!("{own} failed to connect with {theirs} earlier"))
        } else if of_card().all(Option::is_some)
            && of_card().filter(|it| is_recent(it)).count() >= MOST_FAILURES
        {
            Some(format!("{own} has failed to connect with every peer so far"))
        } else {
            None
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A card on each of four networks, of which the last carried the rendezvous.
    fn host(number: u8, own: &[u8]) -> Vec<Listed> {
        let card = |network| Listed {
            address: Some([10, 0, network, number].into()),
            is_own: own.contains(&network),
            is_proven: network == 3,
        };
        (0..4).map(card).collect()
    }

    #[test]
    fn cards_of_one_network_are_paired_first() {
        let mut reversed = host(2, &[0, 1]);
        reversed.reverse();
        assert_eq!(pair([&host(1, &[0, 1]), &reversed]).wanted, [[0, 3], [1, 2]]);
        assert_eq!(pair([&host(1, &[0, 1, 2, 3]), &host(2, &[2])]).wanted, [[2, 2]]);
    }

    #[test]
    fn own_cards_on_different_networks_have_spares_on_one() {
        let expected = Pairing { wanted: vec![[1, 2]], spares: vec![[1, 1], [3, 3], [0, 0]] };
        assert_eq!(pair([&host(1, &[1]), &host(2, &[2])]), expected);
    }

    #[test]
    fn a_pair_or_a_card_that_never_connects_is_passed_over_for_a_while() {
        let (mut history, now) = (History::default(), Instant::now());
        let to = |host| [[10, 0, 0, 1].into(), [10, 0, 0, host].into()];
        let objections =
            |history: &History, now| [2, 9].map(|host| history.objection(to(host), now).is_some());
        history.note(to(2), false, now);
        assert_eq!(objections(&history, now), [true, false]);
        [3, 4].into_iter().for_each(|host| history.note(to(host), false, now));
        assert_eq!(
            [objections(&history, now), objections(&history, now + REMEMBER_FOR)],
            [[true; 2], [false; 2]]
        );
        [true, false].into_iter().for_each(|has_connected| history.note(to(2), has_connected, now));
        assert_eq!(objections(&history, now), [false; 2]);
    }
}
