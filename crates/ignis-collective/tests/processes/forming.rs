//! Ranks that are lost while a communicator forms. No timeout may be what ends a wait here.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use ignis::{Communicator, UniqueId};

use crate::job::{Job, Rank, TIME_LIMIT, all_say, as_rank, check_sum, listen, say};
use crate::joining::{over_tcp, own_address};
#[cfg(windows)]
use crate::windows::kill_but_keep_sockets as kill;

fn job(size: usize) -> Job {
    Job::new(size).with("IGNIS_TIMEOUT", "none")
}

/// Waits until the rendezvous has told this process that it waits for just the ranks that `are_awaited` accepts.
pub fn await_arrival(are_awaited: impl Fn(&[usize]) -> bool) {
    let begun = Instant::now();
    loop {
        // The inquiry fails only for a lack of descriptors, and the next may not.
        let found = ignis::raw::inquire(&[std::process::id()], false, TIME_LIMIT).unwrap_or_default();
        let mut ranks = found.communicators.iter().flat_map(|it| it.ranks.iter().flatten());
        if ranks.any(|rank| rank.joining.is_some() && are_awaited(&rank.waits_for)) {
            return;
        }
        assert!(begun.elapsed() < TIME_LIMIT, "the rank never came to wait for them");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// Says "waiting" once the rendezvous lacks only these ranks.
pub fn report_wait_for(ranks: &'static [usize]) {
    std::thread::spawn(move || {
        await_arrival(|awaited| awaited == ranks);
        say("waiting");
    });
}

fn join_without_rank_3() {
    as_rank(|_| {
        report_wait_for(&[3]);
        Communicator::from_env().map(drop)
    });
}

/// Checks that the others name the victim, which is `strike`'s to kill or stop, with its process.
fn strike<T>(mut ranks: Vec<Rank>, victim: usize, strike: impl FnOnce(&mut Rank) -> T, words: &str) {
    all_say(&ranks, &["waiting"]);
    let mut struck = ranks.remove(victim);
    let _kept = strike(&mut struck);
    let process = format!("[rank {victim}: process {} ", struck.child.id());
    all_say(&ranks, &["RankLost", words, &process, &format!("[{victim}]")]);
}

/// On Windows the result keeps the rank's sockets open.
#[cfg(unix)]
fn kill(rank: &mut Rank) -> impl Sized + use<> {
    rank.child.kill().unwrap();
}

#[test]
fn a_death_ends_the_wait_for_a_late_rank() {
    join_without_rank_3();
    for victim in [0, 2] {
        let over_tcp = over_tcp(4, &own_address()).with("IGNIS_TIMEOUT", "none");
        for job in [job(4), over_tcp.with("IGNIS_PEER_TIMEOUT", 1000)] {
            strike((0..3).map(|rank| job.start(rank)).collect(), victim, kill, "died");
        }
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_stop_ends_the_wait_for_a_late_rank() {
    join_without_rank_3();
    for victim in [0, 2] {
        let job = job(4).with("IGNIS_PEER_TIMEOUT", 3);
        let stop = |rank: &mut Rank| crate::linux::signal(rank, libc::SIGSTOP);
        strike((0..3).map(|rank| job.start(rank)).collect(), victim, stop, "IGNIS_PEER_TIMEOUT");
    }
}

#[cfg(target_os = "linux")]
#[test]
fn the_first_rank_does_not_wait_to_tell_a_stopped_one_that_the_join_has_failed() {
    join_without_rank_3();
    let job = over_tcp(4, &own_address()).with("IGNIS_TIMEOUT", "none").with("IGNIS_PEER_TIMEOUT", 1000);
    let mut ranks: Vec<Rank> = (0..3).map(|rank| job.start(rank)).collect();
    all_say(&ranks, &["waiting"]);
    crate::linux::signal(&ranks[1], libc::SIGSTOP);
    ranks.push(job.with("IGNIS_REPRODUCIBLE", 1).start(3));
    ranks[0].says(&["Mismatch", "IGNIS_REPRODUCIBLE"]);
    crate::linux::signal(&ranks[1], libc::SIGCONT);
    ranks[1].says(&["Mismatch", "IGNIS_REPRODUCIBLE"]);
}

/// Kills this process when it first connects to an IPv4 address.
#[cfg(target_os = "linux")]
fn die_at_first_dial() {
    use seccompiler::{SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompRule};

    let size = size_of::<libc::sockaddr_in>() as u64;
    let is_ipv4 = SeccompCondition::new(2, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, size).unwrap();
    // SAFETY: it takes no pointer. It keeps the death from leaving a core file.
    unsafe { libc::prctl(libc::PR_SET_DUMPABLE, 0) };
    crate::seccomp::apply(
        libc::SYS_connect,
        vec![SeccompRule::new(vec![is_ipv4]).unwrap()],
        SeccompAction::KillProcess,
    );
}

/// The rendezvous is on a local socket, so rank 0 first dials over TCP once the roster is complete.
#[cfg(target_os = "linux")]
#[test]
fn a_first_rank_that_dies_before_the_others_reach_it_is_lost_and_no_firewall_is_blamed() {
    as_rank(|rank| {
        if rank == 0 {
            die_at_first_dial();
        }
        let mut joined = Communicator::from_env();
        let failed = joined.as_mut().map_err(|error| error.clone()).and_then(|comm| check_sum(comm, 1));
        say(format!("{:?}", failed.unwrap_err()));
        // A rank that left now would be lost too, to one that has yet to hear the news.
        listen();
        Ok(())
    });
    for _ in 0..5 {
        let ranks = job(3).with("IGNIS_TRANSPORT", "tcp").with("IGNIS_INTERFACE", "127.0.0.1").start_all();
        for line in ranks[1..].iter().map(Rank::line) {
            assert!(line.starts_with("RankLost: rank 0") && !line.contains("firewall"), "{line}");
        }
    }
}

#[test]
fn a_rank_whose_joining_thread_is_busy_is_not_lost() {
    let builder =
        Communicator::builder().interface("127.0.0.1").timeout(None).peer_timeout(Duration::from_secs(2));
    let (id, (was_busy, late)) = (builder.unique_id().unwrap(), std::sync::mpsc::sync_channel(0));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            // Python's check for Ctrl-C waits like this while another thread holds the GIL.
            let (begun, once) = (Instant::now(), std::sync::Once::new());
            let check = || {
                if begun.elapsed() > Duration::from_millis(500) {
                    once.call_once(|| {
                        (std::thread::sleep(Duration::from_secs(3)), was_busy.send(())).1.unwrap()
                    });
                }
                false
            };
            builder.dynamic().join(Some((&id, 0, 2)), Some(&check)).unwrap();
        });
        late.recv().unwrap();
        builder.join(&id, 1, 2).unwrap();
    });
}

