"""torch.compile around and inside PyTorch's wrappers, and with collectives in the compiled function."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from test_torch_training import check_training, needs_fsdp2, new_model
from torch_support import RANKS, as_ranks, in_group


def compiled(function, **options):
    return torch.compile(function, **{"backend": "aot_eager", **options})


@as_ranks
def test_around_and_inside_ddp(rank):
    check_training(rank, compiled(DistributedDataParallel(new_model())))
    torch.compiler.reset()
    check_training(rank, DistributedDataParallel(compiled(new_model())))


@needs_fsdp2
@as_ranks
def test_around_and_inside_fsdp2(rank):
    mesh = init_device_mesh("cpu", (RANKS,))
    for is_inside in (False, True):
        torch.compiler.reset()
        model = new_model()
        for layer in (model[0], model[2]):
            if is_inside:
                layer.compile(backend="aot_eager")
            fully_shard(layer, mesh=mesh)
        fully_shard(model, mesh=mesh)
        check_training(rank, model if is_inside else compiled(model))


def collectives(rank):
    """Each takes a tensor of RANKS elements and `async_op`, and returns its Work and its output."""

    def in_place(call, *arguments):
        return lambda x, later: (call(x, *arguments, async_op=later), x)

    def into(count, call):
        def run(x, later):
            output = x.new_zeros(count)
            return call(output, x, async_op=later), output

        return run

    def listed(call):
        def run(x, later):
            blocks = [torch.zeros_like(x) for _ in range(RANKS)]
            return call(blocks, x, later), blocks[1]

        return run

    def exchange(x, later):
        output = torch.zeros_like(x)
        sending, receiving = dist.isend(x, (rank + 1) % RANKS), dist.irecv(output, (rank - 1) % RANKS)
        sending.wait()
        if not later:
            receiving.wait()
        return receiving, output

    def scatter(x, later):
        output = torch.zeros_like(x)
        return dist.scatter(output, [x, x + 1, x + 2] if rank == 0 else None, async_op=later), output

    return {
        "all_reduce": in_place(dist.all_reduce),
        "broadcast": in_place(dist.broadcast, 1),
        "reduce": in_place(dist.reduce, 1),
        "all_gather_into_tensor": into(RANKS * RANKS, dist.all_gather_into_tensor),
        "reduce_scatter_tensor": into(1, dist.reduce_scatter_tensor),
        "all_to_all_single": into(RANKS, dist.all_to_all_single),
        "all_gather": listed(lambda blocks, x, later: dist.all_gather(blocks, x, async_op=later)),
        "all_to_all": listed(lambda blocks, x, later: dist.all_to_all(blocks, [x] * RANKS, async_op=later)),
        "gather": listed(lambda blocks, x, later: dist.gather(x, None if rank else blocks, async_op=later)),
        "scatter": scatter,
        "barrier": lambda x, later: (dist.barrier(async_op=later), x),
        "isend and irecv": exchange,
    }


@pytest.mark.parametrize("later", [False, True], ids=["blocking", "started"])
def test_every_collective_inside_a_compiled_function(later):
    def body(rank):
        for name, collective in collectives(rank).items():

            def step(x, collective=collective):
                work, output = collective(x + 1, later)
                if later:
                    work.wait()
                return output * 2

            torch.compiler.reset()
            fast = compiled(step)
            for repeat in range(3):
                x = torch.arange(float(RANKS)) + 10 * rank + repeat
                assert torch.equal(fast(x), step(x)), name

    in_group(body)


@as_ranks
def test_blocking_and_functional_collectives_stay_in_one_graph(rank):
    def step(x):
        y = x + 1
        dist.all_reduce(y)
        return functional.all_reduce(y, "max", dist.group.WORLD) * 2

    assert compiled(step, fullgraph=True)(torch.ones(2)).tolist() == [4 * RANKS] * 2
