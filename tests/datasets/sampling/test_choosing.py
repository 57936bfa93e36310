"""select, weighted and bucketed: what users meet, beyond what the chains check."""

import collections
import copy
import json
import pickle
import random
import textwrap

import numpy as np
import pytest
import torch
from prepared import prepare
from robots import FRONT, all_ids, in_order, rlds
from support import ROOT, ids, numbered, run_code, shards, write
from torch.utils.data import DataLoader

from tfbridge import Frames, Loader, Mix, TFDSDataset
from tfbridge.datasets.base import pipeline_of
from tfbridge.host import shared_array
from tfbridge.host.shared_array import make_shared_array
from tfbridge.plan import buckets
from tfbridge.plan.schedule import Schedule
from tfbridge.plan.weights import Weights
from tfbridge.records.sources import sequential
from tfbridge.records.sources.catalog import Catalog


@pytest.fixture
def ten(tmp_path):
    return numbered(tmp_path, 6, 4)


@pytest.mark.parametrize("make", [list, tuple, np.array, torch.tensor])
def test_masks_and_numbers_of_any_type(ten, make):
    dataset = shards(ten, batch_size=3)
    assert ids(dataset.select(make([n % 4 == 0 for n in range(10)]))) == [0, 4, 8]
    assert ids(dataset.select(make([7, 2, 7]))) == [7, 2, 7]
    assert ids(dataset.select(range(9, 6, -1))) == [9, 8, 7]
    assert ids(dataset) == list(range(10))


NAN = float("nan")


@pytest.mark.parametrize(
    ("method", "argument", "message"),
    [
        ("select", [True] * 9, "mask: expected 10 values, one for each sample, found 9"),
        ("select", [False] * 10, "at least one of the 10 samples, found an empty selection"),
        ("select", [], "found an empty selection"),
        ("select", [3, 10], "from 0 to 9, found 10 at place 1"),
        ("select", [-1], "from 0 to 9, found -1 at place 0"),
        ("select", [0.5], "found float64 values"),
        ("select", [0, 1] * 5, "all 0 or 1.*values == 1"),
        ("select", np.ones((10, 1), bool), r"found ndarray of bool, with the shape \(10, 1\)"),
        ("select", lambda example: True, "expected a boolean mask of 10 values.*found function"),
        ("select", [[1], [2, 3]], "found list"),
        ("weighted", [1] * 11, "weights: expected 10 values, one for each sample, found 11"),
        ("weighted", [1] * 9 + [-2], "not negative, found -2 for sample 9"),
        ("weighted", [1, NAN] * 5, "found nan for sample 1"),
        ("weighted", 1 / torch.arange(10), "found inf for sample 0"),
        ("weighted", [0] * 10, "found that all 10 are 0"),
        ("weighted", ["a"] * 10, "expected 10 numbers"),
        ("bucketed", [1] * 3, "lengths: expected 10 values, one for each sample, found 3"),
        ("bucketed", [NAN] * 10, "found nan for sample 0"),
        ("map_batches", 3, "needs a function of one batch"),
    ],
)
def test_bad_arguments(ten, method, argument, message):
    with pytest.raises(ValueError, match=message):
        getattr(shards(ten, batch_size=2), method)(argument)


def test_weights_that_a_selection_leaves_out(ten):
    with pytest.raises(ValueError, match="a weight above 0, found none among 2"):
        shards(ten).weighted([1] + [0] * 9).select([1, 2])
    with pytest.raises(ValueError, match="epoch_size must be at least 1"):
        shards(ten).weighted([1] * 10, 0)


def test_a_stream_refuses_what_needs_random_access(ten):
    streamed = shards(ten, shuffle="stream")
    for method, argument in ("select", [2, 1]), ("weighted", [1] * 10), ("bucketed", [1] * 10):
        with pytest.raises(ValueError, match=rf"{method}\(\).* needs random access.*shuffle=True"):
            getattr(streamed, method)(argument)
        with pytest.raises(ValueError, match=rf"dataset 1 has {method}\(\).*random access"):
            Mix([streamed, getattr(shards(ten), method)(argument)], [1, 1], shuffle="stream")
    with pytest.raises(ValueError, match=r"indexed\(\) needs random access"):
        streamed.indexed()


