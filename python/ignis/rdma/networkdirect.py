"""NetworkDirect as Microsoft's `ndutil` library presents it.

The constants and `check_status` work on every system. The other calls need Windows and a provider, and
otherwise say what is missing. `Adapter(provider="networkdirect")` opens the same adapters with no start-up.
"""

from os import PathLike
from typing import Final

from .. import _native
from .._native import Adapter

# The statuses of Microsoft's ndstatus.h.
ND_SUCCESS: Final = 0x0000_0000
ND_TIMEOUT: Final = 0x0000_0102
ND_PENDING: Final = 0x0000_0103
ND_BUFFER_OVERFLOW: Final = 0x8000_0005
ND_DEVICE_BUSY: Final = 0x8000_0011
ND_NO_MORE_ENTRIES: Final = 0x8000_001A
ND_UNSUCCESSFUL: Final = 0xC000_0001
ND_ACCESS_VIOLATION: Final = 0xC000_0005
ND_INVALID_HANDLE: Final = 0xC000_0008
ND_INVALID_PARAMETER: Final = 0xC000_000D
ND_INVALID_DEVICE_REQUEST: Final = 0xC000_0010
ND_NO_MEMORY: Final = 0xC000_0017
ND_INVALID_PARAMETER_MIX: Final = 0xC000_0030
ND_DATA_OVERRUN: Final = 0xC000_003C
ND_SHARING_VIOLATION: Final = 0xC000_0043
ND_INSUFFICIENT_RESOURCES: Final = 0xC000_009A
ND_DEVICE_NOT_READY: Final = 0xC000_00A3
ND_IO_TIMEOUT: Final = 0xC000_00B5
ND_NOT_SUPPORTED: Final = 0xC000_00BB
ND_INTERNAL_ERROR: Final = 0xC000_00E5
ND_INVALID_PARAMETER_1: Final = 0xC000_00EF
ND_INVALID_PARAMETER_2: Final = 0xC000_00F0
ND_INVALID_PARAMETER_3: Final = 0xC000_00F1
ND_INVALID_PARAMETER_4: Final = 0xC000_00F2
ND_INVALID_PARAMETER_5: Final = 0xC000_00F3
ND_INVALID_PARAMETER_6: Final = 0xC000_00F4
ND_INVALID_PARAMETER_7: Final = 0xC000_00F5
ND_INVALID_PARAMETER_8: Final = 0xC000_00F6
ND_INVALID_PARAMETER_9: Final = 0xC000_00F7
ND_INVALID_PARAMETER_10: Final = 0xC000_00F8
ND_CANCELED: Final = 0xC000_0120
ND_REMOTE_ERROR: Final = 0xC000_013D
ND_INVALID_ADDRESS: Final = 0xC000_0141
ND_INVALID_DEVICE_STATE: Final = 0xC000_0184
ND_INVALID_BUFFER_SIZE: Final = 0xC000_0206
ND_TOO_MANY_ADDRESSES: Final = 0xC000_0209
ND_ADDRESS_ALREADY_EXISTS: Final = 0xC000_020A
ND_CONNECTION_REFUSED: Final = 0xC000_0236
ND_CONNECTION_INVALID: Final = 0xC000_023A
ND_CONNECTION_ACTIVE: Final = 0xC000_023B
ND_NETWORK_UNREACHABLE: Final = 0xC000_023C
ND_HOST_UNREACHABLE: Final = 0xC000_023D
ND_CONNECTION_ABORTED: Final = 0xC000_0241
ND_DEVICE_REMOVED: Final = 0xC000_02B6


def check_status(status: int, context: str) -> int:
    """Gives back `ND_SUCCESS`, or `ND_PENDING`, which says that an overlapped call is under way.

    Any other status raises an `RdmaError` that begins with `context` and has the status as its `code`.
    The status may be signed, as ctypes gives an `HRESULT`.
    """
    return _native.nd_check_status(status, context)


def available() -> bool:
    """Whether a NetworkDirect provider loads and has an adapter. It needs no start-up."""
    return load_error() is None


def load_error() -> str | None:
    """Why not."""
    return _native.nd_load_error()


def startup(nd_provider: str | PathLike[str] | None = None) -> None:
    """Starts Winsock and loads the providers. It raises if none has an adapter.

    They are those of the Winsock catalog, or the DLL in `nd_provider` or `IGNIS_ND_PROVIDER`. Start-ups are
    counted for the whole process, and each that succeeds needs one `cleanup`.
    """
    _native.nd_startup(nd_provider)


def cleanup() -> None:
    """Undoes one `startup`. Open adapters keep working, and DLLs stay loaded."""
    _native.nd_cleanup()


def query_address_list() -> list[str]:
    """The local addresses that have an adapter. Those of cards come first."""
    return _native.nd_query_address_list()


def open_adapter(address: str) -> Adapter:
    """Opens the adapter that has this local address. It never falls back to `soft`."""
    return _native.nd_open_adapter(address)
