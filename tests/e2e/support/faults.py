"""One cell of the fault matrix: a fault, the rank that it hits, and when."""

import contextlib
import json
import os
import re
import signal
import time

import httpx

from support.cluster import Cluster, Launched
from support.jobs import ENDLESS, ended, job_when, probe_body, submit, text_of
from support.probe import make_case
from support.processes import wait_until

FAULTS = ["kill", "freeze", "partition"]
PHASES = ["launch", "start-up", "prefill", "decode", "idle"]
TIMEOUT = 4
FLAGS = ["--peer-timeout", TIMEOUT, "--drain-timeout", 0]


def last_words(lines):
    """What a client that is reading a stream is told."""
    try:
        errors = [line for line in lines if '"error"' in line]
    except httpx.ReadTimeout:
        raise
    except httpx.TransportError:
        return "the connection broke"
    return json.loads(errors[0].removeprefix("data: "))["error"]["message"]


def strike(cluster, fault, rank):
    pid = wait_until(lambda: cluster.rank_pid(rank))
    if fault == "partition":
        cluster.cable(cluster.nodes[rank], "cut")
    else:
        os.kill(pid, signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
    return time.monotonic()


def strike_while_starting(cluster, model, server, fault, rank, phase, flags):
    """Launches again. A template that is a pipe holds rank 0 up until the fault has struck."""
    server.drain()
    template, text = cluster.folder / "template", "{{ messages[0].content }}"
    os.mkfifo(template)
    pipe = os.open(template, os.O_RDWR)
    server = Launched(cluster, model, *flags, "--chat-template", template)
    if phase == "start-up":
        server.wait_for("pages are kept in")
        time.sleep(1)
    struck_at = strike(cluster, fault, rank)
    template.unlink()
    template.write_text(text)
    os.write(pipe, text.encode())
    os.close(pipe)
    return server, struck_at


def survive(model, fault, rank, phase, group_size=1):
    """Returns the seconds from the fault to the end of the job that it hit."""
    case = make_case(2000 if phase in ("decode", "idle") else 65536, seed=rank)
    body = probe_body(case)
    flags = [*FLAGS, "--tensor-parallel", group_size]
    if phase == "decode":  # the stream beside it is in the default mode
        body |= {"ignore_eos": True, "max_tokens": 5000, "sfi": {"mode": "sfi"}}
    with Cluster() as cluster, contextlib.ExitStack() as stack:
        server = Launched(cluster, model, *flags).wait_for("ready on")
        if phase in ("prefill", "decode"):
            request = server.client.stream(
                "POST", "/v1/completions", json=ENDLESS | {"stream": True}
            )
            lines = stack.enter_context(request).iter_lines()
        job_id = submit(server, body)
        if phase in ("launch", "start-up"):
            server, struck_at = strike_while_starting(
                cluster, model, server, fault, rank, phase, flags
            )
        elif phase == "idle":
            ended(server, job_id)
            struck_at = strike(cluster, fault, rank)
        else:
            counter = "prefilled_tokens" if phase == "prefill" else "generated_tokens"
            job = job_when(server, job_id, lambda job: job["progress"][counter] > 0)
            struck_at = strike(cluster, fault, rank)
            assert job["status"] == "running"
            told = last_words(lines)
            assert rank == 0 or fault == "kill" or f"rank {rank} (" in told

        server.wait_for("starting it again")
        seconds, log = time.monotonic() - struck_at, server.log()
        node = cluster.nodes[rank]
        named = rf"rank {rank} \({node}\) (has been silent|has heard no|is lost)"
        by_mpirun = rf"rank {rank} with PID \d+ on\s+node {node}"
        assert phase == "launch" or re.search(f"{named}|{by_mpirun}", log), log
        if fault == "partition":
            server.wait_for("starting it again in 2 s")
            cluster.cable(node, "mend")

        server.wait_for("ready on", log.count("ready on") + 1)
        text = text_of(ended(server, job_id))
        assert text.startswith(case["answer"]) if phase == "decode" else text == case["answer"]
        server.drain()
        wait_until(lambda: not cluster.leftovers())
    return seconds
