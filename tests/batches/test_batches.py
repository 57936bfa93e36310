"""The values in a batch, which are the same whoever does the batching."""

import multiprocessing
import pickle

import pytest
import torch
from support import drained, write
from torch.utils.data import DataLoader

from tfbridge import (
    FeatureError,
    FixedLen,
    Ragged,
    TFRecordShards,
    VarLen,
    decode_sequence_example,
    encode_sequence_example,
)

RECORDS = [
    {"n": 1, "grid": [1.0, 2.0, 3.0, 4.0], "name": b"a\0\0", "pair": [b"x", b""], "ids": [1, 2]},
    {"grid": [5.0, 6.0, 7.0, 8.0], "name": b"", "pair": [b"y", b"z"], "ids": [], "tags": [b"t"]},
    {"n": -(2**63), "grid": [0.5] * 4, "name": b"\0", "pair": [b"", b""], "ids": [3], "tags": None},
]
FEATURES = {
    "n": FixedLen((), "int64", default=7),
    "grid": FixedLen((2, 2), "float32"),
    "name": FixedLen((), "bytes"),
    "pair": FixedLen((2,), "bytes"),
    "ids": VarLen("int64"),
    "tags": VarLen("bytes"),
}


@pytest.fixture(params=["fast", "fast with a transform", "familiar", "familiar with a worker"])
def batches(request, tmp_path, backend):
    def read(records, features, size):
        path = write(tmp_path / "f", records)
        if "fast" in request.param:
            transform = (lambda example: example) if "transform" in request.param else None
            options = {"batch_size": size, "transform": transform, "backend": backend}
            return list(DataLoader(TFRecordShards(path, features, **options), None))
        dataset = TFRecordShards(path, features, backend=backend)
        workers = {"num_workers": 1} if "worker" in request.param else {}
        if workers and backend == "tensorflow":  # It is running here, so a fork would refuse.
            multiprocessing.set_forkserver_preload(["tensorflow", "tfbridge.datasets.shards"])
            workers["multiprocessing_context"] = "forkserver"
        return drained(DataLoader(dataset, size, **workers))

    return read


def rows(ragged):
    assert type(ragged) is Ragged
    return [row if isinstance(row, list) else row.tolist() for row in ragged]


@pytest.mark.slow
def test_every_kind_of_feature(batches):
    (batch,) = batches(RECORDS, FEATURES, 3)
    assert type(batch) is dict
    assert list(batch) == list(FEATURES)
    assert batch["n"].equal(torch.tensor([1, 7, -(2**63)]))
    assert batch["grid"].dtype == torch.float32
    assert batch["grid"].equal(torch.tensor([r["grid"] for r in RECORDS]).reshape(3, 2, 2))
    assert batch["name"] == [b"a\0\0", b"", b"\0"]
    assert batch["pair"] == [record["pair"] for record in RECORDS]
    assert rows(batch["ids"]) == [[1, 2], [], [3]]
    assert type(batch["ids"].values) is torch.Tensor
    assert rows(batch["tags"]) == [[], [b"t"], []]


def test_rows_of_equal_length_stay_ragged(batches):
    (batch,) = batches([{"ids": [1, 2]}, {"ids": [3, 4]}], {"ids": VarLen("int64")}, 2)
    assert rows(batch["ids"]) == [[1, 2], [3, 4]]


def test_without_features_every_batch_has_every_key(batches):
    first, second = batches([{"a": 1}, {"b": b"x", "c": None}, {"a": [2, 3]}], None, 2)
    assert {key: rows(value) for key, value in first.items()} == {
        "a": [[1], []],
        "b": [[], [b"x"]],
        "c": [[], []],
    }
    assert {key: rows(value) for key, value in second.items()} == {
        "a": [[2, 3]],
        "b": [[]],
        "c": [[]],
    }


def test_without_features_a_rare_key_is_kept(batches):
    *_, last = batches([{"a": 1}] * 1101 + [{"a": 2, "rare": 0.5}], None, 100)
    assert rows(last["rare"]) == [[], [0.5]]


def test_a_record_that_does_not_fit_is_named(batches):
    with pytest.raises(FeatureError, match=r"f: record 3 at byte offset \d+: feature 'grid'.*4.*3"):
        batches([*RECORDS, {**RECORDS[0], "grid": [1.0] * 3}], FEATURES, 2)


def test_rows_that_the_user_pads_are_stacked(tmp_path):
    def pad(example):
        return torch.nn.functional.pad(example["ids"], (0, 2 - len(example["ids"])))

    dataset = TFRecordShards(write(tmp_path / "f", RECORDS), FEATURES, transform=pad)
    (batch,) = DataLoader(dataset, 3)
    assert type(batch) is torch.Tensor
    assert batch.tolist() == [[1, 2], [0, 0], [3, 0]]


def test_sequence_examples_are_read_raw(tmp_path):
    path = write(tmp_path / "f", [encode_sequence_example({"n": 1}, {"steps": [[1], [2, 3]]})])
    with pytest.warns(UserWarning, match="only their context"):
        TFRecordShards(path)
    ((context, lists),) = TFRecordShards(path, "raw", transform=decode_sequence_example)
    assert context["n"].tolist() == [1]
    assert [step.tolist() for step in lists["steps"]] == [[1], [2, 3]]


class TestRagged:
    numbers = Ragged(torch.tensor([1, 2, 3, 4]), torch.tensor([3, 0, 1]))
    words = Ragged([b"a", b"b", b"c"], torch.tensor([1, 2]))

    def test_rows(self):
        assert self.numbers[-1].tolist() == [4]
        assert rows(self.numbers[1:]) == [[], [4]]
        assert rows(pickle.loads(pickle.dumps(self.words))) == [[b"a"], [b"b", b"c"]]
        with pytest.raises(IndexError, match="row 3"):
            self.numbers[3]

    def test_padded(self):
        assert self.numbers.padded().tolist() == [[1, 2, 3], [0, 0, 0], [4, 0, 0]]
        assert self.numbers.padded(4, -1)[2].tolist() == [4, -1, -1, -1]
        assert self.words.padded() == [[b"a", b""], [b"b", b"c"]]

    def test_padding_cuts_a_row_only_when_asked(self):
        with pytest.raises(ValueError, match="row 0 has 3 values"):
            self.numbers.padded(2)
        assert self.numbers.padded(2, truncate=True).tolist() == [[1, 2], [0, 0], [4, 0]]

    def test_to(self):
        halves = self.numbers.to(torch.half)
        assert (halves.values.dtype, halves.lengths.dtype) == (torch.half, torch.int64)
        assert self.numbers.to("meta").values.is_meta
        assert self.words.to("meta").lengths.is_meta

    @pytest.mark.cuda
    def test_pin_memory(self):
        pinned = self.numbers.pin_memory()
        assert pinned.values.is_pinned()
        assert rows(pinned) == rows(self.numbers)
