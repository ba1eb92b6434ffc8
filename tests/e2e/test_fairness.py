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


def test_a_tenant_that_fills_the_queue_leaves_room_for_another(probe_model, tmp_path):
    (tmp_path / "keys").write_text("ann\nbob\n")
    with Server(probe_model, "--api-key-file", tmp_path / "keys") as server:
        server.client.headers["Authorization"] = "Bearer ann"
        large = [submit(server, ENDLESS | {"n": n}) for n in (256, 256, 256, 192, 256)]
        job_when(server, large[3], lambda job: job["status"] == "running")
        server.client.headers["Authorization"] = "Bearer bob"
        assert len(server.complete(**SHORT, n=2)["choices"]) == 2
        assert ended(server, submit(server, SHORT), timeout=30)["status"] == "completed"


ONE_LONG_PROMPT = ["--kv-device", "18MiB", "--kv-disk", 0, "--mode", "dense"]


def test_tenants_take_turns_where_one_long_prompt_fits(random_model, tmp_path):
    (tmp_path / "keys").write_text("ann\nbob\n")
    with Server(random_model, "--api-key-file", tmp_path / "keys", *ONE_LONG_PROMPT) as server:

        def submit_as(key, letter):
            server.client.headers["Authorization"] = f"Bearer {key}"
            return submit(server, ENDLESS | {"prompt": letter * 4500})

        first, *_ = [submit_as("ann", letter) for letter in "abc"]
        job_when(server, first, has_begun)
        bobs = submit_as("bob", "d")
        wait_until(lambda: server.get("/v1/cluster")["sequences"]["waiting"] == 3)
        server.client.delete(f"/v1/jobs/{first}", headers={"Authorization": "Bearer ann"})
        job_when(server, bobs, has_begun)
        server.client.headers["Authorization"] = "Bearer ann"
        assert not any(map(has_begun, server.get("/v1/jobs")["data"]))


def test_nothing_is_evicted_for_a_request_that_would_still_not_fit(random_model):
    with Server(random_model, *ONE_LONG_PROMPT) as server:
        long = submit(server, ENDLESS | {"prompt": "a" * 5400, "n": 3, "max_tokens": 300})
        job_when(server, long, has_begun)
        server.complete("b" * 2000, max_tokens=600, ignore_eos=True)
        assert "sfi_evictions_total 0" in server.client.get("/metrics").text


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
    flags = ["--kv-device", f"{kv_mebibytes}MiB", "--kv-disk", 0]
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
