"""What a sample of records shows of each feature: its type, its lengths and its encoding."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import Any

import numpy as np

from tfbridge.arrays import Ints, run_sums
from tfbridge.backends.protocols import Column
from tfbridge.backends.python.reference import refuse_long_lists
from tfbridge.backends.selection import Backend
from tfbridge.errors import CorruptRecordError, FeatureError, RowError
from tfbridge.example import decode, wire
from tfbridge.example.specs import VarLen
from tfbridge.records.format.payloads import Payloads
from tfbridge.tools.common import Report
from tfbridge.tools.sampling import image_format
from tfbridge.tools.specs import Encoding, encoding_of

_EXAMINED_VALUES, _SHORT_TEXT = 64, 32


class Summary:
    """One feature so far, or the steps of one feature list."""

    def __init__(self) -> None:
        self.dtypes, self.images = set[str](), set[str]()
        self.encodings: set[Encoding] = set()
        self.is_short_text = True  # Whether all bytes values were.
        self.number_lengths: set[int] = set()  # As `lengths`, of numbers only.
        self.lengths, self.sizes = set[int](), set[int]()  # Each with its extremes, at least.
        self.present = self.listed = 0  # Records in which it is set, and that have it at all.
        self.has_unset = False

    def add(self, column: Column, data: memoryview) -> None:
        """Take one record's column, whose bytes are spans of `data`."""
        self.listed, self.has_unset = self.listed + 1, self.has_unset or not column.present.all()
        if not column.present.any():
            return
        self.present += 1
        self.dtypes.add(column.dtype)
        self.lengths.update(_extremes(column.lengths[column.present]))
        if column.dtype == "bytes":
            sizes = column.values[:, 1] - column.values[:, 0]
            totals = (
                run_sums(sizes, column.lengths) if len(column.lengths) > 1 else sizes.sum()[None]
            )
            self.sizes.update(_extremes(totals[column.present]))
            for start, end in column.values[_examined(sizes)].tolist():
                self.images.update(filter(None, [image_format(bytes(data[start:end][:12]))]))
                self.encodings.add(encoding_of(data[start:end]))
                self.is_short_text = self.is_short_text and _is_short_text(data[start:end])
        else:
            self.number_lengths.update(_extremes(column.lengths[column.present]))

    @property
    def has_nulls_as_bytes(self) -> bool:
        """Whether it is numbers of one dtype, except for empty bytes."""
        return len(self.dtypes) == 2 and self.sizes == {0}

    def report(self) -> Report:
        return {
            "dtypes": sorted(self.dtypes),
            "present": self.present,
            "min_length": min(self.lengths, default=None),
            "max_length": max(self.lengths, default=None),
            "images": sorted(self.images),
            "min_bytes": min(self.sizes, default=None),
            "max_bytes": max(self.sizes, default=None),
        }


class Survey:
    """The summaries of the records so far, and how many of them are of each of the `kinds`."""

    def __init__(self, backend: Backend) -> None:
        self.kinds = collections.Counter[str]()
        self.features: dict[str, Summary] = collections.defaultdict(Summary)
        self.lists: dict[str, Summary] = collections.defaultdict(Summary)
        self._parser = backend.parser()

    def add(self, payload: bytes) -> None:
        record = Payloads.joined([payload])
        try:
            # Other messages often parse as empty Examples, but have fields that those lack.
            list(wire.submessages(payload, (0, len(payload)), decode.FEATURE_LISTS))
            refuse_long_lists(record)
            features, lists = self._features(record), dict(self._lists(record))
        except (CorruptRecordError, RowError):
            self.kinds["other"] += 1
            return
        self.kinds["SequenceExample" if lists else "Example"] += 1
        for key, column in features.items():
            self.features[key].add(column, record.buffer.data)
        for key, steps in lists.items():
            if isinstance(steps, Column):
                self.lists[key].add(steps, record.buffer.data)
            else:
                self.lists[key].dtypes.update(steps)
                self.lists[key].present += 1

    def _features(self, record: Payloads) -> dict[str, Column]:
        data, stored = record.buffer.data, _latest(record, decode.FEATURES)
        specs = {k: VarLen(decode.feature_lists(data, own)[0] or "bytes") for k, own in stored}
        return self._parser.parse(record, specs, False)

    def _lists(self, record: Payloads) -> Iterator[tuple[str, Column | set[str]]]:
        """Each feature list's steps, or only their dtypes where those differ."""
        data = record.buffer.data
        for key, span in _latest(record, decode.FEATURE_LISTS):
            steps = wire.submessages(data, span, 1)
            dtypes = filter(None, (decode.feature_lists(data, step)[0] for _, step in steps))
            first = next(dtypes, "bytes")
            try:
                yield key, self._parser.parse_lists(record, {key: first})[key].steps
            except RowError as failure:
                if not isinstance(failure.error, FeatureError):
                    raise
                yield key, {first, *dtypes}


def _latest(record: Payloads, section: int) -> list[tuple[str, wire.Span]]:
    entries = dict(decode.entries(record.buffer.data, (0, len(record.buffer)), section))
    return [(decode.key_text(key), span) for key, span in entries.items()]


def _extremes(numbers: Ints) -> tuple[int, int]:
    return int(numbers.min()), int(numbers.max())


def _examined(sizes: Ints) -> Any:
    """Which of a record's values to look at: some from all over, the shortest and the longest."""
    if len(sizes) <= _EXAMINED_VALUES:
        return slice(None)
    spread = np.linspace(0, len(sizes) - 1, _EXAMINED_VALUES, dtype=int)
    return [*spread, sizes.argmin(), sizes.argmax()]


def _is_short_text(value: memoryview) -> bool:
    return (
        len(value) < _SHORT_TEXT
        and (text := bytes(value)).isascii()
        and text.decode().isprintable()
    )
