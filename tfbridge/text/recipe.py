"""`Tokens`: the recipe for records of token ids or of text."""

from __future__ import annotations

import os
from dataclasses import asdict
from typing import Any

from tfbridge.errors import ArgumentError, DefaultStr, require_int
from tfbridge.pickling import pickled_publicly, require_known_version
from tfbridge.pipeline.recipe import Decoding, Recipe, RecipeContext, build_decoding
from tfbridge.text.decoder import TokensDecoder
from tfbridge.text.features import TokensOptions, sample_stored_marks, token_parser
from tfbridge.text.old_pickles import upgrade_state
from tfbridge.text.tokenizing import DocumentTokenizer

_PICKLE_VERSION = 2  # Version 1 has no tokenizer, and opens as it is.
_DEFAULT_KEY = DefaultStr("input_ids")


@pickled_publicly
class Tokens(Recipe):
    """The recipe that turns token ids or text into `{"input_ids", "attention_mask", "labels"}`.

    Each is int64 of `seq_length`. A short record is padded on the right with `pad_id`, where the
    mask is 0 and the label is -100. Labels are not shifted.

    It obeys a record's `labels`, `position_ids`, `loss_mask`, `completion_mask`, `assistant_masks`,
    `attention_mask` and `input_mask`. The dataset's `packed()` fills each row with several records.
    See docs/language-models.md.

    Args:
        seq_length: the number of tokens in each row, or None for those of the batch's longest.
        key: the feature that holds the ids. With a `tokenizer` it holds text, and is by default
            "text".
        pad_id: the id that fills a short row.
        labels_key: the labels or the mask that alone decides which tokens are learned. Give it the
            same name as `key` to learn them all.
        eos_id: the id that ends each document of a packed row. The item then has `position_ids`,
            which restart after it, and each document's first label is -100. It has no
            `attention_mask`: given one, Hugging Face's models attend across documents.
        truncate: keep the start of a longer record. Otherwise that is an error.
        tokenizer: a Hugging Face name, a tokenizer.json or its folder, or a tokenizer object.
        eos_token: follows each text. By default the tokenizer's usual one; "" for none.
        bos_token: starts each text. By default the tokenizer's own, if it has one; "" for none.
    """

    def __init__(
        self,
        seq_length: int | None,
        *,
        key: str = _DEFAULT_KEY,
        pad_id: int = 0,
        labels_key: str | None = None,
        eos_id: int | None = None,
        truncate: bool = False,
        tokenizer: Any = None,
        eos_token: str | None = None,
        bos_token: str | None = None,
    ) -> None:
        if not isinstance(key, str):
            raise ArgumentError(f"key must be a str, not {key!r}")
        optional_names = {"labels_key": labels_key, "eos_token": eos_token, "bos_token": bos_token}
        for argument, value in optional_names.items():
            if not isinstance(value, (str, type(None))):
                raise ArgumentError(f"{argument} must be a str or None, not {value!r}")
        if isinstance(key, DefaultStr):
            key = "input_ids" if tokenizer is None else "text"
        if tokenizer is None and (eos_token, bos_token) != (None, None):
            raise ArgumentError(
                "eos_token and bos_token need a tokenizer: stored ids are taken as they are"
            )
        if tokenizer is not None and labels_key not in (None, key):
            raise ArgumentError(
                f"labels_key={labels_key!r} cannot be matched with the tokens of a text. Drop it, "
                "or store the ids beside their labels and drop the tokenizer."
            )
        tokenizer_name, tokenizer_json = _describe_tokenizer(tokenizer)
        if truncate and seq_length is None:
            raise ArgumentError("truncate needs a seq_length to cut at")
        self._options = TokensOptions(
            seq_length=None if seq_length is None else require_int("seq_length", seq_length, 1),
            key=key,
            pad_id=require_int("pad_id", pad_id),
            labels_key=labels_key,
            eos_id=None if eos_id is None else require_int("eos_id", eos_id),
            truncate=bool(truncate),
            tokenizer=tokenizer_name,
            tokenizer_json=tokenizer_json,
            eos_token=eos_token,
            bos_token=bos_token,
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


def _describe_tokenizer(tokenizer: Any) -> tuple[str | None, str | None]:
    """Return a tokenizer's name and, if it is an object, its JSON as it is now."""
    if tokenizer is None:
        return None, None
    if isinstance(tokenizer, (str, os.PathLike)):
        return os.fspath(tokenizer), None
    inner = getattr(tokenizer, "backend_tokenizer", tokenizer)  # That of transformers has one.
    if not hasattr(inner, "to_str"):
        raise ArgumentError(
            "tokenizer must be a Hugging Face name, the path of a tokenizer.json, a "
            f"tokenizers.Tokenizer or a fast one of transformers, not {type(tokenizer).__name__}"
        )
    return getattr(tokenizer, "name_or_path", "") or "object", inner.to_str()


def _load_tokenizer(options: TokensOptions) -> DocumentTokenizer | None:
    if options.tokenizer is None:
        return None
    tokenizer = DocumentTokenizer(
        options.tokenizer, options.eos_token, options.bos_token, options.tokenizer_json
    )
    _ = tokenizer.end_ids  # It raises now if there is no clear end token.
    return tokenizer


@build_decoding.register
def _build_tokens(recipe: Tokens, context: RecipeContext) -> Decoding:
    options = recipe._options
    tokenizer = _load_tokenizer(options)
    marks = sample_stored_marks(context.open_catalog(), options)
    parser = token_parser(options, marks, context.backend)
    return Decoding(TokensDecoder(parser, options, marks, tokenizer))
