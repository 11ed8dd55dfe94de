#!/usr/bin/env python3
"""Compiles a release's Rust examples and command tests against today's libraries.

Usage: build_rust.py RELEASE_TREE OUTPUT_FOLDER

Each program is a crate outside the workspace, so it sees only what a dependent sees. This script calls rustc
itself, because a second Cargo package would compile all the libraries again.
"""

import json
import os
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any


def build_workspace() -> list[dict[str, Any]]:
    command = "cargo build --quiet --workspace --all-targets --message-format=json-render-diagnostics"
    output = subprocess.run(command.split(), stdout=subprocess.PIPE, text=True, check=True).stdout
    messages = map(json.loads, output.splitlines())
    return [it for it in messages if it["reason"] == "compiler-artifact" and not it["profile"]["test"]]


def read_manifest(path: Path) -> dict[str, Any]:
    return tomllib.loads(path.read_text())


def available_to(source: Path) -> set[str]:
    """The packages that an example or a test may use: its own, and that package's dependencies."""
    manifest = read_manifest(source.parents[1] / "Cargo.toml")
    packages = {manifest["package"]["name"]}
    for table in [manifest, *manifest.get("target", {}).values()]:
        packages |= {*table.get("dependencies", {}), *table.get("dev-dependencies", {})}
    return packages


def main() -> None:
    tree, output = map(Path, sys.argv[1:])
    edition = read_manifest(tree / "Cargo.toml")["workspace"]["package"]["edition"]
    artifacts = build_workspace()
    (ignis,) = [it["executable"] for it in artifacts if it["executable"] and it["target"]["name"] == "ignis"]
    environment = os.environ | {"CARGO_BIN_EXE_ignis": ignis, "CARGO_TARGET_TMPDIR": str(output)}
    externs = {
        read_manifest(Path(it["manifest_path"]))["package"]["name"]: f"{it['target']['name']}={file}"
        for it in artifacts
        for file in it["filenames"]
        if file.endswith(".rlib")
    }

    def compile_program(source: Path) -> bool:
        kind = source.parent.name
        command = ["rustc", str(source), f"--edition={edition}", "--cap-lints=allow"]
        command += [f"--out-dir={output / kind}", f"-Ldependency={Path(ignis).parent / 'deps'}"]
        command += [f"--extern={externs[package]}" for package in available_to(source) & externs.keys()]
        command += ["--test"] if kind == "tests" else []
        return subprocess.run(command, env=environment).returncode == 0

    sources = [*tree.glob("crates/*/examples/*.rs"), *tree.glob("crates/ignis-cli/tests/*.rs")]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = list(pool.map(compile_program, sources))
    if failed := [
        str(source.relative_to(tree)) for source, built in zip(sources, results, strict=True) if not built
    ]:
        sys.exit(f"released programs no longer compile: {', '.join(failed)}")


if __name__ == "__main__":
    main()
