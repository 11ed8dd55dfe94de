"""Ends the ranks of the DDP example's reference run on Gloo before Python shuts down.

A Gloo worker thread needs the GIL to free the last call's tensor. If Python has begun to shut down by then,
the process aborts. Runs on Ignis are left to exit normally. Put this folder on PYTHONPATH to use it.
"""

import atexit
import os
import sys


def exit_early():
    if not hasattr(sys, "last_value"):
        sys.stdout.flush()
        os._exit(0)


if "LOCAL_RANK" in os.environ and [os.path.basename(it) for it in sys.orig_argv[-2:]] == ["ddp.py", "gloo"]:
    atexit.register(exit_early)
