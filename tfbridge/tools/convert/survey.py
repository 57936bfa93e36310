"""Merging the statistics of all batches, to choose how each key is stored and which spec reads it.

A *kind* is a way to store a key's values; see `key_stats.py`. To *widen* a key is to have the next
pass over the rows store it as a kind that fits more values, such as float32 in place of int64.
"""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict
from typing import NamedTuple

from tfbridge.errors import ArgumentError, InputError
from tfbridge.example.encoded import Encoded, RawArray, SerializedTensor
from tfbridge.example.specs import AnySpec, FixedLen, Spec
from tfbridge.tools.convert.choices import (
    MAX_KEYS,
    MAX_LISTED_KEYS,
    RAW_NUMBERS,
    Choices,
    too_many_keys_error,
    type_flag,
    type_option,
)
from tfbridge.tools.convert.columns import Batch
from tfbridge.tools.convert.key_stats import CellCounts, KeyStats, Loss
from tfbridge.tools.specs import IMAGE_KINDS, axis_size, feature_spec, spec_line

# From narrow to wide. A key is stored as the first that fits all its values.
_KINDS = "int64", "float32", "bool", "text", "array", "tensor", *RAW_NUMBERS
_ARRAY_KINDS = "array", "tensor"
_DTYPE_OF_KIND = {"int64": "int64", "bool": "int64", "float32": "float32"}  # Others are bytes.


