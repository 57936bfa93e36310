import collections
import random

import pytest
import torch
from support import (
    encoded,
    ids,
    image_records,
    numbered,
    picture,
    plain,
    shards,
    write,
    write_unchecked,
)
from torch.utils.data import DataLoader

from tfbridge import FeatureError, FixedLen, ImageNet, Loader, Mix, TFRecordShards, Tokens


@pytest.fixture
def sources(tmp_path):
    """Ids from 0, and ids from 100 under another key."""
    numbered(tmp_path / "a", 20, 25, 15)
    write(tmp_path / "b", ({"n": n} for n in range(10)), "gzip")
    renamed = shards(tmp_path / "b", {"n": FixedLen((), "int64")}, transform=rename)
    return [shards(tmp_path / "a", cache=10_000), renamed]


def rename(example):
    return {"id": example["n"] + 100}


@pytest.fixture(params=[True, "stream"])
def mixed(request, sources):
    window = {"shuffle_window": 10} if request.param == "stream" else {}
    usual = {"epoch_size": 60, "batch_size": 4, "shuffle": request.param, **window}
    return lambda **options: Mix(sources, [2, 1], **{**usual, **options})


def test_weights_hold_exactly_with_equal_steps(mixed):
    ranks = [mixed(rank=rank, world_size=3) for rank in range(3)]
    batches = list(map(list, ranks))
    assert list(map(len, batches)) == list(map(len, ranks)) == [5] * 3
    counts = collections.Counter(number for rank_batches in batches for number in ids(rank_batches))
    assert [counts[100 + n] for n in range(10)] == [2] * 10 and len(counts) == 50
    assert ranks[0].counts == [40, 20]
    assert all(min(ids(rank_batches)) < 100 <= max(ids(rank_batches)) for rank_batches in batches)


def test_records_have_come_equally_often_at_the_end_of_each_epoch(mixed):
    mix, seen = mixed(epoch_size=41, remainder="uneven"), collections.Counter()
    for epoch in range(7):
        mix.set_epoch(epoch)
        seen.update(ids(mix))
        for members in range(60), range(100, 110):
            assert max(seen[n] for n in members) - min(seen[n] for n in members) <= 1


def test_the_seed_and_epoch_alone_decide(mixed):
    expected = ids(mixed())
    assert ids(DataLoader(mixed(), None, num_workers=2)) == ids(mixed(batch_size=None)) == expected
    later = mixed()
    later.set_epoch(1)
    assert ids(mixed(seed=1)) != expected != ids(later)


def test_resuming_on_other_ranks(mixed, sources):
    loaders = [Loader(mixed(rank=rank, world_size=2)) for rank in range(2)]
    seen = [n for loader in loaders for n in ids(b for _, b in zip(range(3), loader))]
    for rank in range(3):
        resumed = Loader(mixed(rank=rank, world_size=3, batch_size=5))
        resumed.load_state_dict(loaders[0].state_dict())
        seen += ids(resumed)
    assert sorted(seen) == sorted(ids(mixed()))
    with pytest.raises(ValueError, match="other weights"):
        other = Mix(sources, [1, 1], epoch_size=60, batch_size=4)
        Loader(other).load_state_dict(loaders[0].state_dict())


def test_recipes_with_different_keys(tmp_path):
    a = shards(write(tmp_path / "a", [{"x": [1]}] * 4), None, transform=Tokens(2, key="x"))
    b = shards(write(tmp_path / "b", [{"y": [2, 3]}] * 4), None, transform=Tokens(2, key="y"))
    (batch,) = Mix([a, b], torch.tensor([0.25, 0.75]), batch_size=8)
    assert sorted(batch["input_ids"].tolist()) == [[1, 0]] * 2 + [[2, 3]] * 6
    assert plain(batch) == plain(next(iter(DataLoader(Mix([a, b], [1, 3]), 8))))


