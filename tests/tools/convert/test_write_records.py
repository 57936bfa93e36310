"""The sources, the shards and the order of `write_records`."""

import collections
import multiprocessing
import os
import random
import sys
from pathlib import Path

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from converted import convert, read_back, stored
from corpora import as_parquet
from support import contents, fork_code, numbered, picture, run_code, shards, stored_ids
from torch.utils.data import TensorDataset

from tfbridge import IndexedShards, TFBridgeError, read_records, write_records
from tfbridge.tools.convert import sharding
from tfbridge.tools.inputs import parquet

pytestmark = pytest.mark.usefixtures("cli")
ROWS = [{"id": n, "text": "x" * (n % 50)} for n in range(1, 301)]
IDS = list(range(1, 301))


@pytest.fixture
def sources(cli):
    table = pa.Table.from_pylist(ROWS)
    Path("t.parquet").write_bytes(as_parquet(table, row_group_size=70))
    fsspec.filesystem("memory").pipe_file("tables/t.parquet", Path("t.parquet").read_bytes())
    (frame := table.to_pandas()).to_json("t.jsonl", orient="records", lines=True)
    return [
        ROWS,
        table,
        table.to_reader,
        frame,
        "t.parquet",
        "memory://tables/t.parquet",
        "t.jsonl",
    ]


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("size", [{"num_shards": 7}, {"max_shard_bytes": 3000}], ids=str)
def test_the_shards_depend_on_neither_source_nor_workers(monkeypatch, sources, size, shuffle):
    expected = convert(ROWS, "first/x", shuffle=shuffle, num_workers=0, **size)
    monkeypatch.setattr(parquet, "_MAX_ROWS", 40)
    for source, workers in zip(sources, [2, 0, 1, 2, None, 3, None]):
        convert(
            source() if callable(source) else source, shuffle=shuffle, num_workers=workers, **size
        )
        assert contents(Path("out")) == contents(Path("first")), source
    found = stored_ids(expected["files"])
    assert sorted(found) == IDS and (found != IDS) == shuffle
    sizes = list(map(os.path.getsize, expected["files"]))
    if "num_shards" in size:
        assert [len(stored_ids(file)) for file in expected["files"]] == [43] * 6 + [42]
    else:
        assert max(sizes) <= 3000 and min(sizes[:-1]) > 2900


@pytest.mark.parametrize("held", [1, 2000])
def test_a_shuffle_on_disk_is_the_one_in_memory(monkeypatch, held):
    convert(ROWS, "first/x", shuffle=True, seed=3)
    monkeypatch.setattr(sharding, "_BUFFERED_BYTES", held)
    monkeypatch.setattr(sharding, "_BUCKET_BITS", 2)
    monkeypatch.setattr(parquet, "_MAX_ROWS", 9)
    table = pa.Table.from_pylist(ROWS)
    found = stored_ids(convert(table, shuffle=True, seed=3)["files"])
    assert contents(Path("out")) == contents(Path("first"))
    assert abs(np.corrcoef(found, IDS)[0, 1]) < 0.2
    assert stored_ids(convert(table, shuffle=True, seed=4)["files"]) != found


def test_names_compression_and_odd_sizes():
    report = convert(ROWS[:2], num_shards=3, suffix=".gz", compression="gzip")
    assert [Path(path).name for path in report["files"]] == [
        f"x-0000{n}-of-00003.gz" for n in range(3)
    ]
    assert Path(report["files"][0]).read_bytes()[:2] == b"\x1f\x8b"
    assert stored_ids(report["files"]) == [1, 2]
    assert len(convert(ROWS[:3], "one/x", max_shard_bytes=1)["files"]) == 3
    assert stored_ids(convert(ROWS[:3], "memory://shards/x")["files"]) == [1, 2, 3]


def test_nothing_is_lost(sources):
    convert("t.parquet", num_shards=2)
    before = contents(Path("out"))
    with pytest.raises(ValueError, match="--overwrite"):
        write_records(ROWS, "out/x")
    with pytest.raises(TFBridgeError, match="item 300"):
        convert([*ROWS, {"id": "x"}], shuffle=True)
    with pytest.raises(ValueError, match="matched by the input"):
        convert("t*", "train")
    with pytest.raises(ValueError, match=r"t\.jsonl is a file"):
        convert("t.parquet", "t.jsonl")
    assert contents(Path("out")) == before
    assert list(map(os.path.basename, convert(ROWS)["files"])) == list(contents(Path("out")))


def test_a_frame():
    frame = pd.DataFrame(
        {
            "name": ["a", None],
            "old": pd.Series(["a", np.nan], dtype=object),
            "n": pd.array([None, 2**60 + 1], "Int64"),
            "x": [np.nan, 0.5],
            "kind": pd.Categorical(["b", "a"]),
            "at": pd.to_datetime([None, 5], unit="s").as_unit("s"),
            "sparse": pd.arrays.SparseArray([0, 3]),
            7: [np.ones(1, "u1"), np.zeros(1, "u1")],
        }
    )
    expected = [
        {"name": [b"a"], "old": [b"a"], "kind": [b"b"], "sparse": [0], "7": [b"\1"]},
        {"n": [2**60 + 1], "x": [0.5], "kind": [b"a"], "at": [5], "sparse": [3], "7": [b"\0"]},
    ]
    assert stored(convert(frame)) == stored(convert(frame.set_index("kind"))) == expected
    assert stored(convert(frame[::-1], columns=["x"])) == [{"x": [0.5]}, {}]


