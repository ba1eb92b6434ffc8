"""A sparse prefill's rule, as an attention function for transformers."""

import math

import torch
from transformers import AttentionInterface, AutoModelForCausalLM

PAGE, BLOCK, FIRST_SPARSE = 256, 64, 1280


class SparseReference:
    """Log-probabilities of the forced tokens, and the share of blocks that the prefill read."""

    @torch.no_grad()
    def __init__(self, model, prompt, forced, threshold):
        self.threshold, self.read, self.seen = threshold, 0, 0
        self.runs = range(FIRST_SPARSE, (len(prompt) - PAGE) // PAGE * PAGE, PAGE)
        AttentionInterface.register("sparse", self.attend)
        network = AutoModelForCausalLM.from_pretrained(
            model, dtype=torch.float32, attn_implementation="sparse"
        )
        self.last_layer = network.config.num_hidden_layers - 1
        output = network(torch.tensor([prompt + forced[:-1]]), logits_to_keep=len(forced))
        self.logprobs = output.logits[0].log_softmax(-1)

    def attend(self, module, query, key, value, _mask, scaling, **_):
        key, value = (rows[0].bfloat16().float() for rows in (key, value))
        query = query[0].unflatten(0, (len(key), -1)) * scaling  # [KV head, head, row, channel]
        logits = query @ key[:, None].mT
        logits += torch.full(logits.shape[-2:], -math.inf).triu(1)
        output = logits.softmax(-1) @ value[:, None]
        for first in self.runs if module.layer_idx < self.last_layer else []:
            rows, end = slice(first, first + PAGE), first - PAGE
            means = [t[:, None, :end].unflatten(2, (-1, BLOCK)).mean(3) for t in (key, value)]
            means = [mean.bfloat16().float() for mean in means]
            of_means = query[:, :, rows] @ means[0].mT
            scores = of_means.softmax(-1).square().mean((1, 2), keepdim=True).sqrt()
            best = scores[..., 1:].amax(-1, keepdim=True)
            kept = scores >= self.threshold * (3 * best).clamp(max=(end // BLOCK) ** -0.5)
            kept[..., 0] = True
            own = logits[:, :, rows].clone()
            own[..., :end].masked_fill_(~kept.repeat_interleave(BLOCK, -1), -math.inf)
            of_means = of_means.masked_fill(kept, -math.inf) + math.log(BLOCK)
            weights = torch.cat([own, of_means], -1).softmax(-1)
            output[:, :, rows] = weights @ torch.cat([value[:, None], means[1]], 2)
            self.read += kept.sum().item() + len(key) * 2 * PAGE // BLOCK
            self.seen += len(key) * (first + PAGE) // BLOCK
        return output.flatten(0, 1).transpose(0, 1)[None], None
