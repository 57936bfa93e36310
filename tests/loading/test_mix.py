import collections

import pytest
import torch
from support import ids, numbered, plain, shards, write
from torch.utils.data import DataLoader

from tfbridge import FixedLen, Loader, Mix, Tokens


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
    counts = collections.Counter(number for own in batches for number in ids(own))
    assert [counts[100 + n] for n in range(10)] == [2] * 10 and len(counts) == 50
    assert ranks[0].counts == [40, 20]
    assert all(min(ids(own)) < 100 <= max(ids(own)) for own in batches)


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
    with pytest.raises(ValueError, match="other data"):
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
    sources = [shards(own, on_error="skip") for own in (numbered(tmp_path / "a", 3), path)]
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
