"""PyTorch's collectives, in terms of the library's."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from .. import _calls as calls
from .._errors import InvalidArgumentError
from .._native import CallReader, Collective
from ._batch import OPS, Batch, read_op, read_root
from ._communicators import Communicators
from ._features import ENDED_WORK, uncompiled
from ._profiling import Span
from ._tensors import TENSOR_READER, apart, joined, new_output, only, readable, writable
from ._work import Work

Tensors = Sequence[Tensor]
_Method = Callable[..., Work]
_is_profiling = torch._C._autograd._profiler_enabled


def _collective(title: str) -> Callable[[Callable[..., list[Tensor]]], _Method]:
    """Makes a group's method of a function that adds calls to a batch and returns their outputs.

    `title` names it in the profiler. The function takes its outputs before its inputs.
    """

    def decorate(describe: Callable[..., list[Tensor]]) -> _Method:
        buffers = describe.__code__.co_argcount - 3

        @uncompiled
        @functools.wraps(describe)
        def method(
            self: "Collectives", *arguments: Any, opts: Any = None, op: Any = None, root: Any = None
        ) -> Work:
            if len(arguments) > buffers:
                arguments, (opts,) = arguments[:buffers], arguments[buffers:]
            elif opts is None:
                opts = root if op is None else op
            batch, span = Batch(self._comms, opts), None
            try:
                span = self._begin(title, arguments[1 if buffers > 1 else 0])
                outputs = describe(self, batch, opts, *arguments)
                if self._may_share_work() and batch.finish():
                    return cast(Work, ENDED_WORK)
                return self._note(batch.work(outputs), span)
            except Exception:
                if span:
                    span.end()
                batch.refuse(arguments)
                raise

        return method

    return decorate


def _direct(collective: Collective, options_class: type) -> Callable[[_Method], _Method]:
    """Lets a method's blocking calls on plain CPU tensors go straight to the library.

    The general steps would take most of a small call's time. They remain for every other call.
    """

    def decorate(general: _Method) -> _Method:
        if ENDED_WORK is None:
            return general
        reader = CallReader(collective, options_class, TENSOR_READER, OPS)

        @uncompiled
        @functools.wraps(general)
        def method(self: "Collectives", *arguments: Any, **keywords: Any) -> Any:
            # The first two tests are those of `_may_share_work`, without the cost of a call.
            if self._coalescing is None and not _is_profiling() and not keywords:
                if self._comms.direct.run(reader, arguments):
                    return ENDED_WORK
            return general(self, *arguments, **keywords)

        return method

    return decorate


class Collectives:
    """Where releases of PyTorch differ in a method's name, it has both."""

    _comms: Communicators
    _rank: int
    _size: int
    #: The name that the program asked for.
    _backend_name: str
    #: How many calls have begun, apart from those that `_comms.direct` counts.
    _calls = 0
    _coalescing: list[Work] | None = None

    def _begin(self, title: str, inputs: object) -> Span | None:
        """Counts a call, and starts its event if the profiler is on."""
        self._calls += 1
        return Span(f"{self._backend_name}:{title}", inputs) if _is_profiling() else None

    def _may_share_work(self) -> bool:
        """Whether a call that has ended needs no Work of its own."""
        return ENDED_WORK is not None and self._coalescing is None and not _is_profiling()

    def _note(self, work: Work, span: Span | None) -> Work:
        if span:
            work.profile(span)
        if self._coalescing is not None:
            self._coalescing.append(work)
        return work

    @_direct(calls.ALL_REDUCE, c10d.AllreduceOptions)
    @_collective("all_reduce")
    def allreduce(self, batch: Batch, opts: Any, tensors: Tensors) -> list[Tensor]:
        tensor = only(tensors)
        if tensor.is_sparse:
            self._reduce_sparse(batch, opts, tensor)
        else:
            buffer = writable(tensor, batch.copies)
            batch.add(calls.ALL_REDUCE, buffer, buffer, read_op(opts))
        return [tensor]

    @_collective("all_reduce")
    def _average_in_int8(self, batch: Batch, opts: Any, residual: Tensor, tensor: Tensor) -> list[Tensor]:
        """For the elements that this rank quantises, `residual` gets what their sum lost."""
        buffer = writable(tensor, batch.copies)
        batch.add(calls.ALL_REDUCE, buffer, buffer, ("avg", None), compression=("int8", residual))
        return [tensor]

    def _reduce_sparse(self, batch: Batch, opts: Any, tensor: Tensor) -> None:
        """Every rank gathers all the entries, and adds them. It blocks, since it must learn their number."""
        if read_op(opts) != ("sum", None):
            raise InvalidArgumentError("sparse tensors can only be summed")
        batch.is_counted = True
        own = tensor.detach().coalesce()

        def gathered(rows: Tensor, counts: list[int]) -> Tensor:
            blocks = [rows.new_empty(count, *rows.shape[1:]) for count in counts]
            step = Batch(self._comms, opts)
            self._gather_list(step, blocks, rows)
            step.work(blocks).wait()
            return torch.cat(blocks)

        header = [own._nnz(), own.sparse_dim(), *own.shape]
        headers = gathered(torch.tensor([header], device="cpu"), [1] * self._size).tolist()
        if any(other[1:] != header[1:] for other in headers):
            raise InvalidArgumentError(
                f"the ranks' sparse tensors differ in shape: {[it[2:] for it in headers]}"
            )
        counts = [other[0] for other in headers]
        indices, values = gathered(own.indices().T, counts).T, gathered(own.values(), counts)
        total = torch.sparse_coo_tensor(indices, values, own.shape, check_invariants=True).coalesce()
        with torch.no_grad():
            tensor.copy_(total)

    @_collective("all_reduce")
    def allreduce_coalesced(self, batch: Batch, opts: Any, tensors: Tensors) -> list[Tensor]:
        for buffer in [writable(tensor, batch.copies) for tensor in tensors]:
            batch.add(calls.ALL_REDUCE, buffer, buffer, read_op(opts))
        return list(tensors)

    @_direct(calls.BROADCAST, c10d.BroadcastOptions)
    @_collective("broadcast")
    def broadcast(self, batch: Batch, opts: Any, tensors: Tensors) -> list[Tensor]:
        tensor, root = only(tensors), read_root(opts)
        buffer = readable(tensor) if root == self._rank else writable(tensor, batch.copies)
        batch.add(calls.BROADCAST, buffer, buffer, root=root)
        return [tensor]

    @_direct(calls.REDUCE, c10d.ReduceOptions)
    @_collective("reduce")
    def reduce(self, batch: Batch, opts: Any, tensors: Tensors) -> list[Tensor]:
        tensor, root = only(tensors), read_root(opts)
        buffer = writable(tensor, batch.copies) if root == self._rank else readable(tensor)
        batch.add(calls.REDUCE, buffer, buffer, read_op(None if isinstance(opts, int) else opts), root)
        return [tensor]

    def _gather_list(self, batch: Batch, outputs: Tensors, tensor: Tensor) -> None:
        flat, counts = new_output(outputs, tensor, self._size, batch.copies)
        batch.add(calls.ALL_GATHER, readable(tensor), flat, counts=_unless_even(counts))

    @_collective("all_gather")
    def allgather(self, batch: Batch, opts: Any, outputs: Any, tensors: Tensors) -> list[Tensor]:
        outputs = outputs if isinstance(tensors, Tensor) else only(outputs)
        self._gather_list(batch, outputs, only(tensors))
        return list(outputs)

    @_collective("all_gather")
    def allgather_coalesced(
        self, batch: Batch, opts: Any, outputs: Sequence[Tensors], tensors: Tensors
    ) -> list[Tensor]:
        if any(len(of_rank) != len(tensors) for of_rank in outputs):
            raise InvalidArgumentError(f"each rank's list of outputs needs {len(tensors)} tensors")
        for index, tensor in enumerate(tensors):
            self._gather_list(batch, [of_rank[index] for of_rank in outputs], tensor)
        return [output for of_rank in outputs for output in of_rank]

    def _gather_single(self, batch: Batch, output: Tensor, tensor: Tensor) -> Tensor:
        source, target = readable(tensor), writable(output, batch.copies)
        batch.add(calls.ALL_GATHER, apart(source, target, self._rank * source.nbytes), target)
        return output

    @_direct(calls.ALL_GATHER, c10d.AllgatherOptions)
    @_collective("all_gather")
    def all_gather_single(self, batch: Batch, opts: Any, output: Tensor, tensor: Tensor) -> list[Tensor]:
        return [self._gather_single(batch, output, tensor)]

    @_collective("all_gather")
    def all_gather_single_coalesced(
        self, batch: Batch, opts: Any, outputs: Tensors, tensors: Tensors
    ) -> list[Tensor]:
        return [self._gather_single(batch, *pair) for pair in list(zip(outputs, tensors, strict=True))]

    @_collective("reduce_scatter")
    def reduce_scatter(self, batch: Batch, opts: Any, outputs: Tensors, lists: Any) -> list[Tensor]:
        output = only(outputs)
        source, counts = joined(lists if isinstance(outputs, Tensor) else only(lists), output, self._size)
        target = writable(output, batch.copies)
        batch.add(calls.REDUCE_SCATTER, source, target, read_op(opts), counts=_unless_even(counts))
        return [output]

    def _scatter_single(self, batch: Batch, opts: Any, output: Tensor, tensor: Tensor) -> Tensor:
        source, target = readable(tensor), writable(output, batch.copies)
        source = apart(source, target, -self._rank * target.nbytes)
        batch.add(calls.REDUCE_SCATTER, source, target, read_op(opts))
        return output

    @_direct(calls.REDUCE_SCATTER, c10d.ReduceScatterOptions)
    @_collective("reduce_scatter")
    def reduce_scatter_single(self, batch: Batch, opts: Any, output: Tensor, tensor: Tensor) -> list[Tensor]:
        return [self._scatter_single(batch, opts, output, tensor)]

    @_collective("reduce_scatter")
    def reduce_scatter_single_coalesced(
        self, batch: Batch, opts: Any, outputs: Tensors, tensors: Tensors
    ) -> list[Tensor]:
        return [self._scatter_single(batch, opts, *pair) for pair in list(zip(outputs, tensors, strict=True))]

    # In the rest, a rank cannot tell whether its peers' blocks are even, so all use the uneven forms.

    @_collective("gather")
    def gather(self, batch: Batch, opts: Any, lists: Any, tensors: Tensors) -> list[Tensor]:
        tensor, root = only(tensors), read_root(opts)
        if root != self._rank:
            batch.add(calls.GATHER, readable(tensor), None, root=root, counts=([], []))
            return []
        outputs = lists if isinstance(tensors, Tensor) else only(lists)
        flat, counts = new_output(outputs, tensor, self._size, batch.copies)
        batch.add(calls.GATHER, readable(tensor), flat, root=root, counts=(counts, []))
        return list(outputs)

    @_collective("gather")
    def gather_single(self, batch: Batch, opts: Any, output: Tensor, tensor: Tensor) -> list[Tensor]:
        source, root = readable(tensor), read_root(opts)
        if root != self._rank:
            batch.add(calls.GATHER, source, None, root=root, counts=([], []))
            return []
        target, counts = writable(output, batch.copies), [tensor.numel()] * self._size
        batch.add(calls.GATHER, apart(source, target, None), target, root=root, counts=(counts, []))
        return [output]

    @_collective("scatter")
    def scatter(self, batch: Batch, opts: Any, outputs: Tensors, lists: Any) -> list[Tensor]:
        output, root = only(outputs), read_root(opts)
        source: Tensor | None = None
        counts: list[int] = []
        if root == self._rank:
            source, counts = joined(lists if isinstance(outputs, Tensor) else only(lists), output, self._size)
        batch.add(calls.SCATTER, source, writable(output, batch.copies), root=root, counts=(counts, []))
        return [output]

    @_collective("all_to_all")
    def alltoall(self, batch: Batch, opts: Any, outputs: Tensors, tensors: Tensors) -> list[Tensor]:
        source, sent = joined(tensors, tensors[0], self._size)
        flat, received = new_output(outputs, source, self._size, batch.copies)
        batch.add(calls.ALL_TO_ALL, source, flat, counts=(sent, received))
        return list(outputs)

    @_collective("all_to_all")
    def all_to_all_single(
        self, batch: Batch, opts: Any, output: Tensor, tensor: Tensor, output_rows: list[int], rows: list[int]
    ) -> list[Tensor]:
        counts = (self._counts(tensor, rows), self._counts(output, output_rows))
        target = writable(output, batch.copies)
        source = apart(readable(tensor), target, 0 if counts[0] == counts[1] else None)
        batch.add(calls.ALL_TO_ALL, source, target, counts=counts)
        return [output]

    def _counts(self, tensor: Tensor, rows: list[int]) -> list[int]:
        total = tensor.shape[0] if tensor.dim() else 1
        split = list(rows) or [total // self._size] * self._size
        if sum(split) != total:
            raise InvalidArgumentError(f"the tensor's {total} rows do not split as {split}")
        return [count * tensor.shape[1:].numel() for count in split]

    allreduce_sparse = allreduce
    gather_into_tensor = gather_single
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single


def _unless_even(counts: list[int]) -> tuple[list[int], list[int]] | None:
    return None if len(set(counts)) == 1 else (counts, [])
