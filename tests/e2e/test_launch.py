"""The launcher on one host, and what `cmake --install` puts in place."""

import json
import os
import re
import signal
import subprocess
from pathlib import Path

import httpx
import pytest

from support.probe import make_case
from support.processes import BUILD, ROOT, children, run, wait_until


@pytest.fixture
def launch(tmp_path):
    """With an mpirun that prints its hostfile, and ends with each of `codes` in turn."""

    def with_mock(*args, codes=(0,)):
        (tmp_path / "codes").write_text("".join(f"{code}\n" for code in codes))
        (tmp_path / "mpirun").write_text(
            '#!/bin/sh\n[ "$1" != --version ] || exit 0\n'
            'for word; do [ "$last" != --hostfile ] || cat "$word"; last=$word; done\n'
            'read -r code <codes; sed -i 1d codes; exit "$code"\n'
        )
        (tmp_path / "mpirun").chmod(0o755)
        return subprocess.run(
            [ROOT / "cluster/launch", "--interface=any", "--program", BUILD / "sfi", *args],
            env=os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"},
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=60,
        )

    return with_mock


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_hostfiles_as_people_save_them(launch, tmp_path, encoding, newline):
    lines = ["a", "", "# café", "  b.x\tslots = 8  # two more below", "b.x:2", "me@c", "a"]
    (tmp_path / "my hosts").write_bytes(newline.join(lines).encode(encoding))
    result = launch("--hostfile", "my hosts", "serve")
    assert result.stdout.splitlines() == ["a slots=2", "b.x slots=10", "me@c slots=1"]


@pytest.mark.parametrize(
    ("content", "flags", "words"),
    [
        ("a\nb slots=0", [], "line 2 of hosts"),
        ("-oProxyCommand=x", [], "line 1 of hosts"),
        ("# none", [], "names no host"),
        ("a", ["--ranks", "2"], "not both"),
        ("a", ["--restarts", "a[$(x)]"], "must be a count"),
        ("a", ["--model", "m"], "after its command"),
        ("a", ["--program", "missing"], "no program missing"),
    ],
)
def test_bad_input_is_refused(launch, tmp_path, content, flags, words):
    (tmp_path / "hosts").write_text(content)
    result = launch("--hostfile", "hosts", *flags, "serve")
    assert (result.returncode, words in result.stderr) == (2, True), result.stderr


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("flags", "codes", "pauses"),
    [
        ([], [137, 2, 0], ["1", "2"]),
        ([], [2], []),
        (["--restarts", "1"], [1, 1], ["1"]),
    ],
)
def test_failures_are_retried_with_back_off_but_bad_input_is_not(launch, flags, codes, pauses):
    result = launch(*flags, "serve", codes=codes)
    assert result.returncode == codes[-1]
    assert re.findall(r"again in (\d+) s", result.stderr) == pauses


@pytest.mark.parametrize("command", [["run", "Why?"], ["batch", "-i", "-", "-o", "out"]])
def test_what_may_have_read_a_pipe_is_not_started_again(launch, command):
    assert launch(*command, codes=[1, 0]).returncode == 1


@pytest.mark.parametrize(
    "launcher", [["scripts/mpirun", "-np", "1"], ["cluster/launch", "--ranks", "1", "--program"]]
)
def test_half_a_line_of_an_answer_stays_on_standard_output(launcher, tmp_path):
    script = tmp_path / "answer"
    script.write_text("printf half; sleep 0.2; echo log >&2; sleep 0.2; echo")
    args = [*launcher, "/bin/sh", script]
    assert subprocess.check_output(args, stdin=subprocess.DEVNULL, cwd=ROOT) == b"half\n"


def test_an_installed_server_hides_its_key_and_drains_on_ctrl_c(probe_model, tmp_path):
    subprocess.run(["cmake", "--install", BUILD, "--prefix", tmp_path], check=True)
    version = subprocess.check_output([tmp_path / "bin/sfi", "--version"], text=True)
    assert version == run("--version").stdout
    assert "not installed" not in version
    assert re.search(r"^MPI: Open MPI v\d.*\nUCX: \d", version, re.MULTILINE)

    case, log = make_case(3000, seed=0), tmp_path / "log"
    flags = ["--ranks", "2", "serve", "--model", probe_model, "--port", "0", "--api-key", "s3 $x"]
    # Tests that a script runs in the background inherit an ignored SIGINT.
    launch = ["env", "--default-signal=INT", tmp_path / "bin/sfi-launch", *flags]
    with log.open("w") as file:
        launcher = subprocess.Popen(launch, stderr=file, cwd=tmp_path, start_new_session=True)
    try:
        url = wait_until(lambda: re.search(r"ready on (\S+)", log.read_text()))[1]
        (mpirun,) = children(launcher.pid)
        for pid in (launcher.pid, mpirun, *children(mpirun)):
            assert b"s3 $x" not in Path(f"/proc/{pid}/cmdline").read_bytes()
        with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
            assert client.get("/v1/models").status_code == 401
            client.headers["Authorization"] = "Bearer s3 $x"
            body = {"prompt": case["prompt"], "temperature": 0, "max_tokens": 100}
            reply = client.post("/v1/completions", json=body).json()
            assert reply["choices"][0]["text"] == case["answer"]
            metrics = client.get("/metrics").text
        os.killpg(launcher.pid, signal.SIGINT)  # as a terminal does
        assert launcher.wait(60) == 0
        assert "draining" in log.read_text()
    finally:
        launcher.kill()

    dashboard = json.loads((tmp_path / "share/sfi/grafana.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    charted = set(re.findall(r"sfi_\w+", " ".join(queries)))
    assert charted
    assert charted <= set(re.findall(r"^sfi_\w+", metrics, re.MULTILINE))
