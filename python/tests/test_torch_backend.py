"""What the built-in backends get from the dispatcher, and what older releases refuse instead."""

import contextlib
import json
import time
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.distributed.tensor.debug import CommDebugMode
from torch.fx.experimental.proxy_tensor import make_fx

import ignis
import ignis.torch
from ignis.torch._features import FORWARDS_POLLING, HAS_PYTHON_BACKENDS
from support import on_processes
from torch_support import (
    RANKS,
    as_ranks,
    file_stores,
    in_group,
    needs_backend,
    needs_no_backend,
    new_gloo_group,
)

c10d = torch._C._distributed_c10d
CPU = torch.device("cpu")


def summed(group=None):
    dist.all_reduce(count := torch.ones(1), group=group)
    return count.item()


def doubled_sum(x):
    y = x + 1
    dist.all_reduce(y)
    return y * 2


@as_ranks
def test_the_profiler_sees_each_call_with_its_shape(rank):
    with torch.profiler.profile(record_shapes=True, activities=[torch.profiler.ProfilerActivity.CPU]) as run:
        dist.all_reduce(torch.ones(2, 3))
        dist.broadcast(torch.ones(5), 0, async_op=True).wait()
        sending = dist.isend(torch.ones(7), (rank + 1) % RANKS)
        dist.recv(torch.ones(7), (rank - 1) % RANKS)
        sending.wait()
    events = {event.name: event.input_shapes for event in run.events() if event.name.startswith("ignis:")}
    expected = {"all_reduce": [[2, 3]], "broadcast": [[5]], "send": [[7]], "recv": [[7]]}
    assert events == {f"ignis:{name}": shapes for name, shapes in expected.items()}


@pytest.mark.skipif(
    not FORWARDS_POLLING, reason="this release's flight recorder cannot hear that a Python Work has ended"
)
@as_ranks
def test_the_flight_recorder_tells_ended_calls_from_waiting_ones(rank):
    def states():
        entries = json.loads(c10d._dump_fr_trace_json(backend="ignis"))["entries"]
        return [(entry["profiling_name"], entry["state"]) for entry in entries]

    dist.all_reduce(torch.ones(2))
    dist.broadcast(torch.ones(2), 0, async_op=True).wait()
    ended = [("ignis:all_reduce", "completed"), ("ignis:broadcast", "completed")]
    assert states() == ended
    store = dist.group.WORLD.get_group_store()
    if rank:
        store.wait(["looked"])
    work = dist.barrier(async_op=True)
    if not rank:
        assert states() == [*ended, ("ignis:barrier", "scheduled")]
        store.set("looked", "")
    assert work.get_future_result().wait() == c10d.WorkResult.SUCCESS.value


@needs_backend
@as_ranks
def test_dispatch_modes_and_tensors_without_data(rank):
    with CommDebugMode() as mode:
        assert summed() == RANKS
        dist.broadcast(torch.ones(2), 0)
    assert mode.get_total_counts() == 2
    with FakeTensorMode():
        dist.all_reduce(torch.ones(2))
    dist.all_reduce(torch.ones(2, device="meta"))
    assert summed() == RANKS


@needs_no_backend
@as_ranks
def test_older_releases_say_what_bypasses_the_dispatcher(rank):
    with pytest.warns(UserWarning, match="CommDebugMode"), CommDebugMode():
        assert summed() == RANKS
    with warnings.catch_warnings(action="ignore"), pytest.raises(ValueError, match="2.14"), FakeTensorMode():
        dist.all_reduce(torch.ones(2))
    with pytest.raises(ValueError, match="meta"):
        dist.all_reduce(torch.ones(2, device="meta"))
    with pytest.raises(ignis.UsageError, match="2.14"):
        ignis.torch.shrink()
    assert summed() == RANKS


@pytest.mark.parametrize("tracer", ["make_fx", "export", "jit"])
def test_a_trace_keeps_a_collective_or_is_refused(tracer):
    if tracer == "jit" and not hasattr(torch.jit, "trace"):
        pytest.skip("this release has no torch.jit.trace")

    class Module(torch.nn.Module):
        forward = staticmethod(doubled_sum)

    trace = {
        "make_fx": lambda x: make_fx(doubled_sum)(x),
        "export": lambda x: torch.export.export(Module(), (x,)).module(),
        "jit": lambda x: torch.jit.trace(doubled_sum, x, check_trace=False),
    }[tracer]

    def body(rank):
        try:
            traced = trace(torch.zeros(2))
        except RuntimeError:
            return "refused"
        return traced(torch.ones(2)).tolist()

    on_ignis = in_group(body)[0]
    assert on_ignis in ([4 * RANKS] * 2, "refused")
    if HAS_PYTHON_BACKENDS:
        # Gloo runs only where it is compared: on PyTorch 2.6 it can hang in destroy_process_group.
        on_gloo = in_group(body, backend="gloo")[0]
        assert (on_ignis == "refused") == (on_gloo == "refused")


