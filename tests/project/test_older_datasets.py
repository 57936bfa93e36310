"""Datasets of every kind still open, as they were pickled before the pipeline had stages.

Such a pickle is often a small part of a checkpoint. Commit 39f1e72 wrote the fixtures with `pin`.
"""

import os
import pickle
import shutil
import sys
from pathlib import Path

import pytest
from released_datasets import FIXTURES as FIRST_FIXTURES
from released_datasets import SHARD, SHARD_TIME, jitter, labels_and_sizes, shuffled
from support import ID, plain
from torch.nn import Identity

from tfbridge import (
    Frames,
    ImageNet,
    Images,
    IndexedShards,
    Loader,
    Mix,
    TFDSDataset,
    TFRecordShards,
    Tokens,
)

FIXTURES = FIRST_FIXTURES.parent / "datasets-0.2"
EPISODES = "/proc/self/cwd/episodes"

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="the pickles name a path in /proc"),
    pytest.mark.filterwarnings("ignore:Images runs"),
]


def upside_down(image):
    return image.rotate(180)


def on_device(value):
    return TFRecordShards(SHARD, transform=ImageNet(size=4, on_device=value))


DATASETS = {
    "all-keys": lambda: shuffled(cache=1 << 20, on_error="skip", max_skipped=3),
    "cached": lambda: shuffled(ID, transform=jitter, cache=1 << 20),
    "python-steps": lambda: shuffled(transform=Images(upside_down, keep=["id"]), cache=1 << 20),
    "mapped": lambda: shuffled(transform=Images(Identity())).map_batches(labels_and_sizes, True),
    "tokens": lambda: shuffled(transform=Tokens(None)).bucketed(range(32)),
    "device-mix": lambda: Mix([on_device("normalize")] * 2, [1, 2], batch_size=8),
    "function-mix": lambda: Mix([TFRecordShards(SHARD, ID, transform=jitter)], [1], batch_size=8),
    "tfds": lambda: TFDSDataset(EPISODES, as_supervised=False, batch_size=2),
}


def copy_data(directory):
    shutil.copy(FIRST_FIXTURES / "records", directory)
    shutil.copytree(FIRST_FIXTURES.parent / "frames-v1", directory / "episodes")
    for path in directory.rglob("*"):
        os.utime(path, (SHARD_TIME, SHARD_TIME))


@pytest.fixture(autouse=True)
def beside_the_data(tmp_path, monkeypatch):
    copy_data(tmp_path)
    monkeypatch.chdir(tmp_path)


def unpickled(name):
    return pickle.loads((FIXTURES / f"{name}.pickle").read_bytes())


@pytest.mark.parametrize("name", DATASETS)
def test_a_loader_gives_what_a_new_one_does(name):
    expected = plain(list(Loader(DATASETS[name]())))
    assert plain(list(unpickled(name))) == expected
    assert plain(list(pickle.loads(pickle.dumps(unpickled(name))))) == expected


def test_a_dataset_by_number():
    assert plain(unpickled("indexed")[3]) == plain(IndexedShards(SHARD, ID)[3])


def test_a_recipe_that_decoded_on_the_device_now_does_so_on_the_host():
    found = TFRecordShards(SHARD, transform=unpickled("decode-on-device"))
    assert plain(list(found)) == plain(list(on_device(None)))


def test_what_cannot_be_upgraded_opens_and_says_what_to_do():
    frames, weights = unpickled("frames")
    with pytest.raises(ValueError, match=r"pickled by an earlier tfbridge.*Create it again"):
        len(frames)
    assert weights == [1, 2]


def test_datasets_with_labels_from_before_targets_still_open():
    """Commit 4f1ce7f wrote this fixture, in the way of `pin`."""
    imagenet, images = unpickled("labelled")
    assert plain(list(imagenet)) == plain(list(Loader(shuffled(transform=ImageNet(size=4)))))
    with pytest.raises(ValueError, match=r"pickled by another tfbridge.*Create it again"):
        list(images)


def test_new_pickles_name_only_the_package():
    batch = next(iter(TFRecordShards(SHARD, batch_size=2)))
    example = next(iter(TFRecordShards(SHARD)))
    recipes = ImageNet(keep=ID), Images(Identity(), keep=ID), Tokens(4)
    assert b"tfbridge." not in pickle.dumps((batch, example, recipes))


def pin(directory):
    """Write the fixtures, with `directory` as an empty working directory."""
    copy_data(Path(directory))
    os.chdir(directory)
    os.environ["TFBRIDGE_CACHE"] = "/proc/self/cwd/cache"
    pinned = {name: Loader(make()) for name, make in DATASETS.items()}
    pinned["indexed"] = IndexedShards(SHARD, ID)
    pinned["decode-on-device"] = ImageNet(size=4, on_device="decode")
    pinned["frames"] = Frames(EPISODES, resize=4, cache=1 << 20), [1, 2]
    FIXTURES.mkdir()
    for name, value in pinned.items():
        (FIXTURES / f"{name}.pickle").write_bytes(pickle.dumps(value, 4))
