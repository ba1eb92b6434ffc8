"""A constructed model whose answer needs every shard, the right support, and every refresh."""

import pytest

from support.probe import make_case, write_model
from support.processes import Server

# Recall would hide a fault of the Selector.
SUPPORT_ONLY = ["--mode", "sfi", "--recall", 0]
NO_REFRESH = {"min_gap": 1000, "max_gap": 1000, "budget": 64}


@pytest.mark.heavy
@pytest.mark.parametrize("ranks", [1, 3])
def test_65536_tokens_come_back_whole_but_not_without_refresh(probe_model, ranks):
    case = make_case(65536, seed=ranks)
    with Server(probe_model, *SUPPORT_ONLY, ranks=ranks) as server:
        whole = server.complete(case["prompt"], max_tokens=100)
        stale = server.complete(case["prompt"], max_tokens=100, sfi=NO_REFRESH)
    assert whole["usage"]["prompt_tokens"] == 65536
    assert whole["choices"][0]["text"] == case["answer"]
    assert whole["choices"][0]["finish_reason"] == "stop"
    assert whole["sfi"]["slow_steps"] == 3
    assert whole["sfi"]["approximated_tokens"] == whole["sfi"]["fast_steps"] > 50
    assert (whole["sfi"]["gather_bytes"] > 0) == (whole["sfi"]["ring_bytes"] > 0) == (ranks > 1)
    assert stale["sfi"]["slow_steps"] == 1
    assert stale["choices"][0]["text"] != case["answer"]


def test_a_small_budget_is_enough_with_refresh(probe_model):
    with Server(probe_model, *SUPPORT_ONLY, ranks=2) as server:
        for seed in range(5):
            case = make_case(4096, seed)
            reply = server.complete(case["prompt"], max_tokens=100, sfi={"budget": 64})
            assert reply["choices"][0]["text"] == case["answer"]


@pytest.mark.long
@pytest.mark.parametrize("sharpness", [2.5, 5, 8])
def test_the_defaults_copy_text_however_sharp_the_attention(tmp_path, sharpness):
    write_model(tmp_path, sharpness)
    cases = [make_case(16_384, seed) for seed in range(10)]
    with Server(tmp_path, *SUPPORT_ONLY) as server:
        replies = [server.complete(case["prompt"], max_tokens=100) for case in cases]
    assert [reply["choices"][0]["text"] for reply in replies] == [case["answer"] for case in cases]
    assert all(reply["sfi"]["approximated_tokens"] > 50 for reply in replies)
