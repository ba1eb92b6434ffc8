"""The manual's TLS proxy, run by nginx as it is written."""

import contextlib
import re
import shutil
import socket
import ssl
import subprocess

import httpx
import pytest

from support.jobs import ENDLESS
from support.processes import ROOT, Server, wait_until

(CONFIG,) = re.findall(r"```nginx\n(.*?)```", (ROOT / "docs/api.md").read_text(), re.DOTALL)
NAME = "sfi.example.org"


def is_listening(port):
    with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True


@pytest.fixture(scope="module")
def proxy(probe_model, tmp_path_factory):
    program = shutil.which("nginx", path="/usr/sbin") or pytest.skip("nginx is not installed")
    folder = tmp_path_factory.mktemp("proxy")
    request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"]
    files = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", "key.pem", "-out", "cert.pem"]
    subprocess.run([*request, *files], cwd=folder, check=True, capture_output=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with Server(probe_model, "--allow-host", NAME, env={"SFI_API_KEY": "k"}) as server:
        site = CONFIG.replace("listen 443", f"listen 127.0.0.1:{port}")
        site = site.replace("/etc/ssl/sfi", str(folder)).replace(
            "http://127.0.0.1:8000", server.url
        )
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        paths = "".join(f"{kind}_temp_path {folder}/{kind};" for kind in kinds)
        (folder / "conf").write_text(
            f"daemon off; pid {folder}/pid; events {{}} http {{ access_log off; {paths} {site} }}"
        )
        with subprocess.Popen([program, "-e", "stderr", "-c", folder / "conf"]) as nginx:
            try:
                wait_until(lambda: is_listening(port))
                with httpx.Client(
                    base_url=f"https://127.0.0.1:{port}",
                    verify=ssl.create_default_context(cafile=folder / "cert.pem"),
                    headers={"Host": NAME, "Origin": f"https://{NAME}", "x-api-key": "k"},
                    timeout=300,
                    trust_env=False,
                ) as client:
                    yield client
            finally:
                nginx.terminate()


def test_the_page_a_large_body_and_a_stream_pass(proxy):
    assert "<title>sfi</title>" in proxy.get("/").text
    assert proxy.post("/tokenize", json={"prompt": "ab", "x": " " * 2**22}).json()["count"] == 2
    assert proxy.get("/v1/models", headers={"x-api-key": "wrong"}).status_code == 401
    with proxy.stream("POST", "/v1/completions", json=ENDLESS | {"stream": True}) as response:
        assert next(response.iter_lines()).startswith("data: ")


@pytest.mark.long
def test_a_reply_that_is_silent_for_longer_than_nginxs_own_time_out(proxy):
    """At its default of 60 s, nginx would answer 504 before this client gives up."""
    with pytest.raises(httpx.ReadTimeout):
        proxy.post("/v1/completions", json=ENDLESS, timeout=70)
