"""The parts of the check, most telling first."""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from ..check import Check
from ..layout import WINDOWS
from ..machine import Machine
from ..rows import Failure
from ..suites import python_tests, rust_tests
from . import c_library, gpus, host, pytorch, speed, threads


class Part(NamedTuple):
    summary: str
    run: Callable[[Check, Machine], None]
    #: Why the part does not apply to a machine, if it does not. It then runs only if it is named.
    obstacle: Callable[[Machine], str | None] = lambda _: None


def _collectives(check: Check, machine: Machine) -> None:
    rust_tests(check, machine, "device", lambda name: "graph" not in name)


def _graphs(check: Check, machine: Machine) -> None:
    rust_tests(check, machine, "device", lambda name: "graph" in name)


def _memory(check: Check, machine: Machine) -> None:
    rust_tests(check, machine, "cuda", lambda _: True)


def _streams(check: Check, machine: Machine) -> None:
    for file in ("test_torch_cuda.py", "test_torch_cuda_messages.py"):
        python_tests(check, machine, file)


def _on_windows(_: Machine) -> str | None:
    return "its programs need Linux" if WINDOWS else None


def _with_one_gpu(machine: Machine) -> str | None:
    with suppress(Failure):
        return "there is one GPU" if machine.gpus() == 1 else None
    return None


PARTS = {
    "threads": Part("all-reduces between threads on one GPU, in each way of waiting", threads.run),
    "collectives": Part("the tests of collectives on GPU memory", _collectives),
    "graphs": Part("the tests of capturing collectives into graphs", _graphs),
    "memory": Part("the tests of buffers, sharing and the kernel's arithmetic", _memory),
    "pytorch": Part("DDP and FSDP2 on the PyTorch backend, against Gloo's losses", pytorch.run),
    "c": Part("a C program, and PyTorch's NCCL backend, on the C library", c_library.run, _on_windows),
    "speed": Part("copies, the kernel, and two processes on one GPU beside Gloo", speed.run),
    "streams": Part("the PyTorch backend's tests of streams, failures and graphs", _streams, _on_windows),
    "gpus": Part("collectives between several GPUs, beside NCCL", gpus.run, _with_one_gpu),
    "host": Part("collectives on host memory with 2 to 16 ranks, beside Gloo", host.run),
}
