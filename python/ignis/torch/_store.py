"""A new store for the survivors, when the rank that served the old one is lost."""

import ipaddress
import json
import socket
from typing import Any

import torch.distributed as dist

from .._communicator import Communicator


def without_rank_0(store: dist.Store, survivors: Communicator) -> dist.Store:
    """A TCPStore usually lives in rank 0, so the survivors move to one that their first rank serves."""
    old = getattr(store, "_underlying_non_prefix_store", store)
    return _new_store(old, survivors) if isinstance(old, dist.TCPStore) else store


def _new_store(old: Any, survivors: Communicator) -> dist.Store:
    address = bytearray(512)
    if survivors.rank != 0:
        survivors.broadcast(address, 0)
        host, port = json.loads(address)
        return dist.TCPStore(host, port, timeout=old.timeout)
    store = dist.TCPStore(_own_host(old), 0, is_master=True, timeout=old.timeout, wait_for_workers=False)
    survivors.broadcast(bytearray(json.dumps([store.host, store.port]).encode().ljust(len(address))), 0)
    return store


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
