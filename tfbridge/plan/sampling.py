"""The order of an epoch after `select()`, `weighted()` or `bucketed()`, which give a `Sampling`.

Such an epoch is first planned as a plain one, over its *draws*. Weights turn a draw into one of the
sampling's *samples*, and a selection turns that into a *stored sample*. Without them, the three are
the same number. A mixture has one sampling for each of its datasets.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tfbridge.arrays import Array, ImmutableArray, Ints, Mask, run_bounds, run_index
from tfbridge.plan.buckets import BucketPlan
from tfbridge.plan.hashing import derive_key
from tfbridge.plan.orders import Mixture, Order, StreamedMixture
from tfbridge.plan.schedule import BatchIndices, EpochPlan, ReshardHistory, Schedule, Window
from tfbridge.plan.selection import Selection
from tfbridge.plan.weights import Weights

# These are both keys of a saved state and fields of a `Sampling`.
SAMPLING_KEYS = "selection", "weights", "lengths"


class Lengths(NamedTuple):
    """The length of each of a sampling's samples, as float32, and a digest of them."""

    held: ImmutableArray
    digest: str


class Sampling(NamedTuple):
    """Which of `num_stored` samples an epoch takes, how often, and with which lengths.

    The weights and lengths are those of the selected samples, in the selection's order.
    """

    num_stored: int
    selection: Selection | None = None
    weights: Weights | None = None
    epoch_size: int | None = None
    lengths: Lengths | None = None

    @property
    def num_samples(self) -> int:
        if self.selection is None:
            return self.num_stored
        return self.selection.size

    @property
    def num_draws(self) -> int:
        return self.epoch_size or self.num_samples

    @property
    def is_plain(self) -> bool:
        """Whether it leaves the dataset as it is."""
        return not (self.selection or self.weights or self.lengths)

    @property
    def needs_random_access(self) -> str | None:
        """The call that rules out reading in sequence, as a message names it, or None."""
        if self.weights:
            return "weighted()"
        if self.lengths:
            return "bucketed()"
        if self.selection and not self.selection.is_ascending:
            return "select() with numbers that do not ascend"
        return None

    def stored(self, samples: Ints) -> Ints:
        """Return the stored number of each sample."""
        if self.selection is None:
            return samples
        return self.selection.stored(samples)

    def draw_bounds(self, shard_bounds: Ints) -> Ints:
        """Return the first draw of each shard, and then the end.

        Only a streaming shuffle needs the shards, so under random access all count as one.
        """
        if self.needs_random_access:
            return np.array([0, self.num_draws])
        if self.selection is None:
            return shard_bounds
        return self.selection.count_before(shard_bounds)


@dataclass(frozen=True)
class SampledOrder:
    """An `Order` of stored samples, made from an order of `draws`."""

    draws: Order
    views: Sequence[Sampling]  # One for each dataset. Pickles fix the field's name.

    @property
    def size(self) -> int:
        return self.draws.size

    @property
    def shuffle(self) -> bool | str:
        if self.draws.shuffle:
            return self.draws.shuffle
        return any(sampling.needs_random_access for sampling in self.views)

    def settings(self) -> dict[str, Any]:
        settings = self.draws.settings()
        for key in SAMPLING_KEYS:
            parts = [getattr(sampling, key) for sampling in self.views]
            digests = [part.digest if part else "" for part in parts]
            if any(digests):
                settings[key] = hashlib.sha256(",".join(digests).encode()).hexdigest()[:32]
        return settings

    def plan(self, schedule: Schedule, epoch: int, divisions: ReshardHistory = ()) -> EpochPlan:
        plan = self.draws.plan(schedule, epoch, divisions)
        lookup = _DrawLookup(self.views, plan.seed, epoch)
        if is_bucketed(self):
            plan = BucketPlan(plan, lookup.lengths, bool(self.draws.shuffle), divisions)
        is_mixture = isinstance(self.draws, (Mixture, StreamedMixture))
        return _SampledPlan(plan, lookup.stored, is_mixture)


def is_bucketed(order: Order) -> bool:
    """Return whether an order groups its samples by length."""
    return isinstance(order, SampledOrder) and any(sampling.lengths for sampling in order.views)


