"""The reference parser: one record at a time, in plain Python. It words every parsing error."""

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
)
from tfbridge.example import decode, wire
from tfbridge.example.specs import EMPTY_BYTES, FixedLen, Spec, takes_empty_bytes
from tfbridge.example.wire import Span
from tfbridge.records.format import framing
from tfbridge.records.format.framing import FOOTER, HEADER
from tfbridge.records.format.payloads import DamagedFrames, Payloads

_SECTIONS = decode.FEATURES, decode.FEATURE_LISTS
_EXAMPLE_TAGS = {(section, wire.DELIMITED) for section in _SECTIONS}
_FEATURES_TAG = decode.FEATURES << 3 | wire.DELIMITED
_SHOWN_FIELDS = 12
_NULL_ADVICE = " The value is empty, so if it stands for a null, read a FixedLen with a default."
_EMPTY: dict[str, Array] = {
    "int64": np.empty(0, np.int64),
    "float32": np.empty(0, np.float32),
    "bytes": np.empty((0, 2), np.int64),
}


def check(frames: Payloads) -> None:
    """Check each frame's length and CRCs. Raises `DamagedFrames` with every damaged row."""
    buffer, errors = frames.buffer, {}
    for row, (start, end) in enumerate(frames.spans()):
        header = buffer[start - HEADER.size : start].tobytes()
        problem = framing.header_problem(header)
        if problem is None and (length := HEADER.unpack(header)[0]) != end - start:
            problem = (
                f"the index expects {end - start} bytes, and the record has {length}. The file "
                "was changed without its modification time; `touch` it to have it indexed again."
            )
        problem = problem or framing.payload_problem(
            buffer[start:end], buffer[end : end + FOOTER.size]
        )
        if problem:
            errors[row] = CorruptRecordError(problem)
    if errors:
        raise DamagedFrames(frames, errors)


def parse(frames: Payloads, specs: Mapping[str, Spec], all_keys: bool) -> dict[str, Column]:
    data = frames.buffer.data
    dtypes = {key: spec.dtype for key, spec in specs.items()}
    wanted = {key.encode(): key for key in specs}
    nullable = {key for key, spec in specs.items() if takes_empty_bytes(spec)}
    found: dict[str, dict[int, Array]] = {key: {} for key in specs}
    for row, record in enumerate(frames.spans()):
        try:
            features = {}
            for stored_key, feature in _entries(data, record, decode.FEATURES):
                key = decode.key_text(stored_key) if all_keys else wanted.get(stored_key)
                # The last duplicate wins, but TensorFlow lets FixedLen see past an unset one.
                is_passed_over = feature[0] == feature[1] and key in features
                if key is not None and not (
                    is_passed_over and isinstance(specs.get(key), FixedLen)
                ):
                    features[key] = feature
            for key, feature in features.items():
                if key in nullable and data[slice(*feature)] == EMPTY_BYTES:
                    continue
                values = _values(data, key, feature, dtypes)
                if values is not None:
                    found.setdefault(key, {})[row] = values
        except TFBridgeError as error:
            raise RowError(row, error) from None
    return {key: _column(dtypes[key], rows, len(frames.starts)) for key, rows in found.items()}


def parse_lists(frames: Payloads, dtypes: Mapping[str, str]) -> dict[str, StepColumn]:
    data, size = frames.buffer.data, len(frames.starts)
    found: dict[str, dict[int, Array]] = {key: {} for key in dtypes}
    counts, totals = {key: np.full(size, -1) for key in dtypes}, dict.fromkeys(dtypes, 0)
    for row, record in enumerate(frames.spans()):
        try:
            latest = dict(_entries(data, record, decode.FEATURE_LISTS))
            for key, dtype in dtypes.items():
                if key.encode() in latest:
                    steps = list(wire.submessages(data, latest[key.encode()], 1))
                    for number, (_, step) in enumerate(steps, totals[key]):
                        if (values := _values(data, key, step, {key: dtype})) is not None:
                            found[key][number] = values
                    counts[key][row], totals[key] = len(steps), totals[key] + len(steps)
        except TFBridgeError as error:
            raise RowError(row, error) from None
    return {
        key: StepColumn(
            _column(dtype, found[key], totals[key]), np.maximum(counts[key], 0), counts[key] >= 0
        )
        for key, dtype in dtypes.items()
    }


