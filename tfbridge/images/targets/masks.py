"""`PendingMasks`: one image's masks, from when their size is known until a batch takes them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tfbridge.arrays import Array, Mask
from tfbridge.errors import CorruptRecordError, FeatureError, InvalidSample, prefix_message
from tfbridge.host.counters import TRANSFORM, timed
from tfbridge.images.augment.drawing.operations import Rows
from tfbridge.images.augment.draws import size_after
from tfbridge.images.codecs import png
from tfbridge.images.targets.mask_map import MaskMap

_Size = tuple[int, int]


class MaskFormat(NamedTuple):
    """How the masks of one target are made. A `dtype` of None is that of their files."""

    name: str
    instances: bool
    dtype: str | None
    decode: Callable[[bytes], Array]


class PendingMasks:
    """The files of an image's masks, and the operations that will move those that are kept."""

    def __init__(
        self,
        mask_format: MaskFormat,
        files: Sequence[bytes],
        is_kept: Mask,
        stored_size: _Size,
        operations: Rows,
    ) -> None:
        self._format = mask_format
        self._files = files
        self._is_kept = is_kept
        self._stored_size = stored_size
        self._operations = operations
        self._shape = (int(is_kept.sum()), *size_after(operations))
        stored_dtype = "int32" if any(map(png.is_16_bit, files)) else "uint8"
        self._dtype = np.dtype(mask_format.dtype or stored_dtype)
        self.result: Array | None = None

    @property
    def num_bytes(self) -> int:
        """The memory that the result takes."""
        count, height, width = self._shape
        return count * height * width * self._dtype.itemsize

    def render(self, out: Array | None = None) -> None:
        """Set `result`, in the memory of `out` if that is given. Raise if a file is wrong."""
        masks = np.empty(self._shape, self._dtype) if out is None else out.reshape(self._shape)
        with timed(TRANSFORM):
            mask_map = MaskMap(self._operations, self._stored_size)
        count = 0
        for number, is_kept in enumerate(self._is_kept.tolist()):
            if is_kept:
                mask = self._decode(number)
                if not self._format.dtype:  # Only a PNG has told its depth before now.
                    masks = masks.astype(np.promote_types(masks.dtype, mask.dtype), copy=False)
                with timed(TRANSFORM):
                    mask_map.apply(mask, masks[count])
                count += 1
            elif png.read_size(self._files[number]) != self._stored_size:
                self._decode(number)  # A wrong record must be one whatever was drawn.
        self.result = masks if self._format.instances else masks[0]

    def _decode(self, number: int) -> Array:
        where = f"targets[{self._format.name!r}]"
        if self._format.instances:
            where += f", mask {number}"
        file = self._files[number]
        try:
            self._require_size(png.read_size(file) or self._stored_size)
            mask = self._format.decode(file)
            self._require_size(mask.shape)
        except (CorruptRecordError, FeatureError) as error:
            raise prefix_message(error, where) from None
        return mask

    def _require_size(self, size: tuple[int, ...]) -> None:
        if size == self._stored_size:
            return
        height, width = self._stored_size
        advice = "Write the record again, with a mask of that size"
        if size == (width, height):
            advice = "It may match the image after its EXIF rotation. Write the image upright"
        raise InvalidSample(
            f"expected a mask of {height} x {width}, as its image is, found {size[0]} x {size[1]}. "
            f"{advice}."
        )
