"""A real model that is trained for tools completes a call, through the `openai` client."""

import json

import pytest

from support.models import GRANITE_128K, GRANITE_350M, SMOLLM3, download
from support.processes import Server

# SmolLM2 was trained to call tools from a system message, which its own template does not write.
SMOLLM2_TEMPLATE = """<|im_start|>system
You can call these functions: <tools>{{ tools | tojson }}</tools>
To call one, answer only in this form:
<tool_call>[{"name": "func_name", "arguments": {"argument": "value"}}]</tool_call>
Once you have its result, tell the user in plain words.<|im_end|>
{% for m in messages %}
<|im_start|>{{ 'user' if m.role == 'tool' else m.role }}
{{ 'The function returned: ' if m.role == 'tool' }}{{ m.content }}
{%- if m.tool_calls %}<tool_call>{{ m.tool_calls | map(attribute='function') | list | tojson }}</tool_call>{% endif %}<|im_end|>
{% endfor %}
<|im_start|>assistant
"""  # noqa: E501

MODELS = {
    GRANITE_350M: [],
    GRANITE_128K: [],
    SMOLLM3: ["--chat-template-kwargs", '{"enable_thinking": false}', "--latency-target", 10],
    "Qwen/Qwen3-0.6B": [],
    "HuggingFaceTB/SmolLM2-1.7B-Instruct": ["--chat-template", SMOLLM2_TEMPLATE + "\n"],
}
WEATHER = {
    "name": "get_weather",
    "description": "The present weather in a city.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string"}},
        "required": ["city"],
    },
}


@pytest.mark.parametrize("name", MODELS)
def test_a_call_and_its_result(name):
    folder = download(name)
    messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
    fields = {"model": folder, "messages": messages, "temperature": 0, "max_tokens": 500}
    fields["tools"] = [{"type": "function", "function": WEATHER}]
    with Server(folder, *MODELS[name], ranks=2) as server:
        create = server.openai().chat.completions.create
        (choice,) = create(**fields).choices
        print(choice.message)
        (call,) = choice.message.tool_calls
        messages += [
            choice.message,
            {"role": "tool", "tool_call_id": call.id, "content": "17 C, sunny"},
        ]
        final = create(**fields).choices[0].message
    print(final)
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert json.loads(call.function.arguments) == {"city": "Oslo"}
    assert "17" in final.content
