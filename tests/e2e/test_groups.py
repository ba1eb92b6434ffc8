"""Tensor parallelism: ranks in groups that split the weights."""

import json
import random
import shutil
import subprocess

import pytest
import torch

from support.counts import cached, metrics
from support.cuda import needs_cuda
from support.jobs import ended, job_when, probe_body, submit, text_of
from support.models import edit_weights, rounded_copy, space_out_routers, write_random_model
from support.oracle import Yardstick
from support.probe import make_case
from support.processes import EMULATED, IN_F32, ROOT, Server, command, only_error, run
from support.random_schemas import random_schema
from test_experts import EXPERTS
from test_families import FAMILIES
from test_grammars import MODES, PROMPT, SMALL_SUPPORT, valid_answer

ALL_FAMILIES = FAMILIES | {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "qwen2": {},
    "qwen3": {"tie_word_embeddings": True},
    "qwen3_moe": EXPERTS | {"mlp_only_layers": [1]},
}
# Ranks, and those of a group. The models have two KV heads, so a group of four shares them.
LAYOUTS = [(2, 2), (4, 2), (4, 4)]
PROMPT_IDS = random.Random(0).choices(range(256), k=1300)
FEW = {"budget": 64, "recent": 32}
ALL = {"budget": 1300, "recent": 32, "min_gap": 4, "max_gap": 4}


def write_family(folder, family):
    settings = ALL_FAMILIES[family] | {"num_key_value_heads": 2}
    write_random_model(folder, family.split()[0], **settings)
    if count := settings.get("num_local_experts") or settings.get("num_experts"):
        space_out_routers(folder, count)
    return folder


def in_groups(model, layout, *flags, **options):
    return Server(model, "--tensor-parallel", layout[1], *flags, ranks=layout[0], **options)


class Judge:
    """Holds greedy answers to transformers, by the log-probabilities of their likeliest tokens."""

    def __init__(self, model, prompt=PROMPT_IDS):
        self.model, self.prompt, self.yardsticks = model, prompt, {}

    def check(self, server, salt, **options):
        fields = {"max_tokens": 12, "logprobs": 5, "cache_salt": salt}
        reply = server.complete(self.prompt, **fields, sfi={"trace": True} | options)
        ids = tuple(reply["sfi"]["token_ids"])
        if ids not in self.yardsticks:
            self.yardsticks[ids] = Yardstick(self.model, self.prompt, list(ids))
        yardstick, scores = self.yardsticks[ids], reply["choices"][0]["logprobs"]
        ours = torch.tensor(scores["token_logprobs"])
        assert yardstick.accepts(ours, yardstick.exact[range(len(ids)), ids])
        assert yardstick.accepts(ours, yardstick.exact.amax(-1))
        return reply


def family_cases():
    """CI runs each layout once on the CPU, and one of them on the emulator."""
    usual = {"granitemoe": (2, 2), "llama": (4, 4), "qwen3": (4, 2)}
    for family in ALL_FAMILIES:
        for layout in LAYOUTS:
            for device in ("cpu", "cuda"):
                is_usual = usual.get(family) == layout and (device == "cpu" or layout == (2, 2))
                marks = [pytest.mark.heavy if is_usual else pytest.mark.long]
                marks += [needs_cuda] if device == "cuda" else []
                name = f"{family}-{layout[0]} ranks in groups of {layout[1]}-{device}"
                yield pytest.param(family, layout, device, marks=marks, id=name)


