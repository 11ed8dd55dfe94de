//! Measures what each extra communicator costs a process. It reads Linux's /proc.
//!
//! `ignis run -n 4 target/release/examples/communicator_cost [COUNT]`

use std::error::Error;
use std::fs;
use std::time::{Duration, Instant};

use ignis::{Communicator, Op};

const IDLE: Duration = Duration::from_secs(12);

/// The number after `field` in a file of /proc.
fn read(path: &str, field: &str) -> Result<f64, Box<dyn Error>> {
    let text = fs::read_to_string(path)?;
    let value = text.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().next());
    Ok(value.ok_or_else(|| format!("{path} has no {field}"))?.parse()?)
}

/// This process's KiB of private and shared memory, its descriptors and its threads.
fn usage() -> Result<[f64; 3], Box<dyn Error>> {
    let memory = |field| read("/proc/self/smaps_rollup", field);
    let descriptors = fs::read_dir("/proc/self/fd")?.count() as f64;
    Ok([memory("Pss_Anon:")? + memory("Pss_Shmem:")?, descriptors, read("/proc/self/status", "Threads:")?])
}

fn processor_seconds() -> Result<f64, Box<dyn Error>> {
    let nanoseconds = |task: fs::DirEntry| read(&format!("{}/schedstat", task.path().display()), "");
    fs::read_dir("/proc/self/task")?.map(|task| Ok(nanoseconds(task?)? / 1e9)).sum()
}

fn main() -> Result<(), Box<dyn Error>> {
    let count: u32 = std::env::args().nth(1).map_or(Ok(1000), |count| count.parse())?;
    let mut comm = Communicator::from_env()?;
    comm.barrier()?;
    let (before, begun, mut subgroups) = (usage()?, Instant::now(), Vec::new());
    for _ in 0..count {
        let mut subgroup = comm.split(0, 0)?.ok_or("a rank that gives a color gets a communicator")?;
        subgroup.all_reduce(&mut [1f32; 256], Op::Sum)?;
        subgroups.push(subgroup);
    }
    let each_took = begun.elapsed() / count;
    comm.barrier()?;
    let (after, busy) = (usage()?, processor_seconds()?);
    std::thread::sleep(IDLE);
    let idle_percent = 100.0 * (processor_seconds()? - busy) / IDLE.as_secs_f64();
    comm.barrier()?;
    if comm.rank() == 0 {
        let [memory, descriptors, threads] = [0, 1, 2].map(|at| (after[at] - before[at]) / f64::from(count));
        println!(
            "each: {each_took:.2?}, {memory:.0} KiB, {descriptors:.2} descriptors, {threads:.2} threads"
        );
        println!("all {count}, when idle: {idle_percent:.2}% of a core");
    }
    Ok(comm.close()?)
}
