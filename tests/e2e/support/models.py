"""Published checkpoints, and small random ones written by transformers."""

import json
import re
from pathlib import Path

import httpx2
import pytest
import torch
from huggingface_hub import hf_hub_download, model_info
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from support.probe import byte_tokenizer

REAL_MODELS = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "Qwen/Qwen3-0.6B",
    "Qwen/Qwen2.5-0.5B-Instruct",
]

NEEDED_FILE = re.compile(r"(\w*config|tokenizer)\.json|chat_template\.jinja|model.*\.safetensors.*")

SHAPE = {
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "head_dim": 64,
    "vocab_size": 257,
    "max_position_embeddings": 8192,
    "bos_token_id": None,
    "eos_token_id": None,
}


def download(name):
    """File by file, as `sfi` does it: some mirrors cannot list a tree for `snapshot_download`."""
    try:
        files = [file.rfilename for file in model_info(name).siblings]
        paths = [hf_hub_download(name, file) for file in files if NEEDED_FILE.fullmatch(file)]
    except (OSError, httpx2.TransportError) as error:
        pytest.skip(f"{name} does not download here: {type(error).__name__}")
    return str(Path(paths[0]).parent)


def write_random_model(
    folder, model_type="llama", dtype=torch.bfloat16, shard_size="1GB", tokenizer=None, **changes
):
    """Every norm and bias is random too, and attention is sharp enough for positions to matter."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **(SHAPE | changes)))
    with torch.no_grad():
        for name, tensor in model.named_parameters():
            gain = 2 if "q_proj" in name or "q_norm" in name or "lm_head" in name else 1
            if "norm" in name:
                tensor.uniform_(0.7 * gain, 1.3 * gain)
            else:
                tensor.normal_(0, 0.3 if "bias" in name else gain * tensor.shape[-1] ** -0.5)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    (tokenizer or byte_tokenizer()).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"})
    )
    return folder


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, edit):
    weights = load_file(folder / "model.safetensors")
    edit(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
