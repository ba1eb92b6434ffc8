#!/usr/bin/env python3
"""Times a running server's decoding under a schema, and beside a slow compilation.

Each figure is a median of ratios to the same request with no schema, taken just before it.
"""

import argparse
import statistics
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx

BOOK = {
    "title": {"type": "string"},
    "year": {"type": "integer"},
    "summary": {"type": "string", "maxLength": 300},
}
SCHEMA = {
    "type": "array",
    "items": {"type": "object", "properties": BOOK, "required": [*BOOK]},
    "minItems": 10,
}
TOKENS = 128
QUESTION = "List ten famous novels as JSON on one line, each with a title, a year and a summary."
SLOW = "".join(f"([a-z]{{1,90}}{i}|[^{i % 10}]{{9,99}})" for i in range(3000))


def ask(client: httpx.Client, **fields: Any) -> Any:
    """A free answer is given the start of the JSON, so that it writes the same kind of text."""
    messages = [{"role": "user", "content": QUESTION}]
    if "guided_json" not in fields:
        messages.append({"role": "assistant", "content": '[{"title":'})
        fields["continue_final_message"] = True
    body = {"messages": messages, "temperature": 0, "max_tokens": TOKENS}
    body |= {"ignore_eos": True} | fields
    return client.post("/v1/chat/completions", json=body).json()


def speed(client: httpx.Client, mode: str, **fields: Any) -> float:
    reply = ask(client, sfi={"mode": mode}, **fields)
    if "error" in reply:
        sys.exit(reply["error"]["message"])
    if reply["usage"]["completion_tokens"] < TOKENS:
        sys.exit("an answer was too short to time: try another model")
    return float((reply["usage"]["completion_tokens"] - 1) / reply["sfi"]["decode_seconds"])


def beside_compilation(client: httpx.Client) -> float:
    alone = speed(client, "dense")
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(ask, client, guided_regex=SLOW, cache_salt=str(uuid.uuid4()))
        time.sleep(1.5)
        beside = speed(client, "dense")
        if slow.done():
            sys.exit("the compilation ended too soon: raise the server's --max-grammar-seconds")
    return beside / alone


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    with httpx.Client(base_url=args.url, timeout=600) as client:
        start = time.monotonic()
        ask(client, guided_json=SCHEMA, max_tokens=1)
        print(f"first token under a new schema: {time.monotonic() - start:.2f} s")
        for mode in ("dense", "exact"):
            pairs = [
                (speed(client, mode), speed(client, mode, guided_json=SCHEMA))
                for _ in range(args.repeats)
            ]
            ratio = statistics.median(held / free for free, held in pairs)
            print(f"{mode}: {ratio:.3f}x of {statistics.median(p[0] for p in pairs):.1f} tokens/s")
        ratios = [beside_compilation(client) for _ in range(args.repeats)]
        print(f"dense, beside a compilation: {statistics.median(ratios):.3f}x")


if __name__ == "__main__":
    main()
