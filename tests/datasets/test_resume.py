import gzip
import itertools
import json
import random
import shutil

import pytest
import torch
from support import encoded, ids, image_records, numbered, picture, shards, write

from tfbridge import ImageNet, Loader, TFRecordShards
from tfbridge.records.sources.fetch import Fetcher

MODES = ["repeat", "drop", "mask", "uneven"]


@pytest.fixture
def data(tmp_path):
    (tmp_path / "data").mkdir()
    return numbered(tmp_path / "data", 60, 2, 41)


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))


def loaded(loader, state):
    loader.load_state_dict(state)
    return loader


def until_epoch(loader, last):
    for epoch in range(loader.epoch, last):
        loader.set_epoch(epoch)
        yield from loader


def plain(batch):
    return batch.tolist() if isinstance(batch, torch.Tensor) else [plain(part) for part in batch]


def jittered(example):
    return example["id"] + torch.tensor([random.random(), torch.rand(())])


@pytest.mark.parametrize("remainder", MODES)
@pytest.mark.parametrize("kind", ["recipe", "function"])
def test_saved_at_every_step_and_resumed_twice_the_stream_is_unbroken(tmp_path, kind, remainder):
    options = {"batch_size": 2, "shuffle": True, "remainder": remainder, "rank": 0, "world_size": 2}
    if kind == "recipe":
        write(tmp_path / "f", image_records([encoded(picture(20, 30, n)) for n in range(13)]))
        dataset = TFRecordShards(tmp_path, transform=ImageNet(train=True, size=4), **options)
    else:
        dataset = shards(numbered(tmp_path, 13), transform=jittered, **options)

    unbroken = Loader(dataset)
    stream, states = [], [saved(unbroken)]
    for batch in until_epoch(unbroken, 3):
        stream.append(plain(batch))
        states.append(saved(unbroken))
    assert len(stream) == 3 * len(unbroken)

    for step in range(2 * len(unbroken) + 1):
        first = loaded(Loader(dataset, num_workers=2 * (step % 3 == 1), device="cpu"), states[step])
        assert (first.epoch, first.step) == divmod(step, len(first))
        assert saved(first) == states[step]
        some = [plain(batch) for batch in itertools.islice(until_epoch(first, 3), 2)]
        second = loaded(Loader(dataset), saved(first))
        assert some + [plain(batch) for batch in until_epoch(second, 3)] == stream[step:]


def run_ranks(data, world_size, batch_size, remainder, state=None, steps=None):
    """Each step's valid records over all ranks, and the state that all ranks then agree on."""
    options = {"batch_size": batch_size, "remainder": remainder, "world_size": world_size}
    ranks, states = [], []
    for rank in range(world_size):
        loader = Loader(shards(data, shuffle=True, rank=rank, **options))
        if state:
            loader.load_state_dict(state)
        batches = itertools.islice(loader, steps)
        if remainder == "mask":
            ranks.append([batch["id"][valid].tolist() for batch, valid in batches])
        else:
            ranks.append([ids([batch]) for batch in batches])
        states.append(saved(loader))
    assert states == [states[0]] * world_size
    assert remainder == "uneven" or len({len(steps) for steps in ranks}) == 1
    rows = itertools.zip_longest(*ranks, fillvalue=[])
    return [[number for batch in row for number in batch] for row in rows], states[0]


@pytest.mark.parametrize("remainder", MODES)
def test_4_then_2_then_8_ranks_give_the_same_global_batches(data, remainder):
    expected, end = run_ranks(data, 4, 4, remainder)
    first, state = run_ranks(data, 4, 4, remainder, steps=2)
    second, state = run_ranks(data, 2, 8, remainder, state, steps=3)
    third, state = run_ranks(data, 8, 2, remainder, state)
    assert (first + second + third)[:6] == expected[:6]
    assert [set(step) for step in first + second + third] == [set(step) for step in expected]
    assert state == end
    assert (end["epoch"], end["position"]) == (1, 0)


