"""Runs a function as the ranks of a job on this host, each in a new process."""

import contextlib
import math
import multiprocessing
import multiprocessing.connection
import operator
import os
import pickle
import signal
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, Unpack

from . import _spawned
from ._agreement import describe
from ._communicator import Settings
from ._errors import InvalidArgumentError, ResourceError, SpawnError, UsageError, refusal
from ._native import Builder
from ._spawned import SENDING_FUNCTIONS, Failure

T = TypeVar("T")

#: As for `ignis run`.
_MOST_RANKS = 1024
_PROCESS_NAME = "ignis-rank-"
#: The exit code of a process whose main module calls `spawn` while it is being imported.
_UNGUARDED = 86
_IMPORTING = "while it imported the main module, which must be a file that can be imported"
#: For how long a failure that only echoes another is held back, in case that other one is reported.
_ECHO_SECONDS = 5.0
#: How long ranks get to end by themselves after a failure, and again after they are told to.
_GRACE_SECONDS = 1.0
#: A process that a rank has forked keeps its pipe open, so a death is also looked for this often.
_POLL_SECONDS = 0.1
#: Windows waits for at most 63 things at once.
_MOST_WAITED_FOR = 60


def spawn(
    function: Callable[..., T], size: int, args: Iterable[Any] = (), **settings: Unpack[Settings]
) -> list[T]:
    """Calls `function(communicator, *args)` in each of `size` new processes, and returns the ranks' results.

    The processes import the main module, so call this under `if __name__ == "__main__":`. The function,
    `args` and the results are pickled. If a rank fails, this ends the others and raises `SpawnError`.
    """
    if (
        multiprocessing.current_process().name.startswith(_PROCESS_NAME)
        and not multiprocessing.parent_process()
    ):
        # A rank is still importing the main module. Its parent explains that once, for all ranks.
        os._exit(_UNGUARDED)
    size, job = _checked_size(size), _pickled(function, args)
    # This refuses an unknown keyword, or a value of the wrong type, before any process starts.
    Builder(**settings)
    if settings.get("interface") is None and not os.environ.get("IGNIS_INTERFACE"):
        settings["interface"] = "lo"

    ranks = _Ranks()
    try:
        ranks.start(size, settings)
        ranks.collect(_IMPORTING)
        ranks.send(job)
        ranks.collect("while it loaded the function")
        ranks.send(None)
        ranks.send(ranks.collect("before it had joined")[0])
        results = ranks.collect("before the function had returned")
        ranks.await_exits()
    except SpawnError:
        # The others hear of the failure at their next call, and can then run their own clean-up.
        ranks.hang_up()
        ranks.join(_GRACE_SECONDS)
        raise
    finally:
        ranks.end()
    return [_unpickled(rank, result) for rank, result in enumerate(results)]


def _checked_size(size: Any) -> int:
    with contextlib.suppress(TypeError):
        if 1 <= operator.index(size) <= _MOST_RANKS:
            return operator.index(size)
    raise InvalidArgumentError(f"cannot spawn that many ranks; give a whole number from 1 to {_MOST_RANKS}")


def _pickled(function: object, args: Iterable[Any]) -> bytes:
    if not callable(function):
        raise InvalidArgumentError(f"spawn takes a function and then a size, not {type(function).__name__}")
    try:
        args = tuple(args)
    except TypeError as error:
        raise refusal("args", error) from error
    try:
        return pickle.dumps((function, args))
    except Exception as error:
        message = f"cannot send the function and its arguments to the ranks: {describe(error)}"
        raise InvalidArgumentError(f"{message}; {SENDING_FUNCTIONS}") from error


def _unpickled(rank: int, result: bytes) -> Any:
    try:
        return pickle.loads(result)
    except Exception as error:
        message = f"rank {rank} returned something that cannot be unpickled: {describe(error)}"
        raise SpawnError(message, [rank]) from error


