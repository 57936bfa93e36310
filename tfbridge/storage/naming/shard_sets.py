"""Whether the files of a directory or a glob, by their names, are one dataset and all of it."""

from __future__ import annotations

import fnmatch
import glob
import itertools
import os
import re
from collections import Counter, defaultdict

from tfbridge.errors import ArgumentError, MissingDataError
from tfbridge.storage.location import Location

AS_MEANT = "pass a list, which is always taken as meant"
_MAX_SHARDS = 1 << 20  # A larger count in a name is not searched for gaps.
_DIGITS = "0123456789"
_WITHOUT_DIGITS = str.maketrans(_DIGITS, "0" * 10)
_SHARD = re.compile(r"(?P<prefix>.*?)(?P<number>\d+)-of-(?P<tail>\d.*)")
_SPLITS = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validate", "validation", "dev", "eval"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


def check_one_complete_set(
    directory: Location, names: list[str], pattern: Location | None = None
) -> None:
    """Raise if names such as train-00003-of-00008 are of several sets, or leave a gap.

    `names` are the files of `directory`, or those that `pattern` matched there. A gap then counts
    only if the pattern would have matched the missing name.
    """
    sets = _sets_among(names)
    globs = sorted(
        _within(directory, f"{glob.escape(prefix)}*-of-{glob.escape(tail)}")
        for prefix, tail in sets
    )
    subject = f"{directory} holds" if pattern is None else f"{pattern} matches"
    if len(sets) > 1:
        choices = " or ".join(f'"{choice}"' for choice in globs[:4])
        raise ArgumentError(
            f"{subject} {len(sets)} sets of shards. Choose one with a glob: {choices}. To join "
            f"them on purpose, {AS_MEANT}."
        )
    wanted = "*" if pattern is None else pattern.name
    for (prefix, tail), numbers in sets.items():
        missing = _first_gap(directory, prefix, tail, numbers, wanted)
        if missing is not None:
            number, name = missing
            raise MissingDataError(
                f"{subject} {len(numbers)} of {_count_in(tail)} shards: number {number} is "
                f"missing. Restore {name}. To read the rest on purpose, {AS_MEANT}: "
                f'["{pattern or globs[0]}"]'
            )


def _sets_among(names: list[str]) -> dict[tuple[str, str], list[str]]:
    """Return the shard numbers of each set, by what stands before a number and after its "-of-"."""
    sets: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for name in names:
        head, _, tail = name.partition("-of-")
        if not tail:
            continue
        prefix = head.rstrip(_DIGITS)
        if prefix != head and tail[0] in _DIGITS:
            sets[prefix, tail].append(head[len(prefix) :])
        elif shard := _SHARD.fullmatch(name):  # As in bag-of-words-1-of-2.
            sets[shard["prefix"], shard["tail"]].append(shard["number"])
    return sets


def _count_in(tail: str) -> int:
    return int(re.split(r"\D", tail)[0])


def _first_gap(
    directory: Location, prefix: str, tail: str, numbers: list[str], wanted: str
) -> tuple[int, str] | None:
    """Return the number and name of the first missing shard that `wanted` would match."""
    count = _count_in(tail)
    width = min(map(len, numbers))
    present = set(map(int, numbers))

    def name_of(number: int) -> str:
        return f"{prefix}{number:0{width}d}-of-{tail}"

    # Some tools count from 1. The pattern may not have matched the last shard, which shows that.
    is_from_one = 0 not in present and (count in present or (directory / name_of(count)).found())
    first = 1 if is_from_one else 0
    absent = (number for number in range(first, first + count) if number not in present)
    for number in itertools.islice(absent, _MAX_SHARDS):
        if fnmatch.fnmatchcase(name_of(number), wanted):
            return number, name_of(number)
    return None


def joined_splits(
    directory: str, names: list[str], pattern: str | None = None, takes_globs: bool = False
) -> str | None:
    """Return the message for files that are named for different splits, such as train and test.

    `names` are the paths below `directory` of its files, or of those that `pattern` matched.
    `takes_globs` is whether the caller would join the splits if it were given a glob.
    """
    text = "\0".join(names)
    lowered = text.lower()
    if ("train" in lowered) + ("test" in lowered) + ("val" in lowered or "dev" in lowered) < 2:
        return None
    shapes = text.translate(_WITHOUT_DIGITS).split("\0")
    counts = Counter(shapes)
    words = {
        shape: [word for word in _WORD.findall(shape) if word.lower() in _SPLITS]
        for shape in counts
        if "train" in (own := shape.lower()) or "test" in own or "val" in own or "dev" in own
    }
    named = [{_SPLITS[word.lower()] for word in own} for own in words.values() if own]
    shared = set.intersection(*named) if named else set()  # As in test_run_train, test_run_val.
    word_of = {
        shape: word
        for shape, own in words.items()
        for word in reversed(own)
        if _SPLITS[word.lower()] not in shared
    }
    split_of = {shape: _SPLITS[word.lower()] for shape, word in word_of.items()}
    splits = [own for own in dict.fromkeys(_SPLITS.values()) if own in split_of.values()]
    # Among files that are named for classes or topics, a train or a test is no split.
    if len(splits) < 2 or 2 * sum(counts[shape] for shape in split_of) < len(names):
        return None
    chosen = [name for name, shape in zip(names, shapes) if split_of.get(shape) == splits[0]]
    word = word_of[min(chosen).translate(_WITHOUT_DIGITS)]
    narrower = _glob_of(chosen, names, word)
    choice = f'the glob "{_within(directory, narrower)}"' if narrower else "a list of its files"
    subject = f"{directory} holds" if pattern is None else f"{pattern} matches"
    everything = pattern or _within(directory, "*")
    remedy = f'give the glob "{everything}"' if takes_globs else f'{AS_MEANT}: ["{everything}"]'
    return (
        f"{subject} files named for {' and '.join(splits)}, which would be one dataset. Choose a "
        f"split, as with {choice}. To join them on purpose, {remedy}"
    )


def names_a_split(name: str) -> bool:
    """Return whether a name has a word such as "train" or "val" in it."""
    return any(word.lower() in _SPLITS for word in _WORD.findall(name))


def common_start(names: list[str]) -> str:
    """The characters with which all the names start."""
    first, last = min(names, default=""), max(names, default="")
    return first[: next((n for n, own in enumerate(first) if own != last[n]), len(first))]


def _glob_of(chosen: list[str], names: list[str], word: str) -> str | None:
    """A pattern that matches the chosen names, which have this word, and no other names."""
    before, _, after = map(glob.escape, min(chosen).partition(word))
    start = glob.escape(common_start(chosen))
    candidates: tuple[str, ...] = f"{before}{word}*", f"*{word}*", f"*{word}{after}", f"{start}*"
    if "/" in min(chosen):
        candidates = (f"{glob.escape(min(chosen).partition('/')[0])}/**",)
    return next((own for own in candidates if fnmatch.filter(names, own) == chosen), None)


def _within(directory: str, pattern: str) -> str:
    return os.path.join(glob.escape(directory), pattern)
