"""Building indexes ahead of time, and exchanging them with DALI and `tfrecord`."""

from __future__ import annotations

import os
import pathlib
from array import array
from collections import Counter

import numpy as np

from tfbridge.arrays import Ints
from tfbridge.backends.selection import Backend, backend_for
from tfbridge.episodes.index.codec import FrameIndexes
from tfbridge.episodes.index.schema import columns_of
from tfbridge.errors import ArgumentError, InputError, MissingDataError
from tfbridge.records.format import framing
from tfbridge.records.format.framing import HEADER, OVERHEAD
from tfbridge.records.format.shard import Shard, shards_at
from tfbridge.records.format.sniffing import find_shards
from tfbridge.records.sources.offset_index import OffsetIndex
from tfbridge.sidecars.store import sidecar_directories
from tfbridge.storage.discovery import Path, Paths
from tfbridge.storage.local import LocalPath
from tfbridge.tfds.features import read_features
from tfbridge.tfds.info import INFO_FILE, read_info
from tfbridge.tools.common import Report
from tfbridge.tools.inputs.decoding import numbered_lines

_TEXT_ENDINGS = ".idx", ".index", ".tfindex"
_HEADERS_CHECKED = 16


def build_indexes(
    paths: Paths,
    index_dir: Path | None = None,
    *,
    from_text: Path | None = None,
    to_text: Path | None = None,
    overwrite: bool = False,
    frames: bool = False,
) -> Report:
    """Build and store an index of the records' offsets for each file.

    A text index is what DALI and `tfrecord` use: a line with the offset and size of each record.
    Those are for uncompressed files only.

    Args:
        paths: a file, directory, glob, "name@N" or fsspec URL, or a list of those.
        index_dir: where to store the indexes; by default the user's cache.
        from_text: a local directory of text indexes to convert, in place of scanning the files.
        to_text: a local directory in which to write the text index NAME.idx for each file.
        overwrite: replace text indexes that differ.
        frames: build the frame indexes that `Frames` needs instead, which reads all of the files.
            They must lie beside the metadata of their RLDS dataset.

    Returns:
        A dict.

        `files`: the number of distinct files.
        `records`: the number of records in them.
        `index_dir`: the directory that holds the indexes.
        `text_indexes`: the paths of the text indexes written, which is empty without `to_text`.
        `steps`: with `frames`, the number of steps in all episodes.
    """
    shards = shards_at(list(dict.fromkeys(find_shards(paths))))
    if from_text is not None or to_text is not None:
        if frames:
            raise ArgumentError("text indexes are of records. Leave out --frames for them.")
        _check_fit_for_text(shards)
    if frames:
        return _build_frame_indexes(shards, index_dir)
    store = OffsetIndex(sidecar_directories(index_dir))
    if index_dir is not None and not store.directories[0].is_remote:
        os.makedirs(store.directories[0], exist_ok=True)
    if from_text is None:
        store.extents(shards)
    counts = []

    def offsets(shard: Shard) -> Ints:
        own = (
            store.offsets(shard)
            if from_text is None
            else _read_text(_text_path(from_text, shard), shard)
        )
        counts.append(len(own) - 1)
        return own

    store.save(shards, offsets)  # Loading only warns where it cannot store. Here that is the job.
    count = sum(counts)
    written = [] if to_text is None else _write_texts(to_text, shards, store, overwrite)
    directory = str(store.directories[0])
    return {"files": len(shards), "records": count, "index_dir": directory, "text_indexes": written}


