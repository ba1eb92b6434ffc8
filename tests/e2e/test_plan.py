"""`sfi plan`, against transformers and against the engine that it plans for."""

import json
import re

import pytest
import torch
from huggingface_hub import scan_cache_dir
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from support.hub import REPOSITORY, Hub
from support.models import SHAPE, write_random_model
from support.processes import ROOT, Server, only_error, run

EIGHT_BILLION = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
}
SEVENTY_BILLION = EIGHT_BILLION | {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
}


def plan(model, *flags, env=None):
    result = run("plan", "--model", model, *flags, "--json", env=env)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def cpu(bandwidth=50, peak=0.2):
    flags = ["--memory-bandwidth", bandwidth, "--peak", peak]
    return ["--hardware", "cpu", "--host-memory", "16G", *flags]


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    AutoConfig.for_model("llama", **EIGHT_BILLION).save_pretrained(folder)
    return folder / "config.json"


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("llama", EIGHT_BILLION),
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
        ("qwen2", {}),
        ("qwen3", {"tie_word_embeddings": True}),
        ("qwen3", {"attention_bias": True}),
        ("qwen3_moe", {}),
        ("qwen3_moe", {"num_hidden_layers": 7, "decoder_sparse_step": 2, "mlp_only_layers": [3]}),
    ],
)
def test_parameters_are_those_that_transformers_counts(tmp_path, model_type, changes):
    config = AutoConfig.for_model(model_type, **(SHAPE | changes))
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    assert plan(tmp_path)["parameters"] == model.num_parameters()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_weight_bytes_are_those_of_a_written_checkpoint(tmp_path, dtype):
    tensors = load_file(write_random_model(tmp_path, dtype=dtype) / "model.safetensors")
    assert plan(tmp_path)["weight_bytes"] == sum(tensor.nbytes for tensor in tensors.values())


def test_a_running_server_has_the_planned_context_and_traffic(random_model):
    sizes = ["--kv-device", "5M", "--kv-disk", 0, "--budget", 300, "--recent", 17, "--max-gap", 4]
    planned = plan(random_model, *cpu(), *sizes, "--ranks", 2, "--context", 1000)
    with Server(random_model, *sizes, ranks=2) as server:
        assert f"a context of {planned['longest_context']} tokens" in server.log()
        for mode, slow_steps in (("sfi", 2), ("dense", 9)):
            reply = server.complete([7] * 1000, max_tokens=10, sfi={"mode": mode})["sfi"]
            assert reply["ring_bytes"] == slow_steps * planned["slow_step_ring_bytes"][mode]


def test_each_cpu_rank_has_its_own_int8_weights(large):
    flags = [*cpu(), "--context", 1024, "--weight-dtype", "int8", "--ranks"]
    whole = [plan(large, *flags, ranks, "--tensor-parallel", 1)["fits"] for ranks in (1, 3)]
    assert whole == [True, False]
    assert plan(large, *flags, 2)["tensor_parallel"] == 2


def test_a_running_group_has_the_planned_sizes(random_model):
    sizes = ["--kv-device", "5M", "--kv-disk", 0, "--budget", 300, "--tensor-parallel", 3]
    planned = plan(random_model, *cpu(), *sizes, "--ranks", 3)
    with Server(random_model, *sizes, ranks=3) as server:
        assert planned["longest_context"] > 4000
        assert f"{planned['longest_context']} with all tiers" in server.log()


def test_a_model_that_fits_no_one_gpu_is_told_what_would(tmp_path):
    AutoConfig.for_model("llama", **SEVENTY_BILLION).save_pretrained(tmp_path)
    assert "2 such ranks, or use --weight-dtype int8" in plan(tmp_path)["obstacle"]
    assert (
        "use --tensor-parallel 4"
        in plan(tmp_path, "--ranks", 8, "--tensor-parallel", 1)["obstacle"]
    )
    planned = plan(tmp_path, "--ranks", 16)
    assert planned["tensor_parallel"] == 4
    assert [layout["tensor_parallel"] for layout in planned["layouts"]] == [1, 2, 4, 8, 16]
    assert planned["recommended_tensor_parallel"]["latency"] == 8


@pytest.mark.heavy
@pytest.mark.parametrize("ranks", [1, 2])
def test_its_bounds_count_the_bytes_that_the_benchmark_does(random_model, ranks):
    """On a machine that only its memory holds back, a token's time is the bytes that it reads."""
    sizes = ["--context", 65536, "--batch", 2, "--gap", 4]
    flags = ["--prefill", 0, "--tokens", 8, "--repeats", 1, "--json"]
    bench = json.loads(run("bench", "--model", random_model, *sizes, *flags, ranks=ranks).stdout)
    machine = [*cpu(1 / ranks, 10**6), "--link-bandwidth", 10**6, "--ranks", ranks]
    bounds = plan(random_model, *machine, *sizes)["bounds"]
    for row in bench["rows"]:
        most = bounds[row["mode"]]["max_tokens_per_second"]
        assert most * row["bytes_read"] / row["tokens"] == pytest.approx(1e9, rel=0.01)