class Drawing:
    """Items that say who made them."""

    def __len__(self):
        return 200

    def __getitem__(self, index):
        draws = [random.getrandbits(60), np.random.randint(2**60), int(torch.randint(2**60, ()))]
        return {"id": index, "process": os.getpid(), "draws": draws}


def test_a_dataset_is_read_in_processes_that_draw_apart(forking):
    found = read_back(convert(Drawing(), num_workers=2))
    assert [record["id"] for record in found] == list(range(200))
    assert len({record["process"] for record in found} - {os.getpid()}) == 2
    assert len({draw for record in found for draw in record["draws"]}) == 600
    assert {record["process"] for record in read_back(convert(Drawing(), num_workers=0))} == {
        os.getpid()
    }
    assert multiprocessing.active_children() == []


@pytest.mark.parametrize("workers", [0, 2])
def test_a_datasets_own_error_arrives_and_nothing_is_published(forking, workers):
    class Failing(Drawing):
        def __getitem__(self, index):
            return {"x": 1 / (index - 150)}

    with pytest.raises(ZeroDivisionError):
        convert(Failing(), num_workers=workers)
    with pytest.raises(TFBridgeError, match=r"^the dataset: item 70: expected a dict or a tuple"):
        convert([*ROWS[:70], 5], num_workers=workers)
    assert contents(Path("out")) == {} and multiprocessing.active_children() == []


def test_workers_that_are_spawned(forking):
    multiprocessing.set_start_method("spawn", force=True)  # The fixture puts it back.
    assert stored_ids(convert(ROWS, num_workers=1)["files"]) == IDS
    unpicklable = [{"id": 1, "left out": lambda: 0}]
    with pytest.raises(ValueError, match=r"cannot be sent to worker.*num_workers=0"):
        convert(unpicklable, columns=["id"], num_workers=1)
    assert stored(convert(unpicklable, columns=["id"], num_workers=0)) == [{"id": [1]}]


def test_images_that_hold_their_files_open_are_few_at_once():
    picture(4, 4).save("a.png")
    code = """
        import resource, tfbridge
        from PIL import Image

        class Photos:
            __len__, __getitem__ = lambda _: 900, lambda _, n: (Image.open("a.png"), n)

        resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
        print(tfbridge.write_records(Photos(), "out/x", num_workers=0)["records"])
    """
    assert fork_code(code).stdout == "900\n"


def test_tuples_and_other_datasets():
    tensors = TensorDataset(torch.eye(2, dtype=torch.uint8), torch.tensor([4, 5]))
    assert read_back(convert(tensors)) == [{"0": [1, 0], "1": 4}, {"0": [0, 1], "1": 5}]
    assert stored(convert(tensors, names=["x", "y"], columns="y")) == [{"y": [4]}, {"y": [5]}]
    assert stored(convert([collections.namedtuple("Row", "a b")(1, 2)])) == [{"a": [1], "b": [2]}]
    source = numbered(Path("in"), 5)
    convert(shards(source).indexed())
    assert list(read_records("out")) == list(read_records(source))
    assert len(IndexedShards("out")) == 5


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (ROWS, {"num_shards": 1, "max_shard_bytes": 9}, "not both"),
        (ROWS, {"types": {"id": "int"}}, "use one of: 'int64'"),
        (ROWS, {"columns": []}, "columns must be a list"),
        (ROWS, {"header": True}, "are for files"),
        (ROWS, {"names": ["a"]}, "expected a tuple, for names="),
        ([(1, 2)], {"names": ["a"]}, "expected 1 values for the names"),
        ([], {}, "holds no rows"),
        (lambda: iter(ROWS), {}, "not function. Call a generator function first"),
        ({"train": ROWS}, {}, "If those are splits, give one"),
        (pa.table({"a": [1]}), {"columns": ["b"]}, r"no column 'b', only \['a'\]"),
        (pa.table({"a": [1]}), {"names": ["b"]}, "names is for tuples and CSV"),
        ("nothing.csv", {}, "matches no file"),
    ],
)
def test_unusable_arguments(source, options, message):
    with pytest.raises(TFBridgeError, match=message):
        write_records(source, "out/x", **options)


def test_a_record_over_the_limit_is_refused(limits):
    limits(record_bytes=60)
    with pytest.raises(TFBridgeError, match=r"item \d+: expected record bytes of at most 60"):
        convert(ROWS, num_workers=0)


def test_only_tables_need_pyarrow_and_files_need_no_torch(cli, monkeypatch, sources):
    code = """
        import sys, tfbridge
        tfbridge.write_records([{"a": 1}], "a/x")
        print("pyarrow" in sys.modules)
        tfbridge.write_records("t.parquet", "b/x")
        print("torch" in sys.modules)
    """
    assert run_code(code).stdout.split() == ["False", "False"]
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert "pip install pyarrow" in cli("convert", "t.parquet", "out/x", code=2)
