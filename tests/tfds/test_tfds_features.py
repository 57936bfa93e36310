"""What a TFDSDataset yields."""

import resource
import zlib

import numpy as np
import pytest
import torch
from prepared import PICTURES, features_dict, image, node, prepare, sequence, tensor
from support import encoded, image_records, picture, plain, write
from torch.utils.data import DataLoader, default_collate

from tfbridge import (
    CorruptRecordError,
    FeatureError,
    FixedLen,
    ImageNet,
    Ragged,
    TFDSDataset,
    TFRecordShards,
)


@pytest.fixture
def toy(tmp_path):
    return prepare(tmp_path / "toy" / "1.0.0")


@pytest.fixture
def one(tmp_path):
    def opened(declared, records, **options):
        directory = prepare(tmp_path / "1.0.0", declared, {"train": [records]})
        return TFDSDataset(directory, shuffle=False, as_supervised=False, **options)

    return opened


def test_supervised_pairs_and_info(toy, backend):
    dataset = TFDSDataset("toy", toy.parents[1], "test", shuffle=False, backend=backend)
    assert plain(dataset) == [[plain(np.array(picture(6, 8, n))), n % 3] for n in (10, 11, 12)]
    assert type(next(iter(dataset))) is tuple
    assert dataset.info.splits == {"train": 10, "test": 3}
    assert dataset.info.supervised_keys == ("image", "label")
    assert dataset.label_names() == ["0", "1", "2"]
    (toy / "label.labels.txt").write_text("a\nb\n")
    with pytest.raises(CorruptRecordError, match="expected 3 names, found 2"):
        dataset.label_names("label")


def test_nested_supervised_keys(toy):
    inputs = {"dict": {"dict": {"x": {"featureKey": "id"}}}}
    keys = {"tuple": {"items": [inputs, {"featureKey": "label"}, {"featureKey": "id"}]}}
    dataset = TFDSDataset(
        prepare(toy, supervisedKeys=keys), None, "train[4:6]", False, batch_size=2
    )
    assert plain(dataset) == [[{"x": [4, 5]}, [1, 2], [4, 5]]]
    with pytest.raises(ValueError, match=r"no supervised keys\. Pass as_supervised=False"):
        TFDSDataset(prepare(toy, supervisedKeys={}))


@pytest.mark.parametrize("options", [{}, {"batch_size": 4}, {"as_supervised": False}])
def test_read_single_image_follows_the_datasets_epoch(toy, options):
    dataset, reference = TFDSDataset(toy, **options), TFDSDataset(toy, None, "train", True, True, 0)
    pairs, epochs = dataset.read_single_image(), []
    for epoch in 0, 1:
        dataset.set_epoch(epoch)
        reference.set_epoch(epoch)
        epochs.append(plain(pairs))
        assert epochs[-1] == plain(reference)
    assert epochs[0] != epochs[1]


def test_each_pass_has_a_new_order(toy):
    train = TFDSDataset(toy, features=["id"], as_supervised=False)
    assert plain(train) != plain(train)


def test_choosing_and_skipping(toy):
    def first(**options):
        return next(iter(TFDSDataset(toy, shuffle=False, **options)))

    assert plain(first(features=["id"], as_supervised=False)) == {"id": 0}
    assert first(skip_decoding=["image"])[0] == encoded(picture(6, 8, 0), "PNG")
    assert first(features={"id": FixedLen((), "int64")})["id"].dtype == torch.int64
    assert isinstance(first(features="raw"), bytes)
    with pytest.raises(ValueError, match="no feature 'img'; the dataset has id, image, label"):
        first(skip_decoding="img")
    with pytest.raises(ValueError, match="not the supervised keys"):
        first(features=["id"])


def test_a_name_covers_what_is_nested_below_it(one):
    declared = {"a": features_dict(x=tensor("int8"), y=tensor("bool")), "a/z": tensor("int8")}
    records = [{"a/x": 1, "a/y": 1, "a/z": 3}]
    assert plain(one(declared, records, features=["a"])) == [{"a": {"x": 1, "y": True}}]
    assert plain(one(declared, records, features=["a/y", "a/z"])) == [{"a": {"y": True}, "a/z": 3}]


@pytest.mark.parametrize(
    ("feature", "cause"),
    [
        ({**tensor("int64"), "pythonClassName": "mine.Tensor"}, "custom class mine.Tensor"),
        (node("Audio", "audio", dtype="int64", lazyDecode=True), "an audio file"),
        (node("Hologram", "hologram"), "does not know"),
        (tensor("complex64"), "tensor of complex64"),
        (tensor("int64", -1, -1), "do not determine"),
    ],
)
def test_what_cannot_be_decoded_is_an_error_or_given_as_stored(one, feature, cause):
    declared, records = {"id": PICTURES["id"], "x": feature}, [{"id": 1, "x": b"raw"}]
    with pytest.raises(ValueError, match=f"'x' is .*{cause}.*skip_decoding"):
        one(declared, records)
    assert plain(one(declared, records, skip_decoding=["x"])) == [{"id": 1, "x": [b"raw"]}]
    assert plain(one(declared, records, features=["id"])) == [{"id": 1}]


NESTED = sequence(sequence(tensor("int32")))
STEPS = sequence(features_dict(a=tensor("int32"), b=tensor("int32")), "Dataset")


