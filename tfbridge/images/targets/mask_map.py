"""`MaskMap`: moving masks as an image's operations have moved the image.

Masks take the nearest pixel, so all the operations together only choose a source for each pixel.
A *source* is a place in the stored mask. If it is negative it is a fill: -1 for that of the first
operation that has one, -2 for the next, and so on.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from tfbridge.arrays import Array, Ints
from tfbridge.images.augment.drawing import operations as op
from tfbridge.images.augment.drawing.operations import Rows
from tfbridge.images.augment.tensor_warps import sample_warped


class MaskMap:
    """Where each pixel of an image's masks comes from."""

    def __init__(self, operations: Rows, stored_size: tuple[int, int]) -> None:
        # Until a warp, a source row for each row and a source column for each column tell it all.
        self._axes = [np.arange(side) for side in stored_size]
        self._stored_width = stored_size[1]
        self._warped: Ints | None = None  # From then on, the axes index this array of sources.
        self._fills: list[int] = []
        for row in operations:
            kind = row[op.KIND]
            if kind == op.RESAMPLE:
                self._axes = [_resampled(self._axes[axis], row, axis) for axis in range(2)]
            elif kind == op.PAD:
                fill = self._add_fill(row)
                self._axes = [_padded(self._axes[axis], row, axis, fill) for axis in range(2)]
            elif kind in (op.WARP, op.TENSOR_WARP):
                self._warped = _warped(self._sources(), row, self._add_fill(row))
                self._axes = [np.arange(side) for side in self._warped.shape]
        self._mover = _LineMover(*self._axes) if self._warped is None else self._sources()

    def apply(self, mask: Array, out: Array) -> None:
        """Write a stored mask, moved, into a contiguous array of any dtype."""
        fills = np.array(self._fills, np.int64).astype(out.dtype)
        if isinstance(self._mover, _LineMover):
            self._mover.apply(mask, fills, out)
        else:
            values = np.concatenate([mask.ravel().astype(out.dtype), fills[::-1]])
            values.take(self._mover, out=out, mode="wrap")

    def _add_fill(self, row: Rows) -> int:
        self._fills.append(int(row[op.FOR_MASKS]))
        return -len(self._fills)

    def _sources(self) -> Ints:
        """Return the source of every pixel so far."""
        rows = self._axes[0][:, None]
        columns = self._axes[1]
        if self._warped is None:
            inside = rows * self._stored_width + columns
        else:
            inside = self._warped[rows.clip(0), columns.clip(0)]
        latest_fill = np.minimum(rows, columns)
        return np.where(latest_fill < 0, latest_fill, inside)


class _LineMover:
    """Builds each distinct line of a result once, and then copies it to the rows that have it."""

    def __init__(self, rows: Ints, columns: Ints) -> None:
        self._width = len(columns)
        self._line_sources, self._line_of_row = np.unique(rows, return_inverse=True)
        self._num_fill_lines = int(np.searchsorted(self._line_sources, 0))
        # A run of columns that have one fill, or that all come from the mask.
        fill_of_column = columns.clip(max=0)
        changes = np.flatnonzero(np.diff(fill_of_column)) + 1
        bounds = [0, *changes.tolist(), len(columns)]
        self._runs = [
            (slice(start, stop), columns[start:stop]) for start, stop in zip(bounds, bounds[1:])
        ]

    def apply(self, mask: Array, fills: Array, out: Array) -> None:
        lines = np.empty((len(self._line_sources), self._width), out.dtype)
        first = self._num_fill_lines
        fill_lines = self._line_sources[:first]
        stored_lines = mask[self._line_sources[first:]]
        for run, columns in self._runs:
            source = min(columns[0], 0)
            if source:
                lines[first:, run] = fills[~source]
            else:
                lines[first:, run] = stored_lines.take(columns, axis=1, mode="clip")
            lines[:first, run] = fills[~np.minimum(fill_lines, source), None]
        lines.take(self._line_of_row, axis=0, out=out, mode="clip")


def _resampled(sources: Ints, row: Rows, axis: int) -> Ints:
    """Return the sources along one axis after a `RESAMPLE`, in torch's float32 arithmetic."""
    box_start = int(row[op.BOX_START + axis])
    box_size = int(row[op.BOX + axis])
    new_size = int(row[op.RESIZED + axis])
    window_start = int(row[op.WINDOW_START + axis])
    places = np.arange(window_start, window_start + int(row[op.HEIGHT + axis]))
    if box_size != new_size:
        offset = 0.5 if row[op.FOR_MASKS] == op.TENSOR_NEAREST_EXACT else 0.0
        scale = np.float32(box_size) / np.float32(new_size)
        scaled = (places + offset).astype(np.float32) * scale
        places = scaled.astype(np.int64).clip(max=box_size - 1)
    window = sources[box_start + places]
    return window[::-1] if row[op.FLIP + axis] else window


def _padded(sources: Ints, row: Rows, axis: int, fill: int) -> Ints:
    """Return the sources along one axis after a `PAD`."""
    size = int(row[op.HEIGHT + axis])
    start = int(row[op.RECT_START + axis])
    length = int(row[op.RECT_SIZE + axis])
    if row[op.PAD_MODE] != op.CONSTANT:
        mode: Any = op.PAD_MODES[int(row[op.PAD_MODE])]  # NumPy's stubs want a literal.
        return np.pad(sources, (start, size - start - length), mode)
    padded = np.full(size, fill)
    padded[start : start + length] = sources[:length]
    return padded


def _warped(sources: Ints, row: Rows, fill: int) -> Ints:
    """Return the source of every pixel after a warp."""
    # Warping each pixel's row and column, counted from 1, leaves 0 outside the image.
    places = torch.from_numpy(np.indices(sources.shape, np.float32) + 1)
    rows, columns = sample_warped(places, row, "nearest").numpy().astype(np.int64) - 1
    return np.where(rows < 0, fill, sources[rows, columns])
