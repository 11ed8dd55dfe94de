"""Trains one model twice with DistributedDataParallel: on exact gradients, and on int8 with error feedback.

Only data that leaves a host is compressed. To try it on one machine, send everything over TCP:

IGNIS_TRANSPORT=tcp torchrun --nproc-per-node 2 python/examples/compression.py
"""

import torch
import torch.distributed as dist
from torch import nn

import ignis.torch

STEPS = 300


def target(points: torch.Tensor) -> torch.Tensor:
    return torch.sin(3 * points[:, :1]) * points[:, 1:]


def train(compresses: bool) -> tuple[float, float]:
    """Returns the loss on unseen points, before training and after it."""
    torch.manual_seed(0)
    unseen = torch.rand(1024, 2) * 2 - 1
    network = nn.Sequential(nn.Linear(2, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1))
    model = nn.parallel.DistributedDataParallel(network)
    if compresses:
        model.register_comm_hook(ignis.torch.Int8State(), ignis.torch.int8_hook)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)

    before = nn.functional.mse_loss(network(unseen), target(unseen)).item()
    torch.manual_seed(1 + dist.get_rank())
    for _ in range(STEPS):
        points = torch.rand(64, 2) * 2 - 1
        optimizer.zero_grad()
        nn.functional.mse_loss(model(points), target(points)).backward()
        optimizer.step()
        schedule.step()
    return before, nn.functional.mse_loss(network(unseen), target(unseen)).item()


def main() -> None:
    dist.init_process_group("ignis")
    for name in ("exact", "int8"):
        before, after = train(compresses=name == "int8")
        if dist.get_rank() == 0:
            print(f"{name}: loss {before:.8f} -> {after:.8f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
