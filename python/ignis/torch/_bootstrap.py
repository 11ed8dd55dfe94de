"""Joins a group's ranks through PyTorch's store.

A store outlives its groups and torchrun's restarts, so an id found there may be from a rank 0 that is gone.
Each rank therefore adds one to a counter of requests, and rank 0 keeps publishing its id with that counter's
value for as long as it joins. A rank takes only an id whose count includes its own request.
"""

import contextlib
import json
import math
import os
import secrets
import threading
import time
from collections import deque
from collections.abc import Sequence
from datetime import timedelta

import torch.distributed as dist

from .._errors import Error, TimedOutError, UnreachableError, UsageError
from .._native import Builder, NativeComm
from ._threads import start_thread
from ._watched_store import WatchedStore

_FAILED = "failed:"
#: How long a rank 0 that cannot listen goes on telling the others why.
_FAILURE_SECONDS = 2.0
#: Recent (rank, answer) pairs. Rank 0 may still publish one group's id when this rank asks for the next.
_used: deque[tuple[int, str]] = deque(maxlen=1024)


def subgroup(
    parent: NativeComm | None, ranks: list[int], name: str, timeout: timedelta, label: str | None = None
) -> NativeComm | None:
    """Joins some of `parent`'s ranks with no store, unless it was shut down or inherited by a fork.

    All members give the same `name`. Errors call the group by its `label`, if it has one.
    """
    try:
        return parent.subgroup(ranks, name, timeout.total_seconds()) if parent else None
    except UsageError:
        return None
    except Error as error:
        error.args = (f"cannot make group {json.dumps(label or name)}: {error}",)
        raise


def join(
    store: dist.Store,
    rank: int,
    size: int,
    timeout: timedelta,
    *,
    name: str | None = None,
    global_ranks: Sequence[int] = (),
    is_one_job: bool = True,
) -> NativeComm:
    """Errors give the group's `name` and its members' `global_ranks`. The default group has neither.

    `is_one_job` says that one launcher started all the ranks, so that its variables describe them.
    """
    builder = Builder(timeout=timeout.total_seconds(), interface=_interface(is_one_job))
    return _join(
        builder.for_group(name, global_ranks), store, rank, size, timeout, _RankZero(name, global_ranks)
    )


class _RankZero:
    """Words errors about a group's first rank as the library does, before there is a communicator."""

    def __init__(self, name: str | None, global_ranks: Sequence[int]) -> None:
        self.group, self._global_rank = name, next(iter(global_ranks), 0)

    def error(self, kind: type[Error], fate: str) -> Error:
        group = f"in group {json.dumps(self.group)}: " if self.group else ""
        number = f" (global rank {self._global_rank})" if self._global_rank else ""
        return kind(f"{group}rank 0{number} {fate}", [0], [self._global_rank])


def _join(
    builder: Builder, shared: dist.Store, rank: int, size: int, timeout: timedelta, first: _RankZero
) -> NativeComm:
    if size == 1:
        return builder.local(1)[0]
    store = WatchedStore(dist.PrefixStore(f"ignis/{size}", shared), *builder.silence_limits())
    if rank != 0:
        job = repr((os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT"), first.group))
        id = builder.await_id(job, rank, size, lambda: _request(store, rank, timeout, first))
        return builder.join_published(id, rank, size)
    # This makes the counter, and fails if the store cannot be used.
    store.add("requests", 0)
    stopped = threading.Event()
    try:
        id = builder.published_id()
        publisher = start_thread("ignis-store", lambda: _publish(store, id, stopped))
    except Error as error:
        _publish(store, f"{_FAILED}{secrets.token_hex(8)} {error}", stopped, _FAILURE_SECONDS)
        raise
    try:
        return builder.join_published(id, rank, size)
    finally:
        stopped.set()
        publisher.join()


def _interface(is_one_job: bool) -> str | None:
    """Loopback, if all ranks are on this host and no variable says where to listen."""
    if any(
        os.environ.get(name, "").strip()
        for name in ("IGNIS_INTERFACE", "GLOO_SOCKET_IFNAME", "IGNIS_ADVERTISE")
    ):
        return None
    local, world = os.environ.get("LOCAL_WORLD_SIZE"), os.environ.get("WORLD_SIZE")
    return "127.0.0.1" if is_one_job and local and local == world else None


def _pause(begun: float) -> float:
    return min(max((time.monotonic() - begun) / 4, 0.001), 0.1)


def _publish(store: WatchedStore, answer: str, stopped: threading.Event, seconds: float = math.inf) -> None:
    """Answers every request until `stopped` is set or `seconds` have passed."""
    begun, answered = time.monotonic(), None
    # If the store is lost, the other ranks find that out for themselves.
    with contextlib.suppress(RuntimeError):
        while True:
            if (requests := store.get("requests")) != answered:
                store.set("answer", f"{requests} {answer}")
                answered = requests
            if stopped.wait(_pause(begun)) or time.monotonic() - begun > seconds:
                return


def _request(store: WatchedStore, rank: int, timeout: timedelta, first: _RankZero) -> str:
    begun, waited, request = time.monotonic(), 0.0, store.add("requests", 1)
    # The store's own wait would not name the rank, or end on Ctrl-C.
    while True:
        looked = time.monotonic()
        if published := store.get("answer"):
            requests, answer = published.split(" ", 1)
            if int(requests) >= request and (rank, answer) not in _used:
                break
        if waited > timeout.total_seconds():
            raise first.error(TimedOutError, f"did not join within {timeout.total_seconds():g} s")
        time.sleep(_pause(begun))
        # A longer turn means that this process was stopped, which is not rank 0's delay.
        waited += min(time.monotonic() - looked, 1.0)
    _used.append((rank, answer))
    if answer.startswith(_FAILED):
        raise first.error(UnreachableError, f"failed: {answer.split(' ', 1)[1]}")
    return answer
