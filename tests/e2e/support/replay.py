"""The engine, fed given tokens: see tests/tools/replay.cpp."""

import json
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from support.processes import BUILD

DEVICES = subprocess.check_output([BUILD / "sfi_replay", "--list"], text=True).split()


@dataclass
class Replay:
    logprobs: torch.Tensor  # [token, vocabulary]
    slow: list[bool]
    selected: list[int]
    evidence: torch.Tensor  # flat


def replay(
    model, prompt, forced, options, ranks=1, device=None, kv_dtype="bf16", weight_dtype="auto"
):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        request = {"model": str(model), "prompt": prompt, "forced": forced}
        request |= {"sfi": {"mode": "sfi", "recall": 0} | options}
        request |= {"ranks": ranks, "device": device}
        request |= {"kv_dtype": kv_dtype, "weight_dtype": weight_dtype}
        (folder / "request.json").write_text(json.dumps(request))
        subprocess.run([BUILD / "sfi_replay", folder], check=True, timeout=600)
        logits, evidence = (
            torch.from_numpy(np.fromfile(folder / file, np.float32))
            for file in ("logits.f32", "evidence.f32")
        )
        return Replay(
            logits.reshape(len(forced), -1).log_softmax(-1),
            evidence=evidence,
            **json.loads((folder / "result.json").read_text()),
        )
