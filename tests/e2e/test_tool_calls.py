"""Forced and strict tool calls in each template's format, and calls in XML."""

import json
import re

import jsonschema
import pytest
from tokenizers import Tokenizer

from support.processes import Server
from support.random_schemas import CLOSING, bias, random_schema
from support.schemas import checked_replies
from support.scripted import END, write_scripted_model

# A template's source says how its model calls tools.
MARKS = {
    "tagged": "<tool_call>",
    "listed": "<|tool_call|>",
    "bare": "ipython",
    "xml": "<tool_call><function=f><parameter=p>",
    "named": "[TOOL_CALLS][ARGS]",
}
ASK = {"messages": [{"role": "user", "content": "Go"}], "temperature": 1, "max_tokens": 3000}


@pytest.fixture(scope="module", params=MARKS)
def server(grammar_model, request):
    template = "{{ messages[-1].content }}{# " + MARKS[request.param] + " #}"
    # Drafts would change the rounding, and so turn a tie now and then.
    flags = ["--chat-template", template, "--threads", 1, "--mode", "dense"]
    with Server(grammar_model, *flags) as running:
        yield running


def tool(name, schema, **more):
    return {"type": "function", "function": {"name": name, "parameters": schema} | more}


def calls_of(server, body):
    """The whole reply's calls, which the stream's must equal."""
    ((choice,),) = (r["choices"] for r in checked_replies(server, "/v1/chat/completions", body))
    whole = [call["function"] for call in choice["message"].get("tool_calls", [])]
    streamed = []
    for chunk in checked_replies(server, "/v1/chat/completions", body | {"stream": True}):
        for call in chunk["choices"][0]["delta"].get("tool_calls", []):
            if "id" in call:
                streamed.append({"name": call["function"]["name"], "arguments": ""})
            streamed[call["index"]]["arguments"] += call["function"]["arguments"]
    assert streamed == whole
    assert choice["finish_reason"] == ("tool_calls" if whole else "stop")
    return [(call["name"], json.loads(call["arguments"])) for call in whole]


def test_a_forced_call_fits_its_tools_schema(server):
    schemas = {f"tool {seed}": random_schema(seed) for seed in range(20, 26)}
    body = ASK | {"tools": [tool(*each) for each in schemas.items()], "logit_bias": CLOSING}
    named = {"type": "function", "function": {"name": "tool 21"}}
    calls = calls_of(server, body | {"tool_choice": named, "seed": 0})
    assert [name for name, _ in calls] == ["tool 21"]
    for seed in range(10):
        calls += (more := calls_of(server, body | {"tool_choice": "required", "seed": seed}))
        assert more
    assert len({name for name, _ in calls}) > 2
    for name, arguments in calls:
        jsonschema.validate(arguments, schemas[name])


def test_a_strict_tool_may_be_called_or_not(server):
    schema = {"type": "object", "properties": {"n": {"enum": [7]}}, "required": ["n"]}
    body = ASK | {"tools": [tool("f", schema, strict=True)], "parallel_tool_calls": False}
    body |= {"logit_bias": CLOSING | bias(100, "<tool_call>", "{", END), "temperature": 10}
    outcomes = {json.dumps(calls_of(server, body | {"seed": seed})) for seed in range(16)}
    assert outcomes == {"[]", '[["f", {"n": 7}]]'}


def test_the_other_protocols_force_calls(server):
    schema = {"type": "object", "properties": {"n": {"enum": [7]}}, "required": ["n"]}
    tools = [{"name": name, "input_schema": schema} for name in "fg"]
    for choice in ({"type": "any"}, {"type": "tool", "name": "g"}):
        fields = ASK | {"tools": tools, "tool_choice": choice, "logit_bias": CLOSING}
        block = server.post("/v1/messages", **fields)["content"][-1]
        assert (block["input"], block["name"]) == ({"n": 7}, choice.get("name", block["name"]))
    tools = [{"type": "function", "name": name, "parameters": schema} for name in "fg"]
    choice = {"type": "function", "name": "g"}
    fields = {"input": "Go", "tools": tools, "tool_choice": choice, "logit_bias": CLOSING}
    item = server.post("/v1/responses", **fields)["output"][-1]
    assert (item["name"], json.loads(item["arguments"])) == ("g", {"n": 7})


