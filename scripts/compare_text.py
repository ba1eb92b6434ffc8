#!/usr/bin/env python3
"""Sends the requests of `sfi bench --file --json` to a llama.cpp server, and compares the speeds.

Start the server on the same weights, with one slot that holds the document, and its best settings.
"""

import argparse
import json
import sys
import urllib.request
from pathlib import Path
from typing import Any

Json = dict[str, Any]


def complete(url: str, prompt: list[int], max_tokens: int) -> Json:
    body = {"prompt": prompt, "n_predict": max_tokens, "temperature": 0, "cache_prompt": True}
    request = urllib.request.Request(
        f"{url}/completion", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    with urllib.request.urlopen(request) as reply:
        return dict(json.load(reply))


def compare(url: str, report: Json, document: Json) -> None:
    """Like `sfi bench`, it leaves out each answer's first token, which the prefill gives."""
    print(f"{document['context']} tokens, batch 1\ntask        peer   exact  same text")
    totals = {"peer": [0.0, 0.0], "exact": [0.0, 0.0]}  # tokens and seconds
    for row in document["rows"]:
        if (row["mode"], row["batch"]) != ("exact", 1):
            continue
        answers = row["answers"][: len(row["answers"]) // len(row["repeats"])]
        replies = [
            complete(url, document["token_ids"] + answer["request_ids"], report["max_tokens"])
            for answer in answers
        ]
        tokens = sum(reply["timings"]["predicted_n"] - 1 for reply in replies)
        seconds = sum(reply["timings"]["predicted_ms"] for reply in replies) / 1000
        own = row["tokens"] / len(row["repeats"])
        for name, more in (
            ("peer", (tokens, seconds)),
            ("exact", (own, own / row["tokens_per_second"])),
        ):
            totals[name] = [total + each for total, each in zip(totals[name], more, strict=True)]
        same = all(a["text"] == b["content"] for a, b in zip(answers, replies, strict=True))
        print(f"{row['task']:<8}{tokens / seconds:>8.1f}{row['tokens_per_second']:>8.1f}  {same}")
    if totals["peer"][1] == 0:
        sys.exit("the report has no rows in exact mode at batch 1: run `sfi bench` with those")
    peer, exact = (tokens / seconds for tokens, seconds in totals.values())
    print(f"{'all':<8}{peer:>8.1f}{exact:>8.1f}  {exact / peer:.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path, help="the output of `sfi bench --file --json`")
    parser.add_argument("url", help="of the peer, such as http://127.0.0.1:8080")
    args = parser.parse_args()
    try:
        report = json.loads(args.report.read_text())
        for document in report["documents"]:
            compare(args.url, report, document)
    except (OSError, ValueError, KeyError) as error:
        sys.exit(f"cannot compare {args.report} with {args.url}: {error!r}. Check both")


if __name__ == "__main__":
    main()
