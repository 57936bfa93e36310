"""What all the rows so far show of each key: the kind to store it as, and the spec to read it."""

from __future__ import annotations

import dataclasses
import re
from collections import Counter, defaultdict
from typing import Any

from tfbridge.errors import InputError
from tfbridge.example.encoded import EncodedImage, RawArray, SerializedTensor
from tfbridge.example.specs import FixedLen, VarLen
from tfbridge.tools.examine.spec_source import key_source
from tfbridge.tools.tables.columns import (
    MAX_DEPTH,
    MAX_KEYS,
    RAW_NUMBERS,
    Batch,
    Choices,
    Facts,
    option,
    too_many_keys,
)

# A key is stored as the first of these that fits all its values.
_KINDS = "int64", "float32", "bool", "text", "array", "tensor", *RAW_NUMBERS
_DTYPE_OF_KIND = {"int64": "int64", "bool": "int64", "float32": "float32"}


class Survey:
    """The facts of one pass. `choices` changes if a key turns out to be stored as a wrong kind."""

    def __init__(self, choices: Choices) -> None:
        self.choices, self.rows = choices, 0
        self.facts: dict[str, Facts] = {}
        self.notes: dict[tuple[str, str], str] = {}
        self._stored_as: dict[str, set[str]] = defaultdict(set)
        self._nans: dict[str, Facts] = {}

    def add(self, batch: Batch) -> None:
        self.rows += batch.size
        for subject, note in batch.notes.items():
            self.notes.setdefault(subject, note)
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
        if batch.has_open_keys and len(self._stored_as) > MAX_KEYS:
            parents = Counter(key.rpartition("/")[0] for key in self._stored_as)
            raise too_many_keys(batch.place(batch.all_rows()), parents.most_common(1)[0][0])

    def warnings(self) -> list[str]:
        """What was lost or is in doubt, once for a key and subject."""
        notes, choices = list(self.notes.values()), self.choices
        notes += [own[1] for key, facts in self.facts.items() if (own := _doubt_about(key, facts))]
        for key in sorted(choices.nan_is_null):
            notes.append(f"column {key!r} has NaN among other values, which is taken for a null.")
        names = {
            "/".join(key.split("/")[:n]) for key in self._stored_as for n in range(1, MAX_DEPTH)
        }
        for name in dict.fromkeys([*(choices.columns or ()), *choices.types]):
            if name not in names:
                notes.append(f"no row has a value for the column {name!r}. Check its spelling.")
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
            remark = f"  # {ascii(unit)[1:-1]}" if unit else ""
            lines.append(f"    {key_source(key)}: {source_of(spec)},{remark}")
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


def _doubt_about(key: str, facts: Facts) -> tuple[bool, str] | None:
    """For a column of text that is mostly numbers: whether to refuse it, and the message."""
    given, alike, odd = facts.cells
    if not odd or alike * 2 <= given:
        return None
    as_text = f"If it is text, say so with {option(key, 'text')}."
    if re.search(r"has '[-+]?\d+'$", odd):
        as_numbers = f"For numbers, pass {option(key, 'float64')}, or int64 there."
        return False, f"column {key!r} is kept as text, because {odd}. {as_numbers} {as_text}"
    if alike < given:
        return False, f"column {key!r} is mostly numbers, but is text because {odd}. {as_text}"
    return True, (
        f"{odd} in the column {key!r}, which can be read in several ways. Save the numbers without "
        f"grouping or symbols, and name a decimal comma with --decimal , (decimal=','). {as_text}"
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
    cells = old.cells[0] + new.cells[0], old.cells[1] + new.cells[1], old.cells[2] or new.cells[2]
    rows, modes = old.rows + new.rows, old.modes | new.modes
    return old._replace(fits=fits, rows=rows, sizes=sizes, modes=modes, cells=cells)


def _described(facts: Facts) -> str:
    if facts.kind in ("array", "tensor"):
        return f"{facts.unit} arrays of {len(facts.sizes)} dimension(s)"
    what = "images" if facts.modes - {""} else facts.unit or facts.kind
    return "lists of " * len(facts.sizes) + what


def _spec(facts: Facts, is_in_all: bool) -> Any:
    shape = tuple(low if low == high and low else -1 for low, high in facts.sizes)
    if facts.kind == "tensor" and is_in_all:
        return SerializedTensor(shape, facts.unit)
    if facts.kind == "array":
        return RawArray(shape if is_in_all else (-1, *shape[1:]), facts.unit)
    is_fixed = is_in_all and -1 not in shape
    if facts.kind in RAW_NUMBERS:
        return RawArray(shape if is_fixed else (-1,), facts.kind)
    if is_fixed and not shape and facts.modes and "" not in facts.modes:
        return _image_spec(facts.modes)
    dtype = _DTYPE_OF_KIND.get(facts.kind, "bytes")
    return FixedLen(shape, dtype) if is_fixed else VarLen(dtype)


def _image_spec(modes: frozenset[str]) -> EncodedImage:
    if modes <= {"L", "1"}:
        return EncodedImage(1)
    if modes <= {"L", "P"}:  # As masks are: the indexes, not the colours.
        return EncodedImage(0, like="pillow")
    if modes <= {"L", "I", "I;16"}:
        return EncodedImage(0, "uint16", like="pillow")
    return EncodedImage(4 if modes <= {"LA", "RGBA"} else 3)


def source_of(spec: Any) -> str:
    """The shortest call that makes a spec."""
    given = [
        f'"{value}"' if isinstance(value := getattr(spec, own.name), str) else repr(value)
        for own in dataclasses.fields(spec)
    ]
    while given[-1] in ("None", '"tensorflow"') or (
        type(spec) is EncodedImage and given[-1] == '"uint8"'
    ):
        given.pop()
    return f"{type(spec).__name__}({', '.join(given)})"
