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
from typing import Any

CREDENTIALS = {
    "AWS_ACCESS_KEY_ID": "test-key-id",
    "AWS_SECRET_ACCESS_KEY": "test-secret-key",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}


@contextlib.contextmanager
def s3_server() -> Iterator[int]:
    """Gives its port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env={**os.environ, **CREDENTIALS}, **quiet) as server:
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
    """`fault` gets a method and a path, and gives None, a status, "drop" or "cut"."""

    request_queue_size = 128

    def __init__(self, upstream: int, delay: float = 0.0) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.delay, self.url = (
            upstream,
            delay,
            f"http://127.0.0.1:{self.server_port}",
        )
        self.fault: Callable[[str, str], Any] = lambda *_: None
        self.served: list[tuple[str, str, int]] = []  # Method, path and bytes.
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()

    def handle_error(self, *_: Any) -> None:
        """Clients hang up on purpose."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True
    server: Proxy

    def forward(self) -> None:
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        time.sleep(self.server.delay)
        fault = self.server.fault(self.command, self.path)
        if isinstance(fault, int):
            return self.reply(fault, [("Content-Length", "0")], b"")
        self.close_connection = fault is not None
        if fault == "drop":
            return None
        with contextlib.closing(
            http.client.HTTPConnection("127.0.0.1", self.server.upstream)
        ) as s3:
            headers = {k: v for k, v in self.headers.items() if k.lower() != "expect"}
            s3.request(self.command, self.path, sent, headers)
            answer = s3.getresponse()
            body = answer.read()
        self.server.served.append((self.command, self.path, len(body)))
        kept = [pair for pair in answer.getheaders() if pair[0].lower() != "connection"]
        return self.reply(answer.status, kept, body[: len(body) // 2] if fault else body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    def reply(self, status: int, headers: list[tuple[str, str]], body: bytes) -> None:
        self.send_response_only(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: Any) -> None:
        pass
