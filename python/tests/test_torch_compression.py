"""The DDP hook that sends int8. Over TCP every rank counts as a host."""

import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ignis.torch import Int8State, int8_hook
from torch_support import RANKS, as_ranks, new_gloo_group

LENGTHS = [700, 300, 1100]


@pytest.fixture(autouse=True)
def over_tcp(monkeypatch):
    monkeypatch.setenv("IGNIS_TRANSPORT", "tcp")


class GivenGradients(nn.Module):
    """Its input becomes its gradient."""

    def __init__(self, dtype):
        super().__init__()
        self.parts = nn.ParameterList(torch.zeros(length, dtype=dtype) for length in LENGTHS)

    def forward(self, gradient):
        return sum((part * it).sum() for part, it in zip(self.parts, gradient.split(LENGTHS), strict=True))


def hooked(module, group=None, **options):
    model = DistributedDataParallel(module, process_group=group, **options)
    model.register_comm_hook(Int8State(group), int8_hook)
    return model


def averaged(model, gradient):
    model.zero_grad()
    model(gradient).backward()
    return torch.cat([it.grad for it in model.parameters()]).double()


def gradient_of(rank):
    """Every block has an outlier, beside which the other values round to 0."""
    values = torch.rand(sum(LENGTHS), generator=torch.Generator().manual_seed(rank)) / 1000
    values[::50] = 1
    return values


@as_ranks
def test_what_one_step_leaves_out_comes_in_later_ones(rank):
    for dtype, options in [
        (torch.float32, {"bucket_cap_mb": 0.002}),
        (torch.float32, {"gradient_as_bucket_view": True}),
        (torch.bfloat16, {}),
        (torch.float16, {"find_unused_parameters": True}),
    ]:
        model, own = hooked(GivenGradients(dtype), **options), gradient_of(rank).to(dtype)
        exact = sum(gradient_of(other).to(dtype).double() for other in range(RANKS)) / RANKS
        steps = torch.stack([averaged(model, own) for _ in range(50)])
        assert steps[0, 1:50].count_nonzero() == 0
        # Without feedback, each step would add an error of up to 1/1000.
        assert (steps.sum(0) - 50 * exact)[exact < 1].abs().max() < 1 / 125
        dist.broadcast(of_first := steps.clone(), 0)
        assert torch.equal(steps, of_first)


@as_ranks
def test_residuals_follow_their_parameters_when_the_buckets_are_rebuilt(rank):
    for options in [{}, {"bucket_cap_mb": 0.002}]:
        model = hooked(GivenGradients(torch.float32), **options)
        steps = [averaged(model, gradient_of(rank) * (step == 0)) for step in range(4)]
        assert model._has_rebuilt_buckets
        exact = sum(gradient_of(other).double() for other in range(RANKS)) / RANKS
        torch.testing.assert_close(sum(steps), exact, atol=1e-6, rtol=0)


@as_ranks
def test_an_overflow_reaches_every_rank_and_leaves_nothing_behind(rank):
    model = hooked(GivenGradients(torch.float32), bucket_cap_mb=0.002)
    for bad in (math.inf, math.nan, -math.inf):
        gradient = gradient_of(rank) * 1e30
        gradient[800] = bad if rank == 1 else 0
        assert (~averaged(model, gradient).isfinite()).nonzero().tolist() == [[800]]
        assert averaged(model, torch.zeros_like(gradient)).count_nonzero() == 0


@as_ranks
def test_sparse_gradients_are_exact(rank):
    model = hooked(nn.Embedding(4, 1, sparse=True))
    (RANKS * model(torch.tensor([rank, 3]))).sum().backward()
    assert model.module.weight.grad.to_dense().flatten().tolist() == [1, 1, 1, 3]


@as_ranks
def test_what_cannot_be_compressed_is_refused(rank):
    stateless = DistributedDataParallel(GivenGradients(torch.float32))
    stateless.register_comm_hook(None, int8_hook)
    for model, words in [
        (hooked(GivenGradients(torch.float64)), "not the avg of f64"),
        (hooked(GivenGradients(torch.float32), new_gloo_group()), 'whose backend is "ignis"'),
        (stateless, "Int8State"),
    ]:
        with pytest.raises(RuntimeError, match=words):
            averaged(model, gradient_of(rank))


@as_ranks
def test_a_gradient_scaler_skips_the_step_that_overflows_on_one_rank(rank):
    model = hooked(GivenGradients(torch.float32))
    optimizer, scaler = torch.optim.SGD(model.parameters(), lr=1), torch.amp.GradScaler("cpu")
    for size, scale, has_moved in [(1e36 if rank == 2 else 1, 2**15, False), (1, 2**15, True)]:
        optimizer.zero_grad()
        scaler.scale(model(gradient_of(rank) * size)).backward()
        scaler.step(optimizer)
        scaler.update()
        largest = max(it.abs().max().item() for it in model.parameters())
        assert (scaler.get_scale(), largest) == (scale, pytest.approx(int(has_moved), rel=0.01))
