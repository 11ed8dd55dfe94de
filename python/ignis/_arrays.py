"""What transfers need to know of NumPy and PyTorch. Neither is imported here."""

import contextlib
import sys
from typing import Any

from ._errors import InvalidArgumentError
from ._native import Raw


def _is(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def as_bytes(array: Any) -> Any:
    """The same memory, in a form that the extension can view whatever its element type."""
    if _is(array, "torch", "Tensor"):
        return _tensor_bytes(array)
    # NumPy does not export times, nor types that other packages add, such as bfloat16.
    if _is(array, "numpy", "ndarray") and array.flags.c_contiguous and not array.dtype.hasobject:
        return sys.modules["numpy"].asarray(array).reshape(-1).view("u1")
    return array


def _tensor_bytes(tensor: Any) -> Raw:
    """DLPack would refuse a tensor that requires grad, or that is not on the current GPU."""
    torch = sys.modules["torch"]
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        problem = f"is a {type(tensor).__name__}, which holds no data of its own; pass its local tensor"
    elif tensor.layout is not torch.strided or not (tensor.is_cpu or tensor.is_cuda):
        problem = f"is {tensor.layout} on {tensor.device}; pass a dense one on the CPU or a CUDA GPU"
    elif not tensor.is_contiguous():
        problem = "is not contiguous in C order; pass a contiguous copy"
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
            return Raw(storage, tensor.data_ptr(), size, ("byte", 1), tensor.is_cuda)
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
