"""Loading a Hugging Face tokenizer, and finding the tokens that start and end a document.

The `tokenizers` package is optional, and is imported only when a tokenizer is loaded. Where a
function takes a tokenizer and a `name`, the name is what messages call it.
"""

from __future__ import annotations

import json
import os
import pathlib
from typing import TYPE_CHECKING, Any

from tfbridge.errors import ArgumentError

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_FILE_NAME = "tokenizer.json"
_USUAL_END_TOKENS = "<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]"
_PROBED_TOKENS = 8


def read_tokenizer_json(name: str) -> str:
    """Return the text of a tokenizer.json, given its path, its folder or a Hugging Face name."""
    _import_tokenizers()  # It brings huggingface_hub.
    path = os.path.expanduser(name)
    if os.path.isdir(path):
        path = os.path.join(path, _FILE_NAME)
    try:
        if not (os.path.exists(path) or path.lower().endswith(".json")):
            from huggingface_hub import hf_hub_download

            path = hf_hub_download(name, _FILE_NAME)
        data = pathlib.Path(path).read_bytes()
        return data.decode(json.detect_encoding(data))
    except Exception as error:  # The hub's errors have no common base.
        raise _loading_error(name, error) from None


def load_tokenizer(tokenizer_json: str, name: str) -> Tokenizer:
    """Load a tokenizer, and turn off any truncation or padding that it was saved with."""
    tokenizers = _import_tokenizers()
    try:
        loaded = tokenizers.Tokenizer.from_str(tokenizer_json)
        tokenizer: Tokenizer = _disable_truncation_and_padding(loaded)
    except Exception as error:  # The library raises nothing more specific.
        raise _loading_error(name, error) from None
    return tokenizer


def find_start_ids(tokenizer: Tokenizer, name: str, bos_token: str | None) -> list[int]:
    """Return the ids to put before each document.

    A `bos_token` of None means those that the tokenizer adds itself, if any, and "auto" demands
    that it adds some. "" means none.
    """
    if bos_token is None:
        return _find_default_start_ids(tokenizer)
    if not bos_token:
        return []
    if bos_token == "auto":
        if ids := _find_default_start_ids(tokenizer):
            return ids
        problem = "no start token of its own"
    else:
        token_id = tokenizer.token_to_id(bos_token)
        if token_id is not None:
            return [token_id]
        problem = f"no token {bos_token!r}"
    raise ArgumentError(
        f"the tokenizer {name} has {problem}. Name the token that starts a document with "
        "--bos-token (bos_token= in Python), or leave that out."
    )


def find_end_ids(tokenizer: Tokenizer, name: str, eos_token: str | None) -> list[int]:
    """Return the ids to put after each document: one, or none if `eos_token` is "".

    With None, the vocabulary must have exactly one of the usual end tokens.
    """
    if eos_token == "":
        return []
    if eos_token is None:
        candidates = list(_USUAL_END_TOKENS)
        problem = "no one usual end token"
    else:
        candidates = [eos_token]
        problem = f"no token {eos_token!r}"
    ids = [token_id for token_id in map(tokenizer.token_to_id, candidates) if token_id is not None]
    if len(ids) != 1:
        raise ArgumentError(
            f"the tokenizer {name} has {problem}. Name the token that ends a document with "
            '--eos-token (eos_token= in Python), or give "" for none.'
        )
    return ids


def _import_tokenizers() -> Any:
    try:
        import tokenizers
    except ImportError:
        raise ArgumentError("a tokenizer needs a package: pip install tokenizers") from None
    return tokenizers


def _loading_error(name: str, error: Exception) -> ArgumentError:
    problem = " ".join(str(error).split())[:300]
    return ArgumentError(
        f"cannot load the tokenizer {name} ({problem}). Give a tokenizer.json, or a Hugging Face "
        "name such as openai-community/gpt2."
    )


def _disable_truncation_and_padding(tokenizer: Any) -> Any:
    """Return a tokenizer for whole texts. The way to get one differs between releases."""
    if hasattr(tokenizer, "compile"):  # tokenizers 1.0 and later.
        tokenizer.truncation = None
        tokenizer.padding = None
        return tokenizer.compile()
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _find_default_start_ids(tokenizer: Tokenizer) -> list[int]:
    """Return the ids that the tokenizer itself puts before a text."""
    # A small vocabulary may lack "a", so its first few tokens are tried too.
    probes = ["a"]
    for token_id in range(_PROBED_TOKENS):
        if token := tokenizer.id_to_token(token_id):
            probes.append(token)
    return max((_find_ids_before(tokenizer, probe) for probe in probes), key=len)


def _find_ids_before(tokenizer: Tokenizer, text: str) -> list[int]:
    """Return the special ids that the tokenizer puts before this text."""
    try:
        text_ids = tokenizer.encode(text, add_special_tokens=False).ids
    except Exception:  # The vocabulary has neither this word nor a token for unknown ones.
        return []
    all_ids: list[int] = tokenizer.encode(text).ids
    for start in range(len(all_ids)):
        if all_ids[start : start + len(text_ids)] == text_ids:
            return all_ids[:start]
    return []
