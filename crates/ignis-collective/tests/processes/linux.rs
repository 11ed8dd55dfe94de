//! Faults that take Linux to stage: stopped processes, forks, and forbidden system calls.

use std::collections::HashSet;
use std::time::Duration;

use ignis::{Communicator, ErrorKind, Op};

use crate::job::{Job, Rank, all_say, as_rank, check_sum, links, listen, say, transports};
use crate::seccomp::forbid;

pub fn signal(rank: &Rank, signal: i32) {
    // SAFETY: the process is our own child, and has not been waited for.
    assert_eq!(unsafe { libc::kill(rank.child.id() as i32, signal) }, 0);
}

/// The inode of each of this process's sockets.
fn sockets() -> HashSet<String> {
    let targets = std::fs::read_dir("/proc/self/fd")
        .unwrap()
        .filter_map(|entry| std::fs::read_link(entry.ok()?.path()).ok());
    targets
        .filter_map(|target| {
            Some(target.to_str()?.strip_prefix("socket:[")?.trim_end_matches(']').to_owned())
        })
        .collect()
}

/// The addresses that this process listens on, in the kernel's hexadecimal.
pub fn listening() -> Vec<String> {
    let (own, table) = (
        sockets(),
        ["tcp", "tcp6"]
            .map(|name| std::fs::read_to_string(format!("/proc/net/{name}")).unwrap_or_default())
            .concat(),
    );
    let rows = table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    let found: HashSet<_> = rows
        .filter(|row| row[3] == "0A" && own.contains(row[9]))
        .map(|row| row[1].split(':').next().unwrap().to_owned())
        .collect();
    found.into_iter().collect()
}

pub fn status_kib(field: &str) -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    status
        .lines()
        .find_map(|line| line.strip_prefix(field)?.trim().strip_suffix(" kB")?.parse().ok())
        .unwrap()
}

