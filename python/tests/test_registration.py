"""`ignis.register`."""

import gc
import weakref

import numpy as np
import pytest

import ignis
from ignis import _native

COUNT = 1 << 18


def bytes_read_in_a_broadcast(ranks: list[ignis.Communicator], buffers: list) -> int:
    before = _native.rdma_bytes_read()
    for pending in [comm.start.broadcast(buffer) for comm, buffer in zip(ranks, buffers, strict=True)]:
        pending.wait()
    return _native.rdma_bytes_read() - before


def over_rdma() -> list[ignis.Communicator]:
    gc.collect()
    addresses = ["127.0.0.1"]
    return ignis.Communicator.local(2, transport="rdma", rdma_provider="soft", rdma_addresses=addresses)


def test_an_array_is_read_in_place_while_it_is_registered() -> None:
    ranks, arrays = over_rdma(), [np.arange(COUNT, dtype=np.int32), np.zeros(COUNT, np.int32)]
    with ignis.register(arrays[0]):
        assert bytes_read_in_a_broadcast(ranks, arrays) == 4 * COUNT
    assert (arrays[1] == np.arange(COUNT)).all()
    assert bytes_read_in_a_broadcast(ranks, arrays) == 0


def test_a_registered_tensor_is_read_in_place_and_cannot_be_freed() -> None:
    torch = pytest.importorskip("torch")
    tensors = [torch.full((COUNT,), value, dtype=torch.bfloat16) for value in (3, 0)]
    with ignis.register(tensors[0]):
        assert bytes_read_in_a_broadcast(over_rdma(), tensors) == 2 * COUNT
        with pytest.raises(RuntimeError, match="not resizable"):
            tensors[0].untyped_storage().resize_(0)
    assert (tensors[1] == 3).all()
    with pytest.raises(ignis.InvalidArgumentError, match="contiguous"):
        ignis.register(tensors[0][::2])


def test_a_registration_keeps_its_buffer_until_it_is_closed() -> None:
    array = np.zeros(COUNT)
    registration, alive = ignis.register(array), weakref.ref(array)
    del array
    assert alive() is not None
    registration.close()
    registration.close()
    assert alive() is None
