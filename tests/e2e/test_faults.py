"""A lost rank ends the job, clients hear of it, and nothing is left waiting."""

import os
import re
import signal
import time
from pathlib import Path

import pytest

from support.faults import last_words
from support.processes import Server, wait_until

pytestmark = pytest.mark.heavy
LONG = {"prompt": "x " * 500_000, "stream": True}


def stat_fields(pid):
    """/proc/PID/stat from the state on, or those of a zombie if the process is gone."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return ["Z"]


def error_after(server, fault):
    """What a client that is in the middle of a long prefill is told."""
    with server.client.stream("POST", "/v1/completions", json=LONG) as response:
        lines = response.iter_lines()
        next(lines)
        fault()
        return last_words(lines)


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_rank_lost_during_a_slow_step(probe_model, fault, rank):
    with Server(probe_model, "--peer-timeout", 3, ranks=3) as server:
        pids = server.rank_pids()
        told = error_after(server, lambda: os.kill(pids[rank], fault))
        assert server.process.wait(30) != 0
        verdict = "has been silent for 3 s" if fault == signal.SIGSTOP else "is lost"
        errors = re.findall(rf"sfi: error: \[rank [^{rank}]\] (.*)", server.log())
        assert errors
        # Each survivor that speaks blames the right rank, and so does the client's stream.
        for message in errors if rank == 0 else [*errors, told]:
            assert re.match(rf"rank {rank} \(\S+\) {verdict}", message)
        assert (rank, fault) != (0, signal.SIGKILL) or told == "the connection broke"
    wait_until(lambda: all(stat_fields(pid)[0] == "Z" for pid in pids))


def test_an_idle_server_sleeps_and_raises_no_alarm(probe_model):
    with Server(probe_model, "--peer-timeout", 2, ranks=2) as server:
        server.complete("x")

        def cpu_seconds():
            ticks = sum(int(n) for pid in server.rank_pids() for n in stat_fields(pid)[11:13])
            return ticks / os.sysconf("SC_CLK_TCK")

        before = cpu_seconds()
        time.sleep(5)
        assert cpu_seconds() - before < 0.25  # one spinning thread would use 5
        assert server.complete("x")["usage"]["prompt_tokens"] == 1


def test_ranks_on_a_host_map_the_same_weights(probe_model):
    with Server(probe_model, ranks=2) as server:
        for pid in server.rank_pids():
            maps = Path(f"/proc/{pid}/maps").read_text().splitlines()
            assert [line.split()[1] for line in maps if "model.safetensors" in line] == ["r--s"]
