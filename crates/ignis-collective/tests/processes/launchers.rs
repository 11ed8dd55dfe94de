//! Launchers' variables that are incomplete, or on which the ranks disagree.

use std::net::TcpListener;

use ignis::Communicator;

use crate::job::{Job, all_say, as_rank, check_sum};
use crate::joining::own_address;

const PORT: u16 = 19_537;

fn join_and_sum() {
    as_rank(|_| check_sum(&mut Communicator::from_env()?, 100));
}

/// A job with no deadline, so that only a real error ends it.
fn job(size: usize) -> Job {
    Job::new(size).with("IGNIS_TIMEOUT", "none").with("MASTER_PORT", PORT)
}

#[test]
fn a_rank_with_no_size_does_not_run_alone() {
    join_and_sum();
    job(4).with("WORLD_SIZE", "").start(3).says(&["InvalidSetting", "RANK=", "set WORLD_SIZE too"]);
}

#[test]
fn ranks_that_disagree_on_the_size_are_told() {
    join_and_sum();
    let job = job(2);
    all_say(&[job.start(0), job.with("WORLD_SIZE", 3).start(1)], &["Mismatch", "expects 2", "expects 3"]);
}

#[test]
fn ranks_that_would_wait_at_different_rendezvous_are_told() {
    join_and_sum();
    for local_rank in [0, 1] {
        let job = job(2).with("MASTER_ADDR", own_address());
        let local = job.with("LOCAL_WORLD_SIZE", 2).start(local_rank);
        all_say(&[local, job.start(1 - local_rank)], &["Mismatch", "LOCAL_WORLD_SIZE", "MASTER_ADDR"]);
    }
}

#[test]
fn a_second_rank_zero_fails_the_first_too() {
    join_and_sum();
    let local = job(2);
    all_say(&[local.start(0), local.start(0)], &["Mismatch", "two processes joined as rank 0"]);

    let address = own_address();
    let over_tcp = job(2).with("MASTER_ADDR", &address);
    let first = over_tcp.start(0);
    wait_for_rendezvous(&address);
    all_say(&[first, over_tcp.start(0)], &["Mismatch", "two processes joined as rank 0"]);
}

fn wait_for_rendezvous(address: &str) {
    let is_open = |_| {
        std::thread::sleep(std::time::Duration::from_millis(10));
        std::net::TcpStream::connect((address, PORT)).is_ok()
    };
    assert!((0..crate::job::TIME_LIMIT.as_millis() / 10).any(is_open));
}

#[test]
fn a_rank_tells_the_others_of_a_fault_in_its_own_variables() {
    join_and_sum();
    let address = own_address();
    let job = job(2).with("MASTER_ADDR", &address);
    let first = job.start(0);
    wait_for_rendezvous(&address);
    all_say(&[first, job.with("LOCAL_RANK", 2).start(1)], &["InvalidSetting", "LOCAL_RANK"]);
}

/// Makes the tasks of a step of two nodes.
fn step(nodes: &str) -> impl Fn(usize) -> Job + use<> {
    let job = job(2).with("WORLD_SIZE", "").with("SLURM_STEP_NUM_TASKS", 2).with("SLURM_STEP_NUM_NODES", 2);
    let job = job.with("SLURM_JOB_ID", fastrand::u32(..)).with("SLURM_STEP_NODELIST", nodes);
    move |task| job.with("SLURM_PROCID", task)
}

#[test]
fn slurm_may_put_rank_zero_on_any_node() {
    join_and_sum();
    let nodes = [own_address(), own_address()];
    let step = step(&nodes.join(","));
    let start = |task: usize| {
        step(task)
            .with("SLURM_DISTRIBUTION", "arbitrary")
            .with("IGNIS_INTERFACE", &nodes[1 - task])
            .start(task)
    };
    all_say(&[0, 1].map(start), &["ok"]);
}

#[test]
#[cfg(unix)]
fn slurm_is_asked_for_the_address_of_a_node_whose_name_is_no_host() {
    join_and_sum();
    let (address, folder) =
        (own_address(), std::env::temp_dir().join(format!("ignis-{}", fastrand::u64(..))));
    // The resolver refuses a name with a space without asking any server.
    let step = step("no host[1-2]");
    let start =
        |task| step(task).with("PATH", folder.display()).with("IGNIS_INTERFACE", &address).start(task);
    start(1).says(&["InvalidSetting", "SLURM_STEP_NODELIST", "set MASTER_ADDR"]);

    // A shell writes the script, since a file that this process had open could not be run while other tests fork.
    let script =
        format!("#!/bin/sh\n[ \"$3\" = 'no host1' ] && echo NodeName=$3 NodeAddr={address} NodeHostName=x");
    let write = r#"mkdir "$0" && printf %s "$1" > "$0/scontrol" && chmod +x "$0/scontrol""#;
    assert!(
        std::process::Command::new("sh")
            .args(["-c", write])
            .arg(&folder)
            .arg(script)
            .status()
            .unwrap()
            .success()
    );
    all_say(&[0, 1].map(start), &["ok"]);
    std::fs::remove_dir_all(&folder).unwrap();
}

#[test]
fn a_silent_store_gets_the_peer_timeout() {
    join_and_sum();
    let store = TcpListener::bind("127.0.0.1:0").unwrap();
    let job = job(2).with("MASTER_ADDR", "127.0.0.1").with("MASTER_PORT", store.local_addr().unwrap().port());
    let job = job.with("TORCHELASTIC_USE_AGENT_STORE", "True").with("IGNIS_PEER_TIMEOUT", "300ms");
    all_say(&job.start_all(), &["Connection", "store", "not answered for 300ms"]);
}
