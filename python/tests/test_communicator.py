import array
import ctypes
import gc
import math
import os
import pickle
import signal
import threading
from typing import Any

import numpy as np
import pytest

import ignis
from ignis import Communicator
from support import on_processes, on_threads


class OnlyDLPack:
    def __init__(self, inner: Any) -> None:
        self.__dlpack__, self.__dlpack_device__ = inner.__dlpack__, inner.__dlpack_device__


def test_every_collective() -> None:
    def body(comm: Communicator) -> None:
        rank = comm.rank
        rows = np.arange(18.0).reshape(3, 6) ** 2
        own, total = rows[rank], rows.sum(0)

        def gives(expected: Any, name: str, buffer: Any, **options: Any) -> None:
            for started in (False, True):
                out = None if expected is None else np.zeros(np.size(expected))
                pending = getattr(comm.start if started else comm, name)(buffer, out=out, **options)
                assert (pending.wait() == rank and pending.is_done()) if started else pending is None
                assert out is None or np.array_equal(out, np.ravel(expected)), name

        gives(total / 3, "all_reduce", own, op="avg")
        gives(total if rank == 1 else None, "reduce", own, root=1)
        gives(rows[2], "broadcast", own, root=2)
        gives(rows, "all_gather", own)
        gives(total[2 * rank :][:2], "reduce_scatter", own)
        gives(rows if rank == 0 else None, "gather", own)
        gives(rows[1, 2 * rank :][:2], "scatter", own if rank == 1 else None, root=1)
        gives(rows[:, 2 * rank :][:, :2], "all_to_all", own)

        counts, part = [0, 2, 4], [slice(0, 0), slice(0, 2), slice(2, 6)][rank]
        gives(total, "all_gather", total[part], counts=counts)
        gives(total[part], "reduce_scatter", own, counts=np.array(counts))
        gives(total if rank == 2 else None, "gather", total[part], root=2, counts=counts if rank == 2 else [])
        gives(total[part], "scatter", total, counts=counts)
        gives(rows[:, part], "all_to_all", own, send_counts=counts, receive_counts=[counts[rank]] * 3)
        comm.barrier()

    on_threads(3, body)


def test_int8_compression() -> None:
    def body(comm: Communicator) -> None:
        rows = np.random.default_rng(0).uniform(-1, 1, (3, 1000)).astype("f4")
        own, out = rows[comm.rank].copy(), np.zeros(1000, "f4")
        comm.start.all_reduce(own, "avg", out=out, compress=" Int8").wait()
        comm.all_reduce(own, "avg", compress="int8")
        assert np.array_equal(own, out) and 1e-4 < abs(out - rows.mean(0)).max() <= 1 / 125
        for buffer, compress, words in [
            (own, "zip", "use int8"),
            (own, True, 'use "int8" or None'),
            (own.astype("f8"), "int8", "not the sum of f64"),
            (own.astype("c8"), "int8", "not the sum of complex64"),
        ]:
            with pytest.raises(ignis.InvalidArgumentError, match=words):
                comm.all_reduce(buffer, compress=compress)
        with pytest.raises(ignis.MismatchError, match="disagree on the compression"):
            comm.all_reduce(own, compress="int8" if comm.rank else None)

    on_threads(3, body, transport="tcp")


@pytest.mark.parametrize("wrap", [lambda it: it, OnlyDLPack])
def test_every_type_is_reduced_in_place(wrap: Any) -> None:
    def body(comm: Communicator) -> None:
        for code in "bBhHiIlLqQefdFD":
            values = np.array([[1, 2], [3, comm.rank]], dtype=code)
            comm.all_reduce(wrap(values))
            assert values.tolist() == [[2, 4], [6, 1]], code
        flags = np.array([True, comm.rank == 0, False])
        comm.all_reduce(wrap(flags))
        assert flags.view("u1").tolist() == [1, 1, 0]
        scalar = np.array(2.5)
        comm.all_reduce(wrap(scalar), "product")
        assert scalar == 6.25
        comm.all_reduce(wrap(np.zeros((0, 3))))

    on_threads(2, body)


