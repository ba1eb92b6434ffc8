"""The readers of strangers' files, under libFuzzer, ASan and UBSan.

Each runs for SFI_FUZZ_SECONDS (600). Corpora and failing inputs stay in build-fuzz/, so a later run
carries on from them.
"""

import json
import os
import subprocess

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

from support.processes import ROOT

BUILD = ROOT / "build-fuzz"
SECONDS = int(os.environ.get("SFI_FUZZ_SECONDS", 600))
SEPARATOR = "\n====\n"  # between the parts of an input, as in tests/fuzz/target.h


def template_seeds():
    call = {"function": {"name": "f", "arguments": {"z": "é<", "a": 1}}}
    messages = [{"role": "user", "content": " hi"}, {"role": "assistant", "tool_calls": [call]}]
    chat = {"messages": messages, "tools": [call], "bos_token": "<s>", "eos_token": "</s>"}
    for path in sorted((ROOT / "tests/jinja/templates").glob("*.jinja")):
        yield [path.read_text(), json.dumps(chat)]
    small = {"n": 3, "s": " Héllo w", "xs": [3, 1, 2], "d": {"z": "é", "a": 1}, "nothing": None}
    small |= {"huge": [2**64], "people": [{"name": "b", "age": 4}]}
    for snippet in (ROOT / "tests/jinja/snippets.txt").read_text().splitlines():
        yield [snippet, json.dumps(small)]


def tokenizer_seeds():
    text = "aaab it's 12 ~<|end|>\u0301 <think>\n\n~e\u0323\u0301 <｜User｜>~\u1100\u1161\u11a8 😀"
    yield [text]
    vocabulary = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "aa", "aab"]
    merges = [("a", "a"), ("aa", "b")]
    tokenizer = Tokenizer(models.BPE({word: i for i, word in enumerate(vocabulary)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    yield [text, tokenizer.to_str()]
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(r" ?\p{L}+|\p{N}{1,3}|\s+(?!\S)"), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.add_tokens([AddedToken("<|end|>", special=True, lstrip=True, rstrip=True), "<think>"])
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<|end|> $A", special_tokens=[("<|end|>", len(vocabulary))]
    )
    yield [text, tokenizer.to_str()]


def checkpoint_seeds():
    size = 32
    config = {"model_type": "llama", "num_hidden_layers": 1, "num_attention_heads": 1}
    config |= dict.fromkeys(["hidden_size", "intermediate_size", "vocab_size"], size)
    config |= {"max_position_embeddings": 64, "tie_word_embeddings": True, "eos_token_id": [1]}
    projections = [f"self_attn.{x}" for x in "qkvo"] + [f"mlp.{x}" for x in ("gate", "up", "down")]
    shapes = {f"layers.0.{name}_proj": [size, size] for name in projections}
    shapes |= {f"layers.0.{name}_layernorm": [size] for name in ("input", "post_attention")}
    shapes |= {"embed_tokens": [size, size], "norm": [size]}
    # The tensors overlap, which keeps the input short.
    header = {
        f"model.{name}.weight": {
            "dtype": "BF16",
            "shape": shape,
            "data_offsets": [0, 2 * size ** len(shape)],
        }
        for name, shape in shapes.items()
    }
    index = json.dumps({"weight_map": dict.fromkeys(header, "shard.safetensors")})
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
    llama3 = yarn | {"rope_type": "llama3", "low_freq_factor": 1, "high_freq_factor": 4}
    for scaling, shards in [(None, ""), (yarn, index), (llama3, "")]:
        settings = json.dumps(config | {"rope_scaling": scaling, "top_p": 0.9})
        yield [settings, json.dumps(header), shards, "0" * 2 * size * size]


SEEDS = {"checkpoint": checkpoint_seeds, "template": template_seeds, "tokenizer": tokenizer_seeds}


@pytest.fixture(scope="module")
def build():
    settings = {
        "CMAKE_C_COMPILER": "clang-19",
        "CMAKE_CXX_COMPILER": "clang++-19",
        "CMAKE_CXX_FLAGS": "-O1 -g1 -fsanitize=fuzzer-no-link -D_GLIBCXX_ASSERTIONS",
        "SFI_CUDA": "OFF",
        "SFI_FUZZ": "ON",
    }
    flags = [f"-D{name}={value}" for name, value in settings.items()]
    subprocess.run(["cmake", "--preset", "sanitize", "-B", BUILD, *flags], cwd=ROOT, check=True)
    targets = [f"sfi_fuzz_{name}" for name in SEEDS]
    jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL", str(os.cpu_count()))
    subprocess.run(["cmake", "--build", BUILD, "-j", jobs, "--target", *targets], check=True)


@pytest.mark.usefixtures("build")
@pytest.mark.parametrize("name", SEEDS)
def test_no_input_crashes_hangs_or_leaks(name):
    corpus = BUILD / "corpus" / name
    corpus.mkdir(parents=True, exist_ok=True)
    for number, parts in enumerate(SEEDS[name]()):
        (corpus / f"seed-{number}").write_text(SEPARATOR.join(parts))
    flags = [f"-max_total_time={SECONDS}", "-timeout=20", f"-artifact_prefix={BUILD}/{name}-"]
    result = subprocess.run(
        [BUILD / f"sfi_fuzz_{name}", *flags, corpus], capture_output=True, errors="replace"
    )
    (BUILD / f"{name}.log").write_text(result.stderr)
    assert result.returncode == 0, result.stderr[-6000:]
