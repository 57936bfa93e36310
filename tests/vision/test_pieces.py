"""A piece that is cut from a JPEG has the pixels of the whole image, or there is no piece."""

import itertools

import numpy as np
import pytest
import simplejpeg
from PIL import Image, ImageFile
from support import encoded, image_records, picture, write

from tfbridge import CorruptRecordError, ImageNet, TFRecordShards, decode_image
from tfbridge.backends.selection import load_pixels
from tfbridge.vision import rendering
from tfbridge.vision.jpeg import decode_piece

SCRATCH = np.empty(1 << 22, np.uint8).data
UNITS = {"4:4:4": (8, 8), "4:2:2": (8, 16), "4:2:0": (16, 16), "grey": (8, 8)}


def noise(height, width, seed=0):
    """Each pixel's colour differs from its neighbours', which shows any missing margin."""
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), "u1"))


def jpeg(image, sampling, **options):
    if sampling == "grey":
        return encoded(image.convert("L"), **{"quality": 95, **options})
    return encoded(image, **{"subsampling": sampling, "quality": 95, **options})


def piece_of(backend, data, area):
    """Its top, its left and its pixels, or None."""
    cutter, buffer = load_pixels(backend).cutter, np.frombuffer(bytearray(b"." + data), "u1")
    layouts = cutter.read_layouts(buffer, np.array([[1, len(buffer)]]), 1 << 20)
    area = np.minimum([area], np.tile(layouts[0, :2], 2) - [1, 1, 0, 0])
    guarded, pieces = np.full(len(buffer) + 64, 7, "u1"), np.zeros((1, 6), np.int64)
    cutter.cut_pieces(buffer, layouts, area, guarded[: len(buffer)], pieces)
    assert guarded[0] == 7 and (guarded[len(buffer) :] == 7).all()
    start, end, top, left, height, width = pieces[0].tolist()
    pixels = decode_piece(guarded.data[start:end], height, width, SCRATCH) if end else None
    return None if pixels is None else (top, left, pixels)


def check(backend, data, areas):
    """Returns the mean share of the image that was decoded."""
    whole, shares = decode_image(data, 4), []
    for y0, x0, y1, x1 in areas:
        top, left, pixels = piece_of(backend, data, (y0, x0, y1, x1))
        assert top <= y0 and left <= x0
        own = pixels[y0 - top : y1 - top, x0 - left : x1 - left]
        assert np.array_equal(own, whole[y0:y1, x0:x1]), (y0, x0, y1, x1)
        shares.append(pixels.size / whole.size)
    return np.mean(shares)


def areas_in(height, width):
    """Of every alignment, and in each corner."""
    rng = np.random.default_rng(height * width)
    for y, x in zip(rng.integers(0, height, 120), rng.integers(0, width, 120)):
        yield y, x, min(y + rng.integers(1, 34), height), min(x + rng.integers(1, 34), width)
    for y, x in itertools.product((0, height - 1), (0, width - 2, width - 1)):
        yield y, x, y + 1, x + 1
    yield 0, 0, height, width