@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize(("share", "most_held"), [(0.1, 1), (0.9, 4 / 3)])
def test_a_stream_holds_little_that_is_not_selected(
    tmp_path, compression, share, most_held, monkeypatch
):
    monkeypatch.setattr(sequential, "_LOCAL_GAP", 500)
    monkeypatch.setattr(sequential, "_SIFTED_BYTES", 2000)
    numbered(tmp_path, 300, 200, compression=compression)
    mask = np.random.default_rng(0).random(500) < share
    chosen = np.flatnonzero(mask)
    dataset = shards(tmp_path, shuffle="stream", shuffle_window=16, batch_size=4).select(mask)
    assert ids(dataset) != sorted(ids(dataset.select(range(len(chosen))))) == chosen.tolist()
    catalog = Catalog(tmp_path)
    wanted = chosen[chosen < 300]
    cursor = sequential.Cursor(catalog)
    run = cursor.read(wanted)
    cursor.close()
    _, starts, ends = catalog.spans(wanted)
    assert 1 <= len(run.data) / (ends - starts).sum() <= most_held
    assert len(sequential.group_nearby_records(catalog, wanted)) > 3


def test_a_sampling_has_an_epoch_and_a_count_of_skips_of_its_own(ten):
    content = bytearray((ten / "part-0").read_bytes())
    content[20] ^= 1
    (ten / "part-0").write_bytes(content)
    dataset = shards(ten, shuffle=True, on_error="skip")
    dataset.set_epoch(2)
    sampled, intact = dataset.select(range(8)), dataset.select(range(2, 10))
    before = ids(intact)
    assert set(ids(sampled)) == set(range(1, 8))  # The replacement is a selected record.
    assert (sampled.num_skipped, intact.num_skipped, dataset.num_skipped) == (1, 0, 0)
    dataset.set_epoch(3)
    assert ids(dataset.select(range(2, 10))) != before
    assert ids(intact.select(range(8))) == ids(dataset.select(range(2, 10))) == ids(intact)
    intact.set_epoch(2)
    assert ids(intact.select(range(8))) == before


@pytest.mark.slow
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_large_samplings_reach_workers_and_copies(ten, start, monkeypatch):
    monkeypatch.setattr(shared_array, "MAX_PRIVATE", 0)
    sampled = shards(ten, batch_size=2).select([9, 1, 1, 4, 5]).weighted([1, 2, 3, 4, 5], 15)
    sampled = sampled.bucketed([5, 1, 1, 3, 2])
    expected = ids(sampled)
    assert collections.Counter(expected) == {9: 1, 1: 5, 4: 4, 5: 5}
    loader = DataLoader(sampled, batch_size=None, num_workers=1, multiprocessing_context=start)
    sampled.set_epoch(0)
    copies = copy.deepcopy(sampled), pickle.loads(pickle.dumps(sampled))
    assert ids(loader) == ids(copies[0]) == ids(copies[1]) == expected


def test_ranks_hold_one_copy_of_a_large_sampling():
    code = """
        import os, sys, numpy as np
        from tfbridge.host.shared_array import make_shared_array
        from tfbridge.plan.weights import Weights

        def files():
            links = (f"/proc/self/fd/{name}" for name in os.listdir("/proc/self/fd"))
            kinds = "/memfd:", "/dev/shm/"  # Some builds of Python have no memfd_create.
            shared = [link for link in links if os.path.realpath(link).startswith(kinds)]
            return sorted({os.stat(link).st_ino for link in shared})

        weights = Weights(np.arange(200_000) % 7, make_shared_array)
        print(files(), flush=True)
        if sys.argv[1:]:
            os.system(f'{sys.executable} -c "$CODE"')
    """
    first, second = run_code(code, "again", env={"CODE": textwrap.dedent(code)}).stdout.splitlines()
    assert first == second != "[]"


def drawn(weights, count, epoch):
    line = Weights(np.asarray(weights), make_shared_array)
    return line.drawn(np.arange(count), count, np.uint64(1), epoch)


@pytest.mark.parametrize("count", [1000, 100_000, 400_000])
def test_counts_are_within_one_for_weights_of_any_scale(count):
    rng = np.random.default_rng(0)
    for weights in (
        rng.lognormal(0, 4, 100_000) * 1e300 / 1e9,
        np.where(rng.random(100_000) < 0.99, 0, 1e-30).astype("f4"),
        np.r_[1e9, np.ones(99_999)],
        np.ones(100_000, bool),
    ):
        samples, is_repeat = drawn(weights, count, 3)
        counts, shares = np.bincount(samples, minlength=100_000), weights / weights.max()
        assert np.abs(counts - count * shares.astype("f8") / shares.sum(dtype="f8")).max() < 1
        assert sorted(samples[~is_repeat]) == np.flatnonzero(counts).tolist()


