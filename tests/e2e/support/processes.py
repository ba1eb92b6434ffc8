"""Running the program as a user would."""

import contextlib
import os
import re
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import httpx
import openai
import pytest

ROOT = Path(__file__).resolve().parents[3]
BUILD = ROOT / os.environ.get("SFI_TEST_BUILD", "build")
EMULATED = {"SFI_CUDA_LIBRARY": str(BUILD / "libsfi_cuda_emulated.so")}
# For tests that must see small differences, which rounding operands to bf16 would hide.
IN_F32 = {"SFI_CPU_KERNELS": "f32"}
# Open MPI 5's mpirun has no quiet mode. As the ranks exit, its PMIx server may add a line anywhere.
PMIX_NOTICE = re.compile(r"^\[\S+\] PMIX ERROR: PMIX_ERR_UNREACH .*\n", re.MULTILINE)
PRTERUN_NOTICE = re.compile(r"-+\nprterun detected that .*?\n-+\n", re.DOTALL)


def command(*args, ranks=1):
    launcher = [ROOT / "scripts/mpirun", "-np", ranks] if ranks > 1 else []
    return [str(part) for part in (*launcher, BUILD / "sfi", *args)]


def run(*args, ranks=1, env=None, stdin=b"", cwd=None, timeout=120):
    result = subprocess.run(
        command(*args, ranks=ranks),
        input=stdin,
        capture_output=True,
        cwd=cwd,
        timeout=timeout,
        env=os.environ | (env or {}),
    )
    result.stdout, result.stderr = result.stdout.decode(), result.stderr.decode()
    return result


def only_error(result):
    """The message of a run that was refused, which must be its one error."""
    own = PRTERUN_NOTICE.sub("", PMIX_NOTICE.sub("", result.stderr))
    errors = [line for line in own.splitlines() if " info: " not in line]
    assert (result.returncode, len(errors)) == (2, 1), result.stderr
    assert errors[0].startswith("sfi: error: ")
    return errors[0]


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return value


def children(pid):
    tasks = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for task in tasks for child in task.read_text().split()]


def rank_of(pid):
    environment = Path(f"/proc/{pid}/environ").read_bytes()
    return int(re.search(rb"OMPI_COMM_WORLD_RANK=(\d+)", environment)[1])


def small_disk(folder, size):
    """A wrapper under which `folder` is a file system of that size."""
    mount = f'mount -t tmpfs -o size={size} none "$0" && exec "$@"'
    wrapper = ["unshare", "-Urm", "sh", "-c", mount, str(folder)]
    if subprocess.run([*wrapper, "true"], capture_output=True).returncode != 0:
        pytest.skip("mount namespaces are not allowed here")
    return wrapper


class Client:
    """Calls that must succeed, through `self.client`."""

    def post(self, path, **body):
        response = self.client.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def complete(self, prompt, **fields):
        return self.post("/v1/completions", **({"prompt": prompt, "temperature": 0} | fields))

    def get(self, path, **parameters):
        response = self.client.get(path, params=parameters)
        assert response.status_code == 200, response.text
        return response.json()


class Server(Client, contextlib.AbstractContextManager):
    """`sfi serve` on a free port. Leaving the block stops it, and expects a clean exit."""

    def __init__(self, model, *flags, ranks=1, env=None, port=0, wrapper=()):
        if "--drain-timeout" not in flags:
            flags = (*flags, "--drain-timeout", 0)
        self.folder = tempfile.TemporaryDirectory()
        self.log_path = Path(self.folder.name) / "log"
        with self.log_path.open("wb") as log:
            self.process = subprocess.Popen(
                [
                    *wrapper,
                    *command("serve", "--model", model, "--port", port, *flags, ranks=ranks),
                ],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | {"XDG_STATE_HOME": self.folder.name} | (env or {}),
            )
        self.url = wait_until(self.address, timeout=600)
        self.client = httpx.Client(base_url=self.url, timeout=600, trust_env=False)

    def log(self):
        return self.log_path.read_text()

    def address(self):
        assert self.process.poll() is None, self.log()
        found = re.search(r"ready on (\S+) ", self.log())
        return found and found[1]

    def openai(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

    def kill(self):
        """SIGKILL to every rank."""
        for pid in self.rank_pids() or [self.process.pid]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.process.wait(60)

    def rank_pids(self):
        """Of the launcher's children, in order of rank."""
        return sorted(children(self.process.pid), key=rank_of)

    def __exit__(self, error_type, *_):
        with self.folder, contextlib.closing(self.client):
            if self.process.poll() is not None:
                return
            self.process.send_signal(signal.SIGUSR1)
            try:
                code = self.process.wait(60)
            finally:
                self.process.terminate()
            assert error_type or code == 0, self.log()
