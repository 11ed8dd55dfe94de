"""IGNIS_REPLACE_GLOO, and that Ignis changes nothing without it. Each test starts Python anew."""

import json
import socket
import sys
import textwrap

import pytest

from ignis.torch._features import HAS_PYTHON_BACKENDS
from support import run

# Two ranks that know nothing of Ignis run `body`, and each prints what it returns.
PROGRAM = """
import json, os, sys, tempfile, torch, torch.distributed as dist, torch.multiprocessing as mp

def init(rank, backend):
    init.count = getattr(init, "count", 0) + 1
    dist.init_process_group(backend, f"file://{{folder}}/{{init.count}}", rank=rank, world_size=2)

def server(group=None):
    dist.all_reduce(total := torch.ones(1), group=group)
    assert total.item() == 2
    return type((group or dist.group.WORLD)._get_backend(torch.device("cpu"))).__module__.split(".")[0]

def body(rank):
{body}

def main(rank):
    os.write(1, json.dumps(body(rank)).encode() + b"\\n")

with tempfile.TemporaryDirectory() as folder:
    mp.start_processes(main, nprocs=2, start_method="fork")
"""


def on_two_ranks(body, **variables):
    """Returns what both ranks returned, and the lines that Ignis wrote."""
    done = run(sys.executable, "-c", PROGRAM.format(body=textwrap.indent(body, "    ")), **variables)
    first, second = map(json.loads, done.stdout.splitlines()[-2:])
    assert first == second
    return first, [line for line in done.stderr.splitlines() if "ignis:" in line]


DESCRIBE = """
found = []
for backend in ("gloo", None, "cpu:gloo"):
    init(rank, backend)
    for group in (dist.group.WORLD, dist.new_group(), dist.new_group(backend="gloo")):
        names = [dist.get_backend(group), dist.get_backend_config(group), group.name()]
        found.append([server(group), *names])
    if backend == "gloo":
        dist.monitored_barrier()
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
        model(torch.tensor([float(rank)])).backward()
        assert model.module.weight.grad.item() == 0.5
    dist.destroy_process_group()
return found
"""


def test_groups_that_ask_for_gloo_get_ignis_only_with_the_variable_and_keep_their_names():
    without_ignis, _ = on_two_ranks(DESCRIBE, TORCH_DEVICE_BACKEND_AUTOLOAD="0")
    assert on_two_ranks(DESCRIBE, IGNIS_REPLACE_GLOO="Off") == (without_ignis, [])
    replaced, lines = on_two_ranks(DESCRIBE, IGNIS_REPLACE_GLOO=" Yes ")
    assert {row[0] for row in without_ignis} == {"torch"} and {row[0] for row in replaced} == {"ignis"}
    assert [row[1:3] for row in replaced] == [row[1:3] for row in without_ignis]
    assert {row[3] for row in replaced} == {"gloo"}
    assert len(lines) == 1 and "IGNIS_REPLACE_GLOO" in lines[0]


def test_a_group_ends_with_a_receive_posted_as_on_gloo():
    body = """
init(rank, "gloo")
group = dist.new_group()
if rank == 0:
    work = dist.irecv(torch.ones(1), 1, group)
    dist.destroy_process_group(group)
return server()
"""
    assert on_two_ranks(body, IGNIS_REPLACE_GLOO="1")[0] == "ignis"


def test_gloos_variable_may_exclude_interfaces():
    body = """
init(rank, "ignis")
total = torch.ones(1)
dist.all_reduce(total)
return total.item()
"""
    # Every interface of a usual host is excluded, which leaves loopback.
    excluded = ",".join(["^lo", "docker", *(name for _, name in socket.if_nameindex())])
    assert on_two_ranks(body, GLOO_SOCKET_IFNAME=excluded, IGNIS_INTERFACE="")[0] == 2


