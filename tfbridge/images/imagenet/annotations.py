"""Checking the labels and bounding boxes in a batch of ImageNet records."""

from __future__ import annotations

import numpy as np

from tfbridge.arrays import Floats, Ints, run_bounds
from tfbridge.errors import FeatureError, RowError
from tfbridge.features.fields import Field

BOX_SIDES = "ymin", "xmin", "ymax", "xmax"


def validate_labels(
    key: str, stored: Ints, offset: int, num_classes: int, allows_unlabelled: bool
) -> Ints:
    """Return the class numbers of stored labels, or raise `RowError` for one out of range.

    `offset` is the label of the first class. TFDS marks an unlabelled example with the number
    before that, which `allows_unlabelled` lets through.
    """
    lowest = offset - 1 if allows_unlabelled else offset
    is_outside = (stored < lowest) | (stored >= offset + num_classes)
    if is_outside.any():
        row = int(is_outside.argmax())
        problem = (
            f"feature {key!r}: expected a label from {offset} to {offset + num_classes - 1}, found "
            f"{stored[row]}. Set label_offset to the first label, and num_classes to their number."
        )
        raise RowError(row, FeatureError(problem))
    return stored - offset


def validate_boxes(sides: dict[str, Field], num_rows: int) -> tuple[Floats, Ints]:
    """Return a batch's boxes as [n, 4], and the bounds of each record's boxes among them.

    `sides` has the fields of `BOX_SIDES`, or none. Sides of unequal length, or outside 0 to 1,
    raise `RowError`.
    """
    if not any(len(field.values) for field in sides.values()):
        return np.empty((0, 4), np.float32), np.zeros(num_rows + 1, np.int64)
    first_key, first = next(iter(sides.items()))
    expected_counts = first.lengths[0]
    box_bounds = run_bounds(expected_counts)
    for key, field in sides.items():
        counts = field.lengths[0]
        has_wrong_count = counts != expected_counts
        is_outside = ~((field.values >= 0) & (field.values <= 1))  # NaN is outside too.
        if has_wrong_count.any():
            row = int(has_wrong_count.argmax())
            problem = f"{expected_counts[row]} values, as in {first_key!r}, found {counts[row]}"
        elif is_outside.any():
            row = int(np.searchsorted(box_bounds[1:], is_outside.argmax(), "right"))
            problem = f"fractions of the image from 0 to 1, found {field.values[is_outside][0]}"
        else:
            continue
        advice = "Correct the boxes, or ignore them with box_prefix=None."
        raise RowError(row, FeatureError(f"feature {key!r}: expected {problem}. {advice}"))
    return np.stack([field.values for field in sides.values()], axis=1), box_bounds
