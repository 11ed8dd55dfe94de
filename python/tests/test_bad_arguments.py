"""Whatever the arguments, a call raises no bare `ValueError`, `BufferError` or `OverflowError`."""

import inspect
import os
import pickle
from collections.abc import Iterator
from typing import Any

import numpy as np
import pytest

import ignis
from ignis import Communicator, cuda, rdma, transfer


class Refuses:
    def __dlpack_device__(self) -> tuple[int, int]:
        return 1, 0

    def __dlpack__(self, **_options: object) -> None:
        raise BufferError("it is not for lending")


def released() -> memoryview:
    with memoryview(b"") as view:
        return view


BAD = [
    -1,
    -(10**400),
    "\ud800",
    (1, 2, 3),
    released(),
    Refuses(),
    np.zeros(2, "M8[s]")[::-1],
    np.zeros(2, "O"),
]


def examples() -> Iterator[tuple[Any, dict[str, Any]]]:
    """Callables, each with good values for the parameters that have no default or that would make it wait."""
    (comm,), data = Communicator.local(1, timeout=0), bytearray(8)
    good: dict[str, Any] = {"buffer": data, "out": bytearray(8), "to": 0, "value": 1, "values": [1]}
    good |= {"peer": 0, "color": 0, "id": None, "size": 1, "timeout": 0}
    memory, agent, adapter = ignis.PinnedMemory(8), transfer.Agent(), rdma.Adapter("127.0.0.1")
    mine = agent.register(data, "read_write")
    remote, queue = agent.open(mine.ticket()), adapter.create_completion_queue()
    pair, region = adapter.create_queue_pair(queue, queue), adapter.register_memory(bytearray(8))
    good |= {"data": b"x", "array": data, "ticket": mine.ticket(), "mine": mine, "remote": remote, "depth": 1}
    good |= {"cq": queue, "send_cq": queue, "recv_cq": queue, "memory": region, "device": 0}
    owners = [comm.start.barrier(), memory, agent, mine, agent.read(mine, remote, []), adapter, queue, region]
    owners += [adapter.create_shared_receive_queue(queue, 4), adapter.listen(), cuda.DeviceMemory]
    for owner in owners:
        yield from ((it, good) for it in methods(owner))
    # A bad call may fail a communicator, which would hide what later ones raise.
    for index in range(len(methods(comm))):
        yield methods(Communicator.local(1, timeout=0)[0])[index], good | {"id": "", "rank": 0}
    for index in range(len(methods(comm.start))):
        yield methods(Communicator.local(1, timeout=0)[0].start)[index], good
    far = rdma.RemoteRegion(0, 0, 8)
    yield from ((it, good | {"remote": far}) for it in methods(pair) + methods(far))
    yield adapter.create_connector().connect, {"queue_pair": pair, "peer": ("127.0.0.1", -1)}
    good |= {
        "address": "127.0.0.1",
        "provider": "soft",
        "status": 0,
        "context": "",
        "locations": 0,
        "calls": owners[:1],
    }
    for module in (ignis, cuda, rdma, rdma.networkdirect, transfer):
        for name in getattr(module, "__all__", vars(module)):
            found = getattr(module, name)
            is_native = inspect.isclass(found) and found.__text_signature__ and found is not ignis.Pending
            if (is_native or inspect.isroutine(found)) and name not in ("spawn", "RemoteRegion"):
                yield found, good
    yield rdma.RemoteRegion, {"address": 0, "token": 0, "size": 0}


def methods(owner: object) -> list[Any]:
    names = (name for name in dir(owner) if not name.startswith("_"))
    return [getattr(owner, it) for it in names if inspect.isroutine(getattr(owner, it, None))]


def test_every_parameter_of_every_call() -> None:
    tried, escaped = 0, []
    for call, good in examples():
        parameters = inspect.signature(call).parameters
        names = [
            name for name, it in parameters.items() if it.kind not in (it.VAR_KEYWORD, it.VAR_POSITIONAL)
        ]
        given = {name: good[name] for name in names if name in good}
        for name, bad in ((name, bad) for name in names for bad in BAD):
            tried += 1
            try:
                if inspect.iscoroutine(result := call(**given | {name: bad})):
                    result.close()
            except ignis.Error:
                pass
            except Exception as error:
                # As anywhere in Python, a value of the wrong type may get a plain TypeError.
                if type(error) is not TypeError or "required" in str(error):
                    escaped.append(f"{call.__qualname__}({name}): {error!r}")
    assert tried > 1000 and not escaped, "\n".join(escaped)


def test_every_setting() -> None:
    # A path may hold a lone surrogate on Windows.
    for name in ignis.Settings.__annotations__.keys() - ({"nd_provider"} if os.name == "nt" else set()):
        with pytest.raises(ignis.InvalidArgumentError):
            Communicator.local(1, **{name: "\ud800"})
    with pytest.raises(ignis.InvalidArgumentError):
        Communicator.local(1)[0].timeout = 10**400


def test_an_error_is_also_the_built_in_one_that_it_stands_for() -> None:
    (comm,) = Communicator.local(1)
    for kind, words, call in [
        (BufferError, "not for lending", lambda: comm.all_reduce(Refuses())),
        (ValueError, "released", lambda: comm.send(released(), 0)),
        (OverflowError, "cannot use", lambda: comm.split(0, 2**63)),
        (TypeError, "cannot use", lambda: comm.all_reduce(bytearray(1), 3)),
        (UnicodeEncodeError, "surrogates", lambda: transfer.Agent("\ud800")),
        (ValueError, "takes 64 bytes", lambda: cuda.CUipcEventHandle(b"abc")),
    ]:
        with pytest.raises(kind, match=words) as raised:
            call()
        assert isinstance(raised.value, ignis.InvalidArgumentError)
        assert str(pickle.loads(pickle.dumps(raised.value))) == str(raised.value)
