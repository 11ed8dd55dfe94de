//! Watches the ranks, and ends the job when one fails or the user asks.

use std::io;
use std::process::Command;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;
use std::time::{Duration, Instant};

use ignis_os::job::{self, Interruption, Tree};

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
}

#[derive(Clone, Copy)]
enum Phase {
    Running,
    /// A rank has failed. The others are asked to stop at this time.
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
            interrupted_by: None,
        }
    }

    /// Starts the next rank.
    pub fn start(&mut self, command: Command) -> io::Result<()> {
        let rank = self.ranks.len();
        let (tree, output) = Tree::spawn(command)?;
        self.report_after(tree.waiter()?, Event::Ended(rank))?;
        self.ranks.push(Some(tree));
        if let (Some(out), Some(errors)) = output {
            self.report_after(move || _ = relay(rank, out, io::stdout()), Event::OutputClosed)?;
            self.report_after(move || _ = relay(rank, errors, io::stderr()), Event::OutputClosed)?;
            self.open_outputs += 2;
        }
        Ok(())
    }

    fn report_after(&self, work: impl FnOnce() + Send + 'static, event: Event) -> io::Result<()> {
        let events = self.events.0.clone();
        let report = move || {
            work();
            let _ = events.send(event);
        };
        thread::Builder::new().spawn(report).map(drop)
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
                Err(_) => {}
            }
            self.escalate();
        }
        let failure = self.first_failure.filter(|_| !(self.keep_going && self.any_succeeded));
        Ok(self.interrupted_by.map(|signal| 128 + signal).or(failure).unwrap_or(0))
    }

    fn reap(&mut self, rank: usize) -> io::Result<()> {
        let Some(tree) = self.ranks[rank].take() else { return Ok(()) };
        let status = tree.finish()?;
        self.any_succeeded |= status.success();
        if !status.success() && matches!(self.phase, Phase::Running | Phase::Reporting(_)) {
            self.first_failure.get_or_insert(job::exit_code(status));
            if matches!(self.phase, Phase::Running) && !self.keep_going {
                self.phase = Phase::Reporting(Instant::now() + GRACE);
            }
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