class Survey:
    """The statistics of one pass over the rows.

    `choices` is replaced when a key turns out to have been stored as the wrong kind. The pass must
    then be repeated with the new choices.
    """

    def __init__(self, choices: Choices) -> None:
        self.choices = choices
        self.num_rows = 0
        self._stats: dict[str, KeyStats] = {}
        self._nan_stats: dict[str, KeyStats] = {}  # Apart, as NaN may turn out to mean null.
        self._stored_kinds: dict[str, set[str]] = defaultdict(set)
        self._warnings: dict[str, str] = {}
        self._known_specs: dict[str, AnySpec] = {}  # Of what came serialized.
        self._is_raw = False
        # A type for a column that is left out is harmless.
        typed_keys = [key for key in choices.types if choices.wants(key.partition("/")[0])]
        self._required_keys = [*(choices.columns or ()), *typed_keys]
        self._required_keys_seen: set[str] = set()

    def add(self, batch: Batch) -> None:
        """Merge in the next batch. Raise if it shows that the rows cannot be stored as they are."""
        self.num_rows += batch.size
        self._warnings.update(batch.warnings)
        self._known_specs.update(batch.specs)
        self._is_raw |= batch.is_raw
        self._required_keys_seen.update(batch.seen_keys.intersection(self._required_keys))
        for key, stats in batch.stats:
            if stats.kind == "nan":
                self._nan_stats[key] = _merge_stats(key, self._nan_stats.get(key), stats)
            elif stats.kind != "missing":
                self._stats[key] = _merge_stats(key, self._stats.get(key), stats)
            self._stored_kinds[key].add(stats.kind)

        batch_keys = {key for key, _ in batch.stats}
        for key in batch_keys & self._stats.keys():
            self._revise_choices(key)
            complaint = _check_mostly_numeric(key, self._stats[key].cells)
            if complaint and complaint.is_error:
                raise InputError(complaint.message)
        self._refuse_losses(batch)
        self._refuse_too_many_keys(batch)

    def finish(self) -> None:
        """Raise for what only all the rows can show: a header among the data, or a misspelt key."""
        for key, stats in self._stats.items():
            _refuse_header_in_data(key, stats.cells)
        for key in self._required_keys:
            if key not in self._required_keys_seen:
                raise ArgumentError(
                    f"no row has the column {key!r}. Correct its spelling, or leave it out of "
                    f"--columns and --type. The rows have {list(self._stats)[:MAX_LISTED_KEYS]}"
                )

    def list_warnings(self) -> list[str]:
        """Return a message for each thing that was stored in a way that the user may not expect."""
        messages = list(self._warnings.values())
        for key, stats in self._stats.items():
            if complaint := _check_mostly_numeric(key, stats.cells):
                messages.append(complaint.message)
        for key in sorted(self.choices.nan_is_null):
            messages.append(
                f"column {key!r} has NaN among other values, which is taken for a null."
            )
        return messages

    def choose_specs(self) -> dict[str, AnySpec] | str:
        """Return the `features=` argument that reads the records back."""
        if self._is_raw:
            return "raw"
        all_stats = dict(self._stats)
        for key, nan_stats in self._nan_stats.items():
            as_floats = nan_stats._replace(kind=min(nan_stats.fitting_kinds))
            all_stats[key] = _merge_stats(key, all_stats.get(key), as_floats)
        specs = {
            key: _choose_spec(stats, is_in_every_row=stats.num_rows == self.num_rows)
            for key, stats in all_stats.items()
        }
        needed_specs = dict(self._known_specs)
        for key, spec in specs.items():
            # The lengths of a key's lists add nothing if its spec has a fixed shape.
            parent = all_stats[key].part_of
            if parent is None or not _has_fixed_shape(specs.get(parent)):
                needed_specs[key] = spec
        return needed_specs

    def format_specs(self) -> str:
        """Return `choose_specs()` as source code, with the units of times in comments."""
        specs = self.choose_specs()
        if isinstance(specs, str):
            return f'"{specs}"'
        lines = []
        for key, spec in specs.items():
            stats = self._stats.get(key)
            remark = ""
            if stats and stats.kind not in _ARRAY_KINDS:
                remark = ascii(stats.unit)[1:-1]  # Escaped, without the quotes.
            lines.append(spec_line(key, spec, remark))
        return "\n".join(["{", *lines, "}"])

    def _revise_choices(self, key: str) -> None:
        """Replace `choices` if some batch has not stored a key as the kind that fits all rows."""
        stats = self._stats[key]
        stored_kinds = self._stored_kinds[key]
        widened_kind = self.choices.widened.get(key)
        candidates = stats.fitting_kinds
        if widened_kind is not None:  # A key is never narrowed again, unless nothing else fits.
            wide_enough = candidates.intersection(_KINDS[_KINDS.index(widened_kind) :])
            if wide_enough:
                candidates = wide_enough

        if "nan" in stored_kinds and key not in self.choices.nan_is_null:
            holding_nan = candidates & self._nan_stats[key].fitting_kinds
            if holding_nan and not stats.sizes:
                candidates = holding_nan
            else:
                nan_is_null = self.choices.nan_is_null | {key}
                self.choices = dataclasses.replace(self.choices, nan_is_null=nan_is_null)

        best_kind = min(candidates, key=_KINDS.index)
        if best_kind == "array":
            inner_sizes = stats.sizes[1:]
            if any(low != high or low == 0 for low, high in inner_sizes):
                best_kind = "tensor"  # An array's bytes alone would not tell its shape.

        acceptable_kinds = {best_kind, "nan"}
        if best_kind != "text":  # In a column of text, cells such as NA must be stored.
            acceptable_kinds.add("missing")
        if not stored_kinds <= acceptable_kinds and widened_kind != best_kind:
            widened = {**self.choices.widened, key: best_kind}
            self.choices = dataclasses.replace(self.choices, widened=widened)

    def _refuse_losses(self, batch: Batch) -> None:
        losses = {}
        for key, loss in batch.losses.items():
            # In a column that has turned out to be text, the numbers will be stored as text too.
            if self._stats[key].fitting_kinds != {"text"}:
                losses[key] = loss
        if losses:
            raise _loss_error(losses)

    def _refuse_too_many_keys(self, batch: Batch) -> None:
        if batch.is_schemaless and len(self._stored_kinds) > MAX_KEYS:
            parents = Counter(key.rpartition("/")[0] for key in self._stored_kinds)
            commonest_parent, _ = parents.most_common(1)[0]
            raise too_many_keys_error(batch.describe_row(0), commonest_parent)


def _loss_error(losses: dict[str, Loss]) -> InputError:
    """Return the error for columns with values that their default kind would change."""
    first_key, *other_keys = losses
    first = losses[first_key]
    problem = f"{first.problem}."
    if other_keys:
        problem += f" The same goes for {other_keys}."
    exact_types = {key: loss.exact_kind for key, loss in losses.items()}
    flags = " ".join(type_flag(key, kind) for key, kind in exact_types.items())
    remedy = f"{flags} (types={exact_types!r})"
    if first.default_kind == "float32":
        remedy += ", or int64 there for whole numbers"
    return InputError(
        f"{problem} To keep the values, pass {remedy}. To accept the change, pass "
        f"{type_option(first_key, first.default_kind)}."
    )


class _Complaint(NamedTuple):
    message: str
    is_error: bool  # Otherwise it is a warning.


