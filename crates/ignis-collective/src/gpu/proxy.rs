//! The thread that carries out plans. It must never call CUDA.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc::Receiver;
use std::thread;
use std::time::{Duration, Instant};

use ignis_cuda::step::Step;
use ignis_reduce::{DataType, Op};

use super::exchange::Exchange;
use super::fabric::Fabric;
use super::lane::{Lane, RING};
use super::plan::{Action, Factor};
use crate::model::call::{Call, Region, Regions};
use crate::model::signature::Collective;
use crate::runtime::Executor;
use crate::{Error, ErrorKind, Result};

/// One call. Its stream has stages `begin` to `end`, unless it was refused.
pub(super) struct Job {
    pub actions: Vec<Action>,
    pub begin: u64,
    pub end: u64,
    pub timeout: Option<Duration>,
}

pub(super) struct Proxy {
    pub driver: Arc<Executor>,
    pub leaders: Option<Arc<Executor>>,
    pub fabric: Arc<Fabric>,
    pub lane: Arc<Lane>,
    /// How many jobs have yet to end.
    pub outstanding: Arc<AtomicUsize>,
}

/// A job under way.
pub(super) struct Run<'a> {
    pub proxy: &'a Proxy,
    /// `Duration::MAX` is none.
    pub timeout: Duration,
    begin: u64,
    /// The last stage that has been released.
    released: u64,
    end: u64,
}

impl Proxy {
    pub fn serve(self, jobs: Receiver<Job>) {
        for Job { actions, begin, end, timeout } in jobs {
            let mut run =
                Run { proxy: &self, timeout: timeout.unwrap_or(Duration::MAX), begin, released: begin, end };
            let work = AssertUnwindSafe(|| actions.into_iter().try_for_each(|action| run.perform(action)));
            let outcome = catch_unwind(work)
                .unwrap_or_else(|_| Err(self.own_fault("panicked inside Ignis; please report this")));
            // Whoever sees the stream move on must already find the error, and no call outstanding.
            if let Err(error) = outcome {
                self.driver.state.fail(error);
            }
            self.outstanding.fetch_sub(1, SeqCst);
            self.lane.release(end);
        }
    }

    fn own_fault(&self, what: &str) -> Error {
        Error::about(ErrorKind::System, [self.fabric.rank], format!("rank {} {what}", self.fabric.rank))
    }

    fn check(&self) -> Result<()> {
        self.driver.fault().map_or(Ok(()), Err)
    }
}

impl Run<'_> {
    fn perform(&mut self, action: Action) -> Result<()> {
        self.proxy.check()?;
        match action {
            Action::Step(step) => self.release([0; 8], |_| *step).map(drop),
            Action::Scale { format, values, count, factor } => match factor {
                Factor::Value(value) => {
                    self.release(value, |address| Step::scale(format, values, count, address))
                }
                Factor::OnDevice(address) => {
                    self.release([0; 8], |_| Step::scale(format, values, count, address))
                }
            }
            .map(drop),
            Action::AwaitSteps(steps) => self.await_stage(self.begin + steps as u64),
            Action::Announce(signature) => self.proxy.driver.barrier_as(signature.on_device(), self.timeout),
            Action::CompareCounts(counts) => self.compare_counts(&counts),
            Action::Barrier => self.on_host(Call::barrier()),
            Action::Host(call) => self.on_host(call),
            Action::Leaders(call) => self.among_leaders(call),
            Action::Exchange(transfers) => Exchange::run(self, transfers),
            Action::Refuse => {
                self.proxy.driver.refuse();
                Ok(())
            }
        }
    }

    /// Releases the next step, and returns its number.
    pub fn release(&mut self, factor: [u8; 8], make: impl FnOnce(u64) -> Step) -> Result<u64> {
        let number = self.released + 1;
        assert!(number < self.end, "a plan has more steps than it queued");
        self.await_stage(number.wrapping_sub(RING))?;
        // SAFETY: this is the proxy, and the entry is free. Steps name only the call's buffers, which its
        // caller keeps until the stream has passed them, and memory that the queue keeps as long.
        unsafe { self.proxy.lane.fill(number, factor, make) };
        self.released = number;
        Ok(number)
    }

    fn await_stage(&self, number: u64) -> Result<()> {
        let begun = Instant::now();
        while !self.proxy.lane.has_passed(number) {
            self.pause(begun.elapsed(), true)?;
        }
        Ok(())
    }

    /// Passes a little time, after nothing has moved for `idle`. Fails once the communicator has.
    pub fn pause(&self, idle: Duration, awaits_stream: bool) -> Result<()> {
        self.proxy.check()?;
        if awaits_stream && idle >= self.timeout {
            let (rank, limit) = (self.proxy.fabric.rank, self.timeout);
            let message = format!(
                "the CUDA stream of rank {rank} has not moved for {limit:?}; earlier work on it is stuck, or a kernel has failed"
            );
            return Err(Error::about(ErrorKind::Timeout, [rank], message));
        }
        back_off(idle);
        Ok(())
    }

    fn on_host(&self, call: Call) -> Result<()> {
        // SAFETY: the call's memory is the staging area, which no step uses meanwhile, or the caller's local.
        unsafe { self.proxy.driver.run(&Call { timeout: Some(self.timeout), ..call }, None) }
    }

    fn among_leaders(&self, call: Call) -> Result<()> {
        /// How long to wait for the whole communicator to name the cause, in its own rank numbers.
        const GRACE: Duration = Duration::from_secs(1);
        let leaders = self.proxy.leaders.as_ref().expect("only a leader's plan has this action");
        let has_failed = || self.proxy.check().is_err();
        // SAFETY: as in `on_host`.
        let Err(error) =
            (unsafe { leaders.run(&Call { timeout: Some(self.timeout), ..call }, Some(&has_failed)) })
        else {
            return Ok(());
        };
        let begun = Instant::now();
        while begun.elapsed() < GRACE {
            self.pause(begun.elapsed(), false)?;
        }
        Err(Error::new(
            error.kind(),
            format!("among the first ranks of each group of GPUs, renumbered from 0: {error}"),
        ))
    }

    /// The greatest of each count and of its complement give every rank the same verdict.
    fn compare_counts(&self, counts: &[usize]) -> Result<()> {
        let mut extremes: Vec<[u64; 2]> = counts.iter().map(|&count| [count as u64, !count as u64]).collect();
        let regions = Regions::InPlace(Region::new(extremes.as_mut_ptr().cast(), size_of_val(&*extremes)));
        self.on_host(Call { op: Op::Max, ..Call::new(Collective::AllReduce, DataType::U64, regions) })?;
        let Some(block) = extremes.iter().position(|&[most, least]| most != !least) else { return Ok(()) };
        let [most, least] = extremes[block];
        let message = format!(
            "ranks disagree on the counts: rank {block}'s block is given as {} and as {most} elements",
            !least
        );
        Err(Error::about(ErrorKind::Mismatch, [block], message))
    }
}

/// Nothing can wake a thread that waits for a GPU without calling CUDA, so it polls: eagerly at first,
/// and then with naps that add about 3% to the wait.
pub(super) fn back_off(idle: Duration) {
    const YIELD_FOR: Duration = Duration::from_millis(1);
    const LONGEST_NAP: Duration = Duration::from_millis(1);
    if idle < YIELD_FOR { thread::yield_now() } else { thread::sleep(LONGEST_NAP.min(idle / 32)) }
}
