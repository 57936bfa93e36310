"""Summarising what a sample of records shows of each feature: its type, lengths and encoding."""

from __future__ import annotations

import collections
from collections.abc import Iterator

import numpy as np

from tfbridge.arrays import Ints, run_sums
from tfbridge.backends.protocols import Column
from tfbridge.backends.python.reference import refuse_long_lists
from tfbridge.backends.selection import Backend
from tfbridge.errors import CorruptRecordError, FeatureError, RowError
from tfbridge.example import decode, wire
from tfbridge.example.specs import VarLen
from tfbridge.images.codecs.formats import image_format
from tfbridge.images.targets.names import is_box_key
from tfbridge.records.format.payloads import Payloads
from tfbridge.tools.common import Report
from tfbridge.tools.specs import Encoding, encoding_of

_MAX_VALUES_EXAMINED = 64  # Of one feature in one record.
_SHORT_TEXT_BYTES = 32
_IMAGE_MAGIC_BYTES = 12
_STEP_FIELD = 1  # The number of the protobuf field that holds a FeatureList's steps.


class FeatureSummary:
    """What has been seen of one feature, or of the steps of one feature list.

    The sets of lengths and sizes get only each record's smallest and largest.
    """

    def __init__(self) -> None:
        self.dtypes: set[str] = set()
        self.image_formats: set[str] = set()
        self.encodings: set[Encoding] = set()
        self.is_short_text = True  # Whether all bytes values were.
        self.lengths: set[int] = set()  # How many values it had.
        self.number_lengths: set[int] = set()  # The same, only where those were numbers.
        self.byte_sizes: set[int] = set()  # The total size of its values, where those were bytes.
        self.num_with_key = 0  # Records that have it, even if it is unset.
        self.num_present = 0  # Records in which it is set.
        self.has_unset = False
        self.largest = 0.0  # Of its numbers, if it is named as boxes are.

    def add(self, column: Column, data: memoryview) -> None:
        """Take in one record's column, whose bytes values are spans of `data`."""
        self.num_with_key += 1
        if not self.has_unset:
            self.has_unset = not column.present.all()
        if not column.present.any():
            return
        self.num_present += 1
        self.dtypes.add(column.dtype)
        length_range = _min_and_max(column.lengths[column.present])
        self.lengths.update(length_range)
        if column.dtype == "bytes":
            self._add_bytes(column, data)
        else:
            self.number_lengths.update(length_range)

    def _add_bytes(self, column: Column, data: memoryview) -> None:
        spans = column.values
        sizes = spans[:, 1] - spans[:, 0]
        if len(column.lengths) > 1:
            totals = run_sums(sizes, column.lengths)
        else:
            totals = sizes.sum(keepdims=True)
        self.byte_sizes.update(_min_and_max(totals[column.present]))

        for start, end in _spans_to_examine(spans, sizes).tolist():
            value = data[start:end]
            if name := image_format(bytes(value[:_IMAGE_MAGIC_BYTES])):
                self.image_formats.add(name)
            self.encodings.add(encoding_of(value))
            if self.is_short_text:
                self.is_short_text = _is_short_text(value)

    @property
    def has_nulls_as_bytes(self) -> bool:
        """Whether it holds numbers of one dtype, except that some records have empty bytes."""
        return len(self.dtypes) == 2 and self.byte_sizes == {0}

    def report(self) -> Report:
        """Return its entry in the report of `inspect_records`."""
        return {
            "dtypes": sorted(self.dtypes),
            "present": self.num_present,
            "min_length": min(self.lengths, default=None),
            "max_length": max(self.lengths, default=None),
            "images": sorted(self.image_formats),
            "min_bytes": min(self.byte_sizes, default=None),
            "max_bytes": max(self.byte_sizes, default=None),
        }


