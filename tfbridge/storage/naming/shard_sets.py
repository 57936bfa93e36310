"""Whether the files of a directory, by their names, are one dataset and all of it."""

from __future__ import annotations

import fnmatch
import glob
import os
import re
from collections import Counter, defaultdict

from tfbridge.errors import ArgumentError, MissingDataError

_DIGITS = "0123456789"
_WITHOUT_DIGITS = str.maketrans(_DIGITS, "0" * 10)
_SHARD = re.compile(r"(?P<prefix>.*?)(?P<number>\d+)-of-(?P<tail>\d.*)")
_SPLITS = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validate", "validation", "dev", "eval"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


def check_one_complete_set(directory: str, names: list[str]) -> None:
    """Raise if names such as train-00003-of-00008 are of several sets, or leave a gap."""
    sets: defaultdict[tuple[str, str], set[int]] = defaultdict(set)
    for name in names:
        head, _, tail = name.partition("-of-")
        if not tail:
            continue
        prefix = head.rstrip(_DIGITS)
        if prefix != head and tail[0] in _DIGITS:
            sets[prefix, tail].add(int(head[len(prefix) :]))
        elif shard := _SHARD.fullmatch(name):  # As in bag-of-words-1-of-2.
            sets[shard["prefix"], shard["tail"]].add(int(shard["number"]))
    patterns = sorted(
        _within(directory, f"{glob.escape(prefix)}*-of-{glob.escape(tail)}")
        for prefix, tail in sets
    )
    if len(sets) > 1:
        raise ArgumentError(
            f"{directory} holds {len(sets)} sets of shards. Choose one with a glob: "
            + " or ".join(f'"{pattern}"' for pattern in patterns[:4])
        )
    for (_, tail), numbers in sets.items():
        count = int(re.split(r"\D", tail)[0])
        first = int(count in numbers and 0 not in numbers)  # Some tools count from 1.
        missing = next((n for n in range(first, first + count) if n not in numbers), None)
        if missing is not None:
            raise MissingDataError(
                f"{directory} holds {len(numbers)} of {count} shards: number {missing} is missing. "
                f'Restore it, or read the rest on purpose with the glob "{patterns[0]}"'
            )


def joined_splits(directory: str, names: list[str]) -> str | None:
    """The warning for files that are named for different splits, such as train and test."""
    text = "/".join(names)
    lowered = text.lower()
    if ("train" in lowered) + ("test" in lowered) + ("val" in lowered or "dev" in lowered) < 2:
        return None
    shapes = text.translate(_WITHOUT_DIGITS).split("/")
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
    pattern = _glob_of(chosen, names, word)
    choice = f'the glob "{_within(directory, pattern)}"' if pattern else "a list of its files"
    return (
        f"{directory} holds files named for {' and '.join(splits)}, which are read as one "
        f"dataset. Choose a split, as with {choice}, or join them on purpose with "
        f'"{_within(directory, "*")}".'
    )


def common_start(names: list[str]) -> str:
    """The characters with which all the names start."""
    first, last = min(names, default=""), max(names, default="")
    return first[: next((n for n, own in enumerate(first) if own != last[n]), len(first))]


def _glob_of(chosen: list[str], names: list[str], word: str) -> str | None:
    """A pattern that matches the chosen names, which have this word, and no other names."""
    before, _, after = map(glob.escape, min(chosen).partition(word))
    start = glob.escape(common_start(chosen))
    candidates = f"{before}{word}*", f"*{word}*", f"*{word}{after}", f"{start}*"
    return next((own for own in candidates if fnmatch.filter(names, own) == chosen), None)


def _within(directory: str, pattern: str) -> str:
    return os.path.join(glob.escape(directory), pattern)
