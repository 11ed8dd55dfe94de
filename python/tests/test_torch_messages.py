"""Sends and receives that nobody waits for: when their timeouts run, and how a group ends with them."""

import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import ignis
from ignis.torch._features import HAS_PYTHON_BACKENDS
from torch_support import TIMEOUT, as_ranks, seconds_to_end

BRIEF = timedelta(seconds=0.2)
#: A send of this many elements ends only once its receive has begun.
LARGE = 1 << 20


def backend(group):
    return group._get_backend(torch.device("cpu")) if HAS_PYTHON_BACKENDS else group


def impatient_group():
    group = dist.new_group()
    dist.barrier(group)
    backend(group).set_timeout(BRIEF)
    return group


@as_ranks(ranks=2)
def test_a_timeout_runs_only_during_a_wait_which_can_have_a_longer_one(rank):
    group, received = impatient_group(), torch.zeros(LARGE)
    post = [
        lambda: dist.irecv(received, 1 - rank, group),
        lambda: dist.isend(torch.ones(LARGE), 1 - rank, group),
    ]
    if rank == 1:
        time.sleep(3 * BRIEF.total_seconds())
    for work in [each() for each in post]:
        work.wait(timedelta(seconds=100))
    assert received.sum() == LARGE
    backend(group).set_timeout(timedelta(seconds=100))


@as_ranks(ranks=2)
def test_each_kind_of_wait_for_a_message_times_out(rank):
    group = impatient_group()
    for wait in (lambda work: work.wait(), lambda work: work.get_future().wait()):
        work = dist.irecv(torch.ones(1), 1 - rank, group)
        # By then the engine sleeps, with no deadline.
        time.sleep(2 * BRIEF.total_seconds())
        assert not work.is_completed()
        with pytest.raises(RuntimeError, match=f"timed out after 200ms: rank {1 - rank}"):
            wait(work)
    dist.barrier()


@as_ranks(ranks=2)
def test_destroying_a_group_starts_the_timeouts(rank):
    group = impatient_group()
    if rank == 0:
        work = dist.irecv(torch.ones(1), 1, group)
        backend(group).shutdown()
        with pytest.raises(ignis.TimedOutError, match="200ms"):
            work.wait()
    dist.barrier()


@as_ranks(ranks=2)
def test_destroying_a_group_waits_for_a_late_message(rank):
    group, received = dist.new_group(), torch.zeros(1)
    if rank == 0:
        dist.irecv(received, 1, group)
        backend(group).shutdown()
        assert received.item() == 1
    else:
        time.sleep(1.5)
        dist.send(torch.ones(1), 0, group)


@as_ranks(ranks=2)
def test_messages_do_not_hold_up_an_exception(rank):
    for post in (dist.irecv, dist.isend):
        group = dist.new_group()
        if rank == 0:
            work = post(torch.ones(LARGE), 1, group)
            with pytest.raises(ZeroDivisionError):
                try:
                    raise ZeroDivisionError
                finally:
                    backend(group).shutdown()
            with pytest.raises(ignis.TimedOutError, match="after 1s"):
                work.wait()
        dist.barrier()


@pytest.mark.parametrize("listeners", [(0,), (0, 1)])
@pytest.mark.parametrize("ending", ["destroy", "exit"])
def test_a_receive_that_nothing_matches_does_not_delay_the_end(ending, listeners):
    def body(rank):
        group = dist.new_group()
        if rank in listeners:
            works.extend([dist.irecv(torch.ones(1), 1 - rank), dist.irecv(torch.ones(1), group=group, tag=9)])
        dist.barrier()

    works = []
    assert seconds_to_end(body, ending) < TIMEOUT.total_seconds() / 4


@pytest.mark.parametrize("name", ["ignis", "gloo"])
def test_ranks_that_listen_may_end_at_different_times(name):
    """Under Gloo's name, the first rank to end need not even have a receive posted."""

    def body(rank):
        backend(dist.group.WORLD)._backend_name = name
        if rank == 1 or name == "ignis":
            works.append(dist.irecv(torch.ones(1), 1 - rank, tag=9))
        dist.barrier()
        time.sleep(0.7 * rank)
        assert backend(dist.group.WORLD)._comms.error() is None

    works = []
    assert seconds_to_end(body, "destroy") < TIMEOUT.total_seconds() / 4


def test_a_tensor_with_a_gradient_can_be_given_locations():
    assert ignis.located(torch.ones(1, requires_grad=True), 3).tolist() == [(1, 3)]


@as_ranks(ranks=2)
def test_in_place_of_gloo_a_message_that_is_too_long_fails_the_group(rank):
    """Otherwise it would go to the next receive that has room."""
    backend(dist.group.WORLD)._backend_name = "gloo"
    with pytest.raises(ignis.MismatchError, match="sends 3 elements .* receives up to 2"):
        if rank == 0:
            dist.send(torch.ones(3), 1)
            dist.barrier()
        else:
            [dist.irecv(torch.zeros(count), 0) for count in (2, 3)][1].wait()
