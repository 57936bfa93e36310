"""Datasets whose batches, states and pickles are pinned in tests/fixtures/datasets-0.1.

`pin()` wrote that folder, under tfbridge 0.1.0. A pickled dataset holds the absolute path and
the time of each shard, so shards are reached through the working directory, and get a fixed time.
"""

import itertools
import json
import os
import pickle
import random
import shutil
from pathlib import Path

from support import ID, encoded, picture, plain, write
from torch.nn import Identity

import tfbridge
from tfbridge import ImageNet, Images, Loader, Mix, TFRecordShards, Tokens

FIXTURES = Path(__file__).parent / "fixtures" / "datasets-0.1"
SHARD = "/proc/self/cwd/records"
SHARD_TIME = 1_700_000_000
EPOCHS = 2, 0, 0, 7
SAVED_EPOCH = 4
PICKLED_EPOCH = 5


def jitter(example):
    return int(example["id"]) + random.random()


def shuffled(features=None, **options):
    return TFRecordShards(SHARD, features, batch_size=4, shuffle=True, **options)


def labelled(recipe):
    return shuffled(transform=recipe).map_batches(labels_and_sizes)


def labels_and_sizes(batch):
    """Pixels have fixtures of their own."""
    images, labels = batch
    return labels, list(images.shape)


DATASETS = {
    "rank": lambda: shuffled(ID, seed=3, rank=1, world_size=2),
    "stream": lambda: TFRecordShards(SHARD, ID, batch_size=4, shuffle="stream", shuffle_window=8),
    "function": lambda: shuffled(ID, transform=jitter),
    "mix": lambda: Mix([TFRecordShards(SHARD, ID)] * 2, [3, 1], batch_size=8, seed=2),
    "view": lambda: shuffled(ID).select(range(0, 32, 2)).weighted(range(1, 17)),
    "tokens": lambda: shuffled(transform=Tokens(4, eos_id=2)),
    "imagenet": lambda: labelled(ImageNet(train=True, size=8)),
    "images": lambda: labelled(Images(Identity())),
}


def chosen_epochs(dataset, loader):
    """The batches of a program that calls set_epoch before each pass."""
    passes = []
    for epoch in EPOCHS:
        dataset.set_epoch(epoch)
        passes.append(plain(list(loader)))
    return passes


def two_passes(loader):
    return [plain(list(loader)) for _ in range(2)]


def as_json(value):
    return json.loads(json.dumps(value))


def pin():
    assert tfbridge.__version__ == "0.1.0"
    FIXTURES.mkdir()
    os.chdir(FIXTURES)
    os.environ["TFBRIDGE_CACHE"] = "/proc/self/cwd/cache"
    image = encoded(picture(8, 8), "PNG")
    records = (
        {"id": n, "input_ids": [n % 5, 2, n], "image/encoded": image, "image/class/label": n + 1}
        for n in range(32)
    )
    os.utime(write("records", records), (SHARD_TIME, SHARD_TIME))
    lines = []
    for name, make in DATASETS.items():
        saved = Loader(make())
        saved.set_epoch(SAVED_EPOCH)
        list(itertools.islice(saved, 2))
        resumed = Loader(make())
        resumed.load_state_dict(saved.state_dict())
        dataset = make()
        dataset.set_epoch(PICKLED_EPOCH)
        Path(f"{name}.pickle").write_bytes(pickle.dumps((resumed, dataset), 4))
        expected = {
            "state": saved.state_dict(),
            "resumed": two_passes(resumed),
            "pickled": plain(list(dataset)),
            "chosen": chosen_epochs(dataset, dataset),
        }
        lines.append(f"{json.dumps(name)}: {json.dumps(expected)}")
    Path("expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    shutil.rmtree("cache")
