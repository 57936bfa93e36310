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
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from tfbridge.arrays import Ints, part_bounds, run_index
from tfbridge.plan.hashing import WINDOW, derive_key, keyed
from tfbridge.plan.permutation import Permutation
from tfbridge.plan.range_sequence import RangeSequence
from tfbridge.plan.schedule import (
    BatchIndices,
    EpochPlan,
    ReshardHistory,
    Schedule,
    Window,
    continued,
)

LANES, _MIN_LANES_OF_SOURCE = 8, 2
_WINDOW_BYTES, _MIN_WINDOW, _MAX_WINDOW = 128 << 20, 16, 1 << 16


def default_window(num_records: int, num_bytes: int) -> int:
    """The number of records in a window, from their mean size. Saved states depend on it."""
    return min(max(_WINDOW_BYTES * num_records // max(num_bytes, 1), _MIN_WINDOW), _MAX_WINDOW)


class StreamPlan(EpochPlan):
    """The plan of a streaming shuffle over `tapes`, one for each source.

    Every window draws on each in proportion to its size. `may_repeat` says that a tape may hold a
    record more than once.
    """

    def __init__(
        self,
        schedule: Schedule,
        tapes: Sequence[RangeSequence],
        window: int,
        seed: int,
        epoch: int,
        divisions: ReshardHistory = (),
        may_repeat: bool = False,
    ) -> None:
        super().__init__(schedule, False, seed, epoch)
        self.divisions = continued(divisions, schedule.start, schedule.world_size)
        self._tapes, self._window, self._may_repeat = tapes, window, may_repeat
        self._shares = part_bounds(schedule.num_records, self.divisions[0][1])
        self._own = _places_of(schedule.rank, schedule.num_records, self.divisions)
        self._done = (schedule.start - self.divisions[-1][0]) // schedule.world_size
        self._latest: list[Window] = []
        self._latest_lanes: dict[int, list[RangeSequence]] = {}  # By share.

    def indices(self, steps: range) -> BatchIndices:
        valid, size = self.schedule.positions(steps)[1], self.schedule.batch_size
        own = (
            np.arange(steps.start, steps.stop, steps.step)[:, None] * size + np.arange(size)
        ).ravel()
        if self._own.size:  # Filler repeats the last record, which is at hand.
            places = self._own(np.minimum(self._done + own[: len(valid)], self._own.size - 1))
        else:
            places = np.full(len(valid), self.schedule.num_records - 1)
        return self.at(places)._replace(valid=valid)

    def at(self, places: Ints) -> BatchIndices:
        records, seeds = np.empty_like(places), np.empty(len(places), np.uint64)
        for window in self.windows(places):
            rows = slice(*np.searchsorted(places, [window.start, window.stop]))
            within = places[rows] - window.start
            records[rows], seeds[rows] = window.records[within], window.seeds[within]
        return BatchIndices(records, np.ones(len(places), bool), seeds, places)

    def replacement_places(self, place: int) -> Iterator[int]:
        window, end = self._window_at(place), self.schedule.num_records
        at_hand = range(place + 1, window.stop), range(window.start, place)
        return itertools.chain(*at_hand, range(window.stop, end), range(window.start))

    def windows(self, places: Ints) -> list[Window]:
        found, row = [], 0
        while row < len(places):
            found.append(self._window_at(int(places[row])))
            row = int(np.searchsorted(places, found[-1].stop))
        return found

    def windows_ahead(self, places: Ints) -> list[Window]:
        needed = self.windows(places)
        run = np.searchsorted(self._own.firsts + self._own.lengths, needed[-1].stop, "right")
        if run == len(self._own.firsts):
            return needed
        return [*needed, self._window_at(max(needed[-1].stop, int(self._own.firsts[run])))]

    def _window_at(self, place: int) -> Window:
        for window in self._latest:
            if window.start <= place < window.stop:
                return window
        share = int(run_index(self._shares, place))
        if share not in self._latest_lanes:  # Cutting them takes long on a tape of many runs.
            self._latest_lanes = {share: self._lanes(share)}
        lanes, first = self._latest_lanes[share], int(self._shares[share])
        count = -(-sum(lane.size for lane in lanes) // self._window)
        starts = _WindowStarts([lane.size for lane in lanes], count)
        number = bisect.bisect_right(starts, place - first) - 1
        parts = [
            own.cut(number * own.size // count, (number + 1) * own.size // count) for own in lanes
        ]
        runs = [
            (lane, np.arange(at, at + length))
            for lane, part in enumerate(parts)
            for at, length in zip(part.firsts.tolist(), part.lengths.tolist())
        ]
        content, key = (
            RangeSequence.joined(parts),
            derive_key(WINDOW, self.seed, self.epoch, share, number),
        )
        records = content(Permutation(content.size, key)(np.arange(content.size)))
        start, seeds = first + starts[number], keyed(self._augmentation_key, records)
        if self._may_repeat:
            before = [own.cut(0, number * own.size // count) for own in lanes]
            before += [tape.cut(0, start) for tape, start, _ in self._shares_of_tapes(share)]
            is_repeat = np.ones(len(records), bool)
            is_repeat[np.unique(records, return_index=True)[1]] = False
            is_repeat |= RangeSequence.joined(before).holds(records)
            self._draw_anew(seeds, start + np.arange(len(records)), is_repeat)
        self._latest = [window := Window(start, runs, records, seeds), *self._latest[:15]]
        return window

    def _shares_of_tapes(self, share: int) -> Iterator[tuple[RangeSequence, int, int]]:
        """Each tape, and where this share of it starts and stops."""
        ranks, extra_before = len(self._shares) - 1, 0
        for tape in self._tapes:
            # The sources' odd records go round the ranks, so that the shares stay equal.
            sizes = np.roll(np.diff(part_bounds(tape.size, ranks)), extra_before)
            extra_before += tape.size % ranks
            yield tape, int(sizes[:share].sum()), int(sizes[: share + 1].sum())

    def _lanes(self, share: int) -> list[RangeSequence]:
        lanes: list[RangeSequence] = []
        for tape, start, stop in self._shares_of_tapes(share):
            own = tape.cut(start, stop)
            count = max(LANES // len(self._tapes), _MIN_LANES_OF_SOURCE)
            # Between shards, because a compressed one can only be read from its start.
            cuts = np.unique(own.bounds[np.searchsorted(own.bounds, part_bounds(own.size, count))])
            lanes += map(own.cut, cuts[:-1].tolist(), cuts[1:].tolist())
        return lanes


class _WindowStarts(Sequence[int]):
    def __init__(self, lane_sizes: list[int], count: int) -> None:
        self._lane_sizes, self._count = lane_sizes, count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, number: int) -> int:  # type: ignore[override]
        return sum(number * size // self._count for size in self._lane_sizes)


def _places_of(rank: int, total: int, divisions: ReshardHistory) -> RangeSequence:
    left = RangeSequence.between(np.array([0, total]))
    for (start, ranks), (stop, _) in zip(divisions, divisions[1:]):
        bounds, done = part_bounds(left.size, ranks).tolist(), (stop - start) // ranks
        left = RangeSequence.joined([left.cut(a + done, b) for a, b in zip(bounds, bounds[1:])])
    return left.cut(*part_bounds(left.size, divisions[-1][1])[rank : rank + 2].tolist())
