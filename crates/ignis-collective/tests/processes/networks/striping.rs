//! Large messages use every network that two hosts share. Interface counters show it, and no test is timed.

use std::thread::sleep;
use std::time::Duration;

use ignis::Communicator;

use super::traffic::{Traffic, advance, as_busy_rank, finish};
use super::{SHORT_PEER_TIMEOUT, job, wait_until};
use crate::hosts::{side_by_side, spread};
use crate::job::{Rank, all_say, as_rank, listen, say};
use crate::namespaces::Network;

const INTERFACES: [&str; 2] = ["eth0", "eth1"];

/// Two hosts with two links of these rates in Mbit/s. `MASTER_ADDR` is on the first.
fn two_links(rates: [u32; 2]) -> Network {
    let network = Network::ipv4(2);
    network.add_cable([0, 1]);
    for host in 0..2 {
        (0..2).for_each(|link| network.shape(host, INTERFACES[link], rates[link]));
    }
    network
}

/// The part of each host's bytes that the first link carries, once the ranks have had time to find both.
fn shares_of_first_link(network: &Network, ranks: &mut [Rank]) -> [f64; 2] {
    let mut counts_after_rounds = || {
        (0..4).for_each(|_| advance(ranks));
        [0, 1].map(|host| INTERFACES.map(|interface| network.sent_bytes(host, interface) as f64))
    };
    let (before, after) = (counts_after_rounds(), counts_after_rounds());
    [0, 1].map(|host| {
        let [first, second] = [0, 1].map(|link| after[host][link] - before[host][link]);
        first / (first + second)
    })
}

#[test]
#[ignore = "needs root"]
fn two_links_share_large_messages_and_either_may_be_cut() {
    as_busy_rank();
    side_by_side(&INTERFACES, |cut| {
        let network = two_links([100, 100]);
        let job = job(2).with("IGNIS_PEER_TIMEOUT", SHORT_PEER_TIMEOUT.as_secs());
        let mut ranks = spread(&network, &job, &[0, 1]);
        let shares = shares_of_first_link(&network, &mut ranks);
        assert!(shares.iter().all(|share| (0.25..0.75).contains(share)), "{shares:?}");
        (0..2).for_each(|host| network.filter(host, &format!("iif {cut} drop")));
        sleep(SHORT_PEER_TIMEOUT + Duration::from_secs(1));
        finish(&mut ranks);
    });
}

#[test]
#[ignore = "needs root"]
fn a_slow_management_network_gets_little_of_the_data() {
    as_busy_rank();
    let network = two_links([10, 200]);
    let mut ranks = spread(&network, &job(2), &[0, 1]);
    let shares = shares_of_first_link(&network, &mut ranks);
    assert!(shares.iter().all(|&share| share < 0.25), "{shares:?}");
    finish(&mut ranks);
}

/// Connections can be made on the first network, so each new path there would stall too.
#[test]
#[ignore = "needs root"]
fn a_network_that_loses_large_packets_is_passed_over() {
    as_busy_rank();
    let network = two_links([200, 200]);
    (0..2).for_each(|host| network.filter(host, "iif eth0 meta length > 1400 drop"));
    let mut ranks = spread(&network, &job(2), &[0, 1]);
    advance(&mut ranks);
    finish(&mut ranks);
}

#[test]
#[ignore = "needs root"]
fn only_large_messages_open_further_connections() {
    /// One for control, and one for data.
    const FEWEST: usize = 2;
    as_rank(|_| {
        let mut comm = Communicator::from_env()?;
        let mut traffic = Traffic::new(&comm);
        (0..100).try_for_each(|_| traffic.exchange(&mut comm, 700))?;
        for _ in 0..2 {
            say("resting");
            listen();
            (0..3).try_for_each(|_| traffic.round(&mut comm))?;
        }
        comm.close()
    });
    let network = two_links([200, 200]);
    let mut ranks = spread(&network, &job(2), &[0, 1]);
    all_say(&ranks, &["resting"]);
    // The connections of the rendezvous, and a dial that lost a race, may still be closing.
    wait_until("two connections are left", || network.connections(1).len() == FEWEST);
    ranks.iter_mut().for_each(|rank| rank.tell("go"));
    all_say(&ranks, &["resting"]);
    wait_until("there are further connections", || network.connections(1).len() > FEWEST);
    finish(&mut ranks);
}
