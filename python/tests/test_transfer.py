"""`ignis.transfer`. The Rust suite tests the paths themselves, and these test what the binding adds."""

import array
import asyncio
import contextlib
import ctypes
import gc
import io
import mmap
import multiprocessing
import os
import pickle
import re
import resource
import runpy
import signal
import sys
import threading
import time
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch

import ignis
from ignis import transfer
from support import TIME_LIMIT, on_processes, run

SIZE = 1 << 20


def pattern(seed, size=SIZE):
    return np.frombuffer(np.random.default_rng(seed).bytes(size), "u1").copy()


@contextlib.contextmanager
def owner_process(**settings):
    """Another process, with `pattern(0)` registered. It answers each note with its bytes, over a pipe."""
    ours, theirs = multiprocessing.Pipe()

    def serve():
        agent, memory = transfer.Agent("owner", **settings), pattern(0)
        region = agent.register(memory, "read_write")
        theirs.send(region.ticket())
        while True:
            note = agent.next_notification(TIME_LIMIT)
            theirs.send((note, note.region == region.id, memory))

    process = multiprocessing.get_context("fork").Process(target=serve)
    process.start()
    theirs.close()
    try:
        yield process, ours.recv(), ours
    finally:
        process.kill()
        process.join()


class Frozen:
    """A transfer with `owner` cannot end until `thaw`, since TCP needs the owner's thread."""

    def __init__(self, owner, ticket, agent):
        self.owner, self.ticket, self.agent, self.remote = owner, ticket, agent, agent.open(ticket)
        self.memory = np.zeros(SIZE, "u1")
        self.mine = agent.register(self.memory, "local")
        os.kill(owner.pid, signal.SIGSTOP)
        os.waitpid(owner.pid, os.WUNTRACED)

    def read(self):
        return self.agent.read(self.mine, self.remote)

    def thaw(self):
        os.kill(self.owner.pid, signal.SIGCONT)


@pytest.fixture
def frozen():
    settings = {"transport": "tcp", "peer_timeout": TIME_LIMIT}
    with owner_process(**settings) as (owner, ticket, _), transfer.Agent(**settings) as agent:
        yield Frozen(owner, ticket, agent)
        owner.kill()


@pytest.fixture
def pair():
    with transfer.Agent("owner") as owner, transfer.Agent("reader") as reader:
        yield owner, reader


def fetch(agent, ticket, pieces=None):
    remote = agent.open(ticket)
    memory = bytearray(remote.size)
    agent.read(agent.register(memory, "local"), remote, pieces).wait()
    return bytes(memory)


