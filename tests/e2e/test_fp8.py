"""FP8 checkpoints, held to transformers on their dequantised copies."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

from support.counts import cached
from support.fp8 import LAYOUTS, compressed, write_fp8
from support.models import edit_config, edit_weights, write_random_model
from support.oracle import Yardstick
from support.processes import EMULATED, only_error, run
from support.replay import replay
from support.yardsticks import DENSE, FORCED, MOST_KL, PROMPT, mean_kl
from test_families import GPUS
from test_groups import PROMPT_IDS, Judge, in_groups, write_family

SHORT = PROMPT[:70]
QUERY = "model.layers.0.self_attn.q_proj.weight"


@pytest.fixture(scope="module")
def wide_model(tmp_path_factory):
    """Its matrices have several blocks each way, and ragged last ones."""
    folder = tmp_path_factory.mktemp("wide")
    shape = {"hidden_size": 160, "intermediate_size": 288, "num_hidden_layers": 2}
    return write_random_model(folder, "qwen2", **shape)


def check_copy(fp8, copy, *runs):
    yardstick = Yardstick(copy, SHORT, FORCED[:8])
    for ranks, device in runs:
        assert yardstick.accepts(replay(fp8, SHORT, FORCED[:8], DENSE, ranks, device).logprobs)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_follows_its_dequantised_copy(wide_model, tmp_path, layout):
    check_copy(*write_fp8(wide_model, tmp_path, layout), (1, None), (3, None))


def test_the_copy_is_what_transformers_dequantises(wide_model, tmp_path):
    fp8, copy = (
        load_file(f / "model.safetensors") for f in write_fp8(wide_model, tmp_path, "small blocks")
    )
    given = {"weight": fp8[QUERY], "weight_scale_inv": fp8[QUERY + "_scale_inv"]}
    assert torch.equal(Fp8Dequantize(None).convert(given)["weight"], copy[QUERY])


@pytest.mark.parametrize(
    "device", [None, *(pytest.param(name, marks=pytest.mark.heavy) for name in GPUS)]
)
@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("qwen3_moe", "small blocks"),
        ("granitemoehybrid with experts and no rotation", "compressed blocks"),
    ],
)
def test_experts_and_fused_matrices(tmp_path, family, layout, device):
    check_copy(*write_fp8(write_family(tmp_path / "model", family), tmp_path, layout), (1, device))


@pytest.mark.parametrize("layout", ["tensor", "compressed channels"])
def test_routers_and_tables_may_be_in_fp8_and_other_matrices_not(tmp_path, layout):
    model = write_family(tmp_path / "model", "granitemoe")
    check_copy(*write_fp8(model, tmp_path, layout, lambda name: "k_proj" not in name), (1, None))


def test_int8_kv_and_int8_tables(wide_model, tmp_path):
    fp8, _ = write_fp8(wide_model, tmp_path)
    assert 0 < mean_kl(fp8, SHORT, FORCED[:8]) < MOST_KL
    plain, rounded = (
        replay(fp8, SHORT, FORCED[:8], DENSE, weight_dtype=name).logprobs
        for name in ("auto", "int8")
    )
    assert 0 < (plain.exp() * (plain - rounded)).sum(-1).mean() < MOST_KL


@pytest.mark.heavy
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.long)])
def test_a_group_cuts_blocks_and_stored_pages_follow_the_scales(wide_model, tmp_path, device):
    fp8, copy = write_fp8(wide_model, tmp_path)
    judge, flags = Judge(copy, PROMPT_IDS[:600]), ["--state-dir", tmp_path, "--device", device]
    with in_groups(fp8, (3, 3), *flags, env=EMULATED) as server:
        assert [cached(judge.check(server, "", mode=mode)) for mode in ("exact", "sfi")] == [0, 512]
    edit_weights(fp8, lambda weights: weights[QUERY + "_scale_inv"][2, 1].mul_(2))
    with in_groups(fp8, (3, 3), *flags, env=EMULATED) as server:
        assert cached(server.complete(judge.prompt, max_tokens=1, cache_salt="")) == 0


@pytest.mark.parametrize("layout", ["blocks", "compressed channels"])
def test_the_plan_and_random_weights_have_the_engines_size(wide_model, tmp_path, layout):
    fp8, _ = write_fp8(wide_model, tmp_path, layout)
    bench = ["bench", "--model", fp8, "--prefill", 16, "--context", 0, "--repeats", 1, "--json"]
    planned, real, random = (
        json.loads(run(*command).stdout)["weight_bytes"]
        for command in (["plan", "--model", fp8, "--json"], bench, [*bench, "--random-weights"])
    )
    assert real == random == planned - 2 * (5 * 160 + 2 * 768)  # it leaves out norms and biases


def replace(ending, value):
    def edit(weights):
        weights.pop(QUERY + ending)
        weights.update({} if value is None else {QUERY + ending: value})

    return lambda folder: edit_weights(folder, edit)


def quantised_by(config):
    return lambda folder: edit_config(folder, quantization_config=config)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (replace("_scale_inv", None), "has no .*q_proj.weight_scale"),
        (replace("_scale_inv", torch.ones(2, 3)), r"has shape \[2, 3\]"),
        (replace("_scale_inv", torch.full((3, 2), torch.nan)), "holds the scale -?nan"),
        (replace("_scale_inv", torch.full((3, 2), 900.0)), "holds the scale 900"),
        (replace("_scale_inv", torch.ones(3, 2, dtype=torch.uint8)), "is U8"),
        (quantised_by(None), "each block that config.json names"),
        (quantised_by({"quant_method": "fp8", "fmt": "e5m2"}), "fmt"),
        (quantised_by({"quant_method": "fp8", "weight_block_size": [128, 100]}), "power of two"),
        (quantised_by(compressed("group", group_size=128)), "tensor, channel or block"),
        (quantised_by(compressed("channel", type="int")), "8-bit floats"),
        (quantised_by(compressed("channel") | {"transform_config": {"a": 1}}), "transform_config"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(wide_model, tmp_path, change, words):
    fp8, _ = write_fp8(wide_model, tmp_path)
    change(fp8)
    assert re.search(words, only_error(run("run", "--model", fp8, "--raw", "x")))


def test_an_element_that_is_nan_is_not_taken_for_a_number(wide_model, tmp_path):
    fp8, _ = write_fp8(wide_model, tmp_path)
    name = "model.layers.1.mlp.down_proj.weight"
    edit_weights(fp8, lambda weights: weights[name].view(torch.uint8)[5, 200].fill_(0xFF))
    assert replay(fp8, SHORT, FORCED[:2], DENSE).logprobs.isnan().all()
