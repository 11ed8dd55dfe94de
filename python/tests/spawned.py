"""Functions for `ignis.spawn`. Its processes import this module, so it imports little."""

import itertools
import os
import signal
import sys
import time
from pathlib import Path

import ignis


def sums(comm: ignis.Communicator, factor: int, padding: bytes) -> tuple[int, int, float, int]:
    return comm.rank, comm.all_reduce_scalar(comm.rank * factor), comm.timeout, len(padding)


def fails(comm: ignis.Communicator, how: str) -> object:
    """The last rank fails. Rank 0 then waits in a call, and any other is busy elsewhere."""
    with comm.split(0) as part:
        if comm.rank == 0:
            try:
                part.barrier()
            except ignis.Error as echo:
                raise RuntimeError("only an echo") from echo
        elif comm.rank < comm.size - 1:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            time.sleep(100)
        elif how == "late":
            part.abort()
            time.sleep(0.3)
            raise ZeroDivisionError("the real cause")
        elif how == "exit":
            sys.exit(3)
        elif how == "kill":
            os._exit(9) if sys.platform == "win32" else os.kill(os.getpid(), signal.SIGKILL)
    return None


def returns_a_lambda(_comm: ignis.Communicator) -> object:
    return lambda: 0


def never_ends(comm: ignis.Communicator, path: str) -> None:
    """Writes the ranks' process ids to `path`. Rank 0 then keeps the GIL for good."""
    ids = comm.gather_object(os.getpid())
    if ids:
        Path(path).write_text(" ".join(map(str, ids)) + "\n")
        sum(itertools.repeat(0))
    time.sleep(100)
