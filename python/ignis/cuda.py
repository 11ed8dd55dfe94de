"""GPU memory that other processes can map. The driver is loaded on first use."""

from typing import Any

from . import _native
from ._native import DeviceMemory, device_location, device_rw_access, pinned_device_prop

__all__ = [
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
