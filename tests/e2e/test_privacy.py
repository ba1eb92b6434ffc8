"""What is erased, and what one tenant can learn of another."""

import json
import os
import shutil
import signal
import struct
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support.jobs import ENDLESS, ended, post_job, submit
from support.processes import ROOT, Server, only_error, run, wait_until

SECRET = "".join(f"account {n * 7919:07} " for n in range(70))[:1100]
OTHER = "".join(f"weather {n * 104729:08}" for n in range(70))[:1100]


def body(prompt, **fields):
    return {"prompt": prompt, "max_tokens": 2, "echo": True} | fields


def contents(folder):
    return b"".join(path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file())


def kv_blocks(folder):
    """Every 4 KiB of the page files that holds KV. Headers and records are mostly zeros."""
    files = [path.read_bytes() for path in folder.rglob("*.sfi-kv")]
    blocks = (data[at : at + 4096] for data in files for at in range(0, len(data), 4096))
    return {block for block in blocks if block.count(0) < 1024}


def stored(folder, pages):
    """The blocks, once that many pages of the random model are on the disk."""
    blocks_in_page = 3 * 3 * 2 * 256 * 64 * 2 // 4096
    return wait_until(lambda: len(found := kv_blocks(folder)) >= pages * blocks_in_page and found)


def traces(folder, blocks):
    data = contents(folder)
    start = SECRET[:40].encode()
    found = {"text": start in data, "tokens": struct.pack("<40i", *start) in data}
    found["KV"] = bool(blocks & kv_blocks(folder))
    return {name for name, is_there in found.items() if is_there}


def cached(server, prompt, **fields):
    usage = server.complete(prompt, max_tokens=1, **fields)["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"]


def finish(server, prompt, **fields):
    return ended(server, submit(server, body(prompt, **fields)))["id"]


def delete(server, job_id):
    assert server.client.delete(f"/v1/jobs/{job_id}").status_code == 200


def use_key(server, key):
    server.client.headers["Authorization"] = f"Bearer {key}"


@pytest.mark.parametrize(("ranks", "flags"), [(1, []), (2, ["--kv-device", "4MiB"])])
def test_the_last_job_takes_its_text_and_kv_with_it(random_model, tmp_path, ranks, flags):
    with Server(random_model, "--state-dir", tmp_path, *flags, ranks=ranks) as server:
        first, second = finish(server, SECRET), finish(server, SECRET)
        blocks = stored(tmp_path, 4)
        finish(server, OTHER)
        delete(server, first)
        assert traces(tmp_path, blocks) == {"text", "KV"}
        delete(server, second)
        assert traces(tmp_path, blocks) == set()
        assert (cached(server, SECRET), cached(server, OTHER)) == (0, 1024)


def test_a_running_job_is_erased_too(random_model, tmp_path):
    with Server(random_model, "--state-dir", tmp_path) as server:
        job_id = submit(server, ENDLESS | {"prompt": SECRET})
        blocks = stored(tmp_path, 4)
        assert traces(tmp_path, blocks) == {"tokens", "KV"}
        delete(server, job_id)
        assert traces(tmp_path, blocks) == set()


def test_what_a_plain_request_used_or_uses_stays(random_model, tmp_path):
    with Server(random_model, "--state-dir", tmp_path) as server:
        job_ids = [finish(server, prompt) for prompt in (SECRET, OTHER)]
        assert cached(server, SECRET[:600]) == 512
    with Server(random_model, "--state-dir", tmp_path) as server:
        request = ENDLESS | {"prompt": OTHER, "stream": True}
        with server.client.stream("POST", "/v1/completions", json=request) as running:
            lines = running.iter_lines()
            next(line for line in lines if '"text":""' not in line and line)
            for job_id in job_ids:
                delete(server, job_id)
        assert (cached(server, SECRET), cached(server, OTHER)) == (512, 1024)


@pytest.mark.parametrize("spills", [False, True])
def test_an_answers_pages_are_stored_and_erased_like_a_prompts(random_model, tmp_path, spills):
    fields = {"max_tokens": 1100, "ignore_eos": True, "sfi": {"trace": True}}
    flags = ["--kv-device", "2MiB", "--kv-host", 0, "--mode", "dense"] if spills else []
    with Server(random_model, "--state-dir", tmp_path, *flags) as server:
        job = ended(server, submit(server, {"prompt": [121]} | fields))
        answer = server.complete([120], **fields)["sfi"]["token_ids"]
    blocks = stored(tmp_path, 8)
    with Server(random_model, "--state-dir", tmp_path) as server:
        assert cached(server, [120, *answer]) == 1024
        follow_up = [121, *job["result"]["sfi"]["token_ids"]]
        second = ended(server, submit(server, {"prompt": follow_up, "max_tokens": 1}))
        assert second["result"]["usage"]["prompt_tokens_details"]["cached_tokens"] == 1024
        delete(server, second["id"])
        assert blocks <= kv_blocks(tmp_path)
        delete(server, job["id"])
        assert server.client.delete("/v1/cache").json()["erased_pages"] == 4  # none is the job's
        assert traces(tmp_path, blocks) == set()


