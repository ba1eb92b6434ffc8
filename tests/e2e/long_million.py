"""A million tokens through 32 MiB of device and of host memory on each of two ranks."""

from support.counts import cached, metrics
from support.probe import make_case
from support.processes import Server
from support.tiers import (
    kill_halfway_and_resume,
    newest_job,
    peak_mebibytes,
    pipe_to_submit,
    seconds_to_first_token,
)

CASE = make_case(1_048_576, seed=0)


def starter(model, state):
    flags = ["--mode", "sfi", "--kv-device", "32MiB", "--kv-host", "32MiB", "--state-dir", state]
    return lambda: Server(model, *flags, ranks=2)


def test_it_comes_back_whole_in_bounded_memory_and_is_never_read_again(probe_model, tmp_path):
    small = make_case(65_536, seed=0)
    with starter(probe_model, tmp_path / "small")() as server:
        assert pipe_to_submit(server, small) == small["answer"]
        base = peak_mebibytes(server)
    start = starter(probe_model, tmp_path / "large")
    with start() as server:
        assert pipe_to_submit(server, CASE) == CASE["answer"]
        peaks, steps = peak_mebibytes(server), newest_job(server)["result"]["sfi"]
        from_disk = metrics(server)["sfi_tier_read_bytes_total", "disk"]
    with start() as server:
        again = seconds_to_first_token(server, CASE)
    print(f"{steps}\n{from_disk / 1e9:.0f} GB from disk; peak MiB {base} -> {peaks}")
    print(f"first token after a restart: {again:.2f} s")
    assert all(peak - before < 100 for peak, before in zip(peaks, base, strict=True))
    assert again < 0.02 * steps["prefill_seconds"]


def test_killed_halfway_it_keeps_nine_tenths(probe_model, tmp_path):
    prefilled, job = kill_halfway_and_resume(starter(probe_model, tmp_path), CASE)
    print(f"{cached(job['result'])} of {prefilled} tokens kept; {job['result']['sfi']}")
    assert cached(job["result"]) >= 0.9 * prefilled
