"""What this release of PyTorch can do, found by trying it."""

import types
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend

_Function = TypeVar("_Function", bound=Callable[..., Any])


class _ProbeWork(dist.Work):
    def is_completed(self) -> bool:
        return True


_work = _ProbeWork()


def _through_cpp(base: Any) -> Any:
    """`_work` as a caller gets it from a Python subclass of `base`, by way of C++."""
    probe = type("Probe", (base,), {"barrier": lambda self, options: _work})
    return base.barrier(probe(0, 1), dist.BarrierOptions())


try:
    _wrapped = _through_cpp(Backend)
except TypeError:
    _wrapped = None

#: Whether Python can subclass `Backend`. Otherwise it can only replace the whole process group.
HAS_PYTHON_BACKENDS = _wrapped is not None
#: Whether C++ keeps the Python half of a Work alive, which it does by wrapping it.
KEEPS_WORK_ALIVE = HAS_PYTHON_BACKENDS or _through_cpp(dist.ProcessGroup) is not _work
#: Whether that wrapper passes on more than `wait` and `get_future`.
FORWARDS_POLLING = HAS_PYTHON_BACKENDS and bool(_wrapped.is_completed())
#: A Work that has succeeded, and that C++ can ask about without calling Python. Blocking calls share it.
ENDED_WORK: Any = getattr(torch._C._distributed_c10d, "FakeWork")() if FORWARDS_POLLING else None  # noqa: B009
#: Whether C++ sees an exception that is set on a future. Otherwise it takes it for the result, and crashes.
FUTURES_HOLD_ERRORS = hasattr(torch._C.Future, "_set_exception")

del _wrapped


def uncompiled(function: _Function) -> _Function:
    """Keeps `torch.compile` out of a function that C++ calls, and out of all that it calls."""
    frames: Any = torch._C._dynamo.eval_frame
    if not hasattr(frames, "set_code_exec_strategy"):
        return cast(_Function, torch.compiler.disable(function))
    # Unlike the public way above, this costs nothing on a call and saves importing the compiler for a second.
    skip = frames._FrameAction.SKIP
    code = cast(types.FunctionType, function).__code__
    frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))
    return function
