"""One probe case, from its first prefill through a crash and a restart."""

import re
import subprocess
import time
from pathlib import Path

from support.jobs import ended, probe_body
from support.processes import command, wait_until


def process_peak_mebibytes(pid):
    return int(re.search(r"VmHWM:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def resident_mebibytes(pid):
    return int(re.search(r"VmRSS:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def peak_mebibytes(server):
    """Of each rank."""
    return [process_peak_mebibytes(pid) for pid in server.rank_pids()]


def pipe_to_submit(server, case, *flags):
    """Returns what it printed."""
    args = command("submit", "--url", server.url, "--temperature", 0, "--max-tokens", 100, *flags)
    done = subprocess.run(args, input=case["prompt"], capture_output=True, text=True, check=True)
    return done.stdout.removesuffix("\n")


def newest_job(server):
    return server.get(f"/v1/jobs/{server.get('/v1/jobs')['data'][0]['id']}")


def seconds_to_first_token(server, case):
    """As a client sees it, with the upload and the tokenizer. The answer must be whole."""
    start, first, text = time.monotonic(), None, ""
    model = server.get("/v1/models")["data"][0]["id"]
    for chunk in server.openai().completions.create(model=model, stream=True, **probe_body(case)):
        text += chunk.choices[0].text
        first = first or (text and time.monotonic() - start)
    assert text == case["answer"]
    return first


def kill_halfway_and_resume(start_server, case):
    """Returns the tokens that were prefilled at the kill, and the finished job."""
    with start_server() as server:
        job_id = pipe_to_submit(server, case, "--detach")

        def progress():
            time.sleep(len(case["prompt"]) / 2e6)
            done = server.get(f"/v1/jobs/{job_id}")["progress"]["prefilled_tokens"]
            return done >= len(case["prompt"]) / 2 and done

        prefilled = wait_until(progress, timeout=3600)
        server.kill()
    with start_server() as server:
        job = ended(server, job_id, timeout=7200)
    assert job["result"]["choices"][0]["message"]["content"] == case["answer"]
    return prefilled, job
