"""The streaming shuffle: an order that each rank can serve by reading its own files in sequence.

The shards are laid out in a random order, and that tape is cut into one share for each rank. A
share is cut again, between shards, into a few lanes. Each window takes the next part of every
lane, and is permuted. With one rank, shards a to d, two lanes and windows of four:

    lanes     c0 c1 a0 a1 a2 a3  |  d0 d1 d2 b0 b1 b2
    windows   (d1 c0 d0 c1)  (a0 b0 a1 d2)  (b2 a3 a2 b1)

A place counts through the ranks' windows laid end to end. When an epoch is resumed on another
number of ranks, the places that are left are divided anew, and the windows stay as they were.

Saved states refer to these orders: never change them.
"""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tfbridge.arrays import Ints
from tfbridge.plan.hashing import AUGMENTATION, WINDOW, derive_key, keyed
from tfbridge.plan.permutation import Permutation
from tfbridge.plan.schedule import Divisions, Schedule, Slots
from tfbridge.plan.tape import Tape

_LANES, _MIN_LANES_OF_SOURCE = 8, 2
_WINDOW_BYTES, _MIN_WINDOW, _MAX_WINDOW = 128 << 20, 16, 1 << 16


def default_window(num_records: int, num_bytes: int) -> int:
    return min(max(_WINDOW_BYTES * num_records // max(num_bytes, 1), _MIN_WINDOW), _MAX_WINDOW)


class Window(NamedTuple):
    start: int  # Its first place.
    runs: list[tuple[int, int, int]]  # A lane, a first record and a count, within one shard.
    records: Ints

    @property
    def stop(self) -> int:
        return self.start + len(self.records)


class StreamPlan:
    """`tapes` has one for each source. Every window draws on each in proportion to its size."""

    def __init__(
        self,
        schedule: Schedule,
        tapes: Sequence[Tape],
        window: int,
        seed: int,
        epoch: int,
        divisions: Divisions = (),
    ) -> None:
        self.schedule, self.epoch = schedule, epoch
        earlier = tuple(own for own in divisions if own[0] < schedule.start)
        is_same = earlier and earlier[-1][1] == schedule.world_size
        self.divisions = earlier if is_same else (*earlier, (schedule.start, schedule.world_size))
        self._tapes, self._window, self._seed = tapes, window, seed
        self._shares = _part_bounds(schedule.num_records, self.divisions[0][1])
        self._own = _places_of(schedule.rank, schedule.num_records, self.divisions)
        self._done = (schedule.start - self.divisions[-1][0]) // schedule.world_size
        self._augmentation_key = derive_key(AUGMENTATION, seed, epoch)
        self._latest: list[Window] = []

    def slots(self, steps: range) -> Slots:
        valid, size = self.schedule.positions(steps)[1], self.schedule.batch_size
        own = (
            np.arange(steps.start, steps.stop, steps.step)[:, None] * size + np.arange(size)
        ).ravel()
        if self._own.size:  # Filler repeats the last record, which is at hand.
            places = self._own(np.minimum(self._done + own[: len(valid)], self._own.size - 1))
        else:
            places = np.full(len(valid), self.schedule.num_records - 1)
        return self.at(places)._replace(valid=valid)

    def at(self, places: Ints) -> Slots:
        """Of places in ascending order."""
        records = np.empty_like(places)
        for window in self.windows(places):
            rows = slice(*np.searchsorted(places, [window.start, window.stop]))
            records[rows] = window.records[places[rows] - window.start]
        seeds = keyed(self._augmentation_key, records)
        return Slots(records, np.ones(len(places), bool), seeds, places)

    def after(self, place: int) -> int:
        window = self._window_at(place)
        return place + 1 if place + 1 < window.stop else window.start

    def windows(self, places: Ints) -> list[Window]:
        found, row = [], 0
        while row < len(places):
            found.append(self._window_at(int(places[row])))
            row = int(np.searchsorted(places, found[-1].stop))
        return found

    def window_after(self, window: Window) -> Window | None:
        """The next one that this rank needs."""
        run = np.searchsorted(self._own.firsts + self._own.lengths, window.stop, "right")
        if run == len(self._own.firsts):
            return None
        return self._window_at(max(window.stop, int(self._own.firsts[run])))

    def _window_at(self, place: int) -> Window:
        for window in self._latest:
            if window.start <= place < window.stop:
                return window
        share = int(np.searchsorted(self._shares, place, "right")) - 1
        lanes, first = self._lanes(share), int(self._shares[share])
        count = -(-sum(lane.size for lane in lanes) // self._window)
        starts = _WindowStarts([lane.size for lane in lanes], count)
        number = bisect.bisect_right(starts, place - first) - 1
        parts = [
            own.cut(number * own.size // count, (number + 1) * own.size // count) for own in lanes
        ]
        runs = [
            (lane, *run)
            for lane, part in enumerate(parts)
            for run in zip(part.firsts.tolist(), part.lengths.tolist())
        ]
        content, key = Tape.joined(parts), derive_key(WINDOW, self._seed, self.epoch, share, number)
        records = content(Permutation(content.size, key)(np.arange(content.size)))
        self._latest = [Window(first + starts[number], runs, records), *self._latest[:15]]
        return self._latest[0]

    def _lanes(self, share: int) -> list[Tape]:
        ranks, extra_before = len(self._shares) - 1, 0
        lanes: list[Tape] = []
        for tape in self._tapes:
            # The sources' odd records go round the ranks, so that the shares stay equal.
            sizes = np.roll(np.diff(_part_bounds(tape.size, ranks)), extra_before)
            extra_before += tape.size % ranks
            own = tape.cut(int(sizes[:share].sum()), int(sizes[: share + 1].sum()))
            count = max(_LANES // len(self._tapes), _MIN_LANES_OF_SOURCE)
            # Between shards, because a compressed one can only be read from its start.
            cuts = np.unique(own.bounds[np.searchsorted(own.bounds, _part_bounds(own.size, count))])
            lanes += map(own.cut, cuts[:-1].tolist(), cuts[1:].tolist())
        return lanes


class _WindowStarts(Sequence[int]):
    def __init__(self, lane_sizes: list[int], count: int) -> None:
        self._lane_sizes, self._count = lane_sizes, count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, number: int) -> int:  # type: ignore[override]
        return sum(number * size // self._count for size in self._lane_sizes)


def _part_bounds(total: int, parts: int) -> Ints:
    numbers = np.arange(parts + 1)
    return numbers * (total // parts) + np.minimum(numbers, total % parts)


def _places_of(rank: int, total: int, divisions: Divisions) -> Tape:
    left = Tape.between(np.array([0, total]))
    for (start, ranks), (stop, _) in zip(divisions, divisions[1:]):
        bounds, done = _part_bounds(left.size, ranks).tolist(), (stop - start) // ranks
        left = Tape.joined([left.cut(a + done, b) for a, b in zip(bounds, bounds[1:])])
    return left.cut(*_part_bounds(left.size, divisions[-1][1])[rank : rank + 2].tolist())
