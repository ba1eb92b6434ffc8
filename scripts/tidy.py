"""Runs clang-tidy on each source of a build, unless it has passed on the very same inputs.

    scripts/python scripts/tidy.py BUILD_FOLDER

It runs in the project's root. Passes are remembered in a cache that all clones share.
"""

import functools
import hashlib
import json
import os
import shlex
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

TIDY = "clang-tidy-19"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sfi/tidy"
KEPT_SECONDS = 30 * 24 * 3600


def digest(data: bytes) -> str:
    """The same in any clone."""
    return hashlib.sha256(data.replace(bytes(Path.cwd()), b".")).hexdigest()


@functools.cache
def file_digest(path: Path) -> str:
    return digest(bytes(path) + path.read_bytes())


def inputs_of(entry: dict[str, str]) -> list[Path] | None:
    """The source and every header that it reads. None if one is missing."""
    command = shlex.split(entry["command"])
    output = command.index("-o")
    command[output : output + 2] = ["-M", "-MT", "inputs"]
    listed = subprocess.run(command, cwd=entry["directory"], capture_output=True, text=True)
    if listed.returncode != 0:
        return None
    names = shlex.split(listed.stdout.replace("\\\n", " "))[1:]
    return [Path(entry["directory"], name) for name in names]


def check(entry: dict[str, str], build: str, settings: bytes) -> str:
    """Returns "cached", "passed" or "failed"."""
    inputs = inputs_of(entry)
    parts = [entry["command"], *map(file_digest, inputs or [])]
    mark = CACHE / digest(settings + "\n".join(parts).encode())
    is_cached = inputs is not None and mark.exists()
    if not is_cached and subprocess.call([TIDY, "-p", build, "--quiet", entry["file"]]) != 0:
        return "failed"
    mark.touch()
    return "cached" if is_cached else "passed"


def main(build: str) -> int:
    CACHE.mkdir(parents=True, exist_ok=True)
    settings = subprocess.check_output([TIDY, "--dump-config"])
    settings += subprocess.check_output([TIDY, "--version"])
    entries = json.loads(Path(build, "compile_commands.json").read_text())
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(lambda entry: check(entry, build, settings), entries))
    for mark in CACHE.iterdir():
        if mark.stat().st_mtime < time.time() - KEPT_SECONDS:
            mark.unlink(missing_ok=True)
    counts = (f"{results.count(kind)} {kind}" for kind in ("cached", "passed", "failed"))
    print(f"clang-tidy: {', '.join(counts)}")
    return int("failed" in results)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
