"""S3, and the stores that speak its protocol, through s3fs."""

from __future__ import annotations

from typing import Any

from tfbridge.storage import retries
from tfbridge.storage.location import CONNECTIONS
from tfbridge.storage.stores.store import (
    OtherVersion,
    Stat,
    Store,
    normalize_etag,
    range_header,
    require_length,
)

VERSION_MARK = "?versionId="
_WITHOUT_RETRIES: dict[str, object] = {"retries": {"total_max_attempts": 1}}


class S3(Store):
    """A bucket whose reads are tied to one ETag by If-Match. A URL may name an object's version."""

    PACKAGE = "s3fs"
    CLIENT_RETRIES = True

    def stat(self, url: str) -> Stat:
        if VERSION_MARK not in url:
            return super().stat(url)
        reply = self._file_system().call_s3("head_object", **self._object_arguments(url))
        return Stat(reply["ContentLength"], self._parse_version(reply))

    def read(self, url: str, stat: Stat, start: int, end: int) -> bytes:
        from fsspec.asyn import sync

        has_etag = bool(stat.version) and " " not in stat.version  # With a space, it is a date.
        if not has_etag and VERSION_MARK not in url:
            return super().read(url, stat, start, end)
        # s3fs does not retry a body that is cut short, so all the retries of a read are ours.
        fs = self._file_system(config_kwargs=_WITHOUT_RETRIES)
        fs.retries = 1
        arguments = {**self._object_arguments(url), "Range": range_header(start, end)}
        if has_etag:
            arguments["IfMatch"] = f'"{normalize_etag(stat.version)}"'

        def attempt() -> bytes:
            reply = fs.call_s3("get_object", **arguments)
            data = sync(fs.loop, _read_body, reply, stat.version)
            return require_length(data, stat, end - start)

        return retries.call_with_retries(attempt)

    def _object_arguments(self, url: str) -> dict[str, str]:
        """Return the arguments by which a request names the object at a URL."""
        path, _, version = url.partition(VERSION_MARK)
        bucket, key, _ = self._file_system().split_path(path)
        arguments = {"Bucket": bucket, "Key": key}
        if version:
            arguments["VersionId"] = version
        return arguments

    def _connect(self, options: dict[str, Any]) -> Any:
        given_config = options.get("config_kwargs") or {}
        config = {"max_pool_connections": CONNECTIONS, **given_config}
        fs = super()._connect({**options, "config_kwargs": config})
        # Some releases of s3fs say who pays in only some of their requests.
        fs.s3_additional_kwargs = {**fs.req_kw, **fs.s3_additional_kwargs}
        return fs


async def _read_body(reply: dict[str, Any], version: str) -> bytes:
    """Read and close the body of a reply. Raise if it is not of this version."""
    try:
        etag = reply.get("ETag")
        if etag and normalize_etag(etag) != normalize_etag(version):  # Some stores ignore If-Match.
            raise OtherVersion(version, etag)
        data: bytes = await reply["Body"].read()
        return data
    finally:
        reply["Body"].close()
