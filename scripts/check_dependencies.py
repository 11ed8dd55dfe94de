#!/usr/bin/env python3
"""Fails if a crate lists a dependency that it never names, or the workspace one that no crate lists.

It reads the sources instead of compiling them, so it covers every platform and feature at once.
"""

import re
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# The folders whose code must use each kind of dependency.
USERS = {"dependencies": ["src"], "dev-dependencies": ["src", "tests", "examples", "benches"]}


def unused() -> Iterator[str]:
    manifests = {path.parent: tomllib.loads(path.read_text()) for path in ROOT.glob("crates/*/Cargo.toml")}
    libraries = {it["package"]["name"]: it.get("lib", {}).get("name") for it in manifests.values()}
    listed = set()
    for crate, manifest in sorted(manifests.items()):
        for kind, folders in USERS.items():
            code = "".join(path.read_text() for folder in folders for path in (crate / folder).rglob("*.rs"))
            code = re.sub(r"(?m)^\s*//(?![/!]).*", "", code)
            for table in [manifest, *manifest.get("target", {}).values()]:
                for package in table.get(kind, {}):
                    listed.add(package)
                    name = libraries.get(package) or package.replace("-", "_")
                    if not re.search(rf"(?<!\w::)\b{name}::|\buse {name}\b", code):
                        yield f"{crate.relative_to(ROOT)}/Cargo.toml: {package} is not used; remove it"
    for package in tomllib.loads((ROOT / "Cargo.toml").read_text())["workspace"]["dependencies"]:
        if package not in listed:
            yield f"Cargo.toml: no crate uses {package}; remove it"


if __name__ == "__main__":
    sys.exit("\n".join(unused()) or None)
