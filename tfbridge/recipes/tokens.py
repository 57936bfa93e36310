"""The recipe for token windows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfbridge.backends.interface import Column, Pixels
from tfbridge.errors import ArgumentError, FeatureError, RowError, require_int
from tfbridge.example.specs import Spec, VarLen
from tfbridge.recipes.recipe import Output, Recipe

_IGNORED_LABEL = -100  # PyTorch's cross_entropy skips it by default.
_NAMES = "input_ids", "attention_mask", "labels"


class Tokens(Recipe):
    """Turns a record of token ids into `{"input_ids", "attention_mask", "labels"}`.

    Each is int64 of `seq_length`. A short record is padded on the right with `pad_id`, where the
    mask is 0 and the label is -100. Labels are not shifted. A longer record is an error.
    """

    _decodes_images = False

    def __init__(self, seq_length: int, *, key: str = "input_ids", pad_id: int = 0) -> None:
        if not isinstance(key, str):
            raise ArgumentError(f"key must be a str, not {key!r}")
        self._length = require_int("seq_length", seq_length, 1)
        self._key, self._pad_id = key, require_int("pad_id", pad_id)

    def _features(self) -> dict[str, Spec]:
        return {self._key: VarLen("int64")}

    def _outputs(self) -> Sequence[Output]:
        return [Output((self._length,), "int64")] * len(_NAMES)

    def _assemble(self, tensors: Sequence[Any]) -> Any:
        return dict(zip(_NAMES, tensors))

    def _fill(
        self,
        outputs: Sequence[NDArray[Any]],
        data: memoryview,
        columns: dict[str, Column],
        seeds: NDArray[np.uint64],
        pixels: Pixels,
    ) -> None:
        _, values, lengths, present, _ = columns[self._key]
        unfit = ~present | (lengths > self._length)
        if unfit.any():
            row = int(unfit.argmax())
            problem = (
                f"at most {self._length} tokens, found {lengths[row]}. Raise seq_length."
                if present[row]
                else "token ids, found the key absent or unset. Name the right one with key=."
            )
            raise RowError(row, FeatureError(f"feature {self._key!r}: expected {problem}"))
        ids, mask, labels = outputs
        if len(values) == ids.size:
            ids[...] = labels[...] = values.reshape(ids.shape)
            mask[...] = 1
            return
        is_token = np.arange(self._length) < lengths[:, None]
        ids[...], mask[...], labels[...] = self._pad_id, is_token, _IGNORED_LABEL
        ids[is_token] = labels[is_token] = values
