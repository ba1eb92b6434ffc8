"""`support_bins`: where each slow step's support lay."""

import bisect
import itertools
import random
from pathlib import Path

import pytest
import torch

from support import reference
from support.cuda import needs_cuda
from support.jobs import ended, events, probe_body, submit
from support.models import REAL_MODELS
from support.probe import make_case
from support.processes import EMULATED, Server
from support.schemas import check_own

CASE = make_case(5000, seed=2)  # none of its sentences is in the recent window
MAPPED = {"mode": "sfi", "support_bins": 50, "trace": True, "budget": 64}


@pytest.fixture(scope="module")
def server(probe_model):
    with Server(probe_model, ranks=2) as running:
        yield running


def support_of(server, **options):
    reply = server.complete(CASE["prompt"], max_tokens=100, sfi=MAPPED | options)
    assert reply["choices"][0]["text"] == CASE["answer"]
    return check_own("Steps", reply["sfi"])


def check_points_at_what_is_copied(steps):
    edges, selections = steps["support"]["edges"], steps["support"]["selections"]
    assert edges == list(range(0, 5001, 100))
    assert [selection["at"] for selection in selections] == steps["slow_at"]
    assert len(selections) == 3
    for selection in selections:
        copied = CASE["prompt"].index(CASE["answer"][selection["at"] :][:5])
        # Each of the probe's two layers makes a peak, and one of them reads the document.
        second_peak = sorted(selection["shares"])[-2]
        assert selection["shares"][bisect.bisect(edges, copied) - 1] >= second_peak > 0.05
        assert sum(selection["shares"]) == pytest.approx(1, abs=0.01)


def test_it_points_at_what_each_sentence_copies(server):
    check_points_at_what_is_copied(support_of(server))


def test_the_same_from_the_disk(probe_model):
    with Server(probe_model, "--kv-device", "1MiB", "--kv-host", 0, "--budget", 64) as server:
        check_points_at_what_is_copied(support_of(server))
        assert server.get("/v1/cluster")["ranks"][0]["tiers"]["disk"]["pages"] > 0


@pytest.mark.heavy
@needs_cuda
def test_the_same_on_cuda(probe_model):
    with Server(probe_model, "--device", "cuda", ranks=2, env=EMULATED) as server:
        check_points_at_what_is_copied(support_of(server))


def test_the_shares_are_the_references(random_model, monkeypatch):
    prompt = "".join(random.Random(0).choices("etaoinshr ", k=701))
    options = {"budget": 64, "recent": 32, "prompt_rows": 2}
    o, scores = reference.Options(**options), []
    monkeypatch.setattr(reference, "lift", lambda z, *_: scores.append(z) or z)
    reference.Decoder(str(random_model)).generate(prompt, 1, o)
    best = torch.cat(scores).topk(o.budget)
    votes = best.values.softmax(-1)[:, :8].flatten() ** 2
    positions = best.indices[:, :8].flatten() + o.sink
    votes[positions.bincount()[positions] > 2] = 0
    expected = torch.bincount(positions * 17 // 701, votes / votes.sum(), 17)

    with Server(random_model, ranks=3) as server:
        steps = server.complete(prompt, max_tokens=2, sfi=options | {"support_bins": 17})["sfi"]
    assert steps["support"]["edges"] == [-(-701 * i // 17) for i in range(18)]
    shares = steps["support"]["selections"][0]["shares"]
    assert shares == pytest.approx(expected.tolist(), abs=0.003)


@pytest.mark.parametrize("real_model", REAL_MODELS[:1], indirect=True)
def test_a_real_models_highest_peak_is_the_passage_that_it_quotes(real_model):
    """Attention sinks in the text would be higher."""
    text = Path("/usr/share/common-licenses/Apache-2.0").read_text()
    quotes = [
        "This License does not grant permission to use the trade",
        "If You\n      institute patent litigation against any",
        "You must cause any modified files to carry",
    ]
    with Server(real_model, "--budget", 512) as server:
        for quote in quotes:
            prompt = f"{text}\nIn the words of the license: {quote}"
            options = {"support_bins": 32, "prompt_rows": 1}  # one row, as while decoding
            reply = server.complete(prompt, max_tokens=2, sfi=options)
            support = reply["sfi"]["support"]
            shares = support["selections"][0]["shares"]
            peak = shares.index(max(shares))
            place = server.post("/tokenize", prompt=text[: text.index(quote)] + quote)["count"]
            assert support["edges"][peak] - 16 <= place < support["edges"][peak + 1] + 16


@pytest.mark.parametrize("max_gap", [64, 1])  # with 1, it cannot draft
def test_exact_mode_has_one_for_some_slow_steps(server, max_gap):
    steps = support_of(server, mode="exact", max_gap=max_gap)
    selected_at = [selection["at"] for selection in steps["support"]["selections"]]
    assert selected_at[0] == 0
    assert {*selected_at} <= {*steps["slow_at"]}
    assert max_gap > 1 or len(selected_at) == 4


def test_there_is_none_unless_asked_for_and_selected(server):
    assert "support" not in support_of(server, support_bins=0)
    assert support_of(server, mode="dense")["support"]["selections"] == []
    short = server.complete(["abc", "defg"], n=2, sfi=MAPPED)["sfi"]["support"]
    assert short == {"edges": [0, 1, 2, 3], "selections": [], "truncated": False}
    body = {"prompt": "x", "sfi": {"support_bins": 257}}
    error = server.client.post("/v1/completions", json=body).json()["error"]
    assert error["param"] == "sfi.support_bins"


def test_a_job_keeps_it_and_its_events_mark_the_slow_steps(server):
    job_id = submit(server, probe_body(CASE) | {"sfi": MAPPED | {"trace": False}})
    steps = ended(server, job_id)["result"]["sfi"] | {"slow_at": support_of(server)["slow_at"]}
    check_points_at_what_is_copied(steps)
    texts = [data for event, _, data in events(server, job_id) if event == "text"]
    starts = itertools.accumulate((len(text["text"]) for text in texts), initial=0)
    marked = [
        (start, text["slow_at"], len(text["text"]))
        for start, text in zip(starts, texts, strict=False)
        if "slow_at" in text
    ]
    assert marked == [(at, [at], 1) for at in steps["slow_at"]]  # a token is one character


def test_a_long_answers_histograms_stop_at_the_limit(probe_model):
    options = {"mode": "sfi", "support_bins": 256, "budget": 8, "recent": 8, "max_gap": 1}
    with Server(probe_model) as server:
        reply = server.complete("x" * 300, max_tokens=4100, ignore_eos=True, sfi=options)
    support = reply["sfi"]["support"]
    assert (len(support["selections"]), support["truncated"]) == (2**20 // 256, True)
