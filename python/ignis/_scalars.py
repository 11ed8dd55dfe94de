"""All-reduce of one number from each rank.

Ranks may give numbers of different types, as `sum([])` does beside sums of floats. So every rank gathers all
the numbers with their types, and reduces them itself in rank order.
"""

import functools
import math
import operator
import struct
from collections.abc import Callable
from typing import Any

from ._agreement import Agreement, describe
from ._calls import Calls
from ._errors import InvalidArgumentError

Number = bool | int | float | complex

#: Each can stand for those before it.
_TYPES: tuple[Callable[[Any], Number], ...] = (bool, int, float, complex)
_BOOL, _INT, _FLOAT, _COMPLEX = range(4)
_INT_BYTES = 16
_PAIR = struct.Struct("<dd")


def _extreme(pick: Callable[..., Any]) -> Callable[[Any, Any], Any]:
    """As for buffers, NaN propagates and -0 is below +0."""
    return lambda *two: (
        math.nan if any(map(math.isnan, two)) else pick(two, key=lambda it: (it, math.copysign(1, it)))
    )


#: Each operator's function, and the widest type that it takes.
_OPERATORS: dict[str, tuple[Callable[[Any, Any], Any], int]] = {
    "sum": (operator.add, _COMPLEX),
    "product": (operator.mul, _COMPLEX),
    "min": (_extreme(min), _FLOAT),
    "max": (_extreme(max), _FLOAT),
    "avg": (operator.add, _COMPLEX),
    "and": (operator.and_, _INT),
    "or": (operator.or_, _INT),
    "xor": (operator.xor, _INT),
}


def _encode(value: Any) -> bytes:
    name = type(value).__name__
    # A time's `item` may be a bare integer, which has lost its unit.
    is_time = getattr(getattr(value, "dtype", None), "kind", "") in ("m", "M")
    if hasattr(value, "item") and not is_time:
        value = value.item()
    if isinstance(value, int):
        if not -(2 ** (8 * _INT_BYTES - 1)) <= value < 2 ** (8 * _INT_BYTES - 1):
            raise OverflowError(f"the integer needs more than {8 * _INT_BYTES} bits; use all_gather_object")
        kind = _BOOL if isinstance(value, bool) else _INT
        return bytes([kind]) + value.to_bytes(_INT_BYTES, "little", signed=True)
    if isinstance(value, float | complex):
        return bytes([_FLOAT if isinstance(value, float) else _COMPLEX]) + _PAIR.pack(value.real, value.imag)
    raise TypeError(f"{name} is not a bool, an int, a float or a complex; convert it to one")


def _decode(data: bytes) -> Number:
    if data[0] <= _INT:
        return int.from_bytes(data[1 : 1 + _INT_BYTES], "little", signed=True)
    real, imaginary = _PAIR.unpack_from(data, 1)
    return real if data[0] == _FLOAT else complex(real, imaginary)


def all_reduce_scalar(calls: Calls[None], value: object, op: str, timeout: float | None) -> Number:
    with Agreement(calls, "all_reduce_scalar", timeout, InvalidArgumentError) as call:
        name = op.strip().lower() if isinstance(op, str) else type(op).__name__
        if name in _OPERATORS:
            call.arguments = f"op={name}"
        else:
            call.refuse(f"gave the operator {name!r}; use {', '.join(_OPERATORS)}")
        try:
            own = _encode(value)
        except Exception as error:
            own = b""
            call.refuse(f"did not give one number: {describe(error)}", error)
        shared = call.share(own)

    combine, widest = _OPERATORS[name]
    kind = max(data[0] for data in shared)
    if kind > widest:
        ranks = [rank for rank, data in enumerate(shared) if data[0] > widest]
        given = "a float" if shared[ranks[0]][0] == _FLOAT else "a complex number"
        raise call.error(ranks, f"gave {given}, which has no {name!r}")
    if name in ("sum", "product", "avg"):
        kind = max(kind, _INT)
    result: Number = functools.reduce(combine, (_TYPES[kind](_decode(data)) for data in shared))
    return result / len(shared) if name == "avg" else result
