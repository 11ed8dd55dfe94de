//! A broken or silent connection fails no call, and a lost rank still does.

use std::thread::sleep;
use std::time::Duration;

use ignis::Communicator;

use super::traffic::{advance, as_busy_rank, finish, order};
use super::{SHORT_PEER_TIMEOUT, close_firewall, job, reset_all, shaped_network};
use crate::delivery::greet;
use crate::hosts::{side_by_side, spread};
use crate::job::{Job, all_say, as_rank, listen, say};
use crate::linux::signal;
use crate::namespaces::Network;

#[test]
#[ignore = "needs root"]
fn calls_carry_on_through_resets() {
    as_busy_rank();
    side_by_side(&[&[0, 1][..], &[0, 1, 1, 2]], |hosts| {
        let count = hosts[hosts.len() - 1] + 1;
        let (network, mut rng) = (shaped_network(count), fastrand::Rng::with_seed(count as u64));
        let mut ranks = spread(&network, &job(hosts.len()), hosts);
        advance(&mut ranks);
        // One at a time, so that a control connection breaks while the data goes on, and the other way round.
        for [own, far] in network.connections(0).into_iter().take(6) {
            network.reset(0, &format!("sport = :{own} dport = :{far}"));
            advance(&mut ranks);
        }
        // The short pauses let a reset strike the recovery from the one before.
        for _ in 0..24 {
            let longest = 1 << rng.u32(..9);
            sleep(Duration::from_millis(rng.u64(..longest)));
            reset_all(&network, rng.usize(..count));
        }
        finish(&mut ranks);
    });
}

/// Within a host the sender keeps no copy of what the kernel has acknowledged, so no reset may discard that.
#[test]
#[ignore = "needs root"]
fn calls_carry_on_through_resets_on_loopback() {
    as_busy_rank();
    let (network, mut rng) = (Network::ipv4(1), fastrand::Rng::with_seed(1));
    network.shell(0, "ip link set lo mtu 9000");
    network.shape(0, "lo", 400);
    let mut ranks = network.on(0, &Job::new(2).with("IGNIS_TRANSPORT", "tcp"), "").start_all();
    advance(&mut ranks);
    for _ in 0..16 {
        sleep(Duration::from_millis(rng.u64(..150)));
        reset_all(&network, 0);
    }
    finish(&mut ranks);
}

/// The messages are in no place but the sender's memory when the network comes back.
#[test]
#[ignore = "needs root"]
fn messages_that_a_reset_discards_are_sent_again_whatever_their_sender_does_next() {
    as_rank(|rank| {
        let mut comm = Communicator::from_env()?;
        greet(&mut comm).and_then(|()| comm.barrier())?;
        say("ready");
        listen();
        for index in 1..4 {
            let message = Vec::from_iter((0..700u32).map(|word| word * index));
            if rank == 0 {
                comm.send(&message, 1, 0)?;
            } else {
                let mut received = vec![0; message.len()];
                comm.receive(&mut received, 0, 0)?;
                assert!(received == message, "wrong message");
            }
        }
        say("done");
        match &*std::env::var("NEXT").unwrap() {
            "exits" if rank == 0 => std::mem::forget(comm),
            "sleeps" if rank == 0 => {
                listen();
                comm.close()?
            }
            _ => comm.close()?,
        }
        Ok(())
    });
    let cases = ["sleeps", "closes", "exits"].map(|next| [(next, 0), (next, 1)]);
    side_by_side(cases.as_flattened(), |&(next, reset_host)| {
        let network = Network::ipv4(2);
        let mut ranks = spread(&network, &job(2).with("NEXT", next), &[0, 1]);
        all_say(&ranks, &["ready"]);
        network.cut_off(&[0]);
        ranks.iter_mut().for_each(|rank| rank.tell("go"));
        ranks[0].says(&["done"]);
        reset_all(&network, reset_host);
        network.heal();
        assert_eq!(ranks[1].line(), "done", "the sender {next}, and host {reset_host} was reset");
        if next == "sleeps" {
            ranks[0].tell("wake");
        }
        all_say(&ranks, &["ok"]);
        assert!(ranks[0].child.wait().unwrap().success());
    });
}

#[test]
#[ignore = "needs root"]
fn an_outage_shorter_than_the_peer_timeout_fails_nothing() {
    // Longer than a silent path is kept while there is another.
    const OUTAGE: Duration = Duration::from_secs(3);
    as_busy_rank();
    side_by_side(&["black hole", "black hole and reset", "flap"], |&outage| {
        let network = shaped_network(2);
        let mut ranks = spread(&network, &job(2), &[0, 1]);
        advance(&mut ranks);
        if outage == "flap" {
            network.flap(1, OUTAGE);
        } else {
            network.cut_off(&[1]);
            if outage == "black hole and reset" {
                (0..2).for_each(|host| reset_all(&network, host));
            }
            sleep(OUTAGE);
            network.heal();
        }
        finish(&mut ranks);
    });
}

