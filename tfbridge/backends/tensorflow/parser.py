"""Parsing by TensorFlow's ops. What they would misread or refuse goes to the reference."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from tfbridge.arrays import Array, run_sums, split_runs
from tfbridge.backends.protocols import Column, StepColumn
from tfbridge.backends.python import reference
from tfbridge.errors import CorruptRecordError
from tfbridge.example import decode, wire
from tfbridge.example.specs import Spec
from tfbridge.host.tensorflow_runtime import import_tensorflow, on_cpu
from tfbridge.records.format.payloads import Payloads

tf = import_tensorflow()
check = reference.check  # TensorFlow has no op that checks a frame in memory.

_TYPES = {"int64": tf.int64, "float32": tf.float32, "bytes": tf.string}


class _Declined(Exception):
    pass


# TensorFlow quotes a bad record in its message, and may then fail to decode that.
_DECLINED = _Declined, CorruptRecordError, tf.errors.InvalidArgumentError, UnicodeDecodeError


def parse(frames: Payloads, specs: Mapping[str, Spec], all_keys: bool) -> dict[str, Column]:
    payloads, dtypes = frames.copies(), {key: spec.dtype for key, spec in specs.items()}
    present = {key: np.zeros(len(payloads), bool) for key in specs}
    with on_cpu():
        try:
            for row, payload in enumerate(payloads):
                for key, feature in _entries(payload, decode.FEATURES, dtypes, all_keys).items():
                    if dtype := _plain_dtype(payload, feature):
                        dtypes.setdefault(key, dtype)
                        present.setdefault(key, np.zeros(len(payloads), bool))[row] = True
            parsed = tf.io.parse_example(payloads, _ragged(dtypes)) if dtypes else {}
        except _DECLINED:
            return reference.parse(frames, specs, all_keys)
    columns = {}
    for key, dtype in dtypes.items():
        lengths = np.diff(parsed[key].row_splits.numpy())
        values = _values(frames, payloads, parsed[key], lengths)
        columns[key] = Column(dtype, values, lengths, present[key])
    return columns


def parse_lists(frames: Payloads, dtypes: Mapping[str, str]) -> dict[str, StepColumn]:
    payloads = frames.copies()
    present = {key: np.zeros(len(payloads), bool) for key in dtypes}
    has_kind: dict[str, list[bool]] = {key: [] for key in dtypes}
    with on_cpu():
        try:
            for row, payload in enumerate(payloads):
                for key, steps in _entries(payload, decode.FEATURE_LISTS, dtypes, False).items():
                    present[key][row] = True
                    for _, step in wire.submessages(payload, steps, 1):
                        has_kind[key].append(_plain_dtype(payload, step) is not None)
            parsed = tf.io.parse_sequence_example(payloads, None, _ragged(dtypes))[1]
        except _DECLINED:
            return reference.parse_lists(frames, dtypes)
    columns = {}
    for key, dtype in dtypes.items():
        counts, lengths = (np.diff(splits.numpy()) for splits in parsed[key].nested_row_splits)
        values = _values(frames, payloads, parsed[key], run_sums(lengths, counts))
        steps_column = Column(dtype, values, lengths, np.array(has_kind[key], bool))
        columns[key] = StepColumn(steps_column, counts, present[key])
    return columns


def _ragged(dtypes: Mapping[str, str]) -> dict[str, Any]:
    return {k: tf.io.RaggedFeature(_TYPES[t], row_splits_dtype=tf.int64) for k, t in dtypes.items()}


def _entries(
    payload: bytes, section: int, dtypes: Mapping[str, str], all_keys: bool
) -> dict[str, wire.Span]:
    """Return the span of each wanted key's value in one section of a record.

    TensorFlow does not say whether a key is absent or empty, so the structure is read here.
    """
    found, is_seen = {}, False
    for number, _, _ in wire.fields(payload, (0, len(payload))):
        if number == section and is_seen:
            raise _Declined  # Of several sections, the parser of SequenceExamples keeps one.
        is_seen = is_seen or number == section
    for stored, span in decode.entries(payload, (0, len(payload)), section):
        key = decode.key_text(stored)
        if key in found:
            raise _Declined
        if all_keys or key in dtypes:
            found[key] = span
    return found


def _plain_dtype(payload: bytes, feature: wire.Span) -> str | None:
    """Return a Feature's dtype, or None if it has no kind set.

    It declines lists in several runs, of which TensorFlow silently keeps only the first.
    """
    dtype, lists = decode.feature_lists(payload, feature)
    if len(list(wire.fields(payload, feature))) > 1:
        raise _Declined
    if dtype in ("int64", "float32"):
        parts = list(wire.fields(payload, lists[0]))
        packed = [span for _, wire_type, span in parts if wire_type == wire.DELIMITED]
        if packed and (len(parts) > 1 or not _is_whole(payload, dtype, *packed[0])):
            raise _Declined
    return dtype


def _is_whole(payload: bytes, dtype: str, start: int, end: int) -> bool:
    return (end - start) % 4 == 0 if dtype == "float32" else start == end or payload[end - 1] < 0x80


def _values(frames: Payloads, payloads: list[bytes], ragged: Any, counts: Any) -> Array:
    values = ragged.flat_values.numpy()
    if values.dtype != object:
        return np.array(values)
    spans = []  # Bytes are spans of the frames. Any place that holds the same bytes will do.
    for payload, base, row in zip(payloads, frames.starts.tolist(), split_runs(values, counts)):
        end = 0
        for value in row:
            start = payload.index(value, end)
            end = start + len(value)
            spans.append((base + start, base + end))
    return np.array(spans, np.int64).reshape(-1, 2)
