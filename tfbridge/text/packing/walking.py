"""Finding the fragments of split rows. It runs as plain Python, and is compiled into a kernel.

`split_rows.SPLIT_DTYPES` describes the arrays of the plan.
"""

from __future__ import annotations

import numpy as np

from tfbridge.arrays import Array, Ints

GROUP = 64  # The documents in a group. The plan keeps the running total of tokens for each group.
TO_THE_END = 2**32 - 1  # In place of the size of a value, in bytes.

# The rows of the two tables that `walk_rows` returns. They are the fields of `Fragments`, and those
# of `Passages`.
ROW, PASSAGE, START, LENGTH = range(4)
DOCUMENT, COUNT, FIRST_TOKEN, STOP_TOKEN, FIRST_BYTE, STOP_BYTE = range(6)


def walk_rows(
    rows: Ints,
    seq_length: int,
    counts: Array,
    group_bounds: Ints,
    cut_rows: Ints,
    cut_segments: Array,
) -> tuple[Ints, Ints]:
    """Return the fragments of some rows, and their passages, which neighbours may share."""
    num_tokens = group_bounds[-1]
    row_starts = np.empty((len(rows), 2), np.int64)
    max_fragments = 0
    for index, row in enumerate(rows):
        first_document, first_token = locate(row * seq_length, counts, group_bounds)
        row_starts[index] = first_document, first_token
        last_document, _ = locate(min((row + 1) * seq_length, num_tokens) - 1, counts, group_bounds)
        max_fragments += min(last_document - first_document + 1, seq_length)
    fragments = np.empty((LENGTH + 1, max_fragments), np.int64)
    passages = np.empty((STOP_BYTE + 1, max_fragments), np.int64)

    fragment = 0
    passage = -1
    for index, row in enumerate(rows):
        document, start = row_starts[index]
        room = min(seq_length, num_tokens - row * seq_length)
        follows_on = index > 0 and rows[index - 1] == row - 1
        while room:
            count = counts[document]
            length = min(count - start, room)
            if length:
                if not (start and follows_on):
                    passage += 1
                    first_token, _, first_byte, _ = segment_at(
                        row, start, count, cut_rows, cut_segments
                    )
                    passages[DOCUMENT, passage] = document
                    passages[COUNT, passage] = count
                    passages[FIRST_TOKEN, passage] = first_token
                    passages[FIRST_BYTE, passage] = first_byte
                stop = start + length
                _, stop_token, _, stop_byte = segment_at(
                    row + 1, stop, count, cut_rows, cut_segments
                )
                passages[STOP_TOKEN, passage] = stop_token
                passages[STOP_BYTE, passage] = stop_byte
                fragments[ROW, fragment] = index
                fragments[PASSAGE, fragment] = passage
                fragments[START, fragment] = start - passages[FIRST_TOKEN, passage]
                fragments[LENGTH, fragment] = length
                fragment += 1
                room -= length
            document += 1
            start = 0
    return fragments[:, :fragment].copy(), passages[:, : passage + 1].copy()


def locate(token: int, counts: Array, group_bounds: Ints) -> tuple[int, int]:
    """Return the document that has one of all the tokens, and the token's index in it."""
    group = int(np.searchsorted(group_bounds, token, "right")) - 1
    document = group * GROUP
    token -= group_bounds[group]
    while token >= counts[document]:
        token -= counts[document]
        document += 1
    return document, token


def segment_at(
    row: int, token: int, count: int, cut_rows: Ints, cut_segments: Array
) -> tuple[int, int, int, int]:
    """Return the segment in which a row starts, at this token of a document of `count` tokens.

    At either end of the document, or if it has no segments, the result is all of it.
    """
    if 0 < token < count:
        entry = np.searchsorted(cut_rows, row)
        if entry < len(cut_rows) and cut_rows[entry] == row:
            first_token, stop_token, first_byte, stop_byte = cut_segments[entry]
            return first_token, stop_token, first_byte, stop_byte
    return 0, count, 0, TO_THE_END
