"""`sfi eval`, held to transformers and to cases whose result is known."""

import json
import math
import random

import pytest
import torch
from transformers import AutoModelForCausalLM

from support.processes import only_error, run

CONTEXT = 1024
SIZES = ["--context", CONTEXT, "--documents", 1, "--tokens", 448, "--questions", 0]
PASSAGES = [(800, 1024), (544, 768)]


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    """With the two newlines that follow a file, it is one context of byte tokens."""
    path = tmp_path_factory.mktemp("text") / "a book.txt"
    path.write_text("".join(random.Random(0).choices("abcdefgh  ", k=CONTEXT - 2)))
    return path


def evaluate(model, text, *flags, ranks=1):
    result = run("eval", "--model", model, "-f", text, *SIZES, *flags, "--json", ranks=ranks)
    assert result.returncode == 0, result.stderr
    return {
        variant["name"]: variant["fidelity"] for variant in json.loads(result.stdout)["variants"]
    }


def masked_run(model, ids, first):
    """Log-probabilities and attention, if rows from `first` on see 4 + 64 tokens and the rest."""
    rows, columns = torch.arange(len(ids))[:, None], torch.arange(len(ids))
    dropped = (rows >= first) & (columns >= 4) & (columns < first - 64)
    mask = torch.zeros(len(ids), len(ids)).masked_fill((columns > rows) | dropped, -torch.inf)
    with torch.no_grad():
        output = model(torch.tensor([ids]), attention_mask=mask[None, None], output_attentions=True)
    return output.logits[0].log_softmax(-1), torch.cat(output.attentions), dropped


@pytest.mark.heavy
@pytest.mark.parametrize("ranks", [1, 2])
def test_its_figures_are_those_of_transformers(random_model, text, ranks):
    stale = ["--recall", 0, "--budget", 0, "--recent", 64, "--min-gap", 999, "--max-gap", 999]
    found = evaluate(random_model, text, *stale, "--no-controls", ranks=ranks)
    model = AutoModelForCausalLM.from_pretrained(
        random_model, dtype=torch.float32, attn_implementation="eager"
    )
    ids = list(text.read_bytes() + b"\n\n")
    dense, attention, _ = masked_run(model, ids, CONTEXT)
    kl, agreeing, surprise = [], [], []
    for first, end in PASSAGES:
        rows = slice(first - 1, end - 1)
        own = masked_run(model, ids, first)[0][rows]
        kl.append((dense[rows].exp() * (dense[rows] - own)).sum(-1).mean().item())
        agreeing.append((own.argmax(-1) == dense[rows].argmax(-1)).float().mean().item())
        surprise.append(-dense[rows][range(224), ids[first:end]].mean().item())
    ours = found["sfi"]
    assert (ours["tokens"], ours["gap"], found["dense"]["kl"]["mean"]) == (448, 224, 0)
    assert ours["kl"]["mean"] == pytest.approx(sum(kl) / 2, rel=0.02)
    assert ours["kl"]["high"] == pytest.approx(sum(kl) / 2 + 6.353 * abs(kl[0] - kl[1]), rel=0.1)
    assert ours["agreement"]["mean"] == pytest.approx(sum(agreeing) / 2, abs=0.02)
    assert found["dense"]["perplexity"]["mean"] == pytest.approx(math.exp(sum(surprise) / 2), 0.01)

    # The mass is measured on the first passage, with a refresh every 64 tokens.
    found = evaluate(random_model, text, *stale[:-1], 64, "--no-controls", ranks=ranks)
    assert all(group["kept_mass"] is None for group in ours["by_steps_since_refresh"])
    ours = found["sfi"]
    kept = []
    for refresh in range(800, 1022, 64):
        dropped = masked_run(model, ids, refresh)[2]
        kept.append(attention.masked_fill(dropped, 0)[:, :, refresh + 4 : refresh + 16].sum(-1))
    (group,) = (g for g in ours["by_steps_since_refresh"] if g["steps"] == "5-16")
    assert group["kept_mass"] == pytest.approx(torch.stack(kept).mean().item(), abs=0.02)


def test_a_support_that_drops_nothing_costs_nothing_and_the_controls_differ(random_model, text):
    found = evaluate(random_model, text, "--budget", 100, "--compare", '{"budget":2000}')
    whole = found.pop('{"budget":2000}')
    assert whole["kl"]["mean"] < 1e-3
    assert all(group["kept_mass"] > 0.99 for group in whole["by_steps_since_refresh"][1:])
    assert list(found) == ["dense", "sfi", "window only", "plain top-k", "no refresh"]
    assert len({variant["kl"]["mean"] for variant in found.values()}) == 5


@pytest.mark.long
def test_a_real_model_answers_tasks_and_a_window_alone_does_not(real_model):
    sizes = ["--context", 1536, "--documents", 1, "--tokens", 0, "--questions", 2, "--no-controls"]
    options = ["--budget", 256, "--recent", 64, "--compare", '{"budget":0,"recent":32,"recall":0}']
    book = "/usr/share/common-licenses/GPL-3"
    result = run("eval", "--model", real_model, "-f", book, *sizes, *options, "--json")
    tasks = [variant["tasks"] for variant in json.loads(result.stdout)["variants"]]
    dense, sfi, window = (scores["by_task"][0]["right"] for scores in tasks)
    assert dense == sfi > window == 0
    asked = [quarter["asked"] for quarter in tasks[0]["by_quarter"]]
    assert sum(asked) == 12 > max(asked)


def test_the_table_has_the_figures_of_the_json(random_model, text):
    flags = ["--budget", 100, "--no-controls", "--latency-target", 10**6]
    kl = evaluate(random_model, text, *flags)["sfi"]["kl"]
    table = run("eval", "--model", random_model, "-f", text, *SIZES, *flags).stdout
    assert "448 tokens in 2 passages" in table
    assert "{mean:.4f} ({low:.4f}-{high:.4f})".format(**kl) in table


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        (["--context", 2048], "a longer --file"),
        (["--context", 16384], "--rope-scaling"),
        (["--context", 1024], "--chat-template"),
        (["--context", 1024, "--questions", 0], "raise --documents"),
        (["--context", 1024, "--questions", 0, "--tokens", 448], "do not overlap"),
        (["--questions", 0, "--tokens", 0], "nothing to measure"),
        (["--compare", '{"bugdet":1}'], "not an option"),
    ],
)
def test_bad_input_is_refused(random_model, text, flags, remedy):
    result = run("eval", "--model", random_model, "-f", text, *flags)
    assert remedy in only_error(result)
