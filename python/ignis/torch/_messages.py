"""Chooses the way for a group's sends and receives: through host memory, or from GPU to GPU."""

import atexit
import functools
import multiprocessing.util
import os
import weakref
from collections import defaultdict

import torch
from torch import Tensor

from .._errors import Error, InvalidArgumentError
from .._native import Kind, NativeComm
from ._gpu import refuse_capture
from ._held import HeldMessage, post_on_host
from ._routes import Incoming, Outgoing, Route
from ._work import Work

_with_routes: "weakref.WeakKeyDictionary[Messages, int]" = weakref.WeakKeyDictionary()


class _Flow:
    """The messages of tag 0 to one peer, or from one. They match in order."""

    __slots__ = ("on_host", "route")

    def __init__(self) -> None:
        #: How many were posted before there was a route.
        self.on_host = 0
        self.route: Route | None = None

    def withdraw(self) -> None:
        """A receive has timed out, so the next one takes its message."""
        if self.route:
            self.route.withdraw()
        else:
            self.on_host -= 1


class Messages:
    """A flow gets a route with its first CUDA tensor, if the peer is on this host.

    Other tags stay in host memory, since a GPU matches a pair's messages in order.
    """

    def __init__(self, host: NativeComm, recovers: bool) -> None:
        self._host, self._recovers = host, recovers
        #: The key is whether this rank sends, and the peer.
        self._flows: defaultdict[tuple[bool, int], _Flow] = defaultdict(_Flow)
        self._routes: list[Route] = []
        #: Whether new routes may be made, for receives and for sends.
        self._may_route = [True, True]

    @property
    def has_routes(self) -> bool:
        return bool(self._routes)

    def post(self, sends: bool, tensor: Tensor, peer: int | None, tag: int, kind: Kind) -> Work:
        if not -(2**31) <= tag < 2**32:
            raise InvalidArgumentError(f"the tag is {tag}, which does not fit in 32 bits")
        if is_cuda := tensor.is_cuda:
            refuse_capture(tensor.device, "a send or a receive", "make it outside the graph")
        if peer is None and tag == 0:
            self._end_incoming_routes()
        if peer is None or tag != 0:
            return post_on_host(self._host, sends, tensor, peer, tag, kind)
        flow = self._flows[sends, peer]
        if is_cuda and not flow.route and self._may_route[sends] and self._host.link_kind(peer) == "shm":
            flow.route = self._new_route(sends, peer, tensor.device, flow.on_host)
        if flow.route:
            return flow.route.post(HeldMessage(self._host, sends, tensor, peer, kind))
        work = post_on_host(self._host, sends, tensor, peer, 0, kind)
        flow.on_host += 1
        if not sends:
            work.when_withdrawn = flow.withdraw
        return work

    def _new_route(self, sends: bool, peer: int, device: torch.device, on_host: int) -> Route:
        route = (Outgoing if sends else Incoming)(self._host, peer, device, self._recovers, on_host)
        self._routes.append(route)
        # A group may be dropped without being destroyed.
        weakref.finalize(self, route.stop).atexit = False
        _with_routes[self] = os.getpid()
        _close_before_exit(os.getpid())
        return route

    def _end_incoming_routes(self) -> None:
        """A receive from any rank may take any peer's message, so no flow's order is known from then on."""
        self._may_route[False] = False
        for route in self._routes:
            if isinstance(route, Incoming):
                route.decline()

    def set_timeout(self, seconds: float) -> None:
        for route in self._routes:
            route.set_timeout(seconds)

    def error(self) -> Error | None:
        return next(filter(None, (route.error() for route in self._routes)), None)

    def flush(self, limit: float) -> None:
        """Leaves no send to a route. Each has then arrived, or is the host communicator's."""
        for route in self._routes:
            route.begin_flush()
        for route in self._routes:
            route.await_flush(limit)

    def close(self, limit: float) -> None:
        """Ends the routes, each within `limit`. Their messages have then arrived, or are the host's."""
        self._may_route = [False, False]
        self.flush(limit)
        for route in self._routes:
            route.close(limit)

    def abort(self) -> None:
        self._may_route = [False, False]
        for route in self._routes:
            route.abort()


def _close_all() -> None:
    for messages, process in list(_with_routes.items()):
        if process == os.getpid():
            messages.close(messages._host.timeout)


@functools.cache
def _close_before_exit(_process: int) -> None:
    """A small send may have ended before it has left, and no thread may be inside PyTorch at the exit."""
    atexit.register(_close_all)
    # A rank that multiprocessing has forked runs only these.
    multiprocessing.util.Finalize(None, _close_all, exitpriority=-99)
