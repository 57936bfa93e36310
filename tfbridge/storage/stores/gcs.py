"""Google Cloud Storage, through gcsfs. The version of an object is its generation."""

from __future__ import annotations

import os
from typing import Any

from tfbridge.errors import ArgumentError
from tfbridge.storage import retries
from tfbridge.storage.stores.store import OtherVersion, Stat, Store, range_header, require_length

GRPC_SWITCH = "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"

_pids_using_grpc: set[int] = set()  # A forked child inherits its parent's entry.


class Gcs(Store):
    """A bucket that is reached over HTTP alone, with reads that are tied to one generation.

    The class that gcsfs registers first asks for a bucket's layout over gRPC, which then hangs or
    crashes every forked worker.
    """

    PACKAGE = "gcsfs"
    CLIENT_RETRIES = True
    ADVICE = f"{Store.ADVICE} For a zonal bucket, set {GRPC_SWITCH}=true."

    def stat(self, url: str) -> Stat:
        fs = self._file_system()
        bucket, name, generation = fs.split_path(url)
        if name and not name.endswith("/") and generation is None:
            # gcsfs would also list the name as a folder, which is billed far above a read.
            try:
                info = fs.call("GET", "b/{}/o/{}", bucket, name, json_out=True)
                return self._parse_stat({**info, "type": "file"})
            except OSError as error:
                if retries.is_transient(error):
                    raise
        return super().stat(url)

    def read(self, url: str, stat: Stat, start: int, end: int) -> bytes:
        # An object with Content-Encoding: gzip has ranges only while nobody decompresses it.
        fs = self._file_system(session_kwargs={"auto_decompress": False})
        headers = {"Range": range_header(start, end), "Accept-Encoding": "gzip"}
        try:
            reply_headers, data = fs.call(
                "GET", fs.url(url), headers=headers, ifGenerationMatch=stat.version or None
            )
        except FileExistsError:  # How gcsfs reports a failed condition.
            raise OtherVersion(stat.version) from None
        generation = reply_headers.get("X-Goog-Generation", stat.version)
        if stat.version and generation != stat.version:
            raise OtherVersion(stat.version, generation)
        return require_length(data, stat, end - start)

    def _connect(self, options: dict[str, Any]) -> Any:
        from gcsfs.core import GCSFileSystem

        return GCSFileSystem(**options)


class GcsOverGrpc(Store):
    """A bucket that gcsfs may reach over gRPC, which zonal ones need. It refuses a fork."""

    PACKAGE = "gcsfs"
    CLIENT_RETRIES = True

    def read(self, url: str, stat: Stat, start: int, end: int) -> bytes:
        generation = stat.version or None
        data = self.call(
            url, lambda fs, key: fs.cat_file(key, start=start, end=end, generation=generation)
        )
        return require_length(data, stat, end - start)

    def _connect(self, options: dict[str, Any]) -> Any:
        if _pids_using_grpc - {os.getpid()}:
            raise ArgumentError(
                f"with {GRPC_SWITCH}, gcsfs uses gRPC, which does not survive a fork. Pass "
                'num_workers=0 or multiprocessing_context="spawn", or unset that variable.'
            )
        _pids_using_grpc.add(os.getpid())
        return super()._connect(options)


def is_grpc_requested() -> bool:
    return os.environ.get(GRPC_SWITCH, "").lower() in ("true", "1")
