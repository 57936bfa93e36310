"""Write ImageNet-style shards from any folder of JPEGs.

A class is a subfolder or, for images directly in the folder, the part of the name before the first
underscore.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from pathlib import Path

import tfbridge

IMAGE = "image/encoded"
LABEL = "image/class/label"  # From 1, as in ImageNet's shards.
NUM_CLASSES = 1000
NUM_SHARDS = 8


def find_jpegs(folder: Path) -> list[Path]:
    paths = [
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in (".jpg", ".jpeg") and not path.name.startswith(".")
    ]
    if not paths:
        raise SystemExit(f"{folder} holds no .jpg or .jpeg files")
    return sorted(paths)


def read_examples(folder: Path, limit: int) -> list[bytes]:
    """Return an encoded Example for each of the folder's first `limit` JPEGs."""
    paths = find_jpegs(folder)[:limit]
    classes = [_class_of(path, folder) for path in paths]
    labels = {name: number % NUM_CLASSES + 1 for number, name in enumerate(sorted(set(classes)))}
    return [
        tfbridge.encode_example({IMAGE: path.read_bytes(), LABEL: labels[name]})
        for path, name in zip(paths, classes)
    ]


def _class_of(path: Path, folder: Path) -> str:
    if path.parent == folder:
        return path.name.partition("_")[0]
    return path.parent.name


def optimize_examples(
    examples: Sequence[bytes], directory: Path, short_side: int | None = None
) -> list[bytes]:
    """Return the Examples as `tfbridge optimize` leaves them, working in `directory`."""
    before = write_repeated(examples, directory / "before", len(examples), num_shards=1)
    report = tfbridge.optimize_images(before, directory / "after", short_side=short_side)
    return list(tfbridge.read_records(report["files"]))


def write_repeated(
    examples: Sequence[bytes], directory: Path, count: int, num_shards: int = NUM_SHARDS
) -> list[str]:
    """Repeat the Examples to `count` records, deal them to shards, and return the paths."""
    records = list(itertools.islice(itertools.cycle(examples), count))
    paths = []
    for shard in range(num_shards):
        path = str(directory / f"train-{shard:05d}-of-{num_shards:05d}")
        with tfbridge.RecordWriter(path) as writer:
            for record in records[shard::num_shards]:
                writer.write(record)
        paths.append(path)
    return paths


def write_image_shards(
    folder: Path, directory: Path, count: int, num_shards: int = NUM_SHARDS
) -> list[str]:
    """Repeat the folder's JPEGs to `count` records, and return the shards' paths."""
    return write_repeated(read_examples(folder, count), directory, count, num_shards)
