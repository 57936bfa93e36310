"""The Python backend of `Images`, which runs each operation as a call of Pillow or torchvision.

It is an `AugmentKernels` (see `protocols.py`), and the reference that Numba's kernels must equal.
An image here is uint8 of [H, W, 3], and a `row` is one operation. Operations on tensors come only
from torchvision's transforms, so that library is installed whenever they need it.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageEnhance, ImageFilter, ImageOps

from tfbridge.arrays import Array, Bytes, Ints
from tfbridge.images.augment.drawing import operations as op
from tfbridge.images.augment.drawing.hoisting import hoist_crops
from tfbridge.images.augment.drawing.interpreter import draw
from tfbridge.images.augment.drawing.operations import Rows

__all__ = ["draw", "hoist_crops", "jpegs", "prepare", "run", "run_jpegs"]

# Pillow resizes whole images, so this backend does not decode parts of JPEGs.
jpegs = None
run_jpegs = None

_PILLOW_FILTERS = [Image.Resampling[name] for name in ("NEAREST", "BILINEAR", "BICUBIC", "LANCZOS")]
_LEVELS = np.arange(256)

# These take an image and the operation's amount.
_PILLOW_FUNCTIONS: dict[int, Callable[[Image.Image, float], Image.Image]] = {
    op.BRIGHTNESS: lambda image, factor: ImageEnhance.Brightness(image).enhance(factor),
    op.CONTRAST: lambda image, factor: ImageEnhance.Contrast(image).enhance(factor),
    op.SATURATION: lambda image, factor: ImageEnhance.Color(image).enhance(factor),
    op.SHARPNESS: lambda image, factor: ImageEnhance.Sharpness(image).enhance(factor),
    op.AUTOCONTRAST: lambda image, _: ImageOps.autocontrast(image),
    op.EQUALIZE: lambda image, _: ImageOps.equalize(image),
    op.BOX_BLUR: lambda image, sigma: image.filter(ImageFilter.GaussianBlur(sigma)),
}
_TORCHVISION_FUNCTIONS = {
    op.BRIGHTNESS: "adjust_brightness",
    op.CONTRAST: "adjust_contrast",
    op.SATURATION: "adjust_saturation",
    op.SHARPNESS: "adjust_sharpness",
    op.TENSOR_HUE: "adjust_hue",
}
# These take the amount, and return the new value of each level.
_LEVEL_TABLES: dict[int, Callable[[float], Array]] = {
    op.SOLARIZE: lambda limit: np.where(limit > _LEVELS, _LEVELS, 255 - _LEVELS),
    op.SOLARIZE_ADD: lambda added: np.minimum(_LEVELS + np.where(_LEVELS < 128, added, 0), 255),
    op.POSTERIZE: lambda bits: _LEVELS & (0xFF00 >> min(max(int(bits), 0), 8)),
}


def prepare(kinds: Collection[int]) -> None:
    """Do nothing, as this backend compiles nothing."""


def run(
    source: NDArray[np.int32],
    regions: Ints,
    drawn: Rows,
    number: int,
    work: NDArray[np.int32],
    prepared: None,
    tables: NDArray[np.uint32],
    item_size: int,
    planar: bool,
    batch: Bytes,
    batch_row: int,
) -> None:
    """Run the operations of image `number`, and write the result as that row of `batch`."""
    _, _, height, width = regions[number].tolist()
    image = source[: height * width].view(np.uint8).reshape(height, width, 4)[..., :3]
    rows = drawn[number]
    kinds = rows[:, op.KIND]
    for row in rows[(kinds != op.END) & (kinds != op.ERASE)]:
        image = _apply(np.ascontiguousarray(image), row)

    num_channels = tables.shape[1]
    values: Array = image[..., :num_channels]
    if item_size > 1:  # uint8 is neither looked up nor erased.
        values = tables[0, np.arange(num_channels), values]
        for row in rows[kinds == op.ERASE]:
            _erase(values, row, tables)
    if planar:
        values = values.transpose(2, 0, 1)
    batch.view(f"u{item_size}").reshape(-1, values.size)[batch_row] = values.ravel()


def _apply(image: Bytes, row: Rows) -> Array:
    """Return the result of any operation but `ERASE`."""
    kind = int(row[op.KIND])
    amount = float(row[op.AMOUNT])
    if kind in _ROW_FUNCTIONS:
        return _ROW_FUNCTIONS[kind](image, row)
    if kind in _LEVEL_TABLES:
        return np.array(_LEVEL_TABLES[kind](amount), np.uint8)[image]
    if row[op.ON_TENSOR] and kind in _TORCHVISION_FUNCTIONS:
        return _call_torchvision(image, _TORCHVISION_FUNCTIONS[kind], amount)
    if row[op.ON_TENSOR] and kind == op.AUTOCONTRAST:
        return _call_torchvision(image, "autocontrast")
    return np.asarray(_PILLOW_FUNCTIONS[kind](Image.fromarray(image), amount))


def _erase(values: Array, row: Rows, tables: NDArray[np.uint32]) -> None:
    """Fill a rectangle of output values with noise, in place."""
    height, width, num_channels = values.shape
    channels = np.arange(num_channels)
    pixels = np.arange(height * width).reshape(height, width, 1)[_rectangle(row)]
    noise_step = int(row[op.IS_PER_PIXEL])  # With 0, all pixels get the noise of the first.
    entries = op.noise_index(int(row[op.KEY]), 3 * pixels * noise_step + channels)
    values[_rectangle(row)] = tables[int(row[op.TABLE]), channels, entries]


def _pair(row: Rows, column: int) -> tuple[int, int]:
    """Return the vertical and the horizontal value that start at this column."""
    return int(row[column]), int(row[column + 1])


def _slices(row: Rows, start_column: int, size_column: int) -> tuple[slice, slice]:
    """Return the index of the part of an image whose start and size are at these columns."""
    top, left = _pair(row, start_column)
    height, width = _pair(row, size_column)
    return slice(top, top + height), slice(left, left + width)


def _rectangle(row: Rows) -> tuple[slice, slice]:
    return _slices(row, op.RECT_START, op.RECT_SIZE)


def _colour(row: Rows) -> tuple[int, ...]:
    """Return an operation's colour as red, green and blue."""
    return tuple(int(row[op.COLOUR]).to_bytes(3, "little"))


