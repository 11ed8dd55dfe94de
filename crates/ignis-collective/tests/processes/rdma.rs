//! What is particular to `IGNIS_TRANSPORT=rdma`.

use ignis::Communicator;

use crate::job::{Job, all_say, as_rank};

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
    use crate::job::{listen, say};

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
