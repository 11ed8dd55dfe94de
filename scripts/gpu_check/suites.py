"""Runs test programs with a process for each test, so that one which hangs has a name and stops no other."""

import os
import re
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import chain, zip_longest

from . import layout
from .check import Check, Settings
from .machine import Machine
from .rows import Failure, Outcome, Result, Row

#: Most tests start up to four processes, and each of those has a context on the GPU.
TESTS_AT_ONCE = min(max((os.cpu_count() or 1) // 2, 4), 8)


@dataclass
class Test:
    group: str
    name: str
    command: Sequence[object]
    settings: Settings | None = None


def rust_tests(check: Check, machine: Machine, program: str, chosen: Callable[[str], bool]) -> None:
    """Runs the tests whose names are `chosen`, except those that need the stand-in."""
    path = check.program(program)

    def names(*options: str) -> list[str]:
        return re.findall(
            r"(?m)^(\S+): test$", check.run([path, "--list", "--format=terse", *options]).replace("\r", "")
        )

    def find() -> list[Test]:
        machine.gpus()
        ignored = names("--ignored")
        return [
            Test(f"{program} tests, {name.split('::')[0]}", name, [path, name, "--exact", "--nocapture"])
            for name in names()
            if chosen(name) and name not in ignored and "stand_in" not in name.split("::")
        ]

    _run_all(check, f"{program} tests", find)


def python_tests(check: Check, machine: Machine, file: str) -> None:
    folder = check.built / layout.PYTHON_TESTS
    # The machine's own pytest, plug-ins and configuration play no part.
    pytest: list[object] = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    pytest += ["-c", os.devnull, "--rootdir", folder, "--confcutdir", folder]
    settings = {
        "PYTHONPATH": os.pathsep.join([str(check.built / layout.PYTEST), check.environment["PYTHONPATH"]]),
        "IGNIS_TEST_GPU": "0" if check.rehearsal else "1",
        "PYTEST_ADDOPTS": "",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        # The ranks are forked, which fails if an import has started the driver to look for a GPU.
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
    }
    group = f"{file}, {'imitated ' if check.rehearsal else ''}CUDA tensors"

    def find() -> list[Test]:
        machine.gpus()
        machine.need_pytorch(machine.tensors)
        listed = check.run([*pytest, "--collect-only", folder / file], settings)
        return [
            Test(group, name, [*pytest, "-s", "-rs", f"{folder / file}::{name}"], settings)
            for name in re.findall(rf"(?m)^{re.escape(file)}::(.+)$", listed)
            if "stand_in" not in name
        ]

    _run_all(check, group, find)


def _run_all(check: Check, title: str, find: Callable[[], list[Test]]) -> None:
    try:
        tests = find()
        if not tests:
            raise Failure(Result.NOT_RUN, "the program has no such tests")
    except Exception as error:
        check.report.add(Row(check.part, title, check.explain(error), 0))
        return
    groups: dict[str, list[Test]] = {}
    for test in tests:
        if check.wants(test.name):
            groups.setdefault(test.group, []).append(test)
    # The groups take turns, so that one whose tests all hang does not use up the others' time.
    turns = list(zip_longest(*groups.values()))
    # `cargo test` runs every test on the stand-in, so a rehearsal needs only one of each group.
    chosen = filter(None, chain(*turns[:1] if check.rehearsal else turns))
    with ThreadPoolExecutor(TESTS_AT_ONCE) as pool:
        list(pool.map(lambda test: check.row(test.name, partial(_run, check, test), test.group), chosen))
    results = {row.outcome.result for row in check.report.rows if row.group in groups}
    if results == {Result.DOES_NOT_APPLY}:
        check.report.add(Row(check.part, f"any of {title}", Outcome(Result.NOT_RUN, "none applies here"), 0))


def _run(check: Check, test: Test) -> Outcome:
    output = check.run(test.command, test.settings)
    if re.search(r"(?m)^(test result: ok\. )?1 passed", output):
        return Outcome()
    if skipped := re.search(r"(?m)^SKIPPED \[1\] .*?: (.+)$", output):
        return Outcome(Result.DOES_NOT_APPLY, skipped[1])
    # Rust's runner exits with 0 after a test that it has ignored or not found.
    raise Failure(Result.NOT_RUN, "the program did not run it", output)
