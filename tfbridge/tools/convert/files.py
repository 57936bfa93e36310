"""The source of Parquet, CSV and JSON files."""

from __future__ import annotations

import contextlib
import functools
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from tfbridge.errors import ArgumentError, InputError
from tfbridge.tools.convert import arrow_values, csv_cells, json_tables
from tfbridge.tools.convert.columns import Batch, Choices
from tfbridge.tools.convert.csv_tables import CsvFiles
from tfbridge.tools.convert.number_text import DecimalMark
from tfbridge.tools.convert.sources import Source, Task, Tasks, TextOptions
from tfbridge.tools.inputs import parquet
from tfbridge.tools.inputs.decoding import decoded_chunks, ending_of
from tfbridge.tools.inputs.json_rows import JSON_ENDINGS, JSON_START, JsonOptions
from tfbridge.tools.inputs.pipes import as_file, open_input

_FORMAT_OF_ENDING = {
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys(JSON_ENDINGS, "json"),
}
_PARTITION = re.compile(r"(?<=/)([^/=]+)=([^/]*)(?=/)")
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def file_source(
    names: Sequence[str],
    input_format: str | None,
    text: TextOptions,
    on_threads: bool,
    held: contextlib.ExitStack,
) -> Source:
    """The source of these files, in order. Copies of pipes last as long as `held`."""
    paths = [held.enter_context(as_file(name)) for name in names]
    formats = [input_format or _format(path, text.encoding) for path in paths]
    tables = CsvFiles([path for path, kind in zip(paths, formats) if kind == "csv"], text)
    if text.array_key is not None and {"json", "jsonl"}.isdisjoint(formats):
        raise ArgumentError("--array-key is for JSON")
    json_options = JsonOptions(
        text.encoding, text.array_key, input_format == "jsonl", len(paths) == 1
    )
    parquets = [path for path, kind in zip(paths, formats) if kind == "parquet"]
    int96_unit = functools.cache(functools.partial(parquet.int96_unit, parquets))
    partitions, counts = _partitions(names), Counter[str]()

    def tasks(choices: Choices) -> Tasks:
        counts.clear()
        counts.update(dict.fromkeys(("repeated_headers", "empty_rows") * ("csv" in formats), 0))
        for path, kind, folders in zip(paths, formats, partitions):
            choose = functools.partial(choices.among, source=path, others=folders)
            if kind == "parquet":
                own = _parquet_tasks(path, choices, choose, on_threads, int96_unit(choices.columns))
            elif kind == "csv":
                own = tables.tasks(path, choices, choose, counts)
            else:
                own = json_tables.tasks(path, choices, json_options)
            yield from (functools.partial(_with_partitions, task, folders) for task in own)

    is_counted = set(formats) == {"parquet"}
    num_rows = sum(map(parquet.count_rows, paths)) if is_counted else None
    return Source(names[0] if len(names) == 1 else "the input", num_rows, tasks, counts)


def _format(path: str, encoding: str | None) -> str:
    with open_input(path) as file:
        if file.read(len(parquet.MAGIC)) == parquet.MAGIC:
            return "parquet"
    if kind := _FORMAT_OF_ENDING.get(ending_of(path)):
        return kind
    if JSON_START.match(next(decoded_chunks(path, encoding), "")):
        return "json"
    raise InputError(
        f"{path}: expected Parquet, CSV or JSON, and its name does not say which. Name the "
        "format with --input-format, or choose the files with a glob."
    )


def _parquet_tasks(
    path: str, choices: Choices, choose: Callable[..., list[str]], on_threads: bool, int96_unit: str
) -> Tasks:
    def read(table: Any, numbers: range) -> Batch:
        arrow_values.add_table(batch := Batch(f"{path}: row", numbers, choices), table)
        return batch

    first = 0
    for table in parquet.batches(path, choose, on_threads, int96_unit):
        yield functools.partial(read, table, range(first, first + table.num_rows))
        first += table.num_rows


def _partitions(names: Sequence[str]) -> list[dict[str, str]]:
    """For each file, the columns that folders such as year=2024 hold, where the files differ."""
    found = [{unquote(k): unquote(v) for k, v in _PARTITION.findall(name)} for name in names]
    keys = {key for own in found for key in own}
    varying = {key for key in keys if len({own.get(key) for own in found}) > 1}
    return [{key: value for key, value in own.items() if key in varying} for own in found]


def _with_partitions(task: Task, folders: dict[str, str]) -> Batch:
    batch = task()
    stored = {column.key for column in batch.columns} if folders else ()
    for key, value in folders.items():
        if key not in stored and batch.choices.wants(key) and value != _NULL_PARTITION:
            csv_cells.add_cells(batch, key, pa.repeat(value, batch.size), DecimalMark())
    return batch
