"""Runs a function as several ranks."""

import contextlib
import multiprocessing
import os
import random
import socket
import subprocess
import sys
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any

import ignis

TIME_LIMIT = 180
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


def run(*command, **variables):
    """Runs a program that must succeed, with these environment variables added."""
    done = subprocess.run(
        list(map(str, command)),
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=TIME_LIMIT,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def free_port():
    """It lies below the ports that the system hands out, which another process could get meanwhile."""
    for port in random.SystemRandom().sample(range(20_000, 29_000), 100):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("no port from 20000 to 28999 is free")


def on_threads(size: int, body: Callable[[ignis.Communicator], object], **settings: Any) -> None:
    def run(comm: ignis.Communicator) -> None:
        with comm:
            body(comm)

    with ThreadPoolExecutor(size) as pool:
        futures = [pool.submit(run, it) for it in ignis.Communicator.local(size, **settings)]
        errors = [future.exception() for future in futures]
    # The first failure aborts the others.
    for error in sorted(filter(None, errors), key=lambda error: isinstance(error, ignis.AbortedError)):
        raise error


def on_processes(size: int, body: Callable[[int], Any], dying: Sequence[int] = ()) -> list[Any]:
    """Returns what each rank did. They are forked, since importing PyTorch takes seconds."""

    def run(rank: int, answer: Connection) -> None:
        try:
            answer.send((body(rank), None))
        except BaseException:
            answer.send((None, f"rank {rank}: {traceback.format_exc()}"))

    context = multiprocessing.get_context("fork")
    ranks = []
    try:
        for rank in range(size):
            ours, theirs = context.Pipe(duplex=False)
            ranks.append((context.Process(target=run, args=(rank, theirs)), ours))
            ranks[-1][0].start()
            theirs.close()
        answers = []
        for rank, (process, pipe) in enumerate(ranks):
            try:
                answers.append(pipe.recv() if pipe.poll(TIME_LIMIT) else (None, f"rank {rank} hangs"))
            except EOFError:
                process.join()
                answers.append((None, None if rank in dying else f"rank {rank} died with {process.exitcode}"))
        failures = [failure for _, failure in answers if failure]
        assert not failures, "\n".join(failures)
        return [result for result, _ in answers]
    finally:
        for process, _ in ranks:
            process.kill()
            process.join()
