"""What all the rows so far show of each key: the kind to store it as, and the spec to read it."""

from __future__ import annotations

import dataclasses
import re
import shlex
from collections import Counter, defaultdict
from typing import Any

from tfbridge.errors import ArgumentError, InputError
from tfbridge.example.encoded import RawArray, SerializedTensor
from tfbridge.example.specs import FixedLen
from tfbridge.tools.convert.columns import (
    MAX_KEYS,
    RAW_NUMBERS,
    Batch,
    Choices,
    Facts,
    Loss,
    option,
    too_many_keys,
)
from tfbridge.tools.specs import IMAGE_KINDS, feature_spec, size_range, spec_line

# A key is stored as the first of these that fits all its values.
_KINDS = "int64", "float32", "bool", "text", "array", "tensor", *RAW_NUMBERS
_DTYPE_OF_KIND = {"int64": "int64", "bool": "int64", "float32": "float32"}


class Survey:
    """The facts of one pass. `choices` changes if a key turns out to be stored as a wrong kind."""

    def __init__(self, choices: Choices) -> None:
        self.choices, self.rows = choices, 0
        self.facts: dict[str, Facts] = {}
        self.notes: dict[str, str] = {}
        self._keys: set[str] = set()
        # A type for a column that is left out is harmless.
        typed = [key for key in choices.types if choices.wants(key.partition("/")[0])]
        self._named = [*(choices.columns or ()), *typed]
        self._stored_as: dict[str, set[str]] = defaultdict(set)
        self._nans: dict[str, Facts] = {}

    def add(self, batch: Batch) -> None:
        self.rows += batch.size
        self.notes.update(batch.notes)
        self._keys.update(batch.keys.intersection(self._named))
        for key, facts in batch.facts:
            if facts.kind == "nan":
                self._nans[key] = _merged(key, self._nans.get(key), facts)
            elif facts.kind != "missing":
                self.facts[key] = _merged(key, self.facts.get(key), facts)
            self._stored_as[key].add(facts.kind)
        for key in {key for key, _ in batch.facts} & self.facts.keys():
            self._revise(key)
            if (doubt := _doubt_about(key, self.facts[key])) and doubt[0]:
                raise InputError(doubt[1])
        # In a column that has turned out to be text, the numbers will be stored as text too.
        losses = {k: loss for k, loss in batch.losses.items() if self.facts[k].fits != {"text"}}
        if losses:
            raise _must_choose(losses)
        if batch.has_open_keys and len(self._stored_as) > MAX_KEYS:
            parents = Counter(key.rpartition("/")[0] for key in self._stored_as)
            raise too_many_keys(batch.place(batch.all_rows()), parents.most_common(1)[0][0])

    def finish(self) -> None:
        """Raise for what only all the rows can show: a misspelt key, or a header among the data."""
        for key, facts in self.facts.items():
            given, numeric, leading_words, odd = facts.cells
            if 0 < leading_words == given - numeric < numeric:
                raise InputError(
                    f"{odd} in the column {key!r}, above nothing but numbers, like a header "
                    "or a row of units. Remove the extra row, or pass --header if it is the only "
                    f"header. If the column is text, say so with {option(key, 'text')}."
                )
        if unknown := [key for key in self._named if key not in self._keys]:
            raise ArgumentError(
                f"no row has the column {unknown[0]!r}. Correct its spelling, or leave it out of "
                f"--columns and --type. The rows have {list(self.facts)[:50]}"
            )

    def warnings(self) -> list[str]:
        """What was stored in a way that the user may not expect."""
        notes, choices = list(self.notes.values()), self.choices
        notes += [own[1] for key, facts in self.facts.items() if (own := _doubt_about(key, facts))]
        for key in sorted(choices.nan_is_null):
            notes.append(f"column {key!r} has NaN among other values, which is taken for a null.")
        return notes

    def specs(self) -> dict[str, Any]:
        """The `features=` that reads the records."""
        found = dict(self.facts)
        for key, nans in self._nans.items():
            found[key] = _merged(key, found.get(key), nans._replace(kind=min(nans.fits)))
        specs = {key: _spec(facts, facts.rows == self.rows) for key, facts in found.items()}

        def is_needed(parent: str | None) -> bool:
            """Whether a column that describes the lists of `parent` says more than its spec."""
            spec = None if parent is None else specs.get(parent)
            return not isinstance(spec, (FixedLen, RawArray)) or -1 in spec.shape

        return {key: spec for key, spec in specs.items() if is_needed(found[key].part_of)}

    def source(self) -> str:
        """`specs` as source code, with the units of times."""
        lines = []
        for key, spec in self.specs().items():
            facts = self.facts.get(key)
            unit = facts.unit if facts and facts.kind not in ("array", "tensor") else ""
            lines.append(spec_line(key, spec, ascii(unit)[1:-1]))
        return "\n".join(["{", *lines, "}"])

    def _revise(self, key: str) -> None:
        facts, stored_as, choices = self.facts[key], self._stored_as[key], self.choices
        least = _KINDS.index(choices.widened.get(key, _KINDS[0]))
        fits = facts.fits.intersection(_KINDS[least:]) or facts.fits
        if "nan" in stored_as and key not in choices.nan_is_null:
            if fits & self._nans[key].fits and not facts.sizes:
                fits &= self._nans[key].fits
            else:
                nan_is_null = choices.nan_is_null | {key}
                self.choices = choices = dataclasses.replace(choices, nan_is_null=nan_is_null)
        best = min(fits, key=_KINDS.index)
        if best == "array" and any(low != high or not low for low, high in facts.sizes[1:]):
            best = "tensor"  # Its bytes alone would not tell its shape.
        harmless = {best, "nan"} if best == "text" else {best, "nan", "missing"}
        if not stored_as <= harmless and choices.widened.get(key) != best:
            self.choices = dataclasses.replace(choices, widened={**choices.widened, key: best})


