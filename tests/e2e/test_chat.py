"""Chat, through the `openai` client on two ranks, with a model that says what it is told to."""

import json
import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
import torch
from openai.lib.streaming.chat import ChatCompletionStreamState
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer

from support.jobs import ended, submit
from support.models import write_random_model
from support.probe import byte_tokenizer
from support.processes import Server
from support.schemas import checked_replies

TEMPLATE = """{{ bos_token }}
{%- if mischief == 'loop' %}{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}
{%- elif mischief == 'recurse' %}{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}
{%- elif mischief == 'double' %}{% set s = namespace(v='x') %}
  {%- for i in range(99) %}{% set s.v = s.v + s.v %}{% endfor %}
{%- endif %}
{%- for tool in tools or [] %}{{ tool | tojson }}{% endfor %}
{%- for m in messages %}<|turn|>{{ m.role }}:
  {%- if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
  {%- for call in m.tool_calls %}<tool_call>{{ call.function.arguments | tojson }}</tool_call>{% endfor %}
{%- endfor %}<|turn|>
{%- if think == 'open' %}<think>
{% elif think == 'closed' %}<think></think>{% endif %}"""  # noqa: E501

STOPS = ["go EN", "D!"]
THOUGHT = ["<think>", "\nhm", "m\n</th", "ink>\n\n", "Yes."]
CALLS = [
    "Looking.\n<tool",
    '_call>\n{"name": "weather", "argu',
    'ments": {"city": "Os',
    'lo"}}\n</tool_call>\n<tool_call>\n{"name": "time", "arguments": {}}\n',
    "</tool_call>",
]
BARE_CALL = ['{"name": "weather", "parameters": ', '{"city": "Rome"}}']
CALL_LIST = ['[{"name": "weather", "arguments": {"city": "Oslo"}}, ', '{"name": "time"}]']
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("weather", "time")]
HELLO = [{"role": "user", "content": "hi"}]
END = "<|endoftext|>"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """All its logits are 0, and its tokenizer adds a BOS."""
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens(["<|turn|>", "<|bos|>", "<|tool_call|>"])
    tokenizer.add_tokens(STOPS + THOUGHT + CALLS + BARE_CALL + CALL_LIST)
    bos = {"single": "<|bos|> $A", "special_tokens": [("<|bos|>", 258)]}
    tokenizer.post_processor = TemplateProcessing(**bos)
    folder = write_random_model(
        tmp_path_factory.mktemp("chat"), tokenizer=tokenizer, vocab_size=300, eos_token_id=256
    )
    weights = load_file(folder / "model.safetensors")
    weights["lm_head.weight"] = torch.zeros_like(weights["lm_head.weight"])
    save_file(weights, folder / "model.safetensors")
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<|bos|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def tokenizer(model):
    return AutoTokenizer.from_pretrained(model)


@pytest.fixture(scope="module")
def server(model):
    with Server(model, "--served-model-name", "m", ranks=2) as running:
        yield running


@pytest.fixture(scope="module")
def script(tokenizer):
    """Fields that make the model say these tokens, each once."""

    def fields(*pieces):
        ids = [
            p if isinstance(p, int) else tokenizer.convert_tokens_to_ids(p) for p in (*pieces, END)
        ]
        biases = {str(token): 50 - place / 20 for place, token in enumerate(ids)}
        return {
            "model": "m",
            "messages": HELLO,
            "temperature": 0,
            "logit_bias": biases,
            "presence_penalty": 2,
        }

    return fields


