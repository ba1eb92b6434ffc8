"""The CUDA back end: under the emulator, and what nvcc made of it."""

import os
import random
import re
import subprocess

import pytest

from support.cuda import cute_verdict, needs_cuda, packaged_file
from support.models import write_random_model
from support.oracle import Yardstick
from support.probe import make_case
from support.processes import BUILD, EMULATED, ROOT, Server, only_error, run
from support.replay import replay

pytestmark = needs_cuda


@pytest.mark.heavy
def test_three_ranks_answer_a_probe_case_but_not_without_refresh(probe_model):
    case = make_case(8192, seed=0)
    no_refresh = {"min_gap": 1000, "max_gap": 1000, "budget": 64}
    flags = ["--device", "cuda", "--mode", "sfi", "--recall", 0]
    with Server(probe_model, *flags, ranks=3, env=EMULATED) as server:
        assert "emulated GPU 0" in server.log()
        whole = server.complete(case["prompt"], max_tokens=100)
        stale = server.complete(case["prompt"], max_tokens=60, sfi=no_refresh)
    assert whole["choices"][0]["text"] == case["answer"]
    assert whole["sfi"]["approximated_tokens"] > 50
    assert whole["sfi"]["gather_bytes"] > 0
    assert stale["choices"][0]["text"] != case["answer"]


@pytest.mark.heavy
def test_choices_share_their_prompts_pages(probe_model):
    case = make_case(1500, seed=1)
    with Server(
        probe_model, "--device", "cuda", "--mode", "sfi", "--budget", 64, ranks=2, env=EMULATED
    ) as server:
        reply = server.complete(case["prompt"], max_tokens=100, n=3)
    assert [choice["text"] for choice in reply["choices"]] == [case["answer"]] * 3


def test_a_small_qwen3_agrees_with_the_cpu(tmp_path):
    """In `sfi` mode the supports are kept whole here; test_sfi.py covers the selection."""
    model = write_random_model(tmp_path, "qwen3", head_dim=128, num_hidden_layers=2)
    tokens = random.Random(0).choices(range(256), k=324)
    prompt, forced = tokens[:300], tokens[300:]
    yardstick = Yardstick(model, prompt, forced)
    for options in ({"mode": "dense"}, {"min_gap": 4, "max_gap": 9}):
        cpu, gpu = (replay(model, prompt, forced, options, 2, on) for on in (None, "EmulatedCuda"))
        assert gpu.slow == cpu.slow
        assert yardstick.accepts(gpu.logprobs, cpu.logprobs)


@pytest.mark.heavy
def test_check_gives_each_rank_its_own_gpu():
    result = run("check", ranks=2, env=EMULATED, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "--device auto chose CUDA" in result.stderr
    assert re.findall(r"rank (\d) on .*: emulated GPU (\d)", result.stdout) == [
        ("0", "0"),
        ("1", "1"),
    ]
    assert len(re.findall(r"prefill attention +ok", result.stdout)) == 2
    assert len(re.findall(r"experts +ok", result.stdout)) == 2


@pytest.mark.heavy
@pytest.mark.parametrize("variable", ["CUDA_VISIBLE_DEVICES", "SFI_EMULATOR_FIRST_GPU"])
def test_ranks_that_each_see_one_gpu_of_their_own_use_it(probe_model, variable):
    """As under Slurm's --gpus-per-task=1, without and with cgroups."""
    bind = ["sh", "-c", f'{variable}=$OMPI_COMM_WORLD_RANK exec "$@"', "sh"]
    program = [BUILD / "sfi", "run", "--model", probe_model, "--max-tokens", "2", "x"]
    result = subprocess.run(
        [ROOT / "scripts/mpirun", "-np", "2", *bind, *program],
        env=os.environ | EMULATED | {"CUDA_VISIBLE_DEVICES": "0"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=120,
    )
    assert result.returncode == 0, result.stderr
    assert b"on 2 rank(s): emulated GPU 0" in result.stderr


@pytest.mark.parametrize("env", [{"CUDA_VISIBLE_DEVICES": "3"}, {"SFI_EMULATOR_FAULT": "old-gpu"}])
def test_auto_stops_at_gpus_that_it_cannot_use(probe_model, env):
    result = run("run", "--model", probe_model, "--max-tokens", 2, "x", ranks=2, env=EMULATED | env)
    assert "on the CPU only with --device cpu" in only_error(result)


def test_a_wrong_kernel_never_serves(probe_model):
    env = EMULATED | {"SFI_EMULATOR_FAULT": "wrong-product"}
    result = run("serve", "--device", "cuda", "--port", 0, "--model", probe_model, ranks=2, env=env)
    assert "in: matrix products." in only_error(result)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("none", "goes through cuDNN 9.19"),
        ("wrong-cudnn", "the built-in kernel, which may be slower: cuDNN 9.19 gives other results"),
        ("old-cudnn", "the built-in kernel, which may be slower: cuDNN 9.8 is too old"),
    ],
)
def test_cudnn_is_used_only_if_it_agrees_with_the_built_in_kernel(probe_model, fault, words):
    case = make_case(900, seed=0)
    flags = ["--model", probe_model, "--temperature", 0, "--max-tokens", 6, case["prompt"]]
    result = run("run", *flags, env=EMULATED | {"SFI_EMULATOR_FAULT": fault})
    if "this build has no cuDNN" in result.stderr:
        pytest.skip("this build has no cuDNN")
    assert words in result.stderr
    assert result.stdout == case["answer"][:6] + "\n"


