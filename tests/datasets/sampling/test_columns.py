"""column and lengths."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from prepared import sequence, tensor
from robots import FRONT, STEP, all_ids, columns, in_order, rlds, stored_image
from support import ROOT, numbered, plain, shards, write, write_unchecked

from tfbridge import (
    CorruptRecordError,
    FeatureError,
    Ragged,
    TFRecordShards,
    Tokens,
    encode_sequence_example,
)
from tfbridge.features.columns import codec, stored


def record(n):
    context = {"id": n, "score": n / 2, "pair": [n, -n], "name": b"\0" * n, "both": [b"a", b"b"]}
    context.update({"tokens": np.arange(n % 4), **({"rare": [0.5]} if n == 8 else {})})
    lists = {"steps": [[n, s] for s in range(n % 3)], "words": [[b"ab"] * s for s in range(n % 4)]}
    return encode_sequence_example(context, lists)


@pytest.fixture
def varied(tmp_path, monkeypatch):
    monkeypatch.setattr("tfbridge.features.scanning._GROUP_BYTES", 500)
    write(tmp_path / "d" / "0", map(record, range(6)), "gzip")
    write(tmp_path / "d" / "1", [])
    write(tmp_path / "d" / "2", map(record, range(6, 10)))
    return tmp_path / "d"


@pytest.fixture
def scans(monkeypatch):
    scanned, scan = [], codec.ColumnCodec.scan
    monkeypatch.setattr(
        codec.ColumnCodec,
        "scan",
        lambda *args, **keywords: scanned.append(1) or scan(*args, **keywords),
    )
    return scanned


@pytest.mark.parametrize("numbers", [range(10), [8, 1, 8, 4]])
def test_every_kind_of_feature(varied, backend, numbers):
    dataset = TFRecordShards(varied, transform=Tokens(4), backend=backend, shuffle=True)
    dataset = dataset.select(numbers).weighted([1] * len(numbers), 3)
    expected = {
        "id": (torch.Tensor, lambda n: n),
        "score": (torch.Tensor, lambda n: n / 2),
        "pair": (torch.Tensor, lambda n: [n, -n]),
        "name": (list, lambda n: b"\0" * n),
        "both": (Ragged, lambda n: [b"a", b"b"]),
        "tokens": (Ragged, lambda n: list(range(n % 4))),
        "rare": (Ragged, lambda n: [0.5] * (n == 8)),
        "steps": (Ragged, lambda n: [[n, s] for s in range(n % 3)]),
        "words": (Ragged, lambda n: [[b"ab"] * s for s in range(n % 4)]),
    }
    for key, (kind, value) in expected.items():
        column, values = dataset.column(key), list(map(value, numbers))
        assert (type(column), plain(column)) == (kind, values), key
        assert dataset.lengths(key).tolist() == [len(v) if type(v) is list else 1 for v in values]
    assert (dataset.column("id").dtype, dataset.lengths("id").dtype) == (torch.int64,) * 2
    assert dataset.column("score").dtype == torch.float32
    assert dataset.lengths("name", in_bytes=True).tolist() == list(numbers)
    words = dataset.lengths("words", in_bytes=True)
    assert words.tolist() == [2 * sum(range(n % 4)) for n in numbers]


def test_each_shard_is_scanned_once_and_kept_beside_its_index(varied, tmp_path, scans):
    def ids(_=None):
        return shards(varied, index_dir=tmp_path / "indexes").column("id").tolist()

    with ThreadPoolExecutor(3) as ranks:
        assert list(ranks.map(ids, range(3))) == [list(range(10))] * 3
    assert (ids(), len(scans)) == (list(range(10)), 3)
    kept = sorted((tmp_path / "indexes").glob("*.column-*"))
    kept[0].write_bytes(kept[0].read_bytes()[:-9] + bytes(9))
    write(varied / "2", map(record, range(7, 11)))
    assert (len(kept), ids(), len(scans)) == (3, [*range(6), *range(7, 11)], 5)


def test_lengths_keep_no_values(tmp_path, cache):
    path = write(tmp_path / "f", [{"tokens": np.arange(10_000)}] * 3)
    assert shards(path).lengths("tokens").tolist() == [10_000] * 3
    assert sum(path.stat().st_size for path in cache.rglob("*.lengths-*")) < 200


def test_keys_that_give_no_column(varied, caplog):
    dataset = shards(varied)
    with pytest.raises(ValueError, match=r"'lable' is in none of the records.*'both', 'id'"):
        dataset.column("lable")
    assert caplog.text.count("sampled records lack the feature 'lable'") == 1
    with pytest.raises(ValueError, match="the name of one stored feature"):
        dataset.column(["id"])
    with pytest.raises(ValueError, match="in_bytes needs a feature of bytes, and 'id' is int64"):
        dataset.lengths("id", in_bytes=True)
    write_unchecked(varied / "3", [{"id": 0.5, "pair": [1, 2]}, {"id": 1.5, "pair": b"x"}])
    with pytest.raises(FeatureError, match=r"found int64 in .*2 and float32 in .*3. A column"):
        shards(varied).column("id")
    with pytest.raises(FeatureError, match=r"3: record 1 .*expected int64, found bytes. A column"):
        shards(varied).lengths("pair")


def test_damage(tmp_path, caplog):
    path = numbered(tmp_path, 9) / "part-0"
    content = bytearray(path.read_bytes())
    content[len(content) // 9 * 4 + 20] ^= 1
    path.write_bytes(content)
    skipping = shards(path, on_error="skip")
    assert skipping.column("id").tolist() == [0, 1, 2, 3, 0, 5, 6, 7, 8]
    assert skipping.lengths("id").tolist() == [1, 1, 1, 1, 0, 1, 1, 1, 1]
    assert "1 damaged record(s)" in caplog.text and "record 4" in caplog.text
    with pytest.raises(CorruptRecordError, match="part-0: record 4 at byte offset"):
        shards(path).column("id")


def test_the_stored_form():
    """The fixture was written by the release that introduced the format. Never regenerate it."""
    directory = ROOT / "tests" / "fixtures" / "column-v1"
    for name, expected in json.loads((directory / "expected.json").read_text()).items():
        data, marks = (
            (directory / name).read_bytes(),
            [bytes.fromhex(expected[k]) for k in ("fingerprint", "name")],
        )
        column = stored.deserialize(*marks, data)
        assert [list(column.kind), *(array.tolist() for array in column[1:])] == expected["column"]
        assert stored.serialize(*marks, column) == data
        assert stored.deserialize(marks[0], bytes(16), data) is None


def test_columns_of_frames(tmp_path):
    def with_tokens(record, _):
        lengths = record["steps/id"] % 1000 % 3
        more = {"ragged_flat_values": np.arange(lengths.sum()), "ragged_row_lengths_0": lengths}
        return {**record, **{f"steps/tokens/{key}": value for key, value in more.items()}}

    step = {**STEP, "tokens": sequence(tensor("int64"))}
    frames = in_order(rlds(tmp_path / "1.0.0", step=step, change=with_tokens), features=["id"])
    frames, numbers = frames.select(range(19, 0, -2)), all_ids()[19:0:-2]
    assert frames.column("id").tolist() == frames.column("steps/id").tolist() == numbers
    assert frames.column("action").tolist() == [[n, -n / 2] for n in numbers]
    assert frames.column("episode_index").tolist() == [n // 1000 for n in numbers]
    assert frames.column("words") == [f"task {n // 1000}".encode() for n in numbers]
    assert frames.column("about/name") == [f"episode {n // 1000}".encode() for n in numbers]
    assert frames.column(FRONT) == [stored_image(FRONT, n) for n in numbers]
    lengths = [n % 1000 % 3 for n in numbers]
    assert frames.lengths("tokens").tolist() == frames.column("tokens").lengths.tolist() == lengths
    assert frames.lengths("action").tolist() == [2] * 10
    assert frames.lengths("words", in_bytes=True).tolist() == [6] * 10


def test_columns_of_standardised_frames(tmp_path):
    function = columns(
        "id", twice=lambda steps: 2 * steps["id"], keep=lambda steps: steps["id"] % 2 == 1
    )
    frames = in_order(rlds(tmp_path / "1.0.0"), episode=function)
    numbers = [n for n in all_ids() if n % 2]
    assert frames.column("twice").tolist() == [2 * n for n in numbers]
    assert frames.column("about/name") == [f"episode {n // 1000}".encode() for n in numbers]
    with pytest.raises(ValueError, match=r"no key 'action'; they have id, twice.*return it from"):
        frames.column("action")