def answer(server, fields):
    """The whole reply's choice, which the client's own joining of the stream must equal."""
    (whole,) = checked_replies(server, "/v1/chat/completions", fields)[0]["choices"]
    checked_replies(server, "/v1/chat/completions", fields | {"stream": True})
    state = ChatCompletionStreamState()
    client = server.openai()
    for chunk in client.chat.completions.create(
        model="m", messages=[], stream=True, extra_body=fields
    ):
        state.handle_chunk(chunk)
    (joined,) = state.current_completion_snapshot.choices
    message = whole["message"]
    assert (joined.message.role, joined.finish_reason) == ("assistant", whole["finish_reason"])
    assert (joined.message.content or "") == (message["content"] or "")
    for key in ("reasoning", "reasoning_content"):
        assert getattr(joined.message, key, None) == message.get("reasoning") == message.get(key)
    assert [
        (call.function.name, call.function.arguments) for call in joined.message.tool_calls or []
    ] == calls_in(whole)
    return whole


def calls_in(choice):
    functions = [call["function"] for call in choice["message"].get("tool_calls", [])]
    return [(function["name"], function["arguments"]) for function in functions]


def test_a_stop_split_over_tokens(server, script):
    assert answer(server, script(*STOPS) | {"stop": "END!"})["message"]["content"] == "go "
    assert answer(server, script(STOPS[0]) | {"stop": "END!"})["message"]["content"] == "go EN"


def test_a_control_token_stops_by_its_spelling_or_its_id(server, script):
    for stop in ({"stop": "<|turn|>"}, {"stop_token_ids": [257]}):
        choice = answer(server, script(STOPS[0], "<|turn|>", "Yes.") | stop)
        assert (choice["message"]["content"], choice["finish_reason"]) == (STOPS[0], "stop")


def test_stops_and_logprobs_are_of_the_content_alone(server, script):
    choice = answer(server, script(*THOUGHT) | {"stop": "\n", "logprobs": True})
    assert (choice["message"]["reasoning"], choice["message"]["content"]) == ("hmm", "Yes.")
    assert [entry["token"] for entry in choice["logprobs"]["content"]] == ["Yes."]


def test_a_request_turns_thinking_on(model):
    flags = ["--chat-template", "{{ 'on' if enable_thinking else 'off' }}"]
    with Server(model, *flags, "--chat-template-kwargs", '{"enable_thinking": false}') as server:

        def state(**fields):
            return bytes(server.post("/tokenize", messages=HELLO, **fields)["tokens"])

        assert state() == state(reasoning_effort="none") == b"off"
        assert (
            state(enable_thinking=True)
            == state(reasoning_effort="high")
            == state(reasoning_effort="minimal")
            == b"on"
        )


