"""Writing tables and datasets as shards."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tfbridge.errors import ArgumentError, require_choice, require_int
from tfbridge.host.cores import allowed_cores
from tfbridge.plan.hashing import ORDER, derive_key
from tfbridge.storage.compression import checked_compression
from tfbridge.storage.discovery import Path, listed
from tfbridge.storage.staging import ShardNames
from tfbridge.tools.common import Report
from tfbridge.tools.convert import sources
from tfbridge.tools.convert.columns import TYPES, Choices
from tfbridge.tools.convert.indexable import indexable_source
from tfbridge.tools.convert.passes import stage
from tfbridge.tools.convert.sharding import Sharding
from tfbridge.tools.convert.sources import Source, TextOptions, is_a
from tfbridge.tools.inputs.parquet import arrow
from tfbridge.tools.inputs.pipes import find_inputs

_SHARD_BYTES = 128 << 20
_MAX_WORKERS = 64


def write_records(
    source: Any,
    prefix: Path,
    *,
    num_shards: int | None = None,
    max_shard_bytes: int | None = None,
    num_workers: int | None = None,
    shuffle: bool = False,
    seed: int = 0,
    columns: Sequence[str] | None = None,
    types: Mapping[str, str] | None = None,
    names: Sequence[str] | None = None,
    input_format: str | None = None,
    header: bool | None = None,
    delimiter: str | None = None,
    quoting: str | None = None,
    decimal: str | None = None,
    array_key: str | None = None,
    encoding: str | None = None,
    suffix: str = "",
    compression: str | None = None,
    overwrite: bool = False,
) -> Report:
    """Write each row of a table, or each item of a dataset, as an Example.

    A null is an absent feature, a list is a list, and a dict gives keys such as "parent/child". A
    Pillow image is stored as PNG, and an array or a tensor as its bytes. Each key is stored as one
    type, which fits all its values. A number that this would spoil, as float32 does a timestamp,
    is an error until `types` chooses for its key.

    Args:
        source: Parquet, CSV or JSON, as a file, directory, glob, fsspec URL, "-" for standard
            input, or a list of those. Or an Arrow table, a pandas frame, a Hugging Face dataset, or
            anything that has a length and gives a dict or a tuple for each index.
        prefix: the shards are named PREFIX-00000-of-0000N and on, and then `suffix`.
        num_shards: write this many shards, which are within one record of each other.
        max_shard_bytes: instead, start a new shard before this size, uncompressed, is passed. By
            default it is 128 MiB.
        num_workers: the threads for a table, or the processes for a dataset; by default one for
            each core. With 0, a dataset is read in this process.
        shuffle: write the rows in a random order. Otherwise they keep theirs.
        seed: decides that order.
        columns: the names of those to write; by default all.
        types: how to store some keys: "int64", "float32", "text" or "json"; or "float64" or
            "uint64", which are kept exactly, as bytes.
        names: of a tuple's values, or of the columns of CSV. By default "0", "1" and on, where
            there is no header.
        input_format: "parquet", "csv", "json" or "jsonl", where the files' names do not tell.
            With "jsonl", even a file of one object is a row.
        header: whether CSV starts with one. By default it does, unless `names` is given.
        delimiter: of CSV, as one character or "tab"; by default it is detected.
        quoting: of CSV: "double" as in the standard, "none", "spark" for backslashes in quoted
            fields, or "backslash" for escapes in any field. By default it is "double", or "none"
            for a TSV that is valid only so, and a file that can be read in two ways is an error.
        decimal: the decimal mark of CSV, "." or ","; by default a point, unless it is plainly not.
        array_key: for a JSON file that is one object, the key of the array of rows.
        encoding: of CSV and JSON. By default UTF-8, UTF-16 or UTF-32, as detected.
        suffix: the end of the shards' names.
        compression: None, "gzip" or "zlib".
        overwrite: replace existing output, and remove stale shards of the same set.

    Returns:
        A dict.

        `files`: the paths of the shards.
        `records`: the number of rows written.
        `features`: the specs that read them back, for `TFRecordShards`.
        `spec`: the same, as source code.
        `warnings`: the text of each warning.
        `repeated_headers`, `empty_rows`: only for CSV, the rows that were left out for equalling
            the header, and for holding nothing but delimiters.
    """
    if num_shards is not None and max_shard_bytes is not None:
        raise ArgumentError("give num_shards or max_shard_bytes, not both")
    require_choice("input_format", input_format, (None, "parquet", "csv", "json", "jsonl"))
    require_choice("decimal", decimal, (None, ".", ","))
    require_choice("shuffle", shuffle, (False, True))
    key = derive_key(ORDER, require_int("seed", seed))
    sharding = Sharding(
        None if num_shards is None else require_int("num_shards", num_shards, 1),
        require_int(
            "max_shard_bytes", _SHARD_BYTES if max_shard_bytes is None else max_shard_bytes, 1
        ),
        checked_compression(compression),
        key if shuffle else None,
    )
    workers = None if num_workers is None else require_int("num_workers", num_workers, 0)
    threads = _MAX_WORKERS if workers is None else max(workers, 1)
    choices = Choices(_checked_names("columns", columns), _checked_types(types))
    names = _checked_names("names", names)
    text = TextOptions(header, names, delimiter, decimal, encoding, quoting, array_key)
    inputs = listed(source) if _is_paths(source) else []
    if inputs and os.path.isfile(prefix):  # As when a shell's glob is given, and no prefix.
        raise ArgumentError(
            f"the last path starts the shards' names, and {prefix} is a file. Add one."
        )
    shards = ShardNames(prefix, suffix)
    output = shards.output_set(overwrite, inputs)
    output.check(shards.of(sharding.num_shards or 1))
    with contextlib.ExitStack() as held:
        if inputs:
            arrow()
            from tfbridge.tools.convert.files import file_source

            rows = file_source(find_inputs(inputs), input_format, text, threads > 1, held)
        elif input_format or text._replace(names=None) != TextOptions():
            raise ArgumentError(
                "input_format, encoding and the options of CSV and JSON are for files"
            )
        else:
            rows = _in_memory(source, text.names, workers, seed)
        with output:
            survey, count = stage(rows, choices, sharding, threads, output)
            notes, features = survey.warnings(), survey.specs()
            for note in notes:  # First, so that nothing is published where warnings are errors.
                warnings.warn(note, stacklevel=2)
            files = output.publish(shards.of(count))
    report = {"files": files, "records": survey.rows, "features": features}
    return {**report, "spec": survey.source(), "warnings": notes, **(rows.counts or {})}


def _is_paths(source: Any) -> bool:
    paths = source if isinstance(source, (list, tuple)) and source else [source]
    return all(isinstance(path, (str, os.PathLike)) for path in paths)


def _in_memory(source: Any, names: Sequence[str] | None, workers: int | None, seed: int) -> Source:
    if isinstance(source, Mapping):
        raise ArgumentError(
            f"source is a mapping, with the keys {list(source)[:10]}. If those are splits, give "
            "one of them. If they are columns, give pyarrow.table(source)."
        )
    read: Callable[[Any], Source]
    if is_a(source, "datasets", "Dataset") and source.format["type"] != "custom":
        read = sources.hugging_face_source
    elif is_a(source, "pandas", "DataFrame"):
        read = sources.frame_source
    elif hasattr(source, "__arrow_c_stream__") and not is_a(source, "datasets", "Dataset"):
        read = sources.table_source
    elif hasattr(source, "__len__") and hasattr(source, "__getitem__") and not _is_stream(source):
        count = min(allowed_cores(), _MAX_WORKERS) if workers is None else workers
        return indexable_source(source, names, count, workers is not None, seed)
    else:
        raise ArgumentError(
            f"source must be paths, a table, or a dataset with a length and indexes, not "
            f"{type(source).__name__}. Make a list of it, or loop over it with a ShardedWriter."
        )
    if names is not None:
        raise ArgumentError("names is for tuples and CSV. To choose columns, pass columns.")
    return read(source)


def _is_stream(source: Any) -> bool:
    """PyTorch's iterable datasets inherit a `__getitem__` that only raises."""
    return is_a(source, "torch.utils.data", "IterableDataset")


def _checked_names(argument: str, names: Any) -> tuple[str, ...] | None:
    if names is None:
        return None
    names = (names,) if isinstance(names, str) else tuple(names)
    if not (names and all(isinstance(own, str) for own in names) and len(set(names)) == len(names)):
        raise ArgumentError(f"{argument} must be a list of different strings, not {names!r}")
    return names  # type: ignore[no-any-return]


def _checked_types(types: Mapping[str, str] | None) -> dict[str, str]:
    if not isinstance(types, (Mapping, type(None))):
        raise ArgumentError(f"types must be a dict from keys to the names of types, not {types!r}")
    for key, kind in (types or {}).items():
        require_choice(f"types[{key!r}]", kind, TYPES)
    return dict(types or {})
