"""The collectives, once for both their blocking and their non-blocking forms."""

from collections.abc import Iterable
from typing import Any, Generic, Literal, TypeAlias, TypeVar, cast

from ._errors import refusal
from ._messages import Tag
from ._native import Collective, NativeComm, Pending

#: Anything contiguous that has the buffer protocol or DLPack. It is never copied.
Buffer: TypeAlias = Any
Op: TypeAlias = Literal["sum", "product", "min", "max", "avg", "and", "or", "xor"]
Compression: TypeAlias = Literal["int8"]
#: Elements for each rank. Blocks lie end to end, in rank order.
Counts: TypeAlias = Iterable[int]
#: A buffer, a peer and optionally a tag. A receive's peer may be None, for any.
Message: TypeAlias = tuple[Buffer, int | None] | tuple[Buffer, int | None, Tag]

ALL_REDUCE, REDUCE, BROADCAST = map(Collective, ["all_reduce", "reduce", "broadcast"])
ALL_GATHER, REDUCE_SCATTER, GATHER = map(Collective, ["all_gather", "reduce_scatter", "gather"])
SCATTER, ALL_TO_ALL, BARRIER = map(Collective, ["scatter", "all_to_all", "barrier"])
SCAN, EXCLUSIVE_SCAN = map(Collective, ["scan", "exclusive_scan"])

Result = TypeVar("Result", None, Pending)


def _message(sends: bool, buffer: Buffer, peer: int | None, tag: Tag = 0) -> tuple[Any, ...]:
    return sends, buffer, peer, tag


class Calls(Generic[Result]):
    """Every rank makes the same collectives in the same order.

    Without `out`, a collective works in place. `timeout` is in seconds, and replaces the communicator's.
    """

    _comm: NativeComm
    _waits: bool
    _stream = 0

    def _call(
        self,
        which: Collective,
        buffer: Buffer,
        out: Buffer,
        timeout: float | None,
        *,
        op: Op = "sum",
        root: int = 0,
        counts: Counts | None = None,
        receive_counts: Counts | None = None,
        in_place: bool = True,
    ) -> Result:
        uneven = None
        if counts is not None or receive_counts is not None:
            uneven = (() if counts is None else counts, () if receive_counts is None else receive_counts)
        arguments = (which, buffer, out, in_place and out is None, op, root, uneven, None, timeout, None)
        return cast(Result, self._comm.collective(arguments, self._waits, self._stream))

    def _messages(
        self, sends: Iterable[Message], receives: Iterable[Message], timeout: float | None
    ) -> Pending:
        """On a GPU this only queues them on the stream, and its result is not to be used."""
        try:
            every = [_message(True, *each) for each in sends] + [_message(False, *each) for each in receives]
        except (TypeError, ValueError) as error:
            raise refusal("the messages, each of which must be (buffer, peer[, tag])", error) from error
        return cast(Pending, self._comm.messages(every, timeout, not self._waits, self._stream))

    def all_reduce(
        self,
        buffer: Buffer,
        op: Op = "sum",
        *,
        out: Buffer = None,
        compress: Compression | None = None,
        timeout: float | None = None,
    ) -> Result:
        """Reduces all ranks' buffers, element by element, for every rank.

        With `compress="int8"`, a sum or average of f32, f16 or bf16 in host memory sends one byte for each
        element between hosts. That loses precision, but all ranks still get the same bits.
        """
        # A call of `_call` would take a third of a small all-reduce's time.
        lossy = None if compress is None else (compress, None)
        arguments = (ALL_REDUCE, buffer, out, out is None, op, 0, None, None, timeout, lossy)
        return self._comm.collective(arguments, self._waits, self._stream)  # type: ignore[return-value]

    def reduce(
        self,
        buffer: Buffer,
        op: Op = "sum",
        root: int = 0,
        *,
        out: Buffer = None,
        timeout: float | None = None,
    ) -> Result:
        """Reduces all ranks' buffers for the root. Nothing is written on the other ranks."""
        return self._call(REDUCE, buffer, out, timeout, op=op, root=root)

    def scan(
        self, buffer: Buffer, op: Op = "sum", *, out: Buffer = None, timeout: float | None = None
    ) -> Result:
        """Reduces the buffers of ranks 0 to r for rank r."""
        return self._call(SCAN, buffer, out, timeout, op=op)

    def exclusive_scan(
        self, buffer: Buffer, op: Op = "sum", *, out: Buffer = None, timeout: float | None = None
    ) -> Result:
        """Reduces the buffers of the ranks before r for rank r. Rank 0 gets the operator's identity."""
        return self._call(EXCLUSIVE_SCAN, buffer, out, timeout, op=op)

    def broadcast(
        self, buffer: Buffer, root: int = 0, *, out: Buffer = None, timeout: float | None = None
    ) -> Result:
        """Copies the root's buffer to every rank."""
        return self._call(BROADCAST, buffer, out, timeout, root=root)

    def all_gather(
        self,
        buffer: Buffer,
        *,
        out: Buffer = None,
        counts: Counts | None = None,
        timeout: float | None = None,
    ) -> Result:
        """Copies each rank's buffer to its block of every `out`. In place, this rank's block is the input."""
        return self._call(ALL_GATHER, buffer, out, timeout, counts=counts)

    def reduce_scatter(
        self,
        buffer: Buffer,
        op: Op = "sum",
        *,
        out: Buffer = None,
        counts: Counts | None = None,
        timeout: float | None = None,
    ) -> Result:
        """Reduces block r of all ranks' buffers for rank r. In place, this rank's block is the output."""
        return self._call(REDUCE_SCATTER, buffer, out, timeout, op=op, counts=counts)

    def gather(
        self,
        buffer: Buffer,
        root: int = 0,
        *,
        out: Buffer = None,
        counts: Counts | None = None,
        timeout: float | None = None,
    ) -> Result:
        """Copies each rank's buffer to its block of the root's `out`, which only the root gives.

        For uneven blocks every rank gives `counts`, but only the root's need have any entries.
        """
        return self._call(GATHER, buffer, out, timeout, root=root, counts=counts, in_place=False)

    def scatter(
        self,
        buffer: Buffer,
        root: int = 0,
        *,
        out: Buffer,
        counts: Counts | None = None,
        timeout: float | None = None,
    ) -> Result:
        """Copies block r of the root's buffer to rank r's `out`. The other ranks' buffers may be None.

        For uneven blocks every rank gives `counts`, but only the root's need have any entries.
        """
        return self._call(SCATTER, buffer, out, timeout, root=root, counts=counts, in_place=False)

    def all_to_all(
        self,
        buffer: Buffer,
        *,
        out: Buffer = None,
        send_counts: Counts | None = None,
        receive_counts: Counts | None = None,
        timeout: float | None = None,
    ) -> Result:
        """Copies block r of this rank's buffer to this rank's block of rank r's `out`."""
        return self._call(ALL_TO_ALL, buffer, out, timeout, counts=send_counts, receive_counts=receive_counts)

    def barrier(self, *, timeout: float | None = None) -> Result:
        """Ends once every rank has called it."""
        return self._call(BARRIER, None, None, timeout)
