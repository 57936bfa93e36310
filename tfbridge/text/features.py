"""The features that `Tokens` reads: text, or ids and the marks that may be stored beside them.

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
from tfbridge.features.groups import Fields
from tfbridge.features.leaves import Variable
from tfbridge.features.schema import sample_records
from tfbridge.pipeline.field_parser import FieldParser
from tfbridge.records.sources.catalog import Catalog
from tfbridge.text.stored_text import StoredText
from tfbridge.text.token_features import (
    ATTENTION_MASKS,
    LABELS,
    LOSS_MASKS,
    POSITIONS,
    Tokenized,
    is_document_start,
    read_tokens,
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
    tokenizer: str | None = None  # Its name or path.
    tokenizer_json: str | None = None  # Only for one that was given as an object.
    eos_token: str | None = None
    bos_token: str | None = None

    @property
    def dtype(self) -> str:
        """The stored dtype of `key`."""
        return "int64" if self.tokenizer is None else "bytes"

    @property
    def dtype_advice(self) -> str:
        """The end of the error for a `key` that has another dtype."""
        if self.tokenizer is None:
            return (
                "name another key in the recipe. For text, give it a tokenizer. For an array's "
                "bytes, read them with RawArray, and give that dataset to write_records with "
                f"types={{{self.key!r}: 'int64'}}."
            )
        return "name another key in the recipe. For stored ids, drop its tokenizer."

    @property
    def mark_keys(self) -> list[str]:
        """The features that are read beside the ids, where records have them."""
        if self.tokenizer is not None:
            return []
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
    if options.tokenizer is not None:
        _refuse_labels_beside_text(catalog, options)
        return StoredMarks(frozenset(), has_positions=False, has_documents=False)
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
    """Return the parser of the leaves "ids", "marks" and, if `labels_key` is given, "labels".

    With a tokenizer, the only leaf is "text".
    """
    if options.tokenizer is not None:
        return FieldParser(LeafTree({"text": _RequiredText(options.key, "bytes")}), backend)
    dtypes = {key: "float32" if key in marks.float_keys else "int64" for key in options.mark_keys}
    leaves: dict[str, Leaf] = {"ids": _RequiredIds(options.key, "int64")}
    if options.labels_key in dtypes:
        leaves["labels"] = _RequiredLabels(options.labels_key, dtypes.pop(options.labels_key))
    leaves["marks"] = _OptionalMarks(options.key, tuple(dtypes.items()))
    return FieldParser(LeafTree(leaves), backend)


def read_stored_tokens(parser: FieldParser, fields: Fields, labels_key: str | None) -> Tokenized:
    """Combine the ids with their marks, given the fields from a `token_parser`."""
    leaves = parser.tree.tree
    marks = fields[leaves["marks"]].data
    if "labels" in leaves:
        marks[labels_key] = fields[leaves["labels"]]
    return read_tokens(fields[leaves["ids"]], marks, labels_key)


def read_stored_text(parser: FieldParser, fields: Fields) -> StoredText:
    """Return the documents, given the fields from the `token_parser` of a tokenizer."""
    leaf = parser.tree.tree["text"]
    return StoredText.of(leaf.key, fields[leaf])


def _refuse_labels_beside_text(catalog: Catalog, options: TokensOptions) -> None:
    """Raise if records say which of their stored ids to learn, which new tokens cannot obey."""
    if options.labels_key is not None:
        return
    for record in sample_records(catalog, [LABELS, *LOSS_MASKS]):
        for key, values in record.items():
            if len(values) > 1 and dtype_of(values) != "bytes":
                raise FeatureError(
                    f"the records have {key!r}, which cannot be matched with the tokens of a text. "
                    "To obey it, read the stored ids, without a tokenizer. To learn all of the "
                    f'text, pass labels_key="{options.key}".'
                )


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
        self._require_present(parsed)
        return super().read(parsed)

    def _require_present(self, parsed: Parsed) -> None:
        is_present = parsed.columns[self.key].present
        if not is_present.all():
            problem = (
                f"expected {self.expected}, found the key absent or unset. Name the right one "
                f"with {self.argument}=."
            )
            raise self.missing_key_error(parsed, int(is_present.argmin()), problem)


class _RequiredText(_RequiredIds):
    """Reads text without copying it: its field has spans of its `data`."""

    expected = "text"

    def read(self, parsed: Parsed) -> Field:
        self._require_present(parsed)
        column = parsed.columns[self.key]
        return Field(column.values, (column.lengths,), parsed.data)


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
