#!/usr/bin/env python3
"""Times `sfi bench` beside llama.cpp and its forks, and writes compare.json and decode.svg.

Each peer's settings are chosen at --tune-at tokens, for prefill and for decoding apart.
"""

import argparse
import json
import os
import shlex
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
DECODE_TOKENS = 48

Json = dict[str, Any]
Settings = dict[str, list[str]]  # a peer's flags, by what they choose


def numbers(text: str) -> list[int]:
    return sorted({int(part) for part in text.split(",") if int(part) > 0})


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", required=True, help="a checkpoint's folder or Hugging Face id")
    add("--gguf", required=True, action="append", help="the same shape; repeat for each type")
    add("--peer", required=True, action="append", metavar="NAME=LLAMA_BENCH", help="repeatable")
    add("--threads", type=int, default=len(os.sched_getaffinity(0)))
    add("--prefill", type=numbers, default=[512, 16384], help="lengths, separated by commas")
    add("--context", type=numbers, default=[1024, 8192, 32768, 131072], help="to decode at")
    add("--tune-at", type=int, default=2048)
    add("--race-to", type=int, default=8192, help="longer rows time only the fastest peer")
    add("--fill-to", type=int, default=32768, help="a peer's longer contexts are extrapolated")
    add("--sfi", default=str(ROOT / "build/sfi"))
    add("--out", type=Path, default=Path("compare"), help="a folder")
    args = parser.parse_args()
    if not all("=" in peer for peer in args.peer):
        parser.error("--peer takes a name, then = and the path of a llama-bench")
    if any(size > args.fill_to for size in args.context[:2]):
        parser.error("an extrapolation needs two --context sizes within --fill-to")
    return args