def _build_frame_indexes(shards: list[Shard], index_dir: Path | None) -> Report:
    counts = {"records": 0, "steps": 0}
    for directory in dict.fromkeys(shard.path.parent for shard in shards):
        if not (directory / INFO_FILE).is_file():
            raise MissingDataError(
                f"{directory / INFO_FILE} is missing, and --frames needs it. Name the directory "
                "that TFDS prepared."
            )
        own, info = [s for s in shards if s.path.parent == directory], read_info(directory)
        backend = Backend(backend_for(sum(shard.size for shard in own)))
        store = FrameIndexes(
            columns_of(info.name, read_features(info))[0], backend, sidecar_directories(index_dir)
        )
        store.extents(own)
        store.store.save(own, store.store.load)
        counts["records"] += sum(len(head.steps) for head in store.heads.values())
        counts["steps"] += sum(int(head.lengths.sum()) for head in store.heads.values())
    return {
        "files": len(shards),
        **counts,
        "index_dir": str(store.directories[0]),
        "text_indexes": [],
    }


def _check_fit_for_text(shards: list[Shard]) -> None:
    """Refuse shards that cannot have text indexes: compressed ones, or two of the same name."""
    if packed := next((shard for shard in shards if shard.compression), None):
        raise ArgumentError(f"{packed.path} is compressed, and text indexes are for plain files")
    ((name, count),) = Counter(os.path.basename(shard.path) for shard in shards).most_common(1)
    if count > 1:
        raise ArgumentError(f"{count} files are named {name}. Index one directory at a time.")


def _text_path(directory: Path, shard: Shard) -> str:
    base = os.path.join(os.path.expanduser(directory), os.path.basename(shard.path))
    for stem in base, os.path.splitext(base)[0]:
        for ending in (*_TEXT_ENDINGS, *map(str.upper, _TEXT_ENDINGS)):
            if os.path.isfile(stem + ending):
                return stem + ending
    raise MissingDataError(f"{base}.idx is missing. Leave out --from-text to scan the files.")


def _read_text(path: str, shard: Shard) -> Ints:
    """Return the records' offsets and the file's end from a text index, if it fits the shard."""

    def mismatch(problem: str) -> InputError:
        return InputError(
            f"{path} is no index of {shard.path}: {problem}. Leave out --from-text to scan it."
        )

    offsets = array("q", [0])
    for number, line in numbered_lines(path):
        fields = line.split()
        is_pair = len(fields) == 2 and all(f.isdecimal() and len(f) < 19 for f in fields)
        if not is_pair or int(fields[0]) != offsets[-1] or int(fields[1]) < OVERHEAD:
            raise mismatch(f"line {number} should be {offsets[-1]} and a size, not {line[:40]!r}")
        offsets.append(offsets[-1] + int(fields[1]))
    if offsets[-1] != shard.size:
        raise mismatch(f"it covers {offsets[-1]} bytes, and the file has {shard.size}")
    # A few are enough here, as reading compares every record's length with the index.
    with shard.open(4096) as file:
        for record in range(0, len(offsets) - 1, len(offsets) // _HEADERS_CHECKED + 1):
            start, end = offsets[record : record + 2]
            file.seek(start)
            if file.read(HEADER.size) != framing.header_for(end - start - OVERHEAD):
                raise mismatch(f"no record of {end - start} bytes starts at {start}")
    return np.frombuffer(offsets, np.int64)


def _write_texts(
    directory: Path, shards: list[Shard], store: OffsetIndex, overwrite: bool
) -> list[str]:
    folder = pathlib.Path(directory).expanduser()
    paths = [folder / f"{os.path.basename(shard.path)}.idx" for shard in shards]
    inputs = {os.path.realpath(shard.path) for shard in shards}
    for path, offsets in zip(paths, map(store.offsets, shards)):
        if os.path.realpath(path) in inputs:
            raise ArgumentError(f"{path} is an input. Write the text indexes elsewhere.")
        if path.exists() and not overwrite and path.read_bytes() != _as_text(offsets):
            raise ArgumentError(f"{path} exists, and differs. Replace it with --overwrite.")
    for path, offsets in zip(paths, map(store.offsets, shards)):
        LocalPath(path).write_bytes(_as_text(offsets))
    return list(map(str, paths))


def _as_text(offsets: Ints) -> bytes:
    lines = map("{} {}\n".format, offsets[:-1].tolist(), np.diff(offsets).tolist())
    return "".join(lines).encode()
