"""Scaling the features that are tied to an image's pixels, such as masks and boxes.

Coordinates are known by their keys. Masks are known by having the image's size. Any other feature
that seems tied to the pixels is an error, as a copy of it would no longer fit the image.

A key's measure says how its numbers scale: "x", "y", "both" for whole boxes, "area" or "unknown".
"""

from __future__ import annotations

import io
import math
import re
import shlex
from collections.abc import Container, Mapping
from typing import NamedTuple

import numpy as np
from PIL import Image

from tfbridge.errors import InputError
from tfbridge.example.encode import encode_feature
from tfbridge.example.wire import Span
from tfbridge.images.codecs import pillow_formats, png
from tfbridge.images.reencoding.shrinking import RESIZED, ShrinkResult, Size
from tfbridge.tools.optimize.record_editing import StoredFeature
from tfbridge.tools.specs import PLAIN, Tensor, encoding_of

# The last words of the keys that have each measure. The first match counts.
_SHAPE = r"(b?box(es)?|keypoints?|landmarks?|points?)"
_MEASURE_PATTERNS = {
    "x": rf"(^|_)(x_?(min|max)s?|(min|max)_?x|{_SHAPE}_(x[012]?|cx|w|width|left|right|center_x))$",
    "y": rf"(^|_)(y_?(min|max)s?|(min|max)_?y|{_SHAPE}_(y[012]?|cy|h|height|top|bottom|center_y))$",
    "both": r"(^|_)b?box(es)?(_(xyxy|yxyx|xywh|coords?))?$",
    "area": r"(^|_)(objects?|b?box(es)?|annotations?)_areas?$",
    "unknown": (
        r"(?<!num_)(?<!num)(keypoints|landmarks|polygons?|segmentations?|masks?|rle"
        r"|(rle|segmentation)_counts|intrinsics?|(^|_)points)$"
    ),
}
# These count only if all four are there. Alone, each could be anything.
_CORNER_MEASURES = {"x1": "x", "y1": "y", "x2": "x", "y2": "y"}
_MAX_FRACTION = 2  # Larger coordinates are taken to be in pixels.
_EDGE_TOLERANCE = 1.1  # Boxes often reach a little past the edge.
_VALUES_PER_BOX = 4
_PADDING = -1
_TIFF_MAGICS = (b"II*\0", b"MM\0*")
_NPY_MAGIC = b"\x93NUMPY"


class _Resize(NamedTuple):
    """An image's height and width, before and after."""

    before: Size
    after: Size

    def scale_factor(self, measure: str) -> float:
        """Return by how much numbers of this measure change."""
        old_height, old_width = self.before
        new_height, new_width = self.after
        y = new_height / old_height
        x = new_width / old_width
        # The two differ by under a pixel over the whole image, so the order of a box need not be
        # known. The smaller keeps it inside.
        return {"x": x, "y": y, "both": min(y, x), "area": y * x}[measure]

    def old_extent(self, measure: str) -> int:
        """Return the largest number of this measure that fits in the image before."""
        height, width = self.before
        return {"x": width, "y": height, "both": max(height, width), "area": height * width}[
            measure
        ]


def scale_dependents(
    payload: bytes, features: Mapping[str, StoredFeature], jpegs: Mapping[Span, ShrinkResult]
) -> tuple[dict[Span, ShrinkResult], dict[Span, bytes]]:
    """Return a record's resized masks, and its scaled features of coordinates, by their spans."""
    resizes = {
        _Resize(jpeg.before, jpeg.after) for jpeg in jpegs.values() if jpeg.before and jpeg.after
    }
    if not resizes:
        return {}, {}
    smallest_area = min(math.prod(resize.before) for resize in resizes)

    masks = {}
    for span, image in _scale_other_images(payload, features, jpegs, resizes).items():
        if image.after:
            masks[span] = image
        elif image.before and math.prod(image.before) >= smallest_area:
            # Coordinates may as well be those of a larger image that is kept.
            resizes.add(_Resize(image.before, image.before))
    numbers = {key: feature for key, feature in features.items() if feature.dtype != "bytes"}
    return masks, _scale_coordinates(numbers, resizes)


def _scale_other_images(
    payload: bytes,
    features: Mapping[str, StoredFeature],
    jpeg_spans: Container[Span],
    resizes: set[_Resize],
) -> dict[Span, ShrinkResult]:
    """Return the images besides those at `jpeg_spans`. The masks among them are resized."""
    # A mask may be upright where its photograph has an EXIF rotation, so sizes count both ways.
    new_sizes = {resize.before[::-1]: resize.after[::-1] for resize in resizes}
    new_sizes.update({resize.before: resize.after for resize in resizes})
    images = {}
    for key, feature in features.items():
        if feature.dtype != "bytes":
            continue
        for start, end in feature.values:
            if (start, end) in jpeg_spans:
                continue
            if image := _scale_bytes(key, payload[start:end], new_sizes):
                images[start, end] = image
    return images


