"""Scaling the features that are tied to an image's pixels, such as masks and boxes.

Coordinates are known by their keys. Masks are known by having the image's size.
"""

from __future__ import annotations

import io
import math
import re
import shlex
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from PIL import Image

from tfbridge.errors import InputError
from tfbridge.example.encode import encode_feature
from tfbridge.example.wire import Span
from tfbridge.images.codecs import pillow_formats, png
from tfbridge.images.reencoding.shrinking import RESIZED, Shrunk, Size
from tfbridge.tools.optimize.record_editing import Stored
from tfbridge.tools.specs import PLAIN, Tensor, encoding_of

# What a key's numbers measure, by the last words of the key. The first match counts.
_SHAPE = r"(b?box(es)?|keypoints?|landmarks?|points?)"
_MEASURES = {
    "x": rf"(^|_)(x_?(min|max)s?|(min|max)_?x|{_SHAPE}_(x[012]?|cx|w|width|left|right|center_x))$",
    "y": rf"(^|_)(y_?(min|max)s?|(min|max)_?y|{_SHAPE}_(y[012]?|cy|h|height|top|bottom|center_y))$",
    "both": r"(^|_)b?box(es)?(_(xyxy|yxyx|xywh|coords?))?$",
    "area": r"(^|_)(objects?|b?box(es)?|annotations?)_areas?$",
    "unknown": (
        r"(?<!num_)(?<!num)(keypoints|landmarks|polygons?|segmentations?|masks?|rle"
        r"|(rle|segmentation)_counts|intrinsics?|(^|_)points)$"
    ),
}
_CORNERS = {"x1", "y1", "x2", "y2"}  # Alone, each could be anything.
_LARGEST_FRACTION = 2
_SLACK = 1.1  # Boxes often reach a little past the edge.
_TIFF_MAGICS = b"II*\0", b"MM\0*"


class Resize(NamedTuple):
    """An image's height and width, before and after."""

    before: Size
    after: Size

    def factor(self, measure: str) -> float:
        """Return by how much the numbers that measure this change."""
        down, across = (after / before for after, before in zip(self.after, self.before))
        # The two differ by under a pixel over the whole image, so the order of a box need not be
        # known. The smaller keeps it inside.
        return {"x": across, "y": down, "both": min(down, across), "area": down * across}[measure]


def scale_dependents(
    payload: bytes, features: Mapping[str, Stored], jpegs: Mapping[Span, Shrunk]
) -> tuple[dict[Span, Shrunk], dict[Span, bytes]]:
    """Return a record's resized masks, and its scaled features of numbers, by their spans."""
    resizes = {Resize(j.before, j.after) for j in jpegs.values() if j.before and j.after}
    if not resizes:
        return {}, {}
    numbers = {key: stored for key, stored in features.items() if stored.dtype != "bytes"}
    others = {
        key: stored._replace(values=[span for span in stored.values if tuple(span) not in jpegs])
        for key, stored in features.items()
        if stored.dtype == "bytes"
    }
    images = _other_images(payload, others, resizes)
    masks = {span: image for span, image in images.items() if image.after}
    # Coordinates may as well be those of a larger image that is kept.
    smallest = min(math.prod(resize.before) for resize in resizes)
    for image in images.values():
        if image.before and not image.after and math.prod(image.before) >= smallest:
            resizes.add(Resize(image.before, image.before))
    return masks, _scaled_numbers(numbers, resizes)


def _other_images(
    payload: bytes, features: Mapping[str, Stored], resizes: set[Resize]
) -> dict[Span, Shrunk]:
    """Return the images in these features of bytes, of which the masks are resized."""
    # A mask may be upright where its photograph has an EXIF rotation.
    sizes = {resize.before[::-1]: resize.after[::-1] for resize in resizes}
    sizes.update(resizes)
    images = {}
    for key, stored in features.items():
        for start, end in stored.values:
            if image := _scaled_value(key, payload[start:end], sizes):
                images[start, end] = image
    return images


