"""gpt-oss's channels, for reasoning and tool calls, in every protocol."""

import json
import os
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
ENDINGS = {
    "call": [*CALL, ": 1}", "<|call|>", "never"],
    "answer": ["assistant<|channel|>final<|message|>", "Yes."],
}
TEMPLATE = """{{ reasoning_effort }}{{ tools and tools[0].function.description + '.' }}
{{- messages[1:] | tojson }}<|Go|>{# <|channel|> tool_calls #}"""
CHAT = ASK | {"temperature": 0}


def serve(folder, ending, template=TEMPLATE):
    write_scripted_model(folder, {"Go": THOUGHT + ENDINGS[ending]})
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens([tag for tag in TAGS if tokenizer.token_to_id(tag)])
    tokenizer.save(str(folder / "tokenizer.json"))
    return Server(folder, "--chat-template", template)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("channels"), "call") as running:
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


def test_the_published_template_shows_all_calls_and_results(tmp_path):
    path = Path(os.environ.get("SFI_TEST_TEMPLATES", tmp_path)) / "gpt-oss.jinja"
    if not path.exists():
        pytest.skip("SFI_TEST_TEMPLATES has no gpt-oss.jinja")
    with serve(tmp_path, "call", path.read_text()) as server:
        prompt = prompt_of(server, messages=history(), tools=[tool("ls", {}), tool("pwd", {})])
    turn = (
        "<|start|>assistant to=functions.{0}<|channel|>commentary json<|message|>{{}}<|call|>"
        '<|start|>functions.{0} to=assistant<|channel|>commentary<|message|>"{1}"<|end|>'
    )
    ending = turn.format("ls", "LS") + turn.format("pwd", "PWD") + "<|start|>assistant"
    assert prompt.endswith("analysis<|message|>Hm.\n\nNow.<|end|>" + ending)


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
