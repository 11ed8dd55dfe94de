#!/usr/bin/env python3
"""Checks what `cargo package` and `cargo install --git` need of the crates, using the workspace's build."""

import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
LICENCES = ["LICENSE-APACHE", "LICENSE-MIT"]


def output(command: str, *more: str) -> str:
    return subprocess.check_output([*command.split(), *more], cwd=ROOT, text=True)


def all_packages() -> list[Any]:
    """The workspace's packages and those outside it, since cargo searches a whole repository."""
    found: dict[Path, Any] = {}
    for name in output("git ls-files */Cargo.toml").splitlines():
        if ROOT / name not in found:
            metadata = json.loads(output("cargo metadata --no-deps --format-version 1 --manifest-path", name))
            found |= {Path(it["manifest_path"]): it for it in metadata["packages"]}
    return list(found.values())


def compiled_files() -> dict[str, set[Path]]:
    """The files that rustc read for each package's library, by the path of its manifest."""
    files: dict[str, set[Path]] = {}
    built = output("cargo build --quiet --workspace --all-targets --message-format=json-render-diagnostics")
    for message in map(json.loads, built.splitlines()):
        if message["reason"] != "compiler-artifact" or message["profile"]["test"]:
            continue
        for metadata in (Path(it) for it in message["filenames"] if it.endswith(".rmeta")):
            rules = metadata.with_name(f"{metadata.stem.removeprefix('lib')}.d").read_text().splitlines()
            sources = {(ROOT / it.removesuffix(":")).resolve() for it in rules if it.endswith(":")}
            files.setdefault(message["manifest_path"], set()).update(sources)
    return files


def faults_of(package: Any, compiled: set[Path]) -> Iterator[str]:
    folder = Path(package["manifest_path"]).parent
    listed = output("cargo package --quiet --list --allow-dirty --package", package["name"]).splitlines()
    yield from (f"its package lacks {name}" for name in ["README.md", *LICENCES] if name not in listed)
    for name in set(LICENCES) & set(listed):
        if (folder / name).read_text() != (ROOT / name).read_text():
            yield f"its {name} is not the licence; package from a checkout that has symbolic links"
    for source in sorted(compiled - {folder / name for name in listed}):
        yield f"it needs {source}, which its package lacks"
    if not package["description"] or "docs" not in (package["metadata"] or {}):
        yield "it needs a description and [package.metadata.docs.rs]"
    for dependency in package["dependencies"]:
        is_internal = "path" in dependency and dependency["kind"] != "dev"
        if is_internal and dependency["req"] != f"={package['version']}":
            yield f"it must pin {dependency['name']} to ={package['version']}"


def faults() -> Iterator[str]:
    packages, compiled = all_packages(), compiled_files()
    commands = [it["name"] for it in packages if any("bin" in target["kind"] for target in it["targets"])]
    if commands != ["ignis-cli"]:
        yield f"`cargo install --git` needs ignis-cli to be the only package with a binary, not {commands}"
    for package in (it for it in packages if it["publish"] != []):
        # rustc writes no metadata for a package that is only a shared library.
        sources = compiled.get(package["manifest_path"], set())
        yield from (f"{package['name']}: {fault}" for fault in faults_of(package, sources))


if __name__ == "__main__":
    sys.exit("\n".join(faults()) or None)
