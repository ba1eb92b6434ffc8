"""The routes, through the `openai` client and plain HTTP."""

import json
import math
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from support.probe import make_case
from support.processes import Server
from support.schemas import check_openai, checked_replies

CASE = make_case(3000, seed=0)
PROMPT, ANSWER = CASE["prompt"], CASE["answer"]


@pytest.fixture(scope="module")
def server(probe_model):
    flags = ["--served-model-name", "probe", "--max-context", 20000, "--budget", 128]
    with Server(probe_model, *flags, "--latency-target", 10**6, ranks=2) as running:
        yield running


@pytest.fixture(scope="module")
def create(server):
    client = server.openai()
    defaults = {"model": "probe", "prompt": PROMPT, "max_tokens": 100, "temperature": 0}
    return lambda **fields: client.completions.create(**(defaults | fields))


def test_models_and_health(server):
    (model,) = server.openai().models.list()
    assert server.openai().models.retrieve("probe") == model
    assert (model.id, model.max_model_len) == ("probe", 20000)
    assert server.client.get("/health").status_code == 200
    assert server.client.head("/health").status_code == 200


def test_the_default_mode_is_exact(create):
    reply = create()
    assert (reply.choices[0].text, reply.sfi["mode"]) == (ANSWER, "exact")
    assert reply.sfi["approximated_tokens"] == 0


def test_a_completion_with_its_steps(create):
    reply = create(model="probe:sfi", extra_body={"sfi": {"trace": True}, "cache_salt": "new"})
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (ANSWER, "stop")
    assert reply.choices[0].logprobs is None
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (3000, len(ANSWER) + 1)
    assert reply.usage.prompt_tokens_details.cached_tokens == 0
    assert reply.sfi["slow_at"] == [0, ANSWER.index(".") + 2, ANSWER.index("!") + 2]
    assert reply.sfi["slow_steps"] + reply.sfi["fast_steps"] == reply.usage.completion_tokens
    assert reply.sfi["token_ids"] == [*ANSWER.encode(), 256]


@pytest.mark.parametrize(
    "how", [{"model": "probe:dense"}, {"extra_body": {"sfi": {"mode": "dense"}}}]
)
def test_dense_mode(create, how):
    reply = create(**how)
    assert reply.choices[0].text == ANSWER
    assert reply.sfi["mode"] == "dense"
    assert reply.sfi["fast_steps"] == reply.sfi["approximated_tokens"] == 0
    assert reply.sfi["gather_bytes"] == 0 < reply.sfi["ring_bytes"]


@pytest.mark.parametrize("include_usage", [False, True])
def test_a_stream_joins_to_the_same_text_and_logprobs(create, include_usage):
    fields = {"logprobs": 2, "model": "probe:dense"}  # exact mode's rounding follows the timing
    whole = create(**fields).choices[0].logprobs
    chunks = list(create(**fields, stream=True, stream_options={"include_usage": include_usage}))
    if include_usage:
        last = chunks.pop()
        assert (last.choices, last.usage.completion_tokens) == ([], len(ANSWER) + 1)
    choices = [chunk.choices[0] for chunk in chunks]
    assert "".join(choice.text for choice in choices) == ANSWER == "".join(whole.tokens)
    assert [choice.finish_reason for choice in choices] == [None] * (len(choices) - 1) + ["stop"]
    assert [p for c in choices for p in c.logprobs.token_logprobs] == whole.token_logprobs
    assert whole.text_offset == list(range(len(ANSWER)))
    for token, logprob, top in zip(
        whole.tokens, whole.token_logprobs, whole.top_logprobs, strict=True
    ):
        assert len(top) == 2
        assert top[token] == logprob == max(top.values())
        assert sum(map(math.exp, top.values())) <= 1 + 1e-6


