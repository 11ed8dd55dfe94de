"""Wraps the few parts of PyTorch that are wrong for a backend written in Python.

This happens when the first Ignis group is made, and each wrapper leaves other backends' objects to PyTorch.
The dispatcher puts a Python Work in a C++ one that says that a failed call succeeded, and in some releases
that no call ever ends. A group calls every Python backend "custom".
"""

import contextlib
import functools
from typing import Any

import torch.distributed as dist

from ._backend import BackendIgnis
from ._communicators import backend_of, backends_of
from ._features import FORWARDS_POLLING, HAS_PYTHON_BACKENDS, uncompiled
from ._recovery import correct_shrink_group
from ._work import Work, lookup

#: PyTorch's `OpType.UNKNOWN`.
_UNKNOWN_OPERATION = 100
_NEVER_FORWARDED = ["is_success", "exception"]
_POLLING = ["is_completed", "result", "_source_rank", "source_rank", "synchronize", "get_future_result"]


def _unwrap(wrapper: Any) -> Work | None:
    # The built-in backends' Works know their operation, and a Python subclass is no wrapper.
    if wrapper._get_op_type() != _UNKNOWN_OPERATION or type(wrapper) is not dist.Work:
        return None
    found: list[Work] = []
    lookup.found = found
    try:
        # Another backend's Work may have no future.
        with contextlib.suppress(RuntimeError):
            wrapper.get_future()
    finally:
        lookup.found = None
    return found[0] if found else None


def _backend_name(group: dist.ProcessGroup) -> str | None:
    backends = backends_of(group)
    backend = next(iter(backends)) if len(backends) == 1 else None
    return backend.getBackendName() if isinstance(backend, BackendIgnis) else None


def _forward_to_work(name: str) -> None:
    original = getattr(dist.Work, name)

    @uncompiled
    @functools.wraps(original)
    def method(self: dist.Work) -> Any:
        work = _unwrap(self)
        return original(self) if work is None else getattr(work, name)()

    setattr(dist.Work, name, method)


def _forward_name(name: str) -> None:
    original = getattr(dist.ProcessGroup, name)

    @uncompiled
    @functools.wraps(original)
    def method(self: dist.ProcessGroup) -> Any:
        answer = original(self)
        return (answer == "custom" and _backend_name(self)) or answer

    setattr(dist.ProcessGroup, name, method)


def _keep_non_members_from_splitting() -> None:
    """A backend's `split` returns None to a rank that is in no new group, and that crashes some releases."""
    group_class: Any = dist.ProcessGroup
    split_group = group_class.split_group

    @functools.wraps(split_group)
    def method(self: dist.ProcessGroup, ranks: list[int], *arguments: Any, **keywords: Any) -> Any:
        devices = keywords.get("device_types") or self._device_types
        others = [device for device in devices if not isinstance(backend_of(self, device), BackendIgnis)]
        if self.rank() in ranks or len(others) == len(devices):
            return split_group(self, ranks, *arguments, **keywords)
        return split_group(self, ranks, *arguments, **keywords | {"device_types": others}) if others else None

    group_class.split_group = method


def _track_builtin_hooks() -> None:
    register = dist._register_builtin_comm_hook

    @functools.wraps(register)
    def register_and_track(reducer: Any, comm_hook_type: dist.BuiltinCommHookType) -> None:
        Work.serves_cpp_fp16_hook |= comm_hook_type == dist.BuiltinCommHookType.FP16_COMPRESS
        register(reducer, comm_hook_type)

    dist._register_builtin_comm_hook = register_and_track


@functools.cache
def adapt_pytorch() -> None:
    _track_builtin_hooks()
    if not HAS_PYTHON_BACKENDS:
        return
    correct_shrink_group()
    if not FORWARDS_POLLING:
        # No probe can test for the crash. The releases that have it are those that do not forward polling.
        _keep_non_members_from_splitting()
    for name in _NEVER_FORWARDED + ([] if FORWARDS_POLLING else _POLLING):
        _forward_to_work(name)
    for name in ("name", "_get_backend_name"):
        _forward_name(name)