def _matrix(row: Rows) -> list[float]:
    return [float(term) for term in row[op.MATRIX : op.MATRIX + 6]]


def _call_torchvision(image: Bytes, function: str, *arguments: object, **options: object) -> Array:
    """Apply the named function of `v2.functional` to the image as a tensor."""
    import torch
    from torchvision.transforms.v2 import functional

    tensor = torch.tensor(image).permute(2, 0, 1)
    result: Array = getattr(functional, function)(tensor, *arguments, **options).numpy()
    return result.transpose(1, 2, 0)


def _resample(image: Bytes, row: Rows) -> Array:
    box = image[_slices(row, op.BOX_START, op.BOX)]
    height, width = _pair(row, op.RESIZED)
    filter_kind = int(row[op.FILTER])
    if filter_kind < op.TENSOR_NEAREST:
        pillow_filter = _PILLOW_FILTERS[filter_kind]
        resized = np.asarray(Image.fromarray(box).resize((width, height), pillow_filter))
    else:
        from torchvision.transforms import InterpolationMode

        mode = InterpolationMode(op.TENSOR_FILTERS[filter_kind - op.TENSOR_NEAREST])
        resized = _call_torchvision(box, "resize", [height, width], mode, antialias=True)
    window = resized[_slices(row, op.WINDOW_START, op.HEIGHT)]
    flipped_axes = tuple(axis for axis in range(2) if row[op.FLIP + axis])
    return np.flip(window, flipped_axes)


def _pad(image: Bytes, row: Rows) -> Array:
    height, width = _pair(row, op.HEIGHT)
    if row[op.PAD_MODE] == op.CONSTANT:
        padded = np.full((height, width, 3), _colour(row), np.uint8)
        padded[_rectangle(row)] = image
        return padded
    rows, columns = _rectangle(row)
    padding = [(rows.start, height - rows.stop), (columns.start, width - columns.stop), (0, 0)]
    mode: Any = op.PAD_MODES[int(row[op.PAD_MODE])]  # NumPy's stubs want a literal.
    return np.pad(image, padding, mode)


def _cover(image: Bytes, row: Rows) -> Array:
    covered = image.copy()
    covered[_rectangle(row)] = _colour(row)
    return covered


def _warp(image: Bytes, row: Rows) -> Array:
    height, width = _pair(row, op.HEIGHT)
    pillow_filter = _PILLOW_FILTERS[int(row[op.FILTER])]
    warped = Image.fromarray(image).transform(
        (width, height), Image.Transform.AFFINE, _matrix(row), pillow_filter, fillcolor=_colour(row)
    )
    return np.asarray(warped)


def _tensor_warp(image: Bytes, row: Rows) -> Array:
    import torch

    from tfbridge.images.augment.tensor_warps import sample_warped

    # The fourth channel tells how much of each pixel comes from inside the image.
    planes = torch.tensor(np.dstack([image, np.ones_like(image[..., 0])])).permute(2, 0, 1).float()
    mode = "nearest" if row[op.FILTER] == op.NEAREST else "bilinear"
    warped = sample_warped(planes, row, mode).permute(1, 2, 0).numpy()
    levels = warped[..., :3]
    if row[op.COLOUR] != op.NO_COLOUR:
        colour = np.array(_colour(row), np.float32)
        levels = (levels - colour) * warped[..., 3:] + colour
    rounded: Array = levels.round().astype(np.uint8)
    return rounded


def _permute(image: Bytes, row: Rows) -> Array:
    return image[..., list(int(row[op.AMOUNT]).to_bytes(3, "little"))]


def _hue(image: Bytes, row: Rows) -> Array:
    hue, saturation, value = Image.fromarray(image).convert("HSV").split()
    shift = int(row[op.AMOUNT] * 255)
    new_hue = hue.point(((_LEVELS + shift) % 256).tolist())
    return np.asarray(Image.merge("HSV", [new_hue, saturation, value]).convert("RGB"))


def _gaussian_blur(image: Bytes, row: Rows) -> Array:
    height, width = _pair(row, op.KERNEL)
    sigma = float(row[op.AMOUNT])
    return _call_torchvision(image, "gaussian_blur", [width, height], [sigma, sigma])


# These need more of the operation's row than its amount, or more than one call.
_ROW_FUNCTIONS: dict[int, Callable[[Bytes, Rows], Array]] = {
    op.RESAMPLE: _resample,
    op.PAD: _pad,
    op.COVER: _cover,
    op.WARP: _warp,
    op.TENSOR_WARP: _tensor_warp,
    op.TRANSPOSE: lambda image, _: image.swapaxes(0, 1),
    op.PERMUTE: _permute,
    op.HUE: _hue,
    op.GAUSSIAN_BLUR: _gaussian_blur,
}
