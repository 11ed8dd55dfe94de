"""One-sided reads and writes between any two processes, with no launcher and no group.

agent = transfer.Agent()
region = agent.register(array, access="read")    # nothing is copied
ticket = region.ticket()                         # bytes, for any other process

remote = agent.open(ticket)                      # in that process
agent.read(mine, remote, pieces).wait()
"""

from collections.abc import Iterable, Sequence
from typing import Any, Literal, Protocol, Self, SupportsIndex, TypeAlias

from ._native import (
    LONGEST_NOTE,
    MOST_PEERS,
    MOST_PIECES,
    MOST_REGIONS,
    MOST_WAITING_NOTES,
    Agent,
    Claim,
    Region,
    Transfer,
)
from ._native import TransferRemoteRegion as RemoteRegion

__all__ = [
    "LONGEST_NOTE",
    "MOST_PEERS",
    "MOST_PIECES",
    "MOST_REGIONS",
    "MOST_WAITING_NOTES",
    "Access",
    "Agent",
    "Claim",
    "Notification",
    "Path",
    "Pieces",
    "Region",
    "RemoteRegion",
    "Transfer",
]


class _Array(Protocol):
    def tolist(self) -> Any: ...


#: What the holders of a region's ticket may do.
Access: TypeAlias = Literal["read", "write", "read_write", "local"]
#: What carries a transfer's bytes.
Path: TypeAlias = Literal["mapped", "kernel", "shm", "vmm", "rdma", "tcp"]
#: Rows of (local offset, remote offset, length), in bytes: an array or a tensor of integers, or triples.
Pieces: TypeAlias = _Array | Iterable[Sequence[SupportsIndex]]


class Notification(bytes):
    """The bytes that a peer gave as `notify`, with where they came from."""

    #: The name of the peer's agent, as that chose it. It is empty if it has none.
    sender: str
    #: The `id` of the region that was read or written.
    region: int

    def __new__(cls, data: bytes, sender: str = "", region: int = 0) -> Self:
        note = super().__new__(cls, data)
        note.sender, note.region = sender, region
        return note

    @property
    def data(self) -> bytes:
        """The same bytes, as a plain `bytes`."""
        return bytes(self)

    def __repr__(self) -> str:
        return f"Notification({self.data!r}, sender={self.sender!r}, region={self.region})"
