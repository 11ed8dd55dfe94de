"""Communicators: making them, reshaping them and ending them."""

from collections.abc import Iterable
from os import PathLike
from typing import Any, NamedTuple, Self, TypedDict, Unpack, cast

from ._calls import Buffer, Calls, Message, Op
from ._errors import Error
from ._messages import Received, Tag
from ._native import Builder, Kind, NativeComm
from ._objects import ObjectCollectives, dumped
from ._scalars import all_reduce_scalar
from ._starter import Starter


class Settings(TypedDict, total=False):
    """Each replaces its `IGNIS_*` variable. Times are in seconds, and `math.inf` is no limit."""

    transport: str
    interface: str
    ports: int | str
    advertise: str
    encrypt: bool
    timeout: float
    peer_timeout: float
    token: str
    reproducible: bool
    log: str
    algorithm: str
    rdma_provider: str
    rdma_address: str
    rdma_addresses: list[str]
    rdma_traffic_class: int
    nd_provider: str | PathLike[str]
    cuda_path: str
    cuda_wait: str
    cuda_on_failure: str


def unique_id(**settings: Unpack[Settings]) -> str:
    """Starts to listen for the ranks of one communicator. This process must live until they have joined.

    The id holds the job's secret.
    """
    return Builder(**settings).unique_id()


class _Base(Calls[None]):
    _waits = True

    def __init__(self, comm: NativeComm) -> None:
        if not isinstance(comm, NativeComm):
            raise TypeError("make a communicator with from_env(), join() or local()")
        self._comm = comm

    @property
    def rank(self) -> int:
        return self._comm.rank

    @property
    def size(self) -> int:
        return self._comm.size

    @property
    def timeout(self) -> float:
        """How many seconds a call may go without progress. With `math.inf`, only a lost rank ends a wait."""
        return self._comm.timeout

    @timeout.setter
    def timeout(self, seconds: float) -> None:
        self._comm.timeout = seconds

    @property
    def error(self) -> Error | None:
        """What failed this communicator, if anything has. It is found without any call being made."""
        return self._comm.error()

    def abort(self) -> None:
        """Fails the communicator on every rank, with no help from them. Any thread may call it."""
        self._comm.abort()

    def close(self) -> None:
        """Waits for calls in flight, and raises any failure that neither a call nor `error` has given yet.

        It can be repeated.
        """
        self._comm.close(True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object = None, *_: object) -> None:
        """Closes it. If the block raised anything but `sys.exit(0)`, it aborts and waits for nothing."""
        self._comm.close(kind is None or (isinstance(error, SystemExit) and error.code in (None, 0)))

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: rank {self.rank} of {self.size}>"


