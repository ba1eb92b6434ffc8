"""The job routes, `sfi submit` and `sfi jobs`."""

import itertools
import json
import signal
import stat
import subprocess

import pytest

from support.jobs import ENDLESS, ended, events, job_when, post_job, probe_body, submit, text_of
from support.probe import make_case
from support.processes import Server, command, only_error, run, wait_until

CASE = make_case(3000, seed=0)


@pytest.fixture(scope="module")
def state(tmp_path_factory):
    return tmp_path_factory.mktemp("jobs") / "new" / "state"


@pytest.fixture(scope="module")
def server(probe_model, state):
    with Server(probe_model, "--state-dir", state, "--max-running-jobs", 2, ranks=2) as running:
        yield running


def cancel(server, job_id):
    return server.post(f"/v1/jobs/{job_id}/cancel")


def test_a_jobs_result_is_what_the_route_answers(server):
    body = probe_body(CASE) | {"n": 2, "stop": "!", "stream": True}
    job = ended(server, submit(server, body))
    direct = server.post("/v1/completions", **body | {"stream": False, "cache_salt": "cold"})
    assert (job["result"]["choices"], job["result"]["usage"]) == (
        direct["choices"],
        direct["usage"],
    )
    generated = direct["usage"]["completion_tokens"]
    assert job["progress"] == {
        "prompt_tokens": 3000,
        "prefilled_tokens": 3000,
        "generated_tokens": generated,
        "eta_seconds": 0,
    }
    assert cancel(server, job["id"]) == job


@pytest.mark.parametrize(
    ("line", "param"),
    [
        ({"body": {"prompt": "x"}}, "url"),
        ({"url": "/v1/embeddings", "body": {}}, "url"),
        ({"url": "/v1/completions", "body": {"prompt": "x", "top_p": 2}}, "body.top_p"),
        ({"url": "/v1/completions", "body": {"prompt": ""}}, "prompt"),
    ],
)
def test_a_bad_job_is_refused_before_it_is_stored(server, line, param):
    before = server.get("/v1/jobs")["first_id"]
    response = server.client.post("/v1/jobs", json=line)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
    assert server.get("/v1/jobs")["first_id"] == before


def test_an_idempotency_key_makes_one_job(server):
    key = {"Idempotency-Key": "k'1"}
    assert submit(server, {"prompt": "a"}, **key) == submit(server, {"prompt": "a"}, **key)
    assert post_job(server, {"prompt": "b"}, **key).status_code == 409
    assert submit(server, {"prompt": "a"}) != submit(server, {"prompt": "a"})


def test_the_list_is_paged_newest_first(server):
    ids = [submit(server, {"prompt": "a"}) for _ in range(5)][::-1]
    first = server.get("/v1/jobs", limit=2)
    second = server.get("/v1/jobs", limit=3, after=first["last_id"])
    assert [job["id"] for job in first["data"] + second["data"]] == ids
    assert first["has_more"]
    assert not server.get("/v1/jobs", limit=1000)["has_more"]
    for query in ("limit=0", "limit=2x", "status=done"):
        assert server.client.get(f"/v1/jobs?{query}").status_code == 400


def test_progress_and_cancelling_a_running_and_a_queued_job(server):
    long, endless, queued = (
        submit(server, b) for b in ({"prompt": "x " * 500_000}, ENDLESS, ENDLESS)
    )
    progress = job_when(server, long, lambda job: job["progress"]["prefilled_tokens"] > 5000)[
        "progress"
    ]
    assert progress["eta_seconds"] > 0
    job_when(server, endless, lambda job: job["status"] == "running")
    assert [job["id"] for job in server.get("/v1/jobs", status="queued")["data"]] == [queued]
    stream = events(server, queued)
    assert next(stream)[2]["status"] == "queued"
    for job_id in (queued, endless, long):
        assert cancel(server, job_id)["status"] == "cancelled"
    assert list(stream)[-1][2]["status"] == "cancelled"
    wait_until(lambda: server.get("/v1/cluster")["sequences"]["running"] == 0)


def test_a_stream_resumes_while_the_job_runs_and_after_it_has_ended(server):
    job_id = submit(
        server, {"prompt": "x", "max_tokens": 20_000, "ignore_eos": True, "temperature": 99}
    )
    text, last_id = "", None
    for count in (5, 50, None):
        for event, event_id, data in itertools.islice(events(server, job_id, last_id), count):
            assert event != "restart"
            if event == "text":
                text, last_id = text + data["text"], event_id
        if count == 50:
            ended(server, job_id)
    assert (event, text) == ("done", text_of(data))
    assert next(events(server, job_id, "nonsense"))[0] == "restart"


