"""A process group for torchft, which rebuilds it for every quorum.

manager = torchft.Manager(pg=ignis.torchft.ProcessGroupIgnis(), ...)    # was ProcessGroupGloo()
"""

import torch.distributed as dist
from torchft.process_group import ProcessGroupWrapper

from .torch._factory import create_across_jobs

__all__ = ["ProcessGroupIgnis"]


class ProcessGroupIgnis(ProcessGroupWrapper):  # type: ignore[misc]
    """Takes torchft's `timeout`, a `timedelta`, for joining and for each call."""

    def _create_pg(self, store: dist.Store, rank: int, world_size: int) -> dist.ProcessGroup:
        return create_across_jobs(store, rank, world_size, self._timeout)

    def getBackendName(self) -> str:
        return "torchft-ignis"
