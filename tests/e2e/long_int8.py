"""The figures of docs/int8.md: the KL of int8 from bf16, on larger models and more text.

SFI_TEST_TEXT names a text to read in place of the manual.
"""

import os
import shutil
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer

from support.models import REAL_MODELS, download, edit_config, edit_weights
from support.processes import ROOT
from support.yardsticks import MOST_KL, mean_kl

SMALLEST = REAL_MODELS[0]
PROMPT_TOKENS = dict.fromkeys(REAL_MODELS, 2048) | {
    SMALLEST: 7680,
    "HuggingFaceTB/SmolLM2-360M-Instruct": 2048,
    "HuggingFaceTB/SmolLM2-1.7B-Instruct": 1024,
}
FORCED_TOKENS = 128


def check(model, length):
    named = os.environ.get("SFI_TEST_TEXT")
    files = [Path(named)] if named else sorted((ROOT / "docs").glob("*.md"))
    text = "".join(file.read_text() for file in files)[-100_000:]
    tokens = Tokenizer.from_file(f"{model}/tokenizer.json").encode(text).ids
    assert 0 < mean_kl(model, tokens[:length], tokens[length:][:FORCED_TOKENS]) < MOST_KL


@pytest.mark.parametrize("name", PROMPT_TOKENS)
def test_real_checkpoint(name):
    check(download(name), PROMPT_TOKENS[name])


def test_a_real_checkpoint_with_constructed_outliers(tmp_path):
    """The gains and the key biases of tests/tools/int8_schemes.py, together."""

    def plant(weights):
        for layer in range(30):
            prefix = f"model.layers.{layer}.self_attn."
            for part, gain in (("q", 1 / 32), ("k", 32), ("v", 1)):
                matrix = weights[f"{prefix}{part}_proj.weight"]
                matrix.view(-1, 64, matrix.shape[1])[:, [5, 20, 29, 37, 52, 61]] *= gain
                weights[f"{prefix}{part}_proj.bias"] = torch.zeros(len(matrix), dtype=matrix.dtype)
            if layer % 4 == 0:
                weights[f"{prefix}k_proj.bias"].view(-1, 64)[:, 31] = 128
                weights[f"{prefix}k_proj.bias"].view(-1, 64)[:, 62] = -96

    model = shutil.copytree(download(SMALLEST), tmp_path / "model")
    edit_weights(model, plant)
    edit_config(model, model_type="qwen2", architectures=["Qwen2ForCausalLM"])
    check(model, 2048)