def test_short_epochs_follow_no_period_of_the_data_and_reach_every_sample():
    epochs = [drawn(np.ones(1000), 100, epoch)[0] for epoch in range(21)]
    assert all(30 < np.count_nonzero(epoch % 2) < 70 for epoch in epochs)
    assert len(set(np.concatenate(epochs))) == 1000


def planned(dataset, world_size=1, start=0, divisions=()):
    """The records of each step, over all ranks, without reading them."""
    order, size = pipeline_of(dataset).order, pipeline_of(dataset).batching.size
    schedules = (
        Schedule(order.size, size, "drop", r, world_size, start) for r in range(world_size)
    )
    plans = [order.plan(schedule, dataset._state.now().epoch, divisions) for schedule in schedules]
    parts = [
        plan.indices(range(plan.schedule.num_steps)).records.reshape(-1, size) for plan in plans
    ]
    return np.concatenate(parts, axis=1), plans[0].divisions


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    return write(tmp_path_factory.mktemp("many") / "f", [b""] * 20_005)


def test_buckets_are_mostly_real_tokens_and_differ_between_epochs(many):
    lengths = np.random.default_rng(0).lognormal(5, 1, 20_005).astype(int) + 1
    dataset = shards(many, batch_size=8, shuffle=True).bucketed(lengths)
    steps, _ = planned(dataset, 4)
    assert lengths[steps].sum() / (lengths[steps].max(axis=1).sum() * 32) > 0.9
    assert abs(np.corrcoef(lengths[steps].mean(axis=1), np.arange(len(steps)))[0, 1]) < 0.15
    assert (planned(shards(many, batch_size=32, shuffle=True).bucketed(lengths))[0] == steps).all()
    dataset.set_epoch(1)
    again, _ = planned(dataset, 4)
    assert len(set(map(frozenset, steps)) & set(map(frozenset, again))) < len(steps) // 10
    assert set(steps.ravel()) != set(again.ravel())  # Others are dropped.


@pytest.mark.parametrize("shuffle", [False, True])
def test_buckets_of_many_pools_resume_with_steps_of_any_size(many, shuffle, monkeypatch):
    monkeypatch.setattr(buckets, "_MAX_STEPS", 16)
    lengths = np.random.default_rng(0).integers(0, 500, 20_005)
    seen, divisions = [], ()
    for size, count in (64, 21), (3, 2), (3, 40), (100, 1), (7, 500), (1, None):
        dataset = shards(many, batch_size=size, shuffle=shuffle).bucketed(lengths)
        steps, divisions = planned(dataset, 1, len(seen), divisions)
        assert np.ptp(lengths[steps], axis=1).mean() < 50
        seen += steps[:count].ravel().tolist()
    assert sorted(seen) == list(range(20_005))


def test_buckets_and_maps_need_a_batch_size(ten):
    for sampled in shards(ten).bucketed([1] * 10), shards(ten).map_batches(str):
        with pytest.raises(ValueError, match="needs batches, and the dataset has no batch_size"):
            list(sampled)
        assert len(list(Mix([sampled], [1], batch_size=5))) == 2


def test_only_a_shuffled_sampling_has_a_new_order_in_each_pass(ten):
    sampled = shards(ten, batch_size=2).select([3, 1, 2]).bucketed([1, 3, 2])
    assert ids(sampled) == ids(sampled) == [1, 2, 3]
    weighted = shards(ten, batch_size=2).weighted([1] * 10)
    assert ids(weighted) != ids(weighted)


SAMPLINGS = {
    "selection": lambda dataset, n: dataset.select(np.roll(range(10), n)),
    "weights": lambda dataset, n: dataset.weighted(np.arange(10) + n),
    "lengths": lambda dataset, n: dataset.bucketed(np.arange(10) + n),
}


@pytest.mark.parametrize("is_mixed", [False, True])
@pytest.mark.parametrize("name", SAMPLINGS)
def test_a_state_refuses_other_samplings_by_name(ten, name, is_mixed):
    def loader(number):
        dataset = shards(ten, shuffle=True, batch_size=None if is_mixed else 2)
        dataset = SAMPLINGS[name](dataset, number) if number else dataset
        return Loader(Mix([shards(ten), dataset], [1, 1], batch_size=2) if is_mixed else dataset)

    assert loader(1).state_dict().keys() - loader(0).state_dict().keys() - {"divisions"} == {name}
    loader(1).load_state_dict(loader(1).state_dict())
    for saved, now, words in (
        (1, 2, f"other {name}"),
        (0, 1, f"no {name}"),
        (1, 0, rf"{name} \(now"),
    ):
        with pytest.raises(ValueError, match=f"saved with .*{words}"):
            loader(now).load_state_dict(loader(saved).state_dict())
        with pytest.raises(ValueError, match=f"saved with .*{words}"):
            iter(loader(now).dataset).load_state_dict(iter(loader(saved).dataset).state_dict())


