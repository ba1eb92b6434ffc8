"""Jobs and batches through crashes, restarts and a full disk."""

import contextlib
import json
import random
import shutil
import socket
import sqlite3
import subprocess
import threading
import time
from pathlib import Path

import httpx
import pytest
from safetensors.torch import load_file, save_file

from support.jobs import ENDLESS, ended, events, job_when, post_job, probe_body, submit, text_of
from support.probe import make_case, write_model
from support.processes import ROOT, Server, command, small_disk, wait_until

LONG = {"prompt": "x", "max_tokens": 30_000, "ignore_eos": True, "temperature": 99}


@pytest.mark.heavy
def test_after_twenty_kills_every_acknowledged_job_is_completed_once(probe_model, tmp_path):
    rng, ids = random.Random(0), {}

    def case(seed):
        return make_case(300 + seed * 2731 % 6000, seed)

    def submit_next(server):
        """One whose answer was lost is sent again, under the same key."""
        seed = len(ids)
        ids[seed] = submit(server, probe_body(case(seed)), **{"Idempotency-Key": str(seed)})

    num_interrupted = 0
    for start in range(200):
        if start >= 20 and num_interrupted > 5:  # on a fast machine, few kills meet a running job
            break
        with Server(probe_model, "--state-dir", tmp_path, ranks=1 + start % 2) as server:
            num_interrupted += "were running" in server.log()
            if start % 4 == 3:  # on a slow machine, five kills of one job would rightly fail it
                for job_id in ids.values():
                    ended(server, job_id)
            killer = threading.Timer(rng.uniform(0, 0.8), server.kill)
            killer.start()
            with contextlib.suppress(httpx.TransportError):
                while True:
                    submit_next(server)
                    time.sleep(rng.uniform(0, 0.1))
            killer.join()
    with Server(probe_model, "--state-dir", tmp_path, ranks=2) as server:
        submit_next(server)
        for seed, job_id in ids.items():
            assert text_of(ended(server, job_id)) == case(seed)["answer"]
        assert len(server.get("/v1/jobs", limit=1000)["data"]) == len(ids) > 20
    print(f"{len(ids)} jobs; {num_interrupted} kills met one that was running")
    assert num_interrupted > 5


@pytest.mark.heavy
def test_a_stream_restarts_after_a_crash_and_the_stored_seed_holds(probe_model, tmp_path):
    with Server(probe_model, "--state-dir", tmp_path, "--mode", "sfi") as server:
        job_id = submit(server, LONG)
        texts = (event for event in events(server, job_id) if event[0] == "text")
        before = [next(texts)]
        server.kill()
    with Server(probe_model, "--state-dir", tmp_path) as server:
        after = [e for e in events(server, job_id, before[-1][1]) if e[0] != "progress"]
    restart, *middle, done = after
    assert (restart[0], done[2]["result"]["sfi"]["mode"]) == ("restart", "sfi")
    assert "".join(data["text"] for _, _, data in middle) == text_of(done[2])
    assert text_of(done[2]).startswith("".join(data["text"] for _, _, data in before))


@pytest.mark.heavy
def test_suspects_run_alone_and_one_that_keeps_crashing_fails(probe_model, tmp_path):
    def start():
        return Server(probe_model, "--state-dir", tmp_path)

    def statuses(server):
        return [job["status"] for job in server.get("/v1/jobs")["data"]][::-1]

    with start() as server:
        first, _ = submit(server, ENDLESS), submit(server, ENDLESS)
        wait_until(lambda: statuses(server) == ["running", "running"])
        server.kill()
    with contextlib.closing(sqlite3.connect(tmp_path / "jobs.db")) as database, database:
        # However fast the machine, none of the short runs below gets further than this.
        database.execute("UPDATE jobs SET generated_tokens = 1000000000 WHERE id = ?", [first])
    for is_drain in [False] * 4 + [True] * 2 + [False]:
        with start() as server:
            wait_until(lambda: statuses(server) == ["running", "queued"])
            if not is_drain:
                server.kill()
    with start() as server:
        wait_until(lambda: statuses(server) == ["failed", "running"])
        assert "crashed 5 times" in server.get(f"/v1/jobs/{first}")["error"]["message"]


