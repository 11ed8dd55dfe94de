//! The deadlines of connects and accepts. A provider's one thread serves them all.
#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::lock;
use crate::request_table::Liveness;

#[derive(Default)]
pub struct Alarms {
    pending: Mutex<BTreeMap<(Instant, u64), Arc<Liveness>>>,
    next_number: AtomicU64,
}

/// A time at which a queue pair's waiters are woken, unless this has been dropped.
pub struct Alarm {
    alarms: Arc<Alarms>,
    key: (Instant, u64),
}

impl Alarms {
    /// The caller must then wake the thread that calls `ring`.
    pub fn set(self: &Arc<Self>, at: Instant, liveness: &Arc<Liveness>) -> Alarm {
        let key = (at, self.next_number.fetch_add(1, Relaxed));
        lock(&self.pending).insert(key, liveness.clone());
        Alarm { alarms: self.clone(), key }
    }

    /// Wakes the waiters whose time has come, and returns how long it is until the next alarm.
    pub fn ring(&self) -> Option<Duration> {
        loop {
            let mut pending = lock(&self.pending);
            let first = pending.first_entry()?;
            let left = first.key().0.saturating_duration_since(Instant::now());
            if !left.is_zero() {
                return Some(left);
            }
            first.remove().waiters.wake_all();
        }
    }
}

impl Alarm {
    pub fn left(&self) -> Duration {
        self.key.0.saturating_duration_since(Instant::now())
    }

    pub fn is_due(&self) -> bool {
        self.left().is_zero()
    }
}

impl Drop for Alarm {
    fn drop(&mut self) {
        lock(&self.alarms.pending).remove(&self.key);
    }
}
