"""JPEGs with any sampling factors decode if they are whole, whatever their last pixel is."""

import io
import itertools
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import encoded, image_records, picture, write

from tfbridge import CorruptRecordError, ImageNet, TFRecordShards, decode_image

pytestmark = pytest.mark.filterwarnings("ignore:a JPEG has unusual chroma subsampling")

END = b"\xff\xd9"
LUMA = [f"{h}x{v}" for h, v in itertools.product(range(1, 5), repeat=2) if h * v <= 8]
FACTORS = [*LUMA, "2x2,2x1,1x1", "2x2,1x2,2x1", "1x1,2x2,1x1", "2x1,2x1,2x1", "4x1,2x1,1x1"]
MODES = {
    "baseline": [],
    "progressive": ["-progressive"],
    "restart markers": ["-restart", "1B"],
    "arithmetic": ["-arithmetic"],
}


@pytest.fixture
def cjpeg(jpegtran):
    beside = Path(os.environ.get("TFBRIDGE_JPEGTRAN") or shutil.which("jpegtran"))
    if not (program := beside.with_name("cjpeg")).exists():
        pytest.skip("cjpeg is not installed")

    def encode(image, factors, mode="baseline"):
        command = [program, "-sample", factors, *MODES[mode]]
        done = subprocess.run(command, input=encoded(image, "PPM"), capture_output=True, check=True)
        return done.stdout

    return encode


def with_grey_end():
    pixels = np.array(picture(97, 65))
    pixels[32:, 16:] = 128
    return Image.fromarray(pixels)


def by_pillow(data):
    return np.array(Image.open(io.BytesIO(data)).convert("RGB"))


def rendered(path, data, seed=0, **options):
    recipe = ImageNet(train=True, size=16)
    records = write(path, image_records([data]))
    ((image, _),) = TFRecordShards(records, transform=recipe, seed=seed, **options)
    return image


@pytest.mark.parametrize("factors", FACTORS)
def test_a_grey_last_pixel(cjpeg, factors):
    flat = Image.new("RGB", (40, 24), (128, 128, 128))
    for image, mode in itertools.product([with_grey_end(), flat], MODES):
        expected = by_pillow(whole := cjpeg(image, factors, mode))
        assert expected[-1, -1].tolist() == [128] * 3
        for data in whole, whole + whole, whole[:-2] + b"\xff" + END:
            assert np.array_equal(decode_image(data, like="pillow"), expected)
        assert np.abs(decode_image(whole).astype(int) - expected).mean() < 1.5


@pytest.mark.tensorflow
@pytest.mark.parametrize("factors", FACTORS)
def test_they_are_close_to_tensorflows(cjpeg, factors):
    import tensorflow as tf

    for mode, channels in itertools.product(["baseline", "progressive"], [1, 3]):
        data = cjpeg(with_grey_end(), factors, mode)
        theirs = tf.io.decode_jpeg(data, channels).numpy().astype(int)
        assert np.abs(decode_image(data, channels) - theirs).mean() < 1.5


@pytest.mark.parametrize("factors", ["3x1", "4x2", "2x2,2x1,1x1"])
def test_crops_of_them(tmp_path, cjpeg, factors):
    for mode, seed in itertools.product(["baseline", "restart markers"], range(4)):
        data = cjpeg(with_grey_end(), factors, mode)
        lossless = encoded(Image.fromarray(decode_image(data)), "PNG")
        assert rendered(tmp_path / "a", data, seed).equal(rendered(tmp_path / "b", lossless, seed))


@pytest.mark.parametrize("mode", ["baseline", "progressive", "restart markers"])
@pytest.mark.parametrize("factors", ["3x1", "2x2,2x1,1x1"])
def test_a_cut_is_refused_even_with_an_end_marker(cjpeg, factors, mode):
    # With 17 rows, the last one takes colour from the blocks above it, and is not grey.
    whole = cjpeg(picture(17, 48), factors, mode)
    last_scan = whole.rindex(b"\xff\xda")
    for size in range(whole.index(b"\xff\xda"), len(whole), 3):
        with pytest.raises(CorruptRecordError):
            decode_image(whole[:size])
    for size in range(last_scan + 2, len(whole) - 2):
        try:
            image = decode_image(whole[:size] + END, like="pillow")
        except CorruptRecordError:
            continue
        assert np.array_equal(image, by_pillow(whole)), "only blocks outside the image may be lost"


def test_inks_of_which_only_the_first_is_subsampled():
    whole = encoded(Image.new("CMYK", (40, 24), (127, 127, 127, 0)), subsampling=2)
    with pytest.warns(UserWarning, match="unusual chroma subsampling"):
        assert np.abs(decode_image(whole).astype(int) - by_pillow(whole)).max() <= 1
    with pytest.raises(CorruptRecordError, match="truncated"):
        decode_image(whole[:-8] + END)


def test_stray_bytes_between_scans_and_a_grey_last_pixel():
    whole = encoded(with_grey_end(), progressive=True)
    at = whole.rindex(b"\xff\xda")
    assert np.array_equal(decode_image(whole[:at] + b"junk" + whole[at:]), decode_image(whole))
