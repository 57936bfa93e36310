"""Rewriting records or CSV rows into a given number of equal shards."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence

from tfbridge.arrays import part_sizes
from tfbridge.errors import ArgumentError, InputError, require_choice, require_int
from tfbridge.records.format.shard import shards_at
from tfbridge.records.format.sniffing import find_shards
from tfbridge.storage.compression import checked_compression
from tfbridge.storage.discovery import Path, Paths, find_sources, locate_all
from tfbridge.storage.naming.listing import Listing
from tfbridge.storage.staging import ShardNames
from tfbridge.tools.blocks import Block, count, record_blocks, rows_block, write_blocks
from tfbridge.tools.common import Report
from tfbridge.tools.inputs.csv_layout import open_table
from tfbridge.tools.inputs.csv_rows import CsvOptions, CsvTable, header_line

_COMPRESSION_BY_EXTENSION = {".gz": "gzip", ".deflate": "zlib"}  # As Beam reads them.


def rebalance(
    input_path: Paths,
    output_path: Path,
    num_output_files: int = 256,
    *,
    filetype: str = "tfrecord",
    suffix: str | None = None,
    compression: str | None = None,
    header: bool | None = None,
    delimiter: str | None = None,
    quoting: str | None = None,
    encoding: str | None = None,
    runner: str | None = None,
    project: str | None = None,
    region: str | None = None,
    beam_options: Sequence[str] = (),
    overwrite: bool = False,
) -> Report:
    """Rewrite records or CSV rows into shards that are within one record of each other.

    Args:
        input_path: a file, directory, glob, "name@N" or fsspec URL, or a list of those.
        output_path: the shards are named OUTPUT_PATH-00000-of-0000N and on, and then `suffix`.
        num_output_files: the number of shards.
        filetype: "tfrecord", whose payloads pass through as bytes, or "csv".
        suffix: by default "tfrecord", with no dot, for records, and nothing for CSV.
        compression: "gzip" or "zlib"; by default what a suffix of .gz or .deflate says.
        header: True repeats the CSV header in every shard, and False takes every row for data.
            With None, files that plainly have a header are an error.
        delimiter: of the CSV, as one character or "tab"; by default it is detected.
        quoting: of the CSV, as for `write_records`.
        encoding: of the CSV that is read. By default UTF-8, UTF-16 or UTF-32, as detected.
        runner: "DirectRunner" or "DataflowRunner" runs on Apache Beam, which keeps no order. By
            default it runs in this process, and keeps the order.
        project, region: the Google Cloud project and region, which "DataflowRunner" needs.
        beam_options: more pipeline options, such as "--max_num_workers=20".
        overwrite: replace existing output, and remove stale shards of the same set.

    Returns:
        A dict.

        `files`: the paths of the shards.
        `records`: the number of records or rows written, without headers.
        `repeated_headers`: only for CSV, the rows that were left out for equalling the header.
    """
    require_choice("filetype", filetype, ("tfrecord", "csv"))
    require_choice("runner", runner, (None, "DirectRunner", "DataflowRunner"))
    num_shards = require_int("num_output_files", num_output_files, 1)
    csv_options = None
    if filetype == "csv":
        csv_options = CsvOptions(header, delimiter, quoting, encoding)
    elif header or delimiter or quoting or encoding:
        raise ArgumentError("--header, --delimiter, --quoting and --encoding need --filetype csv")
    if runner is None and (project or region or beam_options):
        raise ArgumentError("--project, --region and --beam-option need --runner")
    if suffix is None:
        suffix = "" if filetype == "csv" else "tfrecord"
    compression = checked_compression(compression) or _compression_from_suffix(suffix)
    inputs = locate_all(input_path)
    names = ShardNames(output_path, suffix)

    if runner is not None:
        from tfbridge.tools.rebalance import on_beam

        options = on_beam.pipeline_options(runner, os.fspath(output_path), project, region)
        options += beam_options
        return on_beam.rebalance(
            inputs, names, num_shards, compression, csv_options, options, overwrite
        )
    if csv_options is not None:
        return _rebalance_rows(inputs, names, num_shards, compression, csv_options, overwrite)
    return _rebalance_records(inputs, names, num_shards, compression, overwrite)


def _compression_from_suffix(suffix: str) -> str | None:
    # Without a stem, ".gz" would count as the name of a hidden file.
    _, extension = os.path.splitext(f"stem{suffix}".lower())
    return _COMPRESSION_BY_EXTENSION.get(extension)


def _rebalance_records(
    inputs: Sequence[str],
    names: ShardNames,
    num_shards: int,
    compression: str | None,
    overwrite: bool,
) -> Report:
    paths = find_shards(inputs, listing=Listing(for_joining=True))
    output = names.output_set(overwrite, inputs)
    output.check(names.of(num_shards))
    shards = shards_at(paths)

    total = _count_or_refuse(record_blocks(shards), inputs)
    with output:
        write_blocks(record_blocks(shards), part_sizes(total, num_shards), output, compression)
        files = output.publish(names.of(num_shards))
    return {"files": files, "records": total}


def _rebalance_rows(
    inputs: Sequence[str],
    names: ShardNames,
    num_shards: int,
    compression: str | None,
    csv_options: CsvOptions,
    overwrite: bool,
) -> Report:
    paths = find_sources(inputs)
    output = names.output_set(overwrite, inputs)
    output.check(names.of(num_shards))
    table = open_table(paths, csv_options, needs_cells=False)

    repeated_headers: list[int] = []
    total = _count_or_refuse(_row_blocks(table, paths, repeated_headers.append), inputs)
    with output:
        blocks = _row_blocks(table, paths, on_repeats=lambda _: None)
        write_blocks(blocks, part_sizes(total, num_shards), output, compression, header_line(table))
        files = output.publish(names.of(num_shards), holds_records=False)
    return {"files": files, "records": total, "repeated_headers": sum(repeated_headers)}


def _row_blocks(
    table: CsvTable, paths: Sequence[str], on_repeats: Callable[[int], None]
) -> Iterator[Block]:
    """Yield the files' rows. `on_repeats` gets the counts of those that repeat the header."""
    for path in paths:
        for rows in table.rows(path, on_repeats=on_repeats):
            yield rows_block(rows.texts)


def _count_or_refuse(blocks: Iterator[Block], inputs: Sequence[str]) -> int:
    """Return the number of records or rows, or raise if there are none."""
    total = count(blocks)
    if total == 0:
        raise InputError(f"{', '.join(inputs)} holds no records")
    return total