def test_stops_and_lengths(create):
    assert create(stop=ANSWER[5:9]).choices[0].text == ANSWER[:5]
    streamed = create(stop=["~", ANSWER[-2:] + "never"], stream=True)
    assert "".join(chunk.choices[0].text for chunk in streamed) == ANSWER
    for count in (0, 1, 7):
        choice = create(max_tokens=count).choices[0]
        assert (choice.text, choice.finish_reason) == (ANSWER[:count], "length")
    assert create(max_tokens=10**12).choices[0].text == ANSWER
    assert create(extra_body={"ignore_eos": True}).usage.completion_tokens == 100


def test_prompts_of_token_ids(create):
    ids = list(PROMPT.encode())
    for prompt in (ids, [ids], [PROMPT]):
        assert create(prompt=prompt).choices[0].text == ANSWER


def test_an_echo_has_an_entry_for_each_token_even_if_the_last_ends_the_text(create):
    for token in ("65", "256"):
        reply = create(
            prompt=[1, 2, 3], echo=True, logprobs=1, max_tokens=1, logit_bias={token: 100}
        )
        assert len(reply.choices[0].logprobs.token_logprobs) == reply.usage.total_tokens == 4


def test_several_prompts_and_choices(server, create):
    other = make_case(500, seed=1)
    fields = {"prompt": [PROMPT, other["prompt"]], "n": 2}
    answers = [ANSWER, ANSWER, other["answer"], other["answer"]]
    reply = create(**fields)
    assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(answers))
    assert reply.usage.prompt_tokens == 3500
    assert reply.usage.completion_tokens == 4 * (len(ANSWER) + 1)
    texts = [""] * 4
    for chunk in create(**fields, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == answers

    hot = {"prompt": "x", "temperature": 100, "seed": 3}
    first, second = (choice.text for choice in create(**hot, n=2).choices)
    assert create(**hot).choices[0].text == first != second


@pytest.mark.parametrize("stream", [False, True])
def test_replies_follow_the_schemas(server, stream):
    body = {"prompt": PROMPT, "logprobs": 2, "n": 2, "stream": stream, "sfi": {"trace": True}}
    assert checked_replies(server, "/v1/completions", body)
    check_openai("ListModelsResponse", server.get("/v1/models"))
    check_openai("ErrorResponse", server.client.post("/v1/completions", json={}).json())


def test_a_seed_repeats_a_sample_and_broken_characters_stay_valid(create):
    def sample(seed, **fields):
        body = {"ignore_eos": True, "sfi": {"trace": True}}
        return create(prompt="x", temperature=100, seed=seed, extra_body=body, **fields)

    reply = sample(1, logprobs=0)
    raw = bytes(token for token in reply.sfi["token_ids"] if token < 256)
    assert reply.choices[0].text == raw.decode(errors="replace")
    assert "\ufffd" in reply.choices[0].text
    assert f"bytes:\\x{max(raw):02x}" in reply.choices[0].logprobs.tokens
    assert "".join(c.choices[0].text for c in sample(1, stream=True)) == reply.choices[0].text
    assert sample(2).choices[0].text != reply.choices[0].text
    assert sample(None).choices[0].text != sample(None).choices[0].text


def test_many_clients_at_once(server):
    cases = [make_case(300 + 700 * seed, seed) for seed in range(12)]
    with ThreadPoolExecutor(12) as pool:
        replies = pool.map(lambda case: server.complete(case["prompt"], max_tokens=99), cases)
    assert [reply["choices"][0]["text"] for reply in replies] == [c["answer"] for c in cases]


def test_nulls_neutral_values_and_harmless_extras_are_accepted(server):
    nulls = dict.fromkeys(["model", "max_tokens", "stop", "seed", "logprobs", "sfi", "n", "stream"])
    neutral = {"echo": False, "presence_penalty": 0.0, "logit_bias": {}, "top_k": -1, "user": "u"}
    assert server.complete(PROMPT, **nulls, **neutral)["choices"][0]["text"] == ANSWER[:16]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": None}, "prompt"),
        ({"prompt": ""}, "prompt"),
        ({"prompt": 5}, "prompt"),
        ({"prompt": [1, 257]}, "prompt[1]"),
        ({"prompt": ["a", [1]]}, "prompt[1]"),
        ({"prompt": ["a"] * 129, "n": 2}, "prompt"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"max_tokens": "9"}, "max_tokens"),
        ({"temperature": -0.1}, "temperature"),
        ({"top_p": 1.5}, "top_p"),
        ({"logprobs": 21}, "logprobs"),
        ({"stream": "yes"}, "stream"),
        ({"stop": [1]}, "stop[0]"),
        ({"stop": ["x"] * 65}, "stop"),
        ({"n": 257}, "n"),
        ({"best_of": 2}, "best_of"),
        ({"suffix": "x"}, "suffix"),
        ({"frequency_penalty": 2.5}, "frequency_penalty"),
        ({"logit_bias": {"257": 1}}, "logit_bias.257"),
        ({"logit_bias": {"a": 1}}, "logit_bias.a"),
        ({"logit_bias": {"1": 101}}, "logit_bias.1"),
        ({"sfi": []}, "sfi"),
        ({"sfi": {"budjet": 5}}, "sfi.budjet"),
        ({"sfi": {"mode": "quick"}}, "sfi.mode"),
        ({"sfi": {"max_gap": 0}}, "sfi.max_gap"),
        ({"sfi": {"recent": 1, "prompt_rows": 2}}, "sfi.recent"),
        ({"model": "probe:quick"}, "model"),
        ({"model": "probe:dense", "sfi": {"mode": "sfi"}}, "sfi.mode"),
    ],
)
def test_a_bad_field_is_named(server, fields, param):
    response = server.client.post("/v1/completions", json={"prompt": "x", "stream": True} | fields)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, param)
    assert param.split(".")[-1] in error["message"]


