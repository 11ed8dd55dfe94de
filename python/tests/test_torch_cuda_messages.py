"""The backend's sends and receives on CUDA tensors."""

import gc
import multiprocessing
import os
import threading
import time

import pytest
import torch
import torch.distributed as dist

import ignis
from ignis.torch import _held, _messages, _routes
from ignis.torch._factory import create_across_jobs
from support import on_processes
from torch_cuda_support import (
    BRIEF,
    GPU,
    as_gpu_ranks,
    backend,
    connect,
    full,
    meet,
    needs_cuda,
    on_gpus,
    read,
    stalled,
    start_cuda,
    strided,
)
from torch_support import TIMEOUT, file_stores, seconds_to_end

#: A send of this many elements ends only once its receive has been posted.
LARGE = 8200

pytestmark = needs_cuda


def count_messages_through_the_host():
    """Returns a list that gets an entry for each CUDA tensor that is sent or received by way of the CPU."""
    counted, post = [], _held.post_on_host

    def counting(host, sends, tensor, *rest):
        counted.extend([sends] * tensor.is_cuda)
        return post(host, sends, tensor, *rest)

    _held.post_on_host = _messages.post_on_host = counting
    return counted


@as_gpu_ranks(ranks=3)
def test_a_cycle_of_messages_goes_from_gpu_to_gpu_from_its_first_use(rank):
    through_host, right, left = count_messages_through_the_host(), (rank + 1) % 3, (rank - 1) % 3
    received = [full(0, LARGE), strided(0, 0)]
    sends = [dist.P2POp(dist.isend, full(rank, LARGE), right), dist.P2POp(dist.isend, strided(rank, 9), left)]
    receives = [dist.P2POp(dist.irecv, received[0], left), dist.P2POp(dist.irecv, received[1], right)]
    for work in dist.batch_isend_irecv(sends + receives):
        work.wait()
    assert [read(it) for it in received] == [[left] * LARGE, [right, 9]]

    # Neither end waits for its stream, and small sends end before their receives are posted.
    tensor, value = full(0), full(rank + 10)
    with stalled():
        tensor.copy_(value)
        dist.send(tensor, right)
        assert dist.recv(tensor, left) == left
    assert read(tensor) == [left + 10] * 4
    meet()
    assert not through_host


@pytest.mark.routes
def test_only_the_two_ranks_take_part_in_a_send():
    finished = multiprocessing.Event()

    def body(rank):
        through_host = count_messages_through_the_host()
        if rank == 0:
            assert finished.wait(60)
        elif rank == 1:
            dist.send(full(4), 2)
            # It destroys the group at once, and the message must arrive all the same.
            dist.send(full(5, LARGE), 2)
        else:
            small, large = full(0), full(0, LARGE)
            dist.recv(small, 1)
            future = backend().recv([large], 1).get_future()
            assert (read(small), read(future.wait()[0])) == ([4] * 4, [5] * LARGE)
            finished.set()
        assert not through_host

    on_gpus(body, ranks=3)


@pytest.mark.routes
def test_a_small_send_arrives_although_its_rank_exits_at_once():
    sent = multiprocessing.Event()

    def body(rank):
        start_cuda()
        _routes.PATIENCE_SECONDS = 60
        dist.init_process_group("ignis", store=store(), rank=rank, world_size=2, timeout=TIMEOUT)
        tensors = [full(1 - rank), full(2 - 2 * rank)]
        for tensor in tensors:
            (dist.recv if rank else dist.send)(tensor, 1 - rank)
            assert rank == 0 or sent.wait(60)
        sent.set()
        return [read(it) for it in tensors]

    with file_stores() as store:
        assert on_processes(2, body)[1] == [[1] * 4, [2] * 4]


def test_a_group_that_is_dropped_leaves_no_thread():
    checked = multiprocessing.Event()

    def body(rank):
        def new_threads():
            return [it.name for it in set(threading.enumerate()) - before if it.name != "ignis-futures"]

        start_cuda()
        _routes.PATIENCE_SECONDS = 0
        group, before = create_across_jobs(store(), rank, 2, TIMEOUT), set(threading.enumerate())
        # Rank 1 makes no route, so rank 0's is left waiting for it.
        (group.recv([torch.zeros(4)], 0, 0) if rank else group.send([full(1)], 1, 0)).wait()
        group.allreduce([torch.zeros(1)]).wait()
        assert bool(new_threads()) == (rank == 0)
        # Rank 1 stays, because its leaving would end rank 0's threads as well.
        assert rank == 0 or checked.wait(60)
        del group
        gc.collect()
        deadline = time.monotonic() + 20
        while new_threads() and time.monotonic() < deadline:
            time.sleep(0.01)
        assert not new_threads()
        checked.set()

    with file_stores() as store:
        on_processes(2, body)


