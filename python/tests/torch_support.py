"""Runs a test as the ranks of a PyTorch job."""

import tempfile
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch._dynamo  # noqa: F401  (or every forked rank would spend seconds on it)
import torch.distributed as dist

import ignis.torch  # noqa: F401
from support import on_processes

RANKS = 3


def in_group(body: Callable[[int], Any], dying: Sequence[int] = ()) -> list[Any]:
    with tempfile.TemporaryDirectory() as folder:

        def run(rank: int) -> Any:
            store = dist.FileStore(f"{folder}/store", -1)
            dist.init_process_group(
                "ignis", store=store, rank=rank, world_size=RANKS, timeout=timedelta(seconds=120)
            )
            result = body(rank)
            dist.destroy_process_group()
            return result

        return on_processes(RANKS, run, dying)


def as_ranks(body: Callable[[int], None]) -> Callable[[], None]:
    def test() -> None:
        in_group(body)

    return test
