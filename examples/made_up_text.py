"""Make up a language and a tokenizer for it, so that the examples need no download."""

from __future__ import annotations

import json
import random
from pathlib import Path

from tfbridge import RecordWriter

WORDS = [consonant + vowel for consonant in "bdgklmnprstv" for vowel in "aeiou"]
VOCABULARY = ["<|endoftext|>", "<unk>", *WORDS]


def write_tokenizer(path: Path) -> None:
    """Write a tokenizer.json that has a token for each word."""
    ids = {token: number for number, token in enumerate(VOCABULARY)}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": ids, "unk_token": "<unk>"},
    }
    path.write_text(json.dumps(tokenizer))


def write_documents(path: Path, lengths: list[int], rng: random.Random) -> None:
    """Write a record of "text" for each number of words. A word has just two that can follow it."""
    with RecordWriter(path) as writer:
        for length in lengths:
            number = rng.randrange(len(WORDS))
            words = []
            for _ in range(length):
                number = (number + rng.randint(1, 2)) % len(WORDS)
                words.append(WORDS[number])
            writer.write({"text": " ".join(words)})