def test_buffers_need_no_numpy() -> None:
    def body(comm: Communicator) -> None:
        shared = memoryview(ignis.SharedMemory(1 << 20)).cast("i")
        for values in (array.array("d", [0]), bytearray(1), (ctypes.c_int16 * 2)(), shared):
            values[0] = 3
            comm.all_reduce(values)
            assert values[0] == 6
        text = b"hello" if comm.rank == 0 else bytearray(5)
        comm.broadcast(text)
        assert text == b"hello"

    on_threads(2, body)


def test_records_are_moved_with_counts_in_elements() -> None:
    def body(comm: Communicator) -> None:
        records = np.array([(1, 2.5), (3, 4.5), (5, 6.5)], dtype=[("Order", ">i2"), ("x", "f8")])
        out = np.zeros_like(records)
        comm.all_gather([records[:1], records[1:]][comm.rank], out=out, counts=[1, 2])
        assert np.array_equal(out, records)

    on_threads(2, body)


RECORD = [("a", "i4"), ("b", "f4")]


@pytest.mark.parametrize(
    "types",
    [
        {"c8": "complex64", "f4": "f32"},
        {"?": "bool", "u1": "u8"},
        {">f4": "big-endian f32", ">i4": "big-endian i32"},
        {"S8": "string S8", "U1": "string U1"},
        {"V2": "void V2", "u1": "u8"},
        {"i4,f4": "8-byte struct", "f4,i4": "8-byte struct"},
    ],
    ids=str,
)
def test_types_that_travel_alike_are_still_a_mismatch(types: dict[str, str]) -> None:
    buffers = [np.zeros(48, "u1").view(dtype) for dtype in types]
    (first, one), (second, other) = zip(types.values(), map(len, buffers), strict=True)

    def collective(comm: Communicator) -> None:
        words = f"type of call.*count {one}, {first}.*count {other}, {second}"
        with pytest.raises(ignis.MismatchError, match=words):
            # The first calls leave a cached plan for the same number of bytes.
            for buffer in [buffers[1], buffers[1], buffers[comm.rank]]:
                comm.all_gather(buffer, out=np.tile(buffer, 2))

    def message(comm: Communicator) -> None:
        words = f"sends {one} elements of {first}.*receives {other} of {second}"
        with pytest.raises(ignis.MismatchError, match=words):
            comm.receive(buffers[1]) if comm.rank else comm.send(buffers[0], 1)
            comm.barrier()

    on_threads(2, collective)
    on_threads(2, message)


def test_counts_are_in_the_users_elements() -> None:
    def body(comm: Communicator) -> None:
        with pytest.raises(ValueError, match="3 elements do not divide"):
            comm.all_to_all(np.zeros(3, "c8"))
        with pytest.raises(ValueError, match="has 3 elements, but needs 4"):
            comm.all_gather(np.zeros(2, RECORD), out=np.zeros(3, RECORD))
        with pytest.raises(ignis.MismatchError, match="sends 3 elements, but rank 0 expects 2"):
            out = None if comm.rank else np.zeros(5, "c16")
            comm.gather(np.zeros(3, "c16"), out=out, counts=[] if comm.rank else [3, 2])
            comm.barrier()

    on_threads(2, body)


