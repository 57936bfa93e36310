"""What users try first when they lack a feature, and the advice that they get."""

import numpy as np
import pytest
import torch
from support import delimited, numbered, plain, shards, write
from torch.utils.data import DataLoader

from tfbridge import FeatureError, FeatureList, FixedLen, ImageNet, Ragged, TFRecordShards, VarLen


@pytest.fixture
def six(tmp_path):
    return numbered(tmp_path, 6)


def without_two(example):
    return None if example["id"] == 2 else int(example["id"])


def test_none_points_to_select(six):
    batched = shards(six, transform=without_two, batch_size=3)
    for loader in batched, DataLoader(shards(six, transform=without_two), 3):
        with pytest.raises(FeatureError, match=r"record 2 .*found None.*dataset\.select"):
            list(loader)
    assert plain(batched.select(batched.column("id") != 2)) == [[0, 1, 3], [4, 5]]


def test_programs_that_leave_none_out_themselves_go_on(six, recwarn):
    def collate(examples):
        return [example for example in examples if example is not None]

    unbatched = shards(six, transform=without_two)
    assert list(DataLoader(unbatched, 6, collate_fn=collate)) == [[0, 1, 3, 4, 5]]
    assert list(shards(six, transform=without_two, batch_size=6, collate_fn=collate)) == [
        [0, 1, 3, 4, 5]
    ]
    assert not recwarn
    with pytest.warns(UserWarning, match=r"dataset\.select"):
        assert list(unbatched) == [0, 1, None, 3, 4, 5]


@pytest.mark.parametrize(
    "make", [torch.arange, np.arange, lambda n: list(range(n)), lambda n: [b"x"] * n]
)
def test_unequal_lengths_point_to_ragged_rows(six, make):
    def transform(example, mark=lambda value: value):
        return example["id"], {"tokens": mark(make(int(example["id"])))}

    message = r"record 1 .*result\[1\]\['tokens'\]: .*\(0,\).*found \(1,\).*Ragged\.row"
    with pytest.raises(FeatureError, match=message):
        list(shards(six, transform=transform, batch_size=6))
    options = {"transform": lambda example: transform(example, Ragged.row)}
    for ((_, batch),) in (
        shards(six, batch_size=6, **options),
        DataLoader(shards(six, **options), 6),
    ):
        assert isinstance(batch["tokens"], Ragged)
        assert plain(batch["tokens"]) == [plain(make(n)) for n in range(6)]
        assert getattr(batch["tokens"].values, "dtype", torch.int64) == torch.int64


def test_other_unequal_shapes(six):
    with pytest.raises(FeatureError, match=r"found \(3, 1\). Resize or pad"):
        list(
            shards(six, transform=lambda example: torch.zeros(3, int(example["id"])), batch_size=2)
        )
    with pytest.raises(ValueError, match="needs a tensor, an array or a list, not 3"):
        Ragged.row(3)


MESSAGES = {
    # As Waymo's Frame: a context that has a name, a time, and camera images.
    "nested": delimited(1, delimited(1, b"segment-1")) + b"\x10\x07" + delimited(4, b"jpeg" * 200),
    "a string": delimited(1, b"chr1" * 200),
    "numbers alone": b"\x18\x01\x25abcd" * 100,
}
READINGS = [
    {"features": {"id": FixedLen((), "int64")}},
    {"features": {"id": VarLen("int64")}},
    {"features": {"id": FeatureList("int64")}},
    {"features": None},
]


@pytest.mark.parametrize("name", MESSAGES)
def test_other_messages_point_to_raw_and_are_never_skipped(tmp_path, name, backend):
    path = write(tmp_path / "f", [{"id": 1}, MESSAGES[name]])
    options = {"on_error": "skip", "backend": backend, "batch_size": 2}
    for reading in READINGS:
        with pytest.raises(FeatureError, match=r'record 1 .*another protobuf.*features="raw"'):
            list(TFRecordShards(path, **reading, **options))
    with pytest.raises(FeatureError, match=r"another protobuf.*read_records"):
        list(TFRecordShards(path, transform=ImageNet(), **options))
    with pytest.raises(FeatureError, match="another protobuf"):
        TFRecordShards(path, "raw", **options).column("id")
    assert next(iter(TFRecordShards(path, "raw", **options)))[1] == MESSAGES[name]


def test_real_messages_of_other_kinds(shared_data):
    public = shared_data / "public"
    for path in [*(public / "nucleus").iterdir(), *(public / "tensorboard-events").iterdir()]:
        for reading in READINGS:
            with pytest.raises(FeatureError, match='features="raw"'):
                list(TFRecordShards(path, **reading, on_error="skip"))
