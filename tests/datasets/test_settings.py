"""A setting takes effect, or is refused."""

import copy
import pickle

import pytest
from robots import FRONT, in_order, rlds
from support import ID, encoded, ids, image_records, numbered, picture, shards, write
from torch.utils.data import DataLoader
from torchvision import transforms as T

from tfbridge import ImageNet, Images, IndexedShards, Loader, Mix, TFRecordShards, Tokens


@pytest.fixture
def data(tmp_path):
    return numbered(tmp_path / "data", 21)


def mixed(data, *of_datasets, **options):
    datasets = [shards(data, **settings) for settings in of_datasets]
    return Mix(datasets, [1] * len(datasets), batch_size=4, **options)


@pytest.mark.parametrize(
    "setting", [{"seed": 5}, {"rank": 1, "world_size": 2}, {"remainder": "drop"}]
)
def test_a_mix_takes_what_its_datasets_agree_on(data, setting):
    expected = ids(mixed(data, {}, {}, **setting))
    assert expected != ids(mixed(data, {}, {}))
    assert ids(mixed(data, setting, setting)) == expected
    assert ids(mixed(data, setting, {}, **setting)) == expected


@pytest.mark.parametrize(
    ("first", "second", "options", "message"),
    [
        ({"seed": 1}, {"seed": 2}, {}, r"dataset 0 and dataset 1 differ in seed \(1 and 2\)"),
        ({}, {"seed": 2}, {}, "seed"),
        ({"seed": 1}, {"seed": 1}, {"seed": 0}, "the Mix and dataset 0 differ in seed"),
        ({"rank": 0, "world_size": 2}, {}, {}, "rank=0, world_size=2 and no rank or group"),
        ({"group": "local"}, {}, {"rank": 0, "world_size": 1}, 'and group="local"'),
        ({"remainder": "drop"}, {"remainder": "drop"}, {"remainder": "repeat"}, "the Mix and"),
        ({"remainder": "mask"}, {"remainder": "drop"}, {}, "remainder"),
        ({"on_error": "skip", "max_skipped": 1}, {"on_error": "skip"}, {}, "max_skipped"),
    ],
)
def test_a_mix_refuses_a_conflict(data, first, second, options, message):
    with pytest.raises(ValueError, match=message):
        mixed(data, first, second, **options)


def test_a_mix_keeps_within_its_datasets_limit_on_threads(data):
    assert mixed(data, {"num_threads": 5}, {"num_threads": 3}, {}).rank_info.threads == 3
    assert mixed(data, {"num_threads": 5}, num_threads=7).rank_info.threads == 7


def test_a_state_of_other_weights_does_not_blame_the_files(data):
    def loader(weights):
        return Loader(Mix([shards(data), shards(data)], weights, batch_size=4))

    state = loader([1, 1]).state_dict()
    with pytest.raises(ValueError, match=r"other weights.*\[21, 21\].*\[28, 14\]") as error:
        loader([2, 1]).load_state_dict(state)
    assert "files" not in str(error.value)
    loader([3, 3]).load_state_dict(state)
    del state["mix_counts"]
    with pytest.raises(ValueError, match="other weights, or other data"):
        loader([2, 1]).load_state_dict(state)


def test_assigning_an_argument_is_refused(data):
    dataset = shards(data, batch_size=2)
    for target, names in (
        (dataset, "transform batch_size shuffle seed rank features epoch"),
        (dataset.select([0, 2]), "transform"),
        (IndexedShards(data, ID), "transform target_transform"),
        (Mix([shards(data)], [1]), "weights"),
        (Loader(dataset), "dataset num_workers device batch_size"),
        (Tokens(4), "seq_length pad_id"),
        (Images(T.ToTensor()), "transform"),
    ):
        for name in names.split():
            with pytest.raises(AttributeError, match=f"{name} would have no effect"):
                setattr(target, name, 1)


def test_other_attributes_and_a_subclasss_own_can_be_set(data):
    class Labelled(TFRecordShards):
        def __init__(self, batch_size):
            super().__init__(data, ID, batch_size=batch_size)
            self.batch_size = batch_size

    dataset = Labelled(3)
    dataset.classes = ["cat"]
    assert (dataset.batch_size, copy.deepcopy(dataset).classes) == (3, ["cat"])


def test_a_transform_that_is_edited_between_passes_is_refused(tmp_path):
    path = write(tmp_path / "f", image_records([encoded(picture(20, 20))]))
    transform = T.Compose([T.RandomResizedCrop(8), T.ToTensor()])
    dataset = TFRecordShards(path, transform=Images(transform))
    frames = in_order(rlds(tmp_path / "robot"), features=[FRONT], augment=transform)
    assert next(iter(dataset))[0].shape == next(iter(frames))[FRONT].shape == (3, 8, 8)
    transform.transforms[0].size = 12, 12
    for stale in dataset, frames, Mix([dataset], [1]):
        with pytest.raises(ValueError, match="edited after the dataset was created"):
            next(iter(stale))
    with pytest.raises(ValueError, match="edited after"):  # As for a spawned worker.
        pickle.dumps(dataset)
    assert next(iter(TFRecordShards(path, transform=Images(transform))))[0].shape == (3, 12, 12)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_changes_that_persistent_workers_would_miss_are_refused(tmp_path, method):
    path = write(tmp_path / "f", image_records([encoded(picture(20, 20))]))
    crop, recipe = T.CenterCrop(8), ImageNet(size=8)
    mix = Mix([TFRecordShards(path, transform=each) for each in (Images(crop), recipe)], [1, 1])
    loader = DataLoader(
        mix, None, num_workers=1, persistent_workers=True, multiprocessing_context=method
    )
    assert len(list(loader)) == 2
    recipe.mean = 5
    with pytest.raises(ValueError, match="drop persistent_workers"):
        list(loader)
    crop.size = 4, 4
    with pytest.raises(ValueError, match="edited after"):
        list(loader)
    loader._iterator._shutdown_workers()
