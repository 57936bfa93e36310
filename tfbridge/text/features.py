"""The features that `Tokens` reads: the ids, and the marks that records may store beside them.

A mark is a feature with a value for each token: labels, a mask, or positions.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tfbridge.backends.selection import Backend
from tfbridge.errors import FeatureError
from tfbridge.example.decode import dtype_of
from tfbridge.example.specs import Spec, VarLen
from tfbridge.features.feature_trees import LeafTree
from tfbridge.features.fields import Field, Leaf, Parsed, TensorSpec
from tfbridge.features.leaves import Variable
from tfbridge.features.schema import sample_records
from tfbridge.pipeline.field_parser import FieldParser
from tfbridge.records.sources.catalog import Catalog
from tfbridge.text.token_features import (
    ATTENTION_MASKS,
    LABELS,
    LOSS_MASKS,
    POSITIONS,
    is_document_start,
)


@dataclass(frozen=True)
class TokensOptions:
    """The arguments of `Tokens`, checked."""

    seq_length: int | None
    key: str
    pad_id: int
    labels_key: str | None
    eos_id: int | None
    truncate: bool

    @property
    def mark_keys(self) -> list[str]:
        """The features that are read beside the ids, where records have them."""
        label_keys = [LABELS, *LOSS_MASKS] if self.labels_key is None else [self.labels_key]
        keys = dict.fromkeys([*label_keys, *ATTENTION_MASKS, POSITIONS])
        return [key for key in keys if key != self.key]


class StoredMarks(NamedTuple):
    """What the first records of a dataset show about its marks."""

    float_keys: frozenset[str]
    has_positions: bool
    has_documents: bool  # Whether the positions restart within a record.


def sample_stored_marks(catalog: Catalog, options: TokensOptions) -> StoredMarks:
    """Look at the first records of some shards. Raise if a mark does not hold numbers."""
    records = sample_records(catalog, options.mark_keys)
    dtypes = {key: dtype_of(values) for record in records for key, values in record.items()}
    for key, dtype in dtypes.items():
        if dtype == "bytes" and key != options.labels_key:
            advice = "Read such records with features=, in place of Tokens."
            if key in (LABELS, *LOSS_MASKS):
                advice += f' To learn every token instead, pass labels_key="{options.key}".'
            raise FeatureError(f"feature {key!r}: expected numbers, found bytes. {advice}")
    return StoredMarks(
        float_keys=frozenset(key for key, dtype in dtypes.items() if dtype == "float32"),
        has_positions=POSITIONS in dtypes,
        has_documents=any(map(_has_documents, records)),
    )


def token_parser(options: TokensOptions, marks: StoredMarks, backend: Backend) -> FieldParser:
    """Return the parser of the leaves "ids", "marks" and, if `labels_key` is given, "labels"."""
    dtypes = {key: "float32" if key in marks.float_keys else "int64" for key in options.mark_keys}
    leaves: dict[str, Leaf] = {"ids": _RequiredIds(options.key, "int64")}
    if options.labels_key in dtypes:
        leaves["labels"] = _RequiredLabels(options.labels_key, dtypes.pop(options.labels_key))
    leaves["marks"] = _OptionalMarks(options.key, tuple(dtypes.items()))
    return FieldParser(LeafTree(leaves), backend)


def _has_documents(record: Mapping[str, Any]) -> bool:
    """Return whether a record's positions restart, other than in its padding."""
    positions = record.get(POSITIONS, np.empty(0))
    for key in ATTENTION_MASKS:
        if len(record.get(key, ())) == len(positions) > 0:
            return bool(is_document_start(positions[record[key] != 0]).any())
    return bool(is_document_start(positions).any())


class _RequiredIds(Variable):
    expected = "token ids"
    argument = "key"

    def read(self, parsed: Parsed) -> Field:
        is_present = parsed.columns[self.key].present
        if not is_present.all():
            problem = (
                f"expected {self.expected}, found the key absent or unset. Name the right one "
                f"with {self.argument}=."
            )
            raise self.missing_key_error(parsed, int(is_present.argmin()), problem)
        return super().read(parsed)


class _RequiredLabels(_RequiredIds):
    expected = "labels"
    argument = "labels_key"


@dataclass(frozen=True)
class _OptionalMarks(Leaf):
    """Reads all the marks that most records lack. It is one leaf, because each leaf costs time.

    The `data` of its field is a dict, with a field for each mark that the batch holds.
    """

    key: str
    dtypes: tuple[tuple[str, str], ...]
    form = TensorSpec("int64")

    @property
    def specs(self) -> Mapping[str, Spec]:
        return {key: VarLen(dtype) for key, dtype in self.dtypes}

    def read(self, parsed: Parsed) -> Field:
        fields = {}
        for key, _ in self.dtypes:
            column = parsed.columns[key]
            if len(column.values):
                fields[key] = Field(column.values, (column.lengths,))
        return Field(np.empty(0), data=fields)
