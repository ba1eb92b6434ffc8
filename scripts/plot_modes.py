#!/usr/bin/env python3
"""Plots the modes' speed against their agreement with dense, as modes.svg and modes.json.

`sfi eval` gives the agreement, and `sfi bench --file` the speed of free writing. Flags that this
script does not know, such as --model and --kv-dir, go to both.
"""

import argparse
import json
import subprocess
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

ROOT = Path(__file__).resolve().parents[1]
REQUEST_TOKENS = 512  # of --context, that `sfi eval` keeps for a question and its answer
SETTINGS = ["recall=0", "recall=128", "recall=2048", "budget=1024", "min_gap=64,max_gap=128"]

Options = dict[str, int]


@dataclass
class Point:
    name: str
    gain: float
    gap: float
    agreement: dict[str, float]  # its mean, and the ends of its interval
    kl: float


def options_of(text: str) -> Options:
    return {name: int(value) for name, value in (part.split("=") for part in text.split(","))}


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--file", required=True, help="the text")
    add("--context", type=int, default=32768)
    add("--answer-tokens", type=int, default=2000, help="to measure agreement on")
    add("--tokens", type=int, default=96, help="most tokens in a timed answer")
    add("--setting", type=options_of, action="append", metavar="NAME=N,...", help="repeatable")
    add("--sfi", default=str(ROOT / "build/sfi"))
    add("--out", type=Path, default=Path("modes"), help="a folder")
    return parser.parse_known_args()


def run_json(*command: Any) -> Any:
    try:
        result = subprocess.run([str(word) for word in command], stdout=subprocess.PIPE)
    except OSError as error:
        sys.exit(f"cannot run {command[0]}: {error.strerror}. Check --sfi")
    if result.returncode != 0:
        sys.exit(result.returncode)
    return json.loads(result.stdout)


def time_mode(args: argparse.Namespace, flags: list[str], mode: str) -> tuple[float, float]:
    """The gain over dense in the same run, and the mean gap."""
    sizes = ["--context", args.context - REQUEST_TOKENS, "--tokens", args.tokens, "--repeats", 1]
    work = ["--file", args.file, "--task", "summary,story", "--mode", mode]
    rows = run_json(args.sfi, "bench", *work, *sizes, *flags, "--json")["documents"][0]["rows"]

    def tokens_over(name: str, rate: str) -> float:
        own = [row for row in rows if row["mode"] == name and row["tokens"] > 0]
        if not own:
            sys.exit(f"the answers in {name} mode were too short to time: try another --file")
        return float(sum(r["tokens"] for r in own) / sum(r["tokens"] / r[rate] for r in own))

    gain = tokens_over(mode, "tokens_per_second") / tokens_over("dense", "tokens_per_second")
    return gain, tokens_over(mode, "gap")


def measure(args: argparse.Namespace, flags: list[str]) -> list[Point]:
    settings: list[Options] = args.setting or [options_of(text) for text in SETTINGS]
    work = ["--file", args.file, "--context", args.context, "--answer-tokens", args.answer_tokens]
    work += ["--documents", 1, "--tokens", 0, "--questions", 0, "--no-controls"]
    work += [word for options in settings for word in ("--compare", json.dumps(options))]
    variants = run_json(args.sfi, "eval", *work, *flags, "--json")["variants"]

    same = dict.fromkeys(("mean", "low", "high"), 1.0)
    points = [
        Point("dense", 1, 1, same, 0),
        Point("exact", *time_mode(args, flags, "exact"), same, 0),
    ]
    for options, variant in zip([{}, *settings], variants[-1 - len(settings) :], strict=True):
        own = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
        name = ", ".join(["sfi", *(f"{name} {value}" for name, value in options.items())])
        answers = variant["answers"]
        timed = time_mode(args, flags + own, "sfi")
        points.append(Point(name, *timed, answers["agreement"], answers["kl"]["mean"]))
    return points


def draw(points: list[Point], path: Path) -> None:
    figure = Figure(figsize=(7.5, 3.8), layout="constrained")
    axes = figure.subplots()
    for point, marker in zip(points, "ss*" + "o" * len(points), strict=False):
        mean, low, high = (100 * point.agreement[key] for key in ("mean", "low", "high"))
        reach = [[mean - low], [min(high, 100) - mean]]
        size = 14 if marker == "*" else 7
        axes.errorbar(point.gain, mean, reach, fmt=marker, ms=size, lw=0.8, label=point.name)
    axes.set(xlabel="decoding speed, times dense's", ylabel="same top token as dense, %")
    axes.set_xlim(left=0)
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right upper", fontsize="small")
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    args, flags = parse_arguments()
    args.out.mkdir(parents=True, exist_ok=True)
    points = measure(args, flags)
    (args.out / "modes.json").write_text(json.dumps([asdict(p) for p in points], indent=1) + "\n")
    draw(points, args.out / "modes.svg")


if __name__ == "__main__":
    main()
