//! Jobs across test hosts. `.ci/suites/hosts` runs them.

use std::time::Duration;

use ignis::{Communicator, Op, Result, UniqueId, bf16};

use crate::delivery::{greet, receive_all, send_all};
use crate::job::{Job, Rank, all_say, as_rank, check_sum, links, listen, say};
use crate::linux::listening;
use crate::namespaces::Network;

pub fn job(size: usize) -> Job {
    Job::new(size)
        .with("MASTER_ADDR", "192.0.2.1")
        .with("IGNIS_TOKEN", "secret")
        .with("IGNIS_TRANSPORT", "auto")
}

/// Starts rank `r` on `hosts[r]`.
pub fn spread(network: &Network, job: &Job, hosts: &[usize]) -> Vec<Rank> {
    hosts.iter().enumerate().map(|(rank, &host)| network.on(host, job, "").start(rank)).collect()
}

fn join_and_sum() {
    as_rank(|_| check_sum(&mut Communicator::from_env()?, 1000));
}

fn check_every_collective(comm: &mut Communicator) -> Result<()> {
    let (rank, size) = (comm.rank(), comm.size());
    for count in [0, 1, 700, 20_011, 300_007] {
        let pattern =
            |seed: usize, len: usize| (0..len).map(|index| (seed + index % 251) as u32).collect::<Vec<_>>();
        let total = |len: usize| {
            (0..len).map(|index| (size * (size - 1) / 2 + size * (index % 251)) as u32).collect::<Vec<_>>()
        };
        let (root, mut own, mut whole) = (count % size, vec![0; count], vec![0; count * size]);
        comm.all_reduce((&pattern(rank, count * size), &mut whole), Op::Sum)?;
        assert!(whole == total(count * size), "all_reduce of {count}");
        comm.reduce_scatter((&pattern(rank, count * size), &mut own), Op::Sum)?;
        assert!(own == whole[rank * count..][..count], "reduce_scatter of {count}");
        comm.reduce((&pattern(rank, count), &mut own), Op::Sum, root)?;
        assert!(rank != root || own == total(count), "reduce of {count}");
        comm.broadcast((&pattern(rank, count), &mut own), root)?;
        assert!(own == pattern(root, count), "broadcast of {count}");
        comm.all_gather((&pattern(rank, count), &mut whole))?;
        assert!(
            whole == (0..size).flat_map(|rank| pattern(rank, count)).collect::<Vec<_>>(),
            "all_gather of {count}"
        );
        comm.all_to_all(&mut whole)?;
        assert!(whole == pattern(rank, count).repeat(size), "all_to_all of {count}");
        let mut halves = vec![bf16::from_f32(if rank == root { 256.0 } else { 1.0 }); count];
        comm.all_reduce(&mut halves, Op::Sum)?;
        assert!(
            halves == vec![bf16::from_f32(255.0 + size as f32); count],
            "partial sums must travel as f32"
        );
    }
    comm.barrier()
}

#[test]
#[ignore = "needs root"]
fn pairs_share_memory_within_a_host_and_use_tcp_between_hosts() {
    as_rank(|_| {
        let mut comm = Communicator::from_env()?;
        say(links(&comm));
        check_every_collective(&mut comm)?;
        check_sum(&mut comm.split(comm.rank() as u64 % 2, 0)?.unwrap(), 1000)
    });
    let network = Network::ipv4(5);
    for hosts in [&[0, 0, 1, 1][..], &[0, 1, 2, 0, 1, 0, 2], &[0, 1, 2, 3, 4]] {
        let ranks = spread(&network, &job(hosts.len()), hosts);
        for (rank, process) in ranks.iter().enumerate() {
            let kind = |(peer, host)| {
                if peer == rank {
                    '.'
                } else if host == &hosts[rank] {
                    's'
                } else {
                    't'
                }
            };
            assert_eq!(process.line(), hosts.iter().enumerate().map(kind).collect::<String>());
        }
        all_say(&ranks, &["ok"]);
    }
    all_say(
        &spread(&network, &job(2).with("IGNIS_TRANSPORT", "shm"), &[0, 1]),
        &["IGNIS_TRANSPORT", "another host"],
    );
}

