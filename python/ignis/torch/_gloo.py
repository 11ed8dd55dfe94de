"""Serves the groups that ask for "gloo", under IGNIS_REPLACE_GLOO."""

import inspect
import os
import sys
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from _ignis_autoload import replaces_gloo

from .._errors import InvalidArgumentError
from ._factory import create
from ._features import HAS_PYTHON_BACKENDS
from ._group import ProcessGroupIgnis

_announced: set[str] = set()


def new_group_without_gloo(new_group: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Wraps `new_group`, the function through which PyTorch makes every group."""
    call = inspect.signature(new_group).bind(*arguments, **keywords)
    asked, rank = call.arguments["backend"], call.arguments["group_rank"]
    config = dist.BackendConfig(asked)
    names: set[str] = set(config.get_device_backend_map().values())
    if "gloo" not in names:
        return new_group(*arguments, **keywords)
    if replaces_gloo() is None:
        value = os.environ["IGNIS_REPLACE_GLOO"]
        raise InvalidArgumentError(f"cannot use IGNIS_REPLACE_GLOO={value!r}: use 1 or 0")
    if not HAS_PYTHON_BACKENDS and len(names) > 1:
        _announce(rank, f'Gloo serves "{asked}", since replacing it there needs PyTorch 2.14 or later')
        return new_group(*arguments, **keywords)
    _announce(rank, 'IGNIS_REPLACE_GLOO is set, so Ignis serves the groups that ask for "gloo"')
    if HAS_PYTHON_BACKENDS:
        _register_as_gloo(names - {"gloo"})
        return new_group(*arguments, **keywords)
    # These releases name Gloo's class in their code, so the group is made as "ignis" and then renamed.
    call.arguments["backend"] = "ignis"
    group, store = new_group(*call.args, **call.kwargs)
    world = dist.distributed_c10d._world
    # A tag may have found an earlier group, which keeps its name.
    if isinstance(group, ProcessGroupIgnis) and world.pg_names[group] == call.arguments["group_name"]:
        group._backend_name = "gloo"
        world.pg_map[group], world.pg_backend_config[group] = (asked, store), str(config)
    return group, store


def _register_as_gloo(others: set[str]) -> None:
    """`others` are the rest of the next group's backends."""
    kinds = dist.ProcessGroup.BackendType
    # The type must not be Gloo's, or DDP would read the backend as Gloo's class and crash. A group holds one
    # backend of each type, so MPI's stands in where another backend is a custom one too.
    is_taken = any(dist.Backend.backend_type_map.get(other) == kinds.CUSTOM for other in others)
    register: Any = dist.Backend.register_backend
    register(
        "gloo",
        lambda description, _options: create("gloo", description),
        extended_api=True,
        devices=dist.Backend.backend_capability["gloo"],
        _backend_type=kinds.MPI if is_taken else kinds.CUSTOM,
    )


def _announce(rank: int | None, line: str) -> None:
    """Every rank remembers the line, so a later subgroup's rank 0 does not repeat it."""
    if rank == 0 and line not in _announced:
        print(f"ignis: {line}", file=sys.stderr, flush=True)
    _announced.add(line)
