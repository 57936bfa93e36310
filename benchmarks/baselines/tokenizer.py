"""The `tokenizers` library by itself, which is the peer of whatever tokenizes text."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

TOKENIZER = "openai-community/gpt2"
TOKENIZER_BATCH = 1000


def load_batch_call() -> Callable[[list[str]], list[Any]]:
    """Return the library's fastest way to tokenize a list of texts."""
    import tokenizers

    model = tokenizers.Tokenizer.from_pretrained(TOKENIZER)
    if hasattr(model, "compile"):  # tokenizers 1.0 and later.
        model = model.compile()
    encode = getattr(model, "encode_batch_fast", model.encode_batch)
    return functools.partial(encode, add_special_tokens=False)
