import ctypes
from typing import Any

import numpy as np
import pytest
import torch

import ignis


def test_pinned_memory_checks_its_bounds_and_frees_once() -> None:
    with ignis.PinnedMemory(64) as memory:
        memory.write(b"hello", offset=59)
        assert (memory.read(5, 59), memory.read(offset=62), memory.size) == (b"hello", b"lo", 64)
        for count, offset in [(1, 64), (-1, 0), (1, -1), (2**64, 0), (2**63, 2**63)]:
            with pytest.raises(ignis.InvalidArgumentError):
                memory.read(count, offset)
        with pytest.raises(ValueError, match="do not fit"):
            memory.write(b"hello", 60)
        assert memory.host_ptr % 4096 == 0
    memory.free()
    assert memory.freed
    for use in (memory.read, lambda: memory.write(b""), lambda: memory.host_ptr, lambda: memoryview(memory)):
        with pytest.raises(ignis.UsageError, match="freed"):
            use()


@pytest.mark.parametrize("size", [0, -1, 2**62])
def test_impossible_sizes_are_errors(size: int) -> None:
    with pytest.raises(ignis.Error, match=str(size)):
        ignis.PinnedMemory(size)


@pytest.mark.parametrize(
    "view",
    [memoryview, lambda it: np.frombuffer(it, "u1"), lambda it: torch.frombuffer(it, dtype=torch.uint8)],
)
def test_viewed_memory_cannot_be_freed(view: Any) -> None:
    memory = ignis.PinnedMemory(64)
    viewed = view(memory)
    viewed[3] = 7
    with pytest.raises(ignis.InUseError):
        memory.free()
    assert memory.read(1, 3) == b"\7"
    del viewed
    memory.free()


def test_a_view_that_does_not_say_so_still_cannot_crash() -> None:
    memory = ignis.PinnedMemory(4096)
    sly = np.ndarray(4096, "u1", buffer=memory)
    memory.free()
    sly[:] = 1
    assert sly.sum() == 4096


def test_memory_in_a_call_cannot_be_freed() -> None:
    (comm,), memory = ignis.Communicator.local(1), ignis.PinnedMemory(2)
    pending = comm.start.receive(memory)
    with pytest.raises(ignis.InUseError):
        memory.free()
    comm.send(b"hi", 0)
    pending.wait()
    assert memory.read() == b"hi"
    memory.free()


def test_a_pointer_passes_to_ctypes_and_keeps_its_pages() -> None:
    with ignis.PinnedMemory(4096) as memory:
        pointer = memory.to_ptr()
        ctypes.memmove(pointer, b"hello", 5)
        assert (pointer.value, memory.read(5)) == (memory.host_ptr, b"hello")
    with pytest.raises(ignis.UsageError, match="freed"):
        memory.to_ptr()
    del memory
    assert ctypes.string_at(pointer, 5) == b"hello"
