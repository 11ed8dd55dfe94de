"""Data-parallel training with DistributedDataParallel. Nothing in it but the backend's name is Ignis's.

torchrun --nproc-per-node 4 python/examples/ddp.py          # on Ignis
torchrun --nproc-per-node 4 python/examples/ddp.py gloo     # the same losses, on Gloo
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def main(backend: str = "ignis") -> None:
    dist.init_process_group(backend)
    torch.manual_seed(0)
    points = torch.rand(2048, 2) * 2 - 1
    data = TensorDataset(points, torch.sin(3 * points[:, :1]) * points[:, 1:])
    sampler: DistributedSampler[int] = DistributedSampler(data)
    model = nn.parallel.DistributedDataParallel(
        nn.Sequential(nn.Linear(2, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1))
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    for epoch in range(6):
        sampler.set_epoch(epoch)
        total = torch.zeros(1)
        for inputs, targets in DataLoader(data, batch_size=32, sampler=sampler):
            optimizer.zero_grad()
            loss = nn.functional.mse_loss(model(inputs), targets)
            loss.backward()
            optimizer.step()
            total += loss.detach() * len(inputs)
        dist.all_reduce(total)
        if dist.get_rank() == 0:
            print(f"epoch {epoch}: loss {total.item() / len(data):.8f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