def test_exact_lies_between_dense_and_sfi_by_its_acceptance(large):
    def speeds(acceptance):
        flags = ["--hardware", "b200", "--context", 131072, "--batch", 4, "--gap", 64]
        flags += ["--recall", 0]
        bounds = plan(large, *flags, "--acceptance", acceptance)["bounds"]
        return [bounds[mode]["max_tokens_per_second"] for mode in ("dense", "exact", "sfi")]

    dense, never_right, sfi = speeds(0)
    assert dense == never_right < speeds(0.7)[1] < speeds(0.9)[1] < speeds(1)[1] <= sfi


@pytest.mark.parametrize(
    "change",
    [
        ["--hardware", "a100"],
        ["--gpu-memory", "20G"],
        ["--host-memory", "4G"],
        ["--disk-space", "1G"],
        ["--ranks-per-host", 2],
        ["--memory-bandwidth", 100],
        ["--peak", 1],
        ["--host-bandwidth", 0.1],
        ["--disk-bandwidth", 0.1],
        ["--link-bandwidth", 0.1],
        ["--link-latency", 1000],
        ["--network-bandwidth", 0.1],
        ["--network-latency", 1000],
        ["--kv-device", "8G"],
        ["--kv-host", "8G"],
        ["--kv-disk", "8G"],
        ["--kv-dtype", "int8"],
        ["--max-chunk", 16],
        ["--batch", 2],
        ["--tensor-parallel", 2],
        ["--gap", 3],
        ["--sink", 1000],
        ["--recent", 1000],
        ["--budget", 1000],
        ["--max-gap", 1000],
    ],
    ids=lambda change: change[0],
)
def test_every_flag_changes_the_answer(large, change):
    def answer(*flags):
        return plan(large, "--ranks", 16, "--context", 10_000_000, *flags)["by_ranks"]

    assert answer(*change) != answer()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([], "131072 tokens fits in device memory"),
        (["--context", 1 << 20], "slow steps stream part of it"),
        (["--context", 1 << 20], "past the checkpoint's limit of 131072"),
        (["--context", 1 << 20, "--kv-host", 0, "--kv-disk", 0], "does not fit: a rank needs 128."),
        (["--gpu-memory", "15G"], "each rank holds 15.0 GiB of weights"),
        (["--gpu-memory", "15G", "--ranks", 2], "The server would choose --tensor-parallel 2"),
        (["--gpu-memory", "1G"], "It fits on no number of ranks"),
        (["--kv-device", "70G"], "has 79.0 GiB: lower --kv-device"),
        (["--kv-host", "1T", "--ranks", 4], "has 2.0 TiB: lower --kv-host"),
        (["--kv-disk", "4T", "--ranks", 8], "lower --kv-disk"),
        ([*cpu(), "--kv-device", "2G"], "lower --kv-device or --kv-host"),
    ],
)
def test_it_says_whether_it_fits(large, flags, words):
    result = run("plan", "--model", large, *flags)
    assert result.returncode == 0
    assert words in result.stdout


def test_rope_scaling_raises_the_default_context(large):
    scaled = plan(large, "--rope-scaling", '{"rope_type": "yarn", "factor": 4}')
    assert scaled["context"] == scaled["checkpoint_context"] == 4 * 131072


def test_it_counts_sketches_as_the_server_does(large):
    def asked(*flags):
        return plan(large, "--context", 131072, "--kv-host", "200G", *flags)

    roomy, cramped = asked(), asked("--kv-device", "4G")
    assert roomy["recall"] == 2048
    assert 0.29 < roomy["sketch_bytes"] / (131072 * 128 * 1024) < 0.31
    assert (cramped["fits"], cramped["recall"], cramped["sketch_bytes"]) == (True, 0, 0)
    assert "--recall 0" in asked("--kv-device", "8G", "--batch", 2)["obstacle"]
    assert asked("--kv-device", "8G", "--batch", 2, "--recall", 0)["fits"]


