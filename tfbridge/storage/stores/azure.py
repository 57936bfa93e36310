"""Azure Blob Storage and Data Lake Gen2, through adlfs."""

from __future__ import annotations

from tfbridge.storage import retries
from tfbridge.storage.stores.store import OtherVersion, Stat, Store, normalize_etag, require_length

_TIMEOUT_OPTIONS = "timeout", "connection_timeout", "read_timeout"


class Azure(Store):
    """A container whose reads are tied to one version by If-Match."""

    PACKAGE = "adlfs"
    CLIENT_RETRIES = True

    def read(self, url: str, stat: Stat, start: int, end: int) -> bytes:
        from azure.core import MatchConditions
        from fsspec.asyn import sync

        fs = self._file_system()
        container, blob, _ = fs.split_path(url)
        timeouts = {key: value for key, value in self._options.items() if key in _TIMEOUT_OPTIONS}

        async def download() -> bytes:
            async with fs.service_client.get_blob_client(container, blob) as client:
                reply = await client.download_blob(
                    start,
                    end - start,
                    etag=stat.version,
                    match_condition=MatchConditions.IfNotModified,
                    decompress=False,
                    retry_total=0,  # Its first wait would stall training for 15 s.
                    **timeouts,
                )
                etag = reply.properties.etag
                if etag and normalize_etag(etag) != normalize_etag(stat.version):
                    raise OtherVersion(stat.version, etag)
                return require_length(await reply.readall(), stat, end - start)

        data: bytes = retries.call_with_retries(lambda: sync(fs.loop, download))
        return data
