"""Registering a user's own buffer for RDMA."""

import sys

from ._arrays import as_bytes
from ._calls import Buffer
from ._errors import InvalidArgumentError
from ._native import Registration


def register(buffer: Buffer) -> Registration:
    """Lets an RDMA card move the large messages of an array or a CPU tensor with no copy.

    Keep the result, or use it in a `with` block. A tensor's storage can never be resized afterwards,
    and cannot be moved with `share_memory_` meanwhile.
    """
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(buffer, torch.Tensor):
        if buffer.device.type != "cpu" or not buffer.is_contiguous():
            raise InvalidArgumentError("only a contiguous tensor in host memory can be registered")
        buffer = as_bytes(buffer)
    return Registration(buffer)
