"""`write_records` on the datasets of the real library."""

from pathlib import Path

import datasets
import numpy as np
import pytest
from converted import convert, examples, read_back, stored
from support import encoded, picture, plain

from tfbridge import (
    EncodedImage,
    FixedLen,
    RawArray,
    TFBridgeError,
    TFRecordShards,
    Tokens,
    write_records,
)

pytestmark = pytest.mark.usefixtures("cli")


def test_a_selection_in_its_own_order():
    whole = datasets.Dataset.from_dict({"id": range(50), "input_ids": [[n] * n for n in range(50)]})
    chosen = whole.shuffle(seed=0).filter(lambda row: row["id"] % 3)
    assert read_back(convert(chosen, num_shards=2)) == list(chosen)
    assert read_back(convert(chosen.with_format("torch", ["id"]))) == list(
        chosen.select_columns("id")
    )
    (batch,) = TFRecordShards(
        convert(whole.select([1, 2]))["files"], transform=Tokens(None), batch_size=2
    )
    assert plain(batch["labels"]) == [[1, -100], [2, 2]]


def test_a_transform_is_applied():
    dataset = datasets.Dataset.from_dict({"x": range(100)})
    doubled = dataset.with_transform(lambda rows: {"y": [2 * x for x in rows["x"]]})
    assert read_back(convert(doubled)) == [{"y": 2 * x} for x in range(100)]


def test_images_arrays_and_labels():
    Path("a.jpg").write_bytes(jpeg := encoded(picture(9, 8)))
    image, grid = picture(5, 6), np.arange(12, dtype=np.int16).reshape(2, 2, 3)
    features = {
        "image": datasets.Image(),
        "label": datasets.ClassLabel(names=["cat", "dog"]),
        "grid": datasets.Array2D((2, 3), "int16"),
        "points": datasets.Array2D((None, 3), "float16"),
    }
    columns = {
        "image": ["a.jpg", image],
        "label": [1, 0],
        "grid": grid,
        "points": [grid[0], grid[1, :1]],
    }
    dataset = datasets.Dataset.from_list(
        [dict(zip(columns, row)) for row in zip(*columns.values())], datasets.Features(features)
    )
    report = convert(dataset)
    assert stored(report)[0]["image"] == [jpeg]
    assert report["features"].items() >= {
        ("image", EncodedImage()),
        ("label", FixedLen((), "int64")),
        ("grid", RawArray((2, 3), "int16")),
        ("points", RawArray((-1, 3), "float16")),
    }
    second = examples(report)[1]
    assert np.array_equal(second["image"], image)
    assert plain([second["grid"], second["points"]]) == plain([grid[1], grid[1, :1]])
    dataset.select([1]).to_parquet("saved.parquet")
    assert np.array_equal(examples(convert("saved.parquet"))[0]["image"], image)


def test_a_null_in_an_array_is_refused_with_advice_that_works():
    features = datasets.Features({"x": datasets.Array2D((1, 2), "int32")})
    dataset = datasets.Dataset.from_dict({"x": [[[1, 2]], [[3, None]]]}, features)
    with pytest.raises(TFBridgeError, match=r"row 1: .*holds a null.*x=json"):
        convert(dataset)
    assert stored(convert(dataset, types={"x": "json"}))[1] == {"x": [b"[[3, null]]"]}


def test_splits_are_refused_with_advice():
    dataset = datasets.Dataset.from_dict({"x": [1]})
    with pytest.raises(ValueError, match=r"\['train'\]. If those are splits"):
        write_records(datasets.DatasetDict(train=dataset), "out/x")


@pytest.mark.parametrize("is_stream", [False, True])
def test_a_dataset_or_a_stream_takes_map(is_stream):
    dataset = datasets.Dataset.from_dict({"x": [1, 2, 3]})
    source = dataset.to_iterable_dataset() if is_stream else dataset
    assert stored(convert(source)) == [{"x": [1]}, {"x": [2]}, {"x": [3]}]
    assert stored(convert(source, map=lambda row: [row] * (row["x"] // 3))) == [{"x": [3]}]
