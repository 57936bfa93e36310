"""What each kind of value becomes, from Arrow and from Python alike."""

import datetime
import decimal
import enum
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from converted import convert, examples, read_back, stored
from corpora import as_parquet
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from support import contents, encoded, picture

from tfbridge import (
    EncodedImage,
    FixedLen,
    RawArray,
    SerializedTensor,
    TFBridgeError,
    VarLen,
    write_records,
)
from tfbridge.backends import selection
from tfbridge.backends.numba import crc
from tfbridge.tools.inputs import parquet

pytestmark = pytest.mark.usefixtures("cli")
NAN = float("nan")


def in_every_form(rows, schema=None):
    table = pa.Table.from_pylist(rows, schema)
    Path("t.parquet").write_bytes(as_parquet(table))
    Path("t.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return [rows, table, "t.parquet", "t.jsonl", pd.DataFrame(rows, dtype=object)]


INTEGERS, FLOATS = st.integers(-(2**63), 2**63 - 1), st.floats(-(2.0**60), 2.0**60, width=32)
TEXT = (
    st.text(st.characters(codec="utf-8"), max_size=5) | st.just("2024-01-02") | st.just("x" * 200)
)
SCHEMA = pa.schema(
    {
        "i": pa.int64(),
        "f": pa.float64(),
        "b": pa.bool_(),
        "t": pa.string(),
        "is": pa.list_(pa.int64()),
        "fs": pa.list_(pa.float64()),
        "o": pa.struct({"ts": pa.list_(pa.string()), "é": pa.int64()}),
    }
)
ROW = st.fixed_dictionaries(
    {
        name: st.none() | values
        for name, values in {
            "i": INTEGERS,
            "f": FLOATS,
            "b": st.booleans(),
            "t": TEXT,
            "is": st.lists(INTEGERS | st.integers(0, 70000), max_size=20),
            "fs": st.lists(FLOATS, max_size=3),
            "o": st.fixed_dictionaries(
                {"ts": st.lists(TEXT, max_size=3), "é": st.none() | INTEGERS}
            ),
        }.items()
    }
)


def by_hand(row):
    inner = {f"o/{key}": value for key, value in (row["o"] or {}).items()}
    flat = {k: v for k, v in {**row, **inner}.items() if v is not None and k != "o"}
    lists = {key: value if isinstance(value, list) else [value] for key, value in flat.items()}
    return {k: [x.encode() if isinstance(x, str) else x for x in v] for k, v in lists.items()}


@pytest.mark.slow
@given(st.lists(ROW, min_size=1, max_size=9))
@settings(max_examples=30)
def test_every_form_of_a_table_gives_its_values(tool_backend, rows):
    expected = list(map(by_hand, rows))
    for source in in_every_form(rows, SCHEMA):
        report = convert(source)
        assert stored(report) == expected, source
        for read, row in zip(read_back(report) if report["features"] else [], expected):
            lists = {
                key: value if isinstance(value, list) else [value] for key, value in read.items()
            }
            assert {k: v for k, v in lists.items() if v} == {k: v for k, v in row.items() if v}


@given(st.lists(ROW, min_size=1, max_size=9))
@settings(max_examples=30)
def test_the_kernels_write_the_bytes_of_the_reference(monkeypatch, rows):
    found, seal = [], crc.write_framing
    for small_job, sealing in (2**62, seal), (0, None), (0, seal):
        monkeypatch.setattr(selection, "_SMALL_JOB", small_job)
        monkeypatch.setattr(crc, "write_framing", sealing)
        convert(pa.Table.from_pylist(rows, SCHEMA)[len(rows) // 3 :])
        found.append(contents(Path("out")))
    assert found[0] == found[1] == found[2]


def test_the_specs_say_what_all_rows_share(tool_backend):
    rows = [
        {"n": n, "pair": [n, 0.5], "some": n or None, "ids": [7] * n, "no": None} for n in range(5)
    ]
    for source in in_every_form(rows):
        assert convert(source)["features"] == {
            "n": FixedLen((), "int64"),
            "pair": FixedLen((2,), "float32"),
            "some": VarLen("int64"),
            "ids": VarLen("int64"),
        }


def test_nested_lists_keep_their_lengths_and_nulls(tool_backend):
    rows = [
        {
            "boxes": [[1, 2], [3, 4]],
            "spans": [[1], [], [2, 3]],
            "chat": [{"by": "a"}, {"by": None}],
        },
        {"boxes": [[5, 6], [7, 8]], "spans": [], "chat": [None, {"by": "b"}, {"by": "c"}]},
    ]
    for source in in_every_form(rows):
        assert read_back(convert(source, warns="'chat/by/nulls' holds their places")) == [
            {
                "boxes": [[1, 2], [3, 4]],
                "spans": [1, 2, 3],
                "spans/lengths": [1, 0, 2],
                "chat/by": [b"a"],
                "chat/by/nulls": [1],
            },
            {
                "boxes": [[5, 6], [7, 8]],
                "spans": [],
                "spans/lengths": [],
                "chat/by": [b"b", b"c"],
                "chat/by/nulls": [0],
            },
        ]
        as_json = read_back(convert(source, types={"chat": "json"}, columns=["chat"]))
        assert [json.loads(record["chat"]) for record in as_json] == [row["chat"] for row in rows]


@pytest.mark.parametrize(
    ("array", "expected"),
    [
        (pa.array([-3, 4], pa.int8()), [[-3], [4]]),
        (pa.array([2**32 - 1, None], pa.uint32()), [[2**32 - 1], None]),
        (pa.array(np.float16([0.5, np.inf])), [[0.5], [np.inf]]),
        (pa.array(["é", None], pa.string_view()), [["é".encode()], None]),
        (pa.array([b"\0\0", b"a\0"], pa.binary(2)), [[b"\0\0"], [b"a\0"]]),
        (pa.array(["", ""]), [[b""], [b""]]),
        (pa.array(["a", None]).dictionary_encode(), [[b"a"], None]),
        (pa.array([decimal.Decimal("1.25"), None]), [[1.25], None]),
        (pa.array([decimal.Decimal(2**60 + 1)] * 2), [[2**60 + 1]] * 2),
        (pa.array([datetime.date(1970, 1, 3), None]), [[2], None]),
        (pa.array([5, None], pa.timestamp("ms", "UTC")), [[5], None]),
        (pa.array([[1, 2], None], pa.list_(pa.int16(), 2)), [[1, 2], None]),
        (pa.array([None, [1]], pa.large_list(pa.int16())), [None, [1]]),
        (pa.ListViewArray.from_arrays([1, 0], [1, 2], [8, 9]), [[9], [8, 9]]),
        (pa.chunked_array([[], [1], [2]], pa.int64()), [[1], [2]]),
    ],
    ids=lambda value: str(getattr(value, "type", "")),
)
def test_arrows_types(tool_backend, array, expected):
    assert [record.get("x") for record in stored(convert(pa.table({"x": array})))] == expected


def test_a_decimal_as_an_integer_is_exact():
    table = pa.table({"x": [decimal.Decimal(f"{2**60 + 1}.00")]})
    assert stored(convert(table, types={"x": "int64"})) == [{"x": [2**60 + 1]}]


def test_a_key_may_be_empty():
    assert read_back(convert([{"": 1, "a": 2}])) == [{"": 1, "a": 2}]


def test_maps_tensors_and_times():
    tensors = np.arange(12, dtype=np.int16).reshape(2, 2, 3)
    columns = {
        "m": pa.array([[("a", 1)], []], pa.map_(pa.string(), pa.int64())),
        "t": pa.FixedShapeTensorArray.from_numpy_ndarray(tensors),
        "at": pa.array([1, 2], pa.timestamp("us")),
    }
    report = convert(pa.table(columns))
    assert read_back(report)[0] == {
        "m/key": [b"a"],
        "m/value": [1],
        "t": tensors[0].tolist(),
        "at": 1,
    }
    assert report["features"]["t"] == RawArray((2, 3), "int16")
    assert '"int64"),  # timestamp[us]' in report["spec"]


@pytest.mark.parametrize(
    "array",
    [
        np.arange(6, dtype=np.uint8).reshape(2, 3).T,
        np.array([1700000050.5]),
        np.array([1, 2**64 - 1], ">u8"),
        np.array([True, False]),
        torch.tensor([[1.5, -2]], dtype=torch.bfloat16).T,
        torch.ones(2, requires_grad=True),
    ],
    ids=lambda array: str(array.dtype),
)
def test_arrays_keep_their_type(array):
    report = convert([{"x": array}] * 2)
    dtype = getattr(array.dtype, "name", array.dtype)
    assert report["features"] == {"x": RawArray(array.shape, dtype)}
    assert len(stored(report)[0]["x"][0]) == array.nbytes
    if dtype != "uint64" or hasattr(torch, "uint64"):
        assert read_back(report) == [{"x": array.tolist()}] * 2


@pytest.mark.parametrize(
    ("shapes", "spec"),
    [
        ([(2, 3), (0, 3), (4, 3)], RawArray((-1, 3), "int16")),
        ([(2, 3), (2, 3), (3, 2)], SerializedTensor((-1, -1), "int16")),
        ([(2, 0)], SerializedTensor((2, -1), "int16")),
    ],
)
def test_arrays_of_several_shapes_keep_them(shapes, spec):
    arrays = [np.arange(np.prod(shape), dtype=np.int16).reshape(shape) for shape in shapes]
    report = convert([(array,) for array in arrays])
    assert report["features"] == {"0": spec}
    assert all(
        np.array_equal(example["0"], array) for example, array in zip(examples(report), arrays)
    )


def test_an_array_as_a_list_and_one_that_is_missing():
    rows = [{"ids": torch.tensor([1, 2]), "x": np.ones((1, 2), "f2")}, {"ids": np.array([3])}]
    assert read_back(convert(rows, types={"ids": "int64"})) == [
        {"ids": [1, 2], "x": [[1, 1]]},
        {"ids": [3], "x": []},
    ]


def test_pythons_other_values():
    row = {
        "0-d": torch.tensor(3),
        "scalar": np.float32(0.1),
        "words": np.array(["a", "é"]),
        "day": datetime.date(2024, 1, 2),
        "path": Path("a/b"),
        "price": decimal.Decimal("1.5"),
        "rows": [np.array([1, 2]), np.array([3, 4])],
        5: bytearray(b"\0"),
        "none": pd.NA,
        "enum": enum.Enum("Colour", {"RED": "red"}, type=str).RED,
    }
    assert read_back(convert([row])) == [
        {
            "0-d": 3,
            "scalar": np.float32(0.1),
            "words": [b"a", "é".encode()],
            "day": b"2024-01-02",
            "path": b"a/b",
            "price": 1.5,
            "rows": [[1, 2], [3, 4]],
            "5": b"\0",
            "enum": b"red",
        }
    ]


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "P", "I;16", "F", "CMYK"])
def test_images_keep_their_pixels(mode):
    if mode == "I;16" and not hasattr(torch, "uint16"):
        pytest.skip("this torch has no uint16")
    images = [picture(9 + n, 12, n) for n in range(2)]
    deep = [Image.fromarray(np.array(image)[..., 0].astype(np.uint16) * 200) for image in images]
    images = deep if mode == "I;16" else [image.convert(mode) for image in images]
    report = convert([(image, 1) for image in images], names=["image", "label"])
    assert isinstance(report["features"]["image"], RawArray if mode == "F" else EncodedImage)
    for example, image in zip(examples(report), images):
        expected = np.array(image.convert("RGB") if mode == "CMYK" else image)
        assert np.array_equal(example["image"].squeeze().numpy(), expected)


def test_files_in_hugging_faces_form_are_kept_as_they_are():
    jpeg = encoded(picture(8, 8))
    report = convert(
        pa.table(
            {
                "image": [{"bytes": jpeg, "path": "a.jpg"}],
                "sound": [{"bytes": b"RIFF", "path": None}],
            }
        )
    )
    assert stored(report) == [{"image": [jpeg], "image/path": [b"a.jpg"], "sound": [b"RIFF"]}]
    assert report["features"]["image"] == EncodedImage()
    assert report["features"]["sound"] == FixedLen((), "bytes")
    Path("secret").write_text("not for the shards")
    table = pa.table({"image": [{"bytes": jpeg, "path": None}, {"bytes": None, "path": "secret"}]})
    with pytest.raises(TFBridgeError, match="row 1: column 'image': it names the file 'secret'"):
        convert(table)


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize(
    ("usual", "odd", "expected", "warns"),
    [
        (1, 2.5, [[1.0], [2.5]], None),
        ([1], [2, 2.5], [[1.0], [2.0, 2.5]], None),
        ("a", NAN, [[b"a"], None], "NaN among other values"),
        (NAN, [1.5], [None, [1.5]], "NaN among other values"),
    ],
)
def test_a_key_has_one_type_whichever_row_differs(monkeypatch, late, usual, odd, expected, warns):
    from tfbridge.tools.convert import passes

    monkeypatch.setattr(passes, "_CHEAP_TO_REPEAT", 0 if late else 1 << 20)
    rows = [{"x": usual, "y": 1}] * 20 + [{"x": odd, "y": 1}] + [{"x": usual, "y": 0.5}]
    report = convert(rows, warns=warns, num_shards=2)
    found = [record.get("x") for record in stored(report)]
    assert repr(found) == repr([expected[0]] * 20 + expected[::-1])
    assert [record["y"] for record in read_back(report)] == [1] * 21 + [0.5]


def test_nan_among_numbers_is_a_number():
    assert repr(read_back(convert([(1,), (NAN,)]))) == repr([{"0": 1.0}, {"0": NAN}])


def test_parquet_files_whose_columns_differ(monkeypatch):
    monkeypatch.setattr(parquet, "_MAX_ROWS", 1)
    Path("a.parquet").write_bytes(as_parquet({"x": [1, 2]}))
    Path("b.parquet").write_bytes(as_parquet({"y": ["b"], "x": [0.5]}))
    assert read_back(convert("*.parquet")) == [
        {"x": 1.0, "y": []},
        {"x": 2.0, "y": []},
        {"x": 0.5, "y": [b"b"]},
    ]
    for unit in "ms", "us":
        Path(f"{unit}.pq").write_bytes(as_parquet({"x": pa.array([1], pa.timestamp(unit))}))
    with pytest.raises(TFBridgeError, match=r"us.pq: row 0: .*timestamp\[us\].*timestamp\[ms\]"):
        convert("*.pq")
    assert stored(convert("*.pq", types={"x": "text"}))[0] == {"x": [b"1970-01-01 00:00:00.001"]}


@pytest.mark.parametrize(
    ("values", "message", "advised"),
    [
        ([1, "a"], "item 1: column 'x' holds text, and the dataset: item 0 has int64", "text"),
        ([[1], 2], "item 1: column 'x' holds int64, and .* has lists of int64", "json"),
        ([[1], [1, "a"]], "item 1: column 'x': its lists mix int and text", "json"),
        ([np.ones(1), np.ones(1, "f4")], "float32 arrays of 1 dim.*float64 arrays", "json"),
        ([1, 2**64], "item 1: column 'x': a number does not fit in 64 bits", "text"),
        ([None, {1}], "item 1: column 'x': expected numbers, text, .* found set", "text"),
        ([{str(n): n for n in range(10_001)}], "at most 10,000 keys", "json"),
        ([json.loads("[" * 40 + "]" * 40)], "at most 32 levels", "json"),
    ],
)
def test_what_cannot_be_stored_names_its_row_and_advice_that_works(values, message, advised):
    rows = [{"x": value} for value in values]
    with pytest.raises(TFBridgeError, match=f"{message}.*--type x={advised}"):
        write_records(rows, "out/x")
    assert contents(Path("out")) == {}
    assert convert(rows, types={"x": advised})["records"] == len(rows)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([{"a/b": 1, "a": {"b": 2}}], {}, "column 'a/b': two values have this key"),
        ([{"a": [[1]]}, {"a/lengths": [1]}], {}, "also the name of what describes"),
        ([{"x": "\ud83d"}], {}, "half of a surrogate pair"),
        ([{"x": 1}, {"x": 0.5}], {"types": {"x": "int64"}}, "item 1: .* 0.5 is no exact int64"),
        ([{"x": [2**60 + 1, 1.0]}], {"types": {"x": "int64"}}, "is no exact int64"),
        ([{"x": -1}], {"types": {"x": "uint64"}}, "-1 is no exact uint64"),
        ([{"x": 2**53 + 1}], {"types": {"x": "float64"}}, "9007199254740993 is no exact float64"),
        (pa.table({"x": ["a"]}), {"types": {"x": "int64"}}, "row 0: .*--type x=text"),
        (pa.table([[1], [2]], names=["x", "x"]), {}, "two columns named 'x'"),
    ],
)
def test_other_refusals(rows, options, message):
    with pytest.raises(TFBridgeError, match=message):
        write_records(rows, "out/x", **options)