def _scale_bytes(key: str, value: bytes, new_sizes: Mapping[Size, Size]) -> ShrinkResult | None:
    """Return the result for a value that is an image, or None for one that may stay as it is."""
    encoding = encoding_of(value)
    if isinstance(encoding, Tensor):
        adjacent_axes = zip(encoding.shape, encoding.shape[1:])
        is_per_pixel = any(size in new_sizes for size in adjacent_axes)
    elif encoding != PLAIN or value.startswith(_TIFF_MAGICS):
        return _scale_image(key, value, new_sizes)
    else:
        is_per_pixel = any(_is_multiple_of_pixels(len(value), size) for size in new_sizes)
    if is_per_pixel:
        raise _cannot_scale_error(key, "has a value for each pixel")
    if value and (_measure_of(key) or value.startswith(_NPY_MAGIC)):
        raise _cannot_scale_error(key, "may be in pixels, and is stored as bytes")
    return None


def _scale_image(key: str, data: bytes, new_sizes: Mapping[Size, Size]) -> ShrinkResult:
    """Resize a PNG that has one of the old sizes. Return an image of another size as it is."""
    try:
        image = Image.open(io.BytesIO(data), formats=(*pillow_formats.ALL_FORMATS, "JPEG"))
        before = (image.height, image.width)
        if before not in new_sizes:
            if re.search("mask|segment", key.lower()):
                raise _cannot_scale_error(key, "seems to be a mask, of another size than its image")
            return ShrinkResult(data, "kept", before)
        # Pillow keeps 16 bits only of grey, in the modes that start with "I".
        if image.format != "PNG" or (png.is_16_bit(data) and not image.mode.startswith("I")):
            raise _cannot_scale_error(
                key, f"holds another image of that size, as a {image.format} that is not resized"
            )
        height, width = new_sizes[before]
        file = io.BytesIO()
        # Taking the nearest pixel makes no values that the mask did not have.
        image.resize((width, height), Image.Resampling.NEAREST).save(file, "PNG")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise _cannot_scale_error(key, f"holds an image that cannot be read ({error})") from None
    return ShrinkResult(file.getvalue(), RESIZED, before, (height, width))


def _scale_coordinates(
    features: Mapping[str, StoredFeature], resizes: set[_Resize]
) -> dict[Span, bytes]:
    """Return replacements for those features of numbers that are in pixels, or raise."""
    measures = {}
    for key, feature in features.items():
        if any(_is_multiple_of_pixels(len(feature.values), resize.before) for resize in resizes):
            raise _cannot_scale_error(key, "has a value for each pixel")
        if not feature.values:
            continue
        if measure := _measure_of(key, features):
            measures[key] = measure

    # A box's sides are judged together, as one of them may be near 0 in pixels too.
    groups_in_pixels = {
        _group_of(key, measure)
        for key, measure in measures.items()
        if max(features[key].values) > _MAX_FRACTION
    }
    replacements = {}
    for key, measure in measures.items():
        if _group_of(key, measure) in groups_in_pixels:
            feature = features[key]
            replacements[feature.span] = _scale_numbers(key, feature, measure, resizes)
    return replacements


def _measure_of(key: str, all_keys: Container[str] = ()) -> str | None:
    """Return what a key's numbers measure, or None if it does not seem to hold coordinates."""
    prefix = key[:-2]
    ending = key[-2:]
    if ending in _CORNER_MEASURES and all(
        prefix + corner in all_keys for corner in _CORNER_MEASURES
    ):
        return _CORNER_MEASURES[ending]
    words = re.sub(r"[\W_]+", "_", key.lower())
    for measure, pattern in _MEASURE_PATTERNS.items():
        if re.search(pattern, words):
            return measure
    return None


def _group_of(key: str, measure: str) -> str:
    """Return a name that the keys of one set of coordinates share."""
    if measure not in ("x", "y"):
        return key
    parent, _, name = key.rpartition("/")
    if re.search("min|max", name):
        return f"{parent}/ sides"
    return f"{parent}/ others"


def _scale_numbers(key: str, feature: StoredFeature, measure: str, resizes: set[_Resize]) -> bytes:
    """Return a feature of coordinates in pixels, scaled and serialized."""
    if measure == "unknown" or (measure == "both" and len(feature.values) % _VALUES_PER_BOX):
        raise _cannot_scale_error(key, "seems to be in pixels, in a layout that is not known")
    if len(resizes) > 1:
        raise _cannot_scale_error(key, "seems to be in pixels, of one of several images")
    (resize,) = resizes
    largest = max(feature.values)
    if largest > resize.old_extent(measure) * _EDGE_TOLERANCE + 1:
        height, width = resize.before
        raise _cannot_scale_error(key, f"reaches {largest:g} in an image of {width} x {height}")

    values = np.array(feature.values, np.float64)
    scaled = np.where(values == _PADDING, values, values * resize.scale_factor(measure))
    if feature.dtype == "int64":
        return encode_feature([round(value) for value in scaled.tolist()])
    return encode_feature(scaled.astype(np.float32))


def _is_multiple_of_pixels(count: int, size: Size) -> bool:
    height, width = size
    return count > 0 and count % (height * width) == 0


def _cannot_scale_error(key: str, problem: str) -> InputError:
    return InputError(
        f"feature {key!r} {problem}, so it cannot be scaled with the image. Optimize without "
        f"--short-side, or pass --keep-feature {shlex.quote(key)} to copy it as it is."
    )
