"""Best-fit decreasing, in linear time. It runs as plain Python, and is compiled into a kernel.

The longest document goes first, and each goes into the fullest row that has room for it. Saved
states depend on the rows that it makes, so never change them.
"""

from __future__ import annotations

import numpy as np

from tfbridge.arrays import Ints

_NONE = -1  # The end of a linked list.


def best_fit(lengths: Ints, capacity: int) -> tuple[Ints, Ints]:
    """Return the documents, row by row, and how many each row has. Each length must fit, and be >0.

    The rows are in the order of their first documents, and each keeps its documents in order.
    """
    num_documents = len(lengths)
    # For each length, a linked list of its documents.
    first_document = np.full(capacity + 1, _NONE)
    next_document = np.empty(num_documents, np.int64)
    for document in range(num_documents - 1, -1, -1):
        next_document[document] = first_document[lengths[document]]
        first_document[lengths[document]] = document

    # The rows with room for the current length are on a stack, with the fullest on top. The others
    # wait in a linked list for each amount of room, until the length has come down to that.
    top = _NONE
    first_waiting = np.full(capacity + 1, _NONE)
    next_row = np.empty(num_documents, np.int64)
    room = np.empty(num_documents, np.int64)
    row_of = np.empty(num_documents, np.int64)
    num_rows = 0
    for length in range(capacity, 0, -1):
        row = first_waiting[length]
        while row != _NONE:
            following = next_row[row]
            next_row[row] = top
            top = row
            row = following
        document = first_document[length]
        while document != _NONE:
            if top == _NONE:
                top = num_rows
                num_rows += 1
                next_row[top] = _NONE
                room[top] = capacity
            row = top
            row_of[document] = row
            room[row] -= length
            if room[row] < length:
                top = next_row[row]
                next_row[row] = first_waiting[room[row]]
                first_waiting[room[row]] = row
            document = next_document[document]
    return group_by_row(row_of, num_rows)


def group_by_row(row_of: Ints, num_rows: int) -> tuple[Ints, Ints]:
    """Return what `best_fit` does, given each document's row."""
    sizes = np.zeros(num_rows, np.int64)
    for row in row_of:
        sizes[row] += 1
    next_slot = np.full(num_rows, _NONE)
    documents = np.empty(len(row_of), np.int64)
    ordered_sizes = np.empty(num_rows, np.int64)
    num_begun = 0
    num_slots = 0
    for document, row in enumerate(row_of):
        if next_slot[row] == _NONE:
            next_slot[row] = num_slots
            num_slots += sizes[row]
            ordered_sizes[num_begun] = sizes[row]
            num_begun += 1
        documents[next_slot[row]] = document
        next_slot[row] += 1
    return documents, ordered_sizes
