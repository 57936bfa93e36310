"""The source of rows for any dataset with a length and indexes, read in worker processes."""

from __future__ import annotations

import contextlib
import functools
import pickle
import warnings
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from tfbridge.errors import ArgumentError, InputError, TFBridgeError, add_location
from tfbridge.host import upstream
from tfbridge.tools.convert import python_values
from tfbridge.tools.convert.choices import Choices
from tfbridge.tools.convert.columns import Batch
from tfbridge.tools.convert.sources import Source, Tasks
from tfbridge.tools.specs import IMAGE_KINDS

T = TypeVar("T")

_SOURCE_NAME = "the dataset"
_BATCH_BYTES = 4 << 20
_MAX_ROWS = 1024
_MAX_IMAGE_ROWS = 32  # Each image may hold a file open, and far more memory than its PNG.
_MIN_ROWS_PER_WORKER = 32
_MIN_BATCHES_PER_WORKER = 4


class Indexable(Protocol):
    """A map-style dataset. It may also have PyTorch's `__getitems__`."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> object: ...


def indexable_source(
    dataset: Indexable,
    names: Sequence[str] | None,
    num_workers: int,
    are_workers_requested: bool,
    seed: int,
) -> Source:
    """Return the source that reads a dataset of dicts, or of tuples whose values have `names`.

    Unless the user requested `num_workers`, a small dataset gets fewer workers, or none.
    """
    num_rows = len(dataset)
    if not are_workers_requested:
        num_workers = min(num_workers, num_rows // _MIN_ROWS_PER_WORKER)
        if num_workers == 1:
            num_workers = 0

    def make_tasks(choices: Choices) -> Tasks:
        reader = _BatchReader(dataset, names, choices)
        sampler = _AdaptiveSampler(num_rows, num_workers)
        if num_workers:
            batches = _read_in_workers(reader, sampler, num_workers, seed)
        else:
            batches = (reader[rows] for rows in sampler)
        with contextlib.closing(batches):
            for batch in batches:
                if isinstance(batch, TFBridgeError):
                    raise batch
                sampler.adapt_to(batch)
                yield functools.partial(_identity, batch)  # The batch is read already.

    return Source(_SOURCE_NAME, num_rows, make_tasks)


class _AdaptiveSampler:
    """Yields the rows of each batch. Batches double from one row, until they hold enough bytes."""

    def __init__(self, num_rows: int, num_workers: int) -> None:
        self._num_rows = num_rows
        self._batch_size = 1
        self._max_batch_size = _MAX_ROWS
        if num_workers:
            share = num_rows // (_MIN_BATCHES_PER_WORKER * num_workers)
            self._max_batch_size = min(max(share, 1), _MAX_ROWS)

    def __iter__(self) -> Iterator[range]:
        start = 0
        while start < self._num_rows:
            stop = min(start + self._batch_size, self._num_rows)
            yield range(start, stop)
            start = stop

    def adapt_to(self, batch: Batch) -> None:
        """Choose the size of the next batches, from one that has been read."""
        num_bytes = sum(column.numbers.nbytes + column.data.nbytes for column in batch.columns)
        num_fitting = _BATCH_BYTES * batch.size // max(num_bytes, 1)
        if any(stats.encodings & IMAGE_KINDS for _, stats in batch.stats):
            self._max_batch_size = min(self._max_batch_size, _MAX_IMAGE_ROWS)
        self._batch_size = max(min(2 * self._batch_size, num_fitting, self._max_batch_size), 1)


@dataclass(frozen=True)
class _BatchReader:
    """A dataset whose indexes are ranges of rows, and whose items are the batches of those rows.

    Our errors are returned, because a DataLoader puts a traceback into the message of a raised one.
    """

    dataset: Indexable
    names: Sequence[str] | None
    choices: Choices

    def __getitem__(self, rows: range) -> Batch | TFBridgeError:
        batch = Batch(f"{_SOURCE_NAME}: item", rows, self.choices)
        try:
            records = list(map(self._to_record, rows, self._read_items(rows)))
            python_values.add_records(batch, records)
        except TFBridgeError as error:
            return error
        return batch

    def _read_items(self, rows: range) -> Iterator[object]:
        get_items = getattr(self.dataset, "__getitems__", None)
        if callable(get_items):
            yield from get_items(list(rows))
            return
        for row in rows:
            try:
                yield self.dataset[row]
            except Exception as error:
                add_location(error, f"item {row} of {_SOURCE_NAME}", "reading")
                raise

    def _to_record(self, row: int, item: object) -> Mapping[Any, object]:
        """Return an item as a mapping. A tuple's keys are `names`, its fields, or its indexes."""
        if isinstance(item, Mapping) and self.names is None:
            return item
        if not isinstance(item, (tuple, list)):
            expected = "a dict or a tuple" if self.names is None else "a tuple, for names="
            raise InputError(
                f"{_SOURCE_NAME}: item {row}: expected {expected}, found {type(item).__name__}. "
                'Have it give a tuple, or with no names= a dict such as {"x": value}.'
            )
        names: Sequence[str | int] | None = self.names
        if not names:
            names = getattr(item, "_fields", None)
        if not names:
            names = range(len(item))
        if len(names) != len(item):
            raise InputError(
                f"{_SOURCE_NAME}: item {row}: expected {len(names)} values for the names "
                f"{list(names)}, found {len(item)}. Give one name for each."
            )
        return dict(zip(names, item))


def _read_in_workers(
    reader: _BatchReader, sampler: _AdaptiveSampler, num_workers: int, seed: int
) -> Generator[Batch | TFBridgeError, None, None]:
    """Yield the batches in order, from the workers of a DataLoader.

    A DataLoader seeds its workers, limits their threads, and notices when one dies.
    """
    import torch

    generator = torch.Generator().manual_seed(seed % 2**63)
    with warnings.catch_warnings():
        # PyTorch warns of more workers than cores. That warning has no type of its own.
        warnings.filterwarnings("ignore", "This DataLoader will create")
        loader: torch.utils.data.DataLoader[Batch | TFBridgeError] = torch.utils.data.DataLoader(
            reader,  # type: ignore[arg-type]
            batch_size=None,
            sampler=sampler,
            num_workers=num_workers,
            collate_fn=_identity,
            generator=generator,
        )
        try:
            batches = iter(loader)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise ArgumentError(
                f"{_SOURCE_NAME} cannot be sent to worker processes ({error}). Pass num_workers=0."
            ) from None
    try:
        yield from batches
    finally:
        upstream.end_workers(batches)


def _identity(value: T) -> T:
    return value
