#!/usr/bin/env python3
"""Fails if a layer of a crate imports from a higher layer.

Usage: check_layers.py SOURCE_FOLDER

A layer is a folder of SOURCE_FOLDER. The `mod` list in its lib.rs orders them, lowest first. A name that
lib.rs re-exports belongs to the layer that it comes from. Code for tests and for fuzzing may use any layer.
The script first checks itself against the examples at its end.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

# Comments and literals are matched whole, so that their contents are never read as code.
TOKEN = re.compile(
    r"""//[^\n]*|/\*.*?\*/|[bc]?r(#*)".*?"\1|"(?:\\.|[^"\\])*"|'(?:\\.[^']*|[^'\\])'|\w+|::|\S""", re.DOTALL
)
TEST_ONLY = re.compile(r"cfg\((test|fuzzing|any\(((test|fuzzing),?)+\)|all\((test|fuzzing),.*\))\)")
ITEM_KEYWORDS = {"const", "enum", "fn", "impl", "mod", "static", "struct", "trait", "type", "use"}
NESTING = {"(": 1, "[": 1, "{": 1, ")": -1, "]": -1, "}": -1}

Names = tuple[str, ...]


class Source:
    """The tokens of one file, and what they declare and refer to outside of test code."""

    def __init__(self, text: str, module: Names) -> None:
        matches = [it for it in TOKEN.finditer(text) if not it[0].startswith(("//", "/*"))]
        self.tokens = [it[0] for it in matches] + ["", ""]
        self.modules: list[Names] = []
        self.test_modules: list[Names] = []
        # Each path from the crate's root, with its line and the module in which it is written.
        self.paths: list[tuple[Names, int, Names]] = []
        scopes, at = [module], 0
        while at < len(matches):
            token, scope = self.tokens[at], scopes[-1]
            if token == "#" and self.tokens[at + 1] == "[":
                at = self.read_attribute(at, scope)
                continue
            if token in ("crate", "super", "self") and self.tokens[at + 1] == "::":
                line = text.count("\n", 0, matches[at].start()) + 1
                paths, at = self.read_paths(at)
                self.paths += [(resolve(path, scope), line, scope) for path, _ in paths]
                continue
            if token == "mod" and self.tokens[at + 2] == ";":
                self.modules.append((*scope, self.tokens[at + 1]))
            elif token == "{":
                scopes.append((*scope, self.tokens[at - 1]) if self.tokens[at - 2] == "mod" else scope)
            elif token == "}":
                scopes.pop()
            at += 1

    def after_group(self, at: int) -> int:
        depth = NESTING[self.tokens[at]]
        while depth:
            at += 1
            depth += NESTING.get(self.tokens[at], 0)
        return at + 1

    def read_attribute(self, at: int, scope: Names) -> int:
        """Returns where to go on: inside the attribute, or after what it marks as test code."""
        end = self.after_group(at + 1)
        if not TEST_ONLY.fullmatch("".join(self.tokens[at + 2 : end - 1])):
            return at + 1
        at, is_item = end, False
        # An item ends with its body or a semicolon. A field, an arm or an element may also end with a comma.
        while (token := self.tokens[at]) not in (";", ")", "]", "}") and (is_item or token != ","):
            is_item |= token in ITEM_KEYWORDS
            if token == "mod":
                self.test_modules.append((*scope, self.tokens[at + 1]))
            at = self.after_group(at) if token in NESTING else at + 1
            if token == "{":
                break
        return at

    def read_paths(self, at: int) -> tuple[list[tuple[Names, str]], int]:
        """Expands a path or a `use` tree. Returns each path with the name that it binds, and their end."""
        path: Names = ()
        while self.tokens[at + 1] == "::":
            path, at = (*path, self.tokens[at]), at + 2
        if self.tokens[at] != "{":
            path = (*path, self.tokens[at])
            return (
                ([(path, self.tokens[at + 2])], at + 3)
                if self.tokens[at + 1] == "as"
                else ([(path, path[-1])], at + 1)
            )
        found, at = [], at + 1
        while self.tokens[at] != "}":
            branches, at = self.read_paths(at)
            found += [(path + rest, name) for rest, name in branches]
            at += self.tokens[at] == ","
        return found, at + 1


def resolve(path: Names, module: Names) -> Names:
    for name in path:
        module = {"crate": (), "super": module[:-1], "self": module}.get(name, (*module, name))
    return module


def module_of(file: str) -> Names:
    parts = PurePosixPath(file).with_suffix("").parts
    return parts[:-1] if parts[-1] in ("mod", "lib") else parts


