use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;
use std::{ptr, thread};

use ignis_cuda_stand_in::harness::{self, Gate, isolated};
use ignis_memory::cuda::{self, Allocation, Device, DeviceBuffer, Pinned, Stream};
use ignis_memory::{Error, PinnedMemory, PinnedPool, Pinning};

use crate::stream_on;

fn hold_up(stream: &Stream) -> Gate {
    // SAFETY: the stream is live.
    unsafe { Gate::close(stream.as_raw()) }
}

#[test]
fn a_buffer_starts_zeroed_and_keeps_what_is_written() {
    isolated("", || {
        let stream = stream_on(0);
        for allocation in [Allocation::Plain, Allocation::Shareable] {
            let mut buffer = DeviceBuffer::<u32>::allocate(&stream, 5, allocation).unwrap();
            buffer.write(&stream, &[7, 8], 3).unwrap();
            buffer.copy_from(&stream, &DeviceBuffer::from_slice(&stream, &[9]).unwrap(), 1).unwrap();
            assert_eq!(buffer.to_vec(&stream).unwrap(), [0, 9, 0, 7, 8]);
            assert_eq!(
                DeviceBuffer::<u8>::allocate(&stream, 0, allocation).unwrap().to_vec(&stream).unwrap(),
                []
            );
        }
        assert_eq!(Device::current().unwrap(), None, "the caller's context is left alone");
    });
}

#[test]
fn code_that_queues_a_use_may_use_the_buffer_again_and_panic() {
    isolated("", || {
        let (outer, inner) = (stream_on(0), stream_on(0));
        let source = DeviceBuffer::from_slice(&outer, &[1u8]).unwrap();
        let mut copy = DeviceBuffer::from_slice(&outer, &[0u8]).unwrap();
        let gate = hold_up(&inner);
        let queue = || -> Result<(), Error> {
            copy.copy_from(&inner, &source, 0)?;
            panic!("as a subscriber might")
        };
        assert!(catch_unwind(AssertUnwindSafe(|| source.using(&outer, queue))).is_err());
        assert!(!outer.is_idle().unwrap(), "the buffer's last use must lie behind the copy");
        gate.open();
        source.synchronize().unwrap();
        assert_eq!(copy.to_vec(&outer).unwrap(), [1]);
    });
}

#[test]
fn bad_requests_are_refused_and_lose_nothing() {
    isolated("", || {
        let stream = stream_on(0);
        let mut buffer = DeviceBuffer::from_slice(&stream, &[1u16, 2]).unwrap();
        for offset in [1, 3, usize::MAX] {
            assert!(matches!(buffer.write(&stream, &[5, 5], offset), Err(Error::OutOfBounds { .. })));
            assert!(matches!(buffer.read(&stream, &mut [5, 5], offset), Err(Error::OutOfBounds { .. })));
        }
        let refused = buffer.start_write(&stream, PinnedMemory::new(5).unwrap(), 0).unwrap_err();
        assert!(matches!(refused.error, Error::OutOfBounds { .. }));
        let mut freed = refused.buffer;
        freed.free();
        assert!(matches!(buffer.start_read(&stream, freed, 0).unwrap_err().error, Error::Freed));
        assert_eq!(buffer.to_vec(&stream).unwrap(), [1, 2]);

        assert!(matches!(Device::new(999), Err(Error::NoSuchDevice { .. })));
        for allocation in [Allocation::Plain, Allocation::Shareable] {
            let huge = DeviceBuffer::<u8>::allocate(&stream, 1 << 42, allocation);
            assert!(matches!(huge, Err(Error::OutOfDeviceMemory { .. })), "{huge:?}");
            assert!(DeviceBuffer::<u64>::allocate(&stream, usize::MAX, allocation).is_err());
        }
    });
}

#[test]
fn copies_return_at_once_and_are_ordered_across_streams() {
    isolated("", || {
        let (first, second) = (stream_on(0), stream_on(0));
        let mut buffer = DeviceBuffer::<u8>::zeroed(&first, 4096).unwrap();
        let (mut source, target) = (PinnedMemory::new(4096).unwrap(), Pinned::new(vec![0u32; 1024]).unwrap());
        assert_eq!((source.pinning(), source.host_ptr() as usize % 4096), (Pinning::Cuda, 0));
        assert!(source.iter().all(|&byte| byte == 0));
        source.fill(1);

        let gate = hold_up(&first);
        let writing = buffer.start_write(&first, source, 0).unwrap();
        let reading = buffer.start_read(&second, target, 0).unwrap();
        thread::sleep(Duration::from_millis(50));
        let finished_early = writing.is_complete() || reading.is_complete();
        gate.open();
        assert!(!finished_early);
        assert_eq!(reading.wait().unwrap().into_inner(), [0x0101_0101; 1024]);
    });
}

#[test]
fn dropping_both_ends_of_a_copy_in_flight_is_safe() {
    isolated("", || {
        let (stream, pool) = (stream_on(0), PinnedPool::new(1 << 20));
        let buffer = DeviceBuffer::<u8>::allocate(&stream, 4096, Allocation::Shareable).unwrap();
        let mut target = pool.take(4096).unwrap();
        target.fill(1);
        let gate = hold_up(&stream);
        let reading = buffer.start_read(&stream, target, 0).unwrap();
        thread::scope(|scope| {
            scope.spawn(|| drop(buffer));
            scope.spawn(|| drop(reading));
            thread::sleep(Duration::from_millis(50));
            let idle = pool.idle_bytes();
            gate.open();
            assert_eq!(idle, 0, "the memory went back to the pool while the copy was waiting");
        });
        assert_eq!(*pool.take(4096).unwrap(), [0; 4096]);
    });
}