def test_a_model_whose_template_has_no_reasoning_cannot_escape_into_it(server):
    body = ASK | {"guided_choice": ["yes"], "logit_bias": bias(100, "<think>"), "max_tokens": 9}
    assert server.post("/v1/chat/completions", **body)["choices"][0]["message"]["content"] == "yes"


def test_a_tool_that_cannot_be_enforced_is_named(server):
    tools = [tool("tags", {"properties": {"all": {"type": "array", "uniqueItems": True}}})]
    body = ASK | {"tools": tools, "max_tokens": 1}
    server.post("/v1/chat/completions", **body)
    response = server.client.post("/v1/chat/completions", json=body | {"tool_choice": "required"})
    assert "the tool 'tags' cannot be used: 'uniqueItems'" in response.json()["error"]["message"]


def test_values_in_xml_take_their_types_from_the_schema(tmp_path):
    written = {"path": "12", "depth": "3", "all": "True", "note": "None", "text": 'a "b"\n\n<é>\n'}
    values = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in written.items())
    call = ["Now.\n\n<tool_call>\n<function=ls>\n" + values[:30], values[30:] + "</function>\n"]
    folder = write_scripted_model(tmp_path, {"Go": [*call, "</tool_call>"]})
    types = {"path": "string", "depth": "integer", "all": "boolean", "note": ["string", "null"]}
    schema = {"properties": {key: {"type": kind} for key, kind in types.items()}}
    template = (folder / "chat_template.jinja").read_text() + "{# " + MARKS["xml"] + " #}"
    with Server(folder, "--chat-template", template) as server:
        calls = calls_of(server, ASK | {"tools": [tool("ls", schema)], "temperature": 0})
    expected = {"path": "12", "depth": 3, "all": True, "note": None, "text": written["text"]}
    assert calls == [("ls", expected)]


def test_mistrals_control_tokens_give_reasoning_and_calls(tmp_path):
    pieces = ["[THINK]", "Hm.", "[/THINK]", "[TOOL_CALLS]", "ls", "[ARGS]", '{"all": true}']
    folder = write_scripted_model(tmp_path, {"Go": pieces})
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens([piece for piece in pieces if piece[0] == "["])
    tokenizer.save(str(folder / "tokenizer.json"))
    template = "{{ messages[1:] | tojson }}<|Go|>{# [THINK][/THINK][TOOL_CALLS][ARGS] #}"
    with Server(folder, "--chat-template", template) as server:
        body = ASK | {"tools": [tool("ls", {})], "temperature": 0}
        assert calls_of(server, body) == [("ls", {"all": True})]
        message = server.post("/v1/chat/completions", **body)["choices"][0]["message"]
        assert (message["reasoning_content"], message["content"]) == ("Hm.", None)
        tools = [{"name": "ls", "input_schema": {}}]
        blocks = server.post("/v1/messages", **(body | {"tools": tools}))["content"]
        assert blocks[-1]["input"] == {"all": True}
        tools = [{"type": "function", "name": "ls", "parameters": {}}]
        items = server.post("/v1/responses", input="Go", tools=tools, temperature=0)["output"]
        assert [item["type"] for item in items] == ["reasoning", "function_call"]
        ids = server.post("/tokenize", messages=[*ASK["messages"], message])["tokens"]
        assert '[{"type": "thinking", "thinking": "Hm."}' in tokenizer.decode(ids)


def test_mistrals_older_templates_get_ids_of_nine_characters(grammar_model):
    template = "{{ messages[0].tool_calls[0].id }},{{ messages[1].tool_call_id }}{# [TOOL_CALLS] #}"
    call = {"id": "call_" + "7" * 24, "type": "function", "function": {"name": "ls"}}
    messages = [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": ""},
    ]
    with Server(grammar_model, "--chat-template", template) as server:
        ids = server.post("/tokenize", messages=messages)["tokens"]
        assert re.fullmatch(r"(\w{9}),\1", server.post("/detokenize", tokens=ids)["prompt"])
