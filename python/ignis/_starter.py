"""The non-blocking form of each call."""

from typing import Any

from ._calls import Buffer, Calls
from ._messages import Received, Tag
from ._native import Kind, NativeComm, Pending
from ._objects import dumped


class Starter(Calls[Pending]):
    """Calls that return a `Pending` at once. Leave their buffers alone until it is done."""

    _waits = False

    def __init__(self, comm: NativeComm) -> None:
        self._comm = comm

    def send(self, buffer: Buffer, to: int, tag: int = 0, *, timeout: float | None = None) -> Pending:
        return self._comm.message((True, buffer, to, tag), Kind.EXACT, timeout, True)

    def receive(
        self, buffer: Buffer, source: int | None = None, tag: Tag = 0, *, timeout: float | None = None
    ) -> Pending:
        return self._comm.message((False, buffer, source, tag), Kind.EXACT, timeout, True)

    def receive_up_to(
        self, buffer: Buffer, source: int | None = None, tag: Tag = 0, *, timeout: float | None = None
    ) -> Pending[Received]:
        return self._comm.message((False, buffer, source, tag), Kind.UP_TO, timeout, True)

    def probe(
        self, source: int | None = None, tag: Tag = 0, *, timeout: float | None = None
    ) -> Pending[Received]:
        return self._comm.message((False, None, source, tag), Kind.PROBE, timeout, True)

    def send_object(self, value: object, to: int, tag: int = 0, *, timeout: float | None = None) -> Pending:
        """The object is pickled before this returns, so it may be changed at once."""
        return self._comm.message((True, dumped(self._comm, value), to, tag), Kind.OBJECT, timeout, True)

    def receive_object(
        self, source: int | None = None, tag: Tag = 0, *, timeout: float | None = None
    ) -> Pending[Any]:
        """If the `Pending` is dropped before it has returned the object, the next receive gets that."""
        return self._comm.message((False, None, source, tag), Kind.OBJECT, timeout, True)
