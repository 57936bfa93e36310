"""The reference parser, which reads one record at a time in plain Python.

The other parsers give it any batch that they decline, so it words every parsing error. A section is
a record's map of features, or a SequenceExample's map of feature lists. A Feature's kind is the
list that it has set: of bytes, floats or integers.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from tfbridge import limits
from tfbridge.arrays import Array
from tfbridge.backends.protocols import Column, StepColumn
from tfbridge.errors import (
    CorruptRecordError,
    FeatureError,
    OtherMessage,
    RowError,
    TFBridgeError,
    WrongDtype,
    prefix_message,
)
from tfbridge.example import decode, wire
from tfbridge.example.specs import EMPTY_BYTES, FixedLen, Spec, takes_empty_bytes
from tfbridge.example.wire import Span
from tfbridge.records.format import framing
from tfbridge.records.format.framing import FOOTER, HEADER
from tfbridge.records.format.payloads import DamagedFrames, Payloads

_SECTIONS = decode.FEATURES, decode.FEATURE_LISTS
_EXAMPLE_TAGS = {(section, wire.DELIMITED) for section in _SECTIONS}
_FEATURES_TAG = (decode.FEATURES << 3) | wire.DELIMITED
_STEP_FIELD = 1  # The field of a FeatureList that is repeated for each step.
_MAX_FIELDS_SHOWN = 12
_NULL_ADVICE = " The value is empty, so if it stands for a null, read a FixedLen with a default."
_NO_VALUES: dict[str, Array] = {
    "int64": np.empty(0, np.int64),
    "float32": np.empty(0, np.float32),
    "bytes": np.empty((0, 2), np.int64),
}


def check(frames: Payloads) -> None:
    """Check each frame's length and CRCs. Raises `DamagedFrames` with every damaged row."""
    buffer = frames.buffer
    errors = {}
    for row, (start, end) in enumerate(frames.spans()):
        header = buffer[start - HEADER.size : start].tobytes()
        problem = framing.header_problem(header)
        if problem is None:
            length, _ = HEADER.unpack(header)
            if length == end - start:
                footer = buffer[end : end + FOOTER.size]
                problem = framing.payload_problem(buffer[start:end], footer)
            else:
                problem = (
                    f"the index expects {end - start} bytes, and the record has {length}. The file "
                    "was changed without its modification time; `touch` it to have it indexed "
                    "again."
                )
        if problem:
            errors[row] = CorruptRecordError(problem)
    if errors:
        raise DamagedFrames(frames, errors)


def parse(frames: Payloads, specs: Mapping[str, Spec], all_keys: bool) -> dict[str, Column]:
    """Read the keys of `specs` and, with `all_keys`, any other key that has a kind set."""
    data = frames.buffer.data
    dtypes = {key: spec.dtype for key, spec in specs.items()}
    wanted = {key.encode(): key for key in specs}
    nullable = {key for key, spec in specs.items() if takes_empty_bytes(spec)}
    values_by_key: dict[str, dict[int, Array]] = {key: {} for key in specs}
    for row, record in enumerate(frames.spans()):
        try:
            features = {}
            for stored_key, feature in _read_entries(data, record, decode.FEATURES):
                key = decode.key_text(stored_key) if all_keys else wanted.get(stored_key)
                if key is None:
                    continue
                # The last duplicate wins, but TensorFlow lets FixedLen see past an empty Feature.
                start, end = feature
                if start == end and key in features and isinstance(specs.get(key), FixedLen):
                    continue
                features[key] = feature
            for key, feature in features.items():
                if key in nullable and data[slice(*feature)] == EMPTY_BYTES:
                    continue
                values = _read_values(data, key, feature, dtypes)
                if values is not None:
                    values_by_key.setdefault(key, {})[row] = values
        except TFBridgeError as error:
            raise RowError(row, error) from None
    return {
        key: _build_column(dtypes[key], values_by_row, len(frames.starts))
        for key, values_by_row in values_by_key.items()
    }


def parse_lists(frames: Payloads, dtypes: Mapping[str, str]) -> dict[str, StepColumn]:
    """Read the feature lists that `dtypes` names from SequenceExamples."""
    data = frames.buffer.data
    # A key's steps are numbered through the whole batch.
    values_by_key: dict[str, dict[int, Array]] = {key: {} for key in dtypes}
    total_steps = dict.fromkeys(dtypes, 0)
    step_counts = {key: np.full(len(frames.starts), -1) for key in dtypes}  # -1 where absent.
    for row, record in enumerate(frames.spans()):
        try:
            feature_lists = dict(_read_entries(data, record, decode.FEATURE_LISTS))
            for key, dtype in dtypes.items():
                feature_list = feature_lists.get(key.encode())
                if feature_list is None:
                    continue
                steps = list(wire.submessages(data, feature_list, _STEP_FIELD))
                for step, (_, feature) in enumerate(steps, total_steps[key]):
                    values = _read_values(data, key, feature, {key: dtype})
                    if values is not None:
                        values_by_key[key][step] = values
                step_counts[key][row] = len(steps)
                total_steps[key] += len(steps)
        except TFBridgeError as error:
            raise RowError(row, error) from None

    columns = {}
    for key, dtype in dtypes.items():
        steps_column = _build_column(dtype, values_by_key[key], total_steps[key])
        counts = step_counts[key]
        columns[key] = StepColumn(steps_column, np.maximum(counts, 0), counts >= 0)
    return columns


