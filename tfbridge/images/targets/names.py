"""How boxes and masks are usually named and stored, for the code that recognises them."""

from __future__ import annotations

import functools
import re

SIDES = "xmin", "ymin", "xmax", "ymax"
BOX_SIDE = re.compile(r"(^|[/_.])[xy]_?(min|max)$", re.IGNORECASE)
BOX_LIST = re.compile(r"(^|[/_.])(b|bounding_?)?box(es)?$", re.IGNORECASE)
MASK_NAME = re.compile(r"mask|segment|trimap|(^|[/_.])seg($|[/_.])", re.IGNORECASE)
# Annotations often reach a little past the image, but a box in pixels reaches further than this.
MAX_FRACTION = 1.5


@functools.lru_cache(maxsize=1 << 14)  # It is asked for each feature of each sampled record.
def is_box_key(key: str) -> bool:
    """Return whether a key is named as one side of some boxes, or as a list of whole ones."""
    return bool(BOX_SIDE.search(key) or BOX_LIST.search(key))
