"""One client cannot harm the rest."""

import json
import socket
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from support.jobs import ENDLESS, ended, job_when, post_job, submit
from support.processes import Server, wait_until
from support.tiers import process_peak_mebibytes, resident_mebibytes

SHORT = {"prompt": "x", "max_tokens": 1}


def has_begun(job):
    return job["progress"]["generated_tokens"] > 0


def test_large_jobs_leave_room_for_a_request_and_for_another_job(probe_model):
    with Server(probe_model) as server:
        server.client.timeout = 30
        job_when(server, submit(server, ENDLESS | {"n": 64}), has_begun)
        assert server.complete(**SHORT)["usage"]["completion_tokens"] == 1
        assert ended(server, submit(server, SHORT), timeout=30)["status"] == "completed"


def test_large_jobs_do_not_fill_the_queue(probe_model):
    with Server(probe_model) as server:
        server.client.timeout = 30
        large = [submit(server, ENDLESS | {"n": 256}) for _ in range(4)]
        job_when(server, large[0], has_begun)
        assert server.complete(**SHORT)["usage"]["completion_tokens"] == 1


def test_a_tenant_with_many_jobs_leaves_room_for_another(probe_model, tmp_path):
    (tmp_path / "keys").write_text("ann\nbob\n")
    flags = ["--api-key-file", tmp_path / "keys", "--max-running", 4, "--max-running-jobs", 4]
    with Server(probe_model, *flags) as server:
        server.client.headers["Authorization"] = "Bearer ann"
        many = [submit(server, ENDLESS) for _ in range(8)]
        job_when(server, many[3], has_begun)
        server.client.headers["Authorization"] = "Bearer bob"
        assert ended(server, submit(server, SHORT), timeout=30)["status"] == "completed"


def test_new_jobs_start_once_an_interrupted_one_has_got_further(probe_model, tmp_path):
    with Server(probe_model, "--state-dir", tmp_path) as server:
        interrupted = submit(server, ENDLESS)
        job_when(server, interrupted, has_begun)
        server.kill()
    with Server(probe_model, "--state-dir", tmp_path) as server:
        assert ended(server, submit(server, SHORT), timeout=30)["status"] == "completed"
        assert server.get(f"/v1/jobs/{interrupted}")["status"] == "running"


def test_monitoring_answers_when_the_connections_are_full(probe_model):
    with Server(probe_model, "--max-connections", 1) as server:
        address = urlsplit(server.url)
        with socket.create_connection((address.hostname, address.port)):
            wait_until(lambda: server.client.get("/v1/models").status_code == 429)
            assert [server.client.get(path).status_code for path in ("/health", "/metrics")] == [
                200
            ] * 2


def test_a_reply_past_the_limit_is_refused_at_once(probe_model):
    fields = {"messages": [{"role": "user", "content": "x"}], "n": 256, "max_tokens": 2300}
    fields |= {"logprobs": True, "top_logprobs": 20}
    with Server(probe_model) as server:
        server.client.timeout = 30
        plain = server.client.post("/v1/chat/completions", json=fields)
        job = post_job(server, fields | {"stream": True}, url="/v1/chat/completions")
    for response in (plain, job):
        assert (response.status_code, "--max-reply-size" in response.text) == (400, True)


def many_messages():
    return {"messages": [{"role": "user", "content": "hello there"}] * 500_000}


def many_logprobs():
    fields = {"messages": [{"role": "user", "content": "x"}], "n": 16, "max_tokens": 600}
    return fields | {"logprobs": True, "top_logprobs": 20, "ignore_eos": True}


@pytest.mark.parametrize(("make_body", "status"), [(many_messages, 400), (many_logprobs, 200)])
def test_memory_follows_the_body_and_the_reply_and_is_given_back(probe_model, make_body, status):
    kv_mebibytes = 8
    flags = ["--max-context", 4096, "--kv-device", f"{kv_mebibytes}MiB", "--kv-disk", 0]
    body = json.dumps(make_body())
    with Server(probe_model, *flags) as server:
        server.complete(**SHORT)
        idle = resident_mebibytes(server.process.pid) + kv_mebibytes
        Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")  # resets the peak
        response = server.client.post("/v1/chat/completions", content=body)
        assert response.status_code == status, response.text
        allowed = (5 * len(response.content) + 20 * len(body)) / 2**20
        assert process_peak_mebibytes(server.process.pid) - idle < allowed
        wait_until(lambda: resident_mebibytes(server.process.pid) - idle < allowed / 8, timeout=5)
