//! What is particular to `IGNIS_TRANSPORT=rdma`.

use ignis::memory::{RegisteredMemory, SharedMemory};
use ignis::{Communicator, Op};

use crate::job::{Job, all_say, as_rank, check_sum, say};

fn over_rdma() -> Job {
    Job::new(2).with("IGNIS_TRANSPORT", "rdma")
}

#[test]
fn a_provider_that_is_missing_on_one_rank_fails_all() {
    as_rank(|_| Communicator::from_env().map(drop));
    let absent = if cfg!(windows) { "Verbs" } else { "NetworkDirect" };
    for (name, value, why) in [
        ("IGNIS_RDMA_PROVIDER", absent, "only on"),
        ("IGNIS_RDMA_PROVIDER", "pigeon", "IGNIS_RDMA_PROVIDER"),
        ("IGNIS_RDMA_ADDR", "here", "IGNIS_RDMA_ADDR"),
    ] {
        let job = over_rdma();
        let ranks = [job.start(0), job.with(name, value).start(1)];
        all_say(&ranks, &["InvalidSetting", why]);
    }
}

#[test]
#[cfg(unix)]
fn what_a_rank_sent_just_before_it_exited_still_arrives() {
    use crate::job::listen;

    const BYTES: usize = 900_000;
    as_rank(|rank| {
        let mut comm = Communicator::from_env()?;
        comm.barrier()?;
        let mut bytes = vec![if rank == 0 { 7u8 } else { 0 }; BYTES];
        if rank == 1 {
            listen();
        }
        comm.broadcast(&mut bytes, 0)?;
        assert!(bytes == [7; BYTES]);
        say("ok");
        std::process::exit(0)
    });
    let mut ranks = over_rdma().start_all();
    ranks[0].says(&["ok"]);
    ranks[0].child.wait().unwrap();
    ranks[1].tell("go");
    ranks[1].says(&["ok"]);
}

#[test]
#[cfg(target_os = "linux")]
#[ignore = "needs a verbs adapter, and root"]
fn verbs_under_a_low_locked_memory_limit_fails_and_explains() {
    as_rank(|_| Communicator::from_env().map(drop));
    let job = over_rdma().with("IGNIS_RDMA_PROVIDER", "verbs");
    let limited = job.under(&["setpriv", "--bounding-set=-ipc_lock", "prlimit", "--memlock=65536"]);
    all_say(&[job.start(0), limited.start(1)], &["must lock", "65536", "ulimit -l"]);
}

/// The addresses of two cards, and a job that may use both. `IGNIS_TEST_CARDS` gives those of verbs devices, which
/// the job then finds for itself.
fn with_two_cards(size: usize) -> (Vec<String>, Job) {
    let job = Job::new(size).with("IGNIS_TRANSPORT", "rdma");
    let (addresses, job) = match std::env::var("IGNIS_TEST_CARDS") {
        Ok(addresses) => (addresses, job.with("IGNIS_RDMA_ADDR", "auto")),
        Err(_) => {
            let addresses = "127.0.0.1,127.0.0.2";
            (addresses.into(), job.with("IGNIS_RDMA_PROVIDER", "soft").with("IGNIS_RDMA_ADDR", addresses))
        }
    };
    (addresses.split(',').map(Into::into).collect(), job)
}

#[test]
fn the_ranks_of_a_host_take_a_card_each() {
    as_rank(|_| {
        let mut comm = Communicator::from_env()?;
        check_sum(&mut comm, 1000)?;
        // A spare may follow it, where the two cards cannot reach each other.
        say(ignis::raw::rdma_traffic()[0].address);
        comm.close()
    });
    let (addresses, job) = with_two_cards(2);
    let ranks = job.with("IGNIS_RDMA_TRAFFIC_CLASS", " 0x68 ").start_all();
    assert_eq!(addresses, [ranks[0].line(), ranks[1].line()]);
    all_say(&ranks, &["ok"]);
}

#[test]
fn large_messages_in_registered_memory_are_not_copied() {
    const COUNT: usize = 3 << 17;
    const BYTES: u64 = 4 * COUNT as u64;
    fn copied() -> u64 {
        ignis::raw::rdma_traffic().iter().map(|card| card.copied_in + card.copied_out).sum()
    }
    as_rank(|rank| {
        let mut comm = Communicator::from_env()?;
        let (size, mut shared) = (comm.size(), SharedMemory::<u32>::new(COUNT)?);
        let mut own = RegisteredMemory::new(vec![rank as u32 + 1; COUNT]);
        comm.all_reduce((&own, &mut shared), Op::Sum)?;
        comm.all_reduce(&mut shared, Op::Sum)?;
        assert!(shared[..] == vec![(size * size * (size + 1) / 2) as u32; COUNT]);
        comm.all_gather((&own[..COUNT / size], &mut shared))?;
        assert!(
            shared.chunks(COUNT / size).zip(1..).all(|(block, value)| *block == vec![value; COUNT / size])
        );
        comm.broadcast(&mut own, 1)?;
        assert!(own[..] == vec![2; COUNT]);
        match rank {
            0 => comm.send(&shared, 1, 0)?,
            1 => assert!((comm.receive(&mut own, 0, 0)?, own[..] == shared[..]).1),
            _ => {}
        }
        assert!(copied() < BYTES / 32, "{} bytes were copied", copied());

        // This cannot land where it belongs until those bytes have been sent.
        shared.iter_mut().enumerate().for_each(|(index, value)| *value = (index * size + rank) as u32);
        comm.all_to_all(&mut shared)?;
        let (block, before) = (COUNT / size, copied());
        let expected = |index: usize| ((rank * block + index % block) * size + index / block) as u32;
        assert!(shared.iter().enumerate().all(|(index, &value)| value == expected(index)));

        comm.broadcast(&mut own.into_vec(), 0)?;
        assert!(copied() >= before + BYTES);
        comm.close()
    });
    // The last two receive into the bytes that they are sending.
    for (size, algorithm) in [(3, "auto"), (2, "auto"), (3, "direct"), (4, "recursive-doubling")] {
        let job = Job::new(size).with("IGNIS_TRANSPORT", "rdma").with("IGNIS_ALGORITHM", algorithm);
        all_say(&job.start_all(), &["ok"]);
        if std::env::var_os("IGNIS_TEST_FEW_RANKS").is_some() {
            break;
        }
    }
}

#[test]
#[cfg(target_os = "linux")]
fn an_abort_ends_reads_from_a_stopped_peer() {
    use crate::job::listen;
    use crate::linux::signal;

    as_rank(|rank| {
        let mut comm = Communicator::from_env()?;
        let (mut buffer, handle) = (RegisteredMemory::new(vec![1u8; 8 << 20]), comm.abort_handle());
        comm.broadcast(&mut buffer, 0)?;
        std::thread::spawn(move || (listen(), handle.abort()));
        say("running");
        while comm.broadcast(&mut buffer, 0).is_ok() {}
        if rank == 1 {
            buffer.fill(0);
            say("aborted");
            listen();
            assert!(buffer[..] == vec![0; buffer.len()], "bytes landed after the call had ended");
        }
        Ok(())
    });
    let mut ranks = over_rdma().start_all();
    all_say(&ranks, &["running"]);
    signal(&ranks[0], libc::SIGSTOP);
    ranks[1].tell("abort");
    ranks[1].says(&["aborted"]);
    signal(&ranks[0], libc::SIGCONT);
    ranks[0].says(&["ok"]);
    ranks[1].tell("look");
    ranks[1].says(&["ok"]);
}
