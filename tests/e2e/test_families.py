"""A random checkpoint of each family, held to transformers."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from support.models import edit_config, rounded_copy, space_out_routers, write_random_model
from support.oracle import Yardstick
from support.probe import make_case
from support.processes import Server, only_error, run
from support.replay import DEVICES, replay
from support.sfi_case import SMALL, Case, prose
from support.yardsticks import DENSE, FORCED, MOST_KL, PROMPT, check_dense, mean_kl

GRANITE = {
    "embedding_multiplier": 5.0,
    "attention_multiplier": 0.09,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
}
EXPERTS = GRANITE | {"num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 64}
HYBRID = {"layer_types": ["full_attention"] * 3, "shared_intermediate_size": 80, "mamba_n_heads": 4}
# Each entry starts with its `model_type`. test_dense.py and test_experts.py have Llama and Qwen.
FAMILIES = {
    "granite": GRANITE | {"attention_bias": True, "mlp_bias": True},
    "granitemoe": EXPERTS,
    "granitemoehybrid": EXPERTS
    | HYBRID
    | {"num_local_experts": 0, "position_embedding_type": "rope"},
    "granitemoehybrid with experts and no rotation": EXPERTS | HYBRID,
    "smollm3": {"no_rope_layer_interval": 2, "pad_token_id": None, "head_dim": 128},
}
GPUS = [name for name in DEVICES if "Cuda" in name]
SHORT = PROMPT[:40]


@pytest.fixture(scope="module", params=FAMILIES)
def model(request, tmp_path_factory):
    settings = FAMILIES[request.param]
    folder = write_random_model(
        tmp_path_factory.mktemp("family"), request.param.split()[0], **settings
    )
    if settings.get("num_local_experts"):
        space_out_routers(folder, settings["num_local_experts"])
    return folder


def test_dense_mode_on_one_and_three_ranks(model):
    check_dense(model, runs=[(1, None), (3, None)])


@pytest.mark.heavy
@pytest.mark.parametrize("device", GPUS)
def test_dense_mode_on_a_gpu(model, device):
    check_dense(model, PROMPT[:300], runs=[(1, device), (3, device)])


@pytest.mark.heavy
@pytest.mark.parametrize("device", [None, *GPUS])
def test_int8_weights(model, device, tmp_path):
    yardstick = Yardstick(rounded_copy(model, tmp_path / "rounded"), SHORT, FORCED[:8])
    own = replay(model, SHORT, FORCED[:8], DENSE, device=device, weight_dtype="int8")
    assert yardstick.accepts(own.logprobs)


def test_int8_kv(model):
    assert 0 < mean_kl(model, PROMPT[:300], FORCED) < MOST_KL


@pytest.mark.heavy
def test_sfi_mode(model):
    Case(model, prose(0, 900)).check(SMALL, 3)


@pytest.mark.heavy
def test_the_default_mode_with_pages_on_the_disk(model):
    prompt = list(make_case(3000, seed=0)["prompt"].encode())
    with Server(model, "--kv-device", "4M", "--budget", 128, "--recent", 32, ranks=2) as server:
        reply = server.complete(prompt, max_tokens=32, logprobs=0, sfi={"trace": True})
        assert server.get("/v1/cluster")["ranks"][0]["tiers"]["device"]["capacity"] < 8
    ids = reply["sfi"]["token_ids"]
    ours = torch.tensor(reply["choices"][0]["logprobs"]["token_logprobs"])
    yardstick = Yardstick(model, prompt, ids)
    assert yardstick.accepts(ours, yardstick.exact[range(32), ids])


def test_the_plan_counts_its_parameters(model):
    planned = json.loads(run("plan", "--model", model, "--json").stdout)
    assert planned["parameters"] == AutoModelForCausalLM.from_pretrained(model).num_parameters()


def test_the_names_that_transformers_computes_with_load_too(model, tmp_path):
    other = shutil.copytree(model, tmp_path / "other")
    AutoModelForCausalLM.from_pretrained(model).save_pretrained(other, save_original_format=False)
    first, second = (replay(each, SHORT, FORCED[:4], DENSE).logprobs for each in (model, other))
    assert torch.equal(first, second)


@pytest.mark.parametrize("key", GRANITE)
def test_the_check_catches_a_slightly_wrong_multiplier(tmp_path, key):
    model = write_random_model(tmp_path, "granite", **GRANITE)
    yardstick = Yardstick(model, SHORT, FORCED)
    edit_config(model, **{key: 1.1 * GRANITE[key]})
    assert not yardstick.accepts(replay(model, SHORT, FORCED, DENSE).logprobs)


def test_a_mamba_layer_is_refused_by_name(tmp_path):
    model = write_random_model(tmp_path, "granitemoehybrid", **EXPERTS, **HYBRID)
    edit_config(model, layer_types=["attention", "mamba", "attention"])
    message = only_error(run("run", "--model", model, "x"))
    assert "layer_types[1]" in message
    assert "Mamba" in message
