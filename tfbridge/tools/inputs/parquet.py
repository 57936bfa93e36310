"""Reading Parquet files a few rows at a time, with pyarrow, which is imported only when needed.

INT96 is Parquet's old type for times, which Spark and Hive write. pyarrow reads it as int64.
"""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable, Collection, Iterator, Sequence
from types import ModuleType
from typing import IO, TYPE_CHECKING

import numpy as np

from tfbridge.arrays import Ints
from tfbridge.errors import ArgumentError, InputError, TFBridgeError
from tfbridge.tools.inputs.pipes import locate_input

if TYPE_CHECKING:
    import pyarrow as pa
    import pyarrow.parquet as pq

# Given the names of a table's columns, it returns those to read.
ColumnSelector = Callable[[list[str]], list[str]]

MAGIC = b"PAR1\x15"

_BATCH_BYTES = 2 << 20
_MAX_ROWS = 8192  # In a batch.
_MEASURED_ROWS = 16
_LOCAL_BUFFER_BYTES = 1 << 18
_NANOS_PER_MICRO = 1000


def import_pyarrow(submodule: str = "") -> ModuleType:
    """Import pyarrow, or one of its modules. Raise an error that says how to install it."""
    name = "pyarrow"
    if submodule:
        name += f".{submodule}"
    try:
        return importlib.import_module(name)
    except ImportError:
        raise ArgumentError("tables and Parquet need a package: pip install pyarrow") from None


def choose_batch_size(num_rows: int, num_bytes: int) -> int:
    """Return how many rows make a batch, in a table of this size."""
    num_fitting = _BATCH_BYTES * num_rows // max(num_bytes, 1)
    return min(max(num_fitting, 1), _MAX_ROWS)


def table_bytes(table: pa.Table | pa.RecordBatch) -> int:
    """Return the size of a table's values."""
    try:
        return int(table.nbytes)
    except import_pyarrow().ArrowTypeError:
        # Older releases cannot measure string views, which polars gives.
        return int(table.get_total_buffer_size())


def count_rows(path: str) -> int:
    """Return the number of rows in a file, from its footer."""
    with _open_parquet(path) as file:
        return int(file.metadata.num_rows)


def read_batches(
    path: str, select: ColumnSelector, use_threads: bool = False, int96_unit: str = "us"
) -> Iterator[pa.RecordBatch]:
    """Yield the selected columns of a file as validated record batches."""
    with _open_parquet(path, int96_unit) as file:
        columns = select(file.schema_arrow.names)
        footer = file.metadata
        is_local = not locate_input(path).is_remote
        options = {"columns": columns, "use_threads": use_threads and is_local}

        max_batch_size = _MAX_ROWS
        # The footer counts a repeated value once, so the first rows are measured where it is cheap.
        if is_local:
            first_rows = next(file.iter_batches(_MEASURED_ROWS, **options), None)
            if first_rows:
                max_batch_size = choose_batch_size(first_rows.num_rows, table_bytes(first_rows))

        for group_number in range(footer.num_row_groups):
            group = footer.row_group(group_number)
            batch_size = choose_batch_size(group.num_rows, group.total_byte_size)
            batch_size = min(batch_size, max_batch_size)
            rows_read = 0
            for batch in file.iter_batches(batch_size, row_groups=[group_number], **options):
                batch.validate(full=True)
                rows_read += batch.num_rows
                yield batch
            if columns and rows_read != group.num_rows:
                raise EOFError(f"a group of {group.num_rows} rows holds {rows_read}")


def choose_int96_unit(paths: Sequence[str], columns: Collection[str] | None) -> str:
    """Return the unit, "us" or "ns", that holds all INT96 times in these columns, or all if None.

    Spark's times have microseconds and reach the year 9999. Hive's may have nanoseconds, of which
    int64 holds only the years 1677 to 2262.
    """
    needs_nanos = None  # Each of these two describes a column, if there is such a one.
    needs_micros = None
    for path in paths:
        for name, micros, nanos in _read_int96_times(path, columns):
            # Out of range, both sides wrap around alike.
            if (micros * _NANOS_PER_MICRO != nanos).any():
                needs_nanos = f"the column {name!r} of {path}"
            if (np.abs(micros) >= 2**63 // _NANOS_PER_MICRO).any():
                needs_micros = f"the column {name!r} of {path}"
    if needs_nanos and needs_micros:
        raise InputError(
            f"{needs_nanos} has INT96 times with nanoseconds, and {needs_micros} has some outside "
            "the years 1677 to 2262. No int64 holds both. Leave one out with --columns, or save it "
            "as text."
        )
    return "ns" if needs_nanos else "us"


def _read_int96_times(
    path: str, columns: Collection[str] | None
) -> Iterator[tuple[str, Ints, Ints]]:
    """Yield batches of a file's INT96 times: the column's name, microseconds and nanoseconds."""
    names = _find_int96_columns(path, columns)
    if not names:
        return
    micro_batches = read_batches(path, lambda _: names, int96_unit="us")
    nano_batches = read_batches(path, lambda _: names, int96_unit="ns")
    for micro_batch, nano_batch in zip(micro_batches, nano_batches):
        for name in names:
            for micros, nanos in zip(_leaves(micro_batch[name]), _leaves(nano_batch[name])):
                if micros.type != nanos.type:  # Only INT96 depends on the unit.
                    yield name, _to_integers(micros), _to_integers(nanos)


def _find_int96_columns(path: str, columns: Collection[str] | None) -> list[str]:
    """Return those of `columns`, or of all if None, that have INT96 times at any depth."""
    names = []
    with _open_parquet(path) as file:
        leaf_paths = [leaf.path for leaf in file.schema if leaf.physical_type == "INT96"]
        for name in file.schema_arrow.names:
            if columns is not None and name not in columns:
                continue
            if any(leaf == name or leaf.startswith(f"{name}.") for leaf in leaf_paths):
                names.append(name)
    return names


def _leaves(array: pa.Array) -> Iterator[pa.Array]:
    """Yield the arrays of single values inside an array of lists, maps or structs."""
    if not array.type.num_fields:
        yield array
    elif import_pyarrow().types.is_struct(array.type):
        for field_values in array.flatten():
            yield from _leaves(field_values)
    else:
        yield from _leaves(array.values)


def _to_integers(times: pa.Array) -> Ints:
    return np.asarray(times.drop_null().view("int64"))


@contextlib.contextmanager
def _open_parquet(path: str, int96_unit: str = "us") -> Iterator[pq.ParquetFile]:
    """Open a file. What pyarrow raises inside the `with` block is reported as damage to it."""
    pyarrow_parquet = import_pyarrow("parquet")
    pyarrow = import_pyarrow()
    location = locate_input(path)
    source: IO[bytes]
    if location.is_remote:
        source = location.open()
        buffer_size = 0  # Buffers would make its many columns compete for its few cached chunks.
    else:
        source = pyarrow.OSFile(str(location))
        buffer_size = _LOCAL_BUFFER_BYTES
    try:
        with source:
            yield pyarrow_parquet.ParquetFile(
                source,
                page_checksum_verification=True,
                buffer_size=buffer_size,
                pre_buffer=False,
                coerce_int96_timestamp_unit=int96_unit,
            )
    except (pyarrow.ArrowException, OSError, EOFError, UnicodeError) as error:
        if isinstance(error, (TFBridgeError, MemoryError)) or getattr(error, "errno", None):
            raise
        problem = " ".join(str(error).split())[:300]
        raise InputError(
            f"{path}: expected a whole Parquet file, found one that is cut or damaged ({problem}). "
            "Copy it again."
        ) from None
