import numpy as np
import pytest

from tfbridge.host.built_once import BuiltOnce
from tfbridge.host.shared_log import SharedLog

LARGE = 1 << 30
DTYPES = {"odd": np.uint8, "empty": np.int64, "pairs": np.int64}


def build():
    yield {"odd": np.array([1, 2]), "pairs": np.array([[5, 6]])}
    yield {"pairs": np.array([[7, 8]]), "odd": np.array([3])}


def content(arrays):
    return [(arrays[key].tolist(), arrays[key].dtype, arrays[key].flags.aligned) for key in DTYPES]


EXPECTED = [([1, 2, 3], np.uint8, True), ([], np.int64, True), ([5, 6, 7, 8], np.int64, True)]


@pytest.mark.parametrize("size", [0, LARGE])
def test_chunks_are_joined_by_key(tmp_path, size):
    assert content(BuiltOnce(str(tmp_path), size, DTYPES, build)) == EXPECTED


def test_large_arrays_are_not_built_again(tmp_path):
    first = BuiltOnce(str(tmp_path), LARGE, DTYPES, build)
    second = BuiltOnce(str(tmp_path), LARGE, DTYPES, lambda: pytest.fail("it builds again"))
    assert content(first) == content(second) == EXPECTED


def test_what_a_killed_builder_left_is_not_taken_over(tmp_path):
    unfinished = SharedLog(str(tmp_path))
    unfinished.append(np.array([3, 0, 32]))
    unfinished.append(bytes([1, 2, 3]))
    assert content(BuiltOnce(str(tmp_path), LARGE, DTYPES, build)) == EXPECTED
