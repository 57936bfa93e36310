"""Recognising where the global shuffle, which reads every record by itself, would crawl."""

from __future__ import annotations

import tempfile

from tfbridge.host.memory import total_memory
from tfbridge.records.sources.catalog import Catalog
from tfbridge.storage.mounts import network_mount

_LARGE_SPOOL, _MANY_REQUESTS = 1 << 30, 1000


def slowness(catalog: Catalog, num_samples: int, sample: str = "record") -> str | None:
    """Why a global shuffle of so many samples in these files would crawl, or None."""
    if catalog.inflated_bytes > _LARGE_SPOOL:
        return (
            "to shuffle compressed shards, each host decompresses all of them: "
            f"{catalog.inflated_bytes / 2**30:.1f} GiB in {tempfile.gettempdir()}"
        )
    if remote := [shard for shard in catalog.shards if shard.path.is_remote]:
        size, cache = sum(shard.size for shard in remote), catalog.disk_cache
        if num_samples > _MANY_REQUESTS and (cache is None or cache.limit < size):
            return (
                f"to shuffle remote shards, every {sample} is requested by itself, unless "
                f"disk_cache holds all {size} bytes"
            )
    elif catalog.num_bytes > total_memory() and (kind := network_mount(catalog.shards[0].path)):
        return f"the shards are on {kind} and exceed the memory, so every {sample} is a round trip"
    return None
