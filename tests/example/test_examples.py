import numpy as np
import pytest
import torch

from tfbridge import (
    CorruptRecordError,
    FixedLen,
    VarLen,
    decode_example,
    decode_sequence_example,
    encode_example,
    encode_sequence_example,
)


@pytest.mark.parametrize(
    ("value", "dtype", "expected"),
    [
        (7, "int64", [7]),
        (True, "int64", [1]),
        ([-(2**63), 2**63 - 1, -1], "int64", [-(2**63), 2**63 - 1, -1]),
        (range(3), "int64", [0, 1, 2]),
        (np.uint8(200), "int64", [200]),
        (np.arange(6).reshape(2, 3).T, "int64", [0, 3, 1, 4, 2, 5]),
        (np.array([1, 2], ">i2"), "int64", [1, 2]),
        (np.empty(0, int), "int64", []),
        ([torch.tensor(1), np.int32(2)], "int64", [1, 2]),
        (torch.tensor([True, False]), "int64", [1, 0]),
        (0.5, "float32", [0.5]),
        ([1, 2.5, float("inf")], "float32", [1, 2.5, float("inf")]),
        (torch.ones(2, requires_grad=True, dtype=torch.bfloat16), "float32", [1, 1]),
    ],
)
def test_numbers_round_trip(value, dtype, expected):
    decoded = decode_example(encode_example({"key": value}))["key"]
    assert (decoded.dtype, decoded.tolist()) == (dtype, expected)
    assert decoded.flags.writeable


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("né", ["né".encode()]),
        (b"", [b""]),
        ([b"tail\0\0", "b", bytearray(b"c")], [b"tail\0\0", b"b", b"c"]),
        (np.array([["a"], ["bc"]]), [b"a", b"bc"]),
        (None, None),
        ([], None),
    ],
)
def test_text_and_nothing_round_trip(value, expected):
    assert decode_example(encode_example({"key": value})) == {"key": expected}


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (2**63, "does not fit in int64"),
        (np.array([2**63], np.uint64), "does not fit in int64"),
        (1e300, "too large for float32"),
        ([1, "a"], "only numbers or only str"),
        ([[1, 2], [3]], "rows of different lengths"),
        ({"nested": 1}, "found dict"),
        (1j, "found complex"),
    ],
)
def test_what_cannot_be_stored_faithfully_is_refused(value, message):
    with pytest.raises(ValueError, match=f"'key'.*{message}"):
        encode_example({"key": value})


def test_sequence_examples_round_trip():
    data = encode_sequence_example({"name": "a"}, {"steps": [[1, 2], None, 3], "none": []})
    context, lists = decode_sequence_example(data)
    assert context == decode_example(data) == {"name": [b"a"]}
    assert [step if step is None else step.tolist() for step in lists["steps"]] == [
        [1, 2],
        None,
        [3],
    ]
    assert lists["none"] == []
    with pytest.raises(ValueError, match=r"'steps'.*sequence of steps"):
        encode_sequence_example({}, {"steps": "abc"})


def test_joined_examples_merge_and_the_last_duplicate_wins():
    joined = encode_example({"a": "old", "b": "kept"}) + encode_example({"a": "new"})
    assert decode_example(memoryview(joined)) == {"a": [b"new"], "b": [b"kept"]}
    assert decode_example(b"") == {}


def test_a_cut_example_is_an_error():
    whole = encode_example({"a": [1, 300], "b": "text"})
    for size in range(1, len(whole)):
        with pytest.raises(CorruptRecordError, match="expected a serialized Example"):
            decode_example(whole[:size])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: FixedLen((), "int32"), "'int64', 'float32', 'bytes'"),
        (lambda: VarLen("string"), "'int64', 'float32', 'bytes'"),
        (lambda: FixedLen((-1,), "int64"), "use VarLen"),
        (lambda: FixedLen((2,), "int64", 0), "default of 2"),
        (lambda: FixedLen((), "int64", 0.5), "not of dtype"),
    ],
)
def test_bad_specs(make, message):
    with pytest.raises(ValueError, match=message):
        make()