def test_one_type_matches_however_it_is_spelt() -> None:
    class Record(ctypes.Structure):
        _fields_ = [("flag", ctypes.c_byte), ("id", ctypes.c_long), ("at", ctypes.c_float * 3)]

    record = np.dtype([("f", "i1"), ("i", "l"), ("a", "f4", 3)], align=True)
    unaligned = np.zeros(2 * record.itemsize + 1, "u1")[1:].view(record)

    def body(comm: Communicator) -> None:
        for spellings in [
            [np.zeros(2, record), unaligned, (Record * 2)()],
            [np.zeros(2, "c8"), OnlyDLPack(np.zeros(2, "c8")), np.zeros(2, "<c8")],
            [np.zeros(2, "?"), OnlyDLPack(np.zeros(2, "?")), (ctypes.c_bool * 2)()],
            [np.zeros(2, "u1"), bytearray(2), ctypes.create_string_buffer(2)],
        ]:
            comm.broadcast(spellings[comm.rank])
        large = np.full(3, comm.rank, [("a", "f8", 200)])
        comm.all_gather(large)
        assert large["a"][:, -1].tolist() == [0, 1, 2]

    on_threads(3, body)


def test_a_mistake_that_every_rank_makes_leaves_the_communicator_usable() -> None:
    def body(comm: Any) -> None:
        good, frozen = np.ones(4), np.ones(4)
        frozen.flags.writeable = False
        options: Any
        for words, arguments, options in [
            ("neither the buffer protocol", ([1.0],), {}),
            ("contiguous", (good[::2],), {}),
            ("contiguous", (OnlyDLPack(good.reshape(2, 2).T),), {}),
            ("read-only", (frozen,), {}),
            ("read-only", (OnlyDLPack(frozen),), {}),
            ("Python objects", (np.array([None]),), {}),
            ("not reduced", (np.ones(2, ">f4"),), {}),
            ("use sum, product", (good, "add"), {}),
            ("for integers", (good, "xor"), {}),
            ("sum or avg", (np.ones(1, complex), "max"), {}),
            ("F32", (good,), {"out": np.ones(8, "f4")}),
            ("needs 4", (good,), {"out": np.ones(5)}),
            ("timeout", (good,), {"timeout": math.nan}),
        ]:
            with pytest.raises(ignis.InvalidArgumentError, match=words):
                comm.all_reduce(*arguments, **options)
        with pytest.raises(ValueError, match="root is -1"):
            comm.broadcast(good, -1)
        with pytest.raises(ValueError, match="count is -1"):
            comm.all_gather(good, counts=[5, -1])
        with pytest.raises(ValueError, match="tag is -1"):
            comm.send(good, 0, -1)
        comm.all_reduce(good)
        assert good.tolist() == [2] * 4

    on_threads(2, body)


def test_a_mistake_on_one_rank_is_a_mismatch_and_not_a_wrong_sum() -> None:
    def body(comm: Communicator) -> None:
        if comm.rank == 0:
            with pytest.raises(ValueError):
                comm.all_reduce("text")
        with pytest.raises(ignis.MismatchError) as raised:
            comm.all_reduce(np.ones(1))
        copy = pickle.loads(pickle.dumps(raised.value))
        assert sorted(copy.ranks) == [0, 1] and isinstance(comm.error, ignis.MismatchError)

    on_threads(2, body)


def test_messages() -> None:
    def body(comm: Communicator) -> None:
        rank, large = comm.rank, np.zeros(1 << 20)
        comm.group(
            sends=[(np.full(1 << 20, float(rank)), (rank + 1) % 3)], receives=[(large, (rank - 1) % 3)]
        )
        assert (large == (rank - 1) % 3).all()
        if rank:
            comm.send(bytes([rank]), 0, tag=rank)
            return
        one, two = bytearray(1), bytearray(1)
        with pytest.raises(TimeoutError):
            comm.receive(one, 1, tag=9, timeout=0.05)
        pending = comm.start.receive(one, tag=1)
        assert (comm.receive(two, tag=2), pending.wait(), bytes(one + two)) == (2, 1, b"\1\2")

    on_threads(3, body)


