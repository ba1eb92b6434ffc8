"""What a random gpt-oss needs beyond the other families, and its experts in MXFP4."""

import shutil

import torch
from transformers.integrations.mxfp4 import FP4_VALUES, convert_moe_packed_tensors

from support.models import edit_config, edit_weights


def make_every_part_matter(folder, count):
    """Sinks take much of each softmax, the clamps bite, and routers are far from ties."""

    def edit(weights):
        for name, tensor in weights.items():
            if name.endswith("sinks"):
                tensor.uniform_(5, 10)
            elif name.endswith("gate_up_proj"):
                tensor.mul_(6)
            elif "down_proj" in name:
                tensor.mul_(1 if "bias" in name else 1 / 32)[..., :count] = 0
            elif "o_proj" in name:
                tensor[:count] = 0
            elif "embed_tokens" in name:
                tensor[:, :count] = (torch.rand(len(tensor), count).argsort() - count / 2) / 16
            elif "post_attention_layernorm" in name:
                tensor[:count] = 1
            elif name.endswith("router.weight"):
                tensor.copy_(3 * torch.eye(*tensor.shape)[torch.randperm(count)])
            elif name.endswith("router.bias"):
                tensor.mul_(0.03)[int(name.split(".")[2])] = -9

    edit_weights(folder, edit)


def to_mxfp4(matrices):
    """From [experts, inputs, outputs] to the published blocks and scales."""
    blocks = matrices.float().transpose(1, 2).unflatten(-1, (-1, 32))
    exponents = (blocks.abs().amax(-1) / 6).log2().ceil().clamp(min=-127)
    steps = blocks / exponents.clamp(min=-126).exp2()[..., None]
    codes = (steps[..., None] - torch.tensor(FP4_VALUES)).abs().argmin(-1).byte()
    return (codes[..., ::2] | codes[..., 1::2] << 4).contiguous(), (
        exponents + 127
    ).byte().contiguous()


def write_mxfp4(model, folder):
    """Returns the quantised checkpoint, and what transformers dequantises it to."""
    packed = {}

    def quantise(weights):
        for name in [name for name in weights if name.endswith("_proj")]:
            packed[name] = to_mxfp4(weights.pop(name))
            weights[name + "_blocks"], weights[name + "_scales"] = packed[name]

    def dequantise(weights):
        weights.update({name: convert_moe_packed_tensors(*pair) for name, pair in packed.items()})

    quantised, copy = (shutil.copytree(model, folder / name) for name in ("mxfp4", "copy"))
    edit_weights(quantised, quantise)
    edit_config(quantised, quantization_config={"quant_method": "mxfp4"})
    edit_weights(copy, dequantise)
    return quantised, copy
