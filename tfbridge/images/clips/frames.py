"""Finding a video's frames in its record, and choosing those of a clip."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy import uint64 as u64

from tfbridge.arrays import Ints, Mask, UInts, run_bounds, run_items
from tfbridge.errors import InvalidSample, RowError
from tfbridge.example.specs import Spec, VarLen
from tfbridge.features.fields import Field, Leaf, Parsed, TensorSpec, row_of
from tfbridge.images.philox import LOW_MASK, WORD_BITS, random_words

_START_STREAM = u64(1)  # The draws of a transform have 0 in this word of the counter.


class ClipShape(NamedTuple):
    """Which frames of a video make a clip."""

    frames: int
    stride: int
    train: bool

    def choose(self, lengths: Ints, seeds: UInts) -> Ints:
        """Return the numbers of the frames to take from videos of these lengths, as [N, frames].

        Saved states rely on these draws staying as they are.
        """
        span = (self.frames - 1) * self.stride + 1
        last_starts = np.maximum(lengths - span, 0)
        starts = last_starts // 2
        if self.train:
            zero = u64(0)
            keys = seeds & LOW_MASK, seeds >> WORD_BITS
            words, _, _, _ = random_words(zero, zero, _START_STREAM, zero, *keys)  # type: ignore[arg-type]
            starts = (words / 2.0**32 * (last_starts + 1)).astype(np.int64)
        numbers = starts[:, None] + self.stride * np.arange(self.frames)
        in_range: Ints = np.minimum(numbers, lengths[:, None] - 1)
        return in_range


@dataclass(frozen=True)
class FramesLeaf(Leaf):
    """The leaf of a video's encoded frames, from a feature list or else from a list of bytes.

    They are not copied: its field has spans of its `data`.
    """

    key: str

    form = TensorSpec("bytes", (), depth=1)

    @property
    def specs(self) -> Mapping[str, Spec]:
        return {self.key: VarLen("bytes")}

    @property
    def lists(self) -> Mapping[str, str]:
        return {self.key: "bytes"}

    def read(self, parsed: Parsed) -> Field:
        column = parsed.columns[self.key]
        steps, step_counts, _ = parsed.lists[self.key]
        self._require_one_in_each_step(steps.lengths, step_counts)
        is_in_steps = step_counts > 0
        counts = np.where(is_in_steps, step_counts, column.lengths)
        self._require_frames(parsed, counts == 0, column.present)

        # Each record's frames are a run of these spans.
        spans = np.concatenate([steps.values.reshape(-1, 2), column.values.reshape(-1, 2)])
        list_starts = run_bounds(column.lengths)[:-1] + len(steps.lengths)
        starts = np.where(is_in_steps, run_bounds(step_counts)[:-1], list_starts)
        places = run_items(starts, counts)
        return Field(spans[places], (counts,), parsed.data)

    def _require_one_in_each_step(self, value_counts: Ints, step_counts: Ints) -> None:
        is_wrong = value_counts != 1
        if is_wrong.any():
            step = int(is_wrong.argmax())
            problem = f"expected one frame in each step, found {value_counts[step]}."
            raise self._invalid(row_of(step, [step_counts]), f"{problem} Write the record again.")

    def _require_frames(self, parsed: Parsed, is_empty: Mask, is_feature: Mask) -> None:
        if is_empty.any():
            row = int(is_empty.argmax())
            hint = "" if is_feature[row] else f" {self.missing_key_hint(parsed, row)}"
            raise self._invalid(
                row,
                "expected a video, found no frames. Name the feature that holds them with key=, or "
                f'pass on_error="skip" to the dataset if only some videos are empty.{hint}',
            )

    def _invalid(self, row: int, problem: str) -> RowError:
        return RowError(row, InvalidSample(f"feature {self.key!r}: {problem}"))
