"""Dense log-probabilities are at least as close to transformers' float32 as its own bf16 run."""

import json
import shutil

import pytest
import torch
from tokenizers import Tokenizer

from support.models import GRANITE_350M, REAL_MODELS, edit_config, write_random_model
from support.oracle import Yardstick, transformers_logprobs
from support.processes import ROOT, Server
from support.replay import DEVICES, replay
from support.yardsticks import DENSE, FORCED, PROMPT, check_dense

ORIGINAL = {"original_max_position_embeddings": 128}
ROTARY = {
    "default": {"rope_type": "default"},
    "linear": {"rope_type": "linear", "factor": 4.0},
    "llama3": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
    }
    | ORIGINAL,
    "yarn": {"rope_type": "yarn", "factor": 64.0} | ORIGINAL,
}
VARIANTS = {
    "f16": {"dtype": torch.float16},
    "f32 in shards": {"dtype": torch.float32, "shard_size": "200KB"},
    "tied": {"tie_word_embeddings": True},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "qwen3 with biases": {"model_type": "qwen3", "attention_bias": True, "head_dim": 128},
    "no groups": {"num_key_value_heads": 6},
    "awkward sizes": {"hidden_size": 78, "intermediate_size": 101, "head_dim": 24},
    "tuned yarn": {
        "rope_parameters": ROTARY["yarn"]
        | {"rope_theta": 5e5, "beta_fast": 8.0, "beta_slow": 2.0, "truncate": False}
        | {"mscale": 0.7, "mscale_all_dim": 0.3}
    },
}


@pytest.mark.parametrize("scheme", ROTARY)
@pytest.mark.parametrize("model_type", ["llama", "qwen2", "qwen3"])
def test_every_architecture_and_rotary_scheme(tmp_path, model_type, scheme):
    rotary = ROTARY[scheme] | {"rope_theta": 1e4}
    check_dense(write_random_model(tmp_path, model_type, rope_parameters=rotary))


@pytest.mark.parametrize("variant", VARIANTS)
def test_other_checkpoints(tmp_path, variant):
    check_dense(write_random_model(tmp_path, **VARIANTS[variant]))


def test_every_instruction_set_and_number_of_ranks(random_model):
    check_dense(random_model, runs=[(1, device) for device in DEVICES] + [(3, None), (4, None)])


def test_the_check_catches_a_slightly_wrong_rotation(random_model, tmp_path):
    wrong = shutil.copytree(random_model, tmp_path / "wrong")
    edit_config(wrong, rope_parameters={"rope_type": "linear", "factor": 1.002, "rope_theta": 1e4})
    yardstick = Yardstick(random_model, PROMPT, FORCED)
    assert not yardstick.accepts(replay(wrong, PROMPT, FORCED, DENSE).logprobs)


@pytest.mark.parametrize("real_model", [*REAL_MODELS, GRANITE_350M], indirect=True)
def test_real_checkpoint(real_model):
    text = (ROOT / "docs/algorithm.md").read_text()
    tokens = Tokenizer.from_file(f"{real_model}/tokenizer.json").encode(text).ids
    check_dense(real_model, tokens[:530], tokens[530:578])


def test_rope_scaling_flag_over_http(random_model, tmp_path):
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8192}
    with Server(random_model, "--rope-scaling", json.dumps(scaling), ranks=2) as server:
        assert server.client.get("/v1/models").json()["data"][0]["max_model_len"] == 32768
        reply = server.complete(PROMPT, max_tokens=32, logprobs=0, sfi=DENSE | {"trace": True})
    ids = reply["sfi"]["token_ids"]
    ours = torch.tensor(reply["choices"][0]["logprobs"]["token_logprobs"])

    scaled = shutil.copytree(random_model, tmp_path / "scaled")
    edit_config(
        scaled, rope_parameters=scaling | {"rope_theta": 1e4}, max_position_embeddings=32768
    )
    yardstick = Yardstick(scaled, PROMPT, ids)
    assert yardstick.accepts(ours, yardstick.exact[range(32), ids])
    unscaled = transformers_logprobs(random_model, PROMPT, ids, torch.float32)
    assert not yardstick.accepts(ours, unscaled[range(32), ids])
