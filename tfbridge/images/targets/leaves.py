"""The leaves that read an image's boxes and the files of its masks."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tfbridge.arrays import Array, Ints, Mask, run_sums
from tfbridge.errors import InvalidSample, RowError
from tfbridge.example.specs import Spec, VarLen
from tfbridge.features.fields import Field, Leaf, Parsed, TensorSpec, row_of
from tfbridge.images.targets.names import MAX_FRACTION, SIDES

_ROUNDING = 2e-6  # How far past an edge a sum of fractions with six decimals can be.


def invalid_target(row: int, name: str, problem: str) -> RowError:
    """Return the error for a record whose target of this name cannot be right."""
    return RowError(row, InvalidSample(f"targets[{name!r}]: {problem}"))


@dataclass(frozen=True)
class BoxesLeaf(Leaf):
    """The leaf of an image's boxes, as left, top, right and bottom in their stored unit.

    With no `box_format`, each side is a feature of its own, under the prefix `key`.
    """

    name: str
    key: str
    box_format: str | None
    are_fractions: bool
    dtype: str

    form = TensorSpec("float32", (4,), depth=1)

    @property
    def specs(self) -> Mapping[str, Spec]:
        keys = [self.key] if self.box_format else [f"{self.key}/{side}" for side in SIDES]
        return dict.fromkeys(keys, VarLen(self.dtype))

    def read(self, parsed: Parsed) -> Field:
        if self.box_format:
            stored, counts = self._read_list(parsed)
        else:
            stored, counts = self._read_sides(parsed)
        self._check_unit(stored, counts)
        return Field(np.ascontiguousarray(self._as_corners(stored), np.float32), (counts,))

    def _read_sides(self, parsed: Parsed) -> tuple[Array, Ints]:
        columns = [parsed.columns[key] for key in self.specs]
        counts = np.stack([column.lengths for column in columns], axis=1)
        differs = (counts != counts[:, :1]).any(axis=1)
        if differs.any():
            row = int(differs.argmax())
            found = ", ".join(f"{count} {side}" for count, side in zip(counts[row], SIDES))
            problem = f"expected as many of each side of {self.key!r}, found {found}."
            raise invalid_target(row, self.name, f"{problem} Write the record again.")
        return np.stack([column.values for column in columns], axis=1), columns[0].lengths

    def _read_list(self, parsed: Parsed) -> tuple[Array, Ints]:
        column = parsed.columns[self.key]
        counts, spare = np.divmod(column.lengths, 4)
        if spare.any():
            row = int((spare > 0).argmax())
            found = f"found {column.lengths[row]} in all"
            problem = f"expected four numbers for each box in {self.key!r}, {found}."
            raise invalid_target(row, self.name, f"{problem} Write the record again.")
        return column.values.reshape(-1, 4), counts

    def _check_unit(self, stored: Array, counts: Ints) -> None:
        """Raise for a box that is not finite, or not in the unit that was declared."""
        self._refuse(~np.isfinite(stored), stored, counts, "finite numbers", "Write it again")
        if self.are_fractions:
            advice = "If they are pixels, pass normalized=False to Boxes"
            self._refuse(stored > MAX_FRACTION, stored, counts, "fractions of the image", advice)
            return
        # No object is smaller than a pixel, so a record with only such boxes has fractions.
        has_pixels = run_sums(stored.max(axis=1) > MAX_FRACTION, counts) > 0
        is_fraction = (stored % 1 != 0) & ~np.repeat(has_pixels, counts)[:, None]
        advice = "If they are fractions of the image, leave out normalized=False"
        self._refuse(is_fraction, stored, counts, "pixels", advice)

    def _refuse(
        self, is_wrong: Mask, stored: Array, counts: Ints, expected: str, advice: str
    ) -> None:
        if is_wrong.any():
            box = int(is_wrong.any(axis=1).argmax())
            found = ", ".join(f"{number:g}" for number in stored[box].tolist())
            problem = f"expected {expected} in {self.key!r}, found the box [{found}]. {advice}."
            raise invalid_target(row_of(box, [counts]), self.name, problem)

    def _as_corners(self, stored: Array) -> Array:
        if self.box_format in (None, "xyxy"):
            return stored
        if self.box_format == "yxyx":
            return stored[:, [1, 0, 3, 2]]
        starts = stored[:, :2].astype(np.float64)
        if self.box_format == "cxcywh":
            starts -= stored[:, 2:] / 2
        corners = np.hstack([starts, starts + stored[:, 2:]])
        if not self.are_fractions:
            return corners
        # `SanitizeBoundingBoxes` would drop a box that rounding has put past an edge.
        clipped = corners.clip(0, 1)
        return np.where(abs(corners - clipped) < _ROUNDING, clipped, corners)


@dataclass(frozen=True)
class MaskFilesLeaf(Leaf):
    """The leaf of the files of an image's masks. Without `instances`, there must be one."""

    name: str
    key: str
    instances: bool

    form = TensorSpec("bytes", (), depth=1)

    @property
    def specs(self) -> Mapping[str, Spec]:
        return {self.key: VarLen("bytes")}

    def read(self, parsed: Parsed) -> Field:
        column = parsed.columns[self.key]
        is_wrong = column.lengths != 1
        if not self.instances and is_wrong.any():
            row = int(is_wrong.argmax())
            count = column.lengths[row]
            advice = "For a mask for each object, pass instances=True to Masks."
            if count == 0:
                advice = self.missing_key_hint(parsed, row)
            problem = f"expected one mask in {self.key!r}, found {count}. {advice}"
            raise invalid_target(row, self.name, problem)
        return Field(parsed.values(column), (column.lengths,))
