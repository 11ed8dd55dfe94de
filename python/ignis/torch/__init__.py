"""The `torch.distributed` backend "ignis". Importing this registers it, where PyTorch has not already."""

import torch
import torch.distributed as dist

from _ignis_autoload import register

from .._errors import Error
from .._native import SharedMemory
from ._compression import Int8State, int8_hook
from ._recovery import error, shrink

__all__ = ["Int8State", "error", "int8_hook", "shared_zeros", "shrink"]

register()
# Programs catch PyTorch's errors, and the package itself must not import PyTorch.
Error.__bases__ = (dist.DistBackendError,)


def shared_zeros(*shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
    """A CPU tensor on `ignis.SharedMemory`, which the other ranks of this host read where it lies."""
    like = torch.empty(shape, dtype=dtype, device="meta")
    if like.numel() == 0:
        return torch.zeros(shape, dtype=dtype, device="cpu")
    memory = SharedMemory(like.nbytes)
    return torch.frombuffer(memory, dtype=like.dtype).view(shape)
