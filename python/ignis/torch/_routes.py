"""Routes, on which one rank's messages to another go from GPU to GPU.

Neither rank knows whether the other's tensor is on a GPU, and a call on a stream cannot be taken back. So
each holds its message until the two have agreed, and nothing is queued before both have been posted:

    sender:    OFFER (size, type) for a CUDA tensor, or POSTED (count) for messages that it gave to the host
    receiver:  ACCEPT if the matching receive is of a CUDA tensor of that shape, and otherwise DECLINE

Each direction of a pair has its own route, with its own communicators and stream, so no message waits behind
one of another flow and a cycle cannot deadlock. A thread *links* the route by making those communicators,
which happens only if the peer makes its end too. Until then messages are held for a moment, and then go
through the host. They also do once a route has ended.
"""

import contextlib
import math
import threading
import time
from array import array
from collections import deque

import torch

from .._errors import Error
from .._native import Cancellation, Completions, NativeComm, Pending
from ._gpu import Gpu
from ._held import HeldMessage, in_group
from ._stream_work import QueuedCall
from ._threads import start_thread
from ._work import Work

#: For how long after a route's first message the peer's end is waited for.
PATIENCE_SECONDS = 1.0
#: As on the host, a send of up to this many bytes ends before its receive is posted, while there is room.
_EAGER_BYTES, _BUFFER_BYTES, _BUFFERED_OVERHEAD = 32 << 10, 4 << 20, 512

#: FLUSH has the receiver answer every offer now, and FLUSHED says that what it accepted has arrived.
_POSTED, _OFFER, _FLUSH, _ACCEPT, _DECLINE, _FLUSHED = range(6)
_Notice = tuple[int, int, int]


