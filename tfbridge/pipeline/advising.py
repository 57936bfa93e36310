"""Telling the system of coming reads, so that a disk has many in flight and not one a thread."""

from __future__ import annotations

import collections
import itertools
import resource
from collections.abc import Iterable, Iterator

import numpy as np

from tfbridge.pipeline.parts import Reader
from tfbridge.plan.schedule import Slots

# Groups are advised in bundles of about this many bytes or groups, so many bundles ahead.
_BUNDLE_BYTES, _BUNDLE_GROUPS, _BUNDLES_AHEAD = 4 << 20, 32, 8


def advised(groups: Iterable[Slots], reader: Reader) -> Iterator[Slots]:
    """Yield each group, some time after the reader was advised of it.

    Advice costs about as much as a read from the page cache. So it is given only while this
    process is reading from a device.
    """
    bundles, blocks = _bundles(groups), _blocks_read()
    coming = collections.deque(itertools.islice(bundles, 1))
    num_advised = 0  # Of the first of those.
    while coming:
        if blocks < (blocks := _blocks_read()):
            coming += itertools.islice(bundles, _BUNDLES_AHEAD - len(coming))
            for bundle in list(coming)[num_advised:]:
                reader.advise(np.concatenate([slots.records for slots in bundle]))
            num_advised = len(coming)
        yield from coming.popleft()
        num_advised = max(num_advised - 1, 0)
        coming += itertools.islice(bundles, int(not coming))


def _bundles(groups: Iterable[Slots]) -> Iterator[list[Slots]]:
    bundle, size = [], 0
    for slots in groups:
        bundle.append(slots)
        size += slots.num_bytes
        if size >= _BUNDLE_BYTES or len(bundle) >= _BUNDLE_GROUPS:
            yield bundle
            bundle, size = [], 0
    if bundle:
        yield bundle


def _blocks_read() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock
