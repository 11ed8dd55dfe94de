"""One run of the check: it starts programs under the time limits, and turns whatever happens into rows."""

import json
import os
import shlex
import signal
import sys
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from . import layout, process
from .report import Report
from .rows import Failure, Outcome, Result, Row

PART_SECONDS = 280
#: These change how the driver queues and loads work, and can hide a deadlock that users would meet.
DRIVER_TUNING = (
    "CUDA_DEVICE_MAX_CONNECTIONS",
    "CUDA_DEVICE_MAX_COPY_CONNECTIONS",
    "CUDA_LAUNCH_BLOCKING",
    "CUDA_MODULE_DATA_LOADING",
    "CUDA_MODULE_LOADING",
    "CUDA_SCALE_LAUNCH_QUEUES",
)
#: The log has all of a program's output, and a row that fails keeps this many characters of its end.
OUTPUT_IN_ROW = 4000

Settings = Mapping[str, str]
T = TypeVar("T")


@dataclass
class Options:
    rehearsal: bool
    #: The limit of the whole run.
    seconds: float
    #: The limit of one program.
    program_seconds: float
    #: Only rows whose names hold this are run.
    only: str
    settings: Settings


class Check:
    def __init__(self, options: Options, report: Report, scratch: Path) -> None:
        self.options, self.report, self.scratch = options, report, scratch
        self.rehearsal = options.rehearsal
        #: Where the archive is unpacked.
        self.built = scratch / "built"
        self.environment = _environment(options, self.built)
        self.part = ""
        self._is_interrupted = False
        self._run_ends = self._part_ends = time.monotonic() + options.seconds

    def begin(self, part: str) -> None:
        self.part, self._part_ends = part, time.monotonic() + PART_SECONDS

    def interrupt(self) -> None:
        """Stops the programs that are running. The remaining rows show as not run."""
        self._is_interrupted = True

    def program(self, name: str) -> Path:
        return self.built / layout.executable(name)

    def wants(self, name: str) -> bool:
        return self.options.only in name

    def row(self, name: str, work: Callable[[], Outcome], group: str | None = None) -> None:
        """Adds a row with the outcome of `work`, or with its failure."""
        if not self.wants(name):
            return
        begun = time.monotonic()
        try:
            outcome = work()
        except Exception as error:
            outcome = self.explain(error)
        if self.rehearsal and outcome.figure is not None and outcome.result != Result.NOT_RUN:
            outcome.result = Result.NOT_JUDGED
        self.report.add(Row(self.part, name, outcome, time.monotonic() - begun, group))

    def explain(self, error: Exception) -> Outcome:
        if isinstance(error, Failure):
            details = {"output": error.output[-OUTPUT_IN_ROW:]} if error.output else {}
            return Outcome(error.result, str(error), details=details)
        # A mistake in this script, or an output that it cannot read, must not cost the later rows.
        output = "".join(traceback.format_exception(error))
        self.report.log(output)
        return Outcome(Result.FAILED, f"gpu-check met {error!r}", details={"output": output})

    def run(self, command: Sequence[object], settings: Settings | None = None) -> str:
        """The standard output of a command. Raises `Failure` unless it ends in time with status 0."""
        if why := self._why_to_stop():
            raise Failure(Result.NOT_RUN, why)
        words, settings = list(map(str, command)), settings or {}
        shown = shlex.join([*(f"{name}={value}" for name, value in settings.items()), *words])
        self.report.log(f"--- started: {shown}")
        ends = time.monotonic() + self.options.program_seconds
        try:
            ended = process.run(
                words,
                {**self.environment, **settings},
                self.scratch,
                lambda: time.monotonic() >= ends or bool(self._why_to_stop()),
            )
        except OSError as error:
            raise Failure(Result.NOT_RUN, f"cannot start {Path(words[0]).name}: {error.strerror}") from None
        how, printed = _how_it_ended(ended.status), ended.output + ended.errors
        self.report.log(f"--- {how} after {ended.seconds:.1f} s: {shown}\n{printed}")
        if ended.status is None:
            why = self._why_to_stop() or "no end"
            raise Failure(Result.TIMED_OUT, f"{why} after {ended.seconds:.0f} s", printed)
        if ended.status:
            raise Failure(Result.FAILED, how, printed)
        return ended.output

    def python(
        self, program: str, *arguments: object, ranks: int = 0, settings: Settings | None = None
    ) -> list[Any]:
        """What one of `programs` prints, line by line. With `ranks`, it runs as a job of that many."""
        launcher = [self.program("ignis"), "run", "-n", ranks, "--no-prefix", "--"] if ranks else []
        command = [*launcher, sys.executable, "-m", f"gpu_check.programs.{program}", *arguments]
        return [json.loads(line) for line in self.run(command, settings).splitlines() if line.startswith("{")]

    def _why_to_stop(self) -> str | None:
        if self._is_interrupted:
            return "interrupted"
        if time.monotonic() >= self._run_ends:
            return "the run's time was up"
        return "the part's time was up" if time.monotonic() >= self._part_ends else None


def once(work: Callable[[], T]) -> Callable[[], T]:
    """Lets several rows share one run of a program, and its failure. It runs when the first row asks."""
    answers: list[T | Exception] = []

    def answer() -> T:
        if not answers:
            try:
                answers.append(work())
            except Exception as error:
                answers.append(error)
        if isinstance(answers[0], Exception):
            raise answers[0]
        return answers[0]

    return answer


def _environment(options: Options, built: Path) -> dict[str, str]:
    environment = {name: value for name, value in os.environ.items() if name not in DRIVER_TUNING}
    paths = [layout.PACKAGE.parent, built / layout.PYTHON, os.environ.get("PYTHONPATH")]
    environment |= {
        "GPU_CHECK_STACKS_AFTER": f"{options.program_seconds * 0.9:.1f}",
        "IGNIS_INTERFACE": "127.0.0.1",
        # Rust tests then keep the driver that they are given, and fail if they need a made-up machine.
        "IGNIS_TEST_GPU": "1",
        # A call that is stuck then explains itself before its program is stopped.
        "IGNIS_TIMEOUT": f"{options.program_seconds * 2 / 3:.1f}",
        "NCCL_IB_DISABLE": "1",
        "NCCL_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "PYTHONFAULTHANDLER": "1",
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, paths))),
        "PYTHONUNBUFFERED": "1",
    }
    if not options.rehearsal:
        # A read-only PyTorch that was installed without bytecode would be compiled anew by each import.
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        environment["PYTHONPYCACHEPREFIX"] = str(built.with_name("bytecode"))
    if not layout.WINDOWS:
        environment["GLOO_SOCKET_IFNAME"] = "lo"
    if options.rehearsal:
        environment |= {
            "IGNIS_CUDA_DRIVER": str(built / layout.STAND_IN),
            "IGNIS_STAND_IN": "devices=2",
        }
    return environment | dict(options.settings)


def _how_it_ended(status: int | None) -> str:
    if status is None:
        return "stopped"
    return f"exit status {status}" if status >= 0 else f"signal {-status} ({signal.strsignal(-status)})"
