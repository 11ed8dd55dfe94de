"""Lets asyncio wait for calls and transfers. The library wakes a loop through a socket, without the GIL."""

import asyncio
import contextlib
import socket
import weakref
from collections.abc import Coroutine
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from ._errors import Error
from ._native import Agent, Pending, Transfer, Wakeups
from .transfer import Path, RemoteRegion

if TYPE_CHECKING:
    from typing_extensions import Buffer

T = TypeVar("T", covariant=True)


class _Pollable(Protocol[T]):
    def _poll(self, wakeups: Wakeups, token: int) -> T | None:
        """The result, or else None, and `wakeups` gets `token` when it is worth asking again."""


class _Sleepers:
    """The tasks of one event loop that wait for the library. It does not keep its loop alive."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._socket, theirs = socket.socketpair()
        weakref.finalize(self, self._socket.close)
        self._socket.setblocking(False)
        theirs.setblocking(False)
        self.wakeups = Wakeups(theirs.detach())
        self._futures: dict[int, set[asyncio.Future[None]]] = {}
        self._reader: asyncio.Task[None] | None = None
        self._needs_reader = False
        try:
            loop.add_reader(self._socket.fileno(), self._read_now)
        except NotImplementedError:  # Windows's default loop
            self._needs_reader = True

    async def sleep(self, token: int) -> None:
        loop = asyncio.get_running_loop()
        future = loop.create_future()
        self._futures.setdefault(token, set()).add(future)
        if self._needs_reader and not self._reader:
            self._reader = loop.create_task(self._read_always())
        try:
            await future
        finally:
            self._futures[token].remove(future)
            if not self._futures[token]:
                del self._futures[token]
            if self._reader and not self._futures:
                self._reader.cancel()
                self._reader = None

    def _read_now(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._socket.recv(4096)
        self._wake()

    async def _read_always(self) -> None:
        while True:
            # An earlier reader may have been cancelled with the byte in hand, and no other comes until this.
            self._wake()
            await asyncio.get_running_loop().sock_recv(self._socket, 4096)

    def _wake(self) -> None:
        for token in self.wakeups.take():
            for future in self._futures.get(token, ()):
                if not future.done():
                    future.set_result(None)


_SLEEPERS: "weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Sleepers]" = weakref.WeakKeyDictionary()


async def polled(source: _Pollable[T]) -> T:
    loop = asyncio.get_running_loop()
    sleepers = _SLEEPERS.get(loop) or _SLEEPERS.setdefault(loop, _Sleepers(loop))
    while (found := source._poll(sleepers.wakeups, id(source))) is None:
        await sleepers.sleep(id(source))
    return found


async def result(pending: Pending[T], cancellation: BaseException | None = None) -> T:
    """`cancellation` has come before the first step."""
    if cancellation is None:
        try:
            await polled(pending)
            return pending.wait()
        except asyncio.CancelledError as error:
            cancellation = error
    while not pending._abandon():
        # The message can be put back once all of it has come.
        with contextlib.suppress(asyncio.CancelledError):
            await polled(pending)
    raise cancellation


#: For each task whose coroutine is a `Pending` itself, the coroutine that does the work.
_RUNNING: dict[object, Coroutine[Any, Any, Any]] = {}


def step(pending: Pending[Any], error: BaseException | None) -> Any:
    task = asyncio.current_task()
    if coroutine := _RUNNING.pop(task, None):
        awaited = coroutine.send(None) if error is None else coroutine.throw(error)
    else:
        coroutine = result(pending, error)
        awaited = coroutine.send(None)
    _RUNNING[task] = coroutine
    return awaited


async def outcome(transfer: Transfer) -> Path:
    try:
        return await polled(transfer)
    except asyncio.CancelledError:
        transfer.cancel()
        # Whoever cancelled the task may reuse the memory once that has ended.
        with contextlib.suppress(Error):
            await polled(transfer)
        raise


async def remote_region(agent: Agent, ticket: "Buffer") -> RemoteRegion:
    remote, opening = agent._start_open(ticket)
    await opening
    return remote
