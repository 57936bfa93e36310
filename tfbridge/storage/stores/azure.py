"""Azure Blob Storage and Data Lake Gen2, through adlfs."""

from __future__ import annotations

from tfbridge.storage import retries
from tfbridge.storage.stores.store import OtherVersion, Stat, Store, bare, complete

_TIMEOUTS = "timeout", "connection_timeout", "read_timeout"


class Azure(Store):
    """A container whose reads are pinned by If-Match."""

    PACKAGE, CLIENT_RETRIES = "adlfs", True

    def read(self, url: str, stat: Stat, start: int, end: int) -> bytes:
        from azure.core import MatchConditions
        from fsspec.asyn import sync

        system = self._system()
        container, blob, _ = system.split_path(url)

        async def download() -> bytes:
            async with system.service_client.get_blob_client(container, blob) as client:
                reply = await client.download_blob(
                    start,
                    end - start,
                    etag=stat.version,
                    match_condition=MatchConditions.IfNotModified,
                    decompress=False,
                    retry_total=0,  # Its first wait would stall training for 15 s.
                    **{key: own for key, own in self._options.items() if key in _TIMEOUTS},
                )
                if bare(found := reply.properties.etag or stat.version) != bare(stat.version):
                    raise OtherVersion(stat.version, found)
                return complete(await reply.readall(), stat, end - start)

        return retries.retried(lambda: sync(system.loop, download))  # type: ignore[no-any-return]
