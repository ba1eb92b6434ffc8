"""A checkpoint that answers from a script, for clients that cannot send `logit_bias`."""

import json
from itertools import pairwise

import torch
from safetensors.torch import load_file, save_file

from support.models import write_random_model
from support.probe import byte_tokenizer

END = "<|endoftext|>"

# As strict as Qwen3.5's about system messages. Its last token is the cue of the script: that of the
# last message's first word, or of "done" after a tool's result.
TEMPLATE = """
{%- for tool in tools or [] %}{{ tool | tojson }}{% endfor %}
{%- for m in messages %}
  {%- if m.role == 'system' and not loop.first %}{{ raise_exception('a late system') }}{% endif %}
  {{- '<|turn|>' + m.role + ':' }}
  {%- if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}
  {{- m.content or '' }}
  {%- for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}
{%- endfor %}
{%- if add_generation_prompt %}
  {%- set last = messages[-1] %}
  {%- set word = 'done' if last.role == 'tool' else (last.content.split() or [''])[0] %}
  {{- '<|turn|>' + ('thinking' if enable_thinking else '') }}
  {%- for cue in CUES if cue == word %}<|{{ cue }}|>{% else %}<|{{ CUES[0] }}|>{% endfor %}
{%- endif %}"""


def write_scripted_model(folder, scripts):
    """Each cue of `scripts` is followed by its pieces and the end. No piece may come twice."""
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens(["<|turn|>", *(f"<|{cue}|>" for cue in scripts)])
    tokenizer.add_tokens([piece for pieces in scripts.values() for piece in pieces])
    shape = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    shape |= {"vocab_size": tokenizer.get_vocab_size(), "max_position_embeddings": 131072}
    write_random_model(folder, tokenizer=tokenizer, eos_token_id=256, **shape)

    weights = load_file(folder / "model.safetensors")
    weights = {name: torch.full_like(w, int("norm" in name)) for name, w in weights.items()}
    chains = ([f"<|{cue}|>", *pieces, END] for cue, pieces in scripts.items())
    links = [map(tokenizer.token_to_id, pair) for chain in chains for pair in pairwise(chain)]
    for channel, (token, following) in enumerate(links):
        weights["model.embed_tokens.weight"][token, channel] = 1
        weights["lm_head.weight"][following, channel] = 10
    save_file(weights, folder / "model.safetensors")
    (folder / "chat_template.jinja").write_text(TEMPLATE.replace("CUES", json.dumps([*scripts])))
    return folder


def events_of(response):
    """Of a stream whose events are named by their data's type."""
    assert response.status_code == 200, response.text
    events = []
    for text in response.text.removesuffix("\n\n").split("\n\n"):
        name, data = text.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events
