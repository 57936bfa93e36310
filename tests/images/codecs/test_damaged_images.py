"""A truncated image is an error that names its record, and never comes out with grey rows."""

import numpy as np
import pytest
from PIL import Image, ImageFile
from support import encoded, image_records, jpeg_kinds, picture, write

from tfbridge import CorruptRecordError, ImageNet, TFRecordShards, decode_image

IMAGE = picture(64, 48)
JPEGS = jpeg_kinds(IMAGE)
KINDS = ["4:2:0", "grey", "progressive", "restart markers", "CMYK", "with a thumbnail"]
END = b"\xff\xd9"


def rendered(path, data, seed=0):
    recipe = ImageNet(train=True, size=16)
    ((image, _),) = TFRecordShards(write(path, image_records([data])), transform=recipe, seed=seed)
    return image


@pytest.mark.parametrize("kind", KINDS)
def test_a_jpeg_cut_at_any_byte(kind):
    for size in range(len(JPEGS[kind])):
        with pytest.raises(CorruptRecordError, match="expected a whole"):
            decode_image(JPEGS[kind][:size])


@pytest.mark.parametrize("kind", ["4:2:0", "grey", "restart markers", "CMYK"])
def test_a_jpeg_that_was_cut_and_given_an_end_marker(tmp_path, kind):
    whole, refusals = JPEGS[kind], 0
    for seed, size in enumerate(
        np.linspace(whole.index(b"\xff\xda"), len(whole) - 9, 40, dtype=int)
    ):
        with pytest.raises(CorruptRecordError):
            decode_image(whole[:size] + END)
        try:  # A crop that ends above the cut is still right.
            image = rendered(tmp_path / "cut", whole[:size] + END, seed)
        except CorruptRecordError:
            refusals += 1
        else:
            assert image.equal(rendered(tmp_path / "whole", whole, seed))
    assert refusals > 20


@pytest.mark.parametrize("format", ["PNG", "GIF", "BMP", "WEBP"])
def test_other_formats_whatever_pillow_was_told(monkeypatch, format):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    whole = encoded(IMAGE, format)
    assert decode_image(whole).shape == (64, 48, 3)
    for size in range(0, len(whole) - 40, 37):
        with pytest.raises(CorruptRecordError):
            decode_image(whole[:size])


@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize("bad", [JPEGS["4:2:0"][:-3], b"", b"path/to/image.jpg"])
def test_the_error_names_the_record(tmp_path, backend, train, bad):
    path = write(tmp_path / "f", image_records([JPEGS["4:2:0"]] * 19 + [bad]))
    dataset = TFRecordShards(path, transform=ImageNet(train=train, size=8), backend=backend)
    with pytest.raises(CorruptRecordError, match=r"/f: record 19 at byte .*'image/encoded'"):
        list(dataset)


def test_an_image_that_really_is_grey_is_accepted(tmp_path):
    for data in jpeg_kinds(Image.new("RGB", (48, 64), (128, 128, 128))).values():
        assert decode_image(data).std(axis=(0, 1)).max() == 0
        assert rendered(tmp_path / "f", data).shape == (3, 16, 16)


def test_a_header_that_claims_a_huge_image():
    size_at = JPEGS["4:2:0"].index(b"\xff\xc0") + 5
    huge = JPEGS["4:2:0"][:size_at] + b"\xff\x00\xff\x00" + JPEGS["4:2:0"][size_at + 4 :]
    with pytest.raises(CorruptRecordError, match="65280 x 65280"):
        decode_image(huge)
