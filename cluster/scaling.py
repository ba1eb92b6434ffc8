#!/usr/bin/env python3
"""Sweeps `sfi bench` over rank counts, and writes scaling.json and scaling.svg.

Strong scaling keeps the context; weak scaling keeps the context of each rank. Flags after `--` go
to `sfi bench`.
"""

import argparse
import json
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
LAUNCHERS = {
    "mpirun": f"{shlex.quote(str(ROOT / 'scripts/mpirun'))} -np {{ranks}}",
    "srun": "srun --mpi=pmix -n {ranks}",
}
PARTS = {
    "compute": ["matrices", "attention", "fast steps"],
    "ring": ["ring"],
    "Selector": ["Selector"],
    "gather": ["gather"],
    "waiting": ["waiting", "streaming"],
}

Json = dict[str, Any]


def numbers(text: str) -> list[int]:
    values = sorted({int(part) for part in text.split(",")})
    if min(values) < 1:
        raise ValueError(text)
    return values


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", required=True, help="a checkpoint's folder or Hugging Face id")
    add("--ranks", type=numbers, default=[1, 2, 4, 8], help="counts, separated by commas")
    add("--tensor-parallel", type=numbers, default=[1], help="sizes of a group, by commas")
    add("--context", type=int, default=131072, help="for strong scaling; 0 leaves it out")
    add("--context-per-rank", type=int, default=32768, help="for weak scaling; 0 leaves it out")
    add("--prefill", action="store_true", help="also time a real prefill of each context")
    add("--budget", type=int, default=2048)
    add("--kv-dtype", default="bf16", choices=["bf16", "int8"])
    add("--launcher", default="mpirun", help="mpirun, srun, or a command with {ranks} in it")
    add("--timed-ranks", type=int, help="past this many, ranks share cores: report only counts")
    add("--sfi", default=str(ROOT / "build/sfi"))
    add("--out", type=Path, default=Path("scaling"), help="a folder")
    add("bench_flags", nargs="*")
    args = parser.parse_args()
    if "{ranks}" not in LAUNCHERS.get(args.launcher, args.launcher):
        parser.error("--launcher must be mpirun, srun, or a command with {ranks} in it")
    if args.context <= 0 and args.context_per_rank <= 0:
        parser.error("--context and --context-per-rank are both 0, which leaves nothing to run")
    args.layouts = [(n, size) for n in args.ranks for size in args.tensor_parallel if n % size == 0]
    if not args.layouts:
        parser.error("no size in --tensor-parallel divides a count in --ranks")
    return args


def run_json(command: list[Any]) -> Json:
    words = [str(word) for word in command]
    print(shlex.join(words), file=sys.stderr)
    try:
        result = subprocess.run(words, stdout=subprocess.PIPE, stdin=subprocess.DEVNULL)
    except OSError as error:
        sys.exit(f"cannot run {words[0]}: {error.strerror}. Check --launcher and --sfi")
    if result.returncode != 0:
        sys.exit(f"that command failed with exit code {result.returncode}")
    report: Json = json.loads(result.stdout)
    return report


def measure(args: argparse.Namespace, ranks: int, group_size: int, context: int) -> list[Json]:
    launcher = LAUNCHERS.get(args.launcher, args.launcher)
    launch = [word.replace("{ranks}", str(ranks)) for word in shlex.split(launcher)]
    shared = ["--model", args.model, "--context", context, "--json"]
    shared += [
        "--budget",
        args.budget,
        "--kv-dtype",
        args.kv_dtype,
        "--tensor-parallel",
        group_size,
    ]
    is_timed = args.timed_ranks is None or ranks <= args.timed_ranks
    prefill = ["--prefill", context if args.prefill and is_timed else 0]
    bench = run_json([*launch, args.sfi, "bench", *shared, *prefill, "--phases", *args.bench_flags])
    planned = run_json([args.sfi, "plan", *shared, "--ranks", ranks])["slow_step_ring_bytes"]
    layout = {"ranks": ranks, "tensor_parallel": group_size, "timed": is_timed}
    return [summarise(row, planned) | layout for row in bench["rows"]]


def summarise(row: Json, planned: Json) -> Json:
    ranks = row["by_rank"]
    row["seconds_by_part"] = {
        part: sum(rank["seconds"][name] for rank in ranks for name in names) / len(ranks)
        for part, names in PARTS.items()
    }
    if row["work"] == "prefill":
        return row
    # Each rank is divided by its own count, since the timed stretch may cut a step.
    each = {
        field: [rank[field] / max(rank["slow_steps"], 1) for rank in ranks]
        for field in ("ring_bytes", "gather_bytes", "messages", "attended_pairs")
    }
    row["slow_step"] = each
    if row["batch"] == 1 and row["mode"] in planned:
        row["ring_bytes_measured"] = sum(each["ring_bytes"])
        row["ring_bytes_planned"] = planned[row["mode"]]
    return row


