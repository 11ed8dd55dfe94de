"""On the `soft` provider, over loopback."""

import gc
import pickle
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest

import ignis
from ignis import rdma
from ignis.rdma import Access, CompletionCode


class Pair(NamedTuple):
    adapter: rdma.Adapter
    client: rdma.QueuePair
    server: rdma.QueuePair
    client_cq: rdma.CompletionQueue
    server_cq: rdma.CompletionQueue


@pytest.fixture
def pair() -> Iterator[Pair]:
    with rdma.Adapter("127.0.0.1", provider="soft") as adapter:
        queues = [adapter.create_completion_queue() for _ in range(2)]
        client, server = (adapter.create_queue_pair(cq, cq) for cq in queues)
        with adapter.listen() as listener, ThreadPoolExecutor() as pool:
            reply = pool.submit(adapter.create_connector().connect, client, listener.address, b"knock")
            request = listener.next_request()
            request.accept(server, request.private_data.upper())
            assert reply.result() == b"KNOCK" and client.connected
        yield Pair(adapter, client, server, queues[0], queues[1])


def test_providers_say_why_they_are_missing(pair: Pair) -> None:
    assert rdma.available("soft") and "soft" in {adapter["provider"] for adapter in rdma.adapters()}
    assert ("Winsock" if sys.platform == "win32" else "Windows") in str(rdma.load_error("networkdirect"))
    assert pair.adapter.query() is pair.adapter.query() and pair.adapter.query()["max_sge"] > 1
    assert pair.adapter.info is pair.adapter.query()
    assert pair.client_cq.depth == 256
    with pytest.raises(ValueError, match="pigeon"):
        rdma.available("pigeon")
    with pytest.raises(ValueError, match="depth"):
        pair.adapter.create_completion_queue(-1)


def test_send_and_receive(pair: Pair) -> None:
    memory = bytearray(b"hello" + bytes(11))
    region = pair.adapter.register_memory(memory)
    for index, source in enumerate([region.slice(5), b"world"]):
        pair.server.receive(region.slice(5, 5 + 5 * index), id=7)
        pair.client.send(source, id=8)  # type: ignore[arg-type]
        received, sent = pair.server_cq.wait(), pair.client_cq.wait()
        assert (received.id, received.operation, received.status, received.result()) == (
            7,
            "receive",
            "success",
            5,
        )
        assert sent.id == 8
    assert memory == b"hellohelloworld\0" and pair.client_cq.poll() is None
    with pytest.raises(TimeoutError):
        pair.client_cq.wait(0.01)


def test_queue_pairs_share_a_receive_queue(pair: Pair) -> None:
    adapter, cq, memory = pair.adapter, pair.server_cq, bytearray(6)
    assert adapter.info["max_shared_receive_depth"] >= 3
    with pytest.raises(ValueError, match="depth"):
        adapter.create_shared_receive_queue(cq, 0)
    region = adapter.register_memory(memory)
    with adapter.create_shared_receive_queue(cq, 3) as shared, adapter.listen() as listener:
        for index in range(shared.depth):
            shared.receive(region.slice(2, 2 * index), id=index)
        for index, message in enumerate([b"ab", b"cd"]):
            client = adapter.create_queue_pair(pair.client_cq, pair.client_cq)
            with shared.create_queue_pair(cq) as server, ThreadPoolExecutor() as pool:
                reply = pool.submit(adapter.create_connector().connect, client, listener.address)
                listener.next_request().accept(server)
                reply.result()
                client.send(message)
                received = cq.wait()
                assert (received.id, received.queue_pair, received.result()) == (index, server.id, 2)
    left = cq.wait()
    assert (left.id, left.queue_pair, left.status) == (2, None, "flushed")
    region.deregister()
    assert memory == b"abcd\0\0"


