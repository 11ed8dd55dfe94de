"""A group's communicators."""

import functools
import multiprocessing
import multiprocessing.util
import os
from typing import Any

import torch
import torch.distributed as dist

from .._errors import Error, UsageError
from .._native import DirectCalls, NativeComm, say_goodbye
from ._gpu import Gpu, refuse_capture
from ._messages import Messages

#: How long a message that is being given up may still go without progress.
_GRACE_SECONDS = 1.0
_NO_MEMBERS = "the group has no members yet; call reconfigure first"


class Communicators:
    """One communicator for the host, and one made by the group's first collective on a GPU.

    `recovers` says that the program goes on after a failure, so that one on a GPU must not end the process.
    """

    def __init__(self, host: NativeComm | None, recovers: bool = False) -> None:
        self._host, self.recovers = host, recovers
        self.direct = DirectCalls(host)
        self.gpu: Gpu | None = None
        self._messages = host and Messages(host, recovers)
        #: How many calls on CUDA tensors were refused before there was a communicator to count them.
        self._early_refusals = 0
        _say_goodbye_before_exit(os.getpid())

    @property
    def host(self) -> NativeComm:
        if self._host is None:
            raise UsageError(_NO_MEMBERS)
        return self._host

    @property
    def messages(self) -> Messages:
        if self._messages is None:
            raise UsageError(_NO_MEMBERS)
        return self._messages

    def for_device(self, device: torch.device) -> Gpu:
        if self.gpu is None:
            what = "a group's first collective on a GPU, which makes its communicator,"
            refuse_capture(device, what, "make one on every rank before the capture")
            self.gpu = Gpu(self.host, device, self.recovers)
            # PyTorch's first stream makes its whole pool and waits for the GPU, as only this call may.
            self.gpu.own_stream(device)
            for _ in range(self._early_refusals):
                self.gpu.comm.refuse()
        return self.gpu

    def refuse_on_gpu(self) -> None:
        if self.gpu:
            self.gpu.comm.refuse()
        else:
            self._early_refusals += 1

    def all(self) -> list[NativeComm]:
        return [comm for comm in (self.gpu and self.gpu.comm, self._host) if comm]

    def error(self) -> Error | None:
        found = next(filter(None, (comm.error() for comm in self.all())), None)
        return found or (self._messages.error() if self._messages else None)

    def set_timeout(self, seconds: float) -> None:
        for comm in self.all():
            comm.timeout = seconds
        if self._messages:
            self._messages.set_timeout(seconds)

    def finish_on_gpu(self, limit: float | None) -> None:
        """Waits for the calls on CUDA tensors that a barrier must follow."""
        if self.gpu:
            refuse_capture(self.gpu.device, "a barrier", "make it outside the graph")
            self.gpu.comm.synchronize()
        if self._messages and self._messages.has_routes:
            self._messages.flush(limit or self.host.timeout)

    def limit_messages(self, *, gives_up_sends: bool, gives_up_receives: bool) -> None:
        """Starts the timeouts of messages that nobody waits for. Any wait for all calls needs that first."""
        if self._host:
            full, brief = self._host.timeout, min(self._host.timeout, _GRACE_SECONDS)
            self.messages.close(brief if gives_up_sends else full)
            self._host.start_timeouts(brief if gives_up_sends else full, brief if gives_up_receives else full)

    def abandon_gpu(self) -> None:
        """Fails the calls on GPUs, in which the peers might otherwise wait while this rank recovers."""
        if self._messages:
            self._messages.abort()
        # Where a failure ends the process, this could end a peer that is still finishing its last call.
        if self.gpu and not self.gpu.exits_on_failure:
            self.gpu.comm.abort()

    def leave(self) -> None:
        """Ends the communicators once their data is delivered, so the peers can finish the same calls."""
        if self._messages:
            self._messages.close(_GRACE_SECONDS)
        for comm in self.all():
            comm.leave()


def backend_of(group: dist.ProcessGroup, device: torch.device) -> Any:
    """The backend itself, which TORCH_DISTRIBUTED_DEBUG=DETAIL wraps."""
    backend = group._get_backend(device)
    return getattr(backend, "wrapped_pg", backend)


def backends_of(group: dist.ProcessGroup) -> set[object]:
    return {backend_of(group, device) for device in group._device_types}


def _default_backends() -> list[Any]:
    world = dist.group.WORLD
    return [backend_of(world, it) for it in sorted(world._device_types, key=str)] if world else []


def default_communicator() -> NativeComm | None:
    """The default group's host communicator, if Ignis serves that group and its ranks are the global ones."""
    return next(
        (it._comms.host for it in _default_backends() if getattr(it, "_has_fixed_ranks", False)), None
    )


def default_group_recovers() -> bool:
    return any(it._comms.recovers for it in _default_backends() if hasattr(it, "_has_fixed_ranks"))


@functools.cache
def _say_goodbye_before_exit(_process: int) -> None:
    """Peers take a silent exit for a death, and a forked rank skips the library's exit handler."""
    if multiprocessing.parent_process() and multiprocessing.get_start_method() != "spawn":
        multiprocessing.util.Finalize(None, say_goodbye, exitpriority=-100)
