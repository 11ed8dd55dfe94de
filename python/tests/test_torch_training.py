"""PyTorch's wrappers on the backend, each against training in one process."""

import os
import signal
from pathlib import Path
from typing import Any

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

from torch_support import RANKS, as_ranks, in_group

needs_fsdp2 = pytest.mark.skipif(torch.__version__ < "2.7", reason="FSDP2 does not run on CPUs there")


def new_model() -> nn.Sequential:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 300), nn.Tanh(), nn.Linear(300, 7))


def train(model: Any, optimizer: Any, share: slice) -> None:
    for step in range(3):
        batch = torch.randn(4 * RANKS, 5, generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        model(batch[share]).square().mean().backward()
        optimizer.step()


def check_training(rank: int, model: Any, optimizer: Any = None, tolerance: float = 1e-5) -> None:
    alone = new_model()
    train(alone, torch.optim.SGD(alone.parameters(), lr=0.05, momentum=0.9), slice(None))
    train(
        model,
        optimizer or torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9),
        slice(rank, None, RANKS),
    )
    for ours, expected in zip(model.parameters(), alone.parameters(), strict=True):
        whole = ours.full_tensor() if isinstance(ours, DTensor) else ours
        torch.testing.assert_close(whole, expected, atol=tolerance, rtol=0)


@as_ranks
def test_ddp(rank: int) -> None:
    for options in [
        {},
        {"gradient_as_bucket_view": True, "bucket_cap_mb": 0.001},
        {"find_unused_parameters": True},
        {"static_graph": True},
    ]:
        check_training(rank, DistributedDataParallel(new_model(), **options))  # type: ignore[arg-type]
    compressed = DistributedDataParallel(new_model())
    compressed.register_comm_hook(None, default_hooks.fp16_compress_hook)
    check_training(rank, compressed, tolerance=1e-3)


@as_ranks
def test_ddp_with_hooks_written_in_cpp(rank):
    for hook, tolerance in [("ALLREDUCE", 1e-5), ("FP16_COMPRESS", 1e-3)]:
        model = DistributedDataParallel(new_model())
        model._register_builtin_comm_hook(getattr(dist.BuiltinCommHookType, hook))
        check_training(rank, model, tolerance=tolerance)


@as_ranks
def test_ddp_with_sparse_gradients(rank: int) -> None:
    model = DistributedDataParallel(nn.Embedding(4, 1, sparse=True))
    (RANKS * model(torch.tensor([rank, 3]))).sum().backward()
    assert model.module.weight.grad.to_dense().flatten().tolist() == [1, 1, 1, 3]


@as_ranks
def test_zero(rank: int) -> None:
    model = DistributedDataParallel(new_model())
    check_training(
        rank, model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.05, momentum=0.9)
    )


@needs_fsdp2
@as_ranks
def test_fsdp2(rank: int) -> None:
    model, mesh = new_model(), init_device_mesh("cpu", (RANKS,))
    for part in (model[0], model):
        fully_shard(part, mesh=mesh)
    check_training(rank, model)


@as_ranks
def test_dtensor_and_functional_collectives(rank: int) -> None:
    mesh, whole = init_device_mesh("cpu", (RANKS,)), torch.arange(42.0).view(7, 6)
    rows = distribute_tensor(whole, mesh, [Shard(0)])
    assert torch.equal((rows.T @ rows).full_tensor(), whole.T @ whole)
    assert torch.equal(rows.redistribute(mesh, [Shard(1)]).to_local(), whole[:, 2 * rank :][:, :2])
    partial = DTensor.from_local(whole, mesh, [Partial()])
    for placement in (Replicate(), Shard(0)):
        assert torch.equal(partial.redistribute(mesh, [placement]).full_tensor(), RANKS * whole)

    world: Any = dist.group.WORLD
    total = functional.all_reduce(torch.ones(2), "sum", world)
    dist.all_reduce(total)
    swapped = functional.all_to_all_single(torch.full((RANKS,), rank), None, None, world)
    coalesced = functional.all_reduce_coalesced([torch.ones(1), torch.ones(2)], "avg", world)
    assert [it.tolist() for it in (total, swapped, *coalesced)] == [[9, 9], [0, 1, 2], [1], [1, 1]]


def test_checkpoints(tmp_path: Path) -> None:
    def body(_: int) -> None:
        mesh, whole = init_device_mesh("cpu", (RANKS,)), torch.arange(42.0).view(7, 6)
        state = {"weight": distribute_tensor(whole, mesh, [Shard(0)])}
        checkpoint.save(state, checkpoint_id=tmp_path / "now")
        saving: Any = checkpoint.async_save(state, checkpoint_id=tmp_path / "later")
        saving.result()
        for name in ("now", "later"):
            loaded = {"weight": distribute_tensor(torch.zeros(7, 6), mesh, [Shard(1)])}
            checkpoint.load(loaded, checkpoint_id=tmp_path / name)
            assert torch.equal(loaded["weight"].full_tensor(), whole)

    in_group(body)


@as_ranks
def test_forked_data_loaders_do_no_harm(rank: int) -> None:
    model = DistributedDataParallel(new_model())
    loader = DataLoader(TensorDataset(torch.ones(4, 5)), num_workers=2, multiprocessing_context="fork")
    for _ in range(2):
        for (batch,) in loader:
            model(batch).sum().backward()
    check_training(rank, model)


def test_a_dead_rank_is_named_inside_the_backward_pass() -> None:
    def body(rank: int) -> None:
        model = DistributedDataParallel(new_model())
        loss = model(torch.ones(5)).sum()
        if rank == 1:
            for _ in range(2):
                dist.recv(torch.ones(1))
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(RuntimeError, match="rank 1"):
            dist.isend(torch.ones(1), 1)
            loss.backward()

    in_group(body, dying=[1])
