"""The families with windowed or DeltaNet layers, and their relatives, held to transformers."""

import json
import math
import random
import re
import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from support.counts import cached, metrics
from support.cuda import needs_cuda
from support.fp8 import write_fp8
from support.gpt_oss import write_mxfp4
from support.jobs import ended, submit
from support.models import edit_config, edit_weights, rounded_copy
from support.oracle import Yardstick, transformers_logprobs
from support.processes import EMULATED, IN_F32, Server, only_error, run, wait_until
from support.replay import replay
from support.scripted import write_scripted_model
from support.stateful import STATEFUL, YARN, write_stateful
from support.yardsticks import DENSE, FORCED, MOST_KL, PROMPT, mean_kl
from test_groups import FEW, Judge, in_groups

# Only a GPU with the shared memory of an A100 or an H100 takes heads of 256.
HOPPER = EMULATED | {"SFI_EMULATOR_GPU": "hopper"}
LAYOUTS = [(1, 1), (3, 1), (2, 2)]
IDS = random.Random(1).choices(range(256), k=6500)
TOKENS = PROMPT[:330], FORCED[:8]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Gives a family's folder and its yardstick, each made once."""
    made = {}

    def of(family):
        if family not in made:
            folder = write_stateful(tmp_path_factory.mktemp("stateful"), family)
            made[family] = folder, Yardstick(folder, *TOKENS)
        return made[family]

    return of


@pytest.mark.parametrize("family", STATEFUL)
def test_dense_mode_and_the_count_of_parameters(checkpoint, family):
    model, yardstick = checkpoint(family)
    for ranks in (1, 3):
        assert yardstick.accepts(replay(model, *TOKENS, DENSE, ranks).logprobs)
    planned = json.loads(run("plan", "--model", model, "--json").stdout)
    assert planned["parameters"] == AutoModelForCausalLM.from_pretrained(model).num_parameters()


def served_cases():
    usual = {("gpt_oss", (2, 2), "cpu"), ("qwen3_next", (3, 1), "cpu")}
    for family in STATEFUL:
        for layout in LAYOUTS:
            for device in ("cpu", "cuda"):
                case = (family, layout, device)
                marks = [pytest.mark.heavy if case in usual else pytest.mark.long]
                marks += [needs_cuda] if device == "cuda" else []
                name = f"{family}-{layout[0]} ranks in groups of {layout[1]}-{device}"
                yield pytest.param(*case, marks=marks, id=name)


def kill_in_prefill(server, job, reached, is_brief):
    """A brief prefill could end between two looks at it, so its server runs only during them."""

    def has_reached():
        if is_brief:
            server.process.send_signal(signal.SIGCONT)
        progress = server.get(f"/v1/jobs/{job}")["progress"]
        if is_brief:
            server.process.send_signal(signal.SIGSTOP)
        return progress["prefilled_tokens"] > reached

    wait_until(has_reached, timeout=300)
    server.kill()


@pytest.mark.parametrize(("family", "layout", "device"), list(served_cases()))
def test_cold_cached_branching_and_killed(checkpoint, tmp_path, family, layout, device):
    model, yardstick = checkpoint(family)
    # The prefill must last long enough to be killed.
    chunk, prompt, reached = (200, IDS[:1800], 1100) if device == "cuda" else (24, IDS, 4200)
    flags = ["--device", device, "--state-dir", tmp_path, "--kv-device", "96M"]
    flags += ["--max-chunk", chunk]
    whole, branch = Judge(model, IDS[:773]), Judge(model, IDS[:515] + IDS[-3:])
    with in_groups(model, layout, *flags, env=HOPPER) as server:
        assert cached(whole.check(server, "", mode="dense")) == 0
        assert cached(whole.check(server, "", mode="exact", **FEW)) == 768
        planned = json.loads(run("plan", "--model", model, "--json").stdout)
        is_stateless = planned["state_bytes"] == 0
        assert cached(branch.check(server, "", mode="exact", **FEW)) == (512 if is_stateless else 0)
        sfi = {"mode": "sfi", "budget": 600, "prompt_rows": 2, "min_gap": 4, "max_gap": 4}
        assert cached(branch.check(server, "", **sfi)) == 512
        body = {"prompt": prompt, "max_tokens": 12, "temperature": 0, "logprobs": 0}
        job = submit(server, body | {"sfi": {"trace": True}})
        kill_in_prefill(server, job, reached, is_brief=device == "cpu" and layout == (1, 1))
    with in_groups(model, layout, *flags, env=HOPPER) as server:
        reply = ended(server, job)["result"]
        assert metrics(server)["sfi_tier_read_bytes_total", "disk"] > 0
    assert cached(reply) >= 768
    ids = reply["sfi"]["token_ids"]
    exact = transformers_logprobs(model, prompt, ids, torch.float32)  # in bf16 it takes minutes
    ours = torch.tensor(reply["choices"][0]["logprobs"]["token_logprobs"])
    assert yardstick.accepts(ours, exact[range(len(ids)), ids])


