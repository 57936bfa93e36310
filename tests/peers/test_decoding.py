"""`decode_image` against live TensorFlow."""

from itertools import product

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from support import encoded, jpeg_kinds, picture

from tfbridge import decode_image

IMAGE = picture(45, 61)
WITH_ALPHA = Image.merge("RGBA", [*IMAGE.split(), picture(45, 61, 1).convert("L")])
JPEGS = jpeg_kinds(IMAGE)
PNGS = {
    **{mode: encoded(IMAGE.convert(mode), "PNG") for mode in ("RGB", "L", "P", "1")},
    "RGBA": encoded(WITH_ALPHA, "PNG"),
    "LA": encoded(WITH_ALPHA.convert("LA"), "PNG"),
    "transparent palette": encoded(IMAGE.quantize(8), "PNG", transparency=3),
    "16-bit grey": encoded(Image.fromarray(np.array(IMAGE.convert("L"), "u2") * 251), "PNG"),
    "16-bit colour": tf.io.encode_png(np.array(IMAGE, "u2") * 251).numpy(),
}
FRAMES = [IMAGE.quantize(16), picture(45, 61, 2).quantize(16)]
OTHERS = {
    "BMP": encoded(IMAGE, "BMP"),
    "GIF": encoded(IMAGE, "GIF"),
    "grey GIF": encoded(IMAGE.convert("L"), "GIF"),
    "transparent GIF": encoded(FRAMES[0], "GIF", transparency=3),
    "animated GIF": encoded(FRAMES[0], "GIF", save_all=True, append_images=FRAMES[1:]),
    "WebP": encoded(IMAGE, "WEBP"),
    "lossless WebP": encoded(IMAGE, "WEBP", lossless=True),
}


def assert_like_tensorflow(data, channels):
    expected = tf.io.decode_image(data, channels, expand_animations=False).numpy()
    np.testing.assert_array_equal(decode_image(data, channels), expected, strict=True)


@pytest.mark.parametrize("kind", JPEGS)
def test_jpeg(kind):
    for channels in (0, 3) if "CMYK" in kind or kind == "YCCK" else (0, 1, 3):
        assert_like_tensorflow(JPEGS[kind], channels)


@pytest.mark.parametrize(
    ("kind", "channels"),
    [case for case in product(PNGS, [0, 1, 3, 4]) if case not in [("1", 4), ("16-bit colour", 1)]],
)
def test_png(kind, channels):
    assert_like_tensorflow(PNGS[kind], channels)


def test_a_one_bit_png_is_opaque_where_tensorflow_gives_an_alpha_of_one():
    ours, theirs = decode_image(PNGS["1"], 4), tf.io.decode_image(PNGS["1"], 4).numpy()
    np.testing.assert_array_equal(ours[..., :3], theirs[..., :3])
    assert (ours[..., 3] == 255).all()
    assert (theirs[..., 3] == 1).all()


def test_a_sixteen_bit_colour_png_turns_grey_within_one_level():
    data = PNGS["16-bit colour"]
    assert (
        np.abs(decode_image(data, 1).astype(int) - tf.io.decode_image(data, 1).numpy()).max() <= 1
    )


@pytest.mark.parametrize("kind", OTHERS)
def test_other_formats(kind):
    assert_like_tensorflow(OTHERS[kind], 3)


@pytest.mark.parametrize("size", [(1, 1), (2, 3), (17, 1), (16, 16)])
def test_tiny_jpegs(size):
    assert_like_tensorflow(encoded(picture(*size)), 3)


def test_real_images(shared_data):
    paths = sorted((shared_data / "imagenet" / "images").iterdir())
    assert len(paths) == 200
    for path in paths:
        assert_like_tensorflow(path.read_bytes(), 3)


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
@pytest.mark.parametrize(("stored", "wanted"), [(1, 0), (2, 0), (3, 3), (4, 4), (1, 3), (4, 3)])
def test_png_as_16_bits(dtype, stored, wanted):
    samples = np.random.default_rng(0).integers(0, np.iinfo(dtype).max, (9, 7, stored), dtype)
    data = tf.io.encode_png(samples).numpy()
    expected = tf.io.decode_image(data, wanted, tf.uint16).numpy()
    np.testing.assert_array_equal(decode_image(data, wanted, dtype="uint16"), expected, strict=True)
