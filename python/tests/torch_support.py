"""Runs a test as the ranks of a PyTorch job."""

import contextlib
import functools
import multiprocessing
import tempfile
import time
from datetime import timedelta

import pytest
import torch._dynamo  # noqa: F401  (or every forked rank would spend seconds on it)
import torch.distributed as dist

import ignis.torch  # noqa: F401
from ignis.torch._features import HAS_PYTHON_BACKENDS
from support import on_processes

RANKS = 3
TIMEOUT = timedelta(seconds=120)

needs_backend = pytest.mark.skipif(not HAS_PYTHON_BACKENDS, reason="Python cannot subclass Backend here")
needs_no_backend = pytest.mark.skipif(HAS_PYTHON_BACKENDS, reason="it is about releases before 2.14")

_kept_groups = []


def new_gloo_group(ranks=None):
    """Returns a Gloo group that is never freed.

    On PyTorch 2.6, Gloo's destructor holds the GIL and joins a thread that may need it to free a tensor.
    """
    _kept_groups.append(dist.new_group(ranks, backend="gloo"))
    return _kept_groups[-1]


@contextlib.contextmanager
def file_stores():
    """Gives a function with which each rank opens the same new store."""
    with tempfile.TemporaryDirectory() as folder:
        yield lambda: dist.FileStore(f"{folder}/store", -1)


def in_group(body, dying=(), backend="ignis", ranks=RANKS, **options):
    with file_stores() as store:

        def run(rank):
            dist.init_process_group(
                backend, store=store(), rank=rank, world_size=ranks, timeout=TIMEOUT, **options
            )
            result = body(rank)
            dist.destroy_process_group()
            return result

        return on_processes(ranks, run, dying)


def seconds_to_end(body, ending):
    """How long two ranks take to run `body` and exit. They "destroy" the group first, or just "exit"."""

    def run(rank):
        dist.init_process_group("ignis", store=store(), rank=rank, world_size=2, timeout=TIMEOUT)
        body(rank)
        if ending == "destroy":
            dist.destroy_process_group()

    with file_stores() as store:
        begun = time.monotonic()
        ranks = [multiprocessing.get_context("fork").Process(target=run, args=(it,)) for it in range(2)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(TIMEOUT.total_seconds() / 4)
            process.kill()
            process.join()
        assert [process.exitcode for process in ranks] == [0, 0]
        return time.monotonic() - begun


def as_ranks(body=None, **options):
    if body is None:
        return functools.partial(as_ranks, **options)

    def test():
        in_group(body, **options)

    return test
