"""Each way to install, from a clone of HEAD, on a system that has nothing of this one's."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import httpx
import pytest

from support.documents import SIGNER, SIGNER_QUESTION, forty_pages
from support.jobs import probe_body
from support.probe import make_case
from support.processes import ROOT, wait_until

NETWORK = {
    name: value
    for name, value in os.environ.items()
    if re.fullmatch(
        r"HF_HUB_\w+|HF_ENDPOINT|\w+_proxy|\w+_PROXY|SSL_CERT_\w+|\w+_CA_BUNDLE|PIP_CERT", name
    )
}
ENVIRONMENT = NETWORK | {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "LANG": "C.UTF-8"}
NOBODY = 65534


def clone(folder):
    subprocess.run(["git", "clone", "--quiet", ROOT.as_uri(), folder], check=True)


class Root:
    """A Debian system in a folder. What is mounted in it goes with the command."""

    def __init__(self, base, path):
        subprocess.run(["cp", "-a", base, path], check=True)
        self.path, self.user, self.folder = path, "root", "/"

    def command(self, line):
        mounts = 'for name in dev proc sys; do mount --rbind /$name "$0/$name"; done'
        enter = ["unshare", "--mount", "sh", "-c", mounts + '; exec chroot "$0" "$@"', self.path]
        as_user = ["setpriv", f"--reuid={self.user}", f"--regid={self.user}", "--clear-groups"]
        script = f"cd {self.folder}; export HOME=~{self.user}; {line}"
        return [*enter, *as_user, "bash", "-ec", script]

    def run(self, line):
        subprocess.run(self.command(line), env=ENVIRONMENT, check=True)

    @contextlib.contextmanager
    def serve(self, line):
        log = self.path / "log"
        with log.open("w") as file:
            command = self.command(f"exec {line} --port 0")
            process = subprocess.Popen(command, env=ENVIRONMENT, stderr=file)

        def address():
            assert process.poll() is None, log.read_text()
            return re.search(r"ready on (\S+)", log.read_text())

        try:
            url = wait_until(address, timeout=900)[1]
            with httpx.Client(base_url=url, trust_env=False, timeout=300) as client:
                assert len(client.get("/v1/cluster").json()["ranks"]) == 2
                yield client
        finally:
            process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 0

    def check_answers(self, server, program, probe_model):
        question = [{"role": "user", "content": "What is the capital of France?"}]
        with self.serve(server) as client:
            body = {"messages": question, "temperature": 0, "max_tokens": 20}
            assert "Paris" in client.post("/v1/chat/completions", json=body).text
            (self.path / "lease.pdf").write_bytes(forty_pages())
            (self.path / "lease.pdf").chmod(0o644)
            flags = f"--url {client.base_url} --temperature 0 --max-tokens 40 --file /lease.pdf"
            self.run(f"{program} submit {flags} '{SIGNER_QUESTION}' | grep '{SIGNER}'")
        shutil.copytree(probe_model, self.path / "probe")
        subprocess.run(["chmod", "-R", "a+rX", self.path / "probe"], check=True)
        case = make_case(8192, seed=0)
        with self.serve(f"{server} --model /probe") as client:
            reply = client.post("/v1/completions", json=probe_body(case)).json()
            assert reply["choices"][0]["text"] == case["answer"]


@pytest.fixture(scope="module")
def stages():
    """The container recipe's two stages, each run in a fresh root, and its entry point."""
    if os.geteuid() != 0:
        pytest.skip("debootstrap needs root")
    with tempfile.TemporaryDirectory() as folder:
        base, roots = Path(folder) / "base", []
        subprocess.run(["debootstrap", "--variant=minbase", "bookworm", base], check=True)
        shutil.copy("/etc/hosts", base / "etc")
        trusted = base / "usr/local/share/ca-certificates"
        trusted.mkdir(parents=True)
        shutil.copy("/etc/ssl/certs/ca-certificates.crt", trusted)
        recipe = (ROOT / "cluster/Containerfile").read_text().replace("\\\n", "")
        for word, rest in re.findall(r"^([A-Z]+) (.*)", recipe, re.MULTILINE):
            match word, rest.split():
                case "FROM", _:
                    roots.append(Root(base, Path(folder) / str(len(roots))))
                case "COPY", [".", target]:
                    clone(f"{roots[-1].path}{target}")
                case "COPY", ["--from=build", pattern, target]:
                    for path in roots[0].path.glob(pattern[1:]):
                        shutil.copy(path, f"{roots[-1].path}{target}")
                case "WORKDIR", [target]:
                    roots[-1].folder = target
                case "USER", [user]:
                    roots[-1].user = user
                case "RUN", _:
                    roots[-1].run(rest)
                case "ENTRYPOINT", _:
                    (entry_point,) = json.loads(rest)
                case _:
                    assert word in ("ARG", "VOLUME", "EXPOSE", "CMD")
        yield *roots, entry_point


def test_the_package_serves_with_only_what_it_depends_on(stages, probe_model):
    _, installed, entry_point = stages
    installed.run("sfi --version | grep -x 'CUDA: no'; test ! -e /usr/bin/g++")
    installed.check_answers(f"{entry_point} --ranks 2 serve", "sfi", probe_model)


def test_a_clone_serves_and_passes_its_tests_with_no_cuda_toolkit(stages, probe_model):
    built, *_ = stages
    built.check_answers("scripts/serve", "build/sfi", probe_model)
    built.run("scripts/test")


def test_conda_forge_s_libraries_serve_without_root():
    micromamba = shutil.which("micromamba") or pytest.skip("there is no micromamba")
    with tempfile.TemporaryDirectory() as home:
        clone(f"{home}/sfi")
        options = {"cwd": f"{home}/sfi", "env": ENVIRONMENT | {"HOME": home}, "check": True}
        if os.geteuid() == 0:
            subprocess.run(["chown", "-R", f"{NOBODY}:{NOBODY}", home], check=True)
            options |= {"user": NOBODY, "group": NOBODY, "extra_groups": []}
        prefix = ["--prefix", f"{home}/environment"]
        subprocess.run([micromamba, "create", "-yq", *prefix, "-f", "environment.yml"], **options)
        script = "scripts/build; build/sfi --version | grep 'Open MPI v5'; scripts/test"
        subprocess.run([micromamba, "run", *prefix, "bash", "-ec", script], **options)
