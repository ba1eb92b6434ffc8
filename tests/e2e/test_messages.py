"""Anthropic's protocol, through the `anthropic` client and in the shapes that Claude Code sends."""

import re

import anthropic
import pytest
from pydantic import TypeAdapter

from support.agents import FILLER, WEATHER, occupied
from support.processes import Server
from support.scripted import events_of

TOOLS = [{"name": "weather", "description": "Tells it", "input_schema": WEATHER}]
EVENT = TypeAdapter(anthropic.types.RawMessageStreamEvent)


@pytest.fixture(scope="module")
def server(scripted_model):
    with Server(
        scripted_model, "--served-model-name", "m", "--max-context", 20000, ranks=2
    ) as running:
        yield running


def client_of(server, key="none"):
    return anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0)


def user(content):
    return {"role": "user", "content": content}


def text(words, **more):
    return {"type": "text", "text": words, **more}


def without_ids(message):
    blocks = [block.model_dump(exclude_none=True, exclude={"id"}) for block in message.content]
    return blocks, message.stop_reason, message.stop_sequence


def ask(server, *messages, **fields):
    """The whole reply, which the client's own joining of the stream must equal."""
    fields = {"model": "m", "max_tokens": 100, "messages": list(messages)} | fields
    anthropic.types.Message.model_validate(server.post("/v1/messages", **fields), strict=True)
    for event in events_of(server.client.post("/v1/messages", json=fields | {"stream": True})):
        EVENT.validate_python(event, strict=True)
    whole = client_of(server).messages.create(**fields)
    with client_of(server).messages.stream(**fields) as stream:
        joined = stream.get_final_message()
    assert without_ids(joined) == without_ids(whole)
    assert joined.usage == whole.usage
    return whole


def counted(server, **fields):
    return server.post("/v1/messages/count_tokens", **fields)["input_tokens"]


def test_text_and_why_it_ends(server):
    hello = user("greet")
    assert without_ids(ask(server, hello)) == ([text("Hello. Goodbye.")], "end_turn", None)
    assert without_ids(ask(server, hello, max_tokens=1)) == ([text("Hel")], "max_tokens", None)
    stopped = ask(server, hello, stop_sequences=["bye", ". G"])
    assert without_ids(stopped) == ([text("Hello")], "stop_sequence", ". G")


def test_a_last_message_of_the_assistant_is_continued(server):
    begun = {"role": "assistant", "content": "Good"}
    assert ask(server, user("greet"), begun).content[0].text == "bye."


def test_thinking_is_a_block_and_is_off_unless_asked_for(server):
    thought, said = ask(server, user("ponder"), thinking={"type": "adaptive"}).content
    assert (thought.type, thought.thinking, said.text) == ("thinking", "Hmm.", "Yes.")
    kinds = [None, {"type": "disabled"}, {"type": "enabled", "budget_tokens": 1024}]
    unsaid, off, on = (counted(server, messages=[user("x")], thinking=kind) for kind in kinds)
    assert unsaid == off == on - len("thinking")


def test_a_round_of_tools_has_the_prompt_of_the_same_chat(server):
    reply = ask(server, user("call"), tools=TOOLS, system="Be brief.")
    said, first, second = reply.content
    assert (said.text, reply.stop_reason) == ("Looking.", "tool_use")
    assert (first.name, list(first.input.items())) == ("weather", [("unit", "C"), ("city", "Oslo")])
    assert (second.name, second.input) == ("team.ask", {})

    results = [
        {"type": "tool_result", "tool_use_id": first.id, "content": [text("-3"), text("snow")]},
        {"type": "tool_result", "tool_use_id": second.id, "content": "none", "is_error": True},
    ]
    blocks = [block.model_dump(exclude_none=True) for block in reply.content]
    history = [user("call"), {"role": "assistant", "content": blocks}, user(results)]
    assert ask(server, *history, tools=TOOLS).content[0].text == "It is cold."

    calls = [
        {"id": c.id, "function": {"name": c.name, "arguments": c.input}} for c in (first, second)
    ]
    function = {"name": "weather", "description": "Tells it", "parameters": WEATHER}
    chat = [
        {"role": "system", "content": FILLER},
        user("call"),
        {"role": "assistant", "content": "Looking.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": first.id, "content": "-3\nsnow"},
        {"role": "tool", "tool_call_id": second.id, "content": "Error: none" + FILLER},
    ]
    tools = [{"type": "function", "function": function}]
    usage = server.post("/v1/chat/completions", messages=chat, tools=tools)["usage"]
    results[1]["content"] += FILLER
    own = server.post("/v1/messages", messages=history, tools=TOOLS, system=FILLER)["usage"]
    assert own["cache_read_input_tokens"] + own["input_tokens"] == usage["prompt_tokens"]
    assert own["input_tokens"] <= 256
    assert counted(server, messages=history, tools=TOOLS, system=FILLER) == usage["prompt_tokens"]


def test_the_choice_of_tools(server):
    one = {"type": "auto", "disable_parallel_tool_use": True}
    assert len(ask(server, user("call"), tools=TOOLS, tool_choice=one).content) == 2
    none = ask(server, user("call"), tools=TOOLS, tool_choice={"type": "none"})
    assert [block.type for block in none.content] == ["text"]


