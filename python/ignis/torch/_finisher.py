"""The thread that completes futures."""

import atexit
import os
import threading
from typing import TYPE_CHECKING

from .._native import Completions

if TYPE_CHECKING:
    from ._work import Work


class Finisher:
    """A thread that takes the GIL only for a Work that has a future, copies to make or a profiler event."""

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

    def watch(self, work: "Work") -> None:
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
            works = [work for work in self._watched.values() if work._copies]
        for work in works:
            work.is_completed()

    def _run(self) -> None:
        while token := self._completions.take():
            self._attend(token)

    def _attend(self, token: int) -> None:
        work = self._watched.get(token)
        if work and not work._has_ended():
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
