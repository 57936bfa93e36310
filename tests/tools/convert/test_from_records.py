"""`write_records` on our own datasets, whose features keep their kinds."""

import numpy as np
import pytest
import torch
from converted import examples
from prepared import prepare
from robots import in_order, rlds
from support import (
    contents,
    encoded,
    numbered,
    picture,
    plain,
    serialized,
    shards,
    stored_ids,
    write,
)
from torch.utils.data import DataLoader, Subset

from tfbridge import (
    EncodedImage,
    FeatureList,
    FixedLen,
    IndexedShards,
    Loader,
    Mix,
    RawArray,
    SerializedTensor,
    TFBridgeError,
    TFDSDataset,
    TFRecordShards,
    Tokens,
    VarLen,
    decode_example,
    decode_sequence_example,
    encode_sequence_example,
    read_records,
    write_records,
)

FEATURES = {
    "id": FixedLen((), "int64"),
    "score": FixedLen((), "float32"),
    "matrix": FixedLen((2, 3), "float32"),
    "pair": FixedLen((2,), "int64"),
    "name": FixedLen((), "bytes"),
    "input_ids": VarLen("int64"),
    "weights": VarLen("float32"),
    "words": VarLen("bytes"),
    "raw ids": RawArray((-1,), "int64"),
    "depth": RawArray((2, 2), "uint16"),
    "half": RawArray((2,), "bfloat16"),
    "time": RawArray((), "float64"),
    "tensor": SerializedTensor((2,), "float32"),
    "photo": EncodedImage(),
    "steps": FeatureList("int64", (2,)),
    "ragged steps": FeatureList("float32"),
    "captions": FeatureList("bytes", ()),
    "frames": FeatureList(EncodedImage()),
    "clouds": FeatureList(RawArray((3,), "float16")),
}
COUNT = 9


def stored_record(number):
    context = {
        "id": number,
        "score": number / 8,
        "matrix": np.arange(6.0) + number,
        "pair": [number, -number],
        "name": b"name\0",
        "input_ids": np.arange(number + 1),
        "weights": np.ones(number % 3, np.float32),
        "words": ["a", "b"][: number % 2 + 1],
        "raw ids": np.arange(number + 1).tobytes(),
        "depth": np.full(4, 60000 + number, np.uint16).tobytes(),
        "half": bytes([number, 63, 0, 64]),
        "time": np.float64(1700000050.5 + number).tobytes(),
        "tensor": serialized(np.full(2, number, np.float32)),
        "photo": encoded(picture(8, 12, number)),
        "unread": 1,
    }
    lists = {
        "steps": [[number, step] for step in range(number % 3 + 1)],
        "ragged steps": [[0.5] * (step + 1) for step in range(2)],
        "captions": ["one", "two"],
        "frames": [encoded(picture(8, 8, step), "PNG") for step in range(2)],
        "clouds": [np.full(3, number, np.float16).tobytes()],
        "unread": [[1]],
    }
    return encode_sequence_example(context, lists)


@pytest.fixture(autouse=True)
def source(tmp_path, monkeypatch, forking):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "source", map(stored_record, range(COUNT)))


def same(item):
    return item


def read(paths, features=FEATURES):
    return [plain(example) for example in TFRecordShards(paths, features)]


def joined_subsets():
    indexed = IndexedShards("source", FEATURES)
    return Subset(indexed, range(4)) + Subset(indexed, range(4, COUNT))


WAYS = {
    "a copy": lambda: write_records(TFRecordShards("source", FEATURES), "out/x"),
    "a cached copy": lambda: write_records(TFRecordShards("source", FEATURES, cache=1e7), "out/x"),
    "map": lambda: write_records(TFRecordShards("source", FEATURES), "out/x", map=same),
    "map here": lambda: write_records(
        TFRecordShards("source", FEATURES, batch_size=4), "out/x", map=same, num_workers=0
    ),
    "transform": lambda: write_records(TFRecordShards("source", FEATURES, transform=same), "out/x"),
    "indexed": lambda: write_records(IndexedShards("source", FEATURES), "out/x"),
    "joined subsets": lambda: write_records(joined_subsets(), "out/x"),
    "a loader": lambda: write_records(DataLoader(IndexedShards("source", FEATURES), None), "out/x"),
}


@pytest.mark.parametrize("way", WAYS)
def test_the_same_specs_read_the_result_and_so_do_the_reported_ones(way):
    report = WAYS[way]()
    assert report["records"] == COUNT
    assert read("out") == read("source")
    assert read("out", report["features"]) == read("source", report["features"])
    context, lists = decode_sequence_example(next(read_records("out")))
    assert {*context, *lists} == report["features"].keys() == FEATURES.keys()


