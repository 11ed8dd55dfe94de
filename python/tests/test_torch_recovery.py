"""Training through a death: shrink_group and reconfigure."""

import os
import re
import signal
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import ignis
import ignis.torch
from support import free_port, on_processes, run
from torch_support import TIMEOUT, as_ranks, in_group, needs_backend

pytestmark = needs_backend
EXAMPLE = Path(__file__).parents[1] / "examples/recovery.py"


def gathered(value, group=None):
    values = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values


def lose(victim):
    """Ends a rank, once every other has finished its calls so far, and lets the others' next call fail."""
    rank, size = dist.get_rank(), dist.get_world_size()
    if rank == victim:
        for other in set(range(size)) - {victim}:
            dist.recv(torch.ones(1), other)
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(ignis.RankLostError):
        dist.isend(torch.ones(1), victim)
        dist.barrier()


def check_ddp():
    model = DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
    model(torch.tensor([float(dist.get_rank())])).backward()
    assert model.module.weight.grad.item() == pytest.approx((dist.get_world_size() - 1) / 2)


@pytest.mark.parametrize("flags", ["SHRINK_DEFAULT", "SHRINK_ABORT"])
def test_shrink_group_after_each_of_two_deaths(flags):
    def body(rank):
        for victim, left in [(1, [0, 2, 3]), (2, [0, 2])]:
            lose(victim)
            dist.shrink_group([victim], shrink_flags=getattr(dist.distributed_c10d, flags))
            assert gathered(rank) == left
            assert dist.get_process_group_ranks(dist.group.WORLD) == list(range(len(left)))
            assert gathered(rank, dist.new_group()) == left
            check_ddp()

    in_group(body, dying=[1, 3], ranks=4)


@as_ranks(ranks=4)
def test_shrink_group_leaves_out_a_live_rank_of_a_subgroup(rank):
    group = dist.new_group([1, 2, 3])
    if rank in (1, 3):
        group = dist.shrink_group([1], group)
        assert gathered(rank, group) == dist.get_process_group_ranks(group) == [1, 3]
    dist.barrier()


@as_ranks(ranks=4, dying=[1, 2])
def test_shrink_group_names_a_lost_rank_that_was_not_listed(rank):
    others = dist.new_group([0, 1, 3])
    if rank == 2:
        dist.recv(torch.ones(1), 1)
        os.kill(os.getpid(), signal.SIGKILL)
    dist.barrier(others)
    if rank == 1:
        dist.send(torch.ones(1), 2)
        with pytest.raises(ignis.RankLostError):
            dist.recv(torch.ones(1), 2)
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(ignis.RankLostError, match=r"exclude \[1, 2\]") as raised:
        dist.shrink_group([2])
    assert raised.value.ranks == (1,)
    dist.shrink_group([1, 2])
    assert gathered(rank) == [0, 3]


def test_the_survivors_outlive_the_store_of_rank_0():
    address = f"tcp://127.0.0.1:{free_port()}"

    def body(rank):
        dist.init_process_group("ignis", address, TIMEOUT, 4, rank)
        for left in ([1, 2, 3], [2, 3]):
            lose(0)
            assert ignis.torch.error().ranks == (0,)
            ignis.torch.shrink()
            assert gathered(rank, dist.new_group()) == left
        dist.destroy_process_group()

    on_processes(4, body, dying=[0, 1])


@pytest.mark.parametrize(
    ("first", "step", "after"),
    [
        (0, "store_for", False),
        (0, "_serve", False),
        (0, "_serve", True),
        (0, "store_for", True),
        (1, "store_for", False),
        (1, "store_for", True),
    ],
)
def test_the_rank_that_is_to_serve_the_store_dies_during_a_shrink(first, step, after):
    address, second = f"tcp://127.0.0.1:{free_port()}", 1 - first
    module = ignis.torch._recovery if step == "store_for" else ignis.torch._store
    original = getattr(module, step)

    def die(*arguments):
        if after:
            original(*arguments)
        os.kill(os.getpid(), signal.SIGKILL)

    def body(rank):
        # A dial to a dead rank would outlast the test's patience.
        dist.init_process_group("ignis", address, timedelta(hours=1), 4, rank)
        lose(first)
        if rank == second:
            setattr(module, step, die)
        ignis.torch.shrink()
        # A survivor that sees the second death before its shrink has returned is done in one call.
        if dist.get_world_size() == 3:
            with pytest.raises(ignis.RankLostError):
                dist.barrier()
            ignis.torch.shrink()
        assert gathered(rank, dist.new_group()) == [2, 3]
        dist.destroy_process_group()

    on_processes(4, body, dying=[0, 1])


