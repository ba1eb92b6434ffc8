"""Separate nodes in namespaces, from cluster/test-cluster, and a server launched on them."""

import contextlib
import os
import shlex
import signal
import subprocess
import tempfile
from pathlib import Path

import httpx
import pytest

from support.processes import BUILD, ROOT, Client, children, rank_of, wait_until

NOT_ALLOWED = 77


class Cluster(contextlib.AbstractContextManager):
    """Leaving the block ends every process on it."""

    def __init__(self, nodes=4, as_root=False):
        self.temporary = tempfile.TemporaryDirectory(prefix="sfi-")
        self.folder = Path(self.temporary.name)
        self.nodes = [f"node{number + 1}" for number in range(nodes)]
        script = [ROOT / "cluster/test-cluster", "--nodes", str(nodes), "--dir", self.folder]
        script += ["--as-root"] if as_root else []
        self.as_user = [] if as_root else ["--user", "--preserve-credentials"]
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        self.process = subprocess.Popen(
            [*script, "sh", "-c", "echo $PATH; cat"], text=True, **pipes
        )
        self.path = self.process.stdout.readline().strip()
        if not self.path:
            reason = self.process.communicate()[1]
            assert self.process.returncode == NOT_ALLOWED, reason
            pytest.skip(reason.strip())
        (self.switch,) = children(*children(self.process.pid))
        self.started = []

    def at_switch(self, *args):
        spaces = [*self.as_user, "--net", "--mount", "--uts", "--pid"]
        enter = ["nsenter", "--target", self.switch, *spaces, f"--wd={self.folder}"]
        return [str(part) for part in (*enter, "env", f"PATH={self.path}", *args)]

    def on(self, node, *args):
        return self.at_switch("ssh", node, "exec " + shlex.join(map(str, args)))

    def run(self, node, *args):
        return subprocess.check_output(self.on(node, *args), text=True, timeout=120)

    def start(self, node, *args, **options):
        self.started.append(subprocess.Popen(self.on(node, *args), **options))
        return self.started[-1]

    def cable(self, node, state):
        subprocess.run(self.at_switch("cable", node, state), check=True)

    def client(self, port):
        """Of node1's loopback address, so that it adds nothing to the links' counters."""
        socket = self.folder / f"port-{port}"
        if not socket.exists():
            forward = [f"UNIX-LISTEN:{socket},fork", f"TCP:127.0.0.1:{port}"]
            self.start("node1", "socat", *forward, stderr=subprocess.DEVNULL)
            wait_until(socket.exists)
        transport = httpx.HTTPTransport(uds=str(socket))
        return httpx.Client(transport=transport, base_url="http://localhost", timeout=120)

    def pids(self, *names):
        """Of its living processes that have one of those names."""
        space, found = os.readlink(f"/proc/{self.switch}/ns/pid"), []
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                name = os.path.basename(os.readlink(folder / "exe"))
                if name in names and os.readlink(folder / "ns/pid") == space:
                    found.append(int(folder.name))
        return found

    def rank_pid(self, rank):
        for pid in self.pids("sfi"):
            with contextlib.suppress(OSError, TypeError):  # it is starting, or ending
                if rank_of(pid) == rank:
                    return pid
        return None

    def count_bytes(self, nodes, *ways):
        """As their interfaces count them. A way is `tx` or `rx`."""
        counters = [f"/sys/class/net/v0/statistics/{way}_bytes" for way in ways]
        return sum(int(n) for node in nodes for n in self.run(node, "cat", *counters).split())

    def sent_bytes(self):
        return self.count_bytes(self.nodes, "tx")

    def leftovers(self):
        """Processes of a job, and shared memory."""
        listing = "ls -A /dev/shm; tail -n +2 /proc/sysvipc/shm"
        shared = [self.run(node, "sh", "-c", listing) for node in self.nodes]
        programs = ["sfi", "orterun", "orted", "prte", "prted"]
        return [*self.pids(*programs), *filter(None, shared)]

    def __exit__(self, *_):
        with self.temporary:
            self.process.communicate(timeout=60)
            for process in self.started:
                process.wait(60)


class Launched(Client):
    """`cluster/launch ... serve` on node1, with a rank on each node."""

    def __init__(self, cluster, model, *flags, launcher_flags=()):
        self.log_path = cluster.folder / f"log-{len(cluster.started)}"
        where = ["--hostfile", cluster.folder / "hostfile", "--tcp", "--program", BUILD / "sfi"]
        launch = [ROOT / "cluster/launch", *where, *launcher_flags]
        with self.log_path.open("wb") as log:
            self.process = cluster.start(
                "node1", *launch, "serve", "--model", model, *flags, stdout=log, stderr=log
            )
        self.client = cluster.client(8000)

    def log(self):
        return self.log_path.read_text()

    def wait_for(self, text, count=1):
        def is_there():
            assert self.process.poll() is None, self.log()
            return self.log().count(text) >= count

        try:
            wait_until(is_there, timeout=60)
        except AssertionError:
            pytest.fail(f"no {text!r} in:\n{self.log()}")
        return self

    def drain(self):
        os.kill(*children(self.process.pid), signal.SIGTERM)
        assert self.process.wait(60) == 0, self.log()
