"""All-reduce and its kin, between processes or threads, over shared memory, TCP and RDMA.

with ignis.Communicator.from_env() as comm:
    comm.all_reduce(gradients, "avg")
"""

from . import cuda, rdma, transfer
from ._arrays import located
from ._communicator import Communicator, DeviceCommunicator, Settings, Shrunk, unique_id
from ._errors import (
    AbortedError,
    AccessDeniedError,
    CancelledError,
    Error,
    InUseError,
    InvalidArgumentError,
    InvalidTicketError,
    MismatchError,
    NoMajorityError,
    ObjectError,
    OutOfBoundsError,
    PeerLostError,
    RankLostError,
    RdmaError,
    ResourceError,
    RevokedError,
    SpawnError,
    TimedOutError,
    UnreachableError,
    UsageError,
)
from ._messages import ANY_TAG, Received
from ._native import VERSION as __version__
from ._native import Pending, PinnedMemory, Registration, SharedMemory, wait_any
from ._objects import MOST_OBJECT_BYTES
from ._registration import register
from ._spawn import spawn

__all__ = [
    "ANY_TAG",
    "MOST_OBJECT_BYTES",
    "AbortedError",
    "AccessDeniedError",
    "CancelledError",
    "Communicator",
    "DeviceCommunicator",
    "Error",
    "InUseError",
    "InvalidArgumentError",
    "InvalidTicketError",
    "MismatchError",
    "NoMajorityError",
    "ObjectError",
    "OutOfBoundsError",
    "PeerLostError",
    "Pending",
    "PinnedMemory",
    "RankLostError",
    "RdmaError",
    "Received",
    "Registration",
    "ResourceError",
    "RevokedError",
    "Settings",
    "SharedMemory",
    "Shrunk",
    "SpawnError",
    "TimedOutError",
    "UnreachableError",
    "UsageError",
    "__version__",
    "cuda",
    "located",
    "rdma",
    "register",
    "spawn",
    "transfer",
    "unique_id",
    "wait_any",
]
