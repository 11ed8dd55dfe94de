"""One send or receive, and the two ways in which it can go."""

import math
import threading
import time
import zlib
from collections.abc import Callable

import torch
from torch import Tensor
from torch.cuda import Stream

from .._errors import Error, TimedOutError
from .._native import Completions, Kind, NativeComm
from ._gpu import Gpu, StreamCalls, on_stream
from ._stream_work import HostCall, Part, QueuedCall, StreamWork
from ._tensors import Copies, raw, readable, writable
from ._work import Work


def _as_reals(buffer: Tensor) -> Tensor:
    """`dist.send` and `dist.recv` pass pairs of floats, and must meet the group's own methods."""
    return torch.view_as_real(buffer.detach()) if buffer.is_complex() else buffer


def post_on_host(
    host: NativeComm, sends: bool, tensor: Tensor, peer: int | None, tag: int, kind: Kind
) -> Work:
    """A CUDA tensor goes through host memory, once the current stream has finished with it."""
    copies: Copies = []
    if sends:
        buffer = readable(tensor).detach()
        buffer = buffer.cpu() if buffer.is_cuda else buffer
    elif tensor.is_cuda:
        buffer = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        # The copy back may run on another stream, and must not pass earlier work on the tensor.
        torch.cuda.current_stream(tensor.device).synchronize()
        if kind is Kind.UP_TO_BYTES:
            # A shorter message leaves the rest of the tensor as it was.
            buffer.copy_(tensor.detach())
        copies.append((tensor, buffer))
    else:
        buffer = writable(tensor, copies)
    # Programs post a receive long before its send, since Gloo's timeout runs only during `wait`.
    pending = host.post((sends, raw(_as_reals(buffer)), peer, tag % 2**32), kind)
    return Work([tensor], [pending], copies, is_collective=False)


def in_group(error: Error, members: list[int]) -> Error:
    """Numbers an error's ranks as the group does, rather than as a pair of its `members` do."""
    error.ranks = tuple(members[rank] for rank in error.ranks)
    return error


