//! Jobs on networks that misbehave. Those that need root are ignored, and `.ci/suites/hosts` runs them.

mod encryption;
pub mod loopback;
mod outages;
mod reaching;
mod striping;
mod traffic;

use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::job::{Job, TIME_LIMIT};
use crate::namespaces::Network;

/// For tests that must outlast the peer timeout, to show that the heartbeats have found a new way too.
const SHORT_PEER_TIMEOUT: Duration = Duration::from_secs(8);

/// A call that is stuck fails, with its cause, before the test gives up on the rank.
fn job(size: usize) -> Job {
    crate::hosts::job(size).with("MASTER_PORT", 29500).with("IGNIS_TIMEOUT", TIME_LIMIT.as_secs() / 2)
}

/// Its links are slow enough that a fault at any moment is likely to find a message under way.
fn shaped_network(hosts: usize) -> Network {
    let network = Network::ipv4(hosts);
    (0..hosts).for_each(|host| network.shape(host, "eth0", 200));
    network
}

/// Lets no connection in from another host, but to the rendezvous. `verdict` is that of an nftables rule.
fn close_firewall(network: &Network, host: usize, verdict: &str) {
    network.filter(host, &format!("iif eth0 ct state new tcp dport != 29500 {verdict}"));
}

#[track_caller]
fn wait_until(what: &str, mut is_so: impl FnMut() -> bool) {
    let begun = Instant::now();
    while !is_so() {
        assert!(begun.elapsed() < TIME_LIMIT / 2, "waited in vain until {what}");
        sleep(Duration::from_millis(50));
    }
}

/// Resets all of a host's connections, as soon as it has any.
#[track_caller]
fn reset_all(network: &Network, host: usize) {
    wait_until("`ss -K` has reset a connection", || network.reset(host, "") > 0);
}
