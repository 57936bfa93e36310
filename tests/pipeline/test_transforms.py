import random
import sys
import threading

import numpy as np
import pytest
import torch
from support import encoded, image_records, numbered, picture, shards, write
from torch.utils.data import DataLoader

from tfbridge import CorruptRecordError, FixedLen, decode_image


def draws():
    return random.random(), float(np.random.random()), torch.rand(()).item()


def with_draws(example):
    return torch.tensor([example["id"], *draws()], dtype=torch.float64)


@pytest.fixture
def data(tmp_path):
    return numbered(tmp_path, 12)


def test_random_draws_depend_on_seed_epoch_and_record_alone(data):
    def by_id(epoch=0, workers=0, **options):
        dataset = shards(data, transform=with_draws, **options)
        dataset.set_epoch(epoch)
        loader = DataLoader(dataset, None if "batch_size" in options else 5, num_workers=workers)
        return {row[0]: row[1:] for batch in loader for row in batch.tolist()}

    expected = by_id()
    assert by_id(workers=2) == by_id(batch_size=5, shuffle=True) == expected
    assert by_id(rank=1, world_size=3).items() < expected.items()
    runs = expected, by_id(epoch=1), by_id(seed=1)
    assert len({value for run in runs for row in run.values() for value in row}) == 3 * 12 * 3


@pytest.mark.parametrize("batch_size", [None, 5])
def test_the_training_loops_generators_are_left_alone(data, batch_size):
    def loop(items):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        return [draws() for _ in items]

    dataset = shards(data, transform=with_draws, batch_size=batch_size)
    assert loop(dataset) == loop(range(len(dataset)))


def test_a_transform_runs_in_the_iterating_thread(data):
    dataset = shards(data, transform=lambda _: threading.get_ident(), num_threads=4)
    assert set(dataset) == {threading.get_ident()}


def test_collate_fn_gets_transformed_examples_and_repeatable_draws(data):
    dataset = shards(
        data,
        transform=lambda example: int(example["id"]),
        collate_fn=lambda items: (items, draws()),
        batch_size=8,
    )
    first, second = dataset
    assert (first[0], second[0]) == (list(range(8)), list(range(8, 12)))
    assert first[1] != second[1]
    dataset.set_epoch(0)
    assert list(dataset) == [first, second]


def test_torchvision_v2(tmp_path, forking):
    from torchvision.transforms import v2

    path = write(tmp_path / "f", image_records([encoded(picture(30, 40))] * 6))
    augment = v2.Compose([v2.ToImage(), v2.RandomResizedCrop(8), v2.ColorJitter(0.5)])
    dataset = shards(
        path,
        {"image/encoded": FixedLen((), "bytes")},
        transform=lambda example: augment({"image": decode_image(example["image/encoded"])}),
    )
    alone = torch.stack([item["image"] for item in dataset])
    dataset.set_epoch(0)
    in_workers = torch.stack([item["image"] for item in DataLoader(dataset, None, num_workers=2)])
    assert alone.shape == (6, 3, 8, 8)
    assert alone.equal(in_workers)
    assert len(alone.unique(dim=0)) == 6


def test_an_error_in_a_transform_keeps_its_type_and_names_the_record(data):
    with pytest.raises(CorruptRecordError, match="part-0: record 0 "):
        list(shards(data, "raw", transform=decode_image))
    with pytest.raises(ZeroDivisionError) as caught:
        list(shards(data, transform=lambda example: 1 / (int(example["id"]) - 5), batch_size=4))
    if sys.version_info >= (3, 11):
        assert "part-0: record 5 " in caught.value.__notes__[0]


@pytest.mark.parametrize("batch_size", [None, 4])
def test_stop_iteration_in_a_transform_does_not_pass_for_the_end(data, batch_size):
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(shards(data, transform=lambda _: next(iter(())), batch_size=batch_size))
