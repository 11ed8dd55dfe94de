"""Collectives and messages of Python objects, which travel pickled."""

import io
import itertools
import operator
import pickle
from array import array
from collections.abc import Iterable, Sequence
from typing import Any, Final, TypeVar, cast

from ._agreement import Agreement, describe
from ._calls import Buffer, Calls
from ._errors import ObjectError
from ._native import NativeComm

#: The most bytes that one object may pickle to.
MOST_OBJECT_BYTES: Final = 1 << 30
# Every supported Python reads it, whatever the other ranks run.
_PROTOCOL = 5

T = TypeVar("T")


class _TooLarge(BaseException):
    """It is no `Exception`, so that an object's own pickling code does not catch it."""


class _Pickles(io.BytesIO):
    """Pickles that lie end to end."""

    def __init__(self) -> None:
        super().__init__()
        self.lengths: list[int] = []
        self._start = 0

    def write(self, data: Buffer) -> int:
        # The pickler hands over a large array in one piece, so that is refused before it is copied.
        if self.tell() - self._start + memoryview(data).nbytes > MOST_OBJECT_BYTES:
            raise _TooLarge
        # It may be in Fortran order, which only its raw view lets a file take.
        return super().write(data.raw() if isinstance(data, pickle.PickleBuffer) else data)

    def add(self, value: object, what: str) -> tuple[str, Exception | None] | None:
        """Returns what went wrong, if anything did."""
        self._start = self.tell()
        try:
            pickle.dump(value, self, _PROTOCOL)
        except _TooLarge:
            limit = f"{MOST_OBJECT_BYTES} bytes (ignis.MOST_OBJECT_BYTES)"
            return f"cannot send {what}: it pickles to more than {limit}; pass large arrays as buffers", None
        except Exception as error:
            return f"cannot pickle {what}: {describe(error)}", error
        self.lengths.append(self.tell() - self._start)
        return None


def _error(comm: NativeComm, call: str, problem: str) -> ObjectError:
    return ObjectError(f"{call} failed: rank {comm.rank} {problem}", [comm.rank], [comm.global_rank])


def _unloadable(sender: int, error: Exception) -> str:
    return f"cannot unpickle the object from rank {sender}: {describe(error)}"


def dumped(comm: NativeComm, value: object) -> bytes:
    """The message of `send_object`."""
    pickles = _Pickles()
    if problem := pickles.add(value, "its object"):
        raise _error(comm, "send_object", problem[0]) from problem[1]
    return pickles.getvalue()


def loaded(comm: NativeComm, message: bytes, sender: int) -> Any:
    """The result of `receive_object`. The extension calls this."""
    try:
        return pickle.loads(message)
    except Exception as error:
        raise _error(comm, "receive_object", _unloadable(sender, error)) from error


class _Call(Agreement):
    """One collective: the ranks share their pickles' lengths, move them, and share whether they loaded."""

    def __init__(self, calls: Calls[None], name: str, timeout: float | None) -> None:
        super().__init__(calls, name, timeout, ObjectError)
        self.rank, self.size = calls._comm.rank, calls._comm.size
        self.pickles = _Pickles()

    def is_root(self, root: Any) -> bool:
        try:
            number = operator.index(root)
        except TypeError:
            number = -1
        if not 0 <= number < self.size:
            self.refuse(f"gave a root that is not a rank; give a whole number from 0 to {self.size - 1}")
            return False
        self.arguments = f"root={number}"
        return number == self.rank

    def dump(self, value: object, what: str = "its object") -> None:
        if not self._problem and (problem := self.pickles.add(value, what)):
            self.refuse(*problem)

    def share_lengths(self) -> list[int]:
        return [int.from_bytes(it, "little") for it in self.share(self.pickles.tell().to_bytes(8, "little"))]

    def load(self, data: Buffer, lengths: Sequence[int], senders: Iterable[int]) -> list[Any]:
        values, view = [], memoryview(data)
        for sender, length, end in zip(senders, lengths, itertools.accumulate(lengths), strict=True):
            try:
                values.append(pickle.loads(view[end - length : end]))
            except Exception as error:
                self.refuse(_unloadable(sender, error), error)
                break
        self.share()
        return values


class ObjectCollectives(Calls[None]):
    """Every object that they return is a copy, a rank's own too.

    If any rank cannot pickle or unpickle one, every rank raises `ObjectError`, and the communicator stays
    usable. Unpickling can run any code, so use them only among ranks that you trust.
    """

    def broadcast_object(self, value: T | None = None, root: int = 0, *, timeout: float | None = None) -> T:
        """Returns the root's object on every rank. The other ranks' are ignored."""
        with _Call(self, "broadcast_object", timeout) as call:
            if is_root := call.is_root(root):
                call.dump(value)
            length = call.share_lengths()[root]
            data = call.pickles.getvalue() if is_root else bytearray(length)
            self.broadcast(data, root, timeout=timeout)
            return cast(T, call.load(data, [length], [root])[0])

    def all_gather_object(self, value: T, *, timeout: float | None = None) -> list[T]:
        """Returns every rank's object, in rank order."""
        with _Call(self, "all_gather_object", timeout) as call:
            call.dump(value)
            lengths = call.share_lengths()
            data = bytearray(sum(lengths))
            self.all_gather(call.pickles.getvalue(), out=data, counts=lengths, timeout=timeout)
            return call.load(data, lengths, range(call.size))

    def gather_object(self, value: T, root: int = 0, *, timeout: float | None = None) -> list[T] | None:
        """Returns every rank's object on the root, in rank order, and None on the other ranks."""
        with _Call(self, "gather_object", timeout) as call:
            is_root = call.is_root(root)
            call.dump(value)
            lengths = call.share_lengths()
            data = bytearray(sum(lengths)) if is_root else None
            self.gather(call.pickles.getvalue(), root, out=data, counts=lengths, timeout=timeout)
            if is_root:
                return call.load(data, lengths, range(call.size))
            call.share()
            return None

    def scatter_object(
        self, values: Iterable[T] | None = None, root: int = 0, *, timeout: float | None = None
    ) -> T:
        """Returns object r of the root's on rank r. The other ranks' `values` are ignored."""
        with _Call(self, "scatter_object", timeout) as call:
            if is_root := call.is_root(root):
                for rank, value in enumerate(_one_for_each(call, values)):
                    call.dump(value, f"the object for rank {rank}")
            call.share()
            length = array("q", [0])
            self.scatter(array("q", call.pickles.lengths), root, out=length, timeout=timeout)
            pickles, data = call.pickles.getvalue() if is_root else None, bytearray(length[0])
            self.scatter(pickles, root, out=data, counts=call.pickles.lengths, timeout=timeout)
            return cast(T, call.load(data, length, [root])[0])


def _one_for_each(call: _Call, values: Any) -> list[Any]:
    remedy = f"give one object for each of the {call.size} ranks"
    try:
        # One more than is right is enough to refuse an endless iterator.
        found = list(itertools.islice(values, call.size + 1))
    except Exception as error:
        call.refuse(f"cannot list its objects: {describe(error)}; {remedy}", error)
        return []
    if len(found) != call.size:
        call.refuse(f"has too {'few' if len(found) < call.size else 'many'} objects; {remedy}")
    return found
