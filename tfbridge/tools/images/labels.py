"""Making sure that the splits of one dataset give each class the same label."""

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
from tfbridge.tools.images.annotations import class_folders

_SHARD = re.compile(r"(?P<stem>.+)-\d{5,}-of-\d{5,}")
_RECORDS_TO_RELATE = 5000  # With no class in common by then, the shards are another dataset's.


def check_against_folders(root: str, classes: Sequence[str]) -> None:
    """Raise if a split's folder lacks a class of one beside it, which shifts its labels."""
    parent, name = os.path.split(os.path.abspath(root))
    if not names_a_split(name):
        return
    with contextlib.suppress(PermissionError):
        for sibling in sorted(
            os.path.join(parent, n) for n in os.listdir(parent) if names_a_split(n)
        ):
            others = class_folders(sibling) if os.path.isdir(sibling) else []
            joined = sorted({*classes, *others})
            if set(others).isdisjoint(classes) or joined[: len(classes)] == list(classes):
                continue
            missing = next(other for other in joined if other not in classes)
            advice = "List all the classes in a file, and give it to every split with --classes."
            if set(classes) <= set(others):
                advice = f"Pass --classes {shlex.quote(sibling)} to use that folder's labels."
            raise InputError(
                f"{sibling} has the class {missing!r}, and {root} does not, so the two would "
                f"label their classes differently. {advice}"
            )


def check_against_shards(output: ShardNames, classes: Sequence[str]) -> None:
    """Raise if a set of shards beside the output gives one of these classes another label."""
    directory = locate(output.directory or ".")
    sets: dict[str, list[Location]] = {}
    for path in sorted(directory.glob("*-of-*")):
        if (shard := _SHARD.fullmatch(path.name)) and shard["stem"] != output.stem:
            sets.setdefault(shard["stem"], []).append(path)
    for stem, shards in sets.items():
        are_splits = names_a_split(stem) and names_a_split(output.stem)
        if conflict := _first_conflict(shards, classes, are_splits):
            raise InputError(
                f"in {directory / stem}-*, {conflict}. Give every split the same --classes: a file "
                "that lists them, or the folder of a split that has them all. If those shards "
                "lack a class or are another dataset's, remove them first or write elsewhere."
            )


def _first_conflict(shards: list[Location], classes: Sequence[str], is_related: bool) -> str | None:
    """Describe a stored label that differs from ours. It reads until each class is confirmed."""
    labels = {name: label for label, name in enumerate(classes, 1)}
    confirmed = set()
    shared_label = None  # Only a conflict between splits of one dataset.
    for count, (name, label) in enumerate(_stored_labels(shards)):
        if labels.get(name, label) != label:
            return f"the class {name!r} has the label {label}, and here it would get {labels[name]}"
        if name in labels:
            confirmed.add(name)
        elif 1 <= label <= len(classes):
            ours = classes[label - 1]
            shared_label = f"label {label} is the class {name!r}, and here it would be {ours!r}"
        is_related = is_related or bool(confirmed)
        if shared_label and is_related:
            return shared_label
        if len(confirmed) == len(labels) or (count >= _RECORDS_TO_RELATE and not is_related):
            break
    return None


def _stored_labels(shards: list[Location]) -> Iterator[tuple[str, int]]:
    """Yield each record's class and label, up to the first that has none or cannot be read."""
    with contextlib.suppress(TFBridgeError):
        for payload in itertools.chain.from_iterable(map(read_file, shards)):
            example = decode_example(payload)
            # TensorFlow's own shards have the folder's name as the synset.
            names = example.get("image/class/synset") or example.get("image/class/text")
            labels = example.get("image/class/label")
            if not isinstance(names, list) or labels is None or not len(names) == len(labels) == 1:
                return
            if not isinstance(labels, list):
                yield names[0].decode(errors="surrogateescape"), int(labels[0])
