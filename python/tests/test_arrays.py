"""Arrays whose types the buffer protocol lacks, and JAX's."""

import importlib.util
import sys
from typing import Any

import ml_dtypes
import numpy as np
import pytest

import ignis
from ignis import Communicator
from support import on_threads, run

TIMES = [f"{kind}8[{unit}]" for kind in "Mm" for unit in ("Y", "D", "s", "10s", "ms", "us", "ns")]


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
def test_the_floats_of_ml_dtypes_are_reduced(dtype: Any) -> None:
    def body(comm: Communicator) -> None:
        values, scalar = np.array([[1.5, -2], [0.25, comm.rank]], dtype), np.array(comm.rank, dtype)
        comm.all_reduce(values)
        comm.all_reduce(scalar, "avg")
        assert (values.tolist(), scalar.item()) == ([[3, -4], [0.5, 1]], 0.5)
        comm.all_reduce(np.zeros((0, 2), dtype))
        with pytest.raises(ignis.InvalidArgumentError, match="not contiguous"):
            comm.all_reduce(values.T)
        values.flags.writeable = False
        with pytest.raises(ignis.InvalidArgumentError, match="read-only"):
            comm.all_reduce(values)

    on_threads(2, body)


def test_times_are_moved_and_compared() -> None:
    def body(comm: Communicator) -> None:
        for dtype in [*TIMES, ">M8[s]"]:
            expected, out = np.array([7, "NaT", 9], dtype), np.zeros(3, dtype)
            comm.all_gather([expected[:1], expected[1:]][comm.rank], out=out, counts=[1, 2])
            assert np.array_equal(out, expected, equal_nan=True)
        records = np.full(2, comm.rank, [("ab"[comm.rank], "M8[s]"), ("x", "f4", 2)])
        comm.broadcast(records, 1)
        assert records["x"].sum() == 4
        for dtype, op, expected in [("M8[ns]", "min", [-3, "NaT"]), ("m8[D]", "max", [5, 1])]:
            comm.all_reduce(times := np.array([[5, "NaT"], [-3, 1]][comm.rank], dtype), op)
            assert np.array_equal(times, np.array(expected, dtype), equal_nan=True)
        with pytest.raises(ignis.InvalidArgumentError, match="has no sum; use min or max"):
            comm.all_reduce(np.zeros(1, "M8[s]"))

    on_threads(2, body)


def test_no_two_units_of_time_match() -> None:
    types = [*TIMES, ">M8[s]", "i8", "V8", [("at", "M8[s]")], [("at", "M8[ms]")]]
    with Communicator.local(1)[0] as comm:
        for index, one in enumerate(types):
            for other in types[:index]:
                with pytest.raises(ignis.InvalidArgumentError, match="the input holds"):
                    comm.all_gather(np.zeros(1, one), out=np.zeros(1, other))

    def body(comm: Communicator) -> None:
        with pytest.raises(ignis.MismatchError, match=r"datetime64\[s\].*datetime64\[ms\]"):
            comm.all_gather(np.zeros(2, ["M8[s]", "M8[ms]"][comm.rank]))

    on_threads(2, body)


def with_jax() -> None:
    import jax.numpy as jnp

    def body(comm: Communicator) -> None:
        for dtype in (jnp.float32, jnp.bfloat16, jnp.float8_e4m3fn, jnp.int8):
            values = jnp.arange(4, dtype=dtype)
            out = np.empty_like(values)
            comm.all_reduce(values, out=out)
            assert out.tolist() == [0, 2, 4, 6]
            # The other rank has NumPy's form of the type.
            comm.all_reduce(out.copy() if comm.rank else values, "max", out=out)
            with pytest.raises(ignis.InvalidArgumentError, match="JAX arrays are immutable"):
                comm.all_reduce(values)
            with pytest.raises(ignis.InvalidArgumentError, match="JAX arrays are immutable"):
                comm.receive(values)
            assert values.tolist() == [0, 1, 2, 3] and comm.all_reduce_scalar(values[3]) == 6
            values.delete()
            with pytest.raises(ignis.InvalidArgumentError, match="deleted"):
                comm.all_reduce(values, out=out)

    on_threads(2, body)


@pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="JAX is not installed")
def test_jax_arrays_are_only_inputs() -> None:
    """JAX starts threads, after which other tests could not fork, so it has a process of its own."""
    run(sys.executable, __file__, JAX_PLATFORMS="cpu")


if __name__ == "__main__":
    with_jax()