def test_a_job_waits_for_its_own_model_and_for_enough_memory(probe_model, tmp_path):
    case, state = make_case(30_000, 0), ["--state-dir", tmp_path / "state"]
    with Server(probe_model, *state, "--max-running-jobs", 1) as server:
        blocker, job_id = submit(server, ENDLESS), submit(server, probe_body(case))
        unwanted = submit(server, probe_body(case))
    write_model(tmp_path / "tuned", sharpness=3)
    with Server(tmp_path / "tuned", *state) as server:
        assert "3 job(s) are for another model" in server.log()
        server.post(f"/v1/jobs/{blocker}/cancel")
    with Server(probe_model, *state, "--kv-device", "4M", "--kv-disk", 0) as server:
        held = job_when(server, job_id, lambda job: job["error"])
        assert (held["status"], held["error"]["code"]) == ("queued", "job_held")
        job_when(server, unwanted, lambda job: job["error"])
        cancelled = server.post(f"/v1/jobs/{unwanted}/cancel")
        assert (cancelled["status"], cancelled["error"]) == ("cancelled", None)
        assert ended(server, submit(server, {"prompt": "x"}))["status"] == "completed"
    with Server(probe_model, *state) as server:
        assert text_of(ended(server, job_id)) == case["answer"]


def test_submit_follows_its_job_through_a_crash(probe_model, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    case = make_case(40_000, 0)
    with Server(probe_model, "--state-dir", tmp_path, port=port) as server:
        args = command("submit", "--url", server.url, "--temperature", 0, case["prompt"])
        client = subprocess.Popen(args, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        client.stderr.readline()
        server.kill()
    with client, Server(probe_model, "--state-dir", tmp_path, port=port):
        assert client.communicate(timeout=120)[0] == case["answer"] + "\n"


@pytest.mark.heavy
def test_a_full_disk_refuses_new_jobs_and_harms_no_old_one(probe_model, tmp_path):
    mounted = small_disk(tmp_path, "16m")
    small, large = make_case(500, 0), make_case(40_000, 1)
    with Server(
        probe_model, "--state-dir", tmp_path, "--max-running-jobs", 1, wrapper=mounted
    ) as server:
        done = ended(server, submit(server, probe_body(small)))
        running, queued = submit(server, probe_body(large)), submit(server, probe_body(small))
        filler = Path(f"/proc/{server.process.pid}/root{tmp_path}/filler")
        with pytest.raises(OSError, match="No space"):
            filler.write_bytes(bytes(17 << 20))
        refused = post_job(server, probe_body(small))
        assert (refused.status_code, refused.json()["error"]["code"]) == (507, "storage_full")
        wait_until(
            lambda: f"{running}: 40000 prompt tokens" in server.log() and "held up" in server.log()
        )
        assert server.get(f"/v1/jobs/{done['id']}") == done
        assert (
            server.complete(small["prompt"], max_tokens=99)["choices"][0]["text"] == small["answer"]
        )
        filler.unlink()
        assert text_of(ended(server, running)) == large["answer"]
        assert text_of(ended(server, queued)) == small["answer"]
        assert len(server.get("/v1/jobs")["data"]) == 3


def test_a_resumed_job_keeps_the_date_that_its_template_printed(probe_model, tmp_path):
    template = "{{ 'x' * (day | default(strftime_now('%d')) | int) }}"
    flags = [probe_model, "--state-dir", tmp_path, "--chat-template", template]
    chat = {"messages": [{"role": "user", "content": "hi"}]}
    with Server(*flags, "--max-running-jobs", 1, env={"TZ": "WEST+12"}) as server:
        ahead = submit(server, ENDLESS)
        job_id = submit(server, chat | {"max_tokens": 1}, url="/v1/chat/completions")
        day = server.get(f"/v1/jobs/{job_id}")["progress"]["prompt_tokens"]
        server.kill()
    with Server(*flags, env={"TZ": "EAST-12"}) as server:
        server.post(f"/v1/jobs/{ahead}/cancel")
        assert server.post("/tokenize", **chat)["count"] != day
        assert ended(server, job_id)["result"]["usage"]["prompt_tokens"] == day
    with Server(*flags, "--chat-template-kwargs", '{"day": 40}') as server:
        assert server.post("/tokenize", **chat)["count"] == 40


def test_a_queued_job_waits_for_its_own_checkpoint(random_model, tmp_path):
    other = shutil.copytree(random_model, tmp_path / "other")
    weights = load_file(other / "model.safetensors")
    weights["model.layers.1.self_attn.v_proj.weight"][100, 50] += 1
    save_file(weights, other / "model.safetensors")
    flags = ["--state-dir", tmp_path / "state", "--max-running-jobs", 1]
    with Server(random_model, *flags) as server:
        first, queued = submit(server, ENDLESS), submit(server, {"prompt": "x"})
        job_when(server, first, lambda job: job["status"] == "running")
    with Server(other, *flags) as server:
        assert "2 job(s) are for another model" in server.log()
        server.client.delete(f"/v1/jobs/{first}")
        ended(server, submit(server, {"prompt": "y"}))
        assert server.get(f"/v1/jobs/{queued}")["status"] == "queued"
    with Server(random_model, *flags) as server:
        assert ended(server, queued)["status"] == "completed"


@pytest.mark.parametrize("version", [1, 2, 3, 4, 5])
def test_a_store_of_each_format_opens_whole(probe_model, tmp_path, version):
    """The dump holds a completed job and a queued one, both of probe case (200, 0)."""
    with contextlib.closing(sqlite3.connect(tmp_path / "jobs.db")) as database:
        database.executescript((ROOT / f"tests/e2e/data/jobs_format_{version}.sql").read_text())
    with Server(probe_model, "--state-dir", tmp_path, "--job-retention", 10**10) as server:
        queued, completed = (ended(server, job["id"]) for job in server.get("/v1/jobs")["data"])
        streamed = "".join(data.get("text", "") for _, _, data in events(server, completed["id"]))
    answer = make_case(200, 0)["answer"]
    assert (
        text_of(completed)
        == streamed
        == queued["result"]["choices"][0]["message"]["content"]
        == answer
    )


def test_the_response_and_the_unfinished_batch_of_format_4_open_whole(probe_model, tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "jobs.db")) as database:
        database.executescript((ROOT / "tests/e2e/data/jobs_format_4.sql").read_text())
        ((response_id,),) = database.execute("SELECT id FROM responses")
    with Server(probe_model, "--state-dir", tmp_path, "--job-retention", 10**10) as server:
        client = server.openai()
        output = wait_until(lambda: client.batches.list().data[0].output_file_id)
        (choice,) = client.files.content(output).json()["response"]["body"]["choices"]
        stored = client.responses.retrieve(response_id)
    assert choice["text"] == stored.output_text == make_case(200, 0)["answer"]


def test_the_labels_and_the_conversation_of_format_5_open_whole(probe_model, tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "jobs.db")) as database:
        database.executescript((ROOT / "tests/e2e/data/jobs_format_5.sql").read_text())
    case = make_case(200, 0)
    with Server(probe_model, "--state-dir", tmp_path, "--job-retention", 10**10) as server:
        first = server.get("/v1/jobs")["data"][-1]
        body = probe_body({"prompt": case["prompt"][-2:]})
        line = {"url": first["url"], "previous_job_id": first["id"], "body": body}
        follow_up = ended(server, server.client.post("/v1/jobs", json=line).json()["id"])
    assert (first["custom_id"], first["metadata"]) == ("first", {"team": "é"})
    assert text_of(follow_up) == case["answer"]


