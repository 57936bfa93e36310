"""Reading Parquet files a few rows at a time, with pyarrow."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import IO, Any

import numpy as np

from tfbridge.arrays import Ints
from tfbridge.errors import ArgumentError, InputError, TFBridgeError
from tfbridge.tools.inputs.pipes import stored_at

MAGIC = b"PAR1\x15"

_BATCH_BYTES, _FIRST_ROWS, _MAX_ROWS = 2 << 20, 16, 8192


def arrow(module: str = "") -> Any:
    """Import pyarrow, or one of its modules, or say how to install it."""
    try:
        return importlib.import_module(f"pyarrow.{module}".rstrip("."))
    except ImportError:
        raise ArgumentError("tables and Parquet need a package: pip install pyarrow") from None


def rows_at_once(num_rows: int, num_bytes: int) -> int:
    """How many rows make a batch, in a table of this size."""
    return min(max(_BATCH_BYTES * num_rows // max(num_bytes, 1), 1), _MAX_ROWS)


def bytes_of(table: Any) -> int:
    """The size of a table's values."""
    try:
        return int(table.nbytes)
    except arrow().ArrowTypeError:  # Older releases cannot measure views, which polars gives.
        return int(table.get_total_buffer_size())


def count_rows(path: str) -> int:
    """The number of rows in a file, from its footer."""
    with _opened(path) as file:
        return int(file.metadata.num_rows)


def batches(
    path: str,
    choose: Callable[[list[str]], list[str]],
    on_threads: bool = False,
    int96_unit: str = "us",
) -> Iterator[Any]:
    """Yield a file's rows as checked record batches.

    `choose` is given the names of its columns, and returns those to read.
    """
    with _opened(path, int96_unit) as file:
        columns, footer, most = choose(file.schema_arrow.names), file.metadata, _MAX_ROWS
        is_local = not stored_at(path).is_remote
        options = {"columns": columns, "use_threads": on_threads and is_local}
        # The footer counts a repeated value once, so the first rows are measured where it is cheap.
        if is_local and (first := next(file.iter_batches(_FIRST_ROWS, **options), None)):
            most = rows_at_once(first.num_rows, bytes_of(first))
        for number in range(footer.num_row_groups):
            group, count = footer.row_group(number), 0
            size = min(rows_at_once(group.num_rows, group.total_byte_size), most)
            for batch in file.iter_batches(size, row_groups=[number], **options):
                batch.validate(full=True)
                count += batch.num_rows
                yield batch
            if columns and count != group.num_rows:
                raise EOFError(f"a group of {group.num_rows} rows holds {count}")


def int96_unit(paths: Sequence[str], columns: Collection[str] | None) -> str:
    """Return the unit that holds all the INT96 times in these columns, or in all if None.

    Spark's have microseconds and reach the year 9999. Hive's may have nanoseconds, of which int64
    holds only the years 1677 to 2262.
    """
    fine = distant = None
    for path in paths:
        for name, micros, nanos in _int96_times(path, columns):
            if (micros * 1000 != nanos).any():  # Out of range, both sides wrap alike.
                fine = f"the column {name!r} of {path}"
            if (np.abs(micros) >= 2**63 // 1000).any():
                distant = f"the column {name!r} of {path}"
    if fine and distant:
        raise InputError(
            f"{fine} has INT96 times with nanoseconds, and {distant} has some outside the years "
            "1677 to 2262. No int64 holds both. Leave one out with --columns, or save it as text."
        )
    return "ns" if fine else "us"


def _int96_times(path: str, columns: Collection[str] | None) -> Iterator[tuple[str, Ints, Ints]]:
    """Yield batches of a file's INT96 times, with their column's name, in both units."""
    with _opened(path) as file:
        stored = [column.path for column in file.schema if column.physical_type == "INT96"]
        names = [
            name
            for name in file.schema_arrow.names
            if (columns is None or name in columns)
            and any(leaf == name or leaf.startswith(f"{name}.") for leaf in stored)
        ]
    if not names:
        return
    in_units = (batches(path, lambda _: names, int96_unit=unit) for unit in ("us", "ns"))
    for coarse, fine in zip(*in_units):
        for name in names:
            for micros, nanos in zip(_leaves(coarse[name]), _leaves(fine[name])):
                if micros.type != nanos.type:
                    yield name, _integers(micros), _integers(nanos)


def _leaves(array: Any) -> Iterator[Any]:
    """Yield the arrays of single values inside an array of lists, maps or structs."""
    if not array.type.num_fields:
        yield array
        return
    for inner in array.flatten() if arrow().types.is_struct(array.type) else [array.values]:
        yield from _leaves(inner)


def _integers(times: Any) -> Ints:
    return np.asarray(times.drop_null().view("int64"))


@contextlib.contextmanager
def _opened(path: str, int96_unit: str = "us") -> Iterator[Any]:
    parquet, place = arrow("parquet"), stored_at(path)
    # A buffer would make a remote file's many columns compete for its few chunks.
    source: IO[bytes] = place.open() if place.is_remote else arrow().OSFile(str(place))
    options = {
        "buffer_size": 0 if place.is_remote else 1 << 18,
        "pre_buffer": False,
        "coerce_int96_timestamp_unit": int96_unit,
    }
    try:
        with source:
            yield parquet.ParquetFile(source, page_checksum_verification=True, **options)
    except (arrow().ArrowException, OSError, EOFError, UnicodeError) as error:
        if isinstance(error, (TFBridgeError, MemoryError)) or getattr(error, "errno", None):
            raise
        problem = " ".join(str(error).split())[:300]
        raise InputError(
            f"{path}: expected a whole Parquet file, found one that is cut or damaged ({problem}). "
            "Copy it again."
        ) from None
