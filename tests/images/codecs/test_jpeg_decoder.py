"""Our JPEG decoder gives libjpeg-turbo's pixels for any area, or declines."""

import io
import itertools

import numpy as np
import pytest
import simplejpeg
from PIL import Image, ImageFile
from support import encoded, image_records, picture, write
from torchvision import transforms

from tfbridge import CorruptRecordError, ImageNet, Images, TFRecordShards, decode_image
from tfbridge.images.codecs.decode import as_rgba
from tfbridge.images.codecs.jpeg_kernels import decoder

SAMPLINGS = "4:4:4", "4:2:2", "4:2:0", "4:4:0", "grey"


@pytest.fixture(autouse=True)
def room_for_fitting(monkeypatch):
    monkeypatch.setattr(ImageFile, "MAXBLOCK", 1 << 22)  # Fitting needs the whole file at once.


def noise(height, width, seed=0):
    """Each pixel's colour differs from its neighbours', which shows any missing margin."""
    return Image.fromarray(np.random.default_rng(seed).integers(64, 192, (height, width, 3), "u1"))


def jpeg(image, sampling, quality=95, **options):
    if sampling == "grey":
        return encoded(image.convert("L"), quality=quality, **options)
    if sampling != "4:4:0":
        return encoded(image, subsampling=sampling, quality=quality, **options)
    # Pillow cannot write it. Its units have the blocks of 4:2:2, so a new header makes it one.
    data = bytearray(jpeg(image.transpose(Image.Transpose.TRANSPOSE), "4:2:2", quality, **options))
    at = data.index(b"\xff\xc0") + 5
    data[at : at + 4], data[at + 6] = data[at + 2 : at + 4] + data[at : at + 2], 0x12
    return bytes(data)


def overflowing():
    """Its coefficients are far too large for their quantisers."""
    data = bytearray(jpeg(noise(16, 16), "grey", 100))
    at = data.index(b"\xff\xdb") + 5
    data[at : at + 64] = [255] * 64
    return bytes(data)


def size_of(data, max_pixels=1 << 30):
    spans = np.array([[0, len(data)]])
    return tuple(decoder.read_sizes(np.frombuffer(data, "u1"), spans, max_pixels)[0].tolist())


def ours(data, area=None, is_fast=True, memory=None):
    top, left, bottom, right = area = np.array((0, 0, *size_of(data)) if area is None else area)
    words = decoder.decode_area(
        np.frombuffer(data, "u1"), area, is_fast, memory or decoder.memory()
    )
    return as_rgba(words, bottom - top, right - left) if len(words) else None


def areas_in(height, width, count):
    """The whole, each corner, and random ones of every alignment."""
    yield 0, 0, height, width
    for y, x in itertools.product((0, height - 1), (0, width - 1)):
        yield y, x, y + 1, x + 1
    rng = np.random.default_rng(height * width)
    for y, x in zip(rng.integers(0, height, count), rng.integers(0, width, count)):
        yield y, x, rng.integers(y, height) + 1, rng.integers(x, width) + 1


def check(data, count=20, dcts=(True, False)):
    for is_fast in dcts:
        whole = simplejpeg.decode_jpeg(data, "RGBA", fastdct=is_fast, strict=True)
        for y0, x0, y1, x1 in areas_in(*whole.shape[:2], count):
            crop = ours(data, (y0, x0, y1, x1), is_fast)
            assert np.array_equal(crop, whole[y0:y1, x0:x1]), (is_fast, y0, x0, y1, x1)


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_every_size(sampling):
    for height, width in itertools.product(
        [*range(1, 19), 31, 32, 33], [*range(5, 35), 63, 64, 65]
    ):
        check(jpeg(noise(height, width), sampling), 2)


@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize("fitted", [False, True])
def test_every_quality(sampling, fitted):
    for quality in range(1, 101):
        image = Image.blend(noise(43, 59, quality), picture(43, 59, quality), 0.4)
        check(jpeg(image, sampling, quality, optimize=fitted), 3)


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_every_restart_interval(sampling):
    for interval in [*range(1, 50), 436, 437, 438, 65535]:
        check(jpeg(noise(149, 179), sampling, restart_marker_blocks=interval))


@pytest.mark.parametrize("quality", [1, 30, 100])
@pytest.mark.parametrize("fitted", [False, True])
def test_the_rarest_codes(quality, fitted):
    """Black beside white has the widest DCs, and a lone high frequency the longest runs of 0."""
    rng, waves = np.random.default_rng(0), np.cos((2 * np.arange(8) + 1) * 7 * np.pi / 16)
    blocks = [np.zeros((8, 8)), np.full((8, 8), 255), 128 + 127 * np.outer(waves, waves)]
    blocks += [rng.integers(0, 2, (8, 8)) * 255 for _ in range(3)]
    grey = np.block([[blocks[n] for n in row] for row in rng.integers(0, 6, (50, 50))])
    image = Image.fromarray(np.dstack([grey, grey.T, 255 - grey]).astype("u1"))
    check(jpeg(image, "4:4:4", quality, optimize=fitted), dcts=[False])


def test_every_pair_of_chroma_levels():
    blue, red = np.indices((256, 256)).repeat(8, 1).repeat(8, 2).astype("u1")
    luma = np.random.default_rng(0).integers(96, 160, blue.shape, "u1")
    planes = [Image.fromarray(plane) for plane in (luma, blue, red)]
    check(jpeg(Image.merge("YCbCr", planes), "4:4:4", 100), 0, [False])


