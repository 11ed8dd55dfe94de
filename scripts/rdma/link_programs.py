#!/usr/bin/env python3
"""Usage: link_programs.py FOLDER

Builds the workspace's tests, and links each program into FOLDER as PACKAGE.KIND.NAME. A guest is
too slow to run cargo, and this lets one boot run them all.
"""

import json
import pathlib
import subprocess
import sys

folder = pathlib.Path(sys.argv[1])
folder.mkdir(parents=True, exist_ok=True)
build = ["cargo", "test", "--workspace", "--no-run", "--message-format=json-render-diagnostics"]
for line in subprocess.check_output(build, text=True).splitlines():
    message = json.loads(line)
    if message.get("executable"):
        package, target = pathlib.Path(message["manifest_path"]).parent.name, message["target"]
        link = folder / f"{package}.{target['kind'][0]}.{target['name']}"
        link.unlink(missing_ok=True)
        link.symlink_to(message["executable"])
