"""The source of any dataset that has a length and items, which are read in worker processes."""

from __future__ import annotations

import contextlib
import functools
import pickle
import warnings
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tfbridge.errors import ArgumentError, InputError, TFBridgeError, add_location
from tfbridge.host import upstream
from tfbridge.tools.convert import python_values
from tfbridge.tools.convert.columns import Batch, Choices
from tfbridge.tools.convert.sources import Source, Tasks
from tfbridge.tools.specs import IMAGE_KINDS

_NAME = "the dataset"
_BATCH_BYTES, _MAX_ROWS = 4 << 20, 1024
_MIN_ROWS_A_WORKER = 32
_MAX_IMAGES = 32  # Each may hold a file open, and far more memory than its PNG.


def indexable_source(
    dataset: Any, names: Sequence[str] | None, num_workers: int, is_asked: bool, seed: int
) -> Source:
    """The source of a dataset of dicts or tuples. Few rows get workers only if `is_asked`."""
    size = len(dataset)
    num_workers = num_workers if is_asked else min(num_workers, size // _MIN_ROWS_A_WORKER)
    num_workers = num_workers if is_asked or num_workers > 1 else 0

    def tasks(choices: Choices) -> Tasks:
        reading, ranges = _Reading(dataset, names, choices), _Ranges(size, num_workers)
        batches = (
            _from_workers(reading, ranges, num_workers, seed)
            if num_workers
            else (reading[rows] for rows in ranges)
        )
        with contextlib.closing(batches):
            for batch in batches:
                if isinstance(batch, TFBridgeError):
                    raise batch
                ranges.note(batch)
                yield functools.partial(_itself, batch)

    return Source(_NAME, size, tasks)


class _Ranges:
    """The rows of each batch. Batches grow from one row, until their bytes are enough."""

    def __init__(self, size: int, num_workers: int) -> None:
        self._size, self._step = size, 1
        self._most = min(max(size // (4 * num_workers), 1), _MAX_ROWS) if num_workers else _MAX_ROWS

    def __iter__(self) -> Iterator[range]:
        first = 0
        while first < self._size:
            yield (rows := range(first, min(first + self._step, self._size)))
            first = rows.stop

    def note(self, batch: Batch) -> None:
        size = sum(own.numbers.nbytes + own.data.nbytes for own in batch.columns)
        fitting = _BATCH_BYTES * batch.size // max(size, 1)
        if any(facts.encodings & IMAGE_KINDS for _, facts in batch.facts):
            self._most = min(self._most, _MAX_IMAGES)
        self._step = max(min(2 * self._step, fitting, self._most), 1)


@dataclass(frozen=True)
class _Reading:
    """A dataset whose indexes are ranges of rows, and whose items are their batches or errors.

    A DataLoader would put a traceback into the message of an error that is raised.
    """

    dataset: Any
    names: Sequence[str] | None
    choices: Choices

    def __getitem__(self, rows: range) -> Batch | TFBridgeError:
        batch = Batch(f"{_NAME}: item", rows, self.choices)
        try:
            python_values.add_records(batch, list(map(self._record, rows, self._items(rows))))
        except TFBridgeError as error:
            return error
        return batch

    def _items(self, rows: range) -> Iterator[Any]:
        if callable(getattr(self.dataset, "__getitems__", None)):
            yield from self.dataset.__getitems__(list(rows))
            return
        for row in rows:
            try:
                yield self.dataset[row]
            except Exception as error:
                add_location(error, f"item {row} of {_NAME}", "reading")
                raise

    def _record(self, row: int, item: Any) -> Mapping[Any, Any]:
        if isinstance(item, Mapping) and self.names is None:
            return item
        if not isinstance(item, (tuple, list)):
            expected = "a dict or a tuple" if self.names is None else "a tuple, for names="
            raise InputError(
                f"{_NAME}: item {row}: expected {expected}, found {type(item).__name__}. Have it "
                'give a tuple, or with no names= a dict such as {"x": value}.'
            )
        names: Any = self.names or getattr(item, "_fields", None) or range(len(item))
        if len(names) != len(item):
            raise InputError(
                f"{_NAME}: item {row}: expected {len(names)} values for the names {list(names)}, "
                f"found {len(item)}. Give one name for each."
            )
        return dict(zip(names, item))


def _from_workers(
    reading: Any, ranges: Any, num_workers: int, seed: int
) -> Generator[Any, None, None]:
    """A DataLoader seeds its workers, limits their threads and notices when one dies."""
    import torch

    generator = torch.Generator().manual_seed(seed % 2**63)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This DataLoader will create")  # More than the cores.
        options = {"num_workers": num_workers, "collate_fn": _itself, "generator": generator}
        loader = torch.utils.data.DataLoader(reading, None, sampler=ranges, **options)  # type: ignore[arg-type]
        try:
            batches = iter(loader)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise ArgumentError(
                f"{_NAME} cannot be sent to worker processes ({error}). Pass num_workers=0."
            ) from None
    try:
        yield from batches
    finally:
        upstream.end_workers(batches)


def _itself(batch: Any) -> Any:
    return batch
