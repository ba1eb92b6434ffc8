"""The keys of a checkpoint's files change our output as they change transformers'."""

import json
import re
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from support.models import edit_config, edit_weights, write_random_model
from support.oracle import Yardstick
from support.processes import EMULATED, Server, only_error, run
from support.replay import DEVICES
from support.yardsticks import DENSE, PROMPT, check_dense

TEA = list(b"Tea")


@pytest.fixture
def model(random_model, tmp_path):
    return shutil.copytree(random_model, tmp_path / "model")


def write(folder, name, **keys):
    (folder / name).write_text(json.dumps(keys))


def theirs(folder, prompt=TEA, **options):
    network = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return network.generate(torch.tensor([prompt]), **options)[0, len(prompt) :].tolist()


def ours(server, prompt=TEA, **fields):
    return server.post("/v1/completions", prompt=prompt, sfi={"trace": True}, **fields)["sfi"][
        "token_ids"
    ]


@pytest.mark.parametrize("stored", ["another head", "the same head", "only the head"])
def test_a_tied_checkpoint_that_stores_its_head(model, stored):
    def edit(weights):
        if stored == "the same head":
            weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
        if stored == "only the head":
            del weights["model.embed_tokens.weight"]

    edit_config(model, tie_word_embeddings=True)
    edit_weights(model, edit)
    check_dense(model, PROMPT[:20])


def test_the_original_length_at_the_top_of_the_config(model):
    yarn = {"rope_type": "yarn", "factor": 8.0, "rope_theta": 1e4}
    lengths = {"max_position_embeddings": 4096, "original_max_position_embeddings": 1024}
    edit_config(model, rope_parameters=yarn, **lengths)
    check_dense(model)
    with Server(model) as server:
        assert server.get("/v1/models")["data"][0]["max_model_len"] == 8192


ORIGINAL = {"original_max_position_embeddings": 256}
OWN_SCALING = {
    "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0} | ORIGINAL,
    "yarn": {"factor": 32.0, "beta_fast": 8.0} | ORIGINAL,
    "linear": {"factor": 2.0},
}
RECIPE = '{"rope_type": "yarn", "factor": 4}'


def limit_of(server):
    return server.get("/v1/models")["data"][0]["max_model_len"]


@pytest.mark.parametrize("scheme", OWN_SCALING)
def test_rope_scaling_never_drops_the_checkpoints_own_and_the_remedy_works(model, scheme):
    own = OWN_SCALING[scheme] | {"rope_type": scheme, "rope_theta": 1e4}
    edit_config(model, rope_parameters=own, max_position_embeddings=8192)
    message = only_error(run("run", "--model", model, "--rope-scaling", RECIPE, "x"))
    assert f"own {scheme} scaling" in message
    remedy = re.search("--rope-scaling '(.*)'", message)[1]
    with Server(model) as server:
        limit = limit_of(server)
    with Server(model, "--rope-scaling", remedy) as server:
        assert limit_of(server) == 4 * limit
        reply = server.complete(PROMPT, max_tokens=32, logprobs=0, sfi=DENSE | {"trace": True})
    ids = reply["sfi"]["token_ids"]
    edit_config(model, rope_parameters=own | {"factor": 4 * own["factor"]})
    yardstick = Yardstick(model, PROMPT, ids)
    logprobs = torch.tensor(reply["choices"][0]["logprobs"]["token_logprobs"])
    assert yardstick.accepts(logprobs, yardstick.exact[range(32), ids])


@pytest.mark.parametrize(
    ("own", "scaling", "is_refused"),
    [
        ({"rope_type": "longrope"}, RECIPE, True),
        ({"rope_type": "dynamic", "factor": 2.0}, RECIPE, False),
        ({"rope_type": "linear", "factor": 1.0}, RECIPE, False),
        ({"rope_type": "linear", "factor": 2.0}, '{"rope_type": "default"}', False),
    ],
)
def test_which_scaling_may_be_replaced(model, own, scaling, is_refused):
    edit_config(model, rope_parameters=own)
    result = run("run", "--model", model, "--rope-scaling", scaling, "--max-tokens", 1, "x")
    assert (result.returncode, "would drop" in result.stderr) == (2 * is_refused, is_refused)


def test_do_sample_false_is_greedy_unless_the_request_has_a_temperature(model):
    write(model, "generation_config.json", do_sample=False, temperature=0.7)
    with Server(model) as server:
        assert ours(server, max_tokens=8) == theirs(model, max_new_tokens=8)
        for fields, num_different in (({}, 1), ({"temperature": 2, "seed": 0}, 4)):
            choices = server.post("/v1/completions", prompt=TEA, n=4, **fields)["choices"]
            assert len({choice["text"] for choice in choices}) == num_different


