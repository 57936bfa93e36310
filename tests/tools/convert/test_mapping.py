"""`write_records` with `map`, and on iterables and payloads."""

import os
import random

import numpy as np
import pandas as pd
import pytest
import torch
from support import contents, stored_ids, write

from tfbridge import (
    FixedLen,
    SerializedTensor,
    TFBridgeError,
    TFRecordShards,
    decode_example,
    encode_example,
    read_records,
    write_records,
)

SOURCES = {"indexable": range, "iterator": lambda count: iter(range(count))}


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch, forking):
    monkeypatch.chdir(tmp_path)


def values(key, paths="out"):
    return [decode_example(payload)[key][0] for payload in read_records(paths)]


def repeat(number):
    """Give no row, one row or a list of rows."""
    if number % 3 == 2:
        return [{"id": number, "pid": os.getpid()}, None, {"id": -number, "pid": os.getpid()}]
    return {"id": number, "pid": os.getpid()} if number % 3 else None


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize("source", SOURCES)
def test_rows_keep_their_order_on_any_workers(source, num_workers):
    report = write_records(
        SOURCES[source](900), "out/x", map=repeat, num_workers=num_workers, num_shards=4
    )
    expected = [value for n in range(900) for value in [[], [n], [n, -n]][n % 3]]
    assert stored_ids("out") == expected
    assert [len(stored_ids(path)) for path in report["files"]] == [225] * 4
    assert len(set(values("pid")) - {os.getpid()}) == num_workers
    assert sorted(os.listdir("out")) == [os.path.basename(path) for path in report["files"]]


@pytest.mark.parametrize("source", SOURCES)
def test_map_gets_all_cores_by_default(source, monkeypatch):
    monkeypatch.setattr("tfbridge.tools.convert.items.chunks.allowed_cores", lambda: 3)
    write_records(SOURCES[source](6), "out/x", map=lambda _: {"pid": os.getpid()})
    assert len(set(values("pid"))) == 3


def test_random_draws_depend_on_the_seed_and_the_item_alone():
    def draw(_):
        return {"x": random.random() + np.random.rand() + torch.rand(()).item()}

    def draws(**options):
        write_records(range(40), "out/x", map=draw, overwrite=True, **options)
        return values("x")

    state = random.getstate()
    assert draws(num_workers=0) == draws(num_workers=2) != draws(num_workers=0, seed=1)
    assert len(set(values("x"))) == 40
    assert random.getstate() == state


@pytest.mark.parametrize("num_workers", [0, 2])
def test_a_generator_is_read_once_though_its_keys_change_type(num_workers):
    def rows():
        for number in range(300):
            yield {
                "x": 0.5 if number == 100 else number,
                "y": np.ones((1, 2 + number // 250), "u1"),
            }

    report = write_records(rows(), "out/x", num_workers=num_workers)
    assert values("x") == [0.5 if number == 100 else number for number in range(300)]
    assert report["features"] == {
        "x": FixedLen((), "float32"),
        "y": SerializedTensor((1, -1), "uint8"),
    }


def test_a_generator_may_reuse_its_row():
    def rows():
        row = {"array": np.zeros(2, np.int16), "tensor": torch.zeros(2, dtype=torch.bfloat16)}
        for number in range(100):
            row["array"][:] = row["tensor"][:] = number
            yield row

    report = write_records(rows(), "out/x")
    batch = next(iter(TFRecordShards("out", report["features"], batch_size=100)))
    assert batch["array"][:, 0].tolist() == batch["tensor"][:, 1].tolist() == list(range(100))


def test_the_rows_of_a_large_tensor_are_kept_without_the_rest(tmp_path):
    matrix = torch.rand(200, 1000, requires_grad=True)
    sizes = []

    def rows():
        yield from ({"row": row} for row in matrix)
        sizes.extend(path.stat().st_size for path in tmp_path.glob("out/.*/items"))

    assert write_records(rows(), "out/x")["records"] == 200
    assert sizes[0] < 1.2 * matrix.nbytes


PAYLOADS = [b"", b"no Example", encode_example({"id": 1})]


@pytest.mark.parametrize(
    "make_source", [lambda: PAYLOADS, lambda: read_records("in"), lambda: map(memoryview, PAYLOADS)]
)
def test_payloads_are_written_as_they_are(tmp_path, make_source):
    write(tmp_path / "in", PAYLOADS)
    report = write_records(make_source(), "out/x")
    assert list(read_records("out")) == PAYLOADS
    assert (report["features"], report["spec"]) == ("raw", '"raw"')


def test_map_may_pass_some_payloads_on_and_replace_others():
    payloads = [encode_example({"id": number}) for number in range(50)]

    def negate_odd(payload):
        (number,) = decode_example(payload)["id"]
        return {"id": -number} if number % 2 else payload

    write_records(payloads, "out/x", map=negate_odd)
    assert stored_ids("out") == [-n if n % 2 else n for n in range(50)]


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize(
    ("raised", "caught"), [(KeyError, KeyError), (StopIteration, RuntimeError)]
)
def test_an_exception_in_map_names_the_item_and_keeps_the_old_set(
    tmp_path, source, num_workers, raised, caught
):
    def fail_late(number):
        if number == 77:
            raise raised("wrong")
        return {"id": number}

    write_records([{"id": 1}], "out/x")
    before = contents(tmp_path)
    with pytest.raises(caught) as failure:
        write_records(
            SOURCES[source](99), "out/x", map=fail_late, num_workers=num_workers, overwrite=True
        )
    assert "while mapping item 77 of the dataset" in str(failure.getrepr(style="native"))
    assert contents(tmp_path) == before


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize("failing_item", [0, 30])
def test_an_exception_in_a_generator_is_its_own(tmp_path, num_workers, failing_item):
    def rows():
        yield from ({"id": number} for number in range(failing_item))
        raise TypeError("wrong")

    with pytest.raises(TypeError, match=f"while reading item {failing_item} of"):
        write_records(rows(), "out/x", num_workers=num_workers)
    assert contents(tmp_path) == {}


@pytest.mark.parametrize(
    ("source", "function", "message"),
    [
        (range(3), lambda _: None, "what map returns holds no rows"),
        (iter([]), None, "the dataset holds no rows"),
        (
            range(3),
            lambda number: number,
            "item 0: expected a dict or a tuple, found int. Have map",
        ),
        (range(3), "upper", "map must be a function"),
        (["a.jpg", "b.jpg"], repeat, r"For the paths themselves, give iter\(source\)"),
        (pd.DataFrame({"id": [1]}), repeat, r"source is a table.*to_pylist"),
        (iter([{"id": 1}, b""]), None, "item 1 of the dataset: payloads and rows are mixed"),
        (iter([{"id": 1}, {"id": lambda: 2}]), None, "item 1 of the dataset: .* are pickled"),
    ],
)
def test_unusable_sources_and_functions(tmp_path, source, function, message):
    with pytest.raises(TFBridgeError, match=message):
        write_records(source, "out/x", map=function)
    assert contents(tmp_path) == {}
