"""Telling the system about coming reads, so that a disk has many requests in flight."""

from __future__ import annotations

import collections
import itertools
import resource
from collections.abc import Iterable, Iterator

import numpy as np

from tfbridge.pipeline.protocols import Prefetcher
from tfbridge.plan.schedule import BatchIndices

# One piece of advice covers a chunk of groups, of about this many bytes or groups.
_CHUNK_BYTES = 4 << 20
_CHUNK_GROUPS = 32
_CHUNKS_AHEAD = 8


def advise_readahead(
    groups: Iterable[BatchIndices], prefetcher: Prefetcher
) -> Iterator[BatchIndices]:
    """Yield each group, some time after the system was advised of its samples.

    Advice costs about as much as a read from the page cache. So it is given only while this
    process is reading from a device.
    """
    chunks = _split_into_chunks(groups)
    blocks_before = _blocks_read()
    upcoming = collections.deque(itertools.islice(chunks, 1))
    num_advised = 0  # The first so many of `upcoming`.
    while upcoming:
        blocks_now = _blocks_read()
        if blocks_now > blocks_before:
            upcoming += itertools.islice(chunks, _CHUNKS_AHEAD - len(upcoming))
            for chunk in list(upcoming)[num_advised:]:
                prefetcher.advise(np.concatenate([group.records for group in chunk]))
            num_advised = len(upcoming)
        blocks_before = blocks_now
        yield from upcoming.popleft()
        num_advised = max(num_advised - 1, 0)
        if not upcoming:
            upcoming += itertools.islice(chunks, 1)


def _split_into_chunks(groups: Iterable[BatchIndices]) -> Iterator[list[BatchIndices]]:
    chunk = []
    num_bytes = 0
    for group in groups:
        chunk.append(group)
        num_bytes += group.num_bytes
        if num_bytes >= _CHUNK_BYTES or len(chunk) >= _CHUNK_GROUPS:
            yield chunk
            chunk = []
            num_bytes = 0
    if chunk:
        yield chunk


def _blocks_read() -> int:
    """Return how many blocks this process has read from devices, and not from the page cache."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock
