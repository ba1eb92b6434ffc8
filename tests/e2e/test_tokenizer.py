"""Token ids equal those of `tokenizers`.

SFI_TEST_TEXTS may name a folder of further .txt files, such as books, to compare on.
"""

import json
import os
import random
import unicodedata
from pathlib import Path

import pytest
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

from support.models import GRANITE_128K, GRANITE_350M, SMOLLM3, download, write_random_model
from support.probe import byte_tokenizer
from support.processes import ROOT, Server

# The patterns of Qwen's and Llama 3's tokenizers differ only in how many digits they join.
PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}DIGITS"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# gpt-oss's pattern, from tiktoken's o200k_base, also splits words where their case changes.
O200K_PATTERN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SPECIALS = ["<|begin|>", "<|end|>", "<|end|>more"]
EDGES = [
    *" \n\r\t\x0b\x1c\x85\xa0\u180e\u2028\u200b\u3000\ufeff\0ſK",
    "'s",
    "'LL",
    "'ſ",
    "  ",
    "123",
]
EDGES += [
    *SPECIALS,
    "<|end",
    "<tool>",
    "[pad]",
    "é!",
    "e\u0301!",
    "\u1100",
    "\u1161",
    "\u11a7",
    "가",
]


def unicode_14():
    """Assigned characters by category. Python 3.11 has these very tables."""
    if unicodedata.unidata_version != "14.0.0":
        pytest.skip("needs a Python with Unicode 14, which is what PCRE2 10.42 knows")
    groups = {}
    for char in map(chr, range(0x110000)):
        if (category := unicodedata.category(char)) not in ("Cn", "Cs", "Co"):
            groups.setdefault(category, []).append(char)
            if unicodedata.combining(char) or unicodedata.decomposition(char):
                groups.setdefault("normalises", []).append(char)
    return list(groups.values())


def random_text(rng, groups, length):
    pools = [EDGES, "etaoin 'ST.019", *rng.sample(groups, 4)]
    return "".join(rng.choice(rng.choice(pools)) for _ in range(length))


def documents():
    folder = os.environ.get("SFI_TEST_TEXTS")
    paths = [*ROOT.glob("docs/*.md"), *(Path(folder).glob("*.txt") if folder else [])]
    return {path.name: path.read_bytes().decode() for path in sorted(paths)}


def train(style):
    """A tokenizer built as that family's is, with merges that join characters of every kind."""
    tokenizer = Tokenizer(models.BPE(ignore_merges=style in ("llama3", "o200k")))
    if style == "gpt2":
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.Digits(), pre_tokenizers.ByteLevel(add_prefix_space=True)]
        )
    else:
        pattern = PATTERN.replace("DIGITS", "{1,3}" if style == "llama3" else "")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Split(
                    Regex(O200K_PATTERN if style == "o200k" else pattern), "isolated"
                ),
                pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        )
    if style == "qwen":
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.decoder = decoders.ByteLevel()
    rng, groups = random.Random(1), unicode_14()
    corpus = [random_text(rng, groups, 200) for _ in range(1000)]
    corpus += [path.read_text() for path in sorted(ROOT.glob("docs/*.md"))]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=6000, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([*corpus, "\n" * 500, "ab" * 500], trainer)
    tokenizer.add_special_tokens(SPECIALS)
    tokenizer.add_tokens(["<tool>", "é!", AddedToken("[pad]", lstrip=True, rstrip=True)])
    if style == "llama3":
        begin = [(SPECIALS[0], tokenizer.token_to_id(SPECIALS[0]))]
        template = processors.TemplateProcessing(f"{SPECIALS[0]} $A", special_tokens=begin)
        tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), template])
    return tokenizer


def train_with_marks(style):
    """As SentencePiece's tokenizers are converted. Rare characters fall back to their bytes."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    rng, groups = random.Random(1), unicode_14()
    corpus = [random_text(rng, groups, 200) for _ in range(300)]
    corpus += [path.read_text() for path in sorted(ROOT.glob("docs/*.md"))]
    trainer = trainers.BpeTrainer(vocab_size=4000, limit_alphabet=500, show_progress=False)
    tokenizer.train_from_iterator([*corpus, "\n" * 500], trainer)
    model = json.loads(tokenizer.to_str())["model"]
    merges = [("▁", "▁"), ("e", "▁"), ("e▁", "t"), *map(tuple, model["merges"])]
    more = ["▁▁", "e▁", "e▁t", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {token: id_ for id_, token in enumerate(dict.fromkeys([*model["vocab"], *more]))}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True, fuse_unk=True))
    marking = normalizers.Replace(" ", "▁")
    if style == "gemma":
        tokenizer.normalizer = marking
        tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    elif style == "prepend":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), marking])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=style, split=False)
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    tokenizer.add_special_tokens(SPECIALS)
    tokenizer.add_tokens(
        [AddedToken("[pad]", lstrip=True, rstrip=True, normalized=False), "<tool>"]
    )
    return tokenizer


def compare(folder):
    theirs = Tokenizer.from_file(f"{folder}/tokenizer.json")
    rng, groups = random.Random(0), unicode_14()
    every_char = [char for group in groups for char in group]
    texts = documents() | {
        "empty": "",
        "newlines": "\n" * 50_000,
        "letters": "".join(rng.choices("etaoinab", k=200_000)),
        "capitals": "A" * 100_000 + "中B" * 5000,
        "cases": "camelCase HTTPServer I'M don'T ǅaʰB a/b;\n//c",
        "spaces": " " * 100_000 + "x",
        "marks": "a" + "\u0301\u0323" * 5000,
        "every character": "".join(f"a{c}1{c} {c}" for c in every_char),
    }
    texts |= {f"random {i}": random_text(rng, groups, 300) for i in range(500)}
    with Server(folder) as server:
        for name, text in texts.items():
            ours, expected = server.post("/tokenize", prompt=text), theirs.encode(text).ids
            agrees = ours["tokens"] == expected  # a diff of long lists takes pytest minutes
            assert agrees, f"{name}: {text[:300]!r}"
            assert ours["count"] == len(expected)
        bare = server.post("/tokenize", prompt="hi", add_special_tokens=False)
        assert bare["tokens"] == theirs.encode("hi", add_special_tokens=False).ids
        for _ in range(20):
            ids = rng.choices(range(theirs.get_vocab_size()), k=500)
            decoded = theirs.decode(ids, skip_special_tokens=False)
            assert server.post("/detokenize", tokens=ids)["prompt"] == decoded


@pytest.mark.heavy
@pytest.mark.parametrize("style", ["gpt2", "qwen", "llama3", "o200k"])
def test_trained_tokenizer(tmp_path, style):
    compare(write_random_model(tmp_path, tokenizer=train(style), vocab_size=6100))


@pytest.mark.parametrize("style", ["gemma", "prepend", "first", "always"])
def test_a_tokenizer_with_byte_fallback(tmp_path, style):
    theirs, rng, groups = train_with_marks(style), random.Random(0), unicode_14()
    texts = [random_text(rng, groups, 100) for _ in range(200)]
    texts += ["", " ", "▁a", "a <tool>", "<tool> a", "<0x41>", (ROOT / "README.md").read_text()]
    with Server(write_random_model(tmp_path, tokenizer=theirs, vocab_size=4400)) as server:
        for text in texts:
            assert server.post("/tokenize", prompt=text)["tokens"] == theirs.encode(text).ids, text
        ids = theirs.encode(texts[-1] + "\U0001f40b<|end|>").ids
        assert server.post("/detokenize", tokens=ids)["prompt"] == theirs.decode(ids, False)


def test_real_tokenizer(real_model):
    compare(real_model)


@pytest.mark.long
@pytest.mark.parametrize("name", [GRANITE_350M, GRANITE_128K, SMOLLM3])
def test_the_tokenizers_of_larger_models(name):
    compare(download(name))


@pytest.mark.parametrize("invert", [False, True])
def test_a_split_that_removes(tmp_path, invert):
    tokenizer = byte_tokenizer()
    split = pre_tokenizers.Split(Regex("[a-z]+"), "removed", invert=invert)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, tokenizer.pre_tokenizer])
    with Server(write_random_model(tmp_path, tokenizer=tokenizer)) as server:
        for text in ("one, two", "1 a 2", "abc", "123"):
            assert server.post("/tokenize", prompt=text)["tokens"] == tokenizer.encode(text).ids
