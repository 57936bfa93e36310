"""The python backend's parser, which takes each step for all records of a batch at once in NumPy.

An Example nests five levels of length-delimited protobuf fields. The parser goes down them in turn:

    record -> section (features) -> map entry -> key and Feature -> list -> runs of values

A run is one bytes value, or packed numbers. The parser knows the encodings that real writers
produce. It declines anything else, valid or not, and the reference then parses the batch. So the
two cannot disagree.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import NamedTuple

import google_crc32c
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tfbridge.arrays import Array, Bytes, Ints, Mask, run_bounds
from tfbridge.backends.protocols import Column
from tfbridge.backends.python import joining, reference
from tfbridge.backends.python.groups import prepare_with
from tfbridge.backends.python.reference import parse_lists
from tfbridge.example.specs import EMPTY_BYTES, Spec, takes_empty_bytes
from tfbridge.example.wire import DELIMITED, DTYPE_OF_LIST
from tfbridge.records.format.framing import FOOTER, HEADER, header_for, mask_crc
from tfbridge.records.format.payloads import Payloads

__all__ = ["check", "parse", "parse_lists", "prepare"]

# The tags of length-delimited fields: the field's number, above three bits of wire type.
_FIELD_1 = (1 << 3) | DELIMITED
_FIELD_2 = (2 << 3) | DELIMITED
_TAG_OF_DTYPE = {dtype: (kind << 3) | DELIMITED for kind, dtype in DTYPE_OF_LIST.items()}

# Each byte of a varint has seven bits of the number, and a top bit that says that more follow.
_CONTINUES = 0x80
_MAX_LENGTH_BITS = 35
_MAX_VARINT_BYTES = 10
_VARINT_BYTES_IN_32_BITS = 4

# Below these, the fixed cost of NumPy's calls outweighs what they save.
_MIN_BYTES = 512
_MIN_SPANS_PER_STEP = 8
_FREE_STEPS = 256  # So many steps through a message's fields may have fewer spans than that.


class _Declined(Exception):
    """The batch is left to the reference."""


class _Fields(NamedTuple):
    """Length-delimited fields, in stored order. `starts` and `ends` span their contents."""

    messages: Ints  # The index of the message that holds each field.
    tags: Bytes
    starts: Ints
    ends: Ints

    def select(self, index: Ints | Mask | slice) -> _Fields:
        """Return some of the fields."""
        return _Fields(self.messages[index], self.tags[index], self.starts[index], self.ends[index])


def check(frames: Payloads) -> None:
    """Check each frame's length and CRCs. If any is wrong, the reference raises the error."""
    buffer, starts, ends = frames
    if len(starts) < _MIN_SPANS_PER_STEP:
        reference.check(frames)
        return
    lengths, length_indices = np.unique(ends - starts, return_inverse=True)
    headers = np.frombuffer(b"".join(map(header_for, lengths.tolist())), f"V{HEADER.size}")
    data = buffer.tobytes()
    crcs = [google_crc32c.value(data[start:end]) for start, end in frames.spans()]
    footers = mask_crc(np.array(crcs, np.int64)).astype("<u4")
    stored_headers = _take_slices(buffer, starts - HEADER.size, HEADER.size)
    if (
        stored_headers.tobytes() != headers[length_indices].tobytes()
        or _take_slices(buffer, ends, FOOTER.size).tobytes() != footers.tobytes()
    ):
        reference.check(frames)


def parse(frames: Payloads, specs: Mapping[str, Spec], all_keys: bool) -> dict[str, Column]:
    """Read the keys of `specs` and, with `all_keys`, any other key that has a kind set."""
    try:
        _require(len(frames.buffer) >= _MIN_BYTES)
        return _parse(frames, specs, all_keys)
    except _Declined:
        return reference.parse(frames, specs, all_keys)


prepare = functools.partial(prepare_with, parse)


