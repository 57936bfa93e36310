"""`Loader.stats`, the ranges for torch.profiler, and the warning about a loop that waits."""

import logging

import pytest
import torch
import torchvision.transforms as v1
from support import encoded, image_records, numbered, picture, shards, write
from torch.utils.data import DataLoader

from tfbridge import ImageNet, Images, Loader, TFRecordShards
from tfbridge.images.augment.augmenter import Augmenter

STAGES = ["read", "decode", "transform", "map_batches", "copy"]


@pytest.fixture
def data(tmp_path):
    return numbered(tmp_path, 40)


@pytest.fixture
def images(tmp_path):
    return write(tmp_path / "f", image_records([encoded(picture(60, 80))] * 16))


def taking(slow_down, seconds):
    """Return a function of a batch or a sample that seems to take so long."""
    return lambda item: slow_down.pass_time(seconds) or item


def test_before_any_pass(data):
    assert Loader(shards(data, batch_size=4)).stats() == {
        "batches": 0,
        "seconds": 0,
        "wait_share": 0,
        "stages": dict.fromkeys(STAGES, 0),
        "bottleneck": None,
    }


def test_they_follow_the_current_pass_and_stay_after_it(data):
    loader = Loader(shards(data, batch_size=4))
    for _ in range(2):
        assert [loader.stats()["batches"] for _ in loader] == list(range(1, 11))
        assert loader.stats()["batches"] == 10


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("recipe", [ImageNet(size=32), Images(v1.RandomResizedCrop(32))])
def test_the_fused_kernels_count_for_each_stage(images, recipe, workers, device):
    loader = Loader(TFRecordShards(images, transform=recipe, batch_size=4), workers, device)
    list(loader)
    busy = [stage for stage, seconds in loader.stats()["stages"].items() if seconds > 0]
    assert busy == ["read", "decode", "transform", "copy"]


def test_the_wait_is_the_time_in_next(data, slow_down):
    loader = Loader(shards(data, batch_size=4).map_batches(taking(slow_down, 100)))
    for _ in loader:
        slow_down.pass_time(300)
    stats = loader.stats()
    assert stats["seconds"] == pytest.approx(4000, abs=50)
    assert stats["wait_share"] == pytest.approx(0.25, abs=0.01)
    assert stats["stages"]["map_batches"] == pytest.approx(1000, abs=50)
    assert stats["bottleneck"] == "map_batches"


@pytest.mark.parametrize("workers", [0, 2])
def test_a_slow_python_transform_is_found_in_any_process(data, slow_down, workers):
    loader = Loader(shards(data, transform=taking(slow_down, 100), batch_size=4), workers)
    list(loader)
    assert loader.stats()["stages"]["transform"] == pytest.approx(4000, abs=50)
    assert loader.stats()["bottleneck"] == "transform"


def test_slow_decoding_is_found(images, slow_down):
    slow_down(Augmenter, "from_encoded", 100)
    loader = Loader(TFRecordShards(images, transform=Images(v1.CenterCrop(9)), batch_size=4))
    list(loader)
    assert loader.stats()["bottleneck"] == "decode"


@pytest.mark.parametrize("load", [Loader, lambda dataset: DataLoader(dataset, batch_size=None)])
@pytest.mark.parametrize(("step_seconds", "num_warnings"), [(2, 1), (4, 0)])
def test_a_loop_that_waits_over_a_quarter_of_a_minute_is_told_once(
    data, slow_down, caplog, load, step_seconds, num_warnings
):
    loader = load(shards(data, batch_size=4).map_batches(taking(slow_down, 1)))
    with caplog.at_level(logging.WARNING, "tfbridge"):
        for epoch in range(8):
            assert epoch > 1 or not caplog.messages  # No minute has passed.
            loader.dataset.set_epoch(epoch)
            for _ in loader:
                slow_down.pass_time(step_seconds)
    assert len(caplog.messages) == num_warnings
    for message in caplog.messages:
        assert "slowest stage is map_batches" in message and "on_threads=True" in message


def test_the_profiler_shows_named_ranges(data):
    loader = Loader(shards(data, batch_size=4).map_batches(lambda batch: batch))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        list(loader)
    names = [event.name for event in profile.events()]
    assert names.count("tfbridge.map_batches") == 10
    assert "tfbridge.wait" in names