def _must_choose(losses: dict[str, Loss]) -> InputError:
    """Return the error for columns with values that their usual kind would spoil."""
    key, first = next(iter(losses.items()))
    others = f" The same goes for {list(losses)[1:]}." if len(losses) > 1 else ""
    exact = {name: loss.exact_kind for name, loss in losses.items()}
    flags = " ".join(f"--type {shlex.quote(f'{name}={kind}')}" for name, kind in exact.items())
    whole = ", or int64 there for whole numbers" if first.usual_kind == "float32" else ""
    return InputError(
        f"{first.problem}.{others} To keep the values, pass {flags} (types={exact!r}){whole}. To "
        f"accept the change, pass {option(key, first.usual_kind)}."
    )


def _doubt_about(key: str, facts: Facts) -> tuple[bool, str] | None:
    """For a column of text that is mostly numbers: whether to refuse it, and the message."""
    given, alike, _, odd = facts.cells
    if not odd or alike * 2 <= given:
        return None
    as_text = f"If it is text, say so with {option(key, 'text')}."
    if re.search(r"has '[-+]?\d+'$", odd):
        as_numbers = f"For numbers, pass {option(key, 'float64')}, or int64 there."
        return False, f"column {key!r} is kept as text, because {odd}. {as_numbers} {as_text}"
    if alike < given:
        return False, f"column {key!r} is mostly numbers, but is text because {odd}. {as_text}"
    return True, (
        f"{odd} in the column {key!r}, which can be read in several ways. For digits in groups, "
        f"pass {option(key, 'int64')}, or float32 there. Name a decimal comma with --decimal , "
        f"(decimal=','), and remove any symbols. {as_text}"
    )


def _merged(key: str, old: Facts | None, new: Facts) -> Facts:
    if old is None:
        return new
    if old.part_of != new.part_of:
        raise InputError(
            f"{new.place}: the column {key!r} is also the name of what describes the lists of "
            f"{old.part_of or new.part_of!r}. Rename it, or leave one of them out."
        )
    fits = old.fits & new.fits
    if not fits or old.unit != new.unit or len(old.sizes) != len(new.sizes):
        is_flat = not (old.sizes or new.sizes)
        raise InputError(
            f"{new.place}: column {key!r} holds {_described(new)}, and {old.place} has "
            f"{_described(old)}. Make them alike, or store all as text with "
            f"{option(key, 'text' if is_flat else 'json')}."
        )
    sizes = tuple((min(a[0], b[0]), max(a[1], b[1])) for a, b in zip(old.sizes, new.sizes))
    cells = old.cells.merged(new.cells)
    rows, encodings = old.rows + new.rows, old.encodings | new.encodings
    return old._replace(fits=fits, rows=rows, sizes=sizes, encodings=encodings, cells=cells)


def _described(facts: Facts) -> str:
    if facts.kind in ("array", "tensor"):
        return f"{facts.unit} arrays of {len(facts.sizes)} dimension(s)"
    what = "images" if facts.encodings & IMAGE_KINDS else facts.unit or facts.kind
    return "lists of " * len(facts.sizes) + what


def _spec(facts: Facts, is_in_all: bool) -> Any:
    shape = tuple(size_range(low, high) for low, high in facts.sizes)
    if facts.kind == "tensor" and is_in_all:
        return SerializedTensor(shape, facts.unit)
    if facts.kind == "array":
        return RawArray(shape if is_in_all else (-1, *shape[1:]), facts.unit)
    is_fixed = is_in_all and -1 not in shape
    if facts.kind in RAW_NUMBERS:
        return RawArray(shape if is_fixed else (-1,), facts.kind)
    dtype = _DTYPE_OF_KIND.get(facts.kind, "bytes")
    return feature_spec(dtype, shape if is_fixed else None, facts.encodings)
