"""Qwen3-MoE against transformers, by the same yardstick as the dense models.

Where two experts nearly tie, rounding decides between them, in transformers' bf16 run as in ours,
and the largest error measures only luck. So near ties decide nothing in these checkpoints, but for
one that is judged by its mean error.
"""

import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from support.models import edit_config, space_out_routers, write_random_model
from support.oracle import Yardstick, errors
from support.processes import EMULATED, Server, only_error, run
from support.replay import DEVICES, replay
from support.sfi_case import SMALL, Case, prose
from support.yardsticks import DENSE, FORCED, MOST_KL, PROMPT, check_dense, mean_kl

EXPERTS = {
    "num_experts": 12,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 64,
    "norm_topk_prob": True,
}
VARIANTS = {
    "weights that do not add up to 1": {"norm_topk_prob": False},
    "dense layers among them": {
        "num_hidden_layers": 4,
        "decoder_sparse_step": 2,
        "mlp_only_layers": [3],
    },
    "f16": {"dtype": torch.float16},
    "f32 in shards": {"dtype": torch.float32, "shard_size": "200KB"},
    "awkward sizes": {"hidden_size": 88, "moe_intermediate_size": 40, "attention_bias": True},
}
GPUS = [name for name in DEVICES if "Cuda" in name]


def write_experts(folder, **changes):
    settings = EXPERTS | changes
    write_random_model(folder, "qwen3_moe", **settings)
    return space_out_routers(folder, settings["num_experts"])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_experts(tmp_path_factory.mktemp("experts"), mlp_only_layers=[1])


@pytest.mark.heavy
def test_dense_mode_on_every_device_and_on_three_ranks(model):
    check_dense(model, runs=[(1, device) for device in DEVICES] + [(3, on) for on in (None, *GPUS)])


@pytest.mark.heavy
def test_random_routers_when_every_expert_is_chosen(tmp_path):
    settings = EXPERTS | {"num_experts": 4}
    model = write_random_model(tmp_path, "qwen3_moe", **settings)
    check_dense(model, PROMPT[:300], runs=[(2, device) for device in (None, *GPUS)])


@pytest.mark.long
def test_random_routers_on_average(tmp_path):
    """One swap moves all later tokens, so it takes hundreds of them to make an average."""
    prompt, forced = PROMPT[:16], PROMPT[16:272]
    model = write_random_model(tmp_path, "qwen3_moe", **EXPERTS)
    yardstick = Yardstick(model, prompt, forced)
    for device in (None, *GPUS):
        mean, _ = errors(replay(model, prompt, forced, DENSE, 1, device).logprobs, yardstick.exact)
        print(f"mean error {mean:.5f}; transformers' bf16: {yardstick.mean_error:.5f}")
        assert mean <= yardstick.mean_error


@pytest.mark.heavy
@pytest.mark.parametrize("variant", VARIANTS)
def test_other_checkpoints(tmp_path, variant):
    other = write_experts(tmp_path, **VARIANTS[variant])
    check_dense(other, PROMPT[:300], runs=[(2, device) for device in (None, *GPUS)])


@pytest.mark.heavy
@pytest.mark.parametrize("device", [None, *GPUS])
@pytest.mark.parametrize("ranks", [1, 3])
def test_sfi_mode(model, ranks, device):
    Case(model, prose(0, 900)).check(SMALL, ranks, device)


@pytest.mark.parametrize("change", [{"norm_topk_prob": False}, {"num_experts_per_tok": 5}])
def test_the_check_catches_a_slightly_wrong_routing(model, tmp_path, change):
    wrong = shutil.copytree(model, tmp_path / "wrong")
    edit_config(wrong, **change)
    yardstick = Yardstick(model, PROMPT, FORCED)
    assert not yardstick.accepts(replay(wrong, PROMPT, FORCED, DENSE).logprobs)


def test_both_layouts_and_both_names_for_the_count_give_the_same_bits(model, tmp_path):
    fused = shutil.copytree(model, tmp_path / "fused")
    AutoModelForCausalLM.from_pretrained(model).save_pretrained(fused, save_original_format=False)
    edit_config(fused, num_experts=EXPERTS["num_experts"], num_local_experts=None)
    prefix = "model.layers.0.mlp.experts."
    assert prefix + "0.gate_proj.weight" in load_file(model / "model.safetensors")
    assert prefix + "gate_up_proj" in load_file(fused / "model.safetensors")
    first, second = (replay(each, PROMPT[:12], FORCED, DENSE).logprobs for each in (model, fused))
    assert torch.equal(first, second)

    edit_config(fused, moe_intermediate_size=32)
    assert "gate_up_proj has shape [12, 128, 96]" in only_error(run("run", "--model", fused, "x"))


def test_int8_kv(model):
    assert mean_kl(model, PROMPT[:300], FORCED) < MOST_KL


@pytest.mark.heavy
@pytest.mark.parametrize("device", ["cpu", *(["cuda"] if GPUS else [])])
def test_it_serves_over_http(model, device):
    with Server(model, "--device", device, ranks=2, env=EMULATED) as server:
        reply = server.complete(PROMPT[:300], max_tokens=32, logprobs=0, sfi={"trace": True})
    ids = reply["sfi"]["token_ids"]
    ours = torch.tensor(reply["choices"][0]["logprobs"]["token_logprobs"])
    yardstick = Yardstick(model, PROMPT[:300], ids)
    assert yardstick.accepts(ours, yardstick.exact[range(32), ids])


def test_a_bad_setting_is_refused_once(model, tmp_path):
    bad = shutil.copytree(model, tmp_path / "bad")
    edit_config(bad, num_experts_per_tok=13)
    assert "num_experts_per_tok" in only_error(run("run", "--model", bad, "x", ranks=2))