class HeldMessage:
    """A message of tag 0, which a route holds until it knows which way that goes, and then *places*."""

    def __init__(self, host: NativeComm, sends: bool, tensor: Tensor, peer: int, kind: Kind) -> None:
        host.check()
        self._host, self._sends, self._peer, self._kind = host, sends, peer, kind
        self._members = [host.rank, peer] if sends else [peer, host.rank]
        self._copies: Copies = []
        buffer = _as_reals(readable(tensor) if sends else writable(tensor, self._copies))
        raw(buffer)
        #: The caller's tensor and the one that the library gets. Neither is kept once the message is placed.
        self._tensors = [tensor, buffer]
        self.device = buffer.device if buffer.is_cuda else None
        self.size = buffer.nbytes
        #: It is equal for a send and a receive that match.
        self.shape = (self.size, zlib.crc32(str(buffer.dtype).encode()))
        #: Whether the send has ended for its caller, because it has a copy of the tensor.
        self.is_buffered = False
        self._mark_ready()
        #: The route sets this, to hear that `deadline` has changed.
        self.wake_route: Callable[[], None] = lambda: None
        self.deadline = math.inf
        self._lock, self._placed = threading.Lock(), threading.Event()
        self._watchers: list[tuple[Completions, int]] = []
        self._part: Part | None = None
        self._failure: Exception | None = None

    def _mark_ready(self) -> None:
        self._ready = torch.cuda.current_stream(self.device).record_event() if self.device else None

    def buffer(self) -> None:
        self._tensors = [self._tensors[1].detach().clone()] * 2
        self.is_buffered = True
        self._mark_ready()

    def work(self, tensor: Tensor) -> Work:
        if self.is_buffered:
            return Work([tensor], (), [])
        return StreamWork([tensor], [self], [self.device] if self.device else [], is_collective=False)

    def place_on_host(self, when_withdrawn: Callable[[], None] | None = None) -> bool:
        """Returns whether the host communicator has taken it."""
        tensor = self._tensors[self._sends]
        try:
            if self._ready is None:
                work = post_on_host(self._host, self._sends, tensor, self._peer, 0, self._kind)
            else:
                stream = torch.cuda.Stream(self.device)
                stream.wait_event(self._ready)
                with on_stream(stream):
                    work = post_on_host(self._host, self._sends, tensor, self._peer, 0, self._kind)
        except Exception as failure:
            self.fail(failure)
            return False
        work.when_withdrawn = when_withdrawn
        self._place(HostCall(work), None)
        return True

    def place_on_gpu(self, gpu: Gpu) -> QueuedCall | None:
        """`gpu` is a communicator of the sender and the receiver, in that order. None means a failure."""
        assert self.device, "only a CUDA tensor is offered, or accepts an offer"

        def queue(source: Tensor | None, target: Tensor | None, stream: int) -> None:
            buffer = source if self._sends else target
            gpu.comm.queue_message((self._sends, raw(buffer), int(self._sends), 0), stream)

        buffer = self._tensors[1]
        source, target = (buffer, None) if self._sends else (None, buffer)
        try:
            calls = StreamCalls(gpu, self.device, is_blocking=False)
            calls.add(queue, source, target, self._ready)
            calls.copy_back(self._copies)
            queued = QueuedCall(calls)
        except Exception as failure:
            self.fail(in_group(failure, self._members) if isinstance(failure, Error) else failure)
            return None
        self._place(queued, None)
        return queued

    def fail(self, failure: Exception) -> None:
        self._place(None, failure)

    def time_out(self) -> None:
        late = "receive this rank's message" if self._sends else "send its message"
        what = f"rank {self._peer} did not {late}"
        self.fail(TimedOutError(f"timed out after {self._host.timeout:g}s: {what}", [self._peer]))

    def _place(self, part: Part | None, failure: Exception | None) -> None:
        with self._lock:
            self._part, self._failure, self._tensors, self._copies = part, failure, [], []
            self._placed.set()
            watchers, self._watchers = self._watchers, []
        if self.deadline < math.inf:
            self._start_timeout()
        for watcher in watchers:
            self._notify(*watcher)

    def is_done(self) -> bool:
        return self._placed.is_set() and (self._part is None or self._part.is_done())

    def _start_timeout(self) -> None:
        with self._lock:
            if not self._placed.is_set():
                self.deadline = min(self.deadline, time.monotonic() + self._host.timeout)
                self.wake_route()
        if self._part:
            self._part._start_timeout()

    def _notify(self, completions: Completions, token: int) -> None:
        with self._lock:
            if not self._placed.is_set():
                self._watchers.append((completions, token))
                return
        if self._part:
            self._part._notify(completions, token)
        else:
            completions.put(token)

    def _once_placed(self, limit: float | None, wait: Callable[[Part, float | None], int]) -> int:
        begun = time.monotonic()
        if limit is None:
            self._start_timeout()
        if not self._placed.wait(limit and min(limit, threading.TIMEOUT_MAX)):
            raise TimedOutError(f"the call has not ended after {limit:g}s, and runs on")
        if self._part is None:
            assert self._failure, "a message is placed as a call or as a failure"
            raise self._failure
        try:
            wait(self._part, limit and max(limit - (time.monotonic() - begun), 0))
        except Error as error:
            if isinstance(self._part, QueuedCall):
                in_group(error, self._members)
            raise
        return self._members[0]

    def wait(self, timeout: float | None = None) -> int:
        return self._once_placed(timeout, lambda part, left: part.wait(left))

    def join(self, limit: float | None) -> int:
        return self._once_placed(limit, lambda part, left: part.join(left))

    def can_join_at_once(self) -> bool:
        return self._placed.is_set() and (self._part is None or self._part.can_join_at_once())

    def latest_stream(self) -> Stream | None:
        return self._part.latest_stream() if self._part else None
