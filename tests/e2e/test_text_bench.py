"""`sfi bench --file`."""

import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from support.models import GRANITE_350M, download
from support.processes import ROOT, Server, only_error, run
from support.texts import LICENCES

TEXT = LICENCES / "GPL-3"
TASKS = ["quote", "edit", "facts", "summary", "story"]
QUICK = ["--context", 2048, "--tokens", 12, "--repeats", 1, "--budget", 32, "--recent", 32]


def bench(model, *flags, ranks=1, text=TEXT):
    result = run("bench", "--model", model, "--file", text, *flags, "--json", ranks=ranks)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)["documents"]


def test_it_tells_a_changed_text_and_a_model_that_does_not_do_the_tasks(random_model):
    (document,) = bench(random_model, *QUICK, "--recall", 0, ranks=2)
    assert (document["context"], document["cached_tokens"]) == (2048, 0)
    rows = document["rows"]
    modes = ["dense", "exact", "sfi"]
    assert [(row["task"], row["mode"]) for row in rows] == [(t, m) for t in TASKS for m in modes]
    for dense, exact, sfi in zip(rows[::3], rows[1::3], rows[2::3], strict=True):
        count = len(dense["answers"])
        assert count == (3 if dense["task"] == "facts" else 1)
        assert (dense["tokens"], dense["gap"]) == (11 * count, 1)
        assert exact["same_as_dense"] + exact["near_ties"] == count
        assert sfi["same_as_dense"] == 0
        assert sfi["gain"] == pytest.approx(sfi["tokens_per_second"] / dense["tokens_per_second"])
    assert sum(row["near_ties"] for row in rows[2::3]) < 2
    assert not any(row["done"] for row in rows[:9])


def test_a_batch_shares_the_document_unless_told_otherwise(random_model, tmp_path):
    def num_stored_bytes(name, *flags):
        folder = tmp_path / name
        flags = [*QUICK, "--task", "edit", "--batch", 3, "--kv-dir", folder, *flags]
        (document,) = bench(random_model, "--mode", "dense", *flags)
        assert len({answer["text"] for answer in document["rows"][0]["answers"]}) > 1
        # The files' sizes include reserved space, which reads as zeros.
        return sum(len(path.read_bytes().replace(b"\0", b"")) for path in folder.rglob("*.sfi-kv"))

    assert num_stored_bytes("own", "--separate-documents") > 2 * num_stored_bytes("shared")
    (again,) = bench(random_model, *QUICK, "--task", "story", "--kv-dir", tmp_path / "shared")
    assert again["cached_tokens"] == 2048


def test_a_text_is_the_same_however_it_was_saved_and_may_end_early(random_model, tmp_path):
    text = "a（鯨）は，" * 60 + "\n\n" + TEXT.read_text()[:500]
    (tmp_path / "plain").write_text(text)
    (tmp_path / "windows").write_bytes(text.replace("\n", "\r\n").encode("utf-16"))
    flags = [*QUICK, "--context", 4096, "--task", "quote", "--mode", "dense"]
    plain, windows = (
        bench(random_model, *flags[2:], text=tmp_path / n)[0] for n in ("plain", "windows")
    )
    assert len(text.encode()) < plain["context"] == windows["context"] < 4096
    assert plain["rows"][0]["answers"] == windows["rows"][0]["answers"]


def test_a_peer_gets_the_same_requests(random_model, tmp_path):
    flags = ["--context", 2048, "--tokens", 16, "--repeats", 1, "--task", "facts"]
    flags += ["--mode", "exact", "--json"]
    report = run("bench", "--model", random_model, "--file", TEXT, *flags).stdout
    (tmp_path / "report.json").write_text(report)
    dense, exact = json.loads(report)["documents"][0]["rows"]
    assert dense["allowed_gain"] is None
    assert exact["allowed_gain"] >= 1

    class Peer(BaseHTTPRequestHandler):
        def do_POST(self):
            asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            answer = server.complete(asked["prompt"], max_tokens=asked["n_predict"], temperature=0)
            timings = {"predicted_n": answer["usage"]["completion_tokens"], "predicted_ms": 5000}
            self.send_response(200)
            self.end_headers()
            reply = {"content": answer["choices"][0]["text"], "timings": timings}
            self.wfile.write(json.dumps(reply).encode())

    with Server(random_model) as server, HTTPServer(("127.0.0.1", 0), Peer) as peer:
        threading.Thread(target=peer.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{peer.server_port}"
        script = [sys.executable, ROOT / "scripts/compare_text.py", tmp_path / "report.json", url]
        facts, whole = subprocess.check_output(script, text=True).splitlines()[-2:]
        peer.shutdown()
    assert facts.split() == ["facts", "3.0", f"{exact['tokens_per_second']:.1f}", "True"]
    assert whole.endswith(f" {exact['tokens_per_second'] / 3:.2f}x")


def test_the_table(random_model):
    table = run("bench", "--model", random_model, "--file", TEXT, *QUICK, "--task", "facts").stdout
    assert "A document of 2048 tokens" in table
    (row,) = (line for line in table.splitlines() if line.startswith("facts    dense"))
    assert row.endswith("0 of 3  3 of 3")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--file", TEXT, "--gap", 4], "--gap"),
        (["--task", "quote"], "--file"),
        (["--file", TEXT, "--task", "sing"], "sing"),
        (["--file", TEXT, "--context", 100], "give at least"),
        (["--file", TEXT, "--context", 8192], "lower --context by"),
        (["--file", TEXT, "--context", 2048, "--batch", 8, "--kv-device", "16M"], "lower --batch"),
        (["--file", "/dev/null"], "give a longer --file"),
        (["--file", "gone.txt"], "gone.txt"),
    ],
)
def test_bad_input_is_refused_before_the_prefill(random_model, flags, words):
    assert words in only_error(run("bench", "--model", random_model, *flags, ranks=2))


@pytest.mark.long
def test_the_default_models_answers_are_those_of_transformers_and_are_judged():
    folder = download(GRANITE_350M)
    flags = ["--context", 4096, "--tokens", 48, "--repeats", 1, "--mode", "exact"]
    (document,) = bench(folder, *flags)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    # The model itself drops a word from the quotation, and gives the second fact for the third.
    done = {"quote": 0, "edit": 1, "facts": 2, "summary": 1, "story": 1}
    for row in document["rows"]:
        assert row["done"] == done[row["task"]], row
        assert row["same_as_dense"] + row["near_ties"] == len(row["answers"]), row
        if row["mode"] == "exact" or row["task"] in ("summary", "story"):  # these have near-ties
            continue
        for answer in row["answers"]:
            prompt = document["token_ids"] + answer["request_ids"]
            (ids,) = model.generate(torch.tensor([prompt]), max_new_tokens=48, do_sample=False)
            assert answer["text"] == tokenizer.decode(ids[len(prompt) :], skip_special_tokens=True)
