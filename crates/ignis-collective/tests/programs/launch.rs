//! Starts a program's ranks as threads or as processes, and gathers what went wrong.

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ignis::rdma::Provider;
use ignis::{Builder, Communicator};

use crate::buffers::Pool;
use crate::job::{Job, Rank, TIME_LIMIT, say};
use crate::layout::Layout;
use crate::program::{Position, Program};
use crate::runner::Runner;

/// What a rank's process says each time that it has got further, and what stands for a line break in its report.
const STILL_RUNNING: &str = "still running";
const LINE_BREAK: &str = " \\n ";

/// The timeout of a call. `IGNIS_TIMEOUT`, in whole seconds, shortens the wait for a hang that is being studied.
fn timeout() -> Duration {
    let given = std::env::var("IGNIS_TIMEOUT").ok().and_then(|seconds| seconds.parse().ok());
    given.map_or(TIME_LIMIT / 2, Duration::from_secs).min(TIME_LIMIT / 2)
}

fn builder(layout: &Layout) -> Builder {
    let builder = Communicator::builder().transport(layout.transport).rdma_provider(Provider::Soft);
    builder.timeout(timeout()).peer_timeout(TIME_LIMIT).reproducible(false)
}

/// Runs a rank on a thread of its own, so that a hang which the library's timeout misses is reported too.
fn run_rank(
    program: &Arc<Program>,
    layout: &Layout,
    comm: Communicator,
    on_progress: fn(),
) -> Result<(), String> {
    let (rank, abort) = (comm.rank(), comm.abort_handle());
    let is_wrong = |&peer: &usize| peer != rank && comm.link_kind(peer) != Some(layout.link_kind(rank, peer));
    if let Some(peer) = (0..layout.ranks).find(is_wrong) {
        return Err(format!("rank {rank} reaches rank {peer} by {:?}", comm.link_kind(peer)));
    }
    // Between hosts, the order of a reduction is not that of the ranks.
    let (exact, pool) = (!layout.hosts.is_empty(), Pool::new(!layout.without_shared_memory.contains(&rank)));
    let (progress, (done, outcome)) = (Arc::new(Mutex::new(Position::default())), channel());
    std::thread::spawn({
        let (program, progress) = (Arc::clone(program), Arc::clone(&progress));
        move || done.send(Runner::new(&program, exact, pool, &progress).run(comm))
    });
    let (position, mut last) = (|| *progress.lock().unwrap(), None);
    let (at, fault) = loop {
        match outcome.recv_timeout(timeout() * 3 / 2) {
            Ok(Ok(())) => return Ok(()),
            Ok(Err(failure)) => break failure,
            Err(RecvTimeoutError::Disconnected) => break (position(), "it panicked".into()),
            Err(RecvTimeoutError::Timeout) if last == Some(position()) => {
                break (position(), "it hangs".into());
            }
            Err(RecvTimeoutError::Timeout) => last = Some(position()),
        }
        on_progress();
    };
    abort.abort();
    Err(format!("rank {rank}: {fault}\n  at {}", program.describe(at)))
}

/// Returns the reports of the ranks that failed.
pub fn on_threads(program: Program, layout: &Layout) -> Vec<String> {
    let program = &Arc::new(program);
    let ranks = match builder(layout).local(layout.ranks) {
        Ok(ranks) => ranks,
        Err(error) => return vec![format!("the ranks could not join: {error}")],
    };
    std::thread::scope(|scope| {
        let spawn = |comm| scope.spawn(move || run_rank(program, layout, comm, || ()));
        let threads: Vec<_> = ranks.into_iter().map(spawn).collect();
        threads.into_iter().filter_map(|thread| thread.join().unwrap().err()).collect()
    })
}

/// As `on_threads`. Each process runs the calling test again, with `job_of(rank)`, and must call `in_process`.
pub fn on_processes(layout: &Layout, job_of: impl Fn(usize) -> Job) -> Vec<String> {
    let start = |rank| job_of(rank).with("IGNIS_TIMEOUT", timeout().as_secs()).start(rank);
    let mut ranks: Vec<Rank> = (0..layout.ranks).map(start).collect();
    let report = |rank: &mut Rank| {
        let line = std::iter::repeat_with(|| rank.line_or_fate()).find(|line| line != STILL_RUNNING)?;
        (line != "ok").then(|| line.replace(LINE_BREAK, "\n"))
    };
    ranks.iter_mut().filter_map(report).collect()
}

/// A process's part in `on_processes`.
pub fn in_process(program: Program, layout: &Layout, rank: usize) -> ignis::Result<()> {
    #[cfg(target_os = "linux")]
    for (ranks, call) in [
        (
            &layout.without_shared_memory,
            if ignis_os::IS_PORTABLE { libc::SYS_ftruncate } else { libc::SYS_memfd_create },
        ),
        (&layout.without_kernel_copy, libc::SYS_process_vm_readv),
    ] {
        if ranks.contains(&rank) {
            crate::seccomp::forbid(call, libc::EPERM);
        }
    }
    let comm = builder(layout).from_env()?;
    assert_eq!(comm.rank(), rank);
    if let Err(report) = run_rank(&Arc::new(program), layout, comm, || say(STILL_RUNNING)) {
        say(report.replace('\n', LINE_BREAK));
    }
    Ok(())
}
