"""What the tests of the agents' protocols share."""

import contextlib
import threading

from support.processes import wait_until

SCRIPTS = {
    "greet": ["Hel", "lo. ", "Good", "bye."],
    "ponder": ["<think>", "Hm", "m.", "</think>", "Yes."],
    "call": [
        'Looking.\n<tool_call>{"name": "weather", "arguments": {"unit": "C",',
        ' "city": "Oslo"}}</tool_call>',
        '<tool_call>{"name": "team.ask", "arguments": {}}</tool_call>',
    ],
    "stumble": ['<tool_call>{"name": "weather", "arguments": {"city": Oslo}}', "</tool_call> "],
    "smuggle": ['<tool_call>{"name": "weather", "arguments": "\\ufeff{}"}</tool_call>'],
    "done": ["It is ", "cold."],
}
WEATHER = {"type": "object", "properties": {"unit": {"type": "string"}, "city": {"type": "string"}}}
FILLER = "All work and no play makes Jack a dull boy. " * 50


@contextlib.contextmanager
def occupied(server, seconds):
    """Takes the one running place of `server` for so long."""
    body = {"prompt": "x", "max_tokens": 131000, "ignore_eos": True, "stream": True}
    body |= {"sfi": {"mode": "dense"}, "cache_salt": "other"}
    with server.client.stream("POST", "/v1/completions", json=body) as reply:
        wait_until(lambda: server.get("/v1/cluster")["sequences"]["running"] == 1)
        timer = threading.Timer(seconds, reply.close)
        timer.start()
        yield
        timer.join()
