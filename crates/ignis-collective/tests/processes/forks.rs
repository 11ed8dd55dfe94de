//! Forks at many points inside Ignis, and has each child use Ignis.
//!
//! The allocator forks, on whichever thread allocates. In the child that thread never goes on, so the locks that it
//! held stay held, as they would if another thread had forked at that moment.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use ignis::memory::{PinnedMemory, SharedMemory};
use ignis::{Communicator, Op, Result};
use ignis_os::descriptors::StandardError;
use ignis_os::fork::is_postponing;

use crate::job::{Job, all_say, as_rank};

static IS_ARMED: AtomicBool = AtomicBool::new(false);
static FORKS: AtomicUsize = AtomicUsize::new(0);
/// The first allocation of each size forks. Sizes that are not whole words are mostly those of text.
static SEEN: [AtomicBool; 128] = [const { AtomicBool::new(false) }; 128];

struct Forking;

#[global_allocator]
static ALLOCATOR: Forking = Forking;

// SAFETY: the system's allocator does all the work.
unsafe impl GlobalAlloc for Forking {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let is_new = || SEEN.get(layout.size() / 8).is_some_and(|seen| !seen.swap(true, SeqCst));
        // Where Ignis postpones forks, another thread's would have had to wait.
        if IS_ARMED.load(SeqCst) && layout.align() >= 8 && !is_postponing() && is_new() {
            fork_and_wait();
        }
        // SAFETY: the caller keeps the contract of `alloc`.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: the caller keeps the contract of `dealloc`.
        unsafe { System.dealloc(start, layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller keeps the contract of `alloc_zeroed`.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, start: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller keeps the contract of `realloc`.
        unsafe { System.realloc(start, layout, size) }
    }
}

fn fork_and_wait() {
    FORKS.fetch_add(1, SeqCst);
    // SAFETY: the child uses only Ignis and the allocator before it exits, and `status` is a live local.
    unsafe {
        let (child, mut status) = (libc::fork(), -1);
        if child == 0 {
            IS_ARMED.store(false, SeqCst);
            libc::alarm(60);
            let thread = ignis_os::thread::spawn("child", || use_everything().unwrap());
            libc::_exit(i32::from(!thread.is_ok_and(|thread| thread.join().is_ok())));
        }
        libc::waitpid(child, &mut status, 0);
        if status != 0 {
            IS_ARMED.store(false, SeqCst);
            let place = std::backtrace::Backtrace::force_capture();
            StandardError::print_line(&format!(
                "a child ended with status {status:#x}; it was forked at\n{place}"
            ));
            libc::_exit(1);
        }
    }
}

/// Makes and uses two ranks, with each kind of memory.
fn use_everything() -> Result<()> {
    let (mut comms, mut calls) = (Communicator::local(2)?, Vec::new());
    for comm in &mut comms {
        let mut ones = SharedMemory::<u32>::new(1 << 10)?;
        ones.fill(1);
        calls.push(comm.start_all_reduce(ones, Op::Sum)?);
    }
    for call in calls {
        assert!(call.wait()?.iter().all(|&sum| sum == 2));
    }
    Ok(PinnedMemory::new(4096).map(drop)?)
}

#[test]
fn a_child_can_use_ignis_whatever_its_parent_was_doing_at_the_fork() {
    as_rank(|_| {
        IS_ARMED.store(true, SeqCst);
        let outcome = use_everything();
        IS_ARMED.store(false, SeqCst);
        assert!(FORKS.load(SeqCst) > 20);
        outcome
    });
    // This transport has the most threads and locks, and its set-up uses TCP.
    all_say(&Job::new(1).with("IGNIS_TRANSPORT", "rdma").with("IGNIS_LOG", "debug").start_all(), &["ok"]);
}
