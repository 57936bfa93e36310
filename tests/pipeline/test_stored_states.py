"""States and orders that users have stored must mean the same in every release.

The fixtures were written by the release that introduced their format. Never regenerate them.
"""

import json
import random

import pytest
from support import ROOT, epoch_steps, ids, shards

from tfbridge import ImageNet, Loader, Mix, TFRecordShards
from tfbridge.plan.schedule import EpochPlan, Schedule

FIXTURES = ROOT / "tests" / "fixtures" / "state-v1"
DATA = FIXTURES / "part-*"


def stored(name):
    return json.loads((FIXTURES / f"{name}.json").read_text())


def test_a_loader_state():
    state = stored("loader")
    loader = Loader(shards(DATA, batch_size=5, shuffle=True, seed=7))
    loader.load_state_dict(state)
    assert (loader.epoch, loader.step) == (2, 2)
    assert ids(loader) == stored("orders")["epochs"][2][8:]


def test_the_state_that_stateful_dataloader_keeps():
    batches = iter(shards(DATA, batch_size=4, shuffle=True, seed=7))
    batches.load_state_dict(stored("iterator"))
    assert ids(batches) == stored("orders")["epochs"][2][8:]


def test_orders():
    for epoch, order in enumerate(stored("orders")["epochs"]):
        assert epoch_steps(DATA, epoch, batch_size=23, seed=7) == [order]
    plan = EpochPlan(Schedule(1_281_167, 8, "repeat", 5, 16), True, 0, 89)
    assert plan.indices(range(10_000, 10_001)).records.tolist() == stored("orders")["large"]


@pytest.mark.parametrize("remainder", ["repeat", "drop", "mask", "uneven"])
def test_each_ranks_last_step(remainder):
    options = {"batch_size": 4, "remainder": remainder, "world_size": 5, "shuffle": True, "seed": 7}
    for rank, expected in enumerate(stored("orders")["last steps"][remainder]):
        *_, last = shards(DATA, rank=rank, **options)
        assert ids([last[0] if remainder == "mask" else last]) == expected


def test_augmentations(backend):
    expected = stored("augmentations")
    draws = shards(DATA, transform=lambda _: random.random(), seed=7)
    recipe = ImageNet(train=True, size=2, dtype="uint8")
    crops = TFRecordShards(DATA, transform=recipe, seed=7, backend=backend)
    for dataset in draws, crops:
        dataset.set_epoch(2)
    assert list(draws) == expected["draws"]
    assert [image[:2].flatten().tolist() for image, _ in crops] == expected["crops"]


def streams():
    options = {"shuffle": "stream", "shuffle_window": 6, "batch_size": 2, "seed": 7}
    sources = [shards(DATA), shards(DATA)]
    return {
        "stream": lambda **placement: shards(DATA, **options, **placement),
        "mix": lambda **placement: Mix(sources, [3, 1], batch_size=2, seed=7, **placement),
        "streamed mix": lambda **placement: Mix(sources, [3, 1], **options, **placement),
    }


@pytest.mark.parametrize("kind", ["stream", "mix", "streamed mix"])
def test_streams_and_mixes_saved_on_3_ranks_and_resumed_on_2(kind):
    expected = stored("streams")[kind]
    for rank, rest in enumerate(expected["rest"]):
        loader = Loader(streams()[kind](rank=rank, world_size=2))
        loader.load_state_dict(expected["state"])
        assert ids(loader) == rest
