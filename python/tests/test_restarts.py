"""Jobs of two torchrun agents come back from a restart, although their store keeps the old keys."""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch.distributed as dist

from support import TIME_LIMIT, TORCHRUN, free_port

WORKER = Path(__file__).with_name("restarted_worker.py")


class Agents:
    def __init__(self, folder, rendezvous, way):
        self.folder, self.rendezvous, self.way, self.port, self.all = folder, rendezvous, way, free_port(), []

    def start(self, node, fault="none"):
        options = f"--nnodes=2 --node-rank={node} --max-restarts=5 --local-addr=127.0.0.1"
        options += f" --rdzv-backend={self.rendezvous} --rdzv-endpoint=127.0.0.1:{self.port}"
        if self.rendezvous == "c10d":
            # The first agent holds the store, and soon gives up a node that has vanished.
            options += f" --rdzv-conf=is_host={int(node == 0)},keep_alive_interval=1"
        command = [*TORCHRUN, *options.split(), WORKER, self.way, fault, self.folder]
        self.all.append(subprocess.Popen(command))
        return self.all[-1]

    def await_file(self, name):
        deadline = time.monotonic() + TIME_LIMIT
        while not (self.folder / name).exists():
            assert time.monotonic() < deadline, f"no worker wrote {name}"
            time.sleep(0.05)


def check_success(folder, *processes):
    assert [process.wait(TIME_LIMIT) for process in processes] == [0, 0]
    assert [(folder / f"sum of rank {rank}").read_text() for rank in (0, 1)] == ["3", "3"]


@contextlib.contextmanager
def two_nodes(*arguments):
    agents = Agents(*arguments)
    try:
        yield agents
    finally:
        for agent in agents.all:
            agent.terminate()
            agent.wait()


@pytest.mark.parametrize("way", ["backend", "from_env"])
@pytest.mark.parametrize("rendezvous", ["static", "c10d"])
def test_a_worker_fails_before_it_joins_and_again_afterwards(tmp_path, rendezvous, way):
    """The first failure makes the agents' counts of restarts differ. The second leaves a whole job's keys."""
    with two_nodes(tmp_path, rendezvous, way) as agents:
        check_success(tmp_path, agents.start(0), agents.start(1, "fails"))
    assert (tmp_path / "failed before joining").exists() and (tmp_path / "failed after joining").exists()


@pytest.mark.parametrize("way", ["backend", "from_env"])
@pytest.mark.parametrize("rendezvous", ["static", "c10d"])
def test_an_agent_is_replaced(tmp_path, monkeypatch, rendezvous, way):
    if rendezvous == "c10d":
        # Otherwise torchrun never tells a new agent where the workers' store is, whatever the backend.
        monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
    with two_nodes(tmp_path, rendezvous, way) as agents:
        first, second = agents.start(0), agents.start(1, "waits")
        agents.await_file("waiting")
        second.terminate()
        second.wait()
        check_success(tmp_path, first, agents.start(1))


@pytest.mark.parametrize("way", ["backend", "from_env"])
@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_dies_while_it_joins_and_its_successor_takes_its_place(tmp_path, victim, way):
    """The store here stands for an agent's, so that the test can see when the rank has begun to join."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    job = dict(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(store.port), TORCHELASTIC_USE_AGENT_STORE="True")
    ranks, idle_keys = [], store.num_keys()

    def start(rank):
        command = [sys.executable, WORKER, way, "none", tmp_path]
        ranks.append(subprocess.Popen(command, env=os.environ | job | dict(RANK=str(rank), WORLD_SIZE="2")))
        return ranks[-1]

    try:
        first = start(victim)
        # Rank 0 leaves a counter and an answer there, and rank 1 the counter.
        while store.num_keys() < idle_keys + 2 - victim:
            assert first.poll() is None
            time.sleep(0.01)
        first.kill()
        first.wait()
        check_success(tmp_path, start(1 - victim), start(victim))
    finally:
        for rank in ranks:
            rank.kill()