def refuse_other_messages(
    frames: Payloads, columns: Mapping[str, Column], lists: Mapping[str, StepColumn]
) -> None:
    """Raise `RowError` for a record that is some protobuf message other than an Example.

    Parsers skip unknown fields, as TensorFlow does, so such a record's keys would only seem absent.
    Only the records that gave nothing to `columns` and `lists` are examined.
    """
    if not len(frames.starts) or any(column.common_length > 0 for column in columns.values()):
        return
    rows = np.flatnonzero(frames.starts + 1 < frames.ends)
    buffer = frames.buffer
    if columns:  # The features have been parsed, so a record that starts with some is an Example.
        starts = frames.starts[rows]
        rows = rows[(buffer[starts] != _FEATURES_TAG) | (buffer[starts + 1] == 0)]
    if not len(rows):
        return
    for column in columns.values():
        present_by_key = column.present.reshape(-1, len(frames.starts))  # It may be a group's.
        rows = rows[~present_by_key[:, rows].any(axis=0)]
    for step_column in lists.values():
        rows = rows[~step_column.present[rows]]
    for row in rows.tolist():
        record = int(frames.starts[row]), int(frames.ends[row])
        try:
            entries = [_read_entries(buffer.data, record, section) for section in _SECTIONS]
            if any(entries):
                continue
            tags = _read_tags(buffer.data, record)
            if not tags.issubset(_EXAMPLE_TAGS):
                raise _other_message_error(tags)
        except TFBridgeError as error:
            raise RowError(row, error) from None


def refuse_long_lists(frames: Payloads) -> None:
    """Raise `RowError` for a record with a feature that is over the `feature_values` limit.

    It runs before any parser allocates for the values. A value takes at least a byte, so only
    records with more bytes than the limit are examined.
    """
    data = frames.buffer.data
    limit = limits.current["feature_values"]
    if len(data) <= limit:
        return
    for row in np.flatnonzero(frames.ends - frames.starts > limit).tolist():
        record = int(frames.starts[row]), int(frames.ends[row])
        try:
            for section in _SECTIONS:
                decode.check_value_limit(data, decode.entries(data, record, section), section)
        except limits.Exceeded as error:
            raise RowError(row, CorruptRecordError(str(error))) from None
        except CorruptRecordError:
            continue  # The parser reports that.


def _read_entries(data: memoryview, record: Span, section: int) -> list[tuple[bytes, Span]]:
    """Return each key of a section with the span of its value, duplicates included."""
    try:
        return list(decode.entries(data, record, section))
    except CorruptRecordError:
        # The CRC shows that the record is as it was written. So if its top level parses, it is
        # another message, and not a damaged Example. If that does not, `_read_tags` raises.
        raise _other_message_error(_read_tags(data, record)) from None


def _read_tags(data: memoryview, record: Span) -> set[tuple[int, int]]:
    """Return the field numbers and wire types at a record's top level."""
    return {(number, wire_type) for number, wire_type, _ in wire.fields(data, record)}


def _other_message_error(tags: set[tuple[int, int]]) -> FeatureError:
    numbers = sorted({number for number, _ in tags})[:_MAX_FIELDS_SHOWN]
    return OtherMessage.of(
        f"expected a serialized Example, found another protobuf message, with the fields {numbers}."
        " To parse the records with that message's own class,",
        OtherMessage.READ_RAW,
    )


def _read_values(data: memoryview, key: str, feature: Span, dtypes: dict[str, str]) -> Array | None:
    """Return a Feature's values, or None if it has no kind set.

    They must have the key's dtype in `dtypes`. A key that is not there is added with its dtype.
    """
    try:
        dtype, lists = decode.feature_value_lists(data, feature)
        if dtype is None:
            return None
        expected = dtypes.setdefault(key, dtype)
        if dtype != expected:
            is_null = data[slice(*feature)] == EMPTY_BYTES
            raise _wrong_dtype_error(key, expected, dtype, is_null)
        return decode.list_values(data, dtype, lists)
    except CorruptRecordError as error:
        raise prefix_message(error, f"feature {key!r}") from None


def _wrong_dtype_error(key: str, expected: str, found: str, is_null: bool) -> WrongDtype:
    mismatch = f"feature {key!r}: expected {expected}, found {found}."
    error = WrongDtype.of(
        f"{mismatch} Nothing is converted:",
        "give `features` the dtype that is stored, or leave the key out.",
        hint=_NULL_ADVICE if is_null else "",
    )
    error.mismatch = mismatch
    return error


def _build_column(dtype: str, values_by_row: dict[int, Array], num_rows: int) -> Column:
    rows = list(values_by_row)
    lengths = np.zeros(num_rows, np.int64)
    lengths[rows] = [len(values) for values in values_by_row.values()]
    present = np.zeros(num_rows, bool)
    present[rows] = True
    values = np.concatenate([_NO_VALUES[dtype], *values_by_row.values()])
    return Column(dtype, values, lengths, present)
