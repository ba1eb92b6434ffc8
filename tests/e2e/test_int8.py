"""`--kv-dtype int8` stays close to bf16, through the whole engine."""

import random

import pytest
import torch
from tokenizers import Tokenizer

from support.models import edit_weights, write_random_model
from support.probe import make_case
from support.processes import ROOT, Server, only_error, run
from support.replay import DEVICES, replay
from support.yardsticks import MOST_KL, mean_kl

TOKENS = random.Random(0).choices(range(256), k=332)
PROMPT, FORCED = TOKENS[:300], TOKENS[300:]


def test_real_checkpoint(real_model):
    text = (ROOT / "docs/algorithm.md").read_text()
    tokens = Tokenizer.from_file(f"{real_model}/tokenizer.json").encode(text).ids
    assert 0 < mean_kl(real_model, tokens[:900], tokens[900:1028], ranks=2) < MOST_KL


@pytest.mark.parametrize("device", DEVICES)
def test_outliers_in_the_key_norm_are_balanced(tmp_path, device):
    def plant(weights):
        for name, tensor in weights.items():
            if name.endswith(("k_norm.weight", "q_norm.weight")):
                tensor[[5, 29, 37, 61]] *= 256 if "k_norm" in name else 1 / 256

    edit_weights(write_random_model(tmp_path, "qwen3", num_hidden_layers=2), plant)
    assert 0 < mean_kl(tmp_path, PROMPT, FORCED, 2, device) < MOST_KL


def test_the_selector_gets_the_true_norms(tmp_path):
    """With one layer, the keys are the same before they are stored."""

    def plant(weights):
        weights["model.layers.0.self_attn.k_proj.bias"][31::64] = 30

    edit_weights(write_random_model(tmp_path, "qwen2", num_hidden_layers=1), plant)
    options = {"budget": 64, "recent": 32, "prompt_rows": 1, "prior_max": 0.25, "recency": 0}
    bf16, int8 = (
        replay(tmp_path, PROMPT, FORCED[:1], options, kv_dtype=kv_dtype).evidence
        for kv_dtype in ("bf16", "int8")
    )
    # [KV head][two query heads, then the norms][position]
    true, ours = (evidence.reshape(3, 3, -1)[:, 2] for evidence in (bf16, int8))
    assert true.min() > 500
    torch.testing.assert_close(ours, true, rtol=3 / 256, atol=0)


def test_the_probe_answers_exactly_on_two_ranks(probe_model):
    case = make_case(32768, seed=2)
    with Server(
        probe_model, "--kv-dtype", "int8", "--mode", "sfi", "--recall", 0, ranks=2
    ) as server:
        reply = server.complete(case["prompt"], max_tokens=100)
    assert reply["choices"][0]["text"] == case["answer"]
    assert reply["sfi"]["approximated_tokens"] > 50
    assert reply["sfi"]["gather_bytes"] > 0


def test_a_head_size_that_int8_cannot_take(tmp_path):
    model = write_random_model(tmp_path, head_dim=24)
    assert "--kv-dtype bf16" in only_error(run("run", "--model", model, "--kv-dtype", "int8", "x"))
