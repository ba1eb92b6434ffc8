"""OpenAI's Responses protocol, through the `openai` client and in the shapes that Codex sends."""

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from support.agents import FILLER, WEATHER, occupied
from support.processes import Server
from support.schemas import check_openai
from support.scripted import events_of

ASK = {"type": "function", "name": "ask", "parameters": {"type": "object"}, "strict": False}
TOOLS = [
    {"type": "function", "name": "weather", "parameters": WEATHER, "strict": False},
    {"type": "web_search"},
    {"type": "namespace", "name": "team", "description": "Others", "tools": [ASK]},
]
EVENT = TypeAdapter(ResponseStreamEvent)


@pytest.fixture(scope="module")
def server(scripted_model):
    with Server(
        scripted_model, "--served-model-name", "m", "--max-context", 20000, ranks=2
    ) as running:
        yield running


def without_ids(items):
    return [{key: item[key] for key in item.keys() - {"id", "call_id"}} for item in items]


def checked_events(server, fields):
    events = events_of(server.client.post("/v1/responses", json=fields | {"stream": True}))
    for event in events:
        EVENT.validate_python(event, strict=True)
        check_openai("ResponseStreamEvent", event)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    return events


def ask(server, **fields):
    """The whole reply, which the stream's items, its deltas and its last event must equal."""
    fields = {"model": "m"} | fields
    whole = server.post("/v1/responses", **fields)
    check_openai("Response", whole)
    events = checked_events(server, fields)
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert (events[0]["type"], events[-1]["type"]) == (
        "response.created",
        f"response.{whole['status']}",
    )
    assert done == events[-1]["response"]["output"]
    assert without_ids(done) == without_ids(whole["output"])
    for item in done:
        deltas = [e["delta"] for e in events if "delta" in e and e["item_id"] == item["id"]]
        assert "".join(deltas) == (item.get("arguments") or item["content"][0]["text"])
    return Response.model_validate(whole, strict=True)


def test_text_whole_and_cut(server):
    reply = ask(server, input="greet", instructions="Be kind.", metadata={"a": "b"}, top_p=0.5)
    assert (reply.output_text, reply.status) == ("Hello. Goodbye.", "completed")
    assert (reply.instructions, reply.metadata, reply.top_p) == ("Be kind.", {"a": "b"}, 0.5)
    assert reply.usage.total_tokens - reply.usage.input_tokens == reply.usage.output_tokens == 5
    cut = ask(server, input="greet", max_output_tokens=1)
    assert (cut.output_text, cut.status, cut.output[0].status) == ("Hel", *["incomplete"] * 2)
    assert cut.incomplete_details.reason == "max_output_tokens"


def test_the_clients_own_stream_helper_follows_it(server):
    with server.openai().responses.stream(model="m", input="call", tools=TOOLS) as stream:
        assert len(stream.get_final_response().output) == 3
    with server.openai().responses.stream(model="m", input="ponder") as stream:
        assert stream.get_final_response().output_text == "Yes."


def test_reasoning_is_an_item_that_comes_back_into_the_prompt(server):
    reply = ask(server, input="ponder", reasoning={"effort": "high", "summary": "auto"})
    assert [part.text for item in reply.output for part in item.content] == ["Hmm.", "Yes."]
    assert reply.usage.output_tokens_details.reasoning_tokens == 4
    thought, said = (item.model_dump(exclude_none=True) for item in reply.output)
    again = {"role": "user", "content": "greet"}
    lengths = [
        ask(server, input=[again, *items, again]).usage.input_tokens
        for items in ([thought, said], [said])
    ]
    assert lengths[0] - lengths[1] == len(["<think>", "Hm", "m.", "</think>"])


def test_a_codex_turn_with_a_namespace_hits_the_cache(server):
    def message(role, words):
        return {"type": "message", "role": role, "content": [{"type": "input_text", "text": words}]}

    history = [
        message("developer", FILLER),
        message("developer", "Be brief."),
        message("user", "call"),
    ]
    fields = {"tools": TOOLS, "tool_choice": "auto", "store": False, "prompt_cache_key": "one"}
    fields |= {"include": ["reasoning.encrypted_content"], "client_metadata": {"a": "b"}}
    first = ask(server, input=history, **fields)
    said, weather, team = first.output
    assert said.content[0].text == "Looking."
    assert (weather.namespace, weather.name) == (None, "weather")
    assert weather.arguments == '{"unit": "C", "city": "Oslo"}'
    assert (team.namespace, team.name, team.arguments) == ("team", "ask", "{}")

    history += [item.model_dump(exclude_none=True) for item in first.output]
    history += [
        {"type": "function_call_output", "call_id": call.call_id, "output": "-3"}
        for call in (weather, team)
    ]
    second = server.post("/v1/responses", input=history, **fields | {"prompt_cache_key": "two"})
    assert second["output"][0]["content"][0]["text"] == "It is cold."
    cached = second["usage"]["input_tokens_details"]["cached_tokens"]
    assert cached >= (first.usage.input_tokens - 2) // 256 * 256 > 2000


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": []}, "input"),
        ({"input": 3}, "input"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "input[0].content[0].type",
        ),
        ({"input": [{"type": "computer_call"}]}, "input[0].type"),
        ({"tools": [{"type": "mcp"}]}, "tools[0].type"),
        ({"tools": [TOOLS[2] | {"tools": [TOOLS[2]]}]}, "tools[0].tools[0].type"),
        ({"tools": [ASK | {"strict": 1}]}, "tools[0].strict"),
        ({"tools": [TOOLS[2] | {"name": ""}]}, "tools[0].name"),
        ({"tools": [TOOLS[2] | {"name": "n" * 129}]}, "tools[0].name"),
        ({"tools": [{"type": "web_search", "more": "x" * 2**22}]}, "tools"),
        ({"metadata": {"a": []}}, "metadata.a"),
        ({"metadata": dict.fromkeys("abcdefghijklmnopq", "")}, "metadata"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"text": {"format": {"type": "yaml"}}}, "text.format.type"),
        ({"include": ["message.output_text.logprobs"]}, "include[0]"),
        ({"background": True, "stream": True}, "stream"),
        ({"ebnf": "root ::= 'a'"}, "ebnf"),
    ],
)
def test_a_refusal_names_its_field(server, fields, param):
    response = server.client.post("/v1/responses", json={"input": "x"} | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


@pytest.mark.parametrize("flags", [["--max-context", 2000], ["--kv-device", "1M", "--kv-disk", 0]])
def test_overflow_of_the_context_or_the_pool_is_recognised(scripted_model, flags):
    with Server(scripted_model, "--served-model-name", "m", *flags) as server:
        client, long = server.openai(), "x" * 9000
        with pytest.raises(openai.BadRequestError) as caught:
            client.responses.create(model="m", input=long)
        with pytest.raises(openai.BadRequestError, match="this model's maximum context length is"):
            client.chat.completions.create(model="m", messages=[{"role": "user", "content": long}])
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "input")


@pytest.mark.heavy
def test_a_wait_gets_events_that_codex_counts(scripted_model):
    with Server(scripted_model, "--max-running", 1) as server, occupied(server, 4):
        kinds = [event["type"] for event in checked_events(server, {"input": "greet"})]
    assert kinds[1:4] == ["response.in_progress"] * 3
