"""An image's values as Pillow gives them, unscaled, in a dtype that holds them."""

from __future__ import annotations

import numpy as np
from PIL import Image

from tfbridge.arrays import Array
from tfbridge.errors import FeatureError
from tfbridge.example.encoded import EncodedImage
from tfbridge.example.wire import Buffer
from tfbridge.images.codecs import jpeg_header, pillow_formats, png
from tfbridge.images.codecs.jpeg import decode_accurately

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


def decode(data: Buffer, spec: EncodedImage) -> Array:
    """A contiguous image [H, W, C] with the spec's channels and dtype."""
    return _holding(_values(data, spec), spec.dtype)


def _values(data: Buffer, spec: EncodedImage) -> Array:
    channels = spec.channels
    if data[:3] == jpeg_header.MAGIC:
        # Ours runs in any case, because Pillow fills in what a damaged JPEG lacks.
        colours = decode_accurately(jpeg := jpeg_header.read_jpeg(data), None)
        if jpeg.components != 4:
            image = Image.fromarray(colours[..., :3])
            return np.atleast_3d(np.array(image.convert(_MODES[channels or jpeg.components])))
    is_whole = not channels or (channels == 1 and spec.dtype != "uint8")
    if png.is_deep(data) and is_whole:  # Of colour, Pillow keeps only the high byte.
        deep = png.decode_deep(data, 0)
        if channels in (0, deep.shape[2]):
            return deep

    def samples(image: Image.Image) -> Array:
        if is_whole and (not channels or image.mode[0] in "IF"):
            return np.array(image)
        pillow_formats.require_8_bit_range(image, "Read it as it is stored")
        if channels != 4:
            image.info.pop("transparency", None)  # It is dropped in any case, with a warning.
        return np.array(image.convert(_MODES[channels]))

    return pillow_formats.decode(data, (*pillow_formats.ALL_FORMATS, "JPEG"), samples)


def _holding(image: Array, dtype: str) -> Array:
    """The same values in another dtype. As a bool, any that is not 0 is true."""
    image = image.view(np.uint8) != 0 if image.dtype == bool else image  # Pillow's true is 255.
    with np.errstate(invalid="ignore", over="ignore"):
        cast = np.ascontiguousarray(image, dtype)
    is_sure = dtype == "bool" or np.can_cast(image.dtype, dtype)
    if not (is_sure or np.array_equal(cast, image, equal_nan=True)):
        raise FeatureError(
            f"expected an image whose values fit {dtype}, found {image.dtype.name} from "
            f'{image.min()} to {image.max()}. Pass dtype="{image.dtype.name}".'
        )
    return cast
