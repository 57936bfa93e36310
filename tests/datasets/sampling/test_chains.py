"""Random chains of select, weighted and bucketed, against a model that is three lists."""

import collections
import functools
import itertools
import json
import random
from types import SimpleNamespace
from unittest import mock

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support import numbered, shards

from tfbridge import Loader, Mix
from tfbridge.pipeline import runner

SHARDS = {0: (7, 0, 12, 4), 100: (9, 6)}  # By the first id.


@pytest.fixture(scope="module")
def directories(tmp_path_factory):
    return {
        base: numbered(tmp_path_factory.mktemp("ids"), *sizes) for base, sizes in SHARDS.items()
    }


def drawing(base, example):
    return base + int(example["id"]), random.random()


def tagged(batch):
    return [(*row, random.random()) for row in batch]


class Model:
    """A sampling's ids, and their weights and lengths. `calls` make the real one."""

    def __init__(self, data, base, is_stream):
        self.base, self.calls = base, []
        self.ids = list(range(base, base + sum(SHARDS[base])))
        self.weights = self.lengths = self.epoch_size = None
        kinds = ["mask"] if is_stream else ["mask", "numbers", "weighted", "bucketed"]
        for kind in data.draw(st.lists(st.sampled_from(kinds), max_size=4)):
            getattr(self, kind)(data.draw)

    def one_each(self, draw, values):
        return draw(st.lists(values, min_size=len(self.ids), max_size=len(self.ids)))

    def mask(self, draw):
        mask = self.one_each(draw, st.sampled_from([True, True, False]))
        mask[draw(st.integers(0, len(mask) - 1))] = True
        self.choose(mask, [n for n, is_chosen in enumerate(mask) if is_chosen])

    def numbers(self, draw):
        numbers = draw(st.lists(st.integers(0, len(self.ids) - 1), min_size=1, max_size=30))
        assume(len(numbers) != len(self.ids) or set(numbers) != {0, 1})  # Taken for a mask.
        self.choose(numbers, numbers)

    def choose(self, argument, numbers):
        self.calls.append(("select", argument))
        self.ids = [self.ids[n] for n in numbers]
        if self.weights:
            self.weights = [self.weights[n] for n in numbers]
        if self.lengths:
            self.lengths = [self.lengths[n] for n in numbers]
        assume(self.weights is None or any(self.weights))

    def weighted(self, draw):
        self.weights = self.one_each(draw, st.sampled_from([1, 0, 0.25, 3, 10]))
        self.weights[draw(st.integers(0, len(self.ids) - 1))] = 2
        self.epoch_size = draw(st.none() | st.integers(1, 60))
        self.calls.append(("weighted", self.weights, self.epoch_size))

    def bucketed(self, draw):
        by_id = dict(zip(self.ids, self.one_each(draw, st.integers(0, 20))))
        self.lengths = [by_id[number] for number in self.ids]
        self.calls.append(("bucketed", self.lengths))

    @property
    def size(self):
        return self.epoch_size or len(self.ids)

    def apply(self, dataset):
        for name, *arguments in self.calls:
            dataset = getattr(dataset, name)(*arguments)
        return dataset

    def check_counts(self, seen, total):
        """Each sample comes its share of `total` times, rounded up or down."""
        weights = self.weights or [1] * len(self.ids)
        shares = collections.defaultdict(list)
        for number, weight in zip(self.ids, weights):
            shares[number].append(total * weight / sum(weights))
        counts = collections.Counter(number for number in seen if 0 <= number - self.base < 100)
        assert sum(counts.values()) == total and counts.keys() <= shares.keys()
        for number, due in shares.items():
            assert sum(n // 1 for n in due) <= counts[number] <= sum(-(-n // 1) for n in due)


def rows_of(item, remainder):
    """The (id, draw) of each sample that is no filler, as far as the item says."""
    batch, valid = item if remainder == "mask" else (item, itertools.repeat(True))
    return [row[:2] for row, is_valid in zip(batch, valid) if is_valid]


def through_workers(new_dataset, count):
    parts = []
    for worker in range(count):
        info = SimpleNamespace(id=worker, num_workers=count)
        with mock.patch.object(runner, "get_worker_info", lambda worker_info=info: worker_info):
            parts.append(list(new_dataset()))
    return [batch for turn in itertools.zip_longest(*parts) for batch in turn if batch is not None]


@pytest.mark.slow
@settings(max_examples=settings.default.max_examples * 3 // 4)
@given(st.data())
def test_chains_of_select_weighted_and_bucketed(directories, data):
    draw = data.draw
    is_mix = draw(st.booleans())
    shuffle = draw(st.sampled_from([True, "stream"] + [False] * (not is_mix)))
    remainder = draw(st.sampled_from(["mask", "uneven", "repeat", "drop"]))
    models = [Model(data, base, shuffle == "stream") for base in list(SHARDS)[: 1 + is_mix]]
    epoch, is_mapped, mix_size = (
        draw(st.integers(0, 3)),
        draw(st.booleans()),
        draw(st.integers(6, 70)),
    )
    order = {"shuffle": shuffle, "seed": draw(st.integers(0, 9)), "collate_fn": list}
    order.update({"shuffle_window": draw(st.integers(1, 12))} if shuffle == "stream" else {})

    def whole(base, **options):
        return shards(directories[base], transform=functools.partial(drawing, base), **options)

    def dataset(rank, world_size, batch_size, remainder=remainder):
        options = {"rank": rank, "world_size": world_size, "remainder": remainder, **order}
        options.update(batch_size=batch_size, num_threads=1)
        if is_mix:
            members = [model.apply(whole(model.base)) for model in models]
            made = Mix(members, [2, 1], epoch_size=mix_size, **options)
        else:
            made = models[0].apply(whole(0, **options))
        made.set_epoch(epoch)
        return made.map_batches(tagged) if is_mapped else made

    # The epoch on one rank has the model's samples, each visit with draws of its own.
    alone = dataset(0, 1, 5, "uneven")
    everything = [row for batch in alone for row in rows_of(batch, "uneven")]
    total = len(everything)
    all_ids = [number for number, _ in everything]
    assert total == alone.num_records == (mix_size if is_mix else models[0].size)
    for model, count in zip(models, alone.counts if is_mix else [total]):
        model.check_counts(all_ids, count)
    assert len({value for _, value in everything}) == total
    is_bucketed = any(model.lengths for model in models)
    if not (is_mix or models[0].weights):
        unsampled = whole(0, seed=order["seed"])
        unsampled.set_epoch(epoch)
        assert {row for row in unsampled if row[0] in all_ids} <= set(everything)
        assert shuffle or is_bucketed or all_ids == models[0].ids

    # Legs on any numbers of ranks, each resumed from the one before, have them too.
    state, seen, length_of = None, [], {}
    for model in models:
        length_of.update(zip(model.ids, model.lengths or itertools.repeat(-1)))
    for is_last in [False] * draw(st.integers(0, 2)) + [True]:
        world_size, batch_size = draw(st.integers(1, 4)), draw(st.integers(1, 4))
        step_size = world_size * batch_size
        assume(remainder != "drop" or total >= step_size)
        loaders = [Loader(dataset(rank, world_size, batch_size)) for rank in range(world_size)]
        for loader in loaders if state else ():
            loader.load_state_dict(json.loads(json.dumps(state)))
        left = total - len(seen)
        stop = None if is_last else draw(st.integers(0, (left - 1) // step_size))
        stop = stop and min(stop, max(left // step_size - 1, 0)) if remainder == "drop" else stop
        legs = [list(itertools.islice(loader, stop)) for loader in loaders]
        if is_last and not state:
            assert list(map(len, legs)) == list(map(len, loaders))
        assert remainder == "uneven" or len(set(map(len, legs))) == 1
        steps = [
            [row for item in items if item is not None for row in rows_of(item, remainder)]
            for items in itertools.zip_longest(*legs)
        ]
        if is_bucketed:
            step_lengths = [[length_of[number] for number, _ in step] for step in steps]
            spans = sorted((min(lengths), max(lengths)) for lengths in step_lengths)
            assert all(high <= low for (_, high), (low, _) in zip(spans, spans[1:]))
        seen += [number for step in steps for number, _ in step]
        if not is_last:
            state = loaders[0].state_dict()
            assert all(loader.state_dict() == state for loader in loaders)

    extra, lacking = (
        collections.Counter(a) - collections.Counter(b)
        for a, b in [(seen, all_ids), (all_ids, seen)]
    )
    assert sum(extra.values()) < (world_size if remainder == "repeat" else 1)
    assert sum(lacking.values()) == (left % step_size if remainder == "drop" else 0)

    # One rank's batches do not depend on its workers, or on a resume on the same ranks.
    made = functools.partial(dataset, draw(st.integers(0, world_size - 1)), world_size, batch_size)
    unbroken, first, second = list(made()), Loader(made()), Loader(made())
    assert len(unbroken) == len(first)
    assert repr(through_workers(made, draw(st.integers(2, 3)))) == repr(unbroken)
    before = list(itertools.islice(first, draw(st.integers(0, max(len(unbroken) - 1, 0)))))
    second.load_state_dict(first.state_dict())
    assert repr(before + list(second)) == repr(unbroken)
