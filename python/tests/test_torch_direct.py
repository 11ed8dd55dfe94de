"""Blocking calls on plain CPU tensors go straight to the library, and must act as the general steps do."""

import os
import signal
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import pytest
import torch
import torch.distributed as dist

import ignis
from ignis.torch._features import ENDED_WORK
from torch_support import RANKS, as_ranks

pytestmark = pytest.mark.skipif(ENDED_WORK is None, reason="this release needs a Work for each call")

c10d = torch._C._distributed_c10d


def backend() -> Any:
    return dist.group.WORLD._get_backend(torch.device("cpu"))


def is_direct(call: Callable[..., object], *arguments: Any, **keywords: Any) -> bool:
    """Makes the call, which must add one to the sequence number whichever way it goes."""
    direct, number = backend()._comms.direct.count, backend()._get_sequence_number_for_group()
    call(*arguments, **keywords)
    assert backend()._get_sequence_number_for_group() == number + 1
    return bool(backend()._comms.direct.count > direct)


def blocking(options: Any) -> Any:
    options.asyncOp = False
    return options


@as_ranks
def test_plain_tensors_go_directly_and_keep_their_version(rank: int) -> None:
    whole = torch.zeros(2 + RANKS)
    own, block = torch.tensor([rank + 1.0]), whole[1:-1]
    assert is_direct(dist.all_gather_into_tensor, block, own) and whole.tolist() == [0, 1, 2, 3, 0]
    assert is_direct(dist.all_reduce, block) and whole.tolist() == [0, 3, 6, 9, 0]
    assert is_direct(dist.reduce_scatter_tensor, own, block) and own.item() == 9 * (rank + 1)
    assert is_direct(dist.reduce, own, 1, dist.ReduceOp.MIN) and own.item() == [9, 9, 27][rank]
    assert is_direct(dist.broadcast, own, 2) and own.item() == 27
    assert is_direct(dist.all_reduce, torch.empty(0))
    assert own._version == whole._version == 0


@as_ranks
def test_other_calls_take_the_general_steps(rank: int) -> None:
    class Subclass(torch.Tensor):
        pass

    for tensor in [
        torch.ones(2, 3).T,
        torch.nn.Parameter(torch.ones(2)),
        torch.ones(2).as_subclass(Subclass),
        torch.ones(2).to_sparse(),
    ]:
        assert not is_direct(dist.all_reduce, tensor) and (tensor.to_dense() == RANKS).all()
    assert not is_direct(dist.all_reduce, halved := torch.ones(1), dist._make_nccl_premul_sum(0.5))
    assert halved.item() == RANKS / 2
    overlapped = torch.full((RANKS,), rank)
    assert not is_direct(dist.all_gather_into_tensor, overlapped, overlapped[:1])
    assert overlapped.tolist() == [0, 1, 2]


@as_ranks
def test_a_lazy_view_on_one_rank_meets_direct_calls_on_the_others(rank: int) -> None:
    # The dispatcher would resolve these views before the backend saw them.
    for lazy in [torch._neg_view(torch.tensor([-1.0])), torch.tensor([-1j]).conj()]:
        tensor, expected = lazy if rank == 0 else lazy.clone(), RANKS * lazy.item()
        assert is_direct(backend().allreduce, [tensor], blocking(c10d.AllreduceOptions())) == (rank != 0)
        assert tensor.item() == expected


@as_ranks
def test_a_direct_call_follows_those_in_flight(rank: int) -> None:
    tensor = torch.ones(100_000)
    works = [dist.all_reduce(tensor, async_op=True) for _ in range(2)]
    assert is_direct(dist.all_reduce, tensor) and (tensor == RANKS**3).all()
    assert all(work.is_completed() for work in works)


@as_ranks
def test_a_bad_call_is_reported_and_counted_once(rank: int) -> None:
    freed = torch.ones(8)[4:]
    freed.untyped_storage().resize_(28)
    gathering = blocking(c10d.AllgatherOptions())
    for words, call in [
        ("storage", lambda: dist.all_reduce(freed)),
        ("storage", lambda: dist.all_gather_into_tensor(torch.ones(4 * RANKS), freed)),
        ("booleans have no", lambda: dist.all_reduce(torch.tensor([True]), dist.ReduceOp.AVG)),
        ("integers", lambda: dist.all_reduce(torch.ones(1), dist.ReduceOp.BOR)),
        ("holds", lambda: backend().all_gather_single(torch.ones(RANKS), torch.ones(1).int(), gathering)),
        ("one tensor", lambda: backend().allreduce([freed, freed], blocking(c10d.AllreduceOptions()))),
    ]:
        number = backend()._get_sequence_number_for_group()
        with pytest.raises(ignis.InvalidArgumentError, match=words):
            call()
        assert backend()._get_sequence_number_for_group() == number + 1
        assert is_direct(dist.all_reduce, count := torch.ones(1)) and count.item() == RANKS


@as_ranks
def test_the_timeout_in_the_options_holds(rank: int) -> None:
    group, options = dist.new_group(), blocking(c10d.AllreduceOptions())
    options.timeout = timedelta(seconds=0.2)
    if rank != 2:
        begun = time.monotonic()
        with pytest.raises(ignis.TimedOutError, match="rank 2"):
            backend().allreduce([torch.ones(1)], options)
        assert time.monotonic() - begun < 60 and backend()._comms.direct.count == 1
    dist.barrier(group)


@as_ranks(ranks=2)
def test_other_threads_run_during_a_wait_and_ctrl_c_ends_it(rank: int) -> None:
    group = dist.new_group()

    def interrupt() -> None:
        while not backend()._comms.direct.count:
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGINT)

    if rank == 0:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=interrupt).start()
        with pytest.raises(KeyboardInterrupt):
            dist.all_reduce(torch.ones(1))
    dist.barrier(group)
