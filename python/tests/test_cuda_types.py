"""The driver's constants and structures, with no driver. The CUDA suite compares them with `cuda.h`."""

import sys

import pytest

from ignis import cuda


def test_the_library_has_this_systems_name() -> None:
    assert cuda.DRIVER_LIBRARY == ("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def test_a_structure_takes_the_fields_that_the_functions_give() -> None:
    properties = cuda.CUmemAllocationProp(**cuda.pinned_device_prop(3, rdma_capable=True))
    assert (properties.type, properties.allocFlags.gpuDirectRDMACapable) == (1, 1)
    assert bytes(properties.location) == bytes(cuda.CUmemLocation(cuda.CU_MEM_LOCATION_TYPE_DEVICE, 3))
    assert (properties.win32HandleMetaData is not None) == (sys.platform == "win32")
    assert bytes(cuda.CUipcMemHandle(bytes(range(64)))) == bytes(range(64))


def test_a_misspelt_field_and_a_short_handle_are_refused() -> None:
    with pytest.raises(AttributeError, match="no field 'ordinal'; it has type, id"):
        cuda.CUmemAccessDesc(location={"ordinal": 1})
    with pytest.raises(ValueError, match="takes 64 bytes, not 3"):
        cuda.CUipcEventHandle(b"abc")


def test_cuda_python_has_the_same_constants_and_fields() -> None:
    driver = pytest.importorskip("cuda.bindings.driver")
    kinds = [
        it for name, it in vars(driver).items() if name.startswith("CUmem") and hasattr(it, "__members__")
    ]
    theirs = {name: int(value) for kind in kinds for name, value in kind.__members__.items()}
    ours = {name: getattr(cuda, name) for name in cuda.__all__ if name.startswith("CU_MEM_")}
    assert len(ours) == 14 and ours.items() <= theirs.items()

    flags = {"compressionType": 1, "gpuDirectRDMACapable": 2, "usage": 300}
    properties = cuda.CUmemAllocationProp(
        1, cuda.CU_MEM_HANDLE_TYPE_FABRIC, cuda.device_location(3), 4096, flags
    )
    copy = properties.to_cuda_python()
    assert (copy.type, copy.requestedHandleTypes, copy.win32HandleMetaData) == (1, 8, 4096)
    assert (copy.location.type, copy.location.id) == (1, 3)
    assert {name: getattr(copy.allocFlags, name) for name in flags} == flags
    access = cuda.CUmemAccessDesc(**cuda.device_rw_access(2))
    assert (access.to_cuda_python().location.id, access.to_cuda_python().flags) == (2, 3)

    handles = [kind(bytes(range(64))) for kind in (cuda.CUipcMemHandle, cuda.CUipcEventHandle)]
    for value in (properties, properties.location, access, *handles):
        assert bytes(type(value).from_cuda_python(value.to_cuda_python())) == bytes(value)
    with pytest.raises(TypeError, match="cuda-python's CUipcMemHandle"):
        cuda.CUipcMemHandle.from_cuda_python(copy)


def test_a_missing_cuda_python_is_named(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    with pytest.raises(ImportError, match="pip install cuda-bindings"):
        cuda.CUmemLocation().to_cuda_python()