def test_write_and_read_until_the_token_is_withdrawn(pair: Pair) -> None:
    exposed, local = ignis.PinnedMemory(64), bytearray(b"ping\0\0\0\0")
    target = pair.adapter.register_memory(exposed, flags=Access.REMOTE_READ | Access.REMOTE_WRITE)
    region = pair.adapter.register_memory(local)
    remote = pickle.loads(pickle.dumps(target.remote_access_info()))
    assert (remote.address, remote.size) == (exposed.host_ptr, 64)
    assert rdma.RemoteRegion.from_bytes(bytes(remote)) == remote
    pair.client.write(region.slice(4), remote.slice(offset=10))
    pair.client.read(region.slice(offset=4), remote.slice(4, 10))
    assert [pair.client_cq.wait().status for _ in range(2)] == ["success"] * 2
    assert (exposed.read(4, 10), bytes(local)) == (b"ping", b"pingping")

    for _ in range(2):
        target.deregister()
    with pytest.raises(ignis.UsageError, match="not registered"):
        target.remote_access_info()
    pair.client.read(region, remote)
    with pytest.raises(ignis.RdmaError):
        pair.client_cq.wait().result()
    for _ in range(2):
        target.register()
    assert target.registered and target.buffer is exposed


def test_posted_memory_cannot_be_freed_even_if_its_region_is_dropped(pair: Pair) -> None:
    memory = ignis.PinnedMemory(64)
    region = pair.adapter.register_memory(memory, 32)
    pair.server.receive(region)
    for release in (region.deregister, memory.free):
        with pytest.raises(ignis.InUseError):
            release()
    del region, release
    gc.collect()
    with pytest.raises(ignis.InUseError):
        memory.free()
    pair.server.close()
    assert pair.server_cq.wait().status == "flushed"
    pair.adapter.close()
    memory.free()


def test_close_releases_everything_and_children_then_raise(pair: Pair) -> None:
    memory = ignis.PinnedMemory(64)
    region = pair.adapter.register_memory(memory)
    pair.server.receive(region)
    for _ in range(2):
        pair.adapter.close()
    assert pair.adapter.closed and not region.registered
    for use in (pair.client_cq.poll, region.register, lambda: pair.client.send(b"x"), pair.adapter.listen):
        with pytest.raises(ignis.UsageError):
            use()
    memory.free()


def test_bad_ranges_are_refused(pair: Pair) -> None:
    region = pair.adapter.register_memory(bytearray(8))
    for attempt in (
        lambda: region.slice(1, -1),
        lambda: region.slice(9),
        lambda: pair.adapter.register_memory(bytearray(8), 9),
        lambda: pair.adapter.register_memory(b"read-only"),
        lambda: pair.adapter.register_memory(bytearray(8), flags=64),
        lambda: pair.client.receive(bytearray(8)),  # type: ignore[arg-type]
    ):
        with pytest.raises(ignis.InvalidArgumentError):
            attempt()


def test_a_region_with_the_default_flags_names_those_that_peers_need(pair: Pair) -> None:
    with pytest.raises(ignis.InvalidArgumentError, match=r"flags=Access\.REMOTE_READ.*register_memory"):
        pair.adapter.register_memory(bytearray(8)).remote_access_info()


def test_types_and_codes_have_their_numbers() -> None:
    assert (rdma.QueuePairType.SEND_RECEIVE, rdma.QueuePairType.RDMA) == (0, 1)
    names = ["SUCCESS", "FLUSHED", "LOCAL_ERROR", "TRANSPORT_ERROR", "RECEIVER_NOT_READY"]
    assert [CompletionCode(number).name for number in range(5)] == names


def test_a_completion_has_the_class_of_its_status(pair: Pair) -> None:
    region = pair.adapter.register_memory(bytearray(8), flags=Access.REMOTE_READ)
    remote = region.remote_access_info()
    pair.client.receive(region)
    pair.client.read(region.slice(4), remote.slice(4, 4))
    assert pair.client_cq.wait().code is CompletionCode.SUCCESS
    pair.client.write(region, remote)
    done = {it.operation: it for it in (pair.client_cq.wait(), pair.client_cq.wait())}
    assert done["receive"].code is CompletionCode.FLUSHED
    assert (done["write"].status, done["write"].code) == ("access_denied", CompletionCode.TRANSPORT_ERROR)
    with pytest.raises(ignis.RdmaError) as caught:
        done["write"].result()
    # `soft` has no statuses of its own.
    assert (caught.value.code, caught.value.code_name) == (None, None)


def test_a_send_with_no_receive_has_a_class_of_its_own(pair: Pair) -> None:
    pair.client.send(b"early")
    assert pair.client_cq.wait().code is CompletionCode.RECEIVER_NOT_READY
