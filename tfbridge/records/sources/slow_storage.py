"""Recognising storage on which the global shuffle, which reads every record by itself, is slow."""

from __future__ import annotations

import tempfile

from tfbridge.host.memory import total_memory
from tfbridge.records.sources.catalog import Catalog
from tfbridge.storage.mounts import network_mount

_MANY_DECOMPRESSED_BYTES = 1 << 30
_MANY_REQUESTS = 1000


def explain_slowness(catalog: Catalog, num_samples: int, sample: str = "record") -> str | None:
    """Return why a global shuffle of so many samples in these files would be slow, or None.

    `sample` is the word for one sample in that text.
    """
    if catalog.inflated_bytes > _MANY_DECOMPRESSED_BYTES:
        return (
            "to shuffle compressed shards, each host decompresses all of them: "
            f"{catalog.inflated_bytes / 2**30:.1f} GiB in {tempfile.gettempdir()}"
        )
    remote_shards = [shard for shard in catalog.shards if shard.path.is_remote]
    if remote_shards:
        size = sum(shard.size for shard in remote_shards)
        fits_in_cache = catalog.disk_cache is not None and size <= catalog.disk_cache.limit
        if num_samples > _MANY_REQUESTS and not fits_in_cache:
            return (
                f"to shuffle remote shards, every {sample} is requested by itself, unless "
                f"disk_cache holds all {size} bytes"
            )
    elif catalog.num_bytes > total_memory():
        mount = network_mount(catalog.shards[0].path)
        if mount:
            return (
                f"the shards are on {mount} and exceed the memory, so every {sample} is a round "
                "trip"
            )
    return None
