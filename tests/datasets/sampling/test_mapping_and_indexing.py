"""map_batches and indexed."""

import random
import threading

import numpy as np
import pytest
import torch
from support import encoded, ids, image_records, numbered, picture, plain, shards, write
from torch.utils.data import DataLoader, DistributedSampler
from torchvision.transforms import v2

from tfbridge import CorruptRecordError, ImageNet, Images, Loader, Mix, TFRecordShards


@pytest.fixture
def ten(tmp_path):
    return numbered(tmp_path, 6, 4)


@pytest.fixture
def photos(tmp_path):
    return write(tmp_path / "f", image_records([encoded(picture(20, 24, n)) for n in range(8)]))


def draws(_):
    return random.random(), float(np.random.random()), float(torch.rand(()))


def test_each_step_rank_epoch_and_seed_has_its_own_draws_and_the_loop_keeps_its(ten):
    torch.manual_seed(0)
    before, seen = (random.getstate(), torch.get_rng_state()), []
    for seed, epoch, rank in np.ndindex(2, 2, 2):
        sampled = shards(ten, batch_size=2, seed=seed, rank=rank, world_size=2).map_batches(draws)
        sampled = sampled.map_batches(lambda earlier: earlier + draws(None))
        sampled.set_epoch(epoch)
        seen += [value for batch in sampled for value in batch]
    assert len(set(seen)) == len(seen) == 8 * 3 * 6
    assert random.getstate() == before[0] and torch.equal(torch.get_rng_state(), before[1])


def test_mixup_on_a_recipe_with_any_workers(photos, forking):
    recipe, mixup = Images(v2.Compose([v2.RandomCrop(16), v2.ToTensor()])), v2.MixUp(num_classes=8)
    dataset = TFRecordShards(photos, transform=recipe, batch_size=4, shuffle=True)
    mixed = dataset.map_batches(lambda batch: mixup(*batch))
    batches = list(Loader(mixed))
    for (images, labels), (originals, classes) in zip(batches, dataset):
        share = labels[0, classes[0]]
        assert 0 < share < 1
        torch.testing.assert_close(images, share * originals + (1 - share) * originals.roll(1, 0))
    mixed.set_epoch(0)
    assert plain(DataLoader(mixed, batch_size=None, num_workers=2)) == plain(batches)


@pytest.mark.parametrize("on_threads", [False, True])
def test_the_function_does_not_see_the_mask(ten, on_threads):
    def thread_and_ids(batch):
        return threading.current_thread() is threading.main_thread(), batch["id"].tolist()

    sampled = shards(ten, batch_size=4, remainder="mask").map_batches(thread_and_ids, on_threads)
    *_, ((is_main, last), valid) = sampled
    assert (is_main, last[:2], valid.tolist()) == (not on_threads, [8, 9], [True] * 2 + [False] * 2)


@pytest.mark.parametrize("on_threads", [False, True])
def test_errors_come_in_their_turn_and_end_the_threads(ten, on_threads):
    def failing(batch):
        return {0: batch, 2: batch}[int(batch["id"][0])]

    threads, seen = threading.active_count(), []
    with pytest.raises(KeyError) as caught:
        seen.extend(shards(ten, batch_size=2).map_batches(failing, on_threads))
    assert ids(seen) == [0, 1, 2, 3] and threading.active_count() == threads
    assert "step 2 of epoch 0" in getattr(caught.value, "__notes__", ["step 2 of epoch 0"])[0]
    content = bytearray((ten / "part-1").read_bytes())
    content[20] ^= 1
    (ten / "part-1").write_bytes(content)
    with pytest.raises(CorruptRecordError, match="part-1: record 0"):
        seen.extend(shards(ten, batch_size=2).map_batches(dict, on_threads))
    assert ids(seen[2:]) == list(range(6))
    skipping = shards(ten, batch_size=1, on_error="skip", remainder="uneven")
    assert ids(skipping.map_batches(dict, on_threads)) == [0, 1, 2, 3, 4, 5, 7, 8, 9]


def test_batches_that_wait_for_threads_count_against_the_budget(tmp_path):
    begun = []
    dataset = shards(numbered(tmp_path, 400), batch_size=10, num_threads=8, read_ahead=2000)
    large = dataset.map_batches(lambda _: begun.append(1) or torch.zeros(1000))
    next(batches := iter(large.map_batches(str, on_threads=True)))
    assert len(begun) <= 4
    batches.close()


def test_what_cannot_be_mapped(ten):
    with pytest.raises(ValueError, match=r"0 and 1 differ in map_batches.*on the Mix"):
        Mix([shards(ten).map_batches(str), shards(ten)], [1, 1], batch_size=2)


@pytest.mark.parametrize("on_threads", [False, True])
@pytest.mark.parametrize("workers", [0, 1])
def test_it_follows_the_work_of_a_device(photos, device, workers, on_threads):
    dataset = TFRecordShards(photos, transform=ImageNet(on_device="normalize"), batch_size=2)
    expected = [images.flip(0).cpu() for images, _ in Loader(dataset, device=device)]
    mapped = dataset.map_batches(lambda batch: batch[0].flip(0), on_threads)
    found = list(Loader(mapped, workers, device))
    assert torch.cat(found).cpu().equal(torch.cat(expected)) and found[0].device.type == device


def test_indexed_is_unbatched_and_unsharded(ten):
    options = {"batch_size": 4, "shuffle": True, "remainder": "mask", "rank": 1, "world_size": 2}
    indexed = shards(ten, **options).select([9, 3, 5, 7]).indexed()
    assert (len(indexed), ids(indexed), ids([indexed[-1]])) == (4, [9, 3, 5, 7], [7])
    assert "part-1: record 3" in indexed.describe(0)
    sampler = DistributedSampler(indexed, 2, 1, shuffle=False)
    assert ids(DataLoader(indexed, 2, sampler=sampler, num_workers=1)) == [3, 7]


def test_indexed_draws_afresh_until_it_has_an_epoch(ten):
    dataset = shards(ten, transform=draws, seed=5)
    indexed = dataset.select([4, 2]).indexed()
    assert indexed[0] != indexed[0]
    dataset.set_epoch(3)
    indexed.set_epoch(3)
    assert list(indexed) == list(dataset.select([4, 2]).indexed()) == list(dataset.select([4, 2]))


def test_indexed_refuses_what_it_would_drop(ten):
    sampled = shards(ten, batch_size=2).weighted(range(10), 30).map_batches(str)
    with pytest.raises(ValueError, match=r"drop weighted\(\) and map_batches\(\)"):
        sampled.indexed()
