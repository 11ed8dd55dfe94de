"""All-reduce and its kin, between processes or threads, over shared memory, TCP and RDMA.

with ignis.Communicator.from_env() as comm:
    comm.all_reduce(gradients, "avg")
"""

from . import cuda, rdma, transfer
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
    OutOfBoundsError,
    PeerLostError,
    RankLostError,
    RdmaError,
    ResourceError,
    RevokedError,
    TimedOutError,
    UnreachableError,
    UsageError,
)
from ._native import VERSION as __version__
from ._native import Pending, PinnedMemory, Registration, SharedMemory
from ._registration import register

__all__ = [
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
    "OutOfBoundsError",
    "PeerLostError",
    "Pending",
    "PinnedMemory",
    "RankLostError",
    "RdmaError",
    "Registration",
    "ResourceError",
    "RevokedError",
    "Settings",
    "SharedMemory",
    "Shrunk",
    "TimedOutError",
    "UnreachableError",
    "UsageError",
    "__version__",
    "cuda",
    "rdma",
    "register",
    "transfer",
    "unique_id",
]
