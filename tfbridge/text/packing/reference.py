"""The reference for the kernels of packing, in NumPy and plain Python."""

from __future__ import annotations

import numpy as np

from tfbridge.arrays import Ints, run_bounds, run_items
from tfbridge.text.packing.best_fit import best_fit
from tfbridge.text.packing.walking import walk_rows
from tfbridge.text.token_features import IGNORED_LABEL

__all__ = ["best_fit", "walk_rows", "write_rows"]


def write_rows(
    ids: Ints,
    labels: Ints,
    stored_positions: Ints,
    starts: Ints,
    lengths: Ints,
    rows: Ints,
    pad_id: int,
    out_ids: Ints,
    out_positions: Ints,
    out_labels: Ints,
) -> None:
    """Copy fragments into their `rows`, one after another, and pad what is left of each row.

    Fragment i is `lengths[i]` of the `ids` and `labels`, from `starts[i]` on. The rows ascend, and
    leave none out. Positions restart with each fragment, and where `stored_positions` are 0, if
    there are any. The label there is ignored.
    """
    tokens = run_items(starts, lengths)
    is_start = np.zeros(len(tokens), bool)
    is_start[run_bounds(lengths)[:-1]] = True
    if len(stored_positions):
        is_start |= stored_positions[tokens] == 0
    places = np.arange(len(tokens))
    positions = places - np.maximum.accumulate(np.where(is_start, places, 0))

    row_lengths = np.bincount(rows, lengths)
    is_token = np.arange(out_ids.shape[1]) < row_lengths[:, None]
    out_ids[...] = pad_id
    out_ids[is_token] = ids[tokens]
    out_positions[...] = 0
    out_positions[is_token] = positions
    out_labels[...] = IGNORED_LABEL
    out_labels[is_token] = np.where(is_start, IGNORED_LABEL, labels[tokens])