def test_the_manual_shows_what_it_prints(tmp_path):
    manual = (ROOT / "docs/million.md").read_text()
    flags, shown = re.search(r"\$ build/sfi plan (.*?)\n(.*?)```", manual, re.DOTALL).groups()
    # A folder of the Hub id's name stands in for the checkpoint.
    config = AutoConfig.for_model("llama", **SEVENTY_BILLION | {"max_position_embeddings": 1 << 20})
    config.save_pretrained(tmp_path / "gradientai/Llama-3-70B-Instruct-Gradient-1048k")
    result = run("plan", *flags.split(), cwd=tmp_path, env={"HF_HUB_OFFLINE": "1"})
    assert result.stdout == shown


def test_the_manuals_gains_over_plain_tensor_parallelism_are_the_plans(tmp_path):
    AutoConfig.for_model("llama", **SEVENTY_BILLION).save_pretrained(tmp_path)
    manual = (ROOT / "docs/million.md").read_text()
    rows = re.findall(r"^\| (\d+) \| ([\d,]+) \| (\d+) \| (.*) \|$", manual, re.MULTILINE)
    assert len(rows) > 8
    for ranks, context, batch, shown in rows:
        work = ["--ranks", ranks, "--context", context.replace(",", ""), "--batch", batch]
        bounds = plan(tmp_path, *work, "--tensor-parallel", 8)["bounds"]
        plain = bounds["tensor_parallel"]
        speed = f"{bounds['exact']['max_tokens_per_second']:,.0f}"
        parts = [("exact", "token"), ("sfi", "token"), ("exact", "prefill")]
        gains = [
            f"{plain[f'min_{part}_seconds'] / bounds[mode][f'min_{part}_seconds']:.2f}×"
            if plain
            else "n/a"
            for mode, part in parts
        ]
        assert shown == " | ".join([speed, *gains])


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--hardware", "v100"], "h100, h200"),
        (["--hardware", "cpu"], "--memory-bandwidth and --peak"),
        ([*cpu(), "--gpu-memory", "8G"], "use --host-memory"),
        (["--gap", 65], "raise --max-gap"),
        (["--ranks", 0], "--ranks"),
        (["--ranks", 6, "--tensor-parallel", 4], "choose one of 1, 2, 3, 6"),
        (["--peak", 0], "--peak"),
        (["--link-latency", "nan"], "--link-latency"),
        (["--kv-disk", "99999T"], "--kv-disk must be at most"),
        (["--rope-scaling", "yarn"], "--rope-scaling is not valid JSON"),
    ],
)
def test_a_bad_flag_is_named(large, flags, words):
    assert words in only_error(run("plan", "--model", large, *flags))


def test_a_bad_model_is_named(large, tmp_path):
    assert "has no config.json" in only_error(run("plan", "--model", tmp_path))
    assert "is not a file" in only_error(run("plan", "--model", "gone.json", cwd=tmp_path))
    for change, words in [
        ({"dtype": "float8_e4m3fn"}, "'dtype' must be bfloat16"),
        ({"head_dim": 96}, "head size of 96"),
        ({"model_type": "qwen2_moe"}, "supported architecture"),
    ]:
        (tmp_path / "other.json").write_text(json.dumps(json.loads(large.read_text()) | change))
        assert words in only_error(run("plan", "--model", tmp_path / "other.json"))


@pytest.fixture
def hub_and_env(random_model, tmp_path):
    hub = Hub(random_model)
    clean = dict.fromkeys(["HF_TOKEN", "HF_HUB_OFFLINE", "HF_HUB_CACHE"], "")
    yield hub, clean | {"HF_HOME": str(tmp_path), "HF_ENDPOINT": hub.url(), "no_proxy": "*"}
    hub.close()


def test_of_a_hub_id_it_downloads_only_the_config(hub_and_env, random_model, tmp_path):
    hub, env = hub_and_env
    offline = env | {"HF_HUB_OFFLINE": "1"}
    assert "HF_HUB_OFFLINE" in only_error(run("plan", "--model", REPOSITORY, env=offline))
    expected = plan(random_model) | {"model": REPOSITORY}
    assert plan(REPOSITORY, env=env) == expected
    assert {file for _, _, file, _ in hub.requests} == {"config.json"}
    assert not scan_cache_dir(tmp_path / "hub").warnings
    assert plan(REPOSITORY, env=offline) == expected
    assert "nor whole" in only_error(run("run", "--model", REPOSITORY, "x", env=offline))


def test_planning_a_newer_commit_leaves_the_cached_checkpoint_usable(hub_and_env):
    hub, env = hub_and_env
    answer = ["run", "--model", REPOSITORY, "--max-tokens", 1, "x"]
    assert run(*answer, env=env).returncode == 0
    hub.commit = hub.commit[::-1]
    plan(REPOSITORY, env=env)
    assert run(*answer, env=env | {"HF_HUB_OFFLINE": "1"}).returncode == 0
