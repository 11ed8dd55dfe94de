//! A rank that meets a limit while it sets up links and buffers either does without, or tells every rank so.

use ignis::{Communicator, Op, Result};

use crate::job::{Job, all_say, as_rank, check_sum, listen, say, transports};
use crate::seccomp::forbid;

/// The setting that an error names when no thread can be started.
pub const THREAD_LIMIT: &str = if ignis_os::IS_PORTABLE { "kern.num_taskthreads" } else { "ulimit -u" };

fn set_limit(resource: u32, value: u64) {
    let limit = libc::rlimit { rlim_cur: value, rlim_max: value };
    // SAFETY: the structure lives through the call, which only reads it.
    assert_eq!(unsafe { libc::setrlimit(resource as _, &limit) }, 0);
}

/// Leaves this process so much more of something.
pub fn leave_room(resource: &str, room: u64) {
    match resource {
        "descriptors" => {
            set_limit(libc::RLIMIT_NOFILE as _, 256);
            let mut taken = Vec::from_iter(std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()));
            taken.truncate(taken.len() - room as usize);
            std::mem::forget(taken);
        }
        "address space" => {
            let status = std::fs::read_to_string("/proc/self/status").unwrap();
            let used = status.split_once("VmSize:").unwrap().1.split_whitespace().next().unwrap();
            set_limit(libc::RLIMIT_AS as _, (used.parse::<u64>().unwrap() + room) << 10);
        }
        _ => [libc::SYS_clone3, libc::SYS_clone].into_iter().for_each(|call| forbid(call, libc::EAGAIN)),
    }
}

/// Opens links of both kinds, starts the progress thread, and needs scratch memory and room for early messages.
fn work(comm: &mut Communicator, buffer: Vec<u32>, message: &mut [u8]) -> Result<()> {
    let (rank, size) = (comm.rank(), comm.size());
    let sums = comm.start_all_reduce(buffer, Op::Sum)?.wait()?;
    assert!(sums.iter().all(|&sum| sum == size as u32));
    (0..3).try_for_each(|tag| comm.send(&[tag as u8; 9000], (rank + 1) % size, tag))?;
    for tag in (0..3).rev() {
        comm.receive(message, (rank + size - 1) % size, tag)?;
        assert!(message.iter().all(|&byte| byte == tag as u8));
    }
    comm.barrier()
}

/// `IGNIS_TEST_FINE_LIMITS` tries many more values.
#[test]
fn a_rank_at_a_limit_does_without_or_names_the_limit_to_all() {
    as_rank(|rank| {
        let (mut comm, buffer, mut message) = (Communicator::from_env()?, vec![1; 300_000], vec![9; 9000]);
        let variable = |name| std::env::var(name).unwrap();
        say("joined");
        listen();
        if rank == 1 {
            leave_room(&variable("RESOURCE"), variable("ROOM").parse().unwrap());
        }
        work(&mut comm, buffer, &mut message).and_then(|()| comm.close())
    });
    let is_fine = std::env::var_os("IGNIS_TEST_FINE_LIMITS").is_some();
    let rooms = |few: &[u64], most: u64, step| match is_fine {
        true => Vec::from_iter((0..=most).step_by(step)),
        false => few.to_vec(),
    };
    let cases = [
        ("descriptors", "ulimit -n", rooms(&[0, 3, 6], 24, 1)),
        ("address space", "ulimit -v", rooms(&[4_000, 13_000], 32_000, 500)),
        ("threads", THREAD_LIMIT, vec![0]),
    ];
    for transport in transports() {
        // POSIX does not say how much address space a process uses, so that back end cannot name the limit.
        for (resource, limit, rooms) in
            cases.iter().filter(|case| !ignis_os::IS_PORTABLE || case.0 != "address space")
        {
            for room in rooms {
                let job = Job::new(3).with("IGNIS_TRANSPORT", &transport).with("RESOURCE", resource);
                let mut ranks = job.with("ROOM", room).with("RUST_BACKTRACE", 0).start_all();
                all_say(&ranks, &["joined"]);
                ranks.iter_mut().for_each(|rank| rank.tell("go"));
                for line in ranks.iter_mut().map(|rank| rank.line_or_fate()) {
                    let is_told = line.starts_with("System") && line.contains(limit) && line.ends_with("[1]");
                    assert!(is_told || line == "ok" && *room > 0, "{transport}, {resource} {room}: {line}");
                }
            }
        }
    }
}

#[test]
fn a_shared_memory_link_that_cannot_grow_stays_small() {
    as_rank(|rank| {
        let mut comm = Communicator::from_env()?;
        check_sum(&mut comm, 1)?;
        forbid(libc::SYS_madvise, libc::ENOMEM);
        for count in [1000, 300_000] {
            // A root that runs ahead fills the ring.
            for round in 0..40_000 / count.min(20_000) {
                let mut buffer = vec![if rank == 0 { round } else { 0 } as u32; count];
                comm.broadcast(&mut buffer, 0)?;
                assert!(buffer == vec![round as u32; count]);
            }
            check_sum(&mut comm, count)?;
        }
        comm.close()
    });
    let ranks = Job::new(2).with("IGNIS_TRANSPORT", "shm").with("IGNIS_LOG", "info").start_all();
    all_say(&ranks, &["ok"]);
    assert!(ranks[0].log().contains("stays small"));
}