def label(row: Json) -> str:
    parts = ["prefill" if row["work"] == "prefill" else f"{row['mode']}, batch {row['batch']}"]
    parts += ["int8 weights"] if row["weight_dtype"] == "int8" else []
    parts += [f"{row['tier']} tier"] if row["tier"] != "device" else []
    parts += [f"groups of {row['tensor_parallel']}"] if row["tensor_parallel"] > 1 else []
    return ", ".join(parts)


def describe(kind: str, row: Json) -> str:
    text = f"{kind:<7}{row['ranks']:>3} rank(s){row['context']:>9}  {label(row):<15} "
    if row["timed"]:
        total = sum(row["seconds_by_part"].values())
        shares = (f"{part} {each / total:.0%}" for part, each in row["seconds_by_part"].items())
        text += f"{row['tokens_per_second']:.1f} tokens/s; {', '.join(shares)}"
    if "slow_step" in row:
        most = (f"{max(values):.0f} {field}" for field, values in row["slow_step"].items())
        text += f"\n    a slow step, at most on a rank: {', '.join(most)}"
    if "ring_bytes_planned" in row:
        measured, planned = row["ring_bytes_measured"], row["ring_bytes_planned"]
        text += f"\n    ring bytes of all ranks: {measured:.0f} measured, {planned} planned"
    return text.rstrip()


def draw(results: dict[str, list[Json]], path: Path) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        print("no plot: install matplotlib, or run this with scripts/python", file=sys.stderr)
        return
    figure = Figure(figsize=(13, 3.6 * len(results)), layout="constrained")
    grid = figure.subplots(len(results), 3, squeeze=False)
    for (speed, split, traffic), (kind, rows) in zip(grid, results.items(), strict=True):
        timed = [row for row in rows if row["timed"]]
        for name in dict.fromkeys(map(label, timed)):
            own = [row for row in timed if label(row) == name]
            gains = [row["tokens_per_second"] / own[0]["tokens_per_second"] for row in own]
            speed.plot([str(row["ranks"]) for row in own], gains, "o-", label=name)
        speed.set(title=f"{kind} scaling", xlabel="ranks", ylabel="speed, against the fewest ranks")
        speed.set_ylim(0, 1.2 * speed.get_ylim()[1])

        bars = [f"{label(row)}, {row['ranks']} rank(s)" for row in sorted(timed, key=label)]
        left = [0.0] * len(bars)
        for part in PARTS:
            seconds = [row["seconds_by_part"] for row in sorted(timed, key=label)]
            shares = [100 * each[part] / sum(each.values()) for each in seconds]
            split.barh(bars, shares, left=left, label=part)
            left = [sum(pair) for pair in zip(left, shares, strict=True)]
        split.set(title="where the ranks' time goes", xlabel="%")

        counted = [row for row in rows if row.get("ring_bytes_planned", 0) > 0]
        for series in dict.fromkeys(map(label, counted)):
            own = [row for row in counted if label(row) == series]
            for source, style in (("planned", "-"), ("measured", "ko")):
                values = [row[f"ring_bytes_{source}"] / 1e6 for row in own]
                name = f"{series}, {source}"
                traffic.semilogy([str(row["ranks"]) for row in own], values, style, label=name)
        traffic.set(title="ring traffic of a slow step", xlabel="ranks", ylabel="MB, all ranks")
        for axes in (speed, split, traffic):
            if axes.has_data():
                axes.legend(fontsize="small")
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    args = parse_arguments()
    args.out.mkdir(parents=True, exist_ok=True)
    results: dict[str, list[Json]] = {}
    for ranks, group_size in args.layouts:
        for kind, context in (("strong", args.context), ("weak", ranks * args.context_per_rank)):
            if context <= 0:
                continue
            rows = measure(args, ranks, group_size, context)
            print("\n".join(describe(kind, row) for row in rows), flush=True)
            results.setdefault(kind, []).extend(rows)
            # After every run, so that a later failure loses none.
            (args.out / "scaling.json").write_text(json.dumps(results, indent=1) + "\n")
    draw(results, args.out / "scaling.svg")


if __name__ == "__main__":
    main()