@pytest.mark.heavy
def test_the_kernels_of_a_step_at_128k_would_fill_an_h100(tmp_path):
    flags = ["--model", ROOT / "measure/gpu_report/llama-8b.json", "--random-weights"]
    flags += ["--prefill", 2048, "--context", 131072, "--mode", "sfi,exact", "--repeats", 1]
    flags += ["--tokens", 4, "--gap", 2, "--kv-host", 0, "--kv-disk", 0]
    result = run("bench", *flags, env=EMULATED | {"SFI_EMULATOR_LAUNCHES": str(tmp_path / "list")})
    assert result.returncode == 0, result.stderr
    listed = (tmp_path / "list").read_text()
    most_blocks = {}
    # The start-up trial and the warm-up come before the limits are measured.
    for line in listed[listed.index("ReadLaunch") :].splitlines():
        name, address, blocks = line.rpartition("::")[2].split("\t")
        most_blocks[name, address] = max(most_blocks.get((name, address), 0), int(blocks))
    # Each of these reads only a step's own rows, or the sums that a wider kernel left.
    of_rows = {"EmbedLaunch", "RotaryArgs", "ConvertLaunch", "RotateLaunch"}
    of_sums = {"SumLaunch", "WeighLaunch", "ScoreLaunch", "SampleLaunch"}
    of_sums |= {"CombineLaunch", "ChooseLaunch", "RecalledLaunch"}
    narrow = {name for (name, _), blocks in most_blocks.items() if blocks < 132 / 2}
    wide = {name for (name, _), blocks in most_blocks.items() if blocks >= 132 / 2}
    assert narrow <= of_rows | of_sums
    assert wide >= of_sums | {
        "SplitAttention",
        "HopperLaunch",
        "FewRowsLaunch",
        "PartsLaunch",
        "FinishLaunch",
    }


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("env", "words"),
    [
        ({"CUDA_VISIBLE_DEVICES": "3"}, "have taken the 1 GPU(s) that this one sees"),
        ({"CUDA_VISIBLE_DEVICES": ""}, "finds no GPU"),
        ({"SFI_EMULATOR_FAULT": "old-driver"}, "supports CUDA 11.4"),
        ({"SFI_EMULATOR_FAULT": "old-gpu"}, "compute capability 7.0"),
        ({"SFI_EMULATOR_FAULT": "full"}, "free the GPU of other programs"),
        ({"SFI_CUDA_LIBRARY": "/no/such.so"}, "LD_LIBRARY_PATH"),
    ],
)
def test_each_trouble_gets_its_remedy(probe_model, env, words):
    result = run(
        "run", "--device", "cuda", "--model", probe_model, "x", ranks=2, env=EMULATED | env
    )
    assert words in only_error(result)


