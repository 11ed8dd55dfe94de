#!/usr/bin/env python3
"""Times the soft provider on loopback beside one TCP stream (iperf3) and UCX over TCP.

Needs `cargo build --release`, iperf3, and ucx_perftest from conda-forge's ucx.
Each contender runs as two processes. They take turns, and the median of the rounds counts.
"""

import argparse
import json
import os
import socket
import subprocess
import time
from collections.abc import Callable
from statistics import median

LIMIT = 60


def free_port() -> str:
    with socket.create_server(("127.0.0.1", 0)) as held:
        return str(held.getsockname()[1])


def pair(server: list[str], client: list[str], **settings: str) -> str:
    """Runs a server that exits by itself, and returns what its client printed."""
    environment = os.environ | settings
    with subprocess.Popen(server, env=environment, stdout=subprocess.DEVNULL) as serving:
        try:
            time.sleep(0.3)
            printed = subprocess.check_output(client, env=environment, text=True, timeout=LIMIT)
            serving.wait(LIMIT)
            return printed
        finally:
            serving.kill()


def ignis(program: str, test: str, figure: str) -> float:
    port = free_port()
    command = [program, "rdma", "--provider", "soft", "--address", "127.0.0.1", "--json"]
    printed = pair(
        [*command, "serve", "--port", port, "--tests", "1"],
        [*command, *test.split(), "--connect", f"127.0.0.1:{port}"],
    )
    return float(json.loads(printed)["results"][0][figure])


def iperf3() -> float:
    port = free_port()
    printed = pair(
        ["iperf3", "--server", "--one-off", "--bind", "127.0.0.1", "--port", port],
        ["iperf3", "--client", "127.0.0.1", "--port", port, "--time", "1", "--json"],
    )
    return float(json.loads(printed)["end"]["sum_received"]["bits_per_second"]) / 8e9


def ucx(program: str) -> float:
    port = free_port()
    printed = pair(
        [program, "-p", port],
        [program, "127.0.0.1", "-p", port, "-t", "tag_lat", "-s", "8", "-n", "50000", "-f"],
        UCX_TLS="tcp",
        UCX_NET_DEVICES="lo",
    )
    # The columns are iterations, then the median, recent mean and overall mean latency.
    return float(printed.splitlines()[-1].split()[3])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ignis", default="target/release/ignis")
    parser.add_argument("--ucx-perftest", default="ucx_perftest")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    contenders: dict[str, Callable[[], float]] = {
        "soft, 1 MiB writes, GB/s": lambda: ignis(
            options.ignis, "bandwidth write --bytes 1M -n 3000", "gigabytes_per_second"
        ),
        "iperf3, one stream, GB/s": iperf3,
        "soft, 8-byte send, us": lambda: ignis(options.ignis, "latency send -n 50000", "mean_us"),
        "UCX, 8-byte tag_lat, us": lambda: ucx(options.ucx_perftest),
    }
    rounds = [[run() for run in contenders.values()] for _ in range(options.rounds)]
    columns = list(zip(*rounds, strict=True))
    for name, figures in zip(contenders, columns, strict=True):
        print(f"{name:26} {median(figures):6.2f}   ({min(figures):.2f} to {max(figures):.2f})")
    writes, stream, sends, tags = map(median, columns)
    print(f"bandwidth: {writes / stream:.2f} of iperf3's (target: at least 0.8)")
    print(f"latency:   {sends / tags:.2f} of UCX's (target: at most 1.3)")


if __name__ == "__main__":
    main()
