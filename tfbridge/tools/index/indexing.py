"""Building indexes ahead of time, and exchanging them with DALI and `tfrecord`.

An index holds the offset of each record in a shard. A frame index also describes the steps of the
episodes in it.
"""

from __future__ import annotations

import os
from collections.abc import Sequence

from tfbridge.arrays import Ints
from tfbridge.backends.selection import Backend, backend_for
from tfbridge.episodes.index.codec import FrameIndexes
from tfbridge.episodes.index.schema import index_columns
from tfbridge.errors import ArgumentError, MissingDataError
from tfbridge.records.format.shard import Shard, shards_at
from tfbridge.records.format.sniffing import find_shards
from tfbridge.records.sources.catalog import Catalog
from tfbridge.records.sources.offset_index import OffsetIndex
from tfbridge.sidecars.store import sidecar_directories
from tfbridge.storage.discovery import Path, Paths
from tfbridge.storage.location import Location
from tfbridge.tfds.features import read_features
from tfbridge.tfds.info import INFO_FILE, read_info
from tfbridge.tools.common import Report
from tfbridge.tools.index.text_indexes import (
    check_suitable_for_text,
    read_text_index,
    write_text_indexes,
)


def build_indexes(
    paths: Paths,
    index_dir: Path | None = None,
    *,
    from_text: Path | None = None,
    to_text: Path | None = None,
    overwrite: bool = False,
    frames: bool = False,
    tokenizer: Path | None = None,
    text_key: str | None = None,
    eos_token: str | None = None,
    bos_token: str | None = None,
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
        tokenizer: also count each record's tokens, which `packed()` needs. It is a Hugging Face
            name or a tokenizer.json.
        text_key: the feature that holds the text; by default "text".
        eos_token, bos_token: as for `Tokens`.

    Returns:
        A dict.

        `files`: the number of distinct files.
        `records`: the number of records in them.
        `index_dir`: the directory that holds the indexes.
        `text_indexes`: the paths of the text indexes written, which is empty without `to_text`.
        `steps`: with `frames`, the number of steps in all episodes.
        `tokens`: with `tokenizer`, the number of tokens in all records.
    """
    if tokenizer is None and (text_key, eos_token, bos_token) != (None, None, None):
        raise ArgumentError("--text-key, --eos-token and --bos-token need --tokenizer")
    if tokenizer is not None and frames:
        raise ArgumentError("episodes have no text to count. Give --frames or --tokenizer.")
    shards = shards_at(list(dict.fromkeys(find_shards(paths))))
    if from_text is not None or to_text is not None:
        if frames:
            raise ArgumentError("text indexes are of records. Leave out --frames for them.")
        check_suitable_for_text(shards)
    if frames:
        return _build_frame_indexes(shards, index_dir)

    index = OffsetIndex(sidecar_directories(index_dir))
    directory = index.directories[0]
    if index_dir is not None and not directory.is_remote:
        os.makedirs(directory, exist_ok=True)
    if from_text is None:
        num_records = sum(extent.num_records for extent in index.extents(shards))
        index.save(shards, index.offsets)  # Unlike `extents`, it raises if it cannot store them.
    else:
        num_records = _import_text_indexes(from_text, shards, index)

    text_indexes = []
    if to_text is not None:
        text_indexes = write_text_indexes(to_text, shards, index, overwrite)
    report = {
        "files": len(shards),
        "records": num_records,
        "index_dir": str(directory),
        "text_indexes": text_indexes,
    }
    if tokenizer is not None:
        from tfbridge.tools.index.token_counts import count_tokens  # It imports torch.

        catalog = Catalog([shard.path for shard in shards], index=index)
        report["tokens"] = count_tokens(
            catalog, text_key or "text", tokenizer, eos_token, bos_token
        )
    return report


def _import_text_indexes(directory: Path, shards: Sequence[Shard], index: OffsetIndex) -> int:
    """Store the offsets from each shard's text index, and return the number of records."""
    record_counts: dict[Shard, int] = {}

    def read_offsets(shard: Shard) -> Ints:
        offsets = read_text_index(directory, shard)
        record_counts[shard] = len(offsets) - 1
        return offsets

    index.save(shards, read_offsets)
    # `save` passes over a shard that needs no stored index. It is still checked and counted.
    for shard in shards:
        if shard not in record_counts:
            read_offsets(shard)
    return sum(record_counts[shard] for shard in shards)


def _build_frame_indexes(shards: Sequence[Shard], index_dir: Path | None) -> Report:
    shards_by_dataset: dict[Location, list[Shard]] = {}
    for shard in shards:
        shards_by_dataset.setdefault(shard.path.parent, []).append(shard)

    num_records = 0
    num_steps = 0
    for directory, dataset_shards in shards_by_dataset.items():
        indexes = _index_dataset(directory, dataset_shards, index_dir)
        for head in indexes.heads.values():
            num_records += len(head.steps)
            num_steps += int(head.lengths.sum())
    return {
        "files": len(shards),
        "records": num_records,
        "steps": num_steps,
        "index_dir": str(indexes.directories[0]),
        "text_indexes": [],
    }


def _index_dataset(
    directory: Location, shards: list[Shard], index_dir: Path | None
) -> FrameIndexes:
    """Build and store the frame indexes of some shards of the RLDS dataset in `directory`."""
    if not (directory / INFO_FILE).is_file():
        raise MissingDataError(
            f"{directory / INFO_FILE} is missing, and --frames needs it. Name the directory "
            "that TFDS prepared."
        )
    info = read_info(directory)
    backend = Backend(backend_for(sum(shard.size for shard in shards)))
    columns, _ = index_columns(info.name, read_features(info))
    indexes = FrameIndexes(columns, backend, sidecar_directories(index_dir))
    indexes.extents(shards)  # It builds those that are missing.
    indexes.store.save(shards, indexes.store.load)
    return indexes
