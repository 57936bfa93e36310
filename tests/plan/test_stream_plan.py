import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tfbridge.plan.mixture import MixedOrder, apportion
from tfbridge.plan.range_sequence import RangeSequence
from tfbridge.plan.schedule import Schedule
from tfbridge.plan.stream import StreamPlan

shard_sizes = st.lists(st.integers(0, 30), min_size=1, max_size=12).filter(any)
small = st.integers(1, 7)


def plans(record_sequences, window, batch_size, world_size, remainder, start=0, divisions=()):
    total = sum(tape.size for tape in record_sequences)
    schedules = (
        Schedule(total, batch_size, remainder, r, world_size, start) for r in range(world_size)
    )
    return [
        StreamPlan(schedule, record_sequences, window, 3, 1, divisions) for schedule in schedules
    ]


def drawn(plan, steps=None):
    slots = plan.indices(range(plan.schedule.num_steps if steps is None else steps))
    return slots.records[slots.valid].tolist()


def tape_of(sizes):
    return RangeSequence.between(np.cumsum([0, *sizes])).shuffled(np.uint64(1))


@pytest.mark.slow
@given(shard_sizes, st.integers(1, 40), small, small, st.sampled_from(["repeat", "mask", "uneven"]))
def test_every_record_comes_once(sizes, window, batch_size, world_size, remainder):
    ranks = plans([tape_of(sizes)], window, batch_size, world_size, remainder)
    assert sorted(record for plan in ranks for record in drawn(plan)) == list(range(sum(sizes)))


@pytest.mark.slow
@given(shard_sizes, st.integers(1, 40), st.lists(st.tuples(small, small, small), max_size=4))
def test_resuming_on_any_ranks_repeats_and_loses_nothing(sizes, window, runs):
    seen, start, divisions, total = [], 0, (), sum(sizes)
    for batch_size, world_size, steps in runs:
        steps = min(steps, (total - start - 1) // (batch_size * world_size))
        ranks = plans([tape_of(sizes)], window, batch_size, world_size, "mask", start, divisions)
        seen += [record for plan in ranks for record in drawn(plan, steps)]
        start, divisions = ranks[0].schedule.position_after(steps), ranks[0].divisions
    ranks = plans([tape_of(sizes)], window, 2, 3, "mask", start, divisions)
    assert sorted(seen + [record for plan in ranks for record in drawn(plan)]) == list(range(total))


def test_a_window_is_bounded_draws_on_several_shards_and_reads_them_forwards():
    (_, plan, _) = plans([tape_of([500] * 48)], 200, 10, 3, "drop")
    reached = {}
    for window in plan.windows(plan.indices(range(plan.schedule.num_steps)).places):
        assert len(window.records) <= 208 and len(set(window.records // 500)) >= 8
        assert len(set(window.records[:20] // 500)) >= 4
        for _, (first, *rest) in window.runs:
            assert reached.get(first // 500, first) == first
            assert rest == list(range(first + 1, first + 1 + len(rest)))
            reached[first // 500] = first + 1 + len(rest)
    assert len(reached) == 16


@pytest.mark.slow
@given(st.lists(shard_sizes, min_size=1, max_size=3), st.data(), small)
@pytest.mark.parametrize("is_stream", [False, True])
def test_a_mixture_has_its_counts_and_wears_its_sources_evenly(
    is_stream, sources, data, world_size
):
    ends = np.cumsum([0, *map(sum, sources)])
    bounds = [base + np.cumsum([0, *sizes]) for base, sizes in zip(ends, sources)]
    counts, seen = [data.draw(st.integers(1, 90)) for _ in sources], np.zeros(ends[-1], int)
    for epoch in range(3):
        order = MixedOrder(bounds, counts, 0, epoch)
        if is_stream:
            records = [
                r
                for p in plans(order.record_sequences(), 9, 2, world_size, "mask")
                for r in drawn(p)
            ]
        else:
            records = order(np.arange(sum(counts)))
        assert np.histogram(records, ends - 0.5)[0].tolist() == counts
        seen += np.bincount(records, minlength=len(seen))
        assert all(np.ptp(counts) <= 1 for counts in np.split(seen, ends[1:-1]))


def test_apportioning():
    assert apportion(10, [1, 1, 1]) == [4, 3, 3]
    assert apportion(10**12, [0.7, 0, 0.3]) == [7 * 10**11, 0, 3 * 10**11]
