"""100,000 tokens of a book, really prefilled, on two ranks with part of the KV on the disk.

SFI_TEST_BOOK names the book. On two cores the test takes from 12 minutes to over an hour.
"""

import contextlib
import json
import os
import subprocess
import time

import pytest

from support.models import GRANITE_128K, download
from support.processes import children, command
from support.tiers import process_peak_mebibytes

CONTEXT = 100_096  # whole pages
# The KV takes 2.3 GiB on each rank. No other request waits, so the chunks may be large.
FLAGS = ["--kv-device", "1800MiB", "--latency-target", 60, "--peer-timeout", 600]
WORK = [
    "--context",
    CONTEXT,
    "--task",
    "facts,quote",
    "--tokens",
    32,
    "--repeats",
    1,
    "--recall",
    0,
]


def test_facts_in_a_book(tmp_path):
    if not (book := os.environ.get("SFI_TEST_BOOK")):
        pytest.skip("SFI_TEST_BOOK names no book")
    flags = ["--model", download(GRANITE_128K), "--file", book, "--kv-dir", tmp_path, "--json"]
    peaks = {}
    with (tmp_path / "report.json").open("w") as report:
        args = command("bench", *flags, *FLAGS, *WORK, ranks=2)
        bench = subprocess.Popen(args, stdin=subprocess.DEVNULL, stdout=report)
        while bench.poll() is None:
            with contextlib.suppress(OSError, TypeError):  # a rank has just ended
                peaks |= {pid: process_peak_mebibytes(pid) for pid in children(bench.pid)}
            time.sleep(2)
    assert bench.returncode == 0
    (document,) = json.loads((tmp_path / "report.json").read_text())["documents"]
    print(f"peak MiB of each rank: {list(peaks.values())}\n{json.dumps(document, indent=1)}")

    assert (document["context"], document["cached_tokens"]) == (CONTEXT, 0)
    rows = {(row["task"], row["mode"]): row for row in document["rows"]}
    assert rows["facts", "dense"]["disk_bytes"] > 0
    assert rows["facts", "dense"]["done"] > 0
    for task in ("facts", "quote"):
        exact = rows[task, "exact"]
        assert exact["same_as_dense"] + exact["near_ties"] == len(exact["answers"])