def test_deleting_erases_the_text_from_the_private_folder(server, state):
    secret = "wombat-quince"

    def traces():
        stored = b"".join(path.read_bytes() for path in state.rglob("*") if path.is_file())
        return [secret.encode(encoding) in stored for encoding in ("utf-8", "utf-32-le")]

    done = ended(server, submit(server, {"prompt": secret, "echo": True}))["id"]
    running = submit(server, ENDLESS | {"prompt": secret})
    stream = events(server, running)
    next(stream)
    wait_until(lambda: not (state / "jobs.db-journal").exists() and traces() == [True, True])
    for job_id in (done, running):
        assert server.client.delete(f"/v1/jobs/{job_id}").json()["deleted"]
        assert server.client.get(f"/v1/jobs/{job_id}").status_code == 404
    assert list(stream)[-1][2]["error"]["code"] == "job_not_found"
    assert traces() == [False, False]
    assert [stat.S_IMODE(path.stat().st_mode) for path in (state, state / "jobs.db")] == [
        0o700,
        0o600,
    ]


def test_a_second_server_on_the_folder_is_refused(server, probe_model, state):
    result = run("serve", "--model", probe_model, "--port", 0, "--state-dir", state, ranks=2)
    assert "another server is using" in only_error(result)


def test_retention_the_stores_limit_and_the_key(probe_model, tmp_path):
    flags = ["--job-retention", 1, "--max-job-store-size", "1M", "--state-dir", tmp_path]
    with Server(probe_model, *flags, env={"SFI_API_KEY": "s3cret"}) as server:
        for path in ("/v1/jobs", "/metrics", "/v1/cluster", "/openapi.json"):
            assert server.client.get(path).status_code == 401
        assert "SFI_API_KEY" in only_error(run("jobs", "--url", server.url))
        server.client.headers["Authorization"] = "Bearer s3cret"
        large = {"prompt": "x " * 100_000}
        submit(server, large)
        full = post_job(server, large)
        assert (full.status_code, "--max-job-store-size" in full.text) == (429, True)
        result = run(
            "submit", "--url", server.url, "--max-tokens", 1, "x", env={"SFI_API_KEY": "s3cret"}
        )
        assert result.returncode == 0
        wait_until(lambda: not server.get("/v1/jobs", status="completed")["data"])
        assert "s3cret" not in server.log()
    assert b"s3cret" not in (tmp_path / "jobs.db").read_bytes()


@pytest.mark.parametrize("flags", [[], ["--raw", "--mode", "dense", "--budget", 99]])
def test_submit_writes_only_the_answer(server, flags):
    result = run(
        "submit",
        "--url",
        f"{server.url}/v1/",
        "--temperature",
        0,
        *flags,
        stdin=CASE["prompt"].encode(),
    )
    assert (result.returncode, result.stdout) == (0, CASE["answer"] + "\n")
    assert "the prompt has 3000 tokens" in result.stderr.splitlines()[0]
    assert (" 0 fast" in result.stderr) == bool(flags)


def test_submit_falls_back_for_a_model_with_no_template(random_model):
    with Server(random_model) as server:
        result = run("submit", "--url", server.url, "--max-tokens", 1, "<|endoftext|>")
    assert "no chat template" in result.stderr
    assert "has 13 tokens" in result.stderr


def test_ctrl_c_detaches_and_jobs_finds_the_job_again(server):
    env = {"SFI_URL": server.url}
    args = command("submit", "--url", server.url, "--ignore-eos", "--max-tokens", 10**6, "x")
    with subprocess.Popen(args, stderr=subprocess.PIPE, text=True) as client:
        job_id = client.stderr.readline().split()[-1]
        client.send_signal(signal.SIGINT)
        assert f"sfi jobs follow {job_id}" in client.stderr.read()
    job_when(server, job_id, lambda job: job["status"] == "running")
    assert run("jobs", "--limit", 1, env=env).stdout.splitlines()[1].split()[:2] == [
        job_id,
        "running",
    ]
    assert "is cancelled" in run("jobs", "cancel", job_id, env=env).stderr
    assert "was cancelled" in only_error(run("jobs", "follow", job_id, env=env))

    job_id = run("submit", "--detach", "--temperature", 0, CASE["prompt"], env=env).stdout.strip()
    assert run("jobs", "follow", job_id, env=env).stdout == CASE["answer"] + "\n"
    assert json.loads(run("jobs", "show", job_id, env=env).stdout)["status"] == "completed"
    assert json.loads(run("jobs", "--json", env=env).stdout)[0]["id"] == job_id
    assert run("jobs", "delete", job_id, env=env).returncode == 0
    assert "no job" in only_error(run("jobs", "show", job_id, env=env))
    assert "takes a job's id" in only_error(run("jobs", "cancel", env=env))
