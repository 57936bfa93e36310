"""The recipe for token windows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfbridge.arrays import Array, UInts
from tfbridge.errors import ArgumentError, FeatureError, RowError, require_int
from tfbridge.features.fields import Field, Leaf, Parsed
from tfbridge.features.leaves import Variable
from tfbridge.recipes.recipe import Output, Recipe

_IGNORED_LABEL = -100  # PyTorch's cross_entropy skips it by default.
_NAMES = "input_ids", "attention_mask", "labels"


class _Ids(Variable):
    def read(self, parsed: Parsed) -> Field:
        if not (present := parsed.columns[self.key].present).all():
            problem = "found the key absent or unset. Name the right one with key=."
            raise self.misfit(int(present.argmin()), (), f"expected token ids, {problem}")
        return super().read(parsed)


class Tokens(Recipe):
    """The recipe that turns a record of token ids into `{"input_ids", "attention_mask", "labels"}`.

    Each is int64 of `seq_length`. A short record is padded on the right with `pad_id`, where the
    mask is 0 and the label is -100. Labels are not shifted. A longer record is an error.

    Args:
        seq_length: the number of tokens in each row.
        key: the feature that holds the ids.
        pad_id: the id that fills a short row.
    """

    _decodes_images = False

    def __init__(self, seq_length: int, *, key: str = "input_ids", pad_id: int = 0) -> None:
        if not isinstance(key, str):
            raise ArgumentError(f"key must be a str, not {key!r}")
        self._length = require_int("seq_length", seq_length, 1)
        self._key, self._pad_id = key, require_int("pad_id", pad_id)

    def _leaves(self) -> dict[str, Leaf]:
        return {"ids": _Ids(self._key, "int64")}

    def _outputs(self) -> Sequence[Output]:
        return [Output((self._length,), "int64")] * len(_NAMES)

    def _assemble(self, tensors: Sequence[Any]) -> Any:
        return dict(zip(_NAMES, tensors))

    def _fill(
        self,
        outputs: Sequence[Array],
        fields: Mapping[str, Field],
        seeds: UInts,
        pixels: Any,
    ) -> None:
        values, (lengths,), _ = fields["ids"]
        if (is_long := lengths > self._length).any():
            row = int(is_long.argmax())
            problem = f"at most {self._length} tokens, found {lengths[row]}. Raise seq_length."
            raise RowError(row, FeatureError(f"feature {self._key!r}: expected {problem}"))
        ids, mask, labels = outputs
        if len(values) == ids.size:
            ids[...] = labels[...] = values.reshape(ids.shape)
            mask[...] = 1
            return
        is_token = np.arange(self._length) < lengths[:, None]
        ids[...], mask[...], labels[...] = self._pad_id, is_token, _IGNORED_LABEL
        ids[is_token] = labels[is_token] = values
