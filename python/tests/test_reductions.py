"""Scans, and minima and maxima with their locations."""

import ml_dtypes
import numpy as np
import pytest

import ignis
from ignis import Communicator
from support import on_threads


def test_scans() -> None:
    def body(comm: Communicator) -> None:
        rank, rows = comm.rank, np.array([[2, 5], [3, 1], [4, 7]])
        for op, function in [("sum", np.add), ("product", np.multiply), ("max", np.maximum)]:
            values, expected = rows[rank].copy(), function.accumulate(rows)
            out = np.full(2, -1)
            comm.start.exclusive_scan(values, op, out=out).wait()
            identity = np.iinfo(rows.dtype).min if op == "max" else function.identity
            assert out.tolist() == (expected[rank - 1].tolist() if rank else [identity] * 2)
            comm.scan(values, op)
            assert values.tolist() == expected[rank].tolist()
        for op, expected in [("sum", [False, False, True]), ("and", [True, False, False])]:
            comm.exclusive_scan(flag := np.array(rank == 1), op)
            assert flag.view("u1") == expected[rank]
        comm.scan(turned := np.array(1j), "product")
        assert turned == 1j ** (rank + 1)
        with pytest.raises(ignis.InvalidArgumentError, match="no avg"):
            comm.scan(np.ones(1), "avg")

    on_threads(3, body)


def test_minima_and_maxima_with_their_locations() -> None:
    def body(comm: Communicator) -> None:
        for dtype in ("i1", "u2", "i8", "f2", "f4", "f8", ml_dtypes.bfloat16):
            rows = np.array([[3, 1, 5], [2, 1, 9], [4, 6, 9]], dtype)
            pairs = ignis.located(rows[comm.rank], comm.rank)
            comm.all_reduce(pairs, "min", out=(least := np.empty_like(pairs)))
            comm.all_reduce(pairs, "max")
            assert least.tolist() == [(2, 1), (1, 0), (5, 0)] and pairs.tolist() == [(4, 2), (6, 2), (9, 1)]
        comm.scan(best := ignis.located([0.5, -1.0, 2.0][comm.rank], 2**63 + comm.rank), "min")
        assert best.item() == [(0.5, 2**63), (-1, 2**63 + 1), (-1, 2**63 + 1)][comm.rank]
        with pytest.raises(ignis.InvalidArgumentError, match="use min or max"):
            comm.all_reduce(pairs)
        with pytest.raises(ignis.InvalidArgumentError, match="moved but not reduced"):
            comm.all_reduce(np.zeros(1, "f8,u8"), "min")

    on_threads(3, body)
    for values, locations in [(1j, 0), (1.0, -1), (1.0, 0.5), ([1, 2], [0, 1, 2])]:
        with pytest.raises(ignis.InvalidArgumentError):
            ignis.located(values, locations)


def test_tensors_can_be_given_locations() -> None:
    torch = pytest.importorskip("torch")
    for dtype, expected in [(torch.bfloat16, "f4"), (torch.float16, "f2"), (torch.float64, "f8")]:
        logits = torch.tensor([[0.1, 3.3], [-7.7, -9.0]], dtype=dtype, requires_grad=True)
        values, indices = logits.max(dim=1)
        pairs = ignis.located(values, indices)
        assert pairs.dtype["value"] == expected
        assert pairs.tolist() == [(logits[0, 1].item(), 1), (logits[1, 0].item(), 0)]
    for unreadable in (torch.ones(2, device="meta"), torch.ones(2).to_sparse()):
        with pytest.raises(ignis.InvalidArgumentError, match="cannot use the values"):
            ignis.located(unreadable, 0)