#[test]
fn a_local_job_listens_on_no_more_than_it_needs() {
    as_rank(|_| {
        let before = sockets();
        let mut comm = Communicator::from_env()?;
        check_sum(&mut comm, 1)?;
        say(format!("{:?} {}", listening(), sockets() == before));
        comm.barrier()
    });
    Job::new(1).start(0).says(&["[] true"]);
    let job = Job::new(2).with("IGNIS_TRANSPORT", "tcp");
    all_say(&job.with("IGNIS_TRANSPORT", "auto").start_all(), &["[] false"]);
    all_say(&job.start_all(), &[r#"["0100007F"]"#]);
    all_say(&job.with("IGNIS_INTERFACE", "127.0.0.9").start_all(), &[r#"["0900007F"]"#]);
}

#[test]
fn a_rank_with_no_shared_memory_uses_tcp_and_says_why() {
    as_rank(|rank| {
        if rank == 1 || rank == 5 {
            let (call, when_full) = match rank {
                _ if ignis_os::IS_PORTABLE => (libc::SYS_ftruncate, libc::ENOMEM),
                1 => (libc::SYS_memfd_create, libc::ENOSPC),
                _ => (libc::SYS_fallocate, libc::ENOSPC),
            };
            forbid(call, if std::env::var_os("IS_FULL").is_some() { when_full } else { libc::EPERM });
        }
        let mut comm = Communicator::from_env()?;
        say(links(&comm));
        check_sum(&mut comm, 3).and(check_sum(&mut comm, 200_000))
    });
    let job = Job::new(8).with("IGNIS_LOG", "warn");
    let ranks = job.with("IS_FULL", 1).with("IGNIS_TRANSPORT", "auto").start_all();
    assert_eq!(ranks.iter().map(Rank::line).collect::<Vec<_>>()[..3], [".tssstss", "t.tttttt", "st.sstss"]);
    all_say(&ranks, &["ok"]);
    assert!(ranks[5].log().contains("cannot share memory: Cannot allocate memory"));
    all_say(
        &job.with("IGNIS_TRANSPORT", "shm").start_all(),
        &["InvalidSetting", "IGNIS_TRANSPORT", "rank 1: Operation not permitted", "[1, 5]"],
    );
    all_say(
        &job.with("IS_FULL", 1).with("IGNIS_TRANSPORT", "shm").start_all(),
        &["System", "share memory", "use less"],
    );
}

#[test]
fn a_rank_with_no_descriptor_for_its_peers_memory_names_the_limit() {
    as_rank(|rank| {
        if rank == 0 {
            forbid(libc::SYS_recvmsg, libc::EMFILE);
        }
        Communicator::from_env().map(drop)
    });
    all_say(&Job::new(3).with("IGNIS_TRANSPORT", "shm").start_all(), &["System", "ulimit -n"]);
}

#[test]
fn ranks_of_one_host_that_cannot_map_each_other_are_kept_apart() {
    as_rank(|rank| {
        if rank == 2 {
            forbid(libc::SYS_sendmsg, libc::EPERM);
        }
        let comm = Communicator::from_env()?;
        say(links(&comm));
        Ok(())
    });
    let ranks = Job::new(3).with("IGNIS_TRANSPORT", "auto").start_all();
    assert_eq!([0, 1, 2].map(|rank| ranks[rank].line()), [".st", "s.t", "tt."]);
}

#[test]
fn a_rank_that_may_not_read_its_peers_memory_asks_once_and_then_copies() {
    as_rank(|rank| {
        if rank == 1 {
            forbid(libc::SYS_process_vm_readv, libc::EPERM);
        }
        let comm = Communicator::from_env()?;
        for (round, count) in [1 << 20, 64 << 20, 1 << 20].into_iter().enumerate() {
            let (message, mut buffer) = (|| vec![round as u8 + 1; count], Vec::new());
            if rank == 0 {
                comm.group().send(&message(), 1, 0).send(&message(), 2, 0).run()?;
            } else if rank < 3 {
                buffer.resize(count, 0);
                comm.receive(&mut buffer, 0, 0)?;
                assert!(buffer == message());
            }
        }
        Ok(())
    });
    // With this many ranks the rings are small, so large messages are lent.
    let ranks = Job::new(17).with("IGNIS_TRANSPORT", "shm").with("IGNIS_LOG", "ignis=info").start_all();
    all_say(&ranks, &["ok"]);
    assert_eq!(ranks[1].log().matches("cannot read a peer's memory").count(), 1);
}

#[test]
fn crowded_ranks_finish_and_a_long_wait_uses_little_processor() {
    fn processor_time() -> Duration {
        let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: the pointer is to a live local.
        unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) };
        Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
    }
    as_rank(|rank| {
        let mut comm = Communicator::from_env()?;
        (0..10_000).try_for_each(|_| comm.barrier())?;
        let before = processor_time();
        if rank == 3 {
            std::thread::sleep(Duration::from_secs(5));
        }
        comm.barrier()?;
        assert!(processor_time() - before < Duration::from_millis(250), "a waiting rank must sleep");
        Ok(())
    });
    all_say(&Job::new(8).with("IGNIS_TRANSPORT", "shm").start_all(), &["ok"]);
}

#[test]
fn extra_memory_is_bounded_and_nothing_is_left_behind() {
    let count = |folder: &str| std::fs::read_dir(format!("/proc/self/{folder}")).unwrap().count();
    as_rank(|rank| {
        let (input, mut output) = (vec![1u32; 12 << 20], vec![2u32; 12 << 20]);
        let before = (status_kib("VmRSS:"), count("fd"), count("task"));
        let mut comm = Communicator::from_env()?;
        comm.all_reduce((&input, &mut output), Op::Sum)?;
        comm.all_to_all(&mut output)?;
        comm.start_barrier()?.wait()?;
        comm.group().send(&input, (rank + 1) % 8, 0).receive(&mut output, (rank + 7) % 8, 0).run()?;
        // The POSIX back end keeps a copy for resending even within a host, and that has a bound for each peer.
        let keeps_copies = ignis_os::IS_PORTABLE && links(&comm).contains('t');
        let (more, most) =
            (status_kib("VmHWM:") - before.0, (32 + if keeps_copies { 7 * 16 } else { 0 }) << 10);
        assert!(more < most, "{more} KiB more");
        comm.close()?;
        while (count("fd"), count("task")) != (before.1, before.2) {
            std::thread::sleep(Duration::from_millis(10));
        }
        assert!(!std::fs::read_to_string("/proc/self/maps").unwrap().contains("memfd:ignis"));
        Ok(())
    });
    for transport in ["shm", "tcp"] {
        all_say(&Job::new(8).with("IGNIS_TRANSPORT", transport).start_all(), &["ok"]);
    }
}

#[test]
fn a_stopped_rank_is_lost_and_may_not_carry_on_alone() {
    as_rank(|_| {
        let mut comm = Communicator::from_env()?;
        check_sum(&mut comm, 1)?;
        say("running");
        let error = std::iter::repeat_with(|| check_sum(&mut comm, 30_000)).find_map(Result::err).unwrap();
        say(format!("{error:?}"));
        check_sum(&mut comm.shrink()?.communicator, 10)
    });
    for transport in transports() {
        let mut ranks =
            Job::new(3).with("IGNIS_TRANSPORT", transport).with("IGNIS_PEER_TIMEOUT", 2).start_all();
        all_say(&ranks, &["running"]);
        let stopped = ranks.remove(0);
        signal(&stopped, libc::SIGSTOP);
        all_say(&ranks, &["RankLost", "rank 0"]);
        all_say(&ranks, &["ok"]);
        signal(&stopped, libc::SIGCONT);
        stopped.says(&["RankLost", "rank 0"]);
        stopped.says(&["NoMajority"]);
    }
}

#[test]
fn ranks_that_are_all_stopped_blame_nobody() {
    as_rank(|_| {
        let mut comm = Communicator::from_env()?;
        say("running");
        listen();
        std::thread::sleep(Duration::from_millis(300));
        check_sum(&mut comm, 1)
    });
    let mut ranks = Job::new(3).with("IGNIS_PEER_TIMEOUT", 3).start_all();
    all_say(&ranks, &["running"]);
    ranks.iter().for_each(|rank| signal(rank, libc::SIGSTOP));
    std::thread::sleep(Duration::from_secs(4));
    ranks.iter().for_each(|rank| signal(rank, libc::SIGCONT));
    ranks.iter_mut().for_each(|rank| rank.tell("go"));
    all_say(&ranks, &["ok"]);
}

#[test]
fn abort_and_drop_need_no_help_from_a_stopped_peer() {
    as_rank(|rank| {
        let mut comm =
            Communicator::builder().timeout(None).peer_timeout(Duration::from_secs(3600)).from_env()?;
        check_sum(&mut comm, 1)?;
        say("running");
        listen();
        if rank == 1 {
            return comm.all_gather(&mut vec![1u8; 32 << 20]);
        }
        let pending = comm.start_all_gather(vec![1u8; 32 << 20])?;
        std::thread::sleep(Duration::from_millis(50));
        comm.abort_handle().abort();
        drop(comm);
        Err(pending.wait().unwrap_err().into())
    });
    for transport in transports() {
        let mut ranks = Job::new(2).with("IGNIS_TRANSPORT", transport).start_all();
        all_say(&ranks, &["running"]);
        signal(&ranks[1], libc::SIGSTOP);
        ranks.iter_mut().for_each(|rank| rank.tell("go"));
        ranks[0].says(&["Aborted"]);
        ranks[0].child.wait().unwrap();
        signal(&ranks[1], libc::SIGCONT);
        ranks[1].says(&["Aborted", "rank 0"]);
    }
}

#[test]
fn a_forked_child_neither_harms_its_parent_nor_hides_its_death() {
    as_rank(|rank| {
        let mut comm =
            Communicator::builder().timeout(None).peer_timeout(Duration::from_secs(3600)).from_env()?;
        comm.start_barrier()?.wait()?;
        // SAFETY: the children use only Ignis, the allocator and standard input before they exit.
        unsafe {
            let (child, mut status) = (libc::fork(), -1);
            if child == 0 {
                let is_refused = comm.barrier().is_err_and(|error| error.kind() == ErrorKind::InvalidUsage);
                drop(comm);
                libc::exit(i32::from(!is_refused));
            }
            libc::waitpid(child, &mut status, 0);
            assert_eq!(status, 0);
            // This one outlives its parent, until the test closes its input.
            if rank == 1 && libc::fork() == 0 {
                libc::read(0, [0u8].as_mut_ptr().cast(), 1);
                libc::_exit(0);
            }
        }
        check_sum(&mut comm, 100_000)?;
        say("running");
        loop {
            check_sum(&mut comm, 1)?;
        }
    });
    for transport in transports() {
        let mut ranks = Job::new(2).with("IGNIS_TRANSPORT", transport).start_all();
        all_say(&ranks, &["running"]);
        ranks[1].child.kill().unwrap();
        ranks[0].says(&["RankLost", "rank 1"]);
    }
}

#[test]
fn what_is_printed_to_closed_standard_streams_goes_nowhere() {
    as_rank(|_| {
        // SAFETY: nothing owns the standard descriptors, and the pointer and the length describe the text.
        let (output, print, close) = unsafe {
            let print = |number| libc::write(number, c"step 1\n".as_ptr().cast(), 8) >= 0;
            (libc::dup(1), print, || libc::close(0) + libc::close(1) + libc::close(2))
        };
        // The POSIX back end fills standard input with a file that cannot be read, and that discards what is written.
        let (first, mut has_printed) = (i32::from(ignis_os::IS_PORTABLE), false);
        close();
        let mut comm = Communicator::from_env()?;
        has_printed |= (first..3).any(print);
        // Links are opened when they are first used.
        close();
        check_sum(&mut comm, 1 << 18)?;
        has_printed |= (first..3).any(print);
        comm.start_barrier()?.wait()?;
        let closed = comm.close();
        // SAFETY: nothing owns the standard descriptors.
        unsafe { libc::dup2(output, 1) };
        say(format!("printed: {has_printed}"));
        closed
    });
    for transport in transports() {
        let ranks = Job::new(2).with("IGNIS_TRANSPORT", transport).start_all();
        all_say(&ranks, &["printed: false"]);
        all_say(&ranks, &["ok"]);
    }
}

#[test]
fn sixty_four_ranks_work() {
    as_rank(|_| {
        let mut comm = Communicator::from_env()?;
        check_sum(&mut comm, 2).and(check_sum(&mut comm, 1 << 18))
    });
    all_say(&Job::new(64).with("IGNIS_TRANSPORT", "shm").start_all(), &["ok"]);
}

#[test]
fn a_data_connection_that_was_cut_is_replaced_and_the_calls_go_on() {
    as_rank(|rank| {
        let mut comm = Communicator::from_env()?;
        check_sum(&mut comm, 1 << 20)?;
        // The data connection is the one that has received the largest segments.
        let segment_size = |&descriptor: &i32| {
            // SAFETY: all zeros is a valid `tcp_info`, and the pointers describe live locals.
            unsafe {
                let (mut info, mut length) =
                    (std::mem::zeroed::<libc::tcp_info>(), size_of::<libc::tcp_info>() as u32);
                libc::getsockopt(
                    descriptor,
                    libc::IPPROTO_TCP,
                    libc::TCP_INFO,
                    (&raw mut info).cast(),
                    &mut length,
                );
                info.tcpi_rcv_mss
            }
        };
        let data = (0..100).max_by_key(segment_size).unwrap();
        if rank == 0 {
            // SAFETY: shutting a socket down closes no descriptor, so its owner is not affected otherwise.
            assert_eq!(unsafe { libc::shutdown(data, libc::SHUT_RDWR) }, 0);
        }
        [1000, 1 << 20, 1].into_iter().try_for_each(|count| check_sum(&mut comm, count))
    });
    all_say(&Job::new(2).with("IGNIS_TRANSPORT", "tcp").start_all(), &["ok"]);
}
