"""Copying shards with their JPEGs rewritten, and every other byte of each record as it was."""

from __future__ import annotations

import functools
import os
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence

from tfbridge.errors import ArgumentError, CorruptRecordError, InputError
from tfbridge.example import decode, wire
from tfbridge.example.wire import Span
from tfbridge.recipes.recipe import IMAGE_INFLATION
from tfbridge.records.format.shard import shards_at
from tfbridge.records.format.sniffing import find_shards
from tfbridge.records.format.writer import framed
from tfbridge.storage.discovery import Path, Paths, listed
from tfbridge.storage.sink import Sink
from tfbridge.storage.staging import output_set
from tfbridge.tools.blocks import frame_blocks
from tfbridge.tools.common import MAX_IMAGE_THREADS, Report, in_order, progress
from tfbridge.tools.images.restart_markers import DAMAGED, Rewriter, Versions
from tfbridge.vision.jpeg_header import MAGIC

_MAX_DAMAGE_NAMED = 100


def optimize_images(
    paths: Paths,
    output_dir: Path,
    *,
    image_key: str | Sequence[str] | None = None,
    overwrite: bool = False,
) -> Report:
    """Copy shards with restart markers in their JPEGs, so that the loader can decode only a crop.

    It needs jpegtran. Pixels, names, order, compression and other features stay the same, and a
    file's records grow by at most 3%. An image that cannot be rewritten exactly is kept as it is.

    Args:
        paths: a file, directory, glob, "name@N" or fsspec URL, or a list of those.
        output_dir: the directory that gets files of the same names.
        image_key: the feature or features to rewrite; by default all that hold JPEGs.
        overwrite: replace existing output.

    Returns:
        A dict.

        `files`: the paths that were written.
        `records`: the number of records in them.
        `bytes_before`, `bytes_after`: the stored size of the inputs, and of the copies.
        `images`: the number of JPEGs with each outcome. All but `rewritten` were kept as they
            were: `already_suitable` ones have such markers, `would_grow` ones would pass the 3%,
            `unsupported` ones cannot be rewritten exactly, and `damaged` ones do not decode.
        `damaged_images`: for the first 100 records with a damaged JPEG, the input's `path` and
            the number of the `record` in that file, from 0.
    """
    keys = [image_key] if isinstance(image_key, str) else list(image_key or ())
    inputs, files = listed(paths), find_shards(paths)
    names = [path.name for path in files]
    ((name, count),) = Counter(names).most_common(1)
    if count > 1:
        raise ArgumentError(
            f"{count} inputs are named {name}, and the output keeps their names. Optimize each "
            "directory into one of its own."
        )
    rewriter, members = Rewriter(), "|".join(map(re.escape, names))
    output = output_set(output_dir, names[0], members, overwrite, inputs)
    output.check(names)
    shards = shards_at(files)
    report: Report = {"records": 0, "bytes_before": 0, "bytes_after": 0, "damaged_images": []}
    with output, progress("Optimizing", None, " records") as bar:
        for number, shard in enumerate(shards):
            sink = Sink(output.staged(number), shard.compression)
            rewriter.begin_file()
            payloads = (own for frames in frame_blocks(shard) for own in frames.copies())
            prepare = functools.partial(_prepared, rewriter, keys=keys)
            done = in_order(
                prepare, payloads, MAX_IMAGE_THREADS, lambda p: IMAGE_INFLATION * len(p)
            )
            for record, (payload, images) in enumerate(done):
                chosen = {span: rewriter.chosen(versions) for span, versions in images.items()}
                sink.write(framed(_replaced(payload, (0, len(payload)), chosen)))
                is_damaged = any(versions.otherwise == DAMAGED for versions in images.values())
                if is_damaged and len(report["damaged_images"]) < _MAX_DAMAGE_NAMED:
                    report["damaged_images"].append({"path": shard.path.reported, "record": record})
                report["records"] += 1
                bar.update()
            sink.close()
            report["bytes_before"] += shard.size
            report["bytes_after"] += os.path.getsize(output.staged(number))
        if not any(rewriter.outcomes.values()):
            under = f" under {', '.join(map(repr, keys))}" if keys else ""
            raise InputError(
                f"{', '.join(inputs)} holds no JPEGs{under}, so nothing was written. "
                "`tfbridge inspect` shows the features."
            )
        return {"files": output.publish(names), **report, "images": dict(rewriter.outcomes)}


def _prepared(
    rewriter: Rewriter, payload: bytes, keys: Collection[str]
) -> tuple[bytes, dict[Span, Versions]]:
    """Return the payload, and the versions of each JPEG in it by the JPEG's span."""
    try:
        found = list(_jpegs(payload, [key.encode() for key in keys]))
    except CorruptRecordError:  # No Example, so it passes through.
        found = []
    return payload, {span: rewriter.versions(payload[slice(*span)]) for span in found}


def _jpegs(payload: bytes, keys: Collection[bytes]) -> Iterator[Span]:
    """Yield the span of each JPEG in an Example's features `keys`, or in all if that is empty."""
    for key, feature in decode.entries(payload, (0, len(payload))):
        dtype, lists = decode.feature_lists(payload, feature)
        if dtype == "bytes" and (not keys or key in keys):
            for start, end in decode.list_values(payload, dtype, lists).tolist():
                if payload.startswith(MAGIC, start, end):
                    yield start, end


def _replaced(data: bytes, message: Span, values: Mapping[Span, bytes]) -> bytes:
    """Return the protobuf message at `message`, with the bytes at some spans replaced.

    Nothing else changes but the lengths of the fields that enclose them.
    """
    values = {span: value for span, value in values.items() if value != data[slice(*span)]}
    if message in values or not values:
        return values.get(message, data[slice(*message)])
    parts, position = [], message[0]
    for number, _, (start, end) in wire.fields(data, message):
        inside = {span: value for span, value in values.items() if start <= span[0] < end}
        own = _replaced(data, (start, end), inside) if inside else None
        parts.append(data[position:end] if own is None else wire.delimited(number, own))
        position = end
    return b"".join(parts)
