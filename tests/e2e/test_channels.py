"""gpt-oss's channels, for reasoning and tool calls, in every protocol."""

import json
import os
import re
from pathlib import Path

import jsonschema
import pytest
from tokenizers import Tokenizer

from support.models import write_random_model
from support.processes import Server
from support.random_schemas import CLOSING, grammar_tokenizer, random_schema, token_id
from support.scripted import END, write_scripted_model
from test_tool_calls import ASK, calls_of, tool

TAGS = ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>"]
# No token may come twice in a script, so the second header is spelled out.
THOUGHT = ["<|channel|>", "analysis", "<|message|>", "Hm <|end|>?", "<|end|>", "<|start|>"]
CALL = ["assistant<|channel|>commentary to=functions.ls ", "<|constrain|>", 'json<|message|>{"a"']
SCRIPTS = {
    "call": [*THOUGHT, *CALL, ": 1}", "<|call|>", "never"],
    "answer": [*THOUGHT, "assistant<|channel|>final<|message|>", "Yes."],
    "remark": ["<|channel|>commentary<|message|>", '{"a": 1}'],
    "call in analysis": ["<|channel|>analysis to=functions.ls<|message|>", '{"a": 1}'],
}
TEMPLATE = """{{ reasoning_effort }}{{ tools and tools[0].function.description + '.' }}
{{- messages[1:] | tojson }}<|Go|>{# <|channel|> tool_calls #}"""
CHAT = ASK | {"temperature": 0}


def serve(folder, script, template=TEMPLATE):
    write_scripted_model(folder, {"Go": SCRIPTS[script]})
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens([tag for tag in TAGS if tokenizer.token_to_id(tag)])
    tokenizer.save(str(folder / "tokenizer.json"))
    return Server(folder, "--chat-template", template)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("channels"), "call") as running:
        yield running


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    path = Path(os.environ.get("SFI_TEST_TEMPLATES", folder)) / "gpt-oss.jinja"
    if not path.exists():
        pytest.skip("SFI_TEST_TEMPLATES has no gpt-oss.jinja")
    with serve(folder, "call", path.read_text()) as running:
        yield running


def prompt_of(server, **fields):
    ids = server.post("/tokenize", **fields)["tokens"]
    return server.post("/detokenize", tokens=ids)["prompt"]


def history():
    calls = [{"id": n, "function": {"name": n, "arguments": "{}"}} for n in ("ls", "pwd")]
    turn = {"role": "assistant", "content": "Now.", "reasoning": "Hm.", "tool_calls": calls}
    results = [{"role": "tool", "tool_call_id": n, "content": n.upper()} for n in ("pwd", "ls")]
    return [*ASK["messages"], turn, *results]


def test_an_answer_after_reasoning(tmp_path):
    with serve(tmp_path, "answer") as server:
        reply = server.post("/v1/chat/completions", **CHAT, logprobs=True)
        choice = reply["choices"][0]
        assert (choice["message"]["reasoning"], choice["message"]["content"]) == (
            "Hm <|end|>?",
            "Yes.",
        )
        assert [each["token"] for each in choice["logprobs"]["content"]] == ["Yes."]
        usage = server.post("/v1/responses", input="Go", temperature=0)["usage"]
        assert usage["output_tokens_details"]["reasoning_tokens"] == 7
        text = server.post("/v1/completions", prompt="<|Go|>", temperature=0)["choices"][0]["text"]
        assert text.startswith("analysisHm")


def test_a_call_in_each_protocol(server):
    assert calls_of(server, CHAT | {"tools": [tool("ls", {})]}) == [("ls", {"a": 1})]
    fields = {"tools": [{"name": "ls", "input_schema": {}}], "thinking": {"type": "adaptive"}}
    thought, call = server.post("/v1/messages", **CHAT, **fields)["content"]
    assert (thought["thinking"], call["input"]) == ("Hm <|end|>?", {"a": 1})
    tools = [{"type": "function", "name": "ls", "parameters": {}}]
    items = server.post("/v1/responses", input="Go", tools=tools, temperature=0)["output"]
    assert [item["type"] for item in items] == ["reasoning", "function_call"]
    assert json.loads(items[1]["arguments"]) == {"a": 1}


def test_each_earlier_call_gets_a_turn_of_its_own(server):
    prompt = prompt_of(server, messages=history(), reasoning_effort="minimal")
    turns = json.loads(prompt.removeprefix("lowNone").removesuffix("<|Go|>"))
    assert [turn["content"] for turn in turns] == ["", "LS", "", "PWD"]
    assert [len(turn["tool_calls"]) for turn in turns[::2]] == [1, 1]
    assert turns[0]["thinking"] == "Hm.\n\nNow."