def refuse_other_messages(
    frames: Payloads, columns: Mapping[str, Column], lists: Mapping[str, StepColumn]
) -> None:
    """Raise `RowError` for a record that gave nothing to a parser as it is another kind of message.

    Parsers pass over unknown fields, as TensorFlow does, so its keys would only seem absent.
    """
    if any(column.common_length > 0 for column in columns.values()):
        return
    is_suspect = frames.starts + 1 < frames.ends
    for present in [own.present for own in columns.values()] + [v.present for v in lists.values()]:
        is_suspect &= ~present
    rows, data = np.flatnonzero(is_suspect), frames.buffer
    if columns:  # Then the features have been parsed, so a record that starts with some is sound.
        starts = frames.starts[rows]
        rows = rows[(data[starts] != _FEATURES_TAG) | (data[starts + 1] == 0)]
    for row in rows.tolist():
        record = int(frames.starts[row]), int(frames.ends[row])
        try:
            found = [_entries(data.data, record, section) for section in _SECTIONS]
            if not (any(found) or (tags := _tags(data.data, record)) <= _EXAMPLE_TAGS):
                raise _other_message(tags)
        except TFBridgeError as error:
            raise RowError(row, error) from None


def _entries(data: memoryview, record: Span, section: int) -> list[tuple[bytes, Span]]:
    try:
        return list(decode.entries(data, record, section))
    except CorruptRecordError:
        # Its CRC has shown it to be as it was written. So a whole message is no damage.
        raise _other_message(_tags(data, record)) from None


def _tags(data: memoryview, record: Span) -> set[tuple[int, int]]:
    return {(number, wire_type) for number, wire_type, _ in wire.fields(data, record)}


def _other_message(tags: set[tuple[int, int]]) -> FeatureError:
    numbers = sorted({number for number, _ in tags})[:_SHOWN_FIELDS]
    return OtherMessage.of(
        f"expected a serialized Example, found another protobuf message, with the fields {numbers}."
        " To parse the records with that message's own class,",
        OtherMessage.READ_RAW,
    )


def refuse_long_lists(frames: Payloads) -> None:
    """Raise `RowError` for a record with a feature that is over the `feature_values` limit.

    It runs before any parser allocates for the values. A value takes at least a byte, so few
    records need a look.
    """
    data, limit = frames.buffer.data, limits.current["feature_values"]
    if len(data) <= limit:
        return
    for row in np.flatnonzero(frames.ends - frames.starts > limit).tolist():
        record = int(frames.starts[row]), int(frames.ends[row])
        try:
            for section in _SECTIONS:
                decode.require_countable(data, decode.entries(data, record, section), section)
        except limits.Exceeded as error:
            raise RowError(row, CorruptRecordError(str(error))) from None
        except CorruptRecordError:
            continue  # The parser words that.


def _values(data: memoryview, key: str, feature: Span, dtypes: dict[str, str]) -> Array | None:
    try:
        dtype, lists = decode.feature_lists(data, feature)
        if dtype is None:
            return None
        if dtypes.setdefault(key, dtype) != dtype:
            is_null = data[slice(*feature)] == EMPTY_BYTES
            raise _wrong_dtype(key, dtypes[key], dtype, is_null)
        return decode.list_values(data, dtype, lists)
    except CorruptRecordError as error:
        raise error.within(f"feature {key!r}") from None


def _wrong_dtype(key: str, expected: str, found: str, is_null: bool) -> WrongDtype:
    mismatch = f"feature {key!r}: expected {expected}, found {found}."
    error = WrongDtype.of(
        f"{mismatch} Nothing is converted:",
        "give `features` the dtype that is stored, or leave the key out.",
        hint=_NULL_ADVICE if is_null else "",
    )
    error.mismatch = mismatch
    return error


def _column(dtype: str, rows: dict[int, Array], size: int) -> Column:
    lengths, present = np.zeros(size, np.int64), np.zeros(size, bool)
    lengths[list(rows)] = [len(values) for values in rows.values()]
    present[list(rows)] = True
    return Column(dtype, np.concatenate([_EMPTY[dtype], *rows.values()]), lengths, present)
