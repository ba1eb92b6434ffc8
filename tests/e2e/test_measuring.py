"""`sfi bench`, traces, and the scaling script."""

import collections
import itertools
import json
import subprocess
import sys
from pathlib import Path

import pytest

from support.processes import BUILD, ROOT, Server, only_error, run, small_disk

SHORT = ["--prefill", 0, "--gap", 4, "--tokens", 8, "--repeats", 2]
STEPS = {"prefill", "slow step", "fast step"}


def bench(model, *flags, ranks=1):
    result = run("bench", "--model", model, *SHORT, *flags, "--json", ranks=ranks)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)["rows"]


@pytest.mark.long
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_sweep_holds_each_row_as_it_says(random_model, ranks):
    sweep = ["--kv-dtype", "bf16,int8", "--weight-dtype", "auto,int8", "--tier", "device,disk"]
    found = bench(random_model, "--context", 20480, "--mode", "dense", *sweep, ranks=ranks)
    rows = {(row["weight_dtype"], row["kv_dtype"], row["tier"]): row for row in found}
    assert list(rows) == [
        *itertools.product(["auto", "int8"], ["bf16", "int8"], ["device", "disk"])
    ]
    plain = rows["auto", "bf16", "device"]
    assert rows["auto", "int8", "device"]["kv_bytes"] == plain["kv_bytes"] * 68 // 128
    assert rows["int8", "bf16", "device"]["bytes_read"] < plain["bytes_read"]
    for (_, _, tier), row in rows.items():
        assert len(row["seconds"]) == 2
        assert ("disk_bytes" in row) == (tier == "disk")
    assert 0.85 < rows["auto", "bf16", "disk"]["share_read_from_disk"] < 0.96


@pytest.mark.heavy
def test_a_later_row_that_cannot_fit_ends_every_rank(random_model):
    flags = ["--tier", "host,device", "--kv-device", "8M", "--kv-disk", 0, "--context", 20480]
    result = run("bench", "--model", random_model, *SHORT, *flags, ranks=2)
    assert "raise --kv-device" in only_error(result)


@pytest.mark.heavy
def test_phases_add_up_and_count_the_work(random_model):
    flags = ["--prefill", 700, "--context", 8192, "--mode", "sfi", "--phases"]
    prefill, decode = bench(random_model, *flags, ranks=3)
    assert sum(rank["attended_pairs"] for rank in prefill["by_rank"]) == 700 * 701 // 2
    ranks = decode["by_rank"]
    assert [rank["slow_steps"] for rank in ranks] == [2, 2, 2]
    assert sum(rank["attended_pairs"] for rank in ranks) == (8193 + 4) + (8193 + 8)
    assert sorted(rank["fast_steps"] > 0 for rank in ranks) == [False, False, True]
    for rank in ranks:
        assert min(rank["seconds"].values()) >= 0
        assert all(
            rank["seconds"][part] > 0 for part in ("attention", "ring", "Selector", "gather")
        )


def events_in(path):
    return [event for event in json.loads(path.read_text()) if event["ph"] == "X"]


def test_a_trace_nests_agrees_with_the_reply_and_outlives_a_kill(random_model, tmp_path):
    path = tmp_path / "a trace.json"
    with Server(
        random_model, "--trace", path, "--mode", "sfi", "--budget", 64, "--max-gap", 5, ranks=2
    ) as server:
        steps = server.complete([7] * 1000, max_tokens=12, ignore_eos=True)["sfi"]
        server.kill()
    events = events_in(path)
    counts = collections.Counter(event["name"] for event in events)
    assert counts["fast step"] == steps["fast_steps"]
    assert counts["slow step"] == 2 * (steps["slow_steps"] - 1)
    slow = [event for event in events if event["name"] == "slow step"]
    assert sum(event["args"]["ring_bytes"] for event in slow) == steps["ring_bytes"]
    for event in events:
        around = [
            other
            for other in events
            if other["pid"] == event["pid"]
            and other["ts"] <= event["ts"] + event["dur"] / 2 <= other["ts"] + other["dur"]
        ]
        assert sum(other["name"] in STEPS for other in around) == 1
        assert sum(other["name"] not in STEPS for other in around) <= 1


def test_a_trace_that_fills_the_disk_ends_and_the_server_goes_on(random_model, tmp_path):
    flags = ["--trace", tmp_path / "trace.json"]
    with Server(random_model, *flags, wrapper=small_disk(tmp_path, "8k")) as server:
        for _ in range(2):
            server.complete("x", max_tokens=200, ignore_eos=True)
        assert server.log().count("the trace ends here") == 1
        assert events_in(Path(f"/proc/{server.process.pid}/root{tmp_path}/trace.json"))


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_trace_that_cannot_be_written_is_refused(random_model, ranks):
    result = run("run", "--model", random_model, "--trace", "/dev/null/trace", "x", ranks=ranks)
    assert "/dev/null/trace" in only_error(result)


@pytest.mark.long
def test_the_scaling_sweep_agrees_with_the_plan(random_model, tmp_path):
    flags = ["--model", random_model, "--sfi", BUILD / "sfi", "--out", tmp_path, "--budget", 64]
    flags += ["--ranks", "1,2,5", "--timed-ranks", 2, "--context", 5120, "--context-per-rank", 1024]
    command = [sys.executable, ROOT / "cluster/scaling.py", *flags, "--", *SHORT[2:]]
    subprocess.run([str(word) for word in command], check=True)
    results = json.loads((tmp_path / "scaling.json").read_text())
    assert [row["context"] for row in results["weak"][::2]] == [1024, 2048, 5120]
    for row in results["strong"] + results["weak"]:
        assert row["ring_bytes_measured"] == row["ring_bytes_planned"]
        assert max(row["slow_step"]["attended_pairs"]) < row["context"] / row["ranks"] + 16
        assert row["timed"] == (row["ranks"] < 5)
    assert "weak scaling" in (tmp_path / "scaling.svg").read_text()