#[test]
fn a_pool_reuses_blocks_and_keeps_to_its_limit() {
    isolated("", || {
        let pool = PinnedPool::new(64 << 10);
        let address = pool.take(10_000).unwrap().as_ptr();
        let again = pool.take(9_000).unwrap();
        assert_eq!((again.as_ptr(), again.len(), again.pinning()), (address, 9_000, Pinning::Cuda));
        drop([32 << 10, 32 << 10, 32 << 10, 1 << 20].map(|size| pool.take(size).unwrap()));
        assert_eq!(pool.idle_bytes(), 64 << 10);
        pool.clear();
        assert_eq!(pool.idle_bytes(), 0);
        assert!(matches!(pool.take(0), Err(Error::Empty)));
        assert!(matches!(pool.take(usize::MAX), Err(Error::OutOfMemory { .. })));
    });
}

#[test]
fn addresses_are_told_apart() {
    isolated("", || {
        let stream = stream_on(0);
        let (buffer, pinned) =
            (DeviceBuffer::<u8>::zeroed(&stream, 100).unwrap(), PinnedMemory::new(8).unwrap());
        assert_eq!(cuda::locate(buffer.device_ptr() + 40).unwrap().device, stream.device());
        for host in [pinned.host_ptr().cast_const(), [0u8].as_ptr(), ptr::null()] {
            assert!(cuda::locate(host as u64).is_none());
        }
    });
}

#[test]
fn without_a_driver_every_call_gives_the_reason() {
    if harness::role().is_none() {
        return harness::Process::start(harness::again("main").env("IGNIS_CUDA_DRIVER", "none")).succeeds();
    }
    assert!(!cuda::available());
    let reason = cuda::load_error().unwrap();
    let refused = Pinned::new(vec![1u8]).unwrap_err();
    assert_eq!(refused.buffer, [1]);
    for error in [Device::new(0).unwrap_err(), Device::current().unwrap_err(), refused.error] {
        assert!(matches!(error, Error::NoCuda { .. }) && error.to_string().contains(&reason), "{error}");
    }
    assert_eq!(PinnedMemory::new(8).unwrap().pinning(), Pinning::Os);
    let properties = cuda::pinned_device_prop(3, true).unwrap();
    assert_eq!(
        (properties.location, properties.allocFlags.gpuDirectRDMACapable),
        (cuda::device_location(3), 1)
    );
    assert_eq!(properties.win32HandleMetaData.is_null(), cfg!(unix));
}

mod stand_in {
    use super::*;

    fn unavailable(machine: &str, because: &str) {
        isolated(machine, || {
            assert!(cuda::load_error().unwrap().contains(because), "{:?}", cuda::load_error())
        });
    }

    #[test]
    fn a_driver_with_no_gpu_is_explained() {
        unavailable("devices=0", "finds no GPU");
    }

    #[test]
    fn the_toolkits_stub_is_explained() {
        unavailable("init-result=34", "stub");
    }

    #[test]
    fn an_old_driver_is_explained() {
        unavailable("version=11080", "supports CUDA 11.8");
    }

    #[test]
    fn the_os_pins_what_the_driver_will_not() {
        isolated("no-pinning", || assert_eq!(PinnedMemory::new(8).unwrap().pinning(), Pinning::Os));
    }

    #[test]
    fn missing_features_are_named() {
        isolated("no-vmm no-ipc", || {
            let stream = stream_on(0);
            let error = DeviceBuffer::<u8>::allocate(&stream, 1, Allocation::Shareable).unwrap_err();
            assert!(error.to_string().contains("does not support shareable VMM memory"), "{error}");
            let error = DeviceBuffer::<u8>::zeroed(&stream, 1).unwrap().ipc_handle().unwrap_err();
            assert!(error.to_string().contains("does not support legacy IPC"), "{error}");
        });
    }

    #[test]
    fn another_gpus_stream_is_refused() {
        isolated("", || {
            let (own, other) = (stream_on(0), stream_on(1));
            let buffer = DeviceBuffer::<u8>::zeroed(&own, 1).unwrap();
            assert!(matches!(buffer.to_vec(&other), Err(Error::WrongDevice { .. })));
            // SAFETY: the stream is live.
            let borrowed = unsafe { Stream::from_raw(own.device(), other.as_raw()) };
            assert!(matches!(borrowed, Err(Error::ForeignStream { .. })));
        });
    }

    /// The other tests lean on the audit, so check that it notices.
    #[test]
    fn the_audit_sees_leaks_and_forbidden_writes() {
        if harness::role().is_none() {
            return isolated("", || {});
        }
        let stream = stream_on(0);
        let buffer = DeviceBuffer::<u8>::allocate(&stream, 8, Allocation::Shareable).unwrap();
        assert!(harness::audit().live.contains(&"mapping".into()));
        let view = buffer.export().unwrap().import_read_only::<u8>(stream.device()).unwrap();
        let driver = stream.device().enter().unwrap();
        // SAFETY: the address is mapped; the write is meant to fault on the device.
        unsafe { driver.cuMemsetD8Async(view.device_ptr(), 1, 8, stream.as_raw()).unwrap() };
        assert!(stream.synchronize().unwrap_err().to_string().contains("CUDA_ERROR_ILLEGAL_ADDRESS"));
        assert_eq!(harness::audit().violations.len(), 1);
    }
}
