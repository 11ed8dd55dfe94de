"""Runs PyTorch's own distributed tests, which ship without a driver, with IGNIS_REPLACE_GLOO=1.

A test that does not pass is run again on Gloo. If it passes there and is not listed below, this fails.
"""

import argparse
import fnmatch
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import unittest

#: Tests that pass on Gloo alone, and why.
GLOO_ONLY = {
    "test_ddp_logging_data_cpu": "it reads Gloo's own options, such as its number of threads, from DDP's log",
    "test_monitored_barrier_gloo": "it expects Gloo's words for a late rank",
    "test_monitored_barrier_gloo_rank_0_timeout": "it expects Gloo's words for a timeout of 0",
    "test_monitored_barrier_gloo_subgroup": "it expects Gloo's words for a late rank",
}


def run(backend, ranks, patterns):
    """Returns each test's outcome."""
    scratch = tempfile.TemporaryDirectory()
    # PyTorch and its suite read these as they are imported.
    os.environ |= {
        "BACKEND": "ignis" if backend == "ignis" else "gloo",
        "IGNIS_REPLACE_GLOO": str(int(backend == "replaced")),
        "WORLD_SIZE": str(ranks),
        "TEMP_DIR": scratch.name,
        "INIT_METHOD": f"file://{scratch.name}/init",
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "IGNIS_INTERFACE": "127.0.0.1",
    }
    import torch._dynamo  # noqa: F401  (or every forked rank would spend seconds on it)
    from torch.testing._internal.common_distributed import DistTestCases

    import ignis.torch  # noqa: F401

    for feature in ("plugin", "ddp", "subgroup"):
        DistTestCases.backend_feature[feature].add("ignis")
    from torch.testing._internal.distributed.distributed_test import DistributedTest, TestDistBackend

    class Suite(TestDistBackend, DistributedTest._DistTestBase):
        def setUp(self):
            super().setUp()
            # Spawning would import PyTorch again for each rank of each test.
            self._start_processes(multiprocessing.get_context("fork").Process)

    names = unittest.defaultTestLoader.getTestCaseNames(Suite)
    names = [name for name in names if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)]
    result = unittest.TextTestRunner().run(unittest.TestSuite(map(Suite, names)))
    outcomes = dict.fromkeys(names, "passed")
    for outcome, tests in [("skipped", result.skipped), ("failed", result.failures + result.errors)]:
        outcomes |= {test._testMethodName: outcome for test, _ in tests}
    assert result.testsRun == len(names), "the suite stopped early"
    return outcomes


def on_gloo(ranks, names):
    with tempfile.NamedTemporaryFile("r") as report:
        options = [f"--ranks={ranks}", "--backend=gloo", f"--report={report.name}"]
        subprocess.run([sys.executable, __file__, *options, *names], check=True)
        return json.load(report)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="of the tests' names")
    parser.add_argument("--ranks", type=int, default=3)
    parser.add_argument("--backend", choices=["replaced", "ignis", "gloo"], default="replaced")
    parser.add_argument(
        "--least", type=int, default=1, help="passes, since a run that skips all has no failure"
    )
    parser.add_argument("--report", help="write the outcomes here as JSON, and judge nothing")
    options = parser.parse_args()
    del sys.argv[1:]
    outcomes = run(options.backend, options.ranks, options.patterns)
    if options.report:
        with open(options.report, "w") as report:
            return json.dump(outcomes, report)

    # Under its own name the backend is skipped by the tests that ask for Gloo.
    doubtful = ("failed", "skipped") if options.backend == "replaced" else ("failed",)
    suspects = [name for name, outcome in outcomes.items() if outcome in doubtful]
    control = on_gloo(options.ranks, suspects) if suspects else {}
    wrong = []
    for name in suspects:
        if control[name] == "passed" and name in GLOO_ONLY:
            print(f"{name} passes on Gloo alone: {GLOO_ONLY[name]}")
        elif control[name] != outcomes[name]:
            wrong.append(f"{name} {outcomes[name]} on Ignis, but {control[name]} on Gloo")
        elif control[name] == "failed":
            print(f"{name} fails on Gloo too")
    if options.backend == "replaced":
        wrong += [
            f"{name} passes; take it off the list" for name in GLOO_ONLY if outcomes.get(name) == "passed"
        ]
    passed, skipped = (list(outcomes.values()).count(outcome) for outcome in ("passed", "skipped"))
    print(*wrong, f"Of PyTorch's {len(outcomes)} tests, {passed} passed and {skipped} were skipped", sep="\n")
    sys.exit(bool(wrong) or passed < options.least)


if __name__ == "__main__":
    main()
