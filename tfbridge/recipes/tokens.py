"""The recipe for token windows."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from tfbridge.arrays import Array, Ints, UInts, bounds, objects, runs
from tfbridge.backends.selection import Backend
from tfbridge.errors import ArgumentError, FeatureError, RowError, require_int
from tfbridge.features.fields import Field, Leaf, Parsed
from tfbridge.features.leaves import Variable
from tfbridge.recipes.recipe import Output, Recipe

_IGNORED_LABEL = -100  # PyTorch's cross_entropy skips it by default.


class _Ids(Variable):
    expected, argument = "token ids", "key"

    def read(self, parsed: Parsed) -> Field:
        if not (present := parsed.columns[self.key].present).all():
            problem = f"found the key absent or unset. Name the right one with {self.argument}=."
            raise self.misfit(int(present.argmin()), (), f"expected {self.expected}, {problem}")
        return super().read(parsed)


class _Labels(_Ids):
    expected, argument = "labels", "labels_key"


class Tokens(Recipe):
    """The recipe that turns a record of token ids into `{"input_ids", "attention_mask", "labels"}`.

    Each is int64 of `seq_length`. A short record is padded on the right with `pad_id`, where the
    mask is 0 and the label is -100. Labels are not shifted.

    Args:
        seq_length: the number of tokens in each row, or None for those of the batch's longest.
        key: the feature that holds the ids.
        pad_id: the id that fills a short row.
        labels_key: the feature that holds a label for each id. By default the ids are the labels.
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
    def _paddings(self) -> dict[str, int]:
        """The names of the outputs, and what fills a short row of each."""
        if self._eos_id is None:
            return {"input_ids": self._pad_id, "attention_mask": 0, "labels": _IGNORED_LABEL}
        return {"input_ids": self._pad_id, "position_ids": 0, "labels": _IGNORED_LABEL}

    def _leaves(self) -> dict[str, Leaf]:
        labels = {} if self._labels_key is None else {"labels": _Labels(self._labels_key, "int64")}
        return {"ids": _Ids(self._key, "int64"), **labels}

    def _warn_of_ignored(self, sampled: Callable[[Sequence[str]], Mapping[str, list[Any]]]) -> None:
        unread = {"attention_mask", *["labels"] * (self._labels_key is None)} - {self._key}
        found = sampled(sorted(unread))
        if "labels" in found:
            warnings.warn(
                "the records hold 'labels', which Tokens ignores, so the model would learn every "
                'token, prompts included. Pass labels_key="labels" to use a label for each token, '
                f"or labels_key={self._key!r} to learn them all. Read other labels with features=.",
                stacklevel=4,
            )
        # One that is all ones is the same as ours.
        if any(np.any(np.asarray(mask) != 1) for mask in found.get("attention_mask", ())):
            warnings.warn(
                "the records hold an 'attention_mask' that hides tokens, which Tokens ignores, so "
                "stored padding would count as text. Store the ids without padding, or read the "
                "ids, labels and mask as they are with features=, in place of Tokens.",
                stacklevel=4,
            )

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
        stored_ids, stored_labels, lengths = self._fitted(fields)
        is_full = self._length is not None and len(stored_ids) == outputs[0].size
        # Without padding, the tokens of all rows lie end to end in the outputs too.
        flat = [own.reshape(-1) if is_full else np.empty_like(stored_ids) for own in outputs]
        ids, marks, labels = flat
        ids[...], labels[...] = stored_ids, stored_labels
        if self._eos_id is None:
            marks[...] = 1
        else:
            pixels(ids, np.array(lengths), self._eos_id, _IGNORED_LABEL, marks, labels)
        if self._length is None:
            for output, values in zip(outputs, flat):
                output[:] = objects(runs(values, lengths))
        elif not is_full:
            is_token = np.arange(self._length) < lengths[:, None]
            for output, values, padding in zip(outputs, flat, self._paddings.values()):
                output[...] = padding
                output[is_token] = values

    def _fitted(self, fields: Mapping[str, Field]) -> tuple[Ints, Ints, Ints]:
        """The ids and labels of all rows, end to end, and the rows' lengths, none too long."""
        ids, (lengths,), _ = fields["ids"]
        labels, (counts,), _ = fields.get("labels", fields["ids"])
        if counts is not lengths and (differs := counts != lengths).any():
            row = int(differs.argmax())
            problem = f"a label for each of {lengths[row]} tokens, found {counts[row]}"
            advice = "Read other labels with features=, in place of Tokens."
            error = FeatureError(f"feature {self._labels_key!r}: expected {problem}. {advice}")
            raise RowError(row, error)
        if self._length is None or not (is_long := lengths > self._length).any():
            return ids, labels, lengths
        if not self._truncates:
            row = int(is_long.argmax())
            problem = f"at most {self._length} tokens, found {lengths[row]}"
            advice = "Raise seq_length, or pass truncate=True."
            raise RowError(
                row, FeatureError(f"feature {self._key!r}: expected {problem}. {advice}")
            )
        kept = np.minimum(lengths, self._length)
        places = np.arange(kept.sum()) + np.repeat(bounds(lengths)[:-1] - bounds(kept)[:-1], kept)
        return ids[places], labels[places], kept
