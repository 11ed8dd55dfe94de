"""What runs in a process that `spawn` has started. It answers each of the parent's steps with one report."""

import contextlib
import ctypes
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from ._agreement import describe
from ._communicator import Communicator, Settings, unique_id
from ._errors import AbortedError, RankLostError

SENDING_FUNCTIONS = (
    "define the function with `def` at the top level of a script or a module, outside "
    '`if __name__ == "__main__":` and not in a notebook or at the prompt, and pass it data in `args`'
)
_PR_SET_PDEATHSIG = 1


class Failure(NamedTuple):
    #: It continues "rank 3 ...".
    summary: str
    traceback: str = ""
    #: The exception, if it can be pickled.
    pickled: bytes = b""
    #: Whether it only says that another rank has failed.
    is_echo: bool = False
    #: By `time.monotonic`, which all processes of a host share.
    time: float = 0.0


def _failure(summary: str, error: BaseException) -> Failure:
    now, pickled = time.monotonic(), b""
    with contextlib.suppress(Exception):
        pickled = pickle.dumps(error)
    # A program may wrap an echo in an exception of its own.
    chain: list[BaseException] = [error]
    while (earlier := chain[-1].__cause__ or chain[-1].__context__) and not any(
        it is earlier for it in chain
    ):
        chain.append(earlier)
    is_echo = any(isinstance(it, AbortedError | RankLostError) for it in chain)
    return Failure(summary, "".join(traceback.format_exception(error)), pickled, is_echo, now)


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent, "multiprocessing started this process"

    def watch() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, name="ignis-parent", daemon=True).start()
    if sys.platform == "linux":
        # Unlike the thread, this needs no GIL, which the function may never let go of.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def _result(comm: Communicator, function: Any, arguments: tuple[Any, ...]) -> bytes | Failure:
    try:
        result = function(comm, *arguments)
    except SystemExit as error:
        if error.code not in (None, 0):
            raise
        result = None
    try:
        return pickle.dumps(result)
    except Exception as error:
        return _failure(f"returned something that cannot be pickled: {describe(error)}", error)


def main(parent: Connection, rank: int, size: int, settings: Settings) -> None:
    comm = None

    def report(outcome: bytes | str | Failure | None) -> None:
        # The parent may end this process as soon as it has the report.
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        # It is past listening if it is ending the ranks, or has died.
        with contextlib.suppress(OSError):
            parent.send(outcome)

    try:
        _end_with_parent()
        report(None)
        job = parent.recv()
        try:
            function, arguments = pickle.loads(job)
        except Exception as error:
            return report(
                _failure(f"cannot load the function: {describe(error)}; {SENDING_FUNCTIONS}", error)
            )
        del job
        report(None)
        # Joining has a timeout, so it begins only once every rank is past its imports.
        parent.recv()
        report(unique_id(**settings) if rank == 0 else None)
        comm = Communicator.join(parent.recv(), rank, size, **settings)
        outcome = _result(comm, function, arguments)
        if not isinstance(outcome, Failure):
            comm.close()
        report(outcome)
    except BaseException as error:
        report(_failure(f"raised {describe(error)}", error))
    finally:
        # The report has gone first, so that it comes before the other ranks' echoes.
        if comm:
            comm._comm.close(False)
