"""Decoding images with Pillow, and converting between channel counts as TensorFlow does."""

from __future__ import annotations

import io
from collections.abc import Callable

import numpy as np
from PIL import Image, UnidentifiedImageError

from tfbridge import limits
from tfbridge.arrays import Array, Bytes
from tfbridge.errors import FeatureError
from tfbridge.example.wire import Buffer
from tfbridge.images.codecs.jpeg_header import undecodable_error

FORMATS = "PNG", "GIF", "BMP", "WEBP"
ALL_FORMATS = *FORMATS, "TIFF", "PPM"  # `ImageFolder` takes these too.

_LUMA_BITS = 15
_LUMA_WEIGHTS = np.array([9797, 19234, 3737], np.uint32)  # libpng's, in 32768ths.
_GREY_MODES = "1", "L", "LA"


class _StrictFile(io.BytesIO):
    """An in-memory file that raises when a decoder reads past its end.

    Pillow would pad a short image if any code had set LOAD_TRUNCATED_IMAGES.
    """

    is_decoding = False

    def read(self, size: int | None = -1) -> bytes:
        data = super().read(size)
        if self.is_decoding and size and not data:
            raise OSError("it is truncated")
        return data


def decode(
    data: Buffer,
    formats: tuple[str, ...] = FORMATS,
    convert: Callable[[Image.Image], Bytes] | None = None,
) -> Bytes:
    """Decode the first frame of an image in one of `formats` to [H, W, C].

    `convert` makes the array from Pillow's image. By default, it has the file's channels.
    """
    if convert is None:
        convert = _to_array
    file = _StrictFile(data)
    try:
        with Image.open(file, formats=formats) as image:
            limits.require_pixels(image.height, image.width)
            file.is_decoding = True
            image.load()
            return np.atleast_3d(convert(image))
    except UnidentifiedImageError:
        raise undecodable_error(f"{len(data)} bytes starting {bytes(data[:12])!r}") from None
    except Image.DecompressionBombError as error:
        raise limits.Exceeded(
            f"{error} If the image is sound, raise PIL.Image.MAX_IMAGE_PIXELS, and image_pixels "
            "with tfbridge.set_limits."
        ) from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise undecodable_error(f"a truncated or damaged one ({error})") from None


def as_rgba(image: Image.Image) -> Bytes:
    """Return the colours of `convert("RGB")`, with a fourth channel that means nothing.

    Unlike `convert`, it scales 16 bits to 8.
    """
    if is_16_bit(image):
        return with_channels(np.atleast_3d(_to_array(image)), 4)
    require_8_bit_range(image, "Read it with EncodedImage, and scale it in a transform")
    image.info.pop("transparency", None)  # Converting drops it anyway, at times with a warning.
    return np.array(image.convert("RGB").convert("RGBX"))


def is_16_bit(image: Image.Image) -> bool:
    """Return whether Pillow holds grey samples from 0 to 65535, which `convert` would clip."""
    return image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM"))


def has_wide_samples(image: Image.Image) -> bool:
    """Return whether Pillow holds integers of more than 8 bits, or floats."""
    return image.mode.startswith(("I", "F"))


def require_8_bit_range(image: Image.Image, advice: str) -> None:
    """Raise if `convert` would clip an image's samples to white, or cut them to black."""
    if not has_wide_samples(image):
        return
    samples = np.array(image)
    low = samples.min()
    high = samples.max()
    is_fractions = image.mode == "F" and 0 < high <= 1
    if low < 0 or high > 255 or is_fractions:
        raise FeatureError(
            f"expected an image of 8-bit levels, found {samples.dtype.name} from {low} to {high}. "
            f'{advice}: channels=0, dtype="float32" and like="pillow" keep its values.'
        )


def _to_array(image: Image.Image) -> Bytes:
    """Return an image's 8-bit samples, with the channels and values that TensorFlow gives."""
    if image.mode.startswith("I"):  # 16 bits: TensorFlow keeps the high byte, Pillow would clip.
        return np.array(np.array(image) >> 8, np.uint8)
    if image.mode == "CMYK":
        return np.array(image)
    is_grey = image.mode in _GREY_MODES and image.format != "GIF"
    mode = "L" if is_grey else "RGB"
    if not image.has_transparency_data:
        if image.mode != mode:
            image = image.convert(mode)
        return np.array(image)
    samples = np.array(image.convert(mode + "A"))
    if image.format == "GIF":  # TensorFlow shows a black canvas through transparent pixels.
        return np.where(samples[..., 3:] > 0, samples[..., :3], np.uint8(0))
    return samples


def with_channels(image: Array, channels: int) -> Array:
    """Convert a grey or RGB image, with or without alpha, to `channels` channels.

    0 leaves it as it is. Alpha is dropped without compositing.
    """
    stored_channels = image.shape[2]
    if channels in (0, stored_channels):
        return image
    if stored_channels < 3:
        colour = image[..., :1]
    elif channels == 1:
        colour = _to_luma(image[..., :3])
    else:
        colour = image[..., :3]
    converted = np.empty((*image.shape[:2], channels), image.dtype)
    converted[..., :3] = colour
    if channels == 4:
        has_alpha = stored_channels == 2
        converted[..., 3] = image[..., -1] if has_alpha else np.iinfo(image.dtype).max
    return converted


def _to_luma(rgb: Array) -> Array:
    """Convert [H, W, 3] to [H, W, 1] as libpng does, which rounds only 16-bit samples."""
    rounding = 1 << (_LUMA_BITS - 1) if rgb.itemsize > 1 else 0
    luma: Array = (rgb @ _LUMA_WEIGHTS + rounding) >> _LUMA_BITS
    return luma[..., None]
