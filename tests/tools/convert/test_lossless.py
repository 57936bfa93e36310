"""Values that `convert` must keep exactly, or refuse with advice that works."""

import datetime
import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from converted import convert, read_back, stored
from corpora import as_parquet
from PIL import Image
from support import contents, encoded, picture, serialized

import tfbridge
from tfbridge import EncodedImage, FixedLen, RawArray, SerializedTensor, TFBridgeError

pytestmark = pytest.mark.usefixtures("cli")
VIEW = pa.string_view()


def in_every_form(values, dtype):
    table = pa.table({"x": pa.array(values, dtype)})
    Path("t.parquet").write_bytes(as_parquet(table))
    Path("t.csv").write_text("x\n" + "".join(f"{value}\n" for value in values))
    Path("t.jsonl").write_text("".join(f'{{"x": {value}}}\n' for value in values))
    rows = [{"x": value} for value in values]
    return [rows, table, table.to_pandas(), "t.parquet", "t.csv", "t.jsonl"]


@pytest.mark.parametrize(
    ("value", "kind", "usual", "change"),
    [
        (1700000050.5, "float64", "float32", "1700000050.5 into 1700000000.0"),
        (16777217.0, "float64", "float32", "16777217.0 into 16777216.0"),
        (1e300, "float64", "float32", "1e+300 into inf"),
        (1e-60, "float64", "float32", "1e-60 into 0.0"),
        (2**64 - 2, "uint64", "int64", "18446744073709551614 into -2"),
    ],
)
def test_a_number_that_would_be_spoiled_needs_a_type(tool_backend, value, kind, usual, change):
    values = [type(value)(1), *[value] * 9]
    for source in in_every_form(values, kind):
        advice = f"column 'x': {usual} would turn {re.escape(change)}.*x={kind}.*x={usual}"
        with pytest.raises(TFBridgeError, match=advice):
            convert(source, "refused/x")
        assert contents(Path("refused")) == {}
        report = convert(source, types={"x": kind})
        assert report["features"] == {"x": RawArray((), kind)}
        assert [np.frombuffer(row["x"][0], kind).item() for row in stored(report)] == values
        assert convert(source, types={"x": usual})["features"] == {"x": FixedLen((), usual)}


def test_measurements_are_rounded_quietly():
    values = [0.1, -122.4194155, 1234567.89, 1e-30]
    for source in in_every_form(values, "float64"):
        assert [row["x"] for row in read_back(convert(source))] == np.float32(values).tolist()


def test_one_error_names_every_column_and_its_flags_work(cli):
    Path("a.csv").write_text("sent at,id,size\n1700000050.5,123456789.0,0.1\n")
    message = cli("convert", "a.csv", "out/x", code=1)
    flags = shlex.split(re.search(r"To keep the values, pass (.*?) \(", message)[1])
    cli("convert", "a.csv", "out/x", *flags)
    (row,) = stored({"files": "out"})
    assert np.frombuffer(row["sent at"][0] + row["id"][0]).tolist() == [1700000050.5, 123456789]
    assert row["size"] == [np.float32(0.1)]


@pytest.mark.parametrize("large", [2**24 + 1, 2**60 + 1])
def test_an_id_is_not_rounded_because_a_float_is_beside_it(large):
    Path("a.jsonl").write_text(f'{{"x": {large}}}\n{{"x": 0.5}}\n')
    for source in [{"x": large}] * 5 + [{"x": 0.5}], [{"x": [large, 0.5]}], "a.jsonl":
        with pytest.raises(TFBridgeError, match=f"column 'x': .*{large}"):
            convert(source)


def test_a_long_id_among_floats_in_csv_keeps_its_digits():
    Path("a.csv").write_text(f"x\n{2**60 + 1}\n0.5\n")
    assert stored(convert("a.csv", warns="kept as text"))[0] == {"x": [b"%d" % (2**60 + 1)]}


def save_int96(name, **columns):
    options = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    Path(name).write_bytes(as_parquet(columns, **options))


