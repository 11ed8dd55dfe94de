//! It is enough that one end of a pair can dial the other.

use ignis::{Communicator, Source};

use super::traffic::{advance, as_busy_rank, finish};
use super::{close_firewall, job, reset_all, shaped_network, wait_until};
use crate::hosts::{side_by_side, spread};
use crate::job::{Rank, all_say, as_rank, listen, say};
use crate::linux::signal;
use crate::namespaces::Network;

const VERDICTS: [&str; 3] = ["drop", "reject with tcp reset", "reject with icmpx admin-prohibited"];

/// The end that could dial at first must also be the one that dials again, whichever saw the reset.
fn run_with_resets(network: &Network, mut ranks: Vec<Rank>) {
    for host in 0..2 {
        advance(&mut ranks);
        reset_all(network, host);
    }
    finish(&mut ranks);
}

/// Host 1 has only a private address, and reaches host 0 through host 2, which is 192.0.2.3 and has these NAT rules.
fn behind_nat(forwarding: &str) -> Network {
    let network =
        Network::new(3, |host| Vec::from_iter((host != 1).then(|| format!("192.0.2.{}/24", host + 1))));
    network.add_cable([1, 2]);
    network.shape(0, "eth0", 200);
    network.shell(1, "ip link set eth0 down && ip route add default via 198.51.100.3");
    let chains = format!(
        "chain leaving {{ type nat hook postrouting priority 100; oif eth0 masquerade; }}; \
         chain arriving {{ type nat hook prerouting priority -100; {forwarding} }};"
    );
    network
        .shell(2, &format!("echo 1 >/proc/sys/net/ipv4/ip_forward && nft 'add table ip nat {{ {chains} }}'"));
    network
}

/// Both hosts have taken dials, so the refusal comes from an address at which the rank has been reached.
#[test]
#[ignore = "needs root"]
fn a_firewall_that_begins_to_reject_during_a_job_kills_no_rank() {
    as_busy_rank();
    side_by_side(&[0, 1], |&host| {
        let network = shaped_network(2);
        let mut ranks = spread(&network, &job(2), &[0, 1]);
        advance(&mut ranks);
        network.filter(host, "iif eth0 tcp flags == syn reject with tcp reset");
        // The rank that will be refused is held until the other has dialled, so that no delay of that one matters.
        signal(&ranks[1 - host], libc::SIGSTOP);
        reset_all(&network, host);
        wait_until("the rank has dialled again", || !network.connections(host).is_empty());
        signal(&ranks[1 - host], libc::SIGCONT);
        run_with_resets(&network, ranks);
    });
}

#[test]
#[ignore = "needs root"]
fn a_rank_behind_nat_dials_out() {
    as_busy_rank();
    side_by_side(&[false, true], |&has_route| {
        let network = behind_nat("");
        if has_route {
            // Dials to the private address then go unanswered, where otherwise they fail at once.
            network.shell(0, "ip route add default via 192.0.2.3");
            let chain = "type filter hook forward priority 0; iif eth0 ct state new drop;";
            network.shell(2, &format!("nft 'add table ip router {{ chain forward {{ {chain} }}; }}'"));
        }
        run_with_resets(&network, spread(&network, &job(2), &[0, 1]));
    });
}

/// Host 0 lets no connection in, so the rank behind the NAT has to be dialled.
#[test]
#[ignore = "needs root"]
fn a_rank_is_dialled_at_its_advertised_address_and_forwarded_ports() {
    as_busy_rank();
    side_by_side(&[0, 1], |&inner_rank| {
        let network = behind_nat("iif eth0 tcp dport { 29500, 30000-30003 } dnat to 198.51.100.2;");
        close_firewall(&network, 0, "drop");
        let job = job(2).with("MASTER_ADDR", ["192.0.2.3", "192.0.2.1"][inner_rank]);
        let inner = job.with("IGNIS_PORTS", "30000-30003").with("IGNIS_ADVERTISE", "192.0.2.3");
        let start = |rank| match rank == inner_rank {
            true => network.on(1, &inner, "").start(rank),
            false => network.on(0, &job, "").start(rank),
        };
        run_with_resets(&network, vec![start(0), start(1)]);
    });
}

#[test]
#[ignore = "needs root"]
fn a_closed_firewall_on_either_host_does_not_stop_a_job() {
    as_busy_rank();
    side_by_side(VERDICTS.map(|verdict| [(verdict, 0), (verdict, 1)]).as_flattened(), |&(verdict, host)| {
        let network = shaped_network(2);
        close_firewall(&network, host, verdict);
        run_with_resets(&network, spread(&network, &job(2), &[0, 1]));
    });
}

/// Ranks 1 and 4 of six are no neighbours, so the receiver has no connection to the sender and no cause to make one.
#[test]
#[ignore = "needs root"]
fn a_sender_that_cannot_dial_reaches_a_receive_from_any_source() {
    as_rank(|rank| {
        let comm = Communicator::from_env()?;
        let receiver: usize = std::env::var("RECEIVER").unwrap().parse().unwrap();
        let (sender, message) = (5 - receiver, Vec::from_iter(0..100_000u32));
        if rank == sender {
            comm.send(&message, receiver, 0)?;
        } else if rank == receiver {
            let mut received = vec![0; message.len()];
            assert_eq!(comm.receive(&mut received, Source::Any, 0)?.source, sender);
            assert!(received == message, "wrong message");
        }
        // A collective could connect the two, so the others wait for word that the message is there.
        if rank == receiver {
            say("received");
        }
        listen();
        comm.close()
    });
    side_by_side(&[(1, VERDICTS[0]), (4, VERDICTS[0]), (4, VERDICTS[1])], |&(receiver, verdict)| {
        let network = Network::ipv4(2);
        close_firewall(&network, 1, verdict);
        let hosts = Vec::from_iter((0..6).map(|rank| usize::from(rank == receiver)));
        let mut ranks = spread(&network, &job(6).with("RECEIVER", receiver), &hosts);
        ranks[receiver].says(&["received"]);
        finish(&mut ranks);
    });
}

#[test]
#[ignore = "needs root"]
fn with_both_firewalls_closed_the_error_names_the_port_and_a_firewall() {
    as_rank(|_| Communicator::from_env()?.barrier());
    side_by_side(&VERDICTS, |verdict| {
        let network = Network::ipv4(2);
        (0..2).for_each(|host| close_firewall(&network, host, verdict));
        let job = job(2).with("IGNIS_PORTS", 30007).with("IGNIS_PEER_TIMEOUT", 4);
        all_say(&spread(&network, &job, &[0, 1]), &["Connection", ":30007", "firewall"]);
    });
}
