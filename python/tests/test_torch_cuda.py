"""The backend's collectives on CUDA tensors: streams, failures and graphs."""

import contextlib
import faulthandler
import multiprocessing
import os
import re
import resource
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

import ignis
from ignis.torch._communicators import backend_of
from ignis.torch._factory import create_across_jobs
from support import on_processes
from torch_cuda_support import (
    BRIEF,
    GPU,
    IS_REAL,
    SECOND_GPU,
    after_rank_0,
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
from torch_support import TIMEOUT, file_stores, in_group, needs_backend

SUCCESS, COMM_ERROR = 0, 2

pytestmark = needs_cuda


# Streams


@as_gpu_ranks(ranks=3)
def test_collectives_blocking_or_not_with_copies_on_the_right_stream(rank):
    connect()
    # The first launch of a kernel of PyTorch's waits for the whole GPU, so the first turn holds nothing up.
    for async_op, is_held in ((False, False), (False, True), (True, True)):
        summed, root, block = strided(0, 0), strided(rank, 7), strided(0)
        gathered, swapped = [strided(0) for _ in range(3)], full(0, 3)
        own, parts, mine = full(rank + 1, 2), [full(rank + it, 1) for it in range(3)], full(rank, 3)
        with stalled() if is_held else contextlib.nullcontext():
            summed.copy_(own)
            works = [
                dist.all_reduce(summed, async_op=async_op),
                dist.broadcast(root, 2, async_op=async_op),
                dist.all_gather(gathered, own[:1], async_op=async_op),
                dist.reduce_scatter(block, parts, async_op=async_op),
                dist.all_to_all_single(swapped, mine, async_op=async_op),
            ]
            for work in filter(None, works):
                assert not work.is_completed()
                work.wait()
        assert [read(it) for it in (summed, root, block, swapped)] == [
            [6, 6],
            [2, 7],
            [3 + 3 * rank],
            [0, 1, 2],
        ]
        assert [read(it) for it in gathered] == [[1], [2], [3]]


@as_gpu_ranks
def test_an_async_call_leaves_the_current_stream_free_until_it_is_waited_for(rank):
    connect()
    tensor, other, waiter = full(rank + 1), full(5), torch.cuda.Stream(GPU)
    with after_rank_0(rank):
        work = dist.all_reduce(tensor, async_op=True)
        with torch.cuda.stream(waiter):
            work.wait()
        if rank == 0:
            assert read(other) == [5] * 4
            assert not waiter.query() and not work.is_completed()
            with pytest.raises(RuntimeError, match="runs on"):
                work.wait(BRIEF)
    with torch.cuda.stream(waiter):
        assert read(tensor) == [3] * 4
    assert work.wait(TIMEOUT) and work.is_completed() and work.is_success()


@as_gpu_ranks
def test_a_future_is_complete_at_once_and_carries_its_own_call(rank):
    connect()
    first, second, copy = full(rank + 1), full(10), full(0)
    with after_rank_0(rank):
        work = backend().allreduce([first])
        result, future = (
            work.get_future_result(),
            work.get_future().then(lambda it: copy.copy_(it.value()[0])),
        )
        assert future.done()
        assert rank != 0 or not result.done()
    future.wait()
    assert read(copy) == [3] * 4
    assert result.wait() == SUCCESS

    # The future of an earlier call does not wait for a later one.
    work = backend().allreduce([first])
    with after_rank_0(rank):
        later = backend().allreduce([second])
        assert read(work.get_future().wait()[0]) == [6] * 4
    assert read(later.get_future().wait()[0]) == [20] * 4


@as_gpu_ranks
def test_tensors_go_back_to_the_allocator_at_once_and_in_stream_order(rank):
    connect()
    outputs, before = [full(0, 8), full(0, 8)], torch.cuda.memory_allocated()
    with after_rank_0(rank):
        work = dist.all_gather_into_tensor(outputs[0], full(rank + 1), async_op=True)
        assert torch.cuda.memory_allocated() == before
        # This would take the input's memory, if the allocator did not know of the other stream.
        full(-1)
        source = full(rank + 3)
        dist.all_gather_into_tensor(outputs[1], source)
        del source
        assert torch.cuda.memory_allocated() == before
    work.wait()
    assert [read(it) for it in outputs] == [[1] * 4 + [2] * 4, [3] * 4 + [4] * 4]


@as_gpu_ranks
def test_coalesced_calls_have_one_work(rank):
    connect()
    tensors = [full(rank + 1), strided(rank, 1), full(rank)]
    with after_rank_0(rank):
        backend().start_coalescing(GPU)
        backend().allreduce_coalesced(tensors[:2])
        backend().broadcast(tensors[2:], root=1)
        work = backend().end_coalescing(GPU)
        future = work.get_future()
        assert rank != 0 or not work.is_completed()
    assert [read(it) for it in future.wait()] == [[3] * 4, [1, 2], [1] * 4]
    with after_rank_0(rank), dist._coalescing_manager(device=GPU, async_ops=True) as manager:
        dist.all_reduce(tensors[0])
        dist.all_reduce(tensors[1])
    manager.wait()
    assert [read(it) for it in tensors[:2]] == [[6] * 4, [2, 4]]


def test_tensors_of_a_second_gpu_follow_their_own_stream():
    if IS_REAL and on_processes(1, lambda _: torch.cuda.device_count()) < [2]:
        pytest.skip("it needs two GPUs")

    def body(rank):
        connect()
        # Only one rank changes GPU.
        device = SECOND_GPU if rank == 0 else GPU
        read(full(0, device=device).to(GPU).to(device))
        for async_op in (False, True):
            tensor, value, gathered = full(0, 2, device), full(rank + 1, 2, device), full(0, 4, device)
            with stalled(device):
                tensor.copy_(value)
                works = [dist.all_reduce(tensor, async_op=async_op)]
                works += [dist.all_gather_into_tensor(gathered, value, async_op=async_op)]
                for work in filter(None, works):
                    work.wait()
                time.sleep(BRIEF.total_seconds())
            assert (read(tensor), read(gathered)) == ([3, 3], [1, 1, 2, 2])
        with pytest.raises(ignis.InvalidArgumentError, match="one device"):
            backend().all_gather_single(full(0, 4, SECOND_GPU), full(0, 2))
        connect()

    on_gpus(body)


# Failures


@pytest.mark.parametrize("async_op", [False, True])
def test_a_failed_call_ends_the_process_before_its_output_is_used(async_op, capfd):
    def body(rank):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        faulthandler.disable()
        connect()
        tensor = full(1)
        if rank == 1:
            assert queued.wait(60)
            os._exit(1)
        if work := dist.all_reduce(tensor, async_op=async_op):
            work.wait()
        queued.set()
        return read(tensor)

    queued = multiprocessing.Event()
    assert on_gpus(body, dying=[0, 1]) == [None, None]
    assert re.search("rank 1 .*IGNIS_CUDA_ON_FAILURE=poison", capfd.readouterr().err)


def is_poisoned(tensor):
    return tensor.cpu().view(torch.int32).tolist() == [-1] * len(tensor)


@pytest.mark.parametrize(
    "variable", ["IGNIS_CUDA_ON_FAILURE=poison", "TORCH_NCCL_ASYNC_ERROR_HANDLING=0"], ids=str
)
def test_with_the_opt_out_a_work_tells_how_its_call_ended(variable):
    def body(rank):
        connect()
        good, bad = full(1), full(1, 4 + rank)
        succeeded = backend().allreduce([good])
        assert read(succeeded.get_future().wait()[0]) == [2] * 4
        with after_rank_0(rank):
            work = backend().allreduce([bad])
            future, result = work.get_future(), work.get_future_result()
            if rank == 0:
                with pytest.raises(ignis.TimedOutError, match="runs on"):
                    work.wait(BRIEF)
                assert not (work.is_completed() or work.exception() or future.done() or result.done())
        with pytest.raises(ignis.MismatchError):
            work.wait()
        assert is_poisoned(bad)
        assert work.is_completed() and not work.is_success()
        assert isinstance(work.exception(), ignis.MismatchError)
        assert isinstance(ignis.torch.error(), ignis.MismatchError)
        with pytest.raises(RuntimeError, match="disagree"):
            future.wait()
        assert result.wait() == COMM_ERROR
        assert succeeded.is_success() and succeeded.get_future_result().wait() == SUCCESS
        meet()

    on_gpus(body, **dict([variable.split("=")]))


@as_gpu_ranks
def test_a_rank_that_aborts_is_not_ended_for_it(rank):
    group, tensor = dist.new_group(), full(1)
    dist.all_reduce(tensor, group=group)
    assert read(tensor) == [2] * 4
    meet()
    if rank == 0:
        work = dist.all_reduce(tensor, group=group, async_op=True)
        backend_of(group, GPU).abort()
        with pytest.raises(ignis.AbortedError):
            work.wait()
        assert is_poisoned(tensor)
    meet()


@needs_backend
@as_gpu_ranks(ranks=3, dying=[2], IGNIS_CUDA_ON_FAILURE="poison")
def test_a_blocking_call_raises_and_the_survivors_shrink(rank):
    connect()
    if rank == 2:
        time.sleep(3 * BRIEF.total_seconds())
        os._exit(1)
    with pytest.raises((ignis.RankLostError, ignis.AbortedError)):
        dist.all_reduce(full(1))
    ignis.torch.shrink()
    connect()


def test_a_group_for_torchft_outlives_a_failure():
    def body(rank):
        start_cuda()
        group = create_across_jobs(store(), rank, 2, TIMEOUT)
        with pytest.raises(RuntimeError, match="disagree"):
            group.allreduce([full(1, 4 + rank)]).wait()
        group.allreduce([torch.zeros(1)]).wait()

    with file_stores() as store:
        on_processes(2, body)


@needs_backend
def test_a_group_that_can_be_reconfigured_outlives_a_failure():
    def body(rank):
        start_cuda()
        shared = dist.group.WORLD.get_group_store()
        shared.set(f"handle/{rank}", c10d._get_reconfigure_handle())
        handles = [shared.get(f"handle/{it}").decode() for it in range(2)]
        c10d._reconfigure(1, handles).wait()
        with pytest.raises(ignis.MismatchError):
            dist.all_reduce(full(1, 4 + rank))
        meet()
        c10d._reconfigure(2, handles).wait()
        connect()

    in_group(body, ranks=2, enable_reconfigure=True)


@pytest.mark.parametrize("is_first", [True, False])
def test_a_refused_call_never_lets_the_next_meet_the_peers_present_one(is_first):
    def refused():
        with pytest.raises(ignis.InvalidArgumentError, match="needs one for each"):
            backend().allgather([[full(0)]], [full(0)])

    def body(rank):
        if not is_first:
            refused()
            connect()
        if rank == 0:
            refused()
        if not is_first:
            # The host's count has not moved.
            meet()
        with pytest.raises(ignis.MismatchError):
            dist.all_gather([full(0), full(0)], full(rank))
        meet()

    on_gpus(body, IGNIS_CUDA_ON_FAILURE="poison")


# Graphs


@pytest.mark.parametrize("on_failure", ["exit", "poison"])
def test_captured_collectives_replay(on_failure):
    def body(rank):
        connect()
        tensor, gathered, graph = full(0, 2), [strided(0, 0), strided(0, 0)], torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            dist.all_reduce(tensor)
            dist.all_reduce(tensor, async_op=True).wait()
            backend().allgather([gathered], [tensor]).get_future().wait()
            # The thread that completes futures looks at the earlier calls meanwhile.
            time.sleep(BRIEF.total_seconds())
        assert read(tensor) == [0, 0]
        for step in range(3):
            tensor.copy_(full(rank + step, 2))
            graph.replay()
            assert [read(it) for it in gathered] == [[2 * (1 + 2 * step)] * 2] * 2
            connect()

    on_gpus(body, IGNIS_CUDA_ON_FAILURE=on_failure)


@pytest.mark.skipif(IS_REAL, reason="processes that share a GPU leave the waiting to the host")
@as_gpu_ranks(IGNIS_CUDA_WAIT="stream")
def test_destroying_the_group_waits_for_a_replay(rank):
    connect()
    tensor, graph = full(1), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dist.all_reduce(tensor)
    time.sleep(rank * BRIEF.total_seconds())
    graph.replay()
    backend().shutdown()
    assert read(tensor) == [2] * 4


@as_gpu_ranks
def test_what_cannot_be_captured_says_so_and_leaves_the_capture_valid(rank):
    tensor, value, graph = full(0), full(7), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with pytest.raises(ignis.UsageError, match="first collective .* before the capture"):
            backend().allreduce([tensor])
        with pytest.raises(ignis.UsageError, match="a send or a receive cannot be captured"):
            backend().send([tensor], 1 - rank)
        tensor.copy_(value)
    graph.replay()
    assert read(tensor) == [7] * 4
    connect()
