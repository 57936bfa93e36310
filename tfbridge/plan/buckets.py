"""Rearranging an epoch so that the samples of each step have similar lengths.

A *place* is a position in the epoch's order. The order is cut into *pools* of many steps. A pool
is sorted by length and cut into steps, and those are shuffled. When an epoch is resumed with steps
of another size, the samples that are left, those of the pool that was begun included, are pooled
anew.

Saved states refer to these orders: never change them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tfbridge.arrays import Array, Ints, chunks
from tfbridge.plan.hashing import BUCKET, derive_key, hash_with_key
from tfbridge.plan.permutation import Permutation
from tfbridge.plan.schedule import BatchIndices, EpochPlan, ReshardHistory, extend_history

# A pool of more steps needs less padding, but every rank has to sort all of it.
_POOL_SAMPLES = 1 << 20
_MIN_STEPS = 16
_MAX_STEPS = 1024
# Lengths get noise of up to this fraction. Or a dataset of one pool would repeat its batches.
_LENGTH_NOISE = 0.02
_CACHED_POOLS = 3


class _Segment(NamedTuple):
    """The rest of the epoch from the place `start` on, in steps of one size."""

    start: int
    step_size: int
    carried_over: Ints  # The inner plan's places that the segment before pooled but did not use.


class BucketPlan(EpochPlan):
    """The epoch of an `inner` plan, rearranged. `lengths` gives the lengths of its records."""

    def __init__(
        self,
        inner: EpochPlan,
        lengths: Callable[[Ints], Array],
        is_shuffled: bool,
        divisions: ReshardHistory,
    ) -> None:
        schedule = inner.schedule
        super().__init__(schedule, False, inner.seed, inner.epoch)
        self._inner = inner
        self._lengths = lengths
        self._is_shuffled = is_shuffled
        self.divisions = extend_history(divisions, schedule.start, schedule.global_batch)
        start, step_size = self.divisions[0]
        self._segment = _Segment(start, step_size, np.empty(0, np.int64))
        for start, step_size in self.divisions[1:]:
            self._segment = _Segment(start, step_size, self._unused_at(start))
        self._cached_pools: list[tuple[int, Ints]] = []  # With their numbers, newest first.

    def at(self, places: Ints) -> BatchIndices:
        inner_places = places.copy()
        pool_numbers = (places - self._segment.start) // self._pool_size()
        # Places before the segment only replace damaged records, for which any sample will do.
        for number in np.unique(pool_numbers[pool_numbers >= 0]).tolist():
            is_in_pool = pool_numbers == number
            offsets = places[is_in_pool] - self._pool_start(number)
            inner_places[is_in_pool] = self._pool(number)[offsets]
        return self._inner.at(inner_places)._replace(places=places)

    def _pool(self, number: int) -> Ints:
        pool = dict(self._cached_pools).get(number)
        if pool is None:
            pool = self._arrange_pool(number)
            self._cached_pools = [(number, pool), *self._cached_pools][:_CACHED_POOLS]
        return pool

    def _pool_size(self) -> int:
        """Return the samples in a pool. Pools are equal, as a short last one would sort poorly."""
        start, step_size, _ = self._segment
        num_steps = -(-(self.schedule.num_records - start) // step_size)
        max_steps_per_pool = min(max(_POOL_SAMPLES // step_size, _MIN_STEPS), _MAX_STEPS)
        num_pools = -(-num_steps // max_steps_per_pool)
        steps_per_pool = -(-num_steps // num_pools)
        return steps_per_pool * step_size

    def _pool_start(self, number: int) -> int:
        return self._segment.start + number * self._pool_size()

    def _unused_at(self, place: int) -> Ints:
        """Return the inner plan's places that have been pooled by this place, but not used."""
        number = (place - self._segment.start) // self._pool_size()
        rest_of_pool = self._arrange_pool(number)[place - self._pool_start(number) :]
        still_carried = self._segment.carried_over[(number + 1) * self._pool_size() :]
        return np.concatenate([rest_of_pool, still_carried])

    def _arrange_pool(self, number: int) -> Ints:
        """Return the inner plan's place for each place of a pool."""
        segment = self._segment
        start = self._pool_start(number)
        stop = min(self._pool_start(number + 1), self.schedule.num_records)
        places = np.arange(start, stop)
        carried = segment.carried_over[start - segment.start :][: len(places)]
        places[: len(carried)] = carried
        record_chunks = (self._inner.at(chunk).records for chunk in chunks(places))
        lengths = np.concatenate([self._lengths(records) for records in record_chunks])
        if not self._is_shuffled:
            return places[np.argsort(-lengths, kind="stable")]
        key = derive_key(BUCKET, self.seed, self.epoch, start)
        noise = 1 + hash_with_key(key, places) * (_LENGTH_NOISE / 2**64)
        by_length = places[np.argsort(lengths * noise, kind="stable")]
        return _shuffle_steps(by_length, segment.step_size, int(key))


def _shuffle_steps(places: Ints, step_size: int, key: int) -> Ints:
    """Cut sorted places into steps and shuffle those. A step that is not full comes last."""
    num_steps, short_size = divmod(len(places), step_size)
    # The short step is cut out anywhere, so that remainder="drop" does not favour a length.
    short_start = key % (num_steps + 1) * step_size
    short_step = slice(short_start, short_start + short_size)
    full_steps = np.delete(places, short_step).reshape(num_steps, step_size)
    order = Permutation(num_steps, derive_key(BUCKET, key))(np.arange(num_steps))
    return np.concatenate([full_steps[order].ravel(), places[short_step]])
