"""Simulates ways of scaling int8 KV on a SmolLM2 checkpoint, and prints each one's KL from bf16.

Everything but the stored keys and values is in float32. See docs/int8.md.
"""

import argparse
import json
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from tokenizers import Tokenizer
from torch.nn.functional import scaled_dot_product_attention, silu

SIZE, HALF = 64, 32  # of a head
SCHEMES = ["f32", "row", "key", "hadamard", "key+hadamard", "balance+hadamard"]
PLANTS = ["none", "gain", "key-bias", "both-biases"]

HADAMARD = torch.ones(1, 1)
while len(HADAMARD) < SIZE:
    HADAMARD = torch.kron(torch.tensor([[1, 1], [1, -1]]) / 2**0.5, HADAMARD)


def through_int8(rows):
    scale = rows.abs().amax(-1, keepdim=True) / 127
    return (rows / scale).round() * scale


def stored(scheme, q, k, v, query_sizes, key_sizes):
    """Each is [head, token, channel]."""
    if scheme == "f32":
        return q, k, v
    if scheme == "bf16":
        return q, k.bfloat16().float(), v.bfloat16().float()
    if scheme.startswith(("key", "balance")):
        wanted = key_sizes if scheme.startswith("key") else (key_sizes / query_sizes).sqrt()
        factors = 2 ** wanted.log2().round()
        q, k = q * factors.repeat_interleave(len(q) // len(k), 0), k / factors
    if scheme.endswith("hadamard"):
        q, k = q @ HADAMARD, k @ HADAMARD
    return q, through_int8(k), through_int8(v)


def planted(plant, layer, wq, wk):
    """The matrices and biases of queries and keys, with constructed outliers."""
    bq, bk = torch.zeros(len(wq)), torch.zeros(len(wk))
    if plant == "gain":
        wq.view(-1, SIZE, wq.shape[1])[:, [5, 20, 29, 37, 52, 61]] /= 32
        wk.view(-1, SIZE, wk.shape[1])[:, [5, 20, 29, 37, 52, 61]] *= 32
    if plant in ("key-bias", "both-biases") and layer % 4 == 0:
        bk[31::SIZE], bk[62::SIZE] = 128, -96
    if plant == "both-biases" and layer % 4 == 0:
        bq[31::SIZE], bq[62::SIZE] = 12, -8
    return (wq, bq), (wk, bk)


def logprobs(config, weights, tokens, plant, scheme):
    """After every second token."""
    angles = torch.arange(len(tokens))[:, None] * config["rope_theta"] ** -(
        torch.arange(HALF) / HALF
    )

    def norm(x, name):
        return torch.rms_norm(x, x.shape[-1:], weight(name), config["rms_norm_eps"])

    def weight(name):
        return weights[f"model.{name}.weight"].to(torch.float32, copy=True)

    def heads(x):
        return x.view(len(tokens), -1, SIZE).transpose(0, 1)

    def turned(x):
        pairs = torch.complex(*x.split(HALF, -1)) * torch.exp(1j * angles)
        return torch.cat([pairs.real, pairs.imag], -1)

    def sizes(matrix, bias, gain):
        squares = (matrix * gain).square().sum(1) + bias.square()
        pairs = squares.view(config["num_key_value_heads"], -1, HALF).mean(1, keepdim=True)
        return pairs.sqrt().repeat(1, 1, 2)

    x = weight("embed_tokens")[tokens]
    for layer in range(config["num_hidden_layers"]):
        at = f"layers.{layer}."
        wq, wk, wv, wo = (weight(f"{at}self_attn.{part}_proj") for part in "qkvo")
        both = planted(plant, layer, wq, wk)
        h = norm(x, at + "input_layernorm")
        q, k = (turned(heads(h @ matrix.T + bias)) for matrix, bias in both)
        estimates = (sizes(*each, weight(at + "input_layernorm")) for each in both)
        parts = (part[None] for part in stored(scheme, q, k, heads(h @ wv.T), *estimates))
        attended = scaled_dot_product_attention(*parts, is_causal=True, enable_gqa=True)[0]
        x = x + attended.transpose(0, 1).flatten(1) @ wo.T
        h = norm(x, at + "post_attention_layernorm")
        gate, up, down = (weight(f"{at}mlp.{part}_proj") for part in ("gate", "up", "down"))
        x = x + (silu(h @ gate.T) * (h @ up.T)) @ down.T
    return (norm(x[::2], "norm") @ weight("embed_tokens").T).log_softmax(-1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("num_tokens", type=int)
    parser.add_argument("--plant", choices=PLANTS, default="none")
    parser.add_argument("--schemes", choices=SCHEMES, nargs="+", default=SCHEMES)
    args = parser.parse_args()
    config = json.loads(Path(hf_hub_download(args.model, "config.json")).read_text())
    weights = load_file(hf_hub_download(args.model, "model.safetensors"))
    tokenizer = Tokenizer.from_file(hf_hub_download(args.model, "tokenizer.json"))
    text = args.text.read_text()[50_000:70_000]  # past a book's front matter
    tokens = tokenizer.encode(text).ids[: args.num_tokens]
    bf16 = logprobs(config, weights, tokens, args.plant, "bf16")
    for scheme in args.schemes:
        ours = logprobs(config, weights, tokens, args.plant, scheme)
        print(f"{scheme:20}{(bf16.exp() * (bf16 - ours)).sum(-1).mean():.5f}")


if __name__ == "__main__":
    main()