def _parse(frames: Payloads, specs: Mapping[str, Spec], all_keys: bool) -> dict[str, Column]:
    data = frames.buffer
    num_rows = len(frames.starts)
    key_indices, rows, features = _find_wanted_features(frames, specs, all_keys)

    # Each Feature must be just one list, of the expected kind.
    list_tags, list_starts, list_ends = _read_field(data, features.starts, features.ends)
    expected_tags = np.array([_TAG_OF_DTYPE[spec.dtype] for spec in specs.values()], np.uint8)
    _require((list_ends == features.ends).all())
    _require((list_tags == expected_tags[key_indices]).all())
    runs = _split_fields(data, list_starts, list_ends)
    _require((runs.tags == _FIELD_1).all())

    # The features are sorted by key, so each key has a slice of them, and a slice of the runs.
    feature_bounds = np.searchsorted(key_indices, np.arange(len(specs) + 1))
    bounds_in_runs = np.searchsorted(runs.messages, feature_bounds).tolist()
    columns = {}
    for index, (key, spec) in enumerate(specs.items()):
        key_runs = runs.select(slice(bounds_in_runs[index], bounds_in_runs[index + 1]))
        values, counts = _read_values(data, key_runs, spec.dtype)
        lengths = np.zeros(num_rows, np.int64)
        np.add.at(lengths, rows[key_runs.messages], counts)
        present = np.zeros(num_rows, bool)
        present[rows[feature_bounds[index] : feature_bounds[index + 1]]] = True
        columns[key] = Column(spec.dtype, values, lengths, present)
    return columns


def _find_wanted_features(
    frames: Payloads, specs: Mapping[str, Spec], all_keys: bool
) -> tuple[Ints, Ints, _Fields]:
    """Return the index in `specs`, the row and the span of each wanted Feature that is present.

    They are sorted by key, and then by row.
    """
    data = frames.buffer
    rows, keys, features = _find_entries(frames)
    key_indices = _look_up_keys(data, keys, [key.encode() for key in specs])
    if all_keys:
        _require(key_indices.min(initial=0) >= 0)
    num_unwanted = np.count_nonzero(key_indices < 0)
    order = np.argsort(key_indices, kind="stable")[num_unwanted:]
    # No record may have a key twice.
    _require(np.diff(key_indices[order] * len(frames.starts) + rows[order]).all())

    has_kind = features.starts[order] < features.ends[order]
    order = order[has_kind]
    nullable = [takes_empty_bytes(spec) for spec in specs.values()]
    if any(nullable):
        is_nullable = np.array(nullable)[key_indices[order]]
        is_null = is_nullable & _is_empty_bytes(data, features.select(order))
        order = order[~is_null]
    return key_indices[order], rows[order], features.select(order)


def _is_empty_bytes(data: Bytes, features: _Fields) -> Mask:
    """Return whether each Feature is one bytes value of no length."""
    size = len(EMPTY_BYTES)
    matches: Mask = features.ends - features.starts == size
    stored = _take_slices(data, features.starts[matches], size)
    matches[matches] = (stored == np.frombuffer(EMPTY_BYTES, np.uint8)).all(axis=1)
    return matches


def _find_entries(frames: Payloads) -> tuple[Ints, _Fields, _Fields]:
    """Return each map entry's row, key and value. The last two may be stored in either order."""
    data = frames.buffer
    sections = _split_fields(data, frames.starts, frames.ends)
    _require(((sections.tags == _FIELD_1) | (sections.tags == _FIELD_2)).all())
    sections = sections.select(sections.tags == _FIELD_1)  # Field 2 has a SequenceExample's lists.
    entries = _split_fields(data, sections.starts, sections.ends)
    _require((entries.tags == _FIELD_1).all())

    parts = _split_fields(data, entries.starts, entries.ends)
    keys = parts.select(parts.tags == _FIELD_1)
    values = parts.select(parts.tags == _FIELD_2)
    # Every entry must have one key, one value and nothing else.
    entry_indices = np.arange(len(entries.messages))
    _require(len(parts.messages) == 2 * len(entry_indices))
    _require(np.array_equal(keys.messages, entry_indices))
    _require(np.array_equal(values.messages, entry_indices))
    return sections.messages[entries.messages], keys, values


def _split_fields(data: Bytes, starts: Ints, ends: Ints) -> _Fields:
    """Return the fields of the messages in these spans.

    Each step reads the next field of every message that has one left.
    """
    messages = np.flatnonzero(starts < ends)
    positions = starts[messages]
    limits = ends[messages]
    no_ints = messages[:0]
    steps = [_Fields(no_ints, data[:0], no_ints, no_ints)]
    while len(messages):
        _require(len(steps) < _FREE_STEPS or len(messages) >= _MIN_SPANS_PER_STEP)
        tags, field_starts, field_ends = _read_field(data, positions, limits)
        steps.append(_Fields(messages, tags, field_starts, field_ends))
        has_more = field_ends < limits
        messages = messages[has_more]
        positions = field_ends[has_more]
        limits = limits[has_more]
    if len(steps) <= 2:  # No message has two fields, so they are in stored order.
        return steps[-1]
    fields = _Fields._make(np.concatenate(parts) for parts in zip(*steps))
    return fields.select(np.argsort(fields.messages, kind="stable"))


