"""Split expressions, such as "train[:80%]+test", as stretches of files."""

from __future__ import annotations

import re
from typing import Any

from tfbridge.errors import ArgumentError, MissingDataError
from tfbridge.records.sources.catalog import ShardSlice, ShardSlices
from tfbridge.storage.discovery import locate
from tfbridge.storage.location import Location, each
from tfbridge.tfds.info import INFO_FILE, Info

_BOUND = r"(?:(-?[\d_.]+)(%|shard)?)?"
_TERM = re.compile(rf"([\w-]+)(?:\[{_BOUND}(:)?{_BOUND}\])?")
_HELD_OUT = re.compile("val|test|dev", re.IGNORECASE)
_FORMS = '"train", "train[:80%]", "train[10:-10]", "train[2shard]", "all" or "train+test"'


def resolve(info: Info, expression: str) -> ShardSlices:
    """Return the stretches of shards that a split expression selects. Each shard must exist."""
    if not isinstance(expression, str):
        raise ArgumentError(f"split must be one string, such as {_FORMS}, not {expression!r}")
    stretches, listed_in = [], str(info.directory / INFO_FILE)
    for term in map(str.strip, expression.split("+")):
        for name in info.splits if term == "all" else [term]:
            split_name, start, stop = _span(info, name)
            for path, length in zip(*info.splits[split_name]):
                if records := range(max(start, 0), min(stop, length)):
                    stretches.append(ShardSlice(locate(path), records, length, listed_in))
                start, stop = start - length, stop - length
    if not stretches:
        counts = {name: sum(split.lengths) for name, split in info.splits.items()}
        raise ArgumentError(f"split={expression!r} selects no examples; {listed_in} has {counts}")
    paths = list(dict.fromkeys(stretch.path for stretch in stretches))
    found = each(lambda path: locate(path).found(), paths, locate(info.directory).is_remote)
    files: dict[Location, Any] = dict(zip(paths, found))
    if missing := [path for path, found in files.items() if not found]:
        raise MissingDataError(
            f"{missing[0]} is missing ({len(missing)} of the {len(files)} shards that {INFO_FILE} "
            f"lists for {expression!r}). Copy the shards there, or prepare the dataset anew."
        )
    return ShardSlices(stretch._replace(path=files[stretch.path]) for stretch in stretches)


def is_for_training(info: Info, expression: str) -> bool:
    """Return whether a split expression takes the start, or most, of a split for training.

    Any other is taken to be held out, as "test" and "train[95%:]" are.
    """
    training = [name for name in info.splits if "train" in name.lower()]
    training = training or [name for name in info.splits if not _HELD_OUT.search(name)]
    for term in map(str.strip, expression.split("+")):
        if term == "all":
            return True
        name, start, stop = _span(info, term)
        if name in training and (start == 0 or 2 * (stop - start) > sum(info.splits[name].lengths)):
            return True
    return False


def _span(info: Info, term: str) -> tuple[str, int, int]:
    malformed = ArgumentError(f"cannot read the split {term!r}; expected a form like {_FORMS}")
    if (match := _TERM.fullmatch(term)) is None:
        raise malformed
    name, first, first_unit, colon, last, last_unit = match.groups()
    if name == "all" != term:
        raise ArgumentError(f'{term!r}: "all" cannot be sliced. Slice each split, and add them.')
    if name not in info.splits:
        raise ArgumentError(f"there is no split {name!r}; {info.name} has {list(info.splits)}")
    lengths, unit = info.splits[name].lengths, first_unit or last_unit
    total = sum(lengths)
    if term == name:
        return name, 0, total
    if not (first or last) or (not colon and (last or unit != "shard")):
        raise malformed
    try:
        bounds: list[Any] = [b and (float(b) if unit == "%" else int(b)) for b in (first, last)]
    except ValueError:
        raise malformed from None
    start, stop = bounds[0] or 0, bounds[1] if colon else bounds[0] + 1
    if unit == "%":
        if max(abs(start), abs(stop or 0)) > 100:
            raise ArgumentError(f"{term!r}: percentages go from -100 to 100")
        start, stop = (round(p * total / 100) for p in (start, 100 if stop is None else stop))
    elif unit == "shard":
        # As in TFDS, an upper bound of 0 counts from the end, which makes [-1shard] work.
        stop = stop + len(lengths) if stop is not None and stop <= 0 else stop
        start, stop = sum(lengths[:start]), sum(lengths[:stop])
    stop = total if stop is None else stop
    if max(abs(start), abs(stop)) > total:
        raise ArgumentError(f"{term!r} reaches beyond the {total} examples of {name!r}")
    start, stop = start + total * (start < 0), stop + total * (stop < 0)
    if start > stop:
        raise ArgumentError(f"{term!r} runs backwards, from example {start} to {stop}")
    return name, start, stop
