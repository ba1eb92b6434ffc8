"""Fast steps that look up dropped tokens in a sketch of the context."""

import json
import random
import subprocess
import sys

import pytest

from support.counts import metrics
from support.cuda import needs_cuda
from support.jobs import ended, probe_body, submit, text_of
from support.probe import make_case
from support.processes import BUILD, EMULATED, ROOT, Server, only_error, run

# Without recall, the probe's answer needs a refresh for each of its parts.
NO_REFRESH = ["--mode", "sfi", "--min-gap", 1000, "--max-gap", 1000, "--budget", 64]
ON_DISK = ["--kv-device", "4MiB", "--kv-disk", "64MiB"]


@pytest.mark.parametrize(
    ("ranks", "flags", "env"),
    [
        (1, [], {}),
        (3, ["--kv-dtype", "int8"], {}),
        (1, ON_DISK, {}),
        pytest.param(2, ["--device", "cuda"], EMULATED, marks=[needs_cuda, pytest.mark.heavy]),
    ],
)
def test_recall_finds_what_a_stale_support_lacks(probe_model, ranks, flags, env):
    case = make_case(3000 if env else 8192, seed=ranks)
    with Server(probe_model, *NO_REFRESH, "--recall", 1024, *flags, ranks=ranks, env=env) as server:
        cold, cached = (server.complete(case["prompt"], max_tokens=100) for _ in range(2))
        without = server.complete(case["prompt"], max_tokens=100, sfi={"recall": 0})
    assert cached["usage"]["prompt_tokens_details"]["cached_tokens"] > 2000
    for reply in (cold, cached):
        assert reply["choices"][0]["text"] == case["answer"]
        assert (reply["sfi"]["recall"], reply["sfi"]["slow_steps"]) == (1024, 1)
    assert without["sfi"]["recall"] == 0
    assert without["choices"][0]["text"] != case["answer"]


def test_fast_steps_read_nothing_from_the_disk(probe_model):
    case = make_case(8192, seed=0)
    with Server(probe_model, *NO_REFRESH, *ON_DISK) as server:

        def disk_bytes(max_tokens):
            before = metrics(server)["sfi_tier_read_bytes_total", "disk"]
            reply = server.complete(case["prompt"], max_tokens=max_tokens, ignore_eos=True)
            assert (reply["sfi"]["recall"], reply["sfi"]["fast_steps"]) == (512, max_tokens - 1)
            return metrics(server)["sfi_tier_read_bytes_total", "disk"] - before

        disk_bytes(2)
        disk_bytes(2)
        assert disk_bytes(2) == disk_bytes(200) > 0


def test_the_default_grows_with_the_prompt_unless_it_is_set(probe_model):
    def recalls(*flags, **options):
        with Server(probe_model, *NO_REFRESH, *flags) as server:
            replies = (
                server.complete([5] * length, max_tokens=2, sfi=options)
                for length in (12287, 12288, 24575, 24576)
            )
            return [reply["sfi"]["recall"] for reply in replies]

    assert recalls() == [512, 1024, 1024, 2048]
    assert recalls("--recall", 512) == recalls(recall=512) == [512] * 4


def test_a_job_keeps_its_own_recall(probe_model):
    case = make_case(4096, seed=0)
    with Server(probe_model, *NO_REFRESH, "--recall", 1024) as server:
        with_it = ended(server, submit(server, probe_body(case)))
        without = ended(server, submit(server, probe_body(case) | {"sfi": {"recall": 0}}))
    assert text_of(with_it) == case["answer"] != text_of(without)
    assert [job["result"]["sfi"]["recall"] for job in (with_it, without)] == [1024, 0]


def test_eval_compares_on_dense_answers(random_model, tmp_path):
    (tmp_path / "text").write_text("".join(random.Random(0).choices("abcdefgh  \n", k=3000)))
    sizes = ["--context", 2560, "--documents", 1, "--tokens", 0, "--answer-tokens", 1]
    others = ["--compare", '{"recall":1024}', "--compare", '{"budget":4096}']
    flags = [
        *sizes,
        "--questions",
        0,
        "--budget",
        16,
        "--recall",
        0,
        *others,
        "--no-controls",
        "--json",
    ]
    result = run("eval", "--model", random_model, "-f", tmp_path / "text", *flags)
    assert result.returncode == 0, result.stderr
    variants = json.loads(result.stdout)["variants"]
    dense, stale, recalling, whole = (variant["answers"] for variant in variants)
    assert variants[0]["fidelity"] is None
    assert dense["passages"] == 5
    assert dense["tokens"] == stale["tokens"] == recalling["tokens"] > 100
    assert dense["kl"]["mean"] == 0
    assert whole["kl"]["mean"] < recalling["kl"]["mean"] < stale["kl"]["mean"] / 2


def test_eval_asks_for_its_answers_through_the_chat_template(random_model, tmp_path):
    (tmp_path / "text").write_text("a b " * 1000)
    flags = ["--context", 2560, "--tokens", 0, "--answer-tokens", 1, "--questions", 0]
    flags += ["--chat-template", "{{ raise_exception('it was used') }}"]
    result = run("eval", "--model", random_model, "-f", tmp_path / "text", *flags)
    assert "it was used" in only_error(result)


def test_measuring_says_when_sketches_do_not_fit(random_model, tmp_path):
    flags = ["--model", random_model, "--recall", 256, "--budget", 16, "--kv-host", 0]
    rows = ["--prefill", 0, "--context", 8192, "--tokens", 4, "--gap", 4, "--repeats", 1]

    def bench(*more):
        result = run("bench", *flags, *rows, "--mode", "sfi", "--json", *more)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)["rows"]

    (alone,) = bench()
    assert alone["recall"] == 256
    room = ["--kv-device", alone["kv_bytes"] * 12 // 5, "--kv-disk", 0]
    assert [row["recall"] for row in bench(*room, "--batch", "1,2")] == [256, 0]
    (tmp_path / "text").write_text("a b " * 3000)
    room = ["--kv-device", alone["kv_bytes"] * 6 // 5, "--kv-disk", 0]
    sizes = ["--documents", 1, "--tokens", 0, "--answer-tokens", 1, "--questions", 0]
    refused = run("eval", *flags, "-f", tmp_path / "text", *sizes, *room)
    assert "the sketch of 8192 tokens does not fit" in only_error(refused)


@pytest.mark.heavy
def test_the_plot_has_a_point_for_each_mode_and_setting(random_model, tmp_path):
    (tmp_path / "text").write_text("".join(random.Random(0).choices("abcdefgh  \n", k=3000)))
    flags = ["--model", random_model, "--file", tmp_path / "text", "--context", 2560]
    flags += ["--answer-tokens", 1, "--tokens", 8, "--budget", 16, "--setting", "recall=0"]
    script = [sys.executable, ROOT / "scripts/plot_modes.py", "--sfi", BUILD / "sfi"]
    subprocess.run([str(word) for word in (*script, *flags, "--out", tmp_path)], check=True)
    points = {point["name"]: point for point in json.loads((tmp_path / "modes.json").read_text())}
    assert list(points) == ["dense", "exact", "sfi", "sfi, recall 0"]
    assert 0 == points["exact"]["kl"] < points["sfi"]["kl"] < points["sfi, recall 0"]["kl"]
    assert "sfi, recall 0" in (tmp_path / "modes.svg").read_text()
