//! What tests can ask of the stand-in, beyond the driver's own calls.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use crate::machine::MOST_DEVICES;
use crate::{space, stream};

thread_local!(static OPERATIONS: Cell<u64> = const { Cell::new(0) });
thread_local!(static POINTER_QUERIES: Cell<u64> = const { Cell::new(0) });
static RUNNING: [AtomicU64; MOST_DEVICES] = [const { AtomicU64::new(0) }; MOST_DEVICES];
static HELD: [AtomicBool; MOST_DEVICES] = [const { AtomicBool::new(false) }; MOST_DEVICES];

#[repr(C)]
pub enum Probe {
    Operations,
    RunningKernels,
    Bytes,
    HoldKernels,
    ReleaseKernels,
    PointerQueries,
}

pub fn count_operation() {
    OPERATIONS.set(OPERATIONS.get() + 1);
}

pub fn count_pointer_query() {
    POINTER_QUERIES.set(POINTER_QUERIES.get() + 1);
}

pub fn as_kernel<T>(device: usize, run: impl FnOnce() -> T) -> T {
    stream::wait_until(|| !HELD[device].load(SeqCst));
    RUNNING[device].fetch_add(1, SeqCst);
    let result = run();
    RUNNING[device].fetch_sub(1, SeqCst);
    result
}

#[unsafe(no_mangle)]
extern "C" fn ignis_stand_in_probe(question: Probe, device: usize) -> u64 {
    match question {
        Probe::Operations => OPERATIONS.get(),
        Probe::RunningKernels => RUNNING[device].load(SeqCst),
        Probe::Bytes => space::bytes_on(device),
        Probe::HoldKernels => HELD[device].swap(true, SeqCst).into(),
        Probe::ReleaseKernels => HELD[device].swap(false, SeqCst).into(),
        Probe::PointerQueries => POINTER_QUERIES.get(),
    }
}
