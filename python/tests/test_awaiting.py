"""`await pending`, on a loop that can watch a socket and on one that cannot, like Windows's."""

import asyncio
import contextlib
import random
import time
from collections.abc import Callable, Coroutine, Iterator
from typing import Any

import numpy as np
import pytest

import ignis
from ignis import Communicator

Run = Callable[[Coroutine[Any, Any, None]], None]
LARGE = 1 << 20


class LoopWithoutReaders(asyncio.SelectorEventLoop):
    def add_reader(self, *_arguments: Any) -> None:
        raise NotImplementedError


@pytest.fixture(params=[asyncio.new_event_loop, LoopWithoutReaders])
def run(request: pytest.FixtureRequest) -> Iterator[Run]:
    with asyncio.Runner(loop_factory=request.param) as runner:
        yield lambda main: runner.run(asyncio.wait_for(main, 60))


def test_one_loop_runs_two_ranks(run: Run) -> None:
    async def rank(comm: Communicator) -> None:
        values = np.ones(LARGE)
        await asyncio.sleep(0.05 * comm.rank)
        assert await comm.start.all_reduce(values) == comm.rank and (values == 2).all()
        peer = 1 - comm.rank
        results = await asyncio.gather(
            comm.start.receive_object(peer), comm.start.send_object((None, 1), peer)
        )
        assert results == [(None, 1), comm.rank]
        barrier = comm.start.barrier()
        assert (
            await asyncio.gather(asyncio.create_task(barrier), asyncio.wait_for(barrier, 60))
            == [comm.rank] * 2
        )
        with pytest.raises(ignis.MismatchError):
            await comm.start.all_reduce(np.ones(1 + comm.rank))

    async def main() -> None:
        await asyncio.gather(*map(rank, Communicator.local(2)))

    run(main())


def test_a_receive_that_is_given_up_leaves_the_next_message(run: Run) -> None:
    async def main() -> None:
        (first, second), room = Communicator.local(2), bytearray(1)
        for start in (lambda: second.start.receive(room), second.start.receive_object, second.start.probe):
            for limit in (0, 0.01):
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(start(), limit)
            with pytest.raises(TimeoutError):
                async with asyncio.timeout(0.01):
                    await start()
            task = asyncio.ensure_future(pending := start())
            task.cancel()
            await asyncio.wait([task])
            assert task.cancelled() and pending.cancel()
        first.send(b"x", 1)
        assert (await second.start.receive_up_to(bytearray(9))).count == 1 and room == b"\0"

    run(main())


@pytest.mark.parametrize("turns", range(4))
def test_a_cancellation_that_crosses_a_wake_up_leaves_later_ones_working(run: Run, turns: int) -> None:
    async def main() -> None:
        first, second = Communicator.local(2)
        for cancels in (True, False):
            task = asyncio.create_task(pending := first.start.barrier())
            await asyncio.sleep(0.01)
            second.barrier()
            pending.wait()
            time.sleep(0.01)
            for _ in range(turns):
                await asyncio.sleep(0)
            if cancels:
                task.cancel()
            assert (await asyncio.wait([task], timeout=10))[0]

    run(main())


def test_a_collective_runs_on_when_its_task_is_cancelled(run: Run) -> None:
    async def main() -> None:
        first, second = Communicator.local(2)
        pending = first.start.all_reduce(values := np.ones(1))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(pending, 0.01)
        second.all_reduce(np.ones(1))
        assert await pending == 0 and values == 2

    run(main())


def test_an_object_that_has_come_goes_to_the_next_receive_in_order(run: Run) -> None:
    async def main() -> None:
        first, second = Communicator.local(2)
        task = asyncio.create_task(pending := second.start.receive_object())
        await asyncio.sleep(0)
        for value in range(2):
            first.send_object(value, 1)
        ignis.wait_any([pending])
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled() and [second.receive_object(), second.receive_object()] == [0, 1]

    run(main())


@pytest.mark.parametrize("size", [0, 1, LARGE])
@pytest.mark.parametrize("has_ended", [False, True])
def test_a_message_that_has_matched_goes_to_the_next_receive_in_order(
    run: Run, size: int, has_ended: bool
) -> None:
    async def main() -> None:
        (first, second), room = Communicator.local(2), np.zeros(size + 1)
        first.send(b"earlier", 1, tag=1)
        task = asyncio.create_task(pending := second.start.receive_up_to(room, tag=2))
        await asyncio.sleep(0)
        sending = first.start.send(np.ones(size), 1, tag=2)
        first.send(b"later", 1, tag=3)
        second.probe(tag=3)
        if has_ended:
            ignis.wait_any([pending])
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled() and sending.wait() == 0
        with pytest.raises(ignis.CancelledError):
            pending.wait()
        room[:] = 0
        rooms = [bytearray(9), room, bytearray(9)]
        assert [second.receive_up_to(it, tag=ignis.ANY_TAG).tag for it in rooms] == [1, 2, 3]
        assert room.sum() == size and second.try_probe(tag=ignis.ANY_TAG) is None

    run(main())


@pytest.mark.parametrize("size", [1, LARGE // 8])
def test_timeouts_that_race_with_messages_lose_none(run: Run, size: int) -> None:
    (first, second), chance, count = Communicator.local(2), random.Random(1), 100

    def send() -> None:
        for number in range(count):
            time.sleep(0.001 * (number % 3))
            first.send(np.full(size, number), 1)

    async def main() -> None:
        sending, room, taken = asyncio.create_task(asyncio.to_thread(send)), np.full(size, -1), []
        while len(taken) < count:
            limit = chance.choice([0, 0.0005, 0.001])
            with contextlib.suppress(TimeoutError):
                if chance.random() < 0.5:
                    await asyncio.wait_for(second.start.receive(room), limit)
                else:
                    async with asyncio.timeout(limit):
                        await second.start.receive_up_to(room)
                taken.append((room[0], room[-1]))
        await sending
        assert taken == [(number, number) for number in range(count)]

    run(main())