@as_gpu_ranks
def test_a_send_passes_an_async_collective(rank):
    connect()
    summed, message = full(1), full(rank, LARGE)
    if rank == 0:
        dist.send(message, 1)
        work = dist.all_reduce(summed, async_op=True)
        dist.send(message, 1)
    else:
        for _ in range(2):
            message.copy_(full(-1, LARGE))
            dist.recv(message, 0)
            assert read(message) == [0] * LARGE
        work = dist.all_reduce(summed, async_op=True)
    work.wait()
    assert read(summed) == [2] * 4


@pytest.mark.routes
@as_gpu_ranks
def test_messages_keep_their_order_whatever_the_two_devices(rank):
    through_host, cpu = count_messages_through_the_host(), torch.device("cpu")
    pairs = [(cpu, cpu), (GPU, GPU), (GPU, cpu), (GPU, GPU), (cpu, GPU), (cpu, cpu), (GPU, GPU)]
    for first in (0, 1, None):
        tensors = [full(-1 if rank else index, 4, pair[rank]) for index, pair in enumerate(pairs)]
        if first == 1 - rank:
            meet()
        works = [(dist.irecv if rank else dist.isend)(it, 1 - rank) for it in tensors]
        if first == rank:
            meet()
        for work in works:
            work.wait()
        assert [read(it) for it in tensors] == [[index] * 4 for index in range(len(pairs))]
    meet()
    assert len(through_host) == 3


@pytest.mark.routes
@as_gpu_ranks(ranks=3)
def test_a_peer_that_uses_no_gpu_is_not_waited_for(rank):
    _routes.PATIENCE_SECONDS = BRIEF.total_seconds()
    tensor = full(rank, LARGE, GPU if rank == 1 else torch.device("cpu"))
    if rank > 0:
        dist.recv(tensor, rank - 1)
    if rank < 2:
        dist.send(tensor, rank + 1)
    assert read(tensor) == [0] * LARGE


@pytest.mark.routes
@as_gpu_ranks
def test_messages_move_from_the_host_to_the_gpus_once_the_pair_is_ready(rank):
    _routes.PATIENCE_SECONDS = 0
    through_host, deadline, counts = count_messages_through_the_host(), time.monotonic() + 60, []
    while counts[-1:] != [0]:
        assert time.monotonic() < deadline
        values = [3 * len(counts) + index for index in range(3)]
        tensors = [full(-1 if rank else value) for value in values]
        for work in [(dist.irecv if rank else dist.isend)(it, 1 - rank) for it in tensors]:
            work.wait()
        assert [read(it)[0] for it in tensors] == values
        dist.broadcast(count := torch.tensor([len(through_host)]), 1)
        counts.append(count.item())
        through_host.clear()
        time.sleep(0.02)
    assert counts[0] > 0


@pytest.mark.routes
@as_gpu_ranks
def test_a_send_that_times_out_fails_the_group(rank):
    tensor = full(0, LARGE)
    (dist.recv if rank else dist.send)(tensor[:4], 1 - rank)
    dist.barrier()
    if rank == 0:
        backend().set_timeout(BRIEF)
        with pytest.raises(ignis.TimedOutError, match="rank 1 did not receive"):
            dist.send(tensor, 1)
    with pytest.raises((ignis.AbortedError, ignis.RankLostError)):
        meet()


@as_gpu_ranks
def test_tags_and_receives_from_any_rank(rank):
    if rank == 0:
        for value, tag in enumerate([0, 5, 6, 0, 0, 0]):
            dist.send(full(value), 1, tag=tag)
        return meet()
    meet()
    tensors = [full(-1) for _ in range(6)]
    for index, source, tag in [(2, 0, 6), (0, 0, 0), (1, None, 5)]:
        assert dist.recv(tensors[index], source, tag=tag) == 0
    for work in [dist.irecv(tensors[index], source) for index, source in [(3, 0), (4, None), (5, 0)]]:
        work.wait()
    assert [read(it)[0] for it in tensors] == list(range(6))


