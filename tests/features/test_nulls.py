"""Empty bytes in place of numbers, as img2dataset stores a null, and `column`'s default."""

import math

import pytest
from support import plain, write

import tfbridge
from tfbridge import FeatureError, FixedLen, TFRecordShards, VarLen, encode_example
from tfbridge.backends.python import reference

ROWS = [{"width": 640, "score": 0.5, "name": "a"}, {"width": b"", "score": b"", "name": b""}, {}]


@pytest.fixture
def shards(tmp_path):
    write(tmp_path / "0", ROWS * 20)
    write(tmp_path / "1", ROWS[1:2])
    return tmp_path


def test_a_default_stands_in_without_the_slow_parser(shards, backend, monkeypatch):
    if backend != "tensorflow":
        monkeypatch.delattr(reference, "parse")
    features = {
        "width": FixedLen((), "int64", -1),
        "score": FixedLen((), "float32", 9),
        "name": FixedLen((), "bytes", "?"),
    }
    (batch,) = TFRecordShards(shards / "0", features, batch_size=60, backend=backend)
    assert plain(batch) == {
        "width": [640, -1, -1] * 20,
        "score": [0.5, 9, 9] * 20,
        "name": [b"a", b"", b"?"] * 20,
    }


@pytest.mark.parametrize("spec", [FixedLen((), "int64"), VarLen("int64")])
def test_without_a_default_the_error_advises_one(shards, backend, spec):
    with pytest.raises(FeatureError, match=r"record 1 .*found bytes.*FixedLen with a default"):
        list(TFRecordShards(shards, {"width": spec}, backend=backend))


@pytest.mark.parametrize("value", [b"x", [b"", b""], 0.0])
def test_no_other_value_is_a_null(tmp_path, backend, value):
    path = write(tmp_path / "f", [{"x": 1}] * 60 + [encode_example({"x": value})])
    with pytest.raises(FeatureError, match="expected int64"):
        list(TFRecordShards(path, {"x": FixedLen((), "int64", 0)}, batch_size=61, backend=backend))


def test_inspect_advises_a_spec_that_reads_them(shards):
    features = eval(tfbridge.inspect_records(shards)["spec"], vars(tfbridge))
    first, second, *_ = plain(TFRecordShards(shards, features))
    assert (first["width"], second["width"], first["score"]) == (640, -1, 0.5)
    assert math.isnan(second["score"])


def test_a_column_takes_a_default(shards):
    dataset = TFRecordShards(shards, "raw")
    with pytest.raises(FeatureError, match=r"column\(key, default="):
        dataset.column("width")
    for default in -1, 7:
        assert plain(dataset.column("width", default)) == [640, default, default] * 20 + [default]
    assert plain(dataset.select([3, 4]).column("score", default=0)) == [0.5, 0]
    assert dataset.column("name", default="?")[:3] == [b"a", b"", b"?"]
    with pytest.raises(FeatureError):
        dataset.column("width")
    for key, default in ("width", 0.5), ("name", 0), ("width", [1, 2]), ("wdith", 0):
        with pytest.raises(ValueError, match=f"feature '{key}'"):
            dataset.column(key, default)


def test_the_default_of_a_column_of_lists(tmp_path):
    rows = [{"pair": [1, 2], "ids": [1]}, {}, {"pair": [3, 4], "ids": [2, 3]}]
    dataset = TFRecordShards(write(tmp_path / "f", rows), "raw")
    assert dataset.column("pair", 0).tolist() == [[1, 2], [0, 0], [3, 4]]
    assert dataset.column("pair", [8, 9]).tolist() == [[1, 2], [8, 9], [3, 4]]
    assert plain(dataset.column("ids", 0)) == [[1], [0], [2, 3]]
