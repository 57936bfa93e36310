"""Turning the items of a dataset or an iterable into a batch of rows, through the user's `map`.

An *item* is what the source gives. It makes any number of *rows*, each of which becomes a record.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tfbridge.errors import ArgumentError, InputError, add_location
from tfbridge.example.encode import encode_feature_lists
from tfbridge.example.specs import AnySpec
from tfbridge.plan.hashing import MAPPING, derive_key, hash_with_key
from tfbridge.tools.convert import python_values
from tfbridge.tools.convert.choices import Choices
from tfbridge.tools.convert.columns import Batch
from tfbridge.tools.convert.items.kept_kinds import KeptKinds, Record, are_plain_rows
from tfbridge.tools.convert.sources import is_instance_of

SOURCE_NAME = "the dataset"
PAYLOAD_TYPES = bytes, bytearray, memoryview
_ROW_LABEL = f"{SOURCE_NAME}: item"


def describe_item(number: int) -> str:
    return f"item {number} of {SOURCE_NAME}"


@dataclass(frozen=True)
class RowMaker:
    """Makes batches of a source's items. It is sent to the worker processes.

    Attributes:
        function: the user's `map`, or None.
        names: the keys of a tuple's values, if the user gave any.
        seed: with an item's number, decides the function's random draws.
        kinds: for one of our datasets, how it found its features stored.
        describe: says where the item of a number is.
        payload_specs: those that read the items that are payloads, if they are known.
    """

    function: Callable[[Any], Any] | None
    names: Sequence[str] | None
    seed: int
    kinds: KeptKinds | None = None
    describe: Callable[[int], str] = describe_item
    payload_specs: Mapping[str, AnySpec] = field(default_factory=dict)

    @property
    def source_name(self) -> str:
        return SOURCE_NAME if self.function is None else "what map returns"

    def make_batch(self, choices: Choices, numbers: range, items: Iterable[object]) -> Batch:
        """Return the batch of the items that have these numbers."""
        if self.function is not None or self.names or self.kinds:
            return self._make_row_by_row(choices, numbers, items)
        rows: list[Any] = list(items)
        if not are_plain_rows(rows):
            return self._make_row_by_row(choices, numbers, rows)
        batch = Batch(_ROW_LABEL, numbers, choices)
        python_values.add_records(batch, rows)
        return batch

    def _make_row_by_row(self, choices: Choices, numbers: range, items: Iterable[object]) -> Batch:
        row_numbers = []
        records: list[Record | bytes] = []
        # Closed here, as it holds the random generators until it is.
        with contextlib.closing(self._rows(numbers, items)) as rows:
            for number, item, row in rows:
                row_numbers.append(number)
                records.append(self._to_record(number, item, row, choices))
        batch = Batch(_ROW_LABEL, row_numbers, choices)
        for index, record in enumerate(records):
            if isinstance(record, bytes):
                batch.payloads[index] = record
            elif record.lists:
                _add_feature_lists(batch, index, record)
        if batch.payloads:
            batch.specs.update(self.payload_specs)
            batch.is_raw = not self.payload_specs
        features = [{} if isinstance(record, bytes) else record.features for record in records]
        python_values.add_records(batch, features)
        return batch

    def _rows(
        self, numbers: range, items: Iterable[object]
    ) -> Generator[tuple[int, object, object], None, None]:
        """Yield each row, after the number of its item and the item."""
        numbered = (pair for pair in zip(numbers, items) if not is_skipped(pair[1]))
        if self.function is None:
            yield from ((number, item, item) for number, item in numbered)
            return
        from tfbridge.batches.seeding import SeededFunction, generators_restored  # Needs torch.

        function = SeededFunction(self.function)
        seeds = hash_with_key(derive_key(MAPPING, self.seed), np.array(numbers)).tolist()
        with generators_restored():
            for number, item in numbered:
                try:
                    rows = _as_rows(function(seeds[number - numbers.start], item))
                except Exception as error:
                    add_location(error, self.describe(number), "mapping")
                    raise
                yield from ((number, item, row) for row in rows)

    def _to_record(self, number: int, item: object, row: Any, choices: Choices) -> Record | bytes:
        """Return a row as a payload, or as the values of its keys."""
        if isinstance(row, PAYLOAD_TYPES) and self.names is None:
            return bytes(row)
        kinds = self.kinds or _NO_KINDS
        if self.names is not None or not kinds.can_name(row):
            row = self._to_mapping(number, row)
        is_from_records = self.kinds is not None or isinstance(item, PAYLOAD_TYPES)
        return kinds.to_record(row, choices.types, is_from_records)

    def _to_mapping(self, number: int, row: object) -> Mapping[Any, object]:
        """Return a row as a mapping. A tuple's keys are `names`, its fields, or its indexes."""
        if isinstance(row, Mapping) and self.names is None:
            return row
        if not isinstance(row, (tuple, list)):
            expected = "a dict or a tuple" if self.names is None else "a tuple, for names="
            advice = 'Have it give a tuple, or with no names= a dict such as {"x": value}.'
            if self.function is not None:
                advice = "Have map return that, a list of those, or None."
            raise InputError(
                f"{SOURCE_NAME}: item {number}: expected {expected}, found {type(row).__name__}. "
                f"{advice}"
            )
        names: Sequence[str | int] | None = self.names
        if not names:
            names = getattr(row, "_fields", None)
        if not names:
            names = range(len(row))
        if len(names) != len(row):
            raise InputError(
                f"{SOURCE_NAME}: item {number}: expected {len(names)} values for the names "
                f"{list(names)}, found {len(row)}. Give one name for each."
            )
        return dict(zip(names, row))


_NO_KINDS = KeptKinds()


def is_skipped(item: object) -> bool:
    """Return whether an item stands for a damaged record that one of our datasets left out."""
    return is_instance_of(item, "tfbridge.pipeline.stages", "SkippedStep")


def _as_rows(result: object) -> list[object]:
    """Return the rows in what `map` gave."""
    rows = result if isinstance(result, list) else [result]
    return [row for row in rows if row is not None]


def _add_feature_lists(batch: Batch, row: int, record: Record) -> None:
    lists = {key: steps for key, steps in record.lists.items() if batch.choices.wants(key)}
    if not lists:
        return
    try:
        batch.feature_lists[row] = encode_feature_lists(lists)
    except ArgumentError as error:
        raise InputError(
            f"{batch.describe_row(row)}: {error}. The dataset reads that key as a feature list: "
            "give anything else another key."
        ) from None
    batch.seen_keys.update(lists)
    batch.specs.update({key: record.list_specs[key] for key in lists})
