"""Parsing Examples with TensorFlow's ops.

A batch that those would misread or refuse is declined, and the reference parses it. TensorFlow does
not say whether a key is absent or empty, so each record's structure is read here as well.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from tfbridge.arrays import Array, Ints, run_sums, split_runs
from tfbridge.backends.protocols import Column, StepColumn
from tfbridge.backends.python import reference
from tfbridge.backends.python.groups import prepare_with
from tfbridge.errors import CorruptRecordError
from tfbridge.example import decode, wire
from tfbridge.example.specs import Spec
from tfbridge.host.tensorflow_runtime import import_tensorflow, on_cpu
from tfbridge.records.format.payloads import Payloads

tf = import_tensorflow()
check = reference.check  # TensorFlow has no op that checks a frame in memory.

_TF_DTYPES = {"int64": tf.int64, "float32": tf.float32, "bytes": tf.string}
_STEP_FIELD = 1  # The field of a FeatureList that is repeated for each step.
_CONTINUES = 0x80  # The bit in a varint's byte that says that more follow.


class _Declined(Exception):
    """The batch is left to the reference."""


# TensorFlow quotes a bad record in its message, and may then fail to decode that as UTF-8.
_DECLINING_ERRORS = (
    _Declined,
    CorruptRecordError,
    tf.errors.InvalidArgumentError,
    UnicodeDecodeError,
)


def parse(frames: Payloads, specs: Mapping[str, Spec], all_keys: bool) -> dict[str, Column]:
    """Read the keys of `specs` and, with `all_keys`, any other key that has a kind set."""
    payloads = frames.copies()
    dtypes = {key: spec.dtype for key, spec in specs.items()}
    present = {key: np.zeros(len(payloads), bool) for key in specs}
    with on_cpu():
        try:
            for row, payload in enumerate(payloads):
                features = _read_entries(payload, decode.FEATURES, dtypes, all_keys)
                for key, feature in features.items():
                    if dtype := _read_dtype(payload, feature):
                        dtypes.setdefault(key, dtype)
                        present.setdefault(key, np.zeros(len(payloads), bool))[row] = True
            if not dtypes:
                return {}
            parsed = tf.io.parse_example(payloads, _ragged_features(dtypes))
        except _DECLINING_ERRORS:
            return reference.parse(frames, specs, all_keys)
    columns = {}
    for key, dtype in dtypes.items():
        lengths = np.diff(parsed[key].row_splits.numpy())
        values = _column_values(frames, payloads, parsed[key].flat_values.numpy(), lengths)
        columns[key] = Column(dtype, values, lengths, present[key])
    return columns


prepare = functools.partial(prepare_with, parse)


def parse_lists(frames: Payloads, dtypes: Mapping[str, str]) -> dict[str, StepColumn]:
    """Read the feature lists that `dtypes` names from SequenceExamples."""
    payloads = frames.copies()
    present = {key: np.zeros(len(payloads), bool) for key in dtypes}
    has_kind: dict[str, list[bool]] = {key: [] for key in dtypes}  # For each step.
    with on_cpu():
        try:
            for row, payload in enumerate(payloads):
                lists = _read_entries(payload, decode.FEATURE_LISTS, dtypes, all_keys=False)
                for key, feature_list in lists.items():
                    present[key][row] = True
                    for _, step in wire.submessages(payload, feature_list, _STEP_FIELD):
                        has_kind[key].append(_read_dtype(payload, step) is not None)
            _, parsed, _ = tf.io.parse_sequence_example(payloads, None, _ragged_features(dtypes))
        except _DECLINING_ERRORS:
            return reference.parse_lists(frames, dtypes)
    columns = {}
    for key, dtype in dtypes.items():
        record_splits, step_splits = parsed[key].nested_row_splits
        step_counts = np.diff(record_splits.numpy())
        lengths = np.diff(step_splits.numpy())
        value_counts = run_sums(lengths, step_counts)
        values = _column_values(frames, payloads, parsed[key].flat_values.numpy(), value_counts)
        steps = Column(dtype, values, lengths, np.array(has_kind[key], bool))
        columns[key] = StepColumn(steps, step_counts, present[key])
    return columns


def _ragged_features(dtypes: Mapping[str, str]) -> dict[str, Any]:
    return {
        key: tf.io.RaggedFeature(_TF_DTYPES[dtype], row_splits_dtype=tf.int64)
        for key, dtype in dtypes.items()
    }


def _read_entries(
    payload: bytes, section: int, dtypes: Mapping[str, str], all_keys: bool
) -> dict[str, wire.Span]:
    """Return the span of each wanted key's value among a record's features or feature lists.

    It declines a record that has that section twice, or a wanted key twice.
    """
    record = 0, len(payload)
    has_section = False
    for number, _, _ in wire.fields(payload, record):
        if number == section:
            if has_section:  # Of several sections, the parser of SequenceExamples keeps one.
                raise _Declined
            has_section = True
    spans = {}
    for stored_key, span in decode.entries(payload, record, section):
        key = decode.key_text(stored_key)
        if key in spans:
            raise _Declined
        if all_keys or key in dtypes:
            spans[key] = span
    return spans


def _read_dtype(payload: bytes, feature: wire.Span) -> str | None:
    """Return a Feature's dtype, or None if it has no kind set.

    It declines numbers in several packed runs, of which TensorFlow silently keeps only the first.
    """
    dtype, lists = decode.feature_value_lists(payload, feature)
    if len(list(wire.fields(payload, feature))) > 1:
        raise _Declined
    if dtype in ("int64", "float32"):
        fields = list(wire.fields(payload, lists[0]))
        packed = [span for _, wire_type, span in fields if wire_type == wire.DELIMITED]
        if packed and (len(fields) > 1 or not _has_whole_values(payload, dtype, packed[0])):
            raise _Declined
    return dtype


def _has_whole_values(payload: bytes, dtype: str, run: wire.Span) -> bool:
    """Return whether a packed run ends between two values."""
    start, end = run
    if dtype == "float32":
        return (end - start) % 4 == 0
    return start == end or payload[end - 1] < _CONTINUES


def _column_values(frames: Payloads, payloads: list[bytes], values: Array, counts: Ints) -> Array:
    """Convert TensorFlow's values to a `Column`'s, whose bytes are spans of the frames."""
    if values.dtype != object:
        return np.array(values)
    spans = []
    values_by_row = split_runs(values, counts)
    for payload, base, row_values in zip(payloads, frames.starts.tolist(), values_by_row):
        end = 0
        for value in row_values:
            start = payload.index(value, end)  # Any span that holds the same bytes will do.
            end = start + len(value)
            spans.append((base + start, base + end))
    return np.array(spans, np.int64).reshape(-1, 2)