@pytest.mark.parametrize("remainder", MODES)
@pytest.mark.parametrize(("world_size", "batch_size"), [(1, 1), (3, 5), (8, 3), (2, 50)])
def test_at_another_global_batch_nothing_is_repeated_or_lost(
    data, remainder, world_size, batch_size
):
    (order,), _ = run_ranks(data, 1, 103, "repeat")
    before, state = run_ranks(data, 4, 4, remainder, steps=2)
    after, state = run_ranks(data, world_size, batch_size, remainder, state)
    seen = [number for step in before + after for number in step]
    left_out = 71 % (world_size * batch_size) if remainder == "drop" else 0
    filler = -71 % world_size if remainder == "repeat" else 0
    assert set(seen) == set(order[: 103 - left_out])
    assert len(seen) == 103 - left_out + filler
    assert (state["epoch"], state["position"]) == (1, 0)


def test_a_rank_without_a_last_step_saves_what_the_others_save(data):
    _, state = run_ranks(data, 4, 25, "uneven", steps=1)
    assert (state["epoch"], state["position"]) == (0, 100)


@pytest.fixture
def make(data):
    def loader(paths=data, **options):
        return Loader(shards(paths, **{"batch_size": 10, "shuffle": True, **options}))

    return loader


@pytest.fixture
def state(make):
    loader = make()
    loader.set_epoch(5)
    for _ in loader:
        if loader.step == 3:
            break
    return saved(loader)


@pytest.fixture
def order(make):
    loader = make()
    loader.set_epoch(5)
    return ids(loader)


def test_a_loaded_position_holds_until_a_pass_uses_it(make, state, order):
    loader = loaded(make(), state)
    iter(loader)
    loader.set_epoch(5)
    loader.dataset.set_epoch(5)
    assert ids([next(iter(loader))]) == order[30:40]
    assert ids(loader) == order[30:]
    loader.set_epoch(5)
    assert ids(loader) == order


def test_another_epoch_drops_a_loaded_position(make, state, order):
    loader = loaded(make(), state)
    loader.set_epoch(6)
    loader.set_epoch(5)
    assert ids(loader) == order


def test_step_counts_up_to_len_at_another_batch_size(make, state):
    loader = loaded(make(batch_size=25), state)
    assert (len(loader), loader.step) == (5, 2)
    assert [loader.step for _ in loader] == [3, 4, 0]


def test_loading_inside_the_loop_rolls_back(make, state, order):
    loader, seen = loaded(make(), state), []
    for batch in loader:
        seen += ids([batch])
        if len(seen) == 20:
            loader.load_state_dict(state)
    assert seen == order[30:50] + order[30:]


def test_resuming_reads_only_what_is_left(make, state, order, monkeypatch):
    read, fetch = [], Fetcher.fetch
    monkeypatch.setattr(
        Fetcher, "fetch", lambda self, records: read.extend(records) or fetch(self, records)
    )
    list(loaded(make(), state))
    assert sorted(read) == sorted(order[30:])


def test_the_same_data_elsewhere_is_accepted(make, data, state, order, tmp_path):
    moved = shutil.copytree(data, tmp_path / "moved", copy_function=shutil.copyfile)
    (moved / "part-0.gz").write_bytes(gzip.compress((moved / "part-0").read_bytes()))
    (moved / "part-0").unlink()
    assert ids(loaded(make(moved), state)) == order[30:]


def test_another_seed_shuffle_or_count_is_named(make, data, state):
    with pytest.raises(ValueError, match=r"seed=0 \(now 1\) and shuffle=True \(now False\)\. "):
        make(seed=1, shuffle=False).load_state_dict(state)
    with pytest.raises(ValueError, match=r"num_records=103 \(now 60\)\. "):
        make(data / "part-0").load_state_dict(state)


def test_other_data_of_the_same_size_is_refused(make, data, state):
    with pytest.raises(ValueError, match="other data"):
        make(sorted(data.iterdir(), reverse=True)).load_state_dict(state)
    write(data / "part-1", [{"id": 61}, {"id": 60}])
    loader = make()
    with pytest.raises(ValueError, match="other data"):
        loader.load_state_dict(state)
    assert (loader.epoch, loader.step) == (0, 0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: {**state, "version": 2}, "version 2.*Upgrade"),
        (lambda state: {**state, "position": 103}, "damaged"),
        (lambda state: {**state, "position": -1}, "position must be at least 0"),
        (lambda state: {**state, "epoch": "5"}, "epoch must be an integer"),
        (lambda state: {"loader": state}, r"found the keys \['loader'\]"),
        (json.dumps, "found str"),
    ],
)
def test_what_is_no_state_is_refused(make, state, change, message):
    with pytest.raises(ValueError, match=message):
        make().load_state_dict(change(state))
