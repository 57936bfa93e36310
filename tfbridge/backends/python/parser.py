"""The python backend's parser: all records of a batch take each step together, in NumPy.

It knows the encodings that real writers produce. Anything else, valid or not, goes to the
reference, so the two cannot disagree.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import google_crc32c
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tfbridge.arrays import Array, Bytes, Ints, Mask, run_bounds
from tfbridge.backends.protocols import Column
from tfbridge.backends.python import joining, reference
from tfbridge.backends.python.reference import parse_lists
from tfbridge.example.specs import EMPTY_BYTES, Spec, takes_empty_bytes
from tfbridge.example.wire import DTYPE_OF_LIST
from tfbridge.records.format.framing import FOOTER, HEADER, header_for, masked
from tfbridge.records.format.payloads import Payloads

__all__ = ["check", "parse", "parse_lists"]


_FIELD_1, _FIELD_2 = 0x0A, 0x12
_TAG_OF_DTYPE = {dtype: kind << 3 | 2 for kind, dtype in DTYPE_OF_LIST.items()}
# Below these, the fixed cost of NumPy's calls outweighs what they save.
_MIN_BYTES, _MIN_SPANS_A_STEP, _FREE_STEPS = 512, 8, 256


class _Declined(Exception):
    pass


class _Fields(NamedTuple):
    """Length-delimited fields, in stored order."""

    owners: Ints  # The number of each one's message.
    tags: Bytes
    starts: Ints
    ends: Ints

    def where(self, chosen: Any) -> _Fields:
        return _Fields(*(column[chosen] for column in self))


def check(frames: Payloads) -> None:
    buffer, starts, ends = frames
    if len(starts) < _MIN_SPANS_A_STEP:
        return reference.check(frames)
    lengths, which = np.unique(ends - starts, return_inverse=True)
    headers = np.frombuffer(b"".join(map(header_for, lengths.tolist())), f"V{HEADER.size}")
    data = buffer.tobytes()
    crcs = [google_crc32c.value(data[start:end]) for start, end in frames.spans()]
    footers = masked(np.array(crcs, np.int64)).astype("<u4")
    if (
        _slices(buffer, starts - HEADER.size, HEADER.size).tobytes() != headers[which].tobytes()
        or _slices(buffer, ends, FOOTER.size).tobytes() != footers.tobytes()
    ):
        reference.check(frames)


def parse(frames: Payloads, specs: Mapping[str, Spec], all_keys: bool) -> dict[str, Column]:
    try:
        _require(len(frames.buffer) >= _MIN_BYTES)
        return _parse(frames, specs, all_keys)
    except _Declined:
        return reference.parse(frames, specs, all_keys)


def _parse(frames: Payloads, specs: Mapping[str, Spec], all_keys: bool) -> dict[str, Column]:
    data, size = frames.buffer, len(frames.starts)
    rows, keys, features = _entries(frames)
    numbers = _key_numbers(data, keys, [key.encode() for key in specs])
    _require(not all_keys or numbers.min(initial=0) >= 0)
    order = np.argsort(numbers, kind="stable")[np.count_nonzero(numbers < 0) :]
    _require(np.diff(numbers[order] * size + rows[order]).all())  # No duplicates.
    order = order[features.starts[order] < features.ends[order]]  # The others have no kind set.
    if any(nullable := [takes_empty_bytes(spec) for spec in specs.values()]):
        is_null = np.array(nullable)[numbers[order]] & _is_empty_bytes(data, features.where(order))
        order = order[~is_null]
    numbers, rows, features = numbers[order], rows[order], features.where(order)

    tags, starts, ends = _field_at(data, features.starts, features.ends)
    expected = np.array([_TAG_OF_DTYPE[spec.dtype] for spec in specs.values()], np.uint8)
    _require((ends == features.ends).all() and (tags == expected[numbers]).all())
    runs = _fields(data, starts, ends)
    _require((runs.tags == _FIELD_1).all())

    columns, firsts = {}, np.searchsorted(numbers, np.arange(len(specs) + 1))
    cuts = np.searchsorted(runs.owners, firsts).tolist()
    for number, (key, spec) in enumerate(specs.items()):
        own = runs.where(slice(cuts[number], cuts[number + 1]))
        values, counts = _values(data, own, spec.dtype)
        lengths, present = np.zeros(size, np.int64), np.zeros(size, bool)
        np.add.at(lengths, rows[own.owners], counts)
        present[rows[firsts[number] : firsts[number + 1]]] = True
        columns[key] = Column(spec.dtype, values, lengths, present)
    return columns


def _is_empty_bytes(data: Bytes, features: _Fields) -> Mask:
    size = len(EMPTY_BYTES)
    found: Mask = features.ends - features.starts == size
    stored = _slices(data, features.starts[found], size)
    found[found] = (stored == np.frombuffer(EMPTY_BYTES, np.uint8)).all(axis=1)
    return found


def _entries(frames: Payloads) -> tuple[Ints, _Fields, _Fields]:
    """Each map entry's record, key and value. The last two may be stored in either order."""
    sections = _fields(*frames)
    _require(((sections.tags == _FIELD_1) | (sections.tags == _FIELD_2)).all())
    sections = sections.where(sections.tags == _FIELD_1)
    entries = _fields(frames.buffer, sections.starts, sections.ends)
    _require((entries.tags == _FIELD_1).all())
    parts = _fields(frames.buffer, entries.starts, entries.ends)
    keys, values = parts.where(parts.tags == _FIELD_1), parts.where(parts.tags == _FIELD_2)
    each = np.arange(len(entries.owners))
    _require(len(parts.owners) == 2 * len(each))
    _require(np.array_equal(keys.owners, each) and np.array_equal(values.owners, each))
    return sections.owners[entries.owners], keys, values


