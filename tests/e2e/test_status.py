"""Metrics, the cluster, the schema and the log."""

import re

import openapi_spec_validator
import pytest

from support.counts import metrics
from support.probe import make_case
from support.processes import Server, wait_until
from support.schemas import OWN, check_own


@pytest.fixture(scope="module")
def server(probe_model):
    with Server(probe_model, ranks=2) as running:
        yield running


def test_metrics_count_what_a_reply_reports(server):
    before = metrics(server)
    reply = server.complete(make_case(3000, 0)["prompt"], max_tokens=100, sfi={"mode": "sfi"})
    wait_until(lambda: metrics(server)["sfi_idle_pages",] == 3000 // 256)
    grown = {key: value - before[key] for key, value in metrics(server).items()}
    assert grown["sfi_steps_total", "slow"] == reply["sfi"]["slow_steps"] == 3
    assert grown["sfi_steps_total", "fast"] == reply["sfi"]["fast_steps"]
    assert grown["sfi_prefilled_tokens_total",] == 3000
    assert grown["sfi_time_to_first_token_seconds_count",] == 1
    assert (
        grown["sfi_time_between_tokens_seconds_count",] == reply["usage"]["completion_tokens"] - 1
    )
    assert grown["sfi_link_bytes_total", "ring"] > reply["sfi"]["ring_bytes"] > 0
    assert grown["sfi_link_bytes_total", "gather"] > reply["sfi"]["gather_bytes"] > 0
    assert grown["sfi_sequences_ended_total", "stop"] == 1


def test_the_cluster_shows_a_running_sequence(server):
    body = {"prompt": "x " * 500_000, "stream": True}
    with server.client.stream("POST", "/v1/completions", json=body) as response:
        lines = response.iter_lines()
        next(lines)
        cluster = check_own("Cluster", server.get("/v1/cluster"))
        assert metrics(server)["sfi_sequences", "running"] == 1
    assert cluster["sequences"] == {"waiting": 0, "running": 1}
    assert sorted(rank["decoding"] for rank in cluster["ranks"]) == [0, 1]
    assert all(rank["tiers"]["device"]["pages"] > 0 for rank in cluster["ranks"])


def test_the_schema_is_valid_and_lists_every_route(server):
    assert server.get("/openapi.json") == OWN
    openapi_spec_validator.validate(OWN)
    listed = server.client.get("/nothing").json()["error"]["message"]
    documented = {(method.upper(), path) for path, item in OWN["paths"].items() for method in item}
    assert set(re.findall(r"([A-Z]+) (/[^,]*)", listed)) == documented


def test_each_request_logs_one_line_with_none_of_its_text(server):
    server.complete("x")
    wait_until(lambda: server.get("/v1/cluster")["sequences"]["running"] == 0)
    before = len(server.log())
    server.complete("confidential", n=2)
    server.client.post("/v1/completions", json={"prompt": "x", "max_tokens": "confidential"})
    wait_until(lambda: server.log()[before:].count("\n") >= 2)  # a line may follow its reply
    logged = server.log()[before:]
    assert len(logged.splitlines()) == 2
    assert "confidential" not in logged
