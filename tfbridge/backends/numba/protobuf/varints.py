"""Counting and decoding packed varints, 64 bytes at a time.

A varint has seven bits of the number in each byte, lowest first. The top bit of a byte, its
continuation bit, is set in all but the last. Vector instructions collect those bits for a chunk of
64 bytes into one mask, which shows where every number ends. So no branch depends on a number's
length, which cannot be predicted.
"""

from __future__ import annotations

import numpy as np
from numpy import int64 as i64
from numpy import uint64 as u64

from tfbridge.arrays import Bytes, Ints
from tfbridge.backends.numba.jit import helper
from tfbridge.backends.numba.primitives.bits import count_ones, load_little_endian, trailing_zeros
from tfbridge.backends.numba.primitives.vectors import WIDE, bits_of, cast, load_wide, store

TOO_LONG = -1
CONTINUES = 0x80
_CONTINUATION_BITS = u64(0x8080808080808080)  # Those of a word's eight bytes.

_WORD_BYTES = 8
_MAX_BYTES = 10  # Negative numbers have so many.
_CHUNK_BYTES = 64
_MIN_CHUNK_BYTES = 16  # Fewer are decoded more quickly byte by byte.


@helper(inline=True)
def _decode_word(word: u64) -> int:
    """Return the varint with which a little-endian word starts, or a longer one's low 56 bits."""
    last_bytes = ~word & _CONTINUATION_BITS
    word &= last_bytes ^ (last_bytes - u64(1))  # Clears the bytes after the first of those.
    # Close the gaps between the groups of 7 bits, to make groups of 14, then 28, then one of 56.
    word = (word & u64(0x007F007F007F007F)) | ((word >> u64(1)) & u64(0x3F803F803F803F80))
    word = (word & u64(0x00003FFF00003FFF)) | ((word >> u64(2)) & u64(0x0FFFC0000FFFC000))
    word = (word & u64(0x000000000FFFFFFF)) | ((word >> u64(4)) & u64(0x00FFFFFFF0000000))
    return int(i64(word))


@helper(inline=True)
def _scan_chunk(data: Bytes, start: int, end: int) -> tuple[u64, u64]:
    """Return bit masks of the chunk's bytes that end a varint, and of those that do not.

    The chunk is at `start`, and both masks leave out the bytes from `end` on.
    """
    continuing = 0
    for offset in range(0, _CHUNK_BYTES, WIDE):
        # Vectors compare as signed, so this tests the top bit.
        continuing |= bits_of(load_wide(data, start + offset) < 0) << offset
    inside = ~u64(0) >> u64(max(start + _CHUNK_BYTES - end, 0))
    return ~u64(continuing) & inside, u64(continuing) & inside


@helper(boundscheck=True)
def count(data: Bytes, start: int, end: int) -> int:
    """Return the number of varints that end in a span."""
    total = 0
    while 0 <= start < end and start + _CHUNK_BYTES <= len(data):
        last_bytes, _ = _scan_chunk(data, start, end)
        total += count_ones(last_bytes)
        start += _CHUNK_BYTES
    for position in range(start, end):  # Near the buffer's end, no whole chunk can be loaded.
        total += data[position] < CONTINUES
    return total


@helper()
def _decode_words(words: Ints) -> None:
    """Replace each word with the varint that it starts with."""
    for index in range(len(words)):
        words[index] = _decode_word(u64(words[index]))


@helper(inline=True)
def _runs_of_eight(continuing: u64) -> u64:
    """Return the bits that start eight set ones. Those are in varints longer than a word."""
    two_in_a_row = continuing & (continuing >> u64(1))
    four_in_a_row = two_in_a_row & (two_in_a_row >> u64(2))
    return four_in_a_row & (four_in_a_row >> u64(4))


@helper(inline=True)
def _can_scan(data: Bytes, chunk: int, end: int) -> bool:
    """Return whether a chunk is worth scanning, and two words can be loaded at any of its bytes."""
    has_room = chunk + _CHUNK_BYTES + 2 * _WORD_BYTES <= len(data)
    return has_room and 0 <= chunk <= end - _MIN_CHUNK_BYTES


