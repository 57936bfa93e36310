"""The reference for numbering the tokens of packed documents, in NumPy."""

from __future__ import annotations

import numpy as np

from tfbridge.arrays import Ints, run_bounds


def write_positions(
    ids: Ints, lengths: Ints, eos: int, ignored_label: int, positions: Ints, labels: Ints
) -> None:
    """Write each token's position in its document, and `ignored_label` as each first label.

    The arrays hold rows of these `lengths`, end to end. A document ends with its row or an `eos`.
    """
    document_bounds = np.union1d(run_bounds(lengths), np.flatnonzero(ids == eos) + 1)
    document_starts = document_bounds[:-1]
    positions[...] = np.arange(len(ids)) - np.repeat(document_starts, np.diff(document_bounds))
    labels[document_starts] = ignored_label
