from pathlib import Path

import pytest
import torch
from support import plain, run
from torch.utils.data import DataLoader

from tfbridge import ImageNet, TFDSDataset, decode_example, decode_image, read_records


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["python", "numba"])
def test_values_and_splits_are_those_of_tfds_without_tensorflow(shared_data, backend):
    finished = run(Path(__file__).with_name("match_expected.py"), shared_data / "tfds", backend)
    assert finished.stdout == "354 57\n"


@pytest.mark.parametrize("name", ["shapes", "photos", "kinds", "episodes"])
def test_every_way_of_batching_gives_the_same(shared_data, name):
    def opened(**options):
        return TFDSDataset(
            name, shared_data / "tfds", shuffle=False, as_supervised=False, **options
        )

    def kinds(item):
        return {k: kinds(v) for k, v in item.items()} if isinstance(item, dict) else type(item)

    fast = list(opened(batch_size=4, cache=None))
    others = DataLoader(opened(), 4), DataLoader(opened(batch_size=4), None, num_workers=1)
    for batches in *map(list, others), list(opened(batch_size=4, transform=dict)):
        assert plain(batches) == plain(fast)
    assert list(map(kinds, others[0])) == list(map(kinds, fast))


@pytest.mark.slow
def test_a_dataset_from_before_features_json(shared_data):
    root = shared_data / "public" / "tfds-larq-flowers"
    dataset = TFDSDataset("dummy_oxford_flowers102", root, "train", shuffle=False)
    stored = map(decode_example, read_records(list(root.rglob("*.tfrecord-*"))))
    expected = [[decode_image(record["image"][0]), record["label"][0]] for record in stored]
    assert plain(dataset) == plain(expected)
    assert dataset.info.features == ["file_name", "image", "label"]
    ((images, labels),) = TFDSDataset(dataset.info.directory, transform=ImageNet(), batch_size=4)
    assert images.shape == (4, 3, 224, 224) and torch.equal(labels, torch.zeros(4).long())


def test_metadata_without_shards_says_what_is_missing(shared_data):
    with pytest.raises(
        FileNotFoundError, match=r"c4_builder-train.tfrecord-00000-of-00008 is miss"
    ):
        TFDSDataset("c4/en", shared_data / "public" / "tfds-metadata-only", "train")
