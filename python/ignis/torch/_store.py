"""A new store for the survivors, when the rank that served the old one is lost."""

import ipaddress
import json
import socket
import time
from datetime import timedelta

import torch.distributed as dist

from .._communicator import Communicator
from .._errors import Error

_ADDRESS_BYTES = 512
#: A TCPStore's dial cannot be interrupted, so each try is short.
_DIAL_FOR = timedelta(seconds=1)


def store_for(survivors: Communicator, store: dist.Store, is_lost: bool) -> tuple[dist.Store, bool]:
    """Returns `store`, unless it is a TCPStore that any survivor has lost. Then their rank 0 serves another.

    Also returns whether it is still lost, as when another rank dies meanwhile, which fails the next call.
    """
    old = getattr(store, "_underlying_non_prefix_store", store)
    if not isinstance(old, dist.TCPStore):
        return store, False
    try:
        survivors.all_reduce(any_lost := bytearray([is_lost]), "max")
        if is_lost := bool(any_lost[0]):
            new = _serve(old, survivors) if survivors.rank == 0 else _dial(old, survivors)
            # The first rank must not exit before the others have reached it.
            survivors.barrier()
            return new, False
    except Error:
        # The shrink must still end, since it may have ended on other survivors.
        if not survivors.error:
            raise
    return store, is_lost


def _serve(old: dist.TCPStore, survivors: Communicator) -> dist.Store:
    store = dist.TCPStore(_own_host(old), 0, is_master=True, timeout=_timeout(old), wait_for_workers=False)
    survivors.broadcast(bytearray(json.dumps([store.host, store.port]).encode().ljust(_ADDRESS_BYTES)), 0)
    return store


def _dial(old: dist.TCPStore, survivors: Communicator) -> dist.Store:
    survivors.broadcast(address := bytearray(_ADDRESS_BYTES), 0)
    host, port = json.loads(address)
    deadline = time.monotonic() + _timeout(old).total_seconds()
    while True:
        try:
            store = dist.TCPStore(host, port, timeout=_DIAL_FOR)
        except RuntimeError:
            if error := survivors.error:
                raise error from None
            if time.monotonic() > deadline:
                raise
        else:
            store.set_timeout(_timeout(old))
            return store


def _timeout(store: dist.Store) -> timedelta:
    # PyTorch documents this property, but its type stubs leave it out.
    timeout: timedelta = store.timeout  # type: ignore[attr-defined]
    return timeout


class Connected(dist.PrefixStore):
    """Stands for a store while PyTorch clones it. A real clone would dial a rank that may have just died."""

    def __init__(self, store: dist.Store) -> None:
        super().__init__("", store)
        self._store = store

    def clone(self) -> dist.Store:
        return self._store


def _own_host(old: dist.TCPStore) -> str:
    """This host's address on the network over which the ranks reached the old store."""
    try:
        family, kind, _, _, address = socket.getaddrinfo(old.host, old.port, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            # This only chooses a route. Nothing is sent.
            probe.connect(address)
            own = str(probe.getsockname()[0])
    except OSError:
        # A scheduler may have withdrawn the lost host's name.
        return socket.getfqdn()
    return old.host if ipaddress.ip_address(own).is_loopback else own
