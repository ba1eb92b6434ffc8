"""Four nodes over TCP, each with its own state folder and a link of 1 Gbit/s."""

import time

import pytest

from support.cluster import Cluster, Launched
from support.counts import metrics
from support.faults import FLAGS, survive
from support.jobs import ENDLESS, ended, probe_body, submit, text_of
from support.probe import make_case
from support.processes import ROOT, wait_until

pytestmark = pytest.mark.heavy


@pytest.fixture
def cluster():
    with Cluster() as running:
        yield running


def test_jobs_come_back_whole_and_traffic_follows_the_slow_steps(cluster, probe_model):
    server = Launched(cluster, probe_model).wait_for("ready on")
    assert [rank["host"] for rank in server.get("/v1/cluster")["ranks"]] == cluster.nodes
    cases = [make_case(32768, seed) for seed in range(2)]
    jobs = [submit(server, probe_body(case)) for case in cases]
    assert [text_of(ended(server, job)) for job in jobs] == [case["answer"] for case in cases]

    def sent(slow_steps, gap):
        before = cluster.sent_bytes()
        options = {"mode": "sfi", "recall": 0, "min_gap": gap, "max_gap": gap}
        num_tokens = gap * slow_steps + 1
        reply = server.complete(
            cases[0]["prompt"], max_tokens=num_tokens, ignore_eos=True, sfi=options
        )
        assert reply["sfi"]["slow_steps"] == slow_steps + 1
        return cluster.sent_bytes() - before, reply["sfi"]["ring_bytes"]

    # The gaps are short, since plans and heartbeats add bytes with time, more on a busy machine.
    (prefill, _), (base, counted) = sent(0, 2), sent(16, 2)
    more_tokens, more_slow_steps = sent(16, 8)[0], sent(64, 2)[0]
    print(f"bytes past the prefill: {[n - prefill for n in (base, more_tokens, more_slow_steps)]}")
    assert base > counted  # so the ranks did use these links
    assert more_tokens - prefill < 2 * (base - prefill)
    assert more_slow_steps - prefill > 2.5 * (more_tokens - prefill)

    server.drain()
    assert cluster.leftovers() == []
    for rank, node in enumerate(cluster.nodes):
        (pages,) = (cluster.folder / node).rglob("*.sfi-kv")
        assert pages.parent.name == f"rank-{rank}"
        assert pages.stat().st_size > 2**20


def test_fast_steps_send_nothing_between_groups(cluster, probe_model):
    flags = ["--tensor-parallel", 2, "--latency-target", 30, "--drain-timeout", 0]
    server = Launched(cluster, probe_model, *flags).wait_for("ready on")
    assert "2 group(s) span hosts" in server.log()
    num_steps, case = 4000, make_case(3000, seed=0)
    options = {"mode": "sfi", "min_gap": num_steps + 1, "max_gap": num_steps + 1}
    body = ENDLESS | {"prompt": case["prompt"], "sfi": options}

    def between_groups():
        counts = metrics(server)
        return sum(counts["sfi_link_bytes_total", link] for link in ("ring", "gather"))

    def fast_steps():
        return metrics(server)["sfi_steps_total", "fast"]

    def after(count):
        """The steps so far, the time, and the bytes on the second and the first group's wires."""
        wait_until(lambda: fast_steps() >= count)
        wires = [
            cluster.count_bytes(each, "tx", "rx") for each in (cluster.nodes[2:], cluster.nodes[:2])
        ]
        return fast_steps(), time.monotonic(), *wires

    submit(server, body | {"max_tokens": num_steps + 1})
    first, last = after(100), after(num_steps)
    steps, seconds, between, within = (b - a for a, b in zip(first, last, strict=True))
    print(
        f"{steps:.0f} fast steps in {seconds:.1f} s: {within} bytes in the group, {between} beyond"
    )
    assert steps > 1000
    assert within > 1000 * steps
    # Heartbeats go on, and a report ends the round. One packet in each step would be 66 bytes.
    assert between < 2000 * seconds + 4 * steps

    def counted(num_tokens):
        before = between_groups()
        server.post("/v1/completions", **body | {"max_tokens": num_tokens})
        return between_groups() - before

    assert counted(2) == counted(200) > 0
    assert server.complete(case["prompt"], max_tokens=100)["choices"][0]["text"] == case["answer"]
    server.drain()


def test_ranks_of_one_host_are_neighbours_on_the_ring(cluster, probe_model):
    (cluster.folder / "hostfile").write_text("node1 slots=2\nnode2 slots=2\n")
    in_turn = ["--mpirun-flag", "--rank-by", "--mpirun-flag", "node"]
    server = Launched(cluster, probe_model, launcher_flags=in_turn).wait_for("ready on")
    hosts = [rank["host"] for rank in server.get("/v1/cluster")["ranks"]]
    assert hosts == ["node1", "node1", "node2", "node2"]
    case = make_case(3000, seed=0)
    assert server.complete(case["prompt"], max_tokens=100)["choices"][0]["text"] == case["answer"]
    server.drain()


def test_the_environment_reaches_other_nodes_as_text(cluster):
    value, where = "a b'; $(c)", ["--hostfile", "hostfile", "--program", "/usr/bin/printenv"]
    launch = ["env", f"HF_HOME={value}", ROOT / "cluster/launch", *where]
    assert cluster.run("node1", *launch, "HF_HOME").splitlines() == [value] * 4
    assert cluster.run("node1", *launch, "NCCL_SOCKET_IFNAME").splitlines() == ["=v0"] * 4


def test_the_launcher_recovers(probe_model):
    """long_faults.py has every other fault, rank and phase."""
    survive(probe_model, "kill", 0, "decode")


def test_a_cut_link_that_no_heartbeat_crosses_ends_the_job(cluster, probe_model):
    server = Launched(cluster, probe_model, *FLAGS).wait_for("ready on")
    nowhere = ["10.77.0.3", "lladdr", "02:00:00:00:00:01", "dev", "v0", "nud", "permanent"]
    cluster.run("node2", "ip", "neighbour", "replace", *nowhere)
    reply = server.client.post("/v1/completions", json={"prompt": "x" * 3000})
    assert reply.status_code == 503
    assert "no tensor has reached" in reply.text
    assert "rank 2 (node3)" in reply.text
