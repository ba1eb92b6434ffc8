"""Exact mode, as a client sees it."""

import json

import pytest

from support.jobs import ended, probe_body, submit, text_of
from support.probe import make_case, write_model
from support.processes import Server, run
from support.schemas import check_own

CASE = make_case(32_768, seed=0)
# Nothing is selected, so every draft that needs the context is wrong.
BLIND = {"mode": "exact", "budget": 0}
# Whatever the machine and its load, the scheduler then finds that drafts pay.
CHEAP_ROWS = ["--fixed-speeds", "10,100"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("probe")
    write_model(folder)
    flags = ["--served-model-name", "probe", "--kv-device", "4M", *CHEAP_ROWS]
    with Server(folder, *flags, ranks=2) as running:
        yield running


def test_a_models_name_picks_it_and_it_drafts_at_long_context(server):
    reply = server.post("/v1/completions", model="probe:exact", **probe_body(CASE))
    steps = check_own("Reply", reply)["sfi"]
    assert (reply["choices"][0]["text"], steps["mode"]) == (CASE["answer"], "exact")
    assert steps["drafted"] >= steps["accepted"] > 10
    assert steps["accepted"] + steps["slow_steps"] == reply["usage"]["completion_tokens"]
    assert steps["approximated_tokens"] == 0


def test_it_is_right_where_sfi_is_wrong_as_a_job_too(server):
    wrong = server.post(
        "/v1/completions", **probe_body(CASE), sfi=BLIND | {"mode": "sfi", "recall": 0}
    )
    assert wrong["choices"][0]["text"] != CASE["answer"]
    job = ended(server, submit(server, probe_body(CASE) | {"sfi": BLIND}))
    assert text_of(job) == CASE["answer"]
    assert job["result"]["sfi"]["drafted"] > job["result"]["sfi"]["accepted"]


@pytest.mark.parametrize("options", [{"mode": "exact"}, BLIND])
def test_a_stream_with_a_stop_penalties_and_logprobs_is_denses(server, options):
    fields = probe_body(CASE) | {"stop": CASE["answer"][40:43], "logprobs": 1, "model": "probe"}
    fields |= {"frequency_penalty": 0.1, "temperature": 0.7, "seed": 3}
    create = server.openai().completions.create
    dense = create(**fields, extra_body={"sfi": {"mode": "dense"}}).choices[0]
    chunks = [c.choices[0] for c in create(**fields, stream=True, extra_body={"sfi": options})]
    assert "".join(chunk.text for chunk in chunks) == dense.text == CASE["answer"][:40]
    logprobs = [p for chunk in chunks if chunk.logprobs for p in chunk.logprobs.token_logprobs]
    assert logprobs == pytest.approx(dense.logprobs.token_logprobs, abs=0.01)


def test_a_quotation_is_copied_with_no_selection(random_model):
    """A bias leaves the model one token, which the prompt repeats."""
    fields = {"max_tokens": 200, "logit_bias": {"97": 100}, "temperature": 0}
    with Server(random_model, "--fixed-speeds", "1,100", "--budget", 9999, ranks=2) as server:
        steps = check_own("Reply", server.complete("b" * 300 + "a" * 99, **fields))["sfi"]
    assert steps["copied_tokens"] == steps["accepted"] == steps["drafted"] > 180
    assert steps["gather_bytes"] == 0


def test_with_fixed_speeds_a_run_repeats_exactly(server):
    def steps(salt):
        reply = server.post("/v1/completions", **probe_body(CASE), logprobs=1, cache_salt=salt)
        counts = [
            reply["sfi"][name] for name in ("drafted", "accepted", "slow_steps", "ring_bytes")
        ]
        return reply["choices"], counts

    assert steps("one") == steps("another")


@pytest.mark.heavy
def test_the_benchmark_fixes_the_acceptance(probe_model):
    def gap(acceptance):
        flags = ["--prefill", 0, "--context", 262_144, "--repeats", 1, "--mode", "exact", "--json"]
        flags += CHEAP_ROWS
        result = run("bench", "--model", probe_model, *flags, "--acceptance", acceptance)
        return json.loads(result.stdout)["rows"][0]["gap"]

    assert (gap(0), gap(1) > 3) == (1, True)
