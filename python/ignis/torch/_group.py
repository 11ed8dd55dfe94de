"""The process group. PyTorch takes it in place of its own, so nothing links to libtorch."""

import types
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._calls import BARRIER
from .._errors import Error, InvalidArgumentError, MismatchError
from .._native import Core
from ._batch import Batch, Cores
from ._collectives import Collectives, Tensors
from ._tensors import Copies, only, raw, readable, writable
from ._work import Work, finisher


class _Barrier(Work):
    def _finish(self, seconds: float | None = None) -> None:
        super()._finish(seconds)
        finisher.make_due_copies()


class _Coalesced(Work):
    def __init__(self, works: list[Work]) -> None:
        super().__init__(
            [it for work in works for it in work._outputs], [it for work in works for it in work._pending], []
        )
        self._works = works

    def _finish(self, seconds: float | None = None) -> None:
        for work in self._works:
            work._finish(seconds)


class ProcessGroupIgnis(Collectives, dist.ProcessGroup):
    # What PyTorch asks of `_get_backend`'s result.
    supports_splitting = supports_coalescing = supports_time_estimate = supports_shrinking = False

    def __init__(self, core: Core) -> None:
        dist.ProcessGroup.__init__(self, core.rank, core.size)  # type: ignore[call-arg]
        self._cores, self._rank, self._size = Cores(core), core.rank, core.size
        self._name = self._description = ""
        self._coalescing: list[Work] | None = None

    def getBackendName(self) -> str:
        return "ignis"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device(name) for name in ["cpu", "cuda"] if name == "cpu" or torch.cuda.is_available()]

    def _get_backend(self, device: torch.device) -> Any:
        return self

    def _set_default_timeout(self, timeout: timedelta) -> None:
        for core in self._cores.all():
            core.timeout = timeout.total_seconds()

    set_timeout = _set_default_timeout

    def _note(self, work: Work) -> Work:
        if self._coalescing is not None:
            self._coalescing.append(work)
        return work

    def _start_coalescing(self, device: torch.device) -> None:
        self._coalescing = []

    def _end_coalescing(self, device: torch.device) -> Work:
        works, self._coalescing = self._coalescing or [], None
        return _Coalesced(works)

    def barrier(self, opts: Any = None, timeout: timedelta | None = None) -> Work:  # type: ignore[override]
        if self._cores.gpu:
            self._cores.gpu.synchronize()
        batch = Batch(self._cores, types.SimpleNamespace(timeout=timeout) if opts is None else opts)
        batch.add(BARRIER, None, None)
        return _Barrier([], batch.pending, [])

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        """Any call that times out names all the ranks that did not make it."""
        self.barrier(timeout=timeout).wait()

    def _message(self, sends: bool, tensors: Tensors, peer: int | None, tag: int) -> Work:
        """A GPU's messages go through host memory: they have tags, and need not involve every rank."""
        tensor: Tensor = only(tensors)
        copies: Copies = []
        if sends:
            lent = readable(tensor).detach().cpu()
        elif tensor.is_cuda:
            lent = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
            # The copy back may run on another stream, and must not pass earlier work on the tensor.
            torch.cuda.current_stream(tensor.device).synchronize()
            copies.append((tensor, lent))
        else:
            lent = writable(tensor, copies)
        if not -(2**31) <= tag < 2**32:
            raise InvalidArgumentError(f"the tag is {tag}, which does not fit in 32 bits")
        pending = self._cores.host.messages([(sends, raw(lent), peer, tag % 2**32)], None, True, 0)
        return self._note(Work([tensor], [pending], copies, is_collective=False))

    def send(self, tensors: Tensors, dstRank: int, tag: int) -> Work:
        return self._message(True, tensors, dstRank, tag)

    def recv(self, tensors: Tensors, srcRank: int, tag: int) -> Work:
        return self._message(False, tensors, srcRank, tag)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self._message(False, tensors, None, tag)

    def abort(self) -> None:
        for core in self._cores.all():
            core.close(False)

    def shutdown(self) -> None:
        """Waits for calls in flight. Programs call this on their way out, so only a mismatch is raised."""
        for core in self._cores.all():
            try:
                core.close(True)
            except Error as error:
                if isinstance(error, MismatchError):
                    raise
