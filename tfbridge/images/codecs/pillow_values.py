"""Decoding an image for `like="pillow"`: to Pillow's values, unscaled, in a dtype that fits."""

from __future__ import annotations

import numpy as np
from PIL import Image

from tfbridge.arrays import Array
from tfbridge.errors import FeatureError
from tfbridge.example.encoded import EncodedImage
from tfbridge.example.wire import Buffer
from tfbridge.images.codecs import jpeg_header, pillow_formats, png
from tfbridge.images.codecs.jpeg import decode_accurately

_MODE_OF_CHANNELS = {1: "L", 3: "RGB", 4: "RGBA"}


def decode(data: Buffer, spec: EncodedImage) -> Array:
    """Decode to a contiguous image [H, W, C] with the spec's channels and dtype."""
    return _cast_exactly(_decode_values(data, spec), spec.dtype)


def decode_stored(data: Buffer) -> Array:
    """Decode to [H, W, C] with the file's own channels and samples, such as a palette's indexes."""
    return _decode_values(data, EncodedImage(0, like="pillow"))


def _decode_values(data: Buffer, spec: EncodedImage) -> Array:
    channels = spec.channels
    if data[:3] == jpeg_header.MAGIC:
        # Our decoder runs even for CMYK, because Pillow fills in what a damaged JPEG lacks.
        jpeg = jpeg_header.read_jpeg(data)
        rgba = decode_accurately(jpeg, None)
        if not jpeg.is_cmyk:
            mode = _MODE_OF_CHANNELS[channels or jpeg.components]
            return np.atleast_3d(np.array(Image.fromarray(rgba[..., :3]).convert(mode)))
    keeps_all_bits = channels == 0 or (channels == 1 and spec.dtype != "uint8")
    if png.is_16_bit(data) and keeps_all_bits:  # Of 16-bit colour, Pillow keeps only the high byte.
        samples = png.decode_uint16(data, 0)
        if channels in (0, samples.shape[2]):
            return samples

    def to_array(image: Image.Image) -> Array:
        if channels == 0 or (keeps_all_bits and pillow_formats.has_wide_samples(image)):
            return np.array(image)
        pillow_formats.require_8_bit_range(image, "Read it as it is stored")
        if channels != 4:
            image.info.pop("transparency", None)  # Converting drops it anyway, with a warning.
        return np.array(image.convert(_MODE_OF_CHANNELS[channels]))

    return pillow_formats.decode(data, (*pillow_formats.ALL_FORMATS, "JPEG"), to_array)


def _cast_exactly(image: Array, dtype: str) -> Array:
    """Return the same values in another dtype, or raise. As a bool, any that is not 0 is true."""
    if image.dtype == bool:
        image = image.view(np.uint8) != 0  # Pillow's true is 255.
    with np.errstate(invalid="ignore", over="ignore"):
        converted = np.ascontiguousarray(image, dtype)
    always_fits = dtype == "bool" or np.can_cast(image.dtype, dtype)
    if not (always_fits or np.array_equal(converted, image, equal_nan=True)):
        raise FeatureError(
            f"expected an image whose values fit {dtype}, found {image.dtype.name} from "
            f'{image.min()} to {image.max()}. Pass dtype="{image.dtype.name}".'
        )
    return converted
