"""Probes, receives of any length or tag, objects, cancelling, and waiting for any call."""

import pickle
import threading
import time
from typing import Any

import numpy as np
import pytest

import ignis
from ignis import ANY_TAG, Communicator, Received
from support import on_threads

#: A send of this many bytes ends only once its receive has begun.
LARGE = 1 << 20


def test_a_probe_describes_a_message_and_leaves_it() -> None:
    first, second = Communicator.local(2)
    assert second.try_probe(tag=ANY_TAG) is None
    with pytest.raises(ignis.TimedOutError):
        second.probe(0, timeout=0.01)
    probing = second.start.probe(tag=5)
    sends = [first.start.send(np.ones(3, "f4"), 1, tag=9), first.start.send(np.ones(LARGE, "c8"), 1, tag=5)]
    assert probing.wait() == second.try_probe(0, 5) == Received(0, 5, LARGE, 8 * LARGE)
    assert second.probe(None, ANY_TAG) == Received(source=0, tag=9, count=3, bytes=12)
    assert second.receive(np.zeros(3, "f4"), tag=ANY_TAG) == 0
    second.group(receives=[(np.zeros(LARGE, "c8"), 0, ANY_TAG)])
    assert [it.wait() for it in sends] == [0, 0] and second.try_probe(tag=ANY_TAG) is None
    with pytest.raises(ignis.InvalidArgumentError, match="a send must have a tag"):
        first.send(b"", 1, ANY_TAG)
    assert pickle.loads(pickle.dumps(ANY_TAG)) is ANY_TAG


def test_a_receive_up_to_a_length_leaves_what_does_not_fit() -> None:
    first, second = Communicator.local(2)
    room = np.full(4, -1)
    early = second.start.receive_up_to(room, tag=ANY_TAG)
    for count in (2, 0, 5):
        first.send(np.arange(count), 1, tag=count)
    assert (early.wait(), room.tolist()) == (Received(0, 2, 2, 16), [0, 1, -1, -1])
    assert second.receive_up_to(room, 0).count == 0
    for unfit in (room, np.zeros(5)):
        with pytest.raises(ignis.MismatchError, match="still there"):
            second.receive_up_to(unfit, 0, 5)
    assert second.receive_up_to(np.full(9, 0), 0, 5).count == 5 and second.error is None


def test_only_a_receive_that_has_not_matched_is_cancelled() -> None:
    first, second = Communicator.local(2)
    untouched, room = bytearray(2), bytearray(2)
    cancelled, kept = second.start.receive(untouched), second.start.receive(room)
    assert cancelled.cancel() and cancelled.is_done() and cancelled.cancel()
    untouched.append(0)
    with pytest.raises(ignis.CancelledError):
        cancelled.wait()
    first.send(b"hi", 1)
    assert (kept.wait(), kept.cancel(), room, untouched) == (0, False, b"hi", bytes(3))
    others = [first.start.send(bytes(LARGE), 1), first.start.barrier()]
    assert not any(it.cancel() for it in others)
    second.receive(bytearray(LARGE))
    second.barrier()
    assert [it.wait() for it in others] == [0, 0]


def test_closing_withdraws_a_receive_that_nothing_can_match() -> None:
    pending = []
    on_threads(2, lambda comm: pending.append(comm.start.receive_object(tag=ANY_TAG)), timeout=20)
    for each in pending:
        with pytest.raises(ignis.CancelledError, match="withdrawn"):
            each.wait()


def test_wait_any() -> None:
    (first, second), (alone,) = Communicator.local(2), Communicator.local(1)
    calls = [alone.start.receive_object(), second.start.barrier(), second.start.receive_up_to(bytearray(9))]
    with pytest.raises(ignis.TimedOutError, match="run on"):
        ignis.wait_any(calls, timeout=0.01)
    threading.Timer(0.1, first.send, (b"abc", 1)).start()
    assert ignis.wait_any(iter(calls)) == 2 and calls.pop().wait().count == 3
    first.abort()
    assert ignis.wait_any(calls) == 1 and not calls[0].is_done()
    for bad in ([], [calls[0], None], 3):
        with pytest.raises(ignis.InvalidArgumentError):
            ignis.wait_any(bad)


class Unloadable:
    def __reduce__(self) -> Any:
        return int, ("not a number",)


def test_objects() -> None:
    first, second = Communicator.local(2)
    sending = first.start.send_object(["x" * LARGE], 1, tag=3)
    with pytest.raises(ignis.ObjectError, match="rank 0 cannot pickle"):
        first.send_object(lambda: 0, 1)
    for value in (Unloadable(), None):
        first.send_object(value, 1)
    with pytest.raises(ignis.ObjectError, match="rank 1 cannot unpickle the object from rank 0: ValueError"):
        second.receive_object(0)
    assert second.receive_object(0) is None

    dropped = second.start.receive_object(tag=ANY_TAG)
    ignis.wait_any([dropped])
    del dropped
    receiving = second.start.receive_object(tag=3)
    assert receiving.wait() == ["x" * LARGE] and receiving.wait() is receiving.wait() and sending.wait() == 0


def test_only_what_send_object_sent_is_unpickled() -> None:
    first, second = Communicator.local(2)
    first.send(pickle.dumps("a buffer"), 1)
    with pytest.raises(ignis.MismatchError, match="of u8, but rank 1 receives pickle"):
        second.receive_object()
    assert second.receive_up_to(bytearray(100)).count == len(pickle.dumps("a buffer"))


@pytest.mark.parametrize("how", ["kept", "dropped", "posted"])
def test_a_call_takes_no_longer_with_many_pending(how: str) -> None:
    """It times the calling thread, which runs the package's own code."""

    def seconds_each(count: int) -> float:
        (comm,), room = Communicator.local(1), bytearray(1)
        # PyTorch's receives are posted.
        start = (lambda *it: comm._comm.post((False, *it))) if how == "posted" else comm.start.receive
        begun, kept = time.thread_time(), []
        for tag in range(count):
            pending = start(room, 0, tag)
            kept += [] if how == "dropped" else [pending]
        seconds = time.thread_time() - begun
        assert all(it.cancel() for it in kept)
        comm.abort()
        return seconds / count

    assert seconds_each(20_000) < 5 * seconds_each(1000)