def test_a_copy_keeps_stored_bytes_and_absent_keys():
    features = {"photo": EncodedImage(), "other": FixedLen((), "int64", default=7)}
    with pytest.warns(UserWarning, match="none of the sampled records"):
        dataset = TFRecordShards("source", features)
    report = write_records(dataset, "out/x")
    photos = [{"photo": decode_example(payload)["photo"]} for payload in read_records("source")]
    assert list(map(decode_example, read_records("out"))) == photos
    assert report["features"] == features


def test_a_copy_refuses_what_the_dataset_refuses(tmp_path):
    with pytest.raises(TFBridgeError, match=r"source: record 0 .*feature 'idd'"):
        write_records(TFRecordShards("source", {"idd": FixedLen((), "int64")}), "out/x")
    assert contents(tmp_path / "out") == {}


def tokens_of(paths):
    return [
        example["input_ids"].tolist() for example in TFRecordShards(paths, transform=Tokens(16))
    ]


IDS = {"input_ids": VarLen("int64")}


@pytest.mark.parametrize(
    ("make_source", "function"),
    [
        (lambda: TFRecordShards("source", IDS), None),
        (
            lambda: TFRecordShards("source", IDS).indexed(),
            lambda row: {"input_ids": row["input_ids"].int()},
        ),
        (lambda: list(TFRecordShards("source", IDS)), None),
        (lambda: (example for example in TFRecordShards("source", IDS)), None),
        (
            lambda: TFRecordShards("source", FEATURES),
            lambda row: {"input_ids": row["input_ids"] + 0},
        ),
        (
            lambda: TFRecordShards("source", "raw"),
            lambda data: {"input_ids": decode_example(data)["input_ids"]},
        ),
        (
            lambda: read_records("source"),
            lambda data: {"input_ids": decode_example(data)["input_ids"]},
        ),
    ],
)
def test_tokens_reads_ids_that_were_written_back(make_source, function):
    assert write_records(make_source(), "out/x", map=function)["features"] == IDS
    assert tokens_of("out") == tokens_of("source")


def test_the_advice_for_ids_that_are_an_arrays_bytes_works():
    write_records([{"input_ids": np.arange(5, dtype=np.uint16)}], "arrays/x")
    with pytest.raises(
        TFBridgeError, match=r"RawArray.*write_records with types={'input_ids': 'int64'}"
    ):
        tokens_of("arrays")
    arrays = TFRecordShards("arrays", {"input_ids": RawArray(-1, "uint16")})
    write_records(arrays, "out/x", types={"input_ids": "int64"})
    assert tokens_of("out")[0][:5] == [0, 1, 2, 3, 4]


def test_new_keys_are_lists_if_an_example_holds_them_exactly():
    def derive(example):
        ids = example["input_ids"]
        return {"first": ids[:1], "half": ids[:1].half(), "grid": torch.ones(2, 2), "ids": ids * 2}

    assert write_records(TFRecordShards("source", IDS), "out/x", map=derive)["features"] == {
        "first": FixedLen((1,), "int64"),
        "half": RawArray((1,), "float16"),
        "grid": RawArray((2, 2), "float32"),
        "ids": VarLen("int64"),
    }


def test_columns_and_types_apply():
    dataset = TFRecordShards("source", FEATURES)
    options = {"columns": ["raw ids", "steps"], "types": {"raw ids": "int64"}}
    report = write_records(dataset, "out/x", **options)
    assert report["features"] == {"raw ids": VarLen("int64"), "steps": FEATURES["steps"]}


def test_a_pair_of_context_and_lists_is_one_record():
    features = {"id": FEATURES["id"]}, {"steps": FEATURES["steps"]}
    write_records(TFRecordShards("source", features), "out/x", map=same)
    assert read("out", features) == read("source", features)


@pytest.mark.parametrize("features", ["raw", None])
def test_whole_records_are_copied_as_they_are(tmp_path, features):
    path = numbered(tmp_path / "ids", 5)
    report = write_records(TFRecordShards(path, features).select([3, 1]), "out/x")
    payloads = list(read_records(path))
    assert list(read_records("out")) == [payloads[3], payloads[1]]
    assert report["features"] == (features or {"id": VarLen("int64")})