@pytest.mark.parametrize("shuffle", [True, "stream"])
def test_damage_in_a_later_source_is_skipped(tmp_path, shuffle, caplog):
    path = write(tmp_path / "b", ({"id": n} for n in (100, 101, 102)))
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    sources = [shards(source, on_error="skip") for source in (numbered(tmp_path / "a", 3), path)]
    dataset = Mix(sources, [1, 1], remainder="uneven", batch_size=4, shuffle=shuffle)
    assert sorted(ids(dataset)) == [0, 1, 2, 100, 101] and dataset.num_skipped == 1
    assert "b: record 2" in caplog.text


def test_bad_arguments(sources, tmp_path):
    for datasets, weights, message in [
        (sources, [1], "weights must be 2 numbers"),
        (sources, [1, -1], "none negative"),
        (sources, [1, float("nan")], "weights"),
        (sources, [1, 1e-9], "dataset 1 would get no record"),
        ([sources[0], [1]], [1, 1], "dataset 1 must be"),
        ([shards(tmp_path / "a", batch_size=2)], [1], "Give that to the Mix"),
        ([sources[0], shards(tmp_path / "a", on_error="skip")], [1, 1], "same on_error"),
    ]:
        with pytest.raises(ValueError, match=message):
            Mix(datasets, weights)
    assert max(ids(Mix(sources, [1, 0], shuffle="stream"))) < 100


def draw(example):
    return int(example["id"]), random.random()


@pytest.mark.parametrize("epoch_size", [16, 90])
@pytest.mark.parametrize("window", [None, 1, 7])
def test_a_first_visit_has_the_usual_draws_and_each_later_one_new_ones(
    tmp_path, window, epoch_size
):
    source = shards(numbered(tmp_path, 3, 4, 5), transform=draw)

    def visits(size, **options):
        order = {"shuffle": "stream", "shuffle_window": window} if window else {}
        dataset = Mix([source], [1], epoch_size=size, **order, **options)
        dataset.set_epoch(1)
        return list(dataset)

    found, usual = visits(epoch_size), shards(tmp_path, transform=draw)
    usual.set_epoch(1)
    assert dict(reversed(found)) == dict(visits(12)) == dict(list(usual))
    assert len({value for _, value in found}) == epoch_size
    ranks = [
        visit
        for r in range(3)
        for visit in visits(epoch_size, rank=r, world_size=3, remainder="uneven")
    ]
    assert len({value for _, value in ranks}) == epoch_size and set(
        dict(found[::-1]).items()
    ) <= set(ranks)
    assert window or sorted(ranks) == sorted(found)


@pytest.mark.parametrize(
    "options", [{"channels_last": True}, {"layout": "HWC", "dtype": "bfloat16"}]
)
def test_alike_recipes_keep_their_memory_format(tmp_path, options):
    images = image_records([encoded(picture(20, 30, n)) for n in range(10)])
    paths, recipe = (
        (write(tmp_path / "a", images[:4]), write(tmp_path / "b", images[4:])),
        ImageNet(size=8, **options),
    )
    ((expected, _),) = shards(list(paths), None, transform=recipe, batch_size=10)
    sources = [shards(path, None, transform=recipe) for path in paths]
    ((found, labels),) = Mix(sources, [4, 6], batch_size=10)
    assert found.stride() == expected.stride() and found.equal(expected[labels])


def test_recipes_whose_arrays_only_look_alike_are_not_merged(tmp_path):
    path = write(tmp_path / "a", image_records([encoded(picture(20, 30))] * 4))
    recipes = ImageNet(size=3, channels_last=True), ImageNet(size=3, layout="HWC")
    sources = [shards(path, None, transform=recipe) for recipe in recipes]
    ((found, _),) = Mix(sources, [1, 1], batch_size=8)
    assert plain(found) == [plain(image) for image, _ in Mix(sources, [1, 1])]


def test_it_is_a_kind_of_shards_and_names_its_members_records(tmp_path):
    wrong = write_unchecked(tmp_path / "b", [{"id": 0}, {"id": 0}, {"id": 0.5}])
    dataset = Mix([shards(numbered(tmp_path / "a", 9)), shards(wrong)], [3, 1], batch_size=12)
    assert isinstance(dataset, TFRecordShards)
    with pytest.raises(FeatureError, match="b: record 2 at"):
        list(dataset)
