"""KV that spills to host memory and the disk, and outlives the server."""

import json
import shutil
from pathlib import Path

import pytest

from support.counts import cached, metrics
from support.jobs import ended, job_when, probe_body, submit, text_of
from support.models import write_random_model
from support.probe import make_case, write_model
from support.processes import ROOT, Server, only_error, run, small_disk
from support.tiers import kill_halfway_and_resume, pipe_to_submit, seconds_to_first_token

SMALL_TIERS = ["--kv-device", "4MiB", "--kv-host", "4MiB"]


def ask(server, case, **fields):
    reply = server.post("/v1/completions", **probe_body(case), **fields)
    assert reply["choices"][0]["text"] == case["answer"]
    return cached(reply)


def stored_bytes(folder):
    return sum(path.stat().st_blocks * 512 for path in folder.rglob("*.sfi-kv"))


@pytest.mark.heavy
def test_65536_tokens_come_back_whole_from_all_three_tiers(probe_model):
    case = make_case(65_536, seed=5)
    with Server(probe_model, *SMALL_TIERS, ranks=2) as server:
        assert pipe_to_submit(server, case) == case["answer"]
        for mode in ("dense", "sfi"):
            assert ask(server, case, sfi={"mode": mode}) == 65_280
        counts = metrics(server)
        tiers = server.get("/v1/cluster")["ranks"][1]["tiers"]
        assert "device 4.0 MiB (32 pages), host 4.0 MiB (32 pages), disk" in server.log()
    assert counts["sfi_tier_read_bytes_total", "disk"] > 16 << 20
    assert counts["sfi_tier_read_bytes_total", "host"] > 8 << 20
    assert tiers["host"] == {"pages": 32, "capacity": 32}
    assert tiers["disk"]["pages"] >= 127


@pytest.mark.heavy
@pytest.mark.parametrize("tiers", [SMALL_TIERS, []])
def test_a_job_killed_halfway_keeps_its_prefill(probe_model, tmp_path, tiers):
    def start():
        return Server(probe_model, *tiers, "--state-dir", tmp_path, ranks=2)

    case = make_case(65_536, seed=6)
    prefilled, job = kill_halfway_and_resume(start, case)
    assert 65_280 > cached(job["result"]) >= 0.9 * prefilled
    with start() as server:
        assert "found 256 stored pages" in server.log()  # the last is kept with the answer
        seconds_to_first_token(server, case)
        assert metrics(server)["sfi_cached_tokens_total",] == 65_280


def test_a_changed_checkpoint_under_the_same_name_misses(tmp_path):
    case, counts = make_case(3000, seed=0), []
    for sharpness in (2.5, 2.75, 2.5):
        write_model(tmp_path / "model", sharpness)
        with Server(tmp_path / "model", "--kv-dir", tmp_path / "kv é") as server:
            counts.append(ask(server, case))
    assert counts == [0, 0, 2816]


def test_erasing_reaches_the_disk_before_it_answers(probe_model, tmp_path):
    case = make_case(6000, seed=1)
    with Server(probe_model, "--kv-dir", tmp_path, ranks=2) as server:
        assert [ask(server, case, cache_salt=salt) for salt in "ab"] == [0, 0]
    with Server(probe_model, "--kv-dir", tmp_path, ranks=2) as server:
        before = stored_bytes(tmp_path)
        assert server.client.delete("/v1/cache?cache_salt=a").json() == {"erased_pages": 23}
        assert stored_bytes(tmp_path) < 0.55 * before
        server.kill()
    with Server(probe_model, "--kv-dir", tmp_path, ranks=2) as server:
        assert [ask(server, case, cache_salt=salt) for salt in "ab"] == [0, 5888]


def test_erasing_works_with_the_disk_tier_turned_off(probe_model, tmp_path):
    with Server(probe_model, "--kv-dir", tmp_path, ranks=2) as server:
        ask(server, make_case(3000, seed=1))
    with Server(probe_model, "--kv-dir", tmp_path, "--kv-disk", 0) as server:
        assert server.client.delete("/v1/cache").json() == {"erased_pages": 11}
    assert stored_bytes(tmp_path) == 0


def test_a_disk_tier_of_zero_stores_nothing_and_what_does_not_fit_is_refused(probe_model, tmp_path):
    with Server(probe_model, *SMALL_TIERS, "--kv-disk", 0, "--state-dir", tmp_path) as server:
        ask(server, make_case(12_000, seed=2))
        refused = server.client.post("/v1/completions", json=probe_body(make_case(20_000, seed=2)))
    assert (refused.status_code, refused.json()["error"]["code"]) == (400, "kv_capacity_exceeded")
    assert "needs 11.1 MiB" in refused.text
    assert "--kv-disk" in refused.text
    assert not (tmp_path / "kv").exists()