@pytest.mark.heavy
def test_the_scaling_sweep_tries_each_size_of_group_that_divides_the_ranks(random_model, tmp_path):
    flags = ["--model", random_model, "--sfi", BUILD / "sfi", "--out", tmp_path, "--budget", 64]
    flags += [
        "--ranks",
        "3,4",
        "--tensor-parallel",
        "2,3",
        "--context",
        2048,
        "--context-per-rank",
        0,
    ]
    command = [sys.executable, ROOT / "cluster/scaling.py", *flags, "--", *SHORT[2:]]
    subprocess.run([str(word) for word in command], check=True)
    rows = json.loads((tmp_path / "scaling.json").read_text())["strong"]
    assert [(row["ranks"], row["tensor_parallel"]) for row in rows[::2]] == [(3, 3), (4, 2)]
    for row in rows:
        assert row["ring_bytes_measured"] == row["ring_bytes_planned"]
        assert (row["ring_bytes_planned"] == 0) == (row["ranks"] == 3)


# A token takes 1 ms, and 1 µs more for each of the context. bf16 KV doubles the speed, and fails
# without flash attention.
MOCK_PEER = """#!{python}
import json, sys
flags = dict(zip(sys.argv[1::2], sys.argv[2::2]))
if "--help" in sys.argv:
    sys.exit(print({usage!r}))
if flags["-fa"] == "0":
    sys.exit("unsupported")
depth = int(flags[{depth_flag!r}].split(",")[0]) if flags["-p"] == "0" else 0
speed = {factor} * (2 if flags["-ctk"] == "bf16" else 1) / (1e-3 + 1e-6 * depth)
print(json.dumps([{{"samples_ts": [speed]}}]))
"""


@pytest.mark.heavy
def test_the_comparison_picks_settings_and_peers_and_labels_extrapolations(random_model, tmp_path):
    flags = ["--model", random_model, "--gguf", "a.gguf", "--sfi", BUILD / "sfi", "--out", tmp_path]
    for name, usage, depth_flag, factor in ("main", "--n-depth", "-d", 1), ("fork", "", "-gp", 3):
        path = tmp_path / name
        path.write_text(
            MOCK_PEER.format(
                python=sys.executable, usage=usage, depth_flag=depth_flag, factor=factor
            )
        )
        path.chmod(0o755)
        flags += ["--peer", f"{name}={path}"]
    flags += ["--prefill", 64, "--context", "500,1000,2000,5000", "--race-to", 1000]
    command = [sys.executable, ROOT / "scripts/compare.py", *flags, "--fill-to", 2000]
    subprocess.run([str(word) for word in command], check=True)
    results = json.loads((tmp_path / "compare.json").read_text())
    assert [row["peers"] for row in results["decode"]] == [
        pytest.approx({"main": 2000 / 1.5, "fork": 4000}),
        pytest.approx({"main": 1000, "fork": 3000}),
        pytest.approx({"fork": 2000}),
        pytest.approx({"fork": 1000}),
    ]
    assert [row["extrapolated"] for row in results["decode"]] == [False, False, False, True]
    assert results["prefill"][0]["own"]["dense"]["context"] == 64
    assert "fork, extrapolated" in (tmp_path / "decode.svg").read_text()


@pytest.mark.heavy
@pytest.mark.parametrize("ranks", [1, 2])
def test_bench_times_whole_gaps_and_says_what_it_did(random_model, ranks):
    flags = ["--context", 16384, "--prefill", 300, "--batch", "1,2", "--gap", 5, "--tokens", 8]
    report = json.loads(run("bench", "--model", random_model, *flags, "--json", ranks=ranks).stdout)
    rows = [(r["work"], r["mode"], r["batch"], r["tokens"], r.get("gap")) for r in report["rows"]]
    assert rows == [
        ("prefill", "dense", 1, 300, None),
        ("decode", "dense", 1, 10, 1),
        ("decode", "sfi", 1, 10, 5),
        ("decode", "dense", 2, 20, 1),
        ("decode", "sfi", 2, 20, 5),
    ]
    token_bytes = 3 * 3 * 64 * 2 * 2
    dense, sfi = (row["bytes_read"] for row in report["rows"][1:3])
    # Each of nine lists has 64 pages of sign bits, means and spreads, and 1,024 recalled rows.
    recalled = 9 * (64 * (256 * 64 // 8 + 5 * 64 * 2) + 1024 * (64 + 4))
    assert dense - sfi == 8 * ((16384 - 4 - 2048 - 256) * token_bytes - recalled)
    assert "synthetic KV" in str(report["notes"])
    assert "context limit of 8192" in str(report["notes"])


def test_bench_times_a_mix(random_model):
    flags = [
        "--context",
        0,
        "--prefill",
        0,
        "--mix",
        3,
        "--mix-context",
        1000,
        "--mix-interval",
        0.01,
    ]
    mix = json.loads(run("bench", "--model", random_model, *flags, "--json", ranks=2).stdout)["mix"]
    assert (mix["first_token_seconds"]["count"], mix["between_tokens_seconds"]["count"]) == (3, 69)
    assert mix["first_position"] >= 1024
    assert "to the first token" in run("bench", "--model", random_model, *flags).stdout


def test_bench_prints_a_table(random_model):
    flags = ["--context", 300, "--real-prefill", "--gap", 0, "--repeats", 1]
    table = run("bench", "--model", random_model, *flags).stdout
    assert "% bandwidth" in table
    assert "real prefill" in table
