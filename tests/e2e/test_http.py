"""Limits, access, and clients that misbehave."""

import email.utils
import json
import re
import socket
import subprocess
import time
from urllib.parse import urlsplit

import pytest

from support.processes import Server, wait_until

KEY = {"Authorization": "Bearer s3cret"}
ENDLESS = {"prompt": "x", "max_tokens": 10**6, "ignore_eos": True}


def connect(server):
    address = urlsplit(server.url)
    return socket.create_connection((address.hostname, address.port), timeout=60)


def post_bytes(body, version="1.1"):
    text = json.dumps(body)
    head = f"POST /v1/completions HTTP/{version}\r\nHost: localhost\r\nContent-Length: {len(text)}"
    return f"{head}\r\n\r\n{text}".encode()


def read_to_end(connection):
    with connection, connection.makefile("rb") as reader:
        return reader.read().decode()


def exchange(server, request):
    connection = connect(server)
    connection.sendall(request)
    return read_to_end(connection)


@pytest.fixture(scope="module")
def server(probe_model):
    flags = ["--max-body-size", "9MiB", "--max-queued-requests", 2, "--request-timeout", 2]
    with Server(probe_model, *flags, "--allow-origin", "https://app.test", ranks=2) as running:
        yield running


def test_a_target_in_absolute_form_and_the_date(server):
    rest = "/v1/models HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n"
    reply = exchange(server, f"GET {server.url}{rest}".encode())
    assert reply.startswith("HTTP/1.1 200")
    date = email.utils.parsedate_to_datetime(re.search(r"\r\nDate: (.*)\r\n", reply)[1])
    assert abs(date.timestamp() - time.time()) < 600
    assert exchange(server, f"GET http://other.test{rest}".encode()).startswith("HTTP/1.1 403")


def test_a_spare_line_after_a_body(server):
    health = b"\r\nGET /health HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n"
    assert exchange(server, post_bytes({"prompt": "x"}) + health).count("HTTP/1.1 200") == 2


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_has_finished_sending_gets_its_reply(server, stream):
    for _ in range(10):
        connection = connect(server)
        connection.sendall(post_bytes(ENDLESS | {"max_tokens": 30, "stream": stream}))
        connection.shutdown(socket.SHUT_WR)
        reply = read_to_end(connection)
        assert reply.startswith("HTTP/1.1 200 OK\r\n")
        assert '"finish_reason":"length"' in reply


def test_a_large_body_from_curl(server):
    body = json.dumps({"prompt": "hi", "user": "u" * 8_000_000}).encode()
    curl = ["curl", "-sSv", "--noproxy", "*", "--expect100-timeout", "60", "-d", "@-"]
    result = subprocess.run([*curl, f"{server.url}/tokenize"], input=body, capture_output=True)
    assert b"100 Continue" in result.stderr
    assert json.loads(result.stdout)["tokens"] == [104, 105]


def test_a_body_past_the_limit_is_refused_from_its_header(server):
    head = b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99999999999\r\n\r\n"
    assert "--max-body-size" in exchange(server, head)
    assert server.client.post("/tokenize", content=b" " * 10_000_000).status_code == 413
    chunks = (b" " * 1_000_000 for _ in range(10))
    assert server.client.post("/tokenize", content=chunks).status_code == 413


def test_broken_and_unfinished_requests(server):
    assert exchange(server, b"\x16\x03\x01 nonsense\r\n\r\n").startswith("HTTP/1.1 400")
    assert exchange(server, b"GET / HTTP/1.1\r\nX: " + b"x" * 70_000).startswith("HTTP/1.1 431")
    assert exchange(server, post_bytes({"prompt": "x"})[:-3]).startswith("HTTP/1.1 408")
    assert exchange(server, b"") == ""


def test_pipelined_requests_and_http_1_0(server):
    short = {"prompt": "x", "max_tokens": 2, "stream": True}
    replies = exchange(server, post_bytes(short) + post_bytes(short, "1.0"))
    assert replies.count("HTTP/1.1 200") == replies.count("data: [DONE]\n\n") == 2
    assert replies.count("chunked") == 1


@pytest.mark.parametrize("body", [ENDLESS, ENDLESS | {"stream": True}, {"prompt": "x " * 500_000}])
def test_a_client_that_leaves_is_cancelled(server, body):
    before = server.log().count("cancelled")
    with connect(server) as connection:
        connection.sendall(post_bytes(body))
        wait_until(lambda: 'sfi_sequences{state="running"} 1' in server.client.get("/metrics").text)
    wait_until(lambda: server.log().count("cancelled") == before + 1)


