//! What communicators cost a process, counted through Linux's /proc.

use std::time::{Duration, Instant};

use ignis::{Communicator, Op, Result};

use crate::job::{Job, TIME_LIMIT, all_say, as_rank, check_sum, transports};

fn count(folder: &str) -> usize {
    std::fs::read_dir(format!("/proc/self/{folder}")).unwrap().count()
}

/// The number after `field` in a file of /proc.
fn read(path: impl AsRef<std::path::Path>, field: &str) -> usize {
    let text = std::fs::read_to_string(path).unwrap();
    text.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().next()?.parse().ok()).unwrap()
}

fn memory_kib() -> usize {
    ["Pss_Shmem:", "Pss_Anon:"].map(|field| read("/proc/self/smaps_rollup", field)).iter().sum()
}

fn shared_mappings() -> usize {
    std::fs::read_to_string("/proc/self/maps").unwrap().matches("memfd:ignis").count()
}

fn make_small_calls(comm: &mut Communicator) -> Result<()> {
    comm.barrier()?;
    (0..20).try_for_each(|_| check_sum(comm, 100))?;
    comm.start_all_reduce(vec![1u8; 8], Op::Sum)?.wait()?;
    let (rank, size) = (comm.rank(), comm.size());
    comm.group()
        .send(&[1u8; 64], (rank + 1) % size, 0)
        .receive(&mut [0u8; 64], (rank + size - 1) % size, 0)
        .run()
        .map(drop)
}

#[test]
fn a_subgroup_costs_little_memory_and_no_descriptor_or_thread_and_gives_it_back() {
    const SUBGROUPS: usize = 40;
    as_rank(|_| {
        let mut comm = Communicator::from_env()?;
        make_small_calls(&mut comm)?;
        // A call that cannot end at once starts the progress thread.
        let receive = comm.start_receive(vec![0u8], (comm.rank() + 1) % 4, 1).unwrap();
        comm.barrier()?;
        comm.send(&[1u8], (comm.rank() + 3) % 4, 1)?;
        receive.wait()?;
        comm.barrier()?;
        let (memory, descriptors, threads, mappings) =
            (memory_kib(), count("fd"), count("task"), shared_mappings());
        let mut subgroups = Vec::new();
        for number in 0..SUBGROUPS {
            // A communicator that joins by itself shares just as much.
            let mut subgroup =
                if number % 8 == 0 { Communicator::from_env()? } else { comm.split(0, 0)?.unwrap() };
            make_small_calls(&mut subgroup)?;
            subgroups.push(subgroup);
        }
        let receives: Vec<_> =
            subgroups.iter().map(|it| it.start_receive(vec![0u8], (it.rank() + 1) % 4, 1).unwrap()).collect();
        comm.barrier()?;
        let each = memory_kib().saturating_sub(memory) / SUBGROUPS;
        assert!(each <= 256, "{each} KiB for each subgroup");
        // Two doorbells are made when threads first sleep, and each peer is given them.
        assert!(count("fd") <= descriptors + 2 * 4 + 4, "{} descriptors more", count("fd") - descriptors);
        assert!(count("task") <= threads, "{} threads more", count("task") - threads);
        comm.barrier()?;

        subgroups.iter().try_for_each(|it| it.send(&[1u8], (it.rank() + 3) % 4, 1))?;
        receives.into_iter().try_for_each(|receive| receive.wait().map(drop))?;
        subgroups.into_iter().try_for_each(Communicator::close)?;
        assert_eq!(shared_mappings(), mappings);
        comm.barrier()
    });
    for transport in transports() {
        all_say(&Job::new(4).with("IGNIS_TRANSPORT", transport).start_all(), &["ok"]);
    }
}

#[test]
fn idle_communicators_do_not_wake_the_process() {
    as_rank(|_| {
        let mut comm = Communicator::builder().peer_timeout(Duration::from_secs(60)).from_env()?;
        let mut subgroups = Vec::new();
        for _ in 0..300 {
            subgroups.push(comm.split(0, 0)?.unwrap());
            subgroups.last_mut().unwrap().barrier()?;
        }
        let wake_ups = || {
            let threads = std::fs::read_dir("/proc/self/task").unwrap();
            threads
                .map(|thread| read(thread.unwrap().path().join("status"), "voluntary_ctxt_switches:"))
                .sum::<usize>()
        };
        let (before, descriptors) = (wake_ups(), count("fd"));
        // One heartbeat falls in this time.
        std::thread::sleep(Duration::from_secs(13));
        assert!(
            wake_ups() - before < 20 && descriptors < 30,
            "{} wake-ups, {descriptors} descriptors",
            wake_ups() - before
        );
        comm.barrier()
    });
    all_say(&Job::new(2).with("IGNIS_TRANSPORT", "tcp").start_all(), &["ok"]);
}

#[test]
fn a_closed_communicator_holds_nothing_although_its_handles_live_on() {
    as_rank(|_| {
        let (before, mut comm) = ((count("fd"), count("task"), 0), Communicator::from_env()?);
        make_small_calls(&mut comm).and(check_sum(&mut comm, 1 << 20))?;
        let _finished = comm.start_barrier()?;
        comm.close()?;
        let begun = Instant::now();
        while (count("fd"), count("task"), shared_mappings()) != before {
            assert!(begun.elapsed() < TIME_LIMIT / 2, "something is still held");
            std::thread::sleep(Duration::from_millis(10));
        }
        Ok(())
    });
    for transport in transports() {
        all_say(&Job::new(3).with("IGNIS_TRANSPORT", transport).start_all(), &["ok"]);
    }
}
