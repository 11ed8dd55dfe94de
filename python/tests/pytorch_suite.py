"""Runs PyTorch's own distributed tests, which ship without a driver, on this backend.

Usage: pytorch_suite.py RANKS LEAST_PASSES. A run that skips everything must not count as a pass.
"""

import multiprocessing
import os
import sys
import tempfile
import unittest
from typing import Any

ranks, least_passes = sys.argv[1], int(sys.argv[2])
del sys.argv[1:]
scratch = tempfile.TemporaryDirectory()
os.environ |= {
    "BACKEND": "ignis",
    "WORLD_SIZE": ranks,
    "TEMP_DIR": scratch.name,
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "IGNIS_INTERFACE": "127.0.0.1",
}

import torch._dynamo  # noqa: E402, F401  (or every forked rank would spend seconds on it)

# The suite reads the variables and the features as it is imported.
from torch.testing._internal.common_distributed import DistTestCases  # noqa: E402

import ignis.torch  # noqa: E402, F401

for feature in ("plugin", "ddp", "subgroup"):
    DistTestCases.backend_feature[feature].add("ignis")

from torch.testing._internal.distributed.distributed_test import DistributedTest, TestDistBackend  # noqa: E402


class Suite(TestDistBackend, DistributedTest._DistTestBase):
    def setUp(self) -> None:
        super().setUp()
        # Spawning would import PyTorch again for each rank of each test.
        process: Any = multiprocessing.get_context("fork").Process
        self._start_processes(process)


result = unittest.TextTestRunner().run(unittest.defaultTestLoader.loadTestsFromTestCase(Suite))
passes = result.testsRun - len(result.skipped) - len(result.failures) - len(result.errors)
print(f"{passes} passed and {len(result.skipped)} were skipped, of {result.testsRun}")
sys.exit(not result.wasSuccessful() or passes < least_passes)
