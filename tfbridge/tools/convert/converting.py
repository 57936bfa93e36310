"""`write_records`: checks the arguments, picks the source of rows, and writes them as shards."""

from __future__ import annotations

import contextlib
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tfbridge.errors import ArgumentError, require_choice, require_int
from tfbridge.plan.hashing import ORDER, derive_key
from tfbridge.storage.compression import checked_compression
from tfbridge.storage.discovery import Path, locate_all
from tfbridge.storage.location import Location
from tfbridge.storage.staging import OutputSet, ShardNames
from tfbridge.tools.common import Report, dataset_files
from tfbridge.tools.convert import sources
from tfbridge.tools.convert.choices import TYPES, Choices
from tfbridge.tools.convert.items.chunks import MAX_WORKERS
from tfbridge.tools.convert.items.indexable import indexable_source
from tfbridge.tools.convert.items.iterable import iterable_source
from tfbridge.tools.convert.items.rows import RowMaker
from tfbridge.tools.convert.passes import stage_shards
from tfbridge.tools.convert.sharding import Sharding
from tfbridge.tools.convert.sources import Source, TextOptions, is_instance_of
from tfbridge.tools.inputs.parquet import import_pyarrow
from tfbridge.tools.inputs.pipes import find_inputs
from tfbridge.writing.claims import claim_output
from tfbridge.writing.shard_files import DEFAULT_SHARD_BYTES