@pytest.mark.parametrize(("family", "ranks"), [("gemma3_text", 1), ("qwen3_5_text", 2)])
def test_chunks_that_pause_between_layers_take_turns(checkpoint, family, ranks):
    model, yardstick = checkpoint(family)
    prompts = [IDS[:900], IDS[1000:1700], IDS[2000:2500]]
    flags = ["--fixed-speeds", "1,0.001", "--latency-target", 0.001]
    body = {"max_tokens": 6, "temperature": 0, "logprobs": 0, "sfi": {"trace": True}}
    with Server(model, *flags, ranks=ranks, env=IN_F32) as server:
        jobs = [submit(server, body | {"prompt": prompt}) for prompt in prompts]
        replies = [ended(server, job)["result"] for job in jobs]
    for prompt, reply in zip(prompts, replies, strict=True):
        ids, (choice,) = reply["sfi"]["token_ids"], reply["choices"]
        exact = transformers_logprobs(model, prompt, ids, torch.float32)
        ours = torch.tensor(choice["logprobs"]["token_logprobs"])
        assert yardstick.accepts(ours, exact[range(len(ids)), ids])


@needs_cuda
@pytest.mark.heavy
@pytest.mark.parametrize(
    "family", [pytest.param("gemma3_text", marks=pytest.mark.long), "gpt_oss", "qwen3_5_moe_text"]
)
def test_fast_steps_on_a_gpu(checkpoint, mxfp4, family, monkeypatch):
    monkeypatch.setenv("SFI_EMULATOR_GPU", "hopper")
    model, copy = mxfp4[:2] if family == "gpt_oss" else [checkpoint(family)[0]] * 2
    tokens = PROMPT[: 130 if family == "gpt_oss" else 104], FORCED[:5]
    own = replay(model, *tokens, {"mode": "sfi"}, 1, "EmulatedCuda")
    assert Yardstick(copy, *tokens).accepts(own.logprobs)


@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_5_text", "qwen3_next"])
def test_smaller_types(checkpoint, tmp_path, family):
    model, tokens = checkpoint(family)[0], (PROMPT[:110], FORCED[:4])
    assert 0 < mean_kl(model, *tokens) < MOST_KL
    rounded = Yardstick(rounded_copy(model, tmp_path / "rounded"), *tokens)
    assert rounded.accepts(replay(model, *tokens, DENSE, weight_dtype="int8").logprobs)
    fp8, copy = write_fp8(model, tmp_path, "small blocks")
    assert Yardstick(copy, *tokens).accepts(replay(fp8, *tokens, DENSE).logprobs)


@pytest.fixture(scope="module")
def mxfp4(checkpoint, tmp_path_factory):
    model, copy = write_mxfp4(checkpoint("gpt_oss")[0], tmp_path_factory.mktemp("mxfp4"))
    return model, copy, Yardstick(copy, *TOKENS)


def test_mxfp4_follows_its_dequantised_copy(mxfp4):
    model, copy, yardstick = mxfp4
    assert yardstick.accepts(replay(model, *TOKENS, DENSE).logprobs)
    with in_groups(model, (2, 2)) as server:
        Judge(copy, IDS[:300]).check(server, "", mode="exact", **FEW)
    sizes = [json.loads(run("plan", "--model", each, "--json").stdout) for each in (model, copy)]
    saved = [(each / "model.safetensors").stat().st_size for each in (model, copy)]
    planned = sizes[1]["weight_bytes"] - sizes[0]["weight_bytes"]
    assert planned == pytest.approx(saved[1] - saved[0], abs=2000)  # the headers differ
    assert "the values that work are 1, 2" in only_error(
        run("plan", "--model", model, "--ranks", 4, "--tensor-parallel", 4)
    )


def test_gpt_oss_in_int8(checkpoint, mxfp4, tmp_path):
    def turn(weights):
        weights.update({n: w.mT.contiguous() for n, w in weights.items() if n.endswith("_proj")})

    model, tokens = checkpoint("gpt_oss")[0], (PROMPT[:140], FORCED[:4])
    assert 0 < mean_kl(model, *tokens) < MOST_KL
    edit_weights(turned := shutil.copytree(model, tmp_path / "turned"), turn)
    edit_weights(rounded := rounded_copy(turned, tmp_path / "rounded"), turn)
    own = replay(model, *tokens, DENSE, weight_dtype="int8")
    assert Yardstick(rounded, *tokens).accepts(own.logprobs)
    experts = load_file(mxfp4[1] / "model.safetensors")
    edit_weights(rounded, lambda w: w.update({n: experts[n] for n in w if n.endswith("_proj")}))
    own = replay(mxfp4[0], *tokens, DENSE, weight_dtype="int8")
    assert Yardstick(rounded, *tokens).accepts(own.logprobs)


