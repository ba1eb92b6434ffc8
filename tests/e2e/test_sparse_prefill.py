"""Prefills that read only the blocks that they choose, and chunks that pause between layers."""

import json
import random

import pytest
import torch

from support.counts import cached, metrics
from support.cuda import needs_cuda
from support.jobs import ended, job_when, submit
from support.models import write_random_model
from support.oracle import Yardstick, transformers_logprobs
from support.processes import EMULATED, IN_F32, Server, only_error, run, wait_until
from support.sparse import SparseReference

SPARSE = {"mode": "dense", "sparse_prefill": True, "sparse_threshold": 0.5}
HURRIED = ["--latency-target", 0.001]  # so that every chunk pauses


def blocky_prompt(length, seed=0):
    """Each block mostly repeats a token of its own, so that the blocks' mean keys differ."""
    chance = random.Random(seed)
    own = chance.choices(range(256), k=length // 64 + 1)
    return [own[i // 64] if chance.random() < 0.7 else chance.randrange(256) for i in range(length)]


PROMPT = blocky_prompt(3100)


def body_of(prompt=PROMPT, **options):
    body = {"prompt": prompt, "max_tokens": 16, "temperature": 0, "logprobs": 0, "ignore_eos": True}
    return body | {"sfi": SPARSE | {"trace": True} | options}


def ask(server, prompt=PROMPT, salt="", **options):
    return server.post("/v1/completions", **body_of(prompt, **options), cache_salt=salt)


def logprobs_of(reply):
    return torch.tensor(reply["choices"][0]["logprobs"]["token_logprobs"])


def check_rule(model, reply, prompt=PROMPT):
    """The reply is much nearer to the rule than the rule is to dense attention."""
    ids = reply["sfi"]["token_ids"]
    rule = SparseReference(model, prompt, ids, SPARSE["sparse_threshold"])
    dense = transformers_logprobs(model, prompt, ids, torch.float32)
    wanted = rule.logprobs[range(len(ids)), ids]
    error = (logprobs_of(reply) - wanted).abs().mean()
    effect = (dense[range(len(ids)), ids] - wanted).abs().mean()
    print(f"error {error:.5f}, effect {effect:.5f}, share {rule.read / rule.seen:.3f}")
    assert error < effect / 10
    assert reply["sfi"]["sparse_prefill"]["tokens"] == 256 * len(rule.runs)
    return rule.read / rule.seen


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    shape = {"num_hidden_layers": 3, "max_position_embeddings": 32768}
    return write_random_model(tmp_path_factory.mktemp("sparse"), **shape)


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (1, []),
        (3, ["--max-chunk", 100, *HURRIED]),
        (2, ["--tensor-parallel", 2]),
        (2, ["--kv-device", "2MiB", "--kv-host", "1MiB", "--kv-disk", "64MiB", *HURRIED]),
    ],
)
def test_it_follows_the_rule_on_any_layout_cold_and_cached(model, ranks, flags):
    with Server(model, *flags, ranks=ranks, env=IN_F32) as server:
        shorter, longer, again = ask(server, PROMPT[:2400]), ask(server), ask(server)
        cold = ask(server, salt="other")
    assert [cached(reply) for reply in (shorter, longer, again, cold)] == [0, 2048, 2816, 0]
    assert again["sfi"]["sparse_prefill"]["share_read"] is None
    share = check_rule(model, cold)
    for reply in (longer, again):
        assert torch.allclose(logprobs_of(reply), logprobs_of(cold), atol=0.01)
    assert share < 0.7
    assert cold["sfi"]["sparse_prefill"]["share_read"] == pytest.approx(share, abs=0.005)


@needs_cuda
@pytest.mark.heavy
def test_it_follows_the_rule_on_the_emulated_gpu(model):
    prompt = PROMPT[:2050]
    with Server(model, "--device", "cuda", *HURRIED, ranks=2, env=EMULATED) as server:
        reply = ask(server, prompt)
    share = check_rule(model, reply, prompt)
    assert reply["sfi"]["sparse_prefill"]["share_read"] == pytest.approx(share, abs=0.01)


def test_dense_requests_never_get_sparse_pages_and_sparse_ones_get_dense_pages(model):
    with Server(model, env=IN_F32) as server:
        ask(server)
        dense = ask(server, sparse_prefill=False)
        sparse = ask(server)
        every_block = ask(server, salt="other", sparse_threshold=0)
    assert "sparse_prefill" not in dense["sfi"]
    assert (cached(dense), cached(sparse)) == (1280, 3072)
    assert sparse["sfi"]["sparse_prefill"] == {"tokens": 0, "share_read": None}
    assert every_block["sfi"]["sparse_prefill"] == {"tokens": 1536, "share_read": 1}
    ids = dense["sfi"]["token_ids"]
    yardstick = Yardstick(model, PROMPT, ids)
    for reply in (dense, sparse, every_block):
        assert yardstick.accepts(logprobs_of(reply), yardstick.exact[range(len(ids)), ids])


def test_cold_pages_that_nobody_chose_are_not_read(model):
    prompt = blocky_prompt(8000)
    flags = ["--kv-device", "3MiB", "--kv-host", 0, "--kv-disk", "64MiB", "--max-chunk", 256]
    with Server(model, *flags) as server:

        def disk_bytes(threshold):
            before = metrics(server)["sfi_tier_read_bytes_total", "disk"]
            body = body_of(prompt, sparse_threshold=threshold) | {"max_tokens": 1}
            server.post("/v1/completions", **body)
            return metrics(server)["sfi_tier_read_bytes_total", "disk"] - before

        assert 0 < disk_bytes(1) < disk_bytes(0) / 2


def test_a_killed_job_resumes_as_it_was_asked_and_takes_its_pages_when_deleted(model, tmp_path):
    prompt = blocky_prompt(30000)
    with Server(model, "--state-dir", tmp_path, "--threads", 1, env=IN_F32) as server:
        sparse = submit(server, body_of(prompt))
        body = body_of() | {"sfi": {}, "cache_salt": "other"}
        job_when(server, sparse, lambda job: job["progress"]["prefilled_tokens"] > 8000)
        dense = submit(server, body)
        server.kill()
    with Server(model, "--state-dir", tmp_path, "--sparse-prefill", env=IN_F32) as server:
        resumed = ended(server, sparse)["result"]
        assert "sparse_prefill" not in ended(server, dense)["result"]["sfi"]
        assert server.client.delete(f"/v1/jobs/{sparse}").status_code == 200
        wait_until(lambda: server.get("/v1/cluster")["sequences"]["running"] == 0)
        whole = ask(server, prompt)
    assert cached(whole) == 0 < 4000 < cached(resumed) < 29000
    assert torch.allclose(logprobs_of(resumed), logprobs_of(whole), atol=0.01)


def test_the_measuring_commands_know_of_it(model, tmp_path):
    (tmp_path / "text").write_text("".join(chr(97 + token % 26) for token in blocky_prompt(6000)))
    flags = ["--model", model, "--sparse-prefill", "--json", "--context", 4096]
    text = ["-f", tmp_path / "text", "--selector", '{"sparse_threshold":0.5}']
    sizes = ["--documents", 1, "--tokens", 1, "--answer-tokens", 0, "--questions", 0]
    variants = json.loads(run("eval", *flags, *text, *sizes, "--no-controls").stdout)["variants"]
    assert variants[1]["name"] == "dense, sparse prefill"
    assert variants[0]["fidelity"]["kl"]["mean"] == 0 < 1e-4 < variants[1]["fidelity"]["kl"]["mean"]

    sizes = ["--task", "story", "--tokens", 2, "--repeats", 1, "--mode", "dense"]
    (document,) = json.loads(run("bench", *flags, *text, *sizes).stdout)["documents"]
    assert 0 < document["sparse_prefill"]["share_read"] < 0.8
    assert document["sparse_prefill"]["dense_seconds"] > 0
    assert "needs --file" in only_error(run("bench", *flags))

    def planned_seconds(*more):
        plan = json.loads(run("plan", "--context", 30000, "--model", model, "--json", *more).stdout)
        return plan["bounds"]["dense"]["min_prefill_seconds"]

    assert planned_seconds("--sparse-prefill") < planned_seconds() / 2


def test_an_unknown_set_of_kernels_is_refused(model):
    result = run("run", "--model", model, "x", env={"SFI_CPU_KERNELS": "mmx"})
    assert "choose one of f32, " in only_error(result)
