//! Watches the ranks, and ends the job when one fails or the user asks.

use std::io::{self, Read, Write};
use std::process::Command;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use ignis_os::job::{self, Interruption, Output, Tree};

use super::output::relay;
use crate::{Result, complain};

/// How long ranks get to report their own error, and then again to obey a request to stop.
const GRACE: Duration = Duration::from_secs(3);
/// How often the supervisor checks for Ctrl-C.
const TICK: Duration = Duration::from_millis(50);
const TERMINATE: i32 = 15;

enum Event {
    Ended(usize),
    OutputClosed,
    /// Says which output could not be written, and why.
    OutputLost(String),
}

#[derive(Clone, Copy)]
enum Phase {
    Running,
    /// A rank has failed, or output was lost. The ranks are asked to stop at this time.
    Reporting(Instant),
    /// The ranks have been asked to stop, and are killed at this time.
    Stopping(Instant),
    Killed,
}

pub struct Supervisor {
    /// Each rank's processes, or `None` once the rank has ended.
    ranks: Vec<Option<Tree>>,
    open_outputs: usize,
    events: (Sender<Event>, Receiver<Event>),
    phase: Phase,
    keep_going: bool,
    first_failure: Option<i32>,
    any_succeeded: bool,
    has_lost_output: bool,
    interrupted_by: Option<i32>,
}

impl Supervisor {
    pub fn new(keep_going: bool) -> Self {
        job::catch_interruptions();
        Self {
            ranks: Vec::new(),
            open_outputs: 0,
            events: channel(),
            phase: Phase::Running,
            keep_going,
            first_failure: None,
            any_succeeded: false,
            has_lost_output: false,
            interrupted_by: None,
        }
    }

    /// Starts the next rank, and returns its output for [`watch`](Self::watch).
    pub fn start(&mut self, command: Command) -> io::Result<Output> {
        let (tree, output) = Tree::spawn(command)?;
        self.ranks.push(Some(tree));
        Ok(output)
    }

    /// Starts the threads that follow a rank. Start all ranks first, since every thread makes later forks slower.
    pub fn watch(&mut self, rank: usize, output: Output) -> io::Result<()> {
        let Some(tree) = &self.ranks[rank] else { return Ok(()) };
        self.report_after(tree.waiter()?, Event::Ended(rank))?;
        if let (Some(out), Some(errors)) = output {
            self.pass_on(rank, out, io::stdout(), "standard output")?;
            self.pass_on(rank, errors, io::stderr(), "standard error")?;
            self.open_outputs += 2;
        }
        Ok(())
    }

    fn pass_on(
        &self,
        rank: usize,
        mut from: impl Read + Send + 'static,
        to: impl Write + Send + 'static,
        name: &'static str,
    ) -> io::Result<()> {
        let events = self.events.0.clone();
        let work = move || match relay(rank, &mut from, to) {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
                let _ = events.send(Event::OutputLost(format!("cannot write rank {rank}'s {name}: {error}")));
                // Closing the pipe would kill the rank with SIGPIPE, and get it the blame.
                let _ = io::copy(&mut from, &mut io::sink());
            }
            // If our reader has gone, the rank learns of it as in any pipeline.
            _ => {}
        };
        self.report_after(work, Event::OutputClosed)
    }

    fn report_after(&self, work: impl FnOnce() + Send + 'static, event: Event) -> io::Result<()> {
        let events = self.events.0.clone();
        let report = move || {
            work();
            let _ = events.send(event);
        };
        ignis_os::thread::spawn("ignis-watch", report).map(drop)
    }

    fn living(&self) -> impl Iterator<Item = &Tree> {
        self.ranks.iter().flatten()
    }

    /// Returns the job's exit status, once every rank has ended and its output has been passed on.
    pub fn wait(mut self) -> Result<i32> {
        while self.living().next().is_some() || self.open_outputs > 0 {
            let event = self.events.1.recv_timeout(TICK);
            // Interruptions come first, so that ranks which the same Ctrl-C ended do not count as failures.
            if let Some(interruption) = job::take_interruption() {
                self.interrupt(interruption);
                if self.living().next().is_none() {
                    break;
                }
            }
            match event {
                Ok(Event::Ended(rank)) => self.reap(rank)?,
                Ok(Event::OutputClosed) => self.open_outputs -= 1,
                Ok(Event::OutputLost(why)) => self.lose_output(&why),
                Err(_) => {}
            }
            self.escalate();
            // The reader of the output may have stalled, so an interrupted job gives it no more time than the ranks.
            if self.interrupted_by.is_some()
                && matches!(self.phase, Phase::Killed)
                && self.living().next().is_none()
            {
                break;
            }
        }
        let failure = self.first_failure.filter(|_| !(self.keep_going && self.any_succeeded));
        Ok(self.interrupted_by.map(|signal| 128 + signal).or(failure).unwrap_or(self.has_lost_output.into()))
    }

    fn lose_output(&mut self, why: &str) {
        if !std::mem::replace(&mut self.has_lost_output, true) {
            complain(format_args!("{why}; the job's output is incomplete"));
            self.begin_to_end();
        }
    }

    fn begin_to_end(&mut self) {
        if matches!(self.phase, Phase::Running) && !self.keep_going {
            self.phase = Phase::Reporting(Instant::now() + GRACE);
        }
    }

    fn reap(&mut self, rank: usize) -> io::Result<()> {
        let Some(tree) = self.ranks[rank].take() else { return Ok(()) };
        let status = tree.finish()?;
        self.any_succeeded |= status.success();
        if !status.success() && matches!(self.phase, Phase::Running | Phase::Reporting(_)) {
            self.first_failure.get_or_insert(job::exit_code(status));
            self.begin_to_end();
            complain(format_args!("rank {rank} failed ({status})"));
        }
        Ok(())
    }

    /// A second interruption kills at once.
    fn interrupt(&mut self, interruption: Interruption) {
        let is_first = self.interrupted_by.replace(interruption.signal).is_none();
        if !interruption.from_terminal {
            for tree in self.living() {
                tree.ask_to_stop(interruption.signal);
            }
        }
        self.phase = Phase::Stopping(Instant::now() + if is_first { GRACE } else { Duration::ZERO });
    }

    fn escalate(&mut self) {
        let now = Instant::now();
        match self.phase {
            Phase::Reporting(until) if now >= until => {
                for tree in self.living() {
                    tree.ask_to_stop(TERMINATE);
                }
                self.phase = Phase::Stopping(now + GRACE);
                if self.living().next().is_some() {
                    complain("stopping the other ranks; --keep-going would let them run");
                }
            }
            Phase::Stopping(until) if now >= until => {
                for tree in self.living() {
                    tree.kill();
                }
                self.phase = Phase::Killed;
            }
            _ => {}
        }
    }
}
