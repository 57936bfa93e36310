"""The kernels of packing. `reference.py` describes what they do."""

from __future__ import annotations

from numpy import uint64 as u64

from tfbridge.arrays import Array, Ints
from tfbridge.backends.numba.jit import helper, kernel
from tfbridge.text.packing import best_fit as fitting
from tfbridge.text.packing import walking
from tfbridge.text.token_features import IGNORED_LABEL

helper(boundscheck=True, allocates=True)(fitting.best_fit)
helper(boundscheck=True, allocates=True)(fitting.group_by_row)
helper(boundscheck=True, allocates=True)(walking.walk_rows)
helper(boundscheck=True, inline=True)(walking.locate)
helper(boundscheck=True, inline=True)(walking.segment_at)

_LIST = "int64[::1]"
_TABLE = "int64[:, ::1]"


@kernel(f"({_LIST}, int64)", uses=["text/packing/best_fit"])
def best_fit(lengths: Ints, capacity: int) -> tuple[Ints, Ints]:
    """Return the documents, row by row, and how many each row has."""
    return fitting.best_fit(lengths, capacity)


def _read_only(dtype: str, num_axes: int = 1) -> str:
    return f"Array({dtype}, {num_axes}, 'C', readonly=True)"


@kernel(
    f"({_read_only('int64')}, int64, {_read_only('uint32')}, {_read_only('int64')}, "
    f"{_read_only('int64')}, {_read_only('uint32', 2)})",
    uses=["text/packing/walking"],
)
def walk_rows(
    rows: Ints,
    seq_length: int,
    counts: Array,
    group_bounds: Ints,
    cut_rows: Ints,
    cut_segments: Array,
) -> tuple[Ints, Ints]:
    """Return the fragments of some split rows, and their passages."""
    return walking.walk_rows(rows, seq_length, counts, group_bounds, cut_rows, cut_segments)


@kernel(
    f"({_LIST}, {_LIST}, {_LIST}, {_LIST}, {_LIST}, {_LIST}, int64, {_TABLE}, {_TABLE}, {_TABLE})",
    uses=["text/token_features"],
)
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
    """Copy fragments into their `rows`, one after another, and pad what is left of each row."""
    num_rows, width = out_ids.shape
    column = 0
    for fragment in range(len(rows)):
        row = rows[fragment]
        start = starts[fragment]
        length = lengths[fragment]
        fits = 0 <= row < num_rows and 0 < length <= width - column
        if not (fits and 0 <= start <= min(len(ids), len(labels)) - length):
            raise IndexError("a fragment is outside its row or the tokens")
        # Unsigned indices spare Numba's handling of negative ones.
        for token in range(u64(length)):
            out_ids[row, u64(column) + token] = ids[u64(start) + token]
        for token in range(u64(length)):
            out_labels[row, u64(column) + token] = labels[u64(start) + token]
        for token in range(u64(length)):
            out_positions[row, u64(column) + token] = token
        out_labels[row, column] = IGNORED_LABEL

        position = 0
        for offset, stored_position in enumerate(stored_positions[start : start + length]):
            if stored_position == 0:
                position = 0
                out_labels[row, column + offset] = IGNORED_LABEL
            out_positions[row, column + offset] = position
            position += 1

        column += length
        if fragment + 1 == len(rows) or rows[fragment + 1] != row:
            out_ids[row, column:] = pad_id
            out_positions[row, column:] = 0
            out_labels[row, column:] = IGNORED_LABEL
            column = 0
