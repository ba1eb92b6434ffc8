"""Prompts that start alike are prefilled once."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from support.counts import cached, metrics
from support.jobs import ended, probe_body, submit
from support.probe import make_case
from support.processes import Server, wait_until

PAGE = 256


@pytest.fixture(scope="module")
def server(probe_model):
    with Server(probe_model, ranks=2) as running:
        yield running


def erase(server, **salt):
    wait_until(lambda: server.get("/v1/cluster")["sequences"]["running"] == 0)
    return server.client.delete("/v1/cache", params=salt).json()["erased_pages"]


@pytest.mark.heavy
def test_eight_questions_on_one_document_cost_one_prefill_and_one_copy(server):
    erase(server)
    case = make_case(65536, seed=0)
    document, first = case["prompt"][:-2], case["prompt"][-2:] + case["answer"]

    def ask(number):
        reply = server.complete(
            document + first[: 2 + number], max_tokens=100, sfi={"mode": "sfi", "min_gap": 4}
        )
        assert reply["choices"][0]["text"] == case["answer"][number:]

    before = metrics(server)["sfi_prefilled_tokens_total",]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(ask, range(8)))
    assert (
        65536 <= metrics(server)["sfi_prefilled_tokens_total",] - before <= 65536 + 8 * (PAGE + 8)
    )
    assert 255 <= erase(server) <= 256 + 8  # a question may end a page of its own


def test_each_turn_of_a_chat_prefills_only_from_the_last_answers_page(server):
    messages, last_length = [{"role": "user", "content": make_case(9000, seed=1)["prompt"]}], 0
    for turn in range(50):
        reply = server.post("/v1/chat/completions", messages=messages, max_tokens=30, temperature=0)
        assert cached(reply) == last_length // PAGE * PAGE
        last_length = reply["usage"]["total_tokens"] - 1  # the last token has no KV
        messages += [reply["choices"][0]["message"], {"role": "user", "content": f"more {turn}"}]
    messages[0]["content"] = messages[0]["content"][:5000]  # an earlier turn is rewritten
    reply = server.post("/v1/chat/completions", messages=messages, max_tokens=1)
    assert cached(reply) == 5000 // PAGE * PAGE


def test_salts_keep_tenants_apart_and_erase_separately(server):
    body = probe_body(make_case(3000, seed=2))

    def cached_for(salt):
        return cached(server.post("/v1/completions", **body, cache_salt=salt))

    assert [cached_for(salt) for salt in ("a é", "b", None, "a é")] == [0, 0, 0, 2816]
    assert cached(ended(server, submit(server, body | {"cache_salt": "c"}))["result"]) == 0
    assert erase(server, cache_salt="a é") == 11
    assert [cached_for(salt) for salt in ("a é", "b", "c", None)] == [0, 2816, 2816, 2816]
    erased = server.client.request("DELETE", "/v1/cache", json={"cache_salt": "b"})
    assert erased.json()["erased_pages"] == 11
    assert server.client.delete("/v1/cache?salt=b").status_code == 400


@pytest.mark.heavy
def test_a_retry_continues_from_where_a_client_left(server):
    case = make_case(60_000, seed=3)
    before = metrics(server)["sfi_prefilled_tokens_total",]
    with server.client.stream("POST", "/v1/completions", json=probe_body(case) | {"stream": True}):
        wait_until(lambda: metrics(server)["sfi_prefilled_tokens_total",] > before + 5000)
    reply = server.post("/v1/completions", **probe_body(case))
    assert (cached(reply) > 4000, reply["choices"][0]["text"]) == (True, case["answer"])


def test_a_warm_cache_still_scores_the_whole_prompt(server):
    prompt = make_case(1000, seed=4)["prompt"]
    server.complete(prompt)
    reply = server.complete(prompt, echo=True, logprobs=0, max_tokens=0)
    scores = reply["choices"][0]["logprobs"]
    assert (cached(reply), "".join(scores["tokens"])) == (0, prompt)
    assert all(score < 0 for score in scores["token_logprobs"][1:])