VIEWS = {
    "shuffled": lambda paths: shards(paths, shuffle=True, seed=3),
    "streamed": lambda paths: shards(paths, shuffle="stream", shuffle_window=16),
    "selected": lambda paths: shards(paths).select(np.arange(100) % 3 == 0),
    "weighted": lambda paths: shards(paths).weighted(np.arange(100.0), epoch_size=150),
    "mixed": lambda paths: Mix([shards(paths / "part-0"), shards(paths / "part-1")], [1, 3]),
    "one rank": lambda paths: shards(paths, rank=2, world_size=3, remainder="uneven"),
}


@pytest.mark.parametrize("function", [None, same])
@pytest.mark.parametrize("view", VIEWS)
def test_records_come_in_the_order_of_the_next_epoch(tmp_path, view, function):
    dataset = VIEWS[view](numbered(tmp_path / "ids", 40, 60, compression="gzip"))
    dataset.set_epoch(2)
    write_records(dataset, "out/x", map=function, num_workers=2)
    assert stored_ids("out") == [int(example["id"]) for example in dataset]


@pytest.mark.parametrize("remainder", ["repeat", "drop", "mask"])
def test_batches_and_detected_ranks_neither_add_nor_lose_records(tmp_path, monkeypatch, remainder):
    paths = numbered(tmp_path / "ids", 11)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    write_records(shards(paths, batch_size=4, remainder=remainder), "out/x", num_shards=2)
    assert stored_ids("out") == list(range(11))


@pytest.mark.parametrize("function", [None, same])
def test_damage_is_an_error_or_is_left_out(tmp_path, function):
    path = numbered(tmp_path / "ids", 10) / "part-0"
    data = bytearray(path.read_bytes())
    data[len(data) * 45 // 100] ^= 1
    path.write_bytes(data)
    with pytest.raises(TFBridgeError, match="record 4 "):
        write_records(shards(path), "out/x", map=function)
    dataset = shards(path, on_error="skip")
    write_records(dataset, "out/x", map=function, num_shards=2)
    assert stored_ids("out") == [0, 1, 2, 3, 5, 6, 7, 8, 9]
    assert dataset.num_skipped == 1


@pytest.mark.parametrize("num_workers", [0, 2])
def test_an_exception_names_the_source_record_and_writes_nothing(tmp_path, num_workers):
    paths = numbered(tmp_path / "ids", 30, 30)
    dataset = shards(paths, shuffle=True)
    with pytest.raises(ZeroDivisionError, match=r"while mapping \S+part-1: record 7 at byte"):
        write_records(
            dataset,
            "out/x",
            map=lambda row: {"x": 1 / (int(row["id"]) - 37)},
            num_workers=num_workers,
        )
    assert contents(tmp_path / "out") == {}


def test_the_source_is_never_replaced():
    files = write_records([{"id": 1}, {"id": 2}], "out/x")["files"]
    for dataset in shards("out").select([0]), Mix([shards(files)], [1]), IndexedShards("out"):
        with pytest.raises(ValueError, match="is matched by the input"):
            write_records(dataset, "out/x", overwrite=True)
    assert stored_ids("out") == [1, 2]


def test_batches_are_refused_unless_map_takes_them_apart():
    batched = shards("source", batch_size=4)
    for loader in Loader(batched), DataLoader(batched, None), DataLoader(shards("source"), 4):
        with pytest.raises(ValueError, match=r"loader of batches.*write_batch"):
            write_records(loader, "out/x")
    with pytest.raises(ValueError, match="has map_batches"):
        write_records(batched.map_batches(same), "out/x")
    write_records(Loader(batched), "out/x", map=lambda batch: [{"id": n} for n in batch["id"]])
    assert stored_ids("out") == list(range(COUNT))


def test_packed_rows_are_written_as_lists():
    packed = TFRecordShards("source", transform=Tokens(8)).packed()
    report = write_records(packed, "out/x", columns=["input_ids"])
    assert report["features"] == {"input_ids": FixedLen((8,), "int64")}
    assert [row["input_ids"].tolist() for row in examples(report)] == [
        row["input_ids"].tolist() for row in packed
    ]


def test_frames_become_a_record_each(tmp_path):
    frames = in_order(rlds(tmp_path / "robot"))
    report = write_records(frames, "out/x")
    assert read("out", report["features"]) == [plain(frame) for frame in frames]


@pytest.mark.parametrize("function", [None, same])
def test_the_supervised_keys_of_tfds_keep_their_names(tmp_path, function):
    dataset = TFDSDataset(prepare(tmp_path / "pictures"), shuffle=False)
    features = write_records(dataset, "out/x", map=function)["features"]
    expected = [plain({"image": image, "label": label}) for image, label in dataset]
    assert read("out", features) == expected
