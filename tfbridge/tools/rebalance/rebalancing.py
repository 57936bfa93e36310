"""Rewriting records or CSV rows into a given number of equal shards."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tfbridge.arrays import part_sizes
from tfbridge.errors import ArgumentError, InputError, require_choice, require_int
from tfbridge.records.format.shard import shards_at
from tfbridge.records.format.sniffing import find_shards
from tfbridge.storage.compression import checked_compression
from tfbridge.storage.discovery import Path, Paths, find_sources, listed
from tfbridge.storage.naming.listing import Listing
from tfbridge.storage.staging import ShardNames
from tfbridge.tools.blocks import Block, count, deal, record_blocks, rows_block
from tfbridge.tools.common import Report
from tfbridge.tools.inputs.csv_layout import open_table
from tfbridge.tools.inputs.csv_rows import CsvOptions, header_line

_COMPRESSION_OF_ENDING = {".gz": "gzip", ".deflate": "zlib"}  # As Beam reads them.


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
    parts, is_csv = require_int("num_output_files", num_output_files, 1), filetype == "csv"
    if not is_csv and (header or delimiter or quoting or encoding):
        raise ArgumentError("--header, --delimiter, --quoting and --encoding need --filetype csv")
    csv_options = CsvOptions(header, delimiter, quoting, encoding) if is_csv else None
    if runner is None and (project or region or beam_options):
        raise ArgumentError("--project, --region and --beam-option need --runner")
    suffix = ("" if is_csv else "tfrecord") if suffix is None else suffix
    implied = _COMPRESSION_OF_ENDING.get(os.path.splitext(f"_{suffix}".lower())[1])
    compression = checked_compression(compression) or implied
    inputs, names = listed(input_path), ShardNames(output_path, suffix)
    if runner is not None:
        from tfbridge.tools.rebalance import on_beam

        options = on_beam.pipeline_options(runner, os.fspath(output_path), project, region)
        return on_beam.rebalance(
            inputs, names, parts, compression, csv_options, [*options, *beam_options], overwrite
        )

    paths = (
        find_sources(inputs) if is_csv else find_shards(inputs, listing=Listing(for_joining=True))
    )
    output = names.output_set(overwrite, inputs)
    output.check(names.of(parts))
    table = open_table(paths, csv_options, needs_cells=False) if csv_options else None
    shards = [] if is_csv else shards_at(paths)

    repeats: list[int] = []

    def blocks(on_repeats: Callable[[int], Any] = int) -> Iterator[Block]:
        if table is None:
            return record_blocks(shards)
        batches = (rows for path in paths for rows in table.rows(path, on_repeats=on_repeats))
        return (rows_block(rows.texts) for rows in batches)

    total = count(blocks(repeats.append))
    if total == 0:
        raise InputError(f"{', '.join(inputs)} holds no records")
    with output:
        deal(blocks(), part_sizes(total, parts), output, compression, header_line(table))
        files = output.publish(names.of(parts), holds_records=not is_csv)
    report = {"files": files, "records": total}
    return {**report, "repeated_headers": sum(repeats)} if is_csv else report
