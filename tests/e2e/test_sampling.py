"""Prompt log-probabilities, penalties and batching, held to transformers."""

import json
import random
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, RepetitionPenaltyLogitsProcessor

from support.cuda import needs_cuda
from support.models import write_random_model
from support.oracle import Yardstick
from support.probe import make_case
from support.processes import EMULATED, Server


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("ranks", "device"), [(1, "cpu"), (3, "cpu"), pytest.param(2, "cuda", marks=needs_cuda)]
)
def test_echo_scores_the_whole_prompt_densely(random_model, ranks, device):
    ids = random.Random(0).choices(range(32, 127), k=600)
    fields = {"echo": True, "logprobs": 1, "sfi": {"budget": 4, "recent": 5, "prompt_rows": 5}}
    with Server(random_model, "--device", device, ranks=ranks, env=EMULATED) as server:
        both, alone = server.complete([ids, ids[:1]], max_tokens=0, **fields)["choices"]
        one_more = server.complete(ids[:20], max_tokens=1, **fields)
    assert (both["text"], both["finish_reason"]) == (bytes(ids).decode(), "length")
    assert alone["logprobs"]["token_logprobs"] == [None]
    first, *rest = both["logprobs"]["token_logprobs"]
    assert first is None is both["logprobs"]["top_logprobs"][0]
    yardstick = Yardstick(random_model, ids[:1], ids[1:])
    assert yardstick.accepts(torch.tensor(rest), yardstick.exact[range(599), ids[1:]])
    best = torch.tensor([max(top.values()) for top in both["logprobs"]["top_logprobs"][1:]])
    assert yardstick.accepts(best, yardstick.exact.amax(-1))
    assert one_more["choices"][0]["logprobs"]["text_offset"] == list(range(21))
    assert one_more["usage"]["completion_tokens"] == 1


def test_scoring_a_prompt_takes_no_memory_for_all_its_logits(tmp_path):
    with Server(write_random_model(tmp_path, vocab_size=50_000)) as server:

        def peak_after(length):
            server.complete([65] * length, max_tokens=0, echo=True, logprobs=0)
            status = Path(f"/proc/{server.process.pid}/status").read_text()
            return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024

        before = peak_after(600)
        assert peak_after(3000) - before < 2400 * 50_000 * 4 / 10


def test_the_checkpoints_suggestions_are_the_defaults(random_model, tmp_path):
    folder = shutil.copytree(random_model, tmp_path / "model")
    (folder / "generation_config.json").write_text(
        json.dumps({"top_k": 1, "repetition_penalty": 1.5})
    )
    prompt = list(range(0, 256, 2))
    fields = {"prompt": prompt, "max_tokens": 30, "sfi": {"trace": True}}
    with Server(folder) as server:
        ours = server.post("/v1/completions", **fields)["sfi"]["token_ids"]
        plain = server.post("/v1/completions", **fields, repetition_penalty=1)["sfi"]["token_ids"]
    assert ours != plain
    network = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    penalty = RepetitionPenaltyLogitsProcessor(1.5)
    for step, token in enumerate(ours):
        so_far = torch.tensor([prompt + ours[:step]])
        scores = penalty(so_far, network(so_far).logits[:, -1].detach())[0]
        assert scores.max() - scores[token] < 0.1  # rounding may swap a near-tie


@pytest.mark.parametrize("ranks", [1, 3])
def test_sixteen_mixed_requests_at_once_give_what_they_give_alone(probe_model, ranks):
    def ask(seed):
        case = make_case(200 + 997 * (seed % 6), seed)
        fields = {
            "temperature": seed % 2 * 0.5,
            "seed": seed,
            "n": 1 + seed % 3,
            "max_tokens": 10**6,
        }
        fields["sfi"] = {
            "mode": "dense" if seed % 4 == 0 else "sfi",
            "budget": 64 << seed % 3,
            "trace": True,
        }
        if seed % 5 == 0:
            reply = server.post(
                "/v1/chat/completions",
                messages=[{"role": "user", "content": case["prompt"]}],
                **fields,
            )
        else:
            reply = server.complete(case["prompt"], **fields)
        assert bytes(reply["sfi"]["token_ids"][:-1]).decode() == case["answer"]
        return reply["choices"], reply["sfi"]["slow_at"]

    # The pools hold only some of them at a time.
    with Server(probe_model, "--kv-device", f"{24 // ranks}M", ranks=ranks) as server:
        with ThreadPoolExecutor(16) as pool:
            together = list(pool.map(ask, range(16)))
        assert together == [ask(seed) for seed in range(16)]
