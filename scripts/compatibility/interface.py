#!/usr/bin/env python3
"""Lists the commands, flags and JSON fields of an `ignis` binary, or checks that it still has a release's.

Usage: interface.py record IGNIS LIST
       interface.py check IGNIS LIST

Flags come from the help text, and JSON fields from running each command. IGNIS_CUDA_DRIVER must name the
stand-in driver. `ignis nd` prints JSON only on Windows, so only its flags are listed.
"""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

# The keys of these objects are names that differ between machines.
KEYED_BY_NAME = ("adapters", "interfaces", "rdma_registration", "settings")
# The types or the contents of these fields differ between machines.
MACHINE_DEPENDENT = ("lock_limit_bytes", "verbs")
JSON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}


def fields(path: str, value: Any) -> Iterator[str]:
    """Yields `path: type` for the value and for everything in it. A null has the type `any`."""
    name = path.rpartition(".")[2]
    if value is None or name in MACHINE_DEPENDENT:
        yield f"{path}: any"
        return
    yield f"{path}: {JSON_TYPES[type(value)]}"
    if isinstance(value, list):
        for item in value:
            yield from fields(f"{path}[]", item)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from fields(f"{path}.{'*' if name in KEYED_BY_NAME else key}", item)


class Binary:
    def __init__(self, path: str) -> None:
        self.path = path

    def output(self, arguments: str, **variables: str) -> str:
        command, environment = [self.path, *arguments.split()], os.environ | variables
        return subprocess.check_output(command, env=environment, text=True, timeout=120)

    def flags(self, command: str = "") -> Iterator[str]:
        name, section = f"ignis{command}", ""
        yield name
        # Each entry of the help text starts with a small indent, and may go on over further lines.
        for entry in re.split(r"\n(?=\S| {2}\S| {6}--)", self.output(f"{command} -h")):
            if not entry.startswith(" "):
                section = entry.strip()
            elif section == "Commands:":
                if (subcommand := entry.split()[0]) != "help":
                    yield from self.flags(f"{command} {subcommand}")
            elif option := re.match(r" +(?:(-\w), )?(--[\w-]+)( <)?", entry):
                short, long, takes_value = option.groups()
                yield f"{name} {long}{' VALUE' if takes_value else ''}"
                if short:
                    yield f"{name} {short} means {long}"
                for default in re.findall(r"\[default: (\w+)\]", entry):
                    yield f"{name} {long} defaults to {default}"
                for values in re.findall(r"\[possible values: (.*?)\]", entry):
                    yield from (f"{name} {long} accepts {value}" for value in values.split(", "))

    def report(self, command: str, options: str = "", **variables: str) -> Iterator[str]:
        return fields(
            f"ignis {command} $", json.loads(self.output(f"{command} {options} --json", **variables))
        )

    def reports(self) -> Iterator[str]:
        yield from self.report("info", RANK="1", WORLD_SIZE="4")
        yield from self.report("info", RANK="one", WORLD_SIZE="4", IGNIS_TIMEOUT="soon")
        yield from self.report("info", IGNIS_CUDA_DRIVER="/no/such/driver")
        for device in ("cpu", "cuda"):
            yield from self.report("bench", f"all-reduce -n 2 -b 40K -e 40K --rounds 1 --device {device}")
        yield from self.report("rdma list")
        soft = "--provider soft --address 127.0.0.1"
        for measure in ("latency", "bandwidth"):
            yield from self.report(f"rdma {measure}", f"{soft} -b 1K -n 20")
        serve = [self.path, *f"rdma serve {soft} --port 0 --json".split()]
        with subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as server:
            assert server.stdout
            greeting = server.stdout.readline()
            server.kill()
        yield from fields("ignis rdma serve $", json.loads(greeting))
        for operation in ("barrier", "send-receive"):
            yield from self.status_of_stuck_job(operation)

    def status_of_stuck_job(self, operation: str) -> Iterator[str]:
        """Stops rank 1 of an endless benchmark, so that the report has a waiting rank and a silent one."""
        rank = f'echo "$RANK $$"; exec "$0" bench {operation} -b 8 -e 8 --rounds 1000000 --no-bind >/dev/null'
        command = [self.path, "run", "-n", "2", "--no-prefix", "--", "sh", "-c", rank, self.path]
        environment = os.environ | {"IGNIS_PEER_TIMEOUT": "120"}
        with (
            tempfile.NamedTemporaryFile() as trace,
            subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as job,
        ):
            try:
                assert job.stdout
                pids = dict(job.stdout.readline().split() for _ in range(2))
                status = f"status {pids['0']} {pids['1']} --wait 1 --trace {trace.name} --json"
                self.poll(status, lambda first: first.get("completed_calls", 0) > 10)
                os.kill(int(pids["1"]), signal.SIGSTOP)
                yield from fields("ignis status $", self.poll(status, lambda first: first.get("waits_for")))
                yield from fields("ignis status --trace $", json.loads(Path(trace.name).read_text()))
            finally:
                job.kill()

    def poll(self, status: str, is_ready: Callable[[Any], object]) -> Any:
        """Returns the first status report in which rank 0 `is_ready`."""
        deadline = time.monotonic() + 60
        while True:
            ran = subprocess.run([self.path, *status.split()], capture_output=True, text=True, timeout=60)
            report = json.loads(ran.stdout) if ran.returncode == 0 else {"communicators": []}
            if any(is_ready(it["ranks"][0]) for it in report["communicators"]):
                return report
            if time.monotonic() > deadline:
                sys.exit(f"`ignis {status}` never showed the job as expected:\n{ran.stdout}{ran.stderr}")
            time.sleep(0.05)


def main() -> None:
    if len(sys.argv) != 4 or sys.argv[1] not in ("record", "check"):
        sys.exit(__doc__)
    action, binary, path = sys.argv[1], Binary(sys.argv[2]), Path(sys.argv[3])
    found = {*binary.flags(), *binary.reports()}
    if action == "record":
        path.write_text("".join(f"{line}\n" for line in sorted(found)))
        return
    found |= {f"{line.rpartition(': ')[0]}: any" for line in found}
    released = path.read_text().splitlines()
    if missing := [line for line in released if line not in found]:
        sys.exit("\n  ".join([f"the command has lost or changed these entries of {path}:", *missing]))
    print(f"all {len(released)} released commands, flags and JSON fields are there")


if __name__ == "__main__":
    main()
