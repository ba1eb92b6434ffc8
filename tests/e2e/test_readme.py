"""Runs the README's commands and examples as they are written."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys

import httpx
import pytest

from support.models import GRANITE_350M, download
from support.processes import ROOT, wait_until

BLOCKS = re.findall(r"^```(\w*)\n(.*?)\n```$", (ROOT / "README.md").read_text(), re.S | re.M)
SERVE, SHORT_DOCUMENT, LONG_DOCUMENT, CLIENT, TEST = BLOCKS
INTERPRETERS = {"sh": ["bash", "-ec"], "python": [sys.executable, "-c"]}
ADDRESS = ("127.0.0.1", 8000)


def new_users_environment(state):
    """With no GPU, key or other server."""
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("SFI_", "OPENAI_"))}
    direct = ",".join(filter(None, [ADDRESS[0], os.environ.get("no_proxy")]))
    return kept | {"XDG_STATE_HOME": str(state), "CUDA_VISIBLE_DEVICES": "", "no_proxy": direct}


@contextlib.contextmanager
def serving(log_path, **options):
    """Gives the address that the server prints, and ends it with Ctrl-C."""

    def address():
        assert server.poll() is None, log_path.read_text()
        return re.search(r"ready on (\S+) ", log_path.read_text())

    language, code = SERVE
    # As at a terminal: tests that were started in the background would pass on an ignored SIGINT.
    command = ["env", "--default-signal=INT", *INTERPRETERS[language], code]
    with log_path.open("wb") as log:
        server = subprocess.Popen(command, stdout=log, stderr=log, process_group=0, **options)
    try:
        yield wait_until(address, timeout=600)[1]
        os.killpg(server.pid, signal.SIGINT)
        assert server.wait(60) == 0, log_path.read_text()
    finally:
        if server.poll() is None:
            os.killpg(server.pid, signal.SIGTERM)
            server.wait(60)


@pytest.fixture
def follow(tmp_path):
    """Starts the README's server, and gives a function that runs one of its examples."""
    try:
        socket.create_server(ADDRESS).close()
    except OSError:
        pytest.skip("port 8000 is taken")
    download(GRANITE_350M)
    options = {"cwd": ROOT, "env": new_users_environment(tmp_path), "stdin": subprocess.DEVNULL}

    def run_example(block):
        language, code = block
        command = [*INTERPRETERS[language], code.replace("/tmp/", f"{tmp_path}/")]
        result = subprocess.run(command, capture_output=True, text=True, timeout=1800, **options)
        print(result.stderr, result.stdout)
        assert result.returncode == 0
        return result

    with serving(tmp_path / "log", **options) as url:
        assert url == "http://{}:{}".format(*ADDRESS)
        assert len(httpx.get(f"{url}/v1/cluster", trust_env=False).json()["ranks"]) == 2
        yield run_example


@pytest.mark.heavy
def test_the_server_starts_and_answers_the_short_examples(follow):
    assert "Mozilla Public License" in follow(SHORT_DOCUMENT).stdout
    assert "Paris" in follow(CLIENT).stdout


@pytest.mark.long
def test_a_long_document_shows_progress_and_is_read_once(follow):
    result = follow(LONG_DOCUMENT)
    first, second = result.stdout.split("\n", 1)
    assert "Mozilla Foundation" in first
    assert "25" in second
    assert re.search(r"prefill .* of \d+ tokens, about .* left", result.stderr)
    read, read_again = map(int, re.findall(r"prefill: (\d+) tokens", result.stderr))
    assert read > 20_000
    assert read_again < 300


def test_the_last_command_is_the_one_that_runs_these_tests():
    assert TEST == ("sh", "scripts/test")
