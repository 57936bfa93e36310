"""The reference for `Images`: each operation as a call of Pillow's, or of torchvision's.

Operations on tensors come only from torchvision's transforms, so that library is there for them.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageEnhance, ImageFilter, ImageOps

from tfbridge.arrays import Array, Bytes, Ints
from tfbridge.images.augment.drawing import operations as op
from tfbridge.images.augment.drawing.interpreter import draw
from tfbridge.images.augment.drawing.operations import Rows

__all__ = ["draw", "jpegs", "prepare", "run", "run_jpegs"]

jpegs = run_jpegs = None  # Pillow resizes whole images.

_PILLOW_FILTERS = Image.Resampling.NEAREST, Image.Resampling.BILINEAR, Image.Resampling.BICUBIC
_LEVELS = np.arange(256)

_ON_PILLOW: dict[int, Callable[[Image.Image, float], Image.Image]] = {
    op.BRIGHTNESS: lambda image, factor: ImageEnhance.Brightness(image).enhance(factor),
    op.CONTRAST: lambda image, factor: ImageEnhance.Contrast(image).enhance(factor),
    op.SATURATION: lambda image, factor: ImageEnhance.Color(image).enhance(factor),
    op.SHARPNESS: lambda image, factor: ImageEnhance.Sharpness(image).enhance(factor),
    op.AUTOCONTRAST: lambda image, _: ImageOps.autocontrast(image),
    op.EQUALIZE: lambda image, _: ImageOps.equalize(image),
    op.BOX_BLUR: lambda image, sigma: image.filter(ImageFilter.GaussianBlur(sigma)),
}
_ON_TENSORS = {
    op.BRIGHTNESS: "adjust_brightness",
    op.CONTRAST: "adjust_contrast",
    op.SATURATION: "adjust_saturation",
    op.SHARPNESS: "adjust_sharpness",
    op.TENSOR_HUE: "adjust_hue",
}
_NEW_LEVELS: dict[int, Callable[[float], Any]] = {
    op.SOLARIZE: lambda limit: np.where(limit > _LEVELS, _LEVELS, 255 - _LEVELS),
    op.SOLARIZE_ADD: lambda added: np.minimum(_LEVELS + added * (_LEVELS < 128), 255),
    op.POSTERIZE: lambda bits: _LEVELS & 0xFF00 >> min(max(int(bits), 0), 8),
}


def prepare(kinds: Collection[int]) -> None:
    """Nothing needs compiling."""


def run(
    source: NDArray[np.int32],
    places: Ints,
    drawn: Rows,
    number: int,
    work: NDArray[np.int32],
    prepared: None,
    tables: NDArray[np.uint32],
    item_size: int,
    planar: bool,
    batch: Bytes,
    slot: int,
) -> None:
    height, width = places[number, 2:].tolist()
    image = source[: height * width].view(np.uint8).reshape(height, width, 4)[..., :3]
    rows = drawn[number][drawn[number, :, op.KIND] != op.END]
    for row in rows[rows[:, op.KIND] != op.ERASE]:
        image = _applied(np.ascontiguousarray(image), row)
    channels = np.arange(tables.shape[1])
    values = image[..., : len(channels)]
    values = tables[0, channels, values] if item_size > 1 else values
    for row in rows[rows[:, op.KIND] == op.ERASE] if item_size > 1 else ():
        pixels = np.arange(values[..., 0].size).reshape(*values.shape[:2], 1)[_inset(row)]
        noise = op.noise_place(int(row[op.KEY]), 3 * pixels * int(row[op.IS_PER_PIXEL]) + channels)
        values[_inset(row)] = tables[int(row[op.TABLE]), channels, noise]
    out = batch.view(f"u{item_size}").reshape(-1, values.size)[slot]
    out[:] = (values.transpose(2, 0, 1) if planar else values).ravel()


def _applied(image: Bytes, row: Rows) -> Array:
    kind, amount = int(row[op.KIND]), float(row[op.AMOUNT])
    if kind in _OTHERS:
        return _OTHERS[kind](image, row)
    if kind in _NEW_LEVELS:
        return np.array(_NEW_LEVELS[kind](amount), np.uint8)[image]
    if row[op.ON_TENSOR] and kind in _ON_TENSORS:
        return _as_tensor(image, _ON_TENSORS[kind], amount)
    if row[op.ON_TENSOR] and kind == op.AUTOCONTRAST:
        return _as_tensor(image, "autocontrast")
    return np.asarray(_ON_PILLOW[kind](Image.fromarray(image), amount))


def _pair(row: Rows, column: int) -> tuple[int, int]:
    return int(row[column]), int(row[column + 1])


def _area(row: Rows, at: int, size: int) -> tuple[slice, ...]:
    return tuple(slice(own, own + count) for own, count in zip(_pair(row, at), _pair(row, size)))


def _inset(row: Rows) -> tuple[slice, ...]:
    return _area(row, op.INSET_AT, op.INSET)


def _colour(row: Rows) -> tuple[int, ...]:
    return tuple(int(row[op.COLOUR]).to_bytes(3, "little"))


def _as_tensor(image: Bytes, function: str, *arguments: Any, **options: Any) -> Array:
    import torch
    from torchvision.transforms.v2 import functional

    tensor = torch.tensor(image).permute(2, 0, 1)
    result: Array = getattr(functional, function)(tensor, *arguments, **options).numpy()
    return result.transpose(1, 2, 0)


def _resample(image: Bytes, row: Rows) -> Array:
    image, size, kind = image[_area(row, op.BOX_AT, op.BOX)], _pair(row, op.RESIZED), row[op.FILTER]
    if kind < op.TENSOR_NEAREST:
        image = np.asarray(Image.fromarray(image).resize(size[::-1], _PILLOW_FILTERS[int(kind)]))
    else:
        from torchvision.transforms import InterpolationMode

        mode = InterpolationMode(op.TENSOR_FILTERS[int(kind) - op.TENSOR_NEAREST])
        image = _as_tensor(image, "resize", list(size), mode, antialias=True)
    flipped = tuple(axis for axis in range(2) if row[op.FLIP + axis])
    return np.flip(image[_area(row, op.WINDOW_AT, op.HEIGHT)], flipped)


def _pad(image: Bytes, row: Rows) -> Array:
    sides = zip(_pair(row, op.INSET_AT), _pair(row, op.INSET), _pair(row, op.HEIGHT))
    added = [(before, whole - size - before) for before, size, whole in sides]
    if row[op.PAD_MODE] != op.CONSTANT:
        mode: Any = op.PAD_MODES[int(row[op.PAD_MODE])]
        return np.pad(image, [*added, (0, 0)], mode)
    padded = np.full((*_pair(row, op.HEIGHT), 3), _colour(row), np.uint8)
    padded[_inset(row)] = image
    return padded


def _cover(image: Bytes, row: Rows) -> Array:
    covered = image.copy()
    covered[_inset(row)] = _colour(row)
    return covered


def _warp(image: Bytes, row: Rows) -> Array:
    size, matrix = _pair(row, op.HEIGHT)[::-1], row[op.MATRIX : op.MATRIX + 6].tolist()
    how = Image.Transform.AFFINE, matrix, _PILLOW_FILTERS[int(row[op.FILTER])]
    return np.asarray(Image.fromarray(image).transform(size, *how, fillcolor=_colour(row)))


def _tensor_warp(image: Bytes, row: Rows) -> Array:
    from torchvision.transforms import InterpolationMode

    _, b, c, d, e, f = row[op.MATRIX : op.MATRIX + 6].tolist()
    mode = InterpolationMode("nearest" if row[op.FILTER] == op.NEAREST else "bilinear")
    options = {"interpolation": mode, "fill": list(_colour(row)) if row[op.COLOUR] >= 0 else None}
    if e != 1:
        return _as_tensor(image, "rotate", float(np.degrees(np.arctan2(d, e))), **options)
    shear = np.degrees(np.arctan([b, d])).tolist()
    return _as_tensor(image, "affine", 0.0, [-c, -f], 1.0, shear, center=[0, 0], **options)


def _hue(image: Bytes, row: Rows) -> Array:
    hue, *others = Image.fromarray(image).convert("HSV").split()
    turned = hue.point(((_LEVELS + int(row[op.AMOUNT] * 255)) % 256).tolist())
    return np.asarray(Image.merge("HSV", [turned, *others]).convert("RGB"))


def _gaussian_blur(image: Bytes, row: Rows) -> Array:
    size = list(_pair(row, op.KERNEL)[::-1])
    return _as_tensor(image, "gaussian_blur", size, [float(row[op.AMOUNT])] * 2)


_OTHERS: dict[int, Callable[[Bytes, Rows], Array]] = {
    op.RESAMPLE: _resample,
    op.PAD: _pad,
    op.COVER: _cover,
    op.WARP: _warp,
    op.TENSOR_WARP: _tensor_warp,
    op.HUE: _hue,
    op.GAUSSIAN_BLUR: _gaussian_blur,
}
