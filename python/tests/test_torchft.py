"""torchft's own Manager and Lighthouse, on Ignis's process group."""

import os
import signal
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from support import free_port, on_processes

torchft = pytest.importorskip("torchft")
STEPS, TIMEOUT = 6, timedelta(seconds=60)


def test_two_replicas_train_on_when_the_third_dies(monkeypatch):
    from torchft._torchft import LighthouseServer
    from torchft.checkpointing.pg_transport import PGTransport

    from ignis.torchft import ProcessGroupIgnis

    monkeypatch.setenv("TORCHFT_USE_OTEL", "false")
    address = f"127.0.0.1:{free_port()}"

    def body(replica):
        # It must outlive the others, so it belongs to a replica that does.
        lighthouse = replica or LighthouseServer(
            address, 2, join_timeout_ms=60_000, heartbeat_timeout_ms=2000
        )
        model, group = torch.nn.Linear(3, 1), ProcessGroupIgnis(TIMEOUT)
        torch.nn.init.constant_(model.weight, replica)
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        manager = torchft.Manager(
            group,
            model.load_state_dict,
            model.state_dict,
            min_replica_size=2,
            use_async_quorum=False,
            rank=0,
            world_size=1,
            store_addr="127.0.0.1",
            store_port=store.port,
            lighthouse_addr=f"http://{address}",
            replica_id=f"replica{replica}",
            hostname="127.0.0.1",
            checkpoint_transport=PGTransport(group, TIMEOUT, torch.device("cpu")),
        )
        optimizer = torchft.Optimizer(manager, torch.optim.SGD(model.parameters(), lr=0.01))
        # The replicas may come one by one, so steps are counted from when all three have taken part.
        sizes = []
        while 3 not in sizes or sizes[sizes.index(3) :].count(2) < STEPS:
            optimizer.zero_grad()
            loss = model(torch.full((3,), replica + 1.0)).square().sum()
            if replica == 2 and 3 in sizes:
                os.kill(os.getpid(), signal.SIGKILL)
            before = manager.current_step()
            loss.backward()
            # torchft's DistributedDataParallel fails an assertion when a call fails, on Gloo too.
            for parameter in model.parameters():
                manager.allreduce(parameter.grad).wait()
            optimizer.step()
            if manager.current_step() > before:
                sizes.append(manager.num_participants())
        group.barrier(dist.BarrierOptions()).wait()
        del lighthouse
        return manager.current_step(), model.weight.tolist()

    first, second, _ = on_processes(3, body, dying=[2])
    assert first == second