@as_ranks
def test_a_stuck_rank_is_left_out_by_name(rank):
    others, store = dist.new_group([0, 2]), dist.distributed_c10d._get_default_store()
    if rank == 1:
        return store.wait(["ended"])
    dist.barrier(others)
    with pytest.raises(ignis.TimedOutError):
        dist.group.WORLD._get_backend(torch.device("cpu")).monitored_barrier(timedelta(seconds=2))
    dist.shrink_group(list(ignis.torch.error().ranks))
    assert gathered(rank) == [0, 2]
    store.set("ended", "")


@as_ranks
def test_a_receive_that_nothing_matches_does_not_hold_up_a_shrink(rank):
    if rank != 1:
        work = dist.irecv(torch.ones(1), 2 - rank)
        dist.shrink_group([1])
        with pytest.raises(ignis.Error):
            work.wait()
        assert gathered(rank) == [0, 2]


@as_ranks
def test_a_group_that_lost_nobody_works_again(rank):
    with pytest.raises(ignis.MismatchError):
        dist.all_reduce(torch.ones(1 + rank))
    assert ignis.torch.shrink() is dist.group.WORLD
    assert gathered(rank) == [0, 1, 2] and not ignis.torch.error()


@pytest.mark.parametrize("dying", [[], [2]])
def test_groups_can_be_made_after_a_failure_that_stopped_some_ranks_short(dying):
    def body(rank):
        if rank == 0:
            dist.new_group([0])
        if dying:
            lose(*dying)
        else:
            with pytest.raises(ignis.MismatchError):
                dist.all_reduce(torch.ones(1 + rank))
        assert len(set(gathered(ignis.torch.shrink().group_name))) == 1
        group = dist.new_group(timeout=timedelta(seconds=20))
        assert gathered(group.group_name, group) == [group.group_name] * (3 - len(dying))

    in_group(body, dying)


def test_the_example_ends_with_the_same_parameters_on_all_survivors():
    program = f"{sys.executable} -m ignis run -n 4 --keep-going -- {sys.executable} {EXAMPLE} 0 2; true"
    output = run("sh", "-c", program).stdout
    digests = re.findall(r"2 ranks finished step 100 with parameters (\w+)", output)
    assert len(digests) == 2 and digests[0] == digests[1], output


@as_ranks(ranks=4, dying=[1], enable_reconfigure=True)
def test_reconfigure_loses_a_rank_and_takes_in_another(rank):
    c10d, store = dist.distributed_c10d, dist.group.WORLD.get_group_store()
    assert c10d._supports_reconfigure()
    with pytest.raises(ignis.UsageError, match="reconfigure"):
        dist.all_reduce(torch.ones(1))
    store.set(f"handle {rank}", c10d._get_reconfigure_handle())
    handles = [store.get(f"handle {each}").decode() for each in range(4)]
    if rank != 3:
        c10d._reconfigure(1, set(handles[:3])).wait()
        assert gathered(rank) == [0, 1, 2]
        lose(1)
    order = [3, 2, 0]
    for words, uuid, wrong in [
        ("not listed", 2, [handles[1]]),
        ("twice", 2, handles * 2),
        ("not a", 2, ["x"]),
    ]:
        with pytest.raises(ValueError, match=words):
            c10d._reconfigure(uuid, wrong)
    c10d._reconfigure(2, [handles[each] for each in order], timeout=timedelta(seconds=100)).wait()
    assert (dist.get_rank(), dist.get_world_size(), gathered(rank)) == (order.index(rank), 3, order)
    check_ddp()
    with pytest.raises(ValueError, match="already used"):
        c10d._reconfigure(2, handles)
