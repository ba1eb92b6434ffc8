"""Downloads, against a Hub of our own."""

import hashlib
import json
import os
import shutil
import subprocess
import threading
import time
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download, scan_cache_dir

from support.hub import REPOSITORY, Hub
from support.models import write_random_model
from support.processes import Server, command, only_error, run, wait_until

WEIGHTS = "model.safetensors"


@pytest.fixture
def hub(random_model):
    running = Hub(random_model)
    yield running
    running.close()


@pytest.fixture
def env(hub, tmp_path):
    clean = {name: "" for name in os.environ if name.startswith(("HF_", "HUGGING", "TRANSFORMERS"))}
    return clean | {"HF_HOME": str(tmp_path), "HF_ENDPOINT": hub.url() + "/", "no_proxy": "*"}


@pytest.fixture
def fetch(env):
    def run_model(model=REPOSITORY, ranks=1, **more):
        return run("run", "--model", model, "--max-tokens", 1, "x", ranks=ranks, env=env | more)

    return run_model


@pytest.fixture
def blob(hub, tmp_path):
    return (
        tmp_path / "hub/models--owner--tiny/blobs" / hashlib.sha256(hub.files[WEIGHTS]).hexdigest()
    )


def partial_files(blob):
    return list(blob.parent.glob(f"{blob.name}*.incomplete"))


@pytest.fixture
def start_download(hub, env, blob):
    """Starts a process, and returns it halfway through the weights, with the gate that holds it."""
    started = []

    def start():
        hub.gates.append(gate := threading.Event())
        arguments = command("run", "--model", REPOSITORY, "--max-tokens", 1, "x")
        process = subprocess.Popen(arguments, env=os.environ | env, stdin=subprocess.DEVNULL)
        started.append((process, gate))
        half = len(hub.files[WEIGHTS]) // 2
        wait_until(lambda: any(path.stat().st_size == half for path in partial_files(blob)))
        return process, gate

    yield start
    for process, gate in started:
        process.kill()
        process.wait()
        gate.set()


def test_three_ranks_download_once_into_the_standard_cache(hub, fetch, tmp_path):
    assert fetch(ranks=3).returncode == 0
    assert len(hub.downloads(WEIGHTS)) == 1
    found = hf_hub_download(REPOSITORY, WEIGHTS, cache_dir=tmp_path / "hub", local_files_only=True)
    assert Path(found).read_bytes() == hub.files[WEIGHTS]
    assert not scan_cache_dir(tmp_path / "hub").warnings
    assert fetch().returncode == 0
    assert len(hub.downloads(WEIGHTS)) == 1


def test_what_huggingface_hub_cached_works_offline(hub, fetch, tmp_path):
    assert "HF_HUB_OFFLINE" in only_error(fetch(HF_HUB_OFFLINE="1"))
    for name in hub.files:
        hf_hub_download(REPOSITORY, name, cache_dir=tmp_path / "hub", endpoint=hub.url())
    hub.requests.clear()
    assert fetch(HF_HUB_OFFLINE="true").returncode == 0
    assert not hub.requests


def test_a_cached_snapshot_gains_the_files_for_chat(hub, fetch, tmp_path):
    chat = {"special_tokens_map.json": b"{}", "chat_template.jinja": b"{{ messages }}"}
    chat["tokenizer_config.json"] = hub.files.pop("tokenizer_config.json")
    assert fetch().returncode == 0
    hub.files |= chat
    assert fetch().returncode == 0
    for name, content in chat.items():
        found = hf_hub_download(REPOSITORY, name, cache_dir=tmp_path / "hub", local_files_only=True)
        assert Path(found).read_bytes() == content
    assert len(hub.downloads(WEIGHTS)) == 1


def test_the_cache_serves_when_the_hub_refuses_or_is_down(hub, fetch):
    assert fetch().returncode == 0
    hub.token = "hf_secret"
    refused = fetch()
    hub.close()
    for result in (refused, fetch()):
        assert (result.returncode, "using the cached copy" in result.stderr) == (0, True)
    assert "HF_ENDPOINT" in only_error(fetch("owner/other"))


def test_the_token_never_follows_a_redirect_to_another_host(hub, fetch, tmp_path):
    hub.token = "hf_secret"
    assert "HF_TOKEN" in only_error(fetch())
    assert fetch("owner/renamed", HF_TOKEN="hf_secret").returncode == 0
    (tmp_path / "token").write_text("hf_secret\n")
    assert fetch().returncode == 0
    assert [headers["Authorization"] for headers in hub.downloads(WEIGHTS)] == [None, None]


