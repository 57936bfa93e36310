"""`Tokens`: the recipe for records of token ids."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from tfbridge.errors import ArgumentError, require_int
from tfbridge.pickling import pickled_publicly, require_known_version
from tfbridge.pipeline.recipe import Decoding, Recipe, RecipeContext, build_decoding
from tfbridge.text.decoder import TokensDecoder
from tfbridge.text.features import TokensOptions, sample_stored_marks, token_parser
from tfbridge.text.old_pickles import upgrade_state

_PICKLE_VERSION = 1


@pickled_publicly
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
        self._options = TokensOptions(
            seq_length=None if seq_length is None else require_int("seq_length", seq_length, 1),
            key=key,
            pad_id=require_int("pad_id", pad_id),
            labels_key=labels_key,
            eos_id=None if eos_id is None else require_int("eos_id", eos_id),
            truncate=bool(truncate),
        )

    def __getstate__(self) -> dict[str, Any]:
        """Return the arguments, and any attributes that the user has added."""
        attributes = dict(vars(self))
        arguments = asdict(attributes.pop("_options"))
        return {"version": _PICKLE_VERSION, "arguments": arguments, "attributes": attributes}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "version" not in state:
            state = upgrade_state(state)
        require_known_version("Tokens", state["version"], _PICKLE_VERSION)
        self._options = TokensOptions(**state["arguments"])
        vars(self).update(state["attributes"])


@build_decoding.register
def _build_tokens(recipe: Tokens, context: RecipeContext) -> Decoding:
    options = recipe._options
    marks = sample_stored_marks(context.open_catalog(), options)
    parser = token_parser(options, marks, context.backend)
    return Decoding(TokensDecoder(parser, options, marks))