def test_the_pages_of_an_unfinished_answer_go_with_their_job(random_model, tmp_path):
    flags = ["--kv-device", "2MiB", "--kv-host", 0, "--mode", "dense"]
    with Server(random_model, "--state-dir", tmp_path, *flags) as server:
        job_id = submit(server, ENDLESS)
        blocks = stored(tmp_path, 2)  # they have spilled
        server.post(f"/v1/jobs/{job_id}/cancel")
        delete(server, job_id)
        assert traces(tmp_path, blocks) == set()
        assert server.client.delete("/v1/cache").json()["erased_pages"] == 0


def test_a_job_that_expires_takes_its_pages(random_model, tmp_path):
    with Server(random_model, "--state-dir", tmp_path) as server:
        finish(server, SECRET)
        blocks = stored(tmp_path, 4)
    with Server(random_model, "--state-dir", tmp_path, "--job-retention", 1):
        wait_until(lambda: not traces(tmp_path, blocks), timeout=30)


def test_pages_expire_while_it_runs_and_while_it_is_off(random_model, probe_model, tmp_path):
    brief = ["--state-dir", tmp_path, "--kv-retention", 2]
    with Server(random_model, *brief) as server:
        cached(server, SECRET)
        blocks = stored(tmp_path, 4)
        wait_until(lambda: not traces(tmp_path, blocks), timeout=30)
    for next_model in (random_model, probe_model):
        with Server(random_model, "--state-dir", tmp_path) as server:
            assert cached(server, SECRET) == 0
        assert traces(tmp_path, blocks) == {"KV"}
        time.sleep(2)
        with Server(next_model, *brief):
            assert traces(tmp_path, blocks) == set()


@pytest.mark.parametrize("command", ["run", "eval", "bench"])
def test_every_command_that_keeps_pages_expires_them(random_model, tmp_path, command):
    kv, text = tmp_path / "kv", tmp_path / "text"
    text.write_text(OTHER * 2)
    with Server(random_model, "--kv-dir", kv) as server:
        cached(server, SECRET)
        blocks = stored(kv, 4)
    time.sleep(1)
    flags = {
        "run": ["--max-tokens", 1, "--raw", "x"],
        "eval": ["--context", 1024, "--documents", 1, "--tokens", 1, "--questions", 0],
        "bench": ["--context", 1200, "--task", "summary", "--tokens", 2, "--repeats", 1],
    }[command]
    places = ["--model", random_model, "--file", text, "--kv-dir", kv, "--kv-retention", 1]
    assert run(command, *places, *flags).returncode == 0
    assert traces(kv, blocks) == set()


def test_pages_of_format_1_count_as_used_at_the_upgrade(probe_model, tmp_path):
    shutil.unpack_archive(ROOT / "tests/e2e/data/pages_format_1.tar.xz", tmp_path)
    before = kv_blocks(tmp_path), run("cache", "--kv-dir", tmp_path).stdout.count(": 1 pages")
    with Server(probe_model, "--kv-dir", tmp_path, "--kv-retention", 60, ranks=2):
        pass
    after = kv_blocks(tmp_path), run("cache", "--kv-dir", tmp_path).stdout.count(": 1 pages")
    assert before == after
    assert after[1] == 4


def test_an_erasure_that_a_kill_cut_short_is_finished_at_the_next_start(random_model, tmp_path):
    with Server(random_model, "--state-dir", tmp_path, ranks=2) as server:
        job_id = finish(server, SECRET)
        blocks = stored(tmp_path, 4)
        os.kill(server.rank_pids()[1], signal.SIGSTOP)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(delete, server, job_id)
            wait_until(lambda: server.client.get(f"/v1/jobs/{job_id}").status_code == 404, 10)
            server.kill()
    assert traces(tmp_path, blocks) == {"KV"}
    with Server(random_model, "--state-dir", tmp_path, ranks=2):
        wait_until(lambda: not traces(tmp_path, blocks), timeout=30)


