"""A stand-in for the Hub, whose large files redirect to storage at another address.

A mirror at a third address redirects everything to the Hub.
"""

import contextlib
import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

COMMIT = "0123456789abcdef0123456789abcdef01234567"
REPOSITORY = "owner/tiny"
ADDRESSES = {"hub": "127.0.0.1", "storage": "127.0.0.2", "mirror": "127.0.0.3"}


class Hub:
    def __init__(self, folder):
        self.files = {path.name: path.read_bytes() for path in folder.iterdir()}
        self.requests = []  # (server, method, file, headers)
        self.token = None
        self.commit = COMMIT
        self.cut_after = None  # bytes of a large file that one reply delivers
        self.storage_fails_after = None  # replies
        self.honours_range = True
        self.corrupts = False
        self.failures = {}  # (method, file): the (status, headers) of the Hub's next replies
        self.sizes = {}  # file: the size that is announced in place of its own
        self.gates = []  # events; each holds one reply of the storage halfway until it is set
        self.servers = {name: self.start(name) for name in ADDRESSES}

    def url(self, name="hub"):
        host, port = self.servers[name].server_address
        return f"http://{host}:{port}"

    def downloads(self, file):
        return [h for s, m, f, h in self.requests if (s, m, f) == ("storage", "GET", file)]

    def close(self):
        for server in self.servers.values():
            server.shutdown()
            server.server_close()

    def start(self, name):
        hub = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                file = unquote(self.path).split("/", 5)[-1]
                hub.requests.append((name, self.command, file, self.headers))
                status, headers, body = getattr(hub, f"answer_{name}")(file, self)
                self.send_response(status)
                for key, value in ({"Content-Length": len(body)} | headers).items():
                    self.send_header(key, str(value))
                self.end_headers()
                if self.command == "GET":
                    self.wfile.write(body[: len(body) // 2])
                    if name == "storage" and hub.gates:
                        hub.gates.pop(0).wait(60)
                    with contextlib.suppress(ConnectionError):
                        self.wfile.write(body[len(body) // 2 :])

            do_HEAD = do_GET

            def log_message(self, *_):
                pass

        server = ThreadingHTTPServer((ADDRESSES[name], 0), Handler)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return server

    def answer_mirror(self, _, request):
        return 308, {"Location": self.url() + request.path}, b""

    def answer_hub(self, file, request):
        if failures := self.failures.get((request.command, file)):
            return *failures.pop(0), b"busy"
        if self.token and request.headers["Authorization"] != f"Bearer {self.token}":
            return 401, {}, b"gated"
        if request.path.startswith("/owner/renamed/"):
            return 307, {"Location": request.path.replace("renamed", "tiny")}, b""
        if not request.path.startswith(f"/{REPOSITORY}/resolve/") or file not in self.files:
            return 404, {}, b""
        data, headers = self.files[file], {"X-Repo-Commit": self.commit}
        if not file.endswith(".safetensors"):
            return 200, headers | {"ETag": f'W/"{hashlib.sha1(data).hexdigest()}"'}, data
        linked = {
            "X-Linked-Etag": f'"{hashlib.sha256(data).hexdigest()}"',
            "X-Linked-Size": self.sizes.get(file, len(data)),
        }
        return 302, headers | linked | {"Location": self.url("storage") + request.path}, b""

    def answer_storage(self, file, request):
        limit = self.storage_fails_after
        if limit is not None and len(self.downloads(file)) > limit:
            return 503, {"Retry-After": 0}, b"try later"
        data, wanted = self.files[file], self.honours_range and request.headers["Range"]
        start = int(wanted.removeprefix("bytes=").rstrip("-")) if wanted else 0
        body = data[start:-1] + bytes([data[-1] ^ 1]) if self.corrupts else data[start:]
        return 206 if wanted else 200, {"Content-Length": len(body)}, body[: self.cut_after]
