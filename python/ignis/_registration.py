"""Registering a user's own buffer for RDMA."""

import sys

from ._calls import Buffer
from ._errors import InvalidArgumentError
from ._native import Registration


def register(buffer: Buffer) -> Registration:
    """Lets an RDMA card move the large messages of an array or a CPU tensor with no copy.

    Keep the result, or use it in a `with` block. A tensor's storage can never be resized afterwards,
    and must not be moved with `share_memory_` meanwhile.
    """
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(buffer, torch.Tensor):
        if buffer.device.type != "cpu" or not buffer.is_contiguous():
            raise InvalidArgumentError("only a contiguous tensor in host memory can be registered")
        # Unlike DLPack, this forbids resizing the storage, which would free the registered pages.
        buffer = buffer.detach().view(-1).view(torch.uint8).numpy()
    return Registration(buffer)