def run(command: list[Any]) -> subprocess.CompletedProcess[str]:
    words = [str(word) for word in command]
    print(shlex.join(words), file=sys.stderr)
    try:
        return subprocess.run(words, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    except OSError as error:
        sys.exit(f"cannot run {words[0]}: {error.strerror}. Check --peer and --sfi")


def run_json(command: list[Any]) -> Any:
    result = run(command)
    if result.returncode != 0:
        raise ChildProcessError(f"{command[0]} failed:\n{result.stderr[-2000:]}")
    return json.loads(result.stdout)


@dataclass
class Peer:
    name: str
    command: list[str]
    usage: str
    best: dict[str, Settings] = field(default_factory=dict)  # by work

    def speed(self, settings: Settings, work: str, size: int, repeats: int) -> float:
        if work == "prefill":
            test = ["-p", size, "-n", 0]
        elif "--n-depth" in self.usage:
            test = ["-p", 0, "-n", DECODE_TOKENS, "-d", size]
        else:
            test = ["-p", 0, "-n", 0, "-gp", f"{size},{DECODE_TOKENS}"]
        # Where it can be turned off like this, the warm-up repeats the whole prefill.
        if work == "prefill" and repeats == 1 and "--no-warmup" in self.usage:
            test.append("--no-warmup")
        flags = [flag for each in settings.values() for flag in each]
        (row,) = run_json([*self.command, *flags, *test, "-r", repeats, "-o", "json"])
        return float(statistics.median(row["samples_ts"]))

    def tune(self, ggufs: list[str], size: int) -> None:
        """Changes one setting at a time, and keeps each change that helps."""
        choices = {
            "weights": [["-m", gguf] for gguf in ggufs],
            "flash attention": [["-fa", "1"], ["-fa", "0"]],
            "KV": [["-ctk", kind, "-ctv", kind] for kind in ("f16", "bf16")],
        }
        if "--run-time-repack" in self.usage:
            choices["repacking"] = [["-rtr", "0"], ["-rtr", "1"]]
        tried: dict[str, dict[str, float]] = {}

        def merit(settings: Settings, work: str) -> float:
            # Decoding needs a prefill first, so one run ranks the settings for both.
            if str(settings) not in tried:
                start = time.monotonic()
                try:
                    speed = self.speed(settings, "decode", size, 1)
                    prefill = size / max(time.monotonic() - start - DECODE_TOKENS / speed, 1e-6)
                except ChildProcessError:
                    speed = prefill = 0
                print(f"  prefill {prefill:.1f}, decode {speed:.1f} tokens/s", file=sys.stderr)
                tried[str(settings)] = {"prefill": prefill, "decode": speed}
            return tried[str(settings)][work]

        for work in ("prefill", "decode"):
            best = {name: options[0] for name, options in choices.items()}
            for name, options in choices.items():
                ranked = [(merit(best | {name: each}, work), each) for each in options]
                best[name] = max(ranked)[1]
            self.best[work] = best


def open_peer(args: argparse.Namespace, given: str) -> Peer:
    name, path = given.split("=", 1)
    peer = Peer(name, [path, "-t", str(args.threads)], run([path, "--help"]).stdout)
    peer.tune(args.gguf, args.tune_at)
    return peer


def extrapolate(rows: list[Json], name: str, context: int) -> float:
    """A token's time is a line in the context, through the two longest that were timed."""
    timed = [row for row in rows if name in row["peers"] and not row["extrapolated"]][-2:]
    slope, start = statistics.linear_regression(
        [row["context"] for row in timed], [1 / row["peers"][name] for row in timed]
    )
    return float(1 / (start + slope * context))


def measure(
    args: argparse.Namespace, peers: list[Peer], work: str, size: int, rows: list[Json]
) -> Json:
    """`rows` are the shorter ones of the same work."""
    repeats = 3 if size <= args.tune_at else 1
    if rows and size > args.race_to:
        peers = [max(peers, key=lambda peer: rows[-1]["peers"].get(peer.name, 0))]
    extrapolated = work == "decode" and size > args.fill_to
    speeds = {
        peer.name: extrapolate(rows, peer.name, size)
        if extrapolated
        else peer.speed(peer.best[work], work, size, repeats)
        for peer in peers
    }
    flags = ["--prefill", size, "--context", 0, "--repeats", repeats]
    if work == "decode":
        flags = ["--prefill", 0, "--context", size, "--tokens", DECODE_TOKENS, "--recall", 0]
    report = run_json(
        [args.sfi, "bench", "--model", args.model, "--threads", args.threads, *flags, "--json"]
    )
    own = {row["mode"]: row for row in report["rows"]}
    return {"context": size, "own": own, "peers": speeds, "extrapolated": extrapolated}


def describe(work: str, row: Json) -> str:
    best = max(row["peers"].values())
    parts = [f"{name} {speed:.1f}" for name, speed in row["peers"].items()]
    parts[-1] += " (extrapolated)" if row["extrapolated"] else ""
    for mode, own in row["own"].items():
        speed, share = own["tokens_per_second"], own["share_of_limit"]
        parts.append(f"{mode} {speed:.1f} ({speed / best:.2f}x the peer, {share:.0%} of the limit)")
    return f"{work:<8}{row['context']:>8}  tokens/s: {'; '.join(parts)}"


def draw(rows: list[Json], path: Path) -> None:
    try:
        import matplotlib
        from matplotlib.figure import Figure
    except ImportError:
        print("no plot: install matplotlib, or run this with scripts/python", file=sys.stderr)
        return
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    contexts = [row["context"] for row in rows]
    for mode in ("sfi", "dense"):
        speeds = [row["own"][mode]["tokens_per_second"] for row in rows]
        gap = f", gap {rows[-1]['own'][mode]['gap']:g}" if mode == "sfi" else ""
        axes.loglog(contexts, speeds, "o-", label=f"sfi: {mode} mode{gap}")
    for name in rows[0]["peers"]:
        points = [(row["context"], row["peers"][name]) for row in rows if name in row["peers"]]
        num_timed = sum(name in row["peers"] and not row["extrapolated"] for row in rows)
        (line,) = axes.loglog(*zip(*points[:num_timed], strict=True), "s-", label=name)
        if num_timed < len(points):
            rest = zip(*points[num_timed - 1 :], strict=True)
            axes.loglog(*rest, ":", color=line.get_color(), label=f"{name}, extrapolated")
    axes.set(xlabel="context, tokens", ylabel="tokens a second, batch 1")
    axes.set_xticks(contexts, [f"{context:,}" for context in contexts])
    axes.set_xticks([], minor=True)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.3)
    axes.legend(fontsize="small")
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    args = parse_arguments()
    args.out.mkdir(parents=True, exist_ok=True)
    peers = [open_peer(args, given) for given in args.peer]
    results: Json = {"settings": {peer.name: peer.best for peer in peers}}
    for work, sizes in (("prefill", args.prefill), ("decode", args.context)):
        rows = results[work] = []
        for size in sizes:
            rows.append(measure(args, peers, work, size, rows))
            print(describe(work, rows[-1]), flush=True)
            # After every row, so that a later failure loses none.
            (args.out / "compare.json").write_text(json.dumps(results, indent=1) + "\n")
    if results["decode"]:
        draw(results["decode"], args.out / "decode.svg")


if __name__ == "__main__":
    try:
        main()
    except ChildProcessError as failure:
        sys.exit(str(failure))
