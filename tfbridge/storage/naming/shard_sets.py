"""Checking, by their names, that the files of a directory or a glob are one dataset and all of it.

In the name train-00003-of-00008.gz, the prefix is "train-" and the tail is "00008.gz". A set is the
shards that share both. A split is a part of a dataset: train, validation or test.
"""

from __future__ import annotations

import fnmatch
import glob
import itertools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable

from tfbridge.errors import ArgumentError, MissingDataError
from tfbridge.storage.location import Location

PASS_A_LIST = "pass a list, which is always taken as meant"
_MAX_SHARDS = 1 << 20  # A larger count in a name is not searched for gaps.
_MAX_SUGGESTED_GLOBS = 4
_DIGITS = "0123456789"
_DIGITS_TO_ZERO = str.maketrans(_DIGITS, "0" * 10)
_SHARD = re.compile(r"(?P<prefix>.*?)(?P<number>\d+)-of-(?P<tail>\d.*)")
_SPLITS = "train", "validation", "test"
_SPLIT_BY_WORD = {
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
    sets = _group_into_sets(names)
    globs = sorted(
        _glob_below(directory, f"{glob.escape(prefix)}*-of-{glob.escape(tail)}")
        for prefix, tail in sets
    )
    subject = _describe_source(directory, pattern)
    if len(sets) > 1:
        choices = " or ".join(f'"{choice}"' for choice in globs[:_MAX_SUGGESTED_GLOBS])
        raise ArgumentError(
            f"{subject} {len(sets)} sets of shards. Choose one with a glob: {choices}. To join "
            f"them on purpose, {PASS_A_LIST}."
        )
    name_pattern = "*" if pattern is None else pattern.name
    for (prefix, tail), numbers in sets.items():
        missing = _find_first_gap(directory, prefix, tail, numbers, name_pattern)
        if missing is not None:
            number, name = missing
            raise MissingDataError(
                f"{subject} {len(numbers)} of {_shard_count(tail)} shards: number {number} is "
                f"missing. Restore {name}. To read the rest on purpose, {PASS_A_LIST}: "
                f'["{pattern or globs[0]}"]'
            )


def _group_into_sets(names: list[str]) -> dict[tuple[str, str], list[str]]:
    """Return the shard numbers of each set, as they are written, by the set's prefix and tail."""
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


def _shard_count(tail: str) -> int:
    return int(re.split(r"\D", tail)[0])


def _find_first_gap(
    directory: Location, prefix: str, tail: str, numbers: list[str], name_pattern: str
) -> tuple[int, str] | None:
    """Return the number and name of the first missing shard that `name_pattern` would match."""
    count = _shard_count(tail)
    width = min(map(len, numbers))
    present = set(map(int, numbers))

    def name_of(number: int) -> str:
        return f"{prefix}{number:0{width}d}-of-{tail}"

    # Some tools count from 1. The pattern may not have matched the last shard, which shows that.
    first = 0
    if 0 not in present and (count in present or (directory / name_of(count)).found()):
        first = 1
    absent = (number for number in range(first, first + count) if number not in present)
    for number in itertools.islice(absent, _MAX_SHARDS):
        if fnmatch.fnmatchcase(name_of(number), name_pattern):
            return number, name_of(number)
    return None


def describe_mixed_splits(
    directory: str, names: list[str], pattern: str | None = None, takes_globs: bool = False
) -> str | None:
    """Return a message if the files are named for different splits, and otherwise None.

    `names` are the paths below `directory` of its files, or of those that `pattern` matched.
    `takes_globs` is whether the caller would join the splits if it were given a glob.
    """
    all_names = "\0".join(names)
    if _count_possible_splits(all_names.lower()) < 2:
        return None
    # A template is a name with its digits set to 0. A million names may have only a few.
    templates = all_names.translate(_DIGITS_TO_ZERO).split("\0")
    num_files = Counter(templates)
    word_of = _find_distinguishing_words(num_files)
    split_of = {template: _SPLIT_BY_WORD[word.lower()] for template, word in word_of.items()}
    splits = [split for split in _SPLITS if split in split_of.values()]
    num_in_splits = sum(num_files[template] for template in split_of)
    # Among files that are named for classes or topics, a train or a test is no split.
    if len(splits) < 2 or 2 * num_in_splits < len(names):
        return None

    first_split = [
        name for name, template in zip(names, templates) if split_of.get(template) == splits[0]
    ]
    word = word_of[min(first_split).translate(_DIGITS_TO_ZERO)]
    choice = "a list of its files"
    if split_glob := _find_glob_for(first_split, names, word):
        choice = f'the glob "{_glob_below(directory, split_glob)}"'
    everything = pattern or _glob_below(directory, "*")
    remedy = f'{PASS_A_LIST}: ["{everything}"]'
    if takes_globs:
        remedy = f'give the glob "{everything}"'
    subject = _describe_source(directory, pattern)
    return (
        f"{subject} files named for {' and '.join(splits)}, which would be one dataset. Choose a "
        f"split, as with {choice}. To join them on purpose, {remedy}"
    )


def names_a_split(name: str) -> bool:
    """Return whether a name has a word such as "train" or "val" in it."""
    return any(word.lower() in _SPLIT_BY_WORD for word in _WORD.findall(name))


def common_start(names: list[str]) -> str:
    """Return the characters with which all the names start."""
    first = min(names, default="")
    last = max(names, default="")
    for position, character in enumerate(first):
        if character != last[position]:
            return first[:position]
    return first


def _count_possible_splits(lowercase: str) -> int:
    """Count the splits that a text may name. It is much quicker than finding the words."""
    has_train = "train" in lowercase
    has_test = "test" in lowercase
    has_validation = "val" in lowercase or "dev" in lowercase
    return sum((has_train, has_test, has_validation))


def _find_distinguishing_words(names: Iterable[str]) -> dict[str, str]:
    """Return the word that says which split a name is of, for each name that has one.

    A split that is in all such names tells none apart, as "test" in test_run_train, test_run_val.
    """
    words_of = {}
    for name in names:
        lowercase = name.lower()
        # A quick test, inline because there may be a million different names.
        if "train" in lowercase or "test" in lowercase or "val" in lowercase or "dev" in lowercase:
            words = [word for word in _WORD.findall(name) if word.lower() in _SPLIT_BY_WORD]
            if words:
                words_of[name] = words
    shared_splits = set(_SPLITS)
    for words in words_of.values():
        shared_splits &= {_SPLIT_BY_WORD[word.lower()] for word in words}
    word_of = {}
    for name, words in words_of.items():
        for word in words:
            if _SPLIT_BY_WORD[word.lower()] not in shared_splits:
                word_of[name] = word
                break
    return word_of


def _find_glob_for(chosen: list[str], names: list[str], word: str) -> str | None:
    """Return a glob that matches the `chosen` names, which have this word, and no other names."""
    first = min(chosen)
    if "/" in first:
        top_directory, _, _ = first.partition("/")
        candidates = [f"{glob.escape(top_directory)}/**"]
    else:
        before, _, after = map(glob.escape, first.partition(word))
        start = glob.escape(common_start(chosen))
        candidates = [f"{before}{word}*", f"*{word}*", f"*{word}{after}", f"{start}*"]
    for candidate in candidates:
        if fnmatch.filter(names, candidate) == chosen:
            return candidate
    return None


def _describe_source(directory: str, pattern: str | None) -> str:
    """Return the start of a sentence about the files of a directory, or of a glob if given."""
    if pattern is None:
        return f"{directory} holds"
    return f"{pattern} matches"


def _glob_below(directory: str, pattern: str) -> str:
    return os.path.join(glob.escape(directory), pattern)
