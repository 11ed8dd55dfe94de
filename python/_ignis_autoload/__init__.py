"""Tells PyTorch of the Ignis backend.

`import torch` runs this, so it must be quick and must never fail. That is why it lies outside the package
`ignis`: a broken installation, or a script called ignis.py, matters only to programs that use the backend.
"""

import logging
import os
from typing import Any


def autoload() -> None:
    try:
        register()
    except Exception as error:
        # A warning could be turned into an exception by the program's filters.
        logging.getLogger("ignis").warning("ignis: cannot register the PyTorch backend: %r", error)


def register() -> None:
    import torch.distributed as dist

    if not dist.is_available():
        return
    if not hasattr(dist.Backend, "IGNIS"):
        _add_backend(dist.Backend)
    # A value that cannot be read is reported when the program asks for Gloo.
    if replaces_gloo() is not False:
        _replace_gloo(dist.distributed_c10d)


def replaces_gloo() -> bool | None:
    """What IGNIS_REPLACE_GLOO says, or None if it cannot be read."""
    word = os.environ.get("IGNIS_REPLACE_GLOO", "").strip().strip("\"'").strip().lower()
    if word in ("", "0", "false", "no", "off"):
        return False
    return True if word in ("1", "true", "yes", "on") else None


def _create(description: Any, _options: object) -> Any:
    from ignis.torch._factory import create

    return create("ignis", description)


class _UnlistedPlugin(dict[str, Any]):
    """Older releases leave a "cpu:gloo" group with no default backend as soon as `keys` lists any plugin."""

    def keys(self) -> Any:
        return [name for name in self if name != "IGNIS"]


def _add_backend(backends: Any) -> None:
    # Older releases make whatever registers last the default, for programs that name no backend.
    defaults = dict(backends.default_device_backend_map)
    backends.register_backend("ignis", _create, extended_api=True, devices=["cpu", "cuda"])
    backends.default_device_backend_map.update(defaults)
    if not hasattr(backends, "_ensure_backend_registered"):
        backends._plugins = _UnlistedPlugin(backends._plugins)


def _replace_gloo(c10d: Any) -> None:
    original = c10d._new_process_group_helper
    if original.__module__ == __name__:
        return

    def new_process_group(*arguments: Any, **keywords: Any) -> Any:
        from ignis.torch._gloo import new_group_without_gloo

        return new_group_without_gloo(original, *arguments, **keywords)

    c10d._new_process_group_helper = new_process_group
