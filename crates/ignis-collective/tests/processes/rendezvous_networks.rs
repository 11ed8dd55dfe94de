//! Finding the rendezvous from other test hosts: through resets, outages, NAT, firewalls and names that change.

use std::path::PathBuf;
use std::sync::Once;
use std::time::{Duration, Instant};

use ignis::{Communicator, UniqueId};

use crate::forming::report_wait_for;
use crate::hosts::{job, side_by_side, spread};
use crate::job::{Job, all_say, as_rank, check_sum, listen, say};
use crate::namespaces::Network;
use crate::rendezvous::join_twice;

/// Joins, and says "waiting" once it has tried for a while. With `IMPATIENT`, it is then interrupted.
fn join_slowly() {
    as_rank(|_| {
        let (begun, once) = (Instant::now(), Once::new());
        let check = || {
            let has_waited = begun.elapsed() > Duration::from_millis(1500);
            if has_waited && std::env::var_os("RANK").is_some_and(|rank| rank == "1") {
                once.call_once(|| say("waiting"));
            }
            has_waited && std::env::var_os("IMPATIENT").is_some()
        };
        Communicator::builder().dynamic().join(None, Some(&check))?.close(false, None)
    });
}

/// A file that ranks get as their `/etc/hosts`. They ask no name server.
struct HostsFile(PathBuf);

impl HostsFile {
    fn new(text: &str) -> Self {
        let file = Self(std::env::temp_dir().join(format!("ignis-hosts-{}", fastrand::u64(..))));
        file.write(text);
        file
    }

    fn write(&self, text: &str) {
        std::fs::write(&self.0, text).unwrap();
    }

    fn on(&self, network: &Network, host: usize, job: &Job) -> Job {
        let script = format!(
            "mount --bind {} /etc/hosts; mount -t tmpfs none /mnt; echo hosts: files >/mnt/n; mount --bind /mnt/n /etc/nsswitch.conf",
            self.0.display()
        );
        network.on(host, &job.with("MASTER_ADDR", "alpha"), &script)
    }
}

impl Drop for HostsFile {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.0);
    }
}

#[test]
#[ignore = "needs root"]
fn a_name_that_resolves_late_or_to_an_old_address_is_looked_up_again() {
    join_slowly();
    // Host 2 refuses, and host 3 is silent.
    side_by_side(&["", "192.0.2.3 alpha\n", "192.0.2.4 alpha\n"], |before| {
        let (network, names, job) = (Network::ipv4(4), HostsFile::new(before), job(2));
        network.filter(3, "meta l4proto tcp drop");
        let ranks = [0, 1].map(|rank| names.on(&network, rank, &job).start(rank));
        ranks[1].says(&["waiting"]);
        names.write("192.0.2.1 alpha\n");
        all_say(&ranks, &["ok"]);
    });
}

#[test]
#[ignore = "needs root"]
fn the_wait_for_a_name_ends_at_the_deadline_or_an_interruption_even_if_the_resolver_hangs() {
    join_slowly();
    let (network, names) = (Network::ipv4(1), HostsFile::new(""));
    let job = names.on(&network, 0, &job(3));
    job.with("IGNIS_TIMEOUT", "300ms").start(2).says(&[
        "MASTER_ADDR",
        "alpha",
        "did not resolve within 300ms",
    ]);
    // Opening a pipe that nobody writes to never returns.
    network.shell(0, &format!("rm {0} && mkfifo {0}", names.0.display()));
    let interrupted = job.with("IMPATIENT", 1).start(2);
    job.with("IGNIS_TIMEOUT", "300ms").start(2).says(&["MASTER_ADDR", "does not answer"]);
    interrupted.says(&["Aborted", "interrupted"]);
}

/// Host 1 reaches host 0 at 203.0.113.1 too, which host 0 does not own.
fn forwarded() -> Network {
    let network = Network::ipv4(2);
    network.shell(1, "ip route add 203.0.113.1 via 192.0.2.1");
    network.shell(0, "nft 'add table ip nat { chain p { type nat hook prerouting priority -100; ip daddr 203.0.113.1 dnat to 192.0.2.1; }; }'");
    network
}

#[test]
#[ignore = "needs root"]
fn master_addr_may_be_forwarded_to_rank_0() {
    join_twice();
    let (network, job) = (forwarded(), job(2).with("MASTER_ADDR", "203.0.113.1"));
    all_say(&spread(&network, &job, &[0, 1]), &["ok"]);
    let words = ["Timeout", "rank 1 did not join", "MASTER_ADDR=203.0.113.1", "firewall", "port 29500"];
    let alone = job.with("IGNIS_TIMEOUT", 2).with("MASTER_PORT", 29500);
    network.on(0, &alone, "").start(0).says(&words);
}