def config(**changes):
    return lambda folder: edit_config(folder, **changes)


def tensors(pattern, change):
    def edit(weights):
        names = [name for name in weights if re.search(pattern, name)]
        assert names
        weights.update({name: change(weights[name]).contiguous() for name in names})

    return lambda folder: edit_weights(folder, edit)


def swapped(first, second):
    def edit(weights):
        for name in [name for name in weights if first in name]:
            other = name.replace(first, second)
            weights[name], weights[other] = weights[other], weights[name]

    return lambda folder: edit_weights(folder, edit)


def regrouped(count, parts):
    """As if rows that lie `count` heads of `parts` parts each were read as `parts` flat ones."""
    return lambda w: w.reshape(parts, count, -1, w.shape[-1]).transpose(0, 1).reshape(w.shape)


def rope(full=None, sliding=None):
    linear = {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6}
    local = {"rope_type": "default", "rope_theta": 1e4}
    types = {"full_attention": linear | (full or {}), "sliding_attention": local | (sliding or {})}
    return config(rope_parameters=types)


GROWTH = STATEFUL["ministral3"]["rope_parameters"]
# Each change makes the engine compute what one that had fallen into the trap would.
TRAPS = {
    "mistral: no window": config(sliding_window=None),
    "ministral3: queries that do not grow": config(
        rope_parameters=GROWTH | {"llama_4_scaling_beta": 0}
    ),
    "ministral3: YaRN's usual amplitude": config(rope_parameters=GROWTH | {"mscale_all_dim": 0}),
    "gemma3_text: a window without its own token": config(sliding_window=101),
    "gemma3_text: plain norms": tensors("norm", lambda w: w - 1),
    "gemma3_text: the norm after attention": swapped("post_attention_l", "pre_feedforward_l"),
    "gemma3_text: the usual scale": config(query_pre_attn_scalar=256),
    "gemma3_text: one rotary base": rope(sliding={"rope_theta": 1e6}),
    "gemma3_text: scaled windows": rope(sliding={"rope_type": "linear", "factor": 8.0}),
    "gpt_oss: no sinks": tensors("sinks", lambda w: w - 50),
    "gpt_oss: a sink for each of three ranks": tensors("sinks", lambda w: w + math.log(3)),
    "gpt_oss: the up's rows first": tensors("gate_up", lambda w: w.roll(1, -1)),
    "gpt_oss: all gates first": tensors(
        "gate_up", lambda w: w.unflatten(-1, (2, -1)).transpose(-1, -2).flatten(-2)
    ),
    "gpt_oss: experts as [out, in]": tensors("down_proj$", lambda w: w.mT),
    "gpt_oss: SiLU's gain": config(swiglu_alpha=1.0),
    "gpt_oss: no clamp": config(swiglu_limit=1000.0),
    "gpt_oss: nothing added to the up": tensors(
        "gate_up_proj_bias", lambda w: w - torch.arange(w.shape[-1]) % 2
    ),
    "gpt_oss: no bias in the experts": tensors("gate_up_proj_bias", torch.zeros_like),
    "gpt_oss: no bias after the experts": tensors("down_proj_bias", torch.zeros_like),
    "gpt_oss: no bias in the router": tensors("router.bias", torch.zeros_like),
    "gpt_oss: full layers first": config(layer_types=["full_attention", "sliding_attention"] * 2),
    "gpt_oss: YaRN's range in whole numbers": config(
        rope_parameters=STATEFUL["gpt_oss"]["rope_parameters"] | {"truncate": True}
    ),
    "qwen3_5_text: queries before all gates": tensors("q_proj", regrouped(4, 2)),
    "qwen3_5_text: whole heads turn": config(
        rope_parameters={"rope_theta": 1e4, "partial_rotary_factor": 1}
    ),
    "qwen3_5_text: plain norms": tensors("layernorm", lambda w: w - 1),
    "qwen3_5_text: one added in DeltaNet's norm": tensors("attn.norm", lambda w: w + 1),
    "qwen3_5_text: betas for decays": swapped("in_proj_a", "in_proj_b"),
    "qwen3_5_text: taps in reverse": tensors("conv1d", lambda w: w.flip(-1)),
    "qwen3_5_text: no bias on the decay": tensors("dt_bias", torch.zeros_like),
    "qwen3_5_moe_text: an even gate on the shared expert": tensors("expert_gate", torch.zeros_like),
    "qwen3_next: always renormalised": config(norm_topk_prob=True),
    "qwen3_next: flat betas and decays": tensors("in_proj_ba", regrouped(4, 2)),
}


