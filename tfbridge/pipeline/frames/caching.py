"""`cache=` for frames."""

from __future__ import annotations

import math
from collections.abc import Mapping

from tfbridge.backends.selection import Backend
from tfbridge.episodes.tables import Key
from tfbridge.features.cache import MIN_LIMIT, Cache
from tfbridge.features.fields import Form
from tfbridge.host.memory import total_memory
from tfbridge.pipeline.caching import automatic_share
from tfbridge.pipeline.frames.pictures import Treatment
from tfbridge.pipeline.frames.source import FrameSource
from tfbridge.version import VERSION

_OVERHEAD = 128  # The most bytes that a cache adds to an image.
_USUAL_SIZES = 256, 256, 3  # For dividing the limit, where sizes vary.


def image_caches(
    source: FrameSource, treatments: Mapping[str, Treatment], backend: Backend, limit: int | str
) -> dict[str, Cache]:
    """A cache for each key of uint8 images, which holds them resized, and not yet augmented."""
    table, count = source.table, int(source.table.bounds[-1])
    shapes = {k: treatments[k].key.shape for k, own in table.keys.items() if _is_stored_image(own)}
    sizes = {
        name: math.prod(own or usual for own, usual in zip(shape, _USUAL_SIZES)) + _OVERHEAD
        for name, shape in shapes.items()
    }
    total = sum(sizes.values())
    if is_automatic := isinstance(limit, str):
        is_known = not any(None in shape for shape in shapes.values())
        limit = automatic_share() if is_known and total * count <= automatic_share() else 0
    if not (limit and sizes):
        return {}
    identity, caches = repr((VERSION, source.catalog.identity, table.identity(), backend.name)), {}
    for name, size in sizes.items():
        if (share := min(int(limit), total_memory()) * size // total) >= MIN_LIMIT:
            own = repr((identity, name, treatments[name].size, treatments[name].is_optional))
            caches[name] = Cache(own, [Form("uint8", (None,) * 3)], count, share, is_automatic)
    return caches


def _is_stored_image(key: Key) -> bool:
    return bool(key.readings) and key.dtype == "uint8" and len(key.shape) == 3
