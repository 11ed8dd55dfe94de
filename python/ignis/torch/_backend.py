"""The backend. PyTorch puts it in a process group of its own, and calls it through the dispatcher."""

from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from .._errors import RankLostError, TimedOutError
from .._native import NativeComm, rename
from ._bootstrap import join, subgroup
from ._communicators import Communicators
from ._features import uncompiled
from ._operations import Operations


def new_options(name: str, timeout: timedelta, group_name: Any = "", ranks: Sequence[int] = ()) -> Any:
    """`ranks` are the members' global ranks. The default group lists none."""
    options = c10d.Backend.Options(name, timeout)
    options.group_name, options.global_ranks_in_group = group_name, list(ranks)
    return options


class BackendIgnis(Operations, c10d.Backend):
    # Some releases recurse without end unless a subclass defines every one of these.
    supports_splitting = supports_shrinking = True
    supports_coalescing = supports_reconfigure = supports_window = supports_abort_hooks = False
    supports_time_estimate = _supports_time_estimate = False
    #: Whether a shrink could not replace the group's lost store, and so left that to the next one.
    has_lost_store = False
    # C++ searches the classes in turn for this name on every call, so the commonest call is in the first.
    allreduce = Operations.allreduce

    def __init__(
        self, comm: NativeComm | None, rank: int, size: int, options: Any, recovers: bool = False
    ) -> None:
        c10d.Backend.__init__(self, rank, size)
        self._comms, self._rank, self._size = Communicators(comm, recovers), rank, size
        self._backend_name, self._options = options.backend, options
        #: Once the survivors have agreed: their communicator, and each old rank's number in it.
        self._survivors: tuple[NativeComm, list[int | None]] | None = None

    def install(self, group: dist.ProcessGroup, devices: Iterable[torch.device]) -> dist.ProcessGroup:
        """Makes this the backend of `group`, which it returns."""
        for device in devices:
            group._register_backend(device, dist.ProcessGroup.BackendType.CUSTOM, self)
        group._set_default_backend(dist.ProcessGroup.BackendType.CUSTOM)
        return group

    @property
    def options(self) -> Any:
        return self._options

    @uncompiled
    def getBackendName(self) -> str:
        return self._backend_name

    def rank(self) -> int:
        return self._rank

    def size(self) -> int:
        return self._size

    def set_timeout(self, timeout: timedelta) -> None:
        super().set_timeout(timeout)
        self._options._timeout = timeout

    def get_error(self) -> "c10d.ErrorType":
        error = self._comms.error()
        if error is None:
            return c10d.ErrorType.SUCCESS
        return c10d.ErrorType.TIMEOUT if isinstance(error, TimedOutError) else c10d.ErrorType.COMM_ERROR

    def _global_ranks(self, ranks: Sequence[int]) -> list[int]:
        known = self._options.global_ranks_in_group
        return [known[rank] for rank in ranks] if known else list(ranks)

    def split(self, store: dist.Store, ranks: list[int], opts: Any) -> "BackendIgnis | None":
        """Only the members need call it."""
        if self._rank not in ranks:
            return None
        rank, size = ranks.index(self._rank), len(ranks)
        options = new_options(self._backend_name, opts._timeout, opts.group_name, self._global_ranks(ranks))
        comm = subgroup(self._comms.host, ranks, opts.group_name, opts._timeout) or join(
            store, rank, size, opts._timeout, name=opts.group_name, global_ranks=options.global_ranks_in_group
        )
        return BackendIgnis(comm, rank, size, options, self._comms.recovers)

    def merge(self, store: dist.Store, opts: Any, rank: int, size: int) -> "BackendIgnis":
        comm = join(store, rank, size, opts._timeout, name=opts.group_name, is_one_job=False)
        options = new_options(self._backend_name, opts._timeout, opts.group_name)
        return BackendIgnis(comm, rank, size, options, self._comms.recovers)

    def agree_on_survivors(self, exclude: Sequence[int], allow_minority: bool = False) -> list[int]:
        """Returns the ranks that are lost or excluded. It can be repeated, to exclude more."""
        comm, numbers = self._survivors or (self._comms.host, list(range(self._size)))
        present = [number for rank in exclude if (number := numbers[rank]) is not None]
        if present or not self._survivors:
            if self._comms.error():
                self._comms.abandon_gpu()
            self._comms.limit_messages(gives_up_sends=False, gives_up_receives=True)
            comm, new_numbers, _ = comm.shrink(present, allow_minority)
            numbers = [None if number is None else new_numbers[number] for number in numbers]
            self._survivors = comm, numbers
        return [rank for rank, number in enumerate(numbers) if number is None]

    def take_survivors(self) -> NativeComm:
        """Ends the old communicators, and returns the one that was agreed on."""
        assert self._survivors, "the survivors have not agreed"
        (comm, _), self._survivors = self._survivors, None
        self._comms.leave()
        return comm

    def shrink(
        self, ranks_to_exclude: list[int], shrink_flags: int = 0, opts_override: Any = None
    ) -> "BackendIgnis":
        if shrink_flags & dist.distributed_c10d.SHRINK_ABORT:
            self._comms.host.abort()
        gone = self.agree_on_survivors(ranks_to_exclude)
        if others := sorted(set(gone) - set(ranks_to_exclude)):
            # PyTorch would number the ranks as if these were still there.
            message = f"ranks {others} are lost too; exclude {gone}, or call ignis.torch.shrink()"
            raise RankLostError(message, others, self._global_ranks(others))
        comm = self.take_survivors()
        is_default = not self._options.global_ranks_in_group
        ranks = [] if is_default else self._global_ranks(sorted(set(range(self._size)) - set(gone)))
        timeout = (opts_override or self._options)._timeout
        comm.timeout = timeout.total_seconds()
        if is_default:
            # PyTorch numbers the survivors anew.
            rename(comm, None, [])
        options = new_options(self._backend_name, timeout, "", ranks)
        shrunk = BackendIgnis(comm, comm.rank, comm.size, options, recovers=True)
        shrunk.has_lost_store = self.has_lost_store
        return shrunk