#[test]
#[ignore = "needs root"]
fn int8_is_within_its_error_bound_on_uneven_hosts() {
    as_rank(|_| {
        use ignis::DataType::{Bf16, F16, F32};
        let mut comm = Communicator::from_env()?;
        for (data_type, op, count) in
            [(F32, Op::Sum, 0), (F16, Op::Avg, 1), (Bf16, Op::Sum, 3001), (F32, Op::Avg, 600_001)]
        {
            assert_eq!(crate::error_bound::check(&mut comm, data_type, op, count)?, count > 1);
        }
        Ok(())
    });
    let network = Network::ipv4(3);
    for hosts in [&[0, 1, 0, 1, 0][..], &[0, 1, 2, 1]] {
        all_say(&spread(&network, &job(hosts.len()), hosts), &["ok"]);
    }
}

#[test]
#[ignore = "needs root"]
fn all_ranks_get_the_same_bits_and_reproducible_gives_the_serial_loop() {
    as_rank(|rank| {
        let mut comm = Communicator::from_env()?;
        let value = |rank: usize, index: usize| {
            ((index * 31 + rank * 977) % 1009) as f32 * [1e-3, 1.0, -7e3][(index + rank) % 3]
        };
        let (mut digest, mut is_serial) = (blake3::Hasher::new(), true);
        for count in [100, 600_000] {
            let mut buffer: Vec<f32> = (0..count).map(|index| value(rank, index)).collect();
            comm.all_reduce(&mut buffer, Op::Sum)?;
            is_serial &= buffer
                .iter()
                .enumerate()
                .all(|(index, &sum)| sum == (0..6).map(|rank| value(rank, index)).sum::<f32>());
            digest.update(bytemuck::cast_slice(&buffer));
        }
        say(format!("{is_serial} {}", digest.finalize()));
        Ok(())
    });
    let (network, hosts) = (Network::ipv4(3), [0, 1, 2, 0, 1, 2]);
    let runs: Vec<String> = (0..2)
        .flat_map(|_| spread(&network, &job(6), &hosts).iter().map(Rank::line).collect::<Vec<_>>())
        .collect();
    assert!(runs[0].starts_with("false") && runs.iter().all(|run| *run == runs[0]), "{runs:#?}");
    all_say(&spread(&network, &job(6).with("IGNIS_REPRODUCIBLE", "yes"), &hosts), &["true"]);
}

#[test]
#[ignore = "needs root"]
fn a_host_that_resolves_its_own_name_to_loopback_is_still_reached() {
    join_and_sum();
    let (network, job) = (Network::ipv4(2), job(4).with("MASTER_ADDR", "alpha"));
    let resolving = |address| {
        format!(
            "mount -t tmpfs none /mnt; echo {address} alpha >/mnt/hosts; mount --bind /mnt/hosts /etc/hosts"
        )
    };
    let ranks = [0, 1, 0, 1]
        .into_iter()
        .enumerate()
        .map(|(rank, host)| network.on(host, &job, &resolving(["127.0.1.1", "192.0.2.1"][host])).start(rank));
    all_say(&ranks.collect::<Vec<_>>(), &["ok"]);
}

#[test]
#[ignore = "needs root"]
fn local_jobs_need_no_host_name_no_dev_shm_and_no_network() {
    as_rank(|_| {
        let mut comm = Communicator::from_env()?;
        assert!(!links(&comm).contains('t'));
        check_sum(&mut comm, 1 << 20)
    });
    let network = Network::new(1, |_| Vec::new());
    network.shell(0, "ip link set lo down");
    for (size, script) in [
        (1, "echo >/proc/sys/kernel/hostname"),
        (2, "printf 'h\\303\\266st\\377' >/proc/sys/kernel/hostname"),
        (8, "mount -t tmpfs -o size=4k none /dev/shm"),
        (8, "mount -t tmpfs -o size=4k none /dev/shm; head -c 4096 /dev/zero >/dev/shm/full"),
        (8, "mount -t tmpfs none /dev"),
    ] {
        all_say(&network.on(0, &Job::new(size).with("IGNIS_TRANSPORT", "auto"), script).start_all(), &["ok"]);
    }
}

