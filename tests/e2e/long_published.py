"""The published checkpoints that are too large for CI, and long positions, against transformers."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer

from support.fp8 import write_fp8
from support.models import GRANITE_128K, GRANITE_350M, SMOLLM3, download
from support.oracle import Yardstick
from support.processes import run
from support.replay import replay
from support.texts import LICENCES
from support.yardsticks import DENSE, check_dense

PROMPT_TOKENS = {GRANITE_350M: 8200, GRANITE_128K: 530, SMOLLM3: 270}


@pytest.mark.parametrize("name", PROMPT_TOKENS)
def test_logprobs_are_as_close_to_float32_as_transformers_bf16(name):
    model, length = download(name), PROMPT_TOKENS[name]
    text = (LICENCES / "GPL-3").read_text() + (LICENCES / "MPL-2.0").read_text()
    tokens = Tokenizer.from_file(f"{model}/tokenizer.json").encode(text).ids
    assert len(tokens) > length + 48
    check_dense(model, tokens[:length], tokens[length : length + 48])


def test_a_published_model_in_fp8_matches_its_dequantised_copy_in_half_the_memory(tmp_path):
    model = Path(download(GRANITE_350M))
    fp8, copy = write_fp8(model, tmp_path)
    text = (LICENCES / "GPL-3").read_text()
    tokens = Tokenizer.from_file(f"{model}/tokenizer.json").encode(text).ids
    prompt, forced = tokens[:300], tokens[300:348]
    assert Yardstick(copy, prompt, forced).accepts(replay(fp8, prompt, forced, DENSE).logprobs)

    bench = ["bench", "--prefill", 16, "--context", 0, "--repeats", 1, "--json", "--model"]
    before, after = (json.loads(run(*bench, each).stdout)["weight_bytes"] for each in (model, fp8))
    stored = load_file(fp8 / "model.safetensors").values()
    in_bf16 = sum(2 * each.numel() for each in stored if each.dtype == torch.float8_e4m3fn)
    share = 1 - (before - after) / in_bf16
    print(f"the quantised tensors take {share:.1%} of their memory in bf16")
    assert share < 0.55
