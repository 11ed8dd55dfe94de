"""`ignis.spawn`: its results, its errors, and that it leaves no process."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import pytest

import ignis
import spawned
from support import TIME_LIMIT

ENVIRONMENT = os.environ | {"PYTHONPATH": str(Path(__file__).parent)}


def until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_running(process: str) -> bool:
    with contextlib.suppress(OSError):
        return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def test_it_passes_arguments_and_settings_and_returns_each_result(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.delenv("IGNIS_INTERFACE")
    results = ignis.spawn(spawned.sums, 3, (10, bytes(1 << 20)), timeout=77)
    assert results == [(rank, 30, 77, 1 << 20) for rank in range(3)]
    assert not multiprocessing.active_children()


def test_it_raises_the_real_failure_and_ends_the_other_ranks() -> None:
    with pytest.raises(ignis.SpawnError, match="^rank 2 raised ZeroDivisionError: the real cause") as raised:
        ignis.spawn(spawned.fails, 3, ["late"])
    assert 'spawned.py", line' in str(raised.value) and "echo" not in str(raised.value)
    assert raised.value.ranks == (2,) and isinstance(raised.value.__cause__, ZeroDivisionError)
    assert not multiprocessing.active_children()


@pytest.mark.parametrize(
    ("how", "words"),
    [
        ("exit", "^rank 1 raised SystemExit: 3"),
        ("kill", "^rank 1 (was killed by SIGKILL|exited with code 9) before the function had returned"),
        ("return", "^rank [01] raised .*rank 1"),
    ],
)
def test_it_names_a_rank_that_leaves(how: str, words: str) -> None:
    with pytest.raises(ignis.SpawnError, match=f"(?s){words}"):
        ignis.spawn(spawned.fails, 2, [how])


def test_what_cannot_be_sent_is_explained() -> None:
    with pytest.raises(ignis.InvalidArgumentError, match="lambda.* at the top level"):
        ignis.spawn(lambda comm: 0, 2)
    for size in (0, 1025, 2.0):
        with pytest.raises(ignis.InvalidArgumentError, match="from 1 to 1024"):
            ignis.spawn(spawned.sums, size)
    with pytest.raises(ignis.SpawnError, match="rank 0 returned something that cannot be pickled"):
        ignis.spawn(spawned.returns_a_lambda, 1)


@pytest.mark.parametrize(
    ("program", "words"),
    [
        ("def f(comm): pass\nignis.spawn(f, 2)", 'put the call under `if __name__ == "__main__":`'),
        ("if __name__ == '__main__':\n def f(comm): pass\n ignis.spawn(f, 2)", "at the top level"),
    ],
    ids=["no guard", "defined under the guard"],
)
def test_a_mistake_in_the_main_module_is_explained_once(program: str, words: str, tmp_path: Path) -> None:
    (script := tmp_path / "script.py").write_text(f"import ignis\n{program}\n")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=TIME_LIMIT)
    assert done.returncode == 1 and done.stderr.count(words) == 1, done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("number", ["SIGINT", "SIGKILL"])
def test_the_ranks_end_with_their_parent(number: str, tmp_path: Path) -> None:
    path = tmp_path / "ids"
    program = (
        "import signal, sys, ignis, spawned; signal.signal(signal.SIGINT, signal.default_int_handler); "
        "ignis.spawn(spawned.never_ends, 2, sys.argv[1:])"
    )
    parent = subprocess.Popen([sys.executable, "-c", program, path], env=ENVIRONMENT, start_new_session=True)
    try:
        until(lambda: path.exists() and path.read_text().endswith("\n"))
        ranks = path.read_text().split()
        assert all(map(is_running, ranks))
        parent.send_signal(getattr(signal, number))
        assert parent.wait(TIME_LIMIT) == -getattr(signal, number)
        until(lambda: not any(map(is_running, ranks)))
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(parent.pid, signal.SIGKILL)
