"""Checking the labels and bounding boxes of a batch."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from tfbridge.arrays import Ints, bounds
from tfbridge.backends.interface import Column
from tfbridge.errors import FeatureError, RowError

BOX_SIDES = "ymin", "xmin", "ymax", "xmax"


def checked_labels(
    key: str, stored: Ints, offset: int, num_classes: int, allows_unlabelled: bool
) -> Ints:
    """TFDS marks an example that has no label with the number before the first."""
    outside = (stored < offset - allows_unlabelled) | (stored >= offset + num_classes)
    if outside.any():
        row = int(outside.argmax())
        problem = (
            f"feature {key!r}: expected a label from {offset} to {offset + num_classes - 1}, found "
            f"{stored[row]}. Set label_offset to the first label, and num_classes to their number."
        )
        raise RowError(row, FeatureError(problem))
    return stored - offset


def checked_boxes(sides: dict[str, Column], num_rows: int) -> tuple[NDArray[np.float32], Ints]:
    """Turn the columns of `BOX_SIDES`, or none, into [n, 4] boxes and each record's bounds."""
    if not any(len(column.values) for column in sides.values()):
        return np.empty((0, 4), np.float32), np.zeros(num_rows + 1, np.int64)
    first_key, first = next(iter(sides.items()))
    cuts = bounds(first.lengths)
    for key, column in sides.items():
        unequal = column.lengths != first.lengths
        outside = ~((column.values >= 0) & (column.values <= 1))
        if unequal.any():
            row = int(unequal.argmax())
            problem = (
                f"{first.lengths[row]} values, as in {first_key!r}, found {column.lengths[row]}"
            )
        elif outside.any():
            row = int(np.searchsorted(cuts[1:], outside.argmax(), "right"))
            problem = f"fractions of the image from 0 to 1, found {column.values[outside][0]}"
        else:
            continue
        advice = "Correct the boxes, or ignore them with box_prefix=None."
        raise RowError(row, FeatureError(f"feature {key!r}: expected {problem}. {advice}"))
    return np.stack([column.values for column in sides.values()], axis=1), cuts
