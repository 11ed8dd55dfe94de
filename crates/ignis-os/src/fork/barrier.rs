//! Keeps forks apart from short pieces of work that a child could not finish.
//!
//! Either side may hold a lock of the program's that the other needs, so neither waits for ever.

#![forbid(unsafe_code)]

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

const LONGEST_WAIT: Duration = Duration::from_secs(2);

/// How many threads hold a [`Postponed`], and how many are inside `fork`.
static WORKING: AtomicUsize = AtomicUsize::new(0);
static FORKING: AtomicUsize = AtomicUsize::new(0);
static BEGUN: AtomicU64 = AtomicU64::new(0);

thread_local! {
    static DEPTH: Cell<usize> = const { Cell::new(0) };
}

/// Postpones forks until it is dropped, which the thread that made it must do.
#[derive(Debug)]
pub struct Postponed(());

impl Postponed {
    pub fn new() -> Self {
        super::handlers::install();
        if DEPTH.replace(DEPTH.get() + 1) == 0 {
            let enter = || {
                WORKING.fetch_add(1, SeqCst);
                let is_open = FORKING.load(SeqCst) == 0;
                if !is_open {
                    WORKING.fetch_sub(1, SeqCst);
                }
                is_open
            };
            if !wait_until(enter) {
                WORKING.fetch_add(1, SeqCst);
            }
        }
        Self(())
    }
}

impl Drop for Postponed {
    fn drop(&mut self) {
        if DEPTH.replace(DEPTH.get() - 1) == 1 {
            WORKING.fetch_sub(1, SeqCst);
        }
    }
}

/// How many forks this process and its ancestors have begun.
#[cfg(linux)]
pub fn forks_begun() -> u64 {
    super::handlers::install();
    BEGUN.load(SeqCst)
}

fn wait_until(condition: impl Fn() -> bool) -> bool {
    let begun = Instant::now();
    while !condition() {
        if begun.elapsed() > LONGEST_WAIT {
            return false;
        }
        std::thread::sleep(Duration::from_micros(50));
    }
    true
}

/// Whether this thread is postponing forks, so that no other thread could fork now.
pub fn is_postponing() -> bool {
    DEPTH.get() > 0
}

/// The work itself may fork, as a driver does that starts a helper program.
fn own_share() -> usize {
    DEPTH.get().min(1)
}

pub(super) extern "C" fn close() {
    FORKING.fetch_add(1, SeqCst);
    wait_until(|| WORKING.load(SeqCst) <= own_share());
    BEGUN.fetch_add(1, SeqCst);
}

pub(super) extern "C" fn reopen() {
    FORKING.fetch_sub(1, SeqCst);
}

pub(super) fn reset() {
    FORKING.store(0, SeqCst);
    WORKING.store(own_share(), SeqCst);
}
