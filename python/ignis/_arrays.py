"""What the extension needs to know of NumPy, JAX and PyTorch. Importing this imports none of them."""

import contextlib
import functools
import math
import sys
from typing import Any

from ._errors import InUseError, InvalidArgumentError, refusal
from ._native import Raw

_DLPACK_BFLOAT = 4
_DLPACK_CODES = {"i": 0, "u": 1, "f": 2}


def _is(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_jax_array(value: object) -> bool:
    return _is(value, "jax", "Array")


def as_opaque(array: Any) -> tuple[Any, tuple[int | str, int]] | None:
    """For a NumPy array whose type the buffer protocol lacks: a view that it takes, and the real type.

    Such types are times, those that other packages add, such as bfloat16, and structures that hold either.
    """
    if not _is(array, "numpy", "ndarray"):
        return None
    dtype = array.dtype
    if dtype.hasobject:
        raise InvalidArgumentError("the buffer holds Python objects, which mean nothing to another rank")
    name = _type_name(dtype)
    opaque = sys.modules["numpy"].asarray(array).view(f"V{dtype.itemsize}")
    return opaque, (_DLPACK_BFLOAT if name == "bfloat16" else name, dtype.itemsize)


# NumPy works a type's name out anew each time, which takes microseconds.
@functools.lru_cache(maxsize=64)
def _type_name(dtype: Any) -> str:
    """A time's name has its unit. A structure's leaves out the names of its fields, as for any structure."""
    if dtype.names is not None:
        return "{" + ",".join(_type_name(dtype[name]) for name in dtype.names) + "}"
    if dtype.shape:
        return f"{math.prod(dtype.shape)}*{_type_name(dtype.base)}"
    return str(dtype.name if dtype.isnative else f"swapped {dtype.name}")


def located(values: Any, locations: Any) -> Any:
    """A new NumPy array of pairs, with the fields "value" and "location", for reducing with "min" or "max".

    Each result has the extreme value and its location. Of equal values, the lowest location wins.
    `locations` are whole numbers from 0, such as a rank or indices. They are broadcast to fit `values`.
    PyTorch's bfloat16 becomes float32, which holds each value exactly.
    """
    import numpy

    try:
        values, locations = numpy.asarray(_readable(values)), numpy.asarray(_readable(locations))
        if not _number(values.dtype):
            raise ValueError(f"{values.dtype} is not an integer or a float of 16 to 64 bits")
        if locations.size and (locations.dtype.kind not in "iu" or locations.min() < 0):
            raise ValueError("a location must be a whole number from 0 to 2**64 - 1")
        layout: Any = {"names": ["value", "location"], "formats": [values.dtype, "u8"], "offsets": [0, 8]}
        pairs = numpy.zeros(values.shape, layout)
        pairs["value"], pairs["location"] = values, locations
    except (RuntimeError, TypeError, ValueError) as error:
        raise refusal("the values and their locations", error) from error
    return pairs


def _readable(array: Any) -> Any:
    """NumPy cannot read a tensor that requires grad, is on a GPU, or is of bfloat16."""
    if not _is(array, "torch", "Tensor"):
        return array
    return (array.float() if array.dtype is sys.modules["torch"].bfloat16 else array).numpy(force=True)


def _number(dtype: Any) -> tuple[int, int] | None:
    """DLPack's code and the size of a real number that can have a location."""
    code = _DLPACK_BFLOAT if _type_name(dtype) == "bfloat16" else _DLPACK_CODES.get(dtype.kind)
    is_float8 = dtype.kind == "f" and dtype.itemsize == 1
    return (
        None
        if code is None or is_float8 or dtype.itemsize > 8 or not dtype.isnative
        else (code, dtype.itemsize)
    )


def located_number(array: Any) -> tuple[int, int] | None:
    """The type of the values, if the array's type is one that `located` makes."""
    if not _is(array, "numpy", "ndarray") or array.dtype.names != ("value", "location"):
        return None
    (value, first, *_), (location, second, *_) = (array.dtype.fields[it] for it in array.dtype.names)
    return _number(value) if (first, second, location) == (0, 8, "u8") else None


def as_bytes(array: Any) -> Any:
    """The same memory, in a form that the extension can view whatever its element type."""
    if _is(array, "torch", "Tensor"):
        return _tensor_bytes(array)
    # NumPy does not export times, nor types that other packages add, such as bfloat16.
    if _is(array, "numpy", "ndarray"):
        if array.dtype.hasobject:
            raise InvalidArgumentError(
                "the array holds Python objects, which mean nothing in another process"
            )
        if not array.flags.c_contiguous:
            raise InvalidArgumentError(
                "the array is not contiguous in C order; register its base, and give pieces"
            )
        return sys.modules["numpy"].asarray(array).reshape(-1).view("u1")
    return array


class HeldStorage:
    """Keeps a tensor's bytes where they are while they are registered.

    PyTorch frees them when it resizes a storage, or moves it to shared memory as its queues do. It looks
    those methods up on the one Python object that a storage has, so that is where they are refused.
    """

    _SHARING = ("_share_fd_cpu_", "_share_filename_cpu_")

    def __init__(self, storage: Any) -> None:
        self._storage = storage
        moves = ("resize_",) if storage.is_cuda else () if storage.is_shared() else self._SHARING
        vars(storage).setdefault("_ignis_holders", set()).add(id(self))
        vars(storage).update(dict.fromkeys(moves, self._refuse))

    @staticmethod
    def _refuse(*_arguments: object, **_keywords: object) -> None:
        raise InUseError(
            "the tensor is registered with Ignis, so its storage cannot be moved or resized; "
            "call share_memory_() before you register it, or pass on a clone"
        )

    def __del__(self) -> None:
        attributes = vars(self._storage)
        attributes["_ignis_holders"].discard(id(self))
        if not attributes["_ignis_holders"]:
            for name in (*self._SHARING, "resize_"):
                attributes.pop(name, None)


def _tensor_bytes(tensor: Any) -> Raw:
    """DLPack would refuse a tensor that requires grad, or that is not on the current GPU."""
    torch = sys.modules["torch"]
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        problem = f"is a {type(tensor).__name__}, which holds no data of its own; pass its local tensor"
    elif tensor.layout is not torch.strided or not (tensor.is_cpu or tensor.is_cuda):
        problem = f"is {tensor.layout} on {tensor.device}; pass a dense one on the CPU or a CUDA GPU"
    elif not tensor.is_contiguous():
        problem = "is not contiguous in C order; register the tensor that it is a view of, and give pieces"
    elif tensor.is_conj() or tensor.is_neg():
        problem = "is a lazily conjugated or negated view, whose bytes are not its values; pass its base"
    else:
        # The storage outlives an assignment to the tensor's `data`.
        storage, size = tensor.untyped_storage(), tensor.nbytes
        if not size or tensor.storage_offset() * tensor.element_size() + size <= storage.nbytes():
            # A view from NumPy forbids resizing the storage, which would free the registered bytes.
            with contextlib.suppress(RuntimeError):  # NumPy is missing.
                if tensor.is_cpu:
                    torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()
            return Raw(HeldStorage(storage), tensor.data_ptr(), size, ("byte", 1), tensor.is_cuda)
        problem = "is larger than its storage, which may have been freed"
    raise InvalidArgumentError(f"the tensor {problem}")


def as_rows(pieces: Any) -> Any:
    """Pieces that lack the buffer protocol, as something that has it or else as an iterable."""
    if _is(pieces, "torch", "Tensor"):
        try:
            return pieces.numpy(force=True)
        except (RuntimeError, TypeError):  # NumPy is missing, or lacks the type.
            return pieces.tolist()
    # Another library's array may be on a GPU, where reading it number by number is slow.
    return pieces.tolist() if hasattr(pieces, "__dlpack__") and hasattr(pieces, "tolist") else pieces
