"""Copying shards with their JPEGs rewritten, so that they load faster."""

from __future__ import annotations

import os
import pathlib
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from tfbridge.errors import ArgumentError, InputError
from tfbridge.host.prefetch import map_in_order
from tfbridge.images.codecs.decode import IMAGE_INFLATION
from tfbridge.images.reencoding.shrinking import make_shrinker
from tfbridge.records.format.encoding import frame_record
from tfbridge.records.format.shard import Shard, shards_at
from tfbridge.records.format.sniffing import find_shards
from tfbridge.storage.discovery import Path, Paths, locate, locate_all
from tfbridge.storage.location import Location
from tfbridge.storage.staging import OutputSet, output_set
from tfbridge.tfds.copying import expand_tfds_directories, find_metadata_files, read_with_new_sizes
from tfbridge.tools.blocks import frame_blocks
from tfbridge.tools.common import MAX_IMAGE_THREADS, Report, progress
from tfbridge.tools.optimize.record_changes import RecordEditor, ResizeEditor, RestartMarkerEditor

_MAX_DAMAGED_LISTED = 100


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
    shrinker = make_shrinker(short_side, quality)
    image_keys = _as_list(image_key)
    kept_keys = _as_list(keep_feature)
    if kept_keys and shrinker is None:
        raise ArgumentError("--keep-feature needs --short-side, without which nothing is scaled")
    inputs = locate_all(paths)
    if shrinker is None:
        files = find_shards(inputs)
    else:
        files = find_shards(expand_tfds_directories(inputs))
    _check_distinct_names(files)

    editor: RecordEditor[Any]
    if shrinker is None:
        editor = RestartMarkerEditor(image_keys)
        metadata_files = []
    else:
        editor = ResizeEditor(image_keys, kept_keys, shrinker)
        metadata_files = _metadata_to_copy(files, output_dir, overwrite)
    names = [path.name for path in (*files, *metadata_files)]
    output = output_set(output_dir, names[0], "|".join(map(re.escape, names)), overwrite, inputs)
    output.check(names)

    shards = shards_at(files)
    with output:
        totals = _copy_shards(shards, editor, output)
        if not any(editor.outcomes.values()):
            raise _no_jpegs_error(inputs, image_keys)
        if isinstance(editor, ResizeEditor):
            for number, path in enumerate(metadata_files, len(shards)):
                content = read_with_new_sizes(path, editor.new_sizes)
                pathlib.Path(output.staged(number)).write_bytes(content)
        written = output.publish(names)

    report = {"files": written[: len(shards)], **totals, "images": dict(editor.outcomes)}
    if isinstance(editor, ResizeEditor):
        report["lossy"] = editor.shrinker._asdict()
        report["metadata"] = written[len(shards) :]
        report["scaled"] = sorted(editor.scaled_keys)
    return report


def _as_list(keys: str | Sequence[str] | None) -> list[str]:
    if isinstance(keys, str):
        return [keys]
    return list(keys or ())


def _check_distinct_names(files: Sequence[Location]) -> None:
    name, count = Counter(path.name for path in files).most_common(1)[0]
    if count > 1:
        raise ArgumentError(
            f"{count} inputs are named {name}, and the output keeps their names. Optimize each "
            "directory into one of its own."
        )


def _metadata_to_copy(
    files: Sequence[Location], output_dir: Path, overwrite: bool
) -> list[Location]:
    """Return TFDS's files beside the shards, except for those that the output has already.

    Those are no conflict, as one split after another may go into the same directory.
    """
    return [
        path
        for path in find_metadata_files(files)
        if overwrite or not (locate(output_dir) / path.name).is_file()
    ]


def _copy_shards(shards: Sequence[Shard], editor: RecordEditor[Any], output: OutputSet) -> Report:
    """Write an edited copy of each shard to the staged output, and return the report's totals."""
    num_records = 0
    bytes_after = 0
    damaged_images: list[Report] = []
    with progress("Optimizing", None, " records") as bar:
        for number, shard in enumerate(shards):
            sink = output.sink(number, shard.compression)
            editor.begin_file()
            prepared_records = map_in_order(
                editor.prepare, _read_payloads(shard), MAX_IMAGE_THREADS, _working_bytes
            )
            for record, prepared in enumerate(prepared_records):
                try:
                    payload, has_damage = editor.finish(prepared)
                except InputError as error:
                    raise InputError(f"{shard.path}: record {record}: {error}") from None
                sink.write(frame_record(payload))
                if has_damage and len(damaged_images) < _MAX_DAMAGED_LISTED:
                    damaged_images.append({"path": shard.path.reported, "record": record})
                num_records += 1
                bar.update()
            sink.close()
            bytes_after += os.path.getsize(output.staged(number))
    return {
        "records": num_records,
        "bytes_before": sum(shard.size for shard in shards),
        "bytes_after": bytes_after,
        "damaged_images": damaged_images,
    }


def _read_payloads(shard: Shard) -> Iterator[bytes]:
    for frames in frame_blocks(shard):
        yield from frames.copies()


def _working_bytes(payload: bytes) -> int:
    return IMAGE_INFLATION * len(payload)


def _no_jpegs_error(inputs: Sequence[str], image_keys: Sequence[str]) -> InputError:
    under_keys = ""
    if image_keys:
        under_keys = f" under {', '.join(map(repr, image_keys))}"
    return InputError(
        f"{', '.join(inputs)} holds no JPEGs{under_keys}, so nothing was written. "
        "`tfbridge inspect` shows the features."
    )