def test_the_published_template_shows_all_calls_and_results(published):
    prompt = prompt_of(published, messages=history(), tools=[tool("ls", {}), tool("pwd", {})])
    turn = (
        "<|start|>assistant to=functions.{0}<|channel|>commentary json<|message|>{{}}<|call|>"
        '<|start|>functions.{0} to=assistant<|channel|>commentary<|message|>"{1}"<|end|>'
    )
    ending = turn.format("ls", "LS") + turn.format("pwd", "PWD") + "<|start|>assistant"
    assert prompt.endswith("analysis<|message|>Hm.\n\nNow.<|end|>" + ending)


def test_every_system_message_reaches_the_prompt(published):
    roles = ["system", "developer", "user", "system", "assistant", "developer"]
    messages = [{"role": role, "content": text} for role, text in zip(roles, "ABCDEF", strict=True)]
    assert prompt_of(published, messages=messages).endswith(
        "# Instructions\n\nA\nB\n\n<|end|><|start|>user<|message|>C<|end|>"
        "<|start|>user<|message|>D<|end|><|start|>assistant<|channel|>final<|message|>E<|end|>"
        "<|start|>user<|message|>F<|end|><|start|>assistant"
    )


def test_defaults_that_are_not_strings(published):
    properties = {
        "a": {"type": "integer", "enum": [1, 2], "default": 1},
        "b": {"oneOf": [{"type": "string"}, {"type": "null"}], "default": None},
        "c": {"type": "string", "enum": ["x"], "default": "x"},
        "enum": {"type": "integer", "default": 3},
        "default": {"type": "boolean"},
    }
    prompt = prompt_of(published, **ASK, tools=[tool("ls", {"properties": properties})])
    assert re.findall("// default: (.*),", prompt) == ["1", "null", "x", "3"]
    assert "default?: boolean" in prompt


@pytest.mark.parametrize("key", ["content", "reasoning"])
def test_a_header_that_an_earlier_turn_spells_out_is_text(published, server, key):
    text = "é <|channel|>final<|message|> or <|channel|>analysis<|message|>"
    messages = history()
    messages[1] |= {"content": "", "reasoning": "", key: text}
    for each in (published, server):
        ids = each.post("/tokenize", messages=messages)["tokens"]
        assert text in each.post("/detokenize", tokens=ids)["prompt"]
    (tag,) = server.post("/tokenize", prompt="<|channel|>")["tokens"]
    ids = published.post("/tokenize", messages=messages)["tokens"]
    assert ids.count(tag) == 5  # the reasoning, two calls and two results


def test_a_barred_call_does_not_become_a_remark(tmp_path):
    body = CHAT | {"tools": [tool("ls", {}, strict=True)], "max_tokens": 2}
    with serve(tmp_path, "remark") as server:
        for choice, remarks in (("auto", True), ("none", False)):
            reply = server.post("/v1/chat/completions", **body, tool_choice=choice)
            assert (reply["choices"][0]["message"]["content"] == '{"a": 1}') == remarks


def test_a_forced_call_may_be_on_the_analysis_channel(tmp_path):
    body = CHAT | {"tools": [tool("ls", {})], "tool_choice": "required", "max_tokens": 3}
    with serve(tmp_path, "call in analysis") as server:
        assert calls_of(server, body) == [("ls", {"a": 1})]


def test_grammars_hold_in_channels(tmp_path):
    tokenizer = grammar_tokenizer()
    tokenizer.add_special_tokens(TAGS)
    shape = {"eos_token_id": token_id(END), "vocab_size": tokenizer.get_vocab_size()}
    write_random_model(tmp_path, tokenizer=tokenizer, **shape)
    schemas = {f"tool {seed}": random_schema(seed) for seed in range(20, 24)}
    tools = [tool(*each, strict=True) for each in schemas.items()]
    body = ASK | {"logit_bias": CLOSING | {str(tokenizer.token_to_id(tag)): 5 for tag in TAGS}}
    flags = ["--chat-template", "{{ 1 }}{# <|channel|> #}", "--threads", 1, "--mode", "dense"]
    with Server(tmp_path, *flags) as server:

        def message(**fields):
            return server.post("/v1/chat/completions", **body, **fields)["choices"][0]["message"]

        messages = []
        for seed in range(8):
            forced = body | {"tools": tools, "tool_choice": "required", "seed": seed}
            ((name, arguments),) = calls_of(server, forced)
            jsonschema.validate(arguments, schemas[name])
            messages.append(ruled := message(guided_json=schemas[name], seed=seed))
            jsonschema.validate(json.loads(ruled["content"]), schemas[name])
            messages.append(barred := message(tools=tools, tool_choice="none", seed=seed))
            assert "tool_calls" not in barred
            assert " to=" not in str(barred)
        free = [message(tools=tools, seed=seed) for seed in range(12)]
    assert {bool(each.get("reasoning")) for each in messages} == {False, True}
    assert {"tool_calls" in each for each in free} == {False, True}