@pytest.mark.parametrize(("family", "layout", "device"), list(family_cases()))
def test_a_family_follows_transformers_cold_cached_and_spilled(tmp_path, family, layout, device):
    model = write_family(tmp_path / "model", family)
    judge = Judge(model)
    page_bytes = 3 * 2 * 256 * 2 * ALL_FAMILIES[family].get("head_dim", 64)

    def serving(device_pages):
        flags = ["--device", device, "--state-dir", tmp_path / "state", "--kv-host", 0]
        return in_groups(
            model, layout, *flags, "--kv-device", device_pages * page_bytes, env=EMULATED
        )

    def read_from_disk(server):
        return metrics(server)["sfi_tier_read_bytes_total", "disk"]

    # A working set that holds the whole context makes `sfi` mode exact.
    cases = {"dense": {}, "exact": FEW, "sfi": ALL}
    with serving(24) as server:
        for mode, options in cases.items():
            assert cached(judge.check(server, mode, mode=mode, **options)) == 0
            assert cached(judge.check(server, mode, mode=mode, **options)) == 1280
    for device_pages, modes in ((8, ["sfi"]), (3 if layout[0] == 2 else 2, ["dense", "exact"])):
        with serving(device_pages) as server:
            for mode in modes:
                before = read_from_disk(server)
                reply = judge.check(server, mode, mode=mode, **cases[mode])
                assert cached(reply) == 1280
                assert read_from_disk(server) > before
                assert mode != "sfi" or reply["sfi"]["fast_steps"] > 5