def violations(files: dict[str, str]) -> Iterator[str]:
    sources = {file: Source(text, module_of(file)) for file, text in sorted(files.items())}
    root = sources["lib.rs"]
    layers = [module[0] for module in root.modules]
    test_modules = [module for source in sources.values() for module in source.test_modules]

    # The height of every name in the crate's root. A glob import could bring in any of them.
    heights = {layer: height for height, layer in enumerate(layers)} | {"*": len(layers) - 1}
    for at, token in enumerate(root.tokens):
        if token == "use" and root.tokens[:at].count("{") == root.tokens[:at].count("}"):
            for path, name in root.read_paths(at + 1)[0]:
                heights[name] = max(heights.get(name, -1), heights.get(resolve(path, ())[0], -1))
    for path, _, scope in root.paths:
        if scope:
            heights[scope[0]] = max(heights.get(scope[0], -1), heights.get(path[0], -1))

    for file, source in sources.items():
        module = module_of(file)
        if not module or any(module[: len(exempt)] == exempt for exempt in test_modules):
            continue
        if module[0] not in layers:
            yield f"{file}: {module[0]} is not in the `mod` list of lib.rs"
            continue
        for path, line, _ in source.paths:
            # Importing the root itself, under another name, reaches as far as a glob does.
            if (height := heights.get(path[0] if path else "*", -1)) > heights[module[0]]:
                name = "::".join(("crate", *path))
                yield f"{file}:{line}: {module[0]} uses {name}, from the higher layer {layers[height]}"


EXAMPLE_ROOT = """
mod low; mod middle; mod high;
#[cfg(any(test, fuzzing))] pub mod harness;
pub use high::{Thing, Other as Renamed};
pub use low::Error;
pub use half::f16;
pub mod nested { pub use crate::high::Deep; }
"""
BAD_EXAMPLES = [
    "use crate::high::Thing;",
    "fn f() { crate::high::run() }",
    "macro_rules! m { () => { $crate::high::run() } }",
    "use crate::{\n    low::{self, Error},\n    high::{a, b},\n};",
    "use super::super::high::Thing;",
    "use super::{super::{high}};",
    "mod inner { use super::super::super::high; }",
    "use crate::Thing;",
    "use crate::{Error, Renamed};",
    "use crate::nested::Deep;",
    "use crate::*;",
    "use crate::{self as root};",
    "#[cfg(not(test))] use crate::high::Thing;",
    "#[cfg(any(test, unix))] use crate::high::Thing;",
    "#[cfg(test)] mod tests { fn f() {} } use crate::high::Thing;",
    "const ALL: &[T] = &[#[cfg(test)] &Toy, &crate::high::THING];",
    "fn f<'a>(x: &'a u8) { let quote = '\"'; crate::high::run(\"//\") }",
]
GOOD_EXAMPLES = [
    "use crate::{Error, f16, low::Thing, middle::high}; pub(crate) fn f() {}",
    "use super::high; mod inner { use super::super::high; }",
    '/// See [`crate::Thing`].\nconst TEXT: &str = r#"" crate::high"#; /* crate::high */',
    "#[cfg(test)] mod tests { use crate::high::Thing; }",
    "#[cfg(all(test, unix))] #[inline] fn f<A, B>() { crate::high::run() }",
    "#[cfg(any(test, fuzzing))] use crate::{Thing, high};",
]


def check_examples() -> None:
    def count(files: dict[str, str]) -> int:
        return len(list(violations({"lib.rs": EXAMPLE_ROOT} | files)))

    for example in BAD_EXAMPLES + GOOD_EXAMPLES:
        assert bool(count({"middle/file.rs": example})) == (example in BAD_EXAMPLES), example
    assert count({"middle/mod.rs": "use super::high;"}) == 1
    assert count({"unlisted/mod.rs": ""}) == 1
    upward = {"low/tests/cases.rs": "use crate::Thing;", "harness.rs": "use crate::Thing;"}
    assert count(upward | {"low/mod.rs": "#[cfg(test)] mod tests;"}) == 0
    assert count(upward | {"low/mod.rs": "mod tests;"}) == 1


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    check_examples()
    folder = Path(sys.argv[1])
    files = {path.relative_to(folder).as_posix(): path.read_text() for path in folder.rglob("*.rs")}
    if found := [f"{folder}/{violation}" for violation in violations(files)]:
        sys.exit("\n".join([*found, "Move what is shared into the lower layer, or pass it in from above."]))


if __name__ == "__main__":
    main()
