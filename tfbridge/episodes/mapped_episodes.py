"""What the `episode` function returns: checked, and gathered into a table."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tfbridge.arrays import Array, Ints, without_repeats
from tfbridge.episodes.index.scanning import Heap
from tfbridge.episodes.index.schema import CELL, IN_HEAP, STEPS, in_heap
from tfbridge.episodes.lazy import LazyColumn, Origin
from tfbridge.episodes.table import StepSpec, Table
from tfbridge.episodes.value_readers import BYTES, ValueReader
from tfbridge.errors import ArgumentError, FeatureError
from tfbridge.host.shared_log import SharedLog

KEEP = "keep"
_CHOSEN_CELL = np.dtype([("cell", CELL), ("reading", "<u4")])
_RAW_CELL = np.dtype((np.void, CELL.itemsize))  # Quicker to copy than field by field.
_FLUSHED_BYTES = 8 << 20


class ResultTable(Table):
    """The standardised steps. Ranks whose function gave the same bytes share one copy of them."""

    def __init__(
        self,
        keys: dict[str, StepSpec],
        sizes: Ints,
        logs: list[SharedLog],
        row: Any,
        is_all_kept: bool,
    ) -> None:
        super().__init__(keys, *sizes)
        self._rows, self._heap, self._kept = logs
        self._row, self._is_all_kept = row, is_all_kept

    @functools.cached_property
    def kept(self) -> Ints | None:
        return None if self._is_all_kept else np.frombuffer(self._kept.data(), np.int64)

    def choices(self, key: str, rows: Ints) -> Any:
        return self._mapped[0][key, "reading"][rows]

    def identity(self) -> str:
        cells = self._rows.digest() + self._heap.digest() + self.bounds.tobytes()
        return repr((self.keys, hashlib.sha256(cells).hexdigest()))

    def _map(self) -> tuple[dict[Any, Array], memoryview]:
        rows = np.frombuffer(self._rows.data(), self._row)
        columns: dict[Any, Array] = {name: rows[name] for name in self.keys}
        for name in (name for name, key in self.keys.items() if key.readings):
            columns[name], columns[name, "reading"] = rows[name]["cell"], rows[name]["reading"]
        return columns, self._heap.data()


class Results:
    """A `ResultTable` in the making. The first episode with steps decides its keys and types.

    The keys that are `optional` may be None or absent in any episode.
    """

    def __init__(self, name: str, num_episodes: int, optional: Sequence[str]) -> None:
        self._logs = [SharedLog(f"{part} {name}") for part in ("rows", "heap", "kept")]
        self._waiting: list[list[Any]] = [[], [], []]  # For each log.
        self._sizes = np.zeros((2, num_episodes), np.int64)  # Of each episode's rows and heap.
        self._optional, self._first, self._num_rows, self._num_waiting = optional, -1, 0, 0
        self._forms: dict[str, tuple[str, Any]] = {}
        self._readings: dict[str, dict[ValueReader | None, int]] = {
            name: {None: 0} for name in optional
        }
        self._row: np.dtype[Any] = np.dtype([])
        self._is_all_kept = True

    def add(self, number: int, origin: Origin, result: Any) -> None:
        """Take the result for an episode, or raise an error that does not name the episode."""
        if result is None:
            return
        columns = {name: self._checked(name, own, origin) for name, own in _flattened(result)}
        columns = {name: own for name, own in columns.items() if own is not None}
        if not (length := _common_length(columns)):
            return
        keep = columns.pop(KEEP, None)
        if self._first < 0:
            self._begin(number, columns)
        if lacking := sorted(set(self._row.names or ()) - columns.keys() - set(self._optional)):
            raise self._differs(lacking[0], "a value", "none")
        rows, heap = np.zeros(length, self._row), Heap()
        for name, column in columns.items():
            self._fill(name, column, rows, heap)
        self._note_kept(keep, length)
        self._waiting[0].append(rows.tobytes())
        self._waiting[1].append(small := heap.data())
        self._sizes[:, number] = length, len(small)
        self._num_rows += length
        self._num_waiting += rows.nbytes + len(small)
        if self._num_waiting > _FLUSHED_BYTES:
            self._flush()

    def table(self) -> ResultTable:
        self._flush()
        keys = {
            name: StepSpec(*self._forms[name], tuple(self._readings.get(name, ())))
            for name in self._row.names or ()
            if name in self._forms
        }
        return ResultTable(keys, self._sizes, self._logs, self._row, self._is_all_kept)

    def _checked(self, name: str, value: Any, origin: Origin) -> Any:
        if value is None and name not in self._optional:
            raise FeatureError(
                f"key {name!r}: expected a column, found None. For a camera that may be missing, "
                f"pass optional_images=[{name!r}]."
            )
        if isinstance(value, LazyColumn) and value.origin is not origin:
            raise FeatureError(f"key {name!r}: expected a column of this episode, found another's")
        return value if value is None or isinstance(value, LazyColumn) else _array(name, value)

    def _begin(self, number: int, columns: dict[str, Any]) -> None:
        fields: dict[str, Any] = {}
        for name, own in columns.items():
            has_numbers = not (isinstance(own, LazyColumn) or own.dtype == object)
            fields[name] = (own.dtype, own.shape[1:]) if has_numbers else _CHOSEN_CELL
        fields.update(dict.fromkeys(self._optional, _CHOSEN_CELL))
        if not fields:
            raise ArgumentError(f"expected columns from the episode function, found only {KEEP!r}")
        self._first, self._row = number, np.dtype(list(fields.items()), align=True)

    def _fill(self, name: str, column: Any, rows: Array, heap: Heap) -> None:
        if name not in (self._row.names or ()):
            raise self._differs(name, "no such key", "one")
        target, reading = rows[name], None
        if isinstance(column, LazyColumn):
            reading, cells, form = column.reading, column.cells, column.reading.form
            if (is_small := cells["at"] >= IN_HEAP).any():
                small = cells[is_small].tolist()
                cells = cells.copy()
                values = [bytes(in_heap(column.origin.heap, at, size)) for at, size, _ in small]
                cells[is_small] = heap.cells(values)
        elif column.dtype == object:
            reading, (cells, form) = BYTES, _text_cells(name, column, heap)
        else:
            form = column.dtype.name, column.shape[1:]
        known = self._forms.setdefault(name, form)
        is_in_row = target.dtype.names is None
        if known != form or is_in_row != (reading is None):
            self._forms[name] = self._reconciled(name, known, form, is_in_row, reading is None)
        if reading is None:
            target[...] = column
            return
        readings = self._readings.setdefault(name, {})
        target["reading"] = readings.setdefault(reading, len(readings))
        target["cell"].view(_RAW_CELL)[...] = cells.view(_RAW_CELL)

    def _reconciled(
        self, name: str, known: Any, form: Any, is_in_row: bool, has_numbers: bool
    ) -> Any:
        """The form of both, where lazy columns differ only in their sizes, as two cameras may."""
        if not (is_in_row or has_numbers) and (known[0], len(known[1])) == (form[0], len(form[1])):
            return known[0], tuple(a if a == b else None for a, b in zip(known[1], form[1]))
        if has_numbers and name in self._optional:
            raise FeatureError(
                f"key {name!r}: expected a stored camera or None, as it is in optional_images, "
                f"found an array of {StepSpec(*form)}"
            )
        if known == form:
            raise self._differs(name, *("an array", "a lazy column")[:: 1 if is_in_row else -1])
        raise self._differs(name, str(StepSpec(*known)), str(StepSpec(*form)))

    def _differs(self, name: str, expected: str, found: str) -> FeatureError:
        return FeatureError(
            f"key {name!r}: expected {expected} in each step, as in episode {self._first}, found "
            f"{found} from step 0 on. Return the same keys, dtypes and shapes for every episode."
        )

    def _note_kept(self, keep: Any, length: int) -> None:
        if keep is not None and (keep.dtype != bool or keep.ndim != 1):
            raise FeatureError(
                f"key {KEEP!r}: expected one bool for each step, found "
                f"{StepSpec(keep.dtype.name, keep.shape[1:])}. Compare it with something, or "
                "rename it."
            )
        if self._is_all_kept and keep is not None and not keep.all():
            self._is_all_kept, step = False, _FLUSHED_BYTES // 8
            for first in range(0, self._num_rows, step):  # Until now there was no need of them.
                self._logs[2].append(np.arange(first, min(first + step, self._num_rows)))
        if not self._is_all_kept:
            steps = np.arange(length) if keep is None else np.flatnonzero(np.resize(keep, length))
            self._waiting[2].append((self._num_rows + steps).tobytes())

    def _flush(self) -> None:
        for log, waiting in zip(self._logs, self._waiting):
            log.append(b"".join(waiting))
            waiting.clear()
        self._num_waiting = 0


def _flattened(result: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    if not isinstance(result, Mapping):
        raise ArgumentError(
            "expected a dict of columns from the episode function, or None to drop the episode, "
            f"found {type(result).__name__}"
        )
    if not prefix and isinstance(result.get(STEPS), Mapping):  # An episode, as it was given.
        result = {**result[STEPS], **({KEEP: result[KEEP]} if KEEP in result else {})}
    for name, value in result.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{name}/")
        else:
            yield f"{prefix}{name}", value


class _Constant(np.ndarray[Any, Any]):
    """A column of one value, which stands for every step."""


def _array(name: str, value: Any) -> Array:
    """A column of numbers, or of objects if it holds text."""
    is_text = isinstance(value, (bytes, str)) or (
        isinstance(value, (list, tuple)) and all(isinstance(own, (bytes, str)) for own in value)
    )
    try:  # As objects, since NumPy's strings lose trailing NULs.
        array = np.asarray(value, object if is_text else None)
    except ValueError:
        array = np.empty(0, "V1")
    if array.dtype.kind not in "biufOSU":
        raise FeatureError(
            f"key {name!r}: expected numbers of one shape or a text for each step, found "
            f"{type(value).__name__} of something else"
        )
    array = array.astype(object) if array.dtype.kind in "SU" else array
    return array if array.ndim else array[None].view(_Constant)


def _common_length(columns: dict[str, Any]) -> int:
    lengths = {name: len(own) for name, own in columns.items() if not isinstance(own, _Constant)}
    if not lengths:
        raise ArgumentError(
            f"expected a column with a value for each step from the episode function, found "
            f"{list(columns) or 'no key'}. To drop the episode, return None."
        )
    (first, length), *others = lengths.items()
    for name, own in others:
        if own != length:
            raise FeatureError(
                f"key {name!r}: expected {length} steps, as {first!r} has, found {own}, so step "
                f"{min(own, length)} lacks one of them. Slice every column alike."
            )
    return length


def _text_cells(name: str, column: Array, heap: Heap) -> tuple[Array, tuple[str, tuple[()]]]:
    distinct = without_repeats(column).tolist()
    kind = str if isinstance(distinct[0], str) else bytes
    for step, value in enumerate(distinct):
        if not isinstance(value, kind):
            raise FeatureError(
                f"key {name!r}: expected numbers of one shape, or one {kind.__name__}, for each "
                f"step, found {type(value).__name__} at step {step}"
            )
    encoded = [own.encode() for own in distinct] if kind is str else distinct
    return heap.cells(encoded), (kind.__name__, ())
