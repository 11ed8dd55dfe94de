"""Programs written for Gloo give the same results on Ignis. `scripts/check-frameworks` runs these."""

import json
import re
from pathlib import Path

import pytest

from support import TORCHRUN, free_port, run


def result(ranks, program, *arguments, on_ignis=True, replaces=True):
    launch = [*TORCHRUN, f"--nproc-per-node={ranks}", f"--master-port={free_port()}"]
    done = run(
        *launch,
        Path(__file__).with_name(program),
        *arguments,
        IGNIS_REPLACE_GLOO=str(int(on_ignis and replaces)),
        IGNIS_LOG="info",
        HF_HUB_DISABLE_TELEMETRY="1",
    )
    assert (f"{ranks} ranks on 1 host" in done.stderr) == on_ignis, done.stderr
    found = json.loads(re.search(r"result: (.*)", done.stdout)[1])
    print(program, "on", "Ignis" if on_ignis else "Gloo", found)
    return found


def test_the_trainer_of_transformers_gives_the_same_losses(tmp_path):
    losses = result(2, "trainer.py", tmp_path, on_ignis=False)
    assert len(losses) == 5 and losses[-1] < losses[0]
    assert result(2, "trainer.py", tmp_path) == pytest.approx(losses, rel=1e-5)


def test_lightning_gives_the_same_losses():
    losses = result(2, "lightning_fit.py", on_ignis=False)
    assert losses[-1] < losses[0] / 2
    assert result(2, "lightning_fit.py") == pytest.approx(losses, rel=1e-5)
    assert result(2, "lightning_fit.py", "ignis", replaces=False) == pytest.approx(losses, rel=1e-5)


def test_tensor_parallel_generation_gives_the_same_tokens():
    assert result(3, "tensor_parallel.py") == result(3, "tensor_parallel.py", on_ignis=False)
