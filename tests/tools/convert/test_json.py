"""`convert` on JSON that is not JSON Lines, and on files that are not text."""

import gzip
import io
import json
import pickle
import re
import shlex
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from converted import convert, stored
from corpora import piped
from hypothesis import given
from hypothesis import strategies as st
from support import contents, encoded, framed, picture, saved_as_people_do

from tfbridge import TFBridgeError
from tfbridge.tools.inputs import decoding, json_cursor
from tfbridge.tools.inputs.json_rows import JsonOptions, read_json

pytestmark = pytest.mark.usefixtures("cli")
ROWS = [{"ask": 'é "],[" {', "n": 10, "o": {"ids": [1, 2]}}, {"ask": "b", "n": 2000}]
STORED = [{"ask": ['é "],[" {'.encode()], "n": [10], "o/ids": [1, 2]}, {"ask": [b"b"], "n": [2000]}]


def save(value, name="a.json", **options):
    Path(name).write_text(json.dumps(value, ensure_ascii=False, **options), "utf-8")
    return name


@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "nameless"])
@pytest.mark.parametrize("indent", [None, 2])
def test_an_array_converts_however_it_is_saved(monkeypatch, name, indent):
    text = json.dumps(ROWS, indent=indent) + "\n"
    for way, data in {"clean": text.encode(), **saved_as_people_do(text)}.items():
        Path(name).write_bytes(data)
        assert stored(convert(name)) == STORED, way
    with piped(monkeypatch, text.encode()):
        assert stored(convert("-")) == STORED


def test_joined_arrays_and_indented_objects():
    for values in [ROWS[:1], [], ROWS[1:]], ROWS:
        Path("a.json").write_text("\n".join(json.dumps(value, indent=2) for value in values))
        assert stored(convert("a.json")) == STORED


VALUES = st.recursive(
    st.none() | st.integers() | st.floats(allow_nan=False) | st.text('a"\\]},\né', max_size=40),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("a/", max_size=2), inner),
    max_leaves=6,
)


@given(st.lists(VALUES, max_size=5), VALUES, st.sampled_from([None, 1]), st.integers(4, 40))
def test_items_are_those_of_the_json_module_wherever_chunks_end(
    monkeypatch, items, other, indent, size
):
    monkeypatch.setattr(decoding, "_CHUNK_BYTES", size)
    for value, key in (items, None), ({"x": other, "y": {"z": items}, "end": other}, "y/z"):
        _, rows = read_json(save(value, indent=indent), JsonOptions(array_key=key))
        assert [json.loads(text) for _, text in rows] == items


def test_only_one_value_need_fit_the_limit(monkeypatch):
    monkeypatch.setattr(decoding, "_CHUNK_BYTES", 64)
    monkeypatch.setattr(json_cursor, "MAX_VALUE", 200)
    assert convert(save(ROWS * 50))["records"] == 100
    name = save({"skipped": ROWS * 50, "data": ROWS * 50})
    with pytest.raises(TFBridgeError, match=r"one that is larger.*--array-key"):
        convert(name)
    assert convert(name, array_key="data")["records"] == 100


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("a.json", {"data": ROWS}),
        ("a.jsonl", {"version": 2, "data": ROWS}),
        ("a.json", {"info": {"year": 1}, "set": {"all rows": ROWS}}),
    ],
)
def test_an_array_in_an_object_is_named_and_then_read(cli, name, value, indent):
    message = cli("convert", save(value, name, indent=indent), "out/x", code=1)
    assert contents(Path("out")) == {}
    cli("convert", name, "out/x", *shlex.split(re.search(r"with (--array-key .*?)\. ", message)[1]))
    assert stored({"files": "out"}) == STORED
    assert "expected an array under 'x'" in cli("convert", name, "o/x", "--array-key", "x", code=1)


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
@pytest.mark.parametrize("orient", ["columns", "index", "split"])
def test_what_pandas_writes_is_refused_with_advice_that_works(name, orient):
    pd.DataFrame({"a": [1, 2, 3], "b": list("xyz")}).to_json(name, orient=orient)
    with pytest.raises(TFBridgeError, match=f"read_json.path, orient='{orient}'.*orient='records'"):
        convert(name)
    pd.read_json(name, orient=orient).to_json(name, orient="records")
    assert stored(convert(name))[2] == {"a": [3], "b": [b"z"]}


@pytest.mark.parametrize("value", [{"a": [1, 2], "b": [3, 4]}, {"0": 5, "1": 6}])
def test_one_object_is_a_row_only_if_the_user_says_so(value):
    with pytest.raises(TFBridgeError, match=r"is one JSON object.*--input-format jsonl"):
        convert(save(value))
    assert convert("a.json", input_format="jsonl")["records"] == 1


def test_a_file_of_json_lines_may_have_one_row():
    assert convert(save({"messages": ROWS}, "a.jsonl"))["records"] == 1
    parts = [save(row, f"part-{number}.json") for number, row in enumerate(ROWS)]
    assert stored(convert(parts)) == STORED
    with pytest.raises(TFBridgeError, match="--array-key questions"):
        convert([save({"v": 1, "questions": ROWS}, name) for name in ("a.json", "b.json")])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[{"a": 1},\n{"a": 2}', "line 2: expected ',' or ']', found the end"),
        ('[{"a": 1},\n\n{"a": 2', "line 3: expected valid JSON"),
        ('[{"a": 1}]\nmore', r"line 2: expected '\['"),
        ('[{"a": 1}, [2]]', "item 1: expected one JSON object"),
        ('[{"a": 1}, {"a": "x"}]', "item 1: column 'a' holds text"),
        ('\n{"a": 1}\n\n{"a": 2}\n{"a"\n', "line 5: expected one JSON object"),
        ("[]", "holds no rows"),
    ],
)
def test_bad_json_names_its_place(text, message):
    Path("a.json").write_text(text)
    with pytest.raises(TFBridgeError, match=message):
        convert("a.json")


def tar():
    with tarfile.open(mode="w", fileobj=(file := io.BytesIO())) as archive:
        archive.addfile(tarfile.TarInfo("0001.txt"))
    return file.getvalue()


def npy():
    np.save(file := io.BytesIO(), np.ones(3))
    return file.getvalue()


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "nameless"])
@pytest.mark.parametrize(
    ("data", "kind"),
    [
        (tar(), "a tar archive. Unpack it"),
        (gzip.compress(tar(), mtime=0), "a tar archive"),
        (npy(), "a NumPy .npy file"),
        (pickle.dumps({"a": 1}), "a pickle"),
        (b"SQLite format 3\0\x10\0", "an SQLite database"),
        (encoded(picture(8, 8)), "a JPEG image"),
        (framed({"a": 1}), "a TFRecord file"),
        (b"abcd\x01\0\x02", "a binary file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_binary_file_is_called_what_it_is(name, data, kind):
    Path(name).write_bytes(data)
    with pytest.raises(TFBridgeError, match=kind):
        convert(name)


def test_text_that_starts_like_a_binary_file_is_text():
    Path("a.csv").write_text("FEA1,FEA2\n1,2\n")
    assert stored(convert("a.csv")) == [{"FEA1": [1], "FEA2": [2]}]