@pytest.mark.parametrize("device", ["cpu", *(["cuda"] if "EmulatedCuda" in DEVICES else [])])
def test_suppressed_tokens_and_bad_words(model, device):
    """Each ban is taken from the answer under the earlier ones, so each has an effect."""
    keys = {"do_sample": False, "max_new_tokens": 10, "suppress_tokens": [10**6]}
    answer = theirs(model, max_new_tokens=10)
    for at, length in ((0, 3), (2, 1), (4, 2)):
        word = (TEA + answer)[len(TEA) + at + 1 - length :][:length]
        if length == 1:
            keys["suppress_tokens"] += word
        else:
            keys["bad_words_ids"] = [*keys.get("bad_words_ids", []), word]
        write(model, "generation_config.json", **keys)
        before, answer = answer, theirs(model)
        assert answer != before
    before, last = keys["bad_words_ids"][-1]
    with Server(model, "--device", device, ranks=2, env=EMULATED) as server:
        for mode in ("exact", "sfi", "dense"):
            assert ours(server, model=f"{model}:{mode}") == answer
        assert ours(server, [before], logit_bias={last: 100})[0] != last
        assert ours(server, [before, 0], logit_bias={last: 100})[0] == last
        suppressed = keys["suppress_tokens"][-1]
        assert suppressed not in ours(server, temperature=1, logit_bias={suppressed: 100})


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_max_length_counts_the_prompt_and_a_request_overrides_it(model, file):
    (model / "generation_config.json").unlink()
    if file == "config.json":
        edit_config(model, max_length=9)
    else:
        write(model, file, max_length=9)
    with Server(model) as server:
        assert ours(server, temperature=0) == theirs(model)
        assert len(ours(server, max_tokens=12)) == 12
        assert len(ours(server, TEA * 3)) == 16


def test_stop_strings_are_the_default_stops(model):
    write(model, "generation_config.json", stop_strings=["oo"])
    fields = {"max_tokens": 4, "logit_bias": {ord("o"): 100}}
    with Server(model) as server:
        assert server.complete("x", **fields)["choices"][0]["text"] == ""
        assert server.complete("x", stop=[], **fields)["choices"][0]["text"] == "oooo"


@pytest.mark.parametrize(
    ("file", "keys"),
    [
        ("generation_config.json", {"num_beams": 4}),
        ("generation_config.json", {"no_repeat_ngram_size": 3}),
        ("generation_config.json", {"sequence_bias": [[[1], 2.0]]}),
        ("generation_config.json", {"min_new_tokens": 5}),
        ("generation_config.json", {"typical_p": 0.5, "do_sample": True}),
        ("generation_config.json", {"cache_implementation": "quantized"}),
        ("generation_config.json", {"bad_words_ids": [[1] * 65]}),
        ("tokenizer_config.json", {"split_special_tokens": True}),
        ("tokenizer_config.json", {"fix_mistral_regex": True}),
        ("tokenizer_config.json", {"add_prefix_space": True, "tokenizer_class": "GPT2Tokenizer"}),
        ("tokenizer_config.json", {"added_tokens_decoder": {"x": {"content": "y"}}}),
    ],
)
def test_a_key_that_is_not_obeyed_is_refused_by_name(model, file, keys):
    write(model, file, **keys)
    message = only_error(run("run", "--model", model, "x"))
    assert file in message
    assert next(iter(keys)) in message


def test_keys_that_change_nothing_are_accepted(model):
    write(model, "generation_config.json", num_beams=1, typical_p=0.5, length_penalty=2.0)
    write(model, "tokenizer_config.json", clean_up_tokenization_spaces=True, add_bos_token=True)
    assert run("run", "--model", model, "--max-tokens", 1, "x").returncode == 0


def listed(content, **flags):
    return {"content": content, "special": True, "normalized": False} | flags


@pytest.mark.parametrize(
    ("keys", "older_file"),
    [
        ({"added_tokens_decoder": {"257": listed("<pad>"), "300": listed("<a>", lstrip=True)}}, {}),
        ({"added_tokens_decoder": {"256": listed("<|endoftext|>", rstrip=True)}}, {}),
        (
            {"added_tokens_decoder": {}, "pad_token": "<pad>", "eos_token": "<a>"},
            {"unk_token": "<b>"},
        ),
        ({"additional_special_tokens": ["<b>", "<a>"], "image_token": "<pad>"}, {}),
        ({"extra_special_tokens": {"tool_token": "<a>"}, "unk_token": "x"}, {}),
        ({"eos_token": "<a>", "add_eos_token": True}, {"pad_token": {"content": "<pad>"}}),
    ],
)
def test_tokens_that_only_the_config_has(tmp_path, keys, older_file):
    model = write_random_model(tmp_path, vocab_size=270)
    write(model, "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast", **keys)
    write(model, "special_tokens_map.json", **older_file)
    text, tokenizer = "x <pad> <a> <b><|endoftext|>  y", AutoTokenizer.from_pretrained(model)
    expected = tokenizer.encode(text)
    assert len(expected) < len(text) - len("<|endoftext|>")
    with Server(model) as server:
        assert server.post("/tokenize", prompt=text)["tokens"] == expected
        assert server.post("/detokenize", tokens=expected)["prompt"] == tokenizer.decode(expected)


def test_a_token_that_the_model_has_no_row_for_stays_text(model):
    write(model, "tokenizer_config.json", pad_token="<pad>")
    with Server(model) as server:
        assert server.post("/tokenize", prompt="<pad>")["tokens"] == list(b"<pad>")
