"""Numbering the tokens of packed documents, in NumPy."""

from __future__ import annotations

import numpy as np

from tfbridge.arrays import Ints, run_bounds


def number(ids: Ints, lengths: Ints, eos: int, ignored: int, positions: Ints, labels: Ints) -> None:
    """Write each token's position in its document, and `ignored` as each one's first label.

    The arrays hold rows of these `lengths`, end to end. A document ends with its row or an `eos`.
    """
    cuts = np.union1d(run_bounds(lengths), np.flatnonzero(ids == eos) + 1)
    positions[...] = np.arange(len(ids)) - np.repeat(cuts[:-1], np.diff(cuts))
    labels[cuts[:-1]] = ignored
