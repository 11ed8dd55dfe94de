"""DistributedDataParallel loses a rank, and the survivors go on without a restart. It needs PyTorch 2.14.

ignis run -n 3 --keep-going -- python python/examples/recovery.py        # rank 1 dies at step 20
ignis run -n 4 --keep-going -- python python/examples/recovery.py 0 2    # rank 0 dies, and later rank 2
"""

import hashlib
import os
import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import ignis.torch

STEPS = 100


class Training:
    def __init__(self, dies_at: int | None) -> None:
        self.model = nn.Sequential(nn.Linear(2, 64), nn.Tanh(), nn.Linear(64, 1))
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.01)
        self.step, self.dies_at = 0, dies_at

    def run(self) -> None:
        # The step that failed may have succeeded on some ranks, so all take rank 0's state.
        # DistributedDataParallel broadcasts the parameters itself.
        state: list[Any] = [self.step, self.optimizer.state_dict()]
        dist.broadcast_object_list(state)
        self.step = state[0]
        self.optimizer.load_state_dict(state[1])
        model = nn.parallel.DistributedDataParallel(self.model)

        while self.step < STEPS:
            batch = torch.rand(96, 2, generator=torch.Generator().manual_seed(self.step)) * 2 - 1
            points = batch[dist.get_rank() :: dist.get_world_size()]
            self.optimizer.zero_grad()
            loss = nn.functional.mse_loss(model(points), points.prod(dim=1, keepdim=True))
            if self.step == self.dies_at:
                os._exit(1)
            loss.backward()
            self.optimizer.step()
            self.step += 1


def main(victims: list[int]) -> None:
    dist.init_process_group("ignis")
    rank = dist.get_rank()
    training = Training(dies_at=20 * (victims.index(rank) + 1) if rank in victims else None)
    while True:
        try:
            training.run()
            break
        except RuntimeError as error:
            # Inside the backward pass, some releases turn every error into a plain RuntimeError.
            if not isinstance(ignis.torch.error(), ignis.RankLostError | ignis.AbortedError):
                raise
            print(f"step {training.step} failed: {str(error).splitlines()[0]}")
        ignis.torch.shrink()

    digest = hashlib.sha256(str([it.tolist() for it in training.model.parameters()]).encode()).hexdigest()
    print(f"{dist.get_world_size()} ranks finished step {training.step} with parameters {digest[:16]}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main([int(word) for word in sys.argv[1:]] or [1])