def _read_field(data: Bytes, positions: Ints, limits: Ints) -> tuple[Bytes, Ints, Ints]:
    """Return the tag and the content's span of the field at each position.

    The caller checks that the tag is that of a length-delimited field.
    """
    starts = positions + 2  # After the tag and the first byte of the length.
    _require((starts <= limits).all())
    lengths = data[positions + 1].astype(np.int64)
    unfinished = np.flatnonzero(lengths >= _CONTINUES)
    shift = 7
    while len(unfinished):
        _require(shift < _MAX_LENGTH_BITS and (starts[unfinished] < limits[unfinished]).all())
        next_bytes = data[starts[unfinished]].astype(np.int64)
        # Subtracting 1 takes out the previous byte's continuation bit.
        lengths[unfinished] += (next_bytes - 1) << shift
        starts[unfinished] += 1
        unfinished = unfinished[next_bytes >= _CONTINUES]
        shift += 7
    _require((starts + lengths <= limits).all())
    return data[positions], starts, starts + lengths


def _look_up_keys(data: Bytes, keys: _Fields, wanted: list[bytes]) -> Ints:
    """Return each key's index in `wanted`, or -1 for a key that is not wanted.

    The keys of each size are found together, by a binary search among the wanted ones of that size.
    """
    key_indices = np.full(len(keys.starts), -1)
    sizes = keys.ends - keys.starts
    for size in set(map(len, wanted)):
        candidates = sorted((key, index) for index, key in enumerate(wanted) if len(key) == size)
        candidate_indices = [index for _, index in candidates]
        of_this_size = np.flatnonzero(sizes == size)
        if len(of_this_size) == 0 or size == 0:  # There are no bytes to compare.
            key_indices[of_this_size] = candidate_indices[0]
            continue
        names = np.array([key for key, _ in candidates], f"S{size}")
        stored = _take_slices(data, keys.starts[of_this_size], size).view(names.dtype)[:, 0]
        nearest = np.minimum(np.searchsorted(names, stored), len(candidates) - 1)
        is_match = names[nearest] == stored
        key_indices[of_this_size] = np.where(is_match, np.array(candidate_indices)[nearest], -1)
    return key_indices


def _read_values(data: Bytes, runs: _Fields, dtype: str) -> tuple[Array, Ints]:
    """Return the values of all runs, and how many each run has."""
    sizes = runs.ends - runs.starts
    if dtype == "bytes":
        return np.stack([runs.starts, runs.ends], axis=1), np.ones(len(sizes), np.int64)
    joined = joining.concatenate_spans(data, runs.starts, sizes)
    if dtype == "float32":
        _require(not (sizes % 4).any())
        return joined.view("<f4"), sizes // 4
    _require((data[runs.ends[sizes > 0] - 1] < _CONTINUES).all())  # No run ends inside a varint.
    continues = joined >= _CONTINUES
    last_bytes = np.flatnonzero(~continues)
    values = _decode_varints(joined, continues, last_bytes)
    return values, np.diff(np.searchsorted(last_bytes, run_bounds(sizes)))


def _decode_varints(joined: Bytes, continues: Mask, last_bytes: Ints) -> Ints:
    """Return the values of the varints in `joined`, which end at `last_bytes`.

    It reads backwards from every byte as if it were a number's last, and keeps those that are.
    """
    digits = joined & np.uint8(0x7F)
    values: Array = digits.astype(np.uint32)
    distance = 1
    # For each byte from `distance` on, whether the byte that far before it is of the same varint.
    reaches_back = continues[:-1]
    while reaches_back.any():
        _require(distance < _MAX_VARINT_BYTES)
        if distance == _VARINT_BYTES_IN_32_BITS:
            values = values.astype(np.uint64)
        ones_where_reached = reaches_back.view(np.uint8)  # Multiplying is quicker than masking.
        values[distance:] <<= ones_where_reached * np.uint8(7)
        values[distance:] |= ones_where_reached * digits[:-distance]
        distance += 1
        reaches_back = reaches_back[1:] & continues[:-distance]
    return values.take(last_bytes).astype(np.int64)


def _take_slices(data: Bytes, starts: Ints, size: int) -> Bytes:
    """Return a row of `size` bytes from each start."""
    slices: Bytes = sliding_window_view(data, size)[starts]
    return slices


def _require(condition: bool | np.bool_) -> None:
    """Decline the batch unless `condition` holds."""
    if not condition:
        raise _Declined
