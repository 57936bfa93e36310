"""Resolving split expressions, such as "train[:80%]+test", to slices of shards.

An expression is a sum of terms. A term is "all", or a split's name with an optional slice, whose
bounds count examples, percent or shards.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

from tfbridge.errors import ArgumentError, MissingDataError
from tfbridge.records.sources.catalog import ShardSlice, ShardSlices
from tfbridge.storage.discovery import locate
from tfbridge.storage.location import map_maybe_threaded
from tfbridge.tfds.info import INFO_FILE, Info

_BOUND = r"(?:(-?[\d_.]+)(%|shard)?)?"
_TERM = re.compile(rf"([\w-]+)(?:\[{_BOUND}(:)?{_BOUND}\])?")
_HELD_OUT_NAME = re.compile("val|test|dev", re.IGNORECASE)
_EXAMPLES = '"train", "train[:80%]", "train[10:-10]", "train[2shard]", "all" or "train+test"'

_Number = TypeVar("_Number", int, float)


class _SplitRange(NamedTuple):
    """The examples of a split from `start` up to, but not including, `stop`."""

    name: str
    start: int
    stop: int


def resolve(info: Info, expression: str) -> ShardSlices:
    """Return the slices of shards that a split expression selects. Each shard must exist."""
    if not isinstance(expression, str):
        raise ArgumentError(f"split must be one string, such as {_EXAMPLES}, not {expression!r}")
    info_path = str(info.directory / INFO_FILE)
    slices: list[ShardSlice] = []
    for term in _terms(expression):
        single_terms = [term]
        if term == "all":
            single_terms = list(info.splits)
        for single_term in single_terms:
            slices += _slice_shards(info, _parse_term(info, single_term), info_path)
    if not slices:
        counts = {name: sum(split.lengths) for name, split in info.splits.items()}
        raise ArgumentError(f"split={expression!r} selects no examples; {info_path} has {counts}")

    paths = list(dict.fromkeys(shard_slice.path for shard_slice in slices))
    lookups = map_maybe_threaded(
        lambda path: locate(path).found(), paths, locate(info.directory).is_remote
    )
    files = {path: file for path, file in zip(paths, lookups) if file}
    if missing := [path for path in paths if path not in files]:
        raise MissingDataError(
            f"{missing[0]} is missing ({len(missing)} of the {len(paths)} shards that {INFO_FILE} "
            f"lists for {expression!r}). Copy the shards there, or prepare the dataset anew."
        )
    return ShardSlices(shard_slice._replace(path=files[shard_slice.path]) for shard_slice in slices)


def is_for_training(info: Info, expression: str) -> bool:
    """Return whether a split expression takes the start, or most, of a split for training.

    Any other is taken to be held out, as "test" and "train[95%:]" are.
    """
    training_splits = [name for name in info.splits if "train" in name.lower()]
    if not training_splits:
        training_splits = [name for name in info.splits if not _HELD_OUT_NAME.search(name)]
    for term in _terms(expression):
        if term == "all":
            return True
        name, start, stop = _parse_term(info, term)
        takes_most = 2 * (stop - start) > sum(info.splits[name].lengths)
        if name in training_splits and (start == 0 or takes_most):
            return True
    return False


def _terms(expression: str) -> list[str]:
    return [term.strip() for term in expression.split("+")]


def _slice_shards(info: Info, selected: _SplitRange, info_path: str) -> Iterator[ShardSlice]:
    """Yield the part of each shard that lies in a range of its split."""
    split = info.splits[selected.name]
    shard_start = 0
    for path, length in zip(split.files, split.lengths):
        start = max(selected.start - shard_start, 0)
        stop = min(selected.stop - shard_start, length)
        if start < stop:
            yield ShardSlice(locate(path), range(start, stop), length, info_path)
        shard_start += length


def _parse_term(info: Info, term: str) -> _SplitRange:
    """Return the examples that a split's name, with an optional slice, selects."""
    match = _TERM.fullmatch(term)
    if match is None:
        raise _malformed_error(term)
    name, lower, lower_unit, colon, upper, upper_unit = match.groups()
    if name == "all" and term != name:
        raise ArgumentError(f'{term!r}: "all" cannot be sliced. Slice each split, and add them.')
    if name not in info.splits:
        raise ArgumentError(f"there is no split {name!r}; {info.name} has {list(info.splits)}")
    shard_lengths = info.splits[name].lengths
    total = sum(shard_lengths)
    if term == name:
        return _SplitRange(name, 0, total)

    unit = lower_unit or upper_unit
    is_slice = colon and (lower or upper)
    is_one_shard = not colon and lower and not upper and unit == "shard"
    if not (is_slice or is_one_shard):
        raise _malformed_error(term)
    if unit == "%":
        start, stop = _percent_bounds(term, lower, upper, total)
    elif unit == "shard":
        first_shard = _parse_bound(term, lower, int, default=0)
        stop_shard = _parse_bound(term, upper, int, default=len(shard_lengths))
        if is_one_shard:
            stop_shard = first_shard + 1
        # As in TFDS, an upper bound of 0 counts from the end, which makes [-1shard] work.
        if stop_shard <= 0:
            stop_shard += len(shard_lengths)
        start = sum(shard_lengths[:first_shard])
        stop = sum(shard_lengths[:stop_shard])
    else:
        start = _parse_bound(term, lower, int, default=0)
        stop = _parse_bound(term, upper, int, default=total)
    return _make_range(term, name, start, stop, total)


def _percent_bounds(term: str, lower: str | None, upper: str | None, total: int) -> tuple[int, int]:
    """Return bounds in percent as numbers of examples, which are negative where those are."""
    start = _parse_bound(term, lower, float, default=0.0)
    stop = _parse_bound(term, upper, float, default=100.0)
    if max(abs(start), abs(stop)) > 100:
        raise ArgumentError(f"{term!r}: percentages go from -100 to 100")
    return round(start * total / 100), round(stop * total / 100)


def _parse_bound(
    term: str, text: str | None, number_type: Callable[[str], _Number], default: _Number
) -> _Number:
    if text is None:
        return default
    try:
        return number_type(text)
    except ValueError:
        raise _malformed_error(term) from None


def _make_range(term: str, name: str, start: int, stop: int, total: int) -> _SplitRange:
    """Check bounds in a split of `total` examples, and count negative ones from its end."""
    if max(abs(start), abs(stop)) > total:
        raise ArgumentError(f"{term!r} reaches beyond the {total} examples of {name!r}")
    if start < 0:
        start += total
    if stop < 0:
        stop += total
    if start > stop:
        raise ArgumentError(f"{term!r} runs backwards, from example {start} to {stop}")
    return _SplitRange(name, start, stop)


def _malformed_error(term: str) -> ArgumentError:
    return ArgumentError(f"cannot read the split {term!r}; expected a form like {_EXAMPLES}")
