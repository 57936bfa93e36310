"""Copying shards with their JPEGs rewritten."""

from __future__ import annotations

import os
import pathlib
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from tfbridge.errors import ArgumentError, InputError
from tfbridge.images.codecs.decode import IMAGE_INFLATION
from tfbridge.images.reencoding.shrinking import shrinker_for
from tfbridge.records.format.shard import shards_at
from tfbridge.records.format.sniffing import find_shards
from tfbridge.records.format.writer import framed
from tfbridge.storage.discovery import Path, Paths, listed, locate
from tfbridge.storage.staging import output_set
from tfbridge.tfds.copying import metadata_beside, resized_copy, with_all_splits
from tfbridge.tools.blocks import frame_blocks
from tfbridge.tools.common import MAX_IMAGE_THREADS, Report, in_order, progress
from tfbridge.tools.optimize.record_changes import Marking, Shrinking

_MAX_DAMAGE_NAMED = 100


def optimize_images(
    paths: Paths,
    output_dir: Path,
    *,
    image_key: str | Sequence[str] | None = None,
    overwrite: bool = False,
    short_side: int | None = None,
    quality: int | None = None,
    keep_feature: str | Sequence[str] | None = None,
) -> Report:
    """Copy shards with restart markers in their JPEGs, so that the loader can decode only a crop.

    It needs jpegtran. Pixels, names, order, compression and other features stay the same, and a
    file's records grow by at most 3%. An image that cannot be rewritten exactly is kept as it is.

    With `short_side` it is lossy, and needs no jpegtran: larger JPEGs are resized and encoded
    again. The stored height and width, PNG masks and boxes in pixels follow, and any other feature
    that seems tied to the pixels is an error. A TFDS directory's metadata is copied too.

    Args:
        paths: a file, directory, glob, "name@N" or fsspec URL, or a list of those.
        output_dir: the directory that gets files of the same names.
        image_key: the feature or features to rewrite; by default all that hold JPEGs.
        overwrite: replace existing output.
        short_side: resize the JPEGs whose short side is longer than this.
        quality: of the resized JPEGs, from 1 to 100; by default 90.
        keep_feature: with `short_side`, the feature or features to copy as they are.

    Returns:
        A dict.

        `files`: the paths that were written.
        `records`: the number of records in them.
        `bytes_before`, `bytes_after`: the stored size of the inputs, and of the copies.
        `images`: the number of JPEGs with each outcome. All but `rewritten` were kept as they
            were: `already_suitable` ones have such markers, `would_grow` ones would pass the 3%,
            `unsupported` ones cannot be rewritten exactly, and `damaged` ones do not decode.
            With `short_side`, the outcomes are `resized`, `already_small` and `damaged`.
        `damaged_images`: for the first 100 records with a damaged JPEG, the input's `path` and
            the number of the `record` in that file, from 0.
        `lossy`: present only with `short_side`. It has the `short_side` and the `quality`.
        `scaled`: present only with `short_side`. The keys of the masks and boxes that changed.
        `metadata`: present only with `short_side`. The paths of TFDS's files that were written.
    """
    shrinker = shrinker_for(short_side, quality)
    keys = _as_list(image_key)
    kept = _as_list(keep_feature)
    if kept and not shrinker:
        raise ArgumentError("--keep-feature needs --short-side, without which nothing is scaled")
    inputs = listed(paths)
    files = find_shards(with_all_splits(inputs) if shrinker else inputs)
    names = [path.name for path in files]
    ((name, count),) = Counter(names).most_common(1)
    if count > 1:
        raise ArgumentError(
            f"{count} inputs are named {name}, and the output keeps their names. Optimize each "
            "directory into one of its own."
        )
    change: Any = Shrinking(keys, kept, shrinker) if shrinker else Marking(keys)
    metadata = metadata_beside(files) if shrinker else []
    # One split after another may go into the same directory.
    metadata = [
        own for own in metadata if overwrite or not (locate(output_dir) / own.name).is_file()
    ]
    names += [path.name for path in metadata]
    output = output_set(output_dir, names[0], "|".join(map(re.escape, names)), overwrite, inputs)
    output.check(names)
    shards = shards_at(files)
    report: Report = {"records": 0, "bytes_before": 0, "bytes_after": 0, "damaged_images": []}
    with output, progress("Optimizing", None, " records") as bar:
        for number, shard in enumerate(shards):
            sink = output.sink(number, shard.compression)
            change.begin_file()
            payloads = (own for frames in frame_blocks(shard) for own in frames.copies())
            done = in_order(
                change.prepared, payloads, MAX_IMAGE_THREADS, lambda p: IMAGE_INFLATION * len(p)
            )
            for record, prepared in enumerate(done):
                try:
                    payload, is_damaged = change.finished(prepared)
                except InputError as error:
                    raise InputError(f"{shard.path}: record {record}: {error}") from None
                sink.write(framed(payload))
                if is_damaged and len(report["damaged_images"]) < _MAX_DAMAGE_NAMED:
                    report["damaged_images"].append({"path": shard.path.reported, "record": record})
                report["records"] += 1
                bar.update()
            sink.close()
            report["bytes_before"] += shard.size
            report["bytes_after"] += os.path.getsize(output.staged(number))
        if not any(change.outcomes.values()):
            under = f" under {', '.join(map(repr, keys))}" if keys else ""
            raise InputError(
                f"{', '.join(inputs)} holds no JPEGs{under}, so nothing was written. "
                "`tfbridge inspect` shows the features."
            )
        for number, path in enumerate(metadata, len(shards)):
            pathlib.Path(output.staged(number)).write_bytes(resized_copy(path, change.sizes))
        written = output.publish(names)
    report = {"files": written[: len(shards)], **report, "images": dict(change.outcomes)}
    if shrinker:
        report.update(lossy=shrinker._asdict(), metadata=written[len(shards) :])
        report["scaled"] = sorted(change.scaled)
    return report


def _as_list(keys: str | Sequence[str] | None) -> list[str]:
    return [keys] if isinstance(keys, str) else list(keys or ())
