"""A rank under torchrun that sums with the other, and may fail first. Files record what it has done."""

import array
import os
import sys
import time
from datetime import timedelta
from pathlib import Path

way, fault, folder = sys.argv[1], sys.argv[2], Path(sys.argv[3])


def fail_once(when):
    if fault == "fails" and not (folder / f"failed {when}").exists():
        (folder / f"failed {when}").touch()
        os._exit(1)


fail_once("before joining")
if way == "backend":
    import torch
    import torch.distributed as dist

    dist.init_process_group("ignis", timeout=timedelta(seconds=120))
    rank, all_reduce, close = dist.get_rank(), dist.all_reduce, dist.destroy_process_group
    total = torch.tensor([rank + 1])
else:
    import ignis

    comm = ignis.Communicator.from_env()
    rank, all_reduce, close = comm.rank, comm.all_reduce, comm.close
    total = array.array("i", [rank + 1])
fail_once("after joining")
if fault == "waits":
    (folder / "waiting").touch()
    time.sleep(600)
all_reduce(total)
(folder / f"sum of rank {rank}").write_text(str(int(total[0])))
close()