@pytest.mark.parametrize("transport, paths", [("auto", {"kernel", "shm"}), ("tcp", {"tcp"})])
def test_scattered_pieces_and_notes_cross_between_processes(transport, paths) -> None:
    places = [np.random.default_rng(seed).permutation(SIZE // 8)[:100_000] for seed in (1, 2)]
    pieces = np.stack([places[0] * 8, places[1] * 8, np.full(100_000, 8)], axis=1)
    with (
        owner_process(transport=transport) as (owner, ticket, answers),
        transfer.Agent("worker", transport=transport) as agent,
    ):
        memory, theirs = pattern(1).view("u8"), pattern(0).view("u8")
        mine, remote, expected = agent.register(memory), agent.open(memoryview(ticket)), memory.copy()
        assert (remote.size, remote.access, mine.size, mine.access) == (SIZE, "read_write", SIZE, "read")
        assert remote.path in paths and "owner" in remote.owner and str(owner.pid) in remote.owner

        assert agent.read(mine, remote, pieces).wait() in paths
        expected[places[0]] = theirs[places[1]]
        assert np.array_equal(memory, expected)

        memory += 1
        theirs[places[1]] += 1
        writing = agent.write(mine, remote, pieces, notify=b"layer 3")
        note, is_of_region, seen = answers.recv()
        assert writing.wait(TIME_LIMIT) in paths and writing.is_done()
        assert note == b"layer 3" and type(note.data) is bytes and note.sender == "worker" and is_of_region
        assert np.array_equal(seen.view("u8"), theirs)


def test_any_contiguous_memory_is_registered_where_it_lies(pair) -> None:
    owner, reader = pair
    kinds = [
        bytearray(48),
        array.array("d", [0] * 6),
        (ctypes.c_int16 * 24)(),
        mmap.mmap(-1, 48),
        np.zeros((2, 3), "M8[s]"),
        np.zeros(4, "i4,>f8"),
        np.zeros((), "S48"),
        torch.zeros(4, 6, dtype=torch.bfloat16),
        torch.zeros(48, dtype=torch.float8_e4m3fn),
        torch.nn.Parameter(torch.zeros(12)),
        torch.zeros(20, requires_grad=True).clone()[8:],
        ignis.PinnedMemory(48),
        ignis.SharedMemory(48),
    ]
    sent = bytes(range(48))
    source = reader.register(sent)
    for memory in kinds:
        with owner.register(memory, "read_write") as region:
            reader.write(source, reader.open(region.ticket())).wait()
            assert fetch(reader, region.ticket()) == sent
        plain = memory.detach().view(torch.uint8).numpy() if isinstance(memory, torch.Tensor) else memory
        assert (plain.tobytes() if isinstance(plain, np.ndarray) else bytes(plain)) == sent, type(memory)

    class OnlyDlpack:
        __dlpack__, __dlpack_device__ = (it := pattern(3, 48)).__dlpack__, it.__dlpack_device__

    assert fetch(reader, (region := owner.register(OnlyDlpack())).ticket()) == pattern(3, 48).tobytes()
    for empty in b"", np.zeros((0, 3)), torch.zeros(0):
        assert fetch(reader, (region := owner.register(empty)).ticket()) == b""


def test_shared_memory_is_mapped(pair) -> None:
    owner, reader = pair
    weights = torch.frombuffer(ignis.SharedMemory(SIZE), dtype=torch.float32)[1024:].fill_(7)
    region, copy = owner.register(weights), torch.zeros_like(weights)
    remote = reader.open(region.ticket())
    assert remote.path == reader.read(reader.register(copy), remote).wait() == "mapped"
    assert copy.equal(weights)


def test_memory_and_settings_that_cannot_be_used_are_refused(pair) -> None:
    owner, _ = pair
    freed = torch.zeros(8)
    freed.untyped_storage().resize_(0)

    class Wrapper(torch.Tensor):
        __torch_dispatch__ = classmethod(lambda *_: NotImplemented)

    for memory, why in [
        (np.zeros((4, 4))[:, 1], "contiguous"),
        (torch.zeros(4, 4).T, "contiguous"),
        (np.array([None]), "objects"),
        ([1, 2], "buffer protocol"),
        (torch.zeros(4, device="meta"), "on meta"),
        (torch.zeros(4).to_sparse(), "sparse"),
        (torch.zeros(4, dtype=torch.cfloat).conj(), "conjugated"),
        (freed, "storage"),
        (torch.Tensor._make_wrapper_subclass(Wrapper, (8,)), "no data"),
    ]:
        with pytest.raises(ignis.InvalidArgumentError, match=why):
            owner.register(memory)
    with pytest.raises(ignis.InvalidArgumentError, match="read-only"):
        owner.register(b"constant", "write")
    with pytest.raises(ignis.InvalidArgumentError, match="use read, write, read_write, local"):
        owner.register(b"", "all")
    for typed in " Read-Write ", "READ WRITE", "read/write", "readwrite":
        assert owner.register(bytearray(1), typed).access == "read_write"
    with pytest.raises(ignis.InvalidArgumentError, match="pigeon"):
        transfer.Agent(transport="pigeon")
    with pytest.raises(TypeError, match="colour"):
        transfer.Agent(colour="red")


def test_pieces_may_be_any_integer_array_or_sequence(pair) -> None:
    owner, reader = pair
    region, rows = owner.register(b"abcdefgh"), [(0, 6, 2), (5, 1, 3)]
    table = np.array(rows)
    unaligned = np.frombuffer(b"\0" + table.tobytes(), table.dtype, offset=1).reshape(2, 3)
    for pieces in [
        rows,
        tuple(map(list, rows)),
        iter(rows),
        list(table),
        *(table.astype(kind) for kind in "i1 u1 i2 >u2 >i4 u4 >i8 u8 O".split()),
        np.asfortranarray(table),
        table[::-1],
        np.repeat(table, 2, axis=1)[:, ::2],
        unaligned,
        (ctypes.c_int32 * 3 * 2)(*rows),
        torch.tensor(rows, dtype=torch.int32),
        torch.tensor(rows).T.contiguous().T,
    ]:
        assert fetch(reader, region.ticket(), pieces) == b"gh\0\0\0bcd", pieces
    for nothing in [], np.array([]), np.zeros((0, 3), int):
        assert fetch(reader, region.ticket(), nothing) == bytes(8)


def test_bad_pieces_are_named(pair) -> None:
    owner, reader = pair
    region, too_many = owner.register(b"abcdefgh"), f"at most {transfer.MOST_PIECES} pieces, not {1 << 40}"
    for pieces, why in [
        ([(0, 0, 1), (0, -1, 1)], "remote offset of piece 1 is -1"),
        (np.array([(0, 0, 1), (0, 0, -2)], "i1"), "length of piece 1 is -2"),
        (torch.tensor([(-3, 0, 1)]), "local offset of piece 0 is -3"),
        ([(0, 0, 1.0)], "length of piece 0 is 1.0"),
        ([(1 << 64, 0, 1)], "local offset of piece 0"),
        (np.zeros((1, 3)), "array of f64"),
        (np.zeros((1, 3), bool), "array of bool"),
        (torch.zeros(1, 3, dtype=torch.bfloat16), "is 0.0"),
        (np.zeros((3, 2), int), r"shape \[3, 2\]"),
        (np.zeros(3, int), r"shape \[3\]"),
        ((0, 0, 1), "piece 0 is 0"),
        ([(0, 1)], r"piece 0 is \(0, 1\)"),
        ([{0, 1, 2}], "give rows"),
        (5, "give rows"),
        (np.broadcast_to([0, 0, 1], (1 << 40, 3)), too_many),
        (torch.tensor([0, 0, 1]).expand(1 << 40, 3), too_many),
        (range(1 << 40), too_many),
    ]:
        with pytest.raises(ignis.InvalidArgumentError, match=why):
            fetch(reader, region.ticket(), pieces)


def test_each_refusal_has_its_own_exception(pair) -> None:
    owner, reader = pair
    memory = bytearray(b"abcdefgh")
    region, mine = owner.register(memory), reader.register(bytearray(8), "local")
    remote = reader.open(region.ticket())

    def refused(kind, attempt):
        with pytest.raises(ignis.Error) as caught:
            attempt()
        assert type(caught.value) is kind and type(pickle.loads(pickle.dumps(caught.value))) is kind

    refused(ignis.InvalidTicketError, lambda: reader.open(region.ticket()[:-1]))
    refused(ignis.AccessDeniedError, lambda: reader.write(mine, remote))
    refused(ignis.AccessDeniedError, lambda: reader.read(reader.register(bytes(8)), remote))
    refused(ignis.OutOfBoundsError, lambda: reader.read(mine, remote, [(0, 4, 5)]))
    refused(ignis.OutOfBoundsError, lambda: region.view(4, 9))
    refused(ignis.InvalidArgumentError, lambda: region.take_back(-1))
    refused(ignis.InvalidArgumentError, lambda: owner.read(mine, remote))
    long_note = bytes(transfer.LONGEST_NOTE + 1)
    refused(ignis.InvalidArgumentError, lambda: reader.read(mine, remote, notify=long_note))
    refused(ignis.TimedOutError, lambda: owner.next_notification(0))
    region.revoke()
    refused(ignis.RevokedError, lambda: reader.read(mine, remote).wait())
    refused(ignis.RevokedError, region.take_back)
    reader.close()
    refused(ignis.UsageError, lambda: reader.register(memory))
    refused(ignis.UsageError, reader.next_notification)
    assert memory == b"abcdefgh"


def test_bytes_that_are_taken_back_or_viewed_are_kept_from_peers(pair) -> None:
    owner, reader = pair
    memory = np.zeros(4, "u4")
    region, mine = owner.register(memory, "read_write"), reader.register(bytearray(16), "local")
    remote = reader.open(region.ticket())
    with region.take_back(4, 8) as claim:
        memory[1] = 7
        reader.read(mine, remote, [(0, 0, 4), (8, 8, 8)]).wait()
        with pytest.raises(ignis.InUseError):
            reader.read(mine, remote, [(0, 7, 1)]).wait()
    with pytest.raises(ignis.UsageError, match="exposed"), claim:
        pass
    with region.view():
        assert fetch(reader, region.ticket()) == memory.tobytes()
        with pytest.raises(ignis.InUseError):
            reader.write(mine, remote).wait()
    assert memory[1] == 7
    region.take_back()  # Dropping it exposes the bytes.
    reader.write(mine, remote).wait()
    assert not memory.any()


def test_a_region_holds_its_array_until_it_is_revoked_or_dropped(pair) -> None:
    owner, reader = pair
    memory, pinned = bytearray(8), ignis.PinnedMemory(8)
    region, other = owner.register(memory), owner.register(pinned)
    with pytest.raises(BufferError):
        memory.clear()
    with pytest.raises(ignis.InUseError):
        pinned.free()
    with owner.register(tensor := torch.zeros(2)), pytest.raises(RuntimeError, match="not resizable"):
        tensor.resize_(1000)
    ticket = other.ticket()
    region.revoke()
    region.revoke()
    del other
    memory.clear()
    pinned.free()
    with pytest.raises(ignis.RevokedError):
        reader.open(ticket)


def test_a_wait_that_times_out_leaves_the_transfer_running(frozen) -> None:
    reading = frozen.read()
    with pytest.raises(ignis.TimedOutError, match="runs on"):
        reading.wait(0.01)
    assert not reading.is_done()
    frozen.thaw()
    assert reading.wait() == "tcp" and np.array_equal(frozen.memory, pattern(0))


def test_a_transfer_ends_when_it_is_cancelled_or_its_owner_dies(frozen) -> None:
    reading = frozen.read()
    reading.cancel()
    with pytest.raises(ignis.CancelledError):
        reading.wait()
    reading = frozen.read()
    frozen.owner.kill()
    with pytest.raises(ignis.PeerLostError, match="owner"):
        reading.wait()


def test_a_dropped_transfer_runs_on_and_then_lets_go_of_its_array(frozen) -> None:
    agent, base = frozen.agent, np.zeros(SIZE, "u1")
    memory = memoryview(base)
    alive = weakref.ref(memory)
    agent.read(agent.register(memory), frozen.remote)
    del memory
    assert alive() is not None
    frozen.thaw()
    deadline = time.monotonic() + TIME_LIMIT
    while alive() is not None and time.monotonic() < deadline:
        frozen.read().wait()
    assert alive() is None and np.array_equal(base, pattern(0))


def test_waits_release_the_gil_and_end_at_ctrl_c(frozen, request) -> None:
    # A job that a shell has put in the background starts with the signal ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    agent, reading = frozen.agent, frozen.read()
    for wait in reading.wait, agent.next_notification, lambda: agent.open(frozen.ticket):
        timer = threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            wait()
        timer.join()
    frozen.thaw()
    assert reading.wait() == "tcp" and agent.open(frozen.ticket).size == SIZE


def test_an_owner_serves_while_its_gil_is_held() -> None:
    (tickets, sending), (done, finishing) = multiprocessing.Pipe(), os.pipe()

    def body(rank):
        agent = transfer.Agent(transport="tcp")
        if rank == 0:
            region = agent.register(pattern(0))
            ticket = region.ticket()
            # Calls through PyDLL keep the GIL.
            libc = ctypes.PyDLL(None)
            sending.send(ticket)
            return libc.read(done, ctypes.create_string_buffer(1), 1) == 1
        try:
            return fetch(agent, tickets.recv()) == pattern(0).tobytes()
        finally:
            os.write(finishing, b"!")

    assert on_processes(2, body) == [True, True]


class LoopWithoutReaders(asyncio.SelectorEventLoop):
    """Like Windows's default loop."""

    def add_reader(self, *_):
        raise NotImplementedError


@pytest.mark.parametrize("loop", [asyncio.SelectorEventLoop, LoopWithoutReaders])
def test_many_transfers_are_awaited_with_no_more_threads(frozen, loop) -> None:
    async def main():
        agent, threads = frozen.agent, len(os.listdir("/proc/self/task"))
        reads = [agent.read(frozen.mine, frozen.remote, [(at, at, 4096)]) for at in range(0, SIZE, 4096)]

        async def again():
            return await reads[0]

        everything = asyncio.gather(*reads, again())
        opening = asyncio.create_task(agent.open_async(frozen.ticket))
        await asyncio.sleep(0.01)
        assert not everything.done() and not opening.done()
        assert len(os.listdir("/proc/self/task")) <= threads
        frozen.thaw()
        assert set(await everything) == {"tcp"} and (await opening).size == SIZE
        with pytest.raises(ignis.InvalidTicketError):
            await agent.open_async(b"nonsense")

    with asyncio.Runner(loop_factory=loop) as runner:
        runner.run(asyncio.wait_for(main(), TIME_LIMIT))
    assert np.array_equal(frozen.memory, pattern(0))


def test_cancelling_a_task_cancels_its_transfer(frozen) -> None:
    reading = frozen.read()
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(reading, 0.05))
    with pytest.raises(ignis.CancelledError):
        reading.wait(0)


def test_notes_are_awaited_and_a_cancelled_wait_loses_none(pair) -> None:
    owner, reader = pair
    region, mine = owner.register(b"x"), reader.register(bytearray(1))

    async def main():
        remote = await reader.open_async(region.ticket())
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(owner.notification(), 0.01)
        waits = [asyncio.create_task(owner.notification()) for _ in range(3)]
        await asyncio.sleep(0)
        for note in b"", bytearray(b"two"):
            await reader.read(mine, remote, [], notify=note)
        owner.close()
        return await asyncio.gather(*waits, return_exceptions=True)

    outcomes = asyncio.run(asyncio.wait_for(main(), TIME_LIMIT))
    assert sorted(it for it in outcomes if not isinstance(it, ignis.UsageError)) == [b"", b"two"]


def test_an_event_loop_leaves_no_descriptor_behind(pair) -> None:
    async def main():
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(pair[0].notification(), 0.001)

    counts = []
    for _ in range(10):
        asyncio.run(main())
        gc.collect(1)
        counts.append(len(os.listdir("/proc/self/fd")))
    assert counts[-1] < counts[1] + 8


def test_a_forked_child_gets_errors_and_leaves_its_parent_alone(frozen) -> None:
    agent, reading = frozen.agent, frozen.read()

    def child(_):
        for attempt in (
            frozen.read,
            reading.wait,
            frozen.mine.revoke,
            frozen.mine.take_back,
            agent.next_notification,
            lambda: agent.register(b""),
            lambda: agent.open(frozen.ticket),
            lambda: asyncio.run(agent.notification()),
            lambda: asyncio.run(asyncio.wait_for(reading, TIME_LIMIT)),
        ):
            with pytest.raises(ignis.UsageError, match="forked"):
                attempt()
        reading.cancel()
        agent.close()
        region = transfer.Agent().register(b"mine")
        return fetch(transfer.Agent(), region.ticket())

    assert on_processes(1, child) == [b"mine"]
    frozen.thaw()
    assert reading.wait() == "tcp" and np.array_equal(frozen.memory, pattern(0))


def test_the_interpreter_exits_cleanly_with_everything_open() -> None:
    program = """if True:
        import sys, threading
        from ignis import transfer
        assert "asyncio" not in sys.modules
        owner, reader = transfer.Agent(transport="tcp"), transfer.Agent(transport="tcp")
        region, mine = owner.register(bytes(1 << 24)), reader.register(bytearray(1 << 24))
        remote, claim = reader.open(region.ticket()), region.view()
        threading.Thread(target=reader.next_notification, daemon=True).start()
        kept = [reader.read(mine, remote) for _ in range(1000)][::2]
    """
    lines = run(sys.executable, "-W", "error", "-c", program).stderr.splitlines()
    # The exit may cut off transfers, and nothing else is worth a word.
    assert len(lines) <= 1 and all("a transfer that nobody waited for has failed" in line for line in lines)


def test_the_example_gives_workers_that_come_and_go_the_trainers_tokens() -> None:
    def trainer(_):
        sys.argv = [str(Path(__file__).parents[1] / "examples/weight_updates.py"), "--steps", "12"]
        with contextlib.redirect_stdout(io.StringIO()) as output:
            runpy.run_path(sys.argv[0], run_name="__main__")
        return output.getvalue()

    (output,) = on_processes(1, trainer)
    rollouts = re.findall(r"worker-(.) with version (\d+): (.*)", output)
    versions = {name: [int(it[1]) for it in rollouts if it[0] == name] for name in "abc"}
    assert versions["a"][-1] <= 6 <= versions["c"][0] and versions["b"][-1] == versions["c"][-1] == 12
    assert rollouts[0][2] != rollouts[-1][2] == "'The trainer publ'"


def test_a_registered_tensor_cannot_be_moved_to_shared_memory(pair) -> None:
    owner, tensor = pair[0], torch.full((1024,), 3.0)
    address, regions = tensor.data_ptr(), [owner.register(tensor), owner.register(tensor[8:])]
    for region in regions:
        # A queue pickles its items so.
        for move in tensor.share_memory_, lambda: multiprocessing.reduction.ForkingPickler.dumps(tensor):
            with pytest.raises(ignis.InUseError, match="before you register"):
                move()
        assert tensor.data_ptr() == address
        region.revoke()
    with owner.register(tensor.share_memory_()):
        assert multiprocessing.reduction.ForkingPickler.dumps(tensor)


def test_a_failure_that_nobody_waits_for_is_printed_once(pair, capfd) -> None:
    owner, user = pair
    region, mine = owner.register(pattern(0), "write"), user.register(pattern(1), "local")
    remote = user.open(region.ticket())
    with region.view():
        with pytest.raises(ignis.InUseError):
            user.write(mine, remote).wait()
        assert "warning" not in capfd.readouterr().err
        user.write(mine, remote)
        user.write(mine, remote)
        user.write(mine, remote, []).wait()
    assert capfd.readouterr().err.count("that nobody waited for has failed") == 1


def test_many_short_pieces_are_read_through_the_ring(pair) -> None:
    owner, user = pair
    memory = np.zeros(SIZE, "u1")
    region, mine = owner.register(pattern(0)), user.register(memory, "local")
    pieces = [(start, start, 64) for start in range(0, SIZE, 128)]
    assert user.read(mine, user.open(region.ticket()), pieces).wait() == "shm"
    assert (memory.reshape(-1, 128)[:, :64] == pattern(0).reshape(-1, 128)[:, :64]).all()


@pytest.mark.parametrize("spare", [1, 2])
def test_an_owner_that_is_out_of_descriptors_is_not_called_dead(spare, capfd) -> None:
    ours, theirs = multiprocessing.Pipe()

    def serve():
        region = transfer.Agent("owner").register(pattern(0))
        held = [os.open(os.devnull, os.O_RDONLY)]
        resource.setrlimit(resource.RLIMIT_NOFILE, (held[0] + 256,) * 2)
        with contextlib.suppress(OSError):
            while True:
                held.append(os.dup(held[0]))
        for descriptor in held[:spare]:
            os.close(descriptor)
        theirs.send(region.ticket())
        theirs.recv()

    process = multiprocessing.get_context("fork").Process(target=serve)
    process.start()
    try:
        with pytest.raises(ignis.UnreachableError, match='"owner".* cannot take another peer.*ulimit -n'):
            transfer.Agent().open(ours.recv())
    finally:
        process.kill()
        process.join()
    assert "is turning peers away" in capfd.readouterr().err
