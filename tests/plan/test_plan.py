import itertools
from collections import Counter

import numpy as np
import pytest

from tfbridge.plan.hashing import derive_key
from tfbridge.plan.permutation import Permutation
from tfbridge.plan.schedule import EpochPlan, Schedule

COUNTS = [*range(1, 20), 31, 32, 33, 64, 100, 863]
GRID = list(itertools.product(COUNTS, [1, 2, 3, 4, 8], [1, 2, 3, 8]))


def rank_steps(count, world_size, batch_size, remainder, rank, workers=1):
    """One rank's steps as (records, valid), as that many workers would produce them."""
    plan = EpochPlan(Schedule(count, batch_size, remainder, rank, world_size), True, 5, 2)
    steps = [None] * plan.schedule.num_steps
    for worker in range(workers):
        records, valid, *_ = plan.indices(range(worker, len(steps), workers))
        cuts = range(0, len(records), batch_size)
        steps[worker::workers] = [
            (records[cut : cut + batch_size].tolist(), valid[cut : cut + batch_size].tolist())
            for cut in cuts
        ]
    return steps


def epoch(count, world_size, batch_size, remainder):
    return [rank_steps(count, world_size, batch_size, remainder, r) for r in range(world_size)]


def records_of(ranks, only_valid=False):
    slots = (slot for steps in ranks for step in steps for slot in zip(*step))
    return sorted(record for record, valid in slots if valid or not only_valid)


def sizes(steps):
    return [len(records) for records, _ in steps]


def test_repeat():
    for count, world_size, batch_size in GRID:
        ranks = epoch(count, world_size, batch_size, "repeat")
        assert all(sizes(steps) == sizes(ranks[0]) for steps in ranks)
        assert set(sizes(ranks[0])[:-1]) <= {batch_size}
        assert set(records_of(ranks)) == set(range(count))
        assert len(records_of(ranks)) - count == -count % world_size


def test_drop():
    for count, world_size, batch_size in GRID:
        steps = count // (world_size * batch_size)
        if steps == 0:
            with pytest.raises(ValueError, match="epoch would be empty"):
                epoch(count, world_size, batch_size, "drop")
            continue
        ranks = epoch(count, world_size, batch_size, "drop")
        assert all(sizes(batches) == [batch_size] * steps for batches in ranks)
        assert len(set(records_of(ranks))) == steps * world_size * batch_size


def test_mask():
    for count, world_size, batch_size in GRID:
        ranks = epoch(count, world_size, batch_size, "mask")
        steps = -(-count // (world_size * batch_size))
        assert all(sizes(batches) == [batch_size] * steps for batches in ranks)
        assert records_of(ranks, only_valid=True) == list(range(count))


def test_uneven():
    for count, world_size, batch_size in GRID:
        ranks = epoch(count, world_size, batch_size, "uneven")
        assert records_of(ranks) == list(range(count))
        shares = [sum(sizes(steps)) for steps in ranks]
        assert max(shares) - min(shares) <= 1


@pytest.mark.parametrize("remainder", ["repeat", "drop", "mask", "uneven"])
def test_the_worker_count_changes_nothing(remainder):
    for count, world_size, batch_size in GRID[::3]:
        if remainder != "drop" or count >= world_size * batch_size:
            for rank in {0, world_size - 1}:
                case = count, world_size, batch_size, remainder, rank
                assert rank_steps(*case) == rank_steps(*case, 2) == rank_steps(*case, 5)


@pytest.mark.parametrize("remainder", ["repeat", "drop", "mask", "uneven"])
@pytest.mark.parametrize("count", [24, 25, 29, 47, 100, 863])
def test_a_step_holds_the_same_records_on_any_world_size(remainder, count):
    def global_steps(world_size):
        ranks = epoch(count, world_size, 24 // world_size, remainder)
        steps = itertools.zip_longest(*ranks, fillvalue=([], []))
        return [{record for records, _ in step for record in records} for step in steps]

    assert all(global_steps(size) == global_steps(1) for size in (2, 3, 4, 8, 24))


@pytest.mark.parametrize("size", [1, 2, 3, 15, 16, 17, 1000, 65537])
def test_the_shuffle_is_a_permutation(size):
    assert sorted(Permutation(size, derive_key(size))(np.arange(size))) == list(range(size))


def test_every_order_of_a_few_records_is_equally_likely():
    orders = Counter(tuple(Permutation(4, derive_key(key))(np.arange(4))) for key in range(2400))
    chi_square = sum((seen - 100) ** 2 / 100 for seen in orders.values())
    assert len(orders) == 24
    assert chi_square < 49.7  # The 99.9th percentile at 23 degrees of freedom.


def test_neighbours_are_unrelated():
    order = Permutation(100_000, derive_key(0))(np.arange(100_000))
    for lag in 1, 316, 317:  # The grid has 316 rows and 317 columns.
        assert abs(np.corrcoef(order[lag:], order[:-lag])[0, 1]) < 0.015
    assert abs(np.corrcoef(order, np.arange(100_000))[0, 1]) < 0.015


def test_a_trillion_records_need_no_memory():
    plan = EpochPlan(Schedule(10**12, 64, "repeat", 3, 8), True, 0, 0)
    records = plan.indices(range(10**9, 10**9 + 1)).records
    assert len(set(records)) == 64
    assert 0 <= records.min() < 10**11 < records.max() < 10**12


def test_seed_and_epoch_are_not_interchangeable():
    schedule = Schedule(50, 50, "repeat", 0, 1)
    slots = [EpochPlan(schedule, True, *key).indices(range(1)) for key in [(0, 1), (1, 0), (-1, 2)]]
    assert len({tuple(slot.records) for slot in slots}) == 3
    assert len({seed for slot in slots for seed in slot.seeds}) == 150


@pytest.mark.parametrize("size", [1, 2, 17, 1000, 10**12 + 3])
def test_a_permutation_can_be_undone(size):
    order, positions = Permutation(size, derive_key(size)), np.arange(max(size - 1000, 0), size)
    assert (order.inverse(order(positions)) == positions).all()
