"""Holds `sfi` mode to the reference, in the three ways that rounding allows.

A selection amplifies rounding, so two free runs are never compared. Both sides are fed the same
tokens; then the Selectors get the same logits; then the fast steps get the same support.
"""

import functools
import random

import torch

from support import reference
from support.oracle import Yardstick
from support.replay import replay

SMALL = {"budget": 64, "recent": 32, "min_gap": 5, "max_gap": 14, "prompt_rows": 2}
TIE = 1e-4  # scores spread over tens, and ours are in float32


def prose(seed, length):
    return "".join(random.Random(seed).choices('etaoinshr  .?\n")', k=length))


class Case:
    def __init__(self, model, text=None, continuation=None):
        self.model, self.text = model, text or prose(0, 1300)
        self.decoder = reference.Decoder(str(model))
        self.prompt = self.decoder.tokenizer.encode(self.text)
        self.forced = continuation or list(prose(1, 70).encode())
        config = self.decoder.model.config
        self.layers, self.kv_heads = config.num_hidden_layers, config.num_key_value_heads
        self.group = config.num_attention_heads // self.kv_heads

    @functools.cached_property
    def yardstick(self):
        return Yardstick(self.model, self.prompt, self.forced)

    def replay(self, options, ranks=1, device=None):
        run = replay(self.model, self.prompt, self.forced, options, ranks, device)
        shape = (-1, self.layers, self.kv_heads, options["budget"])
        run.selected = torch.tensor(run.selected).reshape(shape)
        return run

    def follow(self, options, selected):
        given = {"ids": self.forced, "selected": selected.tolist()}
        return self.decoder.generate(self.text, 0, reference.Options(**options), given)["tokens"]

    def logprobs_agree(self, run, theirs):
        ours = run.logprobs[range(len(self.forced)), self.forced]
        return self.yardstick.accepts(ours, torch.tensor([token["logprob"] for token in theirs]))

    def worst_selection(self, options, run, selected):
        """By the reference's scores of our logits, how far a dropped token leads a kept one."""
        o, rest, worst = reference.Options(**options), run.evidence, -torch.inf
        steps = [index for index, slow in enumerate(run.slow) if slow]
        assert len(selected) == len(steps) > 3
        remembered = [None] * self.layers
        for index, layers in zip(steps, selected, strict=True):
            end = len(self.prompt) + index - o.recent
            lines = self.group * (1 if index else o.prompt_rows) + 1
            for layer, kept in enumerate(layers):
                size = self.kv_heads * lines * end
                evidence, rest = rest[:size].reshape(self.kv_heads, lines, end), rest[size:]
                evidence = evidence[..., o.sink :].double()
                norms = evidence[:, -1].sqrt() if o.prior_max else torch.ones_like(evidence[:, -1])
                scores = reference.scores(evidence[:, :-1], norms, o.sink, o)
                scores = reference.lift(scores, remembered[layer], o)
                remembered[layer] = reference.remember(scores, kept - o.sink)
                assert (kept.diff() > 0).all()
                lowest_kept = scores.gather(1, kept - o.sink).amin(1)
                highest_dropped = scores.scatter(1, kept - o.sink, -torch.inf).amax(1)
                worst = (highest_dropped - lowest_kept).max().clamp(min=worst).item()
        print(f"a dropped score leads a kept one by at most {worst:.2g}")
        return worst

    def check(self, options, ranks=1, device=None):
        run = self.replay(options, ranks, device)
        theirs = self.follow(options, run.selected)
        assert run.slow == [token["slow"] for token in theirs]
        assert self.worst_selection(options, run, run.selected) <= TIE
        assert self.logprobs_agree(run, theirs)
