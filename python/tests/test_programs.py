"""Whole programs, on the installed package."""

import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import ignis._native
from support import PATIENCE

EXAMPLE = Path(__file__).parents[1] / "examples/ddp.py"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


def run(*command: object) -> str:
    return subprocess.run(
        list(map(str, command)), stdout=subprocess.PIPE, text=True, check=True, timeout=PATIENCE
    ).stdout


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def test_the_command_starts_copies_of_itself() -> None:
    table = run(sys.executable, "-m", "ignis", *"bench all-reduce -n 2 --max-bytes 1K --rounds 1".split())
    assert "2 ranks over shm" in table and "# 0 wrong elements" in table


def test_the_package_needs_neither_numpy_nor_pytorch_and_leaves_nccl_alone() -> None:
    run(sys.executable, "-c", "import sys, ignis; assert not {'numpy', 'torch'} & set(sys.modules)")
    symbols = run("nm", "--dynamic", "--defined-only", ignis._native.__file__)
    assert "PyInit__native" in symbols and "nccl" not in symbols


def test_the_example_has_the_same_loss_curve_as_on_gloo() -> None:
    """The example does not import Ignis, so this tests the entry point too."""
    curves = []
    for backend in ("ignis", "gloo"):
        output = run(*TORCHRUN, "--nproc-per-node=2", f"--master-port={free_port()}", EXAMPLE, backend)
        curves.append([float(loss) for loss in re.findall(r"loss (\S+)", output)])
    assert curves[0][-1] < curves[0][0] / 4
    assert curves[0] == pytest.approx(curves[1], rel=1e-4)


@pytest.mark.parametrize("rendezvous", ["static", "c10d"])
def test_ranks_meet_through_the_store_of_two_torchrun_agents(rendezvous: str) -> None:
    options = f"--nnodes=2 --rdzv-backend={rendezvous} --rdzv-endpoint=127.0.0.1:{free_port()}"
    options += " --local-addr=127.0.0.1"
    program = (
        "import ignis; comm = ignis.Communicator.from_env(); comm.barrier(); print(comm.rank, comm.size)"
    )
    commands = [
        [*TORCHRUN, *options.split(), f"--node-rank={node}", "--no-python", sys.executable, "-c", program]
        for node in (0, 1)
    ]
    agents = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for command in commands]
    try:
        assert sorted(agent.communicate(timeout=PATIENCE)[0] for agent in agents) == ["0 2\n", "1 2\n"]
    finally:
        for agent in agents:
            agent.terminate()
