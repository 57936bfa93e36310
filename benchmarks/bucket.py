"""An S3 server on loopback, behind a proxy that delays, fails and counts."""

from __future__ import annotations

import contextlib
import http.client
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

CREDENTIALS = {
    "AWS_ACCESS_KEY_ID": "test-key-id",
    "AWS_SECRET_ACCESS_KEY": "test-secret-key",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}
_POLL_SECONDS = 0.02  # How soon the proxy notices that it should stop.


@contextlib.contextmanager
def s3_server() -> Iterator[int]:
    """Run moto's S3 server, and yield its port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    environment = {**os.environ, **CREDENTIALS}
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as server:
        try:
            while server.poll() is None:
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.1)
            if server.poll() is not None:
                raise RuntimeError("moto's server did not start: pip install 'moto[server]'")
            yield port
        finally:
            server.terminate()


class Proxy(ThreadingHTTPServer):
    """Forward requests to the server at port `upstream`, each after `delay` seconds.

    `fault` is called with each request's method and path. It returns None to serve the request,
    a status to answer with, "drop" to hang up, or "cut" to hang up halfway through the body.
    """

    request_queue_size = 128

    def __init__(self, upstream: int, delay: float = 0.0) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream = upstream
        self.delay = delay
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.fault: Callable[[str, str], int | str | None] = lambda *_: None
        self.served: list[tuple[str, str, int]] = []  # Method, path and bytes.
        threading.Thread(target=self.serve_forever, args=(_POLL_SECONDS,), daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()

    def handle_error(self, *_: object) -> None:
        """Print nothing, because clients hang up on purpose."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Proxy

    def forward(self) -> None:
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        time.sleep(self.server.delay)
        fault = self.server.fault(self.command, self.path)
        if isinstance(fault, int):
            self.reply(fault, [("Content-Length", "0")], b"")
            return
        self.close_connection = fault is not None
        if fault == "drop":
            return
        headers = {name: value for name, value in self.headers.items() if name.lower() != "expect"}
        s3 = http.client.HTTPConnection("127.0.0.1", self.server.upstream)
        with contextlib.closing(s3):
            s3.request(self.command, self.path, sent, headers)
            answer = s3.getresponse()
            body = answer.read()
        self.server.served.append((self.command, self.path, len(body)))
        kept = [
            (name, value) for name, value in answer.getheaders() if name.lower() != "connection"
        ]
        if fault:
            body = body[: len(body) // 2]
        self.reply(answer.status, kept, body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    def reply(self, status: int, headers: list[tuple[str, str]], body: bytes) -> None:
        self.send_response_only(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        pass
