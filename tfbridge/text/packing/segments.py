"""Cutting a document into segments, so that a row need not decode all of it.

A text is cut only where its tokens stay the same, which is tried for every cut.
"""

from __future__ import annotations

import re
from typing import NamedTuple

import numpy as np

from tfbridge.arrays import Ints
from tfbridge.text.tokenizing import BATCH_CHARACTERS, DocumentTokenizer, Piece

# A shuffled row tokenizes about one segment more than it keeps. Each takes 12 bytes to store.
SEGMENT_TOKENS = 192
CUT_BYTES = 256  # A cut is tried after so many, as a text's tokens are not known beforehand.
_SEGMENT_IDS = 1024
_CUTS_AT_ONCE = BATCH_CHARACTERS // CUT_BYTES
# Where tokenizers usually cut, best first: before a single space, and after a word.
_LIKELY_CUTS = re.compile(r"(?<=\S)(?= \S)"), re.compile(r"(?<=\w)(?=\W)")
_SEARCHED_CHARACTERS = 128


class Segments(NamedTuple):
    """The tokens, and the stored bytes, of a document up to the end of each segment."""

    token_ends: Ints
    byte_ends: Ints


def cut_ids(varints: memoryview) -> Segments:
    """Return the segments of a packed list of ids."""
    id_ends = np.flatnonzero(np.frombuffer(varints, np.uint8) < 0x80) + 1
    token_ends = np.append(np.arange(_SEGMENT_IDS, len(id_ends), _SEGMENT_IDS), len(id_ends))
    return Segments(token_ends, id_ends[token_ends - 1])


def cut_text(tokenizer: DocumentTokenizer, text: str, num_bytes: int) -> Segments:
    """Tokenize a text that is stored in so many bytes, and return its segments."""
    candidates = _find_likely_cuts(text, max(round(num_bytes / CUT_BYTES), 1))
    cuts = [0]
    lengths: list[int] = []
    while candidates:
        # The last segment is done again, to try the cut after it.
        kept, kept_lengths = _keep_exact(tokenizer, text, cuts[-2:] + candidates[:_CUTS_AT_ONCE])
        cuts[-2:] = kept
        lengths[-1:] = kept_lengths
        del candidates[:_CUTS_AT_ONCE]
        if len(kept_lengths) == 1:  # No cut was exact. Trying on would take quadratic time.
            del candidates[:-1]
    sizes = [len(text[start:stop].encode()) for start, stop in zip(cuts, cuts[1:])]
    token_ends = np.cumsum(lengths)
    is_kept = np.diff(token_ends // SEGMENT_TOKENS, prepend=0) > 0
    is_kept[-1] = True
    return Segments(token_ends[is_kept], np.cumsum(sizes)[is_kept])


def _find_likely_cuts(text: str, num_segments: int) -> list[int]:
    """Return where each of so many segments could end."""
    step = len(text) // num_segments
    cuts = []
    for target in range(step, step * num_segments, step):
        stop = target + min(_SEARCHED_CHARACTERS, step - 1)
        matches = (pattern.search(text, target, stop) for pattern in _LIKELY_CUTS)
        cuts.append(next((match.start() for match in matches if match), target))
    return [*cuts, len(text)]


def _keep_exact(
    tokenizer: DocumentTokenizer, text: str, cuts: list[int]
) -> tuple[list[int], list[int]]:
    """Drop the inner cuts that change a token. Return the rest, and the tokens between them."""
    while (lengths := _count_if_exact(tokenizer, text, cuts)) is None:
        inner = [
            cut
            for before, cut, after in zip(cuts, cuts[1:], cuts[2:])
            if _count_if_exact(tokenizer, text, [before, cut, after])
        ]
        if len(inner) == len(cuts) - 2:  # They are wrong only together.
            inner = []
        cuts = [cuts[0], *inner, cuts[-1]]
    return cuts, lengths


def _count_if_exact(tokenizer: DocumentTokenizer, text: str, cuts: list[int]) -> list[int] | None:
    """Return the tokens between the cuts, or None if the uncut text has other tokens."""

    def piece(start: int, stop: int) -> Piece:
        return Piece(text[start:stop], start == 0, stop == len(text))

    segments = list(map(piece, cuts, cuts[1:]))
    if len(segments) == 1:
        return [len(tokenizer.encode(segments, with_context=True).ids)]
    ids, lengths = tokenizer.encode([piece(cuts[0], cuts[-1]), *segments], with_context=True)
    uncut_length = lengths[0]
    if not np.array_equal(ids[:uncut_length], ids[uncut_length:]):
        return None
    return list(map(int, lengths[1:]))
