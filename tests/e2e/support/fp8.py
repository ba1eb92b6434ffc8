"""Checkpoints in FP8, in the layouts that are published, each with its dequantised copy."""

import re
import shutil

import torch
from safetensors.torch import load_file, save_file

from support.models import edit_config, is_router


def compressed(strategy, **more):
    weights = {"type": "float", "num_bits": 8, "symmetric": True, "strategy": strategy} | more
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": groups,
    }


# The config, the ending of a scale's name, and its block, where None is the whole side.
LAYOUTS = {
    "blocks": ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "_scale_inv", (128, 128)),
    "small blocks": (
        {"quant_method": "fp8", "weight_block_size": [16, 32]},
        "_scale_inv",
        (16, 32),
    ),
    "tensor": ({"quant_method": "fp8", "weight_block_size": None}, "_scale_inv", (None, None)),
    "compressed tensor": (compressed("tensor"), "_scale", (None, None)),
    "compressed channels": (compressed("channel"), "_scale", (1, None)),
    "compressed blocks": (compressed("block", block_structure=[48, 64]), "_scale", (48, 64)),
}


def quantise(matrix, block, scale_type):
    """The elements, their scales, and the products. Scales are far apart from block to block."""
    *stack, rows, columns = matrix.shape
    height, width = block[0] or rows, block[1] or columns
    padded = torch.nn.functional.pad(matrix.float(), (0, -columns % width, 0, -rows % height))
    blocks = padded.reshape(*stack, -1, height, padded.shape[-1] // width, width)
    largest = blocks.abs().amax((-3, -1), keepdim=True).clamp(min=1e-9)
    scales = (largest / 448 * (1 + 7 * torch.rand(largest.shape))).to(scale_type)
    elements = (blocks / scales.float()).clamp(-448, 448).to(torch.float8_e4m3fn)

    def unpadded(tensor):
        return tensor.reshape(padded.shape)[..., :rows, :columns].contiguous()

    grid = scales.squeeze((-3, -1))
    if block == (None, None):
        grid = grid.reshape(stack)
    return unpadded(elements), grid, unpadded(elements.float() * scales.float())


def is_usually_quantised(name):
    return ".layers." in name and not is_router(name) and not re.search("conv1d|_[ab]+\\.", name)


def write_fp8(model, folder, layout="blocks", takes=is_usually_quantised, copy_type=torch.float32):
    """Returns the folders of the FP8 checkpoint, and of its dequantised copy."""
    config, ending, block = LAYOUTS[layout]
    torch.manual_seed(0)
    others = shutil.ignore_patterns("*.safetensors*")
    fp8, copy = (shutil.copytree(model, folder / name, ignore=others) for name in ("fp8", "copy"))
    small, wide = {}, {}
    for file in sorted(model.glob("*.safetensors")):
        for name, tensor in load_file(file).items():
            small[name] = wide[name] = tensor
            if tensor.dim() > 1 and takes(name):
                scale_type = torch.bfloat16 if "compressed" in layout else torch.float32
                small[name], small[name + ending], products = quantise(tensor, block, scale_type)
                wide[name] = products.to(copy_type)
    save_file(small, fp8 / "model.safetensors", {"format": "pt"})
    save_file(wide, copy / "model.safetensors", {"format": "pt"})
    edit_config(fp8, quantization_config=config)
    return fp8, copy
