"""The library calls that make up one of PyTorch's, and how its options are read."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._errors import InvalidArgumentError
from .._native import Collective, Pending
from ._communicators import Communicators
from ._tensors import Copies, copy_back, raw
from ._work import StreamWork, Work, seconds

# A ReduceOp's hash is its operator's number, and is much the quickest way to read that.
OPS = {
    hash(getattr(dist.ReduceOp, theirs)): ours
    for theirs, ours in dict(
        SUM="sum", PRODUCT="product", MIN="min", MAX="max", AVG="avg", BAND="and", BOR="or", BXOR="xor"
    ).items()
}
_PREMUL_SUM = dist.ReduceOp.RedOpType.PREMUL_SUM.value  # type: ignore[attr-defined]


def read_op(options: Any) -> tuple[str, float | None]:
    """Returns the operator and its factor. A group's own methods take one in place of the options."""
    op = getattr(options, "reduceOp", options)
    if op is None:
        return "sum", None
    if hash(op) == _PREMUL_SUM:
        return "sum", float(op.__getstate__()[1])
    if hash(op) not in OPS:
        raise InvalidArgumentError(f"{op} is not an operator")
    return OPS[hash(op)], None


def read_root(options: Any) -> int:
    return int(getattr(options, "rootRank", options or 0))


class Batch:
    """Makes calls, and then the one Work for them all."""

    __slots__ = ("_comms", "_device", "pending", "_timeout", "_waits", "copies", "is_counted")

    def __init__(self, comms: Communicators, options: Any) -> None:
        self._comms = comms
        self._waits = not getattr(options, "asyncOp", True)
        self._timeout = seconds(getattr(options, "timeout", None))
        self.pending: list[Pending] = []
        self._device: torch.device | None = None
        self.copies: Copies = []
        #: Whether the library has given this call a number.
        self.is_counted = False

    def add(
        self,
        which: Collective,
        source: Tensor | None,
        target: Tensor | None,
        op: tuple[str, float | None] = ("sum", None),
        root: int = 0,
        counts: tuple[list[int], list[int]] | None = None,
        compression: tuple[str, Tensor] | None = None,
    ) -> None:
        """Makes one call, in place if `source is target`. `compression` is a format and a residual."""
        in_place = source is target
        output = None if in_place else raw(target)
        lossy = compression and (compression[0], raw(compression[1]))
        arguments = (which, raw(source), output, in_place, op[0], root, counts, op[1], self._timeout, lossy)
        either = target if source is None else source
        device = either.device if either is not None and either.is_cuda else None
        if self.is_counted and device != self._device:
            raise InvalidArgumentError("one call's tensors must all be on one device")
        self.is_counted, self._device = True, device
        if device is not None:
            stream = torch.cuda.current_stream(device).cuda_stream
            self._comms.for_device(device).collective(arguments, True, stream)
        elif pending := self._comms.host.collective(arguments, self._waits, 0):
            self.pending.append(pending)

    def finish(self) -> bool:
        """Copies the results back if the calls were blocking ones on the host. Returns whether they were."""
        if not self._waits or self._device is not None:
            return False
        if self.copies:
            copy_back(self.copies)
        return True

    def work(self, outputs: list[Tensor]) -> Work:
        if self._device is not None:
            return StreamWork(outputs, self._comms.for_device(self._device), self.copies, self._device)
        return Work(outputs, (), []) if self.finish() else Work(outputs, self.pending, self.copies)