def test_real_photographs(shared_data):
    for path in sorted((shared_data / "imagenet" / "images").iterdir()):
        check(path.read_bytes(), 3)


def test_the_accurate_dct_is_pillows():
    for data in (jpeg(noise(50, 70), sampling) for sampling in SAMPLINGS):
        assert np.array_equal(
            ours(data, is_fast=False), Image.open(io.BytesIO(data)).convert("RGBA")
        )


def test_memory_that_is_too_small_or_full_of_rubbish():
    data, rng = jpeg(noise(70, 90), "4:2:0"), np.random.default_rng(0)
    for size in 0, 1000, 1 << 16:
        rubbish = (np.frombuffer(rng.bytes(size), dtype).copy() for dtype in ("u1", "i2", "i4"))
        memory = np.zeros_like(decoder.memory()[0]), *rubbish
        assert np.array_equal(ours(data, memory=memory), decode_image(data, 4))


@pytest.mark.parametrize("area", [(-1, 0, 4, 4), (0, 0, 17, 4), (0, 4, 4, 4), (0, 0, 4, 25)])
def test_an_area_outside_the_image_is_refused(area):
    with pytest.raises(IndexError):
        ours(jpeg(noise(16, 24), "4:2:0"), area)


def test_other_kinds_of_jpeg_are_declined():
    image = noise(40, 40)
    ordinary = jpeg(image, "4:4:4")
    assert size_of(ordinary) == (40, 40) and size_of(ordinary, 1599) == (0, 0)
    adobe = b"\xff\xee\0\x0eAdobe\0\x64\0\0\0\0"
    assert size_of(ordinary[:2] + adobe + b"\1" + ordinary[2:]) == (40, 40)
    for data in (
        encoded(image, progressive=True),
        encoded(image.convert("CMYK")),
        encoded(image, keep_rgb=True),
        encoded(image, "PNG"),
        ordinary[:2] + adobe + b"\0" + ordinary[2:],
        simplejpeg.encode_jpeg(np.array(image), colorsubsampling="411"),
        jpeg(noise(40, 4), "4:2:0"),
        *(ordinary[:size] for size in range(ordinary.index(b"\xff\xda") + 14)),
    ):
        assert size_of(data) == (0, 0)


@pytest.mark.parametrize("is_fast", [False, True])
def test_values_that_overflow_16_bits_are_declined(is_fast):
    assert size_of(overflowing()) == (16, 16) and ours(overflowing(), is_fast=is_fast) is None


def test_markers_that_are_lost_or_misnumbered_are_declined_for_any_area():
    data, area = jpeg(noise(64, 64), "4:4:4", restart_marker_blocks=2), (0, 0, 1, 1)
    assert ours(data, area) is not None
    first, last = data.index(b"\xff\xd0"), data.rindex(b"\xff\xd0")
    for damaged in (
        data.replace(b"\xff\xd1", b"", 1),
        data.replace(b"\xff\xd1", b"\xff\xd2", 1),
        data[:first] + data[last:],  # Whole cycles of the numbers are lost.
        data[:last] + data[first:],
        data[:-2],
    ):
        assert ours(damaged, area) is None


def test_a_scan_that_ends_early_is_declined():
    data = jpeg(noise(24, 24), "4:2:0")
    for size in range(data.index(b"\xff\xda") + 14, len(data) - 2):
        assert ours(data[:size] + b"\xff\xd9") is None


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("interval", [0, 2])
def test_a_changed_byte_never_gives_other_pixels_than_the_whole_image(interval):
    data = jpeg(noise(64, 96), "4:2:0", 100, optimize=True, restart_marker_blocks=interval)
    rng, compared = np.random.default_rng(0), 0
    for position in [*range(500), *range(500), *rng.integers(500, len(data), 500)]:
        changed = data[:position] + bytes([rng.integers(256)]) + data[position + 1 :]
        crop = ours(changed, (33, 49, 47, 63)) if size_of(changed) == (64, 96) else None
        try:
            whole = decode_image(changed, 4)
        except (CorruptRecordError, UserWarning):  # The latter is for pixels that are not exact.
            continue
        if crop is not None:
            assert np.array_equal(crop, whole[33:47, 49:63]), position
            compared += 1
    assert compared > 200


CROP = transforms.Compose([transforms.RandomResizedCrop(56), transforms.PILToTensor()])


@pytest.mark.parametrize(
    "recipe",
    [ImageNet(size=56), ImageNet(train=True, size=56), Images(CROP), Images([CROP, CROP])],
)
def test_recipes_use_it_and_no_output_changes(tmp_path, monkeypatch, recipe):
    images = [
        jpeg(picture(*size), sampling, restart_marker_blocks=interval)
        for size in ((250, 384), (384, 250))
        for sampling in SAMPLINGS
        for interval in (0, 2)
    ]
    images += [overflowing(), encoded(picture(70, 90), progressive=True)]
    path = write(tmp_path / "f", image_records(images * 3))

    def load():
        images = next(iter(TFRecordShards(path, transform=recipe, batch_size=66, backend="numba")))[
            0
        ]
        return images[1] if isinstance(images, list) else images

    with monkeypatch.context() as patch:
        patch.setattr(decoder, "read_sizes", lambda _, spans, __: np.zeros_like(spans))
        expected = load()
    decoded, real = [], simplejpeg.decode_jpeg
    monkeypatch.setattr(
        simplejpeg, "decode_jpeg", lambda *a, **k: decoded.append(1) or real(*a, **k)
    )
    assert load().equal(expected) and len(decoded) == 2 * 3
