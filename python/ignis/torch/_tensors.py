"""Passes tensors to the library, through a contiguous copy only where they need one."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._errors import InvalidArgumentError
from .._native import TensorReader

#: What to copy once a call has ended: (to, from).
Copies = list[tuple[Tensor, Tensor]]

# By DLPack's type code. Any other type goes by its name.
_NAMES = {
    0: "int8 int16 int32 int64",
    1: "uint8 uint16 uint32 uint64",
    2: "float16 float32 float64",
    4: "bfloat16",
    5: "complex32 complex64 complex128",
    6: "bool",
}
_CODES = {getattr(torch, name): code for code, names in _NAMES.items() for name in names.split()}
_DTYPES = [*_CODES, *(it for it in vars(torch).values() if type(it) is torch.dtype)]
_ELEMENTS = {it: (_CODES.get(it, str(it).removeprefix("torch.")), it.itemsize) for it in _DTYPES}

TENSOR_READER = TensorReader(torch, _ELEMENTS)
#: Describes the memory of a tensor that one of the functions below has returned.
raw = TENSOR_READER.raw


def only(given: Any) -> Any:
    """PyTorch wraps each argument in a list, with an entry for each of a rank's GPUs."""
    if isinstance(given, Tensor):
        return given
    if len(given) != 1:
        raise InvalidArgumentError(f"a rank takes one tensor or one list here, not {len(given)}")
    return given[0]


def tensors_in(nested: object) -> Iterator[Tensor]:
    if isinstance(nested, Tensor):
        yield nested
    elif isinstance(nested, list | tuple):
        for part in nested:
            yield from tensors_in(part)


def _usable(tensor: Tensor) -> Tensor:
    if type(tensor) is not Tensor and hasattr(tensor, "trigger_wait"):
        # The result of a functional collective.
        tensor = tensor.trigger_wait()
    if type(tensor) is not Tensor and tensor.layout is torch.strided and _has_no_data(tensor):
        raise InvalidArgumentError(
            f"a {type(tensor).__name__} holds no data of its own; pass a plain tensor, "
            "or use PyTorch 2.14 or later, whose dispatcher handles it"
        )
    if tensor.layout is not torch.strided or not (tensor.is_cpu or tensor.is_cuda):
        raise InvalidArgumentError(
            f"the tensor is {tensor.layout} on {tensor.device}; use dense CPU or CUDA ones"
        )
    return tensor


def _has_no_data(tensor: Tensor) -> bool:
    """Fake tensors and wrappers such as DTensor claim a device, but their operators are Python's."""
    return torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)


def readable(tensor: Tensor) -> Tensor:
    tensor = _usable(tensor)
    if tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg():
        return tensor
    return tensor.detach().resolve_conj().resolve_neg().contiguous()


def writable(tensor: Tensor, copies: Copies) -> Tensor:
    """As `readable`, and notes how the result gets back."""
    buffer = readable(tensor)
    if buffer is not tensor:
        copies.append((tensor, buffer))
    return buffer


def _check_alike(tensors: Sequence[Tensor], like: Tensor, ranks: int) -> None:
    if len(tensors) != ranks:
        raise InvalidArgumentError(
            f"the list has {len(tensors)} tensors; it needs one for each of {ranks} ranks"
        )
    for tensor in tensors:
        if (tensor.dtype, tensor.device) != (like.dtype, like.device):
            message = f"the call mixes {like.dtype} on {like.device} with {tensor.dtype} on {tensor.device}"
            raise InvalidArgumentError(message)


def joined(tensors: Sequence[Tensor], like: Tensor, ranks: int) -> tuple[Tensor, list[int]]:
    """Returns the ranks' tensors joined end to end, and their counts."""
    _check_alike(tensors, like, ranks)
    return torch.cat([readable(it).detach().view(-1) for it in tensors]), [it.numel() for it in tensors]


def new_output(
    tensors: Sequence[Tensor], like: Tensor, ranks: int, copies: Copies
) -> tuple[Tensor, list[int]]:
    """As `joined`, for outputs."""
    _check_alike(tensors, like, ranks)
    counts = [_usable(tensor).numel() for tensor in tensors]
    flat = torch.empty(sum(counts), dtype=like.dtype, device=like.device)
    copies.extend((to, block.view(to.shape)) for to, block in zip(tensors, flat.split(counts), strict=True))
    return flat, counts


def apart(source: Tensor, target: Tensor, in_place_offset: int | None) -> Tensor:
    """Returns `source`, or a copy if it overlaps `target` other than by starting that many bytes into it."""
    offset = source.data_ptr() - target.data_ptr()
    overlaps = -source.nbytes < offset < target.nbytes
    return source.detach().clone() if overlaps and offset != in_place_offset else source


def copy_back(copies: Copies) -> None:
    # This mode may write to parameters and to inference tensors, whichever thread it is on.
    with torch.inference_mode():
        for target, source in copies:
            # Autograd does not see Gloo's writes, and DDP broadcasts buffers that backward still needs.
            target.data.copy_(source)
