#!/usr/bin/env python3
"""A pytest plugin for `windows-python`. It skips the tests that need something which is missing there."""

import inspect

import pytest

# What a test's source names, and what that needs.
NEEDS = {"on_processes": "fork", "TORCHRUN": "PyTorch", '"nm"': "binutils"}


def pytest_runtest_setup(item: pytest.Function) -> None:
    source = inspect.getsource(item.function)
    for word, need in NEEDS.items():
        if word in source:
            pytest.skip(f"needs {need}")