@pytest.mark.heavy
def test_a_batch_of_2000_lines_that_is_killed_and_rerun(probe_model, tmp_path):
    cases = {f"line {seed}": make_case(100 + seed % 300, seed) for seed in range(2000)}
    lines = (
        {"custom_id": name, "url": "/v1/completions", "body": probe_body(case)}
        for name, case in cases.items()
    )
    source, results = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("".join(json.dumps(line) + "\n" for line in lines))
    args = ["batch", "--model", probe_model, "-i", source, "-o", results]
    results.touch()
    for count in (1, 400, 1100):
        with subprocess.Popen(command(*args), stderr=subprocess.DEVNULL) as process:
            wait_until(lambda count=count: results.read_text().count("\n") >= count, timeout=300)
            process.kill()
    with results.open("a") as file:
        file.write('{"id":"batch_req_12')  # as if cut off in mid-write
    kept = results.read_text().rpartition("\n")[0]
    subprocess.run(command(*args, ranks=2), check=True, timeout=300)
    assert kept.count("\n") < 1999
    assert results.read_text().startswith(kept)
    answered = [json.loads(line) for line in results.read_text().splitlines()]
    assert sorted(
        (a["custom_id"], a["response"]["body"]["choices"][0]["text"]) for a in answered
    ) == sorted((name, case["answer"]) for name, case in cases.items())
