"""Checking the labels and bounding boxes of a batch."""

from __future__ import annotations

import numpy as np

from tfbridge.arrays import Floats, Ints, run_bounds
from tfbridge.errors import FeatureError, RowError
from tfbridge.features.fields import Field

BOX_SIDES = "ymin", "xmin", "ymax", "xmax"


def checked_labels(
    key: str, stored: Ints, offset: int, num_classes: int, allows_unlabelled: bool
) -> Ints:
    """Return the class numbers of stored labels, or raise `RowError` for one out of range.

    TFDS marks an unlabelled example with the number before the first, which `allows_unlabelled`
    lets through.
    """
    outside = (stored < offset - allows_unlabelled) | (stored >= offset + num_classes)
    if outside.any():
        row = int(outside.argmax())
        problem = (
            f"feature {key!r}: expected a label from {offset} to {offset + num_classes - 1}, found "
            f"{stored[row]}. Set label_offset to the first label, and num_classes to their number."
        )
        raise RowError(row, FeatureError(problem))
    return stored - offset


def checked_boxes(sides: dict[str, Field], num_rows: int) -> tuple[Floats, Ints]:
    """Return a batch's boxes as [n, 4], and the bounds of each record's boxes among them.

    `sides` has the fields of `BOX_SIDES`, or none. Sides of unequal length, or outside 0 to 1,
    raise `RowError`.
    """
    if not any(len(field.values) for field in sides.values()):
        return np.empty((0, 4), np.float32), np.zeros(num_rows + 1, np.int64)
    first_key, first = next(iter(sides.items()))
    cuts = run_bounds(first.lengths[0])
    for key, field in sides.items():
        unequal = field.lengths[0] != first.lengths[0]
        outside = ~((field.values >= 0) & (field.values <= 1))
        if unequal.any():
            row = int(unequal.argmax())
            expected, found = first.lengths[0][row], field.lengths[0][row]
            problem = f"{expected} values, as in {first_key!r}, found {found}"
        elif outside.any():
            row = int(np.searchsorted(cuts[1:], outside.argmax(), "right"))
            problem = f"fractions of the image from 0 to 1, found {field.values[outside][0]}"
        else:
            continue
        advice = "Correct the boxes, or ignore them with box_prefix=None."
        raise RowError(row, FeatureError(f"feature {key!r}: expected {problem}. {advice}"))
    return np.stack([field.values for field in sides.values()], axis=1), cuts
