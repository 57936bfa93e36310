"""The source of rows for Parquet, CSV and JSON files.

A *partition* is a column whose value is in a folder's name, as in Hive's year=2024/.
"""

from __future__ import annotations

import contextlib
import functools
import re
from collections import Counter
from collections.abc import Sequence
from urllib.parse import unquote

import pyarrow as pa

from tfbridge.errors import ArgumentError, InputError
from tfbridge.tools.convert import arrow_values, csv_cells, json_tables
from tfbridge.tools.convert.choices import Choices
from tfbridge.tools.convert.columns import Batch
from tfbridge.tools.convert.csv_tables import CsvFiles, refuse_csv_options
from tfbridge.tools.convert.number_text import DecimalMark
from tfbridge.tools.convert.sources import Source, Task, Tasks, TextOptions
from tfbridge.tools.inputs import parquet
from tfbridge.tools.inputs.decoding import decoded_chunks, file_extension
from tfbridge.tools.inputs.json_rows import JSON_EXTENSIONS, JSON_START, JsonOptions
from tfbridge.tools.inputs.pipes import as_file, open_input

_FORMAT_OF_EXTENSION = {
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys(JSON_EXTENSIONS, "json"),
}
_PARTITION = re.compile(r"(?<=/)([^/=]+)=([^/]*)(?=/)")
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def file_source(
    names: Sequence[str],
    input_format: str | None,
    options: TextOptions,
    use_threads: bool,
    cleanup: contextlib.ExitStack,
) -> Source:
    """Return the source that reads these files in order.

    Pipes are copied to temporary files, which last until `cleanup` closes.
    """
    paths = [cleanup.enter_context(as_file(name)) for name in names]
    files = _Files(paths, _find_partitions(names), input_format, options, use_threads)
    source_name = names[0] if len(names) == 1 else "the input"
    return Source(source_name, files.count_rows(), files.make_tasks, files.skipped)


class _Files:
    """Files of any mix of formats, which can be read any number of times."""

    def __init__(
        self,
        paths: list[str],
        partitions: list[dict[str, str]],
        input_format: str | None,
        options: TextOptions,
        use_threads: bool,
    ) -> None:
        self._paths = paths
        self._partitions = partitions
        self._use_threads = use_threads
        self._formats = [input_format or _detect_format(path, options.encoding) for path in paths]
        self.skipped: Counter[str] = Counter()

        self._csv_files: CsvFiles | None = None
        if csv_paths := self._paths_of("csv"):
            self._csv_files = CsvFiles(csv_paths, options)
        else:
            refuse_csv_options(options)

        if options.array_key is not None and {"json", "jsonl"}.isdisjoint(self._formats):
            raise ArgumentError("--array-key is for JSON")
        self._json_options = JsonOptions(
            options.encoding,
            options.array_key,
            is_lines=input_format == "jsonl",
            is_only_input=len(paths) == 1,
        )

        # Cached, because it reads every INT96 time in all the files.
        choose_unit = functools.partial(parquet.choose_int96_unit, self._paths_of("parquet"))
        self._choose_int96_unit = functools.cache(choose_unit)

    def count_rows(self) -> int | None:
        """Return the number of rows if it is known without reading them, as it is for Parquet."""
        if set(self._formats) != {"parquet"}:
            return None
        return sum(map(parquet.count_rows, self._paths))

    def make_tasks(self, choices: Choices) -> Tasks:
        """Yield the tasks of one pass over the files, and count `skipped` afresh."""
        self.skipped.clear()
        if self._csv_files is not None:
            self.skipped.update(repeated_headers=0, empty_rows=0)
        for path, file_format, partitions in zip(self._paths, self._formats, self._partitions):
            select = functools.partial(choices.select_columns, source=path, extra_names=partitions)
            if file_format == "parquet":
                tasks = self._make_parquet_tasks(path, choices, select)
            elif file_format == "csv":
                assert self._csv_files is not None
                tasks = self._csv_files.make_tasks(path, choices, select, self.skipped)
            else:
                tasks = json_tables.make_tasks(path, choices, self._json_options)
            for task in tasks:
                yield functools.partial(_run_and_add_partitions, task, partitions)

    def _paths_of(self, file_format: str) -> list[str]:
        return [path for path, found in zip(self._paths, self._formats) if found == file_format]

    def _make_parquet_tasks(
        self, path: str, choices: Choices, select: parquet.ColumnSelector
    ) -> Tasks:
        def read_batch(table: pa.RecordBatch, row_numbers: range) -> Batch:
            batch = Batch(f"{path}: row", row_numbers, choices)
            arrow_values.add_table(batch, table)
            return batch

        int96_unit = self._choose_int96_unit(choices.columns)
        first_row = 0
        for table in parquet.read_batches(path, select, self._use_threads, int96_unit):
            yield functools.partial(read_batch, table, range(first_row, first_row + table.num_rows))
            first_row += table.num_rows


def _detect_format(path: str, encoding: str | None) -> str:
    with open_input(path) as file:
        if file.read(len(parquet.MAGIC)) == parquet.MAGIC:
            return "parquet"
    if file_format := _FORMAT_OF_EXTENSION.get(file_extension(path)):
        return file_format
    if JSON_START.match(next(decoded_chunks(path, encoding), "")):
        return "json"
    raise InputError(
        f"{path}: expected Parquet, CSV or JSON, and its name does not say which. Name the "
        "format with --input-format, or choose the files with a glob."
    )


def _find_partitions(paths: Sequence[str]) -> list[dict[str, str]]:
    """Return the partitions of each file, without those in which all the files agree."""
    found = []
    for path in paths:
        found.append({unquote(key): unquote(value) for key, value in _PARTITION.findall(path)})
    for key in set().union(*found):
        values = {partitions.get(key) for partitions in found}
        if len(values) == 1:
            for partitions in found:
                del partitions[key]
    return found


def _run_and_add_partitions(task: Task, partitions: dict[str, str]) -> Batch:
    """Return a task's batch, with a column for each partition that the file does not store."""
    batch = task()
    if not partitions:
        return batch
    stored_keys = {column.key for column in batch.columns}
    for key, value in partitions.items():
        if key not in stored_keys and batch.choices.wants(key) and value != _NULL_PARTITION:
            csv_cells.add_cells(batch, key, pa.repeat(value, batch.size), DecimalMark())
    return batch
