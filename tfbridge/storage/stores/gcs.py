"""Google Cloud Storage, through gcsfs."""

from __future__ import annotations

import os
from typing import Any

from tfbridge.errors import ArgumentError
from tfbridge.storage import retries
from tfbridge.storage.stores.store import OtherVersion, Stat, Store, byte_range, complete

GRPC_SWITCH = "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"

_grpc_users: set[int] = set()  # Process ids.


class Gcs(Store):
    """A bucket that is reached over HTTP alone, with reads that are pinned by generation.

    The class that gcsfs registers first asks for a bucket's layout over gRPC, which then hangs or
    crashes every forked worker.
    """

    PACKAGE, CLIENT_RETRIES = "gcsfs", True
    ADVICE = f"{Store.ADVICE} For a zonal bucket, set {GRPC_SWITCH}=true."

    def stat(self, url: str) -> Stat:
        system = self._system()
        bucket, name, generation = system.split_path(url)
        if name and not name.endswith("/") and generation is None:
            # The client would also list the name as a folder, which is billed far above a read.
            try:
                found = system.call("GET", "b/{}/o/{}", bucket, name, json_out=True)
                return self._stat_of({**found, "type": "file"})
            except OSError as error:
                if retries.is_transient(error):
                    raise
        return super().stat(url)

    def read(self, url: str, stat: Stat, start: int, end: int) -> bytes:
        # An object with Content-Encoding: gzip has ranges only while nobody decompresses it.
        system = self._system(session_kwargs={"auto_decompress": False})
        asked = {"Range": byte_range(start, end), "Accept-Encoding": "gzip"}
        try:
            headers, data = system.call(
                "GET", system.url(url), headers=asked, ifGenerationMatch=stat.version or None
            )
        except FileExistsError:  # How gcsfs reports a failed condition.
            raise OtherVersion(stat.version) from None
        if stat.version not in ("", found := headers.get("X-Goog-Generation", stat.version)):
            raise OtherVersion(stat.version, found)
        return complete(data, stat, end - start)

    def _connect(self, options: dict[str, Any]) -> Any:
        from gcsfs.core import GCSFileSystem

        return GCSFileSystem(**options)


class GcsOverGrpc(Store):
    """A bucket that is reached as gcsfs sees fit, which zonal ones need. It refuses a fork."""

    PACKAGE, CLIENT_RETRIES = "gcsfs", True

    def read(self, url: str, stat: Stat, start: int, end: int) -> bytes:
        pin = {"start": start, "end": end, "generation": stat.version or None}
        return complete(self.call(url, lambda fs, key: fs.cat_file(key, **pin)), stat, end - start)

    def _connect(self, options: dict[str, Any]) -> Any:
        if _grpc_users - {os.getpid()}:
            raise ArgumentError(
                f"with {GRPC_SWITCH}, gcsfs uses gRPC, which does not survive a fork. Pass "
                'num_workers=0 or multiprocessing_context="spawn", or unset that variable.'
            )
        _grpc_users.add(os.getpid())
        return super()._connect(options)


def is_grpc_asked_for() -> bool:
    return os.environ.get(GRPC_SWITCH, "").lower() in ("true", "1")
