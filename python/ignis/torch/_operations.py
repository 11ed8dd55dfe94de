"""All that a backend and a process group have in common: barriers, messages, timeouts and ending."""

import sys
import types
from datetime import timedelta
from typing import Any, cast

import torch

from .._calls import BARRIER
from .._errors import Error, MismatchError
from .._native import Kind
from ._batch import Batch
from ._collectives import Collectives, Tensors
from ._communicators import default_communicator
from ._features import ENDED_WORK, uncompiled
from ._finisher import finisher
from ._stream_work import StreamWork
from ._tensors import only
from ._work import BarrierWork, CoalescedWork, Work


class Operations(Collectives):
    #: This is false if the group can be reconfigured.
    _has_fixed_ranks = True

    @uncompiled
    def _get_sequence_number_for_group(self) -> int:
        return self._calls + self._comms.direct.count

    def _set_sequence_number_for_group(self) -> None:
        """Every rank counts from 0, so there is nothing to agree on."""

    def set_timeout(self, timeout: timedelta) -> None:
        self._comms.set_timeout(timeout.total_seconds())

    def _set_default_timeout(self, timeout: timedelta) -> None:
        self.set_timeout(timeout)

    @uncompiled
    def start_coalescing(self, device: torch.device | None = None) -> None:
        self._coalescing = []

    @uncompiled
    def end_coalescing(self, device: torch.device | None = None) -> Work:
        works, self._coalescing = self._coalescing or [], None
        has_streams = any(isinstance(work, StreamWork) for work in works)
        return StreamWork.coalesced(works) if has_streams else CoalescedWork(works)

    _start_coalescing, _end_coalescing = start_coalescing, end_coalescing

    @uncompiled
    def barrier(self, opts: Any = None, timeout: timedelta | None = None) -> Work:
        span = self._begin("barrier", None)
        if opts is None or isinstance(opts, timedelta):
            opts = types.SimpleNamespace(timeout=opts or timeout)
        batch = Batch(self._comms, opts)
        self._comms.finish_on_gpu(batch.timeout)
        batch.add(BARRIER, None, None)
        if self._may_share_work() and batch.finish():
            finisher.make_due_copies()
            return cast(Work, ENDED_WORK)
        return self._note(BarrierWork([], batch.pending, []), span)

    @uncompiled
    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        """Any call that times out names all the ranks that did not make it. C++ passes options."""
        limit = getattr(timeout, "timeout", timeout)
        # Here 0 means at once, and elsewhere that no timeout is set.
        self.barrier(timedelta(milliseconds=1) if limit == timedelta(0) else limit).wait()

    def _message(self, title: str, tensors: Tensors, peer: int | None, tag: int) -> Work:
        span = self._begin(title, tensors)
        # Gloo compares no types, and takes any message that has at most the tensor's bytes.
        kind = Kind.UP_TO_BYTES if self._backend_name == "gloo" else Kind.EXACT
        return self._note(self._comms.messages.post(title == "send", only(tensors), peer, tag, kind), span)

    @uncompiled
    def send(self, tensors: Tensors, dstRank: int, tag: int = 0) -> Work:
        return self._message("send", tensors, dstRank, tag)

    @uncompiled
    def recv(self, tensors: Tensors, srcRank: int, tag: int = 0) -> Work:
        return self._message("recv", tensors, srcRank, tag)

    @uncompiled
    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        return self._message("recvAnySource", tensors, None, tag)

    def abort(self) -> None:
        for comm in self._comms.all():
            if comm is default_communicator():
                # New groups are still made from it, and the other ranks cannot know that this one aborted.
                comm.revoke()
            else:
                comm.close(False)
        self._comms.abandon_gpu()

    def shutdown(self) -> None:
        """Waits for calls in flight. Programs call this on their way out, so only a mismatch is raised."""
        # From a `finally`, a long wait would hide the exception that left the messages unmatched.
        is_failing = sys.exception() is not None
        # Programs that were written for Gloo count on it to drop their receives.
        is_gloo = self._backend_name == "gloo"
        self._comms.limit_messages(gives_up_sends=is_failing, gives_up_receives=is_failing or is_gloo)
        for comm in self._comms.all():
            try:
                comm.close(True)
            except Error as error:
                if isinstance(error, MismatchError):
                    raise