def test_a_dropped_call_keeps_its_buffer_until_it_ends() -> None:
    first, second = Communicator.local(2)
    values = array.array("i", [1] * 100_000)
    pending = first.start.all_reduce(values)
    with pytest.raises(ignis.TimedOutError, match="runs on"):
        pending.wait(0.01)
    del pending
    gc.collect()
    with pytest.raises(BufferError):
        values.append(0)
    second.all_reduce(array.array("i", [2] * 100_000))
    first.close()
    values.append(3)
    assert set(values) == {3}
    with pytest.raises(ignis.UsageError, match="closed"):
        first.barrier()
    first.close()


def test_abort_ends_a_wait_that_has_released_the_gil() -> None:
    first, _second = Communicator.local(2)
    threading.Timer(0.1, first.abort).start()
    with pytest.raises(ignis.AbortedError):
        first.barrier()


def test_a_timeout_names_the_late_rank() -> None:
    first, _second = Communicator.local(2, transport="TCP")
    first.timeout = 0.2
    with pytest.raises(ignis.TimedOutError) as raised:
        first.barrier()
    assert (raised.value.ranks, first.link_kind(1), first.timeout) == ((1,), "tcp", 0.2)
    assert "barrier" in first.recent_calls()[-1]


def test_ctrl_c_ends_each_kind_of_wait() -> None:
    def body(_: int) -> None:
        def closing(comm: Communicator) -> None:
            comm.start.barrier()
            comm.close()

        def interrupt(*_: object) -> None:
            raise KeyboardInterrupt

        signal.signal(signal.SIGALRM, interrupt)
        wait: Any
        for wait in [
            lambda comm: comm.barrier(),
            lambda comm: comm.receive(bytearray(1)),
            lambda comm: comm.start.barrier().wait(),
            lambda comm: comm.start.barrier().wait(100),
            lambda comm: comm.split(0),
            lambda comm: Communicator.join(ignis.unique_id(), 0, 2),
            closing,
        ]:
            first, _second = Communicator.local(2)
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 0.2)
                wait(first)

        # A handler may close the communicator whose call it has interrupted.
        first, _second = Communicator.local(2)
        signal.signal(signal.SIGALRM, lambda *_: first.close())
        signal.setitimer(signal.ITIMER_REAL, 0.2, 0.2)
        with pytest.raises((ignis.AbortedError, ignis.UsageError)):
            first.barrier()
        signal.setitimer(signal.ITIMER_REAL, 0)

    on_processes(1, body)


def test_split() -> None:
    def body(comm: Communicator) -> None:
        part = comm.split(None if comm.rank == 1 else 7, -comm.rank)
        assert (part and (part.rank, part.size)) == [(1, 2), None, (0, 2)][comm.rank]

    on_threads(3, body)


def test_survivors_shrink_and_take_a_replacement() -> None:
    first_id, second_id = ignis.unique_id(), ignis.unique_id()

    def body(process: int) -> int:
        if process == 3:
            comm = Communicator.join(second_id, 2, 3)
        else:
            comm = Communicator.join(first_id, process, 3)
            with pytest.raises(ignis.RankLostError, match="rank 0") as raised:
                comm.barrier()
                if process == 0:
                    os.kill(os.getpid(), signal.SIGKILL)
                comm.barrier()
            shrunk = comm.shrink()
            assert (raised.value.ranks, shrunk.new_ranks) == ((0,), [None, 0, 1])
            comm.close()
            comm = shrunk.communicator.grow(second_id if process == 1 else None, 3)
        total = array.array("i", [process])
        with comm:
            comm.all_reduce(total)
        return total[0]

    assert on_processes(4, body, dying=[0]) == [None, 6, 6, 6]


def test_a_forked_child_gets_an_error_and_does_no_harm() -> None:
    first, second = Communicator.local(2)
    pending = first.start.barrier()

    def child(_: int) -> None:
        for use in (first.barrier, pending.wait, lambda: pending.wait(5)):
            with pytest.raises(ignis.UsageError):
                use()
        first.close()

    on_processes(1, child)
    second.barrier()
    assert pending.wait() == 0 and first.error is None


