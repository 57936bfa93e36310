"""The recipe for token windows."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfbridge.arrays import Array, Ints, UInts, objects, runs
from tfbridge.backends.selection import Backend
from tfbridge.errors import ArgumentError, FeatureError, RowError, require_int
from tfbridge.example.decode import dtype_of
from tfbridge.example.specs import Spec, VarLen
from tfbridge.features.fields import Field, Form, Leaf, Parsed
from tfbridge.features.leaves import Variable
from tfbridge.recipes import token_marks
from tfbridge.recipes.recipe import Output, Recipe
from tfbridge.recipes.token_marks import (
    ATTENTION_MASKS,
    IGNORED_LABEL,
    LABELS,
    LOSS_MASKS,
    POSITIONS,
    Tokenized,
)


class _Ids(Variable):
    expected, argument = "token ids", "key"

    def read(self, parsed: Parsed) -> Field:
        if not (present := parsed.columns[self.key].present).all():
            problem = f"found the key absent or unset. Name the right one with {self.argument}=."
            raise self.absence(
                parsed, int(present.argmin()), f"expected {self.expected}, {problem}"
            )
        return super().read(parsed)


class _Labels(_Ids):
    expected, argument = "labels", "labels_key"


@dataclass(frozen=True)
class _Optional(Leaf):
    """The features that most records lack. One leaf reads them all, as each leaf costs time.

    The `data` of its field has a field for each of them that the batch holds.
    """

    key: str
    dtypes: tuple[tuple[str, str], ...]
    form = Form("int64")

    @property
    def specs(self) -> Mapping[str, Spec]:
        return {key: VarLen(dtype) for key, dtype in self.dtypes}

    def read(self, parsed: Parsed) -> Field:
        found = {}
        for key, _ in self.dtypes:
            column = parsed.columns[key]
            if len(column.values):
                found[key] = Field(column.values, (column.lengths,))
        return Field(np.empty(0), data=found)


class Tokens(Recipe):
    """The recipe that turns a record of token ids into `{"input_ids", "attention_mask", "labels"}`.

    Each is int64 of `seq_length`. A short record is padded on the right with `pad_id`, where the
    mask is 0 and the label is -100. Labels are not shifted.

    It obeys a record's `labels`, `position_ids`, `loss_mask`, `completion_mask`, `assistant_masks`,
    `attention_mask` and `input_mask`. See docs/language-models.md.

    Args:
        seq_length: the number of tokens in each row, or None for those of the batch's longest.
        key: the feature that holds the ids.
        pad_id: the id that fills a short row.
        labels_key: the labels or the mask that alone decides which tokens are learned. Give it the
            same name as `key` to learn them all.
        eos_id: the id that ends each document of a packed row. The item then has `position_ids`,
            which restart after it, and each document's first label is -100. It has no
            `attention_mask`: given one, Hugging Face's models attend across documents.
        truncate: keep the start of a longer record. Otherwise that is an error.
    """

    _decodes_images = False
    # For pickles that are older than these options.
    _labels_key: str | None = None
    _eos_id: int | None = None
    _truncates = False
    # What a dataset's first records showed.
    _float_keys: frozenset[str] = frozenset()
    _has_positions = False
    _has_documents = False  # Whether those positions restart.

    def __init__(
        self,
        seq_length: int | None,
        *,
        key: str = "input_ids",
        pad_id: int = 0,
        labels_key: str | None = None,
        eos_id: int | None = None,
        truncate: bool = False,
    ) -> None:
        if not isinstance(key, str):
            raise ArgumentError(f"key must be a str, not {key!r}")
        if not isinstance(labels_key, (str, type(None))):
            raise ArgumentError(f"labels_key must be a str or None, not {labels_key!r}")
        if truncate and seq_length is None:
            raise ArgumentError("truncate needs a seq_length to cut at")
        self._length = None if seq_length is None else require_int("seq_length", seq_length, 1)
        self._key, self._pad_id = key, require_int("pad_id", pad_id)
        self._labels_key, self._truncates = labels_key, bool(truncate)
        self._eos_id = None if eos_id is None else require_int("eos_id", eos_id)

    @property
    def _is_packed(self) -> bool:
        return self._eos_id is not None or self._has_documents

    @property
    def _paddings(self) -> dict[str, int]:
        """The names of the outputs, and what fills a short row of each."""
        paddings = {"input_ids": self._pad_id}
        if not self._is_packed:
            paddings["attention_mask"] = 0
        if self._is_packed or self._has_positions:
            paddings[POSITIONS] = 0
        return {**paddings, LABELS: IGNORED_LABEL}

    @property
    def _marks_keys(self) -> list[str]:
        """The features that it reads beside the ids."""
        learned = [LABELS, *LOSS_MASKS] if self._labels_key is None else [self._labels_key]
        keys = dict.fromkeys([*learned, *ATTENTION_MASKS, POSITIONS])
        return [key for key in keys if key != self._key]

    def _leaves(self) -> dict[str, Leaf]:
        leaves: dict[str, Leaf] = {"ids": _Ids(self._key, "int64")}
        dtypes = {
            key: "float32" if key in self._float_keys else "int64" for key in self._marks_keys
        }
        if self._labels_key in dtypes:
            leaves[LABELS] = _Labels(self._labels_key, dtypes.pop(self._labels_key))
        return {**leaves, "optional": _Optional(self._key, tuple(dtypes.items()))}

    def _for_records(self, sample: Callable[[Sequence[str]], list[dict[str, Any]]]) -> Tokens:
        records = sample(self._marks_keys)
        dtypes = {key: dtype_of(values) for record in records for key, values in record.items()}
        for key, dtype in dtypes.items():
            if dtype == "bytes" and key != self._labels_key:
                advice = "Read such records with features=, in place of Tokens."
                if key in (LABELS, *LOSS_MASKS):
                    advice += f' To learn every token instead, pass labels_key="{self._key}".'
                raise FeatureError(f"feature {key!r}: expected numbers, found bytes. {advice}")
        recipe = copy.copy(self)
        recipe._float_keys = frozenset(key for key in dtypes if dtypes[key] == "float32")
        recipe._has_positions = POSITIONS in dtypes
        recipe._has_documents = any(map(_has_documents, records))
        return recipe

    def _item_keys(self) -> tuple[str, ...]:
        return tuple(self._paddings)

    def _is_random(self) -> bool:
        return False

    def _kernels(self, backend: Backend) -> Any:
        return None if self._eos_id is None else backend.positions()

    def _outputs(self) -> Sequence[Output]:
        if self._length is None:
            return [Output((), "object", padding) for padding in self._paddings.values()]
        return [Output((self._length,), "int64")] * len(self._paddings)

    def _layout(self) -> Hashable:
        return super()._layout(), tuple(self._paddings)

    def _assemble(self, tensors: Sequence[Any]) -> Any:
        return dict(zip(self._paddings, tensors))

    def _fill(
        self,
        outputs: Sequence[Array],
        fields: Mapping[str, Field],
        seeds: UInts,
        pixels: Any,
    ) -> None:
        # A dataset that version 0.1 pickled does not read the optional features.
        marks = fields["optional"].data if "optional" in fields else {}
        if LABELS in fields:
            marks[self._labels_key] = fields[LABELS]
        tokens = token_marks.read_tokens(fields["ids"], marks, self._labels_key)
        if self._is_packed and tokens.attention is not None:  # There is no mask to hide padding.
            tokens = tokens.where(tokens.is_text())
        tokens = self._fitted(tokens)
        is_full = self._length is not None and len(tokens.ids) == outputs[0].size
        # Without padding, the tokens of all rows lie end to end in the outputs too.
        flat = [output.reshape(-1) if is_full else np.empty_like(tokens.ids) for output in outputs]
        self._write(dict(zip(self._paddings, flat)), tokens, pixels)
        if self._length is None:
            for output, values in zip(outputs, flat):
                output[:] = objects(runs(values, tokens.lengths))
        elif not is_full:
            is_token = np.arange(self._length) < tokens.lengths[:, None]
            for output, values, padding in zip(outputs, flat, self._paddings.values()):
                output[...] = padding
                output[is_token] = values

    def _write(self, flat: Mapping[str, Ints], tokens: Tokenized, write_positions: Any) -> None:
        """Fill each output for all tokens, end to end. `write_positions` is the backend's."""
        ids, labels = flat["input_ids"], flat[LABELS]
        ids[...] = tokens.ids
        labels[...] = tokens.labels
        if not self._is_packed:
            flat["attention_mask"][...] = 1 if tokens.attention is None else tokens.attention
        if self._eos_id is not None:
            positions = flat[POSITIONS]
            lengths = np.array(tokens.lengths)
            write_positions(ids, lengths, self._eos_id, IGNORED_LABEL, positions, labels)
            if tokens.positions is not None:
                tokens.refuse(
                    (tokens.positions >= 0) & (tokens.positions != positions),
                    f"the stored {POSITIONS!r} and eos_id={self._eos_id} start documents at "
                    "different tokens. Drop eos_id to use the stored ones.",
                )
        elif self._has_positions or tokens.positions is not None:
            positions = self._stored_positions(tokens)
            if self._has_positions:
                flat[POSITIONS][...] = positions
            if self._is_packed:
                labels[positions == 0] = IGNORED_LABEL

    def _stored_positions(self, tokens: Tokenized) -> Ints:
        """Return each token's position, or raise if the outputs cannot express it."""
        places = tokens.places()
        if tokens.positions is None:
            return places
        positions = np.where(tokens.positions < 0, places, tokens.positions)
        is_text = tokens.is_text()
        is_lost = is_text & (positions != places) & (not self._has_positions)
        if not self._is_packed:
            follows_text = is_text[1:] & is_text[:-1] & (places[1:] > 0)
            is_lost[1:] |= follows_text & token_marks.restarts(positions)
        tokens.refuse(
            is_lost,
            f"the {POSITIONS!r} of this record are unlike those of the first records, which decide "
            "the form of a batch. Write the records so that one like this comes first, or read "
            "them with features=, in place of Tokens.",
        )
        return positions

    def _fitted(self, tokens: Tokenized) -> Tokenized:
        """Return the rows, none too long."""
        if self._length is None or not (is_long := tokens.lengths > self._length).any():
            return tokens
        if not self._truncates:
            row = int(is_long.argmax())
            problem = f"at most {self._length} tokens, found {tokens.lengths[row]}"
            advice = "Raise seq_length, or pass truncate=True."
            raise RowError(
                row, FeatureError(f"feature {self._key!r}: expected {problem}. {advice}")
            )
        return tokens.where(tokens.places() < self._length)


def _has_documents(record: Mapping[str, Any]) -> bool:
    """Return whether a sampled record's positions restart, other than in its padding."""
    positions = record.get(POSITIONS, np.empty(0))
    for key in ATTENTION_MASKS:
        if len(record.get(key, ())) == len(positions) > 0:
            return bool(token_marks.restarts(positions[record[key] != 0]).any())
    return bool(token_marks.restarts(positions).any())
