"""A server that is asked to stop takes nothing new, and loses nothing."""

import os
import re
import signal
from pathlib import Path

import pytest

from support.counts import cached
from support.faults import last_words
from support.jobs import ENDLESS, ended, job_when, post_job, probe_body, submit, text_of
from support.probe import make_case
from support.processes import Server, wait_until

pytestmark = pytest.mark.heavy


@pytest.mark.parametrize(
    ("rank", "number"),
    [(0, signal.SIGTERM), (1, signal.SIGTERM), (1, signal.SIGHUP), (None, signal.SIGUSR1)],
)
def test_running_requests_finish_and_new_ones_get_503(probe_model, rank, number):
    case = make_case(40_000, seed=0)
    with Server(probe_model, "--drain-timeout", 600, ranks=2) as server:
        endless = ENDLESS | {"stream": True}
        with server.client.stream("POST", "/v1/completions", json=endless):
            stream = server.openai().completions.create(
                model=str(probe_model), stream=True, **probe_body(case)
            )
            os.kill(server.process.pid if rank is None else server.rank_pids()[rank], number)
            wait_until(lambda: server.client.get("/health").status_code == 503)
            for refused in (
                server.client.post("/v1/completions", json={"prompt": "x"}),
                post_job(server, {"prompt": "x"}),
            ):
                assert (refused.status_code, refused.headers["Retry-After"]) == (503, "5")
                assert "shutting down" in refused.text
            assert "".join(chunk.choices[0].text for chunk in stream) == case["answer"]
        assert server.process.wait(60) == 0  # as soon as the last client has left


def test_a_hang_up_drains(probe_model):
    with Server(probe_model, wrapper=["env", "--default-signal=HUP"]) as server:
        server.process.send_signal(signal.SIGHUP)
        assert server.process.wait(10) == 0
        assert "draining" in server.log()


def test_a_hang_up_stays_ignored_under_nohup(probe_model):
    with Server(probe_model, wrapper=["nohup"]) as server:
        status = Path(f"/proc/{server.process.pid}/status").read_text()
        assert int(re.search(r"SigIgn:\s*(\w+)", status)[1], 16) >> (signal.SIGHUP - 1) & 1
        server.process.send_signal(signal.SIGHUP)
        server.complete("x", max_tokens=2)


def test_what_outlasts_the_grace_period_is_told_or_saved(probe_model, tmp_path):
    case, flags = make_case(100_000, seed=1), ["--state-dir", tmp_path, "--drain-timeout", 0.2]
    with Server(probe_model, *flags, ranks=2) as server:
        job_id = submit(server, probe_body(case))
        job = job_when(server, job_id, lambda job: job["progress"]["prefilled_tokens"] > 20_000)
        with server.client.stream("POST", "/v1/completions", json=ENDLESS | {"stream": True}) as r:
            server.process.send_signal(signal.SIGUSR1)
            assert "shutting down" in last_words(r.iter_lines())
        assert server.process.wait(60) == 0
    with Server(probe_model, *flags, ranks=2) as server:
        done = ended(server, job_id)
    assert text_of(done) == case["answer"]
    kept = cached(done["result"])
    assert kept >= job["progress"]["prefilled_tokens"] // 256 * 256
