"""Keeps ranks in step through a call that is made of several collectives, when one of them cannot go on."""

import ctypes
from typing import Self

from ._calls import Calls
from ._errors import Error, InvalidArgumentError, MismatchError

#: How many bytes each rank can tell the others in `Agreement.share`.
VALUE_BYTES = 20
_LONGEST_PROBLEM = 2000


class _Header(ctypes.Structure):
    """`problem` is the length of the text that says why the rank cannot go on, or 0."""

    _fields_ = [
        ("call", ctypes.c_char * 36),
        ("global_rank", ctypes.c_uint32),
        ("problem", ctypes.c_uint32),
        ("value", ctypes.c_ubyte * VALUE_BYTES),
    ]


def describe(error: BaseException) -> str:
    try:
        return f"{type(error).__name__}: {error}"
    except Exception:
        return type(error).__name__


class Agreement:
    """A rank notes a problem with `refuse` and goes on to the next `share`, where every rank raises it.

    Anything else that ends the `with` block, such as Ctrl-C or a lack of memory, aborts the communicator.
    """

    def __init__(
        self, calls: Calls[None], name: str, timeout: float | None, refusal: type[InvalidArgumentError]
    ) -> None:
        self._calls, self._name, self._timeout, self._refusal = calls, name, timeout, refusal
        #: The arguments that must be equal on all ranks, as a mismatch shows them.
        self.arguments = ""
        self._problem = b""
        self._cause: BaseException | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if error is not None and not isinstance(error, Error):
            self._calls._comm.abort()

    def refuse(self, problem: str, cause: BaseException | None = None) -> None:
        """`problem` continues "rank 3 ...". Only a rank's first is reported."""
        if not self._problem:
            self._problem, self._cause = problem[:_LONGEST_PROBLEM].encode(errors="replace"), cause

    def share(self, value: bytes = b"") -> list[bytes]:
        """Returns every rank's value, padded to `VALUE_BYTES`, unless a rank has refused or they disagree."""
        comm = self._calls._comm
        headers = (_Header * comm.size)()
        own = headers[comm.rank]
        own.call, own.problem = f"{self._name}({self.arguments})".encode(), len(self._problem)
        own.global_rank = comm.global_rank
        own.value[: len(value)] = value
        self._calls.all_gather(headers, timeout=self._timeout)
        self._headers = headers

        if ranks := [rank for rank, header in enumerate(headers) if header.problem]:
            text = self._problem if comm.rank == ranks[0] else bytearray(headers[ranks[0]].problem)
            self._calls.broadcast(text, ranks[0], timeout=self._timeout)
            others = f" ({len(ranks)} ranks failed in all)" if ranks[1:] else ""
            raise self.error(ranks, text.decode() + others) from self._cause
        for rank, header in enumerate(headers):
            if header.call != headers[0].call:
                calls = f"rank 0 called {headers[0].call.decode()}, but rank {rank} {header.call.decode()}"
                raise MismatchError(f"the ranks disagree: {calls}", [0, rank], self._global([0, rank]))
        return [bytes(header.value) for header in headers]

    def error(self, ranks: list[int], problem: str) -> InvalidArgumentError:
        """What every rank raises for the `problem` of the first of `ranks`, once they have shared."""
        return self._refusal(f"{self._name} failed: rank {ranks[0]} {problem}", ranks, self._global(ranks))

    def _global(self, ranks: list[int]) -> list[int]:
        return [self._headers[rank].global_rank for rank in ranks]
