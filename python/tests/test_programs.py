"""Whole programs, on the installed package."""

import re
import sys
from pathlib import Path

import pytest

import ignis._native
from support import TORCHRUN, free_port, run

EXAMPLE = Path(__file__).parents[1] / "examples/ddp.py"


def test_the_command_starts_copies_of_itself() -> None:
    table = run(
        sys.executable, "-m", "ignis", *"bench all-reduce -n 2 --max-bytes 1K --rounds 1".split()
    ).stdout
    assert "2 ranks over shm" in table and "# 0 wrong elements" in table


def test_the_command_starts_an_owner_for_transfers() -> None:
    table = run(sys.executable, "-m", "ignis", *"bench transfer --max-bytes 1K --rounds 1".split()).stdout
    assert 'with agent "owner"' in table and "# 0 wrong bytes" in table


def test_the_package_needs_neither_numpy_nor_pytorch_and_leaves_nccl_alone() -> None:
    run(sys.executable, "-c", "import sys, ignis; assert not {'numpy', 'torch'} & set(sys.modules)")
    symbols = run("nm", "--dynamic", "--defined-only", ignis._native.__file__).stdout
    assert "PyInit__native" in symbols and "nccl" not in symbols


def test_the_example_has_the_same_loss_curve_as_on_gloo() -> None:
    """The example does not import Ignis, so this tests the entry point too."""
    curves = []
    for backend in ("ignis", "gloo"):
        command = [*TORCHRUN, "--nproc-per-node=2", f"--master-port={free_port()}", EXAMPLE, backend]
        output = run(*command, PYTHONPATH=str(Path(__file__).with_name("gloo_exit")))
        curves.append([float(loss) for loss in re.findall(r"loss (\S+)", output.stdout)])
    assert curves[0][-1] < curves[0][0] / 4
    assert curves[0] == pytest.approx(curves[1], rel=1e-4)


def test_the_int8_example_reaches_the_uncompressed_loss() -> None:
    example = EXAMPLE.with_name("compression.py")
    command = [*TORCHRUN, "--nproc-per-node=2", f"--master-port={free_port()}", example]
    output = run(*command, IGNIS_TRANSPORT="tcp").stdout
    (before, exact), (_, compressed) = [map(float, it) for it in re.findall(r"loss (\S+) -> (\S+)", output)]
    assert exact < before / 20
    assert compressed != exact and compressed == pytest.approx(exact, rel=0.02)


def test_the_k_means_example_finds_the_centres() -> None:
    output = run(sys.executable, EXAMPLE.with_name("k_means.py")).stdout
    found = [float(it) for centre in re.findall(r"centre at (\S+) (\S+)", output) for it in centre]
    assert found == pytest.approx([-4, 0, 0, 5, 4, 1], abs=0.1)
