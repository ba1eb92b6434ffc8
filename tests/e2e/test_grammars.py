"""Output held to a schema, a regular expression, a list of choices or a grammar."""

import json
import math
import random
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import date, datetime, time
from typing import Annotated, Literal

import jsonschema
import pytest
from pydantic import BaseModel, Field

from support.counts import metrics
from support.cuda import needs_cuda
from support.jobs import ended, job_when, submit, text_of
from support.processes import EMULATED, IN_F32, Server, children, run, wait_until
from support.random_schemas import CLOSING, bias, random_regex, random_schema, token_id

STRING = {"type": "string"}
MODES = ["dense", "exact", "sfi"]
SMALL_SUPPORT = ["--budget", 16, "--recent", 16, "--min-gap", 4, "--max-gap", 8]
PROMPT = "All work and no play makes Jack a dull boy. " * 7
TEMPLATE = "{{ messages[-1].content }}{% if enable_thinking %}<think>{% endif %}{# </think> #}"
# Compiling it takes minutes.
SLOW = {"guided_regex": "".join(f"([a-z]{{1,90}}{i}|[^{i % 10}]{{9,99}})" for i in range(3000))}


@pytest.fixture(scope="module")
def server(grammar_model):
    flags = ["--served-model-name", "m", "--chat-template", TEMPLATE, "--max-grammar-seconds", 2]
    with Server(
        grammar_model, *SMALL_SUPPORT, *flags, "--threads", 1, ranks=2, env=IN_F32
    ) as running:
        yield running


def body_for(seed, **fields):
    body = {"prompt": PROMPT, "max_tokens": 1500, "temperature": 1, "seed": seed}
    return body | {"logit_bias": CLOSING} | fields


def texts(server, body):
    choices = server.post("/v1/completions", **body)["choices"]
    assert {choice["finish_reason"] for choice in choices} == {"stop"}, choices
    return [choice["text"] for choice in choices]


def as_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "value", "schema": schema}}


def valid_answer(server, schema, seed, mode):
    """Each token's id and log-probability."""
    body = body_for(seed, response_format=as_format(schema), echo=True, logprobs=0)
    body["max_tokens"] = 7800
    reply = server.post("/v1/completions", **body, sfi={"mode": mode, "trace": True})
    (choice,) = reply["choices"]
    value = json.loads(choice["text"].removeprefix(PROMPT))
    jsonschema.validate(value, schema, format_checker=jsonschema.FormatChecker())
    logprobs = choice["logprobs"]["token_logprobs"][len(PROMPT) :]
    return list(zip(reply["sfi"]["token_ids"], logprobs, strict=True))


