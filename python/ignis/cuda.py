"""GPU memory that other processes can map. The driver is loaded on first use.

The constants and ctypes structures are for calling the driver yourself, and need none to be installed:

    properties = CUmemAllocationProp(**pinned_device_prop(0))
"""

from typing import Any

from . import _native
from ._cuda_types import (
    CU_MEM_ACCESS_FLAGS_PROT_NONE,
    CU_MEM_ACCESS_FLAGS_PROT_READ,
    CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
    CU_MEM_ALLOC_GRANULARITY_MINIMUM,
    CU_MEM_ALLOCATION_TYPE_INVALID,
    CU_MEM_ALLOCATION_TYPE_PINNED,
    CU_MEM_HANDLE_TYPE_FABRIC,
    CU_MEM_HANDLE_TYPE_NONE,
    CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
    CU_MEM_HANDLE_TYPE_WIN32,
    CU_MEM_HANDLE_TYPE_WIN32_KMT,
    CU_MEM_LOCATION_TYPE_DEVICE,
    CU_MEM_LOCATION_TYPE_HOST,
    CU_MEM_LOCATION_TYPE_INVALID,
    CUipcEventHandle,
    CUipcMemHandle,
    CUmemAccessDesc,
    CUmemAllocationFlags,
    CUmemAllocationProp,
    CUmemGenericAllocationHandle,
    CUmemLocation,
)
from ._native import DRIVER_LIBRARY, DeviceMemory, device_location, device_rw_access, pinned_device_prop

__all__ = [
    "CU_MEM_ACCESS_FLAGS_PROT_NONE",
    "CU_MEM_ACCESS_FLAGS_PROT_READ",
    "CU_MEM_ACCESS_FLAGS_PROT_READWRITE",
    "CU_MEM_ALLOCATION_TYPE_INVALID",
    "CU_MEM_ALLOCATION_TYPE_PINNED",
    "CU_MEM_ALLOC_GRANULARITY_MINIMUM",
    "CU_MEM_HANDLE_TYPE_FABRIC",
    "CU_MEM_HANDLE_TYPE_NONE",
    "CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR",
    "CU_MEM_HANDLE_TYPE_WIN32",
    "CU_MEM_HANDLE_TYPE_WIN32_KMT",
    "CU_MEM_LOCATION_TYPE_DEVICE",
    "CU_MEM_LOCATION_TYPE_HOST",
    "CU_MEM_LOCATION_TYPE_INVALID",
    "DRIVER_LIBRARY",
    "CUipcEventHandle",
    "CUipcMemHandle",
    "CUmemAccessDesc",
    "CUmemAllocationFlags",
    "CUmemAllocationProp",
    "CUmemGenericAllocationHandle",
    "CUmemLocation",
    "DeviceMemory",
    "available",
    "device_location",
    "device_rw_access",
    "devices",
    "load_error",
    "pinned_device_prop",
]


def available() -> bool:
    """Whether there is a CUDA driver and a GPU."""
    return load_error() is None


def load_error() -> str | None:
    """Why not."""
    return _native.cuda_load_error()


def devices() -> list[dict[str, Any]]:
    """Each GPU's name, memory and ways of sharing."""
    return _native.cuda_devices()