@pytest.mark.parametrize("honours_range", [True, False])
def test_an_interrupted_download_resumes_in_a_later_run(hub, fetch, honours_range):
    hub.cut_after, hub.storage_fails_after = 100_000, 2
    assert fetch().returncode == 2
    hub.cut_after, hub.storage_fails_after, hub.honours_range = None, None, honours_range
    assert fetch().returncode == 0
    assert hub.downloads(WEIGHTS)[-1]["Range"] == "bytes=200000-"


@pytest.mark.parametrize(
    ("file", "status"),
    [("tokenizer.json", 503), ("generation_config.json", 429), ("config.json", 408)],
)
def test_a_head_is_tried_again(hub, fetch, file, status):
    hub.failures["HEAD", file] = [(status, {})]
    assert fetch().returncode == 0
    assert not hub.failures["HEAD", file]


@pytest.mark.parametrize(
    ("method", "status", "headers"),
    [("GET", 503, {"Retry-After": 2}), ("HEAD", 429, {"RateLimit": '"resolvers";r=0;t=1'})],
)
def test_it_waits_as_long_as_the_hub_asks(hub, fetch, method, status, headers):
    hub.failures[method, "tokenizer.json"] = [(status, headers)]
    start = time.monotonic()
    result = fetch()
    assert time.monotonic() - start >= 2
    assert (result.returncode, "trying again in 2 s" in result.stderr) == (0, True)


@pytest.mark.parametrize("wait", [86400, "Fri, 01 Jan 2100 00:00:00 GMT"])
def test_a_very_long_wait_is_reported_at_once(hub, fetch, wait):
    hub.failures["GET", "tokenizer.json"] = [(429, {"Retry-After": wait})]
    assert "asks for a wait of" in only_error(fetch())


def test_retries_end_and_are_skipped_if_there_is_a_cached_copy(hub, fetch):
    failures = hub.failures["HEAD", "config.json"] = [(503, {"Retry-After": 0})] * 6
    assert "answered 503" in only_error(fetch())
    assert not failures
    assert fetch().returncode == 0
    failures.append((503, {"Retry-After": 300}))
    assert "using the cached copy" in fetch().stderr


@pytest.mark.parametrize(
    ("variables", "sent"),
    [
        ({"HF_HUB_DISABLE_IMPLICIT_TOKEN": "true"}, None),
        ({"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1", "HF_TOKEN": "new"}, None),
        ({"HF_HUB_DISABLE_IMPLICIT_TOKEN": "0"}, "Bearer saved"),
        ({"HUGGING_FACE_HUB_TOKEN": "old"}, "Bearer old"),
        ({"HUGGING_FACE_HUB_TOKEN": "old", "HF_TOKEN": "new\n"}, "Bearer new"),
        ({"HF_TOKEN": " "}, "Bearer saved"),
    ],
)
def test_which_token_is_sent(hub, fetch, tmp_path, variables, sent):
    (tmp_path / "token").write_text("saved\n")
    assert fetch(**variables).returncode == 0
    assert {h["Authorization"] for server, _, _, h in hub.requests if server == "hub"} == {sent}


def test_a_refusal_says_that_the_token_was_withheld(hub, fetch):
    hub.token = "hf_secret"
    result = fetch(HF_TOKEN="hf_secret", HF_HUB_DISABLE_IMPLICIT_TOKEN="1")
    assert "unset HF_HUB_DISABLE_IMPLICIT_TOKEN" in only_error(result)


def test_transformers_offline_counts_unless_hf_hub_offline_is_set(hub, fetch):
    assert "TRANSFORMERS_OFFLINE is set" in only_error(fetch(TRANSFORMERS_OFFLINE="yes"))
    assert not hub.requests
    assert fetch(TRANSFORMERS_OFFLINE="yes", HF_HUB_OFFLINE="0").returncode == 0


def test_a_mirror_may_redirect_to_another_host_which_gets_no_token(hub, fetch):
    mirror = {"HF_ENDPOINT": hub.url("mirror"), "HF_TOKEN": "hf_secret"}
    hub.token = "hf_secret"
    assert "only to the host that HF_ENDPOINT names" in only_error(fetch(**mirror))
    hub.token = None
    assert fetch("owner/renamed", **mirror).returncode == 0
    sent = {(server, headers["Authorization"]) for server, _, _, headers in hub.requests}
    assert sent == {("mirror", "Bearer hf_secret"), ("hub", None), ("storage", None)}


