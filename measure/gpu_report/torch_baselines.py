"""Times PyTorch's attention and matrix products in a model's shape: torch_baselines.py CONFIG.json

Prints JSON. The GPU report sets these figures beside the server's own, from the same run.
"""

import json
import statistics
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import linear, scaled_dot_product_attention

CONTEXTS = (8192, 32768, 131072)
PRODUCT_ROWS = (1, 8, 16, 64, 2048)
BACKENDS = (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION)
ROTATED_BYTES = 1 << 30  # of weights, so that none is read from the cache


def random(*shape: int) -> torch.Tensor:
    return torch.randn(*shape, device="cuda", dtype=torch.bfloat16)


def seconds(work: Callable[[], object]) -> float:
    """The median of three replays of a graph, which leaves out the cost of launching."""
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    times = []
    for _ in range(3):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3)
    return float(statistics.median(times))


def attention(config: dict[str, int], context: int, is_prefill: bool) -> dict[str, Any]:
    heads, kv_heads, size = (
        config[key] for key in ("num_attention_heads", "num_key_value_heads", "head_dim")
    )
    keys, values = random(1, kv_heads, context, size), random(1, kv_heads, context, size)
    queries = random(1, heads, context if is_prefill else 1, size)
    attend = partial(
        scaled_dot_product_attention, queries, keys, values, is_causal=is_prefill, enable_gqa=True
    )
    # A single short call would run at a higher clock than the GPU can keep.
    repeats = max(max(CONTEXTS) ** 2 // context**2 // 2, 1) if is_prefill else 20
    times = {}
    for backend in BACKENDS:
        try:
            with sdpa_kernel(backend):
                times[backend.name] = seconds(lambda: [attend().shape for _ in range(repeats)])
        except RuntimeError as error:
            print(f"{backend.name} cannot run: {error}", file=sys.stderr)
    best = min(times, key=times.__getitem__)
    pairs = context * (context + 1) / 2 if is_prefill else context
    return {
        "step": "prefill" if is_prefill else "slow",
        "kernel": "attention",
        "context": context,
        "rows": context if is_prefill else 1,
        "backend": best,
        "seconds": times[best] / repeats,
        "flops": 4 * heads * size * pairs,
        "bytes": 2 * keys.nbytes,
    }


def product(name: str, outputs: int, inputs: int, rows: int) -> dict[str, Any]:
    matrices = random(max(ROTATED_BYTES // (2 * outputs * inputs), 2), outputs, inputs)
    given = random(rows, inputs)
    return {
        "kernel": name,
        "rows": rows,
        "seconds": seconds(lambda: [linear(given, one).shape for one in matrices]) / len(matrices),
        "flops": 2 * rows * outputs * inputs,
        "bytes": matrices[0].nbytes,
    }


def main() -> None:
    config = json.loads(Path(sys.argv[1]).read_text())
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    queries = config["num_attention_heads"] * config["head_dim"]
    shapes = {
        "query, key and value": (
            queries + 2 * config["num_key_value_heads"] * config["head_dim"],
            hidden,
        ),
        "attention's output": (hidden, queries),
        "gate and up": (2 * inner, hidden),
        "down": (hidden, inner),
    }
    rows = [attention(config, context, kind) for kind in (True, False) for context in CONTEXTS]
    rows += [product(name, *shapes[name], count) for count in PRODUCT_ROWS for name in shapes]
    print(json.dumps({"torch": torch.__version__, "rows": rows}))


if __name__ == "__main__":
    main()