def _fields(data: Bytes, starts: Ints, ends: Ints) -> _Fields:
    owners = np.flatnonzero(starts < ends)
    positions, limits = starts[owners], ends[owners]
    steps = [_Fields(owners[:0], data[:0], owners[:0], owners[:0])]
    while len(owners):
        _require(len(steps) < _FREE_STEPS or len(owners) >= _MIN_SPANS_A_STEP)
        steps.append(step := _Fields(owners, *_field_at(data, positions, limits)))
        goes_on = step.ends < limits
        owners, positions, limits = owners[goes_on], step.ends[goes_on], limits[goes_on]
    if len(steps) <= 2:
        return steps[-1]
    fields = _Fields(*map(np.concatenate, zip(*steps)))
    return fields.where(np.argsort(fields.owners, kind="stable"))


def _field_at(data: Bytes, positions: Ints, limits: Ints) -> tuple[Bytes, Ints, Ints]:
    """Return the tag and the content's span of the field at each position.

    The caller checks that the tag is that of a field with a length.
    """
    starts = positions + 2
    _require((starts <= limits).all())
    lengths = data[positions + 1].astype(np.int64)
    longer, shift = np.flatnonzero(lengths >= 0x80), 7
    while len(longer):
        _require(shift < 35 and (starts[longer] < limits[longer]).all())
        more = data[starts[longer]].astype(np.int64)
        lengths[longer] += more - 1 << shift  # The 1 was the bit that said to go on.
        starts[longer] += 1
        longer, shift = longer[more >= 0x80], shift + 7
    _require((starts + lengths <= limits).all())
    return data[positions], starts, starts + lengths


def _key_numbers(data: Bytes, keys: _Fields, wanted: list[bytes]) -> Ints:
    """Return each key's index in `wanted`, or -1 for a key that is not wanted."""
    numbers, sizes = np.full(len(keys.starts), -1), keys.ends - keys.starts
    for size in set(map(len, wanted)):
        own = sorted((key, number) for number, key in enumerate(wanted) if len(key) == size)
        if len(chosen := np.flatnonzero(sizes == size)) == 0 or size == 0:
            numbers[chosen] = own[0][1]
            continue
        names = np.array([key for key, _ in own], f"S{size}")
        stored = _slices(data, keys.starts[chosen], size).view(names.dtype)[:, 0]
        at = np.minimum(np.searchsorted(names, stored), len(own) - 1)
        numbers[chosen] = np.where(names[at] == stored, np.array([n for _, n in own])[at], -1)
    return numbers


def _values(data: Bytes, runs: _Fields, dtype: str) -> tuple[Array, Ints]:
    """All values, and how many each run has."""
    sizes = runs.ends - runs.starts
    if dtype == "bytes":
        return np.stack([runs.starts, runs.ends], axis=1), np.ones(len(sizes), np.int64)
    joined = joining.joined(data, runs.starts, sizes)
    if dtype == "float32":
        _require(not (sizes % 4).any())
        return joined.view("<f4"), sizes // 4
    _require((data[runs.ends[sizes > 0] - 1] < 0x80).all())
    goes_on = joined >= 0x80
    lasts = np.flatnonzero(~goes_on)
    return _varints(joined, goes_on, lasts), np.diff(np.searchsorted(lasts, run_bounds(sizes)))


def _varints(joined: Bytes, goes_on: Mask, lasts: Ints) -> Ints:
    """Return the values of the varints in `joined`, whose last bytes are at `lasts`.

    It reads backwards from every byte as if it were a number's last, and keeps those that are.
    """
    digits = joined & np.uint8(0x7F)
    values: Array = digits.astype(np.uint32)
    back, reaches = 1, goes_on[:-1]
    while reaches.any():
        _require(back < 10)
        values = values.astype(np.uint64) if back == 4 else values
        values[back:] <<= reaches.view(np.uint8) * np.uint8(7)
        values[back:] |= reaches.view(np.uint8) * digits[:-back]
        back += 1
        reaches = reaches[1:] & goes_on[:-back]
    return values.take(lasts).astype(np.int64)


def _slices(data: Bytes, starts: Ints, size: int) -> Bytes:
    slices: Bytes = sliding_window_view(data, size)[starts]
    return slices


def _require(condition: Any) -> None:
    if not condition:
        raise _Declined