def test_in_memory_keeps_a_request_off_the_disk(random_model, tmp_path):
    private = {"prompt_cache_retention": "in_memory"}
    with Server(random_model, "--kv-dir", tmp_path / "reference") as server:
        cached(server, SECRET)
    blocks = stored(tmp_path / "reference", 4)
    state = tmp_path / "state"
    with Server(random_model, "--state-dir", state, "--kv-device", "6MiB") as server:
        assert [cached(server, SECRET, **private) for _ in range(2)] == [0, 1024]
        for start in "abc":  # these need their room
            cached(server, start + OTHER)
        too_long = server.client.post(
            "/v1/completions", json=body(SECRET * 4, **private, sfi={"mode": "dense"})
        )
        assert too_long.json()["error"]["param"] == "prompt_cache_retention"
        assert post_job(server, body("x", **private)).status_code == 400
    assert kv_blocks(state)
    assert traces(state, blocks) == set()


def test_sfi_cache_shows_and_erases_what_run_stored(random_model, tmp_path):
    env = {"XDG_STATE_HOME": str(tmp_path)}
    run("run", "--model", random_model, "--max-tokens", 1, SECRET, env=env)
    blocks = stored(tmp_path, 4)
    assert "4 pages, 1024 tokens" in run("cache", env=env).stdout
    with Server(random_model, "--kv-dir", tmp_path / "sfi/kv"):
        assert "another process" in only_error(run("cache", "erase", env=env))
    assert "erased 4 pages" in run("cache", "erase", env=env).stdout
    assert traces(tmp_path, blocks) == set()
    assert "no pages" in run("cache", env=env).stdout


@pytest.mark.parametrize("query", ["ab+cd", "ab%2Bcd"])
def test_a_salt_with_a_plus_is_erased(random_model, query):
    with Server(random_model) as server:
        for salt in ("ab+cd", "abcd"):
            cached(server, SECRET, cache_salt=salt)
        assert server.client.delete(f"/v1/cache?cache_salt={query}").json()["erased_pages"] == 4


@pytest.mark.parametrize(
    ("flags", "env"),
    [(["--api-key", ""], {}), ([], {"SFI_API_KEY": ""}), (["--api-key-file", ""], {})],
)
def test_an_empty_key_does_not_open_the_server(flags, env):
    result = run("serve", "--model", "/none", "--port", 0, *flags, env=env)
    assert "/none" not in only_error(result)


def test_each_key_has_its_own_jobs_and_cache(random_model, tmp_path):
    keys, state = tmp_path / "keys", tmp_path / "state"
    with Server(random_model, "--state-dir", state, "--api-key", "ann") as server:
        use_key(server, "ann")
        anns = submit(server, body(SECRET), **{"Idempotency-Key": "k"})
        ended(server, anns)
    keys.write_text("# the team\r\nbob\r\n\r\nann\r\n")
    with Server(random_model, "--state-dir", state, "--api-key-file", keys) as server:
        use_key(server, "# the team")
        assert server.client.get("/v1/jobs").status_code == 401
        use_key(server, "bob")
        assert server.get("/v1/jobs")["data"] == []
        for method, tail in (("GET", ""), ("GET", "/events"), ("POST", "/cancel"), ("DELETE", "")):
            assert server.client.request(method, f"/v1/jobs/{anns}{tail}").status_code == 404
        assert server.client.get("/v1/jobs", params={"after": anns}).status_code == 404
        bobs = ended(server, submit(server, body(SECRET), **{"Idempotency-Key": "k"}))
        assert bobs["id"] != anns
        assert bobs["result"]["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
        delete(server, bobs["id"])
        assert cached(server, SECRET) == 0
        assert server.client.delete("/v1/cache").json()["erased_pages"] == 4
        use_key(server, "ann")
        assert [job["id"] for job in server.get("/v1/jobs")["data"]] == [anns]
        assert cached(server, SECRET) == 1024


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can run a client as another user")
@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_each_unix_user_is_a_tenant(random_model, host):
    def as_nobody(path, *flags):
        curl = ["curl", "-sSg", "--noproxy", "*", *flags, server.url + path]
        return json.loads(subprocess.run(curl, user=65534, capture_output=True, check=True).stdout)

    addresses = Path("/proc/net/if_inet6")
    if host == "::1" and not (addresses.exists() and "lo" in addresses.read_text()):
        pytest.skip("this machine has no IPv6")
    with Server(random_model, "--host", host) as server:
        own = finish(server, SECRET)
        assert as_nobody("/v1/jobs")["data"] == []
        assert as_nobody(f"/v1/jobs/{own}")["error"]["code"] == "job_not_found"
        usage = as_nobody("/v1/completions", "-d", json.dumps(body(SECRET)))["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] == 0
        line = {"url": "/v1/completions", "body": body("x")}
        theirs = as_nobody("/v1/jobs", "-d", json.dumps(line))["id"]
        assert [job["id"] for job in as_nobody("/v1/jobs")["data"]] == [theirs]
        assert [job["id"] for job in server.get("/v1/jobs")["data"]] == [own]
