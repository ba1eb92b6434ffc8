"""What a job keeps beside its result: its labels, its conversation, and text that was cut short."""

import contextlib
import json
import sqlite3

import pytest

from support.jobs import ENDLESS, ended, events, job_when, submit
from support.probe import make_case
from support.processes import Server, only_error, run, wait_until

CASE = make_case(1000, seed=0)
LETTERS = ENDLESS | {"logit_bias": {ord("e"): 100}}


@pytest.fixture(scope="module")
def server(probe_model):
    with Server(probe_model) as running:
        yield running


def post(server, **fields):
    line = {"url": "/v1/completions", "body": {"prompt": "x", "max_tokens": 1}} | fields
    return server.client.post("/v1/jobs", json=line)


def test_labels_and_the_conversation_outlive_a_restart_and_go_with_the_job(probe_model, tmp_path):
    labels = {"custom_id": "walrus-1", "metadata": {"team": "narwhal é"}}
    with Server(probe_model, "--state-dir", tmp_path) as server:
        job = post(server, **labels, keep_conversation=True, body={"prompt": "beluga"}).json()
        assert labels.items() <= ended(server, job["id"]).items()
    words = [b"walrus", b"narwhal", b"beluga"]
    assert all(word in (tmp_path / "jobs.db").read_bytes() for word in words)
    with Server(probe_model, "--state-dir", tmp_path) as server:
        assert labels.items() <= server.get("/v1/jobs")["data"][0].items()
        server.client.delete(f"/v1/jobs/{job['id']}")
        assert not any(word in (tmp_path / "jobs.db").read_bytes() for word in words)


def test_what_is_refused(server):
    plain = ended(server, post(server).json()["id"])["id"]
    running = submit(server, ENDLESS)
    for fields, status, words in [
        ({"custom_id": "x" * 513}, 400, "512"),
        ({"custom_id": 7}, 400, "custom_id"),
        ({"metadata": {"a": 1}}, 400, "metadata.a"),
        ({"metadata": {str(i): "" for i in range(17)}}, 400, "16"),
        ({"previous_job_id": "none"}, 404, "no job"),
        ({"previous_job_id": plain}, 400, "keep_conversation"),
        ({"previous_job_id": plain, "url": "/v1/chat/completions"}, 400, "earlier job's"),
        ({"previous_job_id": running}, 400, "has not ended"),
    ]:
        response = post(server, **fields)
        assert (response.status_code, words in response.text) == (status, True), response.text
    server.client.delete(f"/v1/jobs/{running}")


@pytest.mark.parametrize("form", [["--raw"], []], ids=["raw", "chat"])
def test_the_command_labels_its_jobs_and_follows_them_up(probe_model, tmp_path, form):
    (tmp_path / "notes\x1b.txt").write_text(CASE["prompt"][:-2])
    question = CASE["prompt"][-2:]
    with Server(probe_model) as server:

        def ask(*flags):
            start = ["submit", "--url", server.url, "--temperature", 0, "--json"]
            return json.loads(run(*start, *flags, cwd=tmp_path).stdout)

        jobs = [ask(*form, "-f", ".", "--cache-salt", "s", "--custom-id", "first", question)]
        for _ in range(2):
            jobs.append(ask("--follow-up", jobs[-1]["id"], " " + question))
        for job in jobs:
            (choice,) = job["result"]["choices"]
            assert (choice["text"] if form else choice["message"]["content"]) == CASE["answer"]
            assert job["metadata"]["files"] == "notes\x1b.txt"
        first, _, last = (job["result"]["usage"] for job in jobs)
        turn = len(CASE["answer"]) + 3 + (2 if form else 0)
        assert last["prompt_tokens"] == first["prompt_tokens"] + 2 * turn
        assert last["prompt_tokens_details"]["cached_tokens"] >= 768
        listing = run("jobs", "--url", server.url).stdout
        assert f"first: {question} [notes" in listing
        assert "\x1b" not in listing
        assert ask("--detach", "x")["object"] == "job"


def test_a_follow_up_keeps_the_order_of_keys(grammar_model, tmp_path):
    (tmp_path / "template").write_text("{{ shown | tojson }}{{ messages[-1].content }}")
    properties = {"z": {"const": 1}, "a": {"const": 2}}
    schema = {"type": "object", "properties": properties, "required": ["z", "a"]}
    with Server(grammar_model, "--chat-template", tmp_path / "template") as server:

        def ask(body, **fields):
            body |= {"messages": [{"role": "user", "content": "x"}], "max_tokens": 60}
            job = post(server, url="/v1/chat/completions", body=body, **fields).json()
            return ended(server, job["id"])

        shown = {"z": "say " * 600, "a": "it " * 600}
        jobs = [ask({"chat_template_kwargs": {"shown": shown}}, keep_conversation=True)]
        for _ in range(2):
            jobs.append(ask({"guided_json": schema}, previous_job_id=jobs[-1]["id"]))
            result = jobs[-1]["result"]
            assert list(json.loads(result["choices"][0]["message"]["content"])) == ["z", "a"]
            assert result["usage"]["prompt_tokens_details"]["cached_tokens"] > 0


def test_another_tenant_cannot_follow_a_job_up(probe_model, tmp_path):
    (tmp_path / "keys").write_text("one\ntwo\n")
    with Server(probe_model, "--api-key-file", tmp_path / "keys") as server:
        server.client.headers["x-api-key"] = "one"
        job_id = ended(server, post(server, keep_conversation=True).json()["id"])["id"]
        assert post(server, previous_job_id=job_id).status_code == 202
        server.client.headers["x-api-key"] = "two"
        assert post(server, previous_job_id=job_id).status_code == 404


def test_a_cancelled_job_keeps_its_text(server):
    job_id = submit(server, LETTERS)
    job_when(server, job_id, lambda job: job["progress"]["generated_tokens"] > 20)
    (choice,) = server.post(f"/v1/jobs/{job_id}/cancel")["partial"]
    assert choice["text"].startswith("e" * 20)
    result = run("jobs", "follow", job_id, "--url", server.url)
    assert "was cancelled" in only_error(result)
    assert result.stdout == choice["text"] + "\n"


def test_a_job_that_fails_after_a_crash_keeps_the_text_from_before(probe_model, tmp_path):
    def stored_pieces():
        with contextlib.closing(sqlite3.connect(tmp_path / "jobs.db", timeout=30)) as database:
            return database.execute("SELECT count(*) FROM early_events").fetchone()[0]

    with Server(probe_model, "--state-dir", tmp_path) as server:
        job_id = submit(server, LETTERS | {"n": 2})
        wait_until(stored_pieces)
        server.kill()
    with Server(probe_model, "--state-dir", tmp_path, "--max-choices", 1) as server:
        job = ended(server, job_id)
        streamed = [data for event, _, data in events(server, job_id) if event == "text"]
    assert job["status"] == "failed"
    assert set(job["partial"][0]["text"]) == {"e"}
    assert job["partial"][0]["text"] == "".join(d["text"] for d in streamed if d["index"] == 0)
