"""Joins a group's ranks through PyTorch's store."""

import os
import time
from datetime import timedelta

from torch._C._distributed_c10d import Store

from .._errors import Error, TimedOutError, UnreachableError
from .._native import Builder
from ._group import ProcessGroupIgnis

_FAILED = "failed: "


def create_group(store: Store, rank: int, size: int, timeout: timedelta) -> ProcessGroupIgnis:
    builder = Builder(timeout=timeout.total_seconds(), interface=_interface())
    if size == 1:
        return ProcessGroupIgnis(builder.local(1)[0])
    # A store outlives its groups and torchrun's restarts, and a later group may get the same prefix.
    prefix = f"ignis/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{size}"
    key = f"{prefix}/id/{store.add(f'{prefix}/joins/{rank}', 1)}"
    id = _publish(store, key, builder) if rank == 0 else _fetch(store, key, timeout)
    return ProcessGroupIgnis(builder.join(id, rank, size))


def _interface() -> str | None:
    if os.environ.get("IGNIS_INTERFACE", "").strip():
        return None
    if gloo := os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0].strip():
        return gloo
    local, world = os.environ.get("LOCAL_WORLD_SIZE"), os.environ.get("WORLD_SIZE")
    return "127.0.0.1" if local and local == world else None


def _publish(store: Store, key: str, builder: Builder) -> str:
    try:
        id = builder.unique_id()
    except Error as error:
        store.set(key, f"{_FAILED}{error}")
        raise
    store.set(key, id)
    return id


def _fetch(store: Store, key: str, timeout: timedelta) -> str:
    # The store's own wait would not name the rank, or end on Ctrl-C.
    begun = time.monotonic()
    while not store.check([key]):
        waited = time.monotonic() - begun
        if waited > timeout.total_seconds():
            raise TimedOutError(f"rank 0 did not join within {timeout.total_seconds():g} s", [0])
        time.sleep(min(max(waited / 4, 0.001), 0.1))
    text = store.get(key).decode()
    if text.startswith(_FAILED):
        raise UnreachableError(f"rank 0 {text}", [0])
    return text
