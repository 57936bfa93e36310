"""The short routes for PNG give Pillow's pixels, or decline."""

import io
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import encoded, picture

from tfbridge import CorruptRecordError, decode_image
from tfbridge.images.codecs import png
from tfbridge.images.codecs.png_kernel import decode_batch


def chunk(kind, content):
    return (
        struct.pack(">I", len(content))
        + kind
        + content
        + struct.pack(">I", zlib.crc32(kind + content))
    )


def by_kernel(files, shape):
    ends = np.cumsum([0, *map(len, files)])
    out = np.empty((len(files), *shape), np.uint8)
    done = decode_batch(bytearray(b"".join(files)), np.stack([ends[:-1], ends[1:]], 1), out)
    return [image if is_done else None for image, is_done in zip(out, done)]


@given(st.lists(st.integers(0, 4), min_size=1, max_size=6), st.integers(1, 9), st.integers(0, 99))
@pytest.mark.parametrize(("channels", "colour_type"), [(1, 0), (3, 2), (4, 6)])
def test_every_filter(channels, colour_type, filters, width, seed):
    rng = np.random.default_rng(seed)
    stream = zlib.compress(b"".join(bytes([f]) + rng.bytes(width * channels) for f in filters))
    header = struct.pack(">IIBBBBB", width, len(filters), 8, colour_type, 0, 0, 0)
    chunks = (b"IHDR", header), (b"IDAT", stream[:5]), (b"IDAT", stream[5:]), (b"IEND", b"")
    data = png.MAGIC + b"".join(chunk(*parts) for parts in chunks)
    expected = np.atleast_3d(np.array(Image.open(io.BytesIO(data))))
    for found in png.decode_plain(data), *by_kernel([data, data], expected.shape):
        np.testing.assert_array_equal(found, expected)


def test_the_kernel_declines_anything_else():
    image = picture(6, 8)
    others = [
        encoded(image),
        encoded(picture(8, 6), "PNG"),
        encoded(image.convert("P"), "PNG"),
        encoded(image, "PNG", transparency=(1, 2, 3)),
        b"",
    ]
    *declined, last = by_kernel([*others, encoded(image, "PNG")], (6, 8, 3))
    assert declined == [None] * 5 and last.tobytes() == image.tobytes()


def test_damage_never_makes_the_routes_differ():
    whole = encoded(picture(4, 4), "PNG")
    cut = [whole[:size] for size in range(len(whole))]
    flipped = [whole[:at] + bytes([whole[at] ^ 0x81]) + whole[at + 1 :] for at in range(len(whole))]
    taken = 0
    for data, found in zip(cut + flipped, by_kernel(cut + flipped, (4, 4, 3))):
        if found is not None:
            taken += 1
            np.testing.assert_array_equal(found, decode_image(data))
    assert 0 < taken < 30
    with pytest.raises(CorruptRecordError):
        decode_image(whole[:-30])
