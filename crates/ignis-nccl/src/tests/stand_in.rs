//! Calls skip the driver's pointer queries until the process first uses a GPU.

use std::thread;
use std::time::{Duration, Instant};

use ignis::cuda::{self, Device, DeviceBuffer};
use ignis_cuda_stand_in::harness::{isolated, pointer_queries_of};

use super::*;

const VALUES: [i32; 2] = [3, 4];
const BYTES: usize = size_of_val(&VALUES);
/// Many times as long as Ignis trusts its finding that there is no context. A real driver takes longer to make one.
const MAKING_A_CONTEXT: Duration = Duration::from_millis(10);

fn reduce(input: u64, output: u64, comm: Handle) {
    ok(unsafe { ncclAllReduce(input as _, output as _, VALUES.len(), I32, SUM, comm, STREAM) });
}

fn reduce_on_host(comm: Handle) {
    let mut output = [0; 2];
    reduce(VALUES.as_ptr() as u64, at(&mut output) as u64, comm);
    assert_eq!(output, VALUES);
}

/// Runs `test` on a communicator of one rank that has just made a call with no pointer query.
fn after_a_host_call(test: impl FnOnce(Handle)) {
    isolated("devices=2", || {
        // `ncclCommInitAll` would give the rank a GPU at once.
        let mut comm = Handle::NULL;
        ok(unsafe { ncclCommInitRank(&mut comm, 1, new_id(), 0) });
        assert_eq!(pointer_queries_of(|| reduce_on_host(comm)), 0);
        test(comm);
        destroy(&[comm]);
        unsafe { ignis::raw::free_device_caches() };
    });
}

/// Makes a GPU's primary context current, as the CUDA runtime does, so that Ignis does not hear of it.
fn enter_unseen(ordinal: c_int) {
    let (driver, mut context) = (ignis_cuda::driver().unwrap(), null_mut());
    unsafe { driver.cuDevicePrimaryCtxRetain(&mut context, ordinal) }.unwrap();
    unsafe { driver.cuCtxPushCurrent(context) }.unwrap();
}

/// Returns the address of `VALUES` on the current GPU. There is room for an output after them.
fn allocate_unseen() -> u64 {
    let (driver, mut address) = (ignis_cuda::driver().unwrap(), 0);
    unsafe { driver.cuMemAlloc(&mut address, 2 * BYTES) }.unwrap();
    unsafe { driver.cuMemcpyHtoDAsync(address, VALUES.as_ptr().cast(), BYTES, null_mut()) }.unwrap();
    unsafe { driver.cuCtxSynchronize() }.unwrap();
    address
}

/// The stand-in's GPU memory faults if the CPU touches it, so a call that took it for the host's would crash.
fn assert_recognised(address: u64, ordinal: c_int, comm: Handle) {
    assert_ne!(pointer_queries_of(|| reduce(address, address + BYTES as u64, comm)), 0);
    enter_unseen(ordinal);
    let (driver, mut output) = (ignis_cuda::driver().unwrap(), [0; 2]);
    unsafe { driver.cuMemcpyDtoHAsync(at(&mut output).cast(), address + BYTES as u64, BYTES, null_mut()) }
        .unwrap();
    unsafe { driver.cuCtxSynchronize() }.unwrap();
    assert_eq!(output, VALUES);
    unsafe { driver.cuMemFree(address) }.unwrap();
}

#[test]
fn host_calls_make_no_pointer_queries_while_no_gpu_is_used() {
    after_a_host_call(|comm| {
        assert!(cuda::available());
        let queries = pointer_queries_of(|| {
            let begun = Instant::now();
            while begun.elapsed() < MAKING_A_CONTEXT {
                reduce_on_host(comm);
            }
        });
        assert_eq!(queries, 0);
    });
}

#[test]
fn a_buffer_that_the_calling_thread_allocates_later_is_recognised() {
    after_a_host_call(|comm| {
        enter_unseen(0);
        assert_recognised(allocate_unseen(), 0, comm);
    });
}

#[test]
fn a_buffer_that_another_thread_allocates_later_on_any_gpu_is_recognised() {
    after_a_host_call(|comm| {
        let allocate = || {
            enter_unseen(1);
            thread::sleep(MAKING_A_CONTEXT);
            allocate_unseen()
        };
        let address = thread::spawn(allocate).join().unwrap();
        assert_eq!(Device::current().unwrap(), None);
        assert_recognised(address, 1, comm);
    });
}

#[test]
fn pointers_are_queried_once_ignis_has_allocated_on_another_thread() {
    after_a_host_call(|comm| {
        let allocate = || {
            let stream = cuda::Stream::new(Device::new(0).unwrap()).unwrap();
            DeviceBuffer::from_slice(&stream, &VALUES).unwrap()
        };
        let _buffer = thread::spawn(allocate).join().unwrap();
        assert_ne!(pointer_queries_of(|| reduce_on_host(comm)), 0);
    });
}
