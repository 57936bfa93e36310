"""S3, and the stores that speak its protocol, through s3fs."""

from __future__ import annotations

from typing import Any

from tfbridge.storage import retries
from tfbridge.storage.location import CONNECTIONS
from tfbridge.storage.stores.store import OtherVersion, Stat, Store, bare, byte_range, complete

VERSION_MARK = "?versionId="
_READING = {"retries": {"total_max_attempts": 1}}


class S3(Store):
    """A bucket whose reads are pinned by If-Match. A URL may name a version of its object."""

    PACKAGE, CLIENT_RETRIES = "s3fs", True

    def stat(self, url: str) -> Stat:
        if VERSION_MARK not in url:
            return super().stat(url)
        reply = self._system().call_s3("head_object", **self._object_at(url))
        return Stat(reply["ContentLength"], self._version_in(reply))

    def read(self, url: str, stat: Stat, start: int, end: int) -> bytes:
        from fsspec.asyn import sync

        has_etag = stat.version and " " not in stat.version  # Otherwise it is a date, if anything.
        if not has_etag and VERSION_MARK not in url:
            return super().read(url, stat, start, end)
        # The client does not try a body again that is cut short, so reads are all ours to retry.
        system = self._system(config_kwargs=_READING)
        system.retries = 1
        asked = {**self._object_at(url), "Range": byte_range(start, end)}
        if has_etag:
            asked["IfMatch"] = f'"{bare(stat.version)}"'

        def attempt() -> bytes:
            reply = system.call_s3("get_object", **asked)
            return complete(sync(system.loop, _body, reply, stat.version), stat, end - start)

        return retries.retried(attempt)

    def _object_at(self, url: str) -> dict[str, str]:
        """Return the arguments by which a request names the object at a URL."""
        path, _, version = url.partition(VERSION_MARK)
        bucket, key, _ = self._system().split_path(path)
        return {"Bucket": bucket, "Key": key, **({"VersionId": version} if version else {})}

    def _connect(self, options: dict[str, Any]) -> Any:
        pool = {"max_pool_connections": CONNECTIONS, **(options.get("config_kwargs") or {})}
        system = super()._connect({**options, "config_kwargs": pool})
        # Some releases of s3fs say who pays in only some of their requests.
        system.s3_additional_kwargs = {**system.req_kw, **system.s3_additional_kwargs}
        return system


async def _body(reply: dict[str, Any], version: str) -> bytes:
    try:
        # Some stores ignore the condition.
        if bare(found := reply.get("ETag") or version) != bare(version):
            raise OtherVersion(version, found)
        return await reply["Body"].read()  # type: ignore[no-any-return]
    finally:
        reply["Body"].close()