#[test]
fn a_newcomer_hears_of_a_rank_that_died_before_it_could_call_grow() {
    as_rank(|rank| {
        if rank == 3 {
            let id: UniqueId = listen().parse()?;
            report_wait_for(&[0, 1, 2]);
            return Communicator::join(&id, 3, 4).map(drop);
        }
        let mut comm = Communicator::from_env()?;
        let id = (rank == 0).then(UniqueId::new).transpose()?;
        id.iter().for_each(say);
        say("waiting");
        if rank == 2 {
            listen();
        }
        comm.grow(id.as_ref(), 4).map(drop)
    });
    let job = job(3).with("IGNIS_INTERFACE", "127.0.0.1");
    let mut ranks: Vec<_> = (0..4).map(|rank| job.start(rank)).collect();
    let id = ranks[0].line();
    ranks[3].tell(id);
    strike(ranks, 2, kill, "rank 2 died");
}

#[test]
fn a_failed_grow_of_a_group_gives_the_global_ranks_of_its_members_and_none_for_a_newcomer() {
    as_rank(|rank| {
        // Rank 3 is the first newcomer, and the second never comes.
        let error = if rank == 3 {
            let id: UniqueId = listen().parse()?;
            report_wait_for(&[4]);
            Communicator::join(&id, 3, 5).unwrap_err()
        } else {
            let mut whole = Communicator::from_env()?;
            let mut reversed = whole.split(7, -(rank as i64))?.unwrap();
            let id = (rank == 0).then(UniqueId::new).transpose()?;
            id.iter().for_each(say);
            report_wait_for(&[4]);
            reversed.grow(id.as_ref(), 5).unwrap_err()
        };
        say(format!("{error:?} {:?} {:?}", error.ranks(), error.global_ranks()));
        listen();
        Ok(())
    });
    for (victim, words) in [
        (2, ["rank 0 (global rank 2) died", "[global rank 2: process", "[0] [2]"]),
        (3, ["rank 3 (not in the group) died", "[rank 3: process", "[3] [3]"]),
    ] {
        let job = job(3).with("IGNIS_INTERFACE", "127.0.0.1");
        let mut ranks: Vec<_> = (0..4).map(|rank| job.start(rank)).collect();
        let id = ranks[0].line();
        ranks[3].tell(id);
        all_say(&ranks, &["waiting"]);
        let _kept = kill(&mut ranks[victim]);
        all_say(&ranks[..2], &[&["RankLost", "in group \"color 7\""], &words[..]].concat());
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_rank_that_cannot_reach_the_rendezvous_of_a_grow_fails_it_for_all_and_leaves_the_communicator_usable() {
    as_rank(|rank| {
        let mut comm = Communicator::from_env()?;
        check_sum(&mut comm, 10)?;
        // This opens the links that the grow's exchange uses.
        comm.split(None, 0)?;
        let id = (rank == 0).then(UniqueId::new).transpose()?;
        if rank == 2 {
            crate::seccomp::forbid(libc::SYS_connect, libc::ENETUNREACH);
        }
        say(format!("{:?}", comm.grow(id.as_ref(), 4).unwrap_err()));
        check_sum(&mut comm, 10)
    });
    let ranks = job(3).with("IGNIS_INTERFACE", "127.0.0.1").start_all();
    all_say(&ranks, &["Connection", "rank 2 cannot reach the rendezvous"]);
    all_say(&ranks, &["ok"]);
}

#[test]
fn a_rank_that_joins_again_at_once_is_not_given_the_old_failure() {
    as_rank(|rank| {
        // Rank 2 misses the first attempt, so rank 0 keeps that one open for it.
        if rank < 2 {
            let builder = Communicator::builder();
            let failed = if rank == 1 { builder.interface("no-such-interface") } else { builder }.from_env();
            say(format!("{:?}", failed.unwrap_err()));
        }
        check_sum(&mut Communicator::from_env()?, 3)
    });
    let job = job(3);
    let mut ranks = vec![job.start(0), job.start(1)];
    all_say(&ranks, &["InvalidSetting", "IGNIS_INTERFACE"]);
    ranks.push(job.start(2));
    all_say(&ranks, &["ok"]);
}

#[test]
fn an_interrupted_shrink_or_subgroup_is_not_blamed_on_a_slow_rank() {
    let ranks = Communicator::local(3).unwrap();
    let make = |rank: usize, shrinks: bool, stop: ignis::dynamic::Interrupted| match ranks[rank].dynamic() {
        comm if shrinks => comm.shrink(&Default::default(), stop).map(drop),
        comm => comm.subgroup(&[0, 1, 2], "all", TIME_LIMIT, stop).map(drop),
    };
    for shrinks in [false, true] {
        std::thread::scope(|scope| {
            let leader = scope.spawn(|| make(0, shrinks, None).unwrap_err());
            // Rank 1 is interrupted once the leader waits too. Rank 2 never calls.
            let leader_waits = || {
                let found = ignis::raw::inquire(&[std::process::id()], false, TIME_LIMIT).unwrap();
                let waits = |rank: &Option<ignis::raw::RankStatus>| {
                    rank.as_ref().is_some_and(|it| it.shrinking || it.forming.is_some())
                };
                found.communicators.iter().any(|it| waits(&it.ranks[0]))
            };
            make(1, shrinks, Some(&leader_waits)).unwrap_err();
            let error = leader.join().unwrap();
            assert_eq!((error.kind(), error.ranks()), (ignis::ErrorKind::Aborted, &[1][..]), "{error}");
        });
    }
}

#[test]
fn a_split_does_not_match_a_grow() {
    let id = Communicator::builder().interface("127.0.0.1").unique_id().unwrap();
    let [mut first, mut second] = Communicator::local(2).unwrap().try_into().unwrap();
    let errors = std::thread::scope(|scope| {
        let split = scope.spawn(|| second.split(0, 0).unwrap_err());
        [first.grow(Some(&id), 3).unwrap_err(), split.join().unwrap()]
    });
    for error in errors.map(|error| format!("{error:?}")) {
        assert!(
            error.starts_with("Mismatch") && error.contains("rank 0 made grow, but rank 1 made split"),
            "{error}"
        );
    }
}

#[test]
fn an_interrupted_first_rank_tells_the_others_and_may_exit_or_join_again_at_once() {
    as_rank(|rank| {
        let is_interrupted = AtomicBool::new(false);
        // Rank 2 misses the first attempt, so that nothing but the interruption ends it.
        if rank < 2 {
            let failed = std::thread::scope(|scope| {
                if rank == 0 {
                    scope.spawn(|| {
                        (await_arrival(|awaited| awaited == [2]), is_interrupted.store(true, SeqCst))
                    });
                }
                Communicator::builder().dynamic().join(None, Some(&|| is_interrupted.load(SeqCst))).map(drop)
            });
            say(format!("{:?}", failed.unwrap_err()));
        }
        match std::env::var_os("AGAIN") {
            Some(_) => check_sum(&mut Communicator::from_env()?, 3),
            None => Ok(()),
        }
    });
    for (job, again) in [(job(3), false), (job(3).with("AGAIN", 1), true)] {
        let mut ranks = vec![job.start(0), job.start(1)];
        all_say(&ranks, &["Aborted", "rank 0 was interrupted"]);
        ranks.extend(again.then(|| job.start(2)));
        all_say(&ranks, &["ok"]);
    }
}

#[test]
fn a_death_during_splits_is_blamed_on_the_dead_rank_by_its_global_number() {
    as_rank(|rank| {
        let mut comm = Communicator::from_env()?;
        say("ready");
        let error = loop {
            let reversed = comm.split(0, -(rank as i64)).map(Option::unwrap);
            if let Err(error) = reversed.and_then(|mut part| check_sum(&mut part, 1).and(part.close())) {
                break error;
            }
        };
        say(format!("{:?} {:?} {error}", error.kind(), error.global_ranks()));
        // A rank that left now would be lost too, to one that has yet to hear the news.
        listen();
        Ok(())
    });
    for round in 0..6 {
        let mut ranks = job(4).start_all();
        all_say(&ranks, &["ready"]);
        std::thread::sleep(Duration::from_micros(fastrand::u64(..20_000)));
        let victim = ranks.remove(round % 4);
        let process = format!("rank {}: process {} ", round % 4, victim.child.id());
        drop(victim);
        for line in ranks.iter().map(Rank::line) {
            let is_right = line.starts_with(&format!("RankLost [{}]", round % 4)) && line.contains(&process);
            assert!(is_right && !line.contains("IGNIS_INTERFACE"), "{line}");
        }
    }
}

#[test]
fn errors_in_a_group_of_a_group_give_the_jobs_numbers() {
    as_rank(|rank| {
        let mut comm = Communicator::from_env()?;
        let outer = comm.split((rank > 0).then_some(5), -(rank as i64))?;
        let inner =
            outer.map(|mut outer| outer.split((rank < 3).then_some(7), rank as i64)).transpose()?.flatten();
        say("ready");
        if let Some(mut inner) = inner.filter(|_| rank == 1) {
            let error = check_sum(&mut inner, 1).unwrap_err();
            say(format!("{:?} {:?} {error}", error.ranks(), error.global_ranks()));
        }
        listen();
        Ok(())
    });
    let mut ranks = job(4).start_all();
    all_say(&ranks, &["ready"]);
    let place =
        format!("global rank 2: process {} on {}", ranks[2].child.id(), ignis_os::process::host_name());
    ranks.remove(2);
    ranks[1].says(&["[1] [2] in group \"color 7\"", "rank 1 (global rank 2) ", &place]);
}

#[cfg(target_os = "linux")]
mod hosts {
    use super::*;
    use crate::linux::signal;
    use crate::namespaces::Network;

    fn across(size: usize) -> Job {
        job(size).with("MASTER_ADDR", "192.0.2.1").with("IGNIS_TOKEN", "secret")
    }

    #[test]
    #[ignore = "needs root"]
    fn a_host_that_vanishes_ends_the_wait_for_a_late_rank() {
        join_without_rank_3();
        for victim in [0, 2] {
            let (network, job) = (Network::ipv4(3), across(4).with("IGNIS_PEER_TIMEOUT", 3));
            let ranks = (0..3).map(|rank| network.on(rank, &job, "").start(rank)).collect();
            strike(ranks, victim, |_| network.cut_off(&[victim]), "is lost");
        }
    }

    /// The peer timeout must be left at its default of 30 s, since setting it turns this behaviour off.
    #[test]
    #[ignore = "needs root"]
    fn a_frameworks_group_waits_for_a_stopped_rank_but_not_for_a_vanished_host() {
        as_rank(|_| {
            let joined = Communicator::builder().dynamic().for_group(None, &[]).join(None, None)?;
            say("ready");
            listen();
            // Splitting opens the links, so the dials wait for the stopped rank too.
            joined.split(Some(0), 0, None).map(drop)
        });
        let (network, job) = (Network::ipv4(3), across(2).with("IGNIS_PEER_TIMEOUT", ""));
        let start = |port: u16, host: usize| {
            let job = job.with("MASTER_PORT", port);
            [network.on(0, &job, "").start(0), network.on(host, &job, "").start(1)]
        };
        let mut jobs = [start(29_001, 0), start(29_002, 1), start(29_003, 2)];
        for ranks in &mut jobs {
            all_say(ranks, &["ready"]);
            signal(&ranks[1], libc::SIGSTOP);
            ranks.iter_mut().for_each(|rank| rank.tell("go"));
        }
        network.cut_off(&[2]);
        jobs[2][0].says(&["RankLost", "[1]"]);
        std::thread::sleep(Duration::from_secs(2));
        for ranks in &jobs[..2] {
            signal(&ranks[1], libc::SIGCONT);
            all_say(ranks, &["ok"]);
        }
    }
}