def test_a_long_prefill_keeps_its_stream_alive_and_lets_others_pass(server):
    body = {"prompt": "x " * 500_000, "stream": True}
    before = server.log().count("cancelled")
    with server.client.stream("POST", "/v1/completions", json=body) as long:
        lines = long.iter_lines()
        (choice,) = json.loads(next(lines).removeprefix("data: "))["choices"]
        assert (choice["text"], choice["finish_reason"]) == ("", None)
        assert server.complete("hi")["usage"]["prompt_tokens"] == 2
        assert server.client.get("/health").status_code == 200
        with server.client.stream("POST", "/v1/completions", json=body):
            busy = server.client.post("/v1/completions", json={"prompt": "x"})
        assert (busy.status_code, "retry-after" in busy.headers) == (429, True)
    wait_until(lambda: server.log().count("cancelled") == before + 2)


def test_other_sites_and_names_are_refused_unless_listed(server):
    def get(**headers):
        return server.client.get("/v1/models", headers=headers)

    assert get(Origin="https://other.test").status_code == 403
    assert get(Host="other.test:8000").status_code == 403
    assert get(Origin=server.url.replace("http:", "https:")).status_code == 200  # behind a proxy
    assert get(Origin=server.url).status_code == get(Host="localhost:1").status_code == 200
    assert (
        get(Origin="https://app.test").headers["access-control-allow-origin"] == "https://app.test"
    )


def test_an_api_key_from_a_file_saved_on_windows(probe_model, tmp_path):
    (tmp_path / "key").write_bytes("s3cret\r\n".encode("utf-16"))
    with Server(probe_model, "--api-key-file", tmp_path / "key") as server:
        assert server.client.get("/v1/models", headers=KEY).status_code == 200
        for headers in ({}, {"Authorization": "Bearer s3creT"}, {"Authorization": "Bearer s3"}):
            assert server.client.get("/v1/models", headers=headers).status_code == 401
        assert server.client.get("/health").status_code == 200


def test_limits_on_connections_and_pending_bytes(probe_model):
    flags = ["--max-connections", 2, "--max-pending-size", "100K"]
    with Server(probe_model, *flags, env={"SFI_API_KEY": "s3cret"}) as server:
        with connect(server), connect(server):
            assert "--max-connections" in exchange(server, b"GET /v1/models HTTP/1.1\r\n\r\n")
        wait_until(lambda: server.client.get("/v1/models").status_code == 401)

        def status(size):
            return server.client.post("/tokenize", content=b" " * size, headers=KEY).status_code

        assert status(200_000) == 413
        with connect(server) as unfinished:
            head = (
                "POST /tokenize HTTP/1.1\r\nAuthorization: Bearer s3cret\r\nContent-Length: 90001"
            )
            unfinished.sendall(f"{head}\r\n\r\n".encode() + b" " * 90_000)
            wait_until(lambda: status(20_000) == 429)
        wait_until(lambda: status(20_000) == 400)


def test_limits_that_a_prompt_can_never_meet(probe_model):
    with Server(
        probe_model, "--kv-device", "2M", "--kv-disk", 0, "--max-queued-tokens", 1000
    ) as server:
        assert server.client.get("/v1/models").json()["data"][0]["max_model_len"] == 2048
        response = server.client.post("/v1/completions", json={"prompt": "x" * 1001})
        assert (response.status_code, "--max-queued-tokens" in response.text) == (400, True)


def test_a_client_that_never_reads_is_dropped(probe_model):
    with Server(probe_model, "--max-unsent-size", "64K") as server, connect(server) as connection:
        connection.sendall(post_bytes(ENDLESS | {"stream": True, "logprobs": 20}))
        wait_until(lambda: "cancelled" in server.log())
        large = {"prompt": "x" * 100_000, "echo": True, "max_tokens": 0, "stream": True}
        assert server.client.post("/v1/completions", json=large).text.endswith("[DONE]\n\n")


def test_a_queued_chat_is_kept_alive_and_cancelled_when_its_client_leaves(probe_model):
    chat = {"messages": [{"role": "user", "content": "hi"}], "stream": True}
    with Server(probe_model, "--max-running", 1) as server, connect(server) as running:
        running.sendall(post_bytes(ENDLESS))
        wait_until(lambda: server.get("/v1/cluster")["sequences"]["running"] == 1)
        with server.client.stream("POST", "/v1/chat/completions", json=chat) as queued:
            lines = queued.iter_lines()
            (choice,) = json.loads(next(lines).removeprefix("data: "))["choices"]
            assert choice["delta"] == {"role": "assistant", "content": ""}
            assert server.get("/v1/cluster")["sequences"] == {"waiting": 1, "running": 1}
        wait_until(lambda: server.get("/v1/cluster")["sequences"] == {"waiting": 0, "running": 1})