def test_an_nccl_error_on_one_rank_ends_the_others_wait():
    result = run("check", ranks=3, env=EMULATED | {"SFI_EMULATOR_FAULT": "no-network"})
    assert result.returncode == 1
    assert re.search(r"on rank 1 \(\S+\), NCCL failed.*NCCL_SOCKET_IFNAME", result.stderr)


@pytest.mark.heavy
@pytest.mark.parametrize(
    "fault",
    ["stalled-connection", "stalled-link", pytest.param("stuck-driver", marks=pytest.mark.long)],
)
def test_a_stall_with_every_rank_alive_ends_the_job(fault):
    env = EMULATED | {"SFI_EMULATOR_FAULT": fault}
    result = run("check", "--peer-timeout", 1, ranks=2, env=env)
    assert result.returncode == 1
    assert "NCCL has stalled for 5 s" in result.stderr


@pytest.mark.long
def test_a_gpu_that_hangs_in_a_fast_step_ends_the_job(probe_model):
    env = EMULATED | {"SFI_EMULATOR_FAULT": "endless-graph"}
    flags = ["--model", probe_model, "--mode", "sfi", "--peer-timeout", 1, "--temperature", 0]
    result = run("run", *flags, make_case(300, seed=0)["prompt"], env=env)
    assert result.returncode == 1
    assert "the GPU of rank 0" in result.stderr


def test_a_pool_or_a_head_size_that_the_gpu_cannot_take(probe_model, tmp_path):
    too_large = run("run", "--model", probe_model, "--kv-device", "100G", "x", env=EMULATED)
    assert "lower --kv-device" in only_error(too_large)
    odd_heads = run("run", "--model", write_random_model(tmp_path, head_dim=32), "x", env=EMULATED)
    assert "64, 128 or 256" in only_error(odd_heads)


def test_auto_says_why_it_chose_the_cpu(probe_model):
    result = run(
        "run",
        "--model",
        probe_model,
        "--max-tokens",
        2,
        "x",
        env=EMULATED | {"CUDA_VISIBLE_DEVICES": ""},
    )
    assert result.returncode == 0
    assert "--device auto chose the CPU: CUDA finds no GPU" in result.stderr


def test_the_real_library_loads_and_finds_a_gpu_or_says_why_not(probe_model):
    env = {"SFI_CUDA_LIBRARY": str(BUILD / "libsfi_cuda.so")}
    result = run("run", "--device", "cuda", "--model", probe_model, "--max-tokens", 2, "x", env=env)
    assert result.returncode == 0 or re.search("NVIDIA driver|finds no GPU", only_error(result))


@pytest.mark.heavy
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90", "sm_100"])
def test_attention_and_experts_use_tensor_cores_and_no_kernel_spills(architecture):
    tools = {
        name: packaged_file(f"nvidia-cuda-{name}", f"bin/{name}")
        for name in ("cuobjdump", "nvdisasm")
    }
    sass = subprocess.check_output(
        [tools["cuobjdump"], "--dump-sass", "-arch", architecture, BUILD / "libsfi_cuda.so"],
        env=os.environ | {"NVDISASM_PATH": str(tools["nvdisasm"].parent)},
        text=True,
    )
    attention, experts = (
        [code for code in sass.split("Function : ") if name in code.split("\n")[0]]
        for name in ("attention_kernel", "expert_tile_kernel")
    )
    # Three head sizes and two KV types; four for decoding, one for prefill and two for sparse.
    assert len(attention) == 42
    assert len(experts) == 10  # bf16, f16, int8, FP8 and MXFP4, with and without the gate
    for code in attention + experts:
        assert {"HMMA", "LDSM", "LDGSTS"} <= set(re.findall(r"\w+", code))
    assert not re.search(r"\b(STL|LDL)\b", sass)
    for_hopper = [code for code in sass.split("Function : ") if "hopper_kernel" in code[:200]]
    assert len(for_hopper) == (4 if architecture == "sm_90" else 0)
    for code in for_hopper:
        # The assembler leaves a product pending only if it has not had to serialise them.
        assert "UTMALDG" in code
        assert "WARPGROUP.DEPBAR.LE gsb0, 0x1" in code


@pytest.mark.heavy
def test_fragment_layouts_are_cutes(tmp_path):
    assert cute_verdict(tmp_path) == "1024 compared, 0 wrong\n"
