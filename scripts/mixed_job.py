#!/usr/bin/env python3
"""Runs every collective in jobs of two Linux and two Windows ranks, over each kind of link."""

import argparse
import json
import os
import secrets
import socket
import subprocess

BENCH = (
    "bench all --type bf16 --min-bytes 64K --max-bytes 512K --factor 8 --rounds 1 --no-bind --json".split()
)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def run_job(ranks: list[tuple[list[str], dict[str, str]]], link: str) -> None:
    job = {
        "WORLD_SIZE": str(len(ranks)),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "IGNIS_INTERFACE": "127.0.0.1",
        "IGNIS_TOKEN": secrets.token_hex(),
        "IGNIS_TIMEOUT": "120",
        "IGNIS_PEER_TIMEOUT": "120",
    }
    processes = [
        subprocess.Popen(
            command + BENCH, env=os.environ | job | own | {"RANK": str(rank)}, stdout=subprocess.PIPE
        )
        for rank, (command, own) in enumerate(ranks)
    ]
    outputs = [process.communicate()[0] for process in processes]
    assert [process.returncode for process in processes] == [0] * len(ranks), outputs
    report = json.loads(outputs[0])
    assert (report["ranks"], report["errors"]) == (len(ranks), 0) and report["results"], report
    assert "+".join(sorted(report["links"])) == link, report["links"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("linux", help="the ignis command")
    parser.add_argument("windows", nargs="+", help="what starts ignis.exe")
    parser.add_argument("--dll", required=True, help="ignis_nd_provider.dll")
    options = parser.parse_args()

    soft = {"IGNIS_TRANSPORT": "rdma", "IGNIS_RDMA_PROVIDER": "soft"}
    direct = soft | {"IGNIS_RDMA_PROVIDER": "networkdirect", "IGNIS_ND_PROVIDER": options.dll}
    tcp = {"IGNIS_TRANSPORT": "tcp"}
    for name, on_linux, on_windows, link, windows_leads in [
        ("auto", {}, {}, "shm+tcp", True),
        ("TCP", tcp, tcp, "tcp", False),
        ("soft RDMA", soft, soft, "rdma", True),
        ("soft with NetworkDirect", soft, direct | {"IGNIS_RDMA_ADDR": "127.0.0.1"}, "rdma", False),
    ]:
        pair = [([options.linux], on_linux), (options.windows, on_windows)]
        run_job((pair[::-1] if windows_leads else pair) * 2, link)
        print(f"Windows and Linux ranks agree over {name}", flush=True)


if __name__ == "__main__":
    main()
