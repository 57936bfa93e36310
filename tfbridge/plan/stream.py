"""The streaming shuffle: an order that each rank can serve by reading its own files in sequence.

The shards are laid end to end in a random order, and that sequence of records is cut into one
*share* for each rank. A share is cut again, between shards, into a few *streams*. Each *window*
takes the next part of every stream, and is permuted. With one rank, shards a to d, two streams and
windows of four:

    streams   c0 c1 a0 a1 a2 a3  |  d0 d1 d2 b0 b1 b2
    windows   (d1 c0 d0 c1)  (a0 b0 a1 d2)  (b2 a3 a2 b1)

A *place* is a position in all ranks' windows laid end to end. When an epoch is resumed on another
number of ranks, the places that are left are divided anew, and the windows stay as they were.

Saved states refer to these orders: never change them.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from tfbridge.arrays import Ints, Mask, part_bounds, run_index
from tfbridge.plan.hashing import WINDOW, derive_key
from tfbridge.plan.permutation import Permutation
from tfbridge.plan.range_sequence import RangeSequence
from tfbridge.plan.schedule import (
    BatchIndices,
    EpochPlan,
    RecordRun,
    ReshardHistory,
    Schedule,
    Window,
    extend_history,
)

NUM_STREAMS = 8  # The number of streams in a share, over all sources.
_MIN_STREAMS_PER_SOURCE = 2

_WINDOW_BYTES = 128 << 20
_MIN_WINDOW = 16
_MAX_WINDOW = 1 << 16
_CACHED_WINDOWS = 16


def default_window(num_records: int, num_bytes: int) -> int:
    """Return the number of records in a window, from their mean size. Saved states depend on it."""
    num_fitting = _WINDOW_BYTES * num_records // max(num_bytes, 1)
    return min(max(num_fitting, _MIN_WINDOW), _MAX_WINDOW)


class StreamPlan(EpochPlan):
    """The plan of a streaming shuffle over `sequences` of records, one for each source.

    Every window draws on each source in proportion to its size. `may_repeat` says that a sequence
    may hold a record more than once.
    """

    def __init__(
        self,
        schedule: Schedule,
        sequences: Sequence[RangeSequence],
        window: int,
        seed: int,
        epoch: int,
        divisions: ReshardHistory = (),
        may_repeat: bool = False,
    ) -> None:
        super().__init__(schedule, False, seed, epoch)
        self.divisions = extend_history(divisions, schedule.start, schedule.world_size)
        self._sequences = sequences
        self._window_size = window
        self._may_repeat = may_repeat
        _, first_world_size = self.divisions[0]
        last_reshard_place, _ = self.divisions[-1]
        self._share_bounds = part_bounds(schedule.num_records, first_world_size)
        # This rank's places since the last resharding, and how many of those it has used.
        self._rank_places = _places_of_rank(schedule.rank, schedule.num_records, self.divisions)
        self._num_used = (schedule.start - last_reshard_place) // schedule.world_size
        self._cached_windows: list[Window] = []  # Newest first.
        self._cached_streams: dict[int, list[RangeSequence]] = {}  # Of one share.

    def indices(self, steps: range) -> BatchIndices:
        _, valid = self.schedule.positions(steps)
        if self._rank_places.size:
            batch_size = self.schedule.batch_size
            batch_starts = np.arange(steps.start, steps.stop, steps.step)[:, None] * batch_size
            offsets = (batch_starts + np.arange(batch_size)).ravel()[: len(valid)]
            # Rows of padding repeat the last record, which is already loaded.
            offsets = np.minimum(self._num_used + offsets, self._rank_places.size - 1)
            places = self._rank_places(offsets)
        else:
            places = np.full(len(valid), self.schedule.num_records - 1)
        return self.at(places)._replace(valid=valid)

    def at(self, places: Ints) -> BatchIndices:
        records = np.empty_like(places)
        seeds = np.empty(len(places), np.uint64)
        for window in self.windows(places):
            first_row, stop_row = np.searchsorted(places, [window.start, window.stop])
            rows = slice(first_row, stop_row)
            offsets = places[rows] - window.start
            records[rows] = window.records[offsets]
            seeds[rows] = window.seeds[offsets]
        return BatchIndices(records, np.ones(len(places), bool), seeds, places)

    def replacement_places(self, place: int) -> Iterator[int]:
        window = self._window_at(place)
        return itertools.chain(
            range(place + 1, window.stop),  # The same window first, as it is already loaded.
            range(window.start, place),
            range(window.stop, self.schedule.num_records),
            range(window.start),
        )

    def windows(self, places: Ints) -> list[Window]:
        """Return the windows that hold these places, which must be in ascending order."""
        windows = []
        row = 0
        while row < len(places):
            window = self._window_at(int(places[row]))
            windows.append(window)
            row = int(np.searchsorted(places, window.stop))
        return windows

    def windows_ahead(self, places: Ints) -> list[Window]:
        windows = self.windows(places)
        stop = windows[-1].stop
        range_starts = self._rank_places.firsts
        range_stops = range_starts + self._rank_places.lengths
        next_range = np.searchsorted(range_stops, stop, "right")
        if next_range == len(range_starts):
            return windows
        next_place = max(stop, int(range_starts[next_range]))
        return [*windows, self._window_at(next_place)]

    def _window_at(self, place: int) -> Window:
        for window in self._cached_windows:
            if window.start <= place < window.stop:
                return window
        window = self._build_window_at(place)
        self._cached_windows = [window, *self._cached_windows[: _CACHED_WINDOWS - 1]]
        return window

    def _build_window_at(self, place: int) -> Window:
        share = int(run_index(self._share_bounds, place))
        share_start = int(self._share_bounds[share])
        if share not in self._cached_streams:  # Cutting a sequence of many ranges takes long.
            self._cached_streams = {share: self._cut_streams(share)}
        streams = self._cached_streams[share]
        stream_sizes = [stream.size for stream in streams]
        num_windows = -(-sum(stream_sizes) // self._window_size)
        window_starts = _WindowStarts(stream_sizes, num_windows)
        number = bisect.bisect_right(window_starts, place - share_start) - 1
        start = share_start + window_starts[number]

        parts = [_cut_windows(stream, number, number + 1, num_windows) for stream in streams]
        content = RangeSequence.concatenate(parts)
        key = derive_key(WINDOW, self.seed, self.epoch, share, number)
        records = content(Permutation(content.size, key)(np.arange(content.size)))
        seeds = self._seeds_of(records)
        if self._may_repeat:
            # What came earlier is in this share's earlier windows, and in the earlier shares.
            earlier = [_cut_windows(stream, 0, number, num_windows) for stream in streams]
            earlier += [sequence.cut(0, first) for sequence, first, _ in self._share_spans(share)]
            is_repeat = _find_repeats(records, RangeSequence.concatenate(earlier))
            self._reseed_repeats(seeds, start + np.arange(len(records)), is_repeat)
        return Window(start, _record_runs(parts), records, seeds)

    def _share_spans(self, share: int) -> Iterator[tuple[RangeSequence, int, int]]:
        """Yield each source's sequence, and where this share of it starts and stops."""
        num_shares = len(self._share_bounds) - 1
        num_extra = 0
        for sequence in self._sequences:
            # Records that do not divide evenly go round the ranks, so that the shares stay equal.
            sizes = np.roll(np.diff(part_bounds(sequence.size, num_shares)), num_extra)
            num_extra += sequence.size % num_shares
            yield sequence, int(sizes[:share].sum()), int(sizes[: share + 1].sum())

    def _cut_streams(self, share: int) -> list[RangeSequence]:
        streams_per_source = max(NUM_STREAMS // len(self._sequences), _MIN_STREAMS_PER_SOURCE)
        streams: list[RangeSequence] = []
        for sequence, start, stop in self._share_spans(share):
            records = sequence.cut(start, stop)
            even_cuts = part_bounds(records.size, streams_per_source)
            # Cut between shards, because a compressed one can only be read from its start.
            cuts = np.unique(records.bounds[np.searchsorted(records.bounds, even_cuts)]).tolist()
            streams += [records.cut(first, end) for first, end in zip(cuts, cuts[1:])]
        return streams


class _WindowStarts(Sequence[int]):
    """Where each window starts in its share. Each is computed when a binary search asks for it."""

    def __init__(self, stream_sizes: list[int], num_windows: int) -> None:
        self._stream_sizes = stream_sizes
        self._num_windows = num_windows

    def __len__(self) -> int:
        return self._num_windows

    def __getitem__(self, number: int) -> int:  # type: ignore[override]
        return sum(number * size // self._num_windows for size in self._stream_sizes)


def _cut_windows(stream: RangeSequence, first: int, stop: int, num_windows: int) -> RangeSequence:
    """Return the part of a stream that goes into the windows from `first` up to `stop`."""
    return stream.cut(first * stream.size // num_windows, stop * stream.size // num_windows)


def _record_runs(parts: list[RangeSequence]) -> list[RecordRun]:
    """Return the runs of consecutive records in a window, given its part of each stream."""
    runs: list[RecordRun] = []
    for stream_number, part in enumerate(parts):
        for first, length in zip(part.firsts.tolist(), part.lengths.tolist()):
            runs.append((stream_number, np.arange(first, first + length)))
    return runs


def _find_repeats(records: Ints, earlier: RangeSequence) -> Mask:
    """Return whether each record has come before, among `records` or in `earlier`."""
    is_repeat = np.ones(len(records), bool)
    _, first_rows = np.unique(records, return_index=True)
    is_repeat[first_rows] = False
    is_repeat |= earlier.contains(records)
    return is_repeat


def _places_of_rank(rank: int, num_places: int, history: ReshardHistory) -> RangeSequence:
    """Return the places that the last resharding in `history` gave to a rank."""
    unused = RangeSequence.between(np.array([0, num_places]))
    for (start, world_size), (stop, _) in zip(history, history[1:]):
        bounds = part_bounds(unused.size, world_size).tolist()
        used_per_rank = (stop - start) // world_size
        tails = [unused.cut(first + used_per_rank, end) for first, end in zip(bounds, bounds[1:])]
        unused = RangeSequence.concatenate(tails)
    _, world_size = history[-1]
    bounds = part_bounds(unused.size, world_size).tolist()
    return unused.cut(bounds[rank], bounds[rank + 1])
