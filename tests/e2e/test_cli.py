"""`sfi run`, `sfi check`, and a start that fails."""

import re
import shutil
import socket

import pytest

from support.models import edit_config
from support.probe import make_case
from support.processes import only_error, run

CASE = make_case(3000, seed=0)
GREEDY = ["--temperature", 0]


@pytest.mark.parametrize("ranks", [1, 2])
def test_standard_input_alone_is_the_whole_prompt(probe_model, ranks):
    result = run(
        "run",
        "--model",
        probe_model,
        *GREEDY,
        "--mode",
        "sfi",
        ranks=ranks,
        stdin=CASE["prompt"].encode(),
    )
    assert (result.returncode, result.stdout) == (0, CASE["answer"] + "\n")
    assert "the prompt has 3000 tokens" in result.stderr
    assert "3 slow and" in result.stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_file_and_a_question(probe_model, tmp_path, encoding):
    (tmp_path / "résumé one").write_bytes(f"café\r\n{CASE['prompt'][:-2]}\r\n".encode(encoding))
    # The probe would copy from the digits and capitals of a temporary folder's name.
    flags = ["--model", probe_model, *GREEDY, "--file", "résumé one"]
    if encoding == "cp1252":
        refusal = only_error(run("run", *flags, "?", cwd=tmp_path))
        assert re.search("résumé one .* at byte 3: .*--encoding", refusal)
        flags += ["--encoding", encoding]
    result = run("run", *flags, CASE["prompt"][-2:], cwd=tmp_path)
    assert result.stdout == CASE["answer"] + "\n"
    assert "the prompt has 3022 tokens" in result.stderr
    assert "drafts: " in result.stderr  # exact mode is the default


def test_piped_text_goes_before_a_question(probe_model):
    text, question = CASE["prompt"][:-2], CASE["prompt"][-2:]
    result = run("run", "--model", probe_model, *GREEDY, question, stdin=text.encode())
    assert result.stdout == CASE["answer"] + "\n"


def test_a_control_tokens_spelling_stays_text(probe_model):
    for flags in ([], ["--raw"]):
        result = run("run", "--model", probe_model, "--max-tokens", 1, *flags, "<|endoftext|>")
        assert "has 13 tokens" in result.stderr


def test_sampling_flags(probe_model):
    def answer(*flags):
        return run("run", "--model", probe_model, *flags, CASE["prompt"]).stdout[:-1]

    assert answer(*GREEDY, "--max-tokens", 4) == CASE["answer"][:4]
    assert answer(*GREEDY, "--stop", "!", "--stop", ".") == CASE["answer"].split(".")[0]
    assert answer("--temperature", 100, "--top-k", 1) == CASE["answer"]
    hot = ["--temperature", 100, "--ignore-eos", "--seed"]
    assert answer(*hot, 1) == answer(*hot, 1) != answer(*hot, 2)


def test_a_real_model_answers(real_model):
    result = run(
        "run",
        "--model",
        real_model,
        *GREEDY,
        "--max-tokens",
        3,
        "--raw",
        "The capital of France is",
    )
    assert "Paris" in result.stdout
    chat = ["--chat-template-kwargs", '{"enable_thinking": false}', "What is the capital of Italy?"]
    result = run("run", "--model", real_model, *GREEDY, *chat)
    assert "Rome" in result.stdout
    assert "cut short" not in result.stderr


def cut_off(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-10])


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda f: edit_config(f, model_type="gemma4"), "gemma4"),
        (lambda f: edit_config(f, quantization_config={"quant_method": "awq"}), "awq"),
        (lambda f: edit_config(f, layer_types=["sliding_attention"] * 3), "sliding"),
        (lambda f: edit_config(f, head_dim=32), "q_proj.weight has shape [384, 96]"),
        (lambda f: (f / "tokenizer.json").unlink(), "tokenizer.json"),
        (lambda f: (f / "model.safetensors").write_text("version https://git-lfs"), "git lfs pull"),
        (cut_off, "cut off"),
    ],
)
def test_a_bad_checkpoint_is_refused_once_for_all_ranks(random_model, tmp_path, damage, words):
    folder = shutil.copytree(random_model, tmp_path / "model")
    damage(folder)
    assert words in only_error(run("serve", "--port", 0, "--model", folder, ranks=3))


def test_a_port_in_use(random_model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = run("serve", "--model", random_model, "--port", taken.getsockname()[1], ranks=2)
    assert "another --host or --port" in only_error(result)


def test_a_transport_that_cannot_start(random_model):
    env = {"UCX_TLS": "none-such", "UCX_LOG_LEVEL": "fatal", "OMPI_MCA_pml": "ob1"}
    assert "UCX_TLS" in only_error(run("serve", "--model", random_model, ranks=2, env=env))


def test_several_tasks_under_plain_srun(random_model):
    env = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "0"}
    assert "srun --mpi=pmix" in only_error(run("serve", "--model", random_model, env=env))


@pytest.mark.heavy
def test_check_passes_on_the_cpu_and_gives_each_kernels_share():
    result = run("check", "--device", "cpu", ranks=2)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count(" ok\n") == 2 * 23 + 1  # the end-to-end row is rank 0's
    assert len(re.findall(r"recall +ok", result.stdout)) == 2
    assert result.stdout.count("% of ") == 2 * 7