class Route:
    """One rank's end. `on_host` of its flow's messages have been posted to the host communicator already."""

    _sends: bool

    def __init__(
        self, host: NativeComm, peer: int, device: torch.device, recovers: bool, on_host: int
    ) -> None:
        self._host, self._members = host, [host.rank, peer] if self._sends else [peer, host.rank]
        #: How many more messages this rank has posted to the host than the two have accounted for.
        self._on_host = on_host
        self._held: deque[HeldMessage] = deque()
        #: It guards the fields, and is notified when a flush or the route ends.
        self._changed = threading.Condition()
        self._wake, self._stopped = Completions(), Cancellation()
        self._patient_until = time.monotonic() + PATIENCE_SECONDS
        self._control: NativeComm | None = None
        self._gpu: Gpu | None = None
        self._is_linked = self._has_ended = False
        self._last_call: QueuedCall | None = None
        self._thread = start_thread("ignis-route", lambda: self._run(device, recovers), daemon=True)

    def post(self, message: HeldMessage) -> Work:
        tensor = message._tensors[0]
        message.wake_route = lambda: self._wake.put(0)
        with self._changed:
            self._held.append(message)
            self._advance()
            if self._held:
                self._keep(message)
        return message.work(tensor)

    def _keep(self, message: HeldMessage) -> None:
        """Hears that a new message is still held."""

    def _advance(self) -> None:
        """Places the held messages whose way is known."""
        raise NotImplementedError

    def _hear(self, notice: _Notice) -> None:
        """The route's thread calls this without the lock."""
        raise NotImplementedError

    def _time_out(self, message: HeldMessage) -> None:
        raise NotImplementedError

    def _has_linked(self) -> None:
        """Hears that the communicators are there."""

    def withdraw(self) -> None:
        with self._changed:
            self._on_host -= 1
            self._advance()

    def _is_patient(self) -> bool:
        return not self._has_ended and time.monotonic() < self._patient_until

    def _place_on_host(self) -> bool:
        return self._held.popleft().place_on_host(None if self._sends else self.withdraw)

    def _place_on_gpu(self) -> bool:
        assert self._gpu, "the route is linked"
        queued = self._held.popleft().place_on_gpu(self._gpu)
        self._last_call = queued or self._last_call
        return queued is not None

    def _tell(self, kind: int, first: int = 0, second: int = 0) -> None:
        assert self._control, "the route is linked"
        # If this fails, so does the route's receive, which ends it.
        with contextlib.suppress(Error):
            self._control.post((True, array("q", [kind, first, second]), int(self._sends), 0))

    def _link(self, device: torch.device, recovers: bool) -> None:
        """It has a thread to itself, since the peer may never come and the driver may wait for the GPU."""
        try:
            self._control = self._host.subgroup_unless(self._members, "GPU messages", self._stopped)
            if not self._stopped.is_set():
                gpu = Gpu(self._control, device, recovers)
                gpu.comm.timeout = self._host.timeout
                self._gpu = gpu
        except Error:
            # The host communicator takes the messages, and reports a lost peer itself.
            self._stopped.set()
        if self._stopped.is_set() and self._control:
            self._control.close(False)
        self._wake.put(0)

    def _run(self, device: torch.device, recovers: bool) -> None:
        try:
            with contextlib.suppress(Error):
                start_thread("ignis-link", lambda: self._link(device, recovers), daemon=True)
                self._serve()
        finally:
            self._stopped.set()
            with self._changed:
                self._is_linked, self._has_ended = False, True
                self._advance()
                self._changed.notify_all()
            if self._control:
                self._control.close(False)

    def _serve(self) -> None:
        words = array("q", [0] * 3)
        awaited: Pending | None = None
        while not self._stopped.is_set():
            if awaited and awaited.is_done():
                awaited.wait()
                self._hear((words[0], words[1], words[2]))
            elif awaited or not self._gpu:
                self._wake.take(self._attend_to_deadlines())
                continue
            else:
                with self._changed:
                    self._has_linked()
            assert self._control, "it is made before the communicator on the GPU"
            awaited = self._control.post((False, words, int(self._sends), 0))
            awaited._notify(self._wake, 0)

    def _attend_to_deadlines(self) -> float:
        """Returns the seconds until the next."""
        with self._changed:
            now = time.monotonic()
            patience = self._patient_until if now < self._patient_until else math.inf
            self._advance()
            for message in [it for it in self._held if it.deadline <= now]:
                self._time_out(message)
            self._advance()
            return max(min([patience, *(it.deadline for it in self._held)]) - time.monotonic(), 0)

    def set_timeout(self, seconds: float) -> None:
        if self._gpu:
            self._gpu.comm.timeout = seconds

    def error(self) -> Error | None:
        error = self._gpu.comm.error() if self._gpu else None
        return error and in_group(error, self._members)

    def begin_flush(self) -> None:
        with self._changed:
            self._patient_until = 0
            self._advance()

    def await_flush(self, limit: float) -> None:
        """Only a sender has anything to wait for."""

    def _await_last_call(self, limit: float | None) -> None:
        # A failure is its own Work's to report.
        with contextlib.suppress(Error):
            if self._last_call:
                self._last_call.wait(limit)

    def stop(self) -> None:
        """Gives the held messages to the host communicator, on the route's thread."""
        self._stopped.set()
        self._wake.put(0)

    def abort(self) -> None:
        if self._gpu:
            self._gpu.comm.abort()
        self.stop()

    def close(self, limit: float) -> None:
        # Stopping aborts the notices, and the peer must first have heard of every message that is queued.
        with self._changed:
            self._is_linked, self._has_ended = False, True
            self._advance()
        self._await_last_call(limit)
        self.stop()
        if self._gpu:
            self._gpu.comm.leave()
        self._thread.join()


