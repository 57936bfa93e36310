"""Stand-ins on loopback for Google Cloud Storage, Azure, the Hugging Face Hub and web servers.

They keep one set of objects, and follow each service's documented replies as far as reading,
listing and simple writing go. They count what they send.
"""

from __future__ import annotations

import gzip
import hashlib
import itertools
import json
import re
import threading
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, quote, unquote, urlsplit
from xml.sax.saxutils import escape

_DATE = "Mon, 01 Jan 2024 00:00:00 GMT"


class Stored(NamedTuple):
    data: bytes
    generation: int
    encoding: str | None

    @property
    def tag(self) -> str:
        return f'"0x{self.generation:X}"'

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.data).hexdigest()


class Reply(NamedTuple):
    status: int
    body: Any = b""
    headers: dict[str, str] = {}  # noqa: RUF012


class Served(NamedTuple):
    path: str
    status: int
    size: int
    headers: Any  # Of the request.


class Cloud(ThreadingHTTPServer):
    """`fault` gets a method and a path, and gives None, a `Reply`, a status, "drop" or "cut".

    `elsewhere` is a second address of the same objects, as a CDN has.
    """

    request_queue_size = 256

    def __init__(self, origin: Cloud | None = None) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.state = f"http://127.0.0.1:{self.server_port}", origin or self
        self.objects: dict[str, Stored] = {}
        self.by_hash: dict[str, Stored] = {}
        self.served: list[Served] = []
        self.fault: Callable[[str, str], Any] = lambda *_: None
        self.mirrors = itertools.cycle(range(3))
        self._generations = itertools.count(1001)
        self.elsewhere = None if origin else Cloud(self)
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def put(self, name: str, data: bytes, encoding: str | None = None) -> None:
        self.objects[name] = stored = Stored(data, next(self._generations), encoding)
        self.by_hash[stored.sha256] = stored

    def access(self, store: str) -> tuple[str, dict[str, Any]]:
        """The URL of the objects' root, and the `storage_options` that lead a client here."""
        azure = f"AccountName=account;AccountKey=a2V5;BlobEndpoint={self.url}/azure"
        return {
            "gs": ("gs://bucket", {"endpoint_url": self.url, "token": "anon", "project": "p"}),
            "az": ("abfs://box", {"connection_string": azure}),
            "az in full": (
                "abfss://box@account.dfs.core.windows.net",
                {"connection_string": azure},
            ),
            "hf": ("hf://datasets/user/repo", {"endpoint": self.url, "token": "hf_secrettoken"}),
        }.get(store, (f"{self.url}/web/{store}", {}))

    def __exit__(self, *_: object) -> None:
        for server in self, self.elsewhere:
            server.shutdown()
            server.server_close()

    def handle_error(self, *_: Any) -> None:
        """Clients hang up on purpose."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def answer(self) -> None:
        self.cloud, address = self.server.state, urlsplit(self.path)
        self.sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.query, path = dict(parse_qsl(address.query)), unquote(address.path)
        fault = self.cloud.fault(self.command, path)
        self.close_connection = fault in ("drop", "cut")
        if fault == "drop":
            return
        reply = Reply(fault) if isinstance(fault, int) else fault
        status, body, headers = reply if isinstance(reply, Reply) else self.routed(path)
        if not isinstance(body, bytes):
            body, headers = json.dumps(body).encode(), {"Content-Type": "application/json"}
        self.send_response_only(status)
        for header in {"Content-Length": str(len(body)), **headers}.items():
            self.send_header(*header)
        body = b"" if self.command == "HEAD" else body[: len(body) // 2 if fault == "cut" else None]
        self.cloud.served.append(Served(path, status, len(body), self.headers))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = answer

    def log_message(self, *_: Any) -> None:
        pass

    def routed(self, path: str) -> Reply:
        for pattern, method in (
            (r"/download/storage/v1/b/bucket/o/(.+)", self.google_media),
            (r"/upload/storage/v1/b/bucket/o()", self.google_upload),
            (r"/storage/v1/b/bucket/o/?(.*)", self.google_metadata),
            (r"/storage/v1/b/bucket()", lambda _: Reply(200, {"name": "bucket"})),
            (r"/azure/box/?(.*)", self.azure),
            (r"/api/datasets/user/repo/tree/\w+/?(.*)", self.hub_tree),
            (r"/api/datasets/user/repo(|/revision/\w+)", lambda _: Reply(200, {"id": "user/repo"})),
            (r"/datasets/user/repo/resolve/\w+/(.+)", self.hub_resolve),
            (r"/cdn/(\w+)", self.cdn),
            (r"/web/(\w+)/(.+)", self.web),
        ):
            if found := re.fullmatch(pattern, path):
                return method(*found.groups())
        return Reply(404)

    def ranged(self, stored: Stored, headers: dict[str, str]) -> Reply:
        data = stored.data
        headers = {**headers, **({"Content-Encoding": stored.encoding} if stored.encoding else {})}
        if (wanted := self.headers.get("If-Match")) and wanted != headers.get("ETag"):
            return Reply(412, headers={"x-ms-error-code": "ConditionNotMet"})
        if not (span := self.headers.get("x-ms-range") or self.headers.get("Range")):
            return Reply(200, data, headers)
        first, last = span.removeprefix("bytes=").split("-")
        start, end = int(first), min(int(last or len(data)) + 1, len(data))
        if start >= len(data):
            return Reply(416, headers={"Content-Range": f"bytes */{len(data)}"})
        headers["Content-Range"] = f"bytes {start}-{end - 1}/{len(data)}"
        return Reply(206, data[start:end], headers)

    def below(self, prefix: str, is_flat: bool) -> tuple[list[str], list[str]]:
        """The objects and the folders that a listing gives."""
        names = sorted(name for name in self.cloud.objects if name.startswith(prefix))
        cuts = {name: 0 if is_flat else name.find("/", len(prefix)) + 1 for name in names}
        folders = sorted({name[:cut] for name, cut in cuts.items() if cut})
        return [name for name in names if not cuts[name]], folders

    def google_media(self, name: str, headers: dict[str, str] | None = None) -> Reply:
        if (stored := self.cloud.objects.get(name)) is None:
            return Reply(404)
        for key, status in ("generation", 404), ("ifGenerationMatch", 412):
            if int(self.query.get(key, stored.generation)) != stored.generation:
                return Reply(status)
        headers = {
            "X-Goog-Generation": str(stored.generation),
            "X-Goog-Stored-Content-Encoding": stored.encoding or "identity",
            **(headers or {}),
        }
        if stored.encoding and "gzip" not in self.headers.get("Accept-Encoding", ""):
            return Reply(200, gzip.decompress(stored.data), headers)
        return self.ranged(stored, headers)

    def google_item(self, name: str) -> dict[str, Any]:
        data, generation, _ = self.cloud.objects[name]
        return {"name": name, "bucket": "bucket", "size": len(data), "generation": str(generation)}

    def google_metadata(self, name: str) -> Reply:
        if not name:
            names, folders = self.below(self.query.get("prefix", ""), "delimiter" not in self.query)
            items = list(map(self.google_item, names))
            return Reply(200, {"kind": "storage#objects", "items": items, "prefixes": folders})
        if name not in self.cloud.objects:
            return Reply(404)
        if self.command == "DELETE":
            del self.cloud.objects[name]
            return Reply(204)
        return Reply(200, self.google_item(name))

    def google_upload(self, _: str) -> Reply:
        boundary = re.search(r'boundary="?([^"]+)', self.headers["Content-Type"])[1].encode()
        described, content = self.sent.split(b"\n--" + boundary)[-3:-1]
        name = json.loads(described.partition(b"\n\n")[2])["name"]
        self.cloud.put(name, content.partition(b"\n\n")[2])
        return Reply(200, self.google_item(name))

    def azure(self, name: str) -> Reply:
        if self.query.get("comp") == "list":
            names, folders = self.below(self.query.get("prefix", ""), "delimiter" not in self.query)
            rows = [f"<BlobPrefix><Name>{escape(folder)}</Name></BlobPrefix>" for folder in folders]
            for blob in names:
                stored = self.cloud.objects[blob]
                rows.append(
                    f"<Blob><Name>{escape(blob)}</Name><Properties><Etag>{stored.tag[1:-1]}</Etag>"
                    f"<Last-Modified>{_DATE}</Last-Modified><BlobType>BlockBlob</BlobType>"
                    f"<Content-Length>{len(stored.data)}</Content-Length></Properties></Blob>"
                )
            page = f'<EnumerationResults ContainerName="box"><Blobs>{"".join(rows)}</Blobs>'
            page += "<NextMarker/></EnumerationResults>"
            return Reply(200, page.encode(), {"Content-Type": "application/xml"})
        if not name:
            return Reply(200, headers={"Last-Modified": _DATE})
        if (stored := self.cloud.objects.get(name)) is None:
            return Reply(404, headers={"x-ms-error-code": "BlobNotFound"})
        headers = {"ETag": stored.tag, "Last-Modified": _DATE, "x-ms-blob-type": "BlockBlob"}
        return self.ranged(stored, headers)

    def hub_tree(self, folder: str) -> Reply:
        is_flat = self.query.get("recursive", "").lower() == "true"
        names, folders = self.below(f"{folder}/".lstrip("/"), is_flat)
        if not (names or folders):
            return Reply(404, headers={"X-Error-Code": "EntryNotFound"})
        entries = [{"type": "directory", "path": folder[:-1], "oid": "0"} for folder in folders]
        for name in names:
            stored = self.cloud.objects[name]
            large = {"oid": stored.sha256, "size": len(stored.data), "pointerSize": 130}
            entry = {"path": name, "size": len(stored.data), "oid": f"{stored.generation:040x}"}
            entries.append({"type": "file", **entry, "lfs": large})
        return Reply(200, entries)

    def hub_resolve(self, name: str) -> Reply:
        if (stored := self.cloud.objects.get(name)) is None:
            return Reply(404, headers={"X-Error-Code": "EntryNotFound"})
        link = f"{self.cloud.elsewhere.url}/cdn/{stored.sha256}?signature=a%2Fb"
        return Reply(302, headers={"Location": link, "X-Linked-ETag": f'"{stored.sha256}"'})

    def cdn(self, digest: str) -> Reply:
        stored = self.cloud.by_hash[digest]
        return self.ranged(stored, {"ETag": stored.tag})

    def web(self, manner: str, name: str) -> Reply:
        if (stored := self.cloud.objects.get(name)) is None:
            return Reply(404)
        if manner == "signed" and (self.command != "GET" or not self.path.endswith("?key=a%2Fb")):
            return Reply(403)
        if manner == "moved":
            link = f"{self.cloud.elsewhere.url}/web/plain/{quote(name)}"
            return Reply(302, headers={"Location": link})
        if manner == "google":
            return self.google_media(name, {"ETag": stored.tag})
        if manner == "whole":
            return Reply(200, stored.data, {"ETag": stored.tag})
        validators = {
            "bare": {},
            "weak": {"ETag": f"W/{stored.tag}"},
            "dated": {"Last-Modified": _DATE.replace("2024", str(1000 + stored.generation))},
            "mirrors": {"ETag": f'"{stored.generation}-{next(self.cloud.mirrors)}"'},
        }
        return self.ranged(stored, validators.get(manner, {"ETag": stored.tag}))
