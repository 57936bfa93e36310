"""Making sure that the splits of one dataset give each class the same label.

A class's label is its position in the list of classes, counted from 1.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import shlex
from collections.abc import Iterator, Sequence

from tfbridge.errors import InputError, TFBridgeError
from tfbridge.example.decode import decode_example
from tfbridge.records.format.reading import read_file
from tfbridge.storage.discovery import locate
from tfbridge.storage.location import Location
from tfbridge.storage.naming.shard_sets import names_a_split
from tfbridge.storage.staging import ShardNames
from tfbridge.tools.images.annotations import list_class_folders

_SHARD_NAME = re.compile(r"(?P<stem>.+)-\d{5,}-of-\d{5,}")
# With no class in common after this many records, the shards are another dataset's.
_MAX_UNRELATED_RECORDS = 5000


def check_against_folders(root: str, classes: Sequence[str]) -> None:
    """Raise if a split's folder lacks a class of one beside it, which shifts its labels."""
    parent, name = os.path.split(os.path.abspath(root))
    if not names_a_split(name):
        return
    with contextlib.suppress(PermissionError):
        for sibling_name in sorted(filter(names_a_split, os.listdir(parent))):
            sibling = os.path.join(parent, sibling_name)
            if os.path.isdir(sibling):
                _check_against_folder(root, classes, sibling)


def _check_against_folder(root: str, classes: Sequence[str], sibling: str) -> None:
    sibling_classes = set(list_class_folders(sibling))
    if sibling_classes.isdisjoint(classes):  # It is another dataset's.
        return
    all_classes = sorted(sibling_classes.union(classes))
    if all_classes[: len(classes)] == list(classes):  # Extra classes at the end shift no label.
        return
    missing = next(name for name in all_classes if name not in classes)
    if sibling_classes.issuperset(classes):
        advice = f"Pass --classes {shlex.quote(sibling)} to use that folder's labels."
    else:
        advice = "List all the classes in a file, and give it to every split with --classes."
    raise InputError(
        f"{sibling} has the class {missing!r}, and {root} does not, so the two would "
        f"label their classes differently. {advice}"
    )


def check_against_shards(output: ShardNames, classes: Sequence[str]) -> None:
    """Raise if a set of shards beside the output gives one of these classes another label."""
    directory = locate(output.directory or ".")
    shards_by_stem: dict[str, list[Location]] = {}
    for path in sorted(directory.glob("*-of-*")):
        match = _SHARD_NAME.fullmatch(path.name)
        if match and match["stem"] != output.stem:
            shards_by_stem.setdefault(match["stem"], []).append(path)

    for stem, shards in shards_by_stem.items():
        are_splits = names_a_split(stem) and names_a_split(output.stem)
        if conflict := _find_conflict(shards, classes, is_same_dataset=are_splits):
            raise InputError(
                f"in {directory / stem}-*, {conflict}. Give every split the same --classes: a file "
                "that lists them, or the folder of a split that has them all. If those shards "
                "lack a class or are another dataset's, remove them first or write elsewhere."
            )


def _find_conflict(
    shards: list[Location], classes: Sequence[str], is_same_dataset: bool
) -> str | None:
    """Describe a stored label that differs from ours, or return None if there is none.

    It reads until each class is confirmed. Shards that have a class in common with us count as the
    same dataset too.
    """
    labels = {name: label for label, name in enumerate(classes, 1)}
    confirmed = set()
    reused_label = None  # One label for two classes is a conflict only within one dataset.
    for num_read, (name, label) in enumerate(_read_stored_labels(shards)):
        if name in labels:
            if labels[name] != label:
                return (
                    f"the class {name!r} has the label {label}, "
                    f"and here it would get {labels[name]}"
                )
            confirmed.add(name)
            is_same_dataset = True
        elif 1 <= label <= len(classes):
            our_class = classes[label - 1]
            reused_label = (
                f"label {label} is the class {name!r}, and here it would be {our_class!r}"
            )

        if reused_label and is_same_dataset:
            return reused_label
        if len(confirmed) == len(labels):
            break
        if num_read >= _MAX_UNRELATED_RECORDS and not is_same_dataset:
            break
    return None


def _read_stored_labels(shards: list[Location]) -> Iterator[tuple[str, int]]:
    """Yield each record's class and label, up to the first that has none or cannot be read."""
    with contextlib.suppress(TFBridgeError):
        for payload in itertools.chain.from_iterable(map(read_file, shards)):
            example = decode_example(payload)
            # TensorFlow's own shards have the folder's name as the synset.
            names = example.get("image/class/synset") or example.get("image/class/text")
            labels = example.get("image/class/label")
            if not isinstance(names, list) or labels is None:
                return
            if len(names) != 1 or len(labels) != 1:
                return
            if not isinstance(labels, list):  # A list would hold bytes.
                yield names[0].decode(errors="surrogateescape"), int(labels[0])
