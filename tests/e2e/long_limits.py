"""Every request field at its largest, alone and in pairs that multiply, under a 6 GB cap."""

import itertools
import json
import socket
import subprocess
import threading
import time
from pathlib import Path

import httpx

from support.jobs import ended, submit
from support.processes import Server, wait_until
from support.tiers import process_peak_mebibytes, resident_mebibytes

CONTEXT = 512
KV_MEBIBYTES = 64
SQLITE_CACHE_MEBIBYTES = 2  # its fixed size, which an idle server has not filled yet
CAP = ["prlimit", f"--as={6 * 10**9}"]
CHAT, COMPLETION = "/v1/chat/completions", "/v1/completions"
USER = {"role": "user", "content": "x"}
STARTS = {CHAT: {"messages": [USER]}, COMPLETION: {"prompt": "x"}}
LARGE = 20 * 2**20

MULTIPLYING = {
    "n": {"n": 256},
    "max_tokens": {"max_tokens": 2**31 - 1, "ignore_eos": True},
    "stop": {"stop": [f"{i:03}" + "é" * 510 for i in range(64)]},
    "logit_bias": {"logit_bias": dict.fromkeys(map(str, range(256)), 1)},
    "support_bins": {"sfi": {"mode": "sfi", "support_bins": 256, "trace": True, "budget": 8}},
    "stream": {"stream": True},
    "cache_salt": {"cache_salt": "s" * LARGE},
}
OF_ROUTE = {
    CHAT: {"logprobs": {"logprobs": True, "top_logprobs": 20}},
    COMPLETION: {
        "logprobs": {"logprobs": 20},
        "echo": {"echo": True, "prompt": "x" * (CONTEXT - 20), "logprobs": 20},
        "prompts": {"prompt": ["x" * (CONTEXT - 20)] * 256},
    },
}
ALONE = {
    CHAT: {
        "messages": {"messages": [USER] * 500_000},
        "content": {"messages": [USER | {"content": "x " * (LARGE // 2)}]},
        "parts": {"messages": [USER | {"content": [{"type": "text", "text": "x"}] * 500_000}]},
        "tools": {"tools": [{"type": "function", "function": {"name": "f"}}] * 400_000},
        "variables": {"chat_template_kwargs": {"v": [0] * 5_000_000}},
    },
    COMPLETION: {
        "text": {"prompt": "x " * (LARGE // 2)},
        "ids": {"prompt": [100] * 5_000_000},
        "stop_token_ids": {"stop_token_ids": list(range(64))},
        "user": {"user": "u" * LARGE},
        "numbers": {
            "top_k": 2**31 - 1,
            "seed": 2**63 - 1,
            "temperature": 2,
            "frequency_penalty": 2,
        },
    },
}


SCHEMA = {"type": "object", "properties": {f"p{i}": {"type": "null"} for i in range(300_000)}}
OF_AGENTS = {
    "/v1/responses": {
        "items": {"input": [USER] * 500_000},
        "text": {"input": "x " * (LARGE // 2)},
        "format": {"input": "x", "text": {"format": {"type": "json_schema", "schema": SCHEMA}}},
    },
    "/v1/messages": {
        "blocks": {"messages": [USER | {"content": [{"type": "text", "text": "x"}] * 500_000}]},
        "tools": {"messages": [USER], "tools": [{"name": "f", "input_schema": {}}] * 400_000},
    },
    COMPLETION: {
        "schema": {"prompt": "x", "guided_json": SCHEMA},
        "choices": {"prompt": "x", "guided_choice": ["choice"] * 2_000_000},
    },
}


def cases():
    for route, start in STARTS.items():
        fields = MULTIPLYING | OF_ROUTE[route]
        groups = [group for size in (1, 2) for group in itertools.combinations(fields, size)]
        if route == CHAT:  # the routes share the rest
            groups = [group for group in groups if "logprobs" in group]
        groups += [("n", "max_tokens", "logprobs"), *((name,) for name in ALONE[route])]
        for group in groups:
            body = start | {"max_tokens": 8}
            for name in group:
                body |= (fields | ALONE[route])[name]
            yield f"{route} {' '.join(group)}", route, json.dumps(body)
    for route, bodies in OF_AGENTS.items():
        for name, body in bodies.items():
            yield f"{route} {name}", route, json.dumps(body)


class Bystander(threading.Thread):
    """Streams one answer after another, and keeps the longest wait between two of its chunks."""

    def __init__(self, url):
        super().__init__(daemon=True)
        self.url, self.longest_pause, self.chunks, self.goes_on = url, 0, 0, True

    def run(self):
        body = {"prompt": "x", "max_tokens": CONTEXT, "ignore_eos": True, "stream": True}
        # One chunk a round: random bytes would be held back until they make a character.
        body |= {"logit_bias": {str(ord("x")): 100}, "sfi": {"mode": "dense"}}
        with httpx.Client(trust_env=False, timeout=600) as client:
            while self.goes_on:
                with client.stream("POST", self.url + COMPLETION, json=body) as response:
                    times = [time.monotonic() for line in response.iter_lines() if line]
                self.chunks += len(times)
                pauses = [later - earlier for earlier, later in itertools.pairwise(times)]
                self.longest_pause = max([self.longest_pause, *pauses])


def longest_round(trace):
    """In seconds of work: a slow step, and the fast steps up to the next."""
    rounds = [0]
    for event in json.loads(trace.read_text()):
        if event.get("name") in ("prefill", "slow step"):
            rounds.append(event["dur"])
        elif event.get("name") == "fast step":
            rounds[-1] += event["dur"]
    return max(rounds) / 1e6


def start_server(model, *flags):
    sizes = ["--kv-device", f"{KV_MEBIBYTES}MiB", "--kv-disk", 0, "--threads", 1]
    return Server(model, *sizes, *flags, wrapper=CAP)


def test_memory_follows_the_body_and_the_reply(probe_model):
    over = []
    with start_server(probe_model, "--max-context", CONTEXT) as server:
        server.complete("x")
        idle = resident_mebibytes(server.process.pid) + KV_MEBIBYTES
        for name, route, body in cases():
            Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")  # resets the peak
            response = server.client.post(route, content=body)
            assert response.status_code in (200, 400), name
            assert response.status_code == 200 or response.json()["error"]["message"]
            allowed = (5 * len(response.content) + 20 * len(body)) / 2**20
            used = process_peak_mebibytes(server.process.pid) - idle
            print(f"{name}: {response.status_code}, {used:.0f} of {allowed:.0f} MiB")
            if used > allowed:
                over.append(name)
            wait_until(lambda: resident_mebibytes(server.process.pid) < idle, timeout=10)
    assert not over


def test_a_job_with_many_choices_takes_no_more(probe_model):
    """Its result is small beside the KV of the sweep above, so here the KV is filled first."""
    body = {"prompt": "x", "n": 256, "max_tokens": 2000, "ignore_eos": True}
    with Server(probe_model, "--kv-device", "8MiB", "--kv-disk", 0, "--threads", 1) as server:
        ended(server, submit(server, body | {"n": 32}))
        idle = resident_mebibytes(server.process.pid)
        Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")
        job_id = submit(server, body)
        result = json.dumps(ended(server, job_id))
        used = process_peak_mebibytes(server.process.pid) - idle
    print(f"{used:.1f} MiB for a result of {len(result) / 2**20:.2f} MiB")
    assert used < 5 * len(result) / 2**20 + SQLITE_CACHE_MEBIBYTES


def test_a_client_that_leaves_after_it_has_finished_sending_is_cancelled(probe_model):
    """Linux keeps the client's closed socket for a minute."""
    body = json.dumps({"prompt": "x", "max_tokens": 10**6, "ignore_eos": True, "n": 8})
    head = f"POST {COMPLETION} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
    with Server(probe_model, "--threads", 1, "--mode", "dense") as server:
        with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port)) as connection:
            connection.sendall(f"{head}\r\n\r\n{body}".encode())
            wait_until(lambda: server.get("/v1/cluster")["sequences"]["running"])
            connection.shutdown(socket.SHUT_WR)
            assert connection.recv(100) == b"HTTP/1.1 "
        wait_until(lambda: "cancelled" in server.log(), timeout=90)


def test_a_large_reply_does_not_hold_up_a_stream(probe_model, tmp_path):
    body = STARTS[CHAT] | OF_ROUTE[CHAT]["logprobs"] | {"n": 48, "max_tokens": 2000}
    body |= {"ignore_eos": True}
    with start_server(probe_model, "--trace", tmp_path / "trace") as server:
        bystander = Bystander(server.url)
        bystander.start()
        server.complete("x" * 8000, max_tokens=1)  # a round with a full chunk
        # In another process: reading it here would hold Python's lock, and so stop the bystander.
        curl = ["curl", "-s", "--noproxy", "*", "-o", "/dev/null", "-w", "%{size_download}"]
        size = subprocess.check_output([*curl, "--json", json.dumps(body), server.url + CHAT])
        assert int(size) > 100 * 2**20
        bystander.goes_on = False
        bystander.join()
    longest = longest_round(tmp_path / "trace")
    print(f"longest pause {bystander.longest_pause:.3f} s, longest round {longest:.3f} s")
    assert bystander.chunks > 1000
    assert bystander.longest_pause < 2 * longest