@pytest.mark.heavy
def test_a_full_disk_fails_only_what_needs_it_and_a_job_goes_on_later(probe_model, tmp_path):
    small, large = make_case(9000, seed=3), make_case(40_000, seed=4)
    flags = [*SMALL_TIERS, "--kv-dir", tmp_path, "--kv-disk", "40M"]
    with Server(probe_model, *flags, wrapper=small_disk(tmp_path, "48m")) as server:
        filler = Path(f"/proc/{server.process.pid}/root{tmp_path}/filler")
        job_id = submit(server, probe_body(large))
        with pytest.raises(OSError, match="No space"):
            filler.write_bytes(bytes(49 << 20))
        held = job_when(server, job_id, lambda job: job["error"])
        assert (held["status"], "is full" in held["error"]["message"]) == ("queued", True)
        refused = server.client.post("/v1/completions", json=probe_body(large))
        assert (refused.status_code, "Free some space" in refused.text) == (503, True)
        ask(server, small)
        filler.unlink()
        assert text_of(ended(server, job_id)) == large["answer"]


@pytest.mark.heavy
def test_a_file_that_is_emptied_under_a_live_sequence(probe_model, tmp_path):
    case = make_case(40_000, seed=7)
    with Server(probe_model, "--kv-device", "2MiB", "--kv-dir", tmp_path, ranks=2) as server:
        job_id = submit(server, probe_body(case))
        job_when(server, job_id, lambda job: job["progress"]["prefilled_tokens"] > 15_000)
        next(tmp_path.glob("rank-1/*.sfi-kv")).write_bytes(b"")
        assert text_of(ended(server, job_id)) == case["answer"]
        assert metrics(server)["sfi_recoveries_total",] > 0


@pytest.mark.heavy
def test_run_reads_a_document_once_even_beside_another_run(probe_model, tmp_path):
    case, state = make_case(3000, seed=8), {"XDG_STATE_HOME": str(tmp_path)}

    def summary(*flags):
        args = ["run", "--model", probe_model, "--temperature", 0, *flags]
        result = run(*args, stdin=case["prompt"].encode(), env=state)
        assert result.stdout == case["answer"] + "\n"
        return result.stderr

    assert "2816 that were cached" not in summary()
    assert "2816 that were cached" in summary()
    with Server(probe_model, "--kv-dir", tmp_path / "sfi/kv"):
        assert "will not outlive" in summary("--kv-device", "2M")
        taken = run("run", "--model", probe_model, "--kv-dir", tmp_path / "sfi/kv", "x")
        assert "its own --kv-dir" in only_error(taken)


def test_a_folder_that_cannot_be_made_is_refused_only_if_it_was_chosen(probe_model, tmp_path):
    (tmp_path / "file").touch()
    args = ["run", "--model", probe_model, "--max-tokens", 1, "x"]
    assert "another --kv-dir" in only_error(run(*args, "--kv-dir", tmp_path / "file/kv"))
    result = run(*args, env={"XDG_STATE_HOME": str(tmp_path / "file")})
    assert (result.returncode, "no disk tier" in result.stderr) == (0, True)


@pytest.mark.heavy
def test_the_benchmark_states_what_came_from_the_disk_and_leaves_no_file(probe_model, tmp_path):
    flags = ["--prefill", 0, "--context", 65_536, "--repeats", 1, "--mode", "dense", "--json"]
    result = run("bench", "--model", probe_model, *flags, "--kv-device", "8M", "--kv-dir", tmp_path)
    (row,) = json.loads(result.stdout)["rows"]
    assert row["share_read_from_disk"] == pytest.approx(0.75, abs=0.01)
    assert row["share_of_disk_limit"] > 0
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("kv_type", ["bf16", "int8"])
@pytest.mark.parametrize("version", [1, 2])
def test_pages_of_each_format_open_whole(probe_model, tmp_path, kv_type, version):
    """The archive holds both types of the pages of probe case (600, 0), from two ranks."""
    shutil.unpack_archive(ROOT / f"tests/e2e/data/pages_format_{version}.tar.xz", tmp_path)
    flags = ["--kv-dir", tmp_path, "--kv-dtype", kv_type, "--kv-retention", 10**9]
    with Server(probe_model, *flags, ranks=2) as server:
        assert ask(server, make_case(600, seed=0)) == 512


EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


@pytest.mark.parametrize(
    ("family", "changes", "flags", "identity"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}, [], "026797e27e55705c"),
        ("qwen2", {"tie_word_embeddings": True}, ["--kv-dtype", "int8"], "d708c39b12736509"),
        ("qwen3", {}, ["--weight-dtype", "int8"], "6942a14d777303cb"),
        ("qwen3_moe", EXPERTS | {"mlp_only_layers": [1]}, [], "d5b5ad13c1834e3e"),
    ],
)
def test_released_families_keep_the_names_of_their_page_files(
    tmp_path, family, changes, flags, identity
):
    """The names are those that ea2c6be gave."""
    model = write_random_model(tmp_path, family, **changes)
    run("run", "--model", model, "--kv-dir", tmp_path / "kv", "--max-tokens", 1, *flags, "x" * 300)
    (file,) = (tmp_path / "kv").rglob("*.sfi-kv")
    assert file.name.startswith(f"v2-{identity}")
