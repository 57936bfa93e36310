"""Writers refuse values that features cannot hold, and records that no one spec could read."""

import warnings

import numpy as np
import pytest
import torch
from support import plain, write

from tfbridge import (
    RawArray,
    RecordWriter,
    ShardedWriter,
    TFRecordShards,
    decode_example,
    encode_example,
    encode_sequence_example,
    read_records,
)


@pytest.fixture(params=["one file", "shards"])
def writer(request, tmp_path):
    path = tmp_path / "f"
    return ShardedWriter(path, num_shards=1) if request.param == "shards" else RecordWriter(path)


def stored(directory):
    return [decode_example(payload) for payload in read_records(directory)]


@pytest.mark.parametrize(
    ("first", "later", "change"),
    [("Ada", float("nan"), "float32, and was bytes"), (1, 2.5, "float32, and was int64")],
)
def test_a_key_that_changes_type_is_refused(writer, tmp_path, first, later, change):
    with writer:
        writer.write({"x": first})
        writer.write({"x": None})
        with pytest.raises(ValueError, match=f"/f: record 2: feature 'x' is {change}"):
            writer.write({"new": 1, "x": later})
        writer.write({"new": "a"})
        writer.write(encode_example({"x": later}))
    assert [list(example) for example in stored(tmp_path)] == [["x"], ["x"], ["new"], ["x"]]


def test_empty_bytes_among_numbers_are_a_null(writer, tmp_path):
    with writer:
        for value in b"", 5, "":
            writer.write({"x": value})
    assert [plain(example["x"]) for example in stored(tmp_path)] == [[b""], [5], [b""]]


@pytest.mark.parametrize(
    ("value", "problem"),
    [
        (1700000050.5, "turn 1700000050.5 into 1700000000.0"),
        (np.array([[0.5, 1700000100.0]]), "turn 1700000100.0 into 1700000128.0"),
        (torch.tensor([2**23 + 0.5], dtype=torch.float64), "turn 8388608.5 into 8388608.0"),
        ([2**24 + 1, 0.5], "turn 16777217.0 into 16777216.0"),
        ([2**60 + 1, 0.5], "no float holds 1152921504606846977"),
        ([0.0] * 99 + [-1e-60], "turn -1e-60 into -0.0"),
        ([np.nan] * 99 + [-16777217.0], "turn -16777217.0"),
        (1e-60, "turn 1e-60 into 0.0"),
        (1e300, "too large for float32"),
    ],
)
def test_a_float_that_float32_would_spoil_is_refused(writer, tmp_path, value, problem):
    with pytest.raises(ValueError, match=f"/f: record 1: .*'x': .*{problem}"), writer:
        writer.write({"x": 0.5})
        writer.write({"x": value})
    assert list(tmp_path.iterdir()) == []
    with pytest.raises(ValueError, match=problem):
        encode_example({"x": value})
    with pytest.raises(ValueError, match=problem):
        encode_sequence_example({}, {"x": [value]})


def test_ordinary_rounding_stays_a_float_list(writer, tmp_path):
    values = [
        0.1,
        1 / 3,
        -122.4194155,
        2**23 - 0.3,
        2.0**40,
        1e-40,
        np.float32(1700000050.5),
        np.inf,
    ]
    with warnings.catch_warnings(), writer:
        warnings.simplefilter("error")
        for value in values:
            writer.write({"x": value})
    assert [example["x"][0] for example in stored(tmp_path)] == list(np.float32(values))


def test_the_advice_keeps_the_values(tmp_path):
    path = write(tmp_path / "f", [{"x": np.float64(1700000050.5).tobytes()}])
    assert plain(TFRecordShards(path, {"x": RawArray((), "float64")})) == [{"x": 1700000050.5}]


@pytest.mark.parametrize("value", [2**63, np.uint64(2**63), np.array([1, 2**64 - 1], np.uint64)])
def test_an_integer_that_does_not_fit_is_refused(tmp_path, value):
    with pytest.raises(ValueError, match=r"feature 'x': .* does not fit in int64"):
        write(tmp_path / "f", [{"x": value}])
