"""What a call returns, and the thread that completes futures."""

import atexit
import os
import threading
import time
from collections import deque
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from .._native import Completions, Core, Pending
from ._tensors import Copies, copy_back

# Older releases drop the Python half of a Work that only C++ holds.
_MUST_KEEP = torch.__version__ < "2.8"
_unclaimed: dict["Work", None] = {}
_claimed: deque["Work"] = deque(maxlen=8)
_MOST_UNCLAIMED = 4096


class Work(dist.Work):
    """Host calls that may be in flight, and the copies that follow them."""

    _source = -1
    _future: Future[Any] | None = None
    _promise: Future[Any] | None = None

    def __init__(
        self, outputs: list[Tensor], pending: Sequence[Pending], copies: Copies, is_collective: bool = True
    ) -> None:
        super().__init__()
        self._outputs, self._pending, self._copies = outputs, pending, copies
        self._is_collective = is_collective
        self._lock = threading.Lock()
        if _MUST_KEEP:
            _unclaimed[self] = None
            if len(_unclaimed) > _MOST_UNCLAIMED:
                _unclaimed.pop(next(iter(_unclaimed)), None)
        if pending and copies:
            # Programs drop a Work, and count on a later barrier.
            finisher.watch(self)

    def _claim(self) -> None:
        if _MUST_KEEP and _unclaimed.pop(self, True) is None:
            _claimed.append(self)

    def _finish(self, seconds: float | None = None) -> None:
        begun = time.monotonic() if seconds else 0.0
        for pending in self._pending:
            self._source = pending.wait(seconds and max(seconds - (time.monotonic() - begun), 0))
        if self._copies:
            with self._lock:
                copy_back(self._copies)
                self._copies = []

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._claim()
        self._finish(timeout.total_seconds() if timeout and timeout.days >= 0 else None)
        return True

    def synchronize(self) -> None:
        self.wait()

    def _has_ended(self) -> bool:
        return all(pending.is_done() for pending in self._pending)

    def is_completed(self) -> bool:
        if ended := self._has_ended():
            # This makes the copies.
            self.exception()
        return ended

    def exception(self) -> Exception | None:
        try:
            if self._has_ended():
                self._finish()
        except Exception as error:
            return error
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def _source_rank(self) -> int:
        self.wait()
        return self._source

    source_rank = _source_rank

    def _new_future(self) -> Future[Any]:
        return Future()

    def get_future(self) -> Future[Any]:
        self._claim()
        with self._lock:
            if self._future is not None:
                return self._future
            self._promise = self._new_future()
            # C++ takes an exception set on a future for its result. One raised in a callback is safe.
            self._future = self._promise.then(lambda promise: promise.value())
        # A callback that waits for a collective of its own would otherwise wait for its own thread.
        if self._has_ended() or (self._is_collective and finisher.is_this_thread()):
            self._fulfil()
        else:
            finisher.watch(self)
        return self._future

    def _fulfil(self) -> None:
        failure = None
        try:
            self._finish()
        except Exception as error:
            failure = error
        with self._lock:
            promise, self._promise = self._promise, None
        if promise and failure:
            promise.set_exception(failure)
        elif promise:
            promise.set_result(self._outputs)


class StreamWork(Work):
    """Calls that have been queued on the current CUDA stream, which is all that PyTorch waits for."""

    def __init__(self, outputs: list[Tensor], core: Core, copies: Copies, device: torch.device) -> None:
        copy_back(copies)
        super().__init__(outputs, (), [])
        self._core, self._device = core, device
        self._end = torch.cuda.current_stream(device).record_event()

    def _finish(self, seconds: float | None = None) -> None:
        if error := self._core.error():
            raise error
        torch.cuda.current_stream(self._device).wait_event(self._end)

    def is_completed(self) -> bool:
        return bool(self._end.query())

    def _new_future(self) -> Future[Any]:
        return Future(devices=[self._device])


class Finisher:
    """A thread that takes the GIL only for a Work that has a future or copies to make."""

    def __init__(self) -> None:
        self._start_afresh()
        # A daemon thread that is inside PyTorch when the interpreter exits aborts the process.
        atexit.register(self._stop)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._start_afresh)

    def _start_afresh(self) -> None:
        self._completions = Completions()
        self._watched: dict[int, Work] = {}
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()

    def is_this_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def watch(self, work: Work) -> None:
        with self._lock:
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="ignis-futures", daemon=True)
                self._thread.start()
            self._watched[id(work)] = work
        # A Pending wakes only its latest watcher, so all of a Work's use one token.
        if waited := next((pending for pending in work._pending if not pending.is_done()), None):
            self._completions.watch(waited, id(work))
        else:
            self._completions.put(id(work))

    def make_due_copies(self) -> None:
        with self._lock:
            works = list(self._watched.values())
        for work in works:
            work.is_completed()

    def _run(self) -> None:
        while token := self._completions.take():
            self._attend(token)

    def _attend(self, token: int) -> None:
        work = self._watched.get(token)
        if work and not work.is_completed():
            self.watch(work)
        elif work:
            with self._lock:
                del self._watched[token]
            work._fulfil()

    def _stop(self) -> None:
        if self._thread is not None:
            self._completions.put(0)
            self._thread.join()


finisher = Finisher()