#[test]
#[ignore = "needs root"]
fn a_bridge_address_that_every_host_has_is_passed_over() {
    as_rank(|rank| {
        let mut comm = match std::env::var("BY_ID") {
            Ok(_) if rank == 0 => Communicator::join(&UniqueId::new().inspect(|id| say(id))?, 0, 2)?,
            Ok(_) => Communicator::join(&listen().parse()?, 1, 2)?,
            Err(_) => Communicator::from_env()?,
        };
        assert!(std::env::var("IGNIS_INTERFACE").is_err() || listening() == [format!("0{}0200C0", rank + 1)]);
        check_sum(&mut comm, 1000)
    });
    let network = Network::ipv4(2);
    (0..2).for_each(|host| network.shell(host, "ip link add apps0 index 9 type bridge && ip address add 198.51.100.1/24 dev apps0 && ip link set apps0 up"));
    all_say(&spread(&network, &job(2), &[0, 1]), &["ok"]);
    all_say(&spread(&network, &job(2).with("IGNIS_INTERFACE", "eth0"), &[0, 1]), &["ok"]);
    all_say(
        &spread(&network, &job(2).with("IGNIS_INTERFACE", "apps0"), &[0, 1]),
        &["Connection", "tried 198.51.100.1:", "IGNIS_INTERFACE"],
    );
    all_say(
        &spread(&network, &job(2).with("IGNIS_INTERFACE", "lo"), &[0, 1]),
        &["InvalidSetting", "loopback"],
    );
    let mut ranks = spread(&network, &job(2).with("BY_ID", 1), &[0, 1]);
    let id = ranks[0].line();
    ranks[1].tell(id);
    all_say(&ranks, &["ok"]);
}

#[test]
#[ignore = "needs root"]
fn pairs_connect_whenever_they_share_an_address_family() {
    join_and_sum();
    let (four, six) = (
        |host: usize| format!("192.0.2.{}/24", host + 1),
        |host: usize| format!("2001:db8::{}/64", host + 1),
    );
    // Hosts 0 and 1 have both, host 2 has IPv4 only, and host 3 has IPv6 only.
    let network = Network::new(4, |host| {
        [(host != 3).then(|| four(host)), (host != 2).then(|| six(host))].into_iter().flatten().collect()
    });
    all_say(&spread(&network, &job(2).with("MASTER_ADDR", "[2001:db8::4]"), &[3, 1]), &["ok"]);
    all_say(&spread(&network, &job(3).with("MASTER_ADDR", "2001:db8::1"), &[0, 1, 3]), &["ok"]);
    // A route may yet appear, so the ranks that have none try until the peer timeout.
    let named = job(3).with("MASTER_ADDR", "alpha").with("IGNIS_PEER_TIMEOUT", 5);
    let by_name = |hosts: &[usize], masters: &[&str]| {
        let start = |(rank, (&host, master))| {
            let script = format!(
                "mount -t tmpfs none /mnt; echo {master} alpha >/mnt/hosts; mount --bind /mnt/hosts /etc/hosts"
            );
            network.on(host, &named, &script).start(rank)
        };
        hosts.iter().zip(masters).enumerate().map(start).collect::<Vec<_>>()
    };
    all_say(&by_name(&[0, 1, 2], &["192.0.2.1", "2001:db8::1", "192.0.2.1"]), &["ok"]);
    all_say(
        &by_name(&[0, 3, 2], &["192.0.2.1", "2001:db8::1", "192.0.2.1"]),
        &["Connection", "cannot reach", "address of that family"],
    );
}

#[test]
#[ignore = "needs root"]
fn a_job_beyond_loopback_with_no_secret_warns_once() {
    as_rank(|_| (0..2).try_for_each(|_| check_sum(&mut Communicator::from_env()?, 1)));
    let network = Network::ipv4(2);
    let ranks = spread(&network, &job(2).with("IGNIS_TOKEN", ""), &[0, 1]);
    all_say(&ranks, &["ok"]);
    assert_eq!((ranks[0].log() + &ranks[1].log()).matches("no secret").count(), 1);
}

#[test]
#[ignore = "needs root"]
fn after_a_partition_only_the_majority_goes_on_unless_told_to() {
    as_rank(|_| {
        let mut comm = Communicator::from_env()?;
        check_sum(&mut comm, 1)?;
        say("running");
        while check_sum(&mut comm, 1000).is_ok() {}
        let mut shrunk = comm.shrink().or_else(|error| {
            say(format!("{error:?}"));
            comm.shrink_with(ignis::ShrinkOptions::default().allow_minority(true))
        })?;
        say(format!("{} left", shrunk.communicator.size()));
        check_sum(&mut shrunk.communicator, 1000)
    });
    let network = Network::ipv4(3);
    let ranks = spread(&network, &job(5).with("IGNIS_PEER_TIMEOUT", 2), &[0, 0, 1, 2, 2]);
    all_say(&ranks, &["running"]);
    network.cut_off(&[0]);
    all_say(&ranks[..2], &["NoMajority", "only 2 of the 5"]);
    all_say(&ranks[..2], &["2 left"]);
    all_say(&ranks[2..], &["3 left"]);
    all_say(&ranks, &["ok"]);
}

/// Limits what a host sends to 2 Mbit/s, which is 250 kB/s.
fn slow_down(network: &Network, host: usize) {
    network.shell(host, "tc qdisc add dev eth0 root tbf rate 2mbit burst 16k latency 30ms");
}