def _check_mostly_numeric(key: str, cells: CellCounts) -> _Complaint | None:
    """Return what to tell the user if a CSV column is text, though most cells look like numbers."""
    if not cells.first_odd or cells.numeric * 2 <= cells.total:
        return None
    if_text = f"If it is text, say so with {type_option(key, 'text')}."
    if cells.is_first_odd_integer:
        message = (
            f"column {key!r} is kept as text, because {cells.first_odd}. For numbers, pass "
            f"{type_option(key, 'float64')}, or int64 there. {if_text}"
        )
        return _Complaint(message, is_error=False)
    if cells.numeric < cells.total:
        message = (
            f"column {key!r} is mostly numbers, but is text because {cells.first_odd}. {if_text}"
        )
        return _Complaint(message, is_error=False)
    message = (
        f"{cells.first_odd} in the column {key!r}, which can be read in several ways. For digits "
        f"in groups, pass {type_option(key, 'int64')}, or float32 there. Name a decimal comma "
        f"with --decimal , (decimal=','), and remove any symbols. {if_text}"
    )
    return _Complaint(message, is_error=True)


def _refuse_header_in_data(key: str, cells: CellCounts) -> None:
    """Raise if a CSV column is numbers, except for words in the first row of its files."""
    num_words = cells.total - cells.numeric
    if num_words == cells.leading_words and 0 < num_words < cells.numeric:
        raise InputError(
            f"{cells.first_odd} in the column {key!r}, above nothing but numbers, like a header "
            "or a row of units. Remove the extra row, or pass --header if it is the only "
            f"header. If the column is text, say so with {type_option(key, 'text')}."
        )


def _merge_stats(key: str, old: KeyStats | None, new: KeyStats) -> KeyStats:
    """Return the statistics of earlier and later rows together. Raise if no kind fits both."""
    if old is None:
        return new
    if old.part_of != new.part_of:
        raise InputError(
            f"{new.location}: the column {key!r} is also the name of what describes the lists of "
            f"{old.part_of or new.part_of!r}. Rename it, or leave one of them out."
        )
    fitting_kinds = old.fitting_kinds & new.fitting_kinds
    if not fitting_kinds or old.unit != new.unit or len(old.sizes) != len(new.sizes):
        fallback_kind = "json" if old.sizes or new.sizes else "text"
        raise InputError(
            f"{new.location}: column {key!r} holds {_describe_values(new)}, and {old.location} has "
            f"{_describe_values(old)}. Make them alike, or store all as text with "
            f"{type_option(key, fallback_kind)}."
        )
    sizes = []
    for (old_low, old_high), (new_low, new_high) in zip(old.sizes, new.sizes):
        sizes.append((min(old_low, new_low), max(old_high, new_high)))
    return old._replace(
        fitting_kinds=fitting_kinds,
        num_rows=old.num_rows + new.num_rows,
        sizes=tuple(sizes),
        encodings=old.encodings | new.encodings,
        cells=old.cells.merge(new.cells),
    )


def _describe_values(stats: KeyStats) -> str:
    """Return a phrase for a message, such as "lists of int64"."""
    if stats.kind in _ARRAY_KINDS:
        return f"{stats.unit} arrays of {len(stats.sizes)} dimension(s)"
    if stats.encodings & IMAGE_KINDS:
        values = "images"
    elif stats.unit:
        values = stats.unit
    else:
        values = stats.kind
    return "lists of " * len(stats.sizes) + values


def _choose_spec(stats: KeyStats, is_in_every_row: bool) -> Spec | Encoded:
    shape = tuple(axis_size(low, high) for low, high in stats.sizes)
    if stats.kind == "tensor" and is_in_every_row:
        return SerializedTensor(shape, stats.unit)
    if stats.kind == "array":
        if not is_in_every_row:
            shape = (-1, *shape[1:])
        return RawArray(shape, stats.unit)
    is_fixed = is_in_every_row and -1 not in shape
    if stats.kind in RAW_NUMBERS:
        return RawArray(shape if is_fixed else (-1,), stats.kind)
    dtype = _DTYPE_OF_KIND.get(stats.kind, "bytes")
    return feature_spec(dtype, shape if is_fixed else None, stats.encodings)


def _has_fixed_shape(spec: Spec | Encoded | None) -> bool:
    return isinstance(spec, (FixedLen, RawArray)) and -1 not in spec.shape