def _ending(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    return f"was killed by {next((it.name for it in signal.Signals if it == -code), f'signal {-code}')}"


def _error(rank: int, failure: Failure) -> SpawnError:
    error = SpawnError(f"rank {rank} {failure.summary}\n\n{failure.traceback}".rstrip(), [rank])
    with contextlib.suppress(Exception):
        error.__cause__ = pickle.loads(failure.pickled)
    return error


class _Ranks:
    def __init__(self) -> None:
        self._processes: list[Any] = []
        self._pipes: list[Any] = []

    def start(self, size: int, settings: Settings) -> None:
        # Only this method exists on every system, and is safe in a program that has threads or uses a GPU.
        context = multiprocessing.get_context("spawn")
        if multiprocessing.current_process().daemon:
            raise UsageError("a daemonic process, such as a pool's worker, may not start others")
        for rank in range(size):
            try:
                ours, theirs = context.Pipe()
                self._pipes.append(ours)
                with theirs:
                    arguments, name = (theirs, rank, size, settings), f"{_PROCESS_NAME}{rank}"
                    self._processes.append(context.Process(target=_spawned.main, args=arguments, name=name))
                    self._processes[-1].start()
            except OSError as error:
                raise ResourceError(
                    f"cannot start rank {rank}: {error}; spawn fewer ranks", [rank]
                ) from error

    def send(self, message: object) -> None:
        for pipe in self._pipes:
            # The next `collect` finds a rank that has died.
            with contextlib.suppress(OSError):
                pipe.send(message)

    def collect(self, when: str) -> list[Any]:
        """Returns each rank's next report, or raises the first real failure. `when` describes a death."""
        reports: dict[int, Any] = {}
        deadline = math.inf
        while len(reports) < len(self._pipes) and time.monotonic() < deadline:
            awaited = [rank for rank in range(len(self._pipes)) if rank not in reports]
            pipes = [self._pipes[rank] for rank in awaited[:_MOST_WAITED_FOR]]
            multiprocessing.connection.wait(pipes, _POLL_SECONDS)
            for rank in awaited:
                with contextlib.suppress(BlockingIOError):
                    reports[rank] = report = self._report(rank, when)
                    if isinstance(report, Failure):
                        deadline = min(deadline, time.monotonic() + _ECHO_SECONDS if report.is_echo else 0)
        if failures := [(rank, it) for rank, it in reports.items() if isinstance(it, Failure)]:
            raise _error(*min(failures, key=lambda it: (it[1].is_echo, it[1].time)))
        return [reports[rank] for rank in range(len(reports))]

    def _report(self, rank: int, when: str) -> Any:
        """Raises `BlockingIOError` if there is none yet."""
        process, pipe = self._processes[rank], self._pipes[rank]
        # This is asked first, since a rank may report and then exit.
        is_alive = process.is_alive()
        with contextlib.suppress(EOFError, OSError):
            if pipe.poll():
                return pipe.recv()
        if is_alive:
            raise BlockingIOError
        if process.exitcode == _UNGUARDED and when == _IMPORTING:
            main = getattr(sys.modules["__main__"], "__file__", "the main module")
            why = f"imported {main}, as every rank must, and that called ignis.spawn again"
            return Failure(f'{why}; put the call under `if __name__ == "__main__":`')
        return Failure(f"{_ending(process.exitcode)} {when}")

    def await_exits(self) -> None:
        """A rank's threads and exit handlers may still have work to do."""
        for rank, process in enumerate(self._processes):
            while process.is_alive():
                process.join(_POLL_SECONDS)
            if process.exitcode:
                raise _error(rank, Failure(f"{_ending(process.exitcode)} after the function had returned"))

    def hang_up(self) -> None:
        for pipe in self._pipes:
            pipe.close()

    def _living(self) -> list[Any]:
        return [process for process in self._processes if process.is_alive()]

    def join(self, limit: float) -> None:
        deadline = time.monotonic() + limit
        for process in self._living():
            process.join(max(deadline - time.monotonic(), 0))

    def end(self) -> None:
        """Leaves no process running, even if a second Ctrl-C interrupts it."""
        try:
            self.hang_up()
            for process in self._living():
                process.terminate()
            self.join(_GRACE_SECONDS)
        finally:
            living = self._living()
            for process in living:
                process.kill()
            for process in living:
                process.join()