class SampleSummary:
    """The summaries of the features in the records that were added.

    `kinds` counts those records as "Example", "SequenceExample" or "other".
    """

    def __init__(self, backend: Backend) -> None:
        self.num_records = 0
        self.kinds: collections.Counter[str] = collections.Counter()
        self.features: dict[str, FeatureSummary] = collections.defaultdict(FeatureSummary)
        self.feature_lists: dict[str, FeatureSummary] = collections.defaultdict(FeatureSummary)
        self._parser = backend.parser()

    def add(self, payload: bytes) -> None:
        """Take in one record."""
        self.num_records += 1
        record = Payloads.joined([payload])
        try:
            # Other messages often parse as empty Examples, but have fields that those lack.
            list(wire.submessages(payload, (0, len(payload)), decode.FEATURE_LISTS))
            refuse_long_lists(record)
            features = self._parse_features(record)
            feature_lists = dict(self._parse_feature_lists(record))
        except (CorruptRecordError, RowError):
            self.kinds["other"] += 1
            return

        self.kinds["SequenceExample" if feature_lists else "Example"] += 1
        data = record.buffer.data
        for key, column in features.items():
            summary = self.features[key]
            summary.add(column, data)
            if column.dtype != "bytes" and is_box_key(key):
                summary.largest = max(summary.largest, float(column.values.max(initial=0)))
        for key, steps_or_dtypes in feature_lists.items():
            summary = self.feature_lists[key]
            if isinstance(steps_or_dtypes, Column):
                summary.add(steps_or_dtypes, data)
            else:
                summary.dtypes.update(steps_or_dtypes)
                summary.num_present += 1

    def _parse_features(self, record: Payloads) -> dict[str, Column]:
        data = record.buffer.data
        specs = {}
        for key, span in _find_entries(record, decode.FEATURES):
            dtype, _ = decode.feature_value_lists(data, span)
            specs[key] = VarLen(dtype or "bytes")
        return self._parser.parse(record, specs, False)

    def _parse_feature_lists(self, record: Payloads) -> Iterator[tuple[str, Column | set[str]]]:
        """Yield each feature list's key and its steps, or only their dtypes where those differ."""
        for key, span in _find_entries(record, decode.FEATURE_LISTS):
            dtypes = _step_dtypes(record.buffer.data, span)
            first_dtype = next(dtypes, "bytes")
            try:
                yield key, self._parser.parse_lists(record, {key: first_dtype})[key].steps
            except RowError as failure:
                if not isinstance(failure.error, FeatureError):
                    raise
                yield key, {first_dtype, *dtypes}


def _find_entries(record: Payloads, section: int) -> list[tuple[str, wire.Span]]:
    """Return each key in a section with the span of its value. Of duplicates, the last counts."""
    entries = dict(decode.entries(record.buffer.data, (0, len(record.buffer)), section))
    return [(decode.key_text(key), span) for key, span in entries.items()]


def _step_dtypes(data: memoryview, feature_list: wire.Span) -> Iterator[str]:
    """Yield the dtype of each step that is set."""
    for _, step in wire.submessages(data, feature_list, _STEP_FIELD):
        dtype, _ = decode.feature_value_lists(data, step)
        if dtype is not None:
            yield dtype


def _min_and_max(numbers: Ints) -> tuple[int, int]:
    return int(numbers.min()), int(numbers.max())


def _spans_to_examine(spans: Ints, sizes: Ints) -> Ints:
    """Return all the spans, or of many, some from all over with the shortest and the longest."""
    if len(sizes) <= _MAX_VALUES_EXAMINED:
        return spans
    evenly_spaced = np.linspace(0, len(sizes) - 1, _MAX_VALUES_EXAMINED, dtype=int)
    return spans[[*evenly_spaced, sizes.argmin(), sizes.argmax()]]


def _is_short_text(value: memoryview) -> bool:
    if len(value) >= _SHORT_TEXT_BYTES:
        return False
    text = bytes(value)
    return text.isascii() and text.decode().isprintable()
