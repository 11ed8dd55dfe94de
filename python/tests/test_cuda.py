"""These need a GPU, or IGNIS_CUDA_DRIVER set to the stand-in. A driver cannot be forked."""

import array
import ctypes
import multiprocessing
import os

import pytest

import ignis
from ignis.cuda import DeviceMemory
from support import TIME_LIMIT, on_processes


@pytest.fixture(autouse=True)
def needs_a_driver() -> None:
    (problem,) = on_processes(1, lambda _: ignis.cuda.load_error())
    if problem:
        assert "IGNIS_CUDA_DRIVER" not in os.environ, problem
        pytest.skip(problem)


def test_device_memory_checks_its_bounds_and_frees_once() -> None:
    def body(_: int) -> None:
        assert ignis.cuda.devices()[0]["vmm"]
        assert ignis.cuda.pinned_device_prop(0)["location"] == ignis.cuda.device_rw_access(0)["location"]
        with DeviceMemory(64) as memory:
            memory.write(b"hello", 59)
            assert memory.read(offset=58) == b"\0hello"
            for attempt in (
                lambda: memory.read(1, -1),
                lambda: memory.write(b"hello", 60),
                lambda: DeviceMemory(64, 99),
                lambda: DeviceMemory(6, dtype="f32"),
                lambda: DeviceMemory.from_ticket("nonsense"),
            ):
                with pytest.raises(ignis.InvalidArgumentError):
                    attempt()
            lent = memory.__dlpack__()
            with pytest.raises(ignis.InUseError):
                memory.free()
            del lent
        memory.free()
        with pytest.raises(ignis.UsageError, match="freed"):
            memory.read()

    on_processes(1, body)


def test_another_process_maps_exported_memory() -> None:
    exporter, importer = multiprocessing.Pipe()

    def body(rank: int) -> None:
        if rank == 0:
            with DeviceMemory(8) as memory:
                memory.write(b"ping")
                exporter.send(memory.export())
                assert exporter.poll(TIME_LIMIT) and memory.read() == b"pingping"
        else:
            assert importer.poll(TIME_LIMIT)
            with DeviceMemory.from_ticket(importer.recv()) as memory:
                memory.write(memory.read(4), 4)
            importer.send(None)

    on_processes(2, body)


def test_collectives_and_messages_on_gpu_memory() -> None:
    id = ignis.unique_id()

    def body(rank: int) -> None:
        with ignis.Communicator.join(id, rank, 2) as host, host.for_device(0) as comm:
            values, other = DeviceMemory(4000, dtype="f32"), DeviceMemory(4000, dtype="f32")
            values.write(array.array("f", [rank + 1] * 1000))
            with pytest.raises(ValueError, match="for_device"):
                host.all_reduce(values)
            with pytest.raises(ValueError, match="host memory"):
                comm.all_reduce(bytearray(4))
            comm.group(sends=[(values, 1 - rank)], receives=[(other, 1 - rank)])
            comm.all_reduce(values)
            comm.synchronize()
            assert [set(array.array("f", it.read())) for it in (values, other)] == [{3}, {2 - rank}]
            values.free()

    on_processes(2, body)


def write_to_read_only_memory(memory: DeviceMemory) -> None:
    driver = ctypes.CDLL(os.environ.get("IGNIS_CUDA_DRIVER", "libcuda.so.1"))
    context, stream = ctypes.c_void_p(), ctypes.c_void_p()
    address, size = ctypes.c_uint64(memory.device_ptr), ctypes.c_size_t(memory.size)
    gpu_0_may_read = (ctypes.c_int * 3)(1, 0, 1)
    assert driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    assert driver.cuCtxPushCurrent_v2(context) == 0
    assert driver.cuStreamCreate(ctypes.byref(stream), 1) == 0
    assert driver.cuMemSetAccess(address, size, gpu_0_may_read, ctypes.c_size_t(1)) == 0
    assert driver.cuMemsetD8Async(address, 1, size, stream) == 0


def test_a_call_on_a_gpu_that_fails_is_no_success() -> None:
    id = ignis.unique_id()

    def body(rank: int) -> None:
        host = ignis.Communicator.join(id, rank, 2)
        comm = host.for_device(0)
        host.barrier()
        if rank == 0:
            values, victim = DeviceMemory(8), DeviceMemory(2 << 20)
            comm.all_reduce(values)
            write_to_read_only_memory(victim)
            with pytest.raises(ignis.ResourceError, match="GPU of rank 0"):
                comm.synchronize()
        host.barrier()

    on_processes(2, body)
