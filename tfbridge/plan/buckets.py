"""Rearranging an epoch so that each step's samples have like lengths.

The epoch's order is cut into pools of many steps. A pool is sorted by length and cut into steps,
and those are shuffled. When an epoch is resumed with steps of another size, the samples that are
left, those of the pool that was begun included, are pooled anew.

Saved states refer to these orders: never change them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tfbridge.arrays import Array, Ints, chunks
from tfbridge.plan.hashing import BUCKET, derive_key, keyed
from tfbridge.plan.permutation import Permutation
from tfbridge.plan.schedule import BatchIndices, EpochPlan, ReshardHistory, continued

# The padding falls with the steps in a pool, and every rank has to sort all of it.
_MIN_STEPS, _MAX_STEPS, _POOL_SAMPLES = 16, 1024, 1 << 20
# Lengths are blurred by up to this share. Or a dataset of one pool would repeat its batches.
_BLUR = 0.02
_KEPT_POOLS = 3


class _Stretch(NamedTuple):
    """The places from `start` on, in steps of one size. The first are `left` from before."""

    start: int
    step_size: int
    left: Ints


class BucketPlan(EpochPlan):
    """Another plan's epoch, in steps of like lengths. `lengths` gives those of its records."""

    def __init__(
        self,
        inner: EpochPlan,
        lengths: Callable[[Ints], Array],
        is_shuffled: bool,
        divisions: ReshardHistory,
    ) -> None:
        schedule = inner.schedule
        super().__init__(schedule, False, inner.seed, inner.epoch)
        self._inner, self._lengths, self._is_shuffled = inner, lengths, is_shuffled
        self.divisions = continued(divisions, schedule.start, schedule.global_batch)
        self._stretch = _Stretch(*self.divisions[0], np.empty(0, np.int64))
        for start, step_size in self.divisions[1:]:
            self._stretch = _Stretch(start, step_size, self._left_at(start))
        self._pools: list[tuple[int, Ints]] = []

    def at(self, places: Ints) -> BatchIndices:
        origins, pools = places.copy(), (places - self._stretch.start) // self._pool_size()
        # Earlier places are asked for only as stand-ins, for which any sample will do.
        for number in np.unique(pools[pools >= 0]).tolist():
            pool = dict(self._pools).get(number)
            if pool is None:
                pool = self._arranged(number)
                self._pools = [(number, pool), *self._pools][:_KEPT_POOLS]
            origins[pools == number] = pool[places[pools == number] - self._first_of(number)]
        return self._inner.at(origins)._replace(places=places)

    def _pool_size(self) -> int:
        """The samples in a pool. Pools are equal, as a short last one would be sorted poorly."""
        start, step_size, _ = self._stretch
        steps = -(-(self.schedule.num_records - start) // step_size)
        count = -(-steps // min(max(_POOL_SAMPLES // step_size, _MIN_STEPS), _MAX_STEPS))
        return -(-steps // count) * step_size

    def _first_of(self, pool: int) -> int:
        return self._stretch.start + pool * self._pool_size()

    def _left_at(self, position: int) -> Ints:
        """The inner plan's places that have been pooled by this position, and not yet used."""
        number = (position - self._stretch.start) // self._pool_size()
        waiting = self._stretch.left[(number + 1) * self._pool_size() :]
        return np.concatenate(
            [self._arranged(number)[position - self._first_of(number) :], waiting]
        )

    def _arranged(self, number: int) -> Ints:
        """The inner plan's place for each place of a pool."""
        (start, step_size, left), first = self._stretch, self._first_of(number)
        places = np.arange(first, min(self._first_of(number + 1), self.schedule.num_records))
        waiting = left[first - start :][: len(places)]
        places[: len(waiting)] = waiting
        records = (self._inner.at(own).records for own in chunks(places))
        lengths = np.concatenate(list(map(self._lengths, records)))
        if not self._is_shuffled:
            return places[np.argsort(-lengths, kind="stable")]
        key = derive_key(BUCKET, self.seed, self.epoch, first)
        blur = 1 + keyed(key, places) * (_BLUR / 2**64)
        ranked = places[np.argsort(lengths * blur, kind="stable")]
        # A short last step is cut out anywhere, so that "drop" does not favour a length.
        steps, odd = divmod(len(places), step_size)
        cut = slice(at := int(key) % (steps + 1) * step_size, at + odd)
        whole = np.delete(ranked, cut).reshape(steps, step_size)
        order = Permutation(steps, derive_key(BUCKET, int(key)))(np.arange(steps))
        return np.concatenate([whole[order].ravel(), ranked[cut]])
