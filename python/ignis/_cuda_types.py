"""The driver's constants and structures for sharing memory, under their names in `cuda.h`.

The comparison with that header runs this file alone, so loading it imports nothing from Ignis.
"""

import ctypes
import importlib
from collections.abc import Mapping
from typing import Any, Final, Self

CU_MEM_ALLOCATION_TYPE_INVALID: Final = 0
CU_MEM_ALLOCATION_TYPE_PINNED: Final = 1
CU_MEM_ALLOC_GRANULARITY_MINIMUM: Final = 0
CU_MEM_LOCATION_TYPE_INVALID: Final = 0
CU_MEM_LOCATION_TYPE_DEVICE: Final = 1
CU_MEM_LOCATION_TYPE_HOST: Final = 2
CU_MEM_ACCESS_FLAGS_PROT_NONE: Final = 0
CU_MEM_ACCESS_FLAGS_PROT_READ: Final = 1
CU_MEM_ACCESS_FLAGS_PROT_READWRITE: Final = 3
CU_MEM_HANDLE_TYPE_NONE: Final = 0
CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR: Final = 1
CU_MEM_HANDLE_TYPE_WIN32: Final = 2
CU_MEM_HANDLE_TYPE_WIN32_KMT: Final = 4
CU_MEM_HANDLE_TYPE_FABRIC: Final = 8

CUmemGenericAllocationHandle = ctypes.c_ulonglong


class _Structure(ctypes.Structure):
    """A nested structure may be given as a dictionary of its fields, and an array as bytes."""

    def __setattr__(self, name: str, value: Any) -> None:
        # ctypes would keep a misspelt field as an attribute that the driver never sees.
        kinds: dict[str, Any] = {field[0]: field[1] for field in self._fields_}
        if name not in kinds:
            raise AttributeError(f"{type(self).__name__} has no field {name!r}; it has {', '.join(kinds)}")
        kind = kinds[name]
        if isinstance(value, Mapping):
            value = kind(**value)
        elif isinstance(value, bytes | bytearray) and issubclass(kind, ctypes.Array):
            if len(value) != ctypes.sizeof(kind):
                from ._errors import InvalidArgumentError

                raise InvalidArgumentError(f"{name} takes {ctypes.sizeof(kind)} bytes, not {len(value)}")
            value = kind.from_buffer_copy(value)
        super().__setattr__(name, value)


class _Named(_Structure):
    """A structure that cuda-python has under the same name. Its calls take only its own classes."""

    @classmethod
    def _counterpart(cls) -> Any:
        try:
            driver = importlib.import_module("cuda.bindings.driver")
        except ImportError as error:
            raise ImportError("this needs cuda-python; run `pip install cuda-bindings`") from error
        return getattr(driver, next(it for it in cls.__mro__ if _Named in it.__bases__).__name__)

    def to_cuda_python(self) -> Any:
        """A copy, as the class of this name in `cuda.bindings.driver`."""
        copy = self._counterpart()()
        ctypes.memmove(copy.getPtr(), ctypes.byref(self), ctypes.sizeof(self))
        return copy

    @classmethod
    def from_cuda_python(cls, value: Any) -> Self:
        """A copy of an object of the class of this name in `cuda.bindings.driver`."""
        if not isinstance(value, cls._counterpart()):
            raise TypeError(f"this takes cuda-python's {cls.__name__}, not {type(value)}")
        return cls.from_buffer_copy(ctypes.string_at(value.getPtr(), ctypes.sizeof(cls)))


class CUmemLocation(_Named):
    """Where memory lives, or who accesses it. `device_location` gives the fields."""

    _fields_ = [("type", ctypes.c_uint), ("id", ctypes.c_int)]


class CUmemAllocationFlags(_Structure):
    """The `allocFlags` member of `CUmemAllocationProp`."""

    _fields_ = [
        ("compressionType", ctypes.c_ubyte),
        ("gpuDirectRDMACapable", ctypes.c_ubyte),
        ("usage", ctypes.c_ushort),
        ("reserved", ctypes.c_ubyte * 4),
    ]


class CUmemAllocationProp(_Named):
    """What `cuMemCreate` is to allocate. `pinned_device_prop` gives the fields."""

    _fields_ = [
        ("type", ctypes.c_uint),
        ("requestedHandleTypes", ctypes.c_uint),
        ("location", CUmemLocation),
        ("win32HandleMetaData", ctypes.c_void_p),
        ("allocFlags", CUmemAllocationFlags),
    ]


class CUmemAccessDesc(_Named):
    """One location's rights to a mapping, for `cuMemSetAccess`. `device_rw_access` gives the fields."""

    _fields_ = [("location", CUmemLocation), ("flags", ctypes.c_uint)]


# The header's handles are arrays of char, which ctypes would cut off at the first zero.
class CUipcMemHandle(_Named):
    """Names a block from `cuMemAlloc` to another process."""

    _fields_ = [("reserved", ctypes.c_ubyte * 64)]


class CUipcEventHandle(_Named):
    """Names an event to another process."""

    _fields_ = [("reserved", ctypes.c_ubyte * 64)]
