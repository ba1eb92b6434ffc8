"""Published checkpoints, and small random ones written by transformers."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import hf_hub_download, model_info
from huggingface_hub.errors import HfHubHTTPError
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from support.probe import byte_tokenizer

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"
GRANITE_350M = "ibm-granite/granite-4.0-350m"
GRANITE_128K = "ibm-granite/granite-3.1-1b-a400m-instruct"
# Some mirrors of the Hub refuse these. Any other failure to download fails its test.
MAY_BE_REFUSED = ["Qwen/Qwen3-0.6B", "Qwen/Qwen2.5-0.5B-Instruct"]
REAL_MODELS = [SMOLLM2, *MAY_BE_REFUSED]

SETTINGS_FILE = re.compile(r"(\w*config|tokenizer|special_tokens_map)\.json|chat_template\.jinja")
WEIGHTS_FILE = re.compile(r"model.*\.safetensors.*")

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
ADD_ONE = ("gemma3", "qwen3_5", "qwen3_next")  # to the weights of their norms


def download(name, weights=True):
    """File by file, as `sfi` does it: some mirrors cannot list a tree for `snapshot_download`."""
    try:
        paths = [
            hf_hub_download(name, file)
            for file in (sibling.rfilename for sibling in model_info(name).siblings)
            if SETTINGS_FILE.fullmatch(file) or (weights and WEIGHTS_FILE.fullmatch(file))
        ]
    except HfHubHTTPError as error:
        if name in MAY_BE_REFUSED and error.response.status_code in (401, 403, 404):
            pytest.skip(f"the Hub refuses {name}")
        raise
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
                is_added_to_one = model_type.startswith(ADD_ONE) and "linear_attn" not in name
                tensor.uniform_(0.7 * gain, 1.3 * gain).sub_(int(is_added_to_one))
            elif "A_log" in name:  # from heads that remember a few tokens to those that keep most
                tensor.copy_(torch.linspace(-6, -1, len(tensor)))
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


def is_router(name):
    return name.endswith("mlp.gate.weight") or ".router." in name


def space_out_routers(folder, count):
    """Routers read channels in which each token spaces the experts out, and no layer writes."""
    for file in sorted(folder.glob("*.safetensors")):
        weights = load_file(file)
        for name, tensor in weights.items():
            if "embed_tokens" in name:
                tensor[:, :count] = (torch.rand(len(tensor), count).argsort() - count / 2) / 16
            elif re.search("o_proj|out_proj|down_proj|output_linear", name):
                (tensor[:, :count] if tensor.dim() == 3 else tensor[:count]).zero_()
            elif "post_attention_layernorm" in name:
                tensor[:count] = 1
            elif is_router(name):
                tensor.copy_(3 * torch.eye(*tensor.shape)[torch.randperm(count)])
        save_file(weights, file, {"format": "pt"})
    return folder


def rounded_copy(model, folder, columns=lambda _name, size: [size]):
    """With each matrix as `--weight-dtype int8` rounds it. `columns` gives the members' widths."""

    def rounded(part):
        scales = part.abs().amax(-1, keepdim=True) / 127
        steps = (part / scales).nan_to_num()  # a row may be all zeros
        return (steps + steps.sign() / 2).trunc() * scales

    def round_rows(weights):
        for name, tensor in weights.items():
            if tensor.dim() < 2 or is_router(name) or re.search("conv1d|expert_gate|_bias", name):
                continue
            parts = tensor.float().split(columns(name, tensor.shape[-1]), -1)
            weights[name] = torch.cat([rounded(part) for part in parts], -1)

    edit_weights(shutil.copytree(model, folder), round_rows)
    return folder
