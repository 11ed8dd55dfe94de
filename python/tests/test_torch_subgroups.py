"""New groups are made from the default group's connections, with no rendezvous."""

import os
import signal
import sys
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import ignis
import ignis.torch
from torch_support import RANKS, as_ranks, in_group, needs_backend


def check_sum(group, members):
    dist.all_reduce(total := torch.tensor([1 << dist.get_rank()]), group=group)
    assert total.item() == sum(1 << rank for rank in members)


def new_checked_group(members, **options):
    """Makes a group and uses it. Returns it, and whether an id for it was published in its store."""
    group = dist.new_group(members, **options)
    if dist.get_rank() not in members:
        return None, None
    check_sum(group, members)
    store = dist.distributed_c10d._get_process_group_store(group)
    return group, any(store.check([f"{it}//ignis/{len(members)}/answer"]) for it in ("cpu", "cuda"))


def check_no_rendezvous(members, **options):
    group, has_id = new_checked_group(members, **options)
    assert not has_id
    return group


@as_ranks
def test_no_id_is_published(rank):
    for members in ([0, 1, 2], [1, 2], [1, 2], [1]):
        check_no_rendezvous(members)


@as_ranks
def test_only_the_members_need_call(rank):
    # This is the ranks' first group, since older releases name it by how many groups each rank is in.
    if rank != 1:
        check_no_rendezvous([0, 2], use_local_synchronization=True)


@as_ranks(backend="gloo")
def test_the_store_serves_if_the_default_group_is_another_backends(rank):
    _, has_id = new_checked_group([0, 1, 2], backend="ignis")
    assert has_id


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@as_ranks
def test_descriptors_and_threads_do_not_grow_with_the_groups(rank):
    def counts():
        """Returns the numbers of doorbells, of other descriptors, and of threads."""
        kinds = [os.path.realpath(entry) for entry in os.scandir("/proc/self/fd")]
        doorbells = sum("eventfd" in kind for kind in kinds)
        return doorbells, len(kinds) - doorbells, len(os.listdir("/proc/self/task"))

    # The first groups open the connections that the rest share.
    shapes = [[0, 1, 2], [0, 1], [1, 2]]
    groups = [check_no_rendezvous(members) for members in shapes]
    dist.barrier()
    doorbells, descriptors, threads = counts()
    # Each rank makes one doorbell, whenever it first sleeps in a call, and gives it to its peers.
    limits = (doorbells + RANKS, descriptors, threads)
    groups += [check_no_rendezvous(members) for members in shapes * 10]
    dist.barrier()
    # A descriptor is open for a moment while it is passed to a peer.
    deadline = time.monotonic() + 10
    while any(count > limit for count, limit in zip(counts(), limits, strict=True)):
        assert time.monotonic() < deadline, (limits, counts())
        time.sleep(0.05)
    dist.barrier()


@as_ranks
def test_a_group_has_its_own_timeout_and_fails_alone(rank):
    dist.barrier()
    group = dist.new_group(timeout=timedelta(seconds=3))
    if rank != 2:
        with pytest.raises(ignis.TimedOutError, match="rank 2"):
            dist.barrier(group)
    check_sum(None, range(RANKS))


@as_ranks
def test_a_member_that_does_not_come_is_named(rank):
    if rank != 2:
        with pytest.raises(ignis.TimedOutError, match="rank 2"):
            dist.new_group(timeout=timedelta(seconds=1))
    check_sum(None, range(RANKS))


def lose_rank_1(rank):
    if rank == 1:
        for other in (0, 2):
            dist.recv(torch.ones(1), other)
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(ignis.RankLostError):
        dist.isend(torch.ones(1), 1)
        dist.barrier()


@as_ranks(dying=[1])
def test_the_survivors_of_a_failed_default_group_make_one(rank):
    lose_rank_1(rank)
    check_no_rendezvous([0, 2])
    with pytest.raises(ignis.RankLostError, match="rank 1"):
        dist.new_group()


@as_ranks
def test_one_is_made_after_only_some_ranks_aborted_the_default_group(rank):
    if rank == 1:
        for other in (0, 2):
            dist.recv(torch.ones(1), other)
        dist.group.WORLD.abort()
    with pytest.raises(ignis.UsageError if rank == 1 else ignis.AbortedError):
        dist.isend(torch.ones(1), 1)
        dist.barrier()
    check_no_rendezvous([0, 1, 2])


@as_ranks
def test_the_store_serves_once_the_default_group_is_shut_down(rank):
    dist.group.WORLD.shutdown()
    _, has_id = new_checked_group([0, 1, 2])
    assert has_id


@needs_backend
def test_the_ranks_are_those_of_a_shrunk_default_group():
    def body(rank):
        lose_rank_1(rank)
        ignis.torch.shrink()
        check_no_rendezvous([0, 1])
        check_no_rendezvous([1])

    in_group(body, dying=[1])