@pytest.mark.parametrize(("token", "outcome"), [("secret", "ignis"), ("", "no secret")])
def test_an_encrypted_group_needs_a_token(token, outcome):
    body = """
try:
    init(rank, "gloo")
except dist.DistError as error:
    return "no secret" if "IGNIS_TOKEN" in str(error) else str(error)
return server()
"""
    settings = {"IGNIS_REPLACE_GLOO": "1", "IGNIS_ENCRYPT": "1", "IGNIS_TRANSPORT": "tcp"}
    assert on_two_ranks(body, IGNIS_TOKEN=token, **settings)[0] == outcome


def test_an_unknown_interface_is_blamed_on_the_variable_that_named_it():
    body = """
try:
    init(rank, "ignis")
except dist.DistError as error:
    return "GLOO_SOCKET_IFNAME" in str(error) and "IGNIS_INTERFACE" not in str(error)
"""
    assert on_two_ranks(body, GLOO_SOCKET_IFNAME="nope0", IGNIS_INTERFACE="")[0]


def test_another_device_keeps_its_backend():
    body = """
def other(store, rank, size, timeout):
    return dist.ProcessGroupGloo(store, rank, size, timeout)
dist.Backend.register_backend("other", other, devices=["cuda"])
init(rank, "cpu:gloo,cuda:other")
return [server(), type(dist.group.WORLD._get_backend(torch.device("cuda"))).__module__.split(".")[0]]
"""
    servers, lines = on_two_ranks(body, IGNIS_REPLACE_GLOO="1")
    assert servers == ["ignis" if HAS_PYTHON_BACKENDS else "torch", "torch"]
    assert len(lines) == 1 and ("2.14" in lines[0]) != HAS_PYTHON_BACKENDS


def test_a_value_that_cannot_be_read_fails_the_group_and_not_the_import():
    body = """
try:
    init(rank, "gloo")
except ValueError as error:
    return str(error)
"""
    message, _ = on_two_ranks(body, IGNIS_REPLACE_GLOO="maybe")
    assert message == "cannot use IGNIS_REPLACE_GLOO='maybe': use 1 or 0"


def test_the_log_has_one_line_with_the_ranks_hosts_and_links():
    _, lines = on_two_ranks("init(rank, 'ignis'); server(); dist.destroy_process_group()", IGNIS_LOG="info")
    assert len(lines) == 1 and lines[0].endswith("2 ranks on 1 host; links: shm")


@pytest.mark.parametrize("replaces", ["0", "1"])
def test_a_broken_package_does_not_break_import_torch(tmp_path, replaces):
    (tmp_path / "ignis.py").write_text("raise SystemExit('ignis was imported')")
    program = "import torch.distributed as dist; assert dist.Backend.IGNIS"
    run(sys.executable, "-c", program, PYTHONPATH=str(tmp_path), IGNIS_REPLACE_GLOO=replaces)


def test_a_failed_registration_is_only_reported(monkeypatch, caplog):
    import _ignis_autoload

    monkeypatch.setattr(_ignis_autoload, "register", lambda: 1 / 0)
    _ignis_autoload.autoload()
    assert "cannot register" in caplog.text


SHORTER = """
init(rank, "gloo")
found, sent = [], [torch.tensor([1.0, 2.0]), torch.zeros(0), torch.tensor([1, 2, 3], dtype=torch.uint8)]
for message in [*sent, torch.ones(20_000, dtype=torch.int32)]:
    for receive in (lambda it: dist.recv(it, 0), dist.recv, lambda it: dist.irecv(it, 0).wait()):
        room = torch.full((message.numel() + 2,), 9.0)
        receive(room) if rank else dist.send(message, 1)
        dist.broadcast(room, 1)
        found.append(room.view(torch.int32)[[0, 1, -2, -1]].tolist())
dist.destroy_process_group()
return found
"""


def test_a_receive_takes_a_shorter_message_of_any_type_as_gloos_does():
    assert on_two_ranks(SHORTER, IGNIS_REPLACE_GLOO="1")[0] == on_two_ranks(SHORTER)[0]
