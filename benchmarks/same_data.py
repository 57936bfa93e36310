"""Whether a loader delivers the data that its workload's reference does."""

from __future__ import annotations

from typing import Any

import numpy as np
from workloads import Workload

# In deviations of the normalised pixels. DALI and Pillow resize by other rules.
_EXACT, _OTHER_RESIZING = 1e-5, 0.1
_MIN_CORRELATION = 0.6


def difference(work: Workload, name: str, rows: Any, expected: Any) -> str | None:
    """Both hold an epoch's worth of `trial.summary`, in any order."""
    rows, expected = np.array(rows), np.array(expected)
    if rows.shape != expected.shape:
        return f"it gave {rows.shape} values, not {expected.shape}"
    exact = slice(1) if work.data.endswith("images") else slice(None)
    own, theirs = (sorted(map(tuple, table[:, exact])) for table in (rows, expected))
    if name.startswith("DALI") and work.shuffle:  # Its buffer mixes one epoch with the next.
        if not set(own) <= set(theirs) or len(set(own)) < len(set(theirs)) / 2:
            return "it gave other records"
    elif own != theirs:
        return "it gave other records"
    if not work.data.endswith("images"):
        return None
    labels = np.unique(rows[:, 0])
    own, theirs = (
        np.array([table[table[:, 0] == label, 1:].mean(0) for label in labels])
        for table in (rows, expected)
    )
    if work.shuffle:  # The crops are random, so only each label's mean colour is alike.
        own, theirs = (table.reshape(len(labels), -1, 3).mean(1).ravel() for table in (own, theirs))
        correlation = np.corrcoef(own, theirs)[0, 1]
        is_alike = correlation > _MIN_CORRELATION and 0.7 < own.std() / theirs.std() < 1.4
        return None if is_alike else f"its colours differ, with correlation {correlation:.2f}"
    errors = np.abs(own - theirs)
    error, limit = (
        (errors.max(), _EXACT)
        if name.startswith(("tfbridge", "Images"))
        else (errors.mean(), _OTHER_RESIZING)
    )
    return None if error < limit else f"its pixels differ by {error:.2g}"