@pytest.mark.parametrize("trap", TRAPS)
def test_the_check_catches_a_trap(checkpoint, tmp_path, trap):
    model, yardstick = checkpoint(trap.split(":")[0])
    TRAPS[trap](planted := shutil.copytree(model, tmp_path / "planted"))
    assert not yardstick.accepts(replay(planted, *TOKENS, DENSE).logprobs)


@pytest.mark.parametrize(
    "plant", [tensors("_blocks", lambda w: w << 4 | w >> 4), tensors("_scales", lambda w: w + 1)]
)
def test_the_check_catches_a_trap_of_mxfp4(mxfp4, tmp_path, plant):
    plant(planted := shutil.copytree(mxfp4[0], tmp_path / "planted"))
    assert not mxfp4[2].accepts(replay(planted, *TOKENS, DENSE).logprobs)


@pytest.mark.parametrize(
    ("family", "outer", "prefix"),
    [
        ("gemma3_text", "gemma3", "language_model.model."),
        ("ministral3", "mistral3", "language_model.model."),
        ("qwen3_5_moe_text", "qwen3_5_moe", "model.language_model."),
    ],
)
def test_the_text_part_of_a_multimodal_checkpoint(checkpoint, tmp_path, family, outer, prefix):
    model, yardstick = checkpoint(family)
    nested = shutil.copytree(model, tmp_path / "nested")
    text = json.loads((model / "config.json").read_text()) | {"architectures": None}
    settings = {"model_type": outer, "architectures": ["SomeForConditionalGeneration"]}
    (nested / "config.json").write_text(json.dumps(settings | {"text_config": text}))

    def nest(weights):
        for name in list(weights):
            body = re.sub(r"^model\.(language_model\.)?", prefix, name)
            head = prefix.split("model.model.")[0] + "model." if outer != "qwen3_5_moe" else ""
            weights[head + name if name.startswith("lm_head") else body] = weights.pop(name)
        weights["vision_tower.position_ids"] = torch.arange(3)

    edit_weights(nested, nest)
    assert yardstick.accepts(replay(nested, *TOKENS, DENSE).logprobs)


def test_gemmas_older_keys_mean_the_same(checkpoint, tmp_path):
    model, yardstick = checkpoint("gemma3_text")
    old = shutil.copytree(model, tmp_path / "old")
    edit_config(old, layer_types=None, rope_parameters=None, sliding_window_pattern=3)
    edit_config(old, rope_scaling=STATEFUL["gemma3_text"]["rope_scaling"], rope_local_base_freq=1e4)
    assert yardstick.accepts(replay(old, *TOKENS, DENSE).logprobs)


@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_5_text"])
def test_the_plan_gives_the_servers_budget_and_a_state_that_does_not_grow(checkpoint, family):
    model, _ = checkpoint(family)
    sizes = ["--model", model, "--kv-device", "40M", "--kv-host", 0, "--kv-disk", 0]
    log = run("run", *sizes, "--mode", "sfi", "--raw", "--max-tokens", 1, "x").stderr
    for context in (1000, 8000):
        plan = run("plan", *sizes, "--context", context).stdout
        for line in ("a sequence's state takes.*", "room for a context.*"):
            assert re.search(line, plan)[0] in log


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gemma3_text", {"final_logit_softcapping": 30.0}),
        ("gemma3_text", {"use_bidirectional_attention": True}),
        ("gemma3_text", {"hidden_activation": "gelu"}),
        ("ministral3", {"rope_parameters": YARN}),
        ("qwen3_5_text", {"layer_types": ["sliding_attention"] * 4}),
        ("qwen3_5_text", {"linear_num_value_heads": 6}),
        ("qwen3_5_text", {"output_gate_type": "sigmoid"}),
    ],
)
def test_a_key_that_would_not_be_obeyed_is_refused_by_name(checkpoint, tmp_path, family, changes):
    shutil.copy(checkpoint(family)[0] / "config.json", tmp_path)
    edit_config(tmp_path, **changes)
    assert next(iter(changes)) in only_error(run("plan", "--model", tmp_path))


def test_gemmas_stated_context_includes_its_own_scaling(checkpoint):
    def limit(*flags):
        plan = run("plan", "--model", checkpoint("gemma3_text")[0], "--json", *flags)
        return json.loads(plan.stdout)["checkpoint_context"]

    assert limit() == 8192
    assert limit("--rope-scaling", '{"rope_type": "linear", "factor": 16}') == 16384


def test_the_tokenizer_may_name_the_end_and_the_processor_hold_the_template(tmp_path):
    folder = write_scripted_model(tmp_path, {"Go": ["Yes.", "<|im_end|>", "More."]})
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>"}))
    template = folder / "chat_template.jinja"
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template.read_text()}))
    template.unlink()
    assert run("run", "--model", folder, "--temperature", 0, "Go").stdout.strip() == "Yes."