def test_a_prompt_past_the_context_gets_both_counts(create):
    with pytest.raises(openai.BadRequestError, match=r"20001 tokens.*20000") as caught:
        create(prompt="x" * 20001, stream=True)
    assert caught.value.code == "context_length_exceeded"
    with pytest.raises(openai.BadRequestError, match="over 1068576 tokens"):
        create(prompt="x " * 2_000_000)


def test_unknown_models_routes_and_methods(server, create):
    with pytest.raises(openai.NotFoundError, match="probe"):
        create(model="gpt-4")
    assert "/v1/completions" in server.client.get("/v1/nothing").json()["error"]["message"]
    wrong_method = server.client.get("/v1/completions")
    assert (wrong_method.status_code, wrong_method.headers["allow"]) == (405, "POST")


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
        (b'{"prompt": "\\ud800"}', "not valid JSON"),
        (b'{"prompt": "x", "seed": 1e999}', "not valid JSON"),
        (b"[]", "must be an object"),
        (b"[" * 100_000, "limit of 64 levels"),
    ],
    ids=lambda value: str(value[:16]),
)
def test_a_bad_body(server, body, words):
    response = server.client.post("/v1/completions", content=body)
    assert response.status_code == 400
    assert words in json.loads(response.text)["error"]["message"]


def test_a_files_bytes_become_a_document(server):
    def extract(content, **more):
        return server.client.post("/extract", params={"name": "é 1.txt"} | more, content=content)

    prompt = "é 1.txt:\n5 €\n<|endoftext|>\n\n"
    assert extract("5 €\r\n<|endoftext|>".encode("cp1252"), encoding="Windows-1252").json() == {
        "prompt": prompt,
        "count": len(prompt.encode()),
        "format": "text",
        "encoding": "Windows-1252",
        "warnings": [],
    }
    for content, hint in [
        (b"%PDF-1.7", "damaged"),
        (b"\x7fELF\0\0\0\0\1\0", "binary"),
        (b"5 \x80", "'encoding'"),
    ]:
        refusal = extract(content)
        assert refusal.status_code == 400
        assert hint in refusal.json()["error"]["message"]