def test_int96_times_keep_their_range_and_their_precision():
    last, micros = datetime.datetime(9999, 12, 31), 253402214400 * 10**6
    save_int96("spark.parquet", far=[last, None], spans=[[{"end": last}], []])
    report = convert("spark.parquet")
    assert stored(report) == [{"far": [micros], "spans/end": [micros]}, {"spans/end": []}]
    assert "timestamp[us]" in report["spec"]

    fine = pa.array([1700000000123456789, 1000], pa.timestamp("ns"))
    save_int96("hive-0.parquet", at=fine[1:])
    save_int96("hive-1.parquet", at=fine[:1])
    assert stored(convert("hive-*")) == [{"at": [1000]}, {"at": [1700000000123456789]}]

    save_int96("both.parquet", at=fine, far=[last, last])
    with pytest.raises(TFBridgeError, match=r"'at' .* nanoseconds.*'far' .*--columns"):
        convert("both.parquet")
    assert stored(convert("both.parquet", columns=["far"])) == [{"far": [micros]}] * 2


@pytest.mark.parametrize(
    ("array", "expected"),
    [
        (
            pa.DictionaryArray.from_arrays([1, None], pa.array(["a", "b" * 20], VIEW)),
            [{"x": [b"b" * 20]}, {}],
        ),
        (pa.array([None, ["a", "b"]], pa.large_list(VIEW)), [{}, {"x": [b"a", b"b"]}]),
        (pa.array([None, [b"a"]], pa.list_(pa.binary_view(), 1)), [{}, {"x": [b"a"]}]),
        (
            pa.array([None, [{"by": "a"}]], pa.list_(pa.struct({"by": VIEW}))),
            [{}, {"x/by": [b"a"]}],
        ),
        (pa.array([[("k", "v")]], pa.map_(VIEW, VIEW)), [{"x/key": [b"k"], "x/value": [b"v"]}]),
    ],
    ids=["category", "list", "array", "structs", "map"],
)
def test_views_convert_at_any_depth(array, expected):
    assert stored(convert(pa.table({"x": array}))) == expected


def test_an_image_file_in_a_view():
    file_type = pa.struct({"bytes": pa.binary_view(), "path": VIEW})
    jpeg = encoded(picture(8, 8))
    table = pa.table({"x": pa.array([{"bytes": jpeg, "path": None}], file_type)})
    assert stored(convert(table)) == [{"x": [jpeg]}]


@pytest.mark.parametrize("dtype", [pa.int32(), pa.float32()], ids=str)
def test_a_null_in_a_tensor_does_not_become_a_number(dtype):
    storage = pa.array([[1, 2], None, [3, None]], pa.list_(dtype, 2))
    table = pa.table(
        {"x": pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(dtype, [2]), storage)}
    )
    with pytest.raises(TFBridgeError, match=r"row 2: column 'x': its tensor holds a null.*x=json"):
        convert(table)
    assert stored(convert(table, types={"x": "json"}))[2]["x"][0].endswith(b", null]")
    assert [row["x"] for row in read_back(convert(table[:2]))] == [[1, 2], []]


def png(mode, **options):
    return encoded(picture(8, 8).convert(mode), "PNG", **options)


@pytest.mark.parametrize(
    ("values", "spec"),
    [
        ([png("RGB"), encoded(picture(8, 8))], EncodedImage()),
        ([png("RGBA")], EncodedImage(4)),
        ([png("LA")], EncodedImage(4)),
        ([encoded(picture(8, 8)), png("RGBA")], EncodedImage(4)),
        ([png("RGB"), png("P", transparency=0)], EncodedImage(4)),
        ([encoded(picture(8, 8).convert("RGBA").rotate(30), "WEBP")], EncodedImage(4)),
        ([png("L"), png("1"), encoded(picture(8, 8).convert("L"))], EncodedImage(1)),
        ([png("L"), png("P")], EncodedImage(0, like="pillow")),
        ([encoded(Image.new("I;16", (8, 8)), "PNG")], EncodedImage(0, "uint16", like="pillow")),
        (
            [serialized(np.zeros((n, 2), np.uint8)) for n in (1, 2)],
            SerializedTensor((-1, 2), "uint8"),
        ),
        ([png("RGB"), b"GIF87 is a format"], FixedLen((), "bytes")),
    ],
    ids=lambda value: "" if isinstance(value, list) else repr(value),
)
def test_convert_and_inspect_advise_the_same_spec(values, spec):
    for source in [{"x": value} for value in values], pd.DataFrame({"x": values}):
        report = convert(source)
        inspected = tfbridge.inspect_records(report["files"])["spec"]
        assert report["features"] == eval(inspected, vars(tfbridge)) == {"x": spec}
    if spec == EncodedImage(4):
        alpha = np.array(read_back(report)[-1]["x"])[..., 3]
        assert alpha.shape == (8, 8)
