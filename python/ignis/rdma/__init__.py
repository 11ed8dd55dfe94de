"""Queue pairs: send, receive, and one-sided read and write. The `soft` provider needs no card."""

import enum
from typing import Any

from .. import _native
from .._errors import Error, InvalidArgumentError
from .._native import (
    Adapter,
    Completion,
    CompletionQueue,
    ConnectionRequest,
    Connector,
    Listener,
    MemoryRegion,
    QueuePair,
    RemoteRegion,
    SharedReceiveQueue,
    Slice,
)
from . import networkdirect

__all__ = [
    "PROVIDERS",
    "Access",
    "Adapter",
    "Completion",
    "CompletionCode",
    "CompletionQueue",
    "ConnectionRequest",
    "Connector",
    "Listener",
    "MemoryRegion",
    "QueuePair",
    "QueuePairType",
    "RemoteRegion",
    "SharedReceiveQueue",
    "Slice",
    "adapters",
    "available",
    "load_error",
    "networkdirect",
]

#: In order of preference.
PROVIDERS = ("verbs", "networkdirect", "soft")


class Access(enum.IntFlag):
    """What peers may do to a region. This process may always read and write it."""

    LOCAL = 0
    REMOTE_READ = 1
    REMOTE_WRITE = 2
    REMOTE_ATOMIC = 4


class QueuePairType(enum.IntEnum):
    """For programs that store or exchange a type. Every queue pair is `RDMA`, which includes the other."""

    SEND_RECEIVE = 0
    RDMA = 1


class CompletionCode(enum.IntEnum):
    """The class of a completion's status. A peer that is lost or refuses gives `TRANSPORT_ERROR`."""

    SUCCESS = 0
    FLUSHED = 1
    LOCAL_ERROR = 2
    TRANSPORT_ERROR = 3
    RECEIVER_NOT_READY = 4


def adapters(provider: str | None = None) -> list[dict[str, Any]]:
    """What `Adapter.query` gives, for each adapter of a provider or of all that are available."""
    providers = filter(available, PROVIDERS) if provider is None else [provider]
    return [adapter for each in providers for adapter in _native.rdma_adapters(each)]


def available(provider: str) -> bool:
    """Whether a provider has an adapter here."""
    return load_error(provider) is None


def load_error(provider: str) -> str | None:
    """Why not."""
    try:
        return None if _native.rdma_adapters(provider) else "it has no adapter"
    except InvalidArgumentError:
        raise
    except Error as error:
        return str(error)