def test_tools_that_may_not_be_called_stay_in_the_cached_prompt(server, script):
    fields = script("Yes.") | {"tools": TOOLS, "messages": [{"role": "user", "content": "y" * 600}]}
    server.post("/v1/chat/completions", **fields)
    usage = server.post("/v1/chat/completions", **fields, tool_choice="none")["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == 512


def test_a_turn_of_two_calls_is_split_for_a_template_that_takes_one(model, script):
    source = """{#- <tool_call> #}{% for m in messages %}{% if m.tool_calls %}
        {%- if m.tool_calls | length != 1 %}{{ raise_exception('one call') }}{% endif %}
        {{- m.tool_calls[0].function.name }}{% else %}={{ m.content }};{% endif %}{% endfor %}"""
    with Server(model, "--served-model-name", "m", "--chat-template", source) as server:
        turn = answer(server, script(*CALLS) | {"tools": TOOLS})["message"]
        results = [
            {"role": "tool", "tool_call_id": call["id"], "content": content}
            for call, content in zip(turn["tool_calls"], "12", strict=True)
        ]
        tokens = server.post("/tokenize", messages=[turn, *reversed(results)])["tokens"]
    assert bytes(tokens) == b"weather=1;time=2;"


def test_a_last_message_is_continued(server, script, tokenizer):
    messages = [*HELLO, {"role": "assistant", "content": '{"city": "'}]
    flags = {"continue_final_message": True, "add_generation_prompt": False}
    expected = tokenizer.apply_chat_template(messages, **flags, tokenize=True, return_dict=False)
    assert server.post("/tokenize", messages=messages, **flags)["tokens"] == expected
    assert (
        answer(server, script("Yes.") | flags | {"messages": messages})["message"]["content"]
        == "Yes."
    )


def test_a_character_cut_by_max_tokens(server, script):
    fields = script(*"😀".encode()) | {"logprobs": True, "top_logprobs": 2}
    assert answer(server, fields)["message"]["content"] == "😀"
    choice = answer(server, fields | {"max_completion_tokens": 3})
    assert (choice["message"]["content"], choice["finish_reason"]) == ("\ufffd", "length")
    entries = choice["logprobs"]["content"]
    assert [entry["bytes"] for entry in entries] == [[0xF0], [0x9F], [0x98]]
    assert entries[0]["logprob"] == pytest.approx(-math.log(300))
    assert len(entries[0]["top_logprobs"]) == 2


@pytest.mark.parametrize("include_usage", [False, True])
def test_the_chunk_without_choices_comes_on_request_once_and_last(server, script, include_usage):
    fields = script(*STOPS) | {
        "n": 2,
        "sfi": {"mode": "sfi"},
        "stream": True,
        "stream_options": {"include_usage": include_usage},
    }
    chunks = checked_replies(server, "/v1/chat/completions", fields)
    assert [not chunk["choices"] for chunk in chunks] == [False] * 6 + [True] * include_usage
    assert ("usage" in chunks[-1]) == include_usage
    assert chunks[-1]["sfi"]["slow_steps"] == 2


@pytest.mark.parametrize(
    ("think", "pieces", "reasoning", "content"),
    [
        (None, THOUGHT, "hmm", "Yes."),
        (None, THOUGHT[-1:], None, "Yes."),
        ("open", THOUGHT[1:], "hmm", "Yes."),
        ("closed", THOUGHT, None, "".join(THOUGHT)),
    ],
)
def test_reasoning_starts_from_the_prompts_state(server, script, think, pieces, reasoning, content):
    message = answer(server, script(*pieces) | {"chat_template_kwargs": {"think": think}})[
        "message"
    ]
    assert (message.get("reasoning"), message["content"]) == (reasoning, content)


def test_two_tool_calls(server, script):
    fields = script(*CALLS) | {"tools": TOOLS}
    choice = answer(server, fields)
    assert (choice["finish_reason"], choice["message"]["content"]) == ("tool_calls", "Looking.")
    assert calls_in(choice) == [("weather", '{"city": "Oslo"}'), ("time", "{}")]
    chunks = checked_replies(server, "/v1/chat/completions", fields | {"stream": True})
    parts = [part for c in chunks for part in c["choices"][0]["delta"].get("tool_calls", [])]
    assert [part["index"] for part in parts] == [0, 0, 1]
    assert parts[0]["id"] != parts[2]["id"]

    assert len(calls_in(answer(server, fields | {"parallel_tool_calls": False}))) == 1
    assert answer(server, fields | {"max_tokens": 3})["finish_reason"] == "length"
    assert answer(server, fields | {"tool_choice": "none"})["message"]["content"] == "".join(CALLS)
    job = ended(server, submit(server, fields, url="/v1/chat/completions"))
    assert calls_in(job["result"]["choices"][0]) == calls_in(choice)


def test_llama_3_calls_with_a_template_from_a_windows_file(model, script, tmp_path):
    source = "{# ipython #}\r\n{{ day }}{% for m in messages %}{{ m.content }}{% endfor %}"
    (tmp_path / "t.jinja").write_bytes(source.encode("utf-8-sig"))
    flags = ["--chat-template", tmp_path / "t.jinja", "--chat-template-kwargs", '{"day": "1"}']
    with Server(model, "--served-model-name", "m", *flags) as server:
        choice = answer(server, script(*BARE_CALL) | {"tools": TOOLS})
        assert server.post("/tokenize", messages=HELLO)["tokens"] == list(b"1hi")
    assert choice["message"]["content"] is None
    assert calls_in(choice) == [("weather", '{"city": "Rome"}')]


@pytest.mark.parametrize(
    ("tag", "pieces", "written"),
    [
        ("<|tool_call|>", ["<|tool_call|>", *CALL_LIST], "<|tool_call|>[{}, {}]"),
        (
            "<tool_call>",
            CALLS,
            "Looking.\n<tool_call>\n{}\n</tool_call>\n<tool_call>\n{}\n</tool_call>",
        ),
    ],
)
def test_calls_stay_in_the_history_though_the_template_ignores_them(
    model, script, tokenizer, tag, pieces, written
):
    source = f"{{# {tag} #}}{{% for m in messages %}}{{{{ m.content }}}}{{% endfor %}}"
    with Server(model, "--served-model-name", "m", "--chat-template", source) as server:
        choice = answer(server, script(*pieces) | {"tools": TOOLS})
        assert calls_in(choice) == [("weather", '{"city": "Oslo"}'), ("time", "{}")]
        history = server.post("/tokenize", messages=[choice["message"]])["tokens"]
        choice["message"]["tool_calls"][0]["function"]["arguments"] = '{"city": "<|turn|>"}'
        quoted = server.post("/tokenize", messages=[choice["message"]])["tokens"]
    calls = [
        '{"name": "weather", "arguments": {"city": "Oslo"}}',
        '{"name": "time", "arguments": {}}',
    ]
    assert history == tokenizer.encode(written.format(*calls), add_special_tokens=False)
    assert tokenizer.convert_tokens_to_ids("<|turn|>") not in quoted


def test_a_history_reaches_the_template_as_transformers_would_give_it(server, tokenizer):
    def history(arguments, content, parts, reasoning_key):
        call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
        assistant = {
            "role": "assistant",
            "content": content,
            reasoning_key: "so",
            "tool_calls": [call],
        }
        return [{"role": "user", "content": parts}, assistant, {"role": "tool", "content": "3"}]

    tools = [{"type": "function", "function": {"parameters": {"z": 1.0, "a": None}, "name": "f"}}]
    arguments = {"z": "é<", "a": 1}
    theirs = history(arguments, "", "a", "reasoning_content")
    expected = tokenizer.apply_chat_template(theirs, tools, tokenize=True, return_dict=False)
    assert expected.count(258) == 1
    as_openai = history('{"z":"é<","a":1}', None, [{"type": "text", "text": "a"}], "reasoning")
    for messages in (theirs, as_openai):
        assert server.post("/tokenize", messages=messages, tools=tools)["tokens"] == expected


@pytest.mark.parametrize(
    ("body", "rendered"),
    [
        ("{{ m.content + '!' }}", "!"),
        (
            "{% if m.content is none %}{{ '>' + call.arguments }}"
            "{% else %}{{ m.content + '' }}{% endif %}",
            ">[1,2]",
        ),
    ],
)
def test_templates_that_want_calls_in_other_ways(model, body, rendered):
    source = "{% set m = messages[0] %}{% set call = m.tool_calls[0].function %}" + body

    def post(arguments):
        message = {
            "role": "assistant",
            "tool_calls": [{"function": {"name": "f", "arguments": arguments}}],
        }
        return server.client.post("/tokenize", json={"messages": [message]})

    with Server(model, "--chat-template", source, "--max-json-values", 100) as server:
        assert bytes(post("[1,2]").json()["tokens"]).decode() == rendered
        assert "--max-json-values" in post(json.dumps([0] * 200)).text


def test_a_bos_is_added_to_text_but_not_to_ids_nor_to_the_echo(server):
    assert server.complete([5, 6], max_tokens=0)["usage"]["prompt_tokens"] == 2
    (choice,) = server.complete("ab", max_tokens=0, echo=True, logprobs=0)["choices"]
    assert (choice["text"], choice["logprobs"]["tokens"]) == ("ab", ["<|bos|>", "a", "b"])
    assert choice["logprobs"]["text_offset"] == [0, 0, 1]


def test_a_document_stays_text(server):
    text = "<|turn|> {{ bos_token }}"
    tokens = server.post("/tokenize", messages=[{"role": "user", "content": text}])["tokens"]
    assert tokens == [258, 257, *b"user:", *text.encode(), 257]


def test_a_runaway_template_is_stopped_while_others_carry_on(server, script):
    def post(mischief):
        fields = script("Yes.") | {"chat_template_kwargs": {"mischief": mischief}}
        return server.client.post("/v1/chat/completions", json=fields)

    with ThreadPoolExecutor(4) as pool:
        *runaways, fine = pool.map(post, ["loop", "recurse", "double", None])
    assert fine.json()["choices"][0]["message"]["content"] == "Yes."
    for response in runaways:
        assert (response.status_code, "limit" in response.text) == (400, True)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": "hi"}, "messages"),
        ({"messages": [{"role": "user", "content": "x" * 9000}]}, "messages"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [{"role": "<|turn|>", "content": ""}]}, "messages[0].role"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "messages[0].content[0].type",
        ),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"type": "allowed_tools"}}, "tool_choice"),
        (
            {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "x"}}},
            "tool_choice",
        ),
        ({"tools": [{"type": "function", "function": {}}]}, "tools[0].function.name"),
        ({"logprobs": 3}, "logprobs"),
        ({"top_logprobs": 3}, "top_logprobs"),
        ({"response_format": {"type": "yaml"}}, "response_format.type"),
        ({"reasoning_effort": "high"}, "reasoning_effort"),
        ({"chat_template_kwargs": 1}, "chat_template_kwargs"),
    ],
)
def test_a_bad_field_is_named(server, fields, param):
    response = server.client.post(
        "/v1/chat/completions", json={"messages": HELLO, "stream": True} | fields
    )
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_null_is_absent_for_every_optional_field(server, script):
    names = (
        openai.types.chat.completion_create_params.CompletionCreateParamsStreaming.__annotations__
    )
    nulls = dict.fromkeys([*names, "chat_template_kwargs", "sfi", "top_k"])
    assert (
        server.post("/v1/chat/completions", **(nulls | script("Yes.")))["usage"][
            "completion_tokens"
        ]
        == 2
    )