@pytest.mark.parametrize("backend", ["python", "numba"])
@pytest.mark.parametrize("sampling", UNITS)
@pytest.mark.parametrize("width", [177, 179, 180, 185, 192])
def test_restart_markers_spare_decoding_the_rest(backend, sampling, width):
    per_row = -(-width // UNITS[sampling][1])
    for interval in {1, 2, per_row, 2 * per_row} - ({2} if per_row % 2 else set()):
        data = jpeg(noise(149, width), sampling, restart_marker_blocks=interval)
        assert check(backend, data, areas_in(149, width)) < (0.1 if interval < 3 else 0.3)


@pytest.mark.parametrize("sampling", [*UNITS, "440", "411"])
@pytest.mark.parametrize("width", [177, 179, 180, 185, 192])
def test_skimming_spares_it_without_markers(sampling, width):
    image = noise(149, width)
    if sampling in UNITS:  # Fitted tables lack codes that the first block of a row then needs.
        files = [jpeg(image, sampling, optimize=fitted) for fitted in (False, True)]
    else:
        files = [simplejpeg.encode_jpeg(np.array(image), 95, colorsubsampling=sampling)]
    for data in files:
        assert check("numba", data, areas_in(149, width)) < 0.1
        assert check("python", data, areas_in(149, width)) > 0.4


@pytest.mark.parametrize("quality", [1, 30, 100])
@pytest.mark.parametrize("fitted", [False, True])
def test_skimming_the_rarest_codes(monkeypatch, quality, fitted):
    """Black beside white has the widest DCs, and a lone high frequency the longest runs of 0."""
    monkeypatch.setattr(ImageFile, "MAXBLOCK", 1 << 22)  # Fitting needs the whole file at once.
    rng, waves = np.random.default_rng(0), np.cos((2 * np.arange(8) + 1) * 7 * np.pi / 16)
    blocks = [np.zeros((8, 8)), np.full((8, 8), 255), 128 + 127 * np.outer(waves, waves)]
    blocks += [rng.integers(0, 2, (8, 8)) * 255 for _ in range(3)]
    grey = np.block([[blocks[n] for n in row] for row in rng.integers(0, 6, (50, 50))])
    image = Image.fromarray(np.dstack([grey, grey.T, 255 - grey]).astype("u1"))
    data = jpeg(image, "4:4:4", quality=quality, optimize=fitted)
    assert check("numba", data, areas_in(400, 400)) < 0.05


def test_real_photographs(shared_data):
    for path in sorted((shared_data / "imagenet" / "images").iterdir()):
        height, width, _ = decode_image(data := path.read_bytes()).shape
        if height * width <= 1 << 20:
            check("numba", data, [(height // 3, width // 3, height, width * 2 // 3)])


@pytest.mark.parametrize("backend", ["python", "numba"])
def test_markers_that_are_lost_misnumbered_or_form_no_grid_give_no_piece(backend):
    data, area = jpeg(noise(64, 64), "4:4:4", restart_marker_blocks=2), (40, 40, 50, 50)
    assert piece_of(backend, data, area)
    first, last = data.index(b"\xff\xd0"), data.rindex(b"\xff\xd0")
    for damaged in (
        data.replace(b"\xff\xd1", b"", 1),
        data.replace(b"\xff\xd1", b"\xff\xd2", 1),
        data[:first] + data[last:],  # Whole cycles of the numbers are lost.
        data[:last] + data[first:],
        data[:-2],
        jpeg(noise(64, 64), "4:4:4", restart_marker_blocks=3),
    ):
        assert piece_of(backend, damaged, area) is None


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("interval", [0, 2])
def test_a_changed_byte_never_gives_other_pixels_than_the_whole_image(interval):
    data = jpeg(noise(64, 96), "4:2:0", quality=100, optimize=True, restart_marker_blocks=interval)
    rng, compared = np.random.default_rng(0), 0
    for position in [*range(500), *range(500), *rng.integers(500, len(data), 500)]:
        changed = data[:position] + bytes([rng.integers(256)]) + data[position + 1 :]
        piece = piece_of("numba", changed, (33, 49, 47, 63))
        try:
            whole = decode_image(changed, 4)
        except (CorruptRecordError, UserWarning):  # The latter is for pixels that are not exact.
            continue
        if piece is not None and whole.shape == (64, 96, 4):
            top, left, pixels = piece
            own = pixels[33 - top : 47 - top, 49 - left : 63 - left]
            assert np.array_equal(own, whole[33:47, 49:63]), position
            compared += 1
    assert compared > 200


@pytest.mark.parametrize("backend", ["python", "numba"])
@pytest.mark.parametrize("train", [False, True])
def test_the_recipe_decodes_pieces_and_no_output_changes(tmp_path, monkeypatch, backend, train):
    images = [
        jpeg(picture(*size), sampling, restart_marker_blocks=interval)
        for size in ((250, 384), (384, 250))
        for sampling in UNITS
        for interval in (0, 2)
    ]
    path, sizes = write(tmp_path / "f", image_records(images * 4)), []

    def load(decode):
        monkeypatch.setattr(rendering, "decode_piece", decode)
        recipe = ImageNet(train=train, size=56)
        return next(iter(TFRecordShards(path, transform=recipe, batch_size=64, backend=backend)))[0]

    def noted(*arguments):
        sizes.append((pixels := decode_piece(*arguments)).size // 4)
        return pixels

    assert load(noted).equal(load(lambda *_: None))
    assert len(sizes) == 64 and np.mean(sizes) < (0.68 if backend == "numba" else 0.8) * 250 * 384
