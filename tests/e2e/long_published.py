"""The published checkpoints that are too large for CI, and long positions, against transformers."""

import pytest
from tokenizers import Tokenizer

from support.models import GRANITE_128K, GRANITE_350M, SMOLLM3, download
from support.texts import LICENCES
from support.yardsticks import check_dense

PROMPT_TOKENS = {GRANITE_350M: 8200, GRANITE_128K: 530, SMOLLM3: 270}


@pytest.mark.parametrize("name", PROMPT_TOKENS)
def test_logprobs_are_as_close_to_float32_as_transformers_bf16(name):
    model, length = download(name), PROMPT_TOKENS[name]
    text = (LICENCES / "GPL-3").read_text() + (LICENCES / "MPL-2.0").read_text()
    tokens = Tokenizer.from_file(f"{model}/tokenizer.json").encode(text).ids
    assert len(tokens) > length + 48
    check_dense(model, tokens[:length], tokens[length : length + 48])