/// Runs each case at the same time, on a network of its own, since they mostly wait.
pub fn side_by_side<T: Sync>(cases: &[T], run: impl Fn(&T) + Sync) {
    std::thread::scope(|scope| {
        for case in cases {
            // A job finds its test by the name of the thread that starts it.
            let thread = std::thread::Builder::new().name(std::thread::current().name().unwrap().into());
            thread.spawn_scoped(scope, || run(case)).unwrap();
        }
    });
}

#[test]
#[ignore = "needs root"]
fn close_waits_for_a_slow_link_and_reports_a_blocked_one() {
    as_rank(|rank| {
        let mut comm = Communicator::from_env()?;
        greet(&mut comm)?;
        say("ready");
        listen();
        match (&*std::env::var("LINK").unwrap(), rank) {
            ("slow", 0) => (0..3).try_for_each(|_| send_all(&mut comm))?,
            ("slow", _) => (0..3).try_for_each(|_| receive_all(&mut comm))?,
            (_, 0) => comm.send(&[0u8; 5000], 1, 0).inspect(|()| comm.set_timeout(Duration::from_secs(2)))?,
            (_, _) => comm.receive(&mut [0u8; 5000], 0, 0).map(drop)?,
        }
        comm.close()
    });
    side_by_side(
        &[("slow", "tcp"), ("slow", "rdma"), ("blocked", "tcp"), ("blocked", "rdma")],
        |&(link, transport)| {
            let network = Network::ipv4(2);
            let mut ranks =
                spread(&network, &job(2).with("IGNIS_TRANSPORT", transport).with("LINK", link), &[0, 1]);
            all_say(&ranks, &["ready"]);
            match link {
                "slow" => slow_down(&network, 0),
                _ => network.filter(1, "meta length > 1000 drop"),
            }
            ranks.iter_mut().for_each(|rank| rank.tell("go"));
            all_say(&ranks, if link == "slow" { &["ok"] } else { &["Timeout", "cannot deliver", "[1]"] });
        },
    );
}

/// In each case, rank 0 keeps a slow link to rank 1 busy for twice the timeout.
#[test]
#[ignore = "needs root"]
fn calls_that_wait_behind_moving_data_do_not_time_out() {
    const BYTES: usize = 1_000_000;
    as_rank(|rank| {
        let mut comm = Communicator::from_env()?;
        let mut other = comm.split(0, 0)?.unwrap();
        for comm in [&mut comm, &mut other] {
            comm.barrier()?;
            if rank < 2 {
                comm.group().send(&[0u8], 1 - rank, 0).receive(&mut [0u8], 1 - rank, 0).run()?;
            }
        }
        say("ready");
        listen();
        comm.set_timeout(Duration::from_secs(2));
        // All the messages are posted before any is waited for.
        let transfer = |comm: &Communicator, count: usize, bytes: usize| {
            let mut buffers = vec![vec![0u8; bytes]; count];
            let group = buffers.iter_mut().zip(0..).fold(comm.group(), |group, (buffer, tag)| match rank {
                0 => group.send(&buffer[..], 1, tag),
                _ => group.receive(&mut buffer[..], 0, tag),
            });
            group.run().map(drop)
        };
        match (&*std::env::var("CASE").unwrap(), rank) {
            (_, 2) => {}
            ("queued", _) => transfer(&comm, 10, BYTES / 10)?,
            ("large", _) => transfer(&comm, 1, BYTES)?,
            (case, _) => {
                if rank == 0 {
                    transfer(&other, 40, BYTES / 40)?;
                }
                if case == "message behind another communicator" {
                    transfer(&comm, 1, 40_000)?;
                }
            }
        }
        comm.barrier().and_then(|()| comm.close())
    });
    let cases =
        ["queued", "large", "message behind another communicator", "barrier behind another communicator"];
    side_by_side(&cases, |case| {
        let network = Network::ipv4(3);
        // With this, a send of all the bytes ends at once, and they wait in the kernel.
        network.shell(0, "echo 4096 4000000 4000000 >/proc/sys/net/ipv4/tcp_wmem");
        let mut ranks = spread(&network, &job(3).with("CASE", case), &[0, 1, 2]);
        all_say(&ranks, &["ready"]);
        slow_down(&network, 0);
        ranks.iter_mut().for_each(|rank| rank.tell("go"));
        ranks.iter().for_each(|rank| assert_eq!(rank.line(), "ok", "{case}"));
    });
}
