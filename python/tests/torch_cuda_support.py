"""What the tests of the backend on CUDA tensors share.

With IGNIS_TEST_GPU=1 they run on a GPU, which the ranks share. Otherwise they need IGNIS_CUDA_DRIVER set to
the stand-in, and run on `cuda_double`. A driver cannot be forked, so only the ranks touch CUDA.
"""

import contextlib
import ctypes
import functools
import os
import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import cuda_double
from ignis.torch import _routes
from ignis.torch._communicators import backend_of
from torch_support import in_group

IS_REAL = os.environ.get("IGNIS_TEST_GPU") == "1"
GPU, SECOND_GPU = torch.device("cuda", 0), torch.device("cuda", 1)
BRIEF = timedelta(seconds=0.1)

needs_cuda = pytest.mark.skipif(
    not IS_REAL and "IGNIS_CUDA_DRIVER" not in os.environ, reason="it needs IGNIS_TEST_GPU=1 or the stand-in"
)


def full(value, count=4, device=GPU):
    return torch.full((count,), float(value)).to(device)


def read(tensor):
    """As any use of a result, it waits only for the current stream."""
    return tensor.cpu().tolist()


def strided(*values):
    return torch.tensor([[float(it), -1.0] for it in values]).to(GPU)[:, 0]


def start_cuda():
    if not IS_REAL:
        cuda_double.install()
    # A kernel's first launch waits for the whole GPU, which many of these tests hold up on purpose.
    tensor = strided(1, 2)
    tensor.copy_(tensor.contiguous())
    torch.cat([full(0, 1) for _ in range(3)])
    read(tensor)


def on_gpus(body, ranks=2, dying=(), **variables):
    def run(rank):
        start_cuda()
        # On a busy machine, a first message would otherwise go through the host now and then.
        _routes.PATIENCE_SECONDS = 60
        return body(rank)

    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        return in_group(run, dying, ranks=ranks)


def as_gpu_ranks(body=None, **options):
    if body is None:
        return functools.partial(as_gpu_ranks, **options)

    def test():
        on_gpus(body, **options)

    return test


def backend():
    """Its Works are the Python objects themselves, whose futures are the double's."""
    return backend_of(dist.group.WORLD, GPU)


def meet():
    """Unlike a barrier, it does not wait for the GPU."""
    dist.all_reduce(torch.zeros(1))


def connect():
    """Makes the first collective, which blocks."""
    tensor = full(1)
    dist.all_reduce(tensor)
    assert read(tensor) == [dist.get_world_size()] * 4
    meet()


@contextlib.contextmanager
def stalled(device=GPU):
    """Holds up the current stream for the length of the block, which must not wait for it."""
    word, address = ctypes.POINTER(ctypes.c_uint32)(), ctypes.c_uint64()
    cuda_double.driver(device, "cuMemHostAlloc", ctypes.byref(word), ctypes.c_size_t(4), 1 | 2)
    cuda_double.driver(device, "cuMemHostGetDevicePointer_v2", ctypes.byref(address), word, 0)
    word[0], stream = 0, ctypes.c_void_p(torch.cuda.current_stream(device).cuda_stream)
    cuda_double.driver(device, "cuStreamWaitValue32_v2", stream, address, 1, 0)
    rescue = threading.Timer(20, word.__setitem__, (0, 1))
    rescue.start()
    try:
        yield
        assert word[0] == 0, "the CPU waited for the stream"
    finally:
        word[0] = 1
        rescue.cancel()


@contextlib.contextmanager
def after_rank_0(rank):
    """The other ranks begin the block only once rank 0 has finished it."""
    if rank != 0:
        meet()
    yield
    if rank == 0:
        meet()
