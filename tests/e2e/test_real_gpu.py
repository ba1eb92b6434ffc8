"""What only a real GPU is fast enough for. Without one, these are skipped."""

import random

import pytest

from support.models import write_random_model
from support.oracle import Yardstick
from support.probe import make_case
from support.processes import Server
from support.replay import DEVICES, replay

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.skipif("Cuda" not in DEVICES, reason="this machine has no GPU"),
]
TIERS = {
    "device": ["--kv-device", "2G", "--kv-host", 0, "--kv-disk", 0],
    "host": ["--kv-device", "16M", "--kv-host", "1G", "--kv-disk", 0],
    "disk": ["--kv-device", "16M", "--kv-host", 0, "--kv-disk", "1G"],
}


@pytest.mark.parametrize("tier", TIERS)
def test_every_mode_answers_a_probe_case_of_100_000_tokens(probe_model, tier):
    case = make_case(100_000, seed=0)
    with Server(probe_model, "--device", "cuda", *TIERS[tier]) as server:
        for mode in ("sfi", "exact", "dense"):
            reply = server.complete(case["prompt"], max_tokens=100, n=3, sfi={"mode": mode})
            assert [choice["text"] for choice in reply["choices"]] == [case["answer"]] * 3, mode


def test_a_wide_model_is_as_near_to_transformers_as_its_own_bf16(tmp_path):
    shape = {"hidden_size": 1280, "intermediate_size": 2560, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 128}
    model = write_random_model(tmp_path, **shape, **heads)
    tokens = random.Random(0).choices(range(256), k=1532)
    prompt, forced = tokens[:1500], tokens[1500:]
    yardstick = Yardstick(model, prompt, forced)
    for options in ({"mode": "dense"}, {"min_gap": 4, "max_gap": 9}):
        assert yardstick.accepts(replay(model, prompt, forced, options, device="Cuda").logprobs)
