"""A communication hook for DDP that sends int8 between hosts, with error feedback."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from .._errors import InvalidArgumentError, UsageError
from ._collectives import Collectives
from ._communicators import backend_of


class Int8State:
    """The state of `int8_hook` for one DDP model. `process_group` is the model's, or None for the default.

    It holds what quantising has left out of the gradients so far, which the next step adds back.
    """

    def __init__(self, process_group: dist.ProcessGroup | None = None) -> None:
        self.process_group = process_group
        #: For each bucket's index: the ids of its parameters, and its residual.
        self._buckets: dict[int, tuple[list[int], Tensor]] = {}
        #: Each parameter's part of its bucket's residual. It carries over when DDP rebuilds the buckets.
        self._residuals: dict[Tensor, Tensor] = {}
        self._has_overflowed = False

    def _begin_step(self) -> None:
        if self._has_overflowed:
            # The last step is void, and what it left out may be far larger than the gradients to come.
            self._buckets, self._residuals, self._has_overflowed = {}, {}, False

    def _residual_of(self, bucket: dist.GradBucket) -> Tensor:
        parameters = bucket.parameters()
        ids = [id(parameter) for parameter in parameters]
        known_ids, residual = self._buckets.get(bucket.index(), ([], None))
        if residual is None or ids != known_ids:
            residual = torch.zeros_like(bucket.buffer(), dtype=torch.float32)
            # DDP holds a complex number as two real ones.
            lengths = [it.numel() * (2 if it.is_complex() else 1) for it in parameters]
            for parameter, part in zip(parameters, residual.split(lengths), strict=True):
                if parameter in self._residuals:
                    part.copy_(self._residuals[parameter])
                self._residuals[parameter] = part
            self._buckets[bucket.index()] = ids, residual
        return residual


def int8_hook(state: Int8State, bucket: dist.GradBucket) -> Future[Tensor]:
    """Averages gradients in int8 between hosts: `model.register_comm_hook(Int8State(), int8_hook)`."""
    if not isinstance(state, Int8State):
        raise InvalidArgumentError(f"the hook's state is {state!r}; register it with ignis.torch.Int8State()")
    group, gradients = state.process_group or dist.distributed_c10d._get_default_group(), bucket.buffer()
    backend = backend_of(group, gradients.device)
    if not isinstance(backend, Collectives):
        raise UsageError('int8_hook needs a process group whose backend is "ignis"')
    if bucket.index() == 0:
        state._begin_step()
    if gradients.is_sparse:
        return backend.allreduce([gradients.div_(group.size())]).get_future().then(lambda it: it.value()[0])

    residual = state._residual_of(bucket)
    # A 16-bit gradient would round most of the residual away.
    values = gradients.float() if gradients.element_size() < 4 else gradients
    values.add_(residual)

    def finish(done: Future[list[Tensor]]) -> Tensor:
        done.value()
        if values is not gradients:
            gradients.copy_(values)
        if gradients.numel() and not torch.stack(gradients.aminmax()).isfinite().all():
            state._has_overflowed = True
        return gradients

    return backend._average_in_int8(residual.zero_(), values).get_future().then(finish)
