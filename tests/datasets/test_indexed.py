import pickle

import numpy as np
import pytest
import torch
from support import ID, encoded, ids, image_records, numbered, picture, write
from torch.utils.data import DataLoader, DistributedSampler, Subset
from torchvision import transforms as T

from tfbridge import CorruptRecordError, ImageNet, Images, IndexedShards, TFRecordShards, Tokens
from tfbridge.records.sources.fetch import Fetcher


@pytest.fixture(params=[None, "gzip"])
def dataset(tmp_path, request):
    return IndexedShards(numbered(tmp_path, 7, 0, 13, compression=request.param), ID)


@pytest.fixture
def images(tmp_path):
    return write(tmp_path / "f", image_records([encoded(picture(30, 40))] * 40))


def test_records_by_number(dataset):
    assert len(dataset) == 20
    assert ids(dataset[i] for i in (19, 0, -1, np.int32(7), torch.tensor(6))) == [19, 0, 19, 7, 6]
    assert ids(dataset) == list(range(20))
    assert "part-2: record 1 at " in dataset.describe(8)
    with pytest.raises(IndexError, match="record -21 is outside a dataset of 20"):
        dataset[-21]
    with pytest.raises(TypeError, match="use Subset"):
        dataset[1:3]


def test_distributed_sampler_with_workers_after_reading_in_the_parent(dataset):
    dataset[0]
    for rank in range(2):
        sampler = DistributedSampler(dataset, num_replicas=2, rank=rank)
        assert ids(DataLoader(dataset, 4, sampler=sampler, num_workers=2)) == list(sampler)
    assert ids([pickle.loads(pickle.dumps(dataset))[9]]) == [9]


def test_a_batch_of_a_subset_is_fetched_at_once(dataset, monkeypatch):
    sizes, fetch = [], Fetcher.fetch
    monkeypatch.setattr(
        Fetcher, "fetch", lambda self, records: sizes.append(len(records)) or fetch(self, records)
    )
    assert ids(DataLoader(Subset(dataset, [9, 3, 3, 4, 18]), 4)) == [9, 3, 3, 4, 18]
    assert sizes == [4, 1]


def test_variable_lengths_collate(tmp_path):
    path = write(tmp_path / "f", [{"a": [1, 2]}, {"a": [3, 4], "b": b"x"}])
    (batch,) = DataLoader(IndexedShards(path), 2)
    assert (batch["a"].lengths.tolist(), list(batch["b"])) == ([2, 2], [[], [b"x"]])


def test_with_a_seed_augmentations_are_those_of_the_stream(images):
    recipe = ImageNet(train=True, size=8)
    dataset = IndexedShards(images, transform=recipe, seed=3, num_threads=2)
    stream = TFRecordShards(images, transform=recipe, seed=3, batch_size=40)
    loader = DataLoader(dataset, 40, num_workers=1, persistent_workers=True)
    for epoch in 0, 1, 7:
        dataset.set_epoch(epoch)
        stream.set_epoch(epoch)
        ((found, _),), ((expected, _),) = loader, stream
        assert found.equal(expected)
        assert dataset[33][0].equal(expected[33])


@pytest.mark.parametrize("workers", [0, 1])
def test_without_a_seed_every_draw_is_new_and_follows_torchs_seed(tmp_path, workers, forking):
    dataset = IndexedShards(numbered(tmp_path, 3), transform=lambda _: torch.rand(()))

    def two_epochs():
        torch.manual_seed(0)
        loader = DataLoader(dataset, 2, sampler=[0, 0, 0, 1, 2], num_workers=workers)
        return torch.cat([*loader, *loader]).tolist()

    assert len(set(two_epochs())) == 10
    assert two_epochs() == two_epochs()


def test_damage_names_its_record_and_spares_the_others(tmp_path):
    path = numbered(tmp_path, 3) / "part-0"
    damaged = bytearray(path.read_bytes())
    damaged[-6] ^= 1
    path.write_bytes(damaged)
    dataset = IndexedShards(path, ID)
    with pytest.raises(CorruptRecordError, match="part-0: record 2 "):
        dataset.__getitems__([2, 0])
    assert ids([dataset[1]]) == [1]


@pytest.mark.parametrize(
    ("recipe", "draws"),
    [
        (lambda: Tokens(1, key="image/class/label"), False),
        (lambda: ImageNet(size=8), False),
        (lambda: Images(T.Compose([T.Resize(9), T.CenterCrop(8), T.ToTensor()])), False),
        (lambda: ImageNet(train=True, size=8), True),
        (lambda: Images([T.Resize(9), T.RandomCrop(8)]), True),
    ],
)
def test_only_a_random_recipe_draws_from_torchs_generator(images, recipe, draws):
    """Trainer reads a batch ahead, so a needless draw would change dropout after a resume."""
    dataset, before = IndexedShards(images, transform=recipe()), torch.get_rng_state()
    dataset[0]
    assert torch.equal(torch.get_rng_state(), before) != draws
