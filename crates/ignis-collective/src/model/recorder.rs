//! A rank's last calls. The engine writes them with no lock, and the endpoint thread reads them meanwhile.

#![forbid(unsafe_code)]

use std::fmt;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};
use std::time::{Duration, Instant, SystemTime};

use ignis_os::cpu::ticks;
use serde::{Deserialize, Serialize};

use crate::model::signature::Signature;

const KEPT: u64 = 256;

/// One call, as it is compared between ranks.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Entry {
    /// Counts from 1.
    pub sequence: u64,
    pub signature: Signature,
    /// The digest of this call and all before it.
    pub history: u32,
}

impl Entry {
    /// What every message of the call starts with.
    #[inline]
    pub fn header(self) -> [u64; 3] {
        [self.sequence << 32 | u64::from(self.history), self.signature.code, self.signature.count]
    }
}

#[derive(Default)]
struct Slot {
    code: AtomicU64,
    count: AtomicU64,
    history: AtomicU64,
    /// In ticks; 0 until known.
    began: AtomicU64,
    ended: AtomicU64,
}

/// A ring of calls, with one writer.
pub(crate) struct Calls {
    entered: AtomicU64,
    slots: Box<[Slot; KEPT as usize]>,
}

impl Calls {
    fn new() -> Self {
        Self { entered: AtomicU64::new(0), slots: Box::new(std::array::from_fn(|_| Slot::default())) }
    }

    #[inline]
    fn slot(&self, sequence: u64) -> &Slot {
        &self.slots[(sequence % KEPT) as usize]
    }

    /// The number of the latest call.
    #[inline]
    pub fn entered(&self) -> u64 {
        self.entered.load(Acquire)
    }

    #[inline(always)]
    pub fn enter(&self, signature: Signature) -> Entry {
        let previous = self.entered.load(Relaxed);
        let history = signature.extend(self.slot(previous).history.load(Relaxed) as u32);
        let slot = self.slot(previous + 1);
        // A reader that sees any of the stores below also sees `previous`, and so discards this slot.
        fence(Release);
        slot.code.store(signature.code, Relaxed);
        slot.count.store(signature.count, Relaxed);
        slot.history.store(history.into(), Relaxed);
        slot.began.store(0, Relaxed);
        slot.ended.store(0, Relaxed);
        self.entered.store(previous + 1, Release);
        Entry { sequence: previous + 1, signature, history }
    }

    #[inline]
    pub fn mark_begun(&self, sequence: u64, ticks: u64) {
        self.slot(sequence).began.store(ticks, Relaxed);
    }

    #[inline]
    pub fn mark_ended(&self, sequence: u64, ticks: u64) {
        if self.entered.load(Relaxed) - sequence < KEPT {
            self.slot(sequence).ended.store(ticks, Relaxed);
        }
    }

    /// Up to `most` calls that end with call `last` or the latest, oldest first, with their ticks.
    fn read(&self, last: u64, most: u64) -> Vec<(Entry, u64, u64)> {
        let last = last.min(self.entered());
        let read = |sequence| {
            let slot = self.slot(sequence);
            let signature = Signature { code: slot.code.load(Relaxed), count: slot.count.load(Relaxed) };
            let entry = Entry { sequence, signature, history: slot.history.load(Relaxed) as u32 };
            (entry, slot.began.load(Relaxed), slot.ended.load(Relaxed))
        };
        let mut found: Vec<_> = (last.saturating_sub(most) + 1..=last).map(read).collect();
        fence(Acquire);
        let being_written = self.entered() + 1;
        found.retain(|(entry, ..)| entry.sequence + KEPT > being_written);
        found
    }

    /// Up to `most` calls that end with call `last` or the latest, oldest first.
    pub fn entries(&self, last: u64, most: u64) -> Vec<Entry> {
        self.read(last, most).into_iter().map(|(entry, ..)| entry).collect()
    }
}

pub(crate) struct FlightRecorder {
    pub collectives: Calls,
    pub messages: Calls,
    completed: AtomicU64,
    /// When data was last seen to move, in microseconds since it was opened, or 0 if it has not been.
    moved: AtomicU64,
    opened: (Instant, u64),
}

impl FlightRecorder {
    pub fn new() -> Self {
        Self {
            collectives: Calls::new(),
            messages: Calls::new(),
            completed: AtomicU64::new(0),
            moved: AtomicU64::new(0),
            opened: (Instant::now(), ticks()),
        }
    }

    /// The number of the last collective that ended without failing the communicator.
    pub fn completed(&self) -> u64 {
        self.completed.load(Acquire)
    }

    #[inline]
    pub fn complete(&self, sequence: u64) {
        self.completed.store(sequence, Release);
    }

    /// Notes that the data of some call has moved just now.
    pub fn mark_moved(&self) {
        self.moved.store(self.opened.0.elapsed().as_micros() as u64, Relaxed);
    }

    /// How long ago that was last noted.
    pub fn idle(&self) -> Duration {
        match self.moved.load(Relaxed) {
            0 => Duration::MAX,
            moved => self.opened.0.elapsed().saturating_sub(Duration::from_micros(moved)),
        }
    }

    /// Everything that is kept, oldest first.
    pub fn records(&self) -> Vec<CallRecord> {
        let (now, now_ticks) = (SystemTime::now(), ticks());
        let tick =
            self.opened.0.elapsed().as_secs_f64() / now_ticks.saturating_sub(self.opened.1).max(1) as f64;
        let between = |from: u64, to: u64| Duration::from_secs_f64(to.saturating_sub(from) as f64 * tick);
        let mut records = Vec::new();
        for (calls, numbered) in [(&self.collectives, true), (&self.messages, false)] {
            records.extend(calls.read(u64::MAX, KEPT).into_iter().map(|(entry, began, ended)| CallRecord {
                sequence: numbered.then_some(entry.sequence),
                signature: entry.signature,
                began: if began == 0 { now } else { now - between(began, now_ticks) },
                duration: (ended != 0).then(|| between(began, ended)),
            }));
        }
        records.sort_by_key(|record| record.began);
        records
    }
}

/// One of a rank's recent calls. It displays as `call 7: all_reduce(count 1000, f32, sum)`.
#[derive(Clone, Debug)]
pub struct CallRecord {
    sequence: Option<u64>,
    pub(crate) signature: Signature,
    began: SystemTime,
    duration: Option<Duration>,
}

impl CallRecord {
    /// A collective's number, counting from 1. Sends and receives have none.
    pub fn sequence(&self) -> Option<u64> {
        self.sequence
    }

    /// When it began.
    pub fn began(&self) -> SystemTime {
        self.began
    }

    /// How long it took, or `None` if it is running or failed. Very short calls are not timed, and give zero.
    pub fn duration(&self) -> Option<Duration> {
        self.duration
    }
}

impl fmt::Display for CallRecord {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.sequence {
            Some(sequence) => write!(formatter, "call {sequence}: {}", self.signature),
            None => self.signature.fmt(formatter),
        }
    }
}