@pytest.mark.parametrize(
    ("feature", "good", "bad", "message"),
    [
        (tensor("int32", 2), {"x": [1, 2]}, {"x": [1]}, r"expected 2 value\(s\), found 1"),
        (tensor("int32"), {"x": 1}, {"y": 1}, r"expected 1 value\(s\), found 0"),
        (tensor("int32", -1, 2), {"x": [1, 2]}, {"x": [1]}, "a multiple of 2"),
        (tensor("int16", 2, encoding="bytes"), {"x": bytes(4)}, {"x": bytes(6)}, "found 6 bytes"),
        (tensor("bool", encoding="zlib"), {"x": zlib.compress(b"\1")}, {"x": b"?"}, "zlib stream"),
        (
            image(6, 8, 3),
            {"x": encoded(picture(6, 8))},
            {"x": encoded(picture(8, 6))},
            r"expected the shape \(6, 8, 3\), found \(8, 6, 3\)",
        ),
        (
            sequence(image(-1, -1, 3)),
            {"x": [encoded(picture(6, 8))] * 3},
            {"x": [encoded(picture(6, 8)), b"junk"]},
            "4 bytes starting b'junk'",
        ),
        (NESTED, {}, {"x/ragged_flat_values": [1, 2], "x/ragged_row_lengths_0": [3, -1]}, "divide"),
        (STEPS, {"x/a": [1], "x/b": [1]}, {"x/a": [1, 2], "x/b": [1]}, "expected 2 steps"),
    ],
)
def test_a_record_that_disagrees_with_its_features_is_placed(one, feature, good, bad, message):
    with pytest.raises((FeatureError, CorruptRecordError), match=f"record 2 .*'x.*{message}"):
        list(one({"x": feature}, [good, good, bad, good]))


def test_a_text_may_be_absent_except_from_a_list(one):
    text = node("Text", "text")
    declared = {"x": text, "about": features_dict(note=text)}
    (batch,) = one(declared, [{"x": "a"}, {"about/note": "b"}, {"x": None}], batch_size=3)
    assert batch == {"x": [b"a", b"", b""], "about": {"note": [b"", b"b", b""]}}
    for feature in tensor("string"), node("Sequence", "sequence", feature=text, length="1"):
        with pytest.raises(FeatureError, match="expected 1 value"):
            list(one({"x": feature}, [{}]))
    with pytest.raises(FeatureError, match="expected 1 value"):
        list(one({"x": text}, [{"x": ["a", "b"]}]))


def test_types_in_a_batch_follow_the_declared_shapes(one):
    png = encoded(picture(6, 8), "PNG")
    declared = {"any": image(-1, -1, 3), "same": image(6, 8, 3), "row": tensor("float16", -1)}
    records = [{"any": png, "same": png, "row": [0.5], "n/ragged_flat_values": [7, 8]}] * 2
    records = [{**record, "n/ragged_row_lengths_0": [0, 2]} for record in records]
    declared.update(n=NESTED, half=tensor("bfloat16", encoding="bytes", optional=True))
    fast = list(one(declared, records, batch_size=2))
    for (batch,) in fast, DataLoader(one(declared, records), 2, num_workers=1):
        assert isinstance(batch["any"], list) and batch["same"].shape == (2, 6, 8, 3)
        assert isinstance(batch["row"], Ragged) and batch["row"].values.dtype == torch.float16
        assert batch["n"].padded(value=-1).tolist() == [[[-1, -1], [7, 8]]] * 2
        assert batch["half"].tolist() == [torch.finfo(torch.bfloat16).min] * 2
    cropped = one(declared, records, batch_size=2, transform=lambda example: example["any"][:2])
    assert next(iter(cropped)).shape == (2, 2, 8, 3)


def test_a_long_episode_crosses_from_a_worker_with_few_descriptors(one):
    dataset = one({"x": STEPS}, [{"x/a": list(range(2000)), "x/b": [7] * 2000}])
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    try:
        (episode,) = DataLoader(dataset, None, num_workers=1, timeout=60)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert type(episode["x"][5]["a"]) is torch.Tensor
    assert plain(default_collate(episode["x"])) == {"a": list(range(2000)), "b": [7] * 2000}


@pytest.mark.parametrize("train", [False, True])
def test_imagenet_finds_its_keys_and_counts_labels_from_0(tmp_path, backend, train):
    images = [encoded(picture(40, 50, seed)) for seed in range(4)]
    records = [{"image": data, "label": n, "file_name": "a"} for n, data in enumerate(images)]
    declared = {
        "file_name": node("Text", "text"),
        "image": image(-1, -1, 3),
        "label": node("ClassLabel", "classLabel", numClasses="5"),
    }
    splits = {"train": [records], "test": [[{**records[0], "label": -1}]]}
    directory = prepare(tmp_path / "5.1.0", declared, splits)
    recipe = ImageNet(train=train, size=32)
    options = {"shuffle": True, "transform": recipe, "batch_size": 4, "backend": backend}
    expected = TFRecordShards(write(tmp_path / "f", image_records(images)), **options)
    assert plain(TFDSDataset(directory, **options)) == plain(expected)
    assert [int(label) for _, label in TFDSDataset(directory, None, "test", transform=recipe)] == [
        -1
    ]
    ((_, label),) = TFDSDataset(directory, None, "train[2:3]", transform=ImageNet(one_hot=True))
    assert label.tolist() == [0, 0, 1, 0, 0]
    ((_, label),) = TFDSDataset(directory, None, "train[2:3]", transform=ImageNet(label_offset=1))
    assert label == 1