def write_records(
    source: Any,
    prefix: Path,
    *,
    map: Callable[[Any], Any] | None = None,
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
    type, which fits all its values. If that type would change a number, as float32 does a
    timestamp, it is an error until `types` names a type for that key.

    What our own datasets read keeps its kind of feature, and a row that is bytes is written as it
    is. See docs/writing.md.

    Args:
        source: Parquet, CSV or JSON, as a file, directory, glob, fsspec URL, "-" for standard
            input, or a list of those. Or an Arrow table, a pandas frame, a Hugging Face dataset,
            one of our datasets, or any map-style dataset or iterable of dicts, tuples or payloads.
        prefix: the shards are named PREFIX-00000-of-0000N and on, and then `suffix`.
        map: a function from each item of a dataset or iterable to a row, a list of rows, or None.
            It runs in the worker processes, and the rows keep their order.
        num_shards: write this many shards, which are within one record of each other.
        max_shard_bytes: instead, start a new shard before this size, uncompressed, is passed. By
            default it is 128 MiB.
        num_workers: the threads for a table, or the processes for a dataset; by default one for
            each core. With 0, a dataset is read in this process.
        shuffle: write the rows in a random order. Otherwise they keep theirs.
        seed: decides that order, and the random draws of `map`.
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
    if not (map is None or callable(map)):
        raise ArgumentError(f"map must be a function of one item, not {map!r}")
    sharding = _make_sharding(num_shards, max_shard_bytes, compression, shuffle, seed)
    num_threads = MAX_WORKERS
    if num_workers is not None:
        num_workers = require_int("num_workers", num_workers, 0)
        num_threads = max(num_workers, 1)
    choices = Choices(_require_names("columns", columns), _require_types(types))
    names = _require_names("names", names)
    text_options = TextOptions(header, names, delimiter, decimal, encoding, quoting, array_key)

    input_paths = _list_input_paths(source)
    if input_paths and map is not None:
        raise ArgumentError(
            "map takes the items of a dataset or an iterable, and source is paths. For their "
            "records, give TFRecordShards(source), after converting any table. For the paths "
            "themselves, give iter(source)."
        )
    if input_paths and os.path.isfile(prefix):  # As when a shell's glob is given, and no prefix.
        raise ArgumentError(
            f"the last path starts the shards' names, and {prefix} is a file. Add one."
        )
    shard_names = ShardNames(prefix, suffix)
    claim_output(shard_names.path)
    inputs = input_paths or dataset_files(source, shard_names.stem)
    output = shard_names.output_set(overwrite, inputs)
    output.check(shard_names.of(sharding.num_shards or 1))

    with contextlib.ExitStack() as cleanup:
        if input_paths:
            import_pyarrow()  # Says how to install it, before the next import fails.
            from tfbridge.tools.convert.files import file_source

            files = find_inputs(input_paths)
            rows = file_source(files, input_format, text_options, num_threads > 1, cleanup)
        elif input_format or text_options._replace(names=None) != TextOptions():
            raise ArgumentError(
                "input_format, encoding and the options of CSV and JSON are for files"
            )
        else:
            row_maker = RowMaker(map, names, seed)
            rows = _table_source(source, row_maker) or _item_source(
                source, row_maker, choices, num_workers, output, cleanup
            )
        with output:
            survey, num_written = stage_shards(rows, choices, sharding, num_threads, output)
            messages = survey.list_warnings()
            features = survey.choose_specs()
            # Before publishing, so that nothing is published where warnings are errors.
            for message in messages:
                warnings.warn(message, stacklevel=2)
            shard_paths = output.publish(shard_names.of(num_written))

    report = {
        "files": shard_paths,
        "records": survey.num_rows,
        "features": features,
        "spec": survey.format_specs(),
        "warnings": messages,
    }
    if rows.skipped:
        report.update(rows.skipped)
    return report


def _make_sharding(
    num_shards: int | None,
    max_shard_bytes: int | None,
    compression: str | None,
    shuffle: bool,
    seed: int,
) -> Sharding:
    """Check the arguments that say how records become shards, and return them together."""
    require_choice("shuffle", shuffle, (False, True))
    shuffle_key = derive_key(ORDER, require_int("seed", seed))
    if num_shards is not None:
        num_shards = require_int("num_shards", num_shards, 1)
    if max_shard_bytes is None:
        max_shard_bytes = DEFAULT_SHARD_BYTES
    return Sharding(
        num_shards,
        require_int("max_shard_bytes", max_shard_bytes, 1),
        checked_compression(compression),
        shuffle_key if shuffle else None,
    )


def _list_input_paths(source: Any) -> list[Location]:
    """Return the paths if `source` is a path or a list of them, and otherwise an empty list."""
    items: Sequence[object] = [source]
    if isinstance(source, (list, tuple)) and source:
        items = source
    if all(isinstance(item, (str, os.PathLike)) for item in items):
        return locate_all(source)
    return []


def _table_source(source: Any, row_maker: RowMaker) -> Source | None:
    """Return the `Source` for a table in memory, or None if `source` is read item by item."""
    if isinstance(source, Mapping):
        raise ArgumentError(
            f"source is a mapping, with the keys {list(source)[:10]}. If those are splits, give "
            "one of them. If they are columns, give pyarrow.table(source)."
        )
    has_function = row_maker.function is not None
    make_source: Callable[[object], Source]
    if is_instance_of(source, "datasets", "Dataset"):
        if source.format["type"] == "custom" or has_function:  # "custom" has a transform.
            return None
        make_source = sources.hugging_face_source
    elif is_instance_of(source, "pandas", "DataFrame"):
        make_source = sources.frame_source
    elif hasattr(source, "__arrow_c_stream__"):
        make_source = sources.table_source
    else:
        return None
    if has_function:
        raise ArgumentError(
            "map takes the items of a dataset or an iterable, and source is a table. Give its "
            "rows, as pyarrow.table(source).to_pylist() does."
        )
    if row_maker.names is not None:
        raise ArgumentError("names is for tuples and CSV. To choose columns, pass columns.")
    return make_source(source)


def _item_source(
    source: Any,
    row_maker: RowMaker,
    choices: Choices,
    num_workers: int | None,
    output: OutputSet,
    cleanup: contextlib.ExitStack,
) -> Source:
    """Return the `Source` for a dataset or an iterable."""
    if sys.modules.get("torch"):  # Otherwise it is none of torch's or ours.
        from tfbridge.tools.convert.items import own_datasets

        if row_maker.function is None:
            own_datasets.refuse_batches(source)
        row_maker = own_datasets.with_kinds(row_maker, source)
        if rows := own_datasets.own_source(source, row_maker, choices, num_workers):
            return rows
    if _is_indexable(source):
        return indexable_source(source, row_maker, num_workers)
    if isinstance(source, Iterable):
        return iterable_source(source, row_maker, num_workers, output.scratch, cleanup)
    raise ArgumentError(
        f"source must be paths, a table, a dataset or an iterable, not {type(source).__name__}. "
        "Call a generator function first."
    )


def _is_indexable(source: object) -> bool:
    if not (hasattr(source, "__len__") and hasattr(source, "__getitem__")):
        return False
    # PyTorch's iterable datasets inherit a `__getitem__` that only raises.
    return not is_instance_of(source, "torch.utils.data", "IterableDataset")


def _require_names(argument: str, names: Sequence[str] | None) -> tuple[str, ...] | None:
    """Return one name or several different ones as a tuple, or raise. None stays None."""
    if names is None:
        return None
    if isinstance(names, str):
        return (names,)
    names = tuple(names)
    are_strings = all(isinstance(name, str) for name in names)
    if not names or not are_strings or len(set(names)) < len(names):
        raise ArgumentError(f"{argument} must be a list of different strings, not {names!r}")
    return names


def _require_types(types: Mapping[str, str] | None) -> dict[str, str]:
    """Return the `types` argument as a dict, or raise if it names an unknown type."""
    if types is None:
        return {}
    if not isinstance(types, Mapping):
        raise ArgumentError(f"types must be a dict from keys to the names of types, not {types!r}")
    for key, kind in types.items():
        require_choice(f"types[{key!r}]", kind, TYPES)
    return dict(types)
