"""`sfi` mode against the reference: see support/sfi_case.py."""

import pytest
import torch
from tokenizers import Tokenizer

from support import reference
from support.models import SHAPE, write_random_model
from support.processes import ROOT, Server
from support.replay import DEVICES, replay
from support.sfi_case import SMALL, TIE, Case, prose

AUTHORS = SMALL | {"alpha": 0.5, "prior_max": 0.25, "nms": 1, "exclusivity": 0.85}
AUTHORS |= {"follow": 0, "memory": 0, "recency": 0}
OTHER = SMALL | {
    "sink": 0,
    "prompt_rows": 5,
    "alpha": 1.5,
    "prior_max": 0.6,
    "nms": 0.4,
    "nms_radius": 3,
    "exclusivity": 0.3,
    "exclusivity_temperature": 0.7,
    "follow": 0.8,
    "follow_decay": 0.6,
    "recency": 0.01,
    "memory": 0.2,
}


@pytest.fixture(scope="module")
def case(random_model):
    assert 3 <= SHAPE["num_key_value_heads"] < SHAPE["num_attention_heads"]
    return Case(random_model)


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_any_number_of_ranks(case, ranks):
    case.check(SMALL, ranks)


@pytest.mark.parametrize("ranks", [1, 3])
def test_the_authors_selector(case, ranks):
    case.check(AUTHORS, ranks)


@pytest.mark.heavy
@pytest.mark.parametrize("device", DEVICES)
def test_every_instruction_set_with_other_options(case, device):
    case.check(OTHER, 2, device)


@pytest.mark.heavy
@pytest.mark.parametrize("device", [None, *(name for name in DEVICES if "Cuda" in name)])
def test_qwen3_with_two_kv_heads(tmp_path, device):
    model = write_random_model(tmp_path, "qwen3", num_key_value_heads=2)
    Case(model, prose(0, 900)).check(SMALL, 3, device)


@pytest.mark.long
def test_real_checkpoint(real_model):
    text = (ROOT / "docs/algorithm.md").read_text()
    continuation = Tokenizer.from_file(f"{real_model}/tokenizer.json").encode(text[:400]).ids
    Case(real_model, text[:2000], continuation[:48]).check(SMALL, 2)


def test_a_shifted_support_fails(case):
    run = case.replay(SMALL)
    shifted = run.selected - (run.selected[..., :1] > 4).long()
    assert case.worst_selection(SMALL, run, shifted) > 1000 * TIE
    assert not case.logprobs_agree(run, case.follow(SMALL, shifted))


def test_the_logits_that_the_selector_gets_are_the_references_own(case):
    run = case.replay(SMALL, 3)
    case.decoder.generate(case.text, 1, reference.Options(**SMALL))
    theirs = torch.tensor(case.decoder.selected[0])
    shared = (run.selected[0][..., None] == theirs[..., None, :]).any(-1)
    assert shared.float().mean() > 0.9  # by chance, 0.05; the rest is rounding near the cut


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_processes_over_mpi_give_what_threads_give(case, ranks):
    # Other chunks than the replay's would round differently.
    flags = ["--mode", "sfi", "--recall", 0, "--threads", 1]
    flags += ["--latency-target", 10**6, "--max-chunk", 512]
    with Server(case.model, *flags, ranks=ranks) as server:
        reply = server.complete(case.prompt, max_tokens=60, logprobs=0, sfi=SMALL | {"trace": True})
    ids = reply["sfi"]["token_ids"]
    run = replay(case.model, case.prompt, ids, SMALL, ranks)
    assert reply["sfi"]["slow_at"] == [index for index, slow in enumerate(run.slow) if slow]
    served = torch.tensor(reply["choices"][0]["logprobs"]["token_logprobs"])
    torch.testing.assert_close(served, run.logprobs[range(60), ids], rtol=0, atol=1e-5)