@pytest.mark.parametrize(
    ("keyword", "variable", "good"),
    [
        ("algorithm", "IGNIS_ALGORITHM", "ring"),
        ("ports", "IGNIS_PORTS", 30000),
        ("ports", "IGNIS_PORTS", "30000-30003"),
        ("rdma_provider", "IGNIS_RDMA_PROVIDER", "soft"),
        ("rdma_address", "IGNIS_RDMA_ADDR", "127.0.0.1"),
        ("rdma_traffic_class", "IGNIS_RDMA_TRAFFIC_CLASS", 106),
        ("cuda_path", "IGNIS_CUDA_PATH", "Staging"),
        ("cuda_path", "IGNIS_CUDA_PATH", "auto"),
    ],
)
def test_a_keyword_is_checked_and_replaces_its_variable(keyword, variable, good, monkeypatch) -> None:
    with pytest.raises(ignis.InvalidArgumentError, match="pigeon"):
        Communicator.local(1, **{keyword: "pigeon"})
    monkeypatch.setenv(variable, "pigeon")
    with pytest.raises(ignis.InvalidArgumentError, match=variable):
        Communicator.local(1)
    assert Communicator.local(1, **{keyword: good})[0].size == 1


def test_keywords_advertise_and_encrypt() -> None:
    with pytest.raises(ignis.InvalidArgumentError, match="IGNIS_ADVERTISE"):
        Communicator.local(1, advertise="no such host")
    with pytest.raises(ignis.InvalidArgumentError, match="RDMA is not encrypted"):
        Communicator.local(1, encrypt=True, transport="rdma")


def test_keywords_choose_the_rdma_adapter(tmp_path) -> None:
    settings = dict(transport="rdma", rdma_provider="soft", rdma_address="127.0.0.1")
    ranks = Communicator.local(2, **settings)
    for pending in [comm.start.barrier() for comm in ranks]:
        pending.wait()
    assert "rdma" in ranks[0].link_kind(1)
    with pytest.raises(ignis.Error, match="(?i)networkdirect|missing.dll"):
        Communicator.local(
            2, transport="rdma", rdma_provider="networkdirect", nd_provider=tmp_path / "missing.dll"
        )
    with pytest.raises(TypeError, match="nd_provider"):
        Communicator.local(1, nd_provider=3)


@pytest.mark.parametrize("bad", [{"transport": "tpc"}, {"timeout": -1}])
def test_a_bad_keyword_on_one_rank_fails_the_join_of_all(bad) -> None:
    id = ignis.unique_id()

    def body(rank: int) -> None:
        with pytest.raises(ignis.InvalidArgumentError, match='"tpc"|is -1'):
            Communicator.join(id, rank, 2, **(bad if rank else {}))

    on_processes(2, body)


@pytest.mark.parametrize("status", [None, 0, 3])
def test_a_with_block_closes_on_a_successful_exit_and_aborts_on_another(status) -> None:
    sender, receiver = Communicator.local(2, transport="tcp")
    data = bytearray(4)
    linked = receiver.start.receive(data, 0)
    sender.send(b"link", 1)
    linked.wait()
    with pytest.raises(SystemExit), sender:
        sender.send(b"last", 1)
        raise SystemExit(status)
    if status:
        with pytest.raises(ignis.AbortedError):
            receiver.barrier()
    else:
        receiver.receive(data, 0)
        assert data == b"last"
        with pytest.raises(ignis.RankLostError):
            receiver.barrier()


def test_bad_settings_are_named() -> None:
    with pytest.raises(ValueError, match="pigeon"):
        Communicator.from_env(transport="pigeon")
    with pytest.raises(ValueError, match="unique id"):
        Communicator.join("abc", 0, 1)
    with pytest.raises(ValueError, match="size is -1"):
        Communicator.local(-1)
    assert Communicator.from_env(timeout=math.inf).timeout == math.inf
