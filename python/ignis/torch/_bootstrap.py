"""Joins a group's ranks through PyTorch's store.

A store outlives its groups and torchrun's restarts, so an id found there may be from a rank 0 that is gone.
Each rank therefore adds one to a counter of requests, and rank 0 keeps publishing its id with that counter's
value for as long as it joins. A rank takes only an id whose count includes its own request.
"""

import contextlib
import os
import secrets
import threading
import time
from collections import deque
from collections.abc import Iterator
from datetime import timedelta

import torch.distributed as dist

from .._errors import Error, TimedOutError, UnreachableError, UsageError
from .._native import Builder, NativeComm

_FAILED = "failed:"
#: How long a rank 0 that cannot listen goes on telling the others why.
_FAILURE_SECONDS = 2.0
#: Recent (rank, answer) pairs. Rank 0 may still publish one group's id when this rank asks for the next.
_used: deque[tuple[int, str]] = deque(maxlen=1024)


def subgroup(parent: NativeComm | None, ranks: list[int], name: str, timeout: timedelta) -> NativeComm | None:
    """Joins some of `parent`'s ranks with no store, unless it was shut down or inherited by a fork."""
    with contextlib.suppress(UsageError):
        return parent.subgroup(ranks, name, timeout.total_seconds()) if parent else None
    return None


def join(
    store: dist.Store, rank: int, size: int, timeout: timedelta, *, is_one_job: bool = True
) -> NativeComm:
    """`is_one_job` says that one launcher started all the ranks, so that its variables describe them."""
    interface = _interface(is_one_job)
    try:
        builder = Builder(timeout=timeout.total_seconds(), interface=interface)
        return _join(builder, store, rank, size, timeout)
    except Error as error:
        if interface:
            # The library knows the setting only by its own name.
            error.args = (str(error).replace("IGNIS_INTERFACE=", "GLOO_SOCKET_IFNAME="),)
        raise


def _join(builder: Builder, store: dist.Store, rank: int, size: int, timeout: timedelta) -> NativeComm:
    if size == 1:
        return builder.local(1)[0]
    store = dist.PrefixStore(f"ignis/{size}", store)
    if rank != 0:
        return builder.join(_request(store, rank, timeout), rank, size)
    try:
        id = builder.unique_id()
    except Error as error:
        with _publishing(store, f"{_FAILED}{secrets.token_hex(8)} {error}"):
            time.sleep(_FAILURE_SECONDS)
        raise
    with _publishing(store, id):
        return builder.join(id, rank, size)


def _interface(is_one_job: bool) -> str | None:
    if os.environ.get("IGNIS_INTERFACE", "").strip():
        return None
    if gloo := os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0].strip():
        return gloo
    local, world = os.environ.get("LOCAL_WORLD_SIZE"), os.environ.get("WORLD_SIZE")
    return "127.0.0.1" if is_one_job and local and local == world else None


def _pause(begun: float) -> float:
    return min(max((time.monotonic() - begun) / 4, 0.001), 0.1)


@contextlib.contextmanager
def _publishing(store: dist.Store, answer: str) -> Iterator[None]:
    begun, stopped = time.monotonic(), threading.Event()

    def serve(answered: int) -> None:
        # If the store is lost, the other ranks find that out for themselves.
        with contextlib.suppress(RuntimeError):
            while not stopped.wait(_pause(begun)):
                if (requests := int(store.get("requests"))) != answered:
                    store.set("answer", f"{requests} {answer}")
                    answered = requests

    requests = store.add("requests", 0)
    store.set("answer", f"{requests} {answer}")
    thread = threading.Thread(target=serve, args=[requests], name="ignis-store")
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()


def _request(store: dist.Store, rank: int, timeout: timedelta) -> str:
    begun, request = time.monotonic(), store.add("requests", 1)
    # The store's own wait would not name the rank, or end on Ctrl-C.
    while True:
        if store.check(["answer"]):
            requests, answer = store.get("answer").decode().split(" ", 1)
            if int(requests) >= request and (rank, answer) not in _used:
                break
        if time.monotonic() - begun > timeout.total_seconds():
            raise TimedOutError(f"rank 0 did not join within {timeout.total_seconds():g} s", [0])
        time.sleep(_pause(begun))
    _used.append((rank, answer))
    if answer.startswith(_FAILED):
        raise UnreachableError(f"rank 0 failed: {answer.split(' ', 1)[1]}", [0])
    return answer
