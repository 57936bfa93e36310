"""`Draws`: the random choices for every view of some images, made once their sizes are known.

A view is the image that one transform makes of a record.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tfbridge import limits
from tfbridge.arrays import Ints, Mask, UInts
from tfbridge.errors import FeatureError, RowError, TFBridgeError
from tfbridge.images.augment.drawing import code
from tfbridge.images.augment.drawing import operations as op
from tfbridge.images.augment.drawing.boxes import BoxArray
from tfbridge.images.augment.drawing.operations import Rows
from tfbridge.images.augment.protocols import AugmentKernels

# A lowered limit is meant for stored images, and should not refuse an ordinary transform.
_ALWAYS_ALLOWED_PIXELS = 1 << 26


class Annotations(NamedTuple):
    """What draws depend on, beside each image's size and seed.

    Attributes:
        orientations: each image's EXIF orientation, or 0.
        box_bounds: where each image's boxes start, and where the last end.
        boxes: the left, top, right and bottom of each.
        are_fractions: whether those are shares of the image's sides, and not pixels.
    """

    orientations: Ints
    box_bounds: Ints
    boxes: BoxArray
    are_fractions: bool = False

    @classmethod
    def none(cls, num_images: int) -> Annotations:
        """Return those of upright images without boxes."""
        zeros = np.zeros(num_images + 1, np.int64)
        return cls(zeros[1:], zeros, np.empty((0, 4), np.float32))


class Program(NamedTuple):
    """A view's code, ready to run."""

    instructions: Rows
    max_operations: int

    @classmethod
    def of(cls, view_code: code.Code) -> Program:
        return cls(code.assemble(view_code), code.max_operations(view_code))


class DrawnView(NamedTuple):
    """One view's operations for each image, its moved boxes, and which of those it keeps."""

    operations: Rows
    boxes: BoxArray
    is_kept: Mask


class Draws:
    """The draws for some images.

    Attributes:
        views: has those of each view.
        sizes: each image's stored height and width, or 0 and 0 until it is drawn.
    """

    def __init__(
        self,
        kernels: AugmentKernels,
        programs: Sequence[Program],
        seeds: UInts,
        annotations: Annotations | None = None,
    ) -> None:
        self._kernels = kernels
        self._programs = programs
        self._seeds = np.array(seeds)  # The kernel takes only a contiguous and writable array.
        self._annotations = annotations or Annotations.none(len(seeds))
        boxes = self._annotations.boxes
        self.sizes = np.zeros((len(seeds), 2), np.int64)
        self.views = [
            DrawnView(
                np.zeros((len(seeds), program.max_operations, op.COLUMNS)),
                np.empty_like(boxes),
                np.empty(len(boxes), bool),
            )
            for program in programs
        ]

    def draw(self, sizes: Ints) -> Ints:
        """Draw every view of each image whose size is not 0, or raise `RowError`.

        Return the top, left, bottom and right of what the views need of each, or else zeros.
        """
        kernels = self._kernels
        annotations = tuple(self._annotations)
        areas = np.zeros((len(sizes), 4), np.int64)
        max_pixels = max(limits.current["image_pixels"], _ALWAYS_ALLOWED_PIXELS)
        for number, ((program, _), view) in enumerate(zip(self._programs, self.views)):
            failed = kernels.draw(
                program, number, sizes, self._seeds, max_pixels, annotations, tuple(view)
            )
            if failed >= 0:
                raise RowError(failed, _size_error(view.operations[failed], sizes[failed]))
            kernels.hoist_crops(view.operations, sizes, areas)
        np.maximum(self.sizes, sizes, out=self.sizes)
        return areas

    def draw_one(self, row: int, size: tuple[int, int]) -> Ints:
        """Draw one image, and return the area that is needed of it."""
        sizes = np.zeros_like(self.sizes)
        sizes[row] = size
        area: Ints = self.draw(sizes)[row]
        return area


def size_after(operations: Rows) -> tuple[int, int]:
    """Return the height and width that one image's operations leave it with."""
    end = operations[operations[:, op.KIND].argmin()]  # END is the lowest kind.
    return int(end[op.HEIGHT]), int(end[op.WIDTH])


def _size_error(operations: Rows, stored_size: Ints) -> TFBridgeError:
    """Return the error for an image whose operations end in `TOO_SMALL` or `TOO_LARGE`."""
    failure = operations[operations[:, op.KIND].argmax()].astype(np.int64)  # The highest kinds.
    found = f"{failure[op.HEIGHT]} x {failure[op.WIDTH]}"
    wanted = f"{failure[op.RECT_SIZE]} x {failure[op.RECT_SIZE + 1]}"
    if failure[op.KIND] == op.TOO_LARGE:
        return limits.exceeded_error("image_pixels", f"more while resizing {found} to {wanted}")
    if not failure[op.RECT_SIZE]:
        problem = "which a resize would leave with none. Give it a fixed height and width"
    else:
        problem = f"where it needs {wanted}. Resize or pad before it, as pad_if_needed=True does"
    height, width = stored_size
    return FeatureError(
        f"the image of {height} x {width} is too small for the transform: a step gets "
        f"{found} pixels, {problem}."
    )