/// Rank 0 makes an id, and the others read it.
fn join_by_id() {
    as_rank(|rank| {
        let id = if rank == 0 { UniqueId::new().inspect(|id| say(id))? } else { listen().parse()? };
        check_sum(&mut Communicator::join(&id, rank, 2)?, 100)
    });
}

#[test]
#[ignore = "needs root"]
fn a_unique_id_passes_nat_and_a_firewall_even_with_one_port() {
    join_by_id();
    let network = forwarded();
    network.filter(0, "iifname eth0 tcp flags syn / syn,ack tcp dport != 30000-30001 drop");
    network.filter(0, "iifname eth0 tcp flags syn / syn,ack ct original ip daddr != 203.0.113.1 drop");
    for ports in ["30000-30001", "30000"] {
        let maker = job(2).with("IGNIS_PORTS", ports).with("IGNIS_ADVERTISE", "203.0.113.1");
        let mut ranks = [network.on(0, &maker, "").start(0), network.on(1, &job(2), "").start(1)];
        let id = ranks[0].line();
        ranks[1].tell(id);
        all_say(&ranks, &["ok"]);
    }
}

#[test]
#[ignore = "needs root"]
fn a_rendezvous_behind_a_firewall_is_an_error_that_names_the_port() {
    join_by_id();
    let network = Network::ipv4(2);
    network.filter(0, "iifname eth0 meta l4proto tcp drop");
    let maker = network.on(0, &job(2).with("IGNIS_PORTS", 30000).with("IGNIS_TIMEOUT", 3), "").start(0);
    let mut rank = network.on(1, &job(2).with("IGNIS_PEER_TIMEOUT", 1), "").start(1);
    rank.tell(maker.line());
    rank.says(&["Connection", "cannot reach the rendezvous", "firewall", "port 30000"]);
    maker.says(&["Timeout", "rank 1 did not join", "firewall", "port 30000"]);
}

#[test]
#[ignore = "needs root"]
fn a_rendezvous_that_is_out_of_reach_for_a_while_is_dialled_again() {
    join_by_id();
    let network = Network::ipv4(2);
    network.shell(1, "ip route add unreachable 192.0.2.1");
    let mut ranks = spread(&network, &job(2), &[0, 1]);
    let id = ranks[0].line();
    ranks[1].tell(id);
    std::thread::sleep(Duration::from_secs(1));
    network.shell(1, "ip route delete 192.0.2.1");
    all_say(&ranks, &["ok"]);
}

#[test]
#[ignore = "needs root"]
fn an_encrypted_join_and_grow_outlast_resets_at_both_ends() {
    as_rank(|rank| {
        let mut comm = if rank == 3 {
            Communicator::join(&listen().parse()?, 3, 4)?
        } else {
            if rank < 2 {
                report_wait_for(&[2]);
            }
            let id = (rank == 0).then(UniqueId::new).transpose()?;
            id.iter().for_each(say);
            let mut old = Communicator::from_env()?;
            say("joined");
            old.grow(id.as_ref(), 4)?
        };
        check_sum(&mut comm, 100)
    });
    // The id is made first, so it gets the first port of the range.
    let job = job(3).with("MASTER_PORT", 29500).with("IGNIS_PEER_TIMEOUT", 1000).with("IGNIS_ENCRYPT", 1);
    let (network, is_over) = (Network::ipv4(3), Once::new());
    let start = |rank: usize| {
        let job = if rank == 0 { job.with("IGNIS_PORTS", "29501-29503") } else { job.clone() };
        network.on(rank.min(2), &job, "").start(rank)
    };
    std::thread::scope(|scope| {
        let resetter = scope.spawn(|| {
            let (begun, mut count) = (Instant::now(), 0);
            let filter = "'( sport = :29500 or dport = :29500 or sport = :29501 or dport = :29501 )'";
            for host in
                (0..3).cycle().take_while(|_| !is_over.is_completed() && begun.elapsed().as_secs() < 60)
            {
                count += network.reset(host, filter);
                std::thread::sleep(Duration::from_millis(60));
            }
            count
        });
        let mut ranks = vec![start(0), start(1), start(3)];
        let id = ranks[0].line();
        ranks[2].tell(id);
        all_say(&ranks[..2], &["waiting"]);
        std::thread::sleep(Duration::from_millis(500));
        ranks.insert(2, start(2));
        all_say(&ranks[..3], &["joined"]);
        all_say(&ranks, &["ok"]);
        is_over.call_once(|| {});
        assert!(resetter.join().unwrap() > 0);
    });
}
