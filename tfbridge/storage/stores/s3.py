"""S3, and the stores that speak its protocol, through s3fs."""

from __future__ import annotations

from typing import Any

from tfbridge.storage import retries
from tfbridge.storage.location import CONNECTIONS
from tfbridge.storage.stores.store import OtherVersion, Stat, Store, bare, byte_range, complete

_READING = {"retries": {"total_max_attempts": 1}}


class S3(Store):
    """A bucket whose reads are pinned by If-Match."""

    PACKAGE, CLIENT_RETRIES = "s3fs", True

    def read(self, url: str, stat: Stat, start: int, end: int) -> bytes:
        from fsspec.asyn import sync

        if not stat.version or " " in stat.version:  # A date, from a store that has no ETags.
            return super().read(url, stat, start, end)
        # The client does not try a body again that is cut short, so reads are all ours to retry.
        system = self._system(config_kwargs=_READING)
        system.retries = 1
        bucket, key, _ = system.split_path(url)
        asked = {"Range": byte_range(start, end), "IfMatch": f'"{bare(stat.version)}"'}

        def attempt() -> bytes:
            reply = system.call_s3("get_object", Bucket=bucket, Key=key, **asked)
            return complete(sync(system.loop, _body, reply, stat.version), stat, end - start)

        return retries.retried(attempt)

    def _connect(self, options: dict[str, Any]) -> Any:
        pool = {"max_pool_connections": CONNECTIONS, **(options.get("config_kwargs") or {})}
        return super()._connect({**options, "config_kwargs": pool})


async def _body(reply: dict[str, Any], version: str) -> bytes:
    try:
        # Some stores ignore the condition.
        if bare(found := reply.get("ETag") or version) != bare(version):
            raise OtherVersion(version, found)
        return await reply["Body"].read()  # type: ignore[no-any-return]
    finally:
        reply["Body"].close()