def _scaled_numbers(features: Mapping[str, Stored], resizes: set[Resize]) -> dict[Span, bytes]:
    """Return new values for those features of numbers that are in pixels, or raise."""
    measures = {}
    for key, stored in features.items():
        if any(_is_per_pixel(len(stored.values), resize.before) for resize in resizes):
            raise _cannot_scale(key, "has a value for each pixel")
        if stored.values and (measure := _measure(key, features)):
            measures[key] = measure
    # A box's sides are judged together, as one of them may be near 0 in pixels too.
    in_pixels = {
        _group(key, measure)
        for key, measure in measures.items()
        if max(features[key].values) > _LARGEST_FRACTION
    }
    changes = {}
    for key, measure in measures.items():
        if _group(key, measure) in in_pixels:
            changes[features[key].span] = _scaled(key, features[key], measure, resizes)
    return changes


def _measure(key: str, others: Mapping[str, Stored] | None = None) -> str | None:
    words = re.sub(r"[\W_]+", "_", key.lower())
    if key[-2:] in _CORNERS and all(key[:-2] + corner in (others or ()) for corner in _CORNERS):
        return key[-2]
    return next((name for name, ending in _MEASURES.items() if re.search(ending, words)), None)


def _group(key: str, measure: str) -> str:
    """Return a name that the keys of one set of coordinates share."""
    if measure not in ("x", "y"):
        return key
    parent, _, name = key.rpartition("/")
    return f"{parent}/ sides" if re.search("min|max", name) else f"{parent}/ others"


def _scaled(key: str, stored: Stored, measure: str, resizes: set[Resize]) -> bytes:
    if measure == "unknown" or (measure == "both" and len(stored.values) % 4):
        raise _cannot_scale(key, "seems to be in pixels, in a layout that is not known")
    if len(resizes) > 1:
        raise _cannot_scale(key, "seems to be in pixels, of one of several images")
    (resize,) = resizes
    height, width = resize.before
    limit = {"x": width, "y": height, "both": max(height, width), "area": height * width}[measure]
    if max(stored.values) > limit * _SLACK + 1:
        raise _cannot_scale(
            key, f"reaches {max(stored.values):g} in an image of {width} x {height}"
        )
    old = np.array(stored.values, np.float64)
    new = np.where(old == -1, old, old * resize.factor(measure))  # -1 marks padding.
    if stored.dtype == "int64":
        return encode_feature([round(value) for value in new.tolist()])
    return encode_feature(new.astype(np.float32))


def _scaled_value(key: str, value: bytes, sizes: Mapping[Size, Size]) -> Shrunk | None:
    encoding = encoding_of(value)
    if isinstance(encoding, Tensor):
        is_tied = not sizes.keys().isdisjoint(zip(encoding.shape, encoding.shape[1:]))
    elif encoding != PLAIN or value.startswith(_TIFF_MAGICS):
        return _scaled_image(key, value, sizes)
    else:
        is_tied = any(_is_per_pixel(len(value), size) for size in sizes)
    if is_tied:
        raise _cannot_scale(key, "has a value for each pixel")
    if value and (_measure(key) or value.startswith(b"\x93NUMPY")):
        raise _cannot_scale(key, "may be in pixels, and is stored as bytes")
    return None


def _scaled_image(key: str, data: bytes, sizes: Mapping[Size, Size]) -> Shrunk:
    """Return a PNG of the old size resized with the nearest pixels, which makes no new values."""
    try:
        image = Image.open(io.BytesIO(data), formats=(*pillow_formats.ALL_FORMATS, "JPEG"))
        before = image.height, image.width
        if before not in sizes:
            if re.search("mask|segment", key.lower()):
                raise _cannot_scale(key, "seems to be a mask, of another size than its image")
            return Shrunk(data, "kept", before)
        if image.format != "PNG" or (png.is_deep(data) and image.mode[0] != "I"):
            raise _cannot_scale(
                key, f"holds another image of that size, as a {image.format} that is not resized"
            )
        smaller = image.resize(sizes[before][::-1], Image.Resampling.NEAREST)
        smaller.save(file := io.BytesIO(), "PNG")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise _cannot_scale(key, f"holds an image that cannot be read ({error})") from None
    return Shrunk(file.getvalue(), RESIZED, before, sizes[before])


def _is_per_pixel(count: int, size: Size) -> bool:
    return count > 0 and count % (size[0] * size[1]) == 0


def _cannot_scale(key: str, problem: str) -> InputError:
    return InputError(
        f"feature {key!r} {problem}, so it cannot be scaled with the image. Optimize without "
        f"--short-side, or pass --keep-feature {shlex.quote(key)} to copy it as it is."
    )
