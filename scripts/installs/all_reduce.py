"""A user's first Python program, for two ranks. It needs nothing but the wheel."""

import array

import ignis

with ignis.Communicator.from_env() as comm:
    data = array.array("f", [comm.rank + 1] * 1000)
    comm.all_reduce(data)
    assert data.tolist() == [3] * 1000, data
    print(f"the sum is {data[0]}")