class Outgoing(Route):
    _sends = True
    #: How many of the held messages the receiver knows of, or need not know of yet.
    _announced = 0
    #: How many FLUSHes are unanswered, and whether anything has been sent since the last.
    _flushes, _is_flushed = 0, True

    def __init__(
        self, host: NativeComm, peer: int, device: torch.device, recovers: bool, on_host: int
    ) -> None:
        #: The sends that have ended for their callers, but perhaps not for the library.
        self._buffered: deque[HeldMessage] = deque()
        self._room = _BUFFER_BYTES
        super().__init__(host, peer, device, recovers, on_host)

    def _has_linked(self) -> None:
        if not self._has_ended:
            self._is_linked, self._is_flushed = True, False
            self._tell(_POSTED, self._on_host)
            self._advance()

    def _keep(self, message: HeldMessage) -> None:
        while self._buffered and self._buffered[0].is_done():
            self._room += self._buffered.popleft().size + _BUFFERED_OVERHEAD
        if message.size <= min(_EAGER_BYTES, self._room):
            message.buffer()
            self._buffered.append(message)
            self._room -= message.size + _BUFFERED_OVERHEAD

    def _advance(self) -> None:
        if not self._is_linked:
            while self._held and not (self._held[0].device and self._is_patient()):
                self._on_host += self._place_on_host()
            return
        for index in range(self._announced, len(self._held)):
            message, self._is_flushed = self._held[index], False
            self._tell(*((_OFFER, *message.shape) if message.device else (_POSTED, 1)))
        while self._held and not self._held[0].device:
            self._post_as_announced()
        self._announced = len(self._held)

    def _post_as_announced(self) -> None:
        if not self._place_on_host():
            # The receiver would take the next message for this one.
            self._host.abort()

    def _hear(self, notice: _Notice) -> None:
        with self._changed:
            if not self._is_linked:
                return
            if notice[0] == _FLUSHED:
                self._flushes -= 1
                self._changed.notify_all()
                return
            if notice[0] == _DECLINE:
                self._post_as_announced()
            elif not self._place_on_gpu():
                self.abort()
                self._host.abort()
            self._announced -= 1
            self._advance()

    def _time_out(self, message: HeldMessage) -> None:
        """An offer cannot be taken back, so the group fails, as it does when a send times out on the host."""
        self._held.remove(message)
        self._is_linked, self._has_ended = False, True
        self._host.abort()
        self.abort()
        message.time_out()

    def begin_flush(self) -> None:
        with self._changed:
            super().begin_flush()
            if self._is_linked and not self._is_flushed:
                self._flushes, self._is_flushed = self._flushes + 1, True
                self._tell(_FLUSH)

    def await_flush(self, limit: float) -> None:
        with self._changed:
            limit = min(limit, threading.TIMEOUT_MAX)
            self._changed.wait_for(lambda: not (self._is_linked and self._flushes), limit)

    def close(self, limit: float) -> None:
        super().close(limit)
        # Even an eager send on the host is lost if its rank leaves before it has ended.
        with contextlib.suppress(Error):
            for message in self._buffered:
                message.wait(limit)


class Incoming(Route):
    _sends = False
    _declines = False

    def __init__(
        self, host: NativeComm, peer: int, device: torch.device, recovers: bool, on_host: int
    ) -> None:
        #: What the sender has announced and no receive has met yet.
        self._notices: deque[_Notice] = deque()
        super().__init__(host, peer, device, recovers, on_host)

    def decline(self) -> None:
        """Declines every offer from now on."""
        with self._changed:
            self._declines = True
            self._advance()

    def _is_for_host(self, message: HeldMessage) -> bool:
        if not message.device or self._declines or self._on_host < 0:
            return True
        return not (self._is_linked or self._is_patient())

    def _advance(self, answers_all: bool = False) -> None:
        while True:
            kind, first, second = self._notices[0] if self._notices and self._is_linked else (None, 0, 0)
            if kind == _POSTED:
                self._on_host -= first
            elif self._held and self._is_for_host(self._held[0]):
                self._on_host += self._place_on_host()
                continue
            elif kind is None:
                return
            elif self._held and self._on_host == 0:
                if self._held[0].shape != (first, second):
                    # The host communicator takes a shorter message if it may, or words the mismatch.
                    self._on_host += self._place_on_host()
                    continue
                if not self._place_on_gpu():
                    continue
                self._tell(_ACCEPT)
            elif self._on_host > 0 or self._declines or answers_all:
                self._on_host -= 1
                self._tell(_DECLINE)
            else:
                return
            self._notices.popleft()

    def _hear(self, notice: _Notice) -> None:
        with self._changed:
            self._is_linked = not self._has_ended
            if notice[0] != _FLUSH:
                self._notices.append(notice)
            self._advance(answers_all=notice[0] == _FLUSH)
            if notice[0] != _FLUSH or not self._is_linked:
                return
        self._await_last_call(None)
        self._tell(_FLUSHED)

    def _time_out(self, message: HeldMessage) -> None:
        self._held.remove(message)
        message.time_out()