@pytest.mark.routes
@as_gpu_ranks(IGNIS_TRANSPORT="tcp")
def test_messages_between_hosts_go_through_host_memory(rank):
    through_host, tensor = count_messages_through_the_host(), strided(0, 0)
    for work in [dist.isend(strided(rank, 3), 1 - rank), dist.irecv(tensor, 1 - rank)]:
        work.wait()
    assert read(tensor) == [1 - rank, 3]
    assert through_host == [True, False]


@pytest.mark.routes
@as_gpu_ranks
def test_a_barrier_delivers_messages_whose_works_were_dropped(rank):
    tensors = [full(rank + it) for it in range(3)]
    (dist.recv if rank else dist.send)(tensors[0], 1 - rank)
    (dist.irecv if rank else dist.isend)(tensors[1], 1 - rank)
    if rank == 0:
        dist.send(tensors[2], 1)
    dist.barrier()
    assert read(tensors[1]) == [1] * 4
    if rank == 1:
        dist.recv(tensors[2], 0)
    assert read(tensors[2]) == [2] * 4


@pytest.mark.routes
@as_gpu_ranks
def test_a_receive_that_times_out_leaves_its_message_to_the_next(rank):
    tensors = [full(rank + it) for it in range(3)]
    (dist.recv if rank else dist.send)(tensors[0], 1 - rank)
    if rank == 1:
        read(tensors[0])
        backend().set_timeout(BRIEF)
        for tensor in (full(0), torch.zeros(4)):
            work = dist.irecv(tensor, 0)
            with pytest.raises(RuntimeError, match="runs on"):
                work.wait(BRIEF)
            with pytest.raises(RuntimeError, match="timed out after .*rank 0"):
                work.wait()
        backend().set_timeout(TIMEOUT)
    meet()
    through_host = count_messages_through_the_host()
    for tensor in tensors[1:]:
        (dist.recv if rank else dist.send)(tensor, 1 - rank)
    assert [read(it)[0] for it in tensors] == [0, 1, 2]
    meet()
    assert not through_host


@pytest.mark.routes
@as_gpu_ranks
def test_a_message_of_another_size_raises(rank):
    with pytest.raises(ignis.MismatchError):
        (dist.recv if rank else dist.send)(full(0, LARGE + rank), 1 - rank)
        meet()


@pytest.mark.routes
@as_gpu_ranks
def test_in_place_of_gloo_a_shorter_message_leaves_the_rest_of_the_tensor(rank):
    backend()._backend_name = "gloo"
    for count, tag in [(4, 0), (2, 0), (2, 5), (4, 0)]:
        tensor = full(9) if rank else full(1, count)
        (dist.recv if rank else dist.send)(tensor, 1 - rank, tag=tag)
        assert read(tensor) == [1] * count + [9] * (4 - count) * rank


@pytest.mark.routes
@pytest.mark.parametrize("is_linked", [False, True])
@pytest.mark.parametrize("ending", ["destroy", "exit"])
def test_a_receive_that_nothing_matches_does_not_delay_the_end(ending, is_linked):
    def body(rank):
        start_cuda()
        for sender in range(2 * is_linked):
            (dist.send if rank == sender else dist.recv)(full(1), 1 - rank)
        works.extend(dist.irecv(full(0), 1 - rank, tag=tag) for tag in (0, 9))
        meet()

    works = []
    assert seconds_to_end(body, ending) < TIMEOUT.total_seconds() / 4


@pytest.mark.routes
@as_gpu_ranks(ranks=3, dying=[2])
def test_a_receive_from_a_rank_that_dies_raises(rank):
    tensor = full(rank)
    if rank > 0:
        (dist.send if rank == 2 else dist.recv)(tensor, 3 - rank)
        assert read(tensor) == [2] * 4
    dist.barrier()
    if rank == 2:
        time.sleep(3 * BRIEF.total_seconds())
        os._exit(1)
    with pytest.raises(ignis.RankLostError) as raised:
        dist.recv(tensor, 2)
    assert raised.value.ranks == (2,)
