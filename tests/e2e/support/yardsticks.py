"""How close the whole engine must be to transformers, and int8 to bf16."""

import random

from support.oracle import Yardstick
from support.replay import replay

MOST_KL = 0.01
DENSE = {"mode": "dense"}
TOKENS = random.Random(0).choices(range(256), k=632)
PROMPT, FORCED = TOKENS[:600], TOKENS[600:]


def check_dense(model, prompt=PROMPT, forced=FORCED, runs=((2, None),)):
    yardstick = Yardstick(model, prompt, forced)
    for ranks, device in runs:
        assert yardstick.accepts(replay(model, prompt, forced, DENSE, ranks, device).logprobs)


def mean_kl(model, prompt, forced, ranks=1, device=None):
    """Of int8's distributions from bf16's, in nats."""
    bf16, int8 = (
        replay(model, prompt, forced, DENSE, ranks, device, kv_dtype).logprobs.double()
        for kv_dtype in ("bf16", "int8")
    )
    each = (bf16.exp() * (bf16 - int8)).sum(-1)
    print(f"KL: mean {each.mean():.5f}, largest {each.max():.4f}")
    return each.mean().item()