class _DrawLookup:
    """Looks up the draws of one epoch. Draws and stored samples count through all samplings."""

    def __init__(self, samplings: Sequence[Sampling], seed: int, epoch: int) -> None:
        self._samplings = samplings
        self._epoch = epoch
        self._keys = [derive_key(seed, number) for number in range(len(samplings))]
        self._first_draws = run_bounds([sampling.num_draws for sampling in samplings])
        self._first_stored = run_bounds([sampling.num_stored for sampling in samplings])

    def stored(self, draws: Ints) -> tuple[Ints, Mask]:
        """Return each draw's stored sample, and whether another draw is that sample's first."""
        records = np.empty_like(draws)
        is_repeat = np.empty(len(draws), bool)
        for number, rows in self._rows_by_sampling(draws):
            sampling = self._samplings[number]
            samples, is_drawn_again = self._draw_samples(number, draws[rows])
            records[rows] = sampling.stored(samples) + self._first_stored[number]
            if sampling.selection:
                is_repeat[rows] = is_drawn_again | sampling.selection.is_repeat(samples)
            else:
                is_repeat[rows] = is_drawn_again
        return records, is_repeat

    def lengths(self, draws: Ints) -> Array:
        """Return each draw's length. Draws without one get -1, so that they share their steps."""
        lengths = np.full(len(draws), -1, np.float32)
        for number, rows in self._rows_by_sampling(draws):
            sampling = self._samplings[number]
            if sampling.lengths:
                samples, _ = self._draw_samples(number, draws[rows])
                lengths[rows] = sampling.lengths.held.values.take(samples)
        return lengths

    def _rows_by_sampling(self, draws: Ints) -> Iterator[tuple[int, slice | Ints]]:
        """Yield each sampling's number, and the rows of `draws` that belong to it."""
        if len(self._samplings) == 1:
            yield 0, slice(None)
            return
        numbers = run_index(self._first_draws, draws)
        for number in range(len(self._samplings)):
            yield number, np.flatnonzero(numbers == number)

    def _draw_samples(self, number: int, draws: Ints) -> tuple[Ints, Mask | bool]:
        """Return the samples of one sampling's draws, and whether weights drew each before."""
        sampling = self._samplings[number]
        draws = draws - self._first_draws[number]
        if sampling.weights is None:
            return draws, False
        return sampling.weights.drawn(draws, sampling.num_draws, self._keys[number], self._epoch)


class _SampledPlan(EpochPlan):
    """An `inner` plan of draws, with each replaced by its stored sample and that sample's seed."""

    def __init__(
        self, inner: EpochPlan, to_stored: Callable[[Ints], tuple[Ints, Mask]], is_mixture: bool
    ) -> None:
        super().__init__(inner.schedule, False, inner.seed, inner.epoch)
        self.divisions = inner.divisions
        self._inner = inner
        self._to_stored = to_stored
        self._is_mixture = is_mixture
        self._cached_windows: dict[int, Window] = {}  # By their starts.

    def indices(self, steps: range) -> BatchIndices:
        return self._convert_indices(self._inner.indices(steps))

    def at(self, places: Ints) -> BatchIndices:
        return self._convert_indices(self._inner.at(places))

    def replacement_places(self, place: int) -> Iterator[int]:
        return self._inner.replacement_places(place)

    def windows_ahead(self, places: Ints) -> list[Window]:
        windows = []
        for inner_window in self._inner.windows_ahead(places):
            window = self._cached_windows.get(inner_window.start)
            if window is None:
                window = self._convert_window(inner_window)
            windows.append(window)
        if windows:
            self._cached_windows = {window.start: window for window in windows}
        return windows

    def _convert_window(self, window: Window) -> Window:
        runs = []
        for stream, draws in window.runs:
            records, _ = self._to_stored(draws)
            runs.append((stream, records))
        return Window(window.start, runs, np.concatenate([records for _, records in runs]))

    def _convert_indices(self, indices: BatchIndices) -> BatchIndices:
        draws = indices.records
        records, is_repeat = self._to_stored(draws)
        if self._is_mixture:  # A draw that the mixture repeats shows it by having another seed.
            is_repeat |= indices.seeds != self._seeds_of(draws)
        seeds = self._seeds_of(records)
        self._reseed_repeats(seeds, indices.places, is_repeat)
        return indices._replace(records=records, seeds=seeds)