/// A NAT or a firewall that has forgotten a connection drops its packets, and tells neither end.
#[test]
#[ignore = "needs root"]
fn connections_that_go_silent_for_good_are_replaced() {
    as_busy_rank();
    side_by_side(&["busy", "idle"], |&state| {
        let network = shaped_network(2);
        let job = job(2).with("IGNIS_PEER_TIMEOUT", SHORT_PEER_TIMEOUT.as_secs());
        let mut ranks = spread(&network, &job, &[0, 1]);
        order(&mut ranks, |_| if state == "idle" { "rest" } else { "report" }, "running");
        network.swallow_connections(1);
        sleep(SHORT_PEER_TIMEOUT + Duration::from_secs(1));
        if state == "idle" {
            ranks.iter_mut().for_each(|rank| rank.tell("wake"));
        }
        finish(&mut ranks);
    });
}

#[test]
#[ignore = "needs root"]
fn after_a_long_outage_the_error_names_the_rank_and_at_most_one_group_goes_on() {
    as_busy_rank();
    side_by_side(&[(2, false), (2, true), (3, true)], |&(size, is_reset)| {
        let (network, last) = (shaped_network(size), size - 1);
        let mut ranks = spread(&network, &job(size).with("IGNIS_PEER_TIMEOUT", 4), &[0, 1, 2][..size]);
        advance(&mut ranks);
        network.cut_off(&[last]);
        if is_reset {
            (0..size).for_each(|host| reset_all(&network, host));
        }
        all_say(&ranks[..last], &["RankLost", &format!("rank {last}"), &format!("[{last}]")]);
        ranks[last].says(&["RankLost"]);
        ranks[last].says(&["NoMajority"]);
        all_say(&ranks[..last], &[if size == 2 { "NoMajority" } else { "2 left" }]);
    });
}

/// No timeout is short enough to be what ends these, and one rank of two can shrink only if the other is known to be dead.
#[test]
#[ignore = "needs root"]
fn a_killed_rank_is_known_to_be_dead_after_resets_and_behind_a_firewall() {
    as_busy_rank();
    // The victim, and the host with a firewall.
    let cases = [(0, None), (1, None), (0, Some(1)), (1, Some(1))];
    side_by_side(&cases, |&(victim, firewall)| {
        for resets in [0, 2] {
            let network = shaped_network(2);
            firewall.into_iter().for_each(|host| close_firewall(&network, host, "drop"));
            let job = job(2).with("IGNIS_PEER_TIMEOUT", 3600).with("IGNIS_TIMEOUT", "none");
            let mut ranks = spread(&network, &job, &[0, 1]);
            for host in 0..resets {
                advance(&mut ranks);
                reset_all(&network, host);
            }
            advance(&mut ranks);
            // A process that dies with unread input resets its connections, as the network may do too.
            signal(&ranks[victim], libc::SIGSTOP);
            sleep(Duration::from_millis(300));
            drop(ranks.remove(victim));
            let line = ranks[0].line_or_fate();
            let words = ["RankLost".into(), format!("rank {victim} died"), format!("[{victim}]")];
            let case = format!("victim {victim}, firewall {firewall:?}, {resets} resets");
            assert!(words.iter().all(|word: &String| line.contains(word)), "{case}: {line}");
            ranks[0].says(&["1 left"]);
        }
    });
}

/// The `soft` provider runs over TCP, so a reset breaks its queue pair.
#[test]
#[ignore = "needs root"]
fn a_broken_rdma_link_falls_back_to_tcp_under_auto_and_says_so() {
    as_busy_rank();
    let network = shaped_network(2);
    let job = job(2).with("IGNIS_TEST_SOFT_UNDER_AUTO", 1).with("IGNIS_LOG", "warn");
    let mut ranks = spread(&network, &job, &[0, 1]);
    ranks.iter_mut().for_each(|rank| rank.tell("report"));
    assert_eq!([ranks[0].line(), ranks[1].line()], ["running .r", "running r."]);
    reset_all(&network, 1);
    finish(&mut ranks);
    let log = ranks[0].log() + &ranks[1].log();
    assert!(log.lines().any(|line| line.contains("RDMA") && line.contains("TCP")), "{log}");
}

#[test]
#[ignore = "needs root"]
fn a_broken_rdma_link_that_was_asked_for_fails_the_call_and_loses_no_rank() {
    as_busy_rank();
    let network = shaped_network(2);
    let job = job(2).with("IGNIS_TRANSPORT", "rdma").with("IGNIS_RDMA_PROVIDER", "soft");
    let mut ranks = spread(&network, &job, &[0, 1]);
    advance(&mut ranks);
    reset_all(&network, 1);
    for line in ranks.iter().map(|rank| rank.line()) {
        assert!(!line.contains("died"), "{line}");
    }
    all_say(&ranks, &["2 left"]);
    all_say(&ranks, &["ok"]);
}
