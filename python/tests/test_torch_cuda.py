"""The backend on CUDA tensors.

With IGNIS_TEST_GPU=1 these run on a GPU, which the ranks share. Otherwise they need IGNIS_CUDA_DRIVER set to
the stand-in, and run on `cuda_double`. A driver cannot be forked, so only the ranks touch CUDA.
"""

import contextlib
import ctypes
import faulthandler
import functools
import gc
import multiprocessing
import os
import re
import resource
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

import cuda_double
import ignis
from ignis.torch import _held, _messages, _routes
from ignis.torch._communicators import backend_of
from ignis.torch._factory import create_across_jobs
from support import on_processes
from torch_support import TIMEOUT, file_stores, in_group, needs_backend, seconds_to_end

IS_REAL = os.environ.get("IGNIS_TEST_GPU") == "1"
GPU, SECOND_GPU = torch.device("cuda", 0), torch.device("cuda", 1)
BRIEF = timedelta(seconds=0.1)
#: A send of this many elements ends only once its receive has been posted.
LARGE = 8200
SUCCESS, COMM_ERROR = 0, 2

pytestmark = pytest.mark.skipif(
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


def count_messages_through_the_host():
    """Returns a list that gets an entry for each CUDA tensor that is sent or received by way of the CPU."""
    counted, post = [], _held.post_on_host

    def counting(host, sends, tensor, *rest):
        counted.extend([sends] * tensor.is_cuda)
        return post(host, sends, tensor, *rest)

    _held.post_on_host = _messages.post_on_host = counting
    return counted


# Streams


@as_gpu_ranks(ranks=3)
def test_collectives_blocking_or_not_with_copies_on_the_right_stream(rank):
    connect()
    for async_op in (False, True):
        summed, root, block = strided(0, 0), strided(rank, 7), strided(0)
        gathered, swapped = [strided(0) for _ in range(3)], full(0, 3)
        own, parts, mine = full(rank + 1, 2), [full(rank + it, 1) for it in range(3)], full(rank, 3)
        with stalled():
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


# Sends and receives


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
    def body(rank):
        start_cuda()
        _routes.PATIENCE_SECONDS = 0
        group, before = create_across_jobs(store(), rank, 2, TIMEOUT), set(threading.enumerate())
        # Rank 1 makes no route, so rank 0's is left waiting for it.
        (group.recv([torch.zeros(4)], 0, 0) if rank else group.send([full(1)], 1, 0)).wait()
        group.allreduce([torch.zeros(1)]).wait()
        threads = [it for it in set(threading.enumerate()) - before if it.name != "ignis-futures"]
        assert bool(threads) == (rank == 0)
        del group
        gc.collect()
        for thread in threads:
            thread.join(20)
            assert not thread.is_alive()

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
