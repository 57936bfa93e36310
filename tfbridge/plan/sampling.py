"""The orders of views: selections, weights and buckets, of one dataset or of those in a mixture.

A view's epoch is first planned as a plain one, over its *draws*. Weights turn a draw into one of
the view's samples, and a selection turns that into a stored sample. Without them, the three are
the same number.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tfbridge.arrays import Array, Held, Ints, Mask, run_bounds, run_index
from tfbridge.plan.buckets import BucketPlan
from tfbridge.plan.hashing import derive_key, keyed
from tfbridge.plan.orders import Mixture, Order, StreamedMixture
from tfbridge.plan.schedule import BatchIndices, EpochPlan, ReshardHistory, Schedule, Window
from tfbridge.plan.selection import Selection
from tfbridge.plan.weights import Weights

SAMPLING_KEYS = "selection", "weights", "lengths"  # Of a saved state, and fields of a `Sampling`.


class Lengths(NamedTuple):
    """The length of each of a view's samples, as float32, and a digest of them."""

    held: Held
    digest: str


class Sampling(NamedTuple):
    """What has been chosen of `num_stored` samples. The weights and lengths follow the choice."""

    num_stored: int
    selection: Selection | None = None
    weights: Weights | None = None
    epoch_size: int | None = None
    lengths: Lengths | None = None

    @property
    def num_samples(self) -> int:
        return self.selection.size if self.selection else self.num_stored

    @property
    def num_draws(self) -> int:
        return self.epoch_size or self.num_samples

    @property
    def is_plain(self) -> bool:
        return not (self.selection or self.weights or self.lengths)

    @property
    def needs_random_access(self) -> str | None:
        """What of it cannot be served by reading in sequence, as a message names it."""
        if self.weights or self.lengths:
            return "weighted()" if self.weights else "bucketed()"
        is_ascending = not self.selection or self.selection.is_ascending
        return None if is_ascending else "select() with numbers that do not ascend"

    def stored(self, samples: Ints) -> Ints:
        return self.selection.stored(samples) if self.selection else samples

    def draw_bounds(self, shard_bounds: Ints) -> Ints:
        """The first draw of each shard, and the end. Only a stream needs more than the ends."""
        if self.needs_random_access:
            return np.array([0, self.num_draws])
        return self.selection.counts_before(shard_bounds) if self.selection else shard_bounds


@dataclass(frozen=True)
class SampledOrder:
    """An `Order` of the stored samples of `views`, made from one of their `draws`."""

    draws: Order
    views: Sequence[Sampling]

    @property
    def size(self) -> int:
        return self.draws.size

    @property
    def shuffle(self) -> bool | str:
        return self.draws.shuffle or any(view.needs_random_access for view in self.views)

    def settings(self) -> dict[str, Any]:
        settings = self.draws.settings()
        for key in SAMPLING_KEYS:
            digests = [getattr(getattr(view, key), "digest", "") for view in self.views]
            if any(digests):
                settings[key] = hashlib.sha256(",".join(digests).encode()).hexdigest()[:32]
        return settings

    def plan(self, schedule: Schedule, epoch: int, divisions: ReshardHistory = ()) -> EpochPlan:
        plan = self.draws.plan(schedule, epoch, divisions)
        lookup = _Lookup(self.views, plan.seed, epoch)
        if is_bucketed(self):
            plan = BucketPlan(plan, lookup.lengths, bool(self.draws.shuffle), divisions)
        return _ViewPlan(plan, lookup.stored, isinstance(self.draws, (Mixture, StreamedMixture)))


def is_bucketed(order: Order) -> bool:
    return isinstance(order, SampledOrder) and any(view.lengths for view in order.views)


class _Lookup:
    """What the draws of one epoch stand for. Draws and stored samples count through all views."""

    def __init__(self, views: Sequence[Sampling], seed: int, epoch: int) -> None:
        self._views, self._epoch = views, epoch
        self._keys = [derive_key(seed, number) for number in range(len(views))]
        self._first_draws = run_bounds([view.num_draws for view in views])
        self._bases = run_bounds([view.num_stored for view in views])

    def stored(self, draws: Ints) -> tuple[Ints, Mask]:
        """Each draw's stored sample, and whether another draw is that sample's first."""
        records, repeats = np.empty_like(draws), np.empty(len(draws), bool)
        for number, rows, samples, is_repeat in self._samples(draws):
            view = self._views[number]
            records[rows] = view.stored(samples) + self._bases[number]
            repeats[rows] = is_repeat | (
                view.selection.repeats(samples) if view.selection else False
            )
        return records, repeats

    def lengths(self, draws: Ints) -> Array:
        """Each draw's length, or -1 in a view that has none: those then share their steps."""
        lengths = np.full(len(draws), -1, np.float32)
        for number, rows, samples, _ in self._samples(draws):
            if own := self._views[number].lengths:
                lengths[rows] = own.held.values.take(samples)
        return lengths

    def _samples(self, draws: Ints) -> Iterator[tuple[int, Any, Ints, Mask | bool]]:
        members = run_index(self._first_draws, draws) if len(self._views) > 1 else None
        for number, view in enumerate(self._views):
            rows = slice(None) if members is None else np.flatnonzero(members == number)
            own = draws[rows] - self._first_draws[number]
            if view.weights:
                key = self._keys[number]
                yield number, rows, *view.weights.drawn(own, view.num_draws, key, self._epoch)
            else:
                yield number, rows, own, False


class _ViewPlan(EpochPlan):
    """A plan of draws, with each replaced by its stored sample and the seed of that."""

    def __init__(
        self, inner: EpochPlan, stored: Callable[[Ints], tuple[Ints, Mask]], is_mixture: bool
    ) -> None:
        super().__init__(inner.schedule, False, inner.seed, inner.epoch)
        self._inner, self._stored, self.divisions = inner, stored, inner.divisions
        self._usual_seeds = functools.partial(keyed, self._augmentation_key)
        self._is_mixture = is_mixture
        self._latest: dict[int, Window] = {}

    def indices(self, steps: range) -> BatchIndices:
        return self._replaced(self._inner.indices(steps))

    def at(self, places: Ints) -> BatchIndices:
        return self._replaced(self._inner.at(places))

    def replacement_places(self, place: int) -> Iterator[int]:
        return self._inner.replacement_places(place)

    def windows_ahead(self, places: Ints) -> list[Window]:
        if windows := self._inner.windows_ahead(places):
            known = self._latest
            self._latest = {own.start: known.get(own.start) or self._window(own) for own in windows}
        return [self._latest[own.start] for own in windows]

    def _window(self, window: Window) -> Window:
        runs = [(lane, self._stored(draws)[0]) for lane, draws in window.runs]
        return Window(window.start, runs, np.concatenate([records for _, records in runs]))

    def _replaced(self, slots: BatchIndices) -> BatchIndices:
        records, is_repeat = self._stored(slots.records)
        if self._is_mixture:  # It has given its own repeats other seeds.
            is_repeat |= slots.seeds != self._usual_seeds(slots.records)
        self._draw_anew(seeds := self._usual_seeds(records), slots.places, is_repeat)
        return slots._replace(records=records, seeds=seeds)