def test_sampling_of_a_tfds_dataset(tmp_path):
    dataset = TFDSDataset(prepare(tmp_path / "1.0.0"), split="train[2:]+test", batch_size=4)
    labels = dataset.column("label")
    assert labels.tolist() == [n % 3 for n in range(2, 13)]
    sampled = (
        dataset.select(labels != 1)
        .bucketed(labels[labels != 1])
        .map_batches(lambda batch: batch[1])
    )
    assert isinstance(sampled, TFDSDataset) and sampled.num_classes() == 3
    assert sorted(batch.tolist() for batch in sampled) == [[0] * 4, [2] * 4]
    sampled.set_epoch(1)
    assert sorted(int(label) for _, label in sampled.read_single_image()) == [0] * 4 + [2] * 4
    assert [int(label) for _, label in dataset.select([4, 0]).indexed()] == [0, 2]


@pytest.mark.parametrize("shuffle", [True, "stream"])
@pytest.mark.parametrize("compression", [None, "gzip"])
def test_sampling_of_frames(tmp_path, shuffle, compression):
    options = {"windows": {"action": [0, 1]}, "goal": [FRONT], "shuffle": shuffle}
    frames = Frames(rlds(tmp_path / "1.0.0", compression=compression), **options)
    whole = {int(frame["id"]): frame for frame in frames}
    sampled = frames.select(frames.column("frame_index") % 2 == 0)
    assert sorted(ids(sampled)) == [number for number in all_ids() if number % 2 == 0]
    for frame in Mix([sampled], [1], shuffle=shuffle):
        assert all(
            np.array_equal(value, whole[int(frame["id"])][key]) for key, value in frame.items()
        )


def test_weighted_and_indexed_frames(tmp_path):
    frames = in_order(rlds(tmp_path / "1.0.0"))
    episodes = frames.column("episode_index")
    balanced = frames.weighted(1 / episodes.bincount()[episodes], 50)
    counts = collections.Counter(int(frame["episode_index"]) for frame in balanced)
    assert all(abs(counts[episode] - 10) < 3 for episode in (0, 1, 3, 4, 5))
    indexed = frames.select(episodes == 3).indexed()
    assert (len(indexed), int(indexed[2]["id"])) == (7, 3002)
    assert indexed.describe(2).endswith("episode 3, step 2")


FIXTURES = ROOT / "tests" / "fixtures"


def stored_samplings(**options):
    """The samplings whose orders are pinned. Each row is an id and two draws."""

    def source(**more):
        return shards(FIXTURES / "state-v1" / "part-*", transform=with_draw, **more)

    numbers = np.arange(23)
    common = {"seed": 7, "batch_size": 2, "collate_fn": list, **options}
    weighted = source().weighted(numbers % 5)
    made = {
        "selection": source(shuffle=True, **common).select(numbers % 7 * 3),
        "stream": source(shuffle="stream", shuffle_window=6, **common).select(numbers % 4 > 0),
        "weights": source(**common).weighted(numbers % 5, 30),
        "buckets": source(shuffle=True, **common).bucketed(100 + numbers * 7 % 11),
        "mix": Mix([weighted.bucketed(numbers), source().select([5, 3])], [3, 1], **common),
    }
    return {name: sampled.map_batches(with_batch_draw) for name, sampled in made.items()}


def with_draw(example):
    return [int(example["id"]), random.randrange(1000)]


def with_batch_draw(rows):
    return [[*row, random.randrange(1000)] for row in rows]


@pytest.mark.parametrize("name", ["selection", "stream", "weights", "buckets", "mix"])
def test_states_of_samplings_saved_on_3_ranks_and_resumed_on_2(name):
    """The fixture was written by the release that introduced sampling. Never regenerate it."""
    expected = json.loads((FIXTURES / "state-v1" / "views.json").read_text())[name]
    for rank, rest in enumerate(expected["rest"]):
        loader = Loader(stored_samplings(rank=rank, world_size=2)[name])
        loader.load_state_dict(expected["state"])
        assert [row for batch in loader for row in batch] == rest
