"""Check that a loader delivers the data that its workload's reference does.

An epoch is compared by its summary, which has a row for each record, in any order. The row holds
the record's values or, for an image, its label and then a thumbnail.
"""

from __future__ import annotations

import numpy as np
from measuring.batches import Batch, Batches

from baselines.workloads import Workload, is_ours

_SIDE = 224
_SQUARE = 32  # Libraries resize differently, so a thumbnail has the means of such squares.
# In deviations of the normalised pixels. DALI, Pillow and torchvision resize by other rules.
_OUR_TOLERANCE = 1e-5
_PEER_TOLERANCE = 0.1
_MIN_CORRELATION = 0.6
_MIN_CONTRAST = 0.7
_MAX_CONTRAST = 1.4


def summarise(batches: Batches, count: int) -> np.ndarray:
    """Return the summary of the first batches, which hold `count` records."""
    tables = []
    while sum(map(len, tables)) < count:
        tables.append(_summarise_batch(next(batches)))
    return np.concatenate(tables)


def _summarise_batch(batch: Batch) -> np.ndarray:
    if "input_ids" in batch:  # Some shift their labels, and some leave that to the model.
        columns = [_to_floats(batch["input_ids"])]
    elif "image" in batch:
        labels = _to_floats(batch["label"])
        if labels.ndim == 2:
            labels = labels.argmax(1)
        columns = [labels, _make_thumbnails(_to_floats(batch["image"]))]
    elif "lengths" in batch:
        columns = _unjoin(_to_floats(batch["values"]), _to_floats(batch["lengths"]))
    else:
        columns = [_to_floats(batch[key]) for key in sorted(batch)]
    return np.hstack([column.reshape(len(column), -1) for column in columns])


def _unjoin(values: np.ndarray, lengths: np.ndarray) -> list[np.ndarray]:
    """Return each record's padded lists. `values` are in order of key, and then of record."""
    has_value = np.arange(lengths.max()) < lengths.T[..., None]
    padded = np.zeros(has_value.shape)
    padded[has_value] = values
    return [lengths, padded.swapaxes(0, 1)]


def _to_floats(tensor: object) -> np.ndarray:
    if hasattr(tensor, "as_array"):  # DALI's.
        tensor = tensor.as_array()
    return np.asarray(tensor).astype(np.float64)


def _make_thumbnails(images: np.ndarray) -> np.ndarray:
    if images.shape[1] == 3:
        images = images.transpose(0, 2, 3, 1)
    across = _SIDE // _SQUARE
    return images.reshape(len(images), across, _SQUARE, across, _SQUARE, 3).mean((2, 4))


def find_difference(
    work: Workload, contender: str, rows: np.ndarray, expected: np.ndarray
) -> str | None:
    """Say how a contender's summary differs from the reference's, or return None."""
    if rows.shape != expected.shape:
        return f"it gave {rows.shape} values, not {expected.shape}"
    if not _has_same_records(work, contender, rows, expected):
        return "it gave other records"
    if not work.has_images:
        return None

    labels = np.unique(rows[:, 0])
    thumbnails = _mean_by_label(rows, labels)
    expected_thumbnails = _mean_by_label(expected, labels)
    if work.shuffle:
        return _find_colour_difference(thumbnails, expected_thumbnails)
    errors = np.abs(thumbnails - expected_thumbnails)
    if is_ours(contender):
        error = errors.max()
        tolerance = _OUR_TOLERANCE
    else:
        error = errors.mean()
        tolerance = _PEER_TOLERANCE
    if error < tolerance:
        return None
    return f"its pixels differ by {error:.2g}"


def _has_same_records(
    work: Workload, contender: str, rows: np.ndarray, expected: np.ndarray
) -> bool:
    if work.has_images:  # Only the labels must be equal.
        rows = rows[:, :1]
        expected = expected[:, :1]
    given = sorted(row.tobytes() for row in rows)
    wanted = sorted(row.tobytes() for row in expected)
    if contender.startswith("DALI") and work.shuffle:  # Its buffer mixes one epoch with the next.
        return set(given) <= set(wanted) and len(set(given)) >= len(set(wanted)) / 2
    return given == wanted


def _mean_by_label(rows: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return np.array([rows[rows[:, 0] == label, 1:].mean(0) for label in labels])


def _find_colour_difference(thumbnails: np.ndarray, expected: np.ndarray) -> str | None:
    """Compare each label's mean colour, which is all that random crops have in common."""
    colours = thumbnails.reshape(len(thumbnails), -1, 3).mean(1).ravel()
    expected_colours = expected.reshape(len(expected), -1, 3).mean(1).ravel()
    correlation = np.corrcoef(colours, expected_colours)[0, 1]
    contrast = colours.std() / expected_colours.std()
    if correlation > _MIN_CORRELATION and _MIN_CONTRAST < contrast < _MAX_CONTRAST:
        return None
    return f"its colours differ, with correlation {correlation:.2f}"
