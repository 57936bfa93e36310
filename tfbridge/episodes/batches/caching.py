"""Dividing the `cache=` of `Frames` among its cameras."""

from __future__ import annotations

import math
from collections.abc import Mapping

from tfbridge.episodes.batches.image_options import ImageOptions
from tfbridge.episodes.table import StepSpec, Table
from tfbridge.features.cache import Cache
from tfbridge.features.fields import TensorSpec
from tfbridge.pipeline.wrappers.cache_budget import CacheBudget

_IMAGE = TensorSpec("uint8", (None, None, None))
_OVERHEAD_BYTES = 128  # The most that a cache adds to an image.
_USUAL_SHAPE = 256, 256, 3  # For dividing the budget, where sizes vary.


def create_image_caches(
    table: Table, options: Mapping[str, ImageOptions], budget: CacheBudget, identity: object
) -> dict[str, Cache]:
    """Return a cache for each key of uint8 images. It holds them resized, but not augmented.

    `identity` tells this dataset's files and backend from any others.
    """
    shapes = {key: options[key].spec.shape for key, spec in table.keys.items() if _is_image(spec)}
    image_bytes = {
        key: math.prod(size or usual for size, usual in zip(shape, _USUAL_SHAPE)) + _OVERHEAD_BYTES
        for key, shape in shapes.items()
    }
    step_bytes = sum(image_bytes.values())
    num_steps = int(table.bounds[-1])
    if budget.is_automatic:  # It holds all images or none.
        sizes_vary = any(None in shape for shape in shapes.values())
        if sizes_vary or step_bytes * num_steps > budget.max_bytes:
            return {}
    if not budget.max_bytes:
        return {}
    caches = {}
    for key, num_bytes in image_bytes.items():
        name = identity, table.identity(), key, options[key].size, options[key].is_optional
        if cache := budget.share(num_bytes, step_bytes).create_cache(name, [_IMAGE], num_steps):
            caches[key] = cache
    return caches


def _is_image(spec: StepSpec) -> bool:
    return bool(spec.readers) and spec.dtype == "uint8" and len(spec.shape) == 3