def test_arguments_that_are_not_json_are_kept_in_an_object(server):
    (call,) = server.post("/v1/messages", messages=[user("stumble")], tools=TOOLS)["content"]
    assert call["input"] == {"INVALID_JSON": '{"city": Oslo}'}
    (call,) = server.post("/v1/messages", messages=[user("smuggle")], tools=TOOLS)["content"]
    assert call["input"] == {}


def test_text_that_might_have_begun_a_stop_comes_before_the_calls(server):
    assert (
        ask(server, user("call"), tools=TOOLS, stop_sequences=[". G"]).content[0].text == "Looking."
    )


def test_claude_code_hits_the_cache_whatever_its_header_and_spelling(server):
    def send(number, question, *more):
        cached = {"cache_control": {"type": "ephemeral"}}
        body = {
            "model": "m",
            "system": [text(f"x-anthropic-billing-header: cch={number};"), text(FILLER, **cached)],
            "messages": [user(question), {"role": "system", "content": "Mind " + FILLER}, *more],
            "tools": [*TOOLS, {"type": "web_search_20250305", "name": "web_search"}],
            "max_tokens": 32000,
            "thinking": {"type": "adaptive"},
            "output_config": {"effort": "high"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            "metadata": {"user_id": str(number)},
            "stream": True,
        }
        return events_of(server.client.post("/v1/messages?beta=true", json=body))[-2]["usage"]

    first = send(1, [text("greet me", cache_control={"type": "ephemeral"})])
    reply = {"role": "assistant", "content": [text(""), text("Hello. Goodbye.")]}
    second = send(22, "greet me", reply, user("greet again"))
    length = first["input_tokens"] + first["cache_read_input_tokens"]
    assert second["cache_read_input_tokens"] >= (length - 10) // 256 * 256 > 4000


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"messages": []}, "'messages' is empty"),
        ({"messages": [user([{"type": "image"}])]}, "'messages[0].content[0].type' must be text"),
        ({"messages": [user([])]}, "'messages[0].content' is empty"),
        ({"messages": [user(3)]}, "'messages[0].content' must be a string or an array"),
        ({"messages": [{"role": "tool", "content": ""}]}, "'messages[0].role'"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "'tools[0].type'"),
        ({"tools": [{"name": "x"}]}, "'tools[0].input_schema'"),
        ({"tools": [TOOLS[0] | {"strict": 1}]}, "'tools[0].strict'"),
        ({"tool_choice": {"type": "all"}}, "'tool_choice.type'"),
        ({"output_config": {"format": {"type": "json_schema"}}}, "'output_config.format.schema'"),
        ({"mcp_servers": [{}]}, "'mcp_servers'"),
        ({"stop_sequences": [3]}, "'stop_sequences[0]'"),
        ({"n": 2}, "'n'"),
    ],
)
def test_a_refusal_names_its_field_in_anthropics_shape(server, fields, words):
    response = server.client.post("/v1/messages", json={"messages": [user("x")]} | fields)
    assert (response.status_code, response.json()["type"]) == (400, "error")
    assert response.json()["error"]["type"] == "invalid_request_error"
    assert words in response.json()["error"]["message"]


def test_overflow_has_the_words_that_start_a_compaction_and_can_be_counted(server):
    fields = {"model": "m", "messages": [user("x" * 30000)]}
    count = client_of(server).messages.count_tokens(**fields).input_tokens
    with pytest.raises(anthropic.BadRequestError) as caught:
        client_of(server).messages.create(**fields, max_tokens=1)
    message = caught.value.body["error"]["message"]
    assert re.match(f"prompt is too long: {count} tokens > 19999 maximum", message)


def test_a_job_does_not_take_this_route(server):
    response = server.client.post("/v1/jobs", json={"url": "/v1/messages", "body": {}})
    assert "must be /v1/chat/completions or /v1/completions" in response.json()["error"]["message"]


def test_the_key_may_come_in_either_header(scripted_model):
    fields = {"model": "m", "messages": [user("greet")]}
    with Server(scripted_model, "--served-model-name", "m", "--api-key", "secret") as server:
        assert client_of(server, "secret").messages.create(**fields, max_tokens=1).content
        both = anthropic.Anthropic(
            base_url=server.url, auth_token="secret", default_headers={"x-api-key": "none"}
        )
        assert both.messages.create(**fields, max_tokens=1).content
        with pytest.raises(anthropic.AuthenticationError) as caught:
            client_of(server, "secrets").messages.count_tokens(**fields)
    assert caught.value.body["error"]["type"] == "authentication_error"


@pytest.mark.heavy
def test_a_long_wait_gets_pings_and_then_empty_deltas(scripted_model):
    body = {"messages": [user("ponder")], "thinking": {"type": "adaptive"}, "stream": True}
    with Server(scripted_model, "--max-running", 1) as server, occupied(server, 14):
        events = events_of(server.client.post("/v1/messages", json=body))
    kinds = [event["type"] for event in events]
    assert kinds[:10] == ["message_start", *["ping"] * 8, "content_block_start"]
    assert events[10]["delta"] == events[11]["delta"] == {"type": "thinking_delta", "thinking": ""}
    assert kinds.count("content_block_start") == 2