@needs_backend
@pytest.mark.parametrize("cpu, cuda", [("ignis", "gloo"), ("gloo", "ignis")])
def test_each_device_keeps_the_backend_named_for_it(cpu, cuda):
    def body(rank):
        names = [dist.group.WORLD._get_backend(torch.device(it)).name() for it in ("cpu", "cuda")]
        assert (names, summed()) == ([cpu, cuda], RANKS)

    in_group(body, backend=f"cpu:{cpu},cuda:{cuda}")


def test_a_mixture_that_would_lose_a_backend_is_refused():
    def body(_):
        dist.Backend.register_backend("other", lambda *_: None, devices=["cuda"])
        with pytest.raises(ValueError, match="cpu:ignis,cuda:other.*new_group"):
            dist.init_process_group("cpu:ignis,cuda:other", store=dist.HashStore(), rank=0, world_size=1)

    on_processes(1, body)


@needs_backend
@as_ranks
def test_a_timeout_set_later_takes_effect(rank):
    group, backend = dist.new_group(), dist.group.WORLD._get_backend(CPU)
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=0.2))
    assert backend.options._timeout == timedelta(seconds=0.2)
    if rank != 2:
        with pytest.raises(ignis.TimedOutError, match="rank 2"):
            summed()
        assert backend.get_error() == c10d.ErrorType.TIMEOUT
    dist.barrier(group)


@as_ranks
def test_a_group_has_a_name_a_store_and_sequence_numbers(rank):
    group = dist.new_group([0, 1, 2], group_desc="all")
    assert (group.name(), dist.get_backend(group), group.group_desc) == ("ignis", "ignis", "all")
    before = group._get_sequence_number_for_group()
    summed(group)
    dist.barrier(group)
    assert group._get_sequence_number_for_group() == before + 2
    group.get_group_store().add("ranks", 1)
    dist.barrier(group)
    assert group.get_group_store().add("ranks", 0) == RANKS


@needs_backend
@as_ranks
def test_options_describe_the_group(rank):
    group = dist.new_group([0, 2], timeout=timedelta(seconds=77))
    if rank != 1:
        options = group._get_backend(CPU).options
        found = (options.backend, options._timeout.seconds, options.global_ranks_in_group, options.group_name)
        assert found == ("ignis", 77, [0, 2], group.group_name)


@needs_backend
def test_split_group():
    def splits_on_cpus(rank):
        with contextlib.suppress(RuntimeError):
            return dist.split_group(split_ranks=[[0]]) is not None

    def body(rank):
        pair = dist.split_group(split_ranks=[[0, 2]])
        if rank == 1:
            assert pair in (None, dist.GroupMember.NON_GROUP_MEMBER)
            return
        dist.broadcast(value := torch.tensor([rank]), 2, pair)
        assert (value.item(), summed(pair), pair.name()) == (2, 2, "ignis")
        alone = dist.split_group(pair, [[0], [1]])
        assert (summed(alone), alone._get_backend(CPU).options.global_ranks_in_group) == (1, [rank])

    if in_group(splits_on_cpus, backend="gloo", ranks=1) != [True]:
        pytest.skip("this release splits no group on CPUs, not even Gloo's")
    in_group(body)


@pytest.mark.skipif(not FORWARDS_POLLING, reason="this release passes gather_single to no Python backend")
@as_ranks
def test_gather_into_one_tensor(rank):
    output = torch.zeros(RANKS, 2) if rank == 1 else None
    dist.gather_single(torch.full((2,), float(rank)), output, 1)
    assert rank != 1 or output.tolist() == [[0, 0], [1, 1], [2, 2]]


@as_ranks
def test_a_work_can_be_polled_and_tells_of_its_failure(rank):
    group = dist.new_group()
    work = dist.all_reduce(total := torch.ones(1), async_op=True)
    while not work.is_completed():
        time.sleep(0.001)
    assert (total.item(), work.result()[0].item(), work.is_success()) == (RANKS, RANKS, True)
    dist.barrier()
    work = dist.all_reduce(torch.ones(1 + rank), group=group, async_op=True)
    while not work.is_completed():
        time.sleep(0.001)
    assert not work.is_success() and isinstance(work.exception(), ignis.MismatchError)
    with pytest.raises(dist.DistError) as raised:
        work.wait()
    assert (
        isinstance(raised.value, ignis.MismatchError) and ignis.torch.error(group) and not ignis.torch.error()
    )


@as_ranks
def test_works_of_other_backends_are_left_alone(rank):
    work = dist.all_reduce(total := torch.ones(1), group=new_gloo_group(), async_op=True)
    work.wait()
    assert (work.is_completed(), work.result()[0].item(), total.item()) == (True, RANKS, RANKS)

    class Own(dist.Work):
        pass

    assert not Own().is_completed()


def test_the_checks_of_debug_mode_wrap_the_backend():
    with file_stores() as store:

        def body(rank):
            dist.set_debug_level(dist.DebugLevel.DETAIL)
            dist.init_process_group("ignis", store=store(), rank=rank, world_size=2)
            assert summed() == 2 and not ignis.torch.error()
            dist.destroy_process_group()

        on_processes(2, body)
