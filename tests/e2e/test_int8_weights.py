"""`--weight-dtype int8`, held to transformers on weights that PyTorch has rounded."""

import json
import random

import pytest

from support.counts import cached
from support.models import rounded_copy, write_random_model
from support.oracle import Yardstick
from support.probe import make_case
from support.processes import Server, run
from support.replay import DEVICES, replay

TOKENS = random.Random(0).choices(range(256), k=48)
PROMPT, FORCED = TOKENS[:40], TOKENS[40:]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_it_computes_with_the_rounded_weights(tmp_path, family, device):
    model = write_random_model(tmp_path / "stored", family)
    yardstick = Yardstick(rounded_copy(model, tmp_path / "rounded"), PROMPT, FORCED)
    own = replay(model, PROMPT, FORCED, {"mode": "dense"}, device=device, weight_dtype="int8")
    assert yardstick.accepts(own.logprobs)


def test_its_pages_are_its_own(probe_model, tmp_path):
    case = make_case(3000, seed=1)
    reused = []
    for weights in ("auto", "int8", "int8"):
        with Server(
            probe_model, "--weight-dtype", weights, "--kv-dir", tmp_path, ranks=2
        ) as server:
            reply = server.complete(case["prompt"], max_tokens=100)
        assert reply["choices"][0]["text"] == case["answer"]
        reused.append(cached(reply))
    assert reused == [0, 0, 2816]


def test_the_plan_counts_a_byte_for_each_weight(random_model):
    result = run("plan", "--model", random_model, "--weight-dtype", "int8", "--json")
    plan = json.loads(result.stdout)
    assert plan["weight_bytes"] == plan["parameters"]


@pytest.mark.long
def test_eval_reports_its_cost_on_a_real_model(real_model):
    sizes = [
        "--context",
        1024,
        "--documents",
        1,
        "--tokens",
        448,
        "--questions",
        0,
        "--no-controls",
    ]
    flags = ["-f", "/usr/share/common-licenses/GPL-3", "--weight-dtype", "int8", "--json"]
    variants = json.loads(run("eval", "--model", real_model, *sizes, *flags).stdout)["variants"]
    kl = {variant["name"]: variant["fidelity"]["kl"]["mean"] for variant in variants}
    assert list(kl) == ["dense", "dense, int8 weights, bf16 KV", "sfi"]
    assert 0.0005 < kl["dense, int8 weights, bf16 KV"] < 0.01