def random_bits(key, index):
    """As common/random.h."""
    x = (key + (index + 1) * 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def lead_at_first_difference(first, second, seed):
    """How far apart the two tokens were in the sampler's race, where the answers part."""
    for position, pair in enumerate(zip(first, second, strict=False), len(PROMPT) - 1):
        if pair[0][0] != pair[1][0]:
            units = (random_bits(random_bits(seed, position), token) / 2**64 for token, _ in pair)
            scores = [
                logprob + CLOSING.get(str(token), 0) - math.log(-math.log(unit))
                for (token, logprob), unit in zip(pair, units, strict=True)
            ]
            return abs(scores[0] - scores[1])
    return 0


@pytest.mark.parametrize("count", [12, pytest.param(200, marks=pytest.mark.long)])
def test_random_weights_fit_random_schemas_in_every_mode(server, count):
    """Exact mode may part from dense only at a tie, which rounding of about 0.001 can turn."""
    leads = []
    for seed in range(count):
        dense, exact, _ = (valid_answer(server, random_schema(seed), seed, mode) for mode in MODES)
        leads.append(lead_at_first_difference(dense, exact, seed))
    print(f"{count - leads.count(0)} of {count} answers part, at leads of at most {max(leads)}")
    assert max(leads) < 0.005


@pytest.mark.parametrize(
    "schema",
    [
        STRING | {"format": "uuid", "pattern": "^[0-9]{3}$"},
        STRING | {"format": "uri", "minLength": 1, "maxLength": 2083},
        STRING | {"format": "path"},
        STRING | {"oneOf": [{"const": "a", "title": "A"}, {"const": "b"}]},
        {"type": "string", "$ref": "#/$defs/x", "$defs": {"x": STRING}},
        {"type": "array", "items": [{"const": 1}, STRING], "minItems": 2},
        {"anyOf": [{"not": {}}, STRING]},
        {"type": "integer", "minimum": 0, "maximum": 2**64 - 1},
        {"type": "object", "patternProperties": {"^[^é]{1,4}$": STRING}, "minProperties": 1},
    ],
)
def test_the_forms_that_schema_libraries_write(server, schema):
    for text in texts(server, body_for(0, guided_json=schema, n=8)):
        jsonschema.Draft7Validator(schema).validate(json.loads(text))


def test_a_string_may_go_on_past_an_open_end_and_hold_escapes(server):
    body = body_for(0, n=8, guided_json=STRING | {"pattern": "^https?://"})
    assert any(len(json.loads(text)) > 8 for text in texts(server, body))
    body = body_for(0, guided_json=STRING | {"minLength": 1}, logit_bias=bias(100, "\\n"))
    text = server.post("/v1/completions", **body | {"max_tokens": 9})["choices"][0]["text"]
    assert text.endswith(r"\n\n\n")


def endless_body(grammar):
    return body_for(0, guided_grammar=grammar, logit_bias=bias(100, "a"), max_tokens=2000)


def test_an_endless_grammar_runs_to_the_limit(server):
    reply = server.post("/v1/completions", **endless_body('root ::= "a" root'))
    assert reply["choices"][0]["finish_reason"] == "length"
    assert reply["usage"]["completion_tokens"] == 2000


@pytest.mark.long
@pytest.mark.parametrize(
    ("grammar", "group_size"),
    [
        ('root ::= x "!"{9999}\nx ::= x x x | x x | [a-z]', 1),
        ('root ::= [xy] (((("a"{0,200}){0,200}){0,200}){0,200}){0,200} [b]{9999}', 2),
    ],
)
def test_a_very_ambiguous_grammar_is_cut(grammar_model, grammar, group_size):
    """In a group, one member's matcher runs out of time before the other's."""
    flags = ["--tensor-parallel", group_size, "--max-grammar-seconds", 100]
    with Server(grammar_model, *flags, ranks=2) as server:
        reply = server.post("/v1/completions", **endless_body(grammar))
        assert reply["choices"][0]["finish_reason"] == "length"
        assert reply["usage"]["completion_tokens"] < 2000
        assert server.complete("x", max_tokens=2)["usage"]["completion_tokens"] > 0


@needs_cuda
@pytest.mark.heavy
def test_the_emulated_gpu_obeys_a_schema(grammar_model):
    schema = {"properties": {"key": STRING | {"pattern": "^[a-f]{6}$"}}, "required": ["key"]}
    with Server(grammar_model, *SMALL_SUPPORT, "--device", "cuda", env=EMULATED) as server:
        for mode in MODES:
            body = body_for(0, prompt=PROMPT[:60], guided_json=schema, sfi={"mode": mode})
            (text,) = texts(server, body)
            jsonschema.validate(json.loads(text), schema)


@pytest.mark.parametrize(
    ("name", "rule", "pattern"),
    [
        ("regex", r"[àb]{3}-\d+ße\n", r"[àb]{3}-\d+ße\n"),
        ("choice", ["yes", "no", 'it "depends"'], 'yes|no|it "depends"'),
        ("grammar", 'root ::= "(" [0-9] ("+" [0-9])* ")"', r"\(\d(\+\d)*\)"),
        ("grammar", 'start: "x=" N\nN: /[1-9]{2}/', "x=[1-9]{2}"),
        ("json", '{"enum": [7, "a"]}', '7|"a"'),
    ],
)
def test_vllms_fields(server, name, rule, pattern):
    body = body_for(1, n=16, temperature=10, sfi={"mode": "dense"})
    old = texts(server, body | {f"guided_{name}": rule})
    assert old == texts(server, body | {"structured_outputs": {name: rule}})
    assert len(set(old)) > 1
    assert all(re.fullmatch(pattern, text) for text in old)


@pytest.mark.parametrize("count", [12, pytest.param(300, marks=pytest.mark.long)])
def test_output_matches_random_regular_expressions(server, count):
    rules = ["(ab*)?c", "x(a+b)?", "(ab*|c){2,}", "a{1,200}|b{1,200}"]
    rules += [random_regex(random.Random(seed)) for seed in range(count)]
    for index, rule in enumerate(rules):
        is_json = index % 2 == 1
        held = {"guided_json": STRING | {"pattern": rule}} if is_json else {"guided_regex": rule}
        body = {"prompt": "x", "n": 24, "temperature": 50, "max_tokens": 20, "seed": 0} | held
        for choice in server.post("/v1/completions", **body, sfi={"mode": "dense"})["choices"]:
            text, is_whole = choice["text"], choice["finish_reason"] == "stop"
            assert not is_whole or re.fullmatch(rule, json.loads(text) if is_json else text), rule


@pytest.mark.parametrize("name", ["date", "time", "date-time"])
def test_dates_and_times_exist(server, name):
    parse = {"date": date, "time": time, "date-time": datetime}[name].fromisoformat
    body = {"prompt": "x", "n": 200, "temperature": 50, "max_tokens": 200, "seed": 0}
    for text in texts(server, body | {"guided_json": STRING | {"format": name}}):
        parse(json.loads(text))


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = Field(ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"


class Home(BaseModel):
    street: str = Field(max_length=5)
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    floor: int | None


@pytest.mark.parametrize("thinks", [False, True])
def test_the_clients_parse_their_own_types_after_free_reasoning(server, thinks):
    extra = {"seed": 2, "logit_bias": CLOSING, "temperature": 1, "sfi": {"mode": "dense"}}
    extra |= {"chat_template_kwargs": {"enable_thinking": thinks}}
    common = {"model": "m", "extra_body": extra}
    messages = [{"role": "user", "content": "Go"}]
    client = server.openai()
    chat = client.chat.completions.parse(messages=messages, response_format=Home, **common)
    message = chat.choices[0].message
    assert list(json.loads(message.content)) == ["street", "pet", "floor"]
    assert not thinks or message.reasoning
    response = client.responses.parse(input=messages, text_format=Home, **common)
    assert response.output_parsed == message.parsed is not None
    config = {"format": {"type": "json_schema", "schema": Home.model_json_schema()}}
    reply = server.post("/v1/messages", messages=messages, output_config=config, **extra)
    Home.model_validate_json(reply["content"][-1]["text"])


def test_json_object_gives_an_object_even_if_the_end_is_ignored(server):
    body = body_for(0, response_format={"type": "json_object"}, n=4, ignore_eos=True)
    assert all(isinstance(json.loads(text), dict) for text in texts(server, body))


def test_output_is_well_formed_utf8(server):
    leads = {str(byte): 4 for byte in (0xC0, 0xE0, 0xED, 0xF0, 0xF4, 0xF5)}
    schema = {"type": "string", "minLength": 30, "maxLength": 30}
    for text in texts(server, body_for(0, guided_json=schema, logit_bias=leads, n=8)):
        assert len(json.loads(text)) == 30
        assert max(text) > "\u07ff"
        assert "\ufffd" not in text


def test_forced_text_is_drafted(server):
    body = body_for(0, guided_regex="[ab]" + "q7Zk2Lw9Xp" * 4 + "[ab]", sfi={"max_gap": 64})
    steps = server.post("/v1/completions", **body)["sfi"]
    assert steps["slow_steps"] <= 5
    assert steps["accepted"] >= 38


def test_a_grammar_that_cannot_go_on_ends_as_cut_short(server):
    body = body_for(0, guided_grammar=f'root ::= "ab" Token({token_id("<|turn|>")})')
    (choice,) = server.post("/v1/completions", **body)["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("ab", "length")


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"properties": {"a": {"not": STRING}}}, "'not' at #/properties/a"),
        ({"type": "array", "uniqueItems": True}, "'uniqueItems'"),
        ({"type": "number", "multipleOf": 0.5}, "multipleOf"),
        ({"minimum": 3}, "'minimum' at # would not be enforced without a 'type'"),
        ({"anyOf": [STRING], "maxLength": 3}, "'maxLength'"),
        ({"anyOf": [STRING, {}], "type": "string"}, "'type'"),
        ({"allOf": [STRING, STRING]}, "allOf"),
        ({"oneOf": [STRING, STRING]}, "oneOf"),
        ({"type": "number", "minimum": 1e-9, "maximum": 1e-7}, "'maximum'"),
        ({"type": "string", "$ref": "#/x", "x": {"type": "null"}}, "'type'"),
        (STRING | {"pattern": "a", "maxLength": 3}, "maxLength"),
        (STRING | {"pattern": "(?=a)b"}, "Lookahead"),
        ({"$ref": "https://example.com/a.json"}, "'$ref'"),
        ({"$ref": "#"}, "'$ref'"),
        ({"type": "object", "minProperties": 2}, "'minProperties'"),
        ({"type": "text"}, "text"),
    ],
)
def test_a_keyword_that_would_not_be_enforced_is_refused_by_name(server, schema, words):
    body = {"prompt": "x", "stream": True, "response_format": as_format(schema)}
    response = server.client.post("/v1/completions", json=body)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, "response_format.json_schema.schema")
    assert words in error["message"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"guided_regex": "(a"}, "guided_regex"),
        ({"guided_regex": "a" * (2**20 + 1)}, "guided_regex"),
        ({"guided_regex": "(" * 400_000 + ")" * 400_000}, "guided_regex"),
        ({"guided_grammar": "root ::= missing"}, "guided_grammar"),
        ({"guided_choice": []}, "guided_choice"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs.structural_tag"),
        ({"response_format": {"type": "json_schema"}}, "response_format.schema"),
        ({"ebnf": 'root ::= "a"'}, "ebnf"),
    ],
)
def test_a_bad_rule_is_refused(server, fields, param):
    response = server.client.post("/v1/completions", json={"prompt": "x"} | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
    assert "missing" not in server.log()


def test_others_are_answered_while_a_slow_grammar_runs_into_its_limit(server):
    known = body_for(0, guided_choice=["a", "b"])
    texts(server, known)
    has_ended = threading.Event()

    def ask_slowly(_):
        response = server.client.post("/v1/completions", json={"prompt": "x"} | SLOW)
        has_ended.set()
        return response.json()["error"]["message"]

    with ThreadPoolExecutor(8) as pool:
        messages = pool.map(ask_slowly, range(8))
        wait_until(lambda: children(server.rank_pids()[0]))
        texts(server, known)
        assert not has_ended.is_set()
        assert all("--max-grammar-seconds" in message for message in messages)


@pytest.mark.heavy
def test_an_evicted_sequence_resumes_its_grammar(grammar_model):
    body = body_for(0, prompt="x", guided_regex="([a-z]{9}-){130}", n=4)
    sizes = ["--kv-device", "7M", "--kv-host", 0, "--kv-disk", 0, "--threads", 1]
    with Server(grammar_model, *SMALL_SUPPORT, *sizes) as server:
        assert all(re.fullmatch(body["guided_regex"], text) for text in texts(server, body))
        assert metrics(server)["sfi_evictions_total",] > 0


def test_a_job_keeps_its_grammar_across_a_crash(grammar_model, tmp_path):
    body = body_for(0, guided_regex="([a-z]{9}-){400}", max_tokens=5000)
    flags = ["--state-dir", tmp_path, "--max-context", 8000, "--threads", 1]
    with Server(grammar_model, *flags) as server:
        job = submit(server, body)
        job_when(server, job, lambda found: found["progress"]["generated_tokens"] > 0)
        server.kill()
    with Server(grammar_model, *flags) as server:
        assert "run again" in server.log()
        assert re.fullmatch(body["guided_regex"], text_of(ended(server, job)))


def test_a_batch_line_may_have_a_grammar(grammar_model, tmp_path):
    body = body_for(0, guided_choice=["only"])
    line = {"custom_id": "a", "url": "/v1/completions", "body": body}
    (tmp_path / "in").write_text(json.dumps(line))
    run("batch", "--model", grammar_model, "-i", tmp_path / "in", "-o", tmp_path / "out")
    reply = json.loads((tmp_path / "out").read_text())["response"]["body"]
    assert reply["choices"][0]["text"] == "only"