# The next three decode varints from `start` on into `out`, until they meet a chunk that is not of
# their kind. Each returns the position and the index that it has reached.


@helper(inline=True)
def _decode_single_bytes(
    data: Bytes, start: int, end: int, out: Ints, index: int
) -> tuple[int, int]:
    """Decode numbers below 128, such as masks and classes. Each is its one byte."""
    while 0 <= start <= min(end, len(data)) - WIDE and 0 <= index <= len(out) - WIDE:
        numbers = load_wide(data, start)
        if bits_of(numbers < 0):
            break
        store(out, index, cast(numbers, np.int64))
        start += WIDE
        index += WIDE
    return start, index


@helper(boundscheck=True, inline=True)
def _decode_short(data: Bytes, start: int, end: int, out: Ints, index: int) -> tuple[int, int]:
    """Decode numbers of up to a word: copy their words, and decode those in a vectorised loop."""
    first_index = index
    chunk = start
    while _can_scan(data, chunk, end):
        last_bytes, continuing = _scan_chunk(data, chunk, end)
        # The second test is for the varint that began in the previous chunk.
        if _runs_of_eight(continuing) or chunk + trailing_zeros(last_bytes) - start >= _WORD_BYTES:
            break
        while last_bytes:
            out[u64(index)] = load_little_endian(data, start)
            index += 1
            start = chunk + trailing_zeros(last_bytes) + 1
            last_bytes &= last_bytes - u64(1)  # Clears the lowest bit that is set.
        chunk += _CHUNK_BYTES
    _decode_words(out[first_index:index])
    return start, index


@helper(boundscheck=True, inline=True)
def _decode_long(data: Bytes, start: int, end: int, out: Ints, index: int) -> tuple[int, int]:
    """Decode numbers of any length. The index is `TOO_LONG` if one has more than ten bytes."""
    while _can_scan(data, start, end):
        chunk = start
        last_bytes, continuing = _scan_chunk(data, chunk, end)
        runs_of_eight = _runs_of_eight(continuing)
        if not runs_of_eight:
            break
        if runs_of_eight & (runs_of_eight >> u64(_MAX_BYTES - _WORD_BYTES)):
            return start, TOO_LONG
        while last_bytes:
            # The ninth byte has seven bits of the number, and the tenth has its sign.
            tail = i64(load_little_endian(data, start + _WORD_BYTES))
            top_byte = tail & (0x7F | (tail >> 1))
            is_long = (runs_of_eight >> u64(start - chunk)) & u64(1)
            low_bits = _decode_word(load_little_endian(data, start))
            out[u64(index)] = low_bits | ((top_byte << 56) & -i64(is_long))
            index += 1
            start = chunk + trailing_zeros(last_bytes) + 1
            last_bytes &= last_bytes - u64(1)
    return start, index


@helper(boundscheck=True)
def decode_into(data: Bytes, start: int, end: int, out: Ints, index: int) -> int:
    """Write a span's varints into `out` from `index` on.

    Return the index after them, or `TOO_LONG` if one has more than ten bytes.
    """
    while _can_scan(data, start, end):
        start, index = _decode_single_bytes(data, start, end, out, index)
        start, index = _decode_short(data, start, end, out, index)
        start, index = _decode_long(data, start, end, out, index)
        if index == TOO_LONG:
            return TOO_LONG

    # Decode the rest byte by byte. Each partial value is stored, and the next byte overwrites it.
    value = shift = all_shifts = 0
    for byte in data[start:end]:
        value |= (int(byte) & 0x7F) << (shift & 63)
        out[u64(index)] = value
        all_shifts |= shift
        continues_mask = -int(i64(byte) >> 7)  # -1, which is all ones, or 0 after a last byte.
        index = index + 1 + continues_mask
        value &= continues_mask
        shift = (shift + 7) & continues_mask
    return TOO_LONG if all_shifts > 63 else index
