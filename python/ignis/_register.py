"""Tells PyTorch of the backend. `import torch` runs this, so it must be quick and must not import it."""

from typing import Any


def _create(*arguments: Any) -> Any:
    from .torch._bootstrap import create_group

    return create_group(*arguments)


def register() -> None:
    import torch.distributed as dist

    if not dist.is_available() or hasattr(dist.Backend, "IGNIS"):
        return
    # Older releases make whatever registers last the default, for programs that name no backend.
    defaults = dict(dist.Backend.default_device_backend_map)
    dist.Backend.register_backend("ignis", _create, devices=["cpu", "cuda"])
    dist.Backend.default_device_backend_map.update(defaults)
