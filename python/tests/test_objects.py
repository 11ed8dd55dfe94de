"""Pickled objects, and single numbers."""

import itertools
import math
import time
from fractions import Fraction
from typing import Any

import ml_dtypes
import numpy as np
import pytest

import ignis
from ignis import Communicator
from support import on_threads


class Unloadable:
    def __reduce__(self) -> Any:
        return int, ("not a number",)


class Interrupts:
    def __reduce__(self) -> Any:
        raise KeyboardInterrupt


def test_every_collective_of_objects() -> None:
    def body(comm: Communicator) -> None:
        rank, values = comm.rank, [None, {"a": [1.5]}, "x" * 100_000]
        assert comm.broadcast_object(values if rank == 2 else lambda: "ignored", 2) == values
        assert comm.broadcast_object() is None
        gathered = comm.all_gather_object(values[rank])
        assert gathered == values and gathered[1] is not values[1]
        assert comm.gather_object(values[rank], np.int8(1)) == (values if rank == 1 else None)
        assert comm.scatter_object(iter(values) if rank == 1 else None, root=1) == values[rank]
        for order in "CF":
            sent = np.arange(60_000.0).reshape(200, 300).copy(order)
            received = comm.broadcast_object(sent)
            assert np.array_equal(received, sent) and received.flags.writeable

    on_threads(3, body)


def test_one_rank_alone() -> None:
    with Communicator.local(1)[0] as comm:
        assert comm.gather_object(comm.scatter_object([comm.all_reduce_scalar(2, "avg")])) == [2.0]


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (lambda: 0, r"rank 1 cannot pickle .*lambda"),
        (np.zeros(ignis.MOST_OBJECT_BYTES + 1, "u1"), r"rank 1 cannot send .* more than 1073741824 bytes"),
        (Unloadable(), r"cannot unpickle the object from rank 1: ValueError: .*not a number"),
    ],
    ids=["unpicklable", "too large", "unloadable"],
)
def test_a_bad_object_fails_the_call_on_every_rank_and_nothing_else(bad: Any, words: str) -> None:
    def body(comm: Communicator) -> None:
        own, begun = bad if comm.rank == 1 else "good", time.thread_time()
        for call, loaders in [
            (lambda: comm.broadcast_object(own, 1), (0, 1, 2)),
            (lambda: comm.all_gather_object(own), (0, 1, 2)),
            (lambda: comm.gather_object(own, 2), (2,)),
            (lambda: comm.scatter_object([own, 1, 2], 1), (0,)),
        ]:
            with pytest.raises(ignis.ObjectError, match=words) as raised:
                call()
            assert raised.value.ranks == (loaders if isinstance(bad, Unloadable) else (1,))
            assert comm.all_gather_object(comm.rank) == [0, 1, 2]
        assert time.thread_time() - begun < 1, "a large array is refused without being copied"

    on_threads(3, body)


def test_bad_arguments_on_one_rank_leave_the_ranks_in_step() -> None:
    def body(comm: Communicator) -> None:
        for values, words in [([1], "too few"), (itertools.count(), "too many"), (None, "cannot list")]:
            with pytest.raises(ignis.InvalidArgumentError, match=f"rank 0 .*{words}.* each of the 2 ranks"):
                comm.scatter_object(values)
        for root in (-1, 2, "0"):
            with pytest.raises(ignis.InvalidArgumentError, match="rank 1 gave a root"):
                comm.broadcast_object(1, root if comm.rank else 0)
        with pytest.raises(ignis.MismatchError, match=r"root=0\), but rank 1 gather_object\(root=1"):
            comm.gather_object(1, comm.rank)
        with pytest.raises(ignis.MismatchError, match="all_reduce_scalar.*all_gather_object"):
            comm.all_gather_object(1) if comm.rank else comm.all_reduce_scalar(1)
        assert comm.all_reduce_scalar(1) == 2

    on_threads(2, body)


def test_an_error_has_the_global_ranks() -> None:
    def body(comm: Communicator) -> None:
        with comm.split(0, -comm.rank) as backwards, pytest.raises(ignis.ObjectError) as raised:
            backwards.broadcast_object(lambda: 0)
        assert (raised.value.ranks, raised.value.global_ranks) == ((0,), (1,))

    on_threads(2, body)


def test_an_interruption_between_the_steps_of_a_call_leaves_no_rank_waiting() -> None:
    def body(comm: Communicator) -> None:
        with pytest.raises(ignis.AbortedError if comm.rank else KeyboardInterrupt):
            comm.broadcast_object(Interrupts())

    on_threads(2, body)


SCALARS = [
    ("sum", [2**53, 1, 2], 2**53 + 3),
    ("sum", [np.uint64(2**64 - 1), 2**127 - 1, np.int8(-1)], 2**127 + 2**64 - 3),
    ("product", [-(2**127), 2**100, 3], -3 * 2**227),
    ("sum", [sum([]), 0.25, np.float32(0.5)], 0.75),
    ("sum", [1e16, 1.0, -1e16], 0.0),
    ("sum", [True, np.True_, False], 2),
    ("sum", [1, np.complex64(2j), 0.5], 1.5 + 2j),
    ("sum", [np.array(1.0), np.ones((1, 1), "f2"), ml_dtypes.bfloat16(1.5)], 3.5),
    ("avg", [1, 2, 2], 5 / 3),
    (" Max", [2**60 + 1, 2**60, -1], 2**60 + 1),
    ("max", [3, 0.5, True], 3.0),
    ("max", [-0.0, 0.0, -0.0], 0.0),
    ("min", [0.0, -0.0, 1], -0.0),
    ("min", [1.0, math.nan, -math.inf], math.nan),
    ("max", [False, True, False], True),
    ("and", [True, True, np.False_], False),
    ("or", [True, 4, 8], 13),
    ("xor", [True, True, True], True),
]


def test_scalars() -> None:
    def body(comm: Communicator) -> None:
        for op, values, expected in SCALARS:
            assert repr(comm.all_reduce_scalar(values[comm.rank], op)) == repr(expected), (op, values)

    on_threads(3, body)


def test_a_bad_scalar_is_refused_on_every_rank() -> None:
    def body(comm: Communicator) -> None:
        for value, op, words in [
            (2**127, "sum", "more than 128 bits"),
            ("1", "sum", "str is not"),
            (Fraction(1, 3), "sum", "Fraction is not"),
            (np.datetime64(1, "ns"), "max", "datetime64 is not"),
            (np.ones(2), "sum", "did not give one number"),
            (0.5, "or", "a float, which has no 'or'"),
            (1j, "min", "a complex number, which has no 'min'"),
        ]:
            with pytest.raises(ignis.InvalidArgumentError, match=f"rank 1 .*{words}") as raised:
                comm.all_reduce_scalar(value if comm.rank else 1, op)
            assert raised.value.ranks == (1,)
        with pytest.raises(ignis.InvalidArgumentError, match="use sum, product"):
            comm.all_reduce_scalar(1, "add")
        with pytest.raises(ignis.MismatchError, match="op=min.*op=max"):
            comm.all_reduce_scalar(1, ["min", "max"][comm.rank])
        assert comm.all_reduce_scalar(1) == 2

    on_threads(2, body)