class Communicator(_Base, ObjectCollectives):
    """One rank's end of a group of ranks. `start` has the non-blocking form of each call.

    A call releases the GIL. Ctrl-C ends it, and fails the communicator on every rank.
    """

    def __init__(self, comm: NativeComm) -> None:
        super().__init__(comm)
        self.start = Starter(comm)
        # Python finds an instance's attributes sooner than its class's, which shows in a small call's time.
        self._waits, self._stream = True, 0

    @classmethod
    def from_env(cls, **settings: Unpack[Settings]) -> Self:
        """Joins the job that `ignis run`, torchrun, Slurm or mpirun started. With none, there is one rank."""
        return cls(Builder(**settings).join_launched())

    @classmethod
    def join(cls, id: str, rank: int, size: int, **settings: Unpack[Settings]) -> Self:
        """Joins as `rank` of `size` ranks that hold the same `unique_id`."""
        return cls(Builder(**settings).join(id, rank, size))

    @classmethod
    def local(cls, size: int, **settings: Unpack[Settings]) -> list[Self]:
        """Makes `size` ranks, in order, for threads of this process."""
        return [cls(comm) for comm in Builder(**settings).local(size)]

    def link_kind(self, peer: int) -> str | None:
        """What carries data to and from a rank, such as "shm". None for this rank."""
        return self._comm.link_kind(peer)

    def recent_calls(self) -> list[str]:
        """This rank's last calls, oldest first."""
        return self._comm.recent_calls()

    def all_reduce_scalar(self, value: Any, op: Op = "sum", *, timeout: float | None = None) -> Any:
        """Reduces one number from each rank, and returns the same Python number on all.

        It takes a bool, an int, a float, a complex, or a NumPy scalar, array or tensor of one element.
        Types mix as in Python's arithmetic, and integers are exact.
        """
        return all_reduce_scalar(self, value, op, timeout)

    def send(self, buffer: Buffer, to: int, tag: int = 0, *, timeout: float | None = None) -> None:
        """Returns when the buffer may be reused, which may be only once the peer has received it."""
        self._comm.message((True, buffer, to, tag), Kind.EXACT, timeout, False).wait()

    def receive(
        self, buffer: Buffer, source: int | None = None, tag: Tag = 0, *, timeout: float | None = None
    ) -> int:
        """Receives exactly the buffer's length and type, from `source` or any rank. Returns which."""
        return cast(int, self._receive(Kind.EXACT, buffer, source, tag, timeout))

    def _receive(
        self, kind: Kind, buffer: Buffer, source: int | None, tag: Tag, timeout: float | None
    ) -> Any:
        return self._comm.message((False, buffer, source, tag), kind, timeout, False).wait()

    def receive_up_to(
        self, buffer: Buffer, source: int | None = None, tag: Tag = 0, *, timeout: float | None = None
    ) -> Received:
        """Receives a message of the buffer's type and at most its length, and leaves the rest of the buffer.

        Any other message raises `MismatchError` on this rank alone, and stays for another receive.
        """
        return cast(Received, self._receive(Kind.UP_TO, buffer, source, tag, timeout))

    def probe(self, source: int | None = None, tag: Tag = 0, *, timeout: float | None = None) -> Received:
        """Waits for the message that a receive with these arguments would take, and describes it."""
        return cast(Received, self._receive(Kind.PROBE, None, source, tag, timeout))

    def try_probe(self, source: int | None = None, tag: Tag = 0) -> Received | None:
        """As `probe`, but returns None at once if no such message has come."""
        return self._comm.try_probe(source, tag)

    def send_object(self, value: object, to: int, tag: int = 0, *, timeout: float | None = None) -> None:
        """Sends a pickle for `receive_object`. If it raises `ObjectError`, nothing has been sent."""
        self._comm.message((True, dumped(self._comm, value), to, tag), Kind.OBJECT, timeout, False).wait()

    def receive_object(self, source: int | None = None, tag: Tag = 0, *, timeout: float | None = None) -> Any:
        """Returns what a rank gave to `send_object`. Unpickling can run any code, so trust the sender."""
        return self._receive(Kind.OBJECT, None, source, tag, timeout)

    def group(
        self,
        sends: Iterable[Message] = (),
        receives: Iterable[Message] = (),
        *,
        timeout: float | None = None,
    ) -> None:
        """Runs sends and receives together, so that their order cannot deadlock."""
        self._messages(sends, receives, timeout).wait()

    def split(self, color: int | None, key: int = 0) -> "Communicator | None":
        """Makes a communicator of the ranks that give the same color, in order of `key`. All call it."""
        comm = self._comm.split(color, key)
        return comm and Communicator(comm)

    def shrink(self, exclude: Iterable[int] = (), *, allow_minority: bool = False) -> "Shrunk":
        """Makes a communicator of the ranks that are neither lost nor excluded. Every one of them calls it.

        Without `exclude` it fails this communicator, if nothing else has.
        """
        comm, new_ranks, completed_calls = self._comm.shrink(exclude, allow_minority)
        return Shrunk(Communicator(comm), new_ranks, completed_calls)

    def grow(self, id: str | None, size: int) -> "Communicator":
        """Makes a communicator of `size` ranks: these, and newcomers that `join` with the same id.

        Every rank calls it, and at least one gives the id.
        """
        return Communicator(self._comm.grow(id, size))

    def for_device(self, device: int = 0, stream: int = 0) -> "DeviceCommunicator":
        """Makes a communicator of the same ranks for buffers on a GPU. Every rank calls it."""
        return DeviceCommunicator(self._comm.for_device(device), stream)


class Shrunk(NamedTuple):
    """What the survivors agreed on."""

    communicator: Communicator
    #: For each old rank, its new rank, or None if it is gone.
    new_ranks: list[int | None]
    #: How many of the old communicator's collectives every survivor completed.
    completed_calls: int


class DeviceCommunicator(_Base):
    """A communicator for buffers on one GPU. A call returns once it is queued on `stream`.

    It may fail later, so call `synchronize` or look at `error` before trusting its output.
    """

    def __init__(self, comm: NativeComm, stream: int) -> None:
        super().__init__(comm)
        #: A live `CUstream`, such as `torch.cuda.current_stream().cuda_stream`. 0 is the default stream.
        self.stream = stream

    @property
    def _stream(self) -> int:  # type: ignore[override]
        return self.stream

    @property
    def waiting(self) -> str:
        """What waits for late ranks in its collectives: "kernel", "stream" or "host", fastest first."""
        return self._comm.waiting()[0]

    @property
    def waiting_reason(self) -> str | None:
        """Why a faster way of waiting was passed over, if one was."""
        return self._comm.waiting()[1]

    def group(
        self,
        sends: Iterable[Message] = (),
        receives: Iterable[Message] = (),
        *,
        timeout: float | None = None,
    ) -> None:
        """Queues sends and receives that advance together. A pair's are matched in order, without tags."""
        self._messages(sends, receives, timeout)

    def synchronize(self) -> None:
        """Waits until every call so far has run, and raises if one failed."""
        self._comm.synchronize()
