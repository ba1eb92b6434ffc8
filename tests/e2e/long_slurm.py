"""The batch script on a real Slurm of one node, with its own configuration and key."""

import json
import os

import pytest

from support.cluster import Cluster
from support.jobs import probe_body
from support.probe import make_case
from support.processes import BUILD, ROOT, wait_until

CONFIG = """
ClusterName=test
SlurmctldHost=node1
SlurmUser=root
AuthInfo=socket={folder}/munge,cred_expire=5
StateSaveLocation={folder}/saved
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/node.pid
SlurmctldLogFile={folder}/controller.log
SlurmdLogFile={folder}/node.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1
ReturnToService=2
NodeName=node1 CPUs=8
PartitionName=all Nodes=node1 Default=YES
"""


class Slurm:
    def __init__(self, cluster):
        self.cluster, self.folder = cluster, cluster.folder
        (self.folder / "slurm.conf").write_text(CONFIG.format(folder=self.folder))
        (self.folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (self.folder / "key").touch(0o600)
        (self.folder / "key").write_bytes(os.urandom(128))
        self.env = ["env", f"SLURM_CONF={self.folder}/slurm.conf", f"SFI_PROGRAM={BUILD}/sfi"]
        files = [f"--{name}-file={self.folder}/{name}" for name in ("key", "pid", "seed")]
        cluster.start("node1", "munged", "-Ff", f"--socket={self.folder}/munge", *files)
        wait_until((self.folder / "munge").exists)
        for daemon in ("slurmctld", "slurmd"):
            cluster.start("node1", *self.env, daemon, "-D")
        wait_until(lambda: self.run("sinfo", "--noheader", "--format=%t") == "idle")

    def run(self, *args):
        return self.cluster.run("node1", *self.env, *args).strip()

    def submit(self, *args):
        return self.run("sbatch", "--parsable", "--ntasks=2", ROOT / "cluster/sfi.sbatch", *args)

    def state(self, job):
        return self.run("squeue", "--noheader", "--states=all", "--format=%T", f"--job={job}")

    def log(self, job):
        path = self.folder / f"sfi-{job}.log"
        return path.read_text() if path.exists() else ""


@pytest.fixture
def slurm():
    with Cluster(nodes=1, as_root=True) as cluster:
        yield Slurm(cluster)


def test_a_server_is_requeued_after_a_failure_and_scancel_drains_it(slurm, probe_model):
    job, case = slurm.submit("serve", "--model", probe_model), make_case(65536, seed=0)
    wait_until(lambda: "ready on" in slurm.log(job))
    os.kill(slurm.cluster.pids("sfi")[-1], 9)
    wait_until(lambda: slurm.log(job).count("ready on") == 2, timeout=180)
    client = slurm.cluster.client(8000)
    assert len(client.get("/v1/cluster").json()["ranks"]) == 2
    with client.stream(
        "POST", "/v1/completions", json=probe_body(case) | {"stream": True}
    ) as reply:
        slurm.run("scancel", job)
        chunks = [json.loads(line[6:]) for line in reply.iter_lines() if "choices" in line]
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == case["answer"]
    wait_until(lambda: slurm.state(job) == "CANCELLED")
    after = slurm.log(job).rpartition("ready on")[2]
    assert "draining" in after
    assert "sfi: error" not in after
    assert "Killed" not in after
    assert slurm.cluster.pids("sfi") == []


def test_a_batch_that_a_requeue_cuts_off_finishes_afterwards(slurm, probe_model):
    cases = {str(seed): make_case(2000, seed) for seed in range(400)}
    lines = [
        {"custom_id": name, "url": "/v1/completions", "body": probe_body(case)}
        for name, case in cases.items()
    ]
    (slurm.folder / "in").write_text("".join(json.dumps(line) + "\n" for line in lines))
    job = slurm.submit("batch", "--model", probe_model, "-i", "in", "-o", "out")
    results = slurm.folder / "out"
    wait_until(lambda: results.exists() and "\n" in results.read_text())
    slurm.run("scontrol", "requeue", job)
    wait_until(lambda: slurm.state(job) == "PENDING")
    assert 0 < results.read_text().count("\n") < len(cases)
    wait_until(lambda: slurm.state(job) == "COMPLETED", timeout=300)
    answered = [json.loads(line) for line in results.read_text().splitlines()]
    assert len(answered) == len(cases)
    for each in answered:
        assert each["response"]["body"]["choices"][0]["text"] == cases[each["custom_id"]]["answer"]