def test_a_file_over_50_gb_needs_xet(hub, fetch, blob):
    hub.sizes[WEIGHTS] = 50 * 10**9 + 1
    message = only_error(fetch())
    assert all(words in message for words in (WEIGHTS, "Xet", f"hf download {REPOSITORY}"))
    assert not hub.downloads(WEIGHTS)
    blob.write_bytes(hub.files[WEIGHTS])
    assert fetch().returncode == 0


def test_two_downloads_whose_locks_do_not_meet(hub, fetch, start_download, blob, tmp_path):
    """Removing the lock's file has the effect of a file system whose locks stay on one host."""
    first, gate = start_download()
    shutil.rmtree(tmp_path / "hub/.locks")
    assert fetch().returncode == 0
    published = blob.stat().st_ino
    gate.set()
    assert first.wait(60) == 0
    assert blob.read_bytes() == hub.files[WEIGHTS]
    assert (blob.stat().st_ino, partial_files(blob)) == (published, [])


def test_a_download_that_was_killed_on_another_host_resumes(hub, fetch, start_download, blob):
    process, _ = start_download()
    process.kill()
    process.wait()
    partial_files(blob)[0].rename(f"{blob}.elsewhere.0.incomplete")
    assert fetch().returncode == 0
    assert hub.downloads(WEIGHTS)[-1]["Range"] == f"bytes={len(hub.files[WEIGHTS]) // 2}-"
    assert not partial_files(blob)


def test_failed_runs_leave_one_partial_file(hub, fetch, blob):
    hub.cut_after, hub.storage_fails_after = 100_000, 1
    assert [fetch().returncode for _ in range(3)] == [2] * 3
    assert [path.stat().st_size for path in partial_files(blob)] == [100_000]


def test_a_damaged_partial_file_is_downloaded_afresh(hub, fetch, blob):
    blob.parent.mkdir(parents=True)
    Path(f"{blob}.incomplete").write_bytes(bytes(1000))
    assert fetch().returncode == 0
    assert [headers["Range"] for headers in hub.downloads(WEIGHTS)] == ["bytes=1000-", None]


def test_additional_chat_templates_are_fetched_and_used(hub, env):
    hub.files["chat_template.jinja"] = b"plain"
    hub.files["additional_chat_templates/tool_use.jinja"] = b"<tool_call>{{ tools | length }}"
    chat = {"messages": [{"role": "user", "content": "x"}]}
    tools = [{"type": "function", "function": {"name": "ls"}}]
    with Server(REPOSITORY, env=env) as server:
        assert bytes(server.post("/tokenize", **chat)["tokens"]) == b"plain"
        assert bytes(server.post("/tokenize", **chat, tools=tools)["tokens"]) == b"<tool_call>1"


def test_damaged_weights_are_not_kept(hub, fetch):
    hub.corrupts = True
    assert "SHA-256" in only_error(fetch())
    hub.corrupts = False
    assert fetch().returncode == 0


def test_shards(hub, fetch, tmp_path):
    folder = write_random_model(tmp_path / "sharded", shard_size="300KB")
    hub.files = {path.name: path.read_bytes() for path in folder.iterdir()}
    assert WEIGHTS not in hub.files
    assert fetch().returncode == 0


@pytest.mark.parametrize("name", ["../../../../escaped.safetensors", "/tmp/escaped.safetensors"])
def test_a_shard_name_cannot_leave_the_cache(hub, fetch, name):
    hub.files[name] = hub.files.pop(WEIGHTS)
    hub.files[f"{WEIGHTS}.index.json"] = json.dumps({"weight_map": {"x": name}}).encode()
    assert "inside the checkpoint's folder" in only_error(fetch())
    assert not any("escaped" in file for _, _, file, _ in hub.requests)


def test_a_commit_cannot_leave_the_cache(hub, fetch, tmp_path):
    hub.commit = "../../../escaped"
    assert "X-Repo-Commit" in only_error(fetch())
    assert not list(tmp_path.iterdir())


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub, fetch):
    hub.files["config.json"] = hub.files["config.json"].replace(b'"llama"', b'"gemma"')
    assert "gemma" in only_error(fetch())
    assert not hub.downloads(WEIGHTS)


def test_names_that_are_no_model(fetch):
    assert "check the spelling" in only_error(fetch("owner/missing"))
    assert "neither a folder nor a Hub id" in only_error(fetch("./no/such/folder"))