@pytest.mark.heavy
def test_int8_weights_have_a_scale_for_each_members_part_of_a_row(tmp_path):
    model = write_family(tmp_path / "model", "llama")

    def columns(name, size):
        return {"o_proj": [size // 2] * 2, "down_proj": [64, 96]}.get(name.split(".")[-2], [size])

    judge = Judge(rounded_copy(model, tmp_path / "rounded", columns), PROMPT_IDS[:40])
    with in_groups(model, (2, 2), "--weight-dtype", "int8") as server:
        judge.check(server, "", mode="dense")


@pytest.mark.heavy
def test_prompts_are_scored_and_the_support_is_mapped_as_on_one_rank(random_model):
    def ask(server):
        options = {"mode": "sfi", "support_bins": 10, "recall": 0} | FEW
        scored = server.complete(PROMPT_IDS[:600], max_tokens=1, echo=True, logprobs=1)
        mapped = server.complete(PROMPT_IDS, max_tokens=2, sfi=options)
        shares = mapped["sfi"]["support"]["selections"][0]["shares"]
        return scored["choices"][0]["logprobs"]["token_logprobs"][1:], shares

    with Server(random_model) as server:
        scores, shares = ask(server)
    for layout in ((3, 3), (2, 2)):
        with in_groups(random_model, layout) as server:
            assert ask(server) == (pytest.approx(scores, abs=0.1), pytest.approx(shares, abs=0.02))


@pytest.mark.heavy
def test_grammars_hold_in_every_mode(grammar_model):
    with in_groups(grammar_model, (2, 2), *SMALL_SUPPORT, "--threads", 1) as server:
        for seed in range(6):
            valid_answer(server, random_schema(seed), seed, MODES[seed % 3])
        body = {"guided_choice": ["yes", "no"], "max_tokens": 9}
        assert server.complete(PROMPT, **body)["choices"][0]["text"] in body["guided_choice"]


@pytest.mark.heavy
def test_a_job_resumes_under_other_layouts_and_unsplit_pages_stay_hits(probe_model, tmp_path):
    early, case = make_case(3000, seed=1), make_case(32768, seed=0)
    state = ["--state-dir", tmp_path]

    def kill_after(server, num_tokens):
        job = job_when(server, job_id, lambda job: job["progress"]["prefilled_tokens"] > num_tokens)
        server.kill()
        assert job["status"] == "running"

    # Small chunks make the prefill last until it is killed.
    with Server(probe_model, *state, "--max-chunk", 16, ranks=2) as server:
        server.complete(early["prompt"], max_tokens=1)
        job_id = submit(server, probe_body(case))
        kill_after(server, 8000)
    with in_groups(probe_model, (2, 2), *state) as server:
        assert text_of(ended(server, job_id)) == case["answer"]
        cluster = server.get("/v1/cluster")
        assert (cluster["tensor_parallel"], [rank["group"] for rank in cluster["ranks"]]) == (
            2,
            [0, 0],
        )
        options = {"mode": "sfi", "min_gap": 1000, "max_gap": 1000, "budget": 64, "recall": 1024}
        recalled = server.complete(early["prompt"], max_tokens=100, sfi=options)
        assert (recalled["choices"][0]["text"], recalled["sfi"]["slow_steps"]) == (
            early["answer"],
            1,
        )
    with Server(probe_model, *state, ranks=2) as server:
        reply = server.complete(early["prompt"], max_tokens=1)
        assert cached(reply) > 2500


@pytest.mark.heavy
def test_the_evaluation_measures_the_same_in_groups(random_model, tmp_path):
    (tmp_path / "text").write_text("".join(random.Random(0).choices("abcdefgh  ", k=1022)))
    flags = ["--model", random_model, "-f", tmp_path / "text", "--context", 1024, "--documents", 1]
    flags += ["--tokens", 224, "--questions", 0, "--budget", 64, "--recent", 32, "--recall", 0]

    def measure(ranks):
        # With a target that never binds, timing cannot choose the chunks, and so their rounding.
        more = ["--no-controls", "--json", "--latency-target", 60, "--tensor-parallel", ranks]
        result = run("eval", *flags, *more, ranks=ranks, env=IN_F32)
        return json.loads(result.stdout)["variants"][-1]["fidelity"]

    def numbers(value):
        if isinstance(value, dict | list):
            return [
                n
                for each in (value.values() if isinstance(value, dict) else value)
                for n in numbers(each)
            ]
        return [value] if isinstance(value, float) else []

    alone = numbers(measure(1))
    assert len(alone) > 3
    for ranks in (2, 3):
        assert numbers(measure(ranks)) == pytest.approx(alone, rel=0.05, abs=0.02)


def test_a_size_that_does_not_divide_the_ranks_is_refused(random_model):
    result = run("run", "--model", random_model, "--tensor-parallel", 2, "x", ranks=3)
    assert "start a multiple of 2 ranks, or choose one of 1, 3" in only_error(result)


def test_members_with_different_weights_are_refused(random_model, tmp_path):
    other = shutil.copytree(random_model, tmp_path / "other")
    edit_weights(other, lambda weights: weights["model.layers.1.mlp.up_proj.weight"].mul_(1.5))
    flags = ["--tensor-parallel", 2, "x"]
    first, second = (
        ["-np", "1", *command("run", "--model", model, *flags)] for model in (random_model, other)
    )
    launch = [ROOT / "scripts/mpirun", *first, ":", *second]
    result = subprocess.run(launch, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert "its checkpoint's weights" in only_error(result)


@needs_cuda
@pytest.mark.heavy
def test_the_default_is_the_smallest_group_that_fits_the_gpus(tmp_path):
    model = write_random_model(tmp_path, num_key_value_heads=2, intermediate_size=8192)
    flags = ["run", "--model", model, "--raw", "--max-tokens", 2, "--kv-disk", 0, "x"]
    env = EMULATED | {"SFI_EMULATOR_FAULT": "nearly-full"}
    assert "split them over 2 such ranks, or use" in only_error(run(*flags, env=env))
    assert run(*flags, "--kv-device", "1M", env=env).returncode == 0, "it may take the reserve"
    bench = ["bench", "--model", model, "--prefill", 16, "--context", 0, "--repeats", 1]
    result = run(*bench, "--weight-dtype", "int8", "--kv-disk", 0, env=env)
    assert result.returncode == 0, result.stderr
    result = run(*flags, ranks=2, env=env)
    assert result.returncode == 0, result.stderr
    assert "chose --tensor-parallel 2, since the weights take 14." in result.stderr


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=[needs_cuda, pytest.mark.long])]
)
@pytest.mark.heavy
def test_the_check_tries_a_groups_kernels_and_times_its_reductions(device):
    flags = ["--device", device, "--tensor-parallel", 2]
    result = run("check", *flags, ranks=2, env=EMULATED, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    for words in ("reductions in group 0", "sampling in a group", "a reduction in a group of 2"):
        assert words in result.stdout


@needs_cuda
@pytest.mark.long
def test_a_reduction_that_stalls_on_gpus_ends_the_job():
    env = EMULATED | {"SFI_EMULATOR_FAULT": "stalled-group"}
    result = run("check", "--peer-timeout", 1, "--tensor-parallel", 2, ranks=2, env=env)
    assert result.returncode == 1
    assert "the kernel logs of its group" in result.stderr
