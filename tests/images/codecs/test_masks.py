"""The quick decoder of masks agrees with Pillow, also on damaged files."""

import numpy as np
import pytest
from scenes import mask_file

from tfbridge import TFBridgeError
from tfbridge.backends.selection import Backend
from tfbridge.images.codecs.masks import load_mask_decoder


def outcome(decode, data):
    try:
        return decode(data).tolist()
    except TFBridgeError as error:
        return type(error)


@pytest.mark.parametrize(("kind", "num_classes"), [("palette", 3), ("grey", 200), ("deep", 9999)])
def test_a_changed_byte_gives_the_right_mask_or_an_error(kind, num_classes):
    rng = np.random.default_rng(0)
    values = rng.integers(0, num_classes, (9, 13))
    file = mask_file(values, kind)
    quick, with_pillow = (load_mask_decoder(Backend(name)) for name in ("numba", "python"))
    assert outcome(quick, file) == outcome(with_pillow, file) == values.tolist()
    for position in range(len(file)):
        damaged = bytearray(file)
        damaged[position] ^= 1 << position % 8
        for decode in quick, with_pillow:
            found = outcome(decode, bytes(damaged))
            assert found == values.tolist() or isinstance(found, type), position