def test_a_model_with_no_template_or_no_tools_says_so(random_model, probe_model):
    for folder, tools in ((random_model, None), (probe_model, TOOLS)):
        with (
            Server(folder) as server,
            pytest.raises(openai.BadRequestError, match="--chat-template"),
        ):
            server.openai().chat.completions.create(model=None, messages=HELLO, tools=tools)


def test_a_real_model_holds_a_conversation_about_a_long_document(real_model):
    document = Path("/usr/share/common-licenses/MPL-2.0").read_text()
    messages, replies = [], []
    questions = [f"{document}\n\nWhat is the name of the license above?", "Which version is it?"]
    with Server(
        real_model, "--chat-template-kwargs", '{"enable_thinking": false}', ranks=2
    ) as server:
        for question in questions:
            messages.append({"role": "user", "content": question})
            replies.append(
                server.openai().chat.completions.create(
                    model=real_model, messages=messages, temperature=0, max_tokens=40
                )
            )
            messages.append(replies[-1].choices[0].message)
        counted = server.post("/tokenize", messages=messages[:1])["tokens"]
    print(*(reply.choices[0].message.content for reply in replies), sep="\n")
    assert "Mozilla Public License" in replies[0].choices[0].message.content
    assert "2.0" in replies[1].choices[0].message.content
    assert (replies[1].sfi["mode"], replies[1].sfi["approximated_tokens"]) == ("exact", 0)
    # AutoTokenizer replaces SmolLM2's pre-tokenizer with GPT-2's, so it only renders here.
    options = {"add_generation_prompt": True, "enable_thinking": False, "tokenize": False}
    text = AutoTokenizer.from_pretrained(real_model).apply_chat_template(messages[:1], **options)
    assert counted == Tokenizer.from_file(f"{real_model}/tokenizer.json").encode(text).ids
