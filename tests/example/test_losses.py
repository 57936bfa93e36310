"""What writers say of values that features cannot hold."""

import warnings

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import plain, write

from tfbridge import (
    RawArray,
    RecordWriter,
    ShardedWriter,
    TFRecordShards,
    encode_example,
    encode_sequence_example,
    read_records,
)


@pytest.fixture(params=["one file", "shards"])
def warnings_of(request, tmp_path):
    def run(records):
        path = tmp_path / "f"
        writer = (
            ShardedWriter(path, num_shards=2) if request.param == "shards" else RecordWriter(path)
        )
        with warnings.catch_warnings(record=True) as caught, writer:
            warnings.simplefilter("always")
            for record in records:
                writer.write(record)
        assert len(list(read_records(tmp_path))) == len(records)
        return [str(own.message).partition("/f: ")[2] for own in caught]

    return run


def test_a_key_that_changes_type_is_reported_once(warnings_of):
    rows = [("Ada", 1), (None, []), (float("nan"), 2), (float("nan"), 2.5), (3, 3.5)]
    name, size = warnings_of([{"name": name, "size": size} for name, size in rows])
    assert name.startswith("record 2: feature 'name' is float32, and was bytes") and "NaN" in name
    assert size.startswith("record 3: feature 'size' is float32, and was int64")


@pytest.mark.parametrize(
    ("value", "change"),
    [
        (1700000050.5, "1700000050.5 became 1700000000.0"),
        (np.array([[0.5, 1700000100.0]]), "1700000100.0 became 1700000128.0"),
        (torch.tensor([-122.4194155], dtype=torch.float64), "-122.4194155 became -122.41942"),
        ([2**24 + 1, 0.5], "16777217.0 became 16777216.0"),
        ([np.uint64(2**63 + 2048), 0.5], "9.223372036854778e+18 became 9.223372036854776e+18"),
        (1e-60, "1e-60 became 0.0"),
    ],
)
def test_a_float_that_does_not_survive_is_reported_once(warnings_of, value, change):
    (message,) = warnings_of([{"x": 0.5}, {"x": value}, {"x": value}])
    assert message.startswith(f"record 1: feature 'x' is stored as float32, so {change}.")
    for encode in (
        lambda: encode_example({"x": value}),
        lambda: encode_sequence_example({}, {"x": [value]}),
    ):
        with pytest.warns(UserWarning, match="'x' has float64 values that do not survive"):
            encode()


def test_ordinary_floats_are_not_reported(warnings_of):
    prices, noise = np.arange(1, 9999999, 997) / 100, np.random.default_rng(0).normal(size=999)
    values = 0.1, 1 / 3, 1234.56, 123456.78, prices, noise, np.float32(1.7e9), [np.inf, np.nan]
    assert warnings_of([{"x": value} for value in values]) == []


@given(st.lists(st.floats(-1e9, 1e9) | st.integers(0, 10**8).map(lambda n: n / 100), max_size=3))
def test_many_values_are_judged_as_each_is(values):
    wide = np.array([1234.56] * 9 + values)
    each = (spoiling(own, own.astype(np.float32)) for own in wide[:, None])
    assert spoiling(wide, wide.astype(np.float32)) == next(filter(None, each), None)


def test_the_advice_keeps_the_values(tmp_path):
    path = write(tmp_path / "f", [{"x": np.float64(1700000050.5).tobytes()}])
    assert plain(TFRecordShards(path, {"x": RawArray((), "float64")})) == [{"x": 1700000050.5}]


@pytest.mark.parametrize("value", [2**63, np.uint64(2**63), np.array([1, 2**64 - 1], np.uint64)])
def test_an_integer_that_does_not_fit_is_refused(tmp_path, value):
    with pytest.raises(ValueError, match=r"feature 'x': .* does not fit in int64"):
        write(tmp_path / "f", [{"x": value}])
